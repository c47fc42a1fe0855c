"""Rigorous bounds on what one sample can do, over every state that a plan can pass through."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, seen
from safeagent.model.graph import FALSE, ZERO, Expr
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.numeric.simulator import nominal
from safeagent.numeric.tape import cost

Array = np.ndarray
Measure = Callable[[Array, Array], Array]  # From lower and upper bounds on some roots, an upper bound on a quantity.

_SPLITS = 1024  # The worst boxes are split, this many in a round.
_ROUNDS = 80
_PAD = 1e-12  # Covers the rounding of the few operations that are done here and not by `enclose`.


class Samples:
    """Bounds over every admissible sample of every action, from a safe state outside the goal.

    A root is an expression of the state and the inputs. For a map it is read where the sample starts, and for a flow
    at every moment of the sample. `after` is the state that the sample ends in, as such expressions.
    """

    def __init__(self, core: Core) -> None:
        self.core, self.task = core, core.tasks[0]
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

        self._low, self._high = np.array([x.box for x in core.states]).T.copy()
        self._integer = np.array([x.integer for x in core.states])
        loose = np.array([not (x.periodic or x.saturate) for x in core.states])
        confined = set(g.conjuncts(core.in_range)) <= set(g.conjuncts(self.task.safe))
        self._sizes = np.where(np.isfinite(self._high - self._low), np.maximum(self._high - self._low, _PAD), 1.0)
        self._walls = np.where(loose & confined, self._low, -np.inf), np.where(loose & confined, self._high, np.inf)
        if core.samples > 1:  # Within an action the state need only be safe, and may be out of range.
            self._low[loose], self._high[loose] = self._walls[0][loose], self._walls[1][loose]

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

    def _record(self, roots: Sequence[Expr], inputs: bool = True) -> Tape:
        variables = [*self.core.symbols, *(u.symbol for u in self.core.inputs if inputs)]
        return record(g.substitute(roots, self.fixed), variables, len(self.core.states))

    @cached_property
    def _choices(self) -> Tape:
        live = g.all_of(self.task.safe, g.negate(self.task.goal or FALSE))
        laws = [u for action in self.core.actions for u in action.law]
        return self._record([live, *(self.core.seen(laws) if self.core.time == "continuous" else laws)], inputs=False)

    @cached_property
    def _field(self) -> Tape:
        return self._record(self.core.dynamics)

    def _inputs(self, low: Array, high: Array, actions: Array) -> tuple[Array, Array]:
        """The boxes with each one's action's inputs appended. An input beyond its limits is not admissible."""
        bounds, count = enclose(self._choices, low, high), len(self.core.inputs)
        places = (1 + actions[:, None] * count + np.arange(count), np.arange(len(low))[:, None])
        least, most = np.array([u.box for u in self.core.inputs]).reshape(-1, 2).T
        inputs = [np.clip(side[places], least, most) for side in (bounds.low, bounds.high)]
        return np.hstack([low, inputs[0]]), np.hstack([high, inputs[1]])

    def _sweep(self, low: Array, high: Array, actions: Array) -> tuple[Array, Array]:
        """Boxes of states and inputs that hold the flow for a period. B does if it holds x + [0, period] f(B)."""
        d, period = len(self.core.states), float(self.core.period) * (1 + _PAD)
        trial, found = (low, high), np.zeros(len(low), bool)
        best = [np.tile(wall, (len(low), 1)) for wall in self._walls]
        held = self._inputs(low, high, actions)

        def with_inputs(low: Array, high: Array) -> tuple[Array, Array]:
            if self.core.time == "continuous":
                return self._inputs(low, high, actions)
            return np.hstack([low, held[0][:, d:]]), np.hstack([high, held[1][:, d:]])

        for _ in range(5):
            rates = enclose(self._field, *with_inputs(*trial))
            down, up = period * np.minimum(rates.low.T, 0), period * np.maximum(rates.high.T, 0)
            reach = low + down - _PAD * np.abs(low), high + up + _PAD * np.abs(high)
            inside = ((trial[0] <= reach[0]) & (reach[1] <= trial[1])).all(axis=1) & ~found
            best[0][inside], best[1][inside] = reach[0][inside], reach[1][inside]
            if (found := found | inside).all():
                break
            spare = (up - down) / 8 + period * self._sizes / 1000
            trial = np.fmax(reach[0] - spare, -np.inf), np.fmin(reach[1] + spare, np.inf)
        return with_inputs(np.clip(best[0], *self._walls), np.clip(best[1], *self._walls))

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

    def _upper(self, tape: Tape, measure: Measure, low: Array, high: Array) -> Array:
        live, count = np.flatnonzero(enclose(self._choices, low, high).high[0] > 0), len(self.core.actions)
        result, owners, actions = np.full(len(low), -np.inf), live.repeat(count), np.tile(np.arange(count), len(live))
        if not len(live):
            return result
        low, high = (self._sweep if self.flows else self._inputs)(low[owners], high[owners], actions)
        paths = np.arange(len(low))
        if self._turns:
            low, high, paths = self._turn(low, high, paths)
        bounds = enclose(tape, low, high)
        # Each root is bounded over the whole path, since two of them may be read at different moments of it.
        least, most = bounds.low[:, : len(actions)].copy(), bounds.high[:, : len(actions)].copy()
        np.minimum.at(least.T, paths[len(actions) :], bounds.low.T[len(actions) :])
        np.maximum.at(most.T, paths[len(actions) :], bounds.high.T[len(actions) :])
        result[live] = np.fmin(measure(least, most), np.inf).reshape(-1, count).max(axis=1)
        return result

    def greatest(
        self, roots: Sequence[Expr], measure: Measure, good_enough: Callable[[float], float], work: float
    ) -> float:
        """An upper bound on `measure` over all samples, by branch and bound.

        It is refined until it is at most `good_enough` of the greatest value seen at a point, or for about `work`
        nanoseconds as `tape.cost` counts them.
        """
        tape = self._record(roots)
        each = len(self.core.actions) * (cost(tape) + cost(self._choices) + self.flows * 3 * cost(self._field) + 200)
        low, high, seen_value = self._low[None], self._high[None], -np.inf
        with np.errstate(all="ignore"):
            uppers = self._upper(tape, measure, low, high)
            for _ in range(_ROUNDS):
                target = good_enough(seen_value) if seen_value > -np.inf else -np.inf
                rough = np.flatnonzero((uppers > target) & (low < high).any(axis=1))
                rough = rough[np.argsort(-uppers[rough], kind="stable")[:_SPLITS]]
                if not len(rough) or work < 0 or seen_value == np.inf:
                    break
                work -= 3 * len(rough) * each
                middle, new_low, new_high = self._split(low[rough], high[rough])
                found = self._upper(tape, measure, np.vstack([middle, new_low]), np.vstack([middle, new_high]))
                seen_value = max(seen_value, found[: len(rough)].max())
                rest = np.setdiff1d(np.flatnonzero(uppers > -np.inf), rough, assume_unique=True)
                uppers = np.concatenate([uppers[rest], np.minimum(found[len(rough) :], np.tile(uppers[rough], 2))])
                low, high = np.vstack([low[rest], new_low]), np.vstack([high[rest], new_high])
        return float(uppers.max())

    def _split(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """A point in each box, and the halves of each across its widest side. An unbounded side is cut ever further."""
        outward = np.where(
            np.isfinite(low), low + np.abs(low) + 1, np.where(np.isfinite(high), high - abs(high) - 1, 0)
        )
        middle = np.where(np.isfinite(high - low), low / 2 + high / 2, outward)
        middle = np.where(self._integer, np.floor(middle), middle)
        widths = np.where(np.isfinite(high - low), high - low, self._sizes / (1 + np.abs(middle))) / self._sizes
        side = (np.arange(len(low)), widths.argmax(axis=1))
        first_high, second_low = high.copy(), low.copy()
        first_high[side], second_low[side] = middle[side], middle[side] + self._integer[side[1]]
        return middle, np.vstack([low, second_low]), np.vstack([first_high, high])
