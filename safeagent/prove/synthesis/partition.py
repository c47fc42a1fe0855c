"""Cells that cover the ranges, and their images. Any cell may be cut again at any time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from safeagent.certificate import Tree
from safeagent.numeric.bisect import bisect
from safeagent.numeric.cellgraph import Graph, connect
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.images import Images, Mapper

_SMALLEST = 2.0**-24  # As a share of a range. The margin of a cell is wider than this.


def mapped(mapper: Mapper, low: np.ndarray, high: np.ndarray, effort: Effort) -> Images:
    return Images(*map(np.concatenate, zip(*effort.map_boxes(mapper, low, high, mapper.cost), strict=True)))


@dataclass(frozen=True, eq=False)
class Partition:
    """Nodes are in the order in which they were made, and cells in the order of space, which keeps neighbours close."""

    axes: np.ndarray  # By node: the axis that is cut, or -1,
    cuts: np.ndarray
    links: np.ndarray  # and its first child, or its cell.
    nodes: np.ndarray  # By cell, as is the rest.
    low: np.ndarray
    high: np.ndarray
    images: Images

    @staticmethod
    def whole(mapper: Mapper) -> Partition:
        low, high = np.array([state.box for state in mapper.core.states]).T[:, None].copy()
        root = np.zeros(1, np.int32)
        return Partition(np.full(1, -1, np.int8), np.zeros(1), root, root, low, high, mapper(low, high))

    def __len__(self) -> int:
        return len(self.nodes)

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

    @property
    def volumes(self) -> np.ndarray:
        return reduce(np.multiply, np.maximum(self.shares.T, _SMALLEST))

    @property
    def divisible(self) -> np.ndarray:
        return self.sizes > _SMALLEST

    def split(self, chosen: np.ndarray, mapper: Mapper, effort: Effort) -> Partition:
        """Cut each of the `chosen` cells, given in order, across its longest side."""
        blame = self.shares[chosen]
        axes, cuts, low, high = bisect(
            self.low[chosen], self.high[chosen], np.ones(len(chosen), bool), np.ascontiguousarray(blame.T),
            np.full(blame.shape[1], np.inf), mapper.whole, 0.0,
        )  # fmt: skip
        chosen, count = chosen[axes >= 0], len(low)
        if not count:
            return self
        images = mapped(mapper, low, high, effort)
        parents, children = self.nodes[chosen], len(self.axes) + np.arange(count, dtype=np.int32)
        copies = np.ones(len(self), np.intp)
        copies[chosen] = 2
        places = ((chosen + np.arange(len(chosen)))[:, None] + [0, 1]).ravel()
        columns = [old.repeat(copies, axis=0) for old in (self.nodes, self.low, self.high, *self.images)]
        for column, new in zip(columns, (children, low, high, *images), strict=True):
            column[places] = new
        all_axes, all_cuts, links = (
            np.pad(old, (0, count), constant_values=-1) for old in (self.axes, self.cuts, self.links)
        )
        all_axes[parents], all_cuts[parents], links[parents] = axes[axes >= 0], cuts, children[::2]
        links[columns[0]] = np.arange(len(columns[0]))
        return Partition(all_axes, all_cuts, links, columns[0], columns[1], columns[2], Images(*columns[3:]))

    def graph(self, most: int) -> Graph | None:
        """None if it would have more than `most` edges."""
        return connect(self.axes, self.cuts, self.links, self.images.low, self.images.high, self.images.lands, most)

    def tree(self) -> tuple[Tree, np.ndarray]:
        """The tree as a certificate lists it, and the cell of each of its leaves."""
        levels = [np.zeros(1, np.intp)]
        while len(first := self.links[levels[-1][self.axes[levels[-1]] >= 0]]):
            levels.append(np.column_stack([first, first + 1]).ravel())
        order = np.concatenate(levels)
        inner = self.axes[order] >= 0
        return Tree(self.low[0].copy(), self.high[-1].copy(), self.axes[order], self.cuts[order[inner]]), self.links[
            order[~inner]
        ]
