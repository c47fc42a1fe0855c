"""How far a function's level sets may reach: the first state on each of many rays at which the task would fail."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from safeagent.prove.polynomials import unit_vectors
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial
from safeagent.prove.synthesis.convex.loop import Loop
from safeagent.prove.synthesis.convex.sets import Walls

# Radii, where the edge of the set is near 1.
_SMALLEST, _NEAR = 1e-7, np.linspace(0, 1, 6, endpoint=False)
_FAR = np.geomspace(0.3, 2.4, 16)


def _bisected(holds: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, steps: int) -> np.ndarray:
    """For each ray, a radius just past where `holds` turns true."""
    for _ in range(steps):
        past = holds(middle := np.sqrt(low * high))
        low, high = np.where(past, low, middle), np.where(past, middle, high)
    return high


def edge_radii(V: Polynomial, rays: np.ndarray, level: np.ndarray | float = 1.0) -> np.ndarray:
    """Where V reaches the level on each ray. It grows along each."""
    powers = np.arange(2, V.basis.degree + 1)
    terms = (V.basis(rays) * V.weights) @ (V.basis.degrees[:, None] == powers)
    if len(powers) == 1:
        return np.sqrt(level / terms[:, 0])
    ends = np.full(len(rays), 1e-4), np.full(len(rays), 1e4)
    return _bisected(lambda r: (terms * r[:, None] ** powers).sum(1) >= level, *ends, 16)


@cache
def even_rays(size: int) -> np.ndarray:
    count = schedule.RAYS_PER_STATE * min(size, 4)
    if size == 2:
        angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
        return np.column_stack([np.cos(angles), np.sin(angles)])
    return np.unique(unit_vectors(count, size, np.random.default_rng(0)), axis=0)


def volume_of(frame: Frame, radii: np.ndarray) -> float:
    """Of the set that reaches these radii on evenly spread rays."""
    n = len(frame.axes)
    return float(np.mean(radii**n) * abs(np.linalg.det(frame.axes)) * math.pi ** (n / 2) / math.gamma(n / 2 + 1))


@dataclass(frozen=True, eq=False)
class Survey:
    """Arrays by ray. Points are in the frame of V."""

    V: Polynomial
    rays: np.ndarray
    inner: np.ndarray  # The radius from which V must fall.
    end: np.ndarray  # The radius at which the ray meets a wall or V stops falling. Infinite if neither was seen.
    walled: np.ndarray  # It is a wall.
    weakest: np.ndarray  # Before the end, the radius at which V falls most slowly for its size,
    slowest: np.ndarray  # and that rate.

    @cached_property
    def levels(self) -> np.ndarray:
        """V at the ends."""
        met = np.isfinite(self.end)
        return np.where(met, self.V(self.rays * np.where(met, self.end, 0)[:, None]), np.inf)

    @property
    def fails_at_once(self) -> bool:
        """Whether what bounds V at level 1 is a state at which it first has to fall."""
        return bool(((self.end <= self.inner) & (self.levels <= 1.01)).any())

    def rescaled(self, level: float) -> "Survey":
        """The same, for V / level, in a frame in which its edge is again near the unit sphere."""
        size = float(np.median(edge_radii(self.V, self.rays, level)))
        frame = replace(self.V.frame, axes=self.V.frame.axes * size)
        V = Polynomial(frame, self.V.basis, self.V.weights * size**self.V.basis.degrees / level)
        return replace(self, V=V, inner=self.inner / size, end=self.end / size, weakest=self.weakest / size)

    def joined(self, other: "Survey") -> "Survey":
        fields = ("rays", "inner", "end", "walled", "weakest", "slowest")
        return Survey(self.V, *(np.concatenate([getattr(self, name), getattr(other, name)]) for name in fields))


@dataclass(frozen=True, eq=False)
class Surveyor:
    loop: Loop
    walls: Walls
    pace: float = 0.0  # The rate at which the first V falls near the goal, for its size.

    @property
    def decay(self) -> float:
        """The rate at which V must fall."""
        return self.pace * (schedule.DECAY if self.loop.is_easy_to_prove else schedule.DECAY_WITH_ROOM)

    @property
    def rays(self) -> np.ndarray:
        return even_rays(len(self.loop.centre))

    def least_outside_the_goal(self, V: Polynomial) -> float:
        """An estimate. The rays include those that are normal to each axis, and the shortest in the states' units."""
        frame = V.frame
        rays = _unit(np.vstack([frame.axes, np.linalg.svd(frame.axes)[2]]))
        rays = np.vstack([self.rays, rays, -rays])
        return float(V(rays * self._goal_radii(frame, rays)[:, None]).min())

    def _goal_radii(self, frame: Frame, rays: np.ndarray) -> np.ndarray:
        def outside(radii: np.ndarray) -> np.ndarray:
            return np.array(self.loop.in_goal(frame.states(rays * radii[:, None]))[:, 0] == 0)

        return _bisected(outside, np.full(len(rays), _SMALLEST), np.full(len(rays), _FAR[-1]), 10)

    def inner_radii(self, frame: Frame, rays: np.ndarray) -> np.ndarray:
        """The edge of the goal, or well inside one that is to be kept. With no goal, a disturbance needs a core."""
        promise = self.loop.core.promise
        if promise.has_goal:
            return self._goal_radii(frame, rays) * (0.98 if promise.ends_at_goal else 0.4)
        return np.full(len(rays), schedule.CORE_OF_A_KEPT_SET if len(self.loop.extremes) > 1 else 0.01)

    def rates(self, V: Polynomial, z: np.ndarray) -> np.ndarray:
        """The worst change in V over its value."""
        return np.nan_to_num(self.loop.changes(V, V.frame, z).max(0) / V(z), nan=1e30, posinf=1e30, neginf=1e30)

    def along(self, V: Polynomial, rays: np.ndarray) -> Survey:
        frame, each, inner = V.frame, np.arange(len(rays)), self.inner_radii(V.frame, rays)
        near = inner[:, None] * (_FAR[0] / inner[:, None]) ** _NEAR
        radii = np.maximum(np.hstack([near, np.tile(_FAR, (len(rays), 1))]), inner[:, None])

        def look(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self.rates(V, z), self.walls.block(frame.states(z))

        def fails(z: np.ndarray) -> np.ndarray:
            rates, blocked = look(z)
            return np.array(blocked | (rates > -self.decay / 2))

        points = (radii[..., None] * rays[:, None]).reshape(-1, rays.shape[1])
        rates, blocked = (values.reshape(radii.shape) for values in look(points))
        failing = blocked | (rates > -self.decay / 2)
        first, met = failing.argmax(1), failing.any(1)
        end, walled = np.full(len(rays), np.inf), np.zeros(len(rays), bool)
        before, after = radii[each, np.maximum(first - 1, 0)][met], radii[each, first][met]
        end[met] = _bisected(lambda r: fails(rays[met] * r[:, None]), before, after, 6)
        walled[met] = self.walls.block(frame.states(rays[met] * end[met, None]))
        inside = (radii < 0.9 * end[:, None]) & (radii < 1.5) | (np.arange(radii.shape[1]) == 0)
        weakest = np.where(inside, rates, -np.inf).argmax(1)
        return Survey(V, rays, inner, end, walled, radii[each, weakest], rates[each, weakest])

    def survey(self, V: Polynomial, suspects: np.ndarray) -> Survey:
        """Along the usual rays, toward each wall and each of the `suspects`, and then where the worst ones point."""
        normals = [plane.normal(V.frame) for plane in self.walls.planes]
        toward = np.vstack([V.frame.coordinates(suspects), *normals])
        found = self.along(V, np.vstack([self.rays, _unit(toward)]))
        for _ in range(min(len(V.frame.axes) - 1, schedule.MOST_TURNS_OF_RAYS) if len(V.frame.axes) > 2 else 0):
            if not len(turned := self._turned(found)):
                break
            found = found.joined(self.along(V, turned))
        return found

    def _turned(self, found: Survey) -> np.ndarray:
        """At the failing state that is nearest the centre, the ray is the gradient of the rate (Hasofer and Lind)."""
        failing = np.flatnonzero(np.isfinite(found.end) & ~found.walled)
        worst = failing[np.argsort(found.levels[failing])[: schedule.TURNED_RAYS]]
        weak = np.argsort(-np.where(np.isin(np.arange(len(found.end)), failing), -np.inf, found.slowest))
        weak = weak[: schedule.TURNED_RAYS]
        rays, n = found.rays[np.append(worst, weak)], len(found.rays.T)
        points = rays * np.append(found.end[worst], found.weakest[weak])[:, None]
        steps = 1e-4 * np.linalg.norm(points, axis=1)[:, None, None] * np.eye(n + 1, n)
        rates = self.rates(found.V, (points[:, None] + steps).reshape(-1, n)).reshape(-1, n + 1)
        uphill = rates[:, :n] - rates[:, n:]
        uphill = uphill - rays * (uphill * rays).sum(1, keepdims=True)
        uphill = uphill / (np.linalg.norm(uphill, axis=1, keepdims=True) + 1e-300)
        return _unit(np.vstack([rays + angle * uphill for angle in schedule.TURNS_OF_A_RAY]))


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1)
    usable = np.isfinite(lengths) & (lengths > 0)
    return np.array(vectors[usable] / lengths[usable, None])
