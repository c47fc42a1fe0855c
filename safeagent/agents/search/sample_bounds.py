"""Rigorous bounds on what one sample can do, over every state that a plan can pass through.

Every enclosure is computed in the checker's arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from safeagent.agents.search.paths import PathBounds
from safeagent.check.steps.enclosure import Enclosure, work_of
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, seen
from safeagent.model.graph import FALSE, ZERO, Expr
from safeagent.numeric.maximise import upper_bound
from safeagent.numeric.simulator import nominal

Array = np.ndarray
Measure = Callable[[Array, Array], Array]  # From lower and upper bounds on some roots, an upper bound on a quantity.
Target = Callable[[float], float]

_PAD = 1e-12  # Covers the rounding of the few operations that are done here and not by the checker.
_OVERHEAD = 200  # The work on a box besides enclosing, in about nanoseconds.
_STEPS_PER_NANOSECOND = 8  # Of the steps that `work_of` counts.


def ends_on(enclosure: Enclosure, low: Array, high: Array) -> tuple[Array, Array]:
    """Lower and upper bounds, as (roots, boxes). A predicate's are 1 if it surely holds, and 0 if it surely fails."""
    least, most = zip(*enclosure.on(low, high), strict=True)
    return np.array(least, float), np.array(most, float)


def _nanoseconds(enclosure: Enclosure) -> float:
    return work_of(enclosure.tape) / _STEPS_PER_NANOSECOND


class SampleBounds:
    """Bounds over every admissible sample of every action, from a safe state outside the goal.

    A root is an expression of the state and the inputs. For a map it is read where the sample starts, and for a flow
    at every moment of the sample. `after` is the state that the sample ends in, as such expressions.
    """

    def __init__(self, core: Core) -> None:
        self.core, self.task = core, core.tasks[0]
        self._variables = [*core.symbols, *(u.symbol for u in core.inputs)]
        self.flows = core.time != "step"
        self.fixed = {w.symbol: g.const(nominal(w)) for w in (*core.disturbances, *core.noises)}
        angles = {x.symbol for x in core.states if x.periodic}
        resets = [y for x, y in zip(core.symbols, core.reset, strict=True) if y is not x]
        # A flow's boxes are cut at the seam and turned back into range, unless a reset could notice that.
        self._turns = self.flows and not angles & set(g.variables(*resets))
        self._states = [replace(x, periodic=False) if self._turns else x for x in core.states]
        unwrapped = replace(core, states=tuple(replace(x, periodic=False) for x in core.states))
        self._after = core.at(core.reset, unwrapped.settle)
        self._after = self._after if self.flows else core.at(core.dynamics, self._after)

        low, high = np.array([x.box for x in core.states]).T.copy()
        self._integer = np.array([x.integer for x in core.states])
        self._sizes = np.where(np.isfinite(high - low), np.maximum(high - low, _PAD), 1.0)
        # A state that need only be safe may be out of range: within an action, and in the goal.
        loose = np.array([not (x.periodic or x.saturate) for x in core.states])
        confined = set(g.conjuncts(core.in_range)) <= set(g.conjuncts(self.task.safe))
        self._walls = np.where(loose & confined, low, -np.inf), np.where(loose & confined, high, np.inf)
        self._ends = np.where(loose, self._walls[0], low), np.where(loose, self._walls[1], high)
        self._domain = self._ends if core.samples > 1 else (low, high)

    def now(self, expression: Expr) -> Expr:
        """An expression as it reads during the sample."""
        return seen(self._states, [expression])[0] if self.flows else expression

    def after(self, expression: Expr) -> Expr:
        """An expression as it reads once the sample has ended."""
        return self.core.at(self._after, seen([x for x in self._states if x.periodic], [expression]))[0]

    def joins_at_seams(self, function: Expr) -> bool:
        """Whether `function` is seen to have the same value at both ends of each angle's range."""

        def at(angle: Expr, end: Expr | None) -> Expr:
            there = g.substitute([function], {angle: end or ZERO})
            parts = [n for n in g.order(there, lambda n: n.constant) if n.constant and n.op not in g.PREDICATES]
            values = {part: exact.nearest(part) for part in parts}
            return g.substitute(there, {p: g.const(round(v, 15)) for p, v in values.items() if np.isfinite(v)})[0]

        return all(at(x.symbol, x.low) is at(x.symbol, x.high) for x in self.core.states if x.periodic)

    def enclosure(self, roots: Sequence[Expr], inputs: bool = True) -> Enclosure:
        """`roots` as functions of the states, and of the inputs if so asked."""
        return Enclosure(g.substitute(roots, self.fixed), self._variables if inputs else self.core.symbols)

    @cached_property
    def _live(self) -> Enclosure:
        return self.enclosure([g.all_of(self.task.safe, g.negate(self.task.goal or FALSE))], inputs=False)

    @cached_property
    def _laws(self) -> Enclosure:
        laws = [u for action in self.core.actions for u in action.law]
        return self.enclosure(self.core.seen(laws) if self.core.time == "continuous" else laws, inputs=False)

    @cached_property
    def _paths(self) -> list[PathBounds]:
        """One for each action under continuous feedback. Held inputs need only one."""
        core = self.core
        fields = [list(core.dynamics)]
        if core.time == "continuous":
            fields = [core.closed(replace(a, law=tuple(core.seen(a.law))), core.dynamics) for a in core.actions]
        period = -exact.float_below(-core.period)
        return [PathBounds(g.substitute(field, self.fixed), self._variables, period) for field in fields]

    def _inputs(self, low: Array, high: Array, actions: Array) -> tuple[Array, Array]:
        """The boxes with each one's action's inputs appended. An input beyond its limits is not admissible."""
        if not (count := len(self.core.inputs)):
            return low.copy(), high.copy()
        places = (actions[:, None] * count + np.arange(count), np.arange(len(low))[:, None])
        least, most = np.array([u.box for u in self.core.inputs]).T
        inputs = [np.clip(side[places], least, most) for side in ends_on(self._laws, low, high)]
        return np.hstack([low, inputs[0]]), np.hstack([high, inputs[1]])

    def _sweep(self, low: Array, high: Array, actions: Array) -> tuple[Array, Array]:
        """Boxes of states and inputs that hold the flow for a period."""
        d, (low, high) = len(self.core.states), self._inputs(low, high, actions)
        for index, paths in enumerate(self._paths):
            rows = actions == index if len(self._paths) > 1 else slice(None)
            low[rows], high[rows] = paths.on(low[rows], high[rows])
        low[:, :d], high[:, :d] = np.clip(low[:, :d], *self._walls), np.clip(high[:, :d], *self._walls)
        return self._inputs(low[:, :d], high[:, :d], actions) if self.core.time == "continuous" else (low, high)

    def _turn(self, low: Array, high: Array, owners: Array) -> tuple[Array, Array, Array]:
        """Move what is past a seam back into range, as further boxes."""
        for j, (least, most) in ((j, x.box) for j, x in enumerate(self.core.states) if x.periodic):
            turn, over, under = most - least, np.flatnonzero(high[:, j] > most), np.flatnonzero(low[:, j] < least)
            every = np.concatenate([np.arange(len(low)), over, under])
            shift = np.repeat([0, -turn, turn], [len(low), len(over), len(under)])
            low, high, owners = low[every], high[every], owners[every]
            low[:, j] = np.clip(low[:, j] + shift - _PAD * turn, least, most)
            high[:, j] = np.clip(high[:, j] + shift + _PAD * turn, least, most)
        return low, high, owners

    def _upper(self, roots: Enclosure, measure: Measure, low: Array, high: Array) -> Array:
        live, count = np.flatnonzero(self._live.on(low, high)[0].possible), len(self.core.actions)
        result, owners, actions = np.full(len(low), -np.inf), live.repeat(count), np.tile(np.arange(count), len(live))
        if not len(live):
            return result
        low, high = (self._sweep if self.flows else self._inputs)(low[owners], high[owners], actions)
        paths = np.arange(len(low))
        if self._turns:
            low, high, paths = self._turn(low, high, paths)
        lows, highs = ends_on(roots, low, high)
        # Each root is bounded over the whole path, since two of them may be read at different moments of it.
        least, most = lows[:, : len(actions)].copy(), highs[:, : len(actions)].copy()
        np.minimum.at(least.T, paths[len(actions) :], lows.T[len(actions) :])
        np.maximum.at(most.T, paths[len(actions) :], highs.T[len(actions) :])
        result[live] = np.fmin(measure(least, most), np.inf).reshape(-1, count).max(axis=1)
        return result

    def greatest(self, roots: Sequence[Expr], measure: Measure, good_enough: Target, work: float) -> float:
        """An upper bound on `measure` over all samples, by branch and bound.

        It is refined until it is at most `good_enough` of the greatest value seen at a point, or for about `work`
        nanoseconds.
        """
        enclosure = self.enclosure(roots)
        sweep = 3 * work_of(self._paths[0].field.tape) / _STEPS_PER_NANOSECOND if self.flows else 0
        each = len(self.core.actions) * (_nanoseconds(enclosure) + _nanoseconds(self._laws) + sweep + _OVERHEAD)
        upper = partial(self._upper, enclosure, measure)
        return upper_bound(upper, self._domain, self._sizes, self._integer, good_enough, work / each)

    def greatest_anywhere(self, roots: Sequence[Expr], measure: Measure, good_enough: Target, work: float) -> float:
        """As `greatest`, over every state that a sample might end in, whether or not one does."""
        enclosure = self.enclosure(roots, inputs=False)
        return upper_bound(
            lambda low, high: np.fmin(measure(*ends_on(enclosure, low, high)), np.inf),
            self._ends,
            self._sizes,
            self._integer,
            good_enough,
            work / (_nanoseconds(enclosure) + _OVERHEAD),
        )
