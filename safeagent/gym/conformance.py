"""A short run of a copy of an environment, to tell early whether it is the model."""

import copy
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from safeagent.model.errors import ModelError
from safeagent.shield import OutsideRegion

STEPS = 100


def check_conformance(env: Any, wrap: Callable[[Any], Any]) -> None:
    """Drive a copy of `env`, shielded by `wrap`, with a random agent. Raises ModelError if the shield objects.

    The environment itself is never reset or stepped, and the global generators are left as they were.
    """
    generators = random.getstate(), np.random.get_state()
    try:
        if (twin := _copy(env)) is not None:
            _run(wrap(twin))
    except OutsideRegion as error:
        raise ModelError(
            f"the environment is not the proved model. In a trial run of a copy, {error} Check state=, samples= and "
            f"the order of the actions, too. To wrap it all the same, pass check=False."
        ) from error
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _copy(env: Any) -> Any:
    try:
        twin = SyncVectorEnv(env.env_fns[:1]) if isinstance(env, AsyncVectorEnv) else copy.deepcopy(env)
    except Exception as error:  # It holds a file, a connection or a window, each of which fails in its own way.
        warnings.warn(
            f"The environment cannot be copied ({error}), so it was not tried against the model. The monitor still "
            f"checks every step. Pass check=False to skip the trial.",
            stacklevel=4,
        )
        return None
    for one in getattr(twin.unwrapped, "envs", [twin]):
        if one.render_mode == "human":
            one.unwrapped.render_mode = None
    return twin


def _run(env: Any) -> None:
    env.action_space.seed(0)
    env.reset(seed=0)
    count = env.num_envs if isinstance(env, VectorEnv) else 1
    for step in range(1, max(STEPS // count, 5) + 1):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if np.any(terminated) or np.any(truncated) or step % (STEPS // 2) == 0:
            env.reset()
