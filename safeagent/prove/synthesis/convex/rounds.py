"""One convex program that improves a Lyapunov function V, and perhaps its law.

Every condition on V is linear in its coefficients, but for one: V need fall only where V <= 1. So V is asked to fall
on the present set, by a sum of squares and on the weakest state of each ray; and beyond it, the state at which it
stops falling may slide along its ray, to first order, but not into the set. The step is kept to a trust region.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from safeagent.prove.polynomials import Given, Monomials, gram_size, monomials, require_nonnegative
from safeagent.prove.semidefinite import Affine, Program
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial
from safeagent.prove.synthesis.convex.loop import Law, Loop
from safeagent.prove.synthesis.convex.rays import Survey, Surveyor, edge_radii
from safeagent.prove.synthesis.convex.sets import Piece, Starts


class Step(NamedTuple):
    V: Polynomial
    loop: Loop
    start_level: float  # The highest V on the starts.


@dataclass(frozen=True)
class Shape:
    """What may change in a round."""

    degree: int
    law_degree: int = 0  # With 0, the law stays as it is.


def space_of(loop: Loop, frame: Frame, basis: Monomials, lowest: int, largest: int) -> Monomials | None:
    """The polynomials of least even degree that hold the change in each of `basis`, if any that are affordable do."""
    for degree in range(basis.degree, basis.degree + 2 * schedule.MOST_DEGREES_OF_A_FIELD, 2):
        if gram_size(basis.count, degree) > largest:
            break
        space = monomials(basis.count, degree, lowest)
        if all(map(space.explains, loop.changes(basis, frame, space.nodes))):
            return space
    return None


def require_below(
    program: Program, frame: Frame, basis: Monomials, weights: Affine, level: Affine, starts: Starts
) -> None:
    """basis @ weights <= level, at the centre and on the starts."""
    z, space = frame.coordinates(np.vstack([frame.centre, starts.points])), monomials(basis.count, basis.degree)
    program.require_nonnegative(level - basis(z) @ weights)
    for piece in starts.pieces:
        require_nonnegative(program, space, level - basis(space.nodes) @ weights, piece.givens(frame, space))


def require_above(
    program: Program, frame: Frame, basis: Monomials, weights: Affine, level: Affine | float, pieces: list[Piece],
    within: Polynomial | None = None,
) -> None:  # fmt: skip
    """basis @ weights >= level on each piece, or on its part with `within` <= 1."""
    space = monomials(basis.count, basis.degree)
    inside = [] if within is None else [Given(within(space.nodes) - 1, within.basis.degree)]
    for piece in pieces:
        require_nonnegative(program, space, basis(space.nodes) @ weights - level, piece.givens(frame, space) + inside)


class Round:
    """The present V is 1 on the edge of its set, and may change there by a factor of 1 + `trust`."""

    def __init__(self, surveyor: Surveyor, found: Survey, starts: Starts, shape: Shape, trust: float) -> None:
        self.loop, self.walls, self.decay, self.found = surveyor.loop, surveyor.walls, surveyor.decay, found
        self.pace = surveyor.pace
        self.frame, self.count, self.trust = found.V.frame, len(found.V.frame.axes), trust
        self.old = found.V.in_frame(self.frame, monomials(self.count, shape.degree, 2))
        self.basis, self.program = self.old.basis, Program()
        self.weights, self.excess = self.program.array(len(self.basis)), self.program.array(len(schedule.PRICES))
        self.program.require_nonnegative(self.excess)
        self._edge = surveyor.rays * edge_radii(self.old, surveyor.rays)[:, None]
        self._law = self._law_to_change(shape.law_degree) if shape.law_degree else None
        self._failing = np.isfinite(found.end) & ~found.walled & (found.levels < (1 + trust) * schedule.NEAR_THE_EDGE)
        self._start_level = self.program.array()
        self._grows_along_rays()
        self._falls_as_a_sum_of_squares()
        self._falls_on_rays()
        self._keeps_off_walls()
        require_below(self.program, self.frame, self.basis, self.weights, self._start_level, starts)
        self.program.require_nonnegative(self.excess[4] + schedule.LEVEL_OF_THE_STARTS - self._start_level)
        self.work = self.program.work

    def solve(self, start_level: float) -> Step | None:
        """The program seeks the largest volume, to first order, once V falls and holds the starts."""
        prices = schedule.PRICES / [1, 1, 1, 1, start_level if 1 < start_level < np.inf else 1]
        shares = np.linalg.norm(self._edge, axis=1) ** self.count
        slopes = self.basis(self._edge) @ (self.old.weights * self.basis.degrees)
        shares = shares / np.maximum(slopes, 0.5)
        cost = (shares / shares.sum()) @ self.basis(self._edge) @ self.weights + prices @ self.excess
        if (solution := self.program.minimise(cost + 1e-3 * self._start_level, 1e-7)) is None:
            return None
        loop = self.loop
        if self._law is not None:
            (idle, feedback), change = self._law
            loop = loop.under(Law(idle, replace(feedback, weights=feedback.weights + change.at(solution))))
        V = replace(self.old, weights=self.weights.at(solution))
        return Step(V, loop, float(self._start_level.at(solution)))

    def _law_to_change(self, degree: int) -> tuple[Law, Affine]:
        """Each weight may move by a share of the input that would match the present rate of V."""
        law = self.loop.law
        assert isinstance(law, Law)
        feedback = law.feedback.in_frame(self.frame, monomials(self.count, max(degree, law.feedback.basis.degree), 1))
        effects = abs(self._effects(self._edge)).max((0, 1)) + 1e-300
        rates = abs(self.loop.changes(self.old, self.frame, self._edge)).max() + self.decay
        scales = np.minimum(rates / effects, np.ptp(self.loop.limits, axis=0))
        moves, sizes = (self.program.array(len(feedback.basis), len(scales)) for _ in range(2))
        for bound in (sizes - moves, sizes + moves, min(self.trust, 1.0) - sizes):
            self.program.require_nonnegative(bound)
        self.program.require_nonnegative(self.excess[3] - sizes.sum())
        return Law(law.idle, feedback), moves * scales

    def _effects(self, z: np.ndarray) -> np.ndarray:
        """By (extreme, point, input): the slope of the present V's change."""
        steps = 1e-6 * np.minimum(np.ptp(self.loop.limits, axis=0), 1e3)
        nudged = [self.loop.changes(self.old, self.frame, z, nudge) for nudge in np.diag(steps)]
        return np.array((np.stack(nudged, -1) - self.loop.changes(self.old, self.frame, z)[..., None]) / steps)

    def _shortfalls(self, z: np.ndarray, decay: float) -> list[Affine]:
        """For each extreme, at each point: the change in V plus decay * V, which must not be positive."""
        changes = np.nan_to_num(self.loop.changes(self.basis, self.frame, z), nan=0, posinf=0, neginf=0)
        found = [(change + decay * self.basis(z)) @ self.weights for change in changes]
        if self._law is None:
            return found
        inputs = self._law[0].feedback.basis(z) @ self._law[1]
        by_law = [(inputs * effect) @ np.ones(effect.shape[1]) for effect in np.nan_to_num(self._effects(z))]
        return [own + added for own, added in zip(found, by_law, strict=True)]

    def _grows_along_rays(self) -> None:
        """So V is positive, and its sets have no islands. It also stays within the trust region."""
        basis, program, most = self.basis, self.program, 1 + (self.trust if self._failing.any() else 100)
        squares, values = (basis.nodes**2).sum(1), basis.at_nodes @ self.weights
        if basis.degree == 2:
            require_nonnegative(program, basis, values - squares / most)
            if self._failing.any():
                require_nonnegative(program, basis, (most + self.excess[2]) * squares - values)
            return
        least = squares ** (basis.degree // 2) + squares * self.found.inner.min() ** (basis.degree - 2)
        slopes = basis.at_nodes * (basis.degrees - schedule.SLOPE) @ self.weights
        require_nonnegative(program, basis, slopes - schedule.LEAST_GROWTH * least)
        on_edge = basis(self._edge) @ self.weights
        program.require_nonnegative(on_edge - 1 / min(most, 4))
        program.require_nonnegative(most + self.excess[2] - on_edge)

    def _falls_as_a_sum_of_squares(self) -> None:
        """On the present set, if the field is a polynomial of low degree. Otherwise for its linearisation."""
        degree, unit = self.basis.degree, self.pace
        largest = schedule.GRAM_MATRIX_OF_A_QUADRATIC if degree == 2 else schedule.LARGEST_GRAM_MATRIX
        space = space_of(self.loop, self.frame, self.basis, 2, largest)
        space, scale = (monomials(self.count, 2, 2), 1e-4) if space is None else (space, 1.0)
        slowest = max(map(self.loop.growth_rate, self.loop.jacobians(self.frame)))
        # Far from the edge of the goal it may fall more slowly than `decay`, which the rays see to.
        decay, squares = float(np.clip(-slowest / 2, 0, self.decay)), (space.nodes**2).sum(1)
        inside = [Given(self.found.V(space.nodes) - 1, self.found.V.basis.degree)]
        inside = inside if space.degree >= inside[0].degree + 2 else []
        room = self.excess[0] * (squares + squares ** (min(degree, space.degree) // 2))
        for shortfall in self._shortfalls(scale * space.nodes, decay):
            require_nonnegative(self.program, space, room - shortfall * (1 / (unit * scale**2)), inside)

    def _falls_on_rays(self) -> None:
        found, unit = self.found, self.pace
        weak = np.argsort(-found.slowest, kind="stable")[: schedule.ROWS_PER_WEIGHT * len(self.basis) + 50]
        z = found.rays[weak] * found.weakest[weak, None]
        for shortfall in self._shortfalls(z, self.decay):
            self.program.require_nonnegative(self.excess[1] - shortfall * (1 / (unit * self.old(z))))
        sliding = np.flatnonzero(self._failing & (found.end > found.inner))
        sliding = sliding[np.argsort(found.levels[sliding])[: 4 * len(weak)]]
        if not len(z := found.rays[sliding] * found.end[sliding, None]):
            return
        ahead, behind = (self.loop.changes(self.old, self.frame, z * scale) for scale in (1.01, 0.99))
        slopes = np.nan_to_num((ahead - behind) / (self.old(1.01 * z) - self.old(0.99 * z))).max(0).clip(0, 1e6 * unit)
        beyond = (self.basis(z) @ self.weights - 1) * slopes
        for shortfall in self._shortfalls(z, self.decay / 2):
            self.program.require_nonnegative(self.excess[1] - (shortfall - beyond) * (1 / (unit + slopes)))

    def _keeps_off_walls(self) -> None:
        found = self.found
        walled = np.flatnonzero(found.walled)
        if len(walled := walled[np.argsort(found.levels[walled])[: 4 * schedule.RAYS_PER_STATE]]):
            on_walls = self.basis(found.rays[walled] * found.end[walled, None])
            self.program.require_nonnegative(on_walls @ self.weights - 1)
        if self.basis.degree == 2:  # The ellipsoid lies in a @ z <= 1 if P - a a' is semidefinite.
            values, nodes = self.basis.at_nodes @ self.weights, self.basis.nodes
            normals = (plane.normal(self.frame).round(9) for plane in self.walls.planes)
            for normal in dict.fromkeys(max(tuple(a), tuple(-a)) for a in normals):
                require_nonnegative(self.program, self.basis, values - (nodes @ normal) ** 2)
        require_above(self.program, self.frame, self.basis, self.weights, 1.0, self.walls.obstacles)
