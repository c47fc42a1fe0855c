"""Tasks under noise: proved for all of it, or for small noise where check/rules/chance.py says that this is enough."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from safeagent.certificate import Descent, Proof, TaskProof
from safeagent.check.rules import chance
from safeagent.check.rules.any_noise import any_noise_lemmas
from safeagent.check.rules.program import bounded_noise, can_integrate
from safeagent.model.core import Core
from safeagent.prove import schedule, wording
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.pointwise import Attempt
from safeagent.prove.tasks import Findings, TaskProver


def is_gaussian(core: Core) -> bool:
    return any(noise.deviation for noise in core.noises)


def bounds_to_try(core: Core, smaller: Sequence[Fraction], lemmas: Collection[str] = ()) -> Iterator[Fraction | None]:
    """None for all the noise, and then those of the `smaller` bounds, in deviations, that would prove the task."""
    if not (core.by_chance and is_gaussian(core)):
        yield None
    if core.noises and chance.small_noise_may_suffice(core, lemmas):
        yield from smaller


def not_sure(core: Core, cause: Undecided) -> Undecided:
    """`cause`, for a task with noise that was proved neither for all of it nor with probability one."""
    if not core.noises or core.by_chance:
        return cause
    return Undecided(
        f"{cause.reason} Under noise, a task is proved only if it is sure, or arrives safely with probability one.",
        f"State the chance of failure that you accept, as task.risk. For what one action does with some probability, "
        f'ask for property = "{core.promise.name}_by_chance".',
        cause.region,
    )


def require_enough(core: Core, proofs: Sequence[TaskProof], deviations: Fraction | None) -> None:
    if not chance.proves_what_is_asked(core, proofs, deviations):
        raise not_sure(core, Undecided("It holds for small noise, but L is unbounded, so large noise may undo that."))


def _withstanding(core: Core, effort: Effort) -> dict[str, Proof]:
    """The lemmas that no noise leaves the safe states, up to the first that is not soon proved."""
    lemmas = {}
    for name, ob in ((any_noise_lemmas(core) if core.promise.has_goal else None) or {}).items():
        if not isinstance(found := Attempt(ob, effort).decide(schedule.WORK_PER_BOUND), Proof):
            break
        lemmas[name] = found
    return lemmas


def prove_tasks(core: Core, effort: Effort, findings: Findings) -> tuple[tuple[Descent, ...], Fraction | None]:
    """The proofs, and the bound on the noise for which they hold. Raises Refutation or Undecided."""
    if not core.tasks:
        return (), None
    lemmas = _withstanding(core, effort) if core.noises and not core.by_chance else {}
    if core.noises and not chance.small_noise_may_suffice(core, lemmas):
        return _for_all_noise(core, effort, findings), None
    provers = [TaskProver(core, task, effort, findings) for task in core.tasks]
    smaller = schedule.GAUSSIAN_BOUNDS if is_gaussian(core) else schedule.UNIFORM_BOUNDS
    *hopeful, last = bounds_to_try(core, smaller, lemmas)

    def attempt(deviations: Fraction | None, work: float) -> tuple[tuple[Descent, ...], Fraction | None]:
        first, *rest = (prover.prove(bounded_noise(core, deviations), work) for prover in provers)
        return (replace(first, lemmas=first.lemmas | lemmas) if deviations else first, *rest), deviations

    for deviations in hopeful:
        with suppress(Undecided):
            found = attempt(deviations, min(schedule.WORK_PER_NOISE_BOUND, effort.patience))
            break
        effort.stuck.clear()
    else:
        found = attempt(last, effort.patience)
    require_enough(core, *found)
    return found


def _for_all_noise(core: Core, effort: Effort, findings: Findings) -> tuple[Descent, ...]:
    """The noise counts as a disturbance. A draw that only undoes progress refutes nothing, as later ones may help."""
    disturbed = replace(core, disturbances=bounded_noise(core, None), noises=())
    provers = [TaskProver(disturbed, task, effort, findings) for task in core.tasks]
    for prover in provers if can_integrate(core) else ():
        for deviations in schedule.REFUTING_BOUNDS if is_gaussian(core) else (None,):
            prover.refute_safety(bounded_noise(core, deviations))
    proofs = []
    for prover in provers:
        try:
            proofs.append(prover.prove(disturbed.disturbances, effort.patience))
        except Refutation as found:
            if prover.task.goal is None or all(defeat.inadmissible for defeat in found.defeats):
                raise
            where = wording.point({x.data[0]: value for x, value in found.point.items()})
            raise not_sure(core, Undecided(f"At {where}, L does not fall as it must.")) from None
        except Undecided as cause:
            raise not_sure(core, cause) from None
    return tuple(proofs)
