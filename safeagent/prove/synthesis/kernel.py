"""An estimate of the states that one action keeps safe for ever, from paths under the extremes of what is uncertain.

Lengths are in units of the ranges. Nothing here proves anything: it tells a fit where a barrier should lie.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.rules.barrier import limits_met
from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.core import Action, Core
from safeagent.numeric import sampling
from safeagent.prove import schedule
from safeagent.prove.rows import lawful
from safeagent.prove.synthesis.loops import function

Field = Callable[[np.ndarray], np.ndarray]  # From (points, states) to one number for each point.
NUDGE = 1e-6  # For finite differences.


class Motions(NamedTuple):
    """States, each with one way in which it may move."""

    points: np.ndarray
    directions: np.ndarray  # Of unit length, or zero.

    def take(self, rows: np.ndarray) -> "Motions":
        return Motions(self.points[rows], self.directions[rows])

    def joined(self, *others: "Motions") -> "Motions":
        return Motions(*map(np.vstack, zip(self, *others, strict=True)))


class Flow:
    """The field under one action, and the walls that it must respect."""

    def __init__(self, core: Core, action: Action) -> None:
        self.rng, others = np.random.default_rng(0), bounded_noise(core, Fraction(1))
        self.low, self.high = np.array([state.box for state in core.states]).T
        self.span, self._extremes = self.high - self.low, sampling.corners(others, schedule.BARRIER_EXTREMES)
        self._extremes = self._extremes[:-1] if others else self._extremes
        velocity, variables = core.closed(action, core.dynamics), (*core.states, *others)
        self._velocity = function(velocity, [v.symbol for v in variables])
        self._saturates = np.array([state.saturate for state in core.states])
        self._wraps = np.array([state.periodic for state in core.states])
        met = [limits_met(state, rate, variables) for state, rate in zip(core.states, velocity, strict=True)]
        self._may_rest = np.array([[s.low in ends, s.high in ends] for s, ends in zip(core.states, met, strict=True)]).T
        calm = {v.symbol: g.const(sampling.nominal(v)) for v in others}
        usable = g.conjuncts(g.substitute([g.all_of(action.when, lawful(core, action))], calm)[0])
        walls = g.conjuncts(g.all_of(core.in_range, core.tasks[0].safe))
        # A region may end on a single comparison, where the field points inward. It must stay clear of the others.
        self.may_touch = np.array([g.is_atom(wall) for wall in walls] + [False] * len(usable))
        self._gaps = function([sampling.margin(wall) for wall in (*walls, *usable)], core.symbols)
        self._steepness = np.ones(len(self.may_touch))
        points = self.uniform(schedule.BARRIER_ROWS)
        slopes = [np.linalg.norm(self.gradient(self.wall(k), points), axis=1) for k in range(len(self.may_touch))]
        self._steepness = np.maximum(np.median(slopes, axis=1), NUDGE)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """(points, walls): about how far each wall has been passed."""
        return np.nan_to_num(self._gaps(points), nan=1.0, posinf=1.0, neginf=-1.0) / self._steepness

    def wall(self, k: int) -> Field:
        return lambda points: self.gaps(points)[:, k]

    def uniform(self, count: int) -> np.ndarray:
        return self.rng.uniform(self.low, self.high, (count, len(self.low)))

    def on_faces(self, count: int) -> np.ndarray:
        """Random states, many of which have some coordinates at an end of their range."""
        beyond = schedule.BARRIER_FACES * self.span * self.rng.integers(0, 2, (count, 1))
        return np.clip(self.rng.uniform(self.low - beyond, self.high + beyond), self.low, self.high)

    def gradient(self, field: Field, points: np.ndarray) -> np.ndarray:
        here = field(points)
        return np.column_stack([(field(points + step) - here) / NUDGE for step in np.diag(NUDGE * self.span)])

    def slope(self, field: Field, motions: Motions) -> np.ndarray:
        step = NUDGE * self.span * motions.directions
        return (field(motions.points + step) - field(motions.points - step)) / (2 * NUDGE)

    def zeros(self, field: Field, points: np.ndarray) -> np.ndarray:
        """Safe zeros of `field` near `points`, by Newton's method. A coordinate at an end of its range stays there."""
        for _ in range(schedule.BARRIER_NEWTON_STEPS):
            gradient = self.gradient(field, points) * ((self.low < points) & (points < self.high))
            step = gradient * (field(points) / np.maximum((gradient**2).sum(1), NUDGE))[:, None]
            points = np.clip(points - step * self.span, self.low, self.high)
        near = schedule.BARRIER_ROOM / 4
        return points[(abs(field(points)) < near) & (self.gaps(points).max(1) < near)]

    def _rates(self, points: np.ndarray, extremes: np.ndarray) -> np.ndarray:
        rates = self._velocity(np.hstack([points, self._extremes[extremes]]))
        return np.nan_to_num(rates, posinf=0, neginf=0) / self.span

    def at_limits(self, points: np.ndarray) -> np.ndarray:
        """(points, states): which states are at a limit on which they may rest."""
        return (self._may_rest[0] & (points <= self.low)) | (self._may_rest[1] & (points >= self.high))

    def motions(self, points: np.ndarray, resting: float = 0.5) -> Motions:
        """Each point under each extreme. A state at one of its limits rests there with the chance `resting`."""
        points, extremes = self._under_each_extreme(points)
        rates = self._rates(points, extremes) * ~(self.at_limits(points) & (self.rng.random(points.shape) < resting))
        return Motions(points, rates / np.maximum(np.linalg.norm(rates, axis=1, keepdims=True), 1e-100))

    def _under_each_extreme(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(self._extremes)
        return points.repeat(count, 0), np.tile(np.arange(count), len(points))

    def _settled(self, points: np.ndarray) -> np.ndarray:
        points = np.where(self._saturates, np.clip(points, self.low, self.high), points)
        return np.where(self._wraps, self.low + (points - self.low) % self.span, points)

    def peaks(self, points: np.ndarray) -> np.ndarray:
        """The highest value to which a gap rises on the paths from each point, within BARRIER_DEPTH of zero."""
        (x, extremes), depth = self._under_each_extreme(points), schedule.BARRIER_DEPTH
        peaks, rows, gaps = np.full(len(x), -depth), np.arange(len(x)), self.gaps(x)
        usual = np.median(np.linalg.norm(self._rates(self.uniform(len(x)), extremes), axis=1))
        for _ in range(schedule.BARRIER_STEPS):  # The midpoint rule, in steps of about equal length.
            budget.consult()
            rates = self._rates(x, extremes[rows])
            speed = np.maximum(np.linalg.norm(rates, axis=1, keepdims=True), usual / 4 + 1e-100)
            stride = schedule.BARRIER_STRIDE * self.span / speed
            onward = self._settled(x + stride * self._rates(self._settled(x + stride / 2 * rates), extremes[rows]))
            after = self.gaps(onward)
            peaks[rows] = np.maximum(peaks[rows], np.where(after > gaps, after, -depth).max(1))
            going = (peaks[rows] < depth) & (onward != x).any(1)
            x, gaps, rows = onward[going], after[going], rows[going]
            if not len(rows):
                break
        return np.minimum(peaks, depth).reshape(len(points), -1).max(1)
