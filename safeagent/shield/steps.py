"""The kernels through which Python drives one episode by a shield's tables."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from safeagent.compiling.jit import inline
from safeagent.shield.kernels import ACTIONS, SIZE, act, drive, look, put, rounds_as_usual
from safeagent.shield.machine import FLOAT32, FLOAT64, any_vector, brief_kernel, entry_point, stack
from safeagent.shield.memory import ALLOWED, BREACH, BREACH_UNIT, ROUNDING, SINGLE, STATUS, WRONG_MODE, Status

Array = np.ndarray
Entry = Callable[..., int]
_BITS = 62  # The actions of a menu that fit in a word.
_GOAL = int(Status.GOAL)


@inline
def see(tables: Array, memory: Array, state: Array, samples: float) -> int:
    """Returns a Status, plus BREACH_UNIT times a Breach."""
    if state.itemsize == 4:
        memory[ROUNDING] = SINGLE
    put(tables, memory, state)
    status = look(tables, memory, samples)
    return status + BREACH_UNIT * int(memory[BREACH])


@inline
def begin(tables: Array, memory: Array, proposal: int) -> int:
    action = act(tables, memory, proposal)
    drive(tables, memory)
    return action


@brief_kernel
def _see(tables: Array, memory: Array, state: Array, samples: float) -> int:
    return see(tables, memory, state, samples) if rounds_as_usual(tables) else WRONG_MODE


@brief_kernel
def _begin(tables: Array, memory: Array, proposal: int) -> int:
    return begin(tables, memory, proposal) if rounds_as_usual(tables) else WRONG_MODE


@brief_kernel
def _allowed_bits(tables: Array, memory: Array) -> int:
    bits = 0
    for action in range(min(tables[ACTIONS], _BITS)):
        bits |= int(memory[ALLOWED + action] > 0) << action
    return bits


@brief_kernel
def _begin_and_see(
    tables: Array, memory: Array, states: int, samples: float, steady: bool, action: int, state: Array
) -> int:
    """Returns the bits of what is allowed next. It is 0, with nothing done, unless the promise simply goes on.

    With `steady`, the status must also stay as it is.
    """
    if len(state) != states or not rounds_as_usual(tables):
        return 0
    before = stack(tables[SIZE])
    for entry in range(len(before)):
        before[entry] = memory[entry]
    started = begin(tables, memory, action)
    code = see(tables, memory, state, samples)
    ordinary = started == action and (code == before[STATUS] if steady else code < _GOAL)
    bits = _allowed_bits(tables, memory) if ordinary else 0
    for entry in range(0 if bits else len(before)):
        memory[entry] = before[entry]
    return bits


class Steps(NamedTuple):
    """The kernels above. One that takes a state is there for each type of float, by its size in bytes."""

    see: dict[int, Entry]
    begin: Entry
    allowed_bits: Entry
    begin_and_see: dict[int, Entry]


@cache
def steps() -> Steps:
    tables, memory = np.empty(0, np.int64), np.empty(0)
    states = {dtype.itemsize: any_vector(dtype) for dtype in (FLOAT32, FLOAT64)}
    return Steps(
        see={size: entry_point(_see, tables, memory, state, 0.0) for size, state in states.items()},
        begin=entry_point(_begin, tables, memory, 0),
        allowed_bits=entry_point(_allowed_bits, tables, memory),
        begin_and_see={
            size: entry_point(_begin_and_see, tables, memory, 0, 0.0, False, 0, x) for size, x in states.items()
        },
    )
