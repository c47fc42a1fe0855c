"""Start states as doubles: drawn from a task, or read from what a user typed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Start
from safeagent.model.document import as_text
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.model.parse import identifier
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


def read_numbers(formulation: Formulation, key: str, values: Mapping[Any, Any]) -> dict[str, float]:
    """The doubles nearest to numbers or expressions of constants, such as "1/3" or "pi - u_max"."""
    reader, numbers = formulation.reader(), {}
    for name, value in values.items():
        try:
            text = as_text(value.item() if isinstance(value, np.generic) else value)
        except ValueError as error:
            raise ModelError(f"{key}.{name}: {error}.") from None
        name = identifier(str(name)) if str(name).isidentifier() else str(name)
        numbers[name] = exact.nearest(reader.constant(f"{key}.{name}", text))
    return numbers


def read_state(formulation: Formulation, start: Any = None) -> np.ndarray:
    """A state from a sequence, or from a mapping by name, with its angles wrapped.

    Whatever is not given is taken from the middle of the task's first start, or from a draw if that is a predicate.
    """
    core, names = formulation.core, formulation.states
    if start is not None and not isinstance(start, Mapping):
        if np.shape(start) != (len(names),):
            raise ModelError(f"start: expected a value for each of {', '.join(names)}, or a mapping by name.")
        start = dict(zip(names, start, strict=True))
    given = read_numbers(formulation, "start", start or {})
    if unknown := [name for name in given if name not in names]:
        raise ModelError(f"start.{unknown[0]}: there is no such state. {suggest(unknown[0], names)}")
    first = _starts(core)[0]
    state = np.array([nominal(x) for x in first.ranges])
    if len(given) < len(names) and first.condition is not g.TRUE:
        state = _draw(core, first, np.random.default_rng(0), 1)[0]
    for j, variable in enumerate(core.states):
        value, (low, high) = given.get(variable.name, state[j]), variable.box
        if variable.integer and value % 1:
            raise ModelError(f"start.{variable.name}: got {value:g}, and this state is an integer.")
        if variable.saturate and not low <= value <= high:
            raise ModelError(f"start.{variable.name}: got {value:g}, beyond its limits [{low:g}, {high:g}].")
        state[j] = low + (value - low) % (high - low) if variable.periodic and not low <= value <= high else value
    return state
