"""Train V so that the set V <= 1 holds the starts and as much of the basin as it can, and no sample fails.

V begins like Zubov's function: it rises with the cost of the path from a state, and is above 1 where that is lost.
From then on the shortfalls and the part of the basin that is left out make one sum of squares. Each round adds the
states that fail most, and raises the penalty on failing.
"""

import numpy as np
from scipy import special

from safeagent.prove.synthesis.learned import schedule
from safeagent.prove.synthesis.learned.conditions import Conditions, Space
from safeagent.prove.synthesis.learned.perceptron import Perceptron, Residuals, least_squares


def _like_zubovs_function(space: Space, hidden: tuple[int, ...]) -> Perceptron:
    """Its target is the share of the basin whose paths cost less, to the power that makes it a quadratic at first."""
    basin, others = space.basin, space.scattered(schedule.FIRST_ROWS // 3)
    points = np.vstack([others, basin.points])[: schedule.FIRST_ROWS]
    costs = np.append(space.loop.costs(others, basin.horizon), basin.costs)[: schedule.FIRST_ROWS]
    known = np.sort(basin.costs[basin.won])
    shares = np.interp(costs, np.append(0, known), np.linspace(0, 1, len(known) + 1))
    target = np.where(np.isinf(costs), schedule.LOST_VALUE, shares ** (2 / points.shape[1]))
    inputs = space.inputs(points)

    def residuals(V: Perceptron) -> list[Residuals]:
        errors = V(inputs) - target
        weights = schedule.FIRST_WEIGHT / np.sqrt(len(points)) * (np.isfinite(costs) | (errors < 0))
        return [Residuals.at(inputs, weights * errors, weights)]

    return least_squares(Perceptron.random(len(space.axes), hidden, space.rng), residuals, schedule.FIRST_STEPS)


def _hinge(shortfalls: Residuals, penalty: float) -> Residuals:
    excess = shortfalls.values / schedule.SOFTNESS
    return shortfalls.mapped(penalty * schedule.SOFTNESS * np.logaddexp(0, excess), penalty * special.expit(excess))


def _left_out(V: Perceptron, inputs: np.ndarray) -> Residuals:
    """A smooth count of the states above the level. It grows slowly, so that a thin tail of the basin is given up."""
    over, weight = (V(inputs) - 1) / schedule.BAND + 1, 1 / np.sqrt(len(inputs))
    excess = np.logaddexp(0, over)
    return Residuals.at(inputs, weight * np.log1p(excess), weight * special.expit(over) / (1 + excess) / schedule.BAND)


class Training:
    def __init__(self, space: Space, starts: np.ndarray, hidden: tuple[int, ...]) -> None:
        basin, self.space = space.basin, space
        self.V, self._penalty = _like_zubovs_function(space, hidden), schedule.FIRST_PENALTY
        self._won, self._starts = space.inputs(basin.points[basin.won]), space.inputs(starts)
        self._deepest = space.inputs(basin.points[[basin.costs.argmin()]])  # V is held at 0 there, to fix its scale.
        needy = space.loop.needs_action(basin.points)
        self._known = space.samples(basin.points[needy], ~basin.won[needy])
        inner = self._known.take(~self._known.lost)
        typical = np.median(abs(inner.slopes(self.V, self.V(inner.here))))
        self._conditions = Conditions(space, schedule.MARGIN * float(typical))
        self._add(space.scattered(schedule.FIRST_ROWS))

    def value(self, points: np.ndarray) -> np.ndarray:
        return self.V(self.space.inputs(points))

    def volume(self, level: float) -> float:
        """An estimate, of the safe states with V <= level."""
        return float((self.value(self.space.basin.points) <= level).sum() * self.space.basin.volume_per_point)

    def _add(self, points: np.ndarray) -> None:
        self._known = self._known.joined(self.space.followed(points))

    def learn(self, state: np.ndarray, is_start: bool) -> None:
        """Take in a counterexample, with its neighbours."""
        if is_start:
            self._starts = np.vstack([self._starts, self.space.inputs(state[None])])
        else:
            points = np.vstack([state, self.space.children(state[None], schedule.FAMILIES // 3)])
            self._add(points[self.space.loop.needs_action(points)])

    def _residuals(self, V: Perceptron) -> list[Residuals]:
        weight = schedule.SLOPE_PER_LEVEL
        starts = Residuals.at(self._starts, weight * (V(self._starts) - 1 + schedule.BAND), weight)
        shortfalls = self._conditions.shortfalls(V, self._known)
        anchor = Residuals.at(self._deepest, weight * V(self._deepest), weight)
        return [_hinge(shortfalls, self._penalty), _hinge(starts, self._penalty), _left_out(V, self._won), anchor]

    def improve(self) -> None:
        """One round."""
        self.V = least_squares(self.V, self._residuals, schedule.STEPS_IN_A_ROUND)
        self._penalty = min(self._penalty * schedule.PENALTY_GROWTH, schedule.HIGHEST_PENALTY)
        self.falsify()

    def falsify(self) -> None:
        """Look for states that fail, and keep them with those that nearly do."""
        conditions = self._conditions
        found = conditions.falsify(self.V, self._known)
        self._add(found.points[conditions.shortfalls(self.V, found).values > -conditions.margin])

    def level(self) -> float | None:
        """The highest level up to 1 at which every known sample passes with half its room, if it holds the starts."""
        known, room = self._known, schedule.BAND / 2
        values = self.V(known.here)
        slopes = known.slopes(self.V, values)
        fails = known.lost | (slopes.max(1) > -self._conditions.margin / 2)
        after = values + (slopes * known.scales).max(1)
        after[known.lost | self.space.loop.core.promise.has_goal] = np.inf
        # A sample that does not fall rules out the levels between its value and the one after its move.
        lows, highs = values[fails] - room, after[fails] + room
        lowest = self.V(self._starts).max(initial=0) + room / 2
        levels = (level for level in schedule.LEVELS if level > lowest)
        return next((level for level in levels if not ((lows < level) & (level < highs)).any()), None)

    def hold(self) -> float:
        """A level whose set seems to lie inside the goal."""
        loop, points = self.space.loop, self.space.scattered(schedule.FIRST_ROWS)
        outside = points[~loop.in_goal(points)]
        edge = self.space.advanced(outside, loop.centre - outside, lambda states: ~loop.in_goal(states))
        lowest = float(self.value(loop.centre[None])[0])
        return lowest + schedule.HOLD * (float(self.value(edge).min(initial=1.0)) - lowest)
