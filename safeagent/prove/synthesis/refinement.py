"""Which cells are worth cutting. Nothing here bears on soundness."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safeagent.prove import schedule
from safeagent.prove.synthesis.games import Game
from safeagent.prove.synthesis.partition import Partition


class Progress(NamedTuple):
    cells: int
    region: float  # The certified share of the ranges,
    held: float  # and the share that has rank 0.


@dataclass(eq=False)
class Round:
    """One partition, and the game on it."""

    cells: Partition
    game: Game
    lag: int  # After this many actions, the delayed inputs are all ones that the laws gave.

    @property
    def rank(self) -> np.ndarray:
        return self.game.solution[0]

    @cached_property
    def top(self) -> int | None:
        """The highest rank on a start, or None if one is not certified."""
        ranks = self.rank[self.cells.flags.start]
        return int(ranks.max(initial=0)) if (ranks >= 0).all() else None

    @cached_property
    def progress(self) -> Progress:
        volumes = self.cells.volumes * self.cells.flags.needed
        return Progress(len(self.cells), float(volumes[self.rank >= 0].sum()), float(volumes[self.rank == 0].sum()))

    def worth_cutting(self, earlier: Progress) -> np.ndarray:
        """The cells to cut next, in order. `earlier` is how things stood with half as many."""
        chosen, quota = np.zeros(len(self.cells), bool), schedule.CUTTING_QUOTA * len(self.cells) + 32
        for among, priority, share in self._purposes(earlier):
            found, count = np.flatnonzero(among & self.cells.divisible), int(share * quota)
            chosen[found if len(found) <= count else found[np.argpartition(-priority[found], count)[:count]]] = True
        return np.flatnonzero(chosen)

    def _purposes(self, earlier: Progress) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """For each purpose that is still open: the cells that serve it, which go first, and how many quotas it gets."""
        game, flags, rank, size = self.game, self.cells.flags, self.rank, self.cells.sizes
        now, uncovered = self.progress, self.top is None
        lasting = np.ones(len(rank), bool)
        for _ in range(self.lag):
            lasting = game.following(lasting)
        size = np.where(lasting, size, size / schedule.PASSING_CELLS)

        def worthwhile(doubtful: np.ndarray, won: float, before: float) -> bool:
            left = self.cells.volumes[doubtful].sum()
            return uncovered or (won >= schedule.WORTH_DOUBLING * before and left > schedule.WORTH_WINNING * won)

        if game.promise.keeps_goal or not game.promise.has_goal:
            lifetime = game.lifetime[0]
            if worthwhile(doubtful := (lifetime >= 0) & ~game.unholdable, now.held, earlier.held):
                yield doubtful, size, 2
                if not now.held:  # What lasts longest is nearest to what can be held.
                    yield doubtful, size * (1 + lifetime), 1
        if not game.promise.has_goal:
            return
        if worthwhile(doubtful := (rank < 0) & ~game.hopeless, now.region, earlier.region):
            yield doubtful, size, 1 + uncovered
            near = game.leading_to((rank >= 0) & flags.needed) | flags.escapes.any(1) | flags.borders
            yield doubtful & near, size, 1
        # The paths that finer cells would take. The best half of each image tells them, long before they are sure.
        estimate = game.reach(rank == 0, 0.5)
        likely = estimate[0][flags.start].max(initial=0)
        if self.top is None or self.top > schedule.BOUND_CLOSE_ENOUGH * likely + 1:
            below = np.where(rank < 0, 0, rank - (self.top or rank.max()))
            mass = flags.start * size * np.exp(np.minimum(below, 0) / schedule.NEAR_THE_TOP)
            passed = game.traffic(estimate, mass, np.ones(len(rank)))
            yield (passed > 0) & (rank != 0), passed**0.15 * size, 1 if uncovered else 3
            passed = game.traffic(game.solution, mass, np.exp(np.minimum(rank / 3, 600)))
            yield (passed > 0) & (rank > 0), passed**0.15 * size, 0.5
            yield rank > 0, size, 0.1
