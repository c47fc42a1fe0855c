"""Decide one pointwise obligation. Tactics take turns, each for a fixed amount of work that grows by rounds."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import takewhile
from typing import Any, cast

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof
from safeagent.certificate.pointwise import Part
from safeagent.check.blas import one_blas_thread
from safeagent.check.refutation import refutes
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps import pointwise as steps
from safeagent.check.steps.parts import generalised, in_axes
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.model.core import Variable
from safeagent.numeric.sampling import corners, margin
from safeagent.prove import definite, relaxation, schedule, squares
from safeagent.prove.algebraic import by_algebra
from safeagent.prove.boxes import Boxes
from safeagent.prove.effort import Effort
from safeagent.prove.falsify import LocalSearch, falsify
from safeagent.prove.forms import other_forms, ranked
from safeagent.prove.networks import has_a_layer
from safeagent.prove.parts import Splitter, completions_of, relative_axes
from safeagent.prove.reductions import reductions
from safeagent.prove.relaxation import Relaxation
from safeagent.prove.verdict import Boxes as Region

TRIVIAL = Proof("definite")
_TRANSCENDENTAL = ("exp", "log", "sin", "cos", "tanh", "atan", "asin", "erf")


@dataclass(frozen=True)
class Counterexample:
    point: dict[g.Expr, Fraction]


Turns = Iterator[Proof | Counterexample | None]  # What each turn of a tactic has found.


def exact_point(variables: Iterable[Variable], values: Iterable[float | Fraction]) -> dict[g.Expr, Fraction]:
    """A point with short decimals where that costs nothing, moved onto a rational bound that it only just passes."""
    point = {}
    for v, value in zip(variables, values, strict=True):
        x = value if isinstance(value, Fraction) else Fraction(repr(float(value)))
        for bound, inward in ((v.low, 1), (v.high, -1)):
            if bound is not None and bound.op == "const":
                x = max(x, bound.data) if inward > 0 else min(x, bound.data)
            elif bound is not None and exact.holds(g.le(inward * (bound - x))) is not True:
                x = Fraction(exact.bounds(bound)[inward > 0])
        point[v.symbol] = Fraction(round(x)) if v.integer else x
    return point


def completed(variables: tuple[Variable, ...], point: dict[g.Expr, Fraction]) -> dict[g.Expr, Fraction]:
    """`point`, with some value in range for each variable that it does not depend on."""
    return exact_point(variables, corners(variables, 1)[-1]) | point


class Attempt:
    """The state of the search, so that it can be given more work later."""

    def __init__(self, ob: Obligation, effort: Effort, nested: bool = False) -> None:
        self.ob, self.effort = ob, effort
        self._completions = (
            iter(()) if nested or len(ob.variables) < schedule.FEWEST_VARIABLES_FOR_SQUARES else squares.completions(ob)
        )
        self._splits = not nested and any(v.parameter for v in ob.variables)
        self._smaller: tuple[squares.Completion, Attempt] | None = None
        self._sums: Any = None
        self.result: Proof | Counterexample | None = TRIVIAL if ob.show is g.TRUE else None
        self.forms: list[Boxes] = []
        self._relaxed: Relaxation | None = None
        self.spent, self.given_up = 0.0, False
        self._turns = self._take_turns()

    def decide(self, work: float | None = None) -> Proof | Counterexample | None:
        """Go on until about `work` is spent in all. None if it is still open then, or every tactic has given up."""
        self.effort.stuck.append(self)
        while self.result is None and self.spent < (self.effort.patience if work is None else work):
            budget.consult()
            try:
                self.result = next(self._turns)
            except StopIteration:
                self.given_up = True
                break
        self.effort.stuck.pop()
        return self.result

    @property
    def inhabited(self) -> bool:
        return any(form.inhabited for form in self.forms)

    def undecided(self) -> Region:
        names = tuple(v.name for v in self.ob.variables)
        if self._relaxed and self._relaxation_leads and self._relaxed.form.hints.axes is None:
            return self._relaxed.undecided()
        plain = [form.frontier for form in self.forms if form.hints.axes is None]
        if not plain:
            return Region(names, *np.array([v.box for v in self.ob.variables]).reshape(-1, 2).T[:, None])
        best = min(plain, key=lambda frontier: frontier.share_left())
        return Region(names, *best.outline(schedule.REPORTED_BOXES), best.share_left() or None)

    def _confirmed(self, points: Iterable[Iterable[float | Fraction]]) -> Counterexample | None:
        for values in points:
            if all(isinstance(x, Fraction) or np.isfinite(x) for x in values):
                point = exact_point(self.ob.variables, values)
                if refutes(self.ob, point):
                    return Counterexample(point)
        return None

    def _take_turns(self) -> Turns:
        method, ob = self.effort.method, self.ob
        if not ob.variables:
            yield Counterexample({}) if refutes(ob, {}) else None
            yield self._z3(1.0)
            return
        if method in ("algebra", "z3"):
            yield by_algebra(ob) if method == "algebra" else self._z3(1.0)
            return
        if self._splits:
            yield from self._by_parts()
        self.forms.append(Boxes(ob, Proof("boxes")))
        if method == "relaxation":
            yield from self._by_relaxation_alone()
            return
        few = len(ob.variables) <= (schedule.MOST_STATES_FOR_CELLS if self.effort.proposed else 2)
        work = schedule.FIRST_TURN_IN_THE_PLANE if few else schedule.FIRST_TURN
        yield from self._first_round(work)
        self.forms += other_forms(ob)
        yield from self._later_rounds(work)

    def _first_round(self, work: float) -> Turns:
        """Boxes on the obligation as it is written, and each tactic that is quick where it works at all."""
        ob, plain, automatic = self.ob, self.forms[0], self.effort.method != "boxes"
        yield self._advance(plain, work)
        if automatic and self.effort.proposed:
            yield self._by_sums_of_squares(schedule.SMALL_GRAM_MATRIX)
        yield self._confirmed(plain.suspects())
        if automatic:
            yield by_algebra(ob)
            if len(ob.variables) > schedule.MOST_VARIABLES_TO_CUT:
                yield self._by_squares(16 * work)
                yield definite.near_the_origin(ob)
            yield self._around_equilibrium(plain, work)
        if len(ob.variables) <= 2:  # In the plane the plain form is seldom beaten, and rewriting takes a while.
            yield self._advance(plain, 8 * work)
        if automatic and self._relaxation_leads:
            yield self._advance(plain, schedule.FIRST_TURN_IN_THE_PLANE)
            yield self._by_relaxation(schedule.FIRST_TURN_OF_RELAXATION)

    def _later_rounds(self, work: float) -> Turns:
        """The forms race, and the dearer tactics join as the work grows."""
        method, z3_share = self.effort.method, schedule.FIRST_Z3_SHARE
        automatic = method != "boxes"
        for round_ in range(schedule.MOST_ROUNDS):
            work *= schedule.GROWTH_OF_A_TURN
            if automatic and (self._relaxation_leads or work >= schedule.WORK_BEFORE_RELAXATION):
                yield self._by_relaxation(work * (schedule.LEAD_OF_RELAXATION if self._relaxation_leads else 1))
            for form in ranked(self.forms):
                in_full = round_ < 1 or form is ranked(self.forms)[0]
                yield self._advance(form, work if in_full else work * schedule.SHARE_OF_A_TRAILING_FORM)
            yield self._falsify(2 + 2 * round_)
            if automatic and round_ >= 2:
                yield self._by_squares(work)
            leader = (ranked(self.forms) or self.forms)[0]
            yield self._confirmed(leader.suspects())
            if automatic and round_ < 3:
                yield self._around_equilibrium(leader, work)
            racing = not all(form.exhausted for form in self.forms)
            if automatic and (round_ >= 1 or not racing):
                yield self._by_reduction(work if racing else schedule.WORK_ON_A_GUESS)
            if automatic and self.spent >= schedule.WORK_BEFORE_SUMS_OF_SQUARES:
                yield self._by_sums_of_squares(schedule.gram_matrix_for(self.spent))
            stalled = not racing or not np.isfinite(leader.frontier.high - leader.frontier.low).all()
            if method in ("auto", "flow") and z3_share <= 1 and (stalled or self._z3_is_due(work, z3_share)):
                yield self._z3(z3_share := z3_share * 10 if racing else 1.0)
                z3_share *= 1 + (z3_share >= 1)
            if not racing and (self._relaxed is None or self._relaxed.exhausted):
                return

    @cached_property
    def _relaxation_leads(self) -> bool:
        return self.effort.method == "relaxation" or (relaxation.applies(self.ob) and has_a_layer(self.ob))

    def _by_relaxation(self, work: float) -> Proof | Counterexample | None:
        """On the form that cuts out an equilibrium once there is one, and until then on the plain form."""
        form = next((form for form in self.forms if form.hints.equilibrium), self.forms[0])
        if not relaxation.applies(form.ob):
            return None
        if self._relaxed is None or self._relaxed.form is not form:
            self._relaxed = Relaxation(form)
        found = self._advance(self._relaxed, work)
        if found or form.hints.equilibrium or self.effort.method == "relaxation":
            return found
        return self._around_equilibrium(form, schedule.FIRST_TURN, self._relaxed.tight_points())

    def _by_relaxation_alone(self) -> Turns:
        for round_ in range(schedule.MOST_ROUNDS):
            yield self._by_relaxation(schedule.FIRST_TURN_OF_RELAXATION * schedule.GROWTH_OF_A_TURN**round_)
            if self._relaxed is None or self._relaxed.exhausted:
                return

    def _by_parts(self) -> Turns:
        """Each conjunct from the fewest givens that do. This ends without a result only if one fails under them all."""
        splitter, parts = Splitter(self.ob), []
        proved: dict[Obligation, bool] = {}
        for show in g.conjuncts(self.ob.show):
            for givens in splitter.options(show):
                part = Part(givens)
                if (general := generalised(self.ob, show, givens)) not in proved:
                    axes = relative_axes(general)
                    result = yield from self._nested(in_axes(general, axes))
                    if isinstance(result, Counterexample):
                        yield self._confirmed(completions_of(self.ob, show, givens, axes, result.point))
                    proved[general] = isinstance(result, Proof)
                    part = Part(givens, axes, result if isinstance(result, Proof) else None)
                if proved[general]:
                    parts.append(part)
                    break
            else:
                return
        yield Proof("parts", parts=tuple(parts))

    def _nested(self, ob: Obligation) -> Generator[None, None, Proof | Counterexample | None]:
        """Decide another obligation in turns of this one."""
        attempt, work = Attempt(ob, replace(self.effort, stuck=[])), schedule.FIRST_TURN
        while attempt.result is None and not attempt.given_up:
            before, work = attempt.spent, work * schedule.GROWTH_OF_A_TURN
            attempt.decide(work)
            self.spent += attempt.spent - before
            if attempt.result is None:
                yield None
        return attempt.result

    def _advance(self, form: Boxes | Relaxation, work: float) -> Proof | Counterexample | None:
        before = form.spent
        found = self._confirmed(form.advance(work, self.effort))
        self.spent += form.spent - before + schedule.WORK_OF_A_TURN
        return found or form.proof

    def _by_squares(self, work: float) -> Proof | None:
        """Work on the first completion of the squares that is not yet known to give away too much."""
        while True:
            if self._smaller is None:
                if (completion := next(self._completions, None)) is None:
                    return None
                self._smaller = completion, Attempt(completion.smaller, self.effort, nested=True)
            completion, attempt = self._smaller
            before, result = attempt.spent, attempt.decide(work)
            self.spent += attempt.spent - before
            if result is None:
                return None
            self._smaller = None
            if isinstance(result, Proof):
                self._completions = iter(())
                return completion.proof_from(result)

    @cached_property
    def _reductions(self) -> list[tuple[Proof, list["Attempt"]]]:
        aside = replace(self.effort, stuck=[])
        return [(hints, [Attempt(case, aside) for case in cases]) for hints, cases in reductions(self.ob)]

    def _by_reduction(self, work: float) -> Proof | None:
        """Work on the obligations that factoring or a substitution leaves."""
        for hints, attempts in self._reductions:
            before = sum(attempt.spent for attempt in attempts)
            proofs = tuple(takewhile(lambda result: isinstance(result, Proof), (a.decide(work) for a in attempts)))
            self.spent += sum(attempt.spent for attempt in attempts) - before
            if len(proofs) == len(attempts):
                return replace(hints, cases=cast(tuple[Proof, ...], proofs))
        return None

    def _by_sums_of_squares(self, largest: int) -> Proof | None:
        from safeagent.prove.positivity import SumsOfSquares  # The solver takes a while to import.

        self._sums = self._sums or SumsOfSquares(self.ob)
        with one_blas_thread():
            return self._sums.attempt(largest)

    def _around_equilibrium(
        self, form: Boxes, work: float, points: np.ndarray | None = None
    ) -> Proof | Counterexample | None:
        """If the open boxes close in on a double zero of the gap, start a form that cuts it out."""
        if any(other.hints.equilibrium and other.hints.rewrites == form.hints.rewrites for other in self.forms):
            return None
        ob = (
            steps.with_rewrites(steps.with_axes(self.ob, form.hints.axes), form.hints.rewrites)
            if form.hints.rewrites or form.hints.axes is not None
            else self.ob
        )
        for near in (form.tight_points() if points is None else points)[:2] if ob.show.args else ():
            if (equilibrium := definite.equilibrium_at(ob, near)) is not None:
                hints = replace(form.hints, multipliers=(), equilibrium=equilibrium)
                self.forms.append(Boxes(steps.with_equilibrium(ob, equilibrium), hints, lean=schedule.OFF_CENTRE))
                return self._advance(self.forms[-1], 8 * work)
        return None

    @cached_property
    def _local(self) -> LocalSearch:
        return LocalSearch(self.ob, margin(self.ob.show))

    def _falsify(self, tries: int) -> Counterexample | None:
        local, before = self._local, self._local.work
        if self._relaxed and not self._relaxed.exhausted and before > schedule.SHARE_OF_THE_FALSIFIER * self.spent:
            return None
        points = np.vstack([form.original(form.sample(schedule.FALSIFIER_SAMPLES)) for form in self.forms])
        found = None
        for point in falsify(local, np.clip(points, local.low, local.high), tries) if points.size else ():
            budget.consult()
            if found := self._confirmed([point]):
                break
        self.spent += local.work - before
        return found

    def _z3_is_due(self, work: float, share: float) -> bool:
        """Whether boxes have had the work that comes before this share of z3's effort.

        z3 overruns its limit on large formulas, so those wait. The lead of relaxation does not put z3 off where that
        is exact, since it alone proves what has no margin.
        """
        if self._relaxed is not None and not uses([self.ob.statement], *_TRANSCENDENTAL):
            work = max(work, self._relaxed.spent)
        price = schedule.WORK_BEFORE_Z3 * len(g.order([self.ob.statement])) ** 2
        return work >= price * share / schedule.FIRST_Z3_SHARE

    def _z3(self, share: float) -> Proof | Counterexample | None:
        from safeagent.check.steps import smt

        answer = smt.decide(self.ob, int(smt.PROVING_EFFORT * min(share, 1.0)))
        self.spent += schedule.WORK_OF_Z3 * share
        return Proof("z3") if answer.holds else self._confirmed([answer.hint] if answer.hint else [])
