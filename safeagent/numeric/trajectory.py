"""One run of a formulation, sample by sample, to look at or to save."""

from __future__ import annotations

import csv
import io
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.compiling.jit import kernel
from safeagent.floating import ieee
from safeagent.model import graph as g
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.model.storage import write_atomically
from safeagent.numeric import simulator as sim
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import (
    GOAL,
    NOT_OFFERED,
    OUT_OF_RANGE,
    Handle,
    Simulator,
    advance,
    samples_elapsed,
    samples_within,
    stated_actions,
)
from safeagent.numeric.starts import read_numbers, read_state

FORMAT = 1
MAX_SAMPLES = 1_000_000
_DEFAULT_ACTIONS = 1000
_PICTURES = (".png", ".svg", ".pdf")
_FAULTS = {
    sim.NOT_OFFERED: "not offered",
    sim.UNDEFINED: "undefined",
    sim.UNSAFE: "unsafe",
    sim.INPUT_LIMIT: "input limit",
    sim.OUT_OF_RANGE: "out of range",
}


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A row for the start and for each sample. It is a simulation, and proves nothing.

    `outcome` is "goal", "finished" if the actions ran out first, "late" if `task.within` passed without the goal, or
    the fault in the last action: "unsafe", "input limit", "undefined", "out of range" or "not offered".
    """

    formulation: Formulation
    actions: tuple[str, ...]
    outcome: str
    times: np.ndarray
    rows: np.ndarray  # The states, then any parameters and the clock, as in `core.names`.
    inputs: np.ndarray  # What the law asks for in each row.
    costs: np.ndarray  # The total so far, not discounted.
    lyapunov: np.ndarray | None

    @property
    def states(self) -> np.ndarray:
        return self.rows[:, : len(self.formulation.states)]

    @property
    def parameters(self) -> dict[str, float]:
        """The value that each element of a parameter or a setpoint has throughout."""
        pairs = zip(self.formulation.core.states, self.rows[0].tolist(), strict=True)
        return {x.name: value for x, value in pairs if x.parameter}

    @property
    def cost(self) -> float:
        return float(self.costs[-1])

    def columns(self) -> dict[str, np.ndarray]:
        """The states and the inputs by name, then L if there is one."""
        names = [*self.formulation.states, *(u.name for u in self.formulation.core.inputs)]
        columns = dict(zip(names, np.hstack([self.states, self.inputs]).T, strict=True))
        return columns if self.lyapunov is None else columns | {"Lyapunov function": self.lyapunov}

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with None for a number that is not finite."""

        def plain(values: np.ndarray) -> Any:
            return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()

        core = self.formulation.core
        return {
            "format": FORMAT,
            "name": core.name,
            "outcome": self.outcome,
            "cost": plain(self.costs[-1:])[0],
            "time": float(self.times[-1]),
            "actions": list(self.actions),
            "start": dict(zip(core.names, plain(self.rows[0]), strict=True)),
            "end": dict(zip(core.names, plain(self.rows[-1]), strict=True)),
            "times": plain(self.times),
            "costs": plain(self.costs),
            "trajectory": {name: plain(values) for name, values in self.columns().items()},
        }

    def to_csv(self) -> str:
        names = [as_cell(name) for name in self.actions] or [""]
        samples, columns = self.formulation.core.samples, self.columns()
        numbers = np.column_stack([self.costs, *columns.values()]).tolist()
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(["time", "action", "cost", *columns])
        for row, time in enumerate(self.times.tolist()):
            writer.writerow([time, names[min(row // samples, len(names) - 1)], *numbers[row]])
        return text.getvalue()

    def plot(self) -> Any:
        """A matplotlib Figure of the first 12 columns against time."""
        from matplotlib.figure import Figure

        columns = list(self.columns().items())[:12]
        figure = Figure(figsize=(8, 0.8 + 1.3 * len(columns)), layout="constrained")
        axes = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
        for axis, (name, values) in zip(axes, columns, strict=True):
            axis.plot(self.times, values)
            axis.set_ylabel(name.replace(" ", "\n"))
        axes[-1].set_xlabel("step" if self.formulation.core.time == "step" else "time")
        figure.suptitle(f"{self.formulation.name}: {self.outcome}, cost {self.cost:.6g}", parse_math=False)
        return figure

    def save(self, path: str | Path, extra: Mapping[str, Any] | None = None) -> None:
        """Write a .csv or .json file, or a picture: .png, .svg or .pdf. JSON also gets the keys of `extra`."""
        suffix = require_suffix(path)
        if suffix in _PICTURES:
            self.plot().savefig(picture := io.BytesIO(), format=suffix[1:])
            write_atomically(path, picture.getvalue())
        else:
            text = self.to_csv() if suffix == ".csv" else json.dumps(self.to_dict() | dict(extra or {})) + "\n"
            write_atomically(path, text.encode())


def as_cell(value: Any) -> Any:
    """A number, or text that a spreadsheet will not take for a formula."""
    runs = not isinstance(value, Real) and str(value).lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if runs else value


def require_suffix(path: str | Path) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".csv", ".json", *_PICTURES):
        raise ModelError(f"{path}: the ending chooses the format. Use .csv, .json, {', '.join(_PICTURES)}.")
    return suffix


@kernel
def _trace(handle: Handle, state: np.ndarray, action: int, uncertain: np.ndarray) -> Any:
    """One action, a sample at a time: the states, the costs, and the flags of the whole action."""
    states, costs = np.empty((len(uncertain) + 1, len(state))), np.empty(len(uncertain))
    actions, seeds, taken, flags = np.full(1, action), np.zeros(1, np.uint64), np.empty(1, np.int64), np.full(1, 0)
    for j in range(len(state)):
        states[0, j] = state[j]
    whole = count = 0
    while count < len(uncertain) and not whole & GOAL:
        here, there = states[count:], states[count + 1 :]
        advance(handle, here, actions, uncertain[count:], seeds, there, costs[count:], taken, flags, 1)
        whole = (whole & ~OUT_OF_RANGE) | (flags[0] & ~NOT_OFFERED if count else flags[0])
        count += 1
    return states[1 : count + 1], costs[:count], whole


@ieee()
def simulate(
    formulation: Formulation,
    action: str | Sequence[str] | None = None,
    start: Any = None,
    *,
    parameters: Mapping[Any, Any] | None = None,
    repeat: int | None = None,
    uncertain: Mapping[Any, Any] | None = None,
    seed: int | None = None,
) -> Trajectory:
    """Run one action again and again, or a list of actions in turn, until the goal or a fault.

    A single action is taken at most `repeat` times: by default until `[simulation] horizon`, or else 1000 times.
    No run goes on past `task.within`. `start` is a sequence or a mapping by name, and `parameters` a mapping; what
    they leave out comes from the task's first start. `uncertain` holds disturbances or noises at given values. A
    list gives one for each sample, and its last is then held. The others are random if there is a `seed`, and
    otherwise disturbances are in the middle of their ranges and noise is off.
    """
    core, simulator = formulation.core, Simulator(formulation.core)
    schedule = _schedule(formulation, action, repeat)
    source = _Uncertain(formulation, simulator, uncertain or {}, seed)
    task = core.tasks[0] if core.tasks else None
    goal, lyapunov = (task and task.goal) or g.FALSE, (task and task.lyapunov) or None
    states, costs = [read_state(formulation, start, parameters)[None]], [np.zeros(1)]
    elapsed = samples_elapsed(core, states[0][0])
    left = samples_within(core) - elapsed
    values: list[np.ndarray] = []
    taken: list[int] = []
    outcome = "finished"
    if Compiled([goal], core.symbols, fast=True)(states[0])[0, 0]:
        outcome, schedule = "goal", []
    for index in schedule if left else ():
        rows = source.during(len(taken) * core.samples, min(core.samples, left))
        path, spent, flags = simulator.within_budget(_trace, 1, simulator.substeps, states[-1][-1], index, rows)
        for whole, part in ((states, path), (costs, spent), (values, rows[: len(path)])):
            whole.append(part)
        taken.append(index)
        left -= len(path)
        if flags:
            outcome = next((name for flag, name in _FAULTS.items() if flags & flag), "goal")
        if flags or not left:
            break
    if outcome == "finished" and not left and core.promise.has_goal:
        outcome = "late"

    path = np.vstack(states)
    points = np.hstack([path, np.vstack([*values, values[-1][-1] if values else simulator.nominal])])
    roots = [*itertools.chain(*(a.law for a in core.actions)), lyapunov or g.ZERO]
    seen = Compiled(roots, [*core.symbols, *(w.symbol for w in simulator.uncertain)], fast=True)(points)
    row, m = np.arange(len(path)), len(core.inputs)
    acting = np.array(taken or [0])[np.minimum(row // core.samples, max(len(taken) - 1, 0))]
    return Trajectory(
        formulation,
        tuple(formulation.actions[index] for index in taken),
        outcome,
        times=(elapsed + row) * float(core.period.numerator) / float(core.period.denominator),
        rows=path,
        inputs=seen[row[:, None], acting[:, None] * m + np.arange(m)],
        costs=np.cumsum(np.concatenate(costs), dtype=np.longdouble).astype(float),
        lyapunov=None if lyapunov is None else seen[:, -1],
    )


class _Uncertain:
    """The values of what is uncertain in one run: given, drawn or nominal."""

    def __init__(self, formulation: Formulation, simulator: Simulator, given: Mapping[Any, Any], seed: int | None):
        if seed is not None and seed < 0:
            raise ModelError(f"seed: got {seed}. It cannot be negative.")
        self._variables, self._rng = simulator.uncertain, np.random.default_rng(seed)
        names = [w.name for w in self._variables]
        axes = dict.fromkeys(names, 0) | {name: len(shape) for name, shape in formulation.core.shapes}
        series = {name: v for name, v in given.items() if np.array(v, object).ndim > axes.get(str(name), math.inf)}
        if empty := [name for name, values in series.items() if not len(values)]:
            raise ModelError(f"uncertain.{empty[0]}: the list is empty. Give a value for each sample, or one for all.")
        usual = simulator.nominal if seed is None else simulator.draw(self._rng, 1)[0]
        self._rows = np.tile(usual, (max(map(len, series.values()), default=1), 1))  # NaN is drawn at each sample.
        for sample, row in enumerate(self._rows):
            now = {name: values[min(sample, len(values) - 1)] for name, values in series.items()}
            for name, value in read_numbers(formulation, "uncertain", {**given, **now}, names, "value").items():
                row[names.index(name)] = value

    def during(self, first: int, samples: int) -> np.ndarray:
        rows = self._rows[np.minimum(np.arange(first, first + samples), len(self._rows) - 1)]
        return np.where(np.isnan(rows), sim.scatter(self._variables, self._rng, samples), rows)


def _schedule(formulation: Formulation, action: str | Sequence[str] | None, repeat: int | None) -> list[int]:
    core, menu = formulation.core, formulation.actions
    if action is None and len(menu) > 1:
        raise ModelError(f"say which action to run: {', '.join(menu)}.")
    names = [menu[0]] if action is None else list(action) if isinstance(action, list | tuple) else [action]
    if unknown := [name for name in names if name not in menu]:
        raise ModelError(f"there is no action {unknown[0]}. {suggest(str(unknown[0]), menu)}")
    if repeat is None:
        usual = stated_actions(core) or _DEFAULT_ACTIONS
        repeat = min(usual, MAX_SAMPLES // core.samples) if action is None or isinstance(action, str) else 1
    if repeat < 1 or repeat * len(names) * core.samples > MAX_SAMPLES:
        raise ModelError(f"repeat: got {repeat}. A trajectory has from one action to {MAX_SAMPLES} samples.")
    return [menu.index(name) for name in names] * repeat
