"""The driver that answers a learner from a Gymnasium environment."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from safeagent.agents import streams
from safeagent.agents.curves import Curves
from safeagent.agents.exchange import ENDINGS
from safeagent.agents.tiles import Axis
from safeagent.agents.world import USUAL_HORIZON
from safeagent.model.errors import ModelError

Range = tuple[float, float, bool]


class Learner(Protocol):
    """What is needed of an Agent."""

    axes: list[Axis]
    actions: int
    horizon: int
    seed: int
    trials: int

    def begin(self, state: Any, mask: Any, learning: bool) -> int: ...
    def step(self, cost: float, state: Any, mask: Any, executed: int) -> int: ...
    def end(self, cost: float, state: Any, outcome: Any, mask: Any, executed: int) -> None: ...


def _reader(space: Any) -> tuple[list[Range], Callable[[Any], Any]]:
    """The range of each number in an observation, and the function that lists them."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else list(range(len(space)))
        parts = {key: _reader(space[key]) for key in keys}  # type: ignore[index]
        ranges = [entry for part, _ in parts.values() for entry in part]
        return ranges, lambda seen: np.concatenate([read(seen[key]) for key, (_, read) in parts.items()])
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low = np.asarray(space.start)
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise ModelError(f"cannot tile observations from {space}. Wrap the environment so that they are numbers.")
    whole = np.dtype(space.dtype).kind != "f"
    return [(float(a), float(b), whole) for a, b in zip(np.ravel(low), np.ravel(high), strict=True)], np.ravel


def describe(env: Any) -> tuple[list[Axis], int, int]:
    """The axes x0, x1, ... of the observations, the number of actions, and the most steps in an episode."""
    if not isinstance(space := getattr(env, "action_space", None), spaces.Discrete):
        raise ModelError(f"these learners need one environment with Discrete actions, and its actions are {space}.")
    axes = [Axis(f"x{i}", *entry) for i, entry in enumerate(_reader(env.observation_space)[0])]
    return axes, int(space.n), (env.spec and env.spec.max_episode_steps) or USUAL_HORIZON


def learn(agent: Learner, env: Any, trials: int, progress: Callable[[float], None] | None) -> Curves:
    axes, actions, _ = describe(env)
    if (len(axes), actions) != (len(agent.axes), agent.actions):
        raise ModelError(
            f"the agent has {len(agent.axes)} state entries and {agent.actions} actions, and the environment has "
            f"{len(axes)} and {actions}. Make it with Agent.for_env(env)."
        )
    read, first = _reader(env.observation_space)[1], int(env.action_space.start)
    masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
    costs, steps, outcomes = (np.zeros((1, 2 * trials), kind) for kind in (float, np.int64, np.uint8))
    for trial in range(2 * trials):
        seed = streams.generator(agent.seed, streams.WORLD, agent.trials).integers(2**31)
        seen, info = env.reset(seed=int(seed))
        action = agent.begin(read(seen), masks() if masks else info.get("action_mask", True), trial % 2 == 0)
        total = 0.0
        for step in itertools.count(1):
            seen, reward, terminated, truncated, info = env.step(action + first)
            cost, executed = -float(reward), int(info.get("executed_action", action + first)) - first
            total += cost
            mask = True if terminated else masks() if masks else info.get("action_mask", True)
            if terminated or truncated or step == agent.horizon:
                break
            action = agent.step(cost, read(seen), mask, executed)
        outcome: Any = "failure" if info.get("failed") else "goal" if terminated else "time limit"
        agent.end(cost, read(seen), outcome, mask, executed)
        costs[0, trial], steps[0, trial], outcomes[0, trial] = total, step, ENDINGS[outcome]
        if progress is not None:
            progress((trial + 1) / (2 * trials))
    return Curves(costs, steps, outcomes)
