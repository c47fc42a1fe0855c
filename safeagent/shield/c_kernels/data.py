"""A named tuple of arrays, as constants and a workspace. An array of zeros is room to work in, and no other changes."""

from typing import Any

import numpy as np

from safeagent.shield.c_code import listed
from safeagent.shield.c_kernels.kinds import Declarations, identifier, kind_of_element, number


def _element(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_element, value))}}}"
    return "INT64_MIN" if value == -(2**63) and isinstance(value, int) else number(value).code


class Data:
    """C for `value`: its `constants`, the `members` of a workspace w, and the `statements` that fill w->root."""

    def __init__(self, value: Any, types: Declarations) -> None:
        self._types, self._pointers = types, dict[int, str]()
        self.constants: list[str] = []
        self.members: list[str] = []
        self.statements: list[str] = []
        self.constant_bytes = self.workspace_bytes = 0
        self._fill("w->root", value)

    def _fill(self, place: str, value: Any) -> None:
        if isinstance(value, tuple):
            for name, field in value._asdict().items():  # type: ignore[attr-defined]
                self._fill(f"{place}.{identifier(name)}", field)
        elif isinstance(value, np.ndarray):
            if id(value) not in self._pointers:
                self._pointers[id(value)] = self._pointer(value)
            shape = "".join(f" {place}.shape[{axis}] = {length};" for axis, length in enumerate(value.shape))
            self.statements.append(f"{place}.data = {self._pointers[id(value)]};{shape}")
        else:
            self.statements.append(f"{place} = {number(value).code};")

    def _pointer(self, array: np.ndarray) -> str:
        kind, name, values = (
            self._types.stored(kind_of_element(array.dtype)),
            f"array{len(self._pointers)}",
            array.ravel(),
        )
        if (values == np.zeros(1, array.dtype)).all():
            self.members.append(f"{kind} {name}[{max(array.size, 1)}];")
            self.workspace_bytes += array.nbytes
            return f"w->{name}"
        self.constants.append(f"static const {kind} sa_{name}[] = {{\n{listed(map(_element, values.tolist()))}\n}};")
        self.constant_bytes += array.nbytes
        return f"({kind} *)sa_{name}"
