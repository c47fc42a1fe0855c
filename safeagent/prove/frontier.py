"""A tree of boxes that grows level by level."""

from collections.abc import Sequence

import numpy as np

from safeagent.certificate import Tree
from safeagent.certificate.tree import MAX_DEPTH
from safeagent.model.core import Variable
from safeagent.numeric.bisect import bisect


class Frontier:
    """`low` and `high` are the boxes of the deepest level, which are still to be judged."""

    def __init__(self, variables: Sequence[Variable], lean: float = 0.0) -> None:
        self.variables, self._lean = tuple(variables), lean
        box = np.array([v.box for v in variables]).reshape(-1, 2)
        self.root = (box[:, 0].copy(), box[:, 1].copy())
        self.low, self.high = self.root[0][None].copy(), self.root[1][None].copy()
        self.whole = np.array([v.integer for v in variables], bool)
        widths = box[:, 1] - box[:, 0]
        self.scale = np.where(np.isfinite(widths) & (widths > 0), widths, 1.0)
        self.depth = self.nodes = 0
        self.jammed = False  # Some box had to be cut, and could not be.
        self._axes: list[np.ndarray] = []
        self._cuts: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.low)

    def split(self, chosen: np.ndarray, blame: np.ndarray, needed: np.ndarray | None = None) -> np.ndarray:
        """Cut the chosen boxes, and say which boxes became leaves. If a `needed` one cannot be cut, this is jammed."""
        axes, cuts, low, high = bisect(
            self.low, self.high, chosen, np.ascontiguousarray(blame), self.scale, self.whole, self._lean
        )
        if (
            axes.min() == -2 and (small := (axes == -2) & (chosen if needed is None else needed)).any()
        ) or self.depth >= MAX_DEPTH - 2:
            self.jammed, left = True, small if self.depth < MAX_DEPTH - 2 else chosen
            self.low, self.high = self.low[left], self.high[left]
        else:
            self._axes.append(np.maximum(axes, -1))
            self._cuts.append(cuts)
            self.low, self.high, self.depth, self.nodes = low, high, self.depth + 1, self.nodes + len(axes)
        return axes < 0

    def tree(self) -> Tree:
        """The tree so far, in which the boxes still to be judged are the last leaves."""
        axes = np.concatenate([*self._axes, np.full(len(self), -1, np.int8)])
        return Tree(*self.root, axes, np.concatenate([np.empty(0), *self._cuts]))

    def bytes_needed(self, each: int = 0) -> int:
        """The memory that the next level may take, with `each` more bytes kept for every node."""
        return len(self) * (len(self.variables) * 8 * 9 + 4 * each + 64) + self.nodes * 2 * (5 + each)

    def share_left(self) -> float:
        step = max(1, len(self) // 512)
        widths = np.minimum((self.high[::step] - self.low[::step] + self.whole) / (self.scale + self.whole), 1.0)
        return min(1.0, float(widths[:, self.root[1] > self.root[0]].prod(1).sum()) * step)

    def middles(self, chosen: np.ndarray | slice) -> np.ndarray:
        """A point inside each chosen box."""
        low, high = self.low[chosen], self.high[chosen]
        with np.errstate(invalid="ignore"):
            middle = np.where(np.isfinite(high - low), low / 2 + high / 2, np.clip(0.0, low, high))
        return np.where(self.whole, np.floor(middle), middle)
