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

    @staticmethod
    def whole(mapper: Mapper) -> Partition:
        low, high = np.array([state.box for state in mapper.core.states]).T[:, None].copy()
        root = np.zeros(1, np.int32)
        return Partition(np.full(1, -1, np.int8), np.zeros(1), root, root, low, high, *mapper(low, high))

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def bytes(self) -> int:
        return sum(column.nbytes for column in (self.low, self.high, *self.flags, *self.ends)) + 30 * len(self)

    @cached_property
    def shares(self) -> np.ndarray:
        """(cells, axes): the share of each range that a cell spans. An infinite range is seen through arctan."""
        low, high = self.low, self.high
        ends = np.array([low[0], high[-1]])
        if (endless := np.isinf(ends).any(0)).any():
            low, high, ends = (np.where(endless, np.arctan(x), x) for x in (low, high, ends))
        return (high - low) / np.maximum(ends[1] - ends[0], 1e-300)

    @cached_property
    def sizes(self) -> np.ndarray:
        return reduce(np.maximum, self.shares.T)

    @cached_property
    def volumes(self) -> np.ndarray:
        return reduce(np.multiply, np.maximum(self.shares.T, _SMALLEST))

    @cached_property
    def divisible(self) -> np.ndarray:
        return self.sizes > _SMALLEST

    def split(self, chosen: np.ndarray, mapper: Mapper, effort: Effort) -> Partition:
        """Cut each of the `chosen` cells, given in order, across its longest side."""
        whole, actions = np.array([state.integer for state in mapper.core.states]), len(mapper.core.actions)
        axes, cuts, low, high = bisect(
            self.low[chosen], self.high[chosen], np.ones(len(chosen), bool), self.shares[chosen].T.copy(),
            np.full(len(whole), np.inf), whole, 0.0,
        )  # fmt: skip
        chosen, count = chosen[axes >= 0], len(low)
        if not count:
            return self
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
        tree[0][parents], tree[1][parents], tree[2][parents] = axes[axes >= 0], cuts, children[::2]
        tree[2][columns[0]] = np.arange(len(columns[0]))
        return Partition(tree[0], tree[1], tree[2], columns[0], columns[1], columns[2], Flags(*columns[3:]), ends)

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
