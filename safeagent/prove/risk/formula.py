"""The constants that make the task's own Lyapunov function a supermartingale."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from safeagent.certificate import InvalidCertificate, Proof
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.risk.distributions import is_continuous, support
from safeagent.check.risk.formula import OneSample, anywhere, bounds_of, formula_lemmas, function_of, going
from safeagent.check.risk.taylor import MAX_ORDER
from safeagent.check.rules import obligations as o
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.noise import TruncatedNormal
from safeagent.prove.effort import Effort, OutOfWork
from safeagent.prove.extremes import decimal_above, upper_bound
from safeagent.prove.outcomes import Undecided
from safeagent.prove.pointwise import Attempt
from safeagent.prove.risk import drift, schedule


def _edges(noise: Variable, count: int, reach: Fraction) -> tuple[Fraction, ...]:
    """Bins of equal width. For a normal noise they cover its bulk, and two more at each end go out to `reach`."""
    if not is_continuous(noise):
        return ()
    (low, high), scale = support(noise, reach), noise.scale if isinstance(noise, TruncatedNormal) else noise.deviation
    first, last = (max(low, -schedule.BULK * scale), min(high, schedule.BULK * scale)) if scale else (low, high)
    bulk = {first + (last - first) * Fraction(k, count) for k in range(count + 1)}
    return tuple(sorted({low, (low + 3 * first) / 4, *bulk, (high + 3 * last) / 4, high}))


def _outlines(core: Core, action: int, reach: Fraction) -> Iterator[ExpectedDescent]:
    """Proofs without their constants: by exact moments, and then by bins."""
    zero = Fraction(0)
    outline = ExpectedDescent(
        risk=1.0, expected_steps=None, reach=reach, action=action, at_start=zero, ceiling=None, drift=zero
    )
    yield outline
    count = math.floor(schedule.JOINT_BINS ** (1 / max(1, sum(map(is_continuous, core.noises)))))
    yield replace(outline, edges=tuple(_edges(z, count, reach) for z in core.noises))


def _with_order(core: Core, proof: ExpectedDescent) -> ExpectedDescent:
    """The lowest order at which the remainder of a flow is small beside its travel."""
    for order in range(1, MAX_ORDER + 1):
        taylor = OneSample(core, proof := replace(proof, order=order)).taylor
        widths = [[v.box[1] - v.box[0] for v in part] for part in (taylor.errors, taylor.travels)]
        if all(error <= schedule.SMALL_REMAINDER * travel for error, travel in zip(*widths, strict=True)):
            break
    return proof


def _ceiling(core: Core, sample: OneSample, effort: Effort) -> Fraction | None:
    """A little less than the least L from which a wall may be met, or the stated level if that is lower."""
    task, ceilings, variables = core.tasks[0], [], (*anywhere(core), *sample.taylor.travels)
    if task.level is not None:
        ceilings.append(task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[0]))
    if walls := g.conjuncts(sample.walls()):
        depth = upper_bound([(variables, [g.negate(wall)]) for wall in walls], -function_of(core), effort, 4).value
        ceilings.append(Fraction(0) if depth is None else -depth * (1 - schedule.ROOM_BELOW_A_WALL))
    return min(ceilings, default=None)


def _completed(core: Core, proof: ExpectedDescent, effort: Effort) -> ExpectedDescent:
    """The other lemmas, and the bounds that follow."""
    risk, steps = bounds_of(core, proof)
    lemmas = dict(proof.lemmas)
    for name, ob in formula_lemmas(core, proof).items():
        if not isinstance(lemma := lemmas.get(name) or Attempt(ob, effort).decide(schedule.WORK_ON_A_LEMMA), Proof):
            raise Undecided(f'the condition "{name}" was not proved.')
        lemmas[name] = lemma
    return replace(proof, risk=risk, expected_steps=steps, lemmas=lemmas)


def _filled_in(core: Core, outline: ExpectedDescent, effort: Effort) -> ExpectedDescent:
    """A bonus is tried only if the proof fails without, since it raises both bounds."""
    sample = OneSample(core, proof := _with_order(core, outline))
    sample.rises(proof)  # It may be refused, and then the rest is not worth finding.
    starts = [(start.ranges, [start.condition, *going(core, None)]) for start in o.starts_of(core, core.tasks[0])]
    if (at_start := upper_bound(starts, function_of(core), effort, 4).value) is None:
        raise Undecided("it has no bound on the starts.")
    proof = replace(proof, at_start=max(at_start, Fraction(0)), ceiling=_ceiling(core, sample, effort))
    if proof.ceiling is not None and proof.ceiling <= proof.at_start:
        raise Undecided("it is not higher at each state that is unsafe or out of range than on the starts.")
    for share in schedule.BONUSES if proof.edges and core.promise.has_goal else (0,):
        proof = replace(proof, bonus=decimal_above(share * proof.at_start, schedule.DIGITS))
        with_drift = drift.by_any_tactic if proof.edges is None else drift.by_bins
        if (found := with_drift(core, proof, sample.rises(proof), effort)) is not None:
            return _completed(core, found, effort)
    raise Undecided("it was not shown to fall on average.")


def best_formula(core: Core, reach: Fraction, effort: Effort) -> ExpectedDescent:
    """The first proof within the task's risk, or else the one with the least. Raises Undecided if there is none."""
    assert core.risk is not None
    proofs, fault = [], 'that proof takes no `time`, and no require = "all" over several actions.'
    suits = core.clock is None and (core.tasks[0].require == "some" or len(core.actions) == 1)
    for action in range(len(core.actions) if suits else 0):
        for outline in _outlines(core, action, reach):
            try:
                proofs.append(proof := _filled_in(core, outline, effort.limited_to(schedule.WORK_ON_A_FORMULA)))
            except (InvalidCertificate, OutOfWork) as refusal:  # Bins may yet do.
                fault = str(refusal)
                continue
            except Undecided as failure:
                fault = failure.reason
            else:
                if proof.risk <= core.risk:
                    return proof
            break  # If the moments were exact, bins would do no better.
    if not proofs:
        raise Undecided(f"No risk follows from task.lyapunov: {fault}")
    return min(proofs, key=lambda each: each.risk)
