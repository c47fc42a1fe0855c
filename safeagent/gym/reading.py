"""From an observation to the state, and how far the observation's rounding to float32 may have moved that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from safeagent.model.core import Variable
from safeagent.model.errors import ModelError

Array = np.ndarray
Reader = Callable[[Any], Any]

_MOST_NUDGES = 32  # For one observation. In a larger one, several entries are nudged at once.
_NEARLY_HALF = 0.5 - 2.0**-20  # Of a gap. An entry that is nudged by this still rounds back to itself.
_ZERO = np.float32(0)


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
    return sum(_is_single(part.dtype, f"{part!r:.100}") for part in _float_parts(value)) > 0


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
    if isinstance(observation, Array | np.generic):
        return observation.astype(float) if observation.dtype.kind == "f" else observation
    if isinstance(observation, Mapping):
        return {key: in_doubles(part) for key, part in observation.items()}
    return tuple(map(in_doubles, observation)) if type(observation) is tuple else observation


def half_gap(values: Any) -> Array:
    """Half of the way from each value to the next float32 toward zero, with the value's sign."""
    singles = np.asarray(values, np.float32)
    half: Array = (singles - np.nextafter(singles, _ZERO)).astype(float) / 2
    return half


class Probe:
    """Estimates, to first order, how far the rounding of an observation moves the state that `reader` makes of it.

    Each entry in turn is nudged by as much as it may have been rounded, and the changes in the state are added up.
    A nudge is toward zero, which keeps a cosine or a share within the domain of what reads it.
    """

    def __init__(self, reader: Reader, states: Sequence[Variable], only_singles: bool) -> None:
        self._reader, self._only_singles = reader, only_singles
        self._whole = np.flatnonzero([x.integer for x in states])
        self._turns = np.array([np.ptp(x.box) if x.periodic else np.inf for x in states])
        self._least_turn = self._turns.min(initial=np.inf)

    def __call__(self, observation: Any, state: Array) -> Array:
        """For one observation and its state, or a batch of each."""
        nudged = [self._reader(each) for each in self._nudged(observation, batched=state.ndim > 1)]
        moves = np.abs(np.array(nudged, float).reshape(-1, *state.shape) - state)
        if moves.max(initial=0) > self._least_turn / 2:  # A nudge took an angle across its seam.
            moves = np.minimum(moves, np.abs(self._turns - moves))
        error: Array = moves.sum(0)
        if state.itemsize == 4:  # The reader's own rounding may have hidden the nudges.
            error = np.maximum(error, np.abs(half_gap(state)))
        if len(self._whole):  # A whole number is read back exactly, for as long as float32 can hold it.
            error[..., self._whole] = np.abs(half_gap(state[..., self._whole]))
        return error

    def _nudged(self, observation: Any, batched: bool) -> Any:
        """Copies of `observation` in float64, each with one entry nudged."""
        if isinstance(observation, Mapping):
            doubles = in_doubles(observation)
            return [doubles | {key: each} for key, part in observation.items() for each in self._nudged(part, batched)]
        if type(observation) is tuple:
            doubles = in_doubles(observation)
            changes = [(k, each) for k, part in enumerate(observation) for each in self._nudged(part, batched)]
            return [(*doubles[:k], each, *doubles[k + 1 :]) for k, each in changes]
        array = np.asarray(observation)
        if array.dtype.kind != "f" or (self._only_singles and array.itemsize == 8):
            return []
        singles = array.astype(np.float32, copy=False)
        return array - _shares(array.shape, batched) * (singles - np.nextafter(singles, _ZERO))


@lru_cache(64)
def _shares(shape: tuple[int, ...], batched: bool) -> Array:
    """For each nudged copy of an array, the share of its gap by which each entry moves. A batch moves alike."""
    entries = np.arange(math.prod(shape[batched:]))
    chosen = entries % _MOST_NUDGES == entries[:_MOST_NUDGES, None]
    shares: Array = chosen.reshape(len(chosen), *[1] * batched, *shape[batched:]) * _NEARLY_HALF
    return shares


class RoundingGuard:
    """Holds the rounding of each observation to what the proof covers."""

    def __init__(self, names: Sequence[str], allowance: Callable[[Array], Array], probe: Probe | None) -> None:
        """With no `probe`, the observation is the values themselves."""
        self.names, self.allowance, self.probe = names, allowance, probe
        self.least = allowance(np.zeros(len(names)))

    def require(self, observation: Any, values: Array, promised: Any = True) -> None:
        """Raise ModelError if, where something is `promised`, float32 has moved a value by more than was proved."""
        error = np.abs(half_gap(values)) if self.probe is None else self.probe(observation, values)
        if (error <= self.least).all():
            return
        allowed = self.allowance(values)
        for place in map(tuple, np.argwhere(~(error <= allowed) & np.asarray(promised)[..., None])):
            name, cause = self.names[place[-1]], "" if self.probe is None else ", as your function reads it,"
            raise ModelError(
                f"at {name} = {values[place]:.9g}, the observation's rounding to float32{cause} moves {name} by up to "
                f"{error[place]:.2g}, and the proof covers {allowed[place]:.2g}. Declare the error under [sensor] and "
                f"prove it again, or have the environment use float64."
            )
