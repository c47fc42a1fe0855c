"""What strategies give: values that print as the code that makes them again."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError

__all__ = ["State"]


class State(tuple[float, ...]):
    """A tuple of numbers, each also an attribute: `State(theta=0.5, omega=0.0)`. It prints every digit."""

    _fields: tuple[str, ...]

    def __new__(cls, /, **values: float) -> State:
        self = super().__new__(cls, values.values())
        vars(self).update(values, _fields=tuple(values))
        return self

    def _asdict(self) -> dict[str, float]:
        return dict(zip(self._fields, self, strict=True))

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, float]]:
        return (), self._asdict()

    def __getattr__(self, name: str) -> Any:
        """The elements p[0], p[1], ... make up the array p."""
        found = {_indices(key): value for key, value in vars(self).items() if key.startswith(f"{name}[")}
        if not found:
            raise AttributeError(f"there is no {name} in this state")
        return np.reshape([found[place] for place in sorted(found)], np.add(max(found), 1))

    def __repr__(self) -> str:
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in self._fields):
            return f"State({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"
        return f"State(**{self._asdict()!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def named(names: Sequence[str], numbers: Iterable[float]) -> State:
    return State(**{name: float(number) + 0.0 for name, number in zip(names, numbers, strict=True)})


def _indices(element: str) -> tuple[int, ...]:
    return tuple(map(int, element.partition("[")[2].removesuffix("]").split(",")))


def _entry(values: Mapping[str, Any], name: str) -> Any:
    """The value of this name or, for an element such as p[0], that of the array p."""
    array, bracket, _ = name.partition("[")
    return np.asarray(values[array])[_indices(name)] if bracket and name not in values else values[name]


def in_order(names: Sequence[str], given: Any, what: str) -> State:
    """A State from a State or a mapping, which go by name, or from a sequence or a single number."""
    values = given._asdict() if isinstance(given, State) else given
    try:
        if isinstance(values, Mapping):
            return named(names, [_entry(values, name) for name in names])
        return named(names, values if getattr(values, "ndim", isinstance(values, Sequence)) else [values])
    except (LookupError, TypeError, ValueError):
        raise ModelError(f"{what} must be a number for each of {', '.join(names)}, and is {given!r:.200}.") from None
