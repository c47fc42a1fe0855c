"""`safeagent train`."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from safeagent.cli import common

if TYPE_CHECKING:
    from safeagent.agents.runs import Training


def train(
    file: common.File,
    /,
    *,
    runs: int | None = None,
    trials: int = 1_000,
    seed: int | None = None,
    algorithm: Literal["sarsa", "q"] | None = None,
    free_steps: common.FreeSteps = None,
    budget: common.Budget = None,
    deadline: common.Deadline = None,
    probability: common.Probability = None,
    recovery: common.Recovery = None,
    fallback: str | None = None,
    no_shield: common.Flag = False,
    certificate: Path | None = None,
    timeout: float | None = None,
    ll: common.Flag = False,
    plant: Annotated[list[str] | None, Parameter(negative=())] = None,
    jobs: int | None = None,
    csv: Path | None = None,
    plot: Path | None = None,
    save: Path | None = None,
    resume: Path | None = None,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Prove a formulation, shield a learner with the proof, and let it learn.

    Args:
        runs: Independent runs. By default 1.
        trials: Learning trials in each run. A test trial follows each.
        seed: By default 0.
        algorithm: Sarsa(λ) or Q(λ), in place of the one under [learning].
        fallback: The action to take after a violation.
        no_shield: Prove nothing, and allow every action.
        certificate: Use this certificate, and do not prove again.
        timeout: Seconds for the proof.
        ll: Go on under LL after a violation. With --no-shield, use LL from the start.
        plant: A constant in which the real plant differs from the model, as name=value. May be repeated.
        jobs: Threads. The result does not depend on their number.
        csv: Write every trial to this file.
        plot: Draw the learning curves in this .png, .svg or .pdf file.
        save: Write the trained agents to this file.
        resume: Add the trials to the runs saved in this file, with their own shield and settings.
    """
    from safeagent import training as api
    from safeagent.agents.curves import picture_format
    from safeagent.agents.runs import Training
    from safeagent.agents.settings import read_settings, require_count
    from safeagent.certificate import Certificate
    from safeagent.certify import NotProved
    from safeagent.model.errors import ModelError, located

    began, model = time.perf_counter(), common.open_formulation(file, set_, define)
    freedom = {"free_steps": free_steps, "budget": budget, "deadline": deadline, "probability": probability}
    freedom["recovery"] = recovery
    for name, count, least in (("runs", runs, 1), ("trials", trials, 1), ("jobs", jobs, 1), ("seed", seed, 0)):
        require_count(f"--{name}", least if count is None else count, least)
    with located(file):
        read_settings(model.learning)
    with located("--plant"):
        real = model.define(common.assignments("--plant", plant))
    if plot is not None:
        picture_format(plot)
    if no_shield and certificate is not None:
        raise ModelError("give --no-shield or --certificate, not both.")
    try:
        if resume is not None:
            given = [runs, seed, algorithm, fallback, certificate, plant, no_shield or ll or None, *freedom.values()]
            if any(option is not None for option in given):
                raise ModelError("--resume goes on with the saved runs, shield and settings. Give only --trials.")
            earlier = Training.load(resume)
            if not earlier.shield.formulation.answers(model):
                raise ModelError(
                    f"{resume} is about another formulation: {model.difference(earlier.shield.formulation)}."
                )
            with _learning() as report:
                training = api.require_finished(earlier.resume(trials, jobs, report))
        else:
            settings: dict[str, Any] = {"algorithm": algorithm} if algorithm else {}
            source = Certificate.load(certificate) if certificate else not no_shield
            shield = api.make_shield(model, source, timeout, fallback=fallback, **freedom)
            with _learning() as report:
                training = api.train(
                    model, trials, runs=runs or 1, seed=seed or 0, shield=shield, ll=ll, plant=real, jobs=jobs,
                    progress=report, **settings,
                )  # fmt: skip
        trouble = ""
    except api.Stopped as error:
        training, trouble = error.training, str(error)
    except NotProved as error:
        message = f"{error} For that, add --no-shield."
        if json:
            common.emit({"verdict": error.verdict.status, "error": message})
        else:
            print(message)
        return common.REFUTED if error.verdict.status == "refuted" else common.UNKNOWN
    result = _summary(training) | {"seconds": time.perf_counter() - began, "stopped": trouble or None}
    faults = []
    for path, write in ((save, training.save), (csv, training.save_csv), (plot, training.save_plot)):
        try:
            if path is not None:
                write(path)
        except ModelError as error:  # One file that cannot be written costs neither the others nor the summary.
            faults.append(str(error))
    if json:
        common.emit(result | ({"error": " ".join(faults)} if faults else {}))
    else:
        print(_in_words(training, result))
    for fault in faults:
        common.fail(fault, as_json=False)
    return common.BAD_INPUT if faults else common.REFUTED if trouble else common.PROVED


@contextmanager
def _learning() -> Iterator[Callable[[float], None]]:
    """A progress bar, and warnings in plain words. A violation is none here, since the summary reports it."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), common.progress_bar("learning") as report:
        warnings.showwarning = lambda message, *where: print(f"warning: {message}", file=sys.stderr)
        yield report


def _summary(training: "Training") -> dict[str, Any]:
    from safeagent.agents.curves import FINAL
    from safeagent.training import explain

    keys = ("final_test_cost", "timeouts", "violations", "failures", "steps", "runs", "trials")
    first = min(training.incidents, key=lambda run: training.incidents[run].step, default=None)
    result = {key: getattr(training, key) for key in keys} | {
        "final_test_failures": int(training.test.failed[:, -FINAL:].sum()),
        "shielded": training.shield.certificate is not None,
        "step_bound": training.shield.step_bound if first is None else None,
        "longest_trial": int(max(training.learning.steps.max(), training.test.steps.max())),
        "first_violation": None if first is None else explain(training, first),
        "first_violation_trial": None if first is None else training.incidents[first].step // 2 + 1,
    }
    if training.world.fresh_ll is not None:
        lls = [training.ll(run) for run in range(training.runs)]
        result |= {"survivors": [ll.survivors for ll in lls], "loss_bound": max(ll.bound().loss for ll in lls)}
    return result


def _in_words(training: "Training", result: dict[str, Any]) -> str:
    bound = result["step_bound"]
    promise = "shielded" if bound is None else f"shielded, with at most {bound} actions to the goal"
    promise = "shielded until a violation" if result["first_violation"] else promise
    failed = result["final_test_failures"]
    caveat = f", but {failed} of those trials failed, and so ended early" if failed else ""
    lines = [
        f"{training.world.plant.name}: {training.runs} x {training.trials} learning trials, "
        f"{promise if result['shielded'] else 'not shielded'}",
        f"  final test cost  {training.final_test_cost:.6g}{caveat}",
        f"  time-outs        {training.timeouts}",
        f"  violations       {training.violations}",
        f"  longest trial    {result['longest_trial']} actions",
        f"  steps            {training.steps:,} in {result['seconds']:.1f} s",
    ]
    if "survivors" in result and (result["first_violation"] or not result["shielded"]):
        names = [name for survivors in result["survivors"] for name in survivors]
        counts = ", ".join(f"{name} ({names.count(name)} of {training.runs} runs)" for name in dict.fromkeys(names))
        lines.append(f"  under LL, the candidates left are: {counts or 'none'}")
    return "\n".join(filter(None, [*lines, result["stopped"] or result["first_violation"]]))
