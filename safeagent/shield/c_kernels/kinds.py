"""The types of values, and their declarations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safeagent.shield.c_code import literal

REAL, WHOLE, TRUTH, LANES, MASK, NOTHING = "double", "int64_t", "int", "sa_lanes", "sa_mask", "void"
_WIDER = [TRUTH, WHOLE, REAL, LANES]
_RESERVED = """auto bool case char class const default delete do double enum extern float goto inline int long new
private public register restrict short signed sizeof static struct switch template this typedef union unsigned void"""


@dataclass(frozen=True)
class Fields:
    """A struct. A tuple is passed as a value. A record or a pinned tuple is passed by its address."""

    title: str
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]
    by_address: bool


@dataclass(frozen=True)
class View:
    """A contiguous array."""

    element: Kind
    axes: int


@dataclass(frozen=True)
class Known:
    """A tuple of numbers that is the same in every call. It is written into the code, and not passed."""

    value: tuple[float, ...]


Kind = str | Fields | View | Known


class Term(NamedTuple):
    code: str
    kind: Kind
    parts: tuple[Term, ...] = ()  # Of a tuple that is written out.


def identifier(name: str) -> str:
    return f"{name}_" if name in _RESERVED.split() else name


def tuple_of(kinds: tuple[Kind, ...]) -> Fields:
    return Fields("tuple", tuple(f"at{k}" for k in range(len(kinds))), kinds, False)


def kind_of_element(dtype: np.dtype[Any]) -> Kind:
    if dtype.names is not None:
        return Fields("record", dtype.names, tuple(kind_of_element(dtype[name]) for name in dtype.names), True)
    return {"float64": REAL, "int64": WHOLE, "uint64": WHOLE, "bool": TRUTH}[dtype.name]


def kind_of(value: Any) -> Kind:
    """Of an array, a number, or a named tuple of those that is pinned."""
    if isinstance(value, tuple):
        return Fields(type(value).__name__, value._fields, tuple(map(kind_of, value)), True)  # type: ignore[attr-defined]
    if isinstance(value, np.ndarray):
        return View(kind_of_element(value.dtype), value.ndim)
    return TRUTH if isinstance(value, bool) else WHOLE if isinstance(value, int) else REAL


def number(value: float) -> Term:
    if isinstance(value, float):
        return Term(f"({literal(value)})" if value < 0 else literal(value), REAL)
    return Term(f"({int(value)})" if value < 0 else str(int(value)), kind_of(value))


def unify(a: Kind | None, b: Kind) -> Kind:
    """The narrowest kind that holds both."""
    if a is None or a == b:
        return b
    if a in _WIDER and b in _WIDER:
        return max(a, b, key=_WIDER.index)
    if isinstance(a, Fields) and isinstance(b, Fields) and a.names == b.names and not a.by_address:
        return Fields(a.title, a.names, tuple(map(unify, a.kinds, b.kinds)), False)
    raise NotImplementedError(f"one variable holds both {a} and {b}")


class Declarations:
    """Names for kinds, and their typedefs, each after those that it needs."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._names = prefix, dict[Kind, str]()
        self.lines: list[str] = []

    def stored(self, kind: Kind) -> str:
        """As a member of a struct, or an element of an array."""
        if isinstance(kind, str):
            return kind
        if kind not in self._names:
            if isinstance(kind, View):
                title, members = "array", [f"{self.stored(kind.element)} *data", f"{WHOLE} shape[{kind.axes}]"]
            else:
                assert isinstance(kind, Fields)
                pairs = zip(kind.names, kind.kinds, strict=True)
                title, members = (
                    kind.title.strip("_"),
                    [f"{self.stored(own)} {identifier(name)}" for name, own in pairs],
                )
            name = self._names[kind] = f"{self._prefix}_{title}_{len(self._names)}"
            self.lines.append("typedef struct {\n" + "".join(f"    {member};\n" for member in members) + f"}} {name};")
        return self._names[kind]

    def passed(self, kind: Kind) -> str:
        """As a variable or an argument."""
        return self.stored(kind) + " *" * (isinstance(kind, Fields) and kind.by_address)
