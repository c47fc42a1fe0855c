"""The handover from the task that reaches the goal to the task that goes on in it, when a sensor blurs the goal's edge.

Each task is proved by itself, on true states. A measurement may leave open which of them applies, and an action must
then serve both. That there is one does not follow from either proof.
"""

from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import CellProof, Cells
from safeagent.check.steps.cells import some_offered
from safeagent.check.steps.enclosure import Enclosure
from safeagent.check.steps.matrices import rotated
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.graph import Expr

Array = np.ndarray
_MOST_BOXES = 3_000_000


class _Pairs(NamedTuple):
    """Boxes of measurements in the first task's axes, each with the leaf that it finds in either task's tree."""

    low: Array
    high: Array
    first: Array
    second: Array

    def only(self, rows: Array) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))


@np.errstate(all="ignore")
def gap_in_handover(core: Core, seek: CellProof, hold: CellProof, undecided: Expr) -> Array | None:
    """None if a shield always has an action near the goal. Otherwise, a measurement for which that is not shown.

    Suppose that `seek` and `hold` are valid proofs of the two tasks, that an action lasts one sample, and that
    `undecided` holds at each measurement that may come both from a state in the goal and from one outside it. Suppose
    too that at each such measurement, if some offered action descends by `seek` and some keeps by `hold`, one does
    both. Then take that one; and where only one task has an action, take that, since a task has one wherever it
    applies, so the true state belongs to it. Either way the action is one that the true state's task allows.

    The last hypothesis is what is confirmed here, for each pair of cells that a measurement can find.
    """
    variables, back = (core.states, {}) if seek.cells.axes is None else rotated(core.states, seek.cells.axes)
    symbols, whole = [z.symbol for z in variables], np.array([z.integer for z in variables])
    exact = dict.fromkeys(core.law_errors, g.ZERO)  # The variables here are the measurements themselves.
    tests = g.substitute(g.substitute([undecided, *(action.when for action in core.actions)], exact), back)
    turned = g.substitute(_coordinates(core, hold.cells), back)
    second_low, second_high = _leaves(hold.cells, whole & (hold.cells.axes is None), np.inf)

    tested, located = Enclosure(tests, symbols), Enclosure(turned, symbols)

    def found_by_second(low: Array, high: Array) -> tuple[Array, Array]:
        forms = located.on(low, high)
        return np.transpose([form.low for form in forms]), np.transpose([form.high for form in forms])

    # A measurement may lie outside of the ranges, by the sensor's error and by rounding.
    low, high = _leaves(seek.cells, whole, 2 * seek.cells.slack * [not z.periodic for z in variables])
    first = np.flatnonzero(tested.on(low, high)[0].possible)
    boxes, second = hold.cells.tree.meeting(*found_by_second(low[first], high[first]))
    pairs, work = _Pairs(low[first[boxes]], high[first[boxes]], first[boxes], second), 0
    if same_axes := turned == symbols:
        pairs = pairs._replace(
            low=np.maximum(pairs.low, second_low[second]), high=np.minimum(pairs.high, second_high[second])
        )
        pairs = pairs.only(np.flatnonzero((pairs.low <= pairs.high).all(axis=1)))
    scale = _scale(variables, [*tests, *([] if same_axes else turned)])
    while len(pairs.low):
        budget.consult()
        band, *whens = tested.on(pairs.low, pairs.high)
        least, most = found_by_second(pairs.low, pairs.high)
        meets = ~((least > second_high[pairs.second]) | (most < second_low[pairs.second])).any(axis=1)
        sure, possible = (np.transpose(truths) for truths in zip(*((w.sure, w.possible) for w in whens), strict=True))
        shared = _share_an_action(core, seek.descends[pairs.first], hold.descends[pairs.second], sure, possible)
        left = band.possible & meets & ~shared
        certain = (band.sure & (sure == possible).all(axis=1) & same_axes)[left]
        pairs, work = pairs.only(left), work + len(left)
        halves, too_small = _halved(pairs, scale, whole)
        if (lost := np.flatnonzero(certain | too_small | (work > _MOST_BOXES))).size:
            middle = np.nan_to_num(pairs.low[lost[0]] / 2 + pairs.high[lost[0]] / 2)
            return middle if seek.cells.axes is None else np.linalg.solve(seek.cells.axes, middle)
        pairs = halves
    return None


def _share_an_action(core: Core, seeks: Array, holds: Array, sure: Array, possible: Array) -> Array:
    """By box: wherever each task has an offered action, one serves both. All four are (boxes, actions)."""
    seeks, holds = seeks & possible, holds & possible
    nested = (seeks <= holds).all(axis=1) | (holds <= seeks).all(axis=1)
    shared: Array = some_offered(core, seeks & holds, sure) | nested
    return shared


def _coordinates(core: Core, cells: Cells) -> list[Expr]:
    if cells.axes is None:
        return list(core.symbols)
    return [g.total((g.const(a).data, x) for a, x in zip(row, core.symbols, strict=True)) for row in cells.axes]


def _leaves(cells: Cells, whole: Array, beyond: Array | float) -> tuple[Array, Array]:
    """The corners of each leaf. Those at the edge of the root reach `beyond` it, as a lookup does."""
    tree = cells.tree
    low, high = tree.leaves(whole)
    return np.where(low == tree.low, low - beyond, low), np.where(high == tree.high, high + beyond, high)


def _scale(variables: tuple[Variable, ...], roots: list[Expr]) -> Array:
    """The width of each range, by which boxes are compared. It is infinite if to cut along it cannot help."""
    read, widths = set(g.variables(*roots)), np.array([z.box[1] - z.box[0] for z in variables])
    return np.where(
        [z.symbol in read for z in variables], np.where((widths > 0) & (widths < np.inf), widths, 1), np.inf
    )


def _halved(pairs: _Pairs, scale: Array, whole: Array) -> tuple[_Pairs, Array]:
    """Each box cut in two along its widest side, and which of them could not be. Any cut is sound."""
    rows, axis = np.arange(len(pairs.low)), np.nan_to_num((pairs.high - pairs.low) / scale).argmax(axis=1)
    a, b = pairs.low[rows, axis], pairs.high[rows, axis]
    cut = np.where(
        np.isinf(b), np.where(np.isinf(a), 0, a + 1 + abs(a)), np.where(np.isinf(a), b - 1 - abs(b), a / 2 + b / 2)
    )
    end, start = np.where(whole[axis], np.floor(cut), cut), np.where(whole[axis], np.floor(cut) + 1, cut)
    halves = pairs.only(np.tile(rows, 2))
    halves.high[rows, axis], halves.low[rows + len(rows), axis] = end, start
    return halves, ~((end < b) & (a < start))
