"""A flat cut through the state space, and what holds at each of its pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from safeagent.certificate import Certificate
from safeagent.certificate.risk import ExpectedDescent, NearlyLinear
from safeagent.certificate.tube import TubeProof
from safeagent.check.checker import require_checked
from safeagent.check.rules.horizon_policy import by_guards
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.program import bounded_noise
from safeagent.check.tube.loop import period_of
from safeagent.model import graph as g
from safeagent.model.core import Claim, Core
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.numeric import simulator as sim
from safeagent.numeric.compile import Compiled
from safeagent.numeric.starts import read_numbers, start_states
from safeagent.numeric.trajectory import Trajectory, simulate
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict
from safeagent.regions import regions_of
from safeagent.report.tubes import tubes_of
from safeagent.shield import Shield
from safeagent.shield.risk.shield import RiskShield

Array = np.ndarray

PIXELS = 280
_FEWEST_PIXELS = 24
_WORK = 4e8  # Operations of the simulator for one map.
_RUNS = 6
_HUGE = Fraction(10**300)
_FAR = 10.0  # How much of an infinite range is shown.


class Paint(IntEnum):
    OUTSIDE = 0
    UNSAFE = 1
    GOAL = 2
    REGION = 3
    DESCENDS = 4
    KEEPS = 5
    FAILS = 6
    WITHHELD = 7


def as_verdict(subject: Verdict | Certificate | Shield) -> Verdict:
    if isinstance(subject, Shield | RiskShield) and subject.certificate is not None:
        return _proved(subject.certificate)
    if isinstance(subject, Certificate):
        return _proved(subject)
    if not isinstance(subject, Verdict):
        raise ModelError(f"expected a verdict or a certificate, and got {type(subject).__name__}. Use verify() first.")
    return subject


@lru_cache(maxsize=2)
def _proved(certificate: Certificate) -> Proved:
    require_checked(certificate)
    return Proved(formulation=certificate.formulation, certificate=certificate)


@lru_cache(maxsize=2)
def failing_runs(verdict: Refuted) -> dict[str, Trajectory]:
    """A simulation from the counterexample of each action that was shown to fail there."""
    runs: dict[str, Any] = {}
    for name in verdict.disturbances or filter(None, [verdict.action]):
        try:
            runs[name] = replace(verdict, action=name).trajectory
        except (ModelError, OverflowError):  # The flow is too stiff to simulate, or the state is no double.
            continue
    return {name: run for name, run in runs.items() if run is not None and len(run.times) > 1}


def planes(core: Core) -> list[tuple[str, ...]]:
    """The states in pairs: each position with its own velocity, where the dynamics show one, then the rest."""
    names = [state.name for state in core.states if not (state.parameter or state.clock)]
    left, pairs = list(names), []
    for state, change in zip(core.states, core.dynamics[: len(names)] if len(names) > 2 else (), strict=False):
        drivers = [x.data[0] for x in g.variables(change) if x is not state.symbol]
        if len(drivers) > 1 and (index := state.name.partition("[")[2]):  # Of arrays, p[0] goes with v[0].
            drivers = [name for name in left if name in drivers and name.partition("[")[2] == index][:1]
        if len(drivers) == 1 and {state.name, drivers[0]} <= set(left):
            pairs.append((state.name, drivers[0]))
            left = [name for name in left if name not in pairs[-1]]
    if len(left) % 2 and len(names) > 1:
        left.insert(-1, next(name for name in names if name != left[-1]))
    return [*pairs, *(tuple(left[k : k + 2]) for k in range(0, len(left), 2))]


@lru_cache(maxsize=2)
def centre_of(verdict: Verdict) -> Array:
    """The state that slices pass through: where the trouble is, or else the middle of the region.

    For a proof by tubes it is where they end, so that the goal shows.
    """
    regions = regions_of(verdict)
    states = regions.core.states
    centre = np.array([sim.nominal(x) for x in states], float)
    if isinstance(verdict, Refuted):
        values = [verdict.counterexample.get(x.name, value) for x, value in zip(states, centre, strict=True)]
        return np.array([float(min(max(x, -_HUGE), _HUGE)) for x in values])
    if isinstance(verdict, Unknown) and (boxes := verdict.undecided):
        middle = np.nan_to_num(boxes.low[len(boxes) // 2] / 2 + boxes.high[len(boxes) // 2] / 2, posinf=0, neginf=0)
        known = dict(zip(boxes.names, middle, strict=True))
        centre = np.array([known.get(x.name, value) for x, value in zip(states, centre, strict=True)])
    elif isinstance(verdict, Proved) and regions.by_tubes:
        runs, hull = proved_runs(verdict), tubes_of(verdict.certificate).hull()
        centre = runs[0].rows[-1] if runs else (hull.low[-1] + hull.high[-1]) / 2 if len(hull.low) else centre
    elif not regions.certified(centre[None])[0] and len(points := regions.sample(512)):
        centre = points[np.argmin(np.nan_to_num(regions.height(points), nan=np.inf))]
    return np.where([x.integer for x in states], np.floor(centre), centre)


@lru_cache(maxsize=2)
def proved_runs(verdict: Proved) -> list[Trajectory]:
    """Simulations from a few starts, with random disturbances, for as long as a proof's tubes last.

    There are none if the proof goes from action to action, or if the starts lie on a surface that no draw would hit.
    """
    formulation, proof = verdict.certificate.formulation, verdict.certificate.tasks[0]
    assert isinstance(proof, TubeProof)
    core, tubes = formulation.core, tubes_of(verdict.certificate)
    if proof.action == by_guards(core) or Setting(core, core.tasks[0]).tied:
        return []
    samples = len(tubes.hull().low) + (len(tubes.returning.low) if tubes.returning else 0)
    samples *= round(tubes.period / float(period_of(core)))
    return _runs(formulation, proof.action, max(1, -(-samples // core.samples)), tubes.start)


def noisy_runs(verdict: Verdict) -> list[Trajectory]:
    """Simulations from a few starts, of the one action whose risk is proved."""
    proof = regions_of(verdict).risky
    assert isinstance(proof, NearlyLinear | ExpectedDescent)
    return _runs(verdict.formulation, proof.action, None, {})


def _runs(formulation: Formulation, action: int, repeat: int | None, start: dict[str, float]) -> list[Trajectory]:
    core, name = formulation.core, formulation.actions[action]
    return [
        simulate(formulation, name, start or dict(zip(core.names, row, strict=True)), repeat=repeat, seed=seed)
        for seed, row in enumerate(start_states(core, np.random.default_rng(0), _RUNS))
    ]


def limits_on(verdict: Verdict, names: Sequence[str]) -> g.Expr:
    """The part of the safe set that reads only these states, and so limits a projection of runs or tubes on them.

    It may also read the parameters, if all that is drawn has one value of them.
    """
    regions = regions_of(verdict)
    one_case = tubes_of(regions.certificate).start if regions.by_tubes else isinstance(verdict, Refuted)
    known = {*names, *(x.name for x in regions.core.states if x.parameter and one_case)}
    parts = g.conjuncts(regions.task.safe)
    return g.all_of(*(part for part in parts if all(x.data[0] in known for x in g.variables(part))))


def read_plane(plane: Sequence[Any], names: Sequence[str]) -> tuple[str, ...]:
    """The one or two of `names` that a user asked to see."""
    shown = (plane,) if isinstance(plane, str) else tuple(map(str, plane))
    if unknown := [name for name in shown if name not in names]:
        raise ModelError(f"there is no state {unknown[0]}. {suggest(unknown[0], names)}")
    if not 0 < len(shown) == len(set(shown)) <= 2:
        raise ModelError(f"plane={plane!r}: name one state, or two different ones.")
    return shown


def slice_of(verdict: Verdict, plane: Sequence[Any] | None, at: Mapping[Any, Any] | None) -> Slice:
    formulation = regions_of(verdict).formulation
    names = formulation.core.names
    shown = planes(formulation.core)[0] if plane is None else read_plane(plane, names)
    held = read_numbers(formulation, "at", at or {}, names, "state")
    through = tuple(held.get(name, float(x)) for name, x in zip(names, centre_of(verdict), strict=True))
    return _slice(verdict, tuple(map(names.index, shown)), through)


class Slice:
    """One or two states vary, and the others are held at their values in `through`."""

    def __init__(self, verdict: Verdict, shown: tuple[int, ...], through: tuple[float, ...]) -> None:
        self.verdict, self.shown, self.through = verdict, list(shown), np.array(through)
        self.regions = regions_of(verdict)
        self.core = self.regions.core
        self.variables = [self.core.states[j] for j in shown]
        self.held = {x.name: through[j] for j, x in enumerate(self.core.states) if j not in shown}

    def in_plane(self, predicate: g.Expr) -> g.Expr:
        fixed = {x.symbol: g.const(self.held[x.name]) for x in self.core.states if x.name in self.held}
        return g.substitute([predicate], fixed)[0]

    @cached_property
    def window(self) -> Array:
        """(shown, 2): the ranges, or less of them where the region is small, with a margin."""
        ranges = np.array([x.box for x in self.variables])
        middle = np.array([sim.nominal(x) for x in self.variables])[:, None]
        window = np.where(np.isfinite(ranges), ranges, middle + np.array([-_FAR, _FAR]))
        whole = np.array([x.integer for x in self.variables])
        if self.regions.certificate and self.regions.by_tubes:
            inside = np.vstack(tubes_of(self.regions.certificate).boxes())[:, self.shown]
        else:
            inside = sampling.sample(self.variables, self.in_plane(self.regions.predicate), 1024)
        if len(inside) > 16:
            low, high = inside.min(0), inside.max(0)
            near = np.column_stack([low - (high - low) / 5, high + (high - low) / 5]).clip(ranges[:, :1], ranges[:, 1:])
            bounded = np.isfinite(ranges).all(1)
            small = np.where(bounded, high - low < np.diff(window)[:, 0] / 2, high - low < 500)
            window = np.where((small & (low < high))[:, None], near, window)
        if not isinstance(self.verdict, Proved):
            trouble = centre_of(self.verdict)[self.shown]
            window = np.column_stack([np.minimum(window[:, 0], trouble), np.maximum(window[:, 1], trouble)])
        window = window.clip(-1e300, 1e300)
        window[whole] = np.round(window[whole]) + np.array([-0.5, 0.5])
        flat = np.diff(window)[:, 0] <= 1e-9 * np.abs(window).max(1)
        window[flat] += np.maximum(np.abs(window[flat]), 1) * np.array([-0.5, 0.5])
        return window

    def grid(self, pixels: int = PIXELS) -> tuple[list[Array], Array]:
        """The centres of the pixels along each axis, and their states, row by row."""
        ticks = []
        for x, (low, high) in zip(self.variables, self.window, strict=True):
            count = pixels * (3 if len(self.shown) == 1 else 1)
            count = min(count, round(high - low)) if x.integer else count
            centres = low + (np.arange(count) + 0.5) * ((high - low) / count)
            ticks.append(np.round(centres) if x.integer else centres)
        mesh = np.meshgrid(*ticks)
        points = np.tile(self.through, (mesh[0].size, 1))
        points[:, self.shown] = np.column_stack([axis.ravel() for axis in mesh])
        return ticks, points

    def _sets(self, points: Array) -> Array:
        regions = self.regions
        sets = [~regions.holds(regions.task.safe, points), regions.in_goal(points), regions.certified(points)]
        return np.select(sets, [Paint.UNSAFE, Paint.GOAL, Paint.REGION], Paint.OUTSIDE)

    def region(self) -> Array:
        ticks, points = self.grid()
        return self._sets(points).reshape(-1, len(ticks[0]))

    def specks(self, predicate: g.Expr) -> Array:
        """A few points of a set within the window, however small it is."""
        ends = np.column_stack([np.ceil(self.window[:, 0]), np.floor(self.window[:, 1])])
        ends = np.where([[x.integer] for x in self.variables], ends, self.window)
        shown = [replace(x, low=g.const(a), high=g.const(b)) for x, (a, b) in zip(self.variables, ends, strict=True)]
        return sampling.sample(shown, self.in_plane(predicate), 32)

    def height(self) -> Array:
        ticks, points = self.grid()
        return self.regions.height(points).reshape(-1, len(ticks[0]))

    def risk(self) -> Array:
        ticks, points = self.grid()
        return self.regions.risk(points).reshape(-1, len(ticks[0]))

    def action(self, index: int) -> Array:
        """What the certificate says of an action, or, if there is none, what a simulation does."""
        regions, proof = self.regions, self.regions.proof
        ticks, points = self.grid(PIXELS if proof else self._affordable)
        paint = self._sets(points)
        rows = np.flatnonzero(paint == Paint.REGION)
        points = points[rows]
        if proof is None:
            keeps, descends = self._simulated(index, points)
        else:
            cell = regions.cell_of(points)
            keeps, descends = proof.cells.keeps[cell, index], proof.descends[cell, index]
        offered = regions.holds(self.core.actions[index].when, points)
        paint[rows] = np.select([~offered, descends, keeps], [Paint.WITHHELD, Paint.DESCENDS, Paint.KEEPS], Paint.FAILS)
        return paint.reshape(-1, len(ticks[0]))

    @cached_property
    def _extremes(self) -> Array:
        """Values of what is uncertain: corners of the disturbances' ranges, with noise off."""
        corners = sampling.corners(self.core.disturbances, 8)
        noise = self.regions.simulator.nominal[corners.shape[1] :]
        return np.hstack([corners, np.tile(noise, (len(corners), 1))])

    @cached_property
    def _affordable(self) -> int:
        core = self.core
        size = len(g.order([*core.dynamics, *(u for action in core.actions for u in action.law)]))
        each = size * core.samples * self.regions.simulator.substeps * len(self._extremes)
        return int(np.clip(math.sqrt(_WORK / each), _FEWEST_PIXELS, PIXELS))

    @np.errstate(all="ignore")
    def _simulated(self, index: int, points: Array) -> tuple[Array, Array]:
        regions, task = self.regions, self.regions.task
        keeps, falls, before = np.ones(len(points), bool), np.ones(len(points), bool), regions.height(points)
        for values in self._extremes:
            ends, _, _, flags = regions.simulator.run(points, index, values)
            entered, after = (flags & sim.GOAL) > 0, regions.height(ends)
            keeps &= ((flags & sim.INADMISSIBLE) == 0) & (entered | regions.certified(ends))
            if task.decay is not None:
                rate, time = float(task.decay), float(self.core.duration)
                keeps &= after <= before * ((1 - rate) ** time if self.core.time == "step" else math.exp(-rate * time))
            falls &= entered | (before - after >= float(task.min_drop))
        return keeps, keeps & (falls | (task.goal is None))

    def claim(self, claim: Claim) -> Array:
        """Where the claim applies, and whether it holds there in floating point."""
        uncertain = (*bounded_noise(self.core, None), *claim.variables)
        values = sampling.corners(uncertain, 8)
        if isinstance(self.verdict, Refuted):
            found = self.verdict.counterexample
            values = np.vstack(
                [values, [float(found.get(w.name, x)) for w, x in zip(uncertain, values[-1], strict=True)]]
            )
        ticks, points = self.grid()
        test = Compiled([g.all_of(*claim.given), claim.show], [*self.core.symbols, *(w.symbol for w in uncertain)])
        applies, fails = np.zeros(len(points), bool), np.zeros(len(points), bool)
        for row in values:
            given, shown = test(np.hstack([points, np.tile(row, (len(points), 1))])).T > 0
            applies, fails = applies | given, fails | (given & ~shown)
        fails &= not isinstance(self.verdict, Proved)  # Then it is rounding that fails.
        return np.select([fails, applies], [Paint.FAILS, Paint.DESCENDS], Paint.OUTSIDE).reshape(-1, len(ticks[0]))


_slice = lru_cache(maxsize=8)(Slice)
