"""Quickest descent from many nodes at once: an algorithm, and a heuristic for look-ahead."""

from collections.abc import Callable

import numpy as np

from safeagent.agents.search.incumbent import Incumbent
from safeagent.agents.search.space import Array, Children, Estimate, Space


def first_of_each(parents: Array) -> Array:
    """Where each run of equal numbers begins."""
    return np.flatnonzero(np.diff(parents, prepend=-1))


def _steepest(children: Children, guide: Estimate | None) -> Children:
    """For each parent, its cheapest child in the goal, or else its child with the least guide or cost."""
    key = children.cost if guide is None else np.where(children.goal, children.cost, guide(children.rows))
    order = np.lexsort((key, ~children.goal, children.parent))
    return children.only(order[first_of_each(children.parent[order])])


def roll_out(
    space: Space, rows: Array, guide: Estimate | None, steps: int, check: Callable[[], None]
) -> tuple[Array, Callable[[int], list[int]]]:
    """The cost of descending from each row to the goal, and a function that gives the actions from one of them.

    The cost is infinite if that takes more than `steps` actions.
    """
    totals, spent, alive = np.full(len(rows), np.inf), np.zeros(len(rows)), np.arange(len(rows))
    history: list[tuple[Array, Array]] = []
    while len(alive) and len(history) < steps:
        check()
        chosen = _steepest(space.expand(rows), guide)
        alive, spent = alive[chosen.parent], spent[chosen.parent] + chosen.cost
        history.append((alive, chosen.action))
        totals[alive[chosen.goal]] = spent[chosen.goal]
        going = ~chosen.goal
        alive, spent, rows = alive[going], spent[going], chosen.rows[going]
    return totals, lambda row: [int(action) for who, actions in history for action in actions[who == row]]


def quickest_descent(incumbent: Incumbent, guide: Estimate | None) -> None:
    incumbent.offer(*roll_out(incumbent.space, incumbent.root, guide, incumbent.steps, incumbent.poll))
