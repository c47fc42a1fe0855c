"""Confirm a certificate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from safeagent.certificate import Certificate, Descent, InvalidCertificate, Ranks, TaskProof
from safeagent.check import remembered
from safeagent.check.jobs import Job, Replay, require, run
from safeagent.check.rules.program import bounded_noise
from safeagent.check.rules.statements import statements
from safeagent.check.steps import pointwise
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.descent import DescentReplay
from safeagent.check.steps.ranks import RanksReplay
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
def confirmed_part(certificate: Certificate, jobs: int | None = None) -> Certificate:
    """The certificate, less any rows that cannot be confirmed. Raises InvalidCertificate if it needs one of those."""
    return _check(certificate, False, jobs, None).certificate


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
def _check(certificate: Certificate, strict: bool, threads: int | None, progress: Progress | None) -> Checked:
    core = certificate.formulation.lowered(derivative)
    work: list[tuple[str, Job]] = []
    trusted = []
    for label, ob, evidence in statements(core, certificate):
        with _labelled(label):
            work += [(label, job) for job in pointwise.jobs_for(ob, evidence)]
        if evidence is not None and evidence.trusts_z3 and ob.show is not g.TRUE:
            trusted.append(f"z3: {label}")

    own: list[Replay] = []
    if certificate.own:  # These answer for require = "all", so the proof beside them need not.
        require(not any(proof.uses_lyapunov for proof in certificate.tasks), "the task is proved twice over")
        own = _replays(core, certificate.own, certificate, strict, work)
        core = replace(core, tasks=tuple(replace(task, require="some") for task in core.tasks))
    replays = _replays(core, certificate.tasks, certificate, strict, work)
    run(work, threads, progress)

    if any(replay.struck.any() for replay in (*replays, *own)):
        tasks, owns = (tuple(replay.confirmed() for replay in part) for part in (replays, own))
        certificate = replace(certificate, tasks=tasks, own=owns)  # type: ignore[arg-type]
    if certificate.tasks:  # Only these can steer anything.
        remembered.note(certificate)
    return Checked(certificate, tuple(trusted))


def _replays(
    core: Core, proofs: tuple[TaskProof, ...], certificate: Certificate, strict: bool, work: list[tuple[str, Job]]
) -> list[Replay]:
    """The replay of each proof, by its kind. Their jobs are added to `work`."""
    disturbances = bounded_noise(core, certificate.deviations)
    replays: list[Replay] = []
    for number, (task, proof) in enumerate(zip(core.tasks, proofs, strict=False), 1):
        with _labelled(label := f"task {number}, cells"):
            replay: Replay
            if isinstance(proof, Descent):
                replay = DescentReplay(core, task, proof, disturbances, strict)
            elif isinstance(proof, Ranks):
                replay = RanksReplay(core, proof, disturbances, strict)
            else:
                raise InvalidCertificate("this kind of proof is not known.")
            work += [(label, job) for job in replay.jobs()]
        replays.append(replay)
    return replays


@contextmanager
def _labelled(label: str) -> Iterator[None]:
    try:
        yield
    except InvalidCertificate as error:
        raise InvalidCertificate(f"{label}: {error}") from None
    except (ValueError, LookupError, ArithmeticError) as error:
        raise InvalidCertificate(f"{label}: its evidence is malformed ({error}).") from None
