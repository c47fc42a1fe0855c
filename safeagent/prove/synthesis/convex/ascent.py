"""Rounds of convex programs, each judged on the true system, toward a function whose set holds the starts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from safeagent.prove.polynomials import monomials
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Polynomial
from safeagent.prove.synthesis.convex.loop import Law, Loop
from safeagent.prove.synthesis.convex.rays import Survey, Surveyor, edge_radii, volume_of
from safeagent.prove.synthesis.convex.rounds import Round, Shape
from safeagent.prove.synthesis.convex.sets import Starts, Walls

_MOST_RESCALINGS = 8
_NEAREST, _FARTHEST = 0.2, 5.0  # The levels between which a survey looks closely.


@dataclass(frozen=True, eq=False)
class Candidate:
    """The first failure that was seen is at V = 1."""

    surveyor: Surveyor
    found: Survey
    start_level: float

    @property
    def V(self) -> Polynomial:
        return self.found.V

    @property
    def holds_the_starts(self) -> bool:
        return self.start_level < 0.995 * schedule.HIGHEST_LEVEL

    def volume(self, level: float = 1.0) -> float:
        rays = self.surveyor.rays
        return volume_of(self.V.frame, edge_radii(self.V, rays, level))

    @cached_property
    def merit(self) -> float:
        """The volume, and far less while the starts lack room or V does not fall. Only its ratios count."""
        if self.start_level <= 1.05 * schedule.LEVEL_OF_THE_STARTS:
            return self.volume()
        return (1e-150 if self.found.fails_at_once else 1e-100) / self.start_level ** (4 / self.V.basis.degree)

    @property
    def meets_a_wall(self) -> bool:
        return bool(self.surveyor.walls.obstacles) or bool((self.found.levels[self.found.walled] < 1.2).any())

    @property
    def failures(self) -> np.ndarray:
        """The states that bound the level, if V stops falling there, and some just beyond them."""
        found = self.found
        first = [k for k in np.argsort(found.levels)[: schedule.MOST_SUSPECTS] if found.levels[k] < 1.5]
        z = (found.rays[first] * found.end[first, None])[~found.walled[first]]
        return self.V.frame.states(np.vstack([z, 1.03 * z]))

    @property
    def suspects(self) -> np.ndarray:
        """The states that bound the level, or come near to failing."""
        found = self.found
        first, weak = (np.argsort(key)[: schedule.MOST_SUSPECTS // 2] for key in (found.levels, -found.slowest))
        return self.V.frame.states(found.rays[np.append(first, weak)])


def _rounded(V: Polynomial) -> Polynomial:
    """A quadratic in the axes in which its set is the unit ball. Any other stays as it is."""
    if V.basis.degree > 2:
        return V
    matrix = np.zeros((V.basis.count,) * 2)
    matrix[tuple(np.transpose(V.basis.products))] = V.weights / 2
    sizes, directions = np.linalg.eigh(matrix + matrix.T)
    return V.in_frame(replace(V.frame, axes=V.frame.axes @ directions / np.sqrt(sizes.clip(1e-12 * sizes.max()))))


def first_quadratic(loop: Loop) -> Polynomial:
    """From Lyapunov's equation for the tangent or a secant, or else a ball. It is about as wide as the ranges."""
    frame, basis = loop.ranges, monomials(len(loop.centre), 2, 2)
    stable = next(filter(loop.is_stable, (loop.jacobians(frame, reach).mean(0) for reach in schedule.REACHES)), None)
    matrix = np.eye(basis.count) if stable is None else loop.lyapunov_matrix(stable)
    matrix = matrix * np.linalg.inv(matrix).diagonal().max()
    return _rounded(Polynomial(frame, basis, basis.fit @ ((basis.nodes @ matrix) * basis.nodes).sum(1)))


class Ascent:
    """`work` counts what the rounds have cost, and `doubts` are states at which the prover found fault."""

    def __init__(self, starts: Starts) -> None:
        self.starts, self.work = starts, 0.0
        self.doubts = starts.points[:0]

    def begin(self, loop: Loop, walls: Walls) -> Candidate:
        V, surveyor = first_quadratic(loop), Surveyor(loop, walls)
        z = surveyor.rays * surveyor.inner_radii(V.frame, surveyor.rays)[:, None]
        rates = surveyor.rates(V, z)
        # If it does not yet fall, a law that is being designed can make it fall fast. Otherwise it may only just.
        doubtful = np.median(abs(rates)) * (10 if isinstance(loop.law, Law) else 1 / 30)
        typical = -rates.max() if rates.max() < 0 else max(doubtful, 1e-6)
        return self.judged(replace(surveyor, pace=float(typical)), V, np.inf, self.doubts)

    def judged(self, surveyor: Surveyor, V: Polynomial, start_level: float, suspects: np.ndarray) -> Candidate:
        """V, scaled to its first failure. Rays may miss an obstacle, but a round has kept those above 1."""
        highest = 1.0 if surveyor.walls.obstacles else np.inf if surveyor.walls.planes else 4.0
        for _ in range(_MOST_RESCALINGS):
            found = surveyor.survey(_rounded(V), np.vstack([suspects, self.doubts]))
            self.work += schedule.WORK_OF_A_SURVEY * len(V.frame.axes) * len(surveyor.loop.extremes)
            level = min(float(found.levels.min()), highest, _FARTHEST)
            found, start_level, highest = found.rescaled(level), start_level / level, highest / level
            if _NEAREST < level < _FARTHEST:
                break
            V = found.V
        if found.fails_at_once and not surveyor.loop.core.promise.ends_at_goal:  # No set is kept.
            start_level = max(start_level, 1.0)
        return Candidate(surveyor, found, start_level)

    def mended(self, candidate: Candidate, state: np.ndarray, level: float) -> Candidate:
        """The candidate, judged again with a counterexample to its proof at `level`."""
        V, start_level = candidate.V, candidate.start_level
        if (value := float(V.at(state[None])[0])) > 1.001 * level:  # Only a start can fail up there.
            self.starts.points, start_level = np.vstack([self.starts.points, state]), max(start_level, value)
        else:
            self.doubts = np.vstack([self.doubts, state])
        return self.judged(candidate.surveyor, V, start_level, candidate.suspects)

    def rounds(self, candidate: Candidate, shape: Shape, worth: float) -> Iterator[Candidate]:
        """The best so far after each round. They end when a few in a row gain less than `worth`."""
        best, trust, idle = candidate, schedule.FIRST_TRUST, 0
        if shape == Shape(2) and self.starts.level_of(candidate.V) < schedule.LEVEL_OF_THE_STARTS / 2:
            trust = schedule.TRUST_FOR_A_QUADRATIC
        weak_spots = self.doubts
        patience = schedule.PATIENCE + 2 * (best.holds_the_starts and shape.degree > 2)
        while idle < patience and trust >= schedule.LEAST_TRUST:
            # The law's effect is reckoned on the present V. So while that fails, every other round moves the law alone.
            held = shape.law_degree and candidate.found.fails_at_once and idle % 2 == 0
            radius = schedule.LEAST_TRUST if held else trust
            program = Round(candidate.surveyor, candidate.found, self.starts, shape, radius, weak_spots)
            step, self.work = program.solve(candidate.start_level), self.work + program.work
            if step is None:
                return
            surveyor = replace(candidate.surveyor, loop=step.loop)
            candidate = self.judged(surveyor, step.V, step.start_level, candidate.suspects)
            weak_spots = np.vstack([weak_spots, candidate.failures])
            gain = candidate.merit / best.merit if best.merit else np.inf
            best, trust = (candidate, trust) if gain > 1 else (best, trust / 2)
            if best.holds_the_starts or (gain < schedule.SETBACK and not best.found.fails_at_once):
                candidate = best
            idle = 0 if gain > worth else idle + 1
            yield best
            if abs(gain - 1) < schedule.STALLED and best.start_level > 2 and not held:
                return
