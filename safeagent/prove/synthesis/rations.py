"""Parts of an effort, so that one attempt cannot use up what the next one needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from safeagent.prove.effort import Effort, Stopped, T

SPARING = 0.85  # Of the time left, for work that only improves a proof and must stop in time to hand it over.


def part_of(effort: Effort, share: float) -> Effort:
    """With that share of the time that is left."""
    left = effort.seconds_left()
    return replace(effort, deadline=None if left is None else time.monotonic() + share * left, stuck=[])


@dataclass
class Rationed(Effort):
    """Stops once the boxes of all obligations together have taken `limit` work."""

    spent: list[float] = field(default_factory=list)  # A list, which copies of this effort share.

    def map_boxes(
        self, judge: Callable[[np.ndarray, np.ndarray], T], low: np.ndarray, high: np.ndarray, cost: float
    ) -> list[T]:
        if sum(self.spent) + len(low) * cost > self.patience:
            raise Stopped
        self.spent.append(len(low) * cost)
        return super().map_boxes(judge, low, high, cost)


def rationed(effort: Effort, work: float) -> Rationed:
    return replace(Rationed(**vars(effort)), limit=work, stuck=[])
