"""The highest level that can be certified: the region of attraction that a Lyapunov function shows."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.prove import survey
from safeagent.prove.cells import Blurred, CellSearch
from safeagent.prove.effort import MILLISECOND, Effort, Method, Stopped
from safeagent.prove.extremes import Summit, decimal_above, value_at
from safeagent.prove.judges import Judge, Setting
from safeagent.prove.outcomes import Undecided
from safeagent.prove.pointwise import Counterexample
from safeagent.prove.rules import change_under
from safeagent.prove.verdict import Proved, Refuted, Verdict
from safeagent.prove.verification import attempting, checked, decide

_MARGIN = Fraction(3, 10_000)
_TRIES = 24
_WORK_EACH = 1500 * MILLISECOND  # A level that takes more is given a wider margin.


def largest_level(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    memory: float = 2e9,
    check: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Verdict:
    """`verify`, with the level raised or lowered as far as a proof allows. The verdict's `largest_level` gives it.

    The level is the task's, or else the bound c in the first claim's `given` of the form "V <= c". It is found in one
    search for the lowest failure, and set 0.03 % below that. A missed failure or a slow proof lowers it again.
    A proof is about the formulation with that level, and starts that are then left out refute it.
    """
    began = time.perf_counter()
    with attempting(formulation, timeout, jobs, method, memory, progress) as effort:
        search = _TaskLevel(formulation, effort) if formulation.core.tasks else _ClaimLevel(formulation)
        try:
            failure = search.lowest_failure()
        except (Stopped, KeyboardInterrupt, Undecided, Blurred):
            failure = search.summit_value()
        margin = _MARGIN
        for _ in range(_TRIES):
            level = -decimal_above(abs(failure) * margin - failure, 7)
            verdict = decide(search.at(level), replace(effort, limit=_WORK_EACH))
            left = effort.seconds_left()
            if isinstance(verdict, Proved) or (left is not None and left <= 0) or margin > 1:
                break
            lower = search.learn(verdict) if isinstance(verdict, Refuted) else None
            if isinstance(verdict, Refuted) and (lower is None or lower > level):
                break  # A start lies above every level that works.
            failure, margin = (
                min(failure, failure if lower is None else lower),
                margin * (6 if lower is None else Fraction(3, 2)),
            )
    verdict = checked(verdict) if check else verdict
    return replace(verdict, largest_level=float(level) if verdict else None, seconds=time.perf_counter() - began)


class _Level:
    """The lowest value of `function` on any of the sets where something fails."""

    def __init__(
        self, formulation: Formulation, function: g.Expr, everywhere: g.Expr, failing: list[list[g.Expr]]
    ) -> None:
        core = formulation.core
        self.formulation, self.function, self._everywhere = formulation, function, everywhere
        self._variables = (*core.states, *bounded_noise(core, Fraction(1)))
        self._summits = [Summit(self._variables, given, -function, tries=6) for given in failing]

    def summit_value(self) -> Fraction:
        values = [-summit.value for summit in self._summits if summit.value is not None]
        if values:
            return min(values)
        highest = Summit(self._variables, [self._everywhere], self.function).value or Fraction(1)
        return highest + 2 * _MARGIN * abs(highest)  # Nothing fails.

    def lowest_failure(self) -> Fraction:
        return self.summit_value()

    def learn(self, verdict: Refuted) -> Fraction | None:
        values = {v.symbol: verdict.counterexample.get(v.name, Fraction(0)) for v in self._variables}
        for summit in self._summits:
            summit.learn(Counterexample(values))
        here = value_at(self.function, values)
        return None if here is None else min(here, self.summit_value()) if "start" not in verdict.reason else here


class _ClaimLevel(_Level):
    def __init__(self, formulation: Formulation) -> None:
        claim, texts = formulation.core.claims[0], formulation.document.claims[0].given
        ceilings = [k for k, text in enumerate(texts) if "<" in text and g.is_atom(claim.given[k])]
        if not ceilings:
            raise ModelError('there is no level to raise. The first claim needs a given such as "V <= 1".')
        self._index = ceilings[-1]
        self._side, _, bound = texts[self._index].rpartition("<")
        probe = self._with(formulation, f"{self._side} <= 0").core.claims[0].given[self._index]
        others = [given for k, given in enumerate(claim.given) if k != self._index]
        if not (g.is_atom(probe) and (probe.args[0] - claim.given[self._index].args[0]).constant):
            raise ModelError(f"cannot raise the level {bound.lstrip('= ')}: it must be a constant.")
        super().__init__(formulation, probe.args[0], g.all_of(*others), [[*others, g.negate(claim.show)]])

    def _with(self, formulation: Formulation, given: str) -> Formulation:
        claims = formulation.tables()["claims"]
        claims[0]["given"][self._index] = given
        return formulation.replace(claims=claims)

    def at(self, level: Fraction) -> Formulation:
        return self._with(self.formulation, f"{self._side.strip()} <= {float(level)!r}")


class _TaskLevel(_Level):
    def __init__(self, formulation: Formulation, effort: Effort) -> None:
        core, self._effort = formulation.core, effort
        task = replace(core.tasks[0], level=None)
        if task.lyapunov is None or core.candidates:
            raise ModelError("a level needs one Lyapunov function. Give task.lyapunov.")
        self._setting = Setting(
            core, task, bounded_noise(core, Fraction(1)), None, task.min_drop if task.goal else None
        )
        inside, failing = o.in_need(core, task, None), []
        if task.goal is None or core.time == "continuous":  # The region must fit between the walls.
            walls = g.conjuncts(g.all_of(core.in_range, task.safe))
            failing += [[g.le(-wall.args[0])] if g.is_atom(wall) else [g.negate(wall)] for wall in walls]
        if core.time == "continuous" and (task.goal is not None or task.decay is not None):
            slack = (task.decay or 0) * core.duration * task.lyapunov
            rising = [g.lt(-change_under(self._setting, a), slack) for a in range(len(core.actions))]
            failing.append([inside, (g.any_of if task.require == "all" else g.all_of)(*rising)])
        super().__init__(formulation, task.lyapunov, inside, failing)

    def lowest_failure(self) -> Fraction:
        """For a goal, cells find it: wherever one fails, the level drops below it and the same search goes on."""
        level, setting = self.summit_value(), self._setting
        if setting.task.goal is None or setting.core.time == "continuous":
            return level
        setting = replace(setting, level=level)
        points = sampling.sample(setting.core.states, o.in_need(setting.core, setting.task, level), 256)
        setting = survey.with_best_shear(survey.with_fine_steps(setting, points), points)
        rows = Judge(setting)(points, points)
        failing = survey.needed_drop(setting, rows) < float(setting.task.min_drop)
        level = min(level, Fraction(float(np.min(rows.value[failing], initial=float(level)))))
        setting = survey.with_best_axes(setting, points)
        search = CellSearch(replace(setting, level=level), None, self._effort, shrink=True)
        search.advance(self._effort.patience)
        return search.setting.level or level

    def at(self, level: Fraction) -> Formulation:
        task = self.formulation.document.task
        start = {"start": f"({task.lyapunov}) <= {float(level)!r}"} if task and task.start is None else {}
        if start and task is not None and task.safe is not None:
            start["start"] += f" and ({task.safe})"
        return self.formulation.replace(task={"level": repr(float(level))} | start)
