"""Watches what really reaches the plant inside a shielded environment, and holds it to a shield of its own.

So a wrapper is caught whatever it reports in `info`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorActionWrapper, VectorEnv, VectorObservationWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from safeagent.gym import ShieldWrapper, VectorShieldWrapper
from safeagent.gym.layers import autoreset_mode, layers, spaces_of
from safeagent.gym.reading import as_it_is, has_singles
from safeagent.gym.timing import declared_step
from safeagent.model.errors import ModelError
from safeagent.regions import Regions
from safeagent.shield import OutsideRegion, Record, Shield, Status
from safeagent.testing.values import named

Array = np.ndarray
Function = Callable[[Any], Any]

_TRANSLATORS = (gymnasium.ActionWrapper, gymnasium.ObservationWrapper, VectorActionWrapper, VectorObservationWrapper)


def wrapper_in(env: Any) -> Any:
    return next((layer for layer in layers(env) if isinstance(layer, ShieldWrapper | VectorShieldWrapper)), None)


class _Lenient(np.random.Generator):
    """Under `probability` the wrapper's own coin is hidden, so descent is never forced unless it always is."""

    def random(self, *arguments: Any) -> Any:  # type: ignore[override]
        return 1 - 2.0**-53


class Referee:
    """Takes over `reset` and `step` of the plant: the innermost environment that speaks the shield's language."""

    def __init__(
        self, env: Any, shield: Shield, regions: Regions, state: Function | None, command: Function | None
    ) -> None:
        self.shield, self.regions, self.wrapper = shield, regions, wrapper_in(env)
        adapter = self.wrapper and self.wrapper.adapter
        below = list(layers(env if self.wrapper is None else self.wrapper.env))
        plant: Any = next((layer for layer in below if self.wrapper and isinstance(layer, _TRANSLATORS)), below[-1])
        self._read = state or (adapter.state if adapter else as_it_is)
        self._adapter = None if state else adapter
        self._command = command or (adapter and adapter.command)
        self._samples = adapter.samples if adapter else declared_step(plant).samples or 1
        self.vector = isinstance(plant, VectorEnv)
        self.mode = autoreset_mode(plant) if self.vector else AutoresetMode.DISABLED
        self._seen, self._orders = spaces_of(plant)
        self._by_menu = isinstance(spaces_of(self.wrapper or env)[1], spaces.Discrete)
        if not isinstance(self._orders, spaces.Discrete | spaces.Box) and self._command is None:
            raise ModelError(
                f"the plant's actions are {self._orders}. Pass command=, from the inputs to such an action."
            )
        self.episodes: list[Any] = [None] * (plant.num_envs if self.vector else 1)  # None: nothing is promised.
        self._fresh = np.zeros(len(self.episodes), bool)  # These reset themselves on the next step.
        self.resets = self.steps = 0
        self.promised_steps = 0  # Those on which some episode had a promise to keep.
        self.proposal: Any = None
        self._plant, self._own = plant, {name: vars(plant)[name] for name in ("reset", "step") if name in vars(plant)}
        self._reset, self._step, plant.reset, plant.step = plant.reset, plant.step, self.reset, self.step

    def release(self) -> None:
        """Give the plant its own `reset` and `step` back."""
        del self._plant.reset, self._plant.step
        vars(self._plant).update(self._own)

    def _states(self, observation: Any) -> list[Any]:
        return list(self._read(observation)) if self.vector else [self._read(observation)]

    def _start(self, observation: Any, fresh: Array) -> None:
        if self._adapter is None:
            starts = self._states(observation)
        else:  # With the parameters.
            found = self._adapter.begin(observation, fresh)[1]
            starts = list(found) if self.vector else [found]
        single = has_singles(self._seen)
        for lane in np.flatnonzero(fresh):
            self.episodes[lane] = self.shield.start(starts[lane], _Lenient(np.random.PCG64(0)), Record(1), single)

    def row(self, lane: int) -> Array:
        """A value for each of `core.names`. A state that is not measured is in the middle of its estimate."""
        episode, core = self.episodes[lane], self.regions.core
        known = dict(zip(self.shield.states, episode.state, strict=True))
        known |= zip(self.shield.parameters, episode.parameters, strict=True)
        if hidden := [x.name for x in core.states if x.hidden]:
            known |= zip(hidden, episode.estimate.mean(axis=1), strict=True)
        return np.array([float(episode.step * core.duration) if x.clock else known[x.name] for x in core.states])

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.resets += 1
        result = self._reset(seed=seed, options=options)
        self._start(result[0], np.ones(len(self.episodes), bool))
        self._fresh[:] = False
        return result

    def step(self, order: Any) -> Any:
        __tracebackhide__ = True
        self.steps += 1
        self.promised_steps += any(each is not None and each.status < Status.GOAL for each in self.episodes)
        for lane, episode in enumerate(self.episodes):
            if self.live(lane):
                self._admit(lane, episode, order[lane] if self.vector else order)
        observation, _, terminated, truncated, info = result = self._step(order)
        ended = np.atleast_1d(np.logical_or(terminated, truncated))
        at_once = self.mode is AutoresetMode.SAME_STEP
        for lane, state in enumerate(self._states(observation)):
            if self.live(lane):
                self._observe(lane, self._last_state(info, lane) if at_once and ended[lane] else state)
            if ended[lane]:
                self.episodes[lane] = None
        if (fresh := ended if at_once else self._fresh).any():
            self._start(observation, fresh)
        self._fresh = ended & (self.mode is AutoresetMode.NEXT_STEP)
        return result

    def _last_state(self, info: dict[str, Any], lane: int) -> Any:
        batch: Any = create_empty_array(self._seen, 1)
        return self._states(concatenate(self._seen, [info["final_obs"][lane]], batch))[0]

    def live(self, lane: int) -> bool:
        return self.episodes[lane] is not None and not self.episodes[lane].done

    def _admit(self, lane: int, episode: Any, order: Any) -> None:
        __tracebackhide__ = True
        if isinstance(self._orders, spaces.Discrete) and self._command is None:
            action: Any = int(order) - int(self._orders.start)
            if not 0 <= action < len(self.shield.actions) or not episode.allowed()[action]:
                self.fail(lane, "An action that the shield forbids reached the plant.", self.spell(action))
        elif self._by_menu:
            action = self._action_behind(lane, episode, order)
        elif self._answers_alike(lane, action := np.array(order, ndmin=1)):
            return
        allowed = episode.allowed()
        episode.filter(action)
        if episode.intervened:
            self.fail(lane, "Inputs that the shield forbids reached the plant.", f"{order}", allowed)

    def _answers_alike(self, lane: int, order: Array) -> bool:
        """Under recovery, whether the referee's shield gives this order for the agent's proposal. It then goes on so.

        A kept plan's inputs need no new plan, and as a proposal of their own they might not find one.
        """
        if self.shield.recovery is None or self.proposal is None:
            return False
        twin, proposal = copy.deepcopy(self.episodes[lane]), self.proposal[lane] if self.vector else self.proposal
        if np.shape(proposal) != order.shape or not np.array_equal(twin.filter(proposal).astype(order.dtype), order):
            return False
        self.episodes[lane] = twin
        return True

    def _action_behind(self, lane: int, episode: Any, order: Any) -> int:
        """An allowed action whose law gives this order. Where several do, the one that the wrapper says it runs."""
        __tracebackhide__ = True
        core, found = self.regions.core, []
        laws = self.regions.values([u for action in core.actions for u in action.law], self.row(lane))
        for index, inputs in enumerate(laws.reshape(len(core.actions), -1)):
            if self._command is not None:
                inputs = self._command(inputs[None])[0] if self.vector else self._command(inputs)
            if episode.allowed()[index] and np.allclose(inputs, order, rtol=1e-6, atol=1e-9):
                found.append(index)
        if not found:
            self.fail(lane, "What reached the plant is the law of no allowed action.", f"{order}")
        if self.wrapper is None:
            claimed = self.proposal[lane] if self.vector and self.proposal is not None else self.proposal
        else:
            claimed = self.wrapper.episodes.actions[lane] if self.vector else self.wrapper.episode.action
        return int(claimed) if claimed in found else found[0]

    def _observe(self, lane: int, state: Any) -> None:
        __tracebackhide__ = True
        episode = self.episodes[lane]
        try:
            episode.observe(state, self._samples)
        except OutsideRegion as error:
            if self.shield.sure:
                raise AssertionError(f"On step {self.steps} of the plant, {error}") from None
            self.episodes[lane] = None  # A proof by chance lets large noise do this.
            return
        if episode.violated and self.shield.sure:
            self.fail(lane, f"The plant is not the model: {episode.record.first_violation.reason}.", "")
        core, bound = self.regions.core, episode.step_bound
        spare = core.samples > 1 and not self._by_menu  # An action may start among held inputs.
        if (
            core.promise.ends_at_goal
            and not episode.perhaps_done
            and bound is not None
            and episode.step > bound + spare
        ):
            self.fail(lane, f"The goal was promised within {bound} actions, and is not reached.", "")

    def spell(self, action: int) -> str:
        return self.shield.actions[action] if 0 <= action < len(self.shield.actions) else str(action)

    def fail(self, lane: int, headline: str, executed: str, allowed: Array | None = None) -> None:
        __tracebackhide__ = True
        episode = self.episodes[lane]
        if allowed is None:
            allowed = np.empty(0) if episode.violated else episode.allowed()
        rows = {
            "step": f"{self.steps} of the plant" + f", in environment {lane}" * self.vector,
            "state": repr(named(self.shield.states, episode.state)),
            "allowed": ", ".join(map(self.spell, np.flatnonzero(allowed).tolist())),
            "executed": executed,
        }
        raise AssertionError("\n".join([headline, *(f"  {key:<10}{text}" for key, text in rows.items() if text)]))
