"""Bins that can be split: a k-d tree over the states, with what each action did to each candidate in each leaf."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safeagent.model.errors import ModelError

Array = np.ndarray

KEPT = 32  # A bin keeps this many of the latest transitions under each action, to hand on when it is split.
_ENOUGH = 4  # A bin is split only once it has this many transitions for each action, on average.
_MOST_NUMBERS = 2**25  # In all transitions kept. No bin is split beyond that.


class Nodes(NamedTuple):
    """Each array has a leading axis of nodes. A leaf is a bin."""

    child: Array  # The lower half of a node that was split, with the upper half after it. 0 for a leaf.
    axis: Array
    cut: Array
    tries: Array  # (actions): the transitions seen.
    least: Array  # (actions, candidates): the least drop among them.
    total: Array  # (actions, candidates): the sum of their drops.
    states: Array  # (actions, KEPT, states): where the latest began.
    drops: Array  # (actions, KEPT, candidates): what each candidate lost over them.


class Bins:
    """At first all states share one bin. `size` is the number of nodes in use."""

    def __init__(self, states: int, actions: int, candidates: int, size: int = 1) -> None:
        self._shape = states, actions, candidates
        self._most = _MOST_NUMBERS // (actions * KEPT * (states + candidates))
        if not 0 < size <= self._most:
            raise ModelError(f"bins * actions * (states + candidates) must be from 1 to {_MOST_NUMBERS // KEPT}.")
        self.nodes, self.size = self._fresh(size), size

    def _fresh(self, size: int) -> Nodes:
        states, actions, candidates = self._shape
        return Nodes(
            child=np.zeros(size, np.int64),
            axis=np.zeros(size, np.int64),
            cut=np.zeros(size),
            tries=np.zeros((size, actions), np.int64),
            least=np.full((size, actions, candidates), np.inf),
            total=np.zeros((size, actions, candidates)),
            states=np.zeros((size, actions, KEPT, states)),
            drops=np.zeros((size, actions, KEPT, candidates)),
        )

    def __len__(self) -> int:
        return (self.size + 1) // 2

    def arrays(self) -> dict[str, Array]:
        return {name: array[: self.size] for name, array in self.nodes._asdict().items()}

    def require_tree(self) -> None:
        """For nodes from a file: every walk must end at a leaf."""
        child, axis, tries = self.nodes.child, self.nodes.axis, self.nodes.tries
        onward = (child == 0) | ((np.arange(self.size) < child) & (child + 1 < self.size))
        if not (onward.all() and ((axis >= 0) & (axis < self._shape[0])).all() and (tries >= 0).all()):
            raise ModelError("its bins are damaged. Save it again.")

    def find(self, state: Array) -> int:
        child, axis, cut, values, node = self.nodes.child, self.nodes.axis, self.nodes.cut, state.tolist(), 0
        while lower := child.item(node):
            node = lower + (values[axis.item(node)] > cut.item(node))
        return node

    def add(self, leaf: int, state: Array, action: int, drops: Array) -> None:
        nodes = self.nodes
        slot = leaf, action, nodes.tries.item(leaf, action) % KEPT
        nodes.states[slot], nodes.drops[slot] = state, drops
        nodes.tries[leaf, action] += 1
        nodes.least[leaf, action] = np.minimum(nodes.least[leaf, action], drops)
        nodes.total[leaf, action] += drops

    def split(self, leaf: int, candidate: int) -> None:
        """Halve a bin along the axis that best explains this candidate's drops, as a regression tree would.

        Each half knows only the transitions that began in it, so an action that failed elsewhere is tried again.
        """
        kept = np.arange(KEPT) < self.nodes.tries[leaf][:, None]
        actions, states, drops = np.nonzero(kept)[0], self.nodes.states[leaf][kept], self.nodes.drops[leaf][kept]
        if len(actions) < _ENOUGH * len(kept) or self.size + 2 > self._most:
            return
        cuts = np.quantile(states, 0.5, axis=0, method="lower")
        cuts = np.where((states > cuts).any(0), cuts, states.min(0))
        sides = (states > cuts).T
        scores = [_explained(drops[:, candidate], 2 * actions + side) if side.any() else -1 for side in sides]
        if scores[axis := int(np.argmax(scores))] < 0:
            return
        if self.size + 2 > len(self.nodes.child):
            more = self._fresh(min(self.size + 2, self._most - len(self.nodes.child)))
            self.nodes = Nodes(*map(np.concatenate, zip(self.nodes, more, strict=True)))
        lower, self.size = self.size, self.size + 2
        self.nodes.child[leaf], self.nodes.axis[leaf], self.nodes.cut[leaf] = lower, axis, cuts[axis]
        for upper, state, action, drop in zip(sides[axis], states, actions, drops, strict=True):
            self.add(lower + int(upper), state, int(action), drop)


def _explained(values: Array, groups: Array) -> float:
    """The part of the values' sum of squares that the means of their groups account for."""
    sums = np.bincount(groups, np.where(np.isfinite(values), values, 0))
    return float((sums**2 / np.maximum(np.bincount(groups), 1)).sum())
