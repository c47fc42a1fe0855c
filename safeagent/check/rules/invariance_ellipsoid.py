"""An ellipsoid of states: a set around it for tubes to set out from, and a test of whether they end in it."""

from functools import cached_property

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.forms import BLUR
from safeagent.check.tube.quadratic import congruent, is_definite, stays_below
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model.graph import Expr

LARGER = 1 + 2.0**-14  # The ball's image is this much larger than the ellipsoid, which leaves room to round.
_ROOM, _CLIMBS = 0.98, 6
_TOO_FLAT = "the ellipsoid is too flat for doubles"


class Ellipsoid:
    """(x - centre)' P (x - centre) <= 1 in the states that can change, for every value of the others in their ranges.

    `matrix` is P, or the doubles nearest to it.
    """

    def __init__(self, setting: Setting, matrix: np.ndarray) -> None:
        size = len(setting.changing)
        require(matrix.shape == (size, size) and size and (matrix == matrix.T).all(), "the ellipsoid is malformed")
        require(is_definite(matrix, np.zeros_like(matrix)), "the ellipsoid's matrix is not positive definite")
        self.setting, self.matrix = setting, matrix
        # If R' P R - I is definite, the image of the unit ball under R holds the ellipsoid.
        self.axes = LARGER * np.linalg.inv(np.linalg.cholesky(matrix)).T
        form, error = congruent(matrix, self.axes)
        require(is_definite(form - np.eye(size), 2 * error), _TOO_FLAT)

    def root(self, larger: float) -> np.ndarray:
        """R, a little `larger` than a root of P. Where |R (x - centre)| <= 1, x is in the ellipsoid."""
        root = larger * np.linalg.cholesky(self.matrix).T
        form, error = congruent(np.eye(len(root)), root)
        require(is_definite(form - self.matrix, 2 * error + BLUR * abs(self.matrix)), _TOO_FLAT)
        return root

    @property
    def from_centre(self) -> list[Expr]:
        setting = self.setting
        return [setting.symbols[row] - at for row, at in zip(setting.changing, setting.centre, strict=True)]

    @cached_property
    def offsets(self) -> Function:
        return Function(self.from_centre, [], self.setting.symbols)

    @cached_property
    def states(self) -> Zonotope:
        """A set that holds the ellipsoid, with every parameter and unknown constant."""
        return self.states_for(*self.ranges)

    @property
    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the parameters and the unknown constants. The other sides of this box are zero."""
        low, high = np.array([v.box for v in self.setting.given]).T.copy()
        low[self.setting.changing] = high[self.setting.changing] = 0.0
        return low, high

    def states_for(self, low: np.ndarray, high: np.ndarray) -> Zonotope:
        """The same, with the parameters and the unknown constants that are in a box. Its other sides are not read."""
        setting, size, low, high = self.setting, len(self.axes), low.copy(), high.copy()
        low[setting.changing] = high[setting.changing] = 0.0
        others = Zonotope.box(low, high)
        ball = np.zeros((len(low), size))
        ball[setting.changing] = self.axes
        low, high = low.copy(), high.copy()
        low[setting.changing], high[setting.changing] = -np.inf, np.inf
        offsets = Zonotope(others.centre, np.hstack([ball, others.generators]), others.slack, low, high, size)
        placed = list(setting.symbols)
        for row, at in zip(setting.changing, setting.centre, strict=True):
            placed[row] += at
        return Function(placed, [], setting.symbols).on(offsets)

    def holds(self, states: Zonotope, slabs: Zonotope | None = None) -> bool:
        """Whether it surely holds all of `states`: see `stays_below` for `slabs`."""
        return stays_below(self.offsets.on(states), self.matrix, 1.0, slabs)

    @cached_property
    def _whitening(self) -> np.ndarray:
        return np.linalg.inv(self.axes)

    def holds_with_room(self, states: Zonotope) -> bool:
        """For a search: as `holds`, but quickly False if a short climb finds a point near the edge or beyond it."""
        offsets = self.offsets.on(states)
        centre = self._whitening @ offsets.centre
        generators = self._whitening @ np.hstack([offsets.generators, np.diag(offsets.slack)])
        if not np.isfinite(generators).all():
            return False
        ball, box = generators[:, : states.round], generators[:, states.round :]
        point = np.linalg.eigh(generators @ generators.T)[1][:, -1]
        point *= 1 if point @ centre >= 0 else -1
        for _ in range(_CLIMBS):
            toward = point @ ball
            point = centre + ball @ toward / (np.linalg.norm(toward) or 1.0) + box @ np.sign(point @ box)
        return bool(np.linalg.norm(point) < _ROOM) and stays_below(offsets, self.matrix, 1.0)
