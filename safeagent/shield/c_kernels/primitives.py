"""What numba and `safeagent.compiling` provide, as small C functions. Each is printed only if it is used."""

import ast
import math
from typing import Any

import numpy as np

from safeagent.compiling import lanes, rows
from safeagent.shield.c_kernels.kinds import LANES, MASK, REAL, TRUTH, WHOLE, Declarations, Kind, Term, View

ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.LShift: "<<", ast.RShift: ">>"}
FLOORED = {ast.FloorDiv: "a / b - (a % b != 0 && (a < 0) != (b < 0))", ast.Mod: "(a % b + b) % b"}

# Functions of numbers or of lanes, whose arguments are a, b and c.
ELEMENTWISE: dict[Any, tuple[str, str]] = {
    abs: ("abs", "fabs(a)"),
    min: ("min", "b < a ? b : a"),
    max: ("max", "b > a ? b : a"),
    math.sqrt: ("sqrt", "sqrt(a)"),
    lanes.sqrt: ("sqrt", "sqrt(a)"),
    lanes.floor: ("floor", "floor(a)"),
    lanes.ceil: ("ceil", "ceil(a)"),
    lanes.larger: ("larger", "a > b ? a : b"),
    lanes.smaller: ("smaller", "a < b ? a : b"),
    lanes.where: ("where", "a ? b : c"),
    lanes.power_of_two: ("power_of_two", "ldexp(1.0, (int)a)"),
    lanes.exponent: ("exponent", "logb(a)"),
}
CASTS: dict[Any, tuple[str, Kind]] = {
    int: (WHOLE, WHOLE), np.int64: (WHOLE, WHOLE), np.uint64: (WHOLE, WHOLE), float: (REAL, REAL),
    np.float32: ("double)(float", REAL), lanes.some: (TRUTH, TRUTH),
}  # fmt: skip
_SCALAR: dict[Kind, Kind] = {LANES: REAL, MASK: TRUTH}
LANE_TYPES = "".join(f"typedef struct {{ {own} at[{lanes.LANES}]; }} {kind};\n" for kind, own in _SCALAR.items())


class Primitives:
    def __init__(self, types: Declarations) -> None:
        self.types, self.definitions = types, dict[str, str]()

    def apply(self, title: str, result: Kind, arguments: list[Term], body: str) -> Term:
        """Call the function of a, b, c and d that has this body."""
        kinds = [self.types.passed(term.kind) for term in arguments]
        name = "_".join(["sa", title, *(kind.strip(" *") for kind in kinds)])
        parameters = ", ".join(f"{kind} {letter}" for kind, letter in zip(kinds, "abcd", strict=False))
        self.definitions[name] = f"SA_INLINE {self.types.passed(result)} {name}({parameters}) {{ {body} }}"
        return Term(f"{name}({', '.join(term.code for term in arguments)})", result)

    def elementwise(self, title: str, formula: str, arguments: list[Term], result: str) -> Term:
        """`result` is its kind on numbers. If some arguments are lanes, the others serve for every lane."""
        if not any(term.kind in _SCALAR for term in arguments):
            return self.apply(title, result, arguments, f"return {formula};")
        wide, pairs = LANES if result == REAL else MASK, zip("abc", arguments, strict=False)
        each = ", ".join(f"{letter}.at[k]" if term.kind in _SCALAR else letter for letter, term in pairs)
        scalars = [Term("", _SCALAR.get(term.kind, term.kind)) for term in arguments]
        one = self.apply(title, result, scalars, f"return {formula};").code.partition("(")[0]
        return self.apply(title, wide, arguments, f"{wide} r; SA_EACH(r.at[k] = {one}({each})) return r;")

    def spread(self, x: Term) -> Term:
        return self.apply("spread", LANES, [x], f"{LANES} r; SA_EACH(r.at[k] = a) return r;")

    def on_lanes(self, function: Any, arguments: list[Term]) -> Term | None:
        """The functions that have no form for numbers. None for any other."""
        if function is lanes.spread:
            return self.spread(*arguments)
        if function is rows.total:
            sums = [f"a.at[{k}]" for k in range(lanes.LANES)]
            while half := len(sums) // 2:
                sums = [f"({sums[k]} + {sums[k + half]})" for k in range(half)]
            return self.apply("total", REAL, arguments, f"return {sums[0]};")
        if function is not lanes.load and function is not lanes.store:
            return None
        array, entry = arguments[0].kind, f"a.data[{lanes.LANES} * b + k]"
        assert isinstance(array, View)
        check = f"SA_CHECK(0 <= b && {lanes.LANES} * b < {_size('a', 0, array.axes)});"
        if function is lanes.load:
            return self.apply("load", LANES, arguments, f"{LANES} r; {check} SA_EACH(r.at[k] = {entry}) return r;")
        return self.apply("store", "void", arguments, f"{check} SA_EACH({entry} = c.at[k])")

    def index(self, array: Term, index: Term) -> Term:
        """An element, or a view with one axis less."""
        kind, check = array.kind, "SA_CHECK(0 <= b && b < a.shape[0]);"
        assert isinstance(kind, View)
        if kind.axes > 1:
            row, shape = View(kind.element, kind.axes - 1), ", ".join(f"a.shape[{k}]" for k in range(1, kind.axes))
            view = f"({self.types.stored(row)}){{a.data + b * {_size('a', 1, kind.axes)}, {{{shape}}}}}"
            return self.apply("row", row, [array, index], f"{check} return {view};")
        if not isinstance(kind.element, str):
            return self.apply("at", kind.element, [array, index], f"{check} return a.data + b;")
        pointer = self.apply("at", f"{kind.element} *", [array, index], f"{check} return a.data + b;")
        return Term(f"(*{pointer.code})", kind.element)

    def slice(self, array: Term, first: Term, last: Term) -> Term:
        body = "SA_CHECK(0 <= b && b <= c && c <= a.shape[0]); a.data += b; a.shape[0] = c - b; return a;"
        return self.apply("slice", array.kind, [array, first, last], body)

    def as_real(self, word: Term) -> Term:
        return self.apply("bits", REAL, [word], "double r; memcpy(&r, &a, sizeof r); return r;")


def _size(array: str, first: int, last: int) -> str:
    return " * ".join(f"{array}.shape[{axis}]" for axis in range(first, last))
