"""`safeagent verify`."""

import time
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from safeagent.certificate.file import save_failure
from safeagent.check.rules.chance import chance_of
from safeagent.cli import common
from safeagent.prove import levels, verification
from safeagent.prove.effort import Method
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict

_EXITS = {"proved": common.PROVED, "refuted": common.REFUTED, "unknown": common.UNKNOWN}


def verify(
    file: common.File,
    *,
    out: Path | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    report: Path | None = None,
    method: Method = "auto",
    memory: float = 2.0,
    largest_level: Annotated[bool, Parameter(negative=())] = False,
    check: common.Check = False,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Prove a formulation (exit 0), refute it (1), or say what is left undecided (3).

    Parameters
    ----------
    out
        Write the certificate here. Without a proof, an older certificate there is replaced by the verdict.
    timeout
        Give up after this many seconds.
    jobs
        The number of threads. By default, one for each core.
    report
        Write a self-contained HTML report here.
    method
        Force one tactic.
    memory
        The most memory to use, in GB.
    largest_level
        Prove the highest level of the Lyapunov function that works, in place of the stated one.
    """
    began = time.perf_counter()
    formulation = common.open_formulation(file, set_, define)
    with common.progress_bar("decided") as progress:
        prove = levels.largest_level if largest_level else verification.verify
        verdict = prove(
            formulation, timeout, jobs=jobs, method=method, memory=memory * 1e9, check=check, progress=progress
        )
    return conclude(verdict, time.perf_counter() - began, out, report, json)


def summary(verdict: Verdict) -> dict[str, Any]:
    """The verdict as plain data."""
    found: dict[str, Any] = {"verdict": verdict.status, "seconds": verdict.seconds}
    found |= dict.fromkeys(["delta", "step_bound", "level", "counterexample"])
    if isinstance(verdict, Proved):
        level, chance = verdict.certificate.level, chance_of(verdict.certificate)
        found |= {"delta": verdict.delta, "step_bound": verdict.step_bound, "assumptions": verdict.assumptions}
        found |= {"level": None if level is None else float(level), "sure": chance is None}
        found |= {} if chance is None else {"log10_p": chance.log10_p}
    elif isinstance(verdict, Refuted):
        found["counterexample"] = {name: str(value) for name, value in verdict.counterexample.items()}
        found |= {"reason": verdict.reason, "action": verdict.action}
    elif isinstance(verdict, Unknown):
        hull = verdict.undecided.hull() if verdict.undecided else None
        found |= {"reason": verdict.reason, "advice": verdict.advice, "undecided": hull}
    found |= {"shares": verdict.shares, "failures": verdict.failures, "largest_level": verdict.largest_level}
    return found | {"candidates": {name: summary(each) for name, each in verdict.candidates.items()}}


def conclude(verdict: Verdict, seconds: float, out: Path | None, report: Path | None, json: bool, **extra: Any) -> int:
    """Write the files that were asked for, print the verdict, and return its exit code."""
    if out is not None and isinstance(verdict, Proved):
        verdict.certificate.save(out)
    elif out is not None:
        save_failure(verdict.status, out, summary(verdict))
    if report is not None:
        from safeagent.report import save_report

        save_report(verdict, report)
    if json:
        common.emit(summary(verdict) | {"seconds": seconds} | extra)
    else:
        print(f"{verdict}\n  Took {seconds:.3g} s.")
    return _EXITS[verdict.status]
