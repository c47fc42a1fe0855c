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


def _where_defined(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)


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

    def __init__(
        self, surveyor: Surveyor, found: Survey, starts: Starts, shape: Shape, trust: float, weak_spots: np.ndarray
    ) -> None:
        self.loop, self.walls, self.decay, self.found = surveyor.loop, surveyor.walls, surveyor.decay, found
        self.pace, self._rates = surveyor.pace, surveyor.rates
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
        self._falls_on_rays(self.frame.coordinates(weak_spots))
        self._failures_stay_outside()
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
        effects = abs(_where_defined(self._effects(self.loop, self._edge))).max((0, 1)) + 1e-300
        rates = abs(_where_defined(self.loop.changes(self.old, self.frame, self._edge))).max() + self.decay
        scales = np.minimum(rates / effects, np.ptp(self.loop.limits, axis=0))
        moves, sizes = (self.program.array(len(feedback.basis), len(scales)) for _ in range(2))
        most = schedule.FIRST_MOVE_OF_A_LAW if self.found.fails_at_once else self.trust
        for bound in (sizes - moves, sizes + moves, most - sizes):
            self.program.require_nonnegative(bound)
        self.program.require_nonnegative(self.excess[3] - sizes.sum())
        return Law(law.idle, feedback), moves * scales

    def _effects(self, loop: Loop, z: np.ndarray) -> np.ndarray:
        """By (extreme, point, input): the slope of the present V's change."""
        steps = 1e-6 * np.minimum(np.ptp(loop.limits, axis=0), 1e3)
        nudged = [loop.changes(self.old, self.frame, z, nudge) for nudge in np.diag(steps)]
        return np.array((np.stack(nudged, -1) - loop.changes(self.old, self.frame, z)[..., None]) / steps)

    def _shortfalls(self, loop: Loop, z: np.ndarray, decay: np.ndarray | float) -> list[Affine]:
        """For each extreme, at each point: the change in V plus decay * V, which must not be positive."""
        changes = loop.changes(self.basis, self.frame, z) + decay * self.basis(z)
        found = [change @ self.weights for change in _where_defined(changes)]
        if self._law is None:
            return found
        inputs = self._law[0].feedback.basis(z) @ self._law[1]
        by_law = [(inputs * effect) @ np.ones(effect.shape[1]) for effect in _where_defined(self._effects(loop, z))]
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
        """Well inside the present set, if the field is a polynomial of low degree. Otherwise for its linearisation."""
        degree, loop, old = self.basis.degree, self.loop.without_drift(), self.found.V
        largest = schedule.GRAM_MATRIX_OF_A_QUADRATIC if degree == 2 else schedule.LARGEST_GRAM_MATRIX
        space = space_of(loop, self.frame, self.basis, 2, largest)
        space, scale = (monomials(self.count, 2, 2), 1e-4) if space is None else (space, 1.0)
        # A loop that is only marginally stable falls more slowly than `decay` inside the goal.
        slowest = max(map(loop.growth_rate, loop.jacobians(self.frame)))
        decay, squares = float(np.clip(-slowest / 2, 0, self.decay)), (space.nodes**2).sum(1)
        level = schedule.WELL_INSIDE_AN_ELLIPSOID if degree == 2 else schedule.WELL_INSIDE
        inside = [Given(old(space.nodes) - level, old.basis.degree)] * (space.degree > old.basis.degree)
        room = self.excess[0] * (squares + squares ** (min(degree, space.degree) // 2))
        if inside:  # A multiplier of low degree asks too much, so here the rays have the last word.
            room = room * schedule.LENIENCE
        for shortfall in self._shortfalls(loop, scale * space.nodes, decay):
            require_nonnegative(self.program, space, room - shortfall * (1 / (self.pace * scale**2)), inside)

    def _shells(self, most: int) -> np.ndarray:
        """The states at which V falls most slowly, on some of its level sets out to the trust region."""
        found, levels = self.found, np.array([*schedule.SHELLS, 1, 1 + self.trust / 2])[:, None]
        radii = edge_radii(self.old, np.tile(found.rays, (len(levels), 1)), levels.repeat(len(found.rays)))
        radii = np.minimum(radii.reshape(len(levels), -1), np.where(found.walled, found.end, np.inf))
        before_the_end = (levels < 0.96 * found.levels) & ~(self._failing & (levels > 1))
        z = (radii[..., None] * found.rays)[(radii > found.inner) & (found.walled | before_the_end)]
        rates = self._rates(found.V, z)
        wanted = (rates < -self.decay / 2) | (self.old(z) <= 1)  # The survey may step over a thin failure.
        return np.array(z[wanted][np.argsort(-rates[wanted], kind="stable")[:most]])

    def _falls_on_rays(self, weak_spots: np.ndarray) -> None:
        """Where it now falls most slowly, and where an earlier step failed. To change nothing is nearly a solution."""
        found, rows = self.found, schedule.ROWS_PER_WEIGHT * len(self.basis) + schedule.FEWEST_ROWS
        weak = np.argsort(-found.slowest, kind="stable")[:rows]
        z = found.rays[weak] * found.weakest[weak, None]
        z = z[(self.old(z) < 1) | (found.weakest <= found.inner)[weak]]
        z = np.vstack([z, self._shells(self.basis.degree * rows), weak_spots[self.old(weak_spots) < 0.995]])
        decays = np.clip(-self._rates(found.V, z), 0.6 * self.decay, self.decay)
        for shortfall in self._shortfalls(self.loop, z, decays[:, None]):
            self.program.require_nonnegative(self.excess[1] - shortfall * (1 / (self.pace * self.old(z))))

    def _failures_stay_outside(self) -> None:
        """Along its ray, the change in V grows by `slopes` for each unit of V. That is a multiplier for that state."""
        found, rows = self.found, 4 * (schedule.ROWS_PER_WEIGHT * len(self.basis) + schedule.FEWEST_ROWS)
        sliding = np.flatnonzero(self._failing & (found.end > found.inner))
        sliding = sliding[np.argsort(found.levels[sliding])[:rows]]
        if not len(z := found.rays[sliding] * found.end[sliding, None]):
            return
        ahead, behind = (self.loop.changes(self.old, self.frame, z * scale) for scale in (1.01, 0.99))
        slopes = np.nan_to_num((ahead - behind) / (self.old(1.01 * z) - self.old(0.99 * z)), nan=np.inf)
        slopes = slopes.max(0).clip(0, 1e6 * self.pace)
        outside = (self.basis(z) @ self.weights - 1) * slopes
        for shortfall in self._shortfalls(self.loop, z, self.decay / 2):
            self.program.require_nonnegative(self.excess[1] - (shortfall - outside) * (1 / (self.pace + slopes)))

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
