"""Start states as doubles: drawn from a task, or read from what a user typed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from safeagent.model import arrays, exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Start
from safeagent.model.document import as_text
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.formulation import Formulation
from safeagent.model.reader import Reader
from safeagent.model.syntax import spelling
from safeagent.numeric.sampling import nominal, sample, scatter


def _starts(core: Core) -> tuple[Start, ...]:
    task = core.tasks[0] if core.tasks else None
    if task is None or task.starts is not None:
        return task.starts if task and task.starts else (Start(core.states),)
    below = g.TRUE if task.lyapunov is None or task.level is None else g.le(task.lyapunov, task.level)
    return (Start(core.states, g.all_of(task.safe, below)),)


def start_states(core: Core, rng: np.random.Generator, n: int) -> np.ndarray:
    """n starts of the task, taking its list in turn. One that is a set is drawn from uniformly."""
    starts, states = _starts(core), np.empty((n, len(core.states)))
    for index, start in enumerate(starts[:n]):
        rows = states[index :: len(starts)]
        rows[:] = _draw(core, start, rng, len(rows))
    return states


def _draw(core: Core, start: Start, rng: np.random.Generator, n: int) -> np.ndarray:
    if start.condition is g.TRUE:
        return scatter(start.ranges, rng, n)
    found = sample(start.ranges, start.condition, n, rng)
    if not len(found):
        raise ModelError("task.start: no random state satisfies it. Give the start as ranges of the states.")
    return np.resize(found, (n, len(core.states)))


def point_starts(core: Core) -> list[np.ndarray]:
    """Those of the task's starts that are single states."""
    points = [s for s in _starts(core) if all(x.low is not None and x.low is x.high for x in s.ranges)]
    return [np.array([nominal(x) for x in start.ranges]) for start in points]


def read_numbers(
    formulation: Formulation, key: str, values: Mapping[Any, Any], known: Sequence[str], kind: str
) -> dict[str, float]:
    """By element, the doubles nearest to numbers or expressions of constants, such as "1/3" or "pi - u_max".

    The names are among `known`, which are of this `kind`, or are those of whole arrays.
    """
    declared = list(dict.fromkeys(map(array_of, known)))
    if unknown := [str(name) for name in values if array_of(spelling(str(name))) not in declared]:
        raise ModelError(f"{key}.{unknown[0]}: there is no such {kind}. {suggest(unknown[0], declared)}")
    reader, numbers = formulation.reader(), {}
    listed = {name: _listed(reader, f"{key}.{name}", value) for name, value in values.items()}
    for name, value in formulation.elements(key, listed).items():
        try:
            text = as_text(value.item() if isinstance(value, np.generic) else value)
        except ValueError as error:
            raise ModelError(f"{key}.{name}: {error}.") from None
        numbers[name] = exact.nearest(reader.constant(f"{key}.{name}", text))
    return numbers


def array_of(name: str) -> str:
    """p for the element p[0]. Any other name stays."""
    return name.partition("[")[0]


def _listed(reader: Reader, key: str, value: Any) -> Any:
    """Text that stands for an array, such as "[1, pi]", as the texts of its elements."""
    if not isinstance(value, str):
        return value
    with located(key):
        shape = arrays.shape_of(reader.bound(value))
    return np.reshape(arrays.element_names(f"({value})", shape), shape).tolist() if shape else value


def read_state(formulation: Formulation, start: Any = None, parameters: Mapping[Any, Any] | None = None) -> np.ndarray:
    """A value for each of `core.names`, with angles wrapped. `start` is a state vector, or a mapping by name.

    Whatever is not given is taken from the middle of the task's first start, or from a draw if that is a predicate.
    """
    core, given = formulation.core, _given(formulation, start, parameters)
    first = _starts(core)[0]
    state = np.array([nominal(x) for x in first.ranges])
    if first.condition is not g.TRUE and any(x.name not in given and not x.clock for x in core.states):
        state = _completed(core, first, given)
    for j, variable in enumerate(core.states):
        value, (low, high) = given.get(variable.name, state[j]), variable.box
        key = f"{'parameters' if variable.parameter else 'start'}.{variable.name}"
        if variable.integer and value % 1:
            raise ModelError(f"{key}: got {value:g}, and it must be an integer.")
        if (variable.saturate or variable.parameter or variable.clock) and not low <= value <= high:
            raise ModelError(f"{key}: got {value:g}, beyond its limits [{low:g}, {high:g}].")
        state[j] = low + (value - low) % (high - low) if variable.periodic and not low <= value <= high else value
    return state


def _given(formulation: Formulation, start: Any, parameters: Mapping[Any, Any] | None) -> dict[str, float]:
    if start is not None and not isinstance(start, Mapping):
        names = formulation.states
        if np.shape(start) != (len(names),):
            raise ModelError(f"start: expected a value for each of {', '.join(names)}, or a mapping by name.")
        start = dict(zip(names, start, strict=True))
    if not isinstance(parameters, Mapping | None):
        raise ModelError(f"parameters: expected a mapping by name, and got {type(parameters).__name__}.")
    given = read_numbers(formulation, "start", start or {}, formulation.core.names, "state")
    fixed = read_numbers(formulation, "parameters", parameters or {}, formulation.parameters, "parameter")
    if twice := [name for name in fixed if name in given]:
        raise ModelError(f"parameters.{twice[0]}: it is also in `start`. Give it once.")
    return given | fixed


def _completed(core: Core, start: Start, given: Mapping[str, float]) -> np.ndarray:
    """A state of `start` that has the given values, or if none is found, any."""
    values = {name: g.const(value) for name, value in given.items() if np.isfinite(value)}
    pinned = [replace(x, low=values[x.name], high=values[x.name]) if x.name in values else x for x in start.ranges]
    found = sample(pinned, start.condition, 1) if given else np.empty(0)
    return (found if len(found) else _draw(core, start, np.random.default_rng(0), 1))[0]
