"""The properties as games on the graph of cells, which the agent must win whichever cell of an image comes next."""

from functools import cached_property
from itertools import combinations

import numpy as np

from safeagent.model import graph as g
from safeagent.model.branches import is_tautology
from safeagent.model.core import Core, Promise
from safeagent.numeric.cellgraph import Graph, Menu, propagate, traffic
from safeagent.prove.synthesis.table_image import Flags


def _bits(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags @ (1 << np.arange(flags.shape[-1], dtype=np.int64)))


def covers_of(core: Core) -> np.ndarray:
    """Sets of actions of which one is always offered, although none alone is: pairs, and all of them together."""
    guarded = [a for a, action in enumerate(core.actions) if action.when is not g.TRUE]
    sets = dict.fromkeys([*combinations(guarded, 2), tuple(guarded)] if len(guarded) > 1 else [])
    found = [s for s in sets if is_tautology(g.any_of(*(core.actions[a].when for a in s)))]
    return _bits(np.array([np.isin(np.arange(len(core.actions)), s) for s in found]).reshape(-1, len(core.actions)) > 0)


class Game:
    """`every` says that the agent may take any action that is offered, and not only the best."""

    def __init__(self, promise: Promise, flags: Flags, graph: Graph, covers: np.ndarray, every: bool = False) -> None:
        self.promise, self.flags, self.graph, self.degrees = promise, flags, graph, graph.degrees.astype(np.int32)
        sure, excused, spare = _bits(flags.offered), _bits(flags.withheld), ~_bits(np.ones_like(flags.offered[0]))
        self._all = Menu(0 * sure, excused | spare, np.array([-1]))
        self.menu, self.playable = Menu(sure, excused, covers), flags.needed
        if every:
            self.menu, self.playable = self._all, flags.needed & ((sure != 0) | bool(len(covers)))

    def reach(self, target: np.ndarray, share: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """How many actions lead each cell to the target, and the highest such count after each action.

        Only the best `share` of the cells of each image counts. Less than all gives an estimate for finer cells.
        """
        counted = self.degrees if share == 1 else np.ceil(np.float32(share) * self.degrees).astype(np.int32)
        waits = np.where(self.flags.keeps & ~self.flags.withheld, counted, np.int32(-1))
        return propagate(self.graph, self.menu, target, self.playable, waits, False)

    def _erode(self, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After how many actions each cell may have to leave, and the same for each action. For never, -1."""
        waits = (self.flags.holds & ~self.flags.withheld).astype(np.int32)
        outside = self.flags.needed & ~(inside & self.playable)
        return propagate(self.graph, self.menu, outside, self.flags.needed, waits, True)

    def leaving(self, inside: np.ndarray) -> np.ndarray:
        """The cells of a set from which no action surely stays in it."""
        return np.asarray(inside & (self._erode(inside)[0] == 1))

    @cached_property
    def lifetime(self) -> tuple[np.ndarray, np.ndarray]:
        return self._erode(self.flags.final)

    @cached_property
    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """`rank` and `after`, which is -1 for an action that does not keep."""
        idle, final = ~self.flags.needed, self.flags.final
        if self.promise.ends_at_goal:
            return self.reach(idle)
        if self.promise.returns_to_goal:  # Drop each cell of the goal from which the goal cannot be reached again.
            while True:
                rank, after = self.reach(final)
                waits = np.where(after < 0, np.int32(-1), np.int32(0))
                again = propagate(self.graph, self.menu, idle, self.playable, waits, False)[0] >= 0
                if again[final].all():
                    return rank, after
                final = final & again
        held, after_held = (np.where(life < 0, np.int32(0), np.int32(-1)) for life in self.lifetime)
        if not self.promise.has_goal:
            return held, after_held
        rank, after = self.reach(held == 0)
        return rank, np.where((held == 0)[:, None], after_held, after)

    @cached_property
    def _failing(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions that cannot be taken, and those that may win whatever their images meet."""
        flags = self.flags
        return flags.doomed | flags.withheld, flags.escapes

    @cached_property
    def unholdable(self) -> np.ndarray:
        """The cells that must leave the set to be held, even if the agent chooses the next cell too."""
        flags, (failing, unknown) = self.flags, self._failing
        waits = np.where(failing, np.int32(0), np.where(unknown, np.int32(-1), self.degrees))
        return propagate(self.graph, self._all, ~flags.borders | ~flags.needed, flags.needed, waits, False)[0] >= 0

    @cached_property
    def hopeless(self) -> np.ndarray:
        """The cells that lose, even if the agent chooses the next cell too. This is sure if `doomed` is."""
        if not self.promise.has_goal:
            return self.unholdable
        flags, (failing, unknown) = self.flags, self._failing
        target = ~self.unholdable if self.promise.keeps_goal else flags.borders & self.promise.returns_to_goal
        waits = np.where(failing, np.int32(-1), (~unknown).astype(np.int32))
        any_action = Menu(np.full_like(self._all.sure, -1), self._all.excused, self._all.covers[:0])
        return propagate(self.graph, any_action, target & flags.needed, flags.needed, waits, False)[0] < 0

    def traffic(self, solution: tuple[np.ndarray, np.ndarray], mass: np.ndarray, pull: np.ndarray) -> np.ndarray:
        """How much of `mass` passes through each cell on its way to the target, under the best actions."""
        rank, after = solution
        best = np.arange(len(rank)) * after.shape[1] + after.view(np.uint32).argmin(1)
        order = np.argsort(-np.minimum(rank, 2**15 - 1).astype(np.int16), kind="stable")[: np.count_nonzero(rank > 0)]
        return traffic(self.graph, order, best, mass, pull)

    def leading_to(self, cells: np.ndarray) -> np.ndarray:
        """The cells from which some action may lead to one of `cells`."""
        found = np.zeros(len(cells), bool)
        found[self.graph.sources[np.repeat(cells, np.diff(self.graph.backward))] // self.degrees.shape[1]] = True
        return found

    def following(self, cells: np.ndarray) -> np.ndarray:
        """The cells that some action may lead to from one of `cells`."""
        found = np.zeros(len(cells), bool)
        found[self.graph.targets[np.repeat(cells, self.degrees.sum(1))]] = True
        return found
