"""The constants that make the task's own Lyapunov function a supermartingale."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from safeagent.certificate import InvalidCertificate, Proof
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.risk.formula import anywhere, bounds_of, formula_lemmas, function_of, going, rise
from safeagent.check.rules import obligations as o
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.prove.effort import Effort, OutOfWork
from safeagent.prove.extremes import upper_bound
from safeagent.prove.pointwise import Attempt
from safeagent.prove.risk import schedule


def _ceiling(core: Core, effort: Effort) -> Fraction | None:
    """A little less than the least L where the state is unsafe, or the stated level if that is lower."""
    task, ceilings = core.tasks[0], []
    if task.level is not None:
        ceilings.append(task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[0]))
    if walls := g.conjuncts(g.all_of(task.safe, core.in_range)):
        depth = upper_bound([(anywhere(core), [g.negate(wall)]) for wall in walls], -function_of(core), effort, 4).value
        ceilings.append(Fraction(0) if depth is None else -depth * (1 - schedule.ROOM_BELOW_A_WALL))
    return min(ceilings, default=None)


def _for_action(core: Core, action: int, reach: Fraction, effort: Effort) -> ExpectedDescent | None:
    L, ceiling = function_of(core), _ceiling(core, effort)
    given, change = going(core), rise(core, core.actions[action])
    starts = [(start.ranges, [start.condition, *given]) for start in o.starts_of(core, core.tasks[0])]
    at_start = upper_bound(starts, L, effort, 4).value
    variables = (*core.states, *core.disturbances)
    drift, seen = upper_bound([(variables, given)], change, effort, 3)
    if seen is not None:  # Boxes bound little on an infinite range, where algebra may confirm what was seen.
        guess = seen + abs(seen) * schedule.ROOM_ABOVE_A_DRIFT
        if drift is None or guess < drift:
            attempt = Attempt(o.obligation(variables, given, g.le(change, guess)), effort)
            drift = guess if isinstance(attempt.decide(schedule.WORK_ON_A_LEMMA), Proof) else drift
    if at_start is None or drift is None:
        return None
    proof = ExpectedDescent(
        risk=1.0,
        expected_steps=None,
        reach=reach,
        action=action,
        at_start=max(at_start, Fraction(0)),
        ceiling=ceiling,
        drift=drift,
    )
    risk, steps = bounds_of(core, proof)
    lemmas = {}
    for name, ob in formula_lemmas(core, proof).items():
        if not isinstance(lemma := Attempt(ob, effort).decide(schedule.WORK_ON_A_LEMMA), Proof):
            return None
        lemmas[name] = lemma
    return replace(proof, risk=risk, expected_steps=steps, lemmas=lemmas)


def best_formula(core: Core, reach: Fraction, effort: Effort) -> ExpectedDescent | None:
    """The proof with the least risk that was found, whether or not the task allows that much."""
    proofs = []
    if core.clock is None and (core.tasks[0].require == "some" or len(core.actions) == 1):
        for action in range(len(core.actions)):
            with suppress(InvalidCertificate, OutOfWork):
                proofs.append(_for_action(core, action, reach, effort.limited_to(schedule.WORK_ON_A_FORMULA)))
    return min(filter(None, proofs), key=lambda proof: proof.risk, default=None)
