"""The one call from a policy to a verdict."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from safeagent.model.formulation import Formulation
from safeagent.policies.loop import close_loop, without_rounding
from safeagent.prove import schedule
from safeagent.prove.synthesis import synthesize
from safeagent.prove.verdict import Refuted, Unknown, Verdict

_LEAST_SECONDS = 1.0


def verify_policy(
    policy: Any,
    system: Formulation | str | Path,
    timeout: float | None = None,
    *,
    share: float = 0,
    jobs: int | Executor | None = None,
    memory: float = schedule.MEMORY,
    check: bool = True,
    progress: Callable[[float], None] | None = None,
    **loop: Any,
) -> Verdict:
    """Prove that `policy` keeps the promise of `system` from every start, or show a run on which it does not.

    This is `synthesize` on `close_loop(policy, system, **loop)`, which the verdict holds as its `formulation`. With
    `share`, a verdict that is no proof comes with one for as many starts as can be found, or until that is reached.
    """
    closed = close_loop(policy, system, **loop)
    return decide_loop(closed, timeout, share=share, jobs=jobs, memory=memory, check=check, progress=progress)


def decide_loop(closed: Formulation, timeout: float | None = None, *, share: float = 0, **options: Any) -> Verdict:
    """The verdict on a result of `close_loop`.

    The bound on the rounding is far above what a device does, so a failure that needs it refutes nothing.
    """
    verdict = synthesize(closed, timeout, share=share, refine=0, **options)
    if not isinstance(verdict, Refuted) or (exact := without_rounding(closed)) is None:
        return verdict
    left = None if timeout is None else max(timeout - verdict.seconds, _LEAST_SECONDS)
    again = synthesize(exact, left, refine=0, **options)
    kept: dict[str, Any] = {"share": verdict.share, "share_sought": verdict.share_sought}
    kept |= {"formulation": closed, "seconds": verdict.seconds + again.seconds}
    if isinstance(again, Refuted):
        return replace(again, **kept)
    return Unknown(
        reason=f"Within the bound on the policy's rounding it fails, and without rounding the verdict is "
        f"{again.status}. {verdict.reason}",
        advice="The bound grows with the ranges of the states, so give narrow ones that the policy stays within. "
        'Or ask about the network in exact arithmetic, with precision="exact".',
        stopped=again.stopped if isinstance(again, Unknown) else None,
        **kept,
    )
