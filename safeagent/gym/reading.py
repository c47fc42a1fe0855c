"""Observations, the functions that read a state from one, and the floats that they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from safeagent.model.errors import ModelError

Array = np.ndarray
Reader = Callable[[Any], Any]


def as_it_is(observation: Any) -> Any:
    return observation


def rounds_by(*errors: float) -> Callable[[Reader], Reader]:
    """Marks a function for `state=` with how far float32 observations can move each state, which spares the probe."""

    def mark(reader: Any) -> Reader:
        reader.rounding = errors
        return cast(Reader, reader)

    return mark


def has_singles(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(has_singles, space.values() if isinstance(space, spaces.Dict) else space)) > 0
    return space.dtype is None or _is_single(space.dtype, space)  # With no type, the shorter is the safe guess.


def holds_singles(value: Any) -> bool:
    """As `has_singles`, for an observation or a state."""
    return sum(_is_single(part.dtype, "an observation or a state") for part in _float_parts(value)) > 0


def _is_single(dtype: Any, what: object) -> bool:
    if dtype == np.float16:
        raise ModelError(f"no proof covers the rounding in {what}. Have the environment use float32 or float64.")
    return bool(dtype == np.float32)


def flat_floats(value: Any) -> list[float]:
    """Every float in an observation or an action."""
    return [number for part in _float_parts(value) for number in np.ravel(part).tolist()]


def _float_parts(observation: Any) -> Iterator[Any]:
    if isinstance(observation, Mapping | tuple | list):
        for part in observation.values() if isinstance(observation, Mapping) else observation:
            yield from _float_parts(part)
    elif isinstance(observation, Array | np.generic | float) and np.asarray(observation).dtype.kind == "f":
        yield np.asarray(observation)


def in_doubles(observation: Any) -> Any:
    """The same numbers as float64, so that arithmetic on them adds no rounding of float32's."""
    if isinstance(observation, (Array, np.generic)):
        return observation.astype(float) if observation.dtype.kind == "f" else observation
    if isinstance(observation, Mapping):
        return {key: in_doubles(part) for key, part in observation.items()}
    return tuple(map(in_doubles, observation)) if type(observation) is tuple else observation
