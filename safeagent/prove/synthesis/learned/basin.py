"""An estimate, by simulation, of the states from which one action does the task. Nothing here proves anything."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Cost
from safeagent.numeric import sampling
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import HOLDING, INADMISSIBLE, Simulator
from safeagent.prove.rows import lawful
from safeagent.prove.synthesis.learned import schedule


class Coordinates:
    """What the network reads: each state, or an angle's cosine and sine."""

    def __init__(self, core: Core) -> None:
        self.texts, self.nodes, sizes = list[str](), list[g.Expr](), []
        for state in core.states:
            if state.periodic and core.seen([wave := g.call("cos", state.symbol)]) == [wave]:
                self.texts += [f"cos({state.name})", f"sin({state.name})"]
                self.nodes += [wave, g.call("sin", state.symbol)]
                sizes += [2.0, 2.0]
            else:
                self.texts.append(state.name)
                self.nodes.append(state.symbol)
                sizes.append(state.box[1] - state.box[0])
        self.sizes, self.at = np.array(sizes), Compiled(self.nodes, core.symbols, fast=True)


class Loop:
    """The system under one action, and under each extreme of what is uncertain, held constant."""

    def __init__(self, core: Core, action: Action, centre: np.ndarray) -> None:
        self.core, self.centre, self.coordinates = core, centre, Coordinates(core)
        self.low, self.high = np.array([state.box for state in core.states]).T
        self._wraps = np.array([state.periodic for state in core.states])
        self._saturates = np.array([state.saturate for state in core.states])
        task, others = core.tasks[0], bounded_noise(core, Fraction(1))
        self._extremes = sampling.corners(others, schedule.EXTREMES)[: -1 if others else None]
        walls, variables = g.all_of(task.safe, core.in_range), [v.symbol for v in (*core.states, *others)]
        self._sets = Compiled([walls, task.goal or g.FALSE], core.symbols, fast=True)
        usable = g.all_of(action.when, lawful(core, action))
        self._field = Compiled([*core.closed(action, core.dynamics), usable], variables, fast=True)
        offsets = zip(self.coordinates.nodes, self.coordinates.at(centre), self.coordinates.sizes, strict=True)
        distance = g.total((Fraction(size**-2), (x - g.const(c)) ** 2) for x, c, size in offsets)
        watched = replace(task, safe=walls if core.time == "continuous" else task.safe)
        cost = Cost(distance, g.ZERO, g.ZERO, Fraction(1))
        self._simulator = Simulator(replace(core, actions=(action,), tasks=(watched,), cost=cost))

    def is_safe(self, points: np.ndarray) -> np.ndarray:
        return self._sets(points)[:, 0] > 0

    def in_goal(self, points: np.ndarray) -> np.ndarray:
        return self._sets(points)[:, 1] > 0

    def needs_action(self, points: np.ndarray) -> np.ndarray:
        """Where the conditions on V apply. If the promise goes on, that includes the outer part of the goal."""
        stretch = 1 if self.core.promise.ends_at_goal else 1 / schedule.CORE_OF_A_KEPT_GOAL
        return self.is_safe(points) & ~self.in_goal(self.centre + stretch * (points - self.centre))

    def within_ranges(self, points: np.ndarray) -> np.ndarray:
        wrapped = self.low + (points - self.low) % (self.high - self.low)
        return np.clip(np.where(self._wraps, wrapped, points), self.low, self.high)

    def _under_each_extreme(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return points.repeat(len(self._extremes), 0), np.tile(self._extremes, (len(points), 1))

    def costs(self, points: np.ndarray, horizon: int) -> np.ndarray:
        """The integral of the squared distance from the centre along the worst path. Infinite if one is lost."""
        states, uncertain = self._under_each_extreme(points)
        costs, rows = np.zeros(len(states)), np.arange(len(states))
        for _ in range(horizon):
            if not len(rows):
                break
            outcome = self._simulator.run(states, 0, uncertain[rows])
            costs[rows] += np.where(outcome.flags & INADMISSIBLE, np.inf, outcome.costs)
            going = outcome.flags == 0
            states, rows = outcome.states[going], rows[going]
        costs[rows] += np.inf if self.core.promise.has_goal else 0
        return np.where(np.isnan(costs), np.inf, costs).reshape(len(points), len(self._extremes)).max(1)

    def moves(self, points: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each point goes under each extreme, in an action or an instant; and whether all that is admissible."""
        states, uncertain = self._under_each_extreme(points)
        if self.core.time == "continuous":
            field = np.nan_to_num(self._field(np.hstack([states, uncertain])), nan=0, posinf=0, neginf=0)
            rates = field[:, :-1]
            held = self._saturates & np.where(rates > 0, states >= self.high, states <= self.low)
            rates = rates * ~held
            heading = rates / np.maximum(np.linalg.norm(rates / units, axis=1, keepdims=True), 1e-100)
            ends = states + schedule.INSTANT * heading
            admissible = (field[:, -1] > 0) & self.is_safe(states + schedule.LOOK_AHEAD * heading)
        else:
            outcome = self._simulator.run(states, 0 if self.core.promise.ends_at_goal else HOLDING, uncertain)
            admissible = outcome.flags & INADMISSIBLE == 0
            ends = np.where(admissible[:, None], outcome.states, states)
        shape = len(points), len(self._extremes)
        return ends.reshape(*shape, len(units)), admissible.reshape(shape).all(1)


class Basin(NamedTuple):
    """Safe states drawn uniformly from a box around those that succeed, with the costs of their paths."""

    loop: Loop
    horizon: int
    low: np.ndarray
    high: np.ndarray
    points: np.ndarray
    costs: np.ndarray
    volume_per_point: float

    @property
    def won(self) -> np.ndarray:
        return np.isfinite(self.costs)

    @property
    def volume(self) -> float:
        return float(self.won.sum() * self.volume_per_point)


def _sampled(loop: Loop, horizon: int, low: np.ndarray, high: np.ndarray, count: int) -> Basin:
    points = np.random.default_rng(0).uniform(low, high, (count, len(low)))
    points = points[loop.is_safe(points)]
    return Basin(loop, horizon, low, high, points, loop.costs(points, horizon), float((high - low).prod()) / count)


def _scouted(loop: Loop, low: np.ndarray, high: np.ndarray) -> Basin:
    """A few samples, with a horizon past which little changes."""
    basins = (_sampled(loop, horizon, low, high, schedule.SCOUTING_SAMPLES) for horizon in schedule.HORIZONS)
    for shorter, basin in pairwise(basins):
        if (shorter.won != basin.won).sum() < schedule.SETTLED * basin.won.sum():
            break
    return basin


def estimate_basin(loop: Loop) -> Basin | None:
    """Zoom in on the centre until enough paths succeed, and then out until the box holds all that do."""
    low, high = loop.low, loop.high
    for _ in range(schedule.MOST_ZOOMS):
        basin = _scouted(loop, low, high)
        if len(won := basin.points[basin.won]) < schedule.FEWEST_WINS:
            low, high = (low + loop.centre) / 2, (high + loop.centre) / 2
            continue
        least, most = won.min(0), won.max(0)
        room = schedule.SURROUND * (most - least)
        grows = ((least - room / 2 < low) & (loop.low < low)) | ((most + room / 2 > high) & (high < loop.high))
        low, high = np.maximum(least - room, loop.low), np.minimum(most + room, loop.high)
        if not grows.any():
            break
    basin = _sampled(loop, basin.horizon, low, high, schedule.SAMPLES_PER_STATE * len(low))
    return basin if loop.needs_action(basin.points[basin.won]).sum() >= schedule.FEWEST_WINS else None
