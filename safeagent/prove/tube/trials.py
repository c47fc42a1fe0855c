"""Tubes that are run to see what happens, and the work that they take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.rules.horizon import carried
from safeagent.check.tube.loop import Loop
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.prove.tube import schedule

_WORK_OF_A_NODE = 4  # Beside its operands: passes over the generators.
_WORK_OF_A_CALL = 1_000_000


class Trial(NamedTuple):
    succeeded: bool
    outcome: Outcome  # Its `samples` count from the start.


def generators_for(loop: Loop, samples: int) -> int:
    """A long tube is merged more often, so it needs more of them."""
    wanted = schedule.GENERATORS_PER_STATE * (len(loop.stages.field.moving) or len(loop.stages.jump.targets))
    wanted = round(wanted * max(1.0, samples / schedule.SHORT_TUBE) ** 0.5)
    return min(max(wanted, schedule.FEWEST_GENERATORS), max(schedule.MOST_GENERATORS, 4 * loop.coordinates))


@dataclass
class Runner:
    """A tube, and the work that it has done."""

    tube: Tube
    limit: float | None = None  # None: the time limit, if there is one.
    work: float = field(default=0.0, init=False)

    @staticmethod
    def of(loop: Loop, samples: int, limit: float | None = None) -> "Runner":
        return Runner(Tube(loop, generators_for(loop, samples)), limit)

    @property
    def exhausted(self) -> bool:
        if self.limit is not None:
            return self.work > self.limit
        return self.work > schedule.PATIENCE and budget.seconds_left() is None

    def count_call(self) -> None:
        self.work += _WORK_OF_A_CALL

    def _count(self, samples: int, substeps: int) -> None:
        loop = self.tube.loop
        law, rates, jump = (
            len(stage.code.tape.operands) + _WORK_OF_A_NODE * len(stage.code.tape.nodes)
            for stage in (loop.stages.law, loop.stages.field, loop.stages.jump)
        )
        merging = 4 * loop.coordinates**2
        each = law + jump + merging + loop.flows * substeps * (rates + merging)
        self.work += _WORK_OF_A_CALL + (samples + 1) * each * self.tube.generators

    def run(self, start: Zonotope, samples: int, substeps: int) -> Outcome:
        outcome = carried(self.tube, start, samples, substeps)
        self._count(outcome.samples, substeps)
        return outcome

    def until(
        self, start: Zonotope, done: Callable[[Zonotope], bool], least: int, most: int, substeps: int, every: int = 0
    ) -> Trial:
        """Go on until `done` accepts the set. It is asked after `every` so many samples, or else ever more rarely."""
        outcome = self.run(start, least, substeps)
        while outcome.fault == Fault.NONE and not (succeeded := done(self.tube.now)) and outcome.samples < most:
            further = self.tube.advance(every or 1 + outcome.samples // 8, substeps)
            self._count(further.samples, substeps)
            outcome = further._replace(samples=outcome.samples + further.samples)
        return Trial(outcome.fault == Fault.NONE and succeeded, outcome)

    def widths(self, start: Zonotope, samples: int, substeps: int) -> np.ndarray:
        """Of the set after so many samples. They are infinite if the tube is lost before then."""
        outcome, now = self.run(start, samples, substeps), self.tube.now
        return now.high - now.low + (np.inf if outcome.fault == Fault.LOST else 0.0)


def relative(widths: np.ndarray, before: np.ndarray, noise: float = 1e-9) -> float:
    """The mean ratio of two sets' widths, over the coordinates in which the second is more than rounding."""
    if not np.isfinite(widths).all() or not np.isfinite(before).all():
        return np.inf if np.isinf(widths).sum() > np.isinf(before).sum() else 0.5 + 0.5 * np.isinf(widths).any()
    wide = before > noise * before.max(initial=0.0)
    return float(np.mean(widths[wide] / before[wide])) if wide.any() else 1.0


def substeps_for(runner: Runner, start: Zonotope, samples: int) -> int:
    """The fewest steps in a sample from which twice as many gain little, at the samples or between them."""

    def widths(substeps: int) -> np.ndarray:
        at_end, spans = runner.widths(start, samples, substeps), runner.tube.spans
        return np.concatenate([at_end, spans["high"].max(0, initial=-np.inf) - spans["low"].min(0, initial=np.inf)])

    substeps, coarse = 1, widths(1)
    while runner.tube.loop.flows and substeps < schedule.MOST_SUBSTEPS:
        fine = widths(2 * substeps)
        if np.isfinite(coarse).all() and relative(fine, coarse) > schedule.SETTLED:
            break
        substeps, coarse = 2 * substeps, fine
    return substeps
