"""The one entrance to the kernels of an episode with recovery, so that they are compiled and linked once."""

import threading
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import numpy as np

from safeagent.compiling.jit import lean_kernel, subroutine
from safeagent.compiling.pinned import Pinned
from safeagent.floating import ieee
from safeagent.numeric.assembly import MachineCode
from safeagent.shield import memory as m
from safeagent.shield.kernels import rounds_as_usual
from safeagent.shield.machine import assemble, entry_point
from safeagent.shield.memory import WRONG_MODE
from safeagent.shield.program import Function
from safeagent.shield.recovery import keeping as k
from safeagent.shield.recovery.decision import filter_action, filter_inputs, is_allowed
from safeagent.shield.recovery.observation import conclude, enter, observe
from safeagent.shield.recovery.recovery import Recovery, Settings, new_recovery
from safeagent.shield.recovery.search import NO_ACTION
from safeagent.shield.recovery.state import ANSWER, KEPT, copy

OUT_OF_TURN = -3  # From a call that did nothing, since the kept plan's last action was observed already.


class Request(IntEnum):
    """What to do with the `given` vector, and with a number."""

    START = 0  # From the measured states and the parameters. Returns a Status.
    OBSERVE = 1  # The measured states, after that many samples. Returns a Status, plus BREACH_UNIT times a Breach.
    ALLOWED = 2  # Whether that action is,
    SETTLED = 3  # or the same after a decision.
    ACTION = 4  # Filter that one. Returns the action that starts, or NO_ACTION, as does the next.
    INPUTS = 5  # Filter them, as singles if the number is 1.
    GIVEN_ACTION = 6  # As ACTION, for the one that is given.
    SEEN = 7  # The rest of OBSERVE, if the certificate rules and its own kernel has seen the state.


@subroutine
def _take_given(r: Recovery, memory: np.ndarray, run: np.ndarray, count: int) -> None:
    """Into so many entries of the row, but for the hidden ones."""
    told = r.places.given
    for j in range(count):
        if not r.sensors[j].hidden:
            memory[r.places.row + j], told = run[told], told + 1


@subroutine
def serve(r: Recovery, state: np.ndarray, request: int, number: float) -> int:
    """`state` is the array of state.py. Nothing here checks its length, or that an ALLOWED action is in the menu."""
    memory, run = state[: r.places.run], state[r.places.run :]
    if request == Request.START:  # In any mode, since no later request brings the parameters.
        _take_given(r, memory, run, len(r.sensors))
        copy(run[r.places.estimate :], r.first_estimate)
    if not rounds_as_usual(r.laws):
        return WRONG_MODE
    if request == Request.START:
        enter(r, memory, run, True)
        return int(memory[m.STATUS])
    if request == Request.OBSERVE:
        if run[KEPT] > 0 and memory[m.LEFT] == 0:
            return OUT_OF_TURN
        _take_given(r, memory, run, r.planner.model.own)
        return observe(r, memory, run, number)
    if request == Request.SEEN:
        return conclude(r, memory, run, int(memory[m.BREACH]))
    if request == Request.ALLOWED or request == Request.SETTLED:
        return int(is_allowed(r, memory, run, int(number), request == Request.SETTLED))
    if r.fallback == NO_ACTION and k.is_refused(r, memory, run):
        return NO_ACTION
    if request == Request.INPUTS:
        return filter_inputs(r, memory, run, number == 1)
    return filter_action(r, memory, run, int(number if request == Request.ACTION else run[r.places.given]))


@lean_kernel
def _serve_rows(r: Recovery, rows: np.ndarray, states: np.ndarray, request: int, number: float) -> int:
    """For these rows of `states`. Each gets its ANSWER, and the last is returned."""
    answer = 0
    for row in rows:
        answer = serve(r, states[row], request, number)
        states[row, r.places.run + ANSWER] = answer
    return answer


class Recoverer(threading.local):
    """The kernels of one shield, compiled. Each thread makes its own, since a planner writes as it works."""

    @ieee()
    def __init__(self, settings: Settings) -> None:
        self.settings, self.takes_inputs = settings, settings.takes_inputs
        self._code: list[MachineCode] = []
        self.recovery = new_recovery(settings, self._link, lambda shield: shield.tables)
        pinned = Pinned(self.recovery)
        first = np.zeros(1, np.int64)
        entrance = entry_point(_serve_rows, pinned, first, np.empty((0, 0)), 0, 0.0)
        # As `_serve_rows`, and the same for the first row.
        self.serve_rows: Callable[[np.ndarray, np.ndarray, int, float], int] = partial(entrance, pinned)
        self.serve: Callable[[np.ndarray, int, float], int] = partial(entrance, pinned, first)

    def _link(self, function: Function, entries: int) -> int:
        self._code.append(assemble(function, entries))
        return self._code[-1].address
