"""A formulation as a Gymnasium environment."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from safeagent.ll.log import action_index
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.model.graph import FALSE
from safeagent.numeric import simulator as sim
from safeagent.numeric.compile import Compiled
from safeagent.numeric.starts import read_state, start_states
from safeagent.shield.continuous import limits, with_held_inputs

_DRAWS = 16  # Of each kind of start, at a reset.
_HORIZON = 1000  # Actions, where the formulation states no horizon.


class FormulationEnv(gymnasium.Env[np.ndarray, Any]):
    """The simulator, with minus the cost as reward and the state, as its sensors measure it, as observation.

    The observation goes on with the episode's parameters and setpoints, and leaves out what is not measured.
    A step is one whole action of the menu or, with `continuous`, inputs held for one sample. An episode terminates in
    the goal of a "reaches" task, or with info["failed"] on an action that is not admissible. It is truncated at
    `within`, at `[simulation] horizon`, or after 1000 actions.
    `reset(options={"state": ...})` chooses the start. Under a task
    that goes on in the goal, entering it ends an action only with `stop_at_goal`: see `Shield.stops_at_goal`.

    Failing is not punished beyond the formulation's own cost, so an unshielded learner may need a penalty for it.
    """

    metadata: dict[str, Any] = {"render_modes": []}

    def __init__(
        self, formulation: Formulation, continuous: bool = False, stop_at_goal: bool = True, render_mode: None = None
    ) -> None:
        core = formulation.core
        core = replace(core, tasks=core.tasks[:1] * len(core.tasks))  # Passing through the goal is no failure.
        if continuous and not core.inputs:
            raise ModelError(f"{formulation.name!r} has no inputs, so it has no continuous actions.")
        if not continuous and not core.actions and core.inputs:
            raise ModelError(
                f"{formulation.name!r} has no [actions]. For those that `synthesize` found, pass its "
                f"`verdict.formulation`. For the inputs themselves, pass continuous=True."
            )
        self.formulation, self._continuous, self._ends = formulation, continuous, core.promise.ends_at_goal
        self.stop_at_goal = stop_at_goal or self._ends
        self.samples_per_step = 1 if continuous else core.samples
        # An asynchronous vector shows the shield nothing of its members but their metadata.
        self.metadata = self.metadata | {"samples_per_step": self.samples_per_step, "stop_at_goal": self.stop_at_goal}
        if core.time != "step":
            self.metadata["dt"] = float(core.period * self.samples_per_step)
        self._simulator = sim.Simulator(with_held_inputs(core) if continuous else core, rows=1)
        self._limit = int(-(-core.horizon // core.period)) if core.horizon else _HORIZON * core.samples
        self._limit = core.within_samples or self._limit
        self._shown = np.array([not (x.hidden or x.clock) for x in core.states])
        self._sensor = np.array([float(x.sensor) for x in core.states])
        names = [w.name for w in self._simulator.uncertain]
        self._errors = [(k, names.index(x.error.name)) for k, x in enumerate(core.states) if x.sensor]
        # A parameter is measured once in an episode.
        self._fresh_errors = [(k, column) for k, column in self._errors if not core.states[k].parameter]
        self._in_goal = Compiled([(core.tasks[0].goal if core.tasks else None) or FALSE], core.symbols)
        # The state that ends an episode may be beyond any range that can be left.
        ends = np.array([x.box if x.periodic or x.saturate else (-np.inf, np.inf) for x in core.states])
        low, high = (ends + np.outer(self._sensor, [-1, 1]))[self._shown].T
        self.observation_space = spaces.Box(low, high, dtype=np.float64)
        self._low, self._high = limits(core.inputs)[:2]
        self.action_space = (
            spaces.Box(self._low, self._high, dtype=np.float64) if continuous else spaces.Discrete(len(core.actions))
        )
        uncertain = [w.symbol for w in self._simulator.uncertain]
        self._offers = Compiled([action.when for action in core.actions], [*core.symbols, *uncertain])
        self.state = np.empty(0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        if options and "state" in options:
            self.state = read_state(self.formulation, options["state"])
        else:
            self.state = self._draw_start()
        self._uncertain, self._seeds = self._simulator.draw(rng, 1), rng.integers(2**63, size=1).astype(np.uint64)
        self._samples, self._holding = 0, False
        self._draw_errors(self._errors)
        return self._measure(), {}

    def _draw_start(self) -> np.ndarray:
        """One of the task's starts. If the goal ends an episode, one outside it is preferred."""
        core = self.formulation.core
        kinds = max(len(core.tasks[0].starts or ()) if core.tasks else 0, 1)
        starts = self.np_random.permutation(start_states(core, self.np_random, _DRAWS * kinds))
        return starts[self._in_goal(starts)[:, 0].argmin() if self._ends else 0]

    def _measure(self) -> np.ndarray:
        if len(self.formulation.core.tasks) > 1:
            self._holding = not self.stop_at_goal or bool(self._in_goal(self.state)[0])
        measured = self.state.copy()
        for state, column in self._errors:  # The laws read what the agent sees.
            measured[state] += self._uncertain[0, column]
        return measured[self._shown]

    def _draw_errors(self, errors: list[tuple[int, int]]) -> None:
        for state, column in errors:
            self._uncertain[0, column] = self.np_random.uniform(-1, 1) * self._sensor[state]

    def action_masks(self) -> np.ndarray:
        """Which actions of the menu are offered."""
        return self._offers(np.concatenate([self.state, self._uncertain[0]])) > 0

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not len(self.state):
            raise gymnasium.error.ResetNeeded("Call `reset` before `step`.")
        start, index = self.state, 0
        if self._continuous:
            start = np.concatenate([start, np.clip(np.reshape(action, self._low.shape), self._low, self._high)])
        else:
            index = action_index(action, self.formulation.actions)
        outcome = self._simulator.run(start, index + sim.HOLDING * self._holding, self._uncertain, self._seeds)
        self.state, flags = outcome.states[0, : len(self.state)], int(outcome.flags[0])
        self._samples += int(outcome.samples[0])
        failed, goal = bool(flags & sim.INADMISSIBLE), bool(flags & sim.GOAL)
        terminated = failed or (goal and self._ends)
        self._draw_errors(self._fresh_errors)
        info = {"failed": failed, "is_success": goal and not failed}
        return self._measure(), -float(outcome.costs[0]), terminated, self._samples >= self._limit, info
