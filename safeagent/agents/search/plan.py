"""The result of a search."""

from __future__ import annotations

import csv
import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.agents.search.guarantee import Guarantee
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.model.storage import write_atomically
from safeagent.numeric.trajectory import FORMAT, Trajectory, as_cell, require_suffix, simulate


@dataclass(frozen=True, eq=False)
class Plan:
    """The best plan found, with lower_bound <= the optimum <= cost. It is false, and costs infinity, if there is none.

    `optimal` means that no admissible plan costs less in the simulator, among those the shield allows if there was
    one. It is true only where that was derived or proved. If the plan is optimal under an assumption, `rests_on` says
    which, and `lower_bound` then holds without it, or is minus infinity.

    `stopped` is "finished", or else "time", "memory", "steps", "dead end" or "interrupt".
    """

    actions: tuple[Any, ...]
    cost: float
    lower_bound: float
    optimal: bool
    rests_on: str | None
    stopped: str
    algorithm: str
    heuristic: str
    guarantee: Guarantee
    expansions: int
    effort: float  # The time simulated, as the thesis counts it. For a SearchProblem, the successors made.
    seconds: float
    states: tuple[Any, ...] = field(repr=False)  # The start, and the state after each action.
    costs: tuple[float, ...] = field(repr=False)  # The total at each of those.
    formulation: Formulation | None = field(repr=False)
    start: dict[str, float] = field(repr=False)  # A formulation's first state by name, with its parameters and time.

    @staticmethod
    def unstarted(algorithm: str, stopped: str, seconds: float) -> Plan:
        """No plan and no bound, since the budget ran out before the problem was ready."""
        return Plan(
            actions=(), cost=math.inf, lower_bound=-math.inf, optimal=False, rests_on=None, stopped=stopped,
            algorithm=algorithm, heuristic="zero",
            guarantee=Guarantee(False, (), "The search did not start."),
            expansions=0, effort=0.0, seconds=seconds, states=(), costs=(), formulation=None, start={},
        )  # fmt: skip

    def __bool__(self) -> bool:
        return self.cost < math.inf

    def replay(self) -> Trajectory:
        """The plan, simulated again sample by sample."""
        if self.formulation is None:
            raise ModelError("only a formulation's plan has samples to replay or plot. See `states` for this one.")
        return simulate(self.formulation, self.actions, self.start)

    def plot(self) -> Any:
        """A matplotlib Figure of the replay."""
        return self.replay().plot()

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with None for an infinite cost or bound."""
        cost, lower = (value if math.isfinite(value) else None for value in (self.cost, self.lower_bound))
        data: dict[str, Any] = {"format": FORMAT, "cost": cost, "lower_bound": lower, "actions": list(self.actions)}
        for key in ("optimal", "rests_on", "stopped", "algorithm", "heuristic", "expansions", "effort", "seconds"):
            data[key] = getattr(self, key)
        data["guarantee"] = self.guarantee._asdict()
        if self.formulation is None:
            return data | {"states": list(self.states), "costs": list(self.costs)}
        return data | {"start": self.start, "duration": str(self.formulation.core.duration)}

    def save(self, path: str | Path) -> None:
        """Write .csv or .json, or plot to .png, .svg or .pdf. `safeagent simulate --start` replays the JSON."""
        if not self:
            raise ModelError(f"{path}: no plan was found, so there is nothing to save.")
        suffix = require_suffix(path)
        if self.formulation is not None or suffix not in (".csv", ".json"):
            self.replay().save(path, self.to_dict())
        elif suffix == ".json":
            text = json.dumps(self.to_dict(), default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x))
            write_atomically(path, f"{text}\n".encode())
        else:
            writer = csv.writer(table := io.StringIO(), lineterminator="\n")
            writer.writerow(["step", "action", "cost", "state"])
            for step, (action, cost, state) in enumerate(
                zip((*self.actions, ""), self.costs, self.states, strict=True)
            ):
                writer.writerow(
                    [step, as_cell(action), cost, as_cell(state.tolist() if isinstance(state, np.ndarray) else state)]
                )
            write_atomically(path, table.getvalue().encode())
