"""The shield for compiled callers: pure functions of `shield.tables` and a memory that the caller owns.

    memory = shield.memory()                    # Zeros. shield.memory(n) has a row for each of n episodes.

    @kernel
    def run(tables, memory, ...):               # Pass shield.tables, and keep the shield alive meanwhile.
        memory[:] = 0                           # A new episode.
        status = observe(tables, memory, state)
        while status < GOAL:                    # Status.GOAL, and the codes from OUTSIDE on, promise nothing more.
            ...                                 # memory[ALLOWED + a] is 1 for each action a that is allowed.
            action = act(tables, memory, proposal)
            ...                                 # Run it.
            status = observe(tables, memory, state)
            ...                                 # memory[BREACH] is not 0 if that contradicts the proof.

Nothing here raises, or checks a length or the floating-point mode: call under `safeagent.floating.ieee`.
 Where no action is allowed, all of memory[ALLOWED:][:actions] is 0.
A search keeps memory[:CARRIED] in each node. To expand one, put that into a zeroed memory and `observe`; then for each
child `act` on a copy, and keep its first CARRIED entries. `tables` holds addresses: pickle the Shield, never it.
"""

import sys
from collections.abc import Sequence

import numpy as np

from safeagent.compiling.jit import inline
from safeagent.numeric.compile import call
from safeagent.shield.memory import (
    ACTION,
    ALLOWED,
    ELAPSED,
    FORECAST,
    HELD,
    PROPOSAL,
    STATUS,
    UNSETTLED,
    WHOLE_ACTION,
    Layout,
)
from safeagent.shield.table import Table

Array = np.ndarray

# The header of `tables`: the addresses of a Program's functions, with 0 for none, and then some numbers.
PLACE, TEST, RETEST, OBSERVE, MASK, ACT, LAW, RELAW, DEPART, ADVANCE, ARRIVE = range(11)
STEPS, SIZE, STATES, ACTIONS, COUNT, ONE, FIRST_TABLE = range(11, 18)
# Each table then has three words: where its point, its row and its root are.
AXIS_BITS = 7
AXIS_MASK = (1 << AXIS_BITS) - 1
_LEAST_NORMAL, _EPSILON = sys.float_info.min, sys.float_info.epsilon


def pack(addresses: Sequence[int], steps: int, layout: Layout, tables: Sequence[Table]) -> Array:
    """Everything a kernel needs as one array of words, which is the cheapest thing to pass to it.

    A node is a cut and a link. The link is the place of its children above its axis, or the complement of a row's.
    """
    header = [*addresses, steps, layout.size, len(layout.state), len(layout.allowed), len(tables)]
    header.append(int(np.float64(1).view(np.int64)))
    parts, start = [], len(header) + 3 * len(tables)
    for table, point, row in zip(tables, layout.points, layout.rows, strict=True):
        header += [point.start, row.start, start]
        rows = start + 2 * len(table.axes)
        links = np.where(
            table.axes < 0, ~(rows + table.links * len(row)), (start + 2 * table.links) << AXIS_BITS | table.axes
        )
        parts += [np.column_stack([table.cuts.view(np.int64), links]), table.rows.astype(float).view(np.int64)]
        start = rows + table.rows.size
    return np.concatenate([np.array(header, np.int64), *(part.ravel() for part in parts)])


@inline
def real(tables: Array, index: int) -> float:
    return np.int64(tables[np.uint64(index)]).view(np.float64)


@inline
def rounds_as_usual(tables: Array) -> bool:
    """As `safeagent.floating.is_ieee`, in a few cycles. The 1 is read from memory, so the compiler cannot know it."""
    one = real(tables, ONE)
    subnormal = one * (1.5 * _LEAST_NORMAL) - _LEAST_NORMAL
    return (subnormal > 0) & (one + _EPSILON / 4 == one) & (one + 3 * _EPSILON / 4 > one)


@inline
def _work_out(tables: Array, memory: Array, quick: int, thorough: int) -> None:
    if tables[quick]:
        call(tables[quick], memory)
        if memory[UNSETTLED] > 0:
            call(tables[thorough], memory)


@inline
def find(tables: Array, memory: Array) -> None:
    """Work out the tests, and look up the rows, for the state that is in the memory."""
    call(tables[PLACE], memory)
    _work_out(tables, memory, TEST, RETEST)
    for entry in range(FIRST_TABLE, FIRST_TABLE + 3 * tables[COUNT], 3):
        point, row, node = tables[entry], tables[entry + 1], tables[entry + 2]
        link = tables[node + 1]
        while link >= 0:
            node = (link >> AXIS_BITS) + 2 * (memory[np.uint64(point + (link & AXIS_MASK))] > real(tables, node))
            link = tables[np.uint64(node + 1)]
        for k in range(1 + 2 * tables[ACTIONS]):
            memory[np.uint64(row + k)] = real(tables, ~link + k)


@inline
def look(tables: Array, memory: Array, samples: float) -> int:
    """Assess the state that is in the memory, `samples` samples after the last one. Returns a Status."""
    memory[ELAPSED] = samples
    find(tables, memory)
    call(tables[OBSERVE], memory)
    return int(memory[STATUS])


@inline
def put(tables: Array, memory: Array, state: Array) -> None:
    """A state that leaves out the parameters, which come last, keeps those in the memory."""
    for k in range(min(len(state), tables[STATES])):
        memory[ALLOWED + tables[ACTIONS] + k] = state[k]


@inline
def observe(tables: Array, memory: Array, state: Array) -> int:
    """Assess the first state of an episode, or the one at the end of an action. Returns a Status."""
    put(tables, memory, state)
    return look(tables, memory, WHOLE_ACTION)


@inline
def act(tables: Array, memory: Array, proposal: int) -> int:
    """Start `proposal` if it is allowed, or else the allowed action that descends most. Returns the action."""
    memory[PROPOSAL] = proposal if proposal >= 0 else tables[ACTIONS]  # A negative one could pass for HELD.
    call(tables[ACT], memory)
    return int(memory[ACTION])


@inline
def hold(tables: Array, memory: Array) -> None:
    """Start the inputs in the memory, which the caller has proved to keep, with the drop memory[DROP]."""
    memory[PROPOSAL] = HELD
    call(tables[ACT], memory)


@inline
def drive(tables: Array, memory: Array) -> None:
    """After `act`: work out the inputs for one sample, and have the monitor hold that sample to the model."""
    if memory[ACTION] != HELD:
        _work_out(tables, memory, LAW, RELAW)
    if tables[DEPART]:
        call(tables[DEPART], memory)
    if tables[STEPS] and memory[FORECAST] > 0:
        for _ in range(tables[STEPS]):
            call(tables[ADVANCE], memory)
        call(tables[ARRIVE], memory)
