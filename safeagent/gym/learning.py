"""A bare simulator behind LL: no equations and no proof, only candidates for a Lyapunov function."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from safeagent.gym.reading import Reader, as_it_is
from safeagent.gym.timing import declared_step
from safeagent.ll.adaptive import AdaptiveLL
from safeagent.ll.base import RULED_OUT, Functions
from safeagent.model.errors import ModelError
from safeagent.shield import Record

_MOST_INPUTS = 3  # For a Box with more, the user lists the actions.


class LLWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Lets the agent choose only among actions that descend on a candidate, and learns which do: see `AdaptiveLL`.

    It bounds how many episodes miss the goal, and promises nothing about safety. Raises NoLyapunovFunction once every
    candidate is ruled out.

        candidates  functions of the state that fall toward the goal: text, sympy or callables. Or a saved AdaptiveLL
        states      names for the numbers of the state, which formulas may use. By default x0, x1, ...
        state       a function from an observation to the state. By default the observation is the state
        goal        a function from the state to whether it is in the goal. By default info["is_success"] says,
                    and where there is none, terminating is reaching the goal
        actions     the environment's actions to choose from, which the agent then numbers from 0. By default all of a
                    Discrete space, or each combination of the ends and the middle of a Box

    Further settings go to `AdaptiveLL`. The info and `record` are those of `ShieldWrapper`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        candidates: Functions | AdaptiveLL,
        states: Sequence[Any] | None = None,
        *,
        state: Reader | None = None,
        goal: Reader | None = None,
        actions: Sequence[Any] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ModelError(f"expected a single Gymnasium environment, and got {type(env).__name__}.")
        super().__init__(env)
        declared_step(env)  # LL, too, must see each reset, and what its own action did.
        self._read, self._goal = state or as_it_is, goal
        self.actions = _usual_actions(env.action_space) if actions is None else list(actions)
        if actions is not None or not isinstance(env.action_space, spaces.Discrete):
            self.action_space = spaces.Discrete(max(len(self.actions), 1))
        self._first = int(getattr(self.action_space, "start", 0))
        if isinstance(candidates, AdaptiveLL):
            if len(candidates.actions) != len(self.actions) or settings or states:
                raise ModelError(f"this LL has its own states and settings, and {len(candidates.actions)} actions.")
            self.ll = candidates
        else:
            names = _usual_names(env.observation_space, state) if states is None else states
            self.ll = AdaptiveLL(candidates, actions=len(self.actions), states=names, **settings)
        self.record = Record()
        self._state: Any = None
        self._steps, self._over = 0, False  # LL has no more to say in this episode.

    def _state_of(self, observation: Any) -> np.ndarray:
        return np.array(self._read(observation), float, ndmin=1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._state is not None and self._steps and not self._over:
            self.ll.give_up(self._state)  # A time limit outside this wrapper shows only as an early reset.
        self._state = None
        observation, info = self.env.reset(seed=seed, options=options)
        self._state, self._steps = self._state_of(observation), 0
        self._over = self._goal is not None and bool(self._goal(self._state))
        self.ll.start()
        self.record.episodes += 1
        return observation, info

    def action_masks(self) -> np.ndarray:
        """Booleans by action. Once the goal has been entered, every action is allowed."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call `reset` first.")
        return np.ones(len(self.actions), bool) if self._over else self.ll.allowed(self._state)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        allowed, before = self.action_masks(), self._state
        try:
            proposed = operator.index(action) - self._first
        except TypeError:
            proposed = -1
        if not 0 <= proposed < len(allowed):
            raise ModelError(f"the actions are {self.action_space}, and this is {action!r:.200}.")
        executed = proposed if allowed[proposed] else int(allowed.argmax())
        if executed != proposed:
            self.record.add(("intervention", RULED_OUT, self._steps, before.tolist(), proposed, executed))
        self._state = None  # If anything below raises, the episode is out of step until a reset.
        observation, reward, terminated, truncated, info = self.env.step(copy.copy(self.actions[executed]))
        after, ended = self._state_of(observation), bool(terminated or truncated)
        if not self._over:
            self._over = bool(info.get("is_success", terminated) if self._goal is None else self._goal(after))
            self.ll.observe(before, executed, after, self._over, ended)
        self._state, self._steps, self._over = after, self._steps + 1, self._over or ended
        self.record.steps += 1
        info = {**info, "proposed_action": action, "executed_action": executed + self._first}
        return observation, reward, terminated, truncated, info | {"intervened": executed != proposed}


def _usual_actions(space: spaces.Space[Any]) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return list(range(int(space.start), int(space.start + space.n)))
    if not (isinstance(space, spaces.Box) and space.is_bounded() and space.low.size <= _MOST_INPUTS):
        raise ModelError(f"LL chooses among a few actions, and these are {space}. List some, with actions=.")
    ends = zip(space.low.flat, space.high.flat, strict=True)
    levels = [dict.fromkeys([low, low / 2 + high / 2, high]) for low, high in ends]
    return [np.array(choice, space.dtype).reshape(space.shape) for choice in itertools.product(*levels)]


def _usual_names(space: spaces.Space[Any], state: Reader | None) -> list[str]:
    if state is not None or space.shape is None or len(space.shape) > 1:
        raise ModelError(
            "LL needs a state that is a list of numbers. Pass state=, a function from an observation to those numbers, "
            "and states=, a name for each."
        )
    return [f"x{k}" for k in range(int(np.prod(space.shape)))]
