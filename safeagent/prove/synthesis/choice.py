"""`synthesize`: tables and templates take turns, and the first proof is the answer."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, get_args

import tomli_w

from safeagent import budget
from safeagent.certificate import CellProof, Certificate, Descent
from safeagent.certificate.plans import Plans
from safeagent.certificate.risk import RiskProof, RiskTable
from safeagent.check.rules.program import bounded_noise, can_integrate
from safeagent.check.steps import table
from safeagent.model.core import Core
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.prove import noise, schedule
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.risk.choice import prove_risk
from safeagent.prove.rows import dimension
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question, require_share, with_share
from safeagent.prove.synthesis.policies import by_the_deadline, falsify, runs_a_policy
from safeagent.prove.synthesis.shares import is_small_for_a_table, share_methods
from safeagent.prove.synthesis.tables import TableSearch, race, searches
from safeagent.prove.tasks import Findings, TaskProver
from safeagent.prove.verdict import Proved, Unknown, Verdict
from safeagent.prove.verification import attempting, decide

Method = Literal["auto", "table", "template"]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Synthesized(Proved):
    """A proof with the function that was found. `formulation` has the `keys`, which only a template needs."""

    keys: dict[str, Any] = field(default_factory=dict)
    volume: float | None = None  # An estimate, for the certified region. None if it is unbounded or unknown.

    @property
    def method(self) -> str:
        proof = self.certificate.tasks[0]
        if isinstance(proof, RiskProof):
            return "table" if isinstance(proof, RiskTable) else "formula"
        return "template" if self.keys else "table" if isinstance(proof, CellProof | Plans) else "tube"

    @property
    def toml(self) -> str:
        """The keys to paste into the file, after which `verify` proves it."""
        return tomli_w.dumps(self.keys)

    def explanation(self) -> list[str]:
        lines, proof = [], self.certificate.tasks[0]
        if self.keys:
            lines = ["Add these keys to the file:", *(f"    {line}" for line in self.toml.splitlines() if line)]
        elif isinstance(proof, CellProof):
            lines = [f"L is a table of {len(proof.cells.tree):,} cells."]
        elif isinstance(proof, Plans):
            lines = [f"L is a table of {(proof.rank > 0).sum():,} cells, each with a plan."]
        if self.volume is not None:
            lines.append(f"Estimate: the certified region has a volume of {self.volume:.4g}.")
        return [*lines, *super().explanation()]


def synthesize(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    degree: int | None = None,
    terms: Sequence[Any] = (),
    controller: bool = False,
    refine: float = 10,
    memory: float = schedule.MEMORY,
    check: bool = True,
    progress: Callable[[float], None] | None = None,
    share: float = 0,
) -> Verdict:
    """Find a Lyapunov function for the task of `formulation`, and prove the task and the claims with it.

    Returns Proved with a certificate whose region holds every start and is as large as was found; Refuted with a
    start from which no sequence of the actions succeeds; or Unknown if `timeout` seconds, `memory` bytes or, with no
    timeout, a few minutes' work run out.

    A "table" counts the actions left to the goal. Once it holds the starts, up to `refine` more seconds' worth of work
    go to a lower bound and a larger region. A "template" is a formula: a polynomial up to `degree`, or a weighted sum
    of your own `terms`. With `controller`, it comes with a new action, a linear regulator. Any of these three chooses
    a template. A formulation that has its own function gets a table, and so a tighter step bound.

    `share` is as for `verify`.
    """
    with attempting(formulation, timeout, jobs, "auto", memory, check, progress) as effort:
        chosen = _chosen(formulation, method, degree, terms, controller, refine)
        prove = partial(_searched, effort, chosen, refine, (degree, tuple(terms), controller))
        if not require_share(share):
            return prove(formulation)
        question = Question(Narrowing(formulation), float(share), effort, prove, partial(decide, effort=effort))
        return with_share(question, share_methods(formulation.core, chosen))


def _searched(effort: Effort, method: str, refine: float, shape: tuple[Any, ...], formulation: Formulation) -> Verdict:
    verdict = decide(formulation, effort, search := _Search(formulation, method, refine, shape))
    if isinstance(verdict, Unknown) and verdict.stopped and not search.found:
        reason = f"{verdict.reason} No function was found, and no start was shown to be out of reach."
        return replace(verdict, reason=reason, advice="Allow more with --timeout or --memory, or ask for fewer starts.")
    if not isinstance(verdict, Proved):
        return verdict
    common: dict[str, Any] = {each.name: getattr(verdict, each.name) for each in fields(verdict)}
    common.update(formulation=verdict.certificate.formulation)
    return Synthesized(**common, keys=search.keys, volume=search.volume)


def _chosen(formulation: Formulation, method: str, degree: Any, terms: Any, controller: bool, refine: Any) -> str:
    """The method, once the question is seen to make sense."""
    core = formulation.core
    if method not in get_args(Method):
        raise ModelError(f"there is no method {method}. {suggest(str(method), get_args(Method))}")
    if not core.tasks:
        raise ModelError("there is no [task] to find a function for. Add one, or prove the claims with `verify`.")
    if isinstance(terms, str) or not isinstance(terms, Sequence):
        raise ModelError('terms is a list of expressions, such as ["1 - cos(theta)", "omega**2"].')
    shaped, own = degree is not None or bool(terms) or controller, core.tasks[0].lyapunov is not None
    faults = {
        f"degree={degree!r} must be a whole number from 2 to 20.": (
            degree is not None and not (isinstance(degree, Integral) and degree in range(2, 21))
        ),
        f"refine={refine!r} must be a number of seconds, 0 or more.": not (
            isinstance(refine, Real) and 0 <= float(refine) < math.inf
        ),
        "degree, terms and controller shape a template. Leave them out for a table.": shaped and method == "table",
        "task.risk: no template is fitted for a risk. Leave out method, degree, terms and controller.": (
            core.risk is not None and (shaped or method == "template")
        ),
        "a controller sets inputs, and there is no [input].": controller and not core.inputs,
        'task: "approaches" is a statement about your own Lyapunov function. Use `verify`, or state a goal.': (
            core.promise.decays
        ),
        "task: a template would replace the Lyapunov function. Remove lyapunov, candidates, level and hold first.": (
            own and (shaped or method == "template")
        ),
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ModelError(found[0])
    return "template" if shaped else "table" if own and core.risk is None else method


class _Search:
    """A way to prove the tasks, for `decide`. What else it finds is left in its attributes."""

    def __init__(self, formulation: Formulation, method: str, refine: float, shape: tuple[Any, ...]) -> None:
        self.formulation, self.method, self.refine, self.shape = formulation, method, refine, shape
        self.keys: dict[str, Any] = {}
        self.own: tuple[Descent, ...] = ()
        self.volume: float | None = None
        self.found = False
        self._no_tube: Undecided | None = None
        self._tables: dict[Fraction | None, list[TableSearch]] = {}

    def __call__(self, formulation: Formulation, effort: Effort, findings: Findings) -> Certificate:
        if formulation.core.risk is not None:
            return prove_risk(formulation, effort, findings, only_table=self.method == "table")
        if runs_a_policy(formulation):
            falsify(formulation.core, effort)
        if formulation.core.within is not None:
            return by_the_deadline(formulation, effort, findings)
        certificate = self._certificate(formulation.core, effort, findings)
        self.found = True
        self._tables.clear()  # The check needs the memory.
        return certificate

    def _certificate(self, core: Core, effort: Effort, findings: Findings) -> Certificate:
        self._lemmas = TaskProver(core, table.motion(core), effort, findings).side_lemmas(None, None)
        if core.tasks[0].require == "all" and core.tasks[0].lyapunov is not None and not core.noises:
            core = self._with_own_proof(core, effort)
        if self.method != "auto":
            return self._template(effort) if self.method == "template" else self._table(core, effort, effort.patience)
        size = dimension(core) - sum(state.delayed for state in core.states)
        few = size <= schedule.MOST_TABLE_STATES
        # A tube is found quickly, but a function gives a shield that allows more.
        returning = None if few else self._by_tubes(core)
        # No shield runs a tube to a goal, so a function is always looked for first.
        enough = returning is not None and not core.promise.has_goal
        if returning and enough and (size > schedule.MOST_TEMPLATE_STATES or any(x.parameter for x in core.states)):
            return returning
        table_first = size < schedule.MOST_TABLE_STATES and core.time != "continuous" and len(core.actions) > 1
        table_first |= is_small_for_a_table(core) and core.time != "continuous" and runs_a_policy(self.formulation)
        if few and (barrier := self._barrier(core, effort, table_first)):
            return barrier
        if table_first:
            for work in (schedule.FIRST_TURN_OF_A_TABLE / 2, schedule.FIRST_TURN_OF_A_TABLE)[core.by_chance :]:
                with suppress(Undecided):
                    return self._table(core, effort, work)
                if led := self._led_into_table(core, only_if_blurred=True):
                    return led
        elif can_integrate(core) and not core.by_chance and not returning:  # One round exposes a plainly lost start.
            self._rivals(core, None, effort)[0].advance()
        try:
            return self._template(effort, schedule.template_share(few or bool(returning)), patient=not returning)
        except budget.OutOfBudget as stop:
            reason, advice = f"Templates ran out of {stop.resource}.", None
        except Undecided as failure:
            reason, advice = failure.reason, failure.advice
        if few:
            with suppress(Undecided):
                return self._table(core, effort, schedule.FIRST_TURN_OF_A_TABLE)
        if planned := self._by_plans(core, effort):
            return planned
        if returning := self._by_tubes(core) if few else returning:
            return returning
        try:
            return self._table(core, effort, effort.patience)
        except Undecided as failure:
            if led := self._led_into_table(core, only_if_blurred=False):
                return led
            if few:
                raise
            if self._no_tube is not None:  # In many states, a tube says best what is wrong.
                reason, advice = self._no_tube.reason, self._no_tube.advice
            raise Undecided(f"{reason} {failure.reason}", advice or failure.advice, failure.region) from None
        except budget.OutOfBudget as stop:
            if few or self._no_tube is None:
                raise
            raise Undecided(f"{stop} {self._no_tube.reason}", self._no_tube.advice, self._no_tube.region) from None

    def _barrier(self, core: Core, effort: Effort, table_first: bool) -> Certificate | None:
        """A barrier, unless the method that would otherwise go first soon finds a region about as large."""
        from safeagent.prove.synthesis import barriers  # scipy takes a while to import.

        found = None
        with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(schedule.template_share(True))):
            found = barriers.find_barrier(self.formulation, effort) if barriers.applies(core) else None
        if found is None:
            return None
        if self.refine:
            share = schedule.improving(effort.check)
            with suppress(Undecided, budget.OutOfBudget), budget.limited(budget.seconds_left(share)):
                turn = schedule.TURN_OF_A_TABLE_AFTER_A_BARRIER
                rival = self._table(core, effort, turn) if table_first else self._template(effort, patient=False)
                if (self.volume or 0) * schedule.CLEARLY_LARGER > (found.volume or 0):
                    return rival
            effort.stuck.clear()
        certificate, self.keys, self.volume = found
        return replace(certificate, formulation=self.formulation.replace(**self.keys))

    def _by_tubes(self, core: Core) -> Certificate | None:
        """Tubes into the goal or, if the promise goes on, into a set that returns into itself. Raises Refutation."""
        if core.noises:
            return None
        from safeagent.prove.tube.horizon import prove_horizon
        from safeagent.prove.tube.returning import find_returning

        try:
            if core.promise.ends_at_goal:
                return Certificate(self.formulation, (), (prove_horizon(core),))
            proof, self.volume = find_returning(core)
        except Undecided as failure:
            self._no_tube = failure
            return None
        return Certificate(self.formulation, (), (proof,))

    def _by_plans(self, core: Core, effort: Effort) -> Certificate | None:
        from safeagent.prove.synthesis import plans  # scipy takes a while to import.

        with suppress(Undecided):
            if plans.applies(core):
                proof = plans.find_plans(core, effort, schedule.TURN_OF_A_TABLE_OF_PLANS)
                return Certificate(self.formulation, (), (replace(proof, lemmas=self._lemmas),))
        return None

    def _led_into_table(self, core: Core, only_if_blurred: bool) -> Certificate | None:
        """The largest table so far, with tubes from the starts that it misses."""
        from safeagent.prove.tube.leading import lead_into

        search = max(self._tables.get(None, []), key=lambda search: search.share, default=None)
        if search is None or search.last is None or (only_if_blurred and not search.is_blurred_by_sensors):
            return None
        proof = lead_into(core, search.proof())
        return None if proof is None else Certificate(self.formulation, (), (proof,))

    def _with_own_proof(self, core: Core, effort: Effort) -> Core:
        """If the user's function shows that every action descends, the table is free to count the best ones."""
        try:
            provers = [TaskProver(core, task, effort, Findings()) for task in core.tasks]
            self.own = tuple(prover.prove(core.disturbances, effort.patience) for prover in provers)
        except (Refutation, Undecided):
            effort.stuck.clear()
            return core
        return replace(core, tasks=tuple(replace(task, require="some") for task in core.tasks))

    def _template(self, effort: Effort, share: float = 1, patient: bool = True) -> Certificate:
        from safeagent.prove.synthesis.templates import Options, TemplateSearch  # scipy takes a while to import.

        search = TemplateSearch(self.formulation, Options(*self.shape), effort, share, patient)
        certificate, self.keys, self.volume = search.run()
        return replace(certificate, formulation=self.formulation.replace(**self.keys))

    def _rivals(self, core: Core, deviations: Fraction | None, effort: Effort) -> list[TableSearch]:
        if deviations not in self._tables:
            self._tables[deviations] = searches(core, bounded_noise(core, deviations), effort)
        return self._tables[deviations]

    def _table(self, core: Core, effort: Effort, work: float) -> Certificate:
        if not can_integrate(core):
            raise Undecided("Under continuous feedback a table cannot follow [reset].", "State timing.period.")
        smaller = [bound for bound in schedule.TABLE_BOUNDS if bound < 1 or noise.is_gaussian(core)]
        options = list(noise.bounds_to_try(core, smaller))
        for deviations in options:
            rivals = self._rivals(core, deviations, effort)
            if search := race(rivals, work if deviations is options[-1] else schedule.FIRST_TURN_OF_A_TABLE):
                search.improve(self.refine * schedule.SECOND, effort)
                self.volume, proofs = search.volume(), (replace(search.proof(), lemmas=self._lemmas),)
                noise.require_enough(core, proofs, deviations)
                return Certificate(self.formulation, (), proofs, deviations, self.own)
        raise noise.not_sure(core, max(rivals, key=lambda search: search.share).failure())
