"""Each method of synthesis as one call, which gives an answer or None. `order.py` says when each has its turn."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from safeagent import budget
from safeagent.certificate import Certificate, Descent, Proof
from safeagent.check.rules.program import bounded_noise, can_integrate
from safeagent.check.steps.table import motion
from safeagent.model.formulation import Formulation
from safeagent.prove import noise, schedule
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.synthesis.formulas import Answer, Options, try_to_prove
from safeagent.prove.synthesis.tables import TableSearch, race, searches
from safeagent.prove.tasks import Findings, TaskProver
from safeagent.prove.verdict import Proved


@dataclass
class Failures:
    """Why each method last gave no answer. They have no tracebacks, which would hold memory that the check needs."""

    formula: Undecided | None = None
    table: Undecided | None = None
    tube: Undecided | None = None


class Methods:
    """Any method may raise Refutation. Those that need scipy import it when they are called, since that is slow."""

    def __init__(
        self,
        formulation: Formulation,
        options: Options,
        effort: Effort,
        findings: Findings,
        tried: list[str] | None = None,
    ) -> None:
        self.tried = [] if tried is None else tried  # The methods that have had a turn, as the manual names them.
        self.formulation, self.core, self.options = formulation, formulation.core, options
        self.effort, self.findings, self.failures = effort, findings, Failures()
        self.has_equilibrium = True  # As far as is known: some law holds one where the task wants it.
        self.may_grow = False  # The last answer is one that a dearer method is to try to better.
        self._own: tuple[Descent, ...] = ()
        self._tables: dict[Fraction | None, list[TableSearch]] = {}

    @cached_property
    def _start_lemmas(self) -> dict[str, Proof]:
        return TaskProver(self.core, motion(self.core), self.effort, self.findings).side_lemmas(None, None)

    def require_safe_starts(self) -> None:
        _ = self._start_lemmas

    def _plain(self, proof: Any, volume: float | None = None) -> Answer | None:
        return None if proof is None else Answer(Certificate(self.formulation, (), (proof,)), {}, volume)

    @contextmanager
    def _for_a_formula(self, share: float) -> Iterator[None]:
        """Within that share of the time. The end of the whole budget is raised."""
        try:
            with budget.limited(budget.seconds_left(share)):
                yield
        except Undecided as failure:
            self.failures.formula = failure.with_traceback(None)
        except budget.OutOfBudget as stop:
            budget.consult()
            self.failures.formula = Undecided(f"The search for a formula ran out of {stop.resource}.")

    def safe_set(self) -> Answer | None:
        """If all of it can be kept, no function is needed. No fit finds that where the field is tangent to its edge."""
        if self.core.promise.has_goal:
            return None
        with self._for_a_formula(schedule.template_share(other_ways=True)):
            verdict = try_to_prove(self.formulation, {"claims": None}, self.effort, schedule.WORK_PER_BARRIER)
            if isinstance(verdict, Proved):
                return Answer(replace(verdict.certificate, formulation=self.formulation), {}, None)
        return None

    def convex(self, patient: bool = True) -> Answer | None:
        from safeagent.prove.synthesis.convex import search

        if self.options.terms or not search.applies(self.core):
            return None
        self.tried.append("convex programs")
        convex = search.ConvexSearch(self.formulation, self.options, self.effort, patient)
        with self._for_a_formula(schedule.template_share(other_ways=True)):
            convex.run(when_hard=self.look_for_a_lost_start)
        self.has_equilibrium, self.may_grow = convex.has_equilibrium, convex.may_grow
        return convex.best

    def barrier(self) -> Answer | None:
        from safeagent.prove.synthesis import barriers

        if barriers.applies(self.core):
            self.tried.append("a barrier")
            with self._for_a_formula(schedule.template_share(other_ways=True)):
                return barriers.find_barrier(self.formulation, self.effort)
        return None

    def template(self, share: float = 1, patient: bool = True) -> Answer | None:
        from safeagent.prove.synthesis.templates import TemplateSearch

        self.tried.append("a fit to samples")
        with self._for_a_formula(1):
            return TemplateSearch(self.formulation, self.options, self.effort, share, patient).run()
        return None

    def network(self, share: float = 1) -> Answer | None:
        from safeagent.prove.synthesis.learned.search import NetworkSearch

        self.tried.append("a network")
        with self._for_a_formula(share):
            return NetworkSearch(self.formulation, self.effort).run()
        return None

    def tubes(self) -> Answer | None:
        """Into the goal or, if the promise goes on, into a set that returns into itself."""
        if self.core.noises or self.failures.tube is not None:
            return None
        from safeagent.prove.tube.horizon import prove_horizon
        from safeagent.prove.tube.returning import find_returning

        self.require_safe_starts()
        self.tried.append("tubes")
        try:
            if self.core.promise.ends_at_goal:
                return self._plain(prove_horizon(self.core))
            return self._plain(*find_returning(self.core))
        except Undecided as failure:
            self.failures.tube = failure.with_traceback(None)
            return None

    def polytope(self) -> Answer | None:
        from safeagent.prove.tube.kept_sets import find_polytope

        return find_polytope(self.formulation, self.effort)

    def ellipsoid(self) -> Answer | None:
        """From matrix inequalities over the loop's slopes."""
        from safeagent.prove.tube.kept_sets import find_ellipsoid

        return find_ellipsoid(self.formulation, self.effort)

    def plans(self) -> Answer | None:
        from safeagent.prove.synthesis import plans

        with suppress(Undecided):
            if plans.applies(self.core):
                self.tried.append("a table of plans")
                proof = plans.find_plans(self.core, self.effort, schedule.TURN_OF_A_TABLE_OF_PLANS)
                return self._plain(replace(proof, lemmas=self._start_lemmas))
        return None

    def look_for_a_lost_start(self) -> None:
        """One round of a table exposes a start that is plainly lost."""
        self.require_safe_starts()
        if can_integrate(self.core) and not (self.core.by_chance or self._tables or self.options.method == "template"):
            self._rivals(None)[0].advance()

    @property
    def table_is_far_off(self) -> bool:
        return any(search.spreads_everywhere for search in self._tables.get(None, []))

    def _rivals(self, deviations: Fraction | None) -> list[TableSearch]:
        if deviations not in self._tables:
            self._tables[deviations] = searches(self.core, bounded_noise(self.core, deviations), self.effort)
        return self._tables[deviations]

    def table(self, work: float) -> Answer | None:
        """It goes on from where it stopped, until it has had `work` in all."""
        self.require_safe_starts()
        self.tried.append("a table")
        try:
            return self._table(work)
        except Undecided as failure:
            self.failures.table = failure.with_traceback(None)
            return None

    def _table(self, work: float) -> Answer:
        core, refine = self.core, self.options.refine
        if not can_integrate(core):
            raise Undecided("Under continuous feedback a table cannot follow [reset].", "State timing.period.")
        smaller = [bound for bound in schedule.TABLE_BOUNDS if bound < 1 or noise.is_gaussian(core)]
        options = list(noise.bounds_to_try(core, smaller))
        for deviations in options:
            rivals = self._rivals(deviations)
            if search := race(rivals, work if deviations is options[-1] else min(work, schedule.FIRST_TURN_OF_A_TABLE)):
                search.improve(None if refine is None else refine * schedule.SECOND, self.effort)
                proofs = (replace(search.proof(), lemmas=self._start_lemmas),)
                noise.require_enough(core, proofs, deviations)
                return Answer(Certificate(self.formulation, (), proofs, deviations, self._own), {}, search.volume())
        raise noise.not_sure(core, max(rivals, key=lambda each: (each.share, bool(each.last))).failure())

    def led_into_table(self, only_if_blurred: bool) -> Answer | None:
        """The largest table so far, with tubes from the starts that it misses."""
        search = max(self._tables.get(None, []), key=lambda search: search.share, default=None)
        if search is None or search.last is None or (only_if_blurred and not search.is_blurred_by_sensors):
            return None
        from safeagent.prove.tube.leading import lead_into

        return self._plain(lead_into(self.core, search.proof()))

    def by_own_function(self) -> tuple[Answer, Findings] | None:
        """As `verify` proves it. That the function fails refutes nothing here."""
        findings = Findings()
        with suppress(Refutation), self._for_a_formula(schedule.template_share(other_ways=True)):
            proofs = noise.prove_tasks(self.formulation.core, self.effort, findings)
            return Answer(Certificate(self.formulation, (), *proofs), {}, None), findings
        self.effort.stuck.clear()
        return None

    def prove_own_function(self) -> None:
        """If the user's function shows that every action descends, a table is free to count the best ones."""
        core, effort = self.core, self.effort
        self.require_safe_starts()
        try:
            provers = [TaskProver(core, task, effort, Findings()) for task in core.tasks]
            self._own = tuple(prover.prove(core.disturbances, effort.patience) for prover in provers)
        except (Refutation, Undecided):
            effort.stuck.clear()
        else:
            self.core = replace(core, tasks=tuple(replace(task, require="some") for task in core.tasks))

    def with_menu(self, keys: dict[str, Any]) -> "Methods":
        options = self.options._replace(controller=False)
        return Methods(self.formulation.replace(**keys), options, self.effort, self.findings, self.tried)
