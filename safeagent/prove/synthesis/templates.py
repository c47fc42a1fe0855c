"""A formula for L: fit richer and richer templates, and keep the largest set that the prover accepts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.model.formulation import Formulation
from safeagent.prove import schedule, wording
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Undecided
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.fitting import Fit
from safeagent.prove.synthesis.formulas import (
    Answer,
    Options,
    try_to_prove,
    written_action,
    written_offsets,
    written_product,
    written_sum,
)
from safeagent.prove.verdict import Proved, Refuted, Verdict

MAX_TERMS = 500
_GROWTH = 10 * schedule.SECOND  # Unless `refine` is given. The first fit that is proved may hold little.
_WORK_OF_A_FIT_PER_TERM = 50 * schedule.MILLISECOND


def _monomials(offsets: Sequence[str], degree: int) -> list[str]:
    products = (factors for d in range(2, degree + 1) for factors in combinations_with_replacement(offsets, d))
    return [written_product(factors) for factors in products]


def _count(states: int, degree: int) -> int:
    return comb(states + degree, degree) - states - 1


def _regulated(formulation: Formulation, linear: loops.Linear) -> dict[str, Any]:
    offsets = written_offsets(loops.for_fitting(formulation.core).names, linear.centre)
    gains = [-loops.short(row, abs(row).max()) for row in linear.gain]
    laws = [written_sum(row, offsets, idle) for row, idle in zip(gains, linear.inputs, strict=True)]
    return written_action(formulation, laws)


def regulator_keys(formulation: Formulation) -> dict[str, Any] | None:
    """The keys that add the linear-quadratic regulator as an action, if there is one."""
    core = loops.for_fitting(formulation.core)
    if not core.inputs or any(x.integer for x in core.states) or (guess := loops.middle_of_target(core)) is None:
        return None
    return (linear := loops.regulator(core, guess)) and _regulated(formulation, linear)


class TemplateSearch:
    """Until it has a proof, it uses no more than `share` of the time. Unless `patient`, it gives up early."""

    def __init__(
        self, formulation: Formulation, options: Options, effort: Effort, share: float = 1, patient: bool = True
    ) -> None:
        self.formulation, self.options = formulation.replace(claims=None), options
        self.effort, self._share, self._patient = effort, share, patient
        self.best: Answer | None = None
        self._designs = options.controller or not formulation.core.actions
        self._work, self._until = 0.0, np.inf
        self._added: dict[str, Any] = {}
        self._undecided, self._obstacle = 0, "None of the functions that were fitted holds every start and falls."

    def run(self) -> Answer:
        """Raises Undecided. If the budget runs out, the best so far is returned."""
        attempts = (verdict for fit, terms in self._fits() for verdict in self._prove(fit, terms))
        with budget.limited(budget.seconds_left(self._share)):
            any(attempts)  # As far as the first proof.
        share, refine = schedule.improving(self.effort.check), self.options.refine
        self._until = self._work + (_GROWTH if refine is None else refine * schedule.SECOND)
        with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(share)):
            list(attempts)
        if self.best is None:
            raise Undecided(
                f"No template was proved. {self._obstacle}",
                f"Try fewer starts, {'a wider goal, ' * self.formulation.core.promise.has_goal}a higher degree, terms "
                f"of your own, or a controller.",
            )
        return self.best

    def _linearised(self) -> tuple[loops.Linear, bool]:
        """The first quadratic, and whether one action under continuous feedback is to lower it."""
        core = loops.for_fitting(self.formulation.core)
        if any(state.integer for state in core.states) or (guess := loops.middle_of_target(core)) is None:
            raise Undecided("Templates need real states, and a goal that is not empty.", "Use a table.")
        if not self._designs and (linear := loops.stabilised(core, guess)):
            return linear, core.time == "continuous"
        if linear := loops.regulator(core, guess) if core.inputs else None:
            if self._designs:
                self._add(_regulated(self.formulation, linear))
            return linear, self._designs and core.time == "continuous"
        if self._designs:
            raise Undecided(
                "No regulator stabilises an equilibrium of this task. The inputs must be able to hold the state still, "
                "and to steer every state which does not settle by itself.",
                "Leave out states that nothing moves, or write the law as an action.",
            )
        return loops.unshaped(core, guess), core.time == "continuous" and len(core.actions) == 1

    def _templates(self, offsets: list[str]) -> list[tuple[list[str], int | None]]:
        """Each template's terms, and its degree if it is a polynomial."""
        degree, terms = self.options.degree, self.options.terms
        if _count(len(offsets), degree or 2) * (bool(degree) or not terms) + len(terms) > MAX_TERMS:
            raise Undecided(f"The template would have more than {MAX_TERMS} terms.", "Give fewer terms of your own.")
        if terms:
            written = self._with_terms(terms).tables()  # sympy's terms become text, perhaps with new definitions.
            known = self.formulation.written.definitions
            if new := {name: text for name, text in written.get("define", {}).items() if name not in known}:
                self._add({"define": new})
            return [
                (
                    [f"({text})" for text in written["task"]["candidates"].values()] + _monomials(offsets, degree or 0),
                    None,
                )
            ]
        usual = [d for d in (4, 6, 8) if _count(len(offsets), d) <= schedule.USUAL_TERMS]
        return [
            (_monomials(offsets, d), d) for d in ([2, *usual] if degree is None else [*range(2, degree, 2), degree])
        ]

    def _with_terms(self, terms: Sequence[Any]) -> Formulation:
        return self.formulation.replace(
            task={"candidates": {f"term {k}": t for k, t in enumerate(terms, 1)}, "level": 1}
        )

    def _add(self, tables: dict[str, Any]) -> None:
        self._added, self.formulation = self._added | tables, self.formulation.replace(**tables)

    def _fits(self) -> Iterator[tuple[Fit, list[str]]]:
        """The quadratic as it comes from the linearisation, which is often the easiest to prove; then each template."""
        (linear, by_rate), sound = self._linearised(), None
        system = loops.Loops(loops.for_fitting(self.formulation.core), linear, by_rate)
        for number, (terms, degree) in enumerate(self._templates(written_offsets(system.core.names, linear.centre))):
            core = loops.for_fitting(self._with_terms(terms).core)
            basis = loops.function(list(core.candidates.values()), core.symbols)
            if number == 0:
                fit = Fit(system, linear, basis, degree)
                if core.tasks[0].starts is None and core.promise.ends_at_goal and self._attempt(fit, terms, None):
                    return  # It holds every safe state.
                if fit.improve(schedule.SCALING_ROUNDS, schedule.FIT_STRIDE, free=False):
                    yield (sound := fit), terms
            self._work += _WORK_OF_A_FIT_PER_TERM * len(terms)
            if self._given_up():  # No work would be left to prove the fit.
                return
            fit = Fit(system, linear, basis, degree, sound)
            if fit.improve(schedule.FIT_ROUNDS, schedule.FIT_STRIDE):
                yield (sound := fit), terms

    def _given_up(self) -> bool:
        failures = schedule.SLOW_FAILURES // (1 if self._patient and self.best is None else 2)
        return self._undecided >= failures or self._work >= self._until

    def _prove(self, fit: Fit, terms: list[str]) -> Iterator[Verdict]:
        """Try lower and lower levels. After a counterexample, mend the fit and try the same level again."""
        levels, mends = list(schedule.TEMPLATE_LEVELS), 3
        while levels and not self._given_up():
            lowest = float(np.clip(1.02 * fit.start_level, schedule.TEMPLATE_LEVELS[-1], schedule.TEMPLATE_LEVELS[0]))
            level = max(levels[0], lowest)
            least = schedule.WORTH_PROVING * (self.best.volume or np.inf) if self.best else 0
            if not (fit.start_level < level and least < fit.volume(level) < np.inf):
                return
            verdict = self._attempt(fit, terms, level, last_hope=self._patient and level == lowest and not self.best)
            yield verdict
            if isinstance(verdict, Proved):
                levels = [higher for higher in levels if higher > 1.1 * level]
            elif isinstance(verdict, Refuted) and mends:
                fit.learn(np.array(verdict.state[: len(fit.loops.centre)], float), level)
                fit.improve(0, 0)
                mends -= 1
            elif level == lowest:
                return
            elif isinstance(verdict, Refuted):
                levels = levels[1:]
            elif self.best is None:  # An undecided level is costly, so climb from the easiest.
                levels = levels[:0:-1]
            else:
                levels = [lower for lower in levels if lower < level][1:]

    def _attempt(self, fit: Fit, terms: list[str], level: float | None, last_hope: bool = False) -> Verdict:
        weights, offset = fit.formula()
        task: dict[str, Any] = {"lyapunov": written_sum(weights, terms, offset)} | (
            {} if level is None else {"level": float(f"{level:.4g}")}
        )
        if self.formulation.core.promise.keeps_goal:
            task["hold"] = float(f"{0.9 * fit.edge_level():.3g}")
        tables, volume = self._added | {"task": task}, None if level is None else fit.volume(level)
        work = (
            max(schedule.WORK_ON_THE_LOWEST_LEVEL, (budget.seconds_left() or 0) * schedule.LOWEST_LEVEL_PER_SECOND)
            if last_hope
            else schedule.WORK_PER_TEMPLATE
        )
        verdict = try_to_prove(self.formulation, tables, self.effort, work)
        if isinstance(verdict, Proved):
            if self.best is None:
                self._undecided = min(self._undecided, 1)
            self.best = Answer(verdict.certificate, tables, volume)
            return verdict
        self._undecided += not isinstance(verdict, Refuted)
        self._work += work * (not isinstance(verdict, Refuted))
        self._obstacle = "The prover could not decide the last one."
        if isinstance(verdict, Refuted):
            self._obstacle = f"The last one fails at {wording.point(verdict.counterexample)}."
        return verdict
