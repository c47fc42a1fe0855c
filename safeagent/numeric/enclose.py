"""Rigorous bounds on expressions over many boxes, and which axis of each box most blurs a predicate."""

from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.compiling.jit import inline, lean_kernel, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import LANES, larger, load, smaller, some, store, where
from safeagent.numeric import tape as t
from safeagent.numeric.affine import CENTRE, ERROR, GAIN, HIGH, LOW, SLOPE, row, run, workspace_rows
from safeagent.numeric.tape import FIRST, LAST, OP, Tape, record

__all__ = ["Bounds", "Tape", "enclose", "record"]

_BRIEF = 10**7  # With fewer operands than this over all boxes, a call is too short to need the budget's alarm.
_NO_ALARM = np.zeros(1, np.int64)


class Bounds(NamedTuple):
    """Arrays by (root, box). For a predicate, `low` is 1 if it surely holds, and `high` is 0 if it surely fails."""

    low: np.ndarray
    high: np.ndarray
    forms: np.ndarray  # (root, 2 + symbols, box): the centre, the error and the slopes of affine.py, if asked for.
    blame: np.ndarray  # (input, box): how much each input's width blurs the last root, if asked for.


def enclose(tape: Tape, low: np.ndarray, high: np.ndarray, forms: bool = False, blame: bool = False) -> Bounds:
    """Bound the tape's roots on each box. `low` and `high` are (boxes, inputs), and may be infinite."""
    low, high = np.ascontiguousarray(low, float), np.ascontiguousarray(high, float)
    if low.shape != high.shape or low.shape[1] != np.count_nonzero(tape.code[:, OP] == t.VAR):
        raise ValueError(f"boxes of shape {low.shape} and {high.shape} do not fit the tape")
    (count, inputs), roots, nodes = low.shape, len(tape.roots), len(tape.code)
    padded, rows = -(-count // LANES) * LANES, workspace_rows(tape)
    results = roots * (2 + forms * (2 + tape.symbols)) + blame * inputs
    budget.reserve(8 * (rows * LANES + count * results))
    alarm = budget.alarm() if count * len(tape.args) > _BRIEF else _NO_ALARM
    bounds, form = np.empty((2, roots, padded)), np.empty((roots if forms else 0, 2 + tape.symbols, padded))
    blamed, room = np.zeros((inputs if blame else 0, padded)), allocate(rows + nodes + 2 * inputs).ravel()
    _enclose(tape, low, high, alarm, room, bounds, form, blamed)
    if alarm[0]:
        raise budget.OutOfTime
    return Bounds(bounds[0, :, :count], bounds[1, :, :count], form[..., :count], blamed[:, :count])


@inline
def fill(box: np.ndarray, low: np.ndarray, high: np.ndarray, start: int) -> None:
    """Put boxes `start` onward into lanes. Spare lanes repeat the last box."""
    for lane in range(LANES):
        index = min(start + lane, len(low) - 1)
        for k in range(low.shape[1]):
            box[2 * k * LANES + lane], box[(2 * k + 1) * LANES + lane] = low[index, k], high[index, k]


@lean_kernel
def _enclose(
    tape: Tape, low: np.ndarray, high: np.ndarray, alarm: np.ndarray, room: np.ndarray,
    bounds: np.ndarray, form: np.ndarray, blamed: np.ndarray,
) -> None:  # fmt: skip
    """`form` and `blamed` are empty if they are not wanted."""
    roots, inputs, blocks, fields = len(tape.roots), low.shape[1], -(-len(low) // LANES), 2 + tape.symbols
    box, rest = room[: 2 * inputs * LANES], room[2 * inputs * LANES :]
    weight, work = rest[: len(tape.code) * LANES], rest[len(tape.code) * LANES :]
    for block in range(blocks):
        if alarm[0]:
            break
        fill(box, low, high, block * LANES)
        run(tape, box, work)
        for root in range(roots):
            node = row(tape, root)
            store(bounds, root * blocks + block, load(work, node + LOW))
            store(bounds, (roots + root) * blocks + block, load(work, node + HIGH))
            for field in range(fields if len(form) else 0):
                source = CENTRE if field == 0 else ERROR if field == 1 else SLOPE + field - 2
                store(form, (root * fields + field) * blocks + block, load(work, node + source))
        if len(blamed) and some(load(work, row(tape, roots - 1) + LOW) < load(work, row(tape, roots - 1) + HIGH)):
            _spread_blame(tape, work, weight)
            for k in range(inputs):
                store(blamed, k * blocks + block, load(weight, k) * (load(box, 2 * k + 1) - load(box, 2 * k)))


@subroutine
def _spread_blame(tape: Tape, work: np.ndarray, weight: np.ndarray) -> None:
    """Reverse-mode differentiation in absolute values, from the comparisons that are undecided. Only a heuristic."""
    code, _, args, weights, roots, _, symbols = tape
    stride = SLOPE + symbols
    for index in range(len(code)):
        store(weight, index, 1.0 if index == roots[-1] else 0.0)
    for index in range(roots[-1], -1, -1):
        op, first, last, node = code[index, OP], code[index, FIRST], code[index, LAST], index * stride
        width = load(work, node + HIGH) - load(work, node + LOW)
        own = where(width > 0.0, load(weight, index), 0.0)
        for j in range(first, last):
            arg, other = args[j] * stride, args[first + last - 1 - j] * stride
            if op == t.SUM:
                share = own * abs(weights[j])
            elif op == t.MUL:
                share = own * smaller(larger(-load(work, other + LOW), load(work, other + HIGH)), 1e100)
            elif op >= t.POW:
                share = own * load(work, node + GAIN)
            elif op in (t.LE, t.LT):
                share = own / smaller(load(work, arg + HIGH) - load(work, arg + LOW), 1e100)
            elif op == t.ITE:
                test = args[first] * stride
                share = (
                    own * width
                    if j == first
                    else own * load(work, test + HIGH)
                    if j == first + 1
                    else own * (1.0 - load(work, test + LOW))
                )
            elif op == t.MAX:
                share = where(load(work, arg + HIGH) >= load(work, other + LOW), own, 0.0)
            elif op == t.MIN:
                share = where(load(work, arg + LOW) <= load(work, other + HIGH), own, 0.0)
            else:
                share = own
            store(weight, args[j], smaller(load(weight, args[j]) + larger(share, 0.0), 1e200))
