"""The first cells, and the proportions that all later ones keep. Nothing here bears on soundness."""

import numpy as np

from safeagent.model import exact
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.images import Mapper, needy_points
from safeagent.prove.synthesis.partition import Partition, shares

_FIRST_CELLS = 256
_MOST_QUEUES = 4096
_MOST_OBLONG = 64
_WORTH_A_SHAPE = 4
_STILL = 1e-6  # As a share of a range. A smaller move is the margin's doing.


def shapes(mapper: Mapper) -> list[np.ndarray]:
    """The proportions of cells that are worth trying: those of the ranges, and those of a typical action's move.

    An action makes no progress until it leaves its cell, so a slow state may need narrow cells. Or it may not matter.
    """
    states, usual = mapper.core.states, np.ones(len(mapper.core.states))
    points = needy_points(mapper.core)
    if not len(points) or not len((ends := mapper(points, points)[1]).rows):
        return [usual]
    least, most = np.array([state.box for state in states]).T
    moves = abs(shares(points[ends.rows // len(mapper.core.actions)], ends.low / 2 + ends.high / 2, least, most))
    moves = np.where([state.periodic for state in states], np.minimum(moves, 1 - moves), moves).mean(0)
    if not (moving := moves > _STILL).any():
        return [usual]
    moves = np.where(moving, np.maximum(moves, moves.max() / _MOST_OBLONG), moves.max())
    return [moves / moves.min(), usual] if moves.max() > _WORTH_A_SHAPE * moves.min() else [usual]


def first_cells(mapper: Mapper, shape: np.ndarray, effort: Effort) -> Partition:
    cells = _with_queues(Partition.whole(mapper, shape), mapper, effort)
    while len(cells) < _FIRST_CELLS and cells.divisible.any():
        cells = cells.split(np.flatnonzero(cells.divisible), mapper, effort)
    return cells


def _with_queues(cells: Partition, mapper: Mapper, effort: Effort) -> Partition:
    """Give each sequence of constant inputs that may be waiting out a delay a cell that is as thin as can be."""
    core, slivers = mapper.core, np.full(len(mapper.slack), np.inf)
    for place, axis in enumerate(k for k, state in enumerate(core.states) if state.delayed):
        age, which = divmod(place, len(core.inputs))
        laws = [action.law[which] for action in core.actions]
        if not all(law.constant for law in laws) or len(cells) > _MOST_QUEUES:
            break
        # An input gains two margins each time it moves up the queue, and must still fit its cell.
        radius = 8 * (age + 1) * mapper.slack[axis]
        for cut in sorted({exact.nearest(law) + side for law in laws for side in (-radius, radius)}):
            thin = (cells.high - cells.low <= slivers).all(1)
            chosen = np.flatnonzero(thin & (cells.low[:, axis] < cut) & (cut < cells.high[:, axis]))
            cells = cells.cut(chosen, np.full(len(chosen), axis), np.full(len(chosen), cut), mapper, effort)
        slivers[axis] = 3 * radius
    return cells
