"""Ellipsoids that every matrix of a polytope keeps (Boyd et al., 1994, chapters 5 and 6). Nothing rests on this.

The vertices are the loop's slopes at points of a region, with what is uncertain at its extremes. So the shape suits a
parameter that varies in time, which that of the linearised loop need not.
"""

from collections.abc import Iterator

import numpy as np

from safeagent import budget
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.tube import Zonotope
from safeagent.prove.semidefinite import Program, block
from safeagent.prove.tube import linear, schedule

_VERTICES = 120  # That are drawn. The program holds only those that an earlier solution broke,
_ROUNDS, _NEW_VERTICES = 6, 4  # so many more in each round.
_TOLERANCE = 1e-6
_ROOM = 0.98  # Of each wall's distance, and of the ellipsoid for the starts.


class _Inequalities:
    """In coordinates in which the largest admissible ellipsoid of the linearised loop is the unit ball."""

    def __init__(self, setting: Setting, action: int, near: linear.Linear, walls: np.ndarray, axes: np.ndarray) -> None:
        self._setting, self._near, self._runner = setting, near, linear.free_runner(setting, action)
        self.axes, self._inverse, self._walls = axes, np.linalg.inv(axes), walls @ axes
        pushes = self._inverse @ near.B
        lengths = np.linalg.norm(pushes, axis=0)
        pushes, lengths = pushes[:, lengths > 0], lengths[lengths > 0]
        self._pushed = lengths.sum() * (pushes / lengths) @ pushes.T
        boxes = [Zonotope.box(*setting.box_around(start)).rows(np.array(setting.changing)) for start in setting.starts]
        rest = near.point[setting.changing]
        self._starts = [self._inverse @ np.column_stack([box.centre - rest, box.generators]) / _ROOM for box in boxes]

    def vertices(self, size: float) -> np.ndarray:
        """Halfway to the edge of the ball of this size, the slope is about that of the chord from its centre."""
        rng, setting, found = np.random.default_rng(0), self._setting, []
        ranges, constants = self._runner.tube.ranges, slice(len(setting.core.states), None)
        ends = np.array([v.box for v in setting.given[constants]]).reshape(-1, 2)
        for direction in rng.normal(size=(_VERTICES, len(self.axes))):
            point = self._near.point.copy()
            point[setting.changing] += self.axes @ direction * size / 2 / np.linalg.norm(direction)
            point[constants] = rng.permuted(ends, axis=1)[:, 0]
            loose = rng.permuted(ranges, axis=1)[:, [0, 0]]
            if (slopes := linear.slopes_at(setting, self._runner, self._near, point, loose)) is not None:
                found.append(self._inverse @ slopes @ self.axes)
        return np.array(found).reshape(-1, *self.axes.shape)

    def _solve(self, vertices: np.ndarray, size: float, share: float) -> np.ndarray | None:
        """A Q A' / (1 - share) + (what the disturbances add) / share <= Q, for the Q of most volume."""
        program = Program()
        Q = program.symmetric(len(self.axes))
        for A in vertices:
            program.require_semidefinite((Q - A @ Q @ A.T * (1 / (1 - share))) * (1 / share) - self._pushed / share**2)
        program.require_semidefinite(size**2 * np.eye(len(self.axes)) - Q)
        for wall in self._walls:
            program.require_nonnegative(_ROOM**2 - (Q * np.outer(wall, wall)).sum())
        for start in self._starts:
            weights = program.array(start.shape[1])
            program.require_semidefinite(block([[weights * np.eye(start.shape[1]), start.T], [start, Q]]))
            program.require_nonnegative(1 - weights.sum())
        solution = program.minimise(-program.log_det(Q), _TOLERANCE)
        return None if solution is None else Q.at(solution)

    def largest(self, vertices: np.ndarray, size: float, share: float) -> np.ndarray | None:
        chosen = list(np.argsort(-abs(np.linalg.eigvals(vertices)).max(1))[:1])
        for _ in range(_ROUNDS):
            budget.consult()
            if (Q := self._solve(vertices[chosen], size, share)) is None:
                return None
            root = np.linalg.cholesky(Q)
            gains = np.linalg.norm(np.linalg.solve(root, vertices @ root), 2, axis=(1, 2)) ** 2
            broken = np.flatnonzero(gains > gains[chosen].max() + share / 4)
            if not len(broken):
                return Q
            chosen += list(broken[np.argsort(-gains[broken])][:: -(-len(broken) // _NEW_VERTICES)])
        return None


def kept_ellipsoids(setting: Setting, action: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever smaller ones that hold the starts, as the centre and the P of (x - centre)' P (x - centre) <= 1."""
    near = linear.linearised(setting, linear.free_runner(setting, action))
    if near is None or near.radius >= 1:
        return
    H, room = linear.walls(setting, setting.core.actions[action], near)
    if (admissible := linear.largest_admissible(near, H, room)) is None:
        return
    problem = _Inequalities(setting, action, near, H / room[:, None], np.linalg.cholesky(admissible))
    for size in schedule.SIZES_OF_INEQUALITIES:
        vertices = problem.vertices(size)
        if not len(vertices) or (slowest := abs(np.linalg.eigvals(vertices)).max()) >= 1:
            continue
        for share in schedule.SHARES_OF_CONTRACTION:
            if (Q := problem.largest(vertices, size, share * (1 - slowest))) is not None:
                yield near.point[setting.changing], np.linalg.inv(problem.axes @ Q @ problem.axes.T)
                break
