"""The masks of states that belong to no episode."""

import numpy as np

from safeagent.numeric.compile import call
from safeagent.numeric.lean import lean_inline, lean_kernel
from safeagent.shield.kernels import (
    ACTIONS,
    AXIS_BITS,
    AXIS_MASK,
    COUNT,
    FIRST_TABLE,
    GLANCE,
    SIZE,
    STATES,
    find,
    put,
    real,
)
from safeagent.shield.machine import brief_kernel, stack
from safeagent.shield.memory import ALLOWED, OUTSIDE, ROUNDING, SINGLE, SPENT, STATUS, STEP

Array = np.ndarray
WIDTH = 8  # So many states are judged as one vector,
BLOCK = 128  # and so many go down the tree side by side, which hides the wait for memory: 217 ns a state became 38.


@brief_kernel
def glance(tables: Array, state: Array, step: float, spent: float) -> int:
    """The mask of one state, as bits. It is 0 outside the region, and if an argument makes no sense."""
    if not (len(state) == tables[STATES] and step >= 0 and spent >= 0):
        return 0
    bits, memory = 0, stack(tables[SIZE])
    memory[STEP], memory[SPENT], memory[ROUNDING] = step, spent, SINGLE * (state.itemsize == 4)
    put(tables, memory, state)
    find(tables, memory)
    call(tables[GLANCE], memory)
    for action in range(tables[ACTIONS]):
        bits |= int(memory[ALLOWED + action]) << action
    return bits if memory[STATUS] < OUTSIDE else 0


@lean_kernel
def survey(tables: Array, place: int, judge: int, memories: Array, paths: Array, states: Array, masks: Array) -> int:
    """Fill the mask of each state, which is empty outside the region. Returns 8 * row + status of one such, or -1.

    `memories` is (BLOCK / WIDTH, entries, WIDTH) with the clock and the budget set, and `place` and `judge` are the
    addresses of those functions for that width. It, `states` and `masks` are flat. `paths` is (2, BLOCK) of scratch.
    """
    size, actions, outside, group = tables[STATES], tables[ACTIONS], -1, tables[SIZE] * WIDTH
    count = len(states) // size
    for first in range(0, count, BLOCK):
        lanes = min(count - first, BLOCK)
        for lane in range(lanes):
            for k in range(size):
                memories[_at(_home(lane, group), ALLOWED + actions + k)] = states[np.uint64((first + lane) * size + k)]
        for lane in range(0, lanes, WIDTH):
            call(place, memories[_home(lane, group) :])
        for entry in range(FIRST_TABLE, FIRST_TABLE + 3 * tables[COUNT], 3):
            _descend(tables, entry, memories, paths, lanes)
        for lane in range(0, lanes, WIDTH):
            call(judge, memories[_home(lane, group) :])
        for lane in range(lanes):
            status = int(memories[_at(_home(lane, group), STATUS)])
            for action in range(actions):
                allowed = memories[_at(_home(lane, group), ALLOWED + action)] > 0
                masks[np.uint64((first + lane) * actions + action)] = (status < OUTSIDE) & allowed
            if status >= OUTSIDE and outside < 0:
                outside = 8 * (first + lane) + status
    return outside


@lean_inline
def _home(lane: int, group: int) -> int:
    return lane // WIDTH * group + lane % WIDTH


@lean_inline
def _at(home: int, entry: int) -> np.uint64:
    return np.uint64(home + entry * WIDTH)  # An unsigned index spares the test for a negative one.


@lean_inline
def _descend(tables: Array, entry: int, memories: Array, paths: Array, lanes: int) -> None:
    """Look up each lane's rank and least drops. A mask does not read the rest of a row."""
    point, row, root, group = tables[entry], tables[entry + 1], tables[entry + 2], tables[SIZE] * WIDTH
    nodes, moving = paths[0], paths[1]
    for lane in range(lanes):
        nodes[lane], moving[lane] = root, lane
    left = lanes if tables[root + 1] >= 0 else 0
    while left:
        kept = 0
        for index in range(left):  # Without a branch, the lanes that reach a leaf drop out.
            lane = moving[np.uint64(index)]
            node = nodes[np.uint64(lane)]
            link = tables[np.uint64(node + 1)]
            beyond = memories[_at(_home(lane, group), point + (link & AXIS_MASK))] > real(tables, node)
            node = nodes[np.uint64(lane)] = (link >> AXIS_BITS) + 2 * beyond
            moving[np.uint64(kept)] = lane
            kept += tables[np.uint64(node + 1)] >= 0
        left = kept
    for lane in range(lanes):
        start = ~tables[np.uint64(nodes[lane] + 1)]
        for k in range(1 + tables[ACTIONS]):
            memories[_at(_home(lane, group), row + k)] = real(tables, start + k)
