"""All the starts get a short turn. If that gives no proof, each method in turn tries for a share of them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate
from safeagent.check.steps.volumes import Blocks
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.share import schedule
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.verdict import Boxes, Proved, Refuted, Share, Unknown, Verdict


@dataclass(frozen=True)
class Question:
    """What a method is asked, and what it may use."""

    narrowing: Narrowing
    enough: float
    effort: Effort
    prove: Callable[[Formulation], Verdict]  # As the user asked, for these or other starts.
    verify: Callable[..., Verdict]  # `decide`, with this effort.
    to_beat: float = 0.0  # The largest share so far.

    def complete(self, certificate: Certificate) -> Verdict:
        """The verdict on a certificate that has its tasks' proofs: its claims are proved, and then all is checked."""
        return self.verify(certificate.formulation, tasks=lambda *_: certificate)


# Its verdict is about the formulation itself, or a narrowed one. It may raise Undecided or OutOfBudget.
ShareMethod = Callable[[Question], Verdict]


def require_share(share: Any) -> float:
    if not (isinstance(share, Real) and 0 <= float(share) <= 1):
        raise ModelError(f"share={share!r:.40}: give the share that is enough, such as 0.95, or 1 for the largest.")
    return float(share)


def with_share(question: Question, methods: Sequence[ShareMethod]) -> Verdict:
    """The verdict on all the starts, with the largest share that was proved."""
    began, formulation = time.perf_counter(), question.narrowing.formulation
    with budget.limited(schedule.SECONDS if budget.seconds_left() is None else None):
        with budget.limited(budget.seconds_left(schedule.TURN_OF_ALL_STARTS)):
            verdict = question.prove(formulation)
        best = _share_of(question.narrowing, verdict)
        with suppress(KeyboardInterrupt):
            for left, method in zip(range(len(methods), 0, -1), methods, strict=True):
                to_beat = best.at_least if best else 0.0
                if _is_final(verdict) or to_beat >= min(question.enough, schedule.HARD_TO_BEAT):
                    break
                found = _turn(method, replace(question, to_beat=to_beat), schedule.TURN_OF_A_METHOD if left > 1 else 1)
                if (share := _share_of(question.narrowing, found)) and share.at_least > to_beat:
                    best, verdict = share, found if found and share.at_least == 1 else verdict
                if _is_final(found):
                    break
    if isinstance(verdict, Unknown) and verdict.stopped == budget.OutOfTime.resource and best:
        reason = "No proof for all the starts was found in their part of the time, and no start was shown to fail."
        verdict = replace(verdict, reason=reason, advice="To spend all the time on that, do not ask for a share.")
        verdict = replace(verdict, undecided=None)  # The share's own map says it better.
    return replace(verdict, share=best, share_sought=True, seconds=time.perf_counter() - began)


def _is_final(verdict: Verdict | None) -> bool:
    """Whether no share is to be sought after it. A false claim is false from any starts."""
    if isinstance(verdict, Refuted):
        return verdict.fault == "claim"
    return isinstance(verdict, Unknown) and verdict.interrupted


def _turn(method: ShareMethod, question: Question, part: float) -> Verdict | None:
    question.effort.stuck.clear()
    with suppress(budget.OutOfBudget, Undecided, Refutation), budget.limited(budget.seconds_left(part)):
        return method(question)
    return None


def _share_of(narrowing: Narrowing, verdict: Verdict | None) -> Share | None:
    if not isinstance(verdict, Proved):
        return None
    core, space, narrowed = narrowing.core, narrowing.space, verdict.certificate.formulation
    with budget.lifted():
        at_least, rest = space.measure(narrowed.core)
        ends = [[x.box for x in start.ranges] for start in narrowed.core.tasks[0].starts or ()]
        proved = space.states(space.outer) if at_least == 1 else Blocks(*np.moveaxis(np.array(ends), 2, 0))
    return Share(verdict.certificate, at_least, Boxes(core.names, *proved), Boxes(core.names, *rest), verdict.checked)
