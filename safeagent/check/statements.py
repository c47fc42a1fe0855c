"""Every pointwise obligation that a certificate must discharge, with the evidence it offers."""

from collections.abc import Iterator

from safeagent.certificate import CellProof, Certificate, Proof, Ranks, TaskProof
from safeagent.check.jobs import require
from safeagent.check.kinds import kind_of
from safeagent.check.rules import obligations as o
from safeagent.check.rules.any_noise import any_noise_lemmas
from safeagent.check.rules.chance import require_promise
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import bounded_noise
from safeagent.model.core import Core, Variable


def _task_lemmas(
    core: Core, proofs: tuple[TaskProof, ...], disturbances: tuple[Variable, ...]
) -> Iterator[tuple[str, Obligation, Proof | None]]:
    """A proof that uses the formulation's function is about one task. Any other kind stands alone, for all of them."""
    one_each = all(proof.uses_lyapunov for proof in proofs)
    require(
        len(proofs) == (len(core.tasks) if one_each else min(1, len(core.tasks))), "the proofs do not match the task"
    )
    for number, (task, proof) in enumerate(zip(core.tasks, proofs, strict=False), 1):
        if isinstance(proof, CellProof) and core.within is not None and core.promise.has_goal:
            counts = isinstance(proof, Ranks) and not core.noises and core.clock is None
            require(counts, "this kind of proof does not cover `within`")
            in_time = proof.top is not None and proof.top <= core.within // core.duration
            require(in_time, "the table takes longer than `within`")
        for name, ob in kind_of(proof).lemmas(core, task, proof, disturbances).items():
            yield f"task {number}, {name}", ob, proof.lemmas.get(name)


def statements(core: Core, certificate: Certificate) -> Iterator[tuple[str, Obligation, Proof | None]]:
    """Each obligation, with a label for it and the evidence that is offered."""
    require(len(certificate.claims) == len(core.claims), "the proofs do not match the claims")
    require(core.actions or not core.tasks, "the task has no action to set the inputs")
    for claim, evidence in zip(core.claims, certificate.claims, strict=True):
        yield claim.name, o.for_claim(core, claim), evidence
    require(certificate.deviations is None or core.noises, "there is a bound on the noise, but no noise")
    require_promise(core, certificate)
    if certificate.deviations is not None and certificate.tasks and not core.by_chance:
        for name, ob in (any_noise_lemmas(core) or {}).items():
            yield name, ob, certificate.tasks[0].lemmas.get(name)
    disturbances = bounded_noise(core, certificate.deviations)
    yield from _task_lemmas(core, certificate.tasks, disturbances)
    if certificate.own:
        yield from _task_lemmas(core, certificate.own, disturbances)
