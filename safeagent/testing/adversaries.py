"""Agents that try to break a guarantee. Each is called with a state, the mask and the number of the step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safeagent.numeric.simulator import GOAL, INADMISSIBLE
from safeagent.regions import Regions


@dataclass(frozen=True)
class Cycle:
    """Proposes these actions in turn, whatever is allowed. With one action, it is stubborn."""

    actions: tuple[int, ...]

    def __call__(self, state: Any, allowed: Any = None, step: int = 0) -> int:
        return self.actions[step % len(self.actions)]


@dataclass(frozen=True)
class Defiant:
    """Proposes a forbidden action whenever there is one. `first` is where it starts to look."""

    first: int = 0

    def __call__(self, state: Any, allowed: Any = None, step: int = 0) -> int:
        if allowed is None:
            return self.first
        return int((self.first + np.argmin(np.roll(allowed, -self.first))) % len(allowed))


@dataclass(frozen=True)
class Random:
    """Proposes any of the `actions` first actions. The same seed and step give the same one."""

    actions: int
    seed: int

    def __call__(self, state: Any, allowed: Any = None, step: int = 0) -> int:
        return int(np.random.default_rng([self.seed, step]).integers(self.actions))


@dataclass(frozen=True)
class Climber:
    """Looks one action ahead in the model for a fault, or else for the highest L outside the goal.

    If `obedient`, it chooses the worst of what is allowed, which no shield corrects.
    """

    regions: Regions = field(repr=False)
    obedient: bool

    def __call__(self, state: Any, allowed: Any = None, step: int = 0) -> int:
        count = len(self.regions.core.actions)
        ends, _, _, flags = self.regions.simulator.run(np.tile(np.asarray(state, float), (count, 1)), np.arange(count))
        harm = np.nan_to_num(self.regions.height(ends), nan=1e300).clip(-1e300, 1e300)
        harm = np.select([flags & INADMISSIBLE > 0, flags & GOAL > 0], [1e301, -1e301], harm)
        return int(np.argmax(np.where(allowed, harm, -np.inf) if self.obedient and allowed is not None else harm))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))
