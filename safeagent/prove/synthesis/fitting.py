"""Fit V = sum of c_j * term_j so that the set V <= 1 is as large as the task allows. Only the prover's word counts.

Every condition on V at a given state is linear in c. States on the edge V = 1 slide along their rays from the centre
as c changes, which is linear to first order. So each round is a quadratic programme: the step in c nearest to the
gradient of the volume that keeps the conditions on the samples. The samples that come closest to failing breed.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize

from safeagent import budget
from safeagent.prove import schedule
from safeagent.prove.synthesis.loops import Function, Linear, Loops, short, start_points


class Conditions(NamedTuple):
    """values + rows @ (change in c) <= 0."""

    values: np.ndarray
    rows: np.ndarray


def _nearest(target: np.ndarray, conditions: Conditions) -> np.ndarray:
    """The point nearest `target` that meets the conditions, or fails them least (Lawson and Hanson's LDP)."""
    values, rows = conditions
    system = np.vstack([-rows.T, np.full(len(rows), 1 / schedule.FIT_PENALTY), values + rows @ target])
    goal = np.eye(len(system))[-1]
    residual = system @ optimize.nnls(system, goal, maxiter=100 * len(system))[0] - goal
    return target - residual[:-2] / residual[-1]


class Fit:
    """`weights` is c. States are measured from the centre, where V is zero."""

    def __init__(
        self,
        loops: Loops,
        linear: Linear,
        terms: Function,
        degree: int | None,
        like: "Fit | None" = None,
    ) -> None:
        core, self.loops, self._terms = loops.core, loops, terms
        self._task, self._rng = core.tasks[0], np.random.default_rng(0)
        self._rate = (
            linear.rate
            if self._task.goal or loops.gain > 1
            else max(linear.rate, schedule.FIT_ROOM / schedule.FIT_DECAY)
        )
        self._degree = degree
        self._origin, n = terms(loops.centre[None]), len(loops.centre)
        self._hard = [np.empty((0, n))] * 3  # On the edge, inside it and outside it.
        self._starts: np.ndarray = like._starts if like else self._start_points()
        self._axes: np.ndarray = like._axes if like else np.linalg.inv(np.linalg.cholesky(linear.form)).T
        points = self._directions(2000) * self._rng.uniform(0, 1, (2000, 1))
        if like is None:  # Well inside the walls, where any smooth terms can match the quadratic.
            self._axes = (
                self._axes
                / 2 ** sum(loops.walls(loops.centre + 2.0**k * points).max() > 0 for k in range(-30, 31))
                * 2.0**30
            )
            points = self._directions(2000) * self._rng.uniform(0, 1, (2000, 1))
        bowl, columns = self._bowl(points), self.terms(points)
        wanted, sizes = like.value(points) if like else bowl, abs(columns).max(0) + 1e-300
        # Terms of higher degree, if there are any, start out positive, so that V keeps growing outside the set.
        options = np.column_stack([wanted * (0.7 + 0.3 * bowl), wanted])
        weights = np.linalg.lstsq(columns / sizes, options, rcond=1e-9)[0] / sizes[:, None]
        self.weights = self._previous = weights[
            :, int(not np.allclose(columns @ weights[:, 0], options[:, 0], atol=1e-6))
        ]
        if like is None:
            self._shrink()

    def _shrink(self) -> None:
        """Go back to where V still falls all round. From beyond a band where it rises, no step finds the way in."""
        weights, axes, best = self.weights, self._axes, None
        for scale in 2.0 ** np.arange(-10, 0.1, 0.5):
            self.weights, self._axes = weights / scale**2, axes * scale
            rays = self._directions(schedule.FIT_SAMPLES)
            edge = self._radii(rays)[:, None] * rays
            if self._descent(edge)[0].max() > 3 * schedule.FIT_ROOM:
                if best is not None:
                    break
            elif not self._done(edge).any():
                best = scale
        self.weights = self._previous = weights / (best or 1) ** 2
        self._axes = axes * (best or 1)

    def _bowl(self, points: np.ndarray) -> np.ndarray:
        """The quadratic whose unit set is most like that of V."""
        return (np.linalg.solve(self._axes, points.T) ** 2).sum(0)

    def _start_points(self) -> np.ndarray:
        points = start_points(self.loops.core)
        return points[self.loops.in_goal(points)[:, 0] == 0] - self.loops.centre

    def terms(self, points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self._terms(self.loops.centre + points) - self._origin, posinf=1e30, neginf=-1e30)

    def value(self, points: np.ndarray) -> np.ndarray:
        return self.terms(points) @ self.weights

    @property
    def start_level(self) -> float:
        return float(self.value(self._starts).max(initial=0))

    def _directions(self, count: int) -> np.ndarray:
        z = self._rng.normal(size=(count, len(self._axes)))
        return (z / np.linalg.norm(z, axis=1, keepdims=True)) @ self._axes.T

    def _radii(self, points: np.ndarray, level: float = 1.0) -> np.ndarray:
        """By how much to stretch each point until V first reaches `level`."""
        radii, rows = np.full(len(points), 0.8), np.arange(len(points))
        for _ in range(30):
            if not len(rows := rows[self.value(radii[rows, None] * points[rows]) > level]):
                break
            radii[rows] /= 1.5
        rows = np.arange(len(points))
        while len(rows := rows[self._bowl(radii[rows, None] * points[rows]) < schedule.FIT_REACH**2]):
            rows = rows[self.value(1.3 * radii[rows, None] * points[rows]) < level]
            radii[rows] *= 1.3
        low, high = radii, 1.3 * radii
        below, above = (np.log(np.maximum(self.value(r[:, None] * points) / level, 1e-9)) for r in (low, high))
        for _ in range(3):  # False position, in logarithms, where a power is a line.
            radii = low * (high / low) ** np.clip(np.nan_to_num(below / (below - above)), 0, 1)
            here = np.log(np.maximum(self.value(radii[:, None] * points) / level, 1e-9))
            low, below = np.where(here < 0, [radii, here], [low, below])
            high, above = np.where(here < 0, [high, above], [radii, here])
        return radii

    def volume(self, level: float = 1.0) -> float:
        """An estimate of the volume of V <= level."""
        n, rng, self._rng = len(self._axes), self._rng, np.random.default_rng(1)
        radii, self._rng = self._radii(self._directions(2000), level), rng
        return float(np.mean(radii**n) * abs(np.linalg.det(self._axes)) * math.pi ** (n / 2) / math.gamma(n / 2 + 1))

    def edge_level(self) -> float:
        """An estimate of the least V outside the goal."""
        points = self._directions(4000) * 10 ** self._rng.uniform(-4, 0.5, (4000, 1))
        rays = points[self.loops.in_goal(self.loops.centre + points)[:, 0] == 0]
        low, high = np.zeros((len(rays), 1)), np.ones((len(rays), 1))
        for _ in range(24):
            inside = self.loops.in_goal(self.loops.centre + (middle := (low + high) / 2) * rays) > 0
            low, high = np.where(inside, middle, low), np.where(inside, high, middle)
        return float(self.value(high * rays).min(initial=1.0))

    def _done(self, points: np.ndarray) -> np.ndarray:
        """Where V need not fall. The first task of "reaches_and_remains" ends well inside the goal."""
        loops = self.loops
        return loops.in_goal(loops.centre + points * (1.05 if loops.core.promise.ends_at_goal else 2))[:, 0] > 0

    def _descent(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the best action: by how much it falls short of its duty and of its limits; and the first as rows."""
        loops, here, each = self.loops, self.terms(points), np.arange(len(points))
        ends = loops.ends(loops.centre + points) - loops.centre
        changes = loops.gain * (
            self.terms(ends.reshape(-1, ends.shape[-1])).reshape(*ends.shape[:-1], -1) - here[:, None]
        )
        worst = (changes @ self.weights).argmax(0)
        rows = (
            np.take_along_axis(changes, worst[None, ..., None], 0)[0] / self._rate + schedule.FIT_DECAY * here[:, None]
        )
        value, offset = np.maximum(here @ self.weights, 1e-12)[:, None], 0.0
        if self._task.goal is None:  # V may rise, as long as it stays below 1.
            rows, offset, value = rows + here[:, None] / self._rate, -1 / self._rate, np.ones_like(value)
        rows = rows / value[..., None]
        lack, unlawful = rows @ self.weights + offset, loops.unlawful(loops.centre + points) + schedule.FIT_ROOM
        done = self._done(points)
        order = np.argsort(np.maximum(lack, unlawful) if self._task.require == "some" else -lack, axis=1)
        best, second = order[:, 0], order[:, min(1, len(order.T) - 1) * (self._task.require == "some")]
        # The hardest states lie where two actions are equally good, and move with c. A soft minimum follows them.
        odds = np.exp(
            np.minimum(lack[each, best] - np.maximum(lack, unlawful)[each, second], 0) / schedule.FIT_SOFTNESS
        )
        soft = lack[each, best] - schedule.FIT_SOFTNESS * np.log((1 + odds) / 2) * (best != second)
        mixed = (rows[each, best] + odds[:, None] * rows[each, second]) / (1 + odds[:, None])
        values = np.nan_to_num(np.column_stack([soft, unlawful[each, best]]), nan=1.0)
        return np.where(done[:, None], -1.0, values), np.nan_to_num(mixed) * ~done[:, None]

    def _on_edge(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, rows = self._descent(points)
        return np.column_stack([values, self.loops.walls(self.loops.centre + points) + schedule.FIT_ROOM]), rows

    def _bred(self, hard: np.ndarray) -> np.ndarray:
        children = hard.repeat(schedule.FIT_OFFSPRING, 0)
        sizes = np.sqrt(self._bowl(children))[:, None]
        reach = sizes * 10 ** self._rng.uniform(-1.7, -0.3, (len(children), 1))
        return np.vstack([hard, children + reach * self._directions(len(children))])

    def _hardest(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The worst of each of many groups of nearby directions, so that every weak spot keeps a family."""
        z = np.linalg.solve(self._axes, points.T).T
        poles = self._rng.normal(size=(z.shape[1], 2 * schedule.FIT_HARD_SAMPLES))
        groups, order = (z @ (poles / np.linalg.norm(poles, axis=0))).argmax(1), np.argsort(-values)
        return points[order[np.sort(np.unique(groups[order], return_index=True)[1])[: schedule.FIT_HARD_SAMPLES]]]

    def _samples(self) -> tuple[np.ndarray, ...]:
        """States on the edge, first in random directions; inside it; outside it; and V's least there."""
        rays, rng = np.vstack([self._directions(schedule.FIT_SAMPLES), self._bred(self._hard[0])]), self._rng
        for _ in range(6):  # Take back a step that let the set burst.
            if self._bowl(edge := self._radii(rays)[:, None] * rays).max() < schedule.FIT_REACH**2:
                break
            self.weights = (self.weights + self._previous) / 2
        # Two in three are uniform inside, and the others at every scale.
        shares = np.where(
            np.arange(schedule.FIT_SAMPLES) % 3,
            rng.random(schedule.FIT_SAMPLES) ** (1 / len(edge.T)),
            10 ** rng.uniform(-2.5, 0, schedule.FIT_SAMPLES),
        )
        inside = np.vstack([shares[:, None] * edge[: schedule.FIT_SAMPLES], self._bred(self._hard[1])])
        outside = np.vstack(
            [
                edge[: schedule.FIT_SAMPLES] * 10 ** rng.uniform(0.1, 1, (schedule.FIT_SAMPLES, 1)),
                self._bred(self._hard[2]),
            ]
        )
        lengths = np.sqrt(self._bowl(outside))
        stretch = lengths / np.minimum(self._radii(outside / lengths[:, None]), schedule.FIT_REACH / 2)
        kept, least = (
            (stretch > 1.2) & (stretch < 20),
            np.maximum(stretch, schedule.FIT_GROWTH * stretch ** (self._degree or 0)),
        )
        if self._degree is None:  # Terms such as cos do not grow for ever.
            kept, least = kept & (self.loops.walls(self.loops.centre + outside) < 0.1), np.full(len(kept), 1.1)
        return (
            edge,
            inside[(self.value(inside) < 1) & (self._bowl(inside) < schedule.FIT_REACH**2)],
            outside[kept],
            least[kept],
        )

    def _survey(self) -> tuple[np.ndarray, np.ndarray, list[Conditions]]:
        """On new samples: the terms over V at some of them, the gradient of log volume, and the conditions."""
        edge, inside, outside, least = self._samples()
        near = np.vstack(
            [edge, inside, edge[: schedule.FIT_SAMPLES] * self._rng.uniform(1, 1.35, (schedule.FIT_SAMPLES, 1))]
        )
        here, bowl = self.terms(near), np.minimum(self._bowl(near), 1)[:, None]
        slopes = (self.terms(near * (1 + schedule.FIT_NUDGE)) - here) / schedule.FIT_NUDGE
        sizes = np.maximum(here @ self.weights[:, None], schedule.FIT_FLOOR * bowl)
        # How the logarithm of a sample's radius changes with c, if it keeps its value of V.
        slides = -here / np.maximum(slopes @ self.weights[:, None], schedule.FIT_SLOPE * sizes)

        (values, rows), further = self._on_edge(edge), self._on_edge(edge * (1 + schedule.FIT_NUDGE))[0]
        pace = np.clip((further - values) / schedule.FIT_NUDGE, -100, 100)
        conditions = [
            Conditions(values[:, k], pace[:, k, None] * slides[: len(edge)] + (k == 0) * rows) for k in range(3)
        ]
        inner, rows = self._descent(inside)
        if self._task.goal is None:  # Staying below 1 is asked of a level of V, not of a state.
            pace = (self._descent(inside * (1 + schedule.FIT_NUDGE))[0] - inner)[:, :1] / schedule.FIT_NUDGE
            rows = rows + pace * slides[len(edge) : len(edge) + len(inside)]
        conditions.append(Conditions(inner[:, 0], rows))
        far, flat = self.terms(outside) / least[:, None], (schedule.FIT_SLOPE * here - slopes) / sizes
        linear = [
            (flat, 0.0),
            (-here / bowl, schedule.FIT_FLOOR),
            (-far, 1.0),
            (self.terms(self._starts), 4 * schedule.FIT_ROOM - 1),
        ]
        conditions += [Conditions(matrix @ self.weights + offset, matrix) for matrix, offset in linear]

        flattest = self._hardest(edge[: schedule.FIT_SAMPLES], flat[-schedule.FIT_SAMPLES :] @ self.weights)[
            : schedule.FIT_HARD_SAMPLES // 5
        ]
        self._hard = [
            np.vstack([self._hardest(edge, values.max(1)), flattest]),
            self._hardest(inside, inner[:, 0]),
            self._hardest(outside, -far @ self.weights),
        ]
        fresh, n = edge[: schedule.FIT_SAMPLES], len(self._axes)
        shares = np.minimum(self._bowl(fresh), schedule.FIT_REACH) ** (n / 2)
        self._axes = np.linalg.cholesky((self._axes @ self._axes.T + n * fresh.T @ fresh / schedule.FIT_SAMPLES) / 2)
        return (here / sizes)[::2], shares @ slides[: schedule.FIT_SAMPLES] / shares.sum(), conditions

    def formula(self) -> tuple[np.ndarray, float]:
        """The weights, less those that do not matter, and the constant that makes V zero at the centre."""
        rays = self._directions(200)
        shares = abs(self.terms(np.vstack([rays, rays / 100])) * self.weights)
        weights = short(self.weights * ((shares / shares.sum(1, keepdims=True)).max(0) > 1e-4), 0)
        offset = -float(self._origin[0] @ weights)
        return weights, offset * (abs(offset) > 1e-100)

    def learn(self, state: np.ndarray, level: float) -> None:
        """Take in a counterexample to the proof at `level`."""
        point = state - self.loops.centre
        if self.value(point[None])[0] > (1 + schedule.FIT_NUDGE) * level:  # Only a start can fail up there.
            self._starts = np.vstack([self._starts, point])
            return
        self._hard = [np.vstack([point, hard]) for hard in self._hard]
        if self._bowl(point[None])[0] > schedule.FIT_REACH**2:  # It is on an island, and nowhere near the edge.
            self._hard[0] = self._hard[0][1:]

    def improve(self, rounds: int, stride: float, free: bool = True) -> bool:
        """Take steps that shrink from `stride` to nothing. Unless `free`, V is only scaled. False if that failed."""
        for size in [*stride * np.geomspace(1, 0.02, rounds), *[0.0] * schedule.FIT_SETTLING_ROUNDS]:
            budget.consult()
            try:
                failure = self._step(size, free)
            except (np.linalg.LinAlgError, ValueError, RuntimeError):  # V has run off to where the samples say nothing.
                return False
        return failure < 3 * schedule.FIT_ROOM

    def _step(self, size: float, free: bool) -> float:
        """Returns by how much the samples failed before the step."""
        columns, gradient, parts = self._survey()
        values, rows = map(np.concatenate, zip(*parts, strict=True))
        span = np.diag(1 / (abs(columns).max(0) + 1e-300)) if free else self.weights[:, None]
        # In this basis the length of a step is the typical relative change in V.
        _, lengths, turns = np.linalg.svd(columns @ span / np.sqrt(len(columns)), full_matrices=False)
        basis = span @ (turns.T / lengths)[:, lengths > 1e-7 * lengths[0]]
        gradient, rows = gradient @ basis, rows @ basis
        norms = np.maximum(np.linalg.norm(rows, axis=1), 1.0)
        values, rows = np.minimum(values / norms, 1), rows / norms[:, None]
        near = np.argsort(-values)[:1500]
        change = basis @ _nearest(size * gradient / np.linalg.norm(gradient), Conditions(values[near], rows[near]))
        self._previous, self.weights = self.weights, self.weights + change * min(1, 0.4 / abs(columns @ change).max())
        return float(values.max())
