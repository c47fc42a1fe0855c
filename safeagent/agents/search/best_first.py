"""Best-first search: A*, uniform cost, and their weighted and anytime forms.

Several of the best nodes are expanded at once. That is still optimal, because the search ends only when no
waiting node could beat the best plan, and a node that is reached more cheaply is opened again.
"""

import numpy as np

from safeagent.agents.search.beam import weighted
from safeagent.agents.search.incumbent import TIE, Incumbent
from safeagent.agents.search.space import Array, Estimate
from safeagent.agents.search.store import Queue, Seen
from safeagent.budget import OutOfMemory

_MAX_NODES = 2**31 - 1
_CHUNK = 1 << 16
_WEIGHTS = (2, 1, 0.8, 0.6, 0.4)
_PER_WEIGHT = 10_000  # Expansions. A weight that leads into a dead end is given up.


def bytes_per_node(width: int) -> int:
    return Seen.bytes_per_node(width) + Queue.BYTES_PER_NODE + 8


class BestFirst:
    """Expands nodes in the order of cost + `order`, which is the admissible `heuristic` by default."""

    def __init__(self, incumbent: Incumbent, heuristic: Estimate, order: Estimate | None = None) -> None:
        self.incumbent, self.heuristic, self.order = incumbent, heuristic, order
        self._node_bytes = bytes_per_node(width := incumbent.root.shape[1])
        capacity = int(min(max(incumbent.memory // self._node_bytes, 1), _MAX_NODES))
        self.seen, self.queue = Seen(width, capacity), Queue(capacity)
        self._parents, self._actions = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
        self._expanded = 0
        self._add(incumbent.root, np.zeros(1), np.full(1, -1), np.full(1, -1))

    def _path(self, node: int) -> list[int]:
        actions = []
        while self._parents[node] >= 0:
            actions.append(int(self._actions[node]))
            node = self._parents[node]
        return actions[::-1]

    def _add(self, rows: Array, costs: Array, parents: Array, actions: Array, wanted: Array | bool = True) -> None:
        bounds = costs + self.heuristic(rows)
        kept = np.flatnonzero(wanted & (bounds < self.incumbent.cutoff))
        if max(self.seen.count, self.queue.size) + len(kept) > self.seen.capacity:
            raise OutOfMemory
        nodes = self.seen.admit(rows.take(kept, axis=0), costs[kept])
        kept, nodes = kept[nodes >= 0], nodes[nodes >= 0]
        self._parents[nodes], self._actions[nodes] = parents[kept], actions[kept]
        # An order that has no value at some state, or an infinite one, must not lose that state.
        ranks = None if self.order is None else np.nan_to_num(self.order(rows[kept]), posinf=1e300)
        self._push(bounds[kept] if ranks is None else costs[kept] + ranks, nodes)

    def _push(self, keys: Array, nodes: Array) -> None:
        self.queue.push(keys - TIE / 8 * self.seen.costs[nodes], nodes)  # Among equals, the furthest on goes first.

    def improve(self, heuristic: Estimate) -> None:
        """Go on with another admissible heuristic, and keep the work done so far."""
        self.heuristic, waiting = heuristic, self.queue.drain(self.seen.count)
        for nodes in np.array_split(waiting, 1 + len(waiting) // _CHUNK):
            self._push(self.seen.costs[nodes] + heuristic(self.seen.rows[nodes]), nodes)

    def run(self) -> None:
        """Search until no waiting node comes before the best plan."""
        incumbent, queue = self.incumbent, self.queue
        while True:
            if self.order is None or not queue.size:
                incumbent.bound(queue.least)
            if queue.least >= incumbent.cutoff:
                return
            incumbent.poll(self.seen.count * self._node_bytes)
            # A batch grows with the work done and the queue, so that few of its nodes are expanded in vain.
            self._expand(
                queue.pop(min(incumbent.space.batch, 4 + min(self._expanded, queue.size) // 8), incumbent.cutoff)
            )

    def _expand(self, nodes: Array) -> None:
        incumbent, rows, costs = self.incumbent, self.seen.rows.take(nodes, axis=0), self.seen.costs[nodes]
        self._expanded += len(nodes)
        children = incumbent.space.expand(rows)
        totals = costs[children.parent] + children.cost
        incumbent.offer_goals(children, totals, lambda i: self._path(nodes[i]))
        self._add(children.rows, totals, nodes[children.parent], children.action, ~children.goal)


def weighted_searches(incumbent: Incumbent, heuristic: Estimate, guide: Estimate) -> None:
    """Searches that give the guide less and less weight, for better and better plans (Perkins 2002, section 7.5)."""
    for weight in _WEIGHTS:
        if incumbent.settled:
            return
        incumbent.within(
            _PER_WEIGHT, BestFirst(incumbent, heuristic, weighted(incumbent, heuristic, guide, weight)).run
        )
