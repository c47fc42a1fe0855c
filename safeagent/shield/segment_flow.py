"""The search of segment.py where the model is a flow: each round of candidates goes through the validated flow."""

import math
import threading
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.enclosure import Bounds
from safeagent.check.steps.flow import ValidatedFlow, follow_blocks
from safeagent.check.steps.sample import Outcome
from safeagent.compiling.jit import inline
from safeagent.compiling.lanes import LANES
from safeagent.compiling.pinned import Pinned
from safeagent.floating import ieee
from safeagent.shield import segment
from safeagent.shield.kernels import STATES
from safeagent.shield.machine import brief_kernel, entry_point
from safeagent.shield.memory import DROP, PHASE
from safeagent.shield.segment import CHANGE, END, ENTERS, KEEPS, Scratch, Setup

Array = np.ndarray
_ENOUGH = 2**40  # An allowance of work that one sample never uses up.


class Phase(NamedTuple):
    """What a held input must do in one task."""

    flow: ValidatedFlow
    level: float
    share: float  # L must decay by this much of itself, unless that is 0.


class _Paths(NamedTuple):
    """The part of the flow's memory that says where its one block of boxes starts, and what became of it."""

    boxes: Bounds
    found: Outcome
    ends: Bounds
    ended: Array


@inline
def _lay(tables: Array, setup: Setup, memory: Array, scratch: Scratch, single: bool, paths: _Paths) -> None:
    """As `segment.lay`, into the flow's own boxes, of which nothing is then known."""
    segment.lay(tables, setup, memory, scratch, single)
    found = paths.found
    for lane in range(LANES):
        for k in range(tables[STATES] + len(scratch.proposal)):
            paths.boxes.low[0, k, lane], paths.boxes.high[0, k, lane] = scratch.box[0, k, lane], scratch.box[1, k, lane]
        found.undecided[0, lane] = False
        found.change_low[0, lane] = found.after_low[0, lane] = math.inf
        found.change_high[0, lane] = found.after_high[0, lane] = -math.inf
        for piece in range(paths.ended.shape[1]):
            paths.ended[0, piece, lane] = False


@brief_kernel
def _open(
    tables: Array, setup: Setup, scratch: Scratch, memory: Array, single: bool, paths: _Paths, inputs: Array, tried: int
) -> tuple[int, bool]:
    """Aim at the nearest action that was not tried. Returns it, and whether to search."""
    action = segment.aim(tables, setup, memory, scratch, single, inputs, tried)
    _lay(tables, setup, memory, scratch, single, paths)
    return action, action >= 0 and segment.searches(setup, memory)


@brief_kernel
def _weigh(
    tables: Array, setup: Setup, scratch: Scratch, memory: Array, single: bool, paths: _Paths,
    level: float, share: float,
) -> bool:  # fmt: skip
    """Choose by what the flow found. True if a further round is laid."""
    found = paths.found
    for lane in range(LANES):
        least, most, after = found.change_low[0, lane], found.change_high[0, lane], found.after_high[0, lane]
        enters = least > most
        # L was at most its value afterwards, less its change.
        below = most <= -share * (after - least) if share else enters or most <= 0 or after <= level
        scratch.lanes[KEEPS + int(memory[PHASE]), lane] = below and not found.undecided[0, lane]
        scratch.lanes[ENTERS, lane], scratch.lanes[CHANGE, lane] = enters, most
        for k in range(tables[STATES] if setup.least_rank >= 0 else 0):
            low, high = math.inf, -math.inf
            for piece in range(paths.ended.shape[1]):
                if paths.ended[0, piece, lane]:
                    low = min(low, paths.ends.low[0, piece, k, lane])
                    high = max(high, paths.ends.high[0, piece, k, lane])
            scratch.lanes[END + 2 * k, lane], scratch.lanes[END + 2 * k + 1, lane] = low, high
    again: bool = segment.choose(tables, setup, memory, scratch)
    if again:
        _lay(tables, setup, memory, scratch, single, paths)
    return again


@brief_kernel
def _finish(
    tables: Array, setup: Setup, scratch: Scratch, memory: Array, single: bool, action: int, inputs: Array
) -> bool:
    return segment.finish(tables, setup, memory, scratch, single, action, inputs)


class FlowSearch(threading.local):
    """As `MapSearch`. Each thread has its own memory for the flow."""

    def __init__(self, tables: Array, setup: Setup, phases: list[Phase]) -> None:
        self._phases = []
        for phase in phases:
            plan = phase.flow.program
            low, high = np.array([v.box for v in (*plan.coordinates, *plan.loose)]).T
            own = phase.flow.memory(low[None], high[None])
            follow = partial(entry_point(follow_blocks, phase.flow.sample, own, 0, 0, 0, 0), phase.flow.sample, own)
            paths = _Paths(own.boxes, own.found, own.ends, own.ended)
            self._phases.append((follow, paths, phase.level, phase.share))
        vector, fixed = np.empty(0), (tables, Pinned(setup), Pinned(segment.new_scratch(tables, setup)))
        self._open, self._weigh, self._finish = (
            partial(entry_point(kernel, *fixed, vector, False, *others), *fixed)
            for kernel, others in [(_open, (paths, vector, 0)), (_weigh, (paths, 0.0, 0.0)), (_finish, (0, vector))]
        )

    @ieee()
    def filter(self, memory: Array, inputs: Array, single: bool) -> int:
        (follow, paths, level, share), tried = self._phases[int(memory[PHASE])], 0
        nearest, searches = action, _ = self._open(memory, single, paths, inputs, tried)
        # A law that descends over its whole duration need not when held for one sample, so each is tried.
        while searches:
            for _ in range(segment.ROUNDS):
                follow(0, 0, 0, _ENOUGH)
                if not self._weigh(memory, single, paths, level, share):
                    break
            if memory[DROP] > -math.inf:
                break
            tried |= np.int64(1) << action
            action, searches = self._open(memory, single, paths, inputs, tried)
        return segment.CHANGED if self._finish(memory, single, nearest, inputs) else segment.UNCHANGED

    def filter_rows(self, memories: Array, inputs: Array, single: bool, rows: Array) -> None:
        for row in rows:
            self.filter(memories[row], inputs[row], single)
