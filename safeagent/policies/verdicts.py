"""The one call from a policy to a verdict."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from safeagent.model.formulation import Formulation
from safeagent.policies.loop import close_loop
from safeagent.prove import schedule
from safeagent.prove.synthesis import synthesize
from safeagent.prove.verdict import Verdict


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
    return synthesize(closed, timeout, share=share, refine=0, jobs=jobs, memory=memory, check=check, progress=progress)
