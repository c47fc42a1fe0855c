"""What is asked of V at a sampled state, and a random search for the states at which it fails most.

The region is V <= 1. A state passes if it lies above that level, or moves admissibly and lowers V. With no goal, V may
rise in proportion to its distance below the level, as a control barrier function may.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.prove.synthesis.learned import schedule
from safeagent.prove.synthesis.learned.basin import Basin
from safeagent.prove.synthesis.learned.perceptron import Perceptron, Residuals


class Samples(NamedTuple):
    points: np.ndarray
    here: np.ndarray  # The network's inputs.
    ends: np.ndarray  # (points, extremes, inputs), after a move.
    scales: np.ndarray  # (points, extremes): the change in V that counts as a slope of 1.
    lost: np.ndarray

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(*(column[rows] for column in self))

    def joined(self, other: "Samples") -> "Samples":
        return Samples(*map(np.concatenate, zip(self, other, strict=True)))

    def slopes(self, V: Perceptron, values: np.ndarray) -> np.ndarray:
        """(points, extremes), given the values of V at the points."""
        after = V(self.ends.reshape(-1, self.here.shape[1])).reshape(self.scales.shape)
        return (after - values[:, None]) / self.scales


class Space:
    """Draws samples. The network reads (coordinates - origin) @ axes, in which the basin is about a unit ball."""

    def __init__(self, basin: Basin) -> None:
        self.basin, self.loop, self.rng = basin, basin.loop, np.random.default_rng(1)
        won, coordinates = basin.points[basin.won], basin.loop.coordinates
        self.origin = coordinates.at(basin.loop.centre)
        offsets = coordinates.at(won) - self.origin
        moments = offsets.T @ offsets / len(won)
        self.axes = np.linalg.inv(np.linalg.cholesky(moments * (len(moments) + 2))).T
        self._radii = won.std(0) * np.sqrt(won.shape[1] + 2)

    def inputs(self, points: np.ndarray) -> np.ndarray:
        return (self.loop.coordinates.at(points) - self.origin) @ self.axes

    def samples(self, points: np.ndarray, lost: np.ndarray | bool = False) -> Samples:
        ends, admissible = self.loop.moves(points, self._radii)
        here = self.inputs(points)
        there = self.inputs(ends.reshape(-1, ends.shape[2])).reshape(*ends.shape[:2], len(self.axes))
        radii = np.linalg.norm(here, axis=1, keepdims=True)
        flatness = radii / np.hypot(radii, schedule.FLAT_RADIUS) if self.loop.core.promise.has_goal else 1
        scales = np.linalg.norm(there - here[:, None], axis=2) * flatness
        return Samples(points, here, there, np.maximum(scales, schedule.INSTANT**2), lost | ~admissible)

    def followed(self, points: np.ndarray) -> Samples:
        """Samples that also count as lost if their whole paths are."""
        return self.samples(points, np.isinf(self.loop.costs(points, self.basin.horizon)))

    def _steps(self, count: int, longest: float) -> np.ndarray:
        lengths = 10 ** self.rng.uniform(schedule.NEAREST, longest, (count, 1))
        return lengths * self._radii * self.rng.normal(size=(count, len(self._radii)))

    def scattered(self, count: int) -> np.ndarray:
        """States that need an action: around the basin, at every distance from the centre, and all over the ranges."""
        loop, shape = self.loop, (count // 3, len(self._radii))
        room = schedule.SURROUND * (loop.high - loop.low)  # Those that fall beyond a face are put on it.
        around = self.rng.uniform(self.basin.low, self.basin.high, shape)
        anywhere = self.rng.uniform(loop.low - room, loop.high + room, shape)
        points = loop.within_ranges(
            np.vstack([around, loop.centre + self._steps(shape[0], schedule.FURTHEST), anywhere])
        )
        points = points[loop.needs_action(points)]
        inward = points[:: schedule.ONE_IN_SO_MANY_ON_AN_EDGE]
        inward[:] = self.advanced(inward, loop.centre - inward, loop.needs_action)
        return points

    def advanced(
        self, points: np.ndarray, steps: np.ndarray, allowed: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Each point after its step or, by bisection, at the edge of what is `allowed`."""
        ends = self.loop.within_ranges(points + steps)
        rows = np.flatnonzero(~allowed(ends))
        ends[rows] = points[rows]
        for k in range(1, schedule.BISECTIONS):
            further = self.loop.within_ranges(ends[rows] + steps[rows] / 2**k)
            ends[rows] = np.where(allowed(further)[:, None], further, ends[rows])
        return ends

    def children(self, parents: np.ndarray, each: int) -> np.ndarray:
        parents = parents.repeat(each, 0)
        nearness = np.minimum(np.linalg.norm(self.inputs(parents), axis=1, keepdims=True), 1)
        steps = nearness * self._steps(len(parents), schedule.LONGEST_MUTATION)
        return self.advanced(parents, steps, self.loop.needs_action)


class Conditions(NamedTuple):
    space: Space
    margin: float  # The slope at which V must fall.

    def shortfalls(self, V: Perceptron, samples: Samples) -> Residuals:
        """By how much each sample misses the nearest of the ways in which it may pass."""
        values, weight = V(samples.here), schedule.SLOPE_PER_LEVEL
        slopes = samples.slopes(V, values)
        worst = np.arange(len(values)), slopes.argmax(1)
        slopes, scales = slopes[worst], samples.scales[worst]
        below = np.maximum(1 - schedule.BAND - values, 0) * (not self.space.loop.core.promise.has_goal)
        leeway = np.minimum(schedule.LEEWAY, 1 / scales) * (below > 0)
        to_fall = np.where(samples.lost, np.inf, slopes + self.margin - leeway * below)
        to_lie_above = weight * (1 + schedule.BAND - values)
        falls = to_fall < to_lie_above
        by_here, by_there = np.where(falls, leeway - 1 / scales, -weight), falls / scales
        return Residuals(np.minimum(to_fall, to_lie_above), samples.here, by_here, samples.ends[worst], by_there)

    def hardest_first(self, V: Perceptron, samples: Samples) -> np.ndarray:
        return np.argsort(-self.shortfalls(V, samples).values)

    def _on_the_edge(self, V: Perceptron, points: np.ndarray) -> np.ndarray:
        """States at which V is 1, between pairs of `points`. Where V is steep, no others come near that edge."""
        space = self.space

        def inside(states: np.ndarray) -> np.ndarray:
            return (V(space.inputs(states)) <= 1) & space.loop.needs_action(states)

        within = inside(points)
        if within.all() or not within.any():
            return points[:0]
        inner, outer = (space.rng.choice(points[side], len(points) // 2) for side in (within, ~within))
        return space.advanced(inner, outer - inner, inside)

    def falsify(self, V: Perceptron, known: Samples) -> Samples:
        """The hardest of new states and of those `known` each found a family, whose hardest member breeds."""
        space = self.space
        points = space.scattered(schedule.FAMILIES * schedule.CANDIDATES_PER_FAMILY)
        fresh = space.samples(np.vstack([points, self._on_the_edge(V, points)]))
        old = space.samples(known.points[self.hardest_first(V, known)[: schedule.FAMILIES // 3]])
        best = fresh.take(self.hardest_first(V, fresh)[: schedule.FAMILIES]).joined(old)
        heads = np.arange(count := len(best.points))
        members = np.column_stack([heads, count + np.arange(count * schedule.OFFSPRING).reshape(count, -1)])
        for _ in range(schedule.GENERATIONS):
            budget.consult()
            families = best.joined(space.samples(space.children(best.points, schedule.OFFSPRING)))
            best = families.take(members[heads, self.shortfalls(V, families).values[members].argmax(1)])
        return best
