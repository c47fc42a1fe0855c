"""How an environment's steps, observations and actions correspond to a proof. Both wrappers rest on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import VectorEnv

from safeagent.gym import timing
from safeagent.gym.actions import command_errors, require_commandable, require_inputs, require_menu
from safeagent.gym.guard import AS_READ, Probe, RoundingGuard, require_covered
from safeagent.gym.layers import spaces_of, stacks
from safeagent.gym.parameters import Parameters, after_the_states, before_the_parameters
from safeagent.gym.reading import Reader, as_it_is, has_singles, holds_singles, in_doubles
from safeagent.gym.rounding import Cover, Wiring, cover_of, covering
from safeagent.model.errors import ModelError
from safeagent.shield import Shield, Violation
from safeagent.shield.continuous import limits
from safeagent.shield.learning import LearningShield
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.parameters import Given
from safeagent.shield.risk.shield import RiskShield

Array = np.ndarray

# How far a parameter may seem to move in an episode, relative to 1 + |x|, if it is worked out anew at each step.
_STEADY, _STEADY_IN_SINGLES = 1e-9, 1e-6
_NORMALIZES = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)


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
    watches: bool  # Whether `watch` has anything to do.
    # As `state`, if it is quickly seen that `watch` would have no objection, and otherwise it gives None.
    # It is itself None if the observation is simply the state.
    quick_state: Reader | None
    largest_inputs: Array | None  # None if the inputs' ranges already bound their rounding.
    _guard: RoundingGuard | None

    def __init__(
        self, env: Any, shield: Shield | LearningShield, state: Reader | None, *,
        parameters: Reader | Mapping[str, Any] | None,
        menu: bool, command: Reader | None, samples: int | None, stop_at_goal: bool | None, check: bool,
    ) -> None:  # fmt: skip
        if not isinstance(shield, Shield | LearningShield | RiskShield):
            raise ModelError(f"expected a Shield, and got {type(shield).__name__}. Pass Shield(verdict.certificate).")
        self.shield, self.command, self._reader = shield, command, state or as_it_is
        self._direct, self._batch = state is None, (env.num_envs,) if isinstance(env, VectorEnv) else ()
        self._fit_observations(env, parameters)
        self._fit_actions(env, menu)
        self._fit_step(timing.declared_step(env), samples, stop_at_goal, check)
        self._fit_rounding(self._wiring_of(env))

    def _fit_observations(self, env: Any, parameters: Any) -> None:
        shield, formulation, observations = self.shield, self.shield.formulation, spaces_of(env)[0]
        if self._direct and any(isinstance(layer, _NORMALIZES) for stack in stacks(env) for layer in stack):
            raise ModelError("the shield would not see the state. Put NormalizeObservation outside the shield.")
        if self._direct and formulation.parameters and observations.shape == (len(formulation.core.names),):
            self._reader = partial(before_the_parameters, formulation)
            parameters = partial(after_the_states, formulation) if parameters is None else parameters
        elif self._direct and observations.shape != (len(shield.states),):
            raise ModelError(
                f"the observations are {observations}, and a state is a number for each of {', '.join(shield.states)}. "
                f"Pass state=, a function from an observation to those numbers."
            )
        setpoints = {name for point in formulation.core.setpoints for name in point.states}
        if parameters is None and (needed := [name for name in formulation.parameters if name not in setpoints]):
            raise ModelError(
                f"this task needs a value for {needed[0]} in each episode. Pass parameters=, a function from an "
                f"observation to a dict of the parameters by name."
            )
        self._parameters = None if parameters is None else Parameters(formulation, parameters, self._batch)
        self._values = np.empty(0)  # Of the parameters, as each episode began.

    def _fit_actions(self, env: Any, menu: bool) -> None:
        shield, core, actions = self.shield, self.shield.formulation.core, spaces_of(env)[1]
        self.takes_inputs = self.command is not None or not isinstance(actions, spaces.Discrete)
        self.continuous = isinstance(actions, spaces.Box) and self.command is None and not menu
        if self.continuous and isinstance(shield, RiskShield):
            raise ModelError("a risk is proved for the actions of the menu, and not for any inputs. Pass menu=True.")
        self.first = int(actions.start) if isinstance(actions, spaces.Discrete) and self.command is None else 0
        self.action_space = actions if self.continuous or not self.takes_inputs else spaces.Discrete(len(core.actions))
        self._dtype = actions.dtype
        self._limits = limits(core.inputs)[2:] if actions.dtype == np.float32 else limits(core.inputs)[:2]
        if self.command is not None:
            require_commandable(core, actions, self.command, self._batch)
        elif self.takes_inputs:
            require_inputs(core, env)
        else:
            require_menu(core, actions)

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
        command = self.command
        self._widened = single_states and not has_singles(spaces_of(env)[0])
        return Wiring(
            single_states=single_states,
            single_parameters=False,
            single_inputs=single_inputs,
            direct=self._direct,
            # Under continuous feedback no proof is about a law that the wrapper runs.
            runs_laws=self.takes_inputs and self.shield.formulation.core.time != "continuous",
            filters=self.continuous or getattr(self.shield, "recovery", None) is not None,
            command_errors=command_errors(command, self._limits, self._batch) if single_inputs and command else None,
        )

    def _fit_rounding(self, wiring: Wiring) -> None:
        self.shield, self._wiring = covering(self.shield, wiring), wiring
        self.rounds = wiring.single_states or wiring.single_parameters or (self.continuous and wiring.single_inputs)
        self._guard = self.largest_inputs = None
        if self.shield.certificate is not None and (wiring.single_states or wiring.single_inputs):
            cover = cover_of(self.shield.certificate, wiring, self.shield.states)
            self._guard = self._state_guard(cover) if wiring.single_states else None
            if (cover.largest_inputs < np.abs(self._limits).max(0)).any():
                self.largest_inputs = cover.largest_inputs
        probed = self._guard is not None and self._guard.probe is not None
        self._converts = probed or (
            wiring.single_states and not wiring.direct and not hasattr(self._reader, "rounding")
        )
        observed = self._parameters is not None and self._parameters.observed
        self.watches = self._guard is not None or observed
        self._guarded_state = self.state if self._guard is None else self._guard.covered_state
        reads = self.watches or self._converts or self._reader is not as_it_is
        self.quick_state = self._steady_state if observed else self._guarded_state if reads else None

    def _state_guard(self, cover: Cover) -> RoundingGuard | None:
        """None if no observation can be rounded by more than is covered."""
        names = self.shield.states
        least = cover.allowance(np.zeros(len(names)))
        if self._direct:
            return RoundingGuard(names, cover, self._reader, None) if cover.outgrown else None
        if (getattr(self._reader, "rounding", np.inf) <= least).all():
            return None
        return RoundingGuard(names, cover, self._reader, self._probe(self._listed_state, names))

    def _probe(self, reader: Reader, names: Sequence[str]) -> Probe:
        variables = [x for x in self.shield.formulation.core.states if x.name in names]
        return Probe(reader, variables, only_singles=not self._widened)

    @property
    def passes_actions_on(self) -> bool:
        """The index of an action of the menu is the environment's own action."""
        return not (self.takes_inputs or self.first)

    def state(self, observation: Any) -> Any:
        """The state for an observation, or the states for a batch."""
        self.require_same_floats(observation)
        state = self._reader(in_doubles(observation) if self._converts else observation)
        if type(state) is not list and type(state) is not tuple:
            return state
        try:
            return np.array(state, FLOAT64)
        except (TypeError, ValueError):
            return self.shield.read(state)  # It says what is wrong.

    def require_same_floats(self, observation: Any) -> None:
        """Raise ModelError at a float32 observation, if the proof was fitted to doubles."""
        if not self._wiring.single_states and type(observation) is Array and observation.dtype == FLOAT32:
            raise ModelError(
                "these observations are rounded to float32, and the first were not. Declare float32 in the "
                "observation space, or have the environment use float64 throughout."
            )

    def _steady_state(self, observation: Any) -> Any:
        """The state, if the parameters are to the bit what they were."""
        assert self._parameters is not None
        steady = self._parameters(in_doubles(observation)).tobytes() == self._values.tobytes()
        return self._guarded_state(observation) if steady else None

    def _listed_state(self, observation: Any) -> Any:
        state = self._reader(observation)
        return state if type(state) in (list, Array) else self.shield.read(state)

    def begin(self, observation: Any, fresh: Any = True) -> tuple[Any, Any]:
        """The state at a reset, and what an episode starts from: that, followed by any parameters.

        In a vector, `fresh` says which environments begin. If the observation shows float32 where no space declared
        it, or in a parameter, `shield` is made to cover that.
        """
        state = self._reader(in_doubles(observation) if self._converts else observation)
        if not self._wiring.single_states and holds_singles([observation, state]):
            self._fit_rounding(self._wiring._replace(single_states=True))
            state = self.state(observation)
        if self._parameters is None:
            return state, state
        values = self._parameters(in_doubles(observation))
        if self._parameters.observed and self.shield.certificate is not None:
            self._cover_parameters(self._parameters, observation, values)
        self._values = values if np.all(fresh) else np.where(fresh[:, None], values, self._values)
        return state, self._with_parameters(state, self._parameters.names, fresh)

    def _with_parameters(self, state: Any, names: tuple[str, ...], fresh: Any) -> Array:
        """Where no episode begins, the parameters are left as NaN."""
        shield, states = self.shield, self.shield.read(state)[..., : len(self.shield.states)]
        if np.all(fresh):
            return np.asarray(shield.with_values(states, Given(names, self._values)))
        starts = np.hstack([states, np.full((len(states), len(shield.parameters)), np.nan)])
        starts[fresh] = shield.with_values(states[fresh], Given(names, self._values[fresh]))
        return starts

    def _cover_parameters(self, parameters: Parameters, observation: Any, values: Array) -> None:
        if not (error := self._probe(parameters, parameters.names)(observation, values)).any():
            return
        if not self._wiring.single_parameters:
            self._fit_rounding(self._wiring._replace(single_parameters=True))
        cover = cover_of(self.shield.certificate, self._wiring, parameters.names)
        require_covered(parameters.names, cover, values, error, True, AS_READ)

    def watch(self, observation: Any, state: Any, promised: Any = True) -> None:
        """Raise ModelError if, where something is `promised`, rounding outgrows the proof or a parameter has moved."""
        if self._guard is not None:
            self._guard.require(observation, self.shield.read(state, singles=True), promised)
        if self._parameters is not None and self._parameters.observed:
            self._require_steady(self._parameters.names, self._parameters(in_doubles(observation)), promised)

    def _require_steady(self, names: tuple[str, ...], values: Array, promised: Any) -> None:
        room = (_STEADY_IN_SINGLES if self.rounds else _STEADY) * (1 + np.abs(self._values))
        if self.takes_inputs:  # The laws keep to the first measurement. An environment's own might read a later one.
            sensors = {x.name: float(x.sensor) for x in self.shield.formulation.core.states}
            room += [2 * sensors[name] for name in names]
        moved = ~(np.abs(values - self._values) <= room) & np.asarray(promised)[..., None]
        for place in map(tuple, np.argwhere(moved)):
            raise ModelError(
                f"{names[place[-1]]} has moved from {self._values[place]:.9g} to {values[place]:.9g}, "
                f"and the proof is for parameters that hold for a whole episode. Make it a state, and prove it again."
            )

    def proposal(self, action: Array) -> Array:
        """The agent's inputs. They stay float32 only where the proof covers a law that is rounded to that."""
        return action.astype(float) if action.dtype == np.float32 and not self._wiring.single_inputs else action

    def require_small(self, laws: Array) -> None:
        """Raise ModelError if the inputs of a law are so large that the proof does not cover their rounding."""
        if self.largest_inputs is not None and (np.abs(laws) > self.largest_inputs).any():
            raise ModelError(
                f"the inputs {laws} are so large that the proof does not cover their rounding to float32. Give each "
                f"input a finite range, and prove it again."
            )

    def order(self, inputs: Array) -> Any:
        """The environment's action for the inputs of a law."""
        self.require_small(inputs)
        if self.command is not None:
            return self.command(inputs)
        if self._dtype == FLOAT64:
            return inputs
        low, high = self._limits[0], self._limits[1]  # Rounding would take 0.1 past a limit of 0.1.
        return np.minimum(np.maximum(inputs, low), high).astype(self._dtype)
