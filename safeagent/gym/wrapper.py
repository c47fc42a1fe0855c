"""One environment behind a shield."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from safeagent.gym.adapter import Adapter, advise, coins
from safeagent.gym.reading import Reader
from safeagent.gym.spec import restored, spec_of
from safeagent.model.errors import ModelError
from safeagent.shield import Record, Shield, Status, Violation
from safeagent.shield.episode import BaseEpisode

Env = gymnasium.Env[Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def _info(proposed: Any, executed: Any, intervened: bool, violated: bool) -> dict[str, Any]:
    return {"proposed_action": proposed, "executed_action": executed, "intervened": intervened, "violated": violated}


class ShieldWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Executes only what the shield allows, whoever calls `step`, and monitors every step.

    With Discrete actions, the k-th is the k-th of the menu. With a Box, an action is the inputs, held for one step,
    and passes unchanged if that provably keeps the guarantee. Put this inside any wrapper that changes actions.

        state         a function from an observation to the state. By default the observation is the state
        parameters    a function from an observation to a dict of the task's parameters, or such a dict
        menu          over a Box, let the agent choose among the menu's laws, as Discrete actions
        command       a function from the inputs to the environment's action. The agent then chooses from the menu
        samples       how many samples one step is: 1, unless the environment has `samples_per_step`
        stop_at_goal  whether a step of several samples ends on entering the goal, unless the environment says so
        check         hold the environment's `dt`, if it has one, to the period that was proved

    Wrapping never resets, steps or copies `env`. The monitor finds a mismatch in the transitions that really happen.
    An action that spans several steps runs to its end: until then it is the only one allowed. Each step's info has
    "proposed_action", "executed_action", "intervened" and "violated"; `record` has the counts and the log.
    """

    def __init__(
        self,
        env: Env,
        shield: Shield,
        state: Reader | None = None,
        *,
        parameters: Reader | Mapping[str, Any] | None = None,
        menu: bool = False,
        command: Reader | None = None,
        samples: int | None = None,
        stop_at_goal: bool | None = None,
        check: bool = True,
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise ModelError("this is a vector environment. Wrap it in VectorShieldWrapper.")
        super().__init__(env)
        self._arguments: dict[str, Any] = {
            "shield": shield, "state": state, "parameters": parameters, "menu": menu, "command": command,
            "samples": samples, "stop_at_goal": stop_at_goal, "check": check,
        }  # fmt: skip
        self.adapter = Adapter(env, **self._arguments)
        self.action_space, self.record = self.adapter.action_space, Record()
        self.episode: Any = None
        self._in_step = False  # False until a reset, and from when anything but the monitor raises.
        self._over = False  # The environment has ended an episode whose promise may have ended too.
        self._direct = False  # An action that the episode finds `passing` goes straight to the environment.
        self._read: Reader | None = None  # The adapter's `quick_state`.
        self._passed_infos = [_info(index, index, False, False) for index in range(len(shield.actions))]
        self._rng = coins(None)

    @property
    def shield(self) -> Any:
        """The one given, or one with its settings whose proof also covers this environment's rounding to float32."""
        return self.adapter.shield

    @cached_property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """`gymnasium.make` gives a shielded environment from this, also after a round trip through JSON."""
        return spec_of(self, self._arguments)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        adapter, self._in_step, self._direct, self._over = self.adapter, False, False, False
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = coins(seed)
        state, start = adapter.begin(observation)
        episode = self.episode = adapter.shield.start(start, rng=self._rng, record=self.record, single=adapter.rounds)
        if adapter.watches and episode.status < Status.GOAL:
            adapter.watch(observation, state)
        self._direct = adapter.passes_actions_on and isinstance(episode, BaseEpisode)
        self._read = adapter.quick_state
        self._in_step = True
        if self._direct:
            episode.find_passing(state, adapter.samples)
        return observation, info

    def action_masks(self) -> np.ndarray:
        """Booleans by action of the menu. `Discrete.sample` wants them as int8."""
        if not self._in_step:
            raise gymnasium.error.ResetNeeded("Call `reset` before `action_masks`.")
        mask: np.ndarray = self.episode.allowed()
        return mask

    def step(self, action: Any) -> Step:
        episode = self.episode
        try:
            passes = self._direct and episode.passing >> (index := operator.index(action)) & 1
        except (TypeError, ValueError):
            passes = False
        if not passes:
            return self._decided_step(action)
        try:
            observation, reward, terminated, truncated, info = self.env.step(index)
            state = observation if self._read is None else self._read(observation)
        except BaseException:
            self._in_step = self._direct = False
            raise
        if not (terminated or truncated) and episode.passed(index, state):
            ours = self._passed_infos[index].copy()
        else:
            episode.filter(index)
            self._observe(observation, state, terminated or truncated)
            ours = _info(index, index, False, episode.violated)
        return observation, reward, terminated, truncated, {**info, **ours} if info else ours

    def _decided_step(self, action: Any) -> Step:
        if self._over or not self._in_step:
            raise gymnasium.error.ResetNeeded("Call `reset` before `step`, and again when an episode has ended.")
        try:
            action = np.array(action, ndmin=1) if self.adapter.continuous else operator.index(action)
        except TypeError:
            raise ModelError(f"the actions are {self.action_space}, and this is {action!r:.200}.") from None
        executed, order = self._filter(action)
        self._in_step = False
        observation, reward, terminated, truncated, info = self.env.step(order)
        state = observation if self._read is None else self._read(observation)
        self._observe(observation, state, terminated or truncated)
        ours = _info(action, executed, self.episode.intervened, self.episode.violated)
        return observation, reward, terminated, truncated, {**info, **ours}

    def _filter(self, action: Any) -> tuple[Any, Any]:
        """What is executed, in the agent's terms and in the environment's."""
        adapter, episode = self.adapter, self.episode
        if not adapter.continuous:
            executed = episode.filter(action - adapter.first) + adapter.first
            return executed, adapter.order(episode.inputs) if adapter.takes_inputs else executed
        executed = episode.filter(adapter.proposal(action))
        if executed.dtype is not action.dtype and action.dtype == np.float32:
            executed = adapter.order(executed)
        if adapter.largest_inputs is not None and episode.action is not None:
            adapter.require_small(executed)
        return executed, executed.copy()

    def _observe(self, observation: Any, state: Any, ended: bool) -> None:
        adapter, episode, covered = self.adapter, self.episode, state is not None
        self._in_step = False
        adapter.require_same_floats(observation)
        state, self._in_step = state if covered else adapter.state(observation), True
        try:
            episode.observe(state, adapter.samples)
        except Violation as violation:
            advise(violation)
            raise
        if not covered and episode.status < Status.GOAL and not episode.violated:
            self._in_step = False
            adapter.watch(observation, state)
            self._in_step = True
        # An environment that now resets itself would begin a new episode under a promise that has ended.
        if ended and (episode.done or getattr(episode, "perhaps_done", False)):
            self._over = True
        elif self._direct:
            episode.find_passing(state, adapter.samples)


def from_spec(env: Env, kind: str, **arguments: Any) -> Any:
    return restored("class", kind)(env, **{name: restored(name, value) for name, value in arguments.items()})
