"""Cut boxes along other boxes, or along a condition. The parts cover what was cut, and overlap only on their faces."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.steps.enclosure import Truth

_THICK = 1 / 8  # Of a side.


class Blocks(NamedTuple):
    """(boxes, axes) corners."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def joined(parts: Iterable[Blocks], axes: int) -> Blocks:
        none = np.empty((0, axes))
        return Blocks(*map(np.vstack, zip((none, none), *parts, strict=True)))

    def rows(self, chosen: np.ndarray | np.bool | slice | list[int]) -> Blocks:
        return Blocks(self.low[chosen], self.high[chosen])

    def volumes(self, scale: np.ndarray) -> np.ndarray:
        """In units of a box with the sides `scale`."""
        return np.asarray(((self.high - self.low).clip(min=0) / scale).prod(1))

    def within(self, low: np.ndarray, high: np.ndarray) -> Blocks:
        """Their parts in one box, less those that have no volume."""
        parts = Blocks(np.maximum(self.low, low), np.minimum(self.high, high))
        return parts.rows((parts.low < parts.high).all(1))


class Parts(NamedTuple):
    inside: Blocks
    outside: Blocks
    undecided: Blocks  # What was left when no more cuts were allowed.


def _face_to_cut_at(box: Blocks, others: Blocks) -> tuple[int, float]:
    """A face of the thickest empty slab or, if there is none, the face that is most central."""
    (low,), (high,) = box
    order = others.low.argsort(0)
    ends = np.vstack([np.take_along_axis(others.low, order, 0), high])
    begins = np.maximum.accumulate(np.vstack([low, np.take_along_axis(others.high, order, 0)]))
    slabs = (ends - begins) / (high - low)
    if slabs.max() > _THICK:
        row, axis = divmod(int(slabs.argmax()), len(low))
        return axis, begins[row, axis] if row else ends[row, axis]
    faces = np.vstack(others)
    depth = np.where((low < faces) & (faces < high), np.minimum(faces - low, high - faces) / (high - low), -1)
    # Of the axes with a fairly central face, the one along which the others are thinnest.
    thin = (high - low) / (others.high - others.low).mean(0) * (depth.max(0) >= depth.max() / 2)
    axis = int(thin.argmax())
    return axis, faces[depth[:, axis].argmax(), axis]


def cut_along(boxes: Blocks, others: Blocks, most_cuts: int) -> Parts:
    """The parts of `boxes` that lie inside one of `others`, and those that meet none but on a face.

    The largest parts are cut first.
    """
    axes, order = boxes.low.shape[1], itertools.count()
    scale = (boxes.high - boxes.low).max(0, initial=0)
    inside: list[Blocks] = []
    outside: list[Blocks] = []
    queue: list[tuple[float, int, Blocks, Blocks]] = []

    def place(box: Blocks, near: Blocks) -> None:
        budget.consult()
        near = near.within(box.low[0], box.high[0])
        if not len(near.low):
            outside.append(box)
        elif ((near.low == box.low) & (near.high == box.high)).all(1).any():
            inside.append(box)
        else:
            heapq.heappush(queue, (-box.volumes(scale)[0], next(order), box, near))

    for row in range(len(boxes.low)):
        place(boxes.rows([row]), others)
    for _ in range(most_cuts):
        if not queue:
            break
        *_, box, near = heapq.heappop(queue)
        axis, cut = _face_to_cut_at(box, near)
        first, second = box.rows([0]), box.rows([0])
        first.high[0, axis] = second.low[0, axis] = cut
        place(first, near)
        place(second, near)
    return Parts(*(Blocks.joined(found, axes) for found in (inside, outside, (entry[2] for entry in queue))))


def cut_by_test(
    boxes: Blocks, test: Callable[[Blocks], Truth], read: np.ndarray, whole: np.ndarray, most: int
) -> Parts:
    """The parts of `boxes` where a condition surely holds, and those where it surely fails, from `most` tests.

    Only the axes that it `read`s are cut, and those that are `whole` only at whole numbers.
    """
    axes, scale = boxes.low.shape[1], (boxes.high - boxes.low).max(0, initial=0)
    inside, outside, undecided = [], [], []
    while len(boxes.low):
        sure, possible = test(boxes)
        inside.append(boxes.rows(sure))
        outside.append(boxes.rows(~possible))
        most, boxes = most - len(boxes.low), boxes.rows(possible & ~sure)
        middle = boxes.low / 2 + boxes.high / 2
        middle = np.where(whole, np.floor(middle), middle)
        sides = np.where(read & (boxes.low < middle) & (middle < boxes.high), (boxes.high - boxes.low) / scale, 0)
        cut = sides.any(1) & (2 * len(sides) <= most)
        undecided.append(boxes.rows(~cut))
        first, second, at = boxes.rows(cut), boxes.rows(cut), (np.arange(cut.sum()), sides[cut].argmax(1))
        first.high[at] = second.low[at] = middle[cut][at]
        boxes = Blocks.joined([first, second], axes)
    return Parts(*(Blocks.joined(found, axes) for found in (inside, outside, undecided)))
