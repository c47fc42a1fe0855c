"""`safeagent verify`."""

from collections.abc import Callable
from functools import partial

from safeagent.cli import common
from safeagent.cli.verdicts import conclude, within_limits
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.prove import levels, verification
from safeagent.prove.effort import Method
from safeagent.prove.verdict import Verdict


def verify(
    file: common.File,
    *,
    out: common.Out = None,
    timeout: float | None = None,
    jobs: common.Jobs = None,
    report: common.Report = None,
    method: Method = "auto",
    memory: common.Memory = 2.0,
    largest_level: common.Flag = False,
    share: common.Share = 0,
    check: common.Check = True,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Prove a formulation (exit 0), refute it (1), or say what is left undecided (3).

    Args:
        timeout: Give up after this many seconds.
        method: Force one tactic.
        largest_level: Prove the highest level of the Lyapunov function that works, in place of the stated one.
    """
    if largest_level and share:
        raise ModelError("--largest-level changes the level, and --share the starts. Give one of the two.")
    prove = levels.largest_level if largest_level else partial(verification.verify, share=share)

    def attempt(formulation: Formulation, progress: Callable[[float], None]) -> Verdict:
        return prove(formulation, jobs=jobs, method=method, memory=memory * 1e9, check=check, progress=progress)

    outcome = within_limits(
        attempt, "decided", lambda: common.open_formulation(file, set_, define), timeout, jobs, memory
    )
    return conclude(outcome, out, report, json)
