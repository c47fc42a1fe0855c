"""Proved upper bounds on a function over a set."""

import math
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Proof
from safeagent.check.refutation import refutes
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.steps.matrices import as_fraction
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.numeric import sampling
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.emptiness import near_the_middle
from safeagent.prove.falsify import LocalSearch
from safeagent.prove.pointwise import Attempt, Counterexample, exact_point


def decimal_above(value: float | Fraction, digits: int) -> Fraction:
    top, bottom = value.as_integer_ratio()
    return Fraction(Context(digits, ROUND_CEILING).divide(Decimal(top), Decimal(bottom)))


def value_at(function: g.Expr, point: dict[g.Expr, Fraction]) -> Fraction | None:
    """The value, or if it is irrational a number just below it."""
    value = exact.evaluate(function, point)
    if hasattr(value, "q"):
        return as_fraction(value)
    low = exact.bounds(function, point)[0]
    return Fraction(low) if math.isfinite(low) else None


class Incumbent:
    """The highest value of `function` yet seen at a point that surely lies in the set."""

    def __init__(
        self, variables: Sequence[Variable], given: Sequence[g.Expr], function: g.Expr, tries: int = 2
    ) -> None:
        fixed = {v.symbol: v.low for v in variables if v.low is not None and v.low is v.high}
        condition, self.function = g.substitute([g.all_of(*given), function], fixed)
        self.set = Obligation(tuple(v for v in variables if v.symbol not in fixed), g.conjuncts(condition), g.FALSE)
        self.value: Fraction | None = None
        self.point: dict[g.Expr, Fraction] = {}
        self.spread = 0.0
        if not self.set.variables:
            self.offer([])
            return
        self._local = LocalSearch(self.set, self.function)
        corners = sampling.corners(self.set.variables, schedule.BOUND_CORNERS)
        samples = sampling.sample(self.set.variables, condition, schedule.BOUND_SAMPLES)
        points = np.vstack([corners, samples if len(samples) else near_the_middle(self.set.variables)])
        values = self._local.values(points)
        feasible = (values[1:] <= 0).all(0)
        if feasible.any():
            bounded = all(np.isfinite(v.box).all() for v in self.set.variables)  # Or else samples may lie far out.
            self.spread = float(np.ptp(values[0, feasible])) if bounded else 0.0
            for point in points[feasible][np.argsort(-values[0, feasible], kind="stable")[:tries]]:
                self.offer(point, locally=not g.is_affine(self.function) or condition is not g.TRUE)

    def offer(self, values: Sequence[float | Fraction] | np.ndarray, locally: bool = False) -> None:
        point = exact_point(self.set.variables, values)
        value = value_at(self.function, point) if refutes(self.set, point) else None
        if value is not None and (self.value is None or value > self.value):
            self.value, self.point = value, point
        if locally and all(-1e100 < x < 1e100 for x in values):
            self.offer(self._local.maximise(np.array(values, float)))

    def learn(self, found: Counterexample) -> None:
        middle = sampling.corners(self.set.variables, 1)[-1]
        self.offer(
            [found.point.get(v.symbol, x) for v, x in zip(self.set.variables, middle, strict=True)], locally=True
        )


class Bound(NamedTuple):
    value: Fraction | None  # None if no bound was proved.
    seen: Fraction | None  # The function reaches at least this. None if the set seems empty.


def upper_bound(
    sets: Sequence[tuple[Sequence[Variable], Sequence[g.Expr]]], function: g.Expr, effort: Effort, digits: int = 7,
    relation: Callable[[g.Expr, Fraction], g.Expr] = g.le,
) -> Bound:  # fmt: skip
    """A number that is provably in `relation` to `function` on every set, and within about 10**-digits of the least."""
    incumbents = [Incumbent(variables, given, function) for variables, given in sets]
    room = Fraction(2, 10**digits)
    for _ in range(schedule.BOUND_TRIES):
        seen = max((s.value for s in incumbents if s.value is not None), default=None)
        scale = max(abs(seen or Fraction(0)), Fraction(min(max(s.spread for s in incumbents), 1e300)) / 1000) or 1
        bound = decimal_above((seen or 0) + room * scale / 2, digits + 1)
        if abs(bound) > 10**30:
            break
        results = [
            Attempt(obligation(v, given, relation(function, bound)), effort).decide(schedule.WORK_PER_BOUND)
            for v, given in sets
        ]
        if all(isinstance(result, Proof) for result in results):
            return Bound(bound, seen)
        for incumbent, result in zip(incumbents, results, strict=True):
            if isinstance(result, Counterexample):
                incumbent.learn(result)
        if not any(s.value is not None and s.value > bound for s in incumbents):
            room *= 30
        elif not all(np.isfinite(v.box).all() for v in sets[0][0]):
            room *= 10  # It may be unbounded, which larger strides show sooner.
    return Bound(None, seen)
