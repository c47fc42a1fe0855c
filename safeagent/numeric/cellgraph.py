"""The graph of cells: which cells each action may lead to, and games on that.

A row is one action from one cell, numbered cell * actions + action. A set of actions is the bits of an int64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import Tree
from safeagent.compiling.jit import inline, kernel


class Graph(NamedTuple):
    targets: np.ndarray  # Row r leads to the cells targets[forward[r] : forward[r + 1]],
    forward: np.ndarray
    sources: np.ndarray  # and the rows sources[backward[c] : backward[c + 1]] lead to cell c.
    backward: np.ndarray

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.forward).reshape(len(self.backward) - 1, -1)


class Menu(NamedTuple):
    """Which sets of actions are enough for a cell: any with one of `sure`, or with all of a cover but `excused`."""

    sure: np.ndarray  # By cell.
    excused: np.ndarray  # By cell.
    covers: np.ndarray


def connect(tree: Tree, cells: np.ndarray, boxes: Sequence[np.ndarray], actions: int, most: int) -> Graph | None:
    """Find the cells that each box meets, as a lookup would. None if that makes more than `most` edges.

    `cells` numbers the leaves. `boxes` is the lower corners, the upper corners and the rows, sorted by row.
    """
    most, room = min(most, 2**31 - 1), 64 * len(boxes[2]) + 1  # Pages that are never written take no memory.
    forward, done = np.zeros(len(cells) * actions + 1, np.int64), False
    walk = (tree.axes, tree.ranks.astype(np.uint32), tree.thresholds, cells)
    while not done:
        targets = np.empty(min(room, most), np.int32)
        done = _meet(*walk, *boxes, targets, forward, budget.alarm())
        budget.consult()
        if not done and room >= most:
            return None
        room *= 8
    budget.reserve(4 * forward[-1])
    targets = targets[: forward[-1]]
    return Graph(targets, forward, *_reverse(targets, forward, len(cells)))


@kernel
def _meet(
    axes: np.ndarray, ranks: np.ndarray, cuts: np.ndarray, cells: np.ndarray, low: np.ndarray, high: np.ndarray,
    rows: np.ndarray, targets: np.ndarray, forward: np.ndarray, alarm: np.ndarray,
) -> bool:  # fmt: skip
    """False if the targets do not fit, or the budget's alarm rings."""
    stack, seen, count = np.empty(len(axes) + 1, np.int32), np.full(len(cells), -1, np.int32), 0
    for box, row in enumerate(rows):
        stack[0], depth = 0, 1
        while depth:
            depth -= 1
            node = np.uint64(stack[depth])  # An unsigned index spares the test for a negative one.
            while axes[node] >= 0:
                axis, k = np.uint64(axes[node]), ranks[node]
                first, second = not low[box, axis] > cuts[k], not high[box, axis] <= cuts[k]
                stack[depth] = 2 * np.int64(k) + 2
                depth += first & second
                node = np.uint64(2 * np.int64(k) + 2 - first)
            if count == len(targets) or alarm[0]:
                return False
            targets[count] = cell = cells[ranks[node]]
            count += seen[cell] != row
            seen[cell] = row
        forward[row + 1] = count
    for row in range(1, len(forward)):
        forward[row] = max(forward[row], forward[row - 1])
    return True


@kernel
def _reverse(targets: np.ndarray, forward: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    backward, sources = np.zeros(cells + 2, np.int64), np.empty(len(targets), np.int32)
    for cell in targets:
        backward[cell + 2] += 1
    for cell in range(cells):
        backward[cell + 2] += backward[cell + 1]
    for row in range(len(forward) - 1):
        for edge in range(forward[row], forward[row + 1]):
            sources[backward[targets[edge] + 1]] = row
            backward[targets[edge] + 1] += 1
    return sources, backward[:-1]


@inline
def _enough(actions: int, sure: int, excused: int, covers: np.ndarray) -> bool:
    found = actions & sure != 0
    for k in range(len(covers)):
        found |= covers[k] & ~(actions | excused) == 0
    return found


@kernel
def propagate(
    graph: Graph, menu: Menu, seeds: np.ndarray, free: np.ndarray, waits: np.ndarray, eroding: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Mark cells in rounds, backward from the `seeds`, which have round 0. It takes time linear in the graph.

    A row fires once `waits` of its edges end in marked cells: at once for 0, and never for -1. A `free` cell is marked
    in the next round once the rows that fired are enough for it or, if `eroding`, once those left are not.
    Returns the round in which each cell was marked and each row fired, or -1.
    """
    cells, actions = waits.shape
    marked, fired = np.full(cells, -1, np.int32), np.full(cells * actions, -1, np.int32)
    left, sets, queue, count = waits.ravel().copy(), np.zeros(cells, np.int64), np.empty(cells, np.int32), 0
    for cell in range(cells):
        if seeds[cell]:
            marked[cell], queue[count], count = 0, cell, count + 1
    for cell in range(cells):
        for action in range(actions):
            if waits[cell, action] == 0:
                fired[cell * actions + action] = 0
                sets[cell] |= 1 << action
        chosen = ~sets[cell] if eroding else sets[cell]
        if (
            free[cell]
            and marked[cell] < 0
            and _enough(chosen, menu.sure[cell], menu.excused[cell], menu.covers) != eroding
        ):
            marked[cell], queue[count], count = 1, cell, count + 1
    sources, backward, (sure, excused, covers), done = graph.sources, graph.backward, menu, 0
    while done < count:
        target, done = queue[done], done + 1
        for edge in range(backward[target], backward[target + 1]):
            row = np.uint64(sources[np.uint64(edge)])
            left[row] -= 1
            if left[row] == 0:
                cell = np.int64(row) // actions
                fired[row] = marked[target]
                sets[cell] |= 1 << (np.int64(row) - cell * actions)
                chosen = ~sets[cell] if eroding else sets[cell]
                if free[cell] and marked[cell] < 0 and _enough(chosen, sure[cell], excused[cell], covers) != eroding:
                    marked[cell], queue[count], count = marked[target] + 1, cell, count + 1
    return marked, fired.reshape(cells, actions)


@kernel
def traffic(graph: Graph, order: np.ndarray, chosen: np.ndarray, mass: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """How much of `mass` passes through each cell, if the cells in `order` each hand theirs on by the `chosen` row.

    A row shares it among its cells in proportion to their `pull`.
    """
    targets, forward, passed = graph.targets, graph.forward, mass.copy()
    for cell in order:
        if passed[cell] > 0:
            first, last, total = forward[chosen[cell]], forward[chosen[cell] + 1], 0.0
            for edge in range(first, last):
                total += pull[targets[edge]]
            for edge in range(first, last):
                passed[targets[edge]] += passed[cell] * pull[targets[edge]] / total
    return passed
