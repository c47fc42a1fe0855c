"""A polytope that a map keeps. The evidence is the duals of linear programs, as in Farkas's lemma."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.rules.obligations import region, successor
from safeagent.check.rules.program import within_limits
from safeagent.check.tube.forms import BLUR, MOST_TERMS, TINY
from safeagent.check.tube.trimming import pieces_of
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task
from safeagent.model.graph import Expr


class Gaps(NamedTuple):
    """Affine forms over the box of the ranges and the disturbances, in the same symbols."""

    faces: Zonotope  # At most zero on the certified region.
    wanted: Zonotope  # If these are below zero, the action is admissible, and ends in that region.
    rest_holds: bool  # What else that needs holds on the whole box.


def _gaps_of(predicate: Expr) -> tuple[list[Expr], list[Expr]]:
    """The gaps of its comparisons, and its other conjuncts."""
    parts = g.conjuncts(predicate)
    gaps = [piece for part in parts if g.is_atom(part) for piece in pieces_of(part.args[0])]
    return list(dict.fromkeys(gaps)), [part for part in parts if not g.is_atom(part)]


def gaps(core: Core, task: Task, level: Fraction | None, action: Action) -> Gaps:
    """The region's affine faces, and all that one step must satisfy, enclosed together."""
    require(core.time == "step", "duals show only what a map keeps")
    variables = (*core.states, *core.disturbances, *core.noises)
    inside = region(core, task, level)
    faces, others = _gaps_of(inside)
    defined = core.closed(action, [core.defined, *core.at(core.dynamics, [core.reset_defined])])
    needed, rest = _gaps_of(g.all_of(action.when, within_limits(core, action), *defined))
    after = core.at(successor(core, action), [*faces, *others])
    faces_after, remaining = after[: len(faces)], g.all_of(*rest, *after[len(faces) :])
    faces = [face for face in faces if g.is_affine(face)]
    function = Function([*faces, *needed, *faces_after], [remaining], [v.symbol for v in variables])
    forms = function.on(Zonotope.box(*np.array([v.box for v in variables]).T))
    return Gaps(forms.rows(slice(len(faces))), forms.rows(slice(len(faces), -1)), forms.low[-1] == 1)


def shown_by(found: Gaps, duals: np.ndarray) -> np.ndarray:
    """For each wanted gap: whether it is below zero on the box, once the weighted faces are taken from it."""
    faces, wanted = found.faces, found.wanted

    def size(forms: Zonotope) -> np.ndarray:
        return abs(forms.centre) + abs(forms.generators).sum(1) + forms.slack + TINY

    reach = abs(wanted.generators - duals @ faces.generators).sum(1) + wanted.slack + duals @ faces.slack
    rounding = 4 * BLUR * (size(wanted) + duals @ size(faces)) + TINY
    return (wanted.centre - duals @ faces.centre + reach + rounding < 0) | (wanted.high < 0)


def require_polytope_kept(core: Core, task: Task, level: Fraction | None, action: Action, duals: np.ndarray) -> None:
    """On the region each face is <= 0. So a gap that is below a sum of faces, with weights >= 0, is below zero."""
    found = gaps(core, task, level, action)
    shape = (len(found.wanted.centre), len(found.faces.centre))
    require(duals.shape == shape and shape[1] < MOST_TERMS and (duals >= 0).all(), "the duals are malformed")
    require(found.rest_holds, "the action may be undefined, or not offered")
    require(shown_by(found, duals).all(), "the duals do not show that the polytope is kept")
