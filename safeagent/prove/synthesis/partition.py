"""Cells that cover the ranges, and their images. Any cell may be cut again at any time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from safeagent.certificate import Tree
from safeagent.numeric.bisect import bisect
from safeagent.numeric.cellgraph import Graph, connect
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.table_image import Ends, Flags, TableImage


def shares(low: np.ndarray, high: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """How much of each range, from `least` to `most`, the boxes span. An infinite one is seen through arctan."""
    if (endless := np.isinf(most - least)).any():
        low, high, least, most = (np.where(endless, np.arctan(x), x) for x in (low, high, least, most))
    return (high - low) / np.maximum(most - least, 1e-300)


def mapped(
    image: TableImage, low: np.ndarray, high: np.ndarray, places: np.ndarray, effort: Effort
) -> tuple[Flags, Ends]:
    """The images of these boxes, with rows numbered as if they were the cells `places`."""
    parts, actions, done, ends = effort.map_boxes(image, low, high, image.cost), len(image.core.actions), 0, []
    for flags, part in parts:
        ends.append(part._replace(rows=places[done + part.rows // actions] * actions + part.rows % actions))
        done += len(flags.needed)
    return Flags(*map(np.concatenate, zip(*(flags for flags, _ in parts), strict=True))), Ends.joined(ends)


@dataclass(frozen=True, eq=False)
class Partition:
    """The cells are the leaves of `tree`, here with the halves of a cell side by side, which keeps neighbours close."""

    tree: Tree
    nodes: np.ndarray  # By cell, as are the next three: its node in the tree.
    low: np.ndarray
    high: np.ndarray
    flags: Flags
    ends: Ends
    integer: np.ndarray  # By axis, as is the next.
    shape: np.ndarray  # The proportions that cells are cut to, as shares of the ranges. The least is 1.

    @staticmethod
    def whole(image: TableImage, shape: np.ndarray) -> Partition:
        low, high = np.array([state.box for state in image.core.states]).T[:, None].copy()
        tree, integer = Tree.whole(low[0], high[0]), np.array([state.integer for state in image.core.states])
        return Partition(tree, np.zeros(1, np.intp), low, high, *image(low, high), integer, shape)

    @staticmethod
    def of(tree: Tree, image: TableImage, shape: np.ndarray, effort: Effort) -> Partition:
        integer = np.array([state.integer for state in image.core.states])
        low, high = tree.leaves(integer)
        flags, ends = mapped(image, low, high, np.arange(len(low)), effort)
        ends = ends.take(np.argsort(ends.rows, kind="stable"))
        return Partition(tree, np.flatnonzero(tree.axes < 0), low, high, flags, ends, integer, shape)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def bytes(self) -> int:
        return sum(column.nbytes for column in (self.low, self.high, *self.flags, *self.ends)) + 50 * len(self)

    @cached_property
    def sides(self) -> np.ndarray:
        """(cells, axes): the length of each side, where a cell of the right `shape` has equal ones."""
        return shares(self.low, self.high, self.tree.low, self.tree.high) / self.shape

    @cached_property
    def sizes(self) -> np.ndarray:
        return reduce(np.maximum, self.sides.T)

    @cached_property
    def volumes(self) -> np.ndarray:
        """As shares of the ranges."""
        spans = shares(self.low, self.high + self.integer, self.tree.low, self.tree.high + self.integer)
        return reduce(np.multiply, np.maximum(spans.T, schedule.SMALLEST_CELL))

    @cached_property
    def divisible(self) -> np.ndarray:
        return self.sizes > schedule.SMALLEST_CELL

    def split(self, chosen: np.ndarray, image: TableImage, effort: Effort) -> Partition:
        """Cut each of the `chosen` cells, given in order, across its longest side."""
        axes, cuts, _, _ = bisect(
            self.low[chosen], self.high[chosen], np.ones(len(chosen), bool), self.sides[chosen].T.copy(),
            np.full(len(self.shape), np.inf), self.integer, 0.0,
        )  # fmt: skip
        return self.cut(chosen[axes >= 0], axes[axes >= 0], cuts, image, effort)

    def cut(
        self, chosen: np.ndarray, axes: np.ndarray, cuts: np.ndarray, image: TableImage, effort: Effort
    ) -> Partition:
        if not (count := 2 * len(chosen)):
            return self
        actions, first = len(image.core.actions), np.arange(0, count, 2)
        low, high = self.low[chosen].repeat(2, axis=0), self.high[chosen].repeat(2, axis=0)
        high[first, axes], low[first + 1, axes] = cuts, cuts + self.integer[axes]
        copies = np.ones(len(self), np.intp)
        copies[chosen] = 2
        moved = np.cumsum(copies) - copies  # The new number of each cell, or of its first half.
        places = (moved[chosen, None] + [0, 1]).ravel()
        flags, ends = mapped(image, low, high, places, effort)
        tree, renamed, first_child = _grown(self.tree, self.nodes[chosen], axes, cuts)
        columns = [old.repeat(copies, axis=0) for old in (renamed[self.nodes], self.low, self.high, *self.flags)]
        for column, new in zip(columns, ((first_child[:, None] + [0, 1]).ravel(), low, high, *flags), strict=True):
            column[places] = new
        renumbered = np.where((copies == 1)[:, None], moved[:, None] * actions + np.arange(actions), -1).ravel()
        ends = Ends.joined([self.ends._replace(rows=renumbered[self.ends.rows]), ends])
        ends = ends.take(np.argsort(ends.rows, kind="stable")[np.count_nonzero(ends.rows < 0) :])
        return Partition(tree, columns[0], columns[1], columns[2], Flags(*columns[3:]), ends, self.integer, self.shape)

    @cached_property
    def by_leaf(self) -> np.ndarray:
        """The cell of each leaf, in the order in which a certificate lists them."""
        cells = np.empty(len(self), np.int32)
        cells[self.tree.ranks[self.nodes]] = np.arange(len(self))
        return cells

    def graph(self, most: int) -> Graph | None:
        """None if it would have more than `most` edges."""
        return connect(self.tree, self.by_leaf, self.ends, self.flags.keeps.shape[1], most)


def _grown(tree: Tree, leaves: np.ndarray, axes: np.ndarray, cuts: np.ndarray) -> tuple[Tree, np.ndarray, np.ndarray]:
    """The tree with the nodes `leaves` cut; the new number of each old node; and the first child of each of those.

    The nodes that are cut keep their order, and the k-th of them has the children 2k + 1 and 2k + 2.
    """
    old_axes, old_cuts = tree.axes.copy(), np.empty(len(tree.axes))
    old_axes[leaves], old_cuts[tree.axes >= 0], old_cuts[leaves] = axes, tree.cuts, cuts
    first_child = 2 * np.cumsum(old_axes >= 0) - 1
    renamed = np.append(0, first_child[tree.axes >= 0, None] + [0, 1])
    new_axes = np.full(len(old_axes) + 2 * len(leaves), -1, np.int8)
    new_axes[renamed] = old_axes
    return Tree(tree.low, tree.high, new_axes, old_cuts[old_axes >= 0]), renamed, first_child[leaves]
