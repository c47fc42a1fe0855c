"""Confirm a certificate.

The functions in `rules/` turn the formulation into obligations of two sorts. Those that are pointwise, "for all values
in these ranges, this follows from that", are listed by `statements`, and discharged by `steps/pointwise.py`. What a
proof says of cells or of tubes is worked out again by a replay, which `kinds` names for each kind of proof.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.certificate import Certificate, TaskProof
from safeagent.check import remembered
from safeagent.check.blas import one_blas_thread
from safeagent.check.jobs import Job, Replay, labelled, require, run
from safeagent.check.kinds import Disturbances, kind_of
from safeagent.check.rules.program import bounded_noise
from safeagent.check.rules.unmeasured import chooses_by_measurement
from safeagent.check.statements import statements
from safeagent.check.steps import pointwise
from safeagent.check.steps.derivative import derivative
from safeagent.floating import ieee
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Checked:
    """`certificate` proves what it states. `trusted` names the steps that rest on z3's word."""

    certificate: Certificate
    trusted: tuple[str, ...]


@ieee()
def check_certificate(
    certificate: Certificate | str | Path,
    against: Formulation | None = None,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
    workers: int | None = None,
) -> Checked:
    """Derive every obligation from the certificate's formulation and confirm it, or raise InvalidCertificate.

    With `against`, the certificate must also be about that formulation. `jobs` (or `workers`) is a number of threads,
    by default one for each core. This never relies on an earlier check.
    """
    if not isinstance(certificate, Certificate):
        certificate = Certificate.load(certificate)
    if against is not None:
        certificate = _as_asked(certificate, against)
    return _check(certificate, True, jobs or workers, progress)


@ieee()
def confirmed_part(certificate: Certificate, jobs: int | None = None, executor: Executor | None = None) -> Certificate:
    """The certificate, less any rows that cannot be confirmed. Raises InvalidCertificate if it needs one of those."""
    return _check(certificate, False, jobs, None, executor).certificate


@ieee()
def require_checked(certificate: Certificate) -> None:
    """Raise InvalidCertificate unless the certificate is valid. Each is checked once, and remembered by its digest."""
    if not remembered.knows(certificate):
        check_certificate(certificate)
        remembered.store(certificate)


def _as_asked(certificate: Certificate, against: Formulation) -> Certificate:
    """The certificate, which must be about `against`. A proof by chance may show arrival with probability one."""
    core = certificate.formulation.core
    if core.by_chance and not against.core.by_chance:
        certificate = replace(
            certificate, formulation=certificate.formulation.replace(task={"property": core.promise.name})
        )
    certificate.require_about(against)
    return certificate


@np.errstate(all="ignore")
def _check(
    certificate: Certificate,
    strict: bool,
    threads: int | None,
    progress: Progress | None,
    executor: Executor | None = None,
) -> Checked:
    """A certificate is valid if its pointwise obligations are proved, and the replay of each of its proofs passes.

    Unless this is `strict`, a replay may strike out rows of a proof that holds without them.
    """
    core = certificate.formulation.lowered(derivative)
    work: list[tuple[str, Job]] = []
    trusted = []
    for label, ob, evidence in statements(core, certificate):
        with labelled(label):
            work += [(label, job) for job in pointwise.jobs_for(ob, evidence)]
        if evidence is not None and evidence.trusts_z3 and ob.show is not g.TRUE:
            trusted.append(f"z3: {label}")

    disturbances = bounded_noise(core, certificate.deviations)
    own, own_work = _replays(core, certificate.own, disturbances, strict)
    if own:  # These answer for require = "all", so the proof beside them need not.
        require(not any(proof.uses_lyapunov for proof in certificate.tasks), "the task is proved twice over")
        core = replace(core, tasks=tuple(replace(task, require="some") for task in core.tasks))
    tasks, tasks_work = _replays(core, certificate.tasks, disturbances, strict)
    with one_blas_thread(with_scipy=False):  # Any kind of proof that needs it has imported it by now.
        run([*work, *own_work, *tasks_work], threads, progress, executor)

    certificate = replace(certificate, tasks=_confirmed(tasks), own=_confirmed(own))
    require(chooses_by_measurement(certificate), "the choice of action depends on a state that is not measured")
    if certificate.tasks:  # Only these can steer anything.
        remembered.note(certificate)
    return Checked(certificate, tuple(trusted))


def _replays(
    core: Core, proofs: Sequence[TaskProof], disturbances: Disturbances, strict: bool
) -> tuple[list[Replay], list[tuple[str, Job]]]:
    """The replay of each proof, and all their jobs with a label each. `statements` has matched proofs to tasks."""
    replays, work = [], []
    for number, (task, proof) in enumerate(zip(core.tasks, proofs, strict=False), 1):
        with labelled(label := f"task {number}"):
            replays.append(replay := kind_of(proof).replay(core, task, proof, disturbances, strict))
            work += [(label, job) for job in replay.jobs()]
    return replays, work


def _confirmed(replays: Sequence[Replay]) -> tuple[Any, ...]:
    return tuple(replay.confirmed() for replay in replays)
