"""One environment behind a shield."""

from __future__ import annotations

import copy
import operator
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from safeagent.gym.adapter import Adapter, Reader, layers
from safeagent.gym.conformance import check_conformance
from safeagent.gym.rounding import covering
from safeagent.model.errors import ModelError
from safeagent.shield import Record, Shield

Env = gymnasium.Env[Any, Any]


def coins(seed: Any) -> np.random.Generator:
    """The generator for `probability`. It follows the seed of `reset`, but is not the environment's stream."""
    return np.random.default_rng(None if seed is None else [*(s or 0 for s in np.ravel(seed).tolist()), 1])


class ShieldWrapper(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Executes only what the shield allows, whoever calls `step`, and monitors every step.

    With Discrete actions, the k-th is the k-th of the menu. With a Box, an action is the inputs, held for one step,
    and passes unchanged if that provably keeps the guarantee. Put this inside any wrapper that changes actions.

        state    a function from an observation to the state. By default the observation is the state
        menu     over a Box, let the agent choose among the menu's laws, as Discrete actions
        command  a function from the inputs to the environment's action. The agent then chooses from the menu
        samples  how many samples one step is: 1, unless the environment has `samples_per_step`
        check    first try a copy of the environment against the model, and raise ModelError if they differ

    An action that spans several steps runs to its end: until then it is the only one allowed. Each step's info has
    "proposed_action", "executed_action", "intervened" and "violated"; `record` has the counts and the log.
    """

    def __init__(
        self,
        env: Env,
        shield: Shield,
        state: Reader | None = None,
        *,
        menu: bool = False,
        command: Reader | None = None,
        samples: int | None = None,
        check: bool = True,
    ) -> None:
        settings: dict[str, Any] = {"state": state, "menu": menu, "command": command, "samples": samples}
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, shield=shield, check=check, **settings
        )
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise ModelError("this is a vector environment. Wrap it in VectorShieldWrapper.")
        if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers(env)):
            raise ModelError("the shield would not see this environment's resets. Put Autoreset outside the shield.")
        gymnasium.Wrapper.__init__(self, env)
        samples = getattr(env.unwrapped, "samples_per_step", 1) if samples is None else samples
        self.adapter = Adapter(shield, env.observation_space, env.action_space, state, command, menu, samples)
        if samples > 1 and getattr(env.unwrapped, "stop_at_goal", False) and not getattr(shield, "stops_at_goal", True):
            raise ModelError(
                "this certificate's actions run through the goal. Give the environment stop_at_goal=False."
            )
        self.action_space = self.adapter.action_space
        shield = covering(shield, self.adapter)
        self.shield, self.record = shield, Record()
        self.episode: Any = None
        self._rng = coins(None)
        if check:
            check_conformance(env, lambda twin: ShieldWrapper(twin, copy.deepcopy(shield), check=False, **settings))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.episode = None
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = coins(seed)
        state = self.adapter.state(observation)
        self.episode = self.shield.start(state, rng=self._rng, record=self.record, single=self.adapter.rounds)
        return observation, info

    def action_masks(self) -> np.ndarray:
        """Booleans by action of the menu. `Discrete.sample` wants them as int8."""
        if self.episode is None:
            raise gymnasium.error.ResetNeeded("Call `reset` before `action_masks`.")
        mask: np.ndarray = self.episode.allowed()
        return mask

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        adapter, episode = self.adapter, self.episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("Call `reset` before `step`.")
        if adapter.continuous:
            action = np.array(action, ndmin=1)
            executed = episode.filter(adapter.proposal(action))
            if executed.dtype is not action.dtype and action.dtype == np.float32:
                executed = adapter.order(executed)
            order = executed.copy()
        else:
            try:
                action = operator.index(action)
            except TypeError:
                raise ModelError(f"the actions are {self.action_space}, and this is {action!r:.200}.") from None
            executed = order = episode.filter(action - adapter.first) + adapter.first
            if adapter.takes_inputs:
                order = adapter.order(episode.inputs)
        observation, reward, terminated, truncated, info = self.env.step(order)
        episode.observe(adapter.state(observation), adapter.samples)
        info = {
            **info,
            "proposed_action": action,
            "executed_action": executed,
            "intervened": episode.intervened,
            "violated": episode.violated,
        }
        return observation, reward, terminated, truncated, info
