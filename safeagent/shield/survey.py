"""The masks of states that belong to no episode."""

import numpy as np

from safeagent.numeric.compile import call
from safeagent.numeric.lean import lean_inline, lean_kernel
from safeagent.shield.kernels import ACTIONS, COUNT, FIRST_TABLE, GLANCE, PLACE, STATES, child, fetch, find, put
from safeagent.shield.memory import ALLOWED, OUTSIDE, ROUNDING, SPENT, STATUS, STEP

Array = np.ndarray
BLOCK = 16  # So many states go down the tree side by side, which hides the wait for memory: 217 ns a state became 80.


@lean_kernel
def glance(tables: Array, memory: Array, state: Array, step: float, spent: float, rounding: float) -> int:
    """The mask of one state, as bits. It is 0 outside the region, and if the clock or the budget makes no sense."""
    bits = 0
    memory[STEP], memory[SPENT], memory[ROUNDING] = step, spent, rounding
    put(tables, memory, state)
    find(tables, memory)
    call(tables[GLANCE], memory)
    for action in range(tables[ACTIONS]):
        bits |= int(memory[ALLOWED + action]) << action
    return bits if memory[STATUS] < OUTSIDE and step >= 0 and spent >= 0 else 0


@lean_kernel
def survey(
    tables: Array,
    memories: Array,
    nodes: Array,
    states: Array,
    step: float,
    spent: float,
    rounding: float,
    masks: Array,
) -> int:
    """Fill the mask of each state, which is empty outside the region. Returns 8 * row + status of one such, or -1.

    `states` and `masks` are flat, with their rows laid end to end. `memories` and `nodes` are scratch for a BLOCK.
    """
    size, actions, outside = tables[STATES], tables[ACTIONS], -1
    count = len(states) // size
    for first in range(0, count, BLOCK):
        lanes = min(count - first, BLOCK)
        for lane in range(lanes):
            memories[lane, STEP], memories[lane, SPENT], memories[lane, ROUNDING] = step, spent, rounding
            for k in range(size):
                memories[lane, ALLOWED + actions + k] = states[(first + lane) * size + k]
            call(tables[PLACE], memories[lane])
        for entry in range(FIRST_TABLE, FIRST_TABLE + 3 * tables[COUNT], 3):
            _descend(tables, entry, memories, nodes, lanes)
        for lane in range(lanes):
            call(tables[GLANCE], memories[lane])
            status = int(memories[lane, STATUS])
            for action in range(actions):
                masks[(first + lane) * actions + action] = (status < OUTSIDE) & (memories[lane, ALLOWED + action] > 0)
            if status >= OUTSIDE and outside < 0:
                outside = 8 * (first + lane) + status
    return outside


@lean_inline
def _descend(tables: Array, entry: int, memories: Array, nodes: Array, lanes: int) -> None:
    for lane in range(lanes):
        nodes[lane] = tables[entry + 2]
    point, moving = tables[entry], True
    while moving:
        moving = False
        for lane in range(lanes):
            node = nodes[lane]
            nodes[lane] = child(tables, node, memories[lane], point)
            moving |= nodes[lane] != node
    for lane in range(lanes):
        fetch(tables, nodes[lane], memories[lane], tables[entry + 1])
