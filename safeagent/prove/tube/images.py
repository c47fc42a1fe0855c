"""Show that one sample takes a given ellipsoid, or a given polytope, into itself."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
from scipy.optimize import linprog

from safeagent import budget
from safeagent.certificate import InvalidCertificate
from safeagent.certificate.tube import Image, Squares
from safeagent.check.rules import invariance_polytope as polytope
from safeagent.check.rules.invariance import (
    GENERATORS_OF_AN_IMAGE,
    euler_map,
    is_kept,
    level_set,
    part_of,
    with_held_disturbances,
)
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.tube.loop import Unsupported
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.numeric.sampling import nominal
from safeagent.prove.tube import linear, schedule
from safeagent.prove.tube.splitting import Box
from safeagent.prove.tube.squares import find_squares
from safeagent.prove.tube.trials import substeps_for

_HALVINGS = 12


def find_image(core: Core, task: Task, level: Fraction | None, action: int) -> Image | None:
    """None if the certified region is neither, or if the action was not seen to keep it."""
    if task.goal is not None or task.decay is not None or core.clock:
        return None
    try:
        if (ellipsoid := level_set(core, task, level)) is None:
            return _by_duals(core, task, level, action) if core.time == "step" else None
        if core.time == "sampled":
            return _EllipsoidSearch(ellipsoid, action).run()
        euler = _euler_length(ellipsoid, action) if core.time == "continuous" else None
        held = level_set(with_held_disturbances(euler_map(core, task, euler) if euler else core), task, level)
        image = held and _EllipsoidSearch(held, action).run()
        return replace(image, held=True, euler=euler) if image else None
    except (Unsupported, InvalidCertificate, np.linalg.LinAlgError):
        return None


def _euler_length(ellipsoid: Ellipsoid, action: int) -> Fraction:
    """A small share of the length at which the field's linear part contracts the ellipsoid most."""
    setting, core, size = ellipsoid.setting, ellipsoid.setting.core, len(ellipsoid.axes)
    rates = core.closed(core.actions[action], [core.dynamics[row] for row in setting.changing])
    calm = {w.symbol: g.const(nominal(w)) for w in (*core.disturbances, *core.noises) if not w.constant}
    slopes = Function(g.substitute(rates, calm), [], setting.symbols).on(ellipsoid.states).generators[:, :size]
    A = np.linalg.solve(ellipsoid.axes, slopes)
    lengths = 0.5 ** np.arange(_HALVINGS) / max(float(np.linalg.norm(A, 2)), 1e-30)
    best = lengths[np.linalg.norm(np.eye(size) + lengths[:, None, None] * A, 2, axis=(1, 2)).argmin()]
    return Fraction(best * schedule.SHARE_OF_AN_EULER_STEP)


def _by_duals(core: Core, task: Task, level: Fraction | None, action: int) -> Image | None:
    """One linear program for each gap: its highest value on the polytope."""
    found = polytope.gaps(core, task, level, core.actions[action])
    faces, wanted = found.faces, found.wanted
    if not (found.rest_holds and len(faces.centre) and np.isfinite([*faces.slack, *wanted.slack]).all()):
        return None
    duals = np.zeros((len(wanted.centre), len(faces.centre)))
    for row in np.flatnonzero(~polytope.shown_by(found, duals)):
        budget.consult()
        best = linprog(-wanted.generators[row], faces.generators, -faces.centre, bounds=(-1, 1))
        if not best.success or wanted.centre[row] - best.fun >= 0:
            return None
        duals[row] = np.maximum(-best.ineqlin.marginals, 0.0)
    return Image(action, duals=duals) if polytope.shown_by(found, duals).all() else None


class _EllipsoidSearch:
    def __init__(self, ellipsoid: Ellipsoid, action: int) -> None:
        self.ellipsoid, self.action, setting = ellipsoid, action, ellipsoid.setting
        self.tube = Tube(setting.loop(action, wrap_all=True), GENERATORS_OF_AN_IMAGE)
        self.substeps = substeps_for(linear.free_runner(setting, action), ellipsoid.states, 1)
        self._inverse = np.linalg.inv(ellipsoid.axes)

    def _image(self, states: Zonotope) -> Fault:
        self.tube.begin(states)
        return Fault(self.tube.advance(1, self.substeps).fault)

    def _remainder(self, box: Box) -> float:
        """How far the image may be from its affine part, as a share of the ellipsoid."""
        part = part_of(self.ellipsoid, box.low, box.high)[0]
        if self._image(part) == Fault.LOST:
            return np.inf
        image = self.tube.now.rows(np.array(self.ellipsoid.setting.changing))
        errors = np.hstack([image.generators[:, part.generators.shape[1] :], np.diag(image.slack)])
        return float(np.linalg.norm(self._inverse @ errors, axis=0).sum())

    def _gains(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the last image's linear part on the unit ball, and their directions."""
        linear_part = self.tube.now.generators[self.ellipsoid.setting.changing, : len(self._inverse)]
        return np.linalg.svd(self._inverse @ linear_part)[1:]

    def _fails_at_an_extreme(self) -> bool:
        """Where a state, or the growth, is greatest."""
        whole = self.ellipsoid.states
        self._image(whole)
        offsets = np.vstack([self._gains()[1][:1], self.ellipsoid.axes]) @ whole.generators[:, : len(self._inverse)].T
        return any(self._fails_toward(whole.centre + sign * offset) for offset in offsets for sign in (1, -1))

    def _is_worth_cutting(self, root: Box) -> bool:
        """The unknown constants are left out of the bend, since there are few of them to cut."""
        fixed = np.flatnonzero(np.less(*self.ellipsoid.ranges))
        low, high = root.low.copy(), root.high.copy()
        low[fixed] = high[fixed] = root.middle[fixed]
        bend = self._remainder(Box(low, high))
        few = len(self._inverse) <= schedule.FEW_STATES
        return few or bool(bend <= schedule.BEND_BEYOND_CUTTING * (1 - self._gains()[0][0]))

    def _fails_toward(self, point: np.ndarray) -> bool:
        """At the point of the ellipsoid's edge that lies toward `point`."""
        rows = self.ellipsoid.setting.changing
        offset = self.ellipsoid.offsets.on(Zonotope.box(point, point)).centre
        if (distance := np.sqrt(offset @ self.ellipsoid.matrix @ offset)) > 0:
            point[rows] += offset * (1 / distance - 1)
        return not is_kept(self.ellipsoid, self.tube, self.substeps, Zonotope.box(point, point), None)

    def run(self) -> Image | None:
        """The tube from all of it, then polynomials, and then tubes from its parts."""
        root = Box((whole := self.ellipsoid.states).low, whole.high)
        if is_kept(self.ellipsoid, self.tube, self.substeps, whole, None):
            return Image(self.action, root.tree()[0], self.substeps)
        if self._fails_at_an_extreme():
            return None
        squares = find_squares(self.ellipsoid, self.tube.loop)
        return self._by_parts(root, squares) if squares or self._is_worth_cutting(root) else None

    def _by_parts(self, root: Box, squares: Squares | None) -> Image | None:
        """Cut it, depth first, along the state that lowers the error of linearising most."""
        stack, target = [root], None if squares else self.ellipsoid
        for pieces in range(schedule.MOST_IMAGE_PIECES):
            if not stack:
                return Image(self.action, root.tree()[0], self.substeps, squares=squares)
            box = stack.pop()
            part, slabs = part_of(self.ellipsoid, box.low, box.high)
            if is_kept(target, self.tube, self.substeps, part, slabs):
                continue
            scores = {axis: sum(map(self._remainder, box.halves(axis))) / 2 for axis in box.open_axes}
            if not scores or (pieces % schedule.POINT_EVERY == 0 and self._fails_toward(box.middle)):
                return None
            axis = min(scores, key=scores.__getitem__)
            if scores[axis] > schedule.SETTLED * self._remainder(box):  # What is left is the disturbances' own.
                axis = max(box.open_axes, key=lambda k: (box.high - box.low)[k] / (root.high - root.low)[k])
            stack += box.cut(axis)
        return None
