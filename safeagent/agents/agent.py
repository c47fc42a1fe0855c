"""One learner, driven from Python: by Gymnasium, or by a user's own loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from safeagent.agents import td
from safeagent.agents.curves import Curves
from safeagent.agents.exchange import ENDINGS, MOVED, STARTED, new_exchange
from safeagent.agents.settings import read_settings, require_count, require_memory
from safeagent.agents.tiles import Axis
from safeagent.model.archive import read_archive, restore, write_archive
from safeagent.model.errors import ModelError, located

KIND = "safeagent agent"


class Agent:
    """Sarsa(λ) or Q(λ) on tiles or a table. It minimises cost. `settings` are the keys of a [learning] table.

    `axes` has (name, low, high), or (name, low, high, True) for whole numbers, for each entry of a state.

        action = agent.begin(state, mask)
        action = agent.step(cost, state, mask)     # And so on, until
        agent.end(cost, state, "goal")
    """

    def __init__(
        self, axes: Sequence[Sequence[Any]], actions: int, *, seed: int = 0, horizon: int = 1_000, **settings: Any
    ) -> None:
        try:
            self.axes = [Axis(str(name), float(low), float(high), *map(bool, rest)) for name, low, high, *rest in axes]
        except (TypeError, ValueError):
            self.axes = []
        if not self.axes or not all(axis.low <= axis.high for axis in self.axes):
            raise ModelError(f"axes={axes!r:.200}: give (name, low, high) for each entry of a state.")
        self.actions, self.horizon = require_count("actions", actions), require_count("horizon", horizon)
        self.seed, self.trials = require_count("seed", seed, 0), 0
        self.settings = read_settings(settings)
        self.rule = td.make_rule(self.axes, self.actions, self.settings, 1.0, self.horizon)
        require_memory(td.bytes_per_run(self.rule))
        self.memory = td.new_memory(self.rule, seed, [0])
        self._exchange, self._acting = new_exchange(1, len(self.axes), self.actions), False

    @staticmethod
    def for_env(env: Any, *, seed: int = 0, **settings: Any) -> Agent:
        """An agent for a Gymnasium environment with discrete actions. The discount is 0.99 unless it is set."""
        from safeagent.agents.environment import describe

        axes, actions, horizon = describe(env)
        settings = {"horizon": horizon, "discount": 0.99} | settings
        return Agent(axes, actions, seed=seed, **settings)

    def learn(self, env: Any, trials: int, progress: Callable[[float], None] | None = None) -> Curves:
        """Make learning trials in a Gymnasium environment, each followed by a test trial. Cost is minus the reward.

        It keeps to `action_masks()` where there is one, and credits the action that a shield executed.
        """
        from safeagent.agents.environment import learn

        return learn(self, env, require_count("trials", trials), progress)

    def _tell(self, memory: td.Memory, exchange: Any, event: int, state: Any, mask: Any) -> int:
        try:
            exchange.state[0], exchange.mask[0] = state, mask
            fits = np.size(state) == len(self.axes) and not math.isnan(exchange.state.sum() + exchange.cost[0])
        except (TypeError, ValueError):
            fits = False
        if not fits or (mask is not True and not exchange.mask.any()):
            names = ", ".join(axis.name for axis in self.axes)
            raise ModelError(
                f"expected a state of {len(self.axes)} numbers ({names:.200}), a cost that is a number, and a mask of "
                f"{self.actions} booleans that allows something. "
                f"Got {state!r:.200}, {exchange.cost[0]} and {mask!r:.200}."
            )
        exchange.event[0] = event
        td.respond(self.rule, memory, exchange)
        return int(exchange.action[0])

    def begin(self, state: Any, mask: Any = True, learning: bool = True) -> int:
        """Start a trial, and choose its first action. Without `learning` the agent is greedy, and learns nothing."""
        self._exchange.learning[0], self._exchange.cost[0] = learning, 0.0
        action, self._acting = self._tell(self.memory, self._exchange, STARTED, state, mask), True
        return action

    def _report(self, cost: float, executed: int | None) -> None:
        if not self._acting:
            raise ModelError("no trial is under way. Call `begin` first.")
        if executed is not None:
            if not 0 <= executed < self.actions:
                raise ModelError(f"executed={executed}: an action is an index from 0 to {self.actions - 1}.")
            self._exchange.action[0] = executed
        self._exchange.cost[0] = cost

    def step(self, cost: float, state: Any, mask: Any = True, executed: int | None = None) -> int:
        """Learn from the last action, or from the one `executed` in its place, and choose the next."""
        self._report(cost, executed)
        return self._tell(self.memory, self._exchange, MOVED, state, mask)

    def end(
        self, cost: float, state: Any, outcome: Literal["goal", "failure", "time limit"] = "goal",
        mask: Any = True, executed: int | None = None,
    ) -> None:  # fmt: skip
        """Learn from the last action of a trial. After a time limit, what would have followed is estimated."""
        if outcome not in ENDINGS:
            raise ModelError(f"outcome={outcome!r}: give one of {', '.join(map(repr, ENDINGS))}.")
        self._report(cost, executed)
        self._tell(self.memory, self._exchange, ENDINGS[outcome], state, mask)
        self._acting, self.trials = False, self.trials + 1

    def values(self, state: Any) -> np.ndarray:
        """The estimated cost to go of each action. This changes nothing, even within a trial."""
        memory = self.memory
        scratch = memory._replace(
            **{name: getattr(memory, name).copy() for name in ("stream", "taken", "tiles", "values")}
        )
        self._tell(scratch, new_exchange(1, len(self.axes), self.actions), STARTED, state, True)
        return scratch.values[0]

    def act(self, state: Any, mask: Any = True) -> int:
        """The first allowed action of least estimated cost."""
        if np.shape(mask) not in ((), (self.actions,)) or not np.any(mask):
            raise ModelError(f"mask={mask!r:.200}: give {self.actions} booleans that allow something.")
        allowed = np.flatnonzero(np.broadcast_to(mask, self.actions))
        return int(allowed[self.values(state)[allowed].argmin()])

    def lasting(self) -> Mapping[str, np.ndarray]:
        return {name: getattr(self.memory, name) for name in td.LASTING}

    def save(self, path: str | Path) -> None:
        """Write the agent to a file that runs no code. One saved between trials goes on exactly as it would have."""
        header = {name: getattr(self, name) for name in ("axes", "actions", "seed", "horizon", "trials")}
        write_archive(
            path, KIND, header | {"settings": self.settings.model_dump(exclude_defaults=True)}, self.lasting()
        )

    @staticmethod
    def load(path: str | Path) -> Agent:
        with located(str(path)):
            header, arrays = read_archive(path, KIND)
            try:
                keys = {"seed": header["seed"], "horizon": header["horizon"], **header["settings"]}
                agent = Agent(header["axes"], header["actions"], **keys)
                agent.trials = require_count("trials", header["trials"], 0)
            except (LookupError, TypeError) as error:
                raise ModelError(f"its header is damaged ({error}). Save it again.") from None
            restore(agent.lasting(), arrays)
            return agent
