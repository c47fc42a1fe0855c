"""How an environment's observations and actions correspond to a formulation's states, actions and inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from safeagent.model.errors import ModelError
from safeagent.shield import Shield
from safeagent.shield.continuous import limits

Reader = Callable[[Any], Any]


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each environment inside it."""
    yield env
    if isinstance(env, Wrapper | VectorWrapper):
        yield from layers(env.env)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Vector environments of one class share their metadata, so an attribute is the better witness.
    stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))


def as_it_is(observation: Any) -> Any:
    return observation


def _has_singles(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_has_singles, space.values() if isinstance(space, spaces.Dict) else space)) > 0
    if space.dtype == np.float16:
        raise ModelError(f"no proof covers the rounding in {space}. Have the environment use float32 or float64.")
    return space.dtype is None or space.dtype == np.float32  # With no type, the shorter is the safe guess.


class Adapter:
    """Checks that the two fit. The arguments are those of `ShieldWrapper`."""

    state: Reader
    samples: int
    command: Reader | None
    single: bool  # The observations are float32.
    rounds_inputs: bool  # The actions are.
    rounds: bool  # The shield must allow for float32 at each step.
    takes_inputs: bool  # The environment takes the inputs. Otherwise it takes an action, and runs its law itself.
    continuous: bool  # The agent proposes inputs.
    first: int  # The environment's number for the first action.
    action_space: spaces.Space[Any]  # The agent's.
    _dtype: Any
    _limits: np.ndarray

    def __init__(
        self,
        shield: Shield,
        observations: spaces.Space[Any],
        actions: spaces.Space[Any],
        state: Reader | None,
        command: Reader | None,
        menu: bool,
        samples: int,
    ) -> None:
        if not hasattr(shield, "formulation") or not hasattr(shield, "start"):
            raise ModelError(f"expected a Shield, and got {type(shield).__name__}. Pass Shield(verdict.certificate).")
        core, names = shield.formulation.core, shield.formulation.states
        if state is None and observations.shape != (len(names),):
            raise ModelError(
                f"the observations are {observations}, and a state is a number for each of {', '.join(names)}. "
                f"Pass state=, a function from an observation to those numbers."
            )
        if not isinstance(samples, Integral) or samples < 1 or core.samples % samples:
            raise ModelError(f"samples={samples!r}: a step must be a whole part of an action's {core.samples} samples.")
        self.state, self.samples, self.command = state or as_it_is, samples, command
        self.single, self.rounds_inputs = _has_singles(observations), _has_singles(actions)
        self.takes_inputs = command is not None or not isinstance(actions, spaces.Discrete)
        self.continuous = isinstance(actions, spaces.Box) and command is None and not menu
        self.rounds = self.single or (self.continuous and self.rounds_inputs)
        self.first = int(actions.start) if isinstance(actions, spaces.Discrete) and command is None else 0
        self.action_space = actions if self.continuous or not self.takes_inputs else spaces.Discrete(len(core.actions))
        self._dtype = actions.dtype
        self._limits = limits(core.inputs)[2:] if actions.dtype == np.float32 else limits(core.inputs)[:2]
        if not self.takes_inputs and getattr(actions, "n", None) != len(core.actions):
            raise ModelError(
                f"the environment's actions are {actions}, and the menu is {', '.join(shield.actions)}. List the same "
                f"actions in the same order, or pass command=, a function from the inputs to the environment's action."
            )
        if self.takes_inputs and command is None:
            _require_inputs(shield, actions)
        if self.takes_inputs and samples > 1:
            raise ModelError(f"samples={samples}: inputs are held for one sample, so each step must be one.")
        if self.takes_inputs and core.time == "continuous" and not self.continuous:
            raise ModelError(
                "the certificate is about continuous feedback, and this environment holds each input for a step. "
                "Add that step as [timing] period, and prove it again."
            )

    def proposal(self, action: np.ndarray) -> np.ndarray:
        """The agent's inputs. They stay float32 only where the proof covers a law that is rounded to that."""
        return action.astype(float) if action.dtype == np.float32 and not self.rounds_inputs else action

    def order(self, inputs: np.ndarray) -> Any:
        """The environment's action for these inputs."""
        if self.command is not None:
            return self.command(inputs)
        return inputs.clip(*self._limits).astype(self._dtype)  # Rounding would take 0.1 past a limit of 0.1.


def _require_inputs(shield: Shield, actions: spaces.Space[Any]) -> None:
    inputs = shield.formulation.core.inputs
    if not isinstance(actions, spaces.Box) or actions.shape != (len(inputs),) or actions.dtype.kind != "f":
        raise ModelError(
            f"the environment's actions are {actions}, and the inputs are {', '.join(u.name for u in inputs)}. "
            f"Pass command=, a function from the inputs to the environment's action."
        )
    for u, low, high, least, most in zip(inputs, *limits(inputs)[2:], actions.low, actions.high, strict=True):
        if low < least or high > most:
            raise ModelError(
                f"input.{u.name} is proved on [{low:g}, {high:g}], and the environment takes [{least:g}, {most:g}]. "
                f"Narrow the input's range, or put the shield inside any wrapper that rescales actions."
            )
