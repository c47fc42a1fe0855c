"""How an environment's steps, observations and actions correspond to a proof. Both wrappers rest on this."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from safeagent.gym import timing
from safeagent.gym.layers import spaces_of, stacks
from safeagent.gym.reading import Probe, Reader, as_it_is, flat_floats, half_gap, has_singles, holds_singles, in_doubles
from safeagent.gym.rounding import Cover, Wiring, cover_of, covering, spacing
from safeagent.model.errors import ModelError
from safeagent.shield import Shield, Violation
from safeagent.shield.continuous import limits
from safeagent.shield.learning import LearningShield

Array = np.ndarray


def coins(seed: Any) -> np.random.Generator:
    """The generator for `probability`. It follows the seed of `reset`, but is not the environment's stream."""
    return np.random.default_rng(None if seed is None else [*(s or 0 for s in np.ravel(seed).tolist()), 1])


def advise(violation: Violation) -> None:
    violation.add_note("If the model is right, check state=, command=, samples= and the order of the actions.")


class Adapter:
    """Raises ModelError unless the environment fits the proof, as far as can be told without running it.

    The arguments are those of `ShieldWrapper`.
    """

    shield: Any  # The one given, or one with its settings whose proof covers the rounding to float32.
    samples: int
    command: Reader | None
    rounds: bool  # The shield must allow for float32 at each step.
    takes_inputs: bool  # The environment takes the inputs. Otherwise it takes an action, and runs its law itself.
    continuous: bool  # The agent proposes inputs.
    first: int  # The environment's number for the first action.
    action_space: spaces.Space[Any]  # The agent's.
    watches_rounding: bool  # Whether `require_covered` has anything to do.
    _cover: Cover
    _probe: Probe | None
    _largest_inputs: Array | None

    def __init__(
        self, env: Any, shield: Shield | LearningShield, state: Reader | None, *,
        menu: bool, command: Reader | None, samples: int | None, stop_at_goal: bool | None, check: bool,
    ) -> None:  # fmt: skip
        if not isinstance(shield, Shield | LearningShield):
            raise ModelError(f"expected a Shield, and got {type(shield).__name__}. Pass Shield(verdict.certificate).")
        self.shield, self.command, self._reader = shield, command, state or as_it_is
        self._fit_spaces(*spaces_of(env), menu)
        self._fit_step(timing.declared_step(env), samples, stop_at_goal, check)
        self._fit_rounding(self._wiring_of(env))

    def _fit_spaces(self, observations: spaces.Space[Any], actions: spaces.Space[Any], menu: bool) -> None:
        shield, core = self.shield, self.shield.formulation.core
        if self._reader is as_it_is and observations.shape != (len(shield.states),):
            raise ModelError(
                f"the observations are {observations}, and a state is a number for each of {', '.join(shield.states)}. "
                f"Pass state=, a function from an observation to those numbers."
            )
        self.takes_inputs = self.command is not None or not isinstance(actions, spaces.Discrete)
        self.continuous = isinstance(actions, spaces.Box) and self.command is None and not menu
        self.first = int(actions.start) if isinstance(actions, spaces.Discrete) and self.command is None else 0
        self.action_space = actions if self.continuous or not self.takes_inputs else spaces.Discrete(len(core.actions))
        self._dtype = actions.dtype
        self._limits = limits(core.inputs)[2:] if actions.dtype == np.float32 else limits(core.inputs)[:2]
        if not self.takes_inputs and getattr(actions, "n", None) != len(core.actions):
            raise ModelError(
                f"the environment's actions are {actions}, and the menu is {', '.join(shield.actions)}. List the same "
                f"actions in the same order, or pass command=, a function from the inputs to the environment's action."
            )
        if self.takes_inputs and self.command is None:
            _require_inputs(shield, actions)

    def _fit_step(self, step: timing.Step, samples: int | None, stop_at_goal: bool | None, check: bool) -> None:
        core = self.shield.formulation.core
        self.samples = timing.samples_in(step, samples, core)
        if self.takes_inputs and self.samples > 1:
            raise ModelError(f"samples={self.samples}: inputs are held for one sample, so each step must be one.")
        if self.shield.certificate is None:
            return
        if not self.continuous:  # Proposed inputs are checked afresh, as held for one step.
            timing.require_same_feedback(step, self.samples, core, self.takes_inputs)
            if stop_at_goal is None and step.samples in (None, self.samples):
                stop_at_goal = step.stop_at_goal
            timing.require_same_stop(stop_at_goal, self.shield.stops_at_goal, self.samples, core)
        if check:
            timing.require_same_time(step, self.samples, core)

    def _wiring_of(self, env: Any) -> Wiring:
        # A wrapper that turns float32 into float64 does not undo the rounding, so every layer counts.
        inner = [spaces_of(layer) for stack in stacks(env) for layer in stack]
        single_states = sum(has_singles(observations) for observations, _ in inner) > 0
        single_inputs = sum(has_singles(actions) for _, actions in inner) > 0
        self._widened = single_states and not has_singles(spaces_of(env)[0])
        return Wiring(
            single_states,
            single_inputs,
            direct=self._reader is as_it_is,
            # Under continuous feedback no proof is about a law that the wrapper runs.
            runs_laws=self.takes_inputs and self.shield.formulation.core.time != "continuous",
            filters=self.continuous,
            command_errors=self._command_errors(env) if single_inputs and self.command else None,
        )

    def _fit_rounding(self, wiring: Wiring) -> None:
        self.shield, self._wiring = covering(self.shield, wiring), wiring
        self.rounds = wiring.single_states or (self.continuous and wiring.single_inputs)
        known = getattr(self._reader, "rounding", None)
        self._converts = wiring.single_states and not wiring.direct and known is None
        self.watches_rounding, self._largest_inputs, self._probe = False, None, None
        if (certificate := self.shield.certificate) is None or not (wiring.single_states or wiring.single_inputs):
            return
        cover = self._cover = cover_of(certificate, wiring, self.shield.states)
        if (cover.largest_inputs < np.abs(self._limits).max(0)).any():
            self._largest_inputs = cover.largest_inputs
        least = cover.allowance(np.zeros(len(self.shield.states)))
        if not wiring.single_states or np.isinf(least).all():
            return
        if wiring.direct:
            self.watches_rounding = cover.outgrown
        elif known is None or (known > least).any():
            states = [x for x in certificate.formulation.core.states if x.name in self.shield.states]
            self._probe = Probe(self._read_doubles, states, only_singles=not self._widened)
            self.watches_rounding = self._converts = True

    def _command_errors(self, env: Any) -> tuple[float, ...]:
        """How far the rounding of its orders moves each input, taking `command` to be affine over the input's range."""
        assert self.command is not None
        low, high = np.where(np.isfinite(self._limits), self._limits, self._limits.clip(-1, 1))
        rows = (env.num_envs, 1) if isinstance(env, VectorEnv) else 1
        errors = []
        for moved in np.eye(len(low), dtype=bool):
            ends = [self.command(np.tile(np.where(moved, end, (low + high) / 2), rows)) for end in (low, high)]
            before, after = map(flat_floats, ends)
            gaps = [spacing(max(abs(a), abs(b))) / abs(b - a) for a, b in zip(before, after, strict=True) if a != b]
            errors.append(max(gaps, default=0.0) / 2 * float((high - low)[moved][0]))
        return tuple(errors)

    def state(self, observation: Any) -> Any:
        """The state for an observation, or the states for a batch."""
        return self._reader(in_doubles(observation) if self._converts else observation)

    def _read_doubles(self, observation: Any) -> Array:
        state: Array = self.shield.read(self._reader(observation))
        return state

    def first_state(self, observation: Any) -> Any:
        """As `state`, at a reset. If that shows float32 where no space declared it, `shield` is made to cover it."""
        state = self.state(observation)
        if self._wiring.single_states or not holds_singles([observation, state]):
            return state
        self._fit_rounding(self._wiring._replace(single_states=True))
        return self.state(observation)

    def require_covered(self, observation: Any, state: Any, promised: Any = True) -> None:
        """Raise ModelError if, where something is `promised`, float32 has moved the state by more than was proved."""
        state = self.shield.read(state, singles=True)
        error = np.abs(half_gap(state)) if self._probe is None else self._probe(observation, state)
        beyond = ~(error <= self._cover.allowance(state)) & np.asarray(promised)[..., None]
        if beyond.any():
            place = tuple(np.argwhere(beyond)[0])
            name, cause = self.shield.states[place[-1]], "" if self._probe is None else ", as state= reads it,"
            raise ModelError(
                f"at {name} = {state[place]:.9g}, the observation's rounding to float32{cause} moves {name} by up to "
                f"{error[place]:.2g}, and the proof covers {self._cover.allowance(state)[place]:.2g}. Declare the "
                f"error under [sensor] and prove it again, or have the environment use float64."
            )

    def proposal(self, action: Array) -> Array:
        """The agent's inputs. They stay float32 only where the proof covers a law that is rounded to that."""
        return action.astype(float) if action.dtype == np.float32 and not self._wiring.single_inputs else action

    def order(self, inputs: Array) -> Any:
        """The environment's action for the inputs of a law."""
        if self._largest_inputs is not None and (np.abs(inputs) > self._largest_inputs).any():
            raise ModelError(
                f"the inputs {inputs} are so large that the proof does not cover their rounding to float32. Give each "
                f"input a finite range, and prove it again."
            )
        if self.command is not None:
            return self.command(inputs)
        return inputs.clip(*self._limits).astype(self._dtype)  # Rounding would take 0.1 past a limit of 0.1.


def _require_inputs(shield: Any, actions: spaces.Space[Any]) -> None:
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
