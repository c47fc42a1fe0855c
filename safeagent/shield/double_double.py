"""Arithmetic in pairs of doubles, about 32 digits, with a running bound on the error that is 0 while there is none.

It rests on two error-free transformations (Ogita, Rump and Oishi 2005), and is written out as straight-line code.
The elementary functions are only as accurate as the C library's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.graph import Expr
from safeagent.numeric.assembly import Code, Value
from safeagent.shield.intervals import (
    EPSILON,
    LIBRARY,
    REDUCTION,
    Interval,
    Truth,
    compared,
    constant_truth,
    function,
    joined,
    size,
)
from safeagent.shield.quotients import as_quotient, same_sign

_SLACK = 1 + 2.0**-20  # Covers the rounding of the error bounds themselves, and the low part beside the high one.
_UNDERFLOWS = 2.0**-960  # From here down, the error of a product may be too small for a double,
_LOST = 2.0**-1070  # and this much of it may be lost.
_SLOPES = {"sin": 1.0, "cos": 1.0, "tanh": 1.0, "atan": 1.0, "erf": 1.13}


class Ball(NamedTuple):
    """Every number within `error` of high + low. The double nearest to that sum is `high`."""

    high: Value
    low: Value
    error: Value

    def where(self, condition: Value, otherwise: Ball) -> Ball:
        return Ball(*(a if a is b else condition.select(a, b) for a, b in zip(self, otherwise, strict=True)))

    @property
    def signs(self) -> Interval:
        """Its ends have the least and the greatest sign in the ball."""
        return Interval(self.high - self.error * _SLACK, self.high + self.error * _SLACK)

    @property
    def interval(self) -> Interval:
        reach = (size(self.low) + self.error) * _SLACK
        inexact = Interval(self.high - reach, self.high + reach).widened(EPSILON)
        return Interval(self.high, self.high).where(reach.equals(0.0), inexact)


class DoubleDoubles:
    """Works out expressions, given a value and an error for each variable."""

    def __init__(self, code: Code, variables: Mapping[Expr, tuple[Value, Value | None]]) -> None:
        self.code, self.zero = code, code.constant(0.0)  # No instruction is written for this very zero.
        self.known: dict[Expr, Any] = {
            x: Ball(value, self.zero, self.zero if error is None else error) for x, (value, error) in variables.items()
        }
        self.operands = 0  # So many have been written out.

    def __call__(self, root: Expr) -> Any:
        """A Ball for a number, and a Truth for a predicate."""
        for node in g.order([root], lambda node: node.constant or node in self.known or is_jump(node)):
            if node not in self.known:
                self.known[node] = self._constant(node) if node.constant else self._worked_out(node)
                self.operands += len(node.args)
        return self.known[root]

    def settle(self, node: Expr, found: Interval | Truth) -> None:
        """Take what is known of a node from elsewhere."""
        self.known[node] = found if isinstance(found, Truth) else self._around(found)

    def _around(self, x: Interval) -> Ball:
        return Ball(x.low, self.zero, x.high - x.low)

    def _constant(self, node: Expr) -> Ball | Truth:
        if node.op in g.PREDICATES:
            return constant_truth(self.code, node)
        if not math.isfinite(high := exact.nearest(node)):
            return Ball(self.code.constant(math.nan), self.zero, self.code.constant(math.nan))
        low = exact.nearest(node - g.const(high))
        error = max(map(abs, exact.bounds(node - g.const(high) - g.const(low))))
        return Ball(*(self.code.constant(part) if part else self.zero for part in (high, low, error)))

    def _worked_out(self, node: Expr) -> Ball | Truth:
        if g.is_atom(node):
            return compared(node.op, self(same_sign(node.args[0])).signs)
        if node.op == "floor":
            return self._floor(node.args[0])
        args = [self.known[arg] for arg in node.args]
        match node.op, args:
            case "and" | "or", _:
                return joined(node.op, args)
            case "sum", _:
                terms = [self._scaled(self(g.const(w)), w, x) for w, x in zip(node.data[1], args, strict=True)]
                return reduce(self._add, terms, self(g.const(node.data[0])))
            case "mul", [x, y]:
                return self._multiply(x, y)
            case "pow", [x]:
                half = self(node.args[0] ** (node.data // 2))
                return self._multiply(self._multiply(half, half), x) if node.data % 2 else self._multiply(half, half)
            case "inv", [x]:
                return self._inverse(x)
            case "abs", [x]:
                return self._negated(x).where(x.high < 0.0, x)
            case "min" | "max", [x, y]:
                return self._extreme(x, y, node.op == "min")
            case "ite", [truth, x, y]:
                gap = self._add(x, self._negated(y))
                either = x._replace(error=x.error + size(gap.high) + gap.error)
                return x.where(truth.sure, either.where(truth.possible, y))
            case "sqrt", [x]:
                return self._root(x)
            case op, [x] if op in (*_SLOPES, "exp", "log", "asin"):
                return self._function(op, x)
        raise NotImplementedError(f"the shield cannot work out {node!r} in pairs of doubles")

    def _sizes(self, *parts: Value) -> Value:
        found = [size(part) for part in parts if part is not self.zero]
        return reduce(lambda a, b: a + b, found) if found else self.zero

    def _times(self, a: Value, b: Value) -> Value:
        """A bound on |a b|, which is 0 only if that is."""
        if a is self.zero or b is self.zero:
            return self.zero
        return size(a * b) + size(a).at_most(size(b)).at_most(_LOST)

    def _two_sum(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The rounded sum, and exactly what it lacks."""
        if a is self.zero or b is self.zero:
            return (b if a is self.zero else a), self.zero
        total = a + b
        share = total - a
        return total, (a - (total - share)) + (b - share)

    def _two_product(self, a: Value, b: Value, whole: bool) -> tuple[Value, Value, Value]:
        """The rounded product, what it lacks, and what underflow took from that: nothing, if a factor is `whole`."""
        if a is self.zero or b is self.zero:
            return self.zero, self.zero, self.zero
        product = a * b
        lost = (size(product) < _UNDERFLOWS).select(size(a).at_most(size(b)).at_most(_LOST), self.zero)
        return product, a.call("fma", b, -product), self.zero if whole else lost

    def _negated(self, x: Ball) -> Ball:
        return Ball(-x.high, x.low if x.low is self.zero else -x.low, x.error)

    def _add(self, x: Ball, y: Ball) -> Ball:
        high, carry = self._two_sum(x.high, y.high)
        low, first_rest = self._two_sum(x.low, y.low)
        low, second_rest = self._two_sum(low, carry)
        return Ball(*self._two_sum(high, low), self._sizes(x.error, y.error, first_rest, second_rest))

    def _scaled(self, weight: Ball, exactly: Any, x: Ball) -> Ball:
        if abs(exactly) == 1:
            return x if exactly > 0 else self._negated(x)
        return self._multiply(weight, x, exactly.denominator == 1)

    def _multiply(self, x: Ball, y: Ball, whole: bool = False) -> Ball:
        found = Ball(*self._two_product(x.high, y.high, whole))
        for a, b in ((x.high, y.low), (x.low, y.high)):
            found = self._add(found, Ball(*self._two_product(a, b, whole)))
        spread = self._times(x.error, self._sizes(*y)), self._times(y.error, self._sizes(x.high, x.low))
        return found._replace(error=self._sizes(found.error, self._times(x.low, y.low), *spread))

    def _inverse(self, x: Ball) -> Ball:
        """1 / x = q + (1 - q x) / x, for any q."""
        one = self(g.ONE)
        q = one.high / x.high
        rest = self._add(one, self._multiply(Ball(-q, self.zero, self.zero), x))
        correction, smallest = rest.high / x.high, (size(x.high) - x.error * _SLACK).at_least(0.0)
        error = self._sizes(rest.error, self._times(correction, x.error), rest.high * (4 * EPSILON)) / smallest
        return Ball(*self._two_sum(q, correction), error)

    def _root(self, x: Ball) -> Ball:
        """sqrt(x) = s + r / (sqrt(x) + s), where r = x - s**2. That is within r**2 / s**3 of s + r / (2 s)."""
        s = (x.signs.high < 0.0).select(x.high, x.high.at_least(0.0)).call("sqrt")
        rest = self._add(x, self._multiply(Ball(s, self.zero, self.zero), Ball(-s, self.zero, self.zero)))
        most = self._sizes(rest.high, rest.error)
        error = (rest.error + most * (most / (s * s) + 4 * EPSILON)) / s
        refined = Ball(*self._two_sum(s, rest.high / (s + s)), error)
        return refined.where(most < s * s, Ball(s, self.zero, (most * _SLACK).call("sqrt")))

    def _extreme(self, x: Ball, y: Ball, smaller: bool) -> Ball:
        gap = self._add(x, self._negated(y))
        first, second = (x, y) if smaller else (y, x)
        found, signs = first.where(gap.high < 0.0, second), gap.signs
        apart = (signs.low > 0.0) | (signs.high < 0.0)
        return found._replace(error=apart.select(found.error, found.error + gap.error))

    def _floor(self, argument: Expr) -> Ball:
        """With n the whole number nearest to top / bottom, this is n or n - 1, by the sign of top - n * bottom.

        The result's `high` is the least that the floor may be.
        """
        quotient, x = as_quotient(argument), self(argument)
        top, bottom = self(quotient.top), self(quotient.scale * quotient.bottom)
        n = (x.high + 0.5).call("floor")
        rest = self._add(top, self._multiply(Ball(-n, self.zero, self.zero), bottom, whole=True))
        below = compared("lt", rest.signs)
        decided = Interval(below.possible.select(n - 1.0, n), below.sure.select(n - 1.0, n))
        near = (self._sizes(rest.high, rest.error) * _SLACK < bottom.signs.low) & (size(n) < 2.0**53)
        return self._around(decided.where(near, Interval(*(end.call("floor") for end in x.interval))))

    def _function(self, op: str, x: Ball) -> Ball:
        """The library's value at `high`, which is exact at 0. The rest of the ball adds its width times a slope."""
        point, reach = x.high, self._sizes(x.low, x.error)
        if op == "asin":  # Rounding may have left the point just outside of the domain.
            point = (size(point) - reach <= 1.0).select(point.at_least(-1.0).at_most(1.0), point)
        value, infinity = function(op, point), point.like(math.inf)
        if op == "exp":
            spread = (reach < 1.0).select(value * reach * 2.0, infinity)
        elif op == "log":
            spread = reach / (point - reach).at_least(0.0)
        elif op == "asin":  # Its slope is at most 1 / sqrt(1 - |x|), and it changes by at most 3 sqrt(reach).
            room = (point.like(1.0) - size(point) - reach).at_least(0.0)
            spread = (reach.call("sqrt") * 3.0).at_most(reach / room.call("sqrt"))
        else:
            spread = (reach + size(point) * REDUCTION if op in ("sin", "cos") else reach) * _SLOPES[op]
        rounding = point.equals(1.0 if op == "log" else 0.0).select(self.zero, size(value) * LIBRARY + _LOST)
        return Ball(value, self.zero, spread + rounding)


def is_jump(node: Expr) -> bool:
    """A comparison or a floor, where the least error in an argument can change the result by much."""
    return g.is_atom(node) or node.op == "floor"
