"""States, parameters and actions as users give them, turned into the rows that the kernels read."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.numeric.compile import Compiled
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.parameters import Given, ParameterReader

Array = np.ndarray


class StateReader:
    """A row is a number for each of `states`, and then for each of `parameters`."""

    def __init__(self, formulation: Formulation) -> None:
        self.formulation, self.states, self.parameters = formulation, formulation.states, formulation.parameters
        self.actions, self._read_parameters = formulation.actions, ParameterReader(formulation)

    def index(self, action: Any) -> int:
        """The index of an action given by name or by index."""
        if isinstance(action, str) and action in self.actions:
            return self.actions.index(action)
        if isinstance(action, (int, np.integer)) and 0 <= int(action) < len(self.actions):
            return int(action)
        raise ModelError(f"there is no action {action!r}. {suggest(str(action), self.actions)}")

    def read(self, state: Any, rows: bool = True, singles: bool = False) -> Array:
        """A state, or rows of them, as doubles. With `singles`, float32 stays so.

        A mapping gives a state by name. A sequence may go on with a number for each of `parameters`.
        """
        by_name = type(state) is not Array and type(state) is not list and isinstance(state, Mapping)
        for setpoint in self.formulation.core.setpoints if by_name else ():
            if setpoint.name in state:  # It would be dropped, and its guess used.
                raise ModelError(f"{setpoint.name} is a setpoint, and not a state. Pass it under parameters=.")
        singles = singles and hasattr(state, "dtype") and state.dtype == FLOAT32
        try:
            listed = self._by_name(state) if by_name else state
            array = np.array(listed, FLOAT32 if singles else FLOAT64, order="C")
        except (TypeError, ValueError, KeyError, OverflowError):
            array = np.empty(0)
        if not 0 < array.ndim <= 1 + rows or array.shape[-1] - len(self.states) not in (0, len(self.parameters)):
            raise ModelError(f"a state is a number for each of {', '.join(self.states)}, and this is {state!r:.200}.")
        return array

    def _by_name(self, state: Mapping[Any, Any]) -> list[Any]:
        if not all(name in state for name in self.states):
            state = self.formulation.elements("state", state)
        return [state[name] for name in self.states]

    def with_parameters(self, states: Array, parameters: Mapping[str, Any] | None) -> Array:
        """States from `read`, each followed by the parameters. A setpoint that is not given is the task's guess."""
        if parameters is None and states.shape[-1] == len(self.states) + len(self.parameters):
            return states
        return self.with_values(states, self._read_parameters({} if parameters is None else parameters))

    @ieee()
    def with_values(self, states: Array, given: Given) -> Array:
        """As `with_parameters`, for values that have been read: one row of them, or one for each state."""
        count = len(self.states)
        rows = np.zeros((*states.shape[:-1], count + len(self.parameters)))
        rows[..., :count] = states[..., :count]
        if given.names == self.parameters:
            rows[..., count:] = given.values
            return rows
        guessed, guess = self._guesses
        if missing := [name for name in self.parameters if name not in given.names and name not in guessed]:
            raise ModelError(f"parameters: this task needs a value for {missing[0]}. Pass parameters={{name: value}}.")
        rows[..., [count + self.parameters.index(name) for name in given.names]] = given.values
        flat, left_out = rows.reshape(-1, rows.shape[-1]), [name for name in guessed if name not in given.names]
        columns = np.array([count + self.parameters.index(name) for name in left_out])
        flat[:, columns] = guess(flat)[:, [guessed.index(name) for name in left_out]]
        flat[np.ix_(self._in_doubt(flat), columns)] = np.nan
        return rows

    def _in_doubt(self, rows: Array) -> Array:
        """For each row with a guessed setpoint, whether that guess must not be used."""
        return np.zeros(len(rows), bool)

    @cached_property
    def _guesses(self) -> tuple[list[str], Compiled]:
        core = self.formulation.core
        guesses = {x: y for own in core.setpoints for x, y in zip(own.states, own.guess, strict=False)}
        return list(guesses), Compiled(list(guesses.values()), core.symbols)

    def describe(self, state: Any) -> str:
        return ", ".join(f"{name} = {value:.9g}" for name, value in zip(self.states, state, strict=False))
