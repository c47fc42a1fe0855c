"""A tree of boxes that grows level by level."""

from collections.abc import Sequence

import numpy as np

from safeagent.certificate import Tree
from safeagent.certificate.tree import MAX_DEPTH
from safeagent.model.core import Variable
from safeagent.numeric.bisect import bisect


class Frontier:
    """`low` and `high` are the boxes to be judged next: the deepest level, or its first `widest` boxes.

    The rest of a wider level waits until those are done with, which keeps few boxes in memory at once. The
    variables marked `last` are cut only for a reason, never for their width.
    """

    def __init__(
        self, variables: Sequence[Variable], lean: float = 0.0, widest: int = 2**62, last: np.ndarray | bool = False
    ) -> None:
        self.variables, self._widest = tuple(variables), widest
        box = np.array([v.box for v in variables]).reshape(-1, 2)
        self.root = (box[:, 0].copy(), box[:, 1].copy())
        self.low, self.high = self.root[0][None].copy(), self.root[1][None].copy()
        self.whole = np.array([v.integer for v in variables], bool)
        widths = box[:, 1] - box[:, 0]
        self.scale = np.where(np.isfinite(widths) & (widths > 0), widths, 1.0)
        self.manner = (np.where(last, np.inf, self.scale), self.whole, lean)  # The last arguments of `bisect`.
        self.depth = self.nodes = 0
        self.jammed = False  # Some box had to be cut, and could not be. Those boxes stay, so this never looks done.
        self._levels: list[tuple[int, np.ndarray, np.ndarray]] = []  # The depth, axes and cuts of each split.
        self._waiting: list[tuple[int, np.ndarray, np.ndarray]] = []  # The depth and corners of boxes, the next last.

    def __len__(self) -> int:
        return len(self.low)

    def split(self, chosen: np.ndarray, blame: np.ndarray, needed: np.ndarray | None = None) -> np.ndarray:
        """Cut the chosen boxes, and say which boxes became leaves. If a `needed` one cannot be cut, this is jammed."""
        axes, cuts, low, high = bisect(self.low, self.high, chosen, np.ascontiguousarray(blame), *self.manner)
        return self.accept(axes, cuts, low, high, needed)

    def accept(
        self, axes: np.ndarray, cuts: np.ndarray, low: np.ndarray, high: np.ndarray, needed: np.ndarray | None = None
    ) -> np.ndarray:
        """As `split`, given what `bisect` made of the boxes."""
        small = axes == -2 if needed is None else (axes == -2) & needed
        if small.any() or (len(low) and self.depth >= MAX_DEPTH - 2):
            self.jammed, left = True, small if small.any() else axes != -1
            self.low, self.high = self.low[left], self.high[left]
            return axes < 0
        self._levels.append((self.depth, np.maximum(axes, -1), cuts))
        self.depth, self.nodes = self.depth + 1, self.nodes + len(axes)
        if not len(low) and self._waiting:
            self.depth, low, high = self._waiting.pop()
        if len(low) > self._widest:
            self._waiting.append((self.depth, low[self._widest :], high[self._widest :]))
        self.low, self.high = low[: self._widest], high[: self._widest]
        return axes < 0

    def tree(self) -> Tree:
        """The tree, once no box is left."""
        _, axes, cuts = zip(*sorted(self._levels, key=lambda level: level[0]), strict=True)
        return Tree(*self.root, np.concatenate(axes), np.concatenate(cuts))

    def bytes_for_level(self, each: int = 0) -> int:
        """The memory that judging and cutting the next level may take, with `each` more bytes kept for every node."""
        return len(self) * (len(self.variables) * 8 * 9 + 4 * each + 64)

    def bytes_needed(self, each: int = 0) -> int:
        """That, and what the tree holds so far."""
        return self.bytes_for_level(each) + self.nodes * 2 * (5 + each)

    def open_boxes(self, about: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The corners of all that is still to be judged, or of an even sample of it."""
        parts = [(self.low, self.high), *(entry[1:] for entry in self._waiting if not self.jammed)]
        step = 1 if about is None else max(1, sum(len(low) for low, _ in parts) // about) | 1
        return np.vstack([low[::step] for low, _ in parts]), np.vstack([high[::step] for _, high in parts])

    def outline(self, about: int) -> tuple[np.ndarray, np.ndarray]:
        """As `open_boxes`, and with the same hull as all of them. It takes little memory, however many there are."""
        parts = [(self.low, self.high), *(entry[1:] for entry in self._waiting if not self.jammed)]
        if sum(len(low) for low, _ in parts) <= about:
            return self.open_boxes()
        found = [self.open_boxes(about)]
        for low, high in (part for part in parts if len(part[0])):
            outermost = [*(side.argmin() for side in low.T), *(side.argmax() for side in high.T)]
            found.append((low[outermost], high[outermost]))
        return np.vstack([low for low, _ in found]), np.vstack([high for _, high in found])

    def share_left(self) -> float:
        share, cut = 0.0, self.root[1] > self.root[0]
        for _, low, high in [(0, self.low, self.high), *self._waiting]:
            step = max(1, len(low) // 512)
            widths = np.minimum((high[::step] - low[::step] + self.whole) / (self.scale + self.whole), 1.0)
            share += float(widths[:, cut].prod(1).sum()) * step
        return min(1.0, share)

    def middles(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """A point inside each of these boxes."""
        with np.errstate(invalid="ignore"):
            middle = np.where(np.isfinite(high - low), low / 2 + high / 2, np.clip(0.0, low, high))
        return np.where(self.whole, np.floor(middle), middle)
