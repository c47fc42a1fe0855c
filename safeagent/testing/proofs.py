"""A proof as a test, with floors under what it must deliver."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import safeagent
from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.check.checker import check_certificate
from safeagent.loading import load, read_constants
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.prove.verdict import Proved, Verdict

__all__ = ["assert_proved"]


class ProofFailure(AssertionError):
    """There is no proof, or it falls short of a floor. `verdict` is what the prover said."""

    def __init__(self, message: str, verdict: Verdict | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict


def assert_proved(
    formulation: Formulation | str | Path,
    define: Mapping[Any, Any] | str | Path | None = None,
    *,
    min_delta: float | None = None,
    min_level: float | None = None,
    min_region: float | None = None,
    max_steps: int | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    certificate: Certificate | str | Path | None = None,
    cache: str | Path | None = None,
) -> Proved:
    """Assert that the formulation is proved, and that the checker agrees. "Refuted" and "unknown" both fail.

        define       constants to override: a mapping, or the path of a TOML file
        min_delta    the least drop in L for an action. If the prover reports less, it is asked for just this much
        min_level    the least level of L that bounds the certified region
        min_region   the least share of the declared ranges that is certified, estimated to about 1 % of itself
        max_steps    the highest bound on the number of actions to the goal
        jobs         how many cores prove and check at once
        certificate  confirm this one, which must be about the formulation, and prove nothing anew
        cache        a file that keeps the proof. It is used only if it is about the formulation and passes the checker

    A goal with no Lyapunov function is passed to `synthesize`.
    """
    __tracebackhide__ = True
    floors = {"min_delta": min_delta, "min_level": min_level, "min_region": min_region, "max_steps": max_steps}
    for name, value in floors.items():
        if value is not None and not (math.isfinite(value) and (name != "min_region" or 0 <= value <= 1)):
            raise ModelError(f"{name}={value}: give a finite number{', from 0 to 1' * (name == 'min_region')}.")
    if not isinstance(formulation, Formulation):
        formulation = load(formulation, define)
    elif define is not None:
        formulation = formulation.define(read_constants(define) if isinstance(define, str | Path) else define)
    goal = formulation.core.tasks[0].goal if formulation.core.tasks else None
    if goal is None and (min_delta is not None or max_steps is not None):
        raise ModelError("min_delta and max_steps need a task with a goal. Leave them out.")

    if certificate is None:
        verdict = _proved(formulation, timeout, jobs, cache)
    else:
        try:
            verdict = _confirmed(certificate, formulation, jobs)
        except InvalidCertificate as error:
            raise ProofFailure(f"The certificate does not prove {formulation.name!r}: {error}") from None
    if min_delta is not None and certificate is None and _below(verdict.certificate.delta, min_delta):
        # The prover settles for about half of the true drop, unless it is told what is needed.
        stricter = formulation.replace(task={"min_drop": min_delta})
        preface = f"δ = {verdict.delta:.4g} is proved, but not min_delta = {min_delta:g}.\n"
        verdict = _proved(stricter, timeout, jobs, cache and f"{cache}.delta", preface)
    if faults := _shortfalls(verdict, min_delta, min_level, min_region, max_steps):
        raise ProofFailure(f"{formulation.name!r} is proved, but {'; and '.join(faults)}.", verdict)
    return verdict


def _confirmed(certificate: Certificate | str | Path, formulation: Formulation, jobs: int | None) -> Proved:
    certificate = certificate if isinstance(certificate, Certificate) else Certificate.load(certificate)
    check_certificate(certificate, formulation, jobs=jobs)
    return Proved(formulation=formulation, certificate=certificate)


def _proved(
    formulation: Formulation, timeout: float | None, jobs: int | None, cache: str | Path | None, preface: str = ""
) -> Proved:
    __tracebackhide__ = True
    if cache is not None:
        with suppress(ModelError, InvalidCertificate):  # Missing, stale, damaged or false: prove it again.
            return _confirmed(cache, formulation, jobs)
    task = next(iter(formulation.core.tasks), None)
    lacking = task is not None and task.goal is not None and task.lyapunov is None
    verdict = (safeagent.synthesize if lacking else safeagent.verify)(formulation, timeout, jobs=jobs)
    if not isinstance(verdict, Proved):
        raise ProofFailure(f"{preface}{verdict}", verdict)
    if cache is not None:
        with suppress(ModelError):  # A folder that cannot be written only costs time.
            verdict.certificate.save(cache)
    return verdict


def _below(value: Fraction | None, floor: float) -> bool:
    return value is not None and value < Fraction(str(floor))


def _shortfalls(
    verdict: Proved, min_delta: float | None, min_level: float | None, min_region: float | None, max_steps: int | None
) -> list[str]:
    certificate, faults = verdict.certificate, []
    if min_delta is not None and certificate.delta is None:
        raise ModelError("this proof has no least drop δ for min_delta to bound. Leave it out.")
    if min_delta is not None and _below(certificate.delta, min_delta):
        faults.append(f"δ = {verdict.delta:.4g} is below min_delta = {min_delta:g}")
    if min_level is not None:
        by_formula = certificate.tasks and (certificate.level is not None or certificate.tasks[0].uses_lyapunov)
        if not by_formula or certificate.formulation.core.tasks[0].lyapunov is None:
            raise ModelError("min_level needs a proof by a formula for the Lyapunov function. Use min_region.")
        if _below(certificate.level, min_level):
            faults.append(f"its level {float(certificate.level or 0):.7g} is below min_level = {min_level:g}")
    if min_region is not None:
        from safeagent.regions import regions_of

        if (share := regions_of(certificate).share()) < min_region:
            faults.append(f"it certifies about {share:.3g} of the ranges, below min_region = {min_region:g}")
    if max_steps is not None and verdict.step_bound is None:
        faults.append(f"it has no sure bound on the number of actions, and max_steps = {max_steps}")
    elif max_steps is not None and (verdict.step_bound or 0) > max_steps:
        faults.append(f"its bound of {verdict.step_bound} actions is above max_steps = {max_steps}")
    return faults
