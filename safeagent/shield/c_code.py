"""The shield's functions as C. They write it as they write machine code, so both round alike."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple, cast

import numpy as np

from safeagent.numeric.assembly import REAL, TRUTH
from safeagent.numeric.dense import dense
from safeagent.shield.program import Function

_TYPES = {REAL: "double", TRUTH: "int"}
_PLAIN = re.compile(r"[\w .,:=()\[\]+-]", re.ASCII)  # No quote, backslash, part of a comment or of a trigraph.
_LONGEST_TEXT = 1000  # Bytes. Escaped, they fit the longest line that C99 promises to take.


def literal(number: float) -> str:
    """A C constant with exactly this value."""
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    whole = number.is_integer() and abs(number) < 2**24
    return f"{number:.1f}" if whole else re.sub(r"\.?0*p", "p", number.hex())


def listed(items: Iterable[str]) -> str:
    words = list(items)
    return textwrap.indent("\n".join(", ".join(words[k : k + 10]) + "," for k in range(0, len(words), 10)), "    ")


def quoted(text: str) -> str:
    """A C string that holds `text`, and can end neither itself nor a comment."""
    encoded = text.encode(errors="replace")[:_LONGEST_TEXT]
    return '"' + "".join(chr(b) if _PLAIN.match(chr(b)) else f"\\{b:03o}" for b in encoded) + '"'


@dataclass(frozen=True)
class _Value:
    """Stands in for `assembly.Value`."""

    code: _Code
    kind: str
    name: str

    def like(self, other: _Value | float) -> _Value:
        return other if isinstance(other, _Value) else self.code.constant(other, self.kind)

    def _apply(self, sign: str, kind: str, other: _Value | float) -> _Value:
        return self.code.write(kind, f"{self.name} {sign} {self.like(other).name}")

    __add__ = partialmethod(_apply, "+", REAL)
    __sub__ = partialmethod(_apply, "-", REAL)
    __mul__ = partialmethod(_apply, "*", REAL)
    __truediv__ = partialmethod(_apply, "/", REAL)
    __and__ = partialmethod(_apply, "&", TRUTH)
    __or__ = partialmethod(_apply, "|", TRUTH)
    __lt__ = partialmethod(_apply, "<", TRUTH)
    __le__ = partialmethod(_apply, "<=", TRUTH)
    equals = partialmethod(_apply, "==", TRUTH)

    def __neg__(self) -> _Value:
        return self.code.write(REAL, f"-({self.name})")

    def __invert__(self) -> _Value:
        return self.code.write(TRUTH, f"!{self.name}")

    def __gt__(self, other: _Value | float) -> _Value:
        return self.like(other) < self

    def select(self, then: _Value, otherwise: _Value | float) -> _Value:
        return self.code.write(then.kind, f"{self.name} ? {then.name} : {then.like(otherwise).name}")

    def call(self, function: str, *others: _Value) -> _Value:
        return self.code.write(REAL, f"{function}({', '.join(value.name for value in (self, *others))})")

    call_library = call

    def at_most(self, limit: _Value | float) -> _Value:
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: _Value | float) -> _Value:
        return (self < limit).select(self.like(limit), self)


class Body(NamedTuple):
    """Lines of C, with the most operations that they take, and the bytes of the constant tables in them."""

    lines: list[str]
    operations: int = 1
    table_bytes: int = 0


class _Code:
    """Stands in for `assembly.Code`."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.definitions: dict[str, Body] = {}  # By the name that each defines, in order.

    def define(self, text: str, operations: int = 1, table_bytes: int = 0) -> str:
        """The name that `text` defines, in which @ stands for it. Equal texts are written once."""
        if text not in self._names:
            name = self._names[text] = f"v{len(self._names)}"
            self.definitions[name] = Body(text.replace("@", name).splitlines(), operations, table_bytes)
        return self._names[text]

    def write(self, kind: str, expression: str) -> _Value:
        return _Value(self, kind, self.define(f"const {_TYPES[kind]} @ = {expression};"))

    def constant(self, number: float, kind: str = REAL) -> _Value:
        return _Value(self, kind, literal(float(number)) if kind == REAL else str(int(number)))


_LAYER = """\
double @[{rows}];
for (int row = 0; row < {rows}; ++row) {{
    double total = -0.0;
    for (int column = 0; column < {columns}; ++column) {{
        const double weight = {table}[(long)row * {columns} + column];
        const double term = {factor} * weight;
        total += term;
    }}
    @[row] = total;
}}"""


@dense.register(cast(Any, _Code))
def _dense(
    code: _Code, rows: np.ndarray, inputs: Sequence[_Value], fast: bool, if_negative: Sequence[_Value] = ()
) -> list[_Value]:
    def element(values: Sequence[_Value]) -> str:
        return code.define(f"const double @[] = {{\n{listed(x.name for x in values)}\n}};", len(values)) + "[column]"

    weights = listed(map(literal, rows.ravel().tolist()))
    table = code.define(f"static const double @[] = {{\n{weights}\n}};", 0, rows.nbytes)
    factor = f"(weight < 0.0 ? {element(if_negative)} : {element(inputs)})" if if_negative else element(inputs)
    loop = _LAYER.format(rows=len(rows), columns=len(inputs), table=table, factor=factor)
    totals = code.define(loop, rows.size * (4 if if_negative else 2))
    return [code.write(REAL, f"{totals}[{row}]") for row in range(len(rows))]


def statements(function: Function, entries: int) -> Body:
    """The body of a C function that updates `double *m`, which has so many entries. All reads come first."""
    code = _Code()
    memory = [code.write(REAL, f"m[{entry}]") for entry in range(entries)]
    results = sorted(function(cast(Any, code), cast(Any, memory)).items())
    changes = {entry: value.name for entry, value in results if value.name != memory[entry].name}
    parts = [Body([f"m[{entry}] = {name};"]) for entry, name in changes.items()][::-1]
    used = set(changes.values())
    for name, definition in reversed(code.definitions.items()):
        if name in used:
            parts.append(definition)
            used.update(re.findall(r"v\d+", " ".join(definition.lines)))
    lines = [line for part in reversed(parts) for line in part.lines]
    return Body(lines, sum(part.operations for part in parts), sum(part.table_bytes for part in parts))
