"""Graphs as straight-line C. The compiler's own walk drives it, so both round in the same order."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, cast

from safeagent.model.graph import Expr
from safeagent.numeric.assembly import REAL, TRUTH
from safeagent.numeric.compile import evaluate

_TYPES = {REAL: "double", TRUTH: "int"}


def literal(number: float) -> str:
    """A C constant with exactly this value."""
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    whole = number.is_integer() and abs(number) < 2**24
    return f"{number:.1f}" if whole else re.sub(r"\.?0*p", "p", number.hex())


def quoted(text: str) -> str:
    """A C string that holds `text`, and can end neither itself nor a comment."""
    plain = re.compile(r"[\w .+-]", re.ASCII)
    return '"' + "".join(chr(b) if plain.match(chr(b)) else f"\\{b:03o}" for b in text.encode()[:1000]) + '"'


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
    __mul__ = partialmethod(_apply, "*", REAL)
    __truediv__ = partialmethod(_apply, "/", REAL)
    __and__ = partialmethod(_apply, "&", TRUTH)
    __or__ = partialmethod(_apply, "|", TRUTH)
    __lt__ = partialmethod(_apply, "<", TRUTH)
    __le__ = partialmethod(_apply, "<=", TRUTH)
    equals = partialmethod(_apply, "==", TRUTH)

    def select(self, then: _Value, otherwise: _Value) -> _Value:
        return self.code.write(then.kind, f"{self.name} ? {then.name} : {otherwise.name}")

    def call(self, function: str) -> _Value:
        return self.code.write(REAL, f"{function}({self.name})")

    def at_most(self, limit: _Value) -> _Value:
        return (limit < self).select(limit, self)

    def at_least(self, limit: _Value) -> _Value:
        return (self < limit).select(limit, self)


class _Code:
    """Stands in for `assembly.Code`."""

    def __init__(self) -> None:
        self.values: dict[str, _Value] = {}

    def write(self, kind: str, expression: str) -> _Value:
        return self.values.setdefault(expression, _Value(self, kind, f"v{len(self.values)}"))

    def constant(self, number: float, kind: str = REAL) -> _Value:
        return _Value(self, kind, literal(float(number)) if kind == REAL else str(int(number)))


def statements(update: Mapping[int, Expr], variables: Sequence[Expr]) -> list[str]:
    """The body of a function that updates `double *m`, whose entries are `variables`. All reads come first."""
    code = _Code()
    known = {x: code.write(REAL, f"m[{entry}]") for entry, x in enumerate(variables)}
    changes = {entry: value for entry, value in sorted(update.items()) if value is not variables[entry]}
    results = evaluate(cast(Any, code), list(changes.values()), cast(Any, known), fast=False)
    lines = [f"m[{entry}] = {value.name};" for entry, value in zip(changes, results, strict=True)][::-1]
    used = {value.name for value in results}
    for expression, own in reversed(code.values.items()):
        if own.name in used:
            lines.append(f"const {_TYPES[own.kind]} {own.name} = {expression};")
            used.update(re.findall(r"v\d+", expression))
    return lines[::-1]
