"""A tree of cases that grows depth first, in batches, so that few cases are open at once."""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from safeagent.certificate.cases import LEAF, MAX_DEPTH, Cases, CaseTree
from safeagent.numeric.relaxation.branching import JAMMED


class Batch(NamedTuple):
    cases: Cases
    depths: np.ndarray  # Never rising.


class GrowingTree:
    """Batches are settled in the order in which they were taken. Each level is then filled from left to right."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.scale = np.where(high > low, high - low, 1.0)
        self.waiting, self.nodes = 1, 0  # How many cases are yet to be taken, and how many have been settled.
        self.jammed: Cases | None = None  # Cases that are open, and cannot be divided.
        self.taken: deque[Batch] = deque()
        self._spans = high > low
        self._open: dict[int, deque[Cases]] = defaultdict(deque, {0: deque([Cases.whole(low, high)])})
        self._levels: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    @property
    def complete(self) -> bool:
        return not (self.waiting or self.taken or self.jammed)

    def take(self, most: int) -> Cases:
        """The deepest cases that are waiting."""
        parts, depths = [], []
        while most and self._open:
            queue = self._open[depth := max(self._open)]
            if len((part := queue.popleft()).low) > most:
                queue.appendleft(part.at(slice(most, None)))
            if not queue:
                del self._open[depth]
            parts.append(part.at(slice(most)))
            depths.append(np.full(count := len(parts[-1].low), depth))
            most, self.waiting = most - count, self.waiting - count
        self.taken.append(Batch(Cases.joined(parts), np.concatenate(depths)))
        return self.taken[-1].cases

    def settle(self, moves: np.ndarray, clips: np.ndarray) -> None:
        """Record what was decided for the oldest batch that was taken."""
        cases, depths = self.taken.popleft()
        if (stuck := (moves == JAMMED) | ((moves != LEAF) & (depths >= MAX_DEPTH - 1))).any():
            self.jammed = cases.at(stuck)
        self.nodes += len(moves)
        for depth in np.unique(depths).tolist():
            inner = (here := depths == depth) & (moves != LEAF) & ~stuck
            self._levels[depth].append((moves[here], clips[inner]))
            if inner.any():
                self._open[depth + 1].append(cases.at(inner).clipped(clips[inner]).children(moves[inner]))
                self.waiting += 2 * int(inner.sum())

    def tree(self) -> CaseTree:
        """Once it is complete."""
        records = [record for _, level in sorted(self._levels.items()) for record in level]
        return CaseTree(*map(np.concatenate, zip(*records, strict=True)))

    def deepest(self) -> Cases:
        """Of the open cases, while no batch is taken."""
        return self.jammed or Cases.joined(self._open[max(self._open)])

    def open_cases(self) -> list[Cases]:
        waiting = [part for queue in self._open.values() for part in queue]
        return [*waiting, *(batch.cases for batch in self.taken), *([self.jammed] if self.jammed else [])]

    def share_left(self) -> float:
        """Of the volume. It is an estimate, since each split of a kink is taken to halve its box."""
        share = 0.0
        for low, high, splits in self.open_cases():
            volumes = ((high - low) / self.scale)[:, self._spans].prod(axis=1)
            share += float((volumes / 2.0 ** np.count_nonzero(splits, axis=1)).sum())
        return min(share, 1.0)
