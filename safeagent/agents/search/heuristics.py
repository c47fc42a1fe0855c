"""Admissible heuristics, derived from the model.

Take any function f of the state. If no sample lowers f by more than r times its cost, and f / r - terminal cost is at
most m wherever a plan can enter the goal, then the cost to go is at least f / r - m. Branch and bound, in the checker's
arithmetic, proves an r and an m. For f = L this is Theorem 7.8 of Perkins (2002), a sample at a time. For a heuristic
that the formulation states, it is the part that can be proved, so a wrong one can slow the search but not mislead it.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from safeagent.agents.search.sample_bounds import Array, SampleBounds
from safeagent.check.steps.derivative import derivative
from safeagent.model import calculus
from safeagent.model import graph as g
from safeagent.model.formulation import Formulation
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import scatter

_WORK = 2e8  # For each bound, in about nanoseconds.
_ROUNDING = 1e-12


class Scaled(NamedTuple):
    """The admissible heuristic `scale` * f - `offset`."""

    expression: Expr
    scale: float
    offset: float

    def describe(self, f: str) -> str:
        return f"{self.scale:.3g} {f} {'+' if self.offset < 0 else '-'} {abs(self.offset):.3g}"


class Derivation:
    """What can be proved about the costs of one formulation. Each part is worked out when it is first asked for."""

    def __init__(self, formulation: Formulation) -> None:
        self.core, self.samples = formulation.core, SampleBounds(formulation.core)
        self._period = float(self.core.period)
        self._costs = [self.samples.now(self.core.cost.rate), self.samples.after(self.core.cost.sample)]

    def _spent(self, low: Array) -> Array:
        """The least cost of a sample, from lower bounds on roots that begin with `_costs`."""
        return low[0] * self._period + low[1]

    @cached_property
    def least_cost(self) -> float:
        """No sample costs less."""
        most = self.samples.greatest(self._costs, lambda low, _: -self._spent(low), lambda x: x / 2, _WORK / 8)
        return 0.0 if abs(most) < _ROUNDING else -most

    @cached_property
    def least_sample_cost(self) -> float:
        """A lower bound on `cost.sample` alone."""
        return -self.samples.greatest(self._costs[1:], lambda low, _: -low[0], lambda x: x + abs(x) / 2, _WORK / 8)

    @cached_property
    def least_terminal(self) -> float:
        """No plan pays less on entering the goal."""
        offset = self._offset(ZERO) if self.core.cost.terminal is not ZERO else 0.0
        return 0.0 if abs(offset) < _ROUNDING else -offset

    @cached_property
    def lyapunov(self) -> Scaled | None:
        return self._scaled(self.core.tasks[0].lyapunov)

    @cached_property
    def stated(self) -> Scaled | None:
        return self._scaled(self.core.heuristic)

    def _scaled(self, function: Expr | None) -> Scaled | None:
        if function is None or self.least_cost < 0 or not 0 < (fall := self._fall(function)) < math.inf:
            return None
        scale = (1 - _ROUNDING) / fall
        offset = self._offset(g.const(scale) * function)
        if not math.isfinite(offset):
            return None
        return Scaled(g.const(scale) * function - g.const(offset), scale, offset)

    def _fall(self, function: Expr) -> float:
        """The most that `function` falls for each unit of cost."""
        samples, core = self.samples, self.core
        now, after = samples.now(function), samples.after(function)
        rate, smooth = ZERO, g.all_of(_defined(now), _defined(after))
        if samples.flows:
            if not samples.joins_at_seams(function):
                return math.inf
            rate = derivative(now, dict(zip(core.symbols, core.dynamics, strict=True)))
            smooth = g.all_of(smooth, calculus.differentiable(now))

        def measure(low: Array, high: Array) -> Array:
            fall, spent = high[2] * self._period + high[3], self._spent(low)
            return np.where(low[4] < 1, np.inf, np.where(fall <= 0, 0, np.where(spent > 0, fall / spent, np.inf)))

        return samples.greatest([*self._costs, -rate, now - after, smooth], measure, lambda x: 1.01 * x, _WORK)

    def _offset(self, estimate: Expr) -> float:
        """The most by which `estimate` exceeds the terminal cost on entering the goal."""
        core, excess = self.core, estimate - self.core.cost.terminal
        values = Compiled([excess], core.symbols, fast=True)(scatter(core.states, np.random.default_rng(0), 256))
        slack = np.ptp(values[np.isfinite(values)]) / 500 if np.isfinite(values).any() else 0.0
        roots = [g.all_of(core.tasks[0].goal or FALSE, core.tasks[0].safe), excess]

        def measure(_: Array, high: Array) -> Array:
            return np.where(high[0] > 0, high[1], -np.inf)

        def good_enough(seen: float) -> float:
            return float(seen + slack + _ROUNDING)

        # The first is tighter at the goal's edge. The second leaves out the parts of it where no plan can enter.
        return min(
            self.samples.greatest_anywhere(roots, measure, good_enough, _WORK / 8),
            self.samples.greatest([self.samples.after(root) for root in roots], measure, good_enough, _WORK / 4),
        )


def _defined(expression: Expr) -> Expr:
    """Where every part of an expression has a value, but for the branches that are not taken."""

    def visit(node: Expr, inner: list[Expr]) -> Expr:
        if node.op == "ite":
            return g.all_of(inner[0], g.ite(node.args[0], inner[1], inner[2]))
        need = {"sqrt": calculus.nonnegative, "log": calculus.positive, "inv": calculus.nonzero}.get(node.op)
        own = g.le(node.args[0] ** 2, 1) if node.op == "asin" else TRUE if need is None else need(node.args[0])
        return g.all_of(own, *inner)

    return g.fold([expression], visit)[0]


derive = lru_cache(maxsize=8)(Derivation)
