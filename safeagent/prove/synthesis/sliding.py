"""First cells for a set to be kept, where some states only slide: no rate and no law reads them, as for a position.

One image then serves every value of those states, so the game can be played on millions of voxels at once. Its result
is carved into few cells. Nothing here bears on soundness: the cells get their own images, and their own game.
"""

from dataclasses import replace

import numpy as np

from safeagent import budget
from safeagent.certificate import Tree
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.numeric import voxels
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.voxels import END, WAY, Slabs, Sums
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.images import one_step
from safeagent.prove.synthesis.games import Game
from safeagent.prove.synthesis.partition import Partition, mapped
from safeagent.prove.synthesis.seeding import moves_of
from safeagent.prove.synthesis.table_image import TableImage


def sliding_axes(core: Core) -> list[int]:
    changes = (
        [y - x for x, y in zip(core.symbols, core.dynamics, strict=True)] if core.time == "step" else core.dynamics
    )
    jumps = [y - x for x, y in zip(core.symbols, core.reset, strict=True)]
    laws = [part for action in core.actions for part in (*action.law, action.when, action.defined)]
    read, stopped = (
        g.variables(*changes, *jumps, *laws, core.defined, core.reset_defined),
        [x.stops for x in core.states],
    )
    plain = [not (x.periodic or x.saturate or x.parameter or x.name in stopped) for x in core.states]
    return [axis for axis, x in enumerate(core.symbols) if plain[axis] and x not in read]


def applies(core: Core) -> bool:
    states, task = core.states, core.tasks[0]
    regular = all(0 < x.box[1] - x.box[0] < np.inf and not (x.integer or x.delayed) for x in states)
    kept = not core.promise.has_goal and task.lyapunov is None and task.require == "some"
    return kept and regular and len(states) in schedule.STATES_OF_A_GRID and 0 < len(sliding_axes(core)) < len(states)


def _counts(moves: np.ndarray, total: float) -> np.ndarray:
    """Voxels along each axis, so that `moves`, as shares of the ranges, cross about as many along each.

    What is left of a move after whole voxels may be lost, so each count is chosen to leave little.
    """
    usual = np.clip(moves.mean(0), moves.mean(0).max() / schedule.MOST_OBLONG_GRID, None)
    wanted = (total * usual.prod()) ** (1 / len(usual)) / usual
    counts = np.maximum(np.rint(np.outer(schedule.COUNTS_TRIED, wanted)), 2)
    lost = (
        np.where(moves > schedule.STILL, (moves * counts[:, None] - schedule.CLEAR_OF_A_VOXEL) % 1, 0).mean(1) / counts
    )
    return counts[lost.argmin(0), np.arange(len(usual))].astype(np.int64)


class _Grid:
    """Its axes are those of the states in `order`, with the sliding ones last. Those are padded."""

    def __init__(self, image: TableImage, moves: np.ndarray, effort: Effort) -> None:
        core, sliding = image.core, sliding_axes(image.core)
        self.core, self.outer = core, len(core.states) - len(sliding)
        self.order = np.array([*(axis for axis in range(len(core.states)) if axis not in sliding), *sliding])
        self.low, self.high = np.array([x.box for x in core.states])[self.order].T
        self.periodic = np.array([x.periodic for x in core.states])[self.order]
        total = min(schedule.ROWS_OF_A_GRID, effort.memory / schedule.BYTES_OF_A_GRID_ROW) / max(len(core.actions), 3)
        self.counts = _counts(moves[:, self.order], total)
        self.widths = (self.high - self.low) / self.counts
        read = {core.symbols[axis] for axis in sliding}
        self._walls = [wall for wall in g.conjuncts(core.tasks[0].safe) if not read.isdisjoint(g.variables(wall))]
        self.shifts, self.usable = self._shifts(self._unbounded(image), effort)
        self.padding = abs(self.shifts).max((0, 1, 2, 4)) + 1
        self.padding[: self.outer] *= self.periodic[: self.outer]

    def _unbounded(self, image: TableImage) -> TableImage:
        """Of the system with nothing in the way of the sliding states."""
        core, sliding = self.core, self.order[self.outer :]
        states = tuple(replace(x, low=None, high=None) if k in sliding else x for k, x in enumerate(core.states))
        safe = g.all_of(*(wall for wall in g.conjuncts(core.tasks[0].safe) if wall not in self._walls))
        core = replace(core, states=states, tasks=(replace(core.tasks[0], safe=safe, starts=None),))
        unbounded = TableImage(core, image.disturbances, image.substeps)
        unbounded.slack = image.slack
        return unbounded

    def _shifts(self, image: TableImage, effort: Effort) -> tuple[np.ndarray, np.ndarray]:
        """From the images of the first voxel of each slab. And which actions are admissible there, but for walls."""
        size, actions, back = len(self.order), len(self.core.actions), np.argsort(self.order)
        first = np.indices([*self.counts[: self.outer], *[1] * (size - self.outer)]).reshape(size, -1).T
        low = self.low + first * self.widths
        high = np.minimum(low + self.widths, self.high)
        flags, ends = mapped(image, low[:, back], high[:, back], np.arange(len(first)), effort)
        reached = (np.array([ends.low, ends.high])[..., self.order] - self.low) / self.widths
        least, most = np.floor(reached.clip(-self.counts, 2 * self.counts)) - first[ends.rows // actions]
        turns = np.where(self.periodic, self.counts * np.round((least + most) / 2 / self.counts), 0)
        end = np.tile([np.inf, -np.inf], (len(first) * actions, size, 1))
        np.minimum.at(end[..., 0], ends.rows, least - turns)
        np.maximum.at(end[..., 1], ends.rows, most - turns)
        usable = (flags.holds & flags.offered).ravel() & (abs(end) < self.counts[:, None] / 2).all((1, 2))
        way = end = np.where(usable[:, None, None], end, 0)
        if not one_step(self.core):  # A validated step tests a box somewhat wider than the path.
            margin = np.ceil(schedule.MARGIN_OF_A_WAY * abs(end).max(2) / (image.substeps * self.core.samples))
            way = np.stack([np.minimum(end[..., 0], 0) - margin, np.maximum(end[..., 1], 0) + margin], axis=2)
        shifts = np.stack([end, way], axis=1).reshape(len(first), actions, 2, size, 2)
        return shifts.astype(np.int64), usable.reshape(len(first), actions)

    def _safe(self) -> np.ndarray:
        """The voxels that are surely clear of the walls. Each wall is tested along only the axes that it reads."""
        padding = np.where(np.arange(len(self.order)) < self.outer, 0, self.padding)
        safe, symbols = np.ones(self.counts + 2 * padding, bool), [self.core.symbols[axis] for axis in self.order]
        for wall in self._walls:
            sizes = np.where([x in g.variables(wall) for x in symbols], safe.shape, 1)
            tape, clear = record([wall], symbols), np.empty(sizes.prod(), bool)
            for first in range(0, len(clear), schedule.WIDEST_LEVEL):
                numbers = np.arange(first, min(first + schedule.WIDEST_LEVEL, len(clear)))
                low = self.low + (np.column_stack(np.unravel_index(numbers, sizes)) - padding) * self.widths
                clear[numbers] = enclose(tape, low, low + self.widths).low[0] > 0
            safe &= clear.reshape(sizes)
        return safe

    def kernel(self) -> np.ndarray | None:
        """The layers, with the largest set that the actions keep. None if that is empty, or is slow to settle."""
        budget.reserve(schedule.BYTES_OF_A_GRID_ROW * self.usable.shape[1] * (self.counts + 2 * self.padding).prod())
        safe, outer = self._safe(), self.outer
        padding = [(0, 0)] * outer + [(k, k) for k in self.padding[outer:]]
        layers = np.array([safe & np.pad(np.ones(self.counts, bool), padding), safe], np.uint8)
        flat, order = layers.reshape(2, len(self.usable), -1), np.arange(len(self.usable))
        slabs = Slabs(self.counts[:outer], self.periodic[:outer], np.array(layers.strides[1 + outer :]))
        keeps = flat[END][:, None] * self.usable[..., None]
        left = voxels.erode(slabs, flat, WAY, self.shifts, order, keeps)
        for sweep in range(schedule.SWEEPS_OF_A_GRID):
            budget.consult()
            order = order[::-1].copy()
            before, left = left, voxels.erode(slabs, flat, END, self.shifts, order, keeps)
            if not left or (sweep and left == before):
                return layers if left else None
        return None

    def tree(self, layers: np.ndarray) -> Tree | None:
        """None if it would take too many cells."""
        wrapped = [(0, 0), *((k, k) if axis < self.outer else (0, 0) for axis, k in enumerate(self.padding))]
        tables = np.pad(np.pad(layers, wrapped, "wrap"), [(0, 0), *[(1, 0)] * len(self.order)]).astype(np.int32)
        for axis in range(1, tables.ndim):
            tables.cumsum(axis, out=tables)
        sums = Sums(
            tables.reshape(2, -1), np.array(tables.strides[1:]) // tables.itemsize, np.array(tables.shape[1:]) - 1,
            self.padding, self.counts[: self.outer], self.shifts, self.usable,
        )  # fmt: skip
        axes, indices = voxels.carve(sums, schedule.MOST_NODES_OF_A_GRID)
        cut, back = axes[axes >= 0], np.argsort(self.order)
        cuts = self.low[cut] + (indices[axes >= 0] - self.padding[cut]) * self.widths[cut]
        axes = np.where(axes < 0, -1, self.order[axes]).astype(np.int8)
        return Tree(self.low[back], self.high[back], axes, cuts) if len(axes) else None

    def holds(self, layers: np.ndarray, states: np.ndarray) -> np.ndarray:
        indices = ((states[:, self.order] - self.low) / self.widths).astype(np.intp)
        indices[:, self.outer :] += self.padding[self.outer :]
        return np.asarray(layers[END][tuple(indices.T)] > 0)


def _mended(cells: Partition, inside: np.ndarray, image: TableImage, effort: Effort) -> Partition:
    """Cut the cells that leave the set. A cell's own image may be wider than those of its voxels together."""
    doubtful = inside
    for _ in range(schedule.ROUNDS_OF_MENDING):
        ends = cells.ends.take(np.flatnonzero(doubtful[cells.ends.rows // len(image.core.actions)]))
        if (graph := replace(cells, ends=ends).graph(effort.memory // 24)) is None:
            break
        game = Game(image.core.promise, cells.flags, graph, np.empty(0, np.int64))
        doubtful = doubtful & game.leaving(inside) & cells.divisible
        if not doubtful.any():
            break
        finer = cells.split(np.flatnonzero(doubtful), image, effort)
        if len(finer) != len(cells) + doubtful.sum():  # Some were too narrow for doubles.
            return finer
        cells, inside, doubtful = finer, inside.repeat(1 + doubtful), doubtful.repeat(1 + doubtful)
    return cells


def carved_cells(image: TableImage, shape: np.ndarray, effort: Effort) -> Partition | None:
    """For a task to which this `applies`. None if no set is found that way."""
    if not (moves := moves_of(image)).size or not (moves > schedule.STILL).any():
        return None
    grid = _Grid(image, moves, effort)
    if (layers := grid.kernel()) is None or (tree := grid.tree(layers)) is None:
        return None
    cells = Partition.of(tree, image, shape, effort)
    return _mended(cells, grid.holds(layers, cells.low / 2 + cells.high / 2), image, effort)
