"""Memories side by side, as a flat array of (BLOCK / WIDTH, entries, WIDTH), for the rule's functions on vectors."""

import numpy as np

from safeagent.compiling.jit import inline
from safeagent.shield.kernels import AXIS_BITS, AXIS_MASK, SIZE, real

Array = np.ndarray
WIDTH = 8  # So many states are assessed as one vector,
BLOCK = 128  # and so many go down the tree side by side, which hides the wait for memory: 217 ns a state became 38.


@inline
def home(lane: int, group: int) -> int:
    """Where a lane's entry 0 is. `group` is WIDTH times the size of a memory."""
    return lane // WIDTH * group + lane % WIDTH


@inline
def at(home: int, entry: int) -> np.uint64:
    return np.uint64(home + entry * WIDTH)  # An unsigned index spares the test for a negative one.


@inline
def descend(tables: Array, entry: int, memories: Array, paths: Array, lanes: int, columns: int) -> None:
    """Look up so many columns of each lane's row, in the table at this entry. `paths` is (2, BLOCK) of scratch."""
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
            beyond = memories[at(home(lane, group), point + (link & AXIS_MASK))] > real(tables, node)
            node = nodes[np.uint64(lane)] = (link >> AXIS_BITS) + 2 * beyond
            moving[np.uint64(kept)] = lane
            kept += tables[np.uint64(node + 1)] >= 0
        left = kept
    for lane in range(lanes):
        start = ~tables[np.uint64(nodes[lane] + 1)]
        for k in range(columns):
            memories[at(home(lane, group), row + k)] = real(tables, start + k)
