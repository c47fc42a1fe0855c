"""What a search has established so far, and the limits on it. Every algorithm writes to one of these."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from safeagent.agents.search.space import Array, Children, Space

TIE = 1e-10  # Costs closer than this, relative to their size, differ only by rounding.


class Stopped(Exception):
    """A limit was reached. The argument says which."""


class _Paused(Exception):
    pass


@dataclass
class Ledger:
    space: Space
    root: Array
    seconds: float
    memory: float  # In bytes.
    gap: float
    steps: int  # The most actions in a roll-out, or in a plan made one action at a time.
    progress: Callable[[float, float], None] | None = None
    cost: float = math.inf  # Of the best plan so far,
    path: list[int] | None = None  # and its actions.
    lower: float = -math.inf  # No plan costs less.
    aside: Callable[[], None] | None = None  # Called at each check, to look for better plans.
    _pause: float = math.inf
    started: float = field(default_factory=time.monotonic)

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

    def check(self, in_use: float = 0) -> None:
        """Raise Stopped if the time is up, or if `in_use` bytes are too many."""
        if self.progress is not None:
            self.progress(self.lower, self.cost)
        if time.monotonic() - self.started > self.seconds:
            raise Stopped("time")
        if in_use + self.space.bytes > self.memory:
            raise Stopped("memory")
        if self.aside is not None:
            self.aside()
        if self.space.expansions > self._pause:
            raise _Paused
