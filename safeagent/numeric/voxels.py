"""Sets on a regular grid, under actions that shift them. They only propose where to cut a table.

The first axes of a grid number its *slabs*. Within a slab an action moves every voxel alike, so one row of `shifts`
serves them all: the least and the greatest change of each index. `shifts` is (slabs, actions, layers, axes, 2).
Layer END is where the action ends, which must be in the set. Layer WAY is all that it sweeps, which must be safe.
"""

from typing import NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, kernel

END, WAY = range(2)
_EIGHTHS = 8  # A box is cut at one of the eighths of a side.


class Slabs(NamedTuple):
    counts: np.ndarray  # For each axis that numbers them,
    periodic: np.ndarray  # and whether it wraps.
    strides: np.ndarray  # For each other axis, within a slab. Those are padded, so that no shift leaves it.


@inline
def _meet(target: np.ndarray, source: np.ndarray) -> None:
    for k in range(len(source)):
        target[k] &= source[k]


@inline
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Assigning to a slice takes seconds to compile."""
    for k in range(len(source)):
        target[k] = source[k]


@kernel
def _keep_within(grid: Slabs, voxels: np.ndarray, slab: int, shift: np.ndarray, kept: np.ndarray) -> None:
    """Clear each voxel of `kept` that may be shifted out of the set `voxels`, which is (slabs, voxels of one)."""
    outer, size, met = len(grid.counts), len(kept), 1
    inside, narrower = np.ones(size, np.uint8), np.empty(size, np.uint8)
    for axis in range(outer):
        met *= shift[axis, 1] - shift[axis, 0] + 1
    for number in range(met):
        own, other, stride = slab, 0, 1
        for axis in range(outer - 1, -1, -1):
            count, choices = grid.counts[axis], shift[axis, 1] - shift[axis, 0] + 1
            index = own % count + shift[axis, 0] + number % choices
            other += stride * (index % count if grid.periodic[axis] else min(max(index, 0), count - 1))
            own, number, stride = own // count, number // choices, stride * count
        _meet(inside, voxels[other])
    start = 0
    for axis in range(len(grid.strides)):
        start += shift[outer + axis, 0] * grid.strides[axis]
        _copy(narrower, inside)
        for step in range(1, shift[outer + axis, 1] - shift[outer + axis, 0] + 1):
            _meet(narrower, inside[step * grid.strides[axis] :])
        inside, narrower = narrower, inside
    _meet(kept[max(-start, 0) :], inside[max(start, 0) : size + min(start, 0)])


@kernel
def erode(grid: Slabs, layers: np.ndarray, layer: int, shifts: np.ndarray, order: np.ndarray, keeps: np.ndarray) -> int:
    """One sweep over the slabs in `order`. Returns how many voxels are left in the set, which is layers[END].

    `keeps` is (slabs, actions, voxels of one). An action is struck where it may leave the `layer`, and a voxel leaves
    the set once it has no action.
    """
    left = np.uint64(0)
    for slab in order:
        any_action = np.zeros(keeps.shape[2], np.uint8)
        for action in range(keeps.shape[1]):
            kept = keeps[slab, action]
            _keep_within(grid, layers[layer], slab, shifts[slab, action, layer], kept)
            for k in range(len(kept)):
                any_action[k] |= kept[k]
        _meet(layers[END, slab], any_action)
        left += layers[END, slab].sum()
    return int(left)


class Sums(NamedTuple):
    """A summed-area table of each layer, padded along every axis, and the actions."""

    tables: np.ndarray  # (layers, flat)
    strides: np.ndarray  # By axis, as are the next two.
    sizes: np.ndarray  # In voxels, with the padding.
    padding: np.ndarray
    counts: np.ndarray  # Of the slabs.
    shifts: np.ndarray
    usable: np.ndarray  # (slabs, actions)


@kernel
def _count(sums: Sums, layer: int, low: np.ndarray, high: np.ndarray) -> tuple[int, int]:
    """The voxels of the layer from `low` to before `high`, and all that are there."""
    found, volume = 0, 1
    for corner in range(1 << len(low)):
        index, sign = 0, 1
        for axis in range(len(low)):
            below = corner >> axis & 1
            index, sign = index + sums.strides[axis] * (low[axis] if below else high[axis]), -sign if below else sign
        found += sign * sums.tables[layer, index]
    for axis in range(len(low)):
        volume *= high[axis] - low[axis]
    return found, volume


@kernel
def _shifted(sums: Sums, low: np.ndarray, high: np.ndarray, action: int, layer: int, box: np.ndarray) -> bool:
    """Set `box` to where the action may take the voxels from `low` to `high`. False if it is not usable on them."""
    slabs, outer = 1, len(sums.counts)
    for axis in range(outer):
        slabs *= high[axis] - low[axis]
    for axis in range(len(low)):
        box[0, axis], box[1, axis] = sums.sizes[axis], -sums.sizes[axis]
    for number in range(slabs):
        slab = 0
        for axis in range(outer):
            width = high[axis] - low[axis]
            slab, number = slab * sums.counts[axis] + low[axis] - sums.padding[axis] + number % width, number // width
        if not sums.usable[slab, action]:
            return False
        for axis in range(len(low)):
            box[0, axis] = min(box[0, axis], sums.shifts[slab, action, layer, axis, 0])
            box[1, axis] = max(box[1, axis], sums.shifts[slab, action, layer, axis, 1])
    for axis in range(len(low)):
        box[0, axis] = max(low[axis] + box[0, axis], 0)
        box[1, axis] = min(high[axis] + box[1, axis], sums.sizes[axis])
    return True


@kernel
def _held(sums: Sums, low: np.ndarray, high: np.ndarray, box: np.ndarray) -> bool:
    """Whether one action keeps all of these voxels in the set."""
    for action in range(sums.usable.shape[1]):
        keeps = True
        for layer in range(len(sums.tables)):
            keeps = keeps and _shifted(sums, low, high, action, layer, box)
            if keeps:
                found, volume = _count(sums, layer, box[0], box[1])
                keeps = found == volume
        if keeps:
            return True
    return False


@kernel
def _best_cut(sums: Sums, low: np.ndarray, high: np.ndarray) -> tuple[int, int]:
    """The axis and the place, or -1 if the box needs no cut.

    A box on the edge of the set is cut so as to part the set from the rest. One within it is cut so that as much as
    can be is held by one action.
    """
    (inside, volume), box = _count(sums, END, low, high), np.empty((2, len(low)), np.int64)
    if inside == 0 or (inside == volume and _held(sums, low, high, box)):
        return -1, 0
    best, chosen, middle, end = -np.inf, (-1, 0), low.copy(), high.copy()
    for axis in range(len(low)):
        side = high[axis] - low[axis]
        for part in range(1, min(side, _EIGHTHS)):
            middle[axis] = end[axis] = low[axis] + side * part // min(side, _EIGHTHS)
            first, size = _count(sums, END, low, end)
            if inside < volume:
                gain = -np.sqrt(first * (size - first)) - np.sqrt((inside - first) * (volume - size - inside + first))
            else:
                gain = _held(sums, low, end, box) * size + _held(sums, middle, high, box) * (volume - size)
            gain += 1e-3 * min(end[axis] - low[axis], high[axis] - end[axis])  # In a tie, halve the longest side.
            if gain > best:
                best, chosen = gain, (axis, end[axis])
        middle[axis], end[axis] = low[axis], high[axis]
    return chosen


@kernel
def carve(sums: Sums, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A tree of at most `most` nodes, each of whose leaves is outside the set, or is held in it by one action.

    Returns, level by level, the axis of each node or -1, and the index at which it is cut. Empty if it needs more.
    """
    boxes, count = np.empty((most, 2, len(sums.sizes)), np.int64), 1
    axes, cuts = np.empty(most, np.int8), np.empty(most, np.int64)
    for k in range(len(sums.sizes)):
        boxes[0, 0, k], boxes[0, 1, k] = sums.padding[k], sums.sizes[k] - sums.padding[k]
    for node in range(most):
        if node == count:
            return axes[:count], cuts[:count]
        axes[node], cuts[node] = axis, cut = _best_cut(sums, boxes[node, 0], boxes[node, 1])
        if axis >= 0:
            if count + 2 > most:
                break
            for corner in range(4):
                _copy(boxes[count + corner // 2, corner % 2], boxes[node, corner % 2])
            boxes[count, 1, axis] = boxes[count + 1, 0, axis] = cut
            count += 2
    return axes[:0], cuts[:0]
