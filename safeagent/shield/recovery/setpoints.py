"""Where to move the setpoints: to their guess, or as near to it as their ranges and `when` allow."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.rules.recovery import gap_of
from safeagent.compiling.jit import inline, subroutine
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import Expr
from safeagent.numeric.compile import call
from safeagent.shield.recovery.nearest import Polyhedron, add_face, new_polyhedron, next_normal, shortest
from safeagent.shield.recovery.state import Link, copy, link_graphs

Array = np.ndarray

_ROUNDS = 6
_WARY = Fraction(9, 8)
_STEP = 1e-7  # Of the differences that give slopes, and
_MARGIN = 1e-5  # how far inside a condition to aim, both as shares of the range.


class Setpoints(NamedTuple):
    columns: Array  # Their places in a row of states.
    read_by: Array  # By action, whether what it does depends on one.
    scale: float
    guess: int  # A function that sets them in `trial`,
    measure: int  # and one that fills in its gaps.
    trial: Array  # A row, and then the gap of each condition.
    guessed: Array
    gaps: Array  # (setpoints + 1, conditions): with each one moved a little, and with none.
    faces: Polyhedron


def _blurred(core: Core, gap: Expr) -> Expr:
    """About the most that a gap can be, within the errors of the sensors."""
    moves = [{x.symbol: x.symbol + x.sensor} for x in core.states if x.sensor and x.parameter]
    return gap + g.total((_WARY, g.call("abs", g.substitute([gap], move)[0] - gap)) for move in moves)


def new_setpoints(core: Core, link: Link) -> Setpoints:
    columns = [core.names.index(name) for setpoint in core.setpoints for name in setpoint.states]
    states, row = [core.states[column] for column in columns], len(core.states)
    guesses = {core.names.index(x): y for own in core.setpoints for x, y in zip(own.states, own.guess, strict=False)}
    guessed = g.substitute(list(guesses.values()), {x.error.symbol: g.ZERO for x in core.states})
    allowed = g.all_of(*(own.when for own in core.setpoints), *(x.contains() for x in states))
    gaps = [_blurred(core, gap_of(part)) for part in g.conjuncts(allowed)]
    widths, symbols = np.array([x.box[1] - x.box[0] for x in states]), {x.symbol for x in states}
    return Setpoints(
        columns=np.array(columns, np.int64),
        read_by=np.array([not symbols.isdisjoint(g.variables(*own.law, own.when)) for own in core.actions], np.int64),
        scale=float(widths[(widths > 0) & (widths < np.inf)].max(initial=0.0)) or 1.0,
        guess=link_graphs(link, core.symbols, dict(zip(guesses, guessed, strict=True))) if columns else 0,
        measure=link_graphs(link, core.symbols, dict(enumerate(gaps, row))) if columns else 0,
        trial=np.zeros(row + len(gaps)),
        guessed=np.zeros(len(columns)),
        gaps=np.zeros((len(columns) + 1, len(gaps))),
        faces=new_polyhedron(len(columns), len(gaps)),
    )


@inline
def _project(s: Setpoints, row: int) -> bool:
    """Move them to the point nearest to their guess that satisfies the conditions as they slope here."""
    count = len(s.columns)
    copy(s.gaps[count], s.trial[row:])
    for j in range(count):
        here = s.trial[s.columns[j]]
        s.trial[s.columns[j]] = here + _STEP * s.scale
        call(s.measure, s.trial)
        s.trial[s.columns[j]] = here
        copy(s.gaps[j], s.trial[row:])
    s.faces.used[0] = 0
    for k in range(s.gaps.shape[1]):
        normal, bound = next_normal(s.faces), -s.gaps[count, k]
        for j in range(count):
            normal[j] = (s.gaps[j, k] - s.gaps[count, k]) / _STEP
            bound += normal[j] * (s.trial[s.columns[j]] - s.guessed[j]) / s.scale - _MARGIN * abs(normal[j])
        add_face(s.faces, bound)
    found = shortest(s.faces)
    for j in range(count):
        s.trial[s.columns[j]] = s.guessed[j] + s.scale * s.faces.point[j]
    return found


@subroutine
def move(s: Setpoints, row: Array) -> bool:
    """Give `row` new setpoints. False, and it stays as it is, if none are found."""
    if not len(s.columns):
        return False
    copy(s.trial, row)
    call(s.guess, s.trial)
    for j in range(len(s.columns)):
        s.guessed[j] = s.trial[s.columns[j]]
    for _ in range(_ROUNDS):
        call(s.measure, s.trial)
        allowed = True
        for k in range(len(row), len(s.trial)):
            allowed &= s.trial[k] < 0.0
        if allowed:
            copy(row, s.trial)
            return True
        if not _project(s, len(row)):
            break
    return False
