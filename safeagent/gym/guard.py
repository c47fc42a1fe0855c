"""How far an observation's rounding to float32 may have moved the state, and whether the proof covers that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel
from safeagent.compiling.pinned import Pinned
from safeagent.gym.reading import Reader, in_doubles
from safeagent.gym.rounding import Cover
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.shield.machine import any_vector, brief_kernel, entry_point

Array = np.ndarray

_GAPS = 8  # A nudge is so many gaps between singles, which not even a reader that computes in float32 rounds away.
_HALF = 0.5 - 2.0**-20  # Of a gap, less room for the error of a difference quotient.
_FEW = 8  # So many entries are nudged one by one. Of more, it is first asked whether any is read.
_STRAIGHT = 2.0**-24  # How closely a state must follow a tangent, relative to its way from where that touches.
_EXPONENT = 0x7FF << 52
_ZERO = np.float32(0)


def gap(values: Any) -> Array:
    """The way from the next float32 toward zero to each value."""
    singles = np.asarray(values, np.float32)
    way: Array = (singles - np.nextafter(singles, _ZERO)).astype(float)
    return way


class Probe:
    """Estimates, to first order, how far the rounding of an observation moves the state that `reader` makes of it.

    Each entry in turn is nudged, and the changes in the state are scaled to half a gap and added up. A nudge is
    toward zero, which keeps a cosine or a share within the domain of what reads it.
    """

    def __init__(self, reader: Reader, states: Sequence[Variable], only_singles: bool) -> None:
        self.reader, self._only_singles = reader, only_singles
        self.whole = np.array([x.integer for x in states], bool)
        self._counts = bool(self.whole.any())
        self._turns = np.array([np.ptp(x.box) if x.periodic else np.inf for x in states])
        self._least_turn = self._turns.min(initial=np.inf)

    def __call__(self, observation: Any, state: Array) -> Array:
        """For one observation and its state, or a batch of each."""
        moves = np.abs(self.moves(observation, state))
        if self._least_turn < np.inf:  # A nudge may take an angle across its seam.
            moves = np.minimum(moves, np.abs(self._turns - moves))
        error: Array = moves.sum(0) * (_HALF / _GAPS)
        if state.itemsize == 4:
            error = np.maximum(error, np.abs(gap(state)) / 2)
        if self._counts:  # A whole number is read back exactly, for as long as float32 can hold it.
            error = np.where(self.whole, np.abs(gap(state)) / 2, error)
        return error

    def moves(self, observation: Any, state: Array) -> Array:
        """For each entry that may have been rounded, what its nudge takes from the state. A batch is nudged alike."""
        found = [np.empty((0, *state.shape))]
        for part, read in self._parts(observation, self.reader):
            rows = part.reshape(*state.shape[:-1], -1)
            found.append(np.zeros((rows.shape[-1], *state.shape)))
            _fill_moves(found[-1], read, part.shape, rows.astype(float), _GAPS * gap(rows), state)
        return found[1] if len(found) == 2 else np.concatenate(found)

    def _parts(self, observation: Any, read: Reader) -> Iterator[tuple[Array, Reader]]:
        """Each array that may have been rounded, and the state as a function of that array."""
        if type(observation) is not Array and (isinstance(observation, Mapping) or type(observation) is tuple):
            doubles = in_doubles(observation)
            for key in observation if isinstance(observation, Mapping) else range(len(observation)):
                yield from self._parts(observation[key], partial(_read_with, read, doubles, key))
        elif (part := np.asarray(observation)).dtype.kind == "f" and not (self._only_singles and part.itemsize == 8):
            yield part, read


def _read_with(read: Reader, whole: Any, key: Any, part: Any) -> Any:
    return read((*whole[:key], part, *whole[key + 1 :]) if type(whole) is tuple else whole | {key: part})


def _fill_moves(moves: Array, read: Reader, shape: tuple[int, ...], rows: Array, nudges: Array, state: Array) -> None:
    """The entries that are read are found by bisection, so an image that is not costs one call."""
    spans = [(0, len(moves))] if len(moves) else []
    while spans:
        start, stop = spans.pop()
        if stop - start <= _FEW:
            nudged = rows - _singly(rows.shape[-1], start, stop, rows.ndim) * nudges
            moves[start:stop] = state - np.array([read(each.reshape(shape)[()]) for each in nudged], float)
            continue
        nudged = rows.copy()
        nudged[..., start:stop] -= nudges[..., start:stop] * _unevenly(len(moves))[start:stop]
        if not np.array_equal(read(nudged.reshape(shape)), state):
            spans += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]


@cache
def _singly(entries: int, start: int, stop: int, dimensions: int) -> Array:
    return np.eye(stop - start, entries, start, bool).reshape(stop - start, *[1] * (dimensions - 1), entries)


@cache
def _unevenly(entries: int) -> Array:
    """Weights under which the nudges of two entries do not cancel in their difference."""
    return np.random.default_rng(0).uniform(1, 64, entries)


class _Tangent(NamedTuple):
    """A reader to first order, as a probe found it, and the rounding that is covered: see `Cover`."""

    observation: Array
    state: Array
    slopes: Array  # (states, entries). NaN for an entry that was 0, which cannot be nudged.
    rounded: Array  # By state: whether its own rounding to float32 counts too.
    most: Array
    absolute: Array
    relative: Array


@inline
def _half_gap(x: float) -> float:
    """At least half of the gap between the singles around `x`."""
    power = np.int64(np.float64(x).view(np.int64) & _EXPONENT).view(np.float64)
    return max(power, 2.0**-126) * 2.0**-24


@brief_kernel
def _covers(tangent: _Tangent, observation: Array, state: Array) -> bool:
    """Whether the state is still on the tangent, by whose slopes its rounding is covered."""
    if len(observation) != len(tangent.observation) or len(state) != len(tangent.state):
        return False
    for k in range(len(state)):
        off, way, error = state[k] - tangent.state[k], 0.0, 0.0
        for entry in range(len(observation)):
            slope, before = tangent.slopes[k, entry], tangent.observation[entry]
            if slope != 0 and (observation[entry] != 0 or before != 0):
                change = slope * (observation[entry] - before)
                off, way = off - change, way + abs(change)
                error += abs(slope) * _half_gap(observation[entry]) * (2 * _HALF)
        allowed = min(tangent.most[k], tangent.absolute[k] + tangent.relative[k] * abs(state[k]))
        own = _half_gap(state[k]) if tangent.rounded[k] else 0.0
        if not (abs(off) <= _STRAIGHT * way and error <= allowed and own <= allowed and math.isfinite(way)):
            return False
    return True


@lean_kernel
def _covers_all(tangent: _Tangent, observations: Array, states: Array) -> bool:
    covered = len(observations) == len(states)
    for row in range(len(states)):
        covered = covered and _covers(tangent, observations[row], states[row])
    return covered


def _never(observation: Array, state: Array) -> bool:
    return False


class RoundingGuard:
    """Holds the rounding of each observation to what the proof covers.

    Most readers pick, scale and shift entries. While the states keep to the tangent of an earlier probe, that probe
    stands for a new one, and `covers` says so.
    """

    # For a vector of doubles as the observation, and one as its state, or for rows of each. False decides nothing.
    covers: Callable[[Array, Array], bool]

    def __init__(self, names: Sequence[str], cover: Cover, probe: Probe | None) -> None:
        """With no `probe`, the observation is the values themselves."""
        self.names, self.cover, self.probe = names, cover, probe
        self.least = cover.allowance(np.zeros(len(names)))
        self.covers, self.dimensions, self._probes = _never, 0, 0
        self._tangent: _Tangent | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"covers": _never, "_probes": 0, "_tangent": None}

    def require(self, observation: Any, values: Array, promised: Any = True) -> None:
        """Raise ModelError if, where something is `promised`, float32 has moved a value by more than was proved."""
        error = np.abs(gap(values)) / 2 if self.probe is None else self.probe(observation, values)
        if (error <= self.least).all():
            return
        allowed = self.cover.allowance(values)
        for place in map(tuple, np.argwhere(~(error <= allowed) & np.asarray(promised)[..., None])):
            name, cause = self.names[place[-1]], "" if self.probe is None else ", as your function reads it,"
            raise ModelError(
                f"at {name} = {values[place]:.9g}, the observation's rounding to float32{cause} moves {name} by up to "
                f"{error[place]:.2g}, and the proof covers {allowed[place]:.2g}. Declare the error under [sensor] and "
                f"prove it again, or have the environment use float64."
            )

    def covers_anew(self, observation: Array, state: Array) -> bool:
        """As `covers`, for a reader that also looks past the observation, into the plant. That moves its tangent."""
        if self.probe is None or self._tangent is None or self.dimensions > 1:
            return False
        self._tangent.state[:] = self.probe.reader(self._tangent.observation.copy())
        return self.covers(observation, state)

    def follow(self, observation: Any, values: Array) -> bool:
        """Perhaps take the tangent here: ever more rarely, since a curved reader gains nothing. True if it did."""
        self._probes += 1
        plain = type(observation) is Array and observation.ndim == values.ndim and observation.dtype.kind == "f"
        if self._probes.bit_count() > 1 or not plain:
            return False
        entries, state = np.atleast_2d(observation)[0].astype(float), np.atleast_2d(values)[0].astype(float)
        if self.probe is None:
            slopes, rounded = np.eye(len(state), len(entries)), np.ones(len(state), bool)
        elif len(moves := self.probe.moves(observation, values)):
            with np.errstate(all="ignore"):
                slopes = moves.reshape(len(entries), -1, len(state))[:, 0].T / (_GAPS * gap(entries))
            rounded = self.probe.whole | (values.itemsize == 4)
        else:
            return False
        bounds = self.cover.most, self.cover.absolute, self.cover.relative
        self._tangent = _Tangent(entries, state, np.ascontiguousarray(slopes), rounded, *bounds)
        tangent, vector, self.dimensions = Pinned(self._tangent), any_vector(entries.dtype), values.ndim
        self.covers = partial(
            _covers_all if values.ndim > 1 else entry_point(_covers, tangent, vector, vector), tangent
        )
        return True
