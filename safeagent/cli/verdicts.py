"""What the commands that prove share: one budget for the whole run, and the verdict as files, words or JSON."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safeagent import budget
from safeagent.budget import resident
from safeagent.certificate.file import save_failure
from safeagent.check.rules.chance import chance_of
from safeagent.cli import common
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.model.storage import write_atomically
from safeagent.prove import verification, wording
from safeagent.prove.verdict import Proved, Refuted, Share, Unknown, Verdict

_EXITS = {"proved": common.PROVED, "refuted": common.REFUTED, "unknown": common.UNKNOWN}
# Keys that the JSON of every verdict has.
_ALWAYS = ("delta", "step_bound", "level", "counterexample", "risk", "expected_steps", "share")


class Outcome(NamedTuple):
    verdict: Verdict | budget.OutOfBudget  # The latter if the file was not even read.
    seconds: float


def within_limits(
    attempt: Callable[[Formulation, Callable[[float], None]], Verdict], label: str, load: Callable[[], Formulation],
    timeout: float | None, jobs: int | None, gigabytes: float,
) -> Outcome:  # fmt: skip
    """Read the file and make the attempt under one budget. The memory is that of the whole process."""
    verification.require_limits(timeout, jobs, gigabytes)
    began = time.perf_counter()
    if (room := gigabytes * 1e9 - resident()) <= 0:
        raise ModelError(f"--memory {gigabytes:g}: safeagent needs {resident() / 1e9:.2g} GB to start.")
    try:
        with budget.limited(timeout, room), common.progress_bar(label) as progress:
            return Outcome(attempt(load(), progress), time.perf_counter() - began)
    except budget.OutOfBudget as stop:
        return Outcome(stop, time.perf_counter() - began)


def summary(verdict: Verdict) -> dict[str, Any]:
    """The verdict as plain data."""
    found: dict[str, Any] = {"verdict": verdict.status, "seconds": verdict.seconds} | dict.fromkeys(_ALWAYS)
    if isinstance(verdict, Proved):
        level, chance = verdict.certificate.level, chance_of(verdict.certificate)
        found |= {"delta": verdict.delta, "step_bound": verdict.step_bound, "assumptions": verdict.assumptions}
        found |= {"level": None if level is None else float(level), "sure": chance is None and verdict.risk is None}
        found |= {"risk": verdict.risk, "expected_steps": verdict.expected_steps}
        found |= {"checked": verdict.checked, "kept": wording.kept_set(verdict.certificate)}
        found["fitted"] = [
            {"name": w.name, "coverage": float(w.coverage), "confidence": float(w.confidence), "samples": w.samples}
            for w in verdict.formulation.core.fitted
        ]
        found |= {} if chance is None else {"log10_p": chance.log10_p}
    elif isinstance(verdict, Refuted):
        found["counterexample"] = {name: str(value) for name, value in verdict.counterexample.items()}
        found |= {"reason": verdict.reason, "action": verdict.action}
    elif isinstance(verdict, Unknown):
        hull = verdict.undecided.hull() if verdict.undecided else None
        found |= {"reason": verdict.reason, "advice": verdict.advice, "undecided": hull, "stopped": verdict.stopped}
    found |= {"shares": verdict.shares, "failures": verdict.failures, "largest_level": verdict.largest_level}
    found["share"] = verdict.share and _share(verdict.share)
    return found | {"candidates": {name: summary(each) for name, each in verdict.candidates.items()}}


def _share(share: Share) -> dict[str, Any]:
    maps = {
        name: {"low": boxes.low, "high": boxes.high} for name, boxes in (("proved", share.proved), ("rest", share.rest))
    }
    bounds = {"step_bound": share.certificate.step_bound, "risk": share.certificate.risk}
    return {"at_least": share.at_least, "checked": share.checked, **bounds, "states": share.proved.names, **maps}


def conclude(outcome: Outcome, out: Path | None, report: Path | None, json: bool, **extra: Any) -> int:
    """Write the files that were asked for, print the verdict, and return its exit code."""
    verdict, seconds = outcome
    if isinstance(verdict, Verdict):
        found, words = summary(verdict), str(verdict)
    else:
        reason, advice = f"{verdict} The file was still being read.", "Allow more with --timeout or --memory."
        found = {"verdict": Unknown.status, "reason": reason, "advice": advice, "stopped": verdict.resource}
        found, words = dict.fromkeys(_ALWAYS) | found, f"{Unknown.status}: {reason}\n  {advice}"
    if out is not None and isinstance(verdict, Proved):
        verdict.certificate.save(out)
    elif out is not None and isinstance(verdict, Verdict) and verdict.share:
        verdict.share.certificate.save(out)
    elif out is not None:
        save_failure(found["verdict"], out, found)
    if report is not None and isinstance(verdict, Verdict):
        from safeagent.report import save_report

        save_report(verdict, report)
    elif report is not None:  # An older report must not pass for this one.
        write_atomically(report, f"<!doctype html><title>unknown</title><pre>{words}</pre>".encode())
    if json:
        common.emit(found | {"seconds": seconds} | extra)
    else:
        print(f"{words}\n  Took {seconds:.3g} s.")
    return _EXITS[found["verdict"]]
