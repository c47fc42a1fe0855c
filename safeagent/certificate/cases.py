"""A tree of cases. Each is a box, and the side of zero on which the arguments of some kinks lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safeagent.certificate.fields import Bytes, Integers, InvalidCertificate

LEAF = -1
CLIP_STEPS = 16  # A box is clipped by whole sixteenths of its sides.
MOST_SPLITS = 24  # Of kinks, on the way from the root to a leaf.
MAX_DEPTH = 1_000


class Cases(NamedTuple):
    low: np.ndarray  # (cases, inputs)
    high: np.ndarray
    splits: np.ndarray  # (cases, MOST_SPLITS): a gate whose argument is >= 0, or minus one whose is <= 0. Then zeros.

    @staticmethod
    def whole(low: np.ndarray, high: np.ndarray) -> Cases:
        return Cases(low[None], high[None], np.zeros((1, MOST_SPLITS), np.int32))

    @staticmethod
    def joined(parts: Sequence[Cases]) -> Cases:
        return Cases(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, rows: np.ndarray | slice) -> Cases:
        return Cases(self.low[rows], self.high[rows], self.splits[rows])

    def clipped(self, clips: np.ndarray) -> Cases:
        """`clips` is (cases, 2, inputs): the steps that are taken off the low end and off the high end."""
        step = (self.high - self.low) / CLIP_STEPS
        low = self.low + clips[:, 0] * step
        return Cases(low, np.maximum(low, self.high - clips[:, 1] * step), self.splits)

    def children(self, moves: np.ndarray) -> Cases:
        """Two cases that cover each one. A move names an input, which is halved, or a later gate, which is split."""
        low, high, splits = (part.repeat(2, axis=0) for part in self)
        halved = moves < low.shape[1]
        first, axes = 2 * np.flatnonzero(halved), moves[halved]
        high[first, axes] = low[first + 1, axes] = low[first, axes] / 2 + high[first, axes] / 2
        first, gates = 2 * np.flatnonzero(~halved), moves[~halved]
        places = np.count_nonzero(splits[first], axis=1)
        if (places == MOST_SPLITS).any():
            raise InvalidCertificate(f"a case splits more than {MOST_SPLITS} kinks.")
        splits[first, places], splits[first + 1, places] = -gates, gates
        return Cases(low, high, splits)


@dataclass(frozen=True, eq=False)
class CaseTree:
    """Nodes are listed level by level, so the k-th node that is no leaf has the children 2k + 1 and 2k + 2."""

    moves: Integers  # For each node, LEAF or how it is divided once it has been clipped.
    clips: Bytes  # For each node that is no leaf.

    def __len__(self) -> int:
        return len(self.moves)

    @cached_property
    def inner(self) -> np.ndarray:
        """The nodes that are no leaves."""
        return np.flatnonzero(self.moves != LEAF)

    def require_whole(self, inputs: int) -> None:
        """Raise unless each node but the root has a parent before it, and each that is no leaf has two children."""
        count = len(self.inner)
        if (
            (self.moves.shape, self.clips.shape) != ((2 * count + 1,), (count, 2, inputs))
            or (self.inner > 2 * np.arange(count)).any()
            or self.moves.min() < LEAF
            or ((self.clips < 0) | (self.clips >= CLIP_STEPS)).any()
        ):
            raise InvalidCertificate("the tree of cases is malformed, so it does not cover the region.")

    def cases(self, nodes: np.ndarray, root: Cases) -> Cases:
        """The cases of these nodes, which are in rising order, worked out from those of their ancestors alone."""
        generations: list[tuple[np.ndarray, np.ndarray, bool]] = []
        while nodes[-1]:
            if len(generations) == MAX_DEPTH:
                raise InvalidCertificate(f"the tree of cases is more than {MAX_DEPTH} levels deep.")
            parents, which = np.unique((nodes[nodes > 0] - 1) // 2, return_inverse=True)
            generations.append((parents, 2 * which + (nodes[nodes > 0] - 1) % 2, nodes[0] == 0))
            nodes = self.inner[parents]
        found = root
        for parents, rows, with_root in reversed(generations):
            found = found.clipped(self.clips[parents]).children(self.moves[self.inner[parents]]).at(rows)
            found = Cases.joined([root, found]) if with_root else found
        return found
