"""A box cut in two, again and again. Its leaves cover the box by construction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safeagent.certificate.fields import Bytes, Doubles, InvalidCertificate

MAX_DEPTH = 5_000


@dataclass(frozen=True, eq=False)
class Tree:
    """Nodes are listed level by level, so the k-th node that is cut has the children 2k + 1 and 2k + 2.

    The first child holds x <= cut and the second x >= cut; on an integer axis the second holds x > cut.
    Leaves are numbered in the order of the nodes.
    """

    low: Doubles
    high: Doubles
    axes: Bytes  # For each node the axis that is cut, or -1 for a leaf.
    cuts: Doubles  # For each node that is cut, where.

    @staticmethod
    def whole(low: np.ndarray, high: np.ndarray) -> Tree:
        return Tree(low, high, np.array([-1], np.int8), np.empty(0))

    def __len__(self) -> int:
        return len(self.cuts) + 1

    @cached_property
    def ranks(self) -> np.ndarray:
        """For each node, its number among the nodes that are cut, or among the leaves."""
        inner = self.axes >= 0
        return np.where(inner, np.cumsum(inner), np.cumsum(~inner)) - 1

    @cached_property
    def thresholds(self) -> np.ndarray:
        """For each node that is cut: a lookup goes to its second child if the coordinate is above this.

        It is the cut, except that a cut at the top of the root gives that face a child of its own.
        """
        at_top = self.cuts == self.high[self.axes[self.axes >= 0]]
        return np.where(at_top, np.nextafter(self.cuts, -np.inf), self.cuts)

    def meeting(
        self, low: np.ndarray, high: np.ndarray, matters: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pairs (box, leaf): every leaf at which a lookup of some point of a box can end. A point above a cut goes
        to the second child. With `matters`, a box goes on into a node only if matters(boxes, nodes) says so."""
        box, node = np.arange(len(low)), np.zeros(len(low), np.int64)
        found = [(box[:0], node[:0])]
        while len(box):
            if matters is not None:
                chosen = matters(box, node)
                box, node = box[chosen], node[chosen]
            axis, number = self.axes[node], self.ranks[node]
            inner = axis >= 0
            found.append((box[~inner], number[~inner]))
            box, axis, number = box[inner], axis[inner], number[inner]
            limit = self.thresholds[number]
            first, second = ~(low[box, axis] > limit), ~(high[box, axis] <= limit)
            box, node = np.append(box[first], box[second]), np.append(2 * number[first] + 1, 2 * number[second] + 2)
        boxes, leaves = zip(*found, strict=True)
        return np.concatenate(boxes), np.concatenate(leaves)

    def highest(self, values: np.ndarray) -> np.ndarray:
        """For each node, the highest of the values of the leaves under it."""
        found, inner = np.empty(len(self.axes)), np.flatnonzero(self.axes >= 0)
        found[self.axes < 0], last = values, len(inner)
        while last:  # From the bottom up. The cuts from `first` to before `last` have all their children after them.
            first = min((inner[last - 1] + 1) // 2, last - 1)
            children = found[2 * first + 1 : 2 * last + 1]
            found[inner[first:last]], last = np.maximum(children[::2], children[1::2]), first
        return found

    def leaves(self, integer: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The corners of every leaf, as two (leaves, dimensions) arrays. Raises if the arrays form no tree."""
        size = self.low.size
        integer = np.zeros(size, bool) if integer is None else integer
        shapes = (self.low.shape, self.high.shape, self.axes.shape, self.cuts.shape)
        count = int((self.axes >= 0).sum())
        if shapes != (integer.shape, integer.shape, (2 * count + 1,), (count,)) or self.axes.max() >= size:
            raise InvalidCertificate("the tree of boxes is malformed, so it does not cover the region.")
        is_leaf, axes = self.axes < 0, self.axes[self.axes >= 0]
        whole, floors = integer[axes], np.floor(self.cuts)
        # For each cut: where the first child ends and the second begins, and where the box ended and began.
        faces = np.where(whole[:, None], floors[:, None] + [0, 1], self.cuts[:, None])
        before = np.empty_like(faces)
        found: list[np.ndarray] = []
        # One level at a time: its boxes as (boxes, low and high, dimensions), and the nodes and cuts before it.
        boxes, node, cut = np.array([[self.low, self.high]]), 0, 0
        while len(boxes) and len(found) < MAX_DEPTH:
            ends_here = is_leaf[node : node + len(boxes)]
            found.append(boxes.compress(ends_here, axis=0))
            node, boxes = node + len(boxes), boxes.compress(~ends_here, axis=0).repeat(2, axis=0)
            level = slice(cut, cut := cut + len(boxes) // 2)
            pairs = boxes.reshape(len(boxes) // 2, 4, size)  # The low and high of a first child, and of a second.
            between = np.arange(len(pairs)), slice(1, 3), axes[level]
            before[level], pairs[between] = pairs[between], faces[level]
        if len(boxes) or node != len(self.axes):
            raise InvalidCertificate("the tree of boxes is malformed, so it does not cover the region.")
        countable = ~whole | ((abs(self.cuts) < 2**52) & (self.cuts < self.high[axes]))
        if not np.all((before[:, 1] <= self.cuts) & (self.cuts <= before[:, 0]) & countable):
            raise InvalidCertificate("a cut lies outside its box, so the tree does not cover the region.")
        return np.concatenate([level[:, 0] for level in found]), np.concatenate([level[:, 1] for level in found])
