"""What an environment and its wrappers declare. Nothing here resets, steps, copies or sends a message to one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from safeagent.model.errors import ModelError


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each environment that it wraps, from the outside in."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)


def stacks(env: Any) -> list[list[Any]]:
    """The layers from `env` down to each plant. A vector's members are seen only if they are in this process."""
    outer = list(layers(env))
    if isinstance(outer[-1], SyncVectorEnv):
        return [[*outer[:-1], *layers(member)] for member in outer[-1].envs]
    return [outer]


def declared(layer: Any, name: str) -> Any:
    """An attribute of the layer itself or, for a plant, an entry of its metadata. None if there is neither.

    A `__getattr__` is never tried, since it may forward the question to a simulator or a robot. Nor is `__dict__`:
    once it has been asked for, Python reads the layer's attributes more slowly, which added 12 % to a CartPole step.
    """
    with suppress(AttributeError):
        if (value := object.__getattribute__(layer, name)) is not None:
            return value
    return None if isinstance(layer, gymnasium.Wrapper | VectorWrapper) else layer.metadata.get(name)


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The observations and the actions of one environment."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """That of the outermost layer that has one of its own."""
    for layer in layers(env):
        mode = layer.metadata.get("autoreset_mode")
        if isinstance(layer, VectorWrapper) and mode not in (None, layer.env.metadata.get("autoreset_mode")):
            return AutoresetMode(mode)
    # Vector environments of one class share their metadata, so an attribute is the better witness.
    if (mode := declared(env.unwrapped, "autoreset_mode")) is None:
        raise ModelError(
            "this vector does not say when it resets, so the shield cannot tell which actions reach a plant. Put a "
            'gymnasium.vector.AutoresetMode in its metadata["autoreset_mode"].'
        )
    return AutoresetMode(mode)
