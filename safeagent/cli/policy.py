"""`safeagent policy`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from safeagent.cli import common
from safeagent.cli.verdicts import conclude, within_limits
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.policies import close_loop
from safeagent.policies.verdicts import decide_loop
from safeagent.prove.verdict import Verdict


def policy(
    policy: Path,
    file: str,
    *,
    goal: str | None = None,
    safe: str | None = None,
    property_: Annotated[str | None, Parameter(name="--property")] = None,
    within: str | None = None,
    start: str | None = None,
    observation: str | None = None,
    action: str | None = None,
    normalize: str | None = None,
    precision: str | None = None,
    share: common.Share = 0,
    loop: Path | None = None,
    out: common.Out = None,
    report: common.Report = None,
    timeout: float | None = None,
    jobs: common.Jobs = None,
    memory: common.Memory = 2.0,
    check: common.Check = True,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Prove that a trained policy keeps a promise (exit 0), show a run that breaks it (1), or leave it open (3).

    Args:
        policy: An .onnx file, or the .zip of a Stable-Baselines3 model. A .zip can run code, so open only your own.
        file: A formulation, or the name of an environment, such as Pendulum-v1.
        goal: A condition to reach. This and the next four replace the system's own, and "none" removes one.
        safe: A condition to keep.
        property_: remains, reaches, reaches_and_remains or returns.
        within: How long the promise lasts.
        start: A condition on the starts.
        observation: What the policy reads, such as "cos(theta), sin(theta), omega". By default, the states.
        action: The inputs in terms of the policy's output, such as "2 * output".
        normalize: The saved VecNormalize that the model was trained behind, or "none".
        precision: The format whose rounding is covered: float32, float16, bfloat16 or exact. By default the policy's.
        loop: Write the closed loop to this new .toml file, for `check --against` and the other commands.
        timeout: Give up after this many seconds.
    """
    stated = {"goal": goal, "safe": safe, "property": property_, "within": within, "start": start}
    promise: dict[str, Any] = {k: None if v.lower() == "none" else v for k, v in stated.items() if v is not None}

    def load() -> Formulation:
        statistics = False if normalize and normalize.lower() == "none" else normalize
        wiring: dict[str, Any] = {"observation": observation, "action": action, "normalize": statistics}
        closed = close_loop(
            policy, file, precision=precision, define=common.overrides(set_, define), **wiring, **promise
        )
        if loop is not None and loop.exists() and loop.read_bytes() != closed.to_toml().encode():
            raise ModelError(f"--loop {loop}: this would overwrite another file. Remove it, or choose another path.")
        if loop is not None:
            closed.save(loop)
        return closed

    def attempt(closed: Formulation, progress: Callable[[float], None]) -> Verdict:
        return decide_loop(closed, share=share, jobs=jobs, memory=memory * 1e9, check=check, progress=progress)

    return conclude(within_limits(attempt, "decided", load, timeout, jobs, memory), out, report, json)
