"""The largest polytope that a map keeps with a little to spare (Gilbert and Tan, 1991). Nothing rests on this."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from safeagent import budget
from safeagent.check.rules.invariance_polytope import gaps
from safeagent.check.rules.obligations import successor
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model.core import Action, Core
from safeagent.prove.tube import linear, schedule

_DIRECTIONS, _ROUNDINGS = 20_000, 3  # For the volume.


class Polytope(NamedTuple):
    """faces @ (x - centre) <= 1."""

    faces: np.ndarray
    centre: np.ndarray

    @property
    def volume(self) -> float:
        """An estimate, from its reach in random directions, once it has been made about round."""
        size, axes = len(self.centre), np.linalg.cholesky(np.linalg.inv(self.faces.T @ self.faces))
        directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, size))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for _ in range(_ROUNDINGS):
            edge = directions @ axes.T / (directions @ (self.faces @ axes).T).max(1, keepdims=True)
            axes = np.linalg.cholesky(edge.T @ edge / len(edge))
        reach = 1 / (directions @ (self.faces @ axes).T).max(1)
        return linear.volume_of(np.linalg.inv(axes @ axes.T)) * float(np.mean(reach**size))


def _is_implied(face: np.ndarray, others: list[np.ndarray]) -> bool:
    budget.consult()
    best = linprog(-face, others, np.ones(len(others)), bounds=(-2, 2))
    return bool(best.success and -best.fun <= 1)


def _unsure(forms: Zonotope, size: int) -> np.ndarray:
    """How far each row may be from its affine part in the states."""
    return abs(forms.generators[:, size:]).sum(1) + forms.slack


def kept_polytope(core: Core, action: Action) -> Polytope | None:
    """Each face is followed back through the map, until that cuts nothing off. All that is not affine is a disturbance.

    The work is in the checker's own forms, whose first symbols are the states, scaled to their ranges.
    """
    variables, size = (*core.states, *core.disturbances), len(core.states)
    box = Zonotope.box(*np.array([v.box for v in variables]).T)
    if not box.generators[:size].any(1).all() or not (found := gaps(core, core.tasks[0], None, action)).rest_holds:
        return None
    after = Function(successor(core, action), [], [v.symbol for v in variables]).on(box)
    middle, radii = box.centre[:size], box.generators.diagonal()[:size]
    A, pushes = after.generators[:, :size] / radii[:, None], after.generators[:, size:] / radii[:, None]
    if not np.isfinite(after.slack).all() or (radius := abs(np.linalg.eigvals(A)).max()) >= 1:
        return None
    rest, shrunk = np.linalg.solve(np.eye(size) - A, (after.centre - middle) / radii), 1 - schedule.SPARE * (1 - radius)
    fresh = []
    for forms in (found.faces, found.wanted):
        rows = forms.generators[:, :size]
        if not ((room := -forms.centre - rows @ rest - _unsure(forms, size)) > 0).all():
            return None
        fresh += list(rows / (shrunk * room[:, None]))
    faces: list[np.ndarray] = fresh[: len(found.faces.centre)]
    for face in fresh:
        known = any(face is other for other in faces)
        if known or not _is_implied(face, faces):
            faces += [] if known else [face]
            room = shrunk - abs(face @ pushes).sum() - abs(face) @ (after.slack / radii)
            if room <= 0 or len(faces) > schedule.MOST_FACES:
                return None
            fresh.append(face @ A / room)
    for row in reversed(range(len(faces))):
        if _is_implied(faces[row], faces[:row] + faces[row + 1 :]):
            del faces[row]
    return Polytope(np.array(faces) / radii, middle + radii * rest)
