"""The masks of states that belong to no episode."""

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel
from safeagent.numeric.compile import call
from safeagent.shield.kernels import (
    ACTIONS,
    AXIS_BITS,
    AXIS_MASK,
    COUNT,
    FIRST_TABLE,
    MASK,
    PLACE,
    RETEST,
    SIZE,
    STATES,
    TEST,
    find,
    put,
    real,
    rounds_as_usual,
)
from safeagent.shield.machine import brief_kernel, stack
from safeagent.shield.memory import ALLOWED, ARRIVED, OUTSIDE, ROUNDING, SINGLE, SPENT, STATUS, STEP, UNSETTLED

Array = np.ndarray
WIDTH = 8  # So many states are assessed as one vector,
BLOCK = 128  # and so many go down the tree side by side, which hides the wait for memory: 217 ns a state became 38.


@brief_kernel
def mask_bits(tables: Array, state: Array, step: float, spent: float) -> int:
    """The mask of one state, as bits. It is 0 outside the region, and if it cannot be had this quickly."""
    if not (len(state) == tables[STATES] and step >= 0 and spent >= 0 and rounds_as_usual(tables)):
        return 0
    bits, memory = 0, stack(tables[SIZE])
    memory[STEP], memory[SPENT], memory[ROUNDING] = step, spent, SINGLE * (state.itemsize == 4)
    memory[ARRIVED] = memory[STATUS] = 0
    put(tables, memory, state)
    find(tables, memory)
    call(tables[MASK], memory)
    for action in range(tables[ACTIONS]):
        bits |= int(memory[ALLOWED + action]) << action
    return bits if memory[STATUS] < OUTSIDE else 0


@lean_kernel
def fill_masks(tables: Array, wide: Array, memories: Array, paths: Array, states: Array, masks: Array) -> int:
    """Fill the mask of each state, which is empty outside the region. Returns 8 * row + status of one such, or -1.

    `memories` is (BLOCK / WIDTH, entries, WIDTH) with the clock and the budget set, and `wide` has the addresses
    of the functions for that width. It, `states` and `masks` are flat. `paths` is (2, BLOCK) of scratch.
    """
    size, actions, outside, group = tables[STATES], tables[ACTIONS], -1, tables[SIZE] * WIDTH
    count = len(states) // size
    for first in range(0, count, BLOCK):
        lanes = min(count - first, BLOCK)
        for lane in range(lanes):
            for k in range(size):
                memories[_at(_home(lane, group), ALLOWED + actions + k)] = states[np.uint64((first + lane) * size + k)]
        for lane in range(0, lanes, WIDTH):
            _place(wide, memories[_home(lane, group) :])
        for entry in range(FIRST_TABLE, FIRST_TABLE + 3 * tables[COUNT], 3):
            _descend(tables, entry, memories, paths, lanes)
        for lane in range(0, lanes, WIDTH):
            call(wide[MASK], memories[_home(lane, group) :])
        for lane in range(lanes):
            status = int(memories[_at(_home(lane, group), STATUS)])
            for action in range(actions):
                allowed = memories[_at(_home(lane, group), ALLOWED + action)] > 0
                masks[np.uint64((first + lane) * actions + action)] = (status < OUTSIDE) & allowed
            if status >= OUTSIDE and outside < 0:
                outside = 8 * (first + lane) + status
    return outside


@inline
def _place(wide: Array, memories: Array) -> None:
    call(wide[PLACE], memories)
    if wide[TEST]:
        call(wide[TEST], memories)
        unsettled = False
        for lane in range(WIDTH):
            unsettled |= memories[_at(lane, UNSETTLED)] > 0
        if unsettled:
            call(wide[RETEST], memories)


@inline
def _home(lane: int, group: int) -> int:
    return lane // WIDTH * group + lane % WIDTH


@inline
def _at(home: int, entry: int) -> np.uint64:
    return np.uint64(home + entry * WIDTH)  # An unsigned index spares the test for a negative one.


@inline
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
