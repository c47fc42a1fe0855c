"""Confirm a certificate."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.check import jobs
from safeagent.check.rules.program import bounded_noise
from safeagent.check.rules.statements import statements
from safeagent.check.steps import cells, pointwise, table
from safeagent.check.steps.derivative import derivative
from safeagent.model import graph as g
from safeagent.model.formulation import Formulation
from safeagent.model.lowering import lower

_confirmed: set[bytes] = set()


@dataclass(frozen=True)
class Checked:
    """The certificate proves what it states. `trusted` names the steps that rest on z3's word."""

    trusted: tuple[str, ...]


@np.errstate(all="ignore")
def check_certificate(
    certificate: Certificate | str | Path,
    against: Formulation | None = None,
    *,
    workers: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Checked:
    """Derive every obligation from the certificate's formulation and confirm it, or raise InvalidCertificate.

    With `against`, the certificate must also be about that formulation. All cores are used unless `workers` says less.
    """
    if not isinstance(certificate, Certificate):
        certificate = Certificate.load(certificate)
    if against is not None:
        certificate.require_about(against)
    core, work, trusted = lower(certificate.formulation.document, derivative), [], []

    def add(label: str, steps: Iterator[jobs.Job]) -> None:
        try:
            work.extend([(label, job) for job in steps])
        except InvalidCertificate as error:
            raise InvalidCertificate(f"{label}: {error}") from None
        except (ValueError, LookupError, ArithmeticError) as error:
            raise InvalidCertificate(f"{label}: its evidence is malformed ({error}).") from None

    for label, ob, evidence in statements(core, certificate):
        add(label, pointwise.jobs_for(ob, evidence))
        if evidence is not None and evidence.trusts_z3 and ob.show is not g.TRUE:
            trusted.append(f"z3: {label}")
    disturbances = bounded_noise(core, certificate.deviations)
    if core.tasks and [proof.method for proof in certificate.tasks] == ["table"]:
        if certificate.own:
            own = replace(certificate, tasks=certificate.own, own=())
            trusted += [step for step in check_certificate(own, workers=workers).trusted if step not in trusted]
            core = replace(core, tasks=tuple(replace(task, require="some") for task in core.tasks))
        add("task", table.jobs_for(core, certificate.tasks[0], disturbances))
    else:
        methods = [proof.method for proof in certificate.tasks]
        jobs.require(len(methods) == len(core.tasks) and "table" not in methods, "the proofs do not match the task")
        for number, (task, proof) in enumerate(zip(core.tasks, certificate.tasks, strict=True), 1):
            add(f"task {number}, cells", cells.jobs_for(core, task, proof, disturbances))
    jobs.run(work, workers, progress)
    return Checked(tuple(trusted))


def require_checked(certificate: Certificate) -> None:
    """Raise InvalidCertificate unless the certificate is valid. Each is checked once, and remembered by its digest."""
    if (digest := hashlib.sha256(certificate.to_bytes()).digest()) not in _confirmed:
        check_certificate(certificate, workers=1)
        _confirmed.add(digest)
