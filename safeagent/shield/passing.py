"""The steps of a batch that need no decision: the tables allow the proposal, and the promise then simply goes on.

Such a step is taken after the plant has moved, on a copy, with many episodes side by side. If it turns out otherwise,
the copy is dropped, and the step is left to the usual kernels. So this file never decides or reports anything.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from safeagent.compiling.jit import inline, lean_kernel
from safeagent.compiling.pinned import Pinned
from safeagent.numeric.compile import call
from safeagent.shield import kernels as k
from safeagent.shield import memory as m
from safeagent.shield.blocks import BLOCK, WIDTH, at, descend, home
from safeagent.shield.machine import FLOAT32, FLOAT64, brief_kernel, entry_point
from safeagent.shield.memory import Status

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray
_RUNNING, _GOAL = int(Status.RUNNING), int(Status.GOAL)


class Ruling(NamedTuple):
    """What recovery adds to a plain memory, as columns."""

    flag: int  # Above 0 while the certificate alone rules.
    first_answer: int  # What is known for the present measurement only, up to
    last_answer: int  # but not including this.


class _Batch(NamedTuple):
    tables: Array
    wide: Array
    memories: Array
    decisions: Array
    broken: int  # The column that tells of a violation.
    ruling: Ruling  # All 0 without recovery.
    samples: float
    actions: Array  # By row.
    deferred: Array  # The rows whose step is yet to be taken,
    others: Array  # and those that it is not taken for here.
    blocks: Array
    paths: Array  # As `descend` needs, and a row that says which lanes may be kept.


@inline
def _needs_no_decision(b: _Batch, memory: Array, action: int) -> bool:
    if not (0 <= action < b.tables[k.ACTIONS] and memory[m.ALLOWED + action] > 0 and memory[b.broken] == 0):
        return False
    if b.ruling.flag:
        return memory[b.ruling.flag] > 0 and memory[m.STATUS] < _RUNNING and b.samples == 1
    return memory[m.STATUS] < _GOAL


@brief_kernel
def _sort(b: _Batch, actions: Array, rows: Array) -> int:
    """Put each row among the deferred or the others. Returns how many the others are."""
    others = 0
    for index in range(len(rows)):
        row = rows[index]
        if _needs_no_decision(b, b.memories[row], actions[row]):
            b.deferred[index - others], b.actions[row] = row, actions[row]
        else:
            b.others[others] = row
            others += 1
    return others


@inline
def _call_on(b: _Batch, function: int, lanes: int, times: int) -> None:
    """A lane that an enclosure leaves open is not kept."""
    group = b.tables[k.SIZE] * WIDTH
    for lane in range(0, lanes if b.wide[function] else 0, WIDTH):
        for _ in range(times):
            call(b.wide[function], b.blocks[home(lane, group) :])
    for lane in range(lanes if b.wide[function] and (function == k.LAW or function == k.TEST) else 0):
        b.paths[2, lane] &= b.blocks[at(home(lane, group), m.UNSETTLED)] == 0


@inline
def _try_block(b: _Batch, rows: Array, states: Array) -> None:
    """As `steps.begin` and `steps.see`, on copies. Spare lanes of the last vector repeat the last row."""
    tables, blocks, group = b.tables, b.blocks, b.tables[k.SIZE] * WIDTH
    lanes = (len(rows) + WIDTH - 1) // WIDTH * WIDTH
    for lane in range(lanes):
        row, first = rows[min(lane, len(rows) - 1)], home(lane, group)
        memory = b.memories[row]
        for entry in range(tables[k.SIZE]):
            blocks[at(first, entry)] = memory[np.uint64(entry)]
        blocks[at(first, m.PROPOSAL)], b.paths[2, lane] = b.actions[row], k.rounds_as_usual(tables)
    _call_on(b, k.ACT, lanes, 1)
    _call_on(b, k.LAW, lanes, 1)
    _call_on(b, k.DEPART, lanes, 1)
    forecast = False
    for lane in range(lanes):
        forecast |= blocks[at(home(lane, group), m.FORECAST)] > 0
    if forecast:  # A lane that has none is left with none.
        _call_on(b, k.ADVANCE, lanes, tables[k.STEPS])
        _call_on(b, k.ARRIVE, lanes, 1)
    for lane in range(lanes):
        state, first = states[rows[min(lane, len(rows) - 1)]], home(lane, group)
        for j in range(min(len(state), tables[k.STATES])):
            blocks[at(first, m.ALLOWED + tables[k.ACTIONS] + j)] = state[j]
        if state.itemsize == 4:
            blocks[at(first, m.ROUNDING)] = m.SINGLE
        blocks[at(first, m.ELAPSED)] = b.samples
    _call_on(b, k.PLACE, lanes, 1)
    _call_on(b, k.TEST, lanes, 1)
    for entry in range(k.FIRST_TABLE, k.FIRST_TABLE + 3 * tables[k.COUNT], 3):
        descend(tables, entry, blocks, b.paths, lanes, 1 + 2 * tables[k.ACTIONS])
    _call_on(b, k.OBSERVE, lanes, 1)


@inline
def _keep(b: _Batch, lane: int, row: int) -> bool:
    """Put a lane in the place of its row's memory, if its step was an ordinary one."""
    blocks, memory, first = b.blocks, b.memories[row], home(lane, b.tables[k.SIZE] * WIDTH)
    status = blocks[at(first, m.STATUS)]
    goes_on = status == memory[m.STATUS] if b.ruling.flag else status < _GOAL
    as_allowed = blocks[at(first, m.ACTION)] == b.actions[row] and blocks[at(first, m.BREACH)] == 0
    if not (b.paths[2, lane] and goes_on and as_allowed):
        return False
    for entry in range(b.tables[k.SIZE]):
        memory[np.uint64(entry)] = blocks[at(first, entry)]
    for entry in range(b.ruling.first_answer, b.ruling.last_answer):
        memory[entry] = 0.0
    b.decisions[row] += 1
    return True


@lean_kernel
def _take_steps(b: _Batch, states: Array, count: int) -> int:
    """For so many deferred rows. Those that are left move to the front, and their number is returned."""
    left = 0
    for first in range(0, count, BLOCK):
        rows = b.deferred[first : min(first + BLOCK, count)]
        _try_block(b, rows, states)
        for lane in range(len(rows)):
            if not _keep(b, lane, rows[lane]):
                b.deferred[left] = rows[lane]
                left += 1
    return left


class Passing:
    """For the rows of `memories`, which begin with those of the plain `shield`. It holds in one process only."""

    def __init__(
        self, shield: Shield, memories: Array, decisions: Array, broken: int, ruling: Ruling | None, samples: int
    ) -> None:
        actions, self._deferred, self._others = np.zeros((3, len(memories)), np.int64)
        scratch = np.zeros(BLOCK * shield.rule.layout.size), np.zeros((3, BLOCK), np.int64)
        given = memories, decisions, broken, ruling or Ruling(0, 0, 0), float(samples)
        self._shield, self.count = shield, 0  # The rows that are deferred.
        batch = Pinned(
            _Batch(shield.tables, shield.wide_step[1], *given, actions, self._deferred, self._others, *scratch)
        )
        self._sort = partial(entry_point(_sort, batch, actions, actions), batch)
        self._take_steps = {
            dtype.itemsize: partial(entry_point(_take_steps, batch, np.empty((0, 0), dtype), 0), batch)
            for dtype in (FLOAT32, FLOAT64)
        }

    def defer(self, actions: Array, rows: Array) -> Array:
        """Takes a contiguous int64 for each row, and returns those of `rows` that need a decision now."""
        others = self._sort(actions, rows)
        self.count = len(rows) - others
        return self._others[:others]

    def take_steps(self, states: Array) -> Array:
        """Takes a contiguous matrix of floats, and returns the deferred rows that are yet to begin and observe."""
        count, self.count = self.count, 0
        return self._deferred[: self._take_steps[states.itemsize](states, count)]
