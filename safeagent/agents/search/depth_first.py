"""Depth-first branch and bound, and IDA*. Their memory grows with the depth, not with the nodes expanded.

The stack holds batches of siblings and cousins. A small table of recent rows, emptied when it fills, drops those
that were already reached as cheaply.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from safeagent.agents.search.beam import path_through
from safeagent.agents.search.incumbent import Incumbent
from safeagent.agents.search.space import Array, Estimate
from safeagent.agents.search.store import Recent
from safeagent.budget import OutOfBudget

_RECENT = 1 << 19


@dataclass(slots=True)
class _Level:
    """Nodes of one depth. Each is a child of a node in the level before it on the stack."""

    rows: Array
    costs: Array
    bounds: Array
    parents: Array
    actions: Array
    done: int = 0

    @property
    def bytes(self) -> int:
        return 800 + self.rows.nbytes + 32 * len(self.rows)


def _path(stack: list[_Level], nodes: Array, which: int) -> list[int]:
    return path_through([(level.parents, level.actions) for level in stack[1:]], nodes, which)


def branch_and_bound(incumbent: Incumbent, heuristic: Estimate, threshold: float = math.inf) -> float:
    """Search the nodes whose bound is at most `threshold`, in the order of the actions. Returns the next bound."""
    space, root, width = incumbent.space, incumbent.root, incumbent.root.shape[1]
    seen = Recent(width, incumbent.memory, _RECENT)
    stack = [_Level(root, np.zeros(1), heuristic(root), np.zeros(1, int), np.zeros(1, int))]
    seen.admit(root, np.zeros(1))
    beyond, in_use, before = math.inf, stack[0].bytes, space.expansions
    try:
        while stack:
            incumbent.poll(in_use + seen.count * seen.bytes_per_node(width))
            level = stack[-1]
            if level.done == len(level.rows):
                in_use -= stack.pop().bytes
                continue
            last = min(level.done + min(space.batch, 4 + (space.expansions - before) // 32), len(level.rows))
            nodes = level.done + np.flatnonzero(level.bounds[level.done : last] < incumbent.cutoff)
            children = space.expand(level.rows.take(nodes, axis=0))
            costs = level.costs[nodes][children.parent] + children.cost
            incumbent.offer_goals(children, costs, partial(_path, stack, nodes))
            bounds = np.where(children.goal, np.inf, costs + heuristic(children.rows))
            beyond = min(beyond, np.min(bounds[bounds > threshold], initial=np.inf))
            kept = np.flatnonzero((bounds <= threshold) & (bounds < incumbent.cutoff))
            kept = kept[seen.improved(children.rows.take(kept, axis=0), costs[kept])]
            fresh = children.only(kept)
            stack.append(_Level(fresh.rows, costs[kept], bounds[kept], nodes[fresh.parent], fresh.action))
            level.done, in_use = last, in_use + stack[-1].bytes
    except (OutOfBudget, KeyboardInterrupt):
        incumbent.bound(min([beyond, *(np.min(level.bounds[level.done :], initial=np.inf) for level in stack)]))
        raise
    incumbent.bound(beyond)
    return beyond


def iterative_deepening(incumbent: Incumbent, heuristic: Estimate) -> None:
    """IDA*. With real costs the next bound admits too few nodes, so the threshold takes strides that triple the work.

    A stride may pass the optimum. The iteration that finds a plan therefore goes on as branch and bound.
    """
    threshold, stride, previous = float(heuristic(incumbent.root)[0]), 0.0, 0
    while not incumbent.settled:
        before = incumbent.space.expansions
        beyond = branch_and_bound(incumbent, heuristic, threshold)
        work = incumbent.space.expansions - before
        stride *= 2 if work < 2 * previous else 0.5 if work > 5 * previous else 1
        stride, previous = max(stride, beyond - threshold), work
        threshold = max(beyond, threshold + stride)
