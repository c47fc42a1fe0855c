"""Every pointwise obligation that a certificate must discharge, with the evidence it offers."""

from collections.abc import Iterator
from fractions import Fraction

from safeagent.certificate import CellProof, Certificate, Descent, InvalidCertificate, Proof, Ranks, TaskProof
from safeagent.check.jobs import require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.actions import rule
from safeagent.check.rules.chance import require_promise
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import bounded_noise
from safeagent.check.steps import table
from safeagent.check.steps.derivative import derivative
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task, Variable


def offered_by(core: Core, task: Task, level: Fraction | None, actions: tuple[int, ...]) -> Obligation:
    """Each state that needs an action is offered one of these."""
    some = g.any_of(*(core.actions[a].when for a in actions))
    return o.obligation((*core.states, *core.disturbances), [o.in_need(core, task, level)], some)


def _descent_lemmas(
    core: Core, task: Task, proof: Descent, disturbances: tuple[Variable, ...]
) -> dict[str, Obligation]:
    if task.goal is None:
        require(proof.delta is proof.floor is proof.top is None, "a task with no goal has no step bound")
    else:
        require(task.lyapunov and proof.floor is not None, "a task with a goal needs a Lyapunov function with a floor")
        require(proof.delta is not None and proof.delta >= task.min_drop, "delta is less than min_drop")
    if task.level is not None:
        stated = task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[1])
        require(proof.level == stated, "the level is not the stated one")
    elif task.lyapunov is None or not task.starts:
        require(proof.level is None, "this task has no level")
    found = o.side_conditions(core, task, proof.level, proof.floor, proof.top)
    for a in proof.ruled:
        require(0 <= a < len(core.actions), "a rule is about no action")
        parts = rule(core, task, core.actions[a], proof.level, proof.delta, disturbances, derivative)
        if parts is None:
            raise InvalidCertificate(f"no pointwise rule applies to {core.actions[a].name}.")
        found |= {f"action {a}: {name}": part for name, part in parts.items()}
    if "offered" in proof.lemmas:
        found["offered"] = offered_by(core, task, proof.level, proof.ruled)
    return found


def _task_lemmas(
    core: Core, proofs: tuple[TaskProof, ...], disturbances: tuple[Variable, ...]
) -> Iterator[tuple[str, Obligation, Proof | None]]:
    """A proof that uses the formulation's function is about one task. Any other kind stands alone, for all of them."""
    one_each = all(proof.uses_lyapunov for proof in proofs)
    require(
        len(proofs) == (len(core.tasks) if one_each else min(1, len(core.tasks))), "the proofs do not match the task"
    )
    for number, (task, proof) in enumerate(zip(core.tasks, proofs, strict=False), 1):
        if isinstance(proof, CellProof):  # Its step bound says nothing of the deadline.
            require(core.within is None or not core.promise.has_goal, "this kind of proof does not cover `within`")
        if isinstance(proof, Descent):
            lemmas = _descent_lemmas(core, task, proof, disturbances)
        elif isinstance(proof, Ranks):
            lemmas = table.start_conditions(core)
        else:
            raise InvalidCertificate("this kind of proof is not known.")
        for name, ob in lemmas.items():
            yield f"task {number}, {name}", ob, proof.lemmas.get(name)


def statements(core: Core, certificate: Certificate) -> Iterator[tuple[str, Obligation, Proof | None]]:
    """Each obligation, with a label for it and the evidence that is offered."""
    require(len(certificate.claims) == len(core.claims), "the proofs do not match the claims")
    for claim, evidence in zip(core.claims, certificate.claims, strict=True):
        yield claim.name, o.for_claim(core, claim), evidence
    require_promise(core, certificate)
    disturbances = bounded_noise(core, certificate.deviations)
    yield from _task_lemmas(core, certificate.tasks, disturbances)
    if certificate.own:
        yield from _task_lemmas(core, certificate.own, disturbances)
