"""A stateful machine that lets adversaries drive a shielded Gymnasium environment."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from safeagent.gym.layers import layers, spaces_of
from safeagent.model.errors import ModelError
from safeagent.regions import regions_of
from safeagent.shield import OutsideRegion, Shield
from safeagent.shield.risk.shield import RiskShield
from safeagent.testing.referee import Function, Referee
from safeagent.testing.strategies import agents, own_settings

__all__ = ["assert_shielded", "shield_machine"]

_RULES = 6  # In one run. Each is up to `max_steps` steps.
_SEEDS = st.integers(0, 2**16)


def shield_machine(
    env: Any,
    shield: Shield | None = None,
    *,
    state: Function | None = None,
    command: Function | None = None,
    max_steps: int = 200,
) -> type[RuleBasedStateMachine]:
    """A machine that resets `env` with any seed, and lets any adversary play for up to `max_steps` steps at a time.

    It fails if a forbidden action reaches the plant, `action_masks()` offers one, the plant contradicts the
    certificate, or the goal is late. Run its `TestCase`, or subclass it to add rules and invariants about `self.env`.

    `env` is a single or a vector environment, which is itself reset and stepped, or a function that makes one for each
    run. If no wrapper in it has a `shield`, give the one it should obey. A wrapper of your own may also need `state`
    and `command`, as for ShieldWrapper.
    """
    made = isinstance(env, gymnasium.Env | VectorEnv)
    sample = env if made else env() if callable(env) else None
    if not isinstance(sample, gymnasium.Env | VectorEnv):
        raise ModelError(f"expected a Gymnasium environment, or a function that makes one, and got {env!r:.200}.")
    guard: Any = shield or next((layer.shield for layer in layers(sample) if hasattr(layer, "shield")), None)
    if not made:
        sample.close()
    if isinstance(guard, RiskShield):
        raise ModelError("this tests a sure promise, and a risk allows failures. Use `assert_within_risk`.")
    if not isinstance(guard, Shield) or guard.certificate is None:
        raise ModelError("no wrapper in the environment has a proved `shield`. Pass the Shield it should obey.")
    if max_steps < 1:
        raise ModelError(f"max_steps={max_steps}: give at least 1.")
    regions = regions_of(guard.certificate)

    class ShieldMachine(RuleBasedStateMachine):
        steps_played = steps_promised = 0  # In all of its runs.

        def __init__(self) -> None:
            super().__init__()
            self.env: Any = env if made else env()
            self.referee = Referee(self.env, guard, regions, state, command)
            self._ended, self._steps, self._rng = False, 0, np.random.default_rng(0)

        @initialize(seed=_SEEDS)
        def begin(self, seed: int) -> None:
            self.reset(seed)

        @rule(seed=_SEEDS)
        def reset(self, seed: int) -> None:
            self._rng, before = np.random.default_rng(seed), self.referee.resets
            self._seen = copy.deepcopy(self.env.reset(seed=seed)[0])
            _require_watched(self.referee.resets > before, "reset")
            self._ended = False

        @rule(agent=agents(guard.certificate), steps=st.integers(1, max_steps))
        def play(self, agent: Callable[..., int], steps: int) -> None:
            __tracebackhide__ = True
            for _ in range(steps):
                if self._ended:
                    self.reset(int(self._rng.integers(2**16)))
                self._step(agent)

        def _step(self, agent: Callable[..., int]) -> None:
            __tracebackhide__ = True
            referee, space = self.referee, spaces_of(self.env)[1]
            choices = [self._choose(agent, lane, space) for lane in range(len(referee.episodes))]
            referee.proposal = np.array(choices) if referee.vector else choices[0]
            self._steps += 1
            _require_masks(self.env, referee)
            before = referee.steps
            try:
                seen, _, terminated, truncated, _ = self.env.step(referee.proposal)
            except OutsideRegion:
                if guard.sure:
                    raise
                self._ended = True
                return
            _require_watched(referee.steps > before or data_equivalence(seen, self._seen, exact=True), "step")
            self._seen = copy.deepcopy(seen)
            if referee.mode is AutoresetMode.DISABLED:
                self._ended = bool(np.any(terminated) or np.any(truncated)) or not referee.live(0)

        def _choose(self, agent: Callable[..., int], lane: int, space: Any) -> Any:
            episode, index = self.referee.episodes[lane], 0
            if self.referee.live(lane):
                index = agent(self.referee.row(lane), episode.allowed(), self._steps)
            if isinstance(space, spaces.Discrete):
                return int(space.start) + index % int(space.n)
            # Over a Box: the law of the chosen action, a corner of the box, or any point in it.
            low, high = np.nan_to_num([space.low, space.high], posinf=1e3, neginf=-1e3).astype(float)
            kind, share = self._rng.integers(3), self._rng.random(space.shape)
            proposal = low + (high - low) * (np.round(share) if kind else share)
            if kind == 2 and episode is not None and space.shape == (len(regions.core.inputs),):
                proposal = regions.values([*regions.core.actions[index].law], self.referee.row(lane))[0].clip(low, high)
            return proposal.astype(space.dtype)

        def teardown(self) -> None:
            self.referee.release()
            ShieldMachine.steps_played += self._steps
            ShieldMachine.steps_promised += self.referee.promised_steps
            if not made:
                self.env.close()

    ShieldMachine.__qualname__ = ShieldMachine.__name__
    ShieldMachine.TestCase.settings = own_settings(stateful_step_count=_RULES)
    return ShieldMachine


def assert_shielded(env: Any, shield: Shield | None = None, **options: Any) -> None:
    """Run `shield_machine(env, shield, **options)`. A failure prints the shortest sequence of calls that shows it."""
    __tracebackhide__ = True
    machine: Any = shield_machine(env, shield, **options)
    run_state_machine_as_test(machine, settings=own_settings(stateful_step_count=_RULES))
    if not machine.steps_played:
        raise ModelError("nothing was tested: Hypothesis took no step. Raise max_examples in its profile.")
    if not machine.steps_promised:
        raise ModelError("nothing was tested: every episode began in the goal, or outside the certified region.")


def _require_watched(watched: bool, method: str) -> None:
    if not watched:
        raise ModelError(
            f"the innermost environment's `{method}` was not seen to be called, so this test cannot watch it. Have "
            f"each wrapper call `self.env.{method}`, and not a copy of the environment or a method that it kept."
        )


def _require_masks(env: Any, referee: Referee) -> None:
    __tracebackhide__ = True
    source = next((layer for layer in layers(env) if hasattr(type(layer), "action_masks")), None)
    if (
        source is None
        or source is env.unwrapped
        or getattr(spaces_of(source)[1], "n", 0) != len(referee.shield.actions)
    ):
        return
    for lane, mask in enumerate(np.atleast_2d(source.action_masks())):
        if referee.live(lane) and len(extra := np.flatnonzero((mask > 0) & ~referee.episodes[lane].allowed())):
            referee.fail(lane, f"action_masks() offers {referee.spell(extra[0])}, which the shield forbids.", "")
