"""Look for a run that breaks the promise, under disturbances that vary in time. Only the checker's word counts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property

import numpy as np

from safeagent.check.rules.horizon import FAULTS, Run, failure_of, must_end_in_goal, refuting_loop
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import Loop, period_of
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import PROMISES, Start
from safeagent.model.errors import ModelError
from safeagent.model.graph import Expr
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import GOAL, INADMISSIBLE, Simulator
from safeagent.prove.outcomes import Refutation
from safeagent.prove.pointwise import exact_point
from safeagent.prove.tube import schedule

_FAR = 10**9  # The margin of a comparison of the time, which no choice can change.
_UNBOUNDED = 1000.0  # Where the search ends on a side that has no bound.
_SIMULATED_STEPS = 8


def _margin(predicate: Expr, clock: Expr | None) -> Expr:
    """How amply `predicate` holds: negative where it fails."""

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if g.is_atom(node):
            return g.ite(node, g.const(_FAR), g.const(-_FAR)) if g.variables(node) == [clock] else -node.args[0]
        result = g.const(_FAR if node.op == "and" else -_FAR)
        for arg in args:
            result = g.extreme("min" if node.op == "and" else "max", result, arg)
        return result

    return g.fold([predicate], visit, g.is_atom)[0]


def _within(low: np.ndarray, high: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Points of a box, from numbers that are -1 at its low side and 1 at its high one, and are clipped to those."""
    low, high = (
        np.where(np.isinf(low), np.minimum(high, 0) - _UNBOUNDED, low),
        np.where(np.isinf(high), np.maximum(low, 0) + _UNBOUNDED, high),
    )
    return np.where(shares <= -1, low, np.where(shares >= 1, high, (low + high) / 2 + shares * (high - low) / 2))


class Falsifier:
    """Its methods raise Refutation, or return. With a choice of actions, or with noise, one run refutes nothing."""

    def __init__(self, setting: Setting, samples: int) -> None:
        self.setting, self.core, self.samples = setting, setting.core, samples
        self.possible = len(self.core.actions) == 1 and not self.core.noises
        self.some_stray = False  # A simulated run did not reach the goal, or did not stay in one that is to be kept.
        self._loose = [w for w in self.core.disturbances if not w.constant]
        self._least, self._most = np.array([w.box for w in self._loose]).reshape(-1, 2).T

    @cached_property
    def _loop(self) -> Loop:
        return refuting_loop(self.core)

    @cached_property
    def _coarse(self) -> Tube:
        return Tube(self._loop, min(schedule.MOST_GENERATORS, 2 * self._loop.coordinates))

    def confirm(self, start: Start, point: np.ndarray, values: np.ndarray, substeps: Sequence[int]) -> None:
        """`values` has a row of disturbances for each sample."""
        core = self.core
        exactly = cache(lambda row: exact_point(self._loose, _short(row)))
        given = (*start.ranges, *self.setting.given[len(core.states) :])
        first = exact_point(given, _short(point))
        first |= {x: _rational(value, first) for x, value in self.setting.tied.items()}
        run = Run(first, [exactly(tuple(row)) for row in values.tolist()])
        for steps in substeps if self._loop.flows else substeps[:1]:
            if failure := failure_of(core, self._loop, run, steps):
                when = f"{float(failure.samples * period_of(core)):g}" if core.time != "step" else failure.samples
                name, unit = core.actions[0].name, "step" if core.time == "step" else "time"
                missed = "is not in the goal at" if must_end_in_goal(core) else "has not entered the goal by"
                what = f"{FAULTS[failure.fault]} by" if failure.fault in FAULTS else missed
                reason = f"From this start, {name} {what} {unit} {when}."
                if not failure.samples and failure.fault != Fault.NONE:
                    raise Refutation("start", run.start, "This start is unsafe, or out of range.")
                named = [{x.data[0]: value for x, value in row.items()} for row in run.disturbances[: failure.samples]]
                raise Refutation("run", run.start, reason, name, run=named)

    def _under_steady(self, start: Start, point: np.ndarray, shares: np.ndarray, substeps: int) -> None:
        """Most such runs plainly keep the promise, which a coarse tube shows for far less than `confirm` costs."""
        tube, values = self._coarse, _within(self._least, self._most, shares)
        point = np.where([v.integer for v in self.setting.given], np.round(point), point)
        values = np.where([w.integer for w in self._loose], np.round(values), values)
        outcome = tube.begin(self.setting.states_in(Zonotope.box(point, point)))
        if outcome.fault == Fault.NONE and not outcome.arrived:
            outcome = tube.advance(self.samples, 1, np.column_stack([values, values]))
        promise = self.core.promise
        if outcome.fault != Fault.NONE or (promise.has_goal and not (outcome.arrived and promise.ends_at_goal)):
            ladder = [1] * bool(outcome.certain and substeps > 1) + [substeps]
            self.confirm(start, point, np.tile(values, (self.samples, 1)), ladder)

    def from_point(self, start: Start, point: np.ndarray, substeps: int) -> None:
        """With each disturbance at the middle of its range, and then with all at one end or the other."""
        for share in (0.0, 1.0, -1.0)[: (3 if self._loose else 1) * self.possible]:
            self._under_steady(start, point, np.full(len(self._loose), share), substeps)

    def from_corners(self, start: Start, substeps: int) -> None:
        rng, (low, high) = np.random.default_rng(0), self.setting.box_to_cut(start)
        corners = rng.choice([-1.0, 1.0], (schedule.CORNERS, len(low) + len(self._loose)))
        corners[:2] = [[1.0], [-1.0]]
        for corner in corners if self.possible else ():
            self._under_steady(start, _within(low, high, corner[: len(low)]), corner[len(low) :], substeps)

    def by_simulation(self, start: Start, substeps: int, generations: int = schedule.GENERATIONS) -> None:
        """The cross-entropy method, over the start and the disturbances' values in turn, for the least margin."""
        if not self.possible:
            return
        rng, (low, high) = np.random.default_rng(0), self.setting.box_around(start)
        size, segments = len(low), min(self.samples, schedule.SEGMENTS)
        segment_of = np.arange(self.samples) * segments // self.samples
        shape = (schedule.POPULATION, segments, len(self._loose))
        flips = rng.random(shape) < rng.random((schedule.POPULATION, 1, 1)) ** 2  # Some switch rarely, some often.
        signs = rng.choice([-1.0, 1.0], (shape[0], 1, shape[2])) * (-1.0) ** np.cumsum(flips, axis=1)
        shares = np.hstack([rng.uniform(-1.5, 1.5, (shape[0], size)), signs.reshape(shape[0], -1)])
        with suppress(ModelError):  # The simulator refuses this model.
            for generation in range(generations):
                points = _within(low, high, shares[:, :size])
                values = _within(self._least, self._most, shares[:, size:].reshape(shape))[:, segment_of]
                margins = self._margins(start, points, values, substeps)
                best = np.argsort(margins, kind="stable")[: schedule.ELITE]
                # The last generation's failure is the plainest, but an early one may do.
                if margins[best[0]] < 0 and (generation % 3 == 0 or generation == generations - 1):
                    self.confirm(
                        start, points[best[0]], values[best[0]], [substeps, min(16 * substeps, schedule.MOST_SUBSTEPS)]
                    )
                elite = np.clip(shares[best], -1.2, 1.2)
                shares = 1.3 * elite.mean(0) + (elite.std(0) + 0.1) * rng.standard_normal(shares.shape)
                shares[: len(elite) // 4] = elite[: len(elite) // 4]

    @cached_property
    def _simulator(self) -> Simulator:
        core, period = self.core, period_of(self.core)
        if not core.promise.ends_at_goal:
            core = replace(core, promise=PROMISES["remains"], tasks=(replace(self.setting.task, goal=None),))
        return Simulator(replace(core, samples=1, period=period, step=period))

    @cached_property
    def _tests(self) -> Compiled:
        core, task = self.core, self.setting.task
        clock = core.clock.symbol if core.clock else None
        roots = [_margin(g.all_of(task.safe, core.in_range), clock), _margin(task.goal or g.FALSE, clock)]
        return Compiled(roots, core.symbols, fast=True)

    def _margins(self, start: Start, points: np.ndarray, values: np.ndarray, substeps: int) -> np.ndarray:
        """For each run, the least margin of safety before the goal or, if that is less, the best margin of the goal."""
        core, simulator = self.core, self._simulator
        simulator.substeps = 1 if core.time == "step" else max(_SIMULATED_STEPS, substeps)
        whole = [v.integer for v in self.setting.given]
        points = np.where(whole, np.round(points), points)
        states, constant = points[:, : len(core.states)], np.array([w.constant for w in core.disturbances], bool)
        starts = Compiled([start.condition], core.symbols, fast=True)(states)[:, 0] > 0
        uncertain = np.empty((len(points), len(constant)))
        uncertain[:, constant] = points[:, len(core.states) :]
        safety, nearest = self._tests(states).T.copy()
        lately = np.full(len(points), np.inf)  # The least margin of the goal toward the end.
        for sample in range(self.samples):
            uncertain[:, ~constant] = values[:, sample]
            going = (nearest < 0) | (not core.promise.ends_at_goal)
            if sample and not going.any():
                break
            states, _, _, flags = simulator.run(states, 0, uncertain)
            if core.clock:
                states[:, -1] = float((sample + 1) * simulator.core.period)
            safe, goal = np.nan_to_num(self._tests(states), nan=-_FAR).T
            safety = np.where(
                going, np.minimum(safety, np.where(flags & INADMISSIBLE, np.minimum(safe, -1e-300), safe)), safety
            )
            nearest = np.maximum(nearest, np.where(flags & GOAL, np.maximum(goal, 0.0), goal))
            lately = np.minimum(lately, goal) if 4 * sample >= 3 * self.samples else lately
        reached = lately if core.promise.keeps_goal else nearest
        self.some_stray |= core.promise.has_goal and bool((starts & (reached < 0)).any())
        nearest = goal if must_end_in_goal(core) else nearest
        late = core.promise.has_goal and core.within is not None
        return np.where(starts, np.minimum(safety, nearest) if late else safety, np.inf)


def _rational(value: Expr, point: dict[Expr, Fraction]) -> Fraction:
    """Exactly, if it is rational there. If not, no rational point is that start, and any number will do."""
    (found,) = g.substitute([value], {x: g.const(at) for x, at in point.items()})
    return found.data if found.op == "const" else Fraction(0)


def _short(numbers: Iterable[float]) -> list[Fraction]:
    """With twelve digits, which takes a bound that was rounded outward back to what was written."""
    return [Fraction(f"{number:.12g}") for number in numbers]
