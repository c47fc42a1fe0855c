"""`verify`: every claim and every task of a formulation, brought to one verdict."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any, get_args

import numpy as np

from safeagent.certificate import Certificate, InvalidCertificate, Proof, TaskProof
from safeagent.check.checker import check_certificate
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Claim, Core
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import MILLISECOND, Effort, Method, Stopped, sharing
from safeagent.prove.outcomes import TIGHT, Refutation, Undecided
from safeagent.prove.pointwise import Attempt, Counterexample
from safeagent.prove.tasks import Findings, TaskProver, completed, is_empty
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict

TaskMethod = Callable[[Core, Effort, Findings], tuple[tuple[TaskProof, ...], Fraction | None]]

# The bounds on noise that are tried in turn, in deviations. Each smaller one is easier to prove, and less likely.
_DEVIATIONS = (Fraction(4), Fraction(1), *(Fraction(1, 8**k) for k in range(1, 8)))


def verify(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    memory: float = 2e9,
    check: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Verdict:
    """Prove the claims and the task of `formulation`, or refute one of them.

    Returns Proved with a certificate, Refuted with a confirmed state, or Unknown if `timeout` seconds, `memory`
    bytes or precision run out, or on Ctrl-C. Without a timeout it gives up after a fixed amount of work, a few
    minutes' worth. `jobs` is a number of threads, by default one for each core, or an executor of your own; the
    certificate does not depend on it. `method` forces one tactic. Raises ModelError if the question is empty.
    """
    with attempting(formulation, timeout, jobs, method, memory, progress) as effort:
        verdict = decide(formulation, effort)
        return checked(verdict) if check else verdict


def checked(verdict: Verdict) -> Verdict:
    """`verdict`, unless it is a proof that the checker cannot follow."""
    try:
        if isinstance(verdict, Proved):
            check_certificate(verdict.certificate)
    except InvalidCertificate as error:
        reason = f"A proof was found, but the checker could not follow it: {error}"
        return Unknown(formulation=verdict.formulation, seconds=verdict.seconds, reason=reason, advice=TIGHT)
    return verdict


@contextmanager
def attempting(
    formulation: Formulation, timeout: float | None, jobs: int | Executor | None, method: Method = "auto",
    memory: float = 2e9, progress: Callable[[float], None] | None = None,
) -> Iterator[Effort]:  # fmt: skip
    """The limits of one attempt, checked, and its threads."""
    if not isinstance(formulation, Formulation):
        raise ModelError(f"expected a Formulation, and got {type(formulation).__name__}. Use safeagent.load(path).")
    if method not in get_args(Method):
        raise ModelError(f"there is no method {method}. {suggest(str(method), get_args(Method))}")
    for name, value in {"timeout": timeout, "jobs": jobs, "memory": memory}.items():
        if isinstance(value, int | float) and not value > 0:
            raise ModelError(f"{name} must be positive.")
    with sharing(jobs) as (executor, workers), np.errstate(all="ignore"):
        deadline = None if timeout is None else time.monotonic() + timeout
        yield Effort(deadline, int(min(memory, 1e18)), method, progress or (lambda share: None), executor, workers)


def decide(formulation: Formulation, effort: Effort, tasks: TaskMethod | None = None) -> Verdict:
    """`verify`, within limits that are already set, and if given with another way to prove the tasks."""
    if formulation.core.candidates and tasks is None:
        return _best_candidate(formulation, effort)
    began, findings, core = time.perf_counter(), Findings(), formulation.core
    if tasks is None and core.tasks and core.tasks[0].goal is not None and core.tasks[0].lyapunov is None:
        raise ModelError("task: there is a goal but no Lyapunov function. Give one, or run `safeagent synthesize`.")

    def common() -> dict[str, Any]:
        return {"formulation": formulation, "seconds": time.perf_counter() - began, **vars(findings)}

    try:
        with _interruptible():
            return Proved(certificate=_certificate(formulation, effort, findings, tasks or _tasks), **common())
    except Refutation as found:
        values = {x.data[0]: value for x, value in completed(core.states, found.point).items()}
        return Refuted(
            counterexample=values, reason=found.reason, action=found.action, disturbances=found.disturbances, **common()
        )
    except Undecided as open_:
        return Unknown(reason=open_.reason, advice=open_.advice, undecided=open_.region, **common())
    except (Stopped, KeyboardInterrupt) as stop:
        region = effort.stuck[-1].undecided() if effort.stuck else None
        effort.stuck.clear()
        effort.deadline = effort.deadline if isinstance(stop, Stopped) else 0.0
        return Unknown(
            reason="Time ran out." if isinstance(stop, Stopped) else "Interrupted.",
            advice=TIGHT,
            undecided=region,
            **common(),
        )


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C, while a kernel is building its result, comes out of numba as the cause of a SystemError."""
    try:
        yield
    except SystemError as error:
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        raise (cause if isinstance(cause, KeyboardInterrupt) else error) from None


def _certificate(formulation: Formulation, effort: Effort, findings: Findings, prove: TaskMethod) -> Certificate:
    """Each part gets a short turn first, so that a hard one cannot hide an easy refutation of another."""
    core = formulation.core
    attempts = [(claim, Attempt(o.for_claim(core, claim), effort)) for claim in core.claims]
    for claim, attempt in attempts:
        _claim(core, claim, attempt, 200 * MILLISECOND)
    try:
        tasks, deviations = prove(core, effort, findings)
    except Undecided:
        for claim, attempt in attempts:
            _claim(core, claim, attempt, None)
        raise
    proofs = [_claim(core, claim, attempt, None) for claim, attempt in attempts]
    for (claim, attempt), proof in zip(attempts, proofs, strict=True):
        if proof is None:
            raise Undecided(f"The claim {claim.name!r} was not decided.", TIGHT, attempt.undecided())
        if not attempt.inhabited and is_empty(
            o.Obligation((*core.states, *bounded_noise(core, None)), claim.given, g.FALSE), effort
        ):
            raise ModelError(f"claims.{claim.name}.given: no state in range satisfies it, so the claim says nothing.")
    return Certificate(formulation, tuple(proof for proof in proofs if proof), tasks, deviations)


def _claim(core: Core, claim: Claim, attempt: Attempt, work: float | None) -> Proof | None:
    result = attempt.decide(work)
    if not isinstance(result, Counterexample):
        return result
    point = completed((*core.states, *bounded_noise(core, None)), result.point)
    broken = any(exact.holds(part, point) is False for part in g.conjuncts(claim.defined))
    action = claim.action or (core.actions[0].name if core.actions and not core.inputs else None)
    raise Refutation(point, f"The claim {claim.name!r} is {'undefined' if broken else 'false'} there.", action)


def _tasks(core: Core, effort: Effort, findings: Findings) -> tuple[tuple[TaskProof, ...], Fraction | None]:
    provers = [TaskProver(core, task, effort, findings) for task in core.tasks]
    options: list[Fraction | None] = [None]
    if core.noises and provers:
        gaussian = any(noise.deviation for noise in core.noises)
        options = [*_DEVIATIONS] if gaussian else [None, Fraction(1, 2), *_DEVIATIONS[2:]]
    for deviations in options:
        patience = effort.patience if deviations is options[-1] else 20_000 * MILLISECOND
        try:
            return tuple(prover.prove(bounded_noise(core, deviations), patience) for prover in provers), deviations
        except Undecided:
            effort.stuck.clear()
            if deviations is options[-1]:
                raise
    raise AssertionError("the last option returns or raises")


def _best_candidate(formulation: Formulation, effort: Effort) -> Verdict:
    """A verdict for each candidate. The task is proved if one is, and refuted if all are."""
    began, names, verdicts = time.perf_counter(), list(formulation.core.candidates), {}
    for done, name in enumerate(names):
        left = effort.seconds_left()
        share = replace(
            effort, deadline=None if left is None else time.monotonic() + left / (len(names) - done), stuck=[]
        )
        verdicts[name] = decide(formulation.candidate(name), share)
        effort.deadline = 0.0 if share.deadline == 0.0 else effort.deadline  # Ctrl-C ends them all.

    def merit(verdict: Verdict) -> tuple[int, float]:
        steps = verdict.step_bound if isinstance(verdict, Proved) else None
        return ("proved", "unknown", "refuted").index(verdict.status), float("inf") if steps is None else steps

    return replace(min(verdicts.values(), key=merit), candidates=verdicts, seconds=time.perf_counter() - began)
