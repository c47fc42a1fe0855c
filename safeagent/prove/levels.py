"""The highest level that can be certified: the region of attraction that a Lyapunov function shows."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from safeagent import budget
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.prove import schedule, survey
from safeagent.prove.cells import CellSearch, TooCoarse
from safeagent.prove.effort import Effort, Method
from safeagent.prove.extremes import Incumbent, decimal_above, value_at
from safeagent.prove.outcomes import Undecided
from safeagent.prove.pointwise import Counterexample
from safeagent.prove.rows import DescentImage, Setting, lawful
from safeagent.prove.rules import change_under
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict
from safeagent.prove.verification import attempting, decide, require_actions


def largest_level(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    memory: float = schedule.MEMORY,
    check: bool = True,
    progress: Callable[[float], None] | None = None,
) -> Verdict:
    """`verify`, with the level raised or lowered as far as a proof allows. The verdict's `largest_level` gives it.

    The level is the task's, or else the bound c in the first claim's `given` of the form "V <= c". It is found in one
    search for the lowest failure, and set 0.03 % below that. A missed failure or a slow proof lowers it again.
    A proof is about the formulation with that level, which is never below the one that `verify` proves. Starts that
    every level leaves out refute it.
    """
    began = time.perf_counter()
    with attempting(formulation, timeout, jobs, method, memory, check, progress) as effort:
        require_actions(formulation.core)
        search = _TaskLevel(formulation, effort) if formulation.core.tasks else _ClaimLevel(formulation, effort)
        with suppress(budget.OutOfBudget, KeyboardInterrupt):
            search.run()
        verdict, level = search.best or (decide(formulation, effort), None)
    found = None if level is None else float(level)
    return replace(verdict, largest_level=found, level_is_proved=True, seconds=time.perf_counter() - began)


class _Level(ABC):
    """The search for the highest level of `function`. It begins at the lowest value on a set where something fails."""

    function: g.Expr
    stated: Fraction | None  # The formulation's own level.

    def __init__(self, formulation: Formulation, effort: Effort) -> None:
        self.formulation, self.effort = formulation, effort
        self.best: tuple[Verdict, Fraction | None] | None = (
            None  # The highest proof and its level, or the last failure.
        )
        self._ceiling: Fraction | None = None  # The lowest level that is known to fail, or to be too hard.
        self._variables = (*formulation.core.states, *bounded_noise(formulation.core, Fraction(1)))

    @abstractmethod
    def at(self, level: Fraction) -> Formulation: ...

    @abstractmethod
    def sets(self) -> tuple[g.Expr, list[list[g.Expr]]]:
        """The states that a level may hold, and the conditions under which something fails."""

    def lowest_failure(self) -> Fraction:
        return self.lowest_known_failure()

    @cached_property
    def _failures(self) -> list[Incumbent]:
        return [Incumbent(self._variables, given, -self.function, tries=6) for given in self.sets()[1]]

    def lowest_known_failure(self) -> Fraction:
        if values := [-failure.value for failure in self._failures if failure.value is not None]:
            return min(values)
        highest = Incumbent(self._variables, [self.sets()[0]], self.function).value or Fraction(1)
        return highest + 2 * schedule.LEVEL_MARGIN * abs(highest)  # Nothing fails.

    def _attempt(self, level: Fraction | None) -> Verdict:
        """With no level, it is the formulation as it stands, and with all the patience of `verify`."""
        if level is None:
            verdict = decide(self.formulation, self.effort)
            level = self.stated or (verdict.certificate.level if isinstance(verdict, Proved) else None)
        else:
            verdict = decide(self.at(level), replace(self.effort, limit=schedule.WORK_PER_LEVEL))
        if verdict or not (self.best and self.best[0]):
            self.best = verdict, level if verdict else None
        if isinstance(verdict, Unknown) and verdict.interrupted:
            raise KeyboardInterrupt
        return verdict

    def run(self) -> None:
        """Come down from the lowest failure. If the formulation's own level is proved instead, go up from there."""
        with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(schedule.SHARE_ABOVE_OWN_LEVEL)):
            if self._descend(self.stated):
                return
        if not self._attempt(None):
            if self.stated is not None:
                self._descend(None)
            return
        assert self.best is not None
        low, high = self.best[1], self._ceiling
        for _ in range(schedule.LEVEL_BISECTIONS):
            if low is None or high is None or not low < (level := -decimal_above(-(low + high) / 2, 4)):
                return
            low, high = (level, high) if self._attempt(level) else (low, level)

    def _descend(self, lowest: Fraction | None) -> bool:
        """Try lower and lower levels, above `lowest`. True once one is proved."""
        if self._ceiling is None:
            try:
                with budget.limited(budget.seconds_left(schedule.SHARE_FOR_LOWEST_FAILURE)):
                    self._ceiling = self.lowest_failure()
            except (budget.OutOfBudget, Undecided, TooCoarse):
                self._ceiling = self.lowest_known_failure()
        failure, margin = self._ceiling, schedule.LEVEL_MARGIN
        for _ in range(schedule.LEVEL_TRIES):
            budget.consult()
            level = -decimal_above(abs(failure) * margin - failure, 7)
            if lowest is not None and level < lowest:
                break
            if verdict := self._attempt(level):
                return True
            if margin > 1 or (isinstance(verdict, Refuted) and verdict.fault == "start"):
                break
            if not isinstance(verdict, Refuted):
                margin, self._ceiling = 6 * margin, level
            elif (lower := self._learn(verdict)) is None or lower > level:
                break
            else:
                failure = self._ceiling = min(failure, lower)
                margin *= Fraction(3, 2)
        return False

    def _learn(self, verdict: Refuted) -> Fraction | None:
        values = {v.symbol: verdict.counterexample.get(v.name, Fraction(0)) for v in self._variables}
        for failure in self._failures:
            failure.learn(Counterexample(values))
        here = value_at(self.function, values)
        return None if here is None else min(here, self.lowest_known_failure())


class _ClaimLevel(_Level):
    def __init__(self, formulation: Formulation, effort: Effort) -> None:
        super().__init__(formulation, effort)
        claim, texts = formulation.core.claims[0], formulation.written.givens[0]
        ceilings = [k for k, text in enumerate(texts) if "<" in text and g.is_atom(claim.given[k])]
        if not ceilings:
            raise ModelError('there is no level to raise. The first claim needs a given such as "V <= 1".')
        self._index = ceilings[-1]
        self._side, _, bound = texts[self._index].rpartition("<")
        probe = self._with(f"{self._side} <= 0").core.claims[0].given[self._index]
        if not (g.is_atom(probe) and (stated := probe.args[0] - claim.given[self._index].args[0]).constant):
            raise ModelError(f"cannot raise the level {bound.lstrip('= ')}: it must be a constant.")
        self.function, self.stated = probe.args[0], value_at(stated, {})

    def sets(self) -> tuple[g.Expr, list[list[g.Expr]]]:
        claim = self.formulation.core.claims[0]
        others = [given for k, given in enumerate(claim.given) if k != self._index]
        return g.all_of(*others), [[*others, g.negate(claim.show)]]

    def _with(self, given: str) -> Formulation:
        claims = self.formulation.tables()["claims"]
        claims[0]["given"][self._index] = given
        return self.formulation.replace(claims=claims)

    def at(self, level: Fraction) -> Formulation:
        return self._with(f"{self._side.strip()} <= {float(level)!r}")


class _TaskLevel(_Level):
    def __init__(self, formulation: Formulation, effort: Effort) -> None:
        super().__init__(formulation, effort)
        core, task = formulation.core, formulation.core.tasks[0]
        if task.lyapunov is None or core.candidates:
            raise ModelError("a level needs one Lyapunov function. Give task.lyapunov.")
        self.function, self.stated = task.lyapunov, None if task.level is None else value_at(task.level, {})
        delta = task.min_drop if task.goal else None
        self._setting = Setting(core, replace(task, level=None), bounded_noise(core, Fraction(1)), None, delta)

    def sets(self) -> tuple[g.Expr, list[list[g.Expr]]]:
        core, task = self._setting.core, self._setting.task
        inside, failing = o.in_need(core, task, None), []
        if task.goal is None or core.time == "continuous":  # The region must fit between the walls.
            walls = g.conjuncts(g.all_of(core.in_range, task.safe))
            failing += [[g.le(-wall.args[0])] if g.is_atom(wall) else [g.negate(wall)] for wall in walls]
        if task.require == "all":
            needed = [g.implies(a.when, part) for a in core.actions for part in g.conjuncts(lawful(core, a))]
        else:
            needed = list(g.conjuncts(g.any_of(*(lawful(core, action) for action in core.actions))))
        failing += [[inside, g.negate(part)] for part in needed]
        if core.time == "continuous" and (task.goal is not None or task.decay is not None):
            slack = (task.decay or 0) * core.duration * self.function
            rising = [g.lt(-change_under(self._setting, a), slack) for a in range(len(core.actions))]
            failing.append([inside, (g.any_of if task.require == "all" else g.all_of)(*rising)])
        return inside, failing

    def lowest_failure(self) -> Fraction:
        """For a goal, cells find it: wherever one fails, the level drops below it and the same search goes on."""
        level, setting = self.lowest_known_failure(), self._setting
        if setting.task.goal is None or setting.core.time == "continuous":
            return level
        setting = replace(setting, level=level)
        points = sampling.sample(
            setting.core.states, o.in_need(setting.core, setting.task, level), schedule.LEVEL_SAMPLES
        )
        setting = survey.with_best_shear(survey.with_fine_steps(setting, points), points)
        rows = DescentImage(setting)(points, points)
        failing = survey.needed_drop(setting, rows) < float(setting.task.min_drop)
        level = min(level, Fraction(float(np.min(rows.value[failing], initial=float(level)))))
        setting = survey.with_best_axes(setting, points)
        search = CellSearch(replace(setting, level=level), None, self.effort, shrink=True)
        search.advance(self.effort.patience)
        return search.setting.level or level

    def at(self, level: Fraction) -> Formulation:
        written, task = self.formulation.written, {"level": repr(float(level))}
        if self._setting.task.starts is None:
            safe = "" if written.safe is None else f" and ({written.safe})"
            task["start"] = f"({written.lyapunov}) <= {task['level']}{safe}"
        return self.formulation.replace(task=task)
