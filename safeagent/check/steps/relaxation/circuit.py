"""What a counterexample must satisfy, as a circuit of sums, products, kinks and smooth functions.

Nothing is rounded or relaxed here, except that each weight and offset is stored as the nearest double.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.tape import OPERAND, Op, is_number
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr

_LARGEST_BITS = 1_000  # Of a weight. One that underflows needs no limit, since its error is then far smaller still.


class Kind(IntEnum):
    INPUT = 0
    CONSTANT = 1  # offset +- radius
    SUM = 2  # offset + the weighted operands
    PRODUCT = 3  # x y
    FUNCTION = 4  # function(x)
    KINK = 5  # k(x), which is left * x where x <= 0, and right * x where x >= 0
    CHANGE = 6  # k(x + y) - z, where z is the kink k(x)
    STEP = 7  # 1 where a comparison of x with zero holds, so that x <= 0; and 0 where it fails, so that x >= 0


class Reading(IntEnum):
    NONE = 0
    FLAT = 1  # Only through sums and kinks.
    CURVED = 2  # Also through a product or a function.


NO_GATE = -1
GATE = np.dtype(
    [
        ("kind", np.int64),
        ("first", np.int64),  # Its operands are operands[first:last].
        ("last", np.int64),
        ("function", np.int64),
        ("offset", np.float64),
        ("radius", np.float64),
        ("left", np.float64),
        ("right", np.float64),
    ],
    align=True,
)


class Circuit(NamedTuple):
    """Each gate comes after its operands, and the first gates are the inputs.

    At a counterexample each of the `conditions` is >= 0, and so is some gate in each row of `clauses`.
    The argument of a KINK or a STEP is x, and that of a CHANGE is x + y.
    """

    gates: np.ndarray
    operands: np.ndarray
    conditions: np.ndarray
    clauses: np.ndarray  # A short row is filled with NO_GATE.
    reading: np.ndarray  # (conditions, gates): how each condition depends on each gate.
    inputs: int


class OutOfScale(ValueError):
    """A weight is too large for a double."""


class Kink(NamedTuple):
    """base + (left * x where x <= 0, right * x where x >= 0)"""

    base: Expr
    x: Expr
    left: Fraction
    right: Fraction


def _ratio(a: Expr, b: Expr) -> Fraction | None:
    """The number r with b = r a, if there is one. `a` is not a rational."""
    (offset, weights), (other_offset, others) = g.terms(a), g.terms(b)
    if weights.keys() != others.keys():
        return None
    ratio = next(others[term] / weight for term, weight in weights.items())
    same = other_offset == ratio * offset and all(others[term] == ratio * w for term, w in weights.items())
    return ratio if same else None


def as_kink(node: Expr) -> Kink:
    """An abs, a max or a min. A leaky ReLU, which is the max of two multiples of one sum, has no base."""
    if node.op == "abs":
        return Kink(g.ZERO, node.args[0], Fraction(-1), Fraction(1))
    a, b = node.args[::-1] if node.args[0].op == "const" else node.args
    base, x, slopes = b, a, (Fraction(0), Fraction(1))
    if (ratio := _ratio(a, b)) is None:
        x = a - b
    elif abs(ratio) <= 1:  # x is the larger multiple, in whichever order the two stand.
        base, slopes = g.ZERO, (ratio, Fraction(1))
    else:
        base, x, slopes = g.ZERO, b, (1 / ratio, Fraction(1))
    return Kink(base, x, *(slopes if node.op == "max" else slopes[::-1]))


def kinks_of(ob: Obligation) -> list[Expr]:
    """A proof names twins by their places in this list."""
    return [node for node in g.order([*ob.given, ob.show]) if node.op in ("abs", "max", "min") and not node.constant]


def _double(number: Fraction) -> float:
    top, bottom = number.as_integer_ratio()
    if top.bit_length() - bottom.bit_length() > _LARGEST_BITS:
        raise OutOfScale("a weight is too large")
    return top / bottom


class _Builder:
    """An expression is wired as an exact sum of symbols that stand for gates, so that like terms cancel."""

    def __init__(self, inputs: Sequence[Expr], twins: Mapping[Expr, Expr]) -> None:
        self.gates: list[tuple[int, int, int, int, float, float, float, float]] = []
        self.operands: list[tuple[int, float]] = []
        self._places: dict[Expr, int] = {}
        self._twins = twins
        self._kinks: dict[Expr, tuple[Kink, Expr]] = {}  # For each that is no change: its parts, wired, and its gate.
        self._wired = {x: self._gate(Kind.INPUT) for x in inputs}

    def _add(
        self,
        kind: Kind,
        operands: Sequence[tuple[int, float]],
        function: int = 0,
        offset: float = 0.0,
        radius: float = 0.0,
        slopes: tuple[float, float] = (0.0, 0.0),
    ) -> int:
        first = len(self.operands)
        self.operands += operands
        self.gates.append((kind, first, len(self.operands), function, offset, radius, *slopes))
        return len(self.gates) - 1

    def _symbol(self, place: int) -> Expr:
        self._places[symbol := g.var(f"gate {place}")] = place
        return symbol

    def _gate(self, kind: Kind, *wires: Expr, function: int = 0, slopes: tuple[float, float] = (0.0, 0.0)) -> Expr:
        return self._symbol(self._add(kind, [(self.place(wire), 1.0) for wire in wires], function, slopes=slopes))

    def place(self, wire: Expr) -> int:
        if wire not in self._places:
            offset, weights = g.terms(wire)
            operands = [(self._places[symbol], _double(weight)) for symbol, weight in weights.items()]
            self._places[wire] = self._add(Kind.SUM, operands, offset=_double(offset))
        return self._places[wire]

    def wire(self, root: Expr) -> Expr:
        """A predicate is wired as 1 where it holds, and 0 elsewhere."""
        for node in g.order([root], lambda node: node in self._wired or is_number(node)):
            if node not in self._wired:
                self._wired[node] = self._number(node) if is_number(node) else self._operation(node)
        return self._wired[root]

    def _number(self, node: Expr) -> Expr:
        if node.op == "const":
            return node
        low, high = exact.bounds(node)
        return self._symbol(self._add(Kind.CONSTANT, [], offset=low, radius=math.nextafter(high - low, math.inf)))

    def _operation(self, node: Expr) -> Expr:
        args = [self._wired[arg] for arg in node.args]
        match node.op:
            case "sum":
                return g.build("sum", node.data, args)
            case "mul":
                return self._product(*args)
            case "pow":
                return self._power(args[0], node.data)
            case "abs" | "max" | "min":
                return self._kink(node)
            case "ite":
                return args[2] + self._product(args[0], args[1] - args[2])
            case "le" | "lt":
                return self._gate(Kind.STEP, *args)
            case "and":
                return reduce(self._product, args, g.ONE)
            case "or":
                return 1 - reduce(self._product, [1 - arg for arg in args], g.ONE)
            case op if op in g.FUNCTIONS:
                return self._gate(Kind.FUNCTION, *args, function=Op[op.upper()])
        raise NotImplementedError(f"a circuit has no gate for {node.op}")

    def _product(self, x: Expr, y: Expr) -> Expr:
        return x * y if "const" in (x.op, y.op) else self._gate(Kind.PRODUCT, x, y)

    def _power(self, x: Expr, exponent: int) -> Expr:
        if exponent == 1:
            return x
        half = self._power(x, exponent // 2)
        square = self._product(half, half)
        return self._product(square, x) if exponent % 2 else square

    def _kink(self, node: Expr) -> Expr:
        """With a twin k(x) that is already wired, k(x') is k(x) + [k(x + (x' - x)) - k(x)].

        That is an identity, whichever kink is called the twin. It pays where x' - x is small.
        """
        kink = as_kink(node)
        kink = kink._replace(base=self.wire(kink.base), x=self.wire(kink.x))
        slopes = (_double(kink.left), _double(kink.right))
        twin, gate = self._kinks.get(self._twins.get(node, node), (None, g.ZERO))
        if twin is not None and (twin.left, twin.right) == (kink.left, kink.right):
            return kink.base + gate + self._gate(Kind.CHANGE, twin.x, kink.x - twin.x, gate, slopes=slopes)
        self._kinks[node] = kink, (gate := self._gate(Kind.KINK, kink.x, slopes=slopes))
        return kink.base + gate


def _room(predicate: Expr) -> Expr:
    """A number that is >= 0 wherever the predicate holds."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if g.is_atom(node):
            return -node.args[0]
        op, if_empty = ("min", g.ONE) if node.op == "and" else ("max", -g.ONE)
        return reduce(lambda a, b: g.extreme(op, a, b), args) if args else if_empty

    return g.fold([predicate], visit, g.is_atom)[0]


def _reading(builder: _Builder, root: int) -> list[int]:
    reading = [Reading.NONE.value] * len(builder.gates)
    reading[root] = Reading.FLAT.value
    for gate in range(root, -1, -1):
        kind, first, last, *_ = builder.gates[gate]
        if passed := reading[gate]:
            passed = Reading.CURVED.value if kind in (Kind.PRODUCT, Kind.FUNCTION) else passed
            for operand, _ in builder.operands[first:last]:
                reading[operand] = max(reading[operand], passed)
    return reading


def circuit_for(ob: Obligation, show: Expr, twins: Sequence[tuple[int, int]]) -> Circuit:
    """The points at which the givens of `ob` hold and `show` fails. A strict comparison is taken as a weak one."""
    kinks = kinks_of(ob)
    require(all(0 <= k < len(kinks) for pair in twins for k in pair), "a twin does not exist")
    builder = _Builder([v.symbol for v in ob.variables], {kinks[one]: kinks[other] for one, other in twins})
    failure = g.conjuncts(g.negate(show))
    conditions, clauses = [], []
    for part in (*(part for given in ob.given for part in g.conjuncts(given)), *failure):
        options = [_room(option) for option in (part.args if part.op == "or" and part.args else (part,))]
        places = [builder.place(builder.wire(option)) for option in options]
        if len(places) == 1 and (part in failure or not g.is_affine(options[0])):
            conditions.append(places[0])
        else:
            clauses.append(places)
    conditions = conditions[::-1] or [builder.place(g.ONE)]  # What is to be shown comes first.
    width = max(map(len, clauses), default=1)
    return Circuit(
        np.array(builder.gates, GATE),
        np.array(builder.operands, OPERAND),
        np.array(conditions, np.int64),
        np.array([row + [NO_GATE] * (width - len(row)) for row in clauses], np.int64).reshape(-1, width),
        np.array([_reading(builder, root) for root in conditions], np.int8),
        len(ob.variables),
    )
