"""Value iteration on finer and finer grids, until the stated risk is proved or refuted."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import InvalidCertificate
from safeagent.certificate.risk import RiskTable
from safeagent.check.risk.chain import MAX_BINS, Chain
from safeagent.check.risk.distributions import LEAST, is_continuous, support
from safeagent.check.risk.grid import MAX_SLOTS, values_of
from safeagent.check.risk.moves import Outcome, split_noise
from safeagent.check.risk.promise import most_actions
from safeagent.check.risk.table import Bellman, bounds_within, least_risks_within, starting
from safeagent.model.core import Core
from safeagent.model.noise import Finite
from safeagent.prove import schedule as main_schedule
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation
from safeagent.prove.risk import schedule
from safeagent.prove.risk.refuting import riskiest_start, with_fixed_disturbances
from safeagent.prove.risk.wording import rounded

Sizes = tuple[int, ...]  # The cells of each state, and then the bins.


class Trial(NamedTuple):
    sizes: Sizes
    proof: RiskTable


def _settled(
    sweep: Callable[[np.ndarray], np.ndarray], table: np.ndarray, starts: np.ndarray, most: int
) -> tuple[np.ndarray, int]:
    """Sweep until the entries at the starts have moved, and then hardly do. Returns the table and the sweeps."""
    first = last = table[starts].max(initial=0.0)
    look = 8
    for done in range(1, most + 1):
        table, before = sweep(table), table
        if done == look:
            value, look = table[starts].max(initial=0.0), look + look // 4
            moved = abs(value - first) > 0.5 * first if first else value > 0
            steady = moved and abs(value - last) <= schedule.SETTLED * value / 4
            if steady or np.allclose(table, before, rtol=1e-9, atol=0):
                break
            last = value
    return table, done


class TableSearch:
    def __init__(self, core: Core, reach: Fraction, effort: Effort) -> None:
        assert core.risk is not None
        self.core, self.risk, self.reach, self.effort = core, core.risk, reach, effort
        self._calm, self._added = split_noise(core)
        binned = any(map(is_continuous, self._calm.noises))
        self._free = [k for k, x in enumerate(core.states) if not x.integer] + [len(core.states)] * binned
        self._sweeps = core.within_samples or schedule.FIRST_SWEEPS * core.samples
        self._substeps = 1
        self._trial: Trial | None = None  # The latest,
        self._work = schedule.WORK_ON_A_TIGHT_BOUND  # and how much the next may cost.
        self.least_proved, self.most_refuted = 1.0, 0.0

    def _cost(self, sizes: Sizes) -> float:
        """An estimate of the work on a grid. It is infinite if that is too large to hold."""
        *cells, bins = sizes
        slots = math.prod(count + 2 for count in cells)
        each = [len(z.values) if isinstance(z, Finite) else bins if is_continuous(z) else 1 for z in self._calm.noises]
        boxes, terms, spans = slots * len(self.core.actions) * math.prod(each), 0.0, [0.0]
        for noise, axis, weight in self._added:
            (low, high), (bottom, top) = support(noise, self.reach), self.core.states[axis].box
            spans.append(float(abs(weight) * (high - low)) / (top - bottom) * cells[axis] + 2)
            terms += slots * spans[-1] * (1 if self.core.samples == 1 else len(self.core.actions))
        if boxes > schedule.MOST_BOXES or slots > MAX_SLOTS or max(*spans, bins) > MAX_BINS:
            return math.inf
        image = (
            schedule.WORK_OF_A_STEP_IMAGE if self.core.time == "step" else schedule.WORK_OF_A_FLOW_IMAGE * len(cells)
        )
        sample = boxes * schedule.WORK_OF_A_BOX + terms * schedule.WORK_OF_A_TERM + slots * schedule.WORK_OF_A_SLOT
        once = boxes * image * self._substeps + (sum(spans) + sum(each)) * schedule.WORK_OF_A_BIN
        return once + self._sweeps * sample

    def _chain(self, sizes: Sizes, core: Core | None = None) -> Chain:
        return Chain(core or self.core, sizes[:-1], sizes[-1], self.reach, self._substeps)

    def _most_sweeps(self, sizes: Sizes, work: float) -> int:
        each = self._cost(sizes) / self._sweeps + schedule.WORK_OF_A_SAMPLE
        return int(min(schedule.MOST_SWEEPS, max(4 * self._sweeps, work / each) // self.core.samples + 1))

    def _try(self, sizes: Sizes, work: float, count_steps: bool = False) -> Trial:
        bellman = Bellman(self._chain(sizes))
        starts = starting(bellman.chain)
        proof = RiskTable(
            risk=1.0, expected_steps=None, reach=self.reach, substeps=self._substeps, cells=sizes[:-1], bins=sizes[-1]
        )
        steps: np.ndarray | None = None
        if self.core.within is not None:
            risks, steps = bounds_within(bellman, count_steps and self.core.promise.has_goal)
        else:
            risks, sweeps = self._for_ever(bellman, starts, self._most_sweeps(sizes, work))
            if count_steps and self.core.promise.has_goal and risks[starts].max(initial=0) <= self.risk:
                steps = self._steps_for_ever(bellman, risks, 2 * sweeps + schedule.FIRST_SWEEPS)
            proof = replace(proof, risks=risks, steps=steps)
            if risks[starts].max(initial=0) < 0.5:
                self._sweeps = sweeps * self.core.samples
        bounds = [most_actions(self.core), None if steps is None else rounded(steps[starts].max(initial=0))]
        expected = min((float(bound) for bound in bounds if bound is not None), default=None)
        proof = replace(proof, risk=float(risks[starts].max(initial=0)), expected_steps=expected)
        self.least_proved = min(self.least_proved, proof.risk)
        return Trial(sizes, proof)

    def _for_ever(self, bellman: Bellman, starts: np.ndarray, most: int) -> tuple[np.ndarray, int]:
        """Each sweep from above leaves a supermartingale. With no goal, it is 0 where the state is surely kept."""
        samples, risks = self.core.samples, bellman.at_the_end()
        while not self.core.promise.has_goal:
            risks, before = np.ceil(bellman.stage(risks, samples).risks), risks
            if np.array_equal(risks, before):
                break
        floor = LEAST * self.core.promise.has_goal
        return _settled(lambda table: bellman.stage(table, samples).risks.clip(min=floor), risks, starts, most)

    def _steps_for_ever(self, bellman: Bellman, risks: np.ndarray, most: int) -> np.ndarray | None:
        """If one more action adds at most d < 1 to the expected steps so far, then 1 / (1 - d) times those will do."""
        samples, steps = self.core.samples, np.ones(len(risks))
        taken = bellman.stage(risks, samples).taken
        for _ in range(most):
            steps, before = bellman.steps(steps, taken, samples), steps
            if (added := (steps - before).max(initial=0)) < schedule.SPARE_STEPS:
                break
        steps /= max(1 - added - 1e-6, 1e-6)
        return steps if (bellman.steps(steps, taken, samples) <= steps).all() else None

    def _refute(self, sizes: Sizes, work: float) -> None:
        for core in with_fixed_disturbances(self.core):
            bellman = Bellman(chain := self._chain(sizes, core))
            risks = least_risks_within(bellman) if core.within else self._least_for_ever(bellman, sizes, work)
            least, start = riskiest_start(chain, risks)
            self.most_refuted = max(self.most_refuted, least)
            if least > self.risk:
                who = "Whatever is done" if core.tasks[0].require == "some" else "Under some actions"
                raise Refutation(
                    "risk",
                    start,
                    f"{who}, the promise fails from there with a probability of at least "
                    f"{rounded(least, upward=False):.3g}. The task allows {float(self.risk):.3g}.",
                )

    def _least_for_ever(self, bellman: Bellman, sizes: Sizes, work: float) -> np.ndarray:
        """Each sweep from below is a lower bound."""
        samples, starts, most = self.core.samples, starting(bellman.chain), self._most_sweeps(sizes, work)
        doomed = bellman.never_arriving(most)
        return _settled(lambda table: np.maximum(doomed, bellman.least_risks(table, samples)), doomed, starts, most)[0]

    def _grown(self, sizes: Sizes, work: float) -> Sizes:
        """The largest grid of these proportions that costs no more than `work`."""
        factor, found = 1.0, sizes
        while self._free:
            factor *= 1.03
            larger = tuple(round(size * factor) if k in self._free else size for k, size in enumerate(sizes))
            if self._cost(larger) > work:
                break
            found = larger
        return found

    def _finer(self, sizes: Sizes) -> Iterator[Sizes]:
        for k in self._free:
            yield (*sizes[:k], 2 * sizes[k], *sizes[k + 1 :])

    def _proportioned(self) -> Trial | None:
        """A cheap grid, in which each state has had its cells doubled while that helped most."""
        sizes = (*(values_of(x) if x.integer else schedule.FIRST_CELLS for x in self.core.states), schedule.FIRST_BINS)
        if self._cost(sizes) > schedule.MOST_WORK:
            return None
        if self.core.time != "step":
            self._choose_substeps(sizes)
        cheap = schedule.WORK_ON_PROPORTIONS
        if not self._free:  # There is only this grid.
            return self._try(sizes, schedule.MOST_WORK, count_steps=True)
        if len(self._free) == 1:
            return self._try(self._grown(sizes, cheap), cheap)
        trial = self._try(sizes, cheap)
        while options := [finer for finer in self._finer(trial.sizes) if self._cost(finer) <= cheap]:
            if trial.proof.risk > 0.5:  # Nothing can be told apart yet.
                trial = self._try(min(options, key=lambda finer: max(finer[k] for k in self._free)), cheap)
            elif len(options) == len(self._free):
                trial = min((self._try(finer, cheap) for finer in options), key=lambda each: each.proof.risk)
            else:
                break
        return trial

    def _choose_substeps(self, sizes: Sizes) -> None:
        """The fewest with which the validated flow follows nearly as many cells as with more."""
        followed = 0.0
        for self._substeps in schedule.SUBSTEPS:
            share = self._chain(sizes).share_of(Outcome.ADMISSIBLE)
            if followed > 0 and share <= 1.02 * followed:
                self._substeps //= 2
                return
            followed = share

    @property
    def _is_proved(self) -> bool:
        return self._trial is not None and self._trial.proof.risk <= self.risk

    def run(self, most: float) -> RiskTable | None:
        """Go on through the grids that cost up to `most`. Raises Refutation."""
        with suppress(InvalidCertificate):  # A grid is past a limit of the checker.
            if self._trial is None:
                self._trial = self._proportioned()
                if self._trial is not None and self._trial.proof.risk > self.risk:
                    self._refute(self._trial.sizes, schedule.WORK_ON_PROPORTIONS if self._free else schedule.MOST_WORK)
            while self._trial is not None and self._free and (self._work <= most or self._is_proved):
                if not self._advance():
                    break
        return self._trial.proof if self._trial is not None and self._is_proved else None

    def _advance(self) -> bool:
        """Try the next grid, and say whether to go on. A proof that is in hand is not lost to the budget."""
        assert self._trial is not None
        before, work = self._trial, self._work
        self._work *= schedule.GROWTH
        sizes, proved = self._grown(before.sizes, work), before.proof.risk <= self.risk
        try:
            with budget.limited(budget.seconds_left(main_schedule.improving(self.effort.check)) if proved else None):
                trial = self._try(sizes, work, count_steps=True)
        except budget.OutOfBudget:
            if not proved:
                raise
            return False
        if trial.proof.risk <= self.risk or not proved:
            self._trial = trial
        if self._trial.proof.risk > self.risk:
            self._refute(sizes, work)
            return self._grown(sizes, self._work) != sizes
        falling = before.proof.risk / schedule.GAIN_WORTH_MORE > trial.proof.risk > schedule.NEGLIGIBLE
        return falling and self._work <= schedule.MOST_WORK_TO_TIGHTEN
