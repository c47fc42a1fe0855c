"""`verify`: every claim and every task of a formulation, brought to one verdict."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate, InvalidCertificate, Proof
from safeagent.check.blas import one_blas_thread
from safeagent.check.checker import confirmed_part
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise
from safeagent.check.rules.unmeasured import chooses_by_measurement
from safeagent.compiling.first_run import ahead
from safeagent.floating import ieee
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Claim, Core, Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.prove import diagnosis, noise, schedule
from safeagent.prove.effort import Effort, Method, OutOfWork, sharing
from safeagent.prove.emptiness import is_empty
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.pointwise import Attempt, Counterexample, completed
from safeagent.prove.rehearsals import rehearsal_for
from safeagent.prove.tasks import Findings
from safeagent.prove.verdict import INTERRUPT, Proved, Refuted, Unknown, Verdict

# A way to prove the tasks. Its certificate lacks the claims. It raises Refutation or Undecided.
TaskMethod = Callable[[Formulation, Effort, Findings], Certificate]


def verify(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    memory: float = schedule.MEMORY,
    check: bool = True,
    progress: Callable[[float], None] | None = None,
    share: float = 0,
) -> Verdict:
    """Prove the claims and the task of `formulation`, or refute one of them.

    Returns Proved with a certificate that the checker has confirmed, unless `check` is false; Refuted with a confirmed
    state; or Unknown if `timeout` seconds, `memory` bytes or precision run out, or on Ctrl-C. Both limits cover the
    check. Without a timeout it gives up after a fixed amount of work, a few minutes' worth. `jobs` is a number of
    threads, by default one for each core, or an executor of your own; the certificate does not depend on it. `method`
    forces one tactic. Raises ModelError if the question is empty.

    With `share`, a verdict that is no proof comes with one for as many of the starts as can be found, or until that
    share is reached. The timeout is then 100 seconds by default.
    """
    as_stated = isinstance(share, Real) and share == 0
    with attempting(formulation, timeout, jobs, method, memory, check, progress, as_stated) as effort:
        if as_stated:
            return decide(formulation, effort)
        from safeagent.prove.share.choice import verify_share  # Tubes take a while to import.

        return verify_share(formulation, share, effort, partial(decide, effort=effort))


def require_limits(timeout: Any, jobs: Any, memory: Any) -> None:
    if not (timeout is None or (isinstance(timeout, Real) and float(timeout) > 0)):
        raise ModelError(f"timeout={timeout!r:.40}: it must be positive, and a number of seconds.")
    if not (jobs is None or hasattr(jobs, "submit") or (isinstance(jobs, Integral) and int(jobs) > 0)):
        raise ModelError(f"jobs={jobs!r:.40}: it must be positive and whole, or an executor.")
    if not (isinstance(memory, Real) and float(memory) > 0):
        raise ModelError(f"memory={memory!r:.40}: it must be positive, and a number.")


def require_actions(core: Core) -> None:
    if core.tasks and not core.actions:
        raise ModelError(
            "actions: this system has inputs, so it needs at least one action that sets them. "
            "Add one, or run `safeagent synthesize`, which designs the laws."
        )


@contextmanager
def attempting(
    formulation: Formulation, timeout: float | None, jobs: int | Executor | None, method: Method, memory: float,
    check: bool, progress: Callable[[float], None] | None, as_stated: bool = False,
) -> Iterator[Effort]:  # fmt: skip
    """The budget of one attempt, and its threads. `as_stated`: nothing is searched for but the proof itself."""
    if not isinstance(formulation, Formulation):
        raise ModelError(f"expected a Formulation, and got {type(formulation).__name__}. Use safeagent.load(path).")
    if method not in get_args(Method):
        raise ModelError(f"there is no method {method}. {suggest(str(method), get_args(Method))}")
    require_limits(timeout, jobs, memory)
    by_lyapunov = as_stated and formulation.core.within is None and formulation.core.risk is None
    # The budget ends first, which stops the threads' work before they are waited for.
    with (
        ieee(),
        np.errstate(all="ignore"),
        one_blas_thread(with_scipy=not by_lyapunov),  # There, the few steps that call scipy see to it themselves.
        sharing(jobs) as (executor, width),
        budget.limited(timeout, memory),
        ahead(rehearsal_for(formulation.core)) if width > 1 else nullcontext(),
    ):
        yield Effort(int(min(memory, sys.maxsize)), method, progress or (lambda share: None), executor, width, check)


def decide(formulation: Formulation, effort: Effort, tasks: TaskMethod | None = None) -> Verdict:
    """`verify`, within a budget that is already set, and if given with another way to prove the tasks."""
    if tasks is None:
        require_actions(formulation.core)
    if formulation.core.candidates and tasks is None:
        return _best_candidate(formulation, effort)
    began, findings, core = time.perf_counter(), Findings(), formulation.core
    certificate: Certificate | None = None

    def common() -> dict[str, Any]:
        return {"formulation": formulation, "seconds": time.perf_counter() - began, **vars(findings)}

    try:
        with _interruptible():
            certificate = _certificate(formulation, effort, findings, tasks or _by_its_own_function)
            certificate = _confirmed(certificate, effort) if effort.check else certificate
        return Proved(certificate=certificate, checked=effort.check, **common())
    except Refutation as found:
        values = {x.data[0]: value for x, value in completed(core.states, found.point).items()}
        details = {name: getattr(found, name) for name in ("fault", "action", "disturbances", "run")}
        with budget.lifted():
            reason = diagnosis.sentences(found.reason, diagnosis.what_is_undefined(formulation, found, values))
        return Refuted(counterexample=values, reason=reason, **details, **common())
    except Undecided as open_:
        advice = open_.advice or diagnosis.if_tight(core)
        return Unknown(reason=open_.reason, advice=advice, undecided=open_.region, **common())
    except (budget.OutOfBudget, KeyboardInterrupt) as stop:
        exhausted = isinstance(stop, budget.OutOfBudget)
        cause, reason = getattr(stop, "resource", INTERRUPT), str(stop) if exhausted else "Interrupted."
        with budget.lifted():
            region = effort.stuck[-1].undecided() if effort.stuck and certificate is None else None
        effort.stuck.clear()
    if certificate is not None:
        advice = "Allow more with --timeout or --memory."
        reason = f"{reason} A proof was found, but it was not checked to the end."
    else:
        advice = diagnosis.sentences(diagnosis.if_tight(core), "Allow more with --memory." * (cause == "memory"))
    return Unknown(reason=reason, advice=advice, undecided=region, stopped=cause, **common())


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


def _confirmed(certificate: Certificate, effort: Effort) -> Certificate:
    try:
        return confirmed_part(certificate, effort.jobs, effort.executor)
    except InvalidCertificate as error:
        raise Undecided(f"A proof was found, but the checker could not follow it: {error}") from None


def _by_its_own_function(formulation: Formulation, effort: Effort, findings: Findings) -> Certificate:
    core = formulation.core
    if core.risk is not None:
        from safeagent.prove.risk.choice import prove_risk  # It takes a while to import.

        return prove_risk(formulation, effort, findings)
    if core.within is not None:
        return over_a_finite_time(formulation, effort, findings)
    if core.tasks and core.tasks[0].goal is not None and core.tasks[0].lyapunov is None:
        raise ModelError("task: there is a goal but no Lyapunov function. Give one, or run `safeagent synthesize`.")
    return Certificate(formulation, (), *noise.prove_tasks(core, effort, findings))


def over_a_finite_time(formulation: Formulation, effort: Effort, findings: Findings) -> Certificate:
    """A tube, unless a stated level set is kept for ever. If that set is left, it may be only after `within`."""
    from safeagent.prove.tube.horizon import prove_horizon  # scipy takes a while to import.

    core = formulation.core
    if not core.promise.has_goal and core.tasks[0].level is not None and not core.noises:
        hopeful = effort.limited_to(schedule.WORK_ON_A_SET_FOR_EVER)
        with suppress(Refutation, Undecided, OutOfWork):
            return Certificate(formulation, (), *noise.prove_tasks(core, hopeful, findings))
    return Certificate(formulation, (), (prove_horizon(core),))


def _certificate(formulation: Formulation, effort: Effort, findings: Findings, prove: TaskMethod) -> Certificate:
    """Each part gets a short turn first, so that a hard one cannot hide an easy refutation of another."""
    core = formulation.core
    attempts = [(claim, Attempt(o.for_claim(core, claim), effort)) for claim in core.claims]
    for claim, attempt in attempts:
        _claim(core, claim, attempt, schedule.FIRST_TURN_OF_A_CLAIM)
    try:
        certificate = prove(formulation, effort, findings)
        _require_a_choice(certificate)
    except Undecided:
        for claim, attempt in attempts:
            _claim(core, claim, attempt, None)
        raise
    proofs = [_claim(core, claim, attempt, None) for claim, attempt in attempts]
    for (claim, attempt), proof in zip(attempts, proofs, strict=True):
        if proof is None:
            raise Undecided(f"The claim {claim.name!r} was not decided.", region=attempt.undecided())
        if not attempt.inhabited and is_empty(o.Obligation(_ranged_over(core, claim), claim.given, g.FALSE), effort):
            raise ModelError(f"claims.{claim.name}.given: no state in range satisfies it, so the claim says nothing.")
    return replace(certificate, claims=tuple(proof for proof in proofs if proof))


def _require_a_choice(certificate: Certificate) -> None:
    if not chooses_by_measurement(certificate):
        hidden = ", ".join(x.name for x in certificate.formulation.core.states if x.hidden)
        raise Undecided(
            f"Each certified state has an action, but to choose it may need what is not measured: {hidden}.",
            'Say with `when` where each action is to be used, and set require = "all". Or keep only one action.',
        )


def _ranged_over(core: Core, claim: Claim) -> tuple[Variable, ...]:
    return (*core.states, *bounded_noise(core, None), *claim.variables)


def _claim(core: Core, claim: Claim, attempt: Attempt, work: float | None) -> Proof | None:
    result = attempt.decide(work)
    if not isinstance(result, Counterexample):
        return result
    point = completed(_ranged_over(core, claim), result.point)
    undefined = any(exact.holds(part, point) is False for part in g.conjuncts(claim.defined))
    reason = f"The claim {claim.name!r} is {'undefined' if undefined else 'false'} there."
    action = claim.action or (core.actions[0].name if core.actions and not core.inputs else None)
    raise Refutation("claim", point, reason, action, claim=claim.name, undefined=undefined)


def _best_candidate(formulation: Formulation, effort: Effort) -> Verdict:
    """A verdict for each candidate. The task is proved if one is, and refuted if all are."""
    began, names = time.perf_counter(), list(formulation.core.candidates)
    verdicts: dict[str, Verdict] = {}
    for done, name in enumerate(names):
        try:
            if any(isinstance(verdict, Unknown) and verdict.interrupted for verdict in verdicts.values()):
                raise budget.OutOfTime
            with budget.limited(budget.seconds_left(1 / (len(names) - done))):
                verdicts[name] = decide(formulation.candidate(name), replace(effort, stuck=[]))
        except budget.OutOfBudget as stop:
            advice = "Verify this candidate by itself."
            verdicts[name] = Unknown(formulation=formulation, reason=str(stop), advice=advice, stopped=stop.resource)

    def merit(verdict: Verdict) -> tuple[int, float]:
        steps = verdict.step_bound if isinstance(verdict, Proved) else None
        return ("proved", "unknown", "refuted").index(verdict.status), float("inf") if steps is None else steps

    return replace(min(verdicts.values(), key=merit), candidates=verdicts, seconds=time.perf_counter() - began)
