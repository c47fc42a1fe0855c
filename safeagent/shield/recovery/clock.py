"""Ranks, and what the freedom settings leave to a new plan.

A plan's *value* is the bound on L at its end, plus δ for each action in it. That is a Lyapunov function again: it falls
by δ with each action of the plan, and does not rise when the certificate takes over. Its *rank*, `steps_from` the
value, is its length plus the certificate's bound from its end. So the rule of freedom.py, and its bounds, carry over.
"""

import math
from fractions import Fraction

import numpy as np

from safeagent.model import exact
from safeagent.shield import memory as m
from safeagent.shield.freedom import Freedom, Progress

Array = np.ndarray


class Clock:
    """It keeps its counts in an episode's memory, where the certificate's own rule keeps them."""

    def __init__(self, freedom: Freedom, progress: Progress | None, samples: int) -> None:
        self._freedom, self.progress, self._samples = freedom, progress, samples

    def _count(self, memory: Array, holds: bool) -> int:
        """The actions begun, with one more, or with inputs held for one more sample."""
        return int(memory[m.STEP]) + (not holds) - (int(memory[m.SAMPLES_HELD]) + holds) // -self._samples

    def _coin(self, memory: Array, holds: bool) -> float:
        """An action that starts among held inputs forfeits their toss."""
        return float(memory[m.COIN]) if holds or memory[m.SAMPLES_HELD] % self._samples == 0 else 0.0

    def _is_free(self, memory: Array, holds: bool) -> bool:
        freedom = self._freedom
        lucky = freedom.probability is not None and float(freedom.probability) <= self._coin(memory, holds)
        only_deadline = freedom.deadline is not None and freedom == Freedom(deadline=freedom.deadline)
        return only_deadline or lucky or self._count(memory, holds) <= freedom.free_steps

    def in_time(self, actions: int) -> Fraction | None:
        """The highest value from which the deadline is met, after so many actions. None: any."""
        if self.progress is None or self._freedom.deadline is None:
            return None
        return self.progress.floor + (int(self._freedom.deadline) - actions) * self.progress.delta

    def ceiling(self, memory: Array, kept: Fraction | None, holds: bool) -> Fraction | None:
        """The highest value of a plan, its first action included, that may replace one of the value `kept`."""
        if self.progress is None or kept is None:
            return None
        limits = []
        if not self._is_free(memory, holds):
            limits.append(
                kept + max(Fraction(float(self._freedom.budget or 0)) - Fraction(memory[m.SPENT]), Fraction())
            )
        if (later := self.in_time(self._count(memory, holds))) is not None:
            limits.append(later + self.progress.delta / (self._samples if holds else 1))
        return min(limits, default=None)

    def value(self, end: float, actions: int, holds: bool = False) -> Fraction | None:
        """Of a plan of so many actions, after held inputs if it `holds`, that ends certified with L <= `end`."""
        if (progress := self.progress) is None:
            return None
        last = max(Fraction(end), progress.floor) if end > -math.inf else progress.floor
        last = last if progress.highest is None else min(last, max(progress.highest, progress.floor))
        return last + progress.delta * (actions + Fraction(holds, self._samples))

    def begin(self, memory: Array, holds: bool, kept: Fraction | None, new: Fraction | None) -> None:
        """Count an action, and charge the budget for what it adds to the value."""
        if kept is not None and new is not None and new > kept and not self._is_free(memory, holds):
            memory[m.SPENT] = -exact.float_below(kept - new - Fraction(memory[m.SPENT]))
        memory[m.COIN] = self._coin(memory, holds)
        memory[m.SAMPLES_HELD if holds else m.STEP] += 1
