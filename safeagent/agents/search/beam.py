"""Beam searches for good plans, which give an optimal search something to prune by and to return.

Both go forward a layer at a time and keep only some nodes. Their plans are real, and they prove nothing.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from safeagent.agents.search.cells import Grid
from safeagent.agents.search.incumbent import Incumbent
from safeagent.agents.search.space import Array, Estimate
from safeagent.agents.search.store import Recent

_WIDEST = 8192
_SHARE = 8  # The main search expands this many nodes for each one of a beam's.
_WEIGHTS = (1.0, 0.8, 0.6)


def path_through(layers: list[tuple[Array, Array]], nodes: Array, which: int) -> list[int]:
    """The actions that lead to nodes[which] of the last layer. A layer has each node's parent and action."""
    node, actions = nodes[which], []
    for parents, taken in reversed(layers):
        actions.append(int(taken[node]))
        node = parents[node]
    return actions[::-1]


def _by_layers(incumbent: Incumbent, heuristic: Estimate, choose: Callable[[Array, Array], Array]) -> None:
    """`choose` takes the rows and costs of a layer, and gives the indices of those to go on from."""
    space, rows, costs, layers = incumbent.space, incumbent.root, np.zeros(1), list[tuple[Array, Array]]()
    while len(rows):
        found = []
        for nodes in np.array_split(np.arange(len(rows)), -(-len(rows) // space.batch)):
            incumbent.poll()
            children = space.expand(rows[nodes])
            totals = costs[nodes][children.parent] + children.cost
            incumbent.offer_goals(children, totals, partial(path_through, layers, nodes))
            kept = ~children.goal & (totals + heuristic(children.rows) < incumbent.cutoff)
            found.append((children.rows[kept], totals[kept], nodes[children.parent[kept]], children.action[kept]))
        layer = [np.concatenate(part) for part in zip(*found, strict=True)]
        chosen = choose(*layer[:2])
        rows, costs, parents, actions = (part[chosen] for part in layer)
        layers.append((parents, actions))


def coarse_search(incumbent: Incumbent, heuristic: Estimate, grid: Grid) -> None:
    """Go on only from a state that is the cheapest so far in its cell. This needs no Lyapunov function."""
    visited = Recent(len(grid.shape), incumbent.memory, 2 * grid.size)
    _by_layers(incumbent, heuristic, lambda rows, costs: visited.improved(grid.cell(rows).astype(float), costs))


def weighted(incumbent: Incumbent, heuristic: Estimate, guide: Estimate | None, weight: float) -> Estimate:
    """The heuristic plus a multiple of the guide. At weight 1 that equals the best plan's cost at the start."""
    if guide is None:
        return heuristic
    missing, height = incumbent.cost - heuristic(incumbent.root)[0], abs(guide(incumbent.root)[0])
    scale = weight * (missing / height if 0 < missing < math.inf and 0 < height < math.inf else 1)
    return lambda rows: heuristic(rows) + scale * guide(rows)


class Beams:
    """Beam searches of growing width, to be run now and then beside another search."""

    def __init__(self, incumbent: Incumbent, guide: Estimate | None) -> None:
        self.incumbent, self.guide, self._count, self._due = incumbent, guide, 0, 2000.0

    def __call__(self, heuristic: Estimate) -> None:
        incumbent, before = self.incumbent, self.incumbent.space.expansions
        if before < self._due:
            return
        width = min(8 << (self._count * 2 // 3), _WIDEST)
        order = weighted(incumbent, heuristic, self.guide, _WEIGHTS[self._count % len(_WEIGHTS)])
        visited = Recent(incumbent.root.shape[1], incumbent.memory, 64 * width)

        def choose(rows: Array, costs: Array) -> Array:
            fresh = visited.improved(rows, costs)
            return fresh[np.argsort(costs[fresh] + order(rows[fresh]), kind="stable")[:width]]

        self._due, self._count = math.inf, self._count + 1
        depth = max(200, before // (_SHARE * width)) if incumbent.path is None else 2 * len(incumbent.path)
        incumbent.within(width * depth, partial(_by_layers, incumbent, heuristic, choose))
        after = incumbent.space.expansions
        self._due = after + max(_SHARE * (after - before), after // 4)
