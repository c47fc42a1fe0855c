"""Cells that cover the ranges, and their images. Any cell may be cut again at any time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from safeagent.certificate import Tree
from safeagent.numeric.bisect import bisect
from safeagent.numeric.cellgraph import Graph, connect
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.images import Ends, Flags, Mapper

_SMALLEST = 2.0**-24  # As a share of a range. The margin of a cell is wider than this.


def shares(low: np.ndarray, high: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """How much of each range, from `least` to `most`, the boxes span. An infinite one is seen through arctan."""
    if (endless := np.isinf(most - least)).any():
        low, high, least, most = (np.where(endless, np.arctan(x), x) for x in (low, high, least, most))
    return (high - low) / np.maximum(most - least, 1e-300)


def mapped(mapper: Mapper, low: np.ndarray, high: np.ndarray, places: np.ndarray, effort: Effort) -> tuple[Flags, Ends]:
    """The images of these boxes, with rows numbered as if they were the cells `places`."""
    parts, actions, done, ends = effort.map_boxes(mapper, low, high, mapper.cost), len(mapper.core.actions), 0, []
    for flags, part in parts:
        ends.append(part._replace(rows=places[done + part.rows // actions] * actions + part.rows % actions))
        done += len(flags.needed)
    return Flags(*map(np.concatenate, zip(*(flags for flags, _ in parts), strict=True))), Ends.joined(ends)


@dataclass(frozen=True, eq=False)
class Partition:
    """Nodes are in the order in which they were made, and cells in the order of space, which keeps neighbours close."""

    axes: np.ndarray  # By node: the axis that is cut, or -1,
    cuts: np.ndarray
    links: np.ndarray  # and its first child, or its cell.
    nodes: np.ndarray  # By cell, as are the next three.
    low: np.ndarray
    high: np.ndarray
    flags: Flags
    ends: Ends
    integer: np.ndarray  # By axis, as is the next.
    shape: np.ndarray  # The proportions that cells are cut to, as shares of the ranges. The least is 1.

    @staticmethod
    def whole(mapper: Mapper, shape: np.ndarray) -> Partition:
        low, high = np.array([state.box for state in mapper.core.states]).T[:, None].copy()
        root, integer = np.zeros(1, np.int32), np.array([state.integer for state in mapper.core.states])
        tree = np.full(1, -1, np.int8), np.zeros(1), root
        return Partition(*tree, root, low, high, *mapper(low, high), integer, shape)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def bytes(self) -> int:
        return sum(column.nbytes for column in (self.low, self.high, *self.flags, *self.ends)) + 30 * len(self)

    @cached_property
    def sides(self) -> np.ndarray:
        """(cells, axes): the length of each side, where a cell of the right `shape` has equal ones."""
        return shares(self.low, self.high, self.low[0], self.high[-1]) / self.shape

    @cached_property
    def sizes(self) -> np.ndarray:
        return reduce(np.maximum, self.sides.T)

    @cached_property
    def volumes(self) -> np.ndarray:
        """As shares of the ranges."""
        spans = shares(self.low, self.high + self.integer, self.low[0], self.high[-1] + self.integer)
        return reduce(np.multiply, np.maximum(spans.T, _SMALLEST))

    @cached_property
    def divisible(self) -> np.ndarray:
        return self.sizes > _SMALLEST

    def split(self, chosen: np.ndarray, mapper: Mapper, effort: Effort) -> Partition:
        """Cut each of the `chosen` cells, given in order, across its longest side."""
        axes, cuts, _, _ = bisect(
            self.low[chosen], self.high[chosen], np.ones(len(chosen), bool), self.sides[chosen].T.copy(),
            np.full(len(self.shape), np.inf), self.integer, 0.0,
        )  # fmt: skip
        return self.cut(chosen[axes >= 0], axes[axes >= 0], cuts, mapper, effort)

    def cut(self, chosen: np.ndarray, axes: np.ndarray, cuts: np.ndarray, mapper: Mapper, effort: Effort) -> Partition:
        if not (count := 2 * len(chosen)):
            return self
        actions, first = len(mapper.core.actions), np.arange(0, count, 2)
        low, high = self.low[chosen].repeat(2, axis=0), self.high[chosen].repeat(2, axis=0)
        high[first, axes], low[first + 1, axes] = cuts, cuts + self.integer[axes]
        copies = np.ones(len(self), np.intp)
        copies[chosen] = 2
        moved = np.cumsum(copies) - copies  # The new number of each cell, or of its first half.
        places = (moved[chosen, None] + [0, 1]).ravel()
        flags, ends = mapped(mapper, low, high, places, effort)
        parents, children = self.nodes[chosen], len(self.axes) + np.arange(count, dtype=np.int32)
        columns = [old.repeat(copies, axis=0) for old in (self.nodes, self.low, self.high, *self.flags)]
        for column, new in zip(columns, (children, low, high, *flags), strict=True):
            column[places] = new
        renumbered = np.where((copies == 1)[:, None], moved[:, None] * actions + np.arange(actions), -1).ravel()
        ends = Ends.joined([self.ends._replace(rows=renumbered[self.ends.rows]), ends])
        ends = ends.take(np.argsort(ends.rows, kind="stable")[np.count_nonzero(ends.rows < 0) :])
        tree = [np.pad(old, (0, count), constant_values=-1) for old in (self.axes, self.cuts, self.links)]
        tree[0][parents], tree[1][parents], tree[2][parents] = axes, cuts, children[::2]
        tree[2][columns[0]] = np.arange(len(columns[0]))
        return Partition(
            tree[0], tree[1], tree[2], columns[0], columns[1], columns[2], Flags(*columns[3:]), ends,
            self.integer, self.shape,
        )  # fmt: skip

    def graph(self, most: int) -> Graph | None:
        """None if it would have more than `most` edges."""
        return connect((self.axes, self.cuts, self.links), self.ends, self.flags.keeps.shape, most)

    def tree(self) -> tuple[Tree, np.ndarray]:
        """The tree as a certificate lists it, and the cell of each of its leaves."""
        levels = [np.zeros(1, np.intp)]
        while len(first := self.links[levels[-1][self.axes[levels[-1]] >= 0]]):
            levels.append(np.column_stack([first, first + 1]).ravel())
        order = np.concatenate(levels)
        inner = self.axes[order] >= 0
        tree = Tree(self.low[0].copy(), self.high[-1].copy(), self.axes[order], self.cuts[order[inner]])
        return tree, self.links[order[~inner]]
