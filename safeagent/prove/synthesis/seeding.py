"""The first cells, and the proportions that all later ones keep. Nothing here bears on soundness."""

import numpy as np

from safeagent.model import exact
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.rows import unread
from safeagent.prove.synthesis.partition import Partition, shares
from safeagent.prove.synthesis.table_image import TableImage, needy_points


def moves_of(image: TableImage) -> np.ndarray:
    """(examples, axes): how far the actions move some states that need one, as shares of the ranges."""
    states, points = image.core.states, needy_points(image.core)
    if not len(points):
        return points
    ends, (least, most) = image(points, points)[1], np.array([state.box for state in states]).T
    moves = abs(shares(points[ends.rows // len(image.core.actions)], ends.low / 2 + ends.high / 2, least, most))
    return np.where([state.periodic for state in states], np.minimum(moves, 1 - moves), moves)


def shapes(image: TableImage) -> list[np.ndarray]:
    """The proportions of cells that are worth trying: those of the ranges, and those of a typical action's move.

    An action makes no progress until it leaves its cell, so a slow state may need narrow cells. Or it may not matter.
    """
    usual = np.where(unread(image.core), np.inf, 1.0)
    if not len(moves := moves_of(image)):
        return [usual]
    moves = moves.mean(0)
    if not (moving := moves > schedule.STILL).any():
        return [usual]
    moves = np.where(moving, np.maximum(moves, moves.max() / schedule.MOST_OBLONG), moves.max())
    return [usual * moves / moves.min(), usual] if moves.max() > schedule.WORTH_A_SHAPE * moves.min() else [usual]


def first_cells(image: TableImage, shape: np.ndarray, effort: Effort) -> Partition:
    cells = Partition.whole(image, shape)
    for axis, _, limit in image.faces:
        chosen = np.flatnonzero(cells.low[:, axis] < cells.high[:, axis])
        cells = cells.cut(chosen, np.full(len(chosen), axis), np.full(len(chosen), limit), image, effort)
    cells = _with_queues(cells, image, effort)
    while len(cells) < schedule.FIRST_CELLS and cells.divisible.any():
        cells = cells.split(np.flatnonzero(cells.divisible), image, effort)
    return cells


def _with_queues(cells: Partition, image: TableImage, effort: Effort) -> Partition:
    """Give each sequence of constant inputs that may be waiting out a delay a cell that is as thin as can be."""
    core, slivers = image.core, np.full(len(image.slack), np.inf)
    for place, axis in enumerate(k for k, state in enumerate(core.states) if state.delayed):
        age, which = divmod(place, len(core.inputs))
        laws = [action.law[which] for action in core.actions]
        if not all(law.constant for law in laws) or len(cells) > schedule.MOST_QUEUES:
            break
        # An input gains two margins each time it moves up the queue, and must still fit its cell.
        radius = 8 * (age + 1) * image.slack[axis]
        for cut in sorted({exact.nearest(law) + side for law in laws for side in (-radius, radius)}):
            thin = (cells.high - cells.low <= slivers).all(1)
            chosen = np.flatnonzero(thin & (cells.low[:, axis] < cut) & (cut < cells.high[:, axis]))
            cells = cells.cut(chosen, np.full(len(chosen), axis), np.full(len(chosen), cut), image, effort)
        slivers[axis] = 3 * radius
    return cells
