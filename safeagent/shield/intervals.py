"""Interval arithmetic in doubles, written out as code for the compiler or the C printer.

Every operation rounds to nearest. So operands are first moved outward, by more than the operation can lose, and 0
stays exactly 0. Where a function is undefined on part of an interval, the result covers the rest.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr
from safeagent.numeric.assembly import TRUTH, Code, Value
from safeagent.numeric.compile import cleared, dense_layers, evaluate, weights_of
from safeagent.numeric.dense import dense

EPSILON = 2.0**-52  # Twice what one operation loses, relative to its result.
LIBRARY = 8 * EPSILON  # What the C library's elementary functions are assumed to lose, at most.
REDUCTION = 2.0**-72  # And what sin and cos lose besides, relative to their argument, in taking whole turns off it.
_TINY = 2.0**-500  # No product of two numbers of this size underflows.
_LARGE = 2.0**1000  # Stands for an end that overflowed toward the inside of its interval.
_X = g.var("an argument")
# The functions that never fall, with their domains.
_RISING = {
    **dict.fromkeys(("exp", "tanh", "atan", "erf"), (-math.inf, math.inf)),
    **dict.fromkeys(("sqrt", "log"), (0.0, math.inf)),
    "asin": (-1.0, 1.0),
}


class Interval(NamedTuple):
    low: Value
    high: Value

    def hull(self, other: Interval) -> Interval:
        return Interval(least(self.low, other.low), greatest(self.high, other.high))

    def where(self, condition: Value, otherwise: Interval) -> Interval:
        return Interval(condition.select(self.low, otherwise.low), condition.select(self.high, otherwise.high))

    def widened(self, share: float) -> Interval:
        return Interval(self.low - _margin(self.low, share), self.high + _margin(self.high, share))


class Truth(NamedTuple):
    """What is known of a predicate. Of a comparison with NaN nothing is: it is possible, and not sure."""

    sure: Value
    possible: Value


def size(x: Value) -> Value:
    return x.call("fabs")


def least(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return b.equals(b).select(a.at_most(b), b)


def greatest(a: Value, b: Value) -> Value:
    return b.equals(b).select(a.at_least(b), b)


def function(op: str, x: Value) -> Value:
    """An elementary function, as the simulator's compiler writes it."""
    return evaluate(x.code, [g.call(op, _X)], {_X: x}, fast=False)[0]


def compared(op: str, gap: Interval) -> Truth:
    """gap <= 0 ("le"), or gap < 0 ("lt")."""
    zero = gap.low.like(0.0)
    return Truth(gap.high <= zero, ~(zero < gap.low)) if op == "le" else Truth(gap.high < zero, ~(zero <= gap.low))


def joined(op: str, parts: list[Truth]) -> Truth:
    join = operator.and_ if op == "and" else operator.or_
    return Truth(reduce(join, [part.sure for part in parts]), reduce(join, [part.possible for part in parts]))


def constant_truth(code: Code, predicate: Expr) -> Truth:
    truth = exact.holds(predicate)
    return Truth(code.constant(truth is True, TRUTH), code.constant(truth is not False, TRUTH))


def _margin(x: Value, share: float) -> Value:
    return x.equals(0.0).select(x, size(x) * share + _TINY)


class Intervals:
    """Encloses expressions, given an Interval for each variable. `known` may also settle any other node."""

    def __init__(self, code: Code, known: Mapping[Expr, Interval | Truth]) -> None:
        self.code, self.known = code, dict[Expr, Any](known)

    def __call__(self, root: Expr) -> Any:
        """An Interval for a number, and a Truth for a predicate."""
        nodes = g.order([root], lambda node: node.constant or node in self.known)
        layers = dense_layers([node for node in nodes if node not in self.known and not node.integer])
        for node in nodes:
            if node not in self.known and node.op == "sum" and (layer := layers.pop(node.args, None)):
                self.known.update(self._layer(layer))
            if node not in self.known:
                self.known[node] = self._constant(node) if node.constant else self._enclosed(node)
        return self.known[root]

    def _constant(self, node: Expr) -> Interval | Truth:
        if node.op in g.PREDICATES:
            return constant_truth(self.code, node)
        low, high = exact.bounds(node)
        return Interval(self.code.constant(low), self.code.constant(high))

    def _enclosed(self, node: Expr) -> Interval | Truth:
        if g.is_atom(node):  # A gap that is whole has exact ends, so that even a tie is decided.
            return compared(node.op, self(cleared(node.args[0])))
        args = [self.known[arg] for arg in node.args]
        if node.op in ("and", "or"):
            return joined(node.op, args)
        found = self._number(node, args)
        if node.integer and node.op in ("sum", "mul", "pow"):
            return Interval(found.low.call("ceil"), found.high.call("floor"))
        return found

    def _number(self, node: Expr, args: list[Any]) -> Interval:
        match node.op, args:
            case "sum", _:
                return self._sum(node.data[0], node.data[1], args)
            case "mul", [x, y]:
                return product(x, y)
            case "pow", [x]:
                return _power(x, node.data)
            case "inv", [x]:
                return _inverse(x)
            case "abs", [x]:
                return _absolute(x)
            case "min" | "max", [x, y]:
                extreme = least if node.op == "min" else greatest
                return Interval(extreme(x.low, y.low), extreme(x.high, y.high))
            case "floor", [x]:
                return Interval(x.low.call("floor"), x.high.call("floor"))
            case "ite", [truth, x, y]:
                return x.where(truth.sure, x.hull(y).where(truth.possible, y))
            case "sin" | "cos", [x]:
                return _wave(node.op, x)
            case op, [x] if op in _RISING:
                return _rising(op, x)
        raise NotImplementedError(f"the shield has no interval for {node!r}")

    def _sum(self, offset: Fraction, weights: tuple[Fraction, ...], terms: list[Interval]) -> Interval:
        """Each of n terms is rounded n + 2 times at most: in its weight, in its product, and in each addition."""
        share, parts = (len(terms) + 2) * EPSILON, []
        if offset:
            parts.append(self(g.const(offset)).widened(share))
        for weight, term in zip(weights, terms, strict=True):
            if not _TINY < abs(weight) < 1 / _TINY:
                weight, term = Fraction(1), product(self(g.const(weight)), term)
            low, high = term.widened(share)[:: 1 if weight > 0 else -1]
            parts.append(Interval(low, high) if weight == 1 else Interval(low * float(weight), high * float(weight)))
        return Interval(*(reduce(operator.add, ends) for ends in zip(*parts, strict=True)))

    def _layer(self, sums: list[Expr]) -> dict[Expr, Interval]:
        """As `_sum`, in a loop, for sums of the same terms. The offset is the weight of one more term, which is 1.

        Gives nothing if a weight is so small or so large that `_sum` must treat it apart.
        """
        rows = weights_of(sums)
        moderate = (np.abs(rows) > _TINY) & (np.abs(rows) < 1 / _TINY)
        moderate[:, 0] |= [not row.data[0] for row in sums]
        if not moderate.all():
            return {}
        terms = [self(g.ONE), *(self.known[term] for term in sums[0].args)]
        lows, highs = zip(*(term.widened((len(terms) + 1) * EPSILON) for term in terms), strict=True)
        ends = dense(self.code, rows, lows, False, highs), dense(self.code, rows, highs, False, lows)
        return dict(zip(sums, map(Interval, *ends), strict=True))


def _finite_inside(low: Value, high: Value) -> Interval:
    return Interval(low.at_most(_LARGE), high.at_least(-_LARGE))


def product(x: Interval, y: Interval) -> Interval:
    x, y = x.widened(EPSILON), y.widened(EPSILON)
    corners = [a * b for a in x for b in y]  # One that is 0 times infinity is NaN, and is skipped unless it is first.
    return _finite_inside(reduce(lambda a, b: a.at_most(b), corners), reduce(lambda a, b: a.at_least(b), corners))


def _absolute(x: Interval) -> Interval:
    return Interval(x.low.at_least(-x.high).at_least(0.0), x.high.at_least(-x.low))


def _power(x: Interval, exponent: int) -> Interval:
    if exponent == 1:
        return x
    if exponent % 2:
        return product(_power(x, exponent - 1), x)
    low, high = _absolute(_power(x, exponent // 2)).widened(2 * EPSILON)
    low = low.at_least(0.0)
    return _finite_inside(low * low, high * high)


def _inverse(x: Interval) -> Interval:
    """An end at 0 gives an infinite one, and an interval across 0 gives everything."""
    one, infinity, (low, high) = x.low.like(1.0), x.low.like(math.inf), x.widened(2 * EPSILON)
    found = Interval(high.equals(0.0).select(-infinity, one / high), low.equals(0.0).select(infinity, one / low))
    return Interval(-infinity, infinity).where((low < 0.0) & (high > 0.0), found.widened(EPSILON))


def _wave(op: str, x: Interval) -> Interval:
    """The slopes of sin and cos are at most 1."""
    middle = x.low * 0.5 + x.high * 0.5
    value, reach = function(op, middle), (x.high - middle).at_least(middle - x.low)
    reach = (reach + size(value) * LIBRARY + size(middle) * REDUCTION) * (1 + 4 * EPSILON)
    whole = Interval(middle.like(-1.0), middle.like(1.0))
    return Interval((value - reach).at_least(-1.0), (value + reach).at_most(1.0)).where(reach < 2.0, whole)


def _rising(op: str, x: Interval) -> Interval:
    first, last = _RISING[op]
    low, high = (function(op, end.at_least(first).at_most(last)) for end in x)
    # exp underflows to 0, which widening would leave as it is.
    return _finite_inside(low, high.at_least(_TINY) if op == "exp" else high).widened(LIBRARY)
