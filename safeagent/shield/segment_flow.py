"""The search of segment.py where the model is a flow: each round of candidates goes through the validated flow."""

import math
from functools import partial

import numpy as np

from safeagent.floating import ieee
from safeagent.jit import inline
from safeagent.lanes import LANES
from safeagent.numeric import push
from safeagent.numeric.flow import Flow
from safeagent.shield import segment
from safeagent.shield.kernels import STATES
from safeagent.shield.machine import brief_kernel, entry_point
from safeagent.shield.memory import DROP, PHASE
from safeagent.shield.segment import Scratch, Setup, carve

Array = np.ndarray


@inline
def _lay(tables: Array, setup: Setup, memory: Array, scratch: Scratch, single: bool, boxes: Array) -> None:
    """As `segment.lay`, into the (2, LANES, coordinates) corners that the flow reads."""
    segment.lay(tables, setup, memory, scratch, single)
    for row in range(2 * (tables[STATES] + len(scratch.proposal))):
        for lane in range(LANES):
            boxes[row % 2, lane, row // 2] = scratch.box[row * LANES + lane]


@brief_kernel
def _open(
    tables: Array, setup: Setup, room: Array, memory: Array, single: bool, boxes: Array, inputs: Array, tried: int
) -> tuple[int, bool]:
    """Aim at the nearest action that was not tried. Returns it, and whether to search."""
    scratch = carve(tables, setup, room)
    action = segment.aim(tables, setup, memory, scratch, single, inputs, tried)
    _lay(tables, setup, memory, scratch, single, boxes)
    return action, action >= 0 and segment.searches(setup, memory)


@brief_kernel
def _weigh(
    tables: Array, setup: Setup, room: Array, memory: Array, single: bool, boxes: Array, found: Array,
    level: float, share: float,
) -> bool:  # fmt: skip
    """Choose by what the flow found. True if a further round is laid. L must decay by `share`, unless that is 0."""
    scratch = carve(tables, setup, room)
    for lane in range(LANES):
        least, most, after = found[push.CHANGE_LOW, lane], found[push.CHANGE_HIGH, lane], found[push.AFTER_HIGH, lane]
        enters = least > most
        # L was at most its value afterwards, less its change.
        below = most <= -share * (after - least) if share else enters or most <= 0 or after <= level
        scratch.lanes[segment.KEEPS + int(memory[PHASE]), lane] = below and found[push.FAILED, lane] == 0
        scratch.lanes[segment.ENTERS, lane], scratch.lanes[segment.CHANGE, lane] = enters, most
        for row in range(2 * tables[STATES]):
            scratch.lanes[segment.END + row, lane] = found[push.END + row, lane]
    again: bool = segment.choose(tables, setup, memory, scratch)
    _lay(tables, setup, memory, scratch, single, boxes)
    return again


@brief_kernel
def _finish(tables: Array, setup: Setup, room: Array, memory: Array, single: bool, action: int, inputs: Array) -> bool:
    return segment.finish(tables, setup, memory, carve(tables, setup, room), single, action, inputs)


class FlowSearch:
    """Called as `segment.filter_on_map` is. For each phase there is a flow, a level, and the share that must decay."""

    def __init__(self, tables: Array, setup: Setup, phases: list[tuple[Flow, float, float]]) -> None:
        self._phases = phases
        vector, matrix, cube = np.empty(0), np.empty((0, 0)), np.empty((0, 0, 0))
        self._open, self._weigh, self._finish = (
            partial(entry_point(kernel, tables, setup, vector, vector, False, *others), tables, setup)
            for kernel, others in [
                (_open, (cube, vector, 0)),
                (_weigh, (cube, matrix, 0.0, 0.0)),
                (_finish, (0, vector)),
            ]
        )
        first = phases[0][0]
        self._no_pieces = np.empty((LANES, 0, first.program.states, 2))
        self._push = entry_point(push.push_boxes, *first.fixed, matrix, matrix, self._no_pieces)
        corners = np.vstack([np.zeros((first.program.states, 2)), first.rest]).T
        self._boxes = np.ascontiguousarray(corners[:, None].repeat(LANES, axis=1))

    @ieee()
    def __call__(self, room: Array, memory: Array, inputs: Array, single: bool) -> int:
        boxes, tried = self._boxes.copy(), 0
        action, searches = self._open(room, memory, single, boxes, inputs, tried)
        nearest, (held, level, share) = action, self._phases[int(memory[PHASE])]
        # A law that descends over its whole duration need not when held for one sample, so each is tried.
        while searches:
            for _ in range(segment.ROUNDS):
                found = self._push(*held.fixed, boxes[0], boxes[1], self._no_pieces)
                if not self._weigh(room, memory, single, boxes, found, level, share):
                    break
            if memory[DROP] > -math.inf:
                break
            tried |= np.int64(1) << action
            action, searches = self._open(room, memory, single, boxes, inputs, tried)
        return segment.CHANGED if self._finish(room, memory, single, nearest, inputs) else segment.UNCHANGED
