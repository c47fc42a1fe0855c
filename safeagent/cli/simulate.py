"""`safeagent simulate`, and the options that `safeagent search` shares with it."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from safeagent.cli import common
from safeagent.model.errors import ModelError, located
from safeagent.model.formulation import Formulation
from safeagent.model.storage import read_text

Start = Annotated[
    list[str] | None,
    Parameter(
        consume_multiple=True,
        negative=(),
        json_list=False,
        help="name=value pairs, such as theta=pi/2 omega=-1/3, or a JSON file with a counterexample or a plan.",
    ),
]
Duration = Annotated[str | None, Parameter(help="How long each action lasts.")]
Out = Annotated[
    list[Path] | None,
    Parameter(negative=(), help="Save the trajectory as .csv or .json, or plot it as .png, .svg or .pdf."),
]
_MAX_FILE = 400_000_000
_ROWS = 24


def with_duration(formulation: Formulation, duration: str | None) -> Formulation:
    if duration is None:
        return formulation
    if formulation.written.duration == "duration":
        return formulation.define({"duration": duration})
    return formulation.replace(timing={"duration": duration})


def read_start(items: list[str] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that --start names, and the whole of the JSON file if it names one."""
    items = items or []
    if len(items) != 1 or ("=" in items[0] and not items[0].lower().endswith(".json")):
        return common.assignments("--start", [pair for item in items for pair in _pairs(item)]), {}
    with located(f"--start {items[0]}"):
        if not Path(items[0]).suffix and not os.path.exists(items[0]):
            raise ModelError("write it as name=value, or name a JSON file.")
        text = read_text(items[0], _MAX_FILE)
        try:
            saved = json.loads(text)
        except (ValueError, RecursionError):
            raise ModelError("this is not JSON. Give name=value pairs, or a file from `verify --json`.") from None
        values = (saved.get("counterexample") or saved.get("start")) if isinstance(saved, dict) else None
        if not isinstance(values, dict):
            raise ModelError('this has no "counterexample" or "start" object. Only a refuted verdict has one.')
    return values, saved


def _pairs(item: str) -> list[str]:
    """ "a=1,b=2" is two pairs, and "a=min(1,2)" is one."""
    return item.split(",") if all("=" in part for part in item.split(",")) else [item]


def simulate(
    file: common.File,
    *,
    action: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    start: Start = None,
    repeat: int | None = None,
    duration: Duration = None,
    seed: int | None = None,
    out: Out = None,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Run one action until the goal, or replay a counterexample or a plan.

    Args:
        action: The action to repeat, or several to take in turn.
        repeat: How many times at most. By default until the horizon, and once for a counterexample.
        seed: Draw noise and disturbances at random. Without it they are nominal, or as --start gives them.
    """
    from safeagent.numeric import trajectory
    from safeagent.numeric.starts import array_of

    for path in out or ():
        trajectory.require_suffix(path)
    values, saved = read_start(start)
    formulation = with_duration(common.open_formulation(file, set_, define), duration or saved.get("duration"))
    core = formulation.core
    uncertain = {array_of(w.name) for w in (*core.disturbances, *core.noises)}
    held = {name: values.pop(name) for name in list(values) if array_of(name) in uncertain}
    chosen: Any = action[0] if action and len(action) == 1 else action
    if saved.get("counterexample"):
        values = {name: value for name, value in values.items() if name not in [u.name for u in core.inputs]}
        chosen, repeat = chosen or saved.get("action") or None, 1 if repeat is None and core.within is None else repeat
    elif chosen is None and isinstance(saved.get("actions"), list):
        chosen = saved["actions"]
    with located(file):
        run = trajectory.simulate(formulation, chosen, values, repeat=repeat, uncertain=held, seed=seed)
    for path in out or ():
        run.save(path)
    if json:
        common.emit(run.to_dict())
        return 0
    last = len(run.times) - 1
    stride = -(-last // _ROWS) if len(run.actions) == 1 else core.samples * -(-len(run.actions) // _ROWS)
    columns = [("time", run.times), *run.columns().items(), ("cost", run.costs)]
    print("  ".join(f"{name:>12}" for name, _ in columns))
    for row in (*range(0, last, max(stride, 1)), last):
        print("  ".join(f"{values[row]:{max(12, len(name))}.6g}" for name, values in columns))
    if run.parameters:
        print("with", ", ".join(f"{name} = {value:.6g}" for name, value in run.parameters.items()))
    count = f"{len(run.actions)} action{'s' * (len(run.actions) != 1)}"
    print(f"{run.outcome}: {count}, time {run.times[-1]:.6g}, cost {run.cost:.6g}")
    if run.lyapunov is not None:
        print(f"L changed by {run.lyapunov[-1] - run.lyapunov[0]:.6g}.")
    return 0
