"""The simulator's arguments for a batch of runs, and a cache of its recent answers.

On a deterministic plant with a few starts, trials begin alike until they first explore, and test trials repeat whole.
An entry is used only for the very same bits, so the cache changes no result.
"""

from typing import NamedTuple

import numpy as np

from safeagent.agents.streams import scramble
from safeagent.compiling.jit import inline
from safeagent.compiling.lanes import prefetch

_ENTRIES_PER_RUN = 1 << 11
_ACTION, _COST, _SAMPLES, _FLAGS, _STATES = range(5)  # The columns of an entry: then the state before, and after.


class Batch(NamedTuple):
    """A row for each run that waits for the simulator."""

    waiting: np.ndarray  # One number: how many do.
    runs: np.ndarray
    states: np.ndarray  # Before the action, and then after it.
    actions: np.ndarray
    uncertain: np.ndarray
    seeds: np.ndarray
    costs: np.ndarray
    samples: np.ndarray
    flags: np.ndarray
    cache: np.ndarray  # Entries, with doubles as their bits. There may be none.


def new_batch(runs: int, states: int, uncertain: int, cached: bool) -> Batch:
    return Batch(
        waiting=np.zeros(1, np.int64),
        runs=np.zeros(runs, np.int64),
        states=np.zeros((runs, states)),
        actions=np.zeros(runs, np.int64),
        uncertain=np.zeros((runs, uncertain)),
        seeds=np.zeros(runs, np.uint64),
        costs=np.zeros(runs),
        samples=np.zeros(runs, np.int64),
        flags=np.zeros(runs, np.int64),
        cache=np.full((_ENTRIES_PER_RUN * runs * cached, _STATES + 2 * states), -1, np.int64),
    )


@inline
def _bits(number: float) -> int:
    return np.float64(number).view(np.int64)  # type: ignore[return-value]


@inline
def _place(batch: Batch, state: np.ndarray, action: int) -> np.uint64:
    mixed = np.uint64(action)
    for i in range(len(state)):
        mixed = scramble(mixed + np.uint64(_bits(state[i])))
    return mixed % np.uint64(len(batch.cache))


@inline
def expect(batch: Batch, state: np.ndarray, action: int) -> None:
    """Say that this will soon be recalled, so that the runs wait for memory together and not in turn."""
    if len(batch.cache):
        prefetch(batch.cache[_place(batch, state, action)], 0, batch.cache.shape[1])


@inline
def recall(batch: Batch, row: int, state: np.ndarray, action: int) -> bool:
    """Fill a row with the outcome of `action` from `state`, if that is in the cache."""
    if not len(batch.cache):
        return False
    entry, size = batch.cache[_place(batch, state, action)], len(state)
    found = entry[_ACTION] == action
    for i in range(size):
        found &= entry[_STATES + i] == _bits(state[i])
    if found:
        batch.costs[row] = np.int64(entry[_COST]).view(np.float64)
        batch.samples[row], batch.flags[row] = entry[_SAMPLES], entry[_FLAGS]
        for i in range(size):
            batch.states[row, i] = np.int64(entry[_STATES + size + i]).view(np.float64)
    return found


@inline
def remember(batch: Batch, row: int, state: np.ndarray) -> None:
    """Keep the outcome that the simulator has left in a row, which began at `state`."""
    if not len(batch.cache):
        return
    entry, size = batch.cache[_place(batch, state, batch.actions[row])], len(state)
    entry[_ACTION], entry[_COST] = batch.actions[row], _bits(batch.costs[row])
    entry[_SAMPLES], entry[_FLAGS] = batch.samples[row], batch.flags[row]
    for i in range(size):
        entry[_STATES + i], entry[_STATES + size + i] = _bits(state[i]), _bits(batch.states[row, i])
