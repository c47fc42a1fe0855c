"""The masks of states that belong to no episode."""

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel
from safeagent.numeric.compile import call
from safeagent.shield.blocks import BLOCK, WIDTH, at, descend, home
from safeagent.shield.kernels import (
    ACTIONS,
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
    rounds_as_usual,
)
from safeagent.shield.machine import brief_kernel, stack
from safeagent.shield.memory import ALLOWED, ARRIVED, OUTSIDE, ROUNDING, SINGLE, SPENT, STATUS, STEP, UNSETTLED

Array = np.ndarray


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
    of the functions for that width. It, `states` and `masks` are flat.
    """
    size, actions, outside, group = tables[STATES], tables[ACTIONS], -1, tables[SIZE] * WIDTH
    count = len(states) // size
    for first in range(0, count, BLOCK):
        lanes = min(count - first, BLOCK)
        for lane in range(lanes):
            for k in range(size):
                memories[at(home(lane, group), ALLOWED + actions + k)] = states[np.uint64((first + lane) * size + k)]
        for lane in range(0, lanes, WIDTH):
            _place(wide, memories[home(lane, group) :])
        for entry in range(FIRST_TABLE, FIRST_TABLE + 3 * tables[COUNT], 3):
            descend(tables, entry, memories, paths, lanes, 1 + actions)  # The ranks and the least drops.
        for lane in range(0, lanes, WIDTH):
            call(wide[MASK], memories[home(lane, group) :])
        for lane in range(lanes):
            status = int(memories[at(home(lane, group), STATUS)])
            for action in range(actions):
                allowed = memories[at(home(lane, group), ALLOWED + action)] > 0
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
            unsettled |= memories[at(lane, UNSETTLED)] > 0
        if unsettled:
            call(wide[RETEST], memories)
