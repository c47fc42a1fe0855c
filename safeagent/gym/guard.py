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
from safeagent.shield.machine import FLOAT64, any_vector, brief_kernel, entry_point

Array = np.ndarray

AS_READ = ", as your function reads it,"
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
            for entry, each in enumerate(rows - _singly(rows.shape[-1], start, stop, rows.ndim) * nudges, start):
                moves[entry] = read(each.reshape(shape)[()])
            np.subtract(state, moves[start:stop], moves[start:stop])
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


def require_covered(names: Sequence[str], cover: Cover, values: Array, error: Array, promised: Any, cause: str) -> None:
    """Raise ModelError if, where something is `promised`, float32 has moved a value by more than was proved."""
    allowed = cover.allowance(values)
    if np.count_nonzero(covered := error <= allowed) == covered.size:
        return
    for place in map(tuple, np.argwhere(~covered & np.asarray(promised)[..., None])):
        name = names[place[-1]]
        raise ModelError(
            f"at {name} = {values[place]:.9g}, the observation's rounding to float32{cause} moves {name} by up to "
            f"{error[place]:.2g}, and the proof covers {allowed[place]:.2g}. Declare the error under [sensor] and "
            f"prove it again, or have the environment use float64."
        )


class RoundingGuard:
    """Holds the rounding of each observation to what the proof covers.

    Most readers pick, scale and shift entries. While the states keep to the tangent of an earlier probe, that probe
    stands for a new one.
    """

    _covers: Callable[[Array, Array], bool]  # For observations of this type and so many dimensions.
    _type: np.dtype[Any] | None = None
    _dimensions = 0

    def __init__(self, names: Sequence[str], cover: Cover, reader: Reader, probe: Probe | None) -> None:
        """With no `probe`, `reader` gives entries of the observation as they are."""
        self._names, self._cover, self._reader, self.probe = names, cover, reader, probe
        self._probes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RoundingGuard, (self._names, self._cover, self._reader, self.probe)

    def require(self, observation: Any, state: Array, promised: Any = True) -> None:
        """As `require_covered`, for one observation or a batch."""
        if self.probe is None:
            require_covered(self._names, self._cover, state, np.abs(gap(state)) / 2, promised, "")
        else:
            require_covered(self._names, self._cover, state, self.probe(observation, state), promised, AS_READ)
        self._probes += 1
        plain = type(observation) is Array and observation.ndim == state.ndim and observation.dtype.char in "fd"
        if plain and observation.dtype.isnative and self._probes.bit_count() == 1:  # A curved reader gains nothing.
            self._take_tangent(observation, state)

    def _take_tangent(self, observation: Array, state: Array) -> None:
        entries, first = np.atleast_2d(observation)[0].astype(float), np.atleast_2d(state)[0].astype(float)
        if self.probe is None:
            slopes, rounded = np.eye(len(first), len(entries)), np.ones(len(first), bool)
        elif len(moves := self.probe.moves(observation, state)):
            with np.errstate(all="ignore"):
                slopes = moves.reshape(len(entries), -1, len(first))[:, 0].T / (_GAPS * gap(entries))
            rounded = self.probe.whole | (state.itemsize == 4)
        else:
            return
        bounds = self._cover.most, self._cover.absolute, self._cover.relative
        self._tangent = _Tangent(entries, first, np.ascontiguousarray(slopes), rounded, *bounds)
        self._type, self._dimensions, pinned = observation.dtype, observation.ndim, Pinned(self._tangent)
        vectors = any_vector(observation.dtype), any_vector(observation.dtype if self.probe is None else FLOAT64)
        self._covers = partial(_covers_all if state.ndim > 1 else entry_point(_covers, pinned, *vectors), pinned)

    def covered_state(self, observation: Any) -> Array | None:
        """The state, if the tangent covers its rounding. None decides nothing."""
        if not (
            type(observation) is Array and observation.dtype is self._type and observation.ndim == self._dimensions
        ):
            return None
        if self.probe is None:
            state = self._reader(observation)
            return state if self._covers(observation, state) else None
        if type(state := self._reader(observation.astype(FLOAT64))) is not Array or state.dtype is not FLOAT64:
            try:
                state = np.array(state, FLOAT64)
            except (TypeError, ValueError):
                return None
        if state.ndim != self._dimensions:
            return None
        return state if self._covers(observation, state) else self._on_moved_tangent(observation, state.copy())

    def _on_moved_tangent(self, observation: Array, state: Array) -> Array | None:
        """A reader may also look past the observation, into the plant. It then reads the tangent's own anew."""
        if self.probe is None or self._dimensions > 1:
            return None
        self._tangent.state[:] = self.probe.reader(self._tangent.observation.copy())
        return state if self._covers(observation, state) else None
