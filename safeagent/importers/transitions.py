"""Transitions of a plant, from arrays, a table, a simulator or an environment."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from safeagent.budget import consult
from safeagent.importers.logs import Columns, read_csv, table_columns
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError, located
from safeagent.numeric.sampling import in_boxes

MAX_TRANSITIONS = 2_000_000
_LONGEST_EPISODE = 200  # In an environment. More episodes give a better bound than longer ones.
_UNEVEN = 0.25  # Rows further apart than usual by this share of the period are not one step apart.


@dataclass(frozen=True)
class Transitions:
    """One row for each step of the plant."""

    states: np.ndarray
    inputs: np.ndarray
    next_states: np.ndarray
    runs: np.ndarray  # Equal entries mark the steps of one run of the plant, which depend on each other.

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: np.ndarray) -> Transitions:
        return Transitions(self.states[rows], self.inputs[rows], self.next_states[rows], self.runs[rows])


def gather(
    source: Any,
    states: Sequence[Variable],
    inputs: Sequence[Variable],
    samples: int,
    observe: Callable[[Any], Any] | None,
    rng: np.random.Generator,
) -> Transitions:
    state_names, input_names = [x.name for x in states], [u.name for u in inputs]
    if hasattr(source, "reset") and hasattr(source, "step"):
        source = _explored(source, inputs, samples, observe or np.ravel, rng)
    elif observe is not None:
        raise ModelError("observe is for an environment. Give other data as states.")
    elif callable(source):
        source = _simulated(source, states, inputs, samples, rng)
    elif isinstance(source, str | os.PathLike):
        with located(str(source)):
            return _from_columns(read_csv(source, state_names, input_names), state_names, input_names)
    elif hasattr(source, "keys"):
        return _from_columns(table_columns(source, state_names, input_names), state_names, input_names)
    if not isinstance(source, tuple | list) or len(source) != 3:
        raise ModelError(
            "expected (states, inputs, next_states), the path of a CSV file, a table of columns, "
            "a function next_state(state, input), or a Gymnasium environment."
        )
    before = _matrix("states", source[0], len(states), None)
    applied = _matrix("inputs", source[1], len(inputs), len(before))
    after = _matrix("next_states", source[2], len(states), len(before))
    return Transitions(before, applied, after, _runs(before, after))


def _matrix(name: str, values: Any, columns: int, rows: int | None) -> np.ndarray:
    if not columns and rows is not None and (values is None or not np.size(values)):
        return np.empty((rows, 0))
    try:
        matrix = np.array(values, float)
    except (TypeError, ValueError):
        raise ModelError(f"{name}: expected numbers, with a row of {columns} for each transition.") from None
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.shape[1:] != (columns,) or rows not in (None, len(matrix)):
        raise ModelError(f"{name}: expected the shape ({rows or 'transitions'}, {columns}), and got {matrix.shape}.")
    if len(matrix) > MAX_TRANSITIONS:
        raise ModelError(f"{name}: the limit is {MAX_TRANSITIONS} transitions.")
    if not np.isfinite(matrix).all():
        raise ModelError(f"{name}[{np.argmin(np.isfinite(matrix).all(1))}] is not finite. Drop that transition.")
    return matrix


def _runs(states: np.ndarray, next_states: np.ndarray) -> np.ndarray:
    """A transition is of one run with that which ended at its state, and with its copies, wherever they are listed."""
    distinct, number = np.unique(np.vstack([states, next_states]), axis=0, return_inverse=True)
    first, second = number.reshape(2, -1)
    first = np.where(np.isin(first, second), first, second)  # Runs may begin alike, and still be apart.
    links = coo_array((np.ones(len(states)), (first, second)), shape=(len(distinct),) * 2)
    return np.asarray(connected_components(links, directed=False)[1][first]) if len(states) else first


def _from_columns(columns: Columns, states: list[str], inputs: list[str]) -> Transitions:
    """A row holds a state and the input applied there. The next state is beside it, or else in the next row."""
    rows = np.arange(columns.rows)
    if columns.next_states:
        after = columns.matrix(columns.next_states, rows)
    else:
        rows = np.flatnonzero(_continues(columns))
        after = columns.matrix(states, rows + 1)
    before = columns.matrix(states, rows)
    runs = _runs(before, after) if columns.episodes is None else columns.episodes[rows]
    return Transitions(before, columns.matrix(inputs, rows), after, runs)


def _continues(columns: Columns) -> np.ndarray:
    """For each row but the last, whether the next one is one step later in the same episode."""
    continues = ~columns.ends[:-1]
    if columns.episodes is not None:
        continues &= columns.episodes[1:] == columns.episodes[:-1]
    if columns.time is None or not continues.any():
        return continues
    gaps = np.diff(columns.times())
    period = np.median(gaps[continues])
    regular = continues & (np.abs(gaps - period) < _UNEVEN * period)
    if regular.sum() < 0.75 * continues.sum():
        raise ModelError(
            f"the column {columns.time} does not rise by one period from row to row. "
            "Sort the rows by episode and time, with one row for each step."
        )
    return np.asarray(regular)


def _uniform(variables: Sequence[Variable], count: int, rng: np.random.Generator) -> np.ndarray:
    if endless := [x.name for x in variables if x.low is None or x.high is None]:
        raise ModelError(f"{endless[0]} needs a finite range, from which to draw the simulator's samples.")
    low, high = np.array([x.box for x in variables]).reshape(-1, 2).T
    return in_boxes(np.tile(low, (count, 1)), np.tile(high, (count, 1)), np.array([x.integer for x in variables]), rng)


def _simulated(
    step: Callable[..., Any], states: Sequence[Variable], inputs: Sequence[Variable], count: int, rng: Any
) -> tuple[Any, ...]:
    before, applied, after = _uniform(states, count, rng), _uniform(inputs, count, rng), []
    for state, held in zip(before, applied, strict=True):
        consult()
        after.append(np.ravel(step(state.copy(), held.copy())).copy())
    return before, applied, after


def _explored(
    env: Any, inputs: Sequence[Variable], count: int, observe: Callable[..., Any], rng: Any
) -> tuple[Any, ...]:
    """Episodes under random actions. For a Discrete space, the one input is the action's number."""
    space = env.action_space
    if not isinstance(space, spaces.Box | spaces.Discrete) or len(inputs) != math.prod(space.shape or ()):
        raise ModelError(f"input: declare one for each number of an action. The environment takes {space}.")
    if isinstance(space, spaces.Box):
        actions = _uniform(inputs, count, rng).astype(space.dtype).reshape(count, *space.shape)
    else:
        actions = space.start + rng.integers(space.n, size=count)
    before, after, steps_left = [], [], 0
    for action in actions:
        consult()
        if not steps_left:
            state, steps_left = np.array(observe(env.reset(seed=int(rng.integers(2**31)))[0])), _LONGEST_EPISODE
        before.append(state)
        observation, _, terminated, truncated, _ = env.step(action.copy())
        state, steps_left = np.array(observe(observation)), 0 if terminated or truncated else steps_left - 1
        after.append(state)
    return before, actions.reshape(count, -1), after
