"""The incumbent, which is the best plan so far, with the lower bound and the limits. Every algorithm updates one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safeagent import budget
from safeagent.agents.search.space import Array, Children, Space

TIE = 1e-10  # Costs closer than this, relative to their size, differ only by rounding.


class Stopped(Exception):
    """The search cannot go on. `reason` is as for `Plan.stopped`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class _Paused(Exception):
    pass


@dataclass
class Incumbent:
    space: Space
    root: Array
    memory: float  # In bytes.
    gap: float
    steps: int  # The most actions in a roll-out, or in a plan made one action at a time.
    progress: Callable[[float, float], None] | None = None
    cost: float = math.inf  # Of the best plan so far,
    path: list[int] | None = None  # and its actions.
    lower: float = -math.inf  # No plan costs less.
    aside: Callable[[], None] | None = None  # Called at each poll, to look for better plans.
    _pause: float = math.inf

    @property
    def cutoff(self) -> float:
        """A node whose bound is at least this is not worth expanding."""
        if self.path is None:
            return math.inf
        return self.cost - abs(self.cost) * (self.gap / (1 + self.gap) + TIE)

    @property
    def settled(self) -> bool:
        return self.lower >= self.cutoff

    def offer(self, costs: Array, path: Callable[[int], list[int]]) -> None:
        """Keep the cheapest of some plans if it is the best so far. `path` gives the actions of each."""
        if len(costs) and costs[best := int(costs.argmin())] < self.cost:
            self.path, self.cost = path(best), float(costs[best])

    def offer_goals(self, children: Children, costs: Array, path: Callable[[int], list[int]]) -> None:
        """`offer` the children that are in the goal. `path` gives the actions that lead to each parent."""
        goals = np.flatnonzero(children.goal)
        self.offer(costs[goals], lambda i: [*path(children.parent[goals[i]]), int(children.action[goals[i]])])

    def bound(self, frontier: float) -> None:
        """Every plan not yet seen or cut off costs at least `frontier`."""
        self.lower = max(self.lower, min(frontier, self.cutoff))

    def within(self, expansions: float, search: Callable[[], None]) -> bool:
        """Run `search`, but give it up after about this many expansions. True if it finished."""
        outer = self._pause
        self._pause = min(outer, self.space.expansions + expansions)
        try:
            search()
        except _Paused:
            return False
        finally:
            self._pause = outer
        return True

    def poll(self, in_use: float = 0) -> None:
        """Raise OutOfBudget if the time is up, or if `in_use` bytes are too many."""
        if self.progress is not None:
            self.progress(self.lower, self.cost)
        budget.consult()
        if in_use + self.space.bytes > self.memory:
            raise budget.OutOfMemory
        if self.aside is not None:
            self.aside()
        if self.space.expansions > self._pause:
            raise _Paused
