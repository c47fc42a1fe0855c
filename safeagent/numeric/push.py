"""The kernel of the validated flow, which pushes boxes of states through one action.

One step of length h first finds a box B that the solution cannot leave, and an affine form g of the field f on B.
Averaging x' = f twice, with F the range of f on B, gives

    x(h)  in  x + h g(x + h/2 g(x + h/3 F)).

This needs no derivative of f, so it holds for kinks, for disturbances that vary in time, and for Filippov's
solutions. Where a held law switches, the set is cut into pieces, one for each branch; pieces are merged again
only if they are on the same branch after the same number of switches, counted modulo 4 so that the pieces stay few,
and on the same side of each angle's seam.
The pieces of a very small box are kept apart by the times of their switches too, so that smaller is always tighter.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.check.rules.program import SEAMS
from safeagent.compiling.jit import inline, lean_kernel, subroutine
from safeagent.compiling.lanes import LANES, floor, larger, load, smaller, some, spread, store, where
from safeagent.numeric import zonotope as z
from safeagent.numeric.affine import EPS, HIGH, INF, LOW, SLOPE, down, middle_of, row, run, up, workspace_rows
from safeagent.numeric.enclose import fill
from safeagent.numeric.tape import CONST, FIRST, OP, TINY, Tape
from safeagent.numeric.zonotope import Layout

MAX_PIECES = 16  # For one cell.
# A piece's key is a whole number, and pieces with equal keys are merged. Any choice is sound; a finer one is tighter.
# From its low end it has a record for the law, one for the jump, and a bit for each seam. A record is a label, which
# names the last branch taken, and a history of the switches so far.
_LABELS, _HISTORIES = 128.0, 2.0**18
_RECORD = _LABELS * _HISTORIES
_SIDES = _RECORD**2
_FRESH = (_LABELS - 1) * (1 + _RECORD)  # On no branch yet.
_MIXER = 131.0  # A history of times is a hash with this multiplier,
_COUNTED = 4.0  # and any other is a count modulo this.

# The rows of a result, before the box that the action ends in.
FAILED, DOOMED, TOUCHED, CUT, WIDE, CHANGE_LOW, CHANGE_HIGH, AFTER_LOW, AFTER_HIGH, DEEPEST = range(10)
STEPS, STAMP, END = range(10, 13)
# The roots of the tapes for the field (after the rates) and for the tests (before the comparisons of "not goal").
ALONG, STAYS, ALLOWED = -3, -2, -1
AFTER, GOAL, IN_RANGE, REMAINDER, LYAPUNOV, OUTSIDE = range(6)


class CompiledStage(NamedTuple):
    tape: Tape  # Root 0 is what the stage requires, and root 1 what the tally gains.
    targets: np.ndarray
    guards: np.ndarray  # (branches, most guards) roots, padded with 0.
    values: np.ndarray  # (branches, targets) roots.
    labels: np.ndarray
    wraps: np.ndarray


@inline
def _mark(result: np.ndarray, flag: int, lanes: Any) -> None:
    store(result, flag, where(lanes, 1.0, load(result, flag)))


@inline
def _widen(result: np.ndarray, first: int, lanes: Any, low: Any, high: Any) -> None:
    store(result, first, smaller(where(lanes, low, INF), load(result, first)))
    store(result, first + 1, larger(where(lanes, high, -INF), load(result, first + 1)))


@inline
def _require(shape: Layout, work: np.ndarray, node: int, piece: np.ndarray, result: np.ndarray) -> None:
    alive = load(piece, shape.alive) > 0.0
    _mark(result, FAILED, alive & (load(work, node + LOW) < 1.0))
    _mark(result, DOOMED, alive & (load(work, node + HIGH) < 1.0))


@inline
def _fetch(shape: Layout, bank: np.ndarray, slot: int, piece: np.ndarray, result: np.ndarray) -> bool:
    """Copy a piece out of the bank, less the cells that have already failed. False if nothing is left.

    A single state goes on until it is seen to be doomed, which marks it as a likely counterexample.
    """
    z.copy(bank, slot * shape.rows, piece, 0, shape.rows)
    over = (load(result, FAILED) > 0.0) & (load(result, WIDE) + load(result, DOOMED) > 0.0)
    store(piece, shape.alive, where(over, 0.0, load(piece, shape.alive)))
    return some(load(piece, shape.alive) > 0.0)


@inline
def _is_zero(tape: Tape, root: int) -> bool:
    index = tape.roots[root]
    return tape.code[index, OP] == CONST and tape.numbers[index, 0] == 0 and tape.numbers[index, 1] == 0


@subroutine
def _accumulate(
    shape: Layout, tape: Tape, work: np.ndarray, root: int, step: float, source: np.ndarray, piece: np.ndarray, k: int
) -> None:
    """Add `step` times a root, taken at the zonotope of `source`, to coordinate k."""
    if not _is_zero(tape, root):
        node = row(tape, root)
        low = down(load(piece, 2 * k) + down(step * load(work, node + LOW)))
        high = up(load(piece, 2 * k + 1) + up(step * load(work, node + HIGH)))
        z.add_image(shape, work, node, step, source, piece, k)
        z.narrow(shape, piece, k, low, high)


@subroutine
def _guard(shape: Layout, tape: Tape, work: np.ndarray, root: int, piece: np.ndarray, scratch: np.ndarray) -> bool:
    """Keep the part of the piece where a comparison may hold. False if that is nothing."""
    store(piece, shape.alive, smaller(load(work, row(tape, root) + HIGH), load(piece, shape.alive)))
    gap = tape.args[tape.code[tape.roots[root], FIRST]] * (SLOPE + shape.tally)
    if some((load(piece, shape.alive) > 0.0) & (load(work, gap + HIGH) > 0.0)):
        z.contract(shape, work, gap, piece)
        z.restrict(shape, work, gap, piece, scratch)
    return some(load(piece, shape.alive) > 0.0)


@subroutine
def _deposit(
    shape: Layout, piece: np.ndarray, bank: np.ndarray, used: int, lanes: np.ndarray, result: np.ndarray
) -> int:
    """Put each lane with its like among the `used` slots of the bank, or else in a free one. Returns the slots used.

    In a full bank, a piece joins one with the same label of the law and on the same side, whatever its history.
    """
    left, key = load(piece, shape.alive) > 0.0, load(piece, shape.key)
    for turn in range((3 if used == MAX_PIECES else 2) * used):
        start = turn % used * shape.rows
        taken, other = load(bank, start + shape.alive) > 0.0, load(bank, start + shape.key)
        if turn < 2 * used:
            fits = left & (taken & (other == key) if turn < used else ~taken)
        else:
            labels = (key - other) / _LABELS
            fits = left & (floor(labels) == labels) & (floor(key / _SIDES) == floor(other / _SIDES))
        if some(fits):
            store(lanes, 0, where(fits, 1.0, 0.0))
            z.merge(shape, piece, lanes, bank, start)
            left = left & ~fits
    if used == MAX_PIECES:
        _mark(result, FAILED, left)
    elif some(left):
        z.copy(piece, 0, bank, used * shape.rows, shape.rows)
        store(bank, used * shape.rows + shape.alive, where(left, 1.0, 0.0))
        return used + 1
    return used


@subroutine
def _branch(
    shape: Layout, stage: CompiledStage, both: np.ndarray, piece: np.ndarray, part: np.ndarray, unit: float,
    bank: np.ndarray, used: int, lanes: np.ndarray, result: np.ndarray,
) -> int:  # fmt: skip
    """Apply a stage. Its record in the key is counted from `unit`."""
    tape, zero = stage.tape, spread(0.0)
    if not len(stage.labels):
        return _deposit(shape, piece, bank, used, lanes, result)
    work, narrowed = both[: len(both) // 2], both[len(both) // 2 :]
    run(tape, piece, work)
    _require(shape, work, row(tape, 0), piece, result)
    _accumulate(shape, tape, work, 1, 1.0, piece, piece, shape.tally)
    key = load(piece, shape.key)
    last = floor(key / unit) - _RECORD * floor(key / (_RECORD * unit))
    switches, stamp = floor(last / _LABELS), load(result, STAMP)
    history = _MIXER * switches + stamp
    history = where(
        stamp > 0.0,
        history - _HISTORIES * floor(history / _HISTORIES),
        where(switches < _COUNTED - 1, switches + 1.0, 0.0),
    )
    for branch in range(len(stage.labels)):
        alive, cut, varies = load(piece, shape.alive) > 0.0, False, False
        for j in range(stage.guards.shape[1]):
            if stage.guards[branch, j]:
                alive = alive & (load(work, row(tape, stage.guards[branch, j]) + HIGH) > 0.0)
        if not some(alive):
            continue
        z.copy(piece, 0, part, 0, shape.rows)
        store(part, shape.alive, where(alive, 1.0, 0.0))
        for j in range(stage.guards.shape[1]):
            unsure = alive & (load(work, row(tape, stage.guards[branch, j]) + LOW) < 1.0)
            if stage.guards[branch, j] and some(unsure):
                _mark(result, CUT, unsure)
                cut = _guard(shape, tape, work, stage.guards[branch, j], part, lanes)
        for index in range(len(stage.targets)):
            varies |= tape.code[tape.roots[stage.values[branch, index]], OP] != CONST
        values = narrowed if cut and varies else work
        if cut and varies:
            run(tape, part, narrowed)
        z.copy(part, 0, lanes, 0, shape.rows)
        for index in range(len(stage.targets)):
            k, node = stage.targets[index], row(tape, stage.values[branch, index])
            z.set_interval(shape, part, k, zero, zero)
            z.add_image(shape, values, node, 1.0, lanes, part, k)
            z.narrow(shape, part, k, load(values, node + LOW), load(values, node + HIGH))
        label = stage.labels[branch]
        new = where(last - _LABELS * switches == label, last, history * _LABELS + label)
        new = key + (new - last) * unit
        for bit in range(SEAMS):
            if stage.wraps[branch] >> bit & 1:
                place = _SIDES * (1 << bit)
                new += where(floor(key / place) > 2.0 * floor(key / (2.0 * place)), -place, place)
        store(part, shape.key, new)
        used = _deposit(shape, part, bank, used, lanes, result)
    return used


@subroutine
def _advance(
    shape: Layout, tape: Tape, work: np.ndarray, h: float, piece: np.ndarray, first: np.ndarray, second: np.ndarray,
    result: np.ndarray,
) -> None:  # fmt: skip
    """One step of the flow."""
    n, alive = shape.states, load(piece, shape.alive) > 0.0
    z.copy(piece, 0, first, 0, shape.rows)
    enclosed = ~alive
    for attempt in range(5 + n):  # Picard and Lindelof: no solution leaves B if x + [0, h] f(B) is strictly inside it.
        run(tape, first, work)
        enclosed = alive | ~alive
        for i in range(n):
            slow, fast = load(work, row(tape, i) + LOW), load(work, row(tape, i) + HIGH)
            low, high = (
                down(load(piece, 2 * i) + down(h * smaller(slow, 0.0))),
                up(load(piece, 2 * i + 1) + up(h * larger(fast, 0.0))),
            )
            still = _is_zero(tape, i)
            pad = 0.25 * h * larger(-slow, fast) * (1 + attempt) + 16 * EPS * (abs(low) + abs(high)) + 16 * TINY
            store(second, 2 * i, load(piece, 2 * i) if still else low - pad)
            store(second, 2 * i + 1, load(piece, 2 * i + 1) if still else high + pad)
            if not still:
                enclosed = enclosed & (low > load(first, 2 * i)) & (high < load(first, 2 * i + 1))
        if not some(alive & ~enclosed):
            break
        for k in range(2 * n):
            store(first, k, where(enclosed, load(first, k), load(second, k)))
    _mark(result, FAILED, alive & ~(enclosed & (load(work, row(tape, ALONG) + LOW) > 0.0)))
    _mark(result, DOOMED, alive & enclosed & (load(work, row(tape, ALLOWED) + HIGH) < 1.0))
    store(piece, shape.ranged, smaller(load(work, row(tape, STAYS) + LOW), load(piece, shape.ranged)))

    z.copy(piece, 0, second, 0, shape.rows)
    for i in range(n):
        middle, radius = middle_of(load(work, row(tape, i) + LOW), load(work, row(tape, i) + HIGH))
        at = z.form(shape, i)
        size = abs(load(piece, at + z.MIDDLE)) + h * abs(middle)
        store(first, at + z.MIDDLE, load(piece, at + z.MIDDLE) + h / 3 * middle)
        store(first, at + z.SLACK, up(load(piece, at + z.SLACK) + h / 3 * radius + EPS * size))
    for i in range(n):
        z.add_image(shape, work, row(tape, i), h / 2, first, second, i)
    for i in range(n + 1):
        _accumulate(shape, tape, work, i, h, second, piece, i if i < n else shape.tally)
    suspect = alive & enclosed & (load(result, FAILED) > load(result, WIDE))
    if some(suspect):
        run(tape, piece, work)
        _mark(result, DOOMED, suspect & (load(work, row(tape, ALLOWED) + HIGH) < 1.0))


@subroutine
def _test(
    shape: Layout, tape: Tape, work: np.ndarray, last: bool, piece: np.ndarray, scratch: np.ndarray, result: np.ndarray
) -> None:
    """The end of a sample: what has entered the goal stops here."""
    run(tape, piece, work)
    _require(shape, work, row(tape, AFTER), piece, result)
    alive = load(piece, shape.alive) > 0.0
    low, high = z.measure(shape, work, row(tape, REMAINDER), piece, scratch, True)
    store(result, DEEPEST, smaller(where(alive, low, INF), load(result, DEEPEST)))
    _mark(result, TOUCHED, alive & (load(work, row(tape, GOAL) + HIGH) > 0.0))
    store(piece, shape.alive, where(load(work, row(tape, GOAL) + LOW) > 0.0, 0.0, load(piece, shape.alive)))
    for root in range(OUTSIDE, len(tape.roots)):
        _guard(shape, tape, work, root, piece, scratch)
    if last:
        alive, node = load(piece, shape.alive) > 0.0, row(tape, IN_RANGE)
        _mark(result, FAILED, alive & (load(work, node + LOW) + load(piece, shape.ranged) < 1.0))
        _mark(result, DOOMED, alive & (load(work, node + HIGH) < 1.0))
        _widen(result, CHANGE_LOW, alive, low, high)
        low, high = z.measure(shape, work, row(tape, LYAPUNOV), piece, scratch, False)
        _widen(result, AFTER_LOW, alive, low, high)
        for k in range(shape.states):
            _widen(result, END + 2 * k, alive, load(piece, 2 * k), load(piece, 2 * k + 1))


@subroutine
def _begin(shape: Layout, tape: Tape, work: np.ndarray, piece: np.ndarray, result: np.ndarray) -> None:
    zero = spread(0.0)
    for k in range(shape.tally):
        z.set_interval(shape, piece, k, load(piece, 2 * k), load(piece, 2 * k + 1))
        if k < shape.lasting:
            store(piece, z.form(shape, k) + z.GENERATORS + k, load(piece, z.form(shape, k) + z.SLACK))
            store(piece, z.form(shape, k) + z.SLACK, 0.0)
    store(piece, shape.alive, 1.0)
    store(piece, shape.ranged, 1.0)
    run(tape, piece, work)
    node = row(tape, REMAINDER)
    z.set_interval(shape, piece, shape.tally, zero, zero)
    z.add_image(shape, work, node, -1.0, piece, piece, shape.tally)
    z.narrow(shape, piece, shape.tally, -load(work, node + HIGH), -load(work, node + LOW))
    for k in range(END + 2 * shape.states):
        lower = (k - END) % 2 == 0 if k >= END else k in (CHANGE_LOW, AFTER_LOW, DEEPEST)
        store(result, k, 0.0 if k < CHANGE_LOW or k in (STEPS, STAMP) else INF if lower else -INF)


class Room(NamedTuple):
    """To work in. Each is a flat array of rows."""

    result: np.ndarray
    piece: np.ndarray
    first: np.ndarray
    second: np.ndarray
    lanes: np.ndarray
    bank: np.ndarray
    held: np.ndarray
    for_law: np.ndarray
    for_jump: np.ndarray
    for_field: np.ndarray
    for_tests: np.ndarray


def room_rows(shape: Layout, law: CompiledStage, field: Tape, jump: CompiledStage, tests: Tape) -> list[int]:
    """For each field of a Room."""
    tapes = [2 * workspace_rows(law.tape), 2 * workspace_rows(jump.tape), workspace_rows(field), workspace_rows(tests)]
    return [END + 2 * shape.states, *[shape.rows] * 4, *[MAX_PIECES * shape.rows] * 2, *tapes]


@lean_kernel
def push_boxes(
    shape: Layout, law: CompiledStage, field: Tape, jump: CompiledStage, tests: Tape, h: float,
    substeps: int, samples: int, fine: np.ndarray, alarm: np.ndarray, room: Room, low: np.ndarray, high: np.ndarray,
    found: np.ndarray, ends: np.ndarray,
) -> None:  # fmt: skip
    """Fill `found` with the rows of the result, by box. Once the budget's `alarm` rings, it gives up."""
    blocks, fields = -(-len(low) // LANES), len(found)
    result, piece, first, second, lanes, bank, held, for_law, for_jump, for_field, for_tests = room
    for block in range(blocks):
        fill(piece, low, high, block * LANES)
        wide = spread(0.0) > 0.0
        for k in range(shape.tally):
            wide = wide | (load(piece, 2 * k) < load(piece, 2 * k + 1))
        _begin(shape, tests, for_tests, piece, result)
        _mark(result, WIDE, wide)
        store(piece, shape.ranged, 1.0 if substeps else 0.0)
        store(piece, shape.key, _FRESH)
        z.copy(piece, 0, bank, 0, shape.rows)
        used, small = 1, load(piece, shape.alive) > 0.0
        for k in range(shape.states):
            small = small & (load(piece, 2 * k + 1) - load(piece, 2 * k) <= fine[k])
        for sample in range(samples):
            store(result, STAMP, where(small, sample + 1.0, 0.0))
            pieces, holding, used = used, 0, 0
            for slot in range(pieces):
                if _fetch(shape, bank, slot, piece, result):
                    z.refresh(shape, piece)
                    z.age(shape, piece, sample, True)
                    holding = _branch(shape, law, for_law, piece, first, 1.0, held, holding, lanes, result)
            for slot in range(holding):
                if _fetch(shape, held, slot, piece, result):
                    for substep in range(substeps):
                        if alarm[0]:
                            break
                        if substep:
                            z.age(shape, piece, sample + 1, False)
                        _advance(shape, field, for_field, h, piece, first, second, result)
                    used = _branch(shape, jump, for_jump, piece, first, _RECORD, bank, used, lanes, result)
            store(result, STEPS, load(result, STEPS) + holding)
            for slot in range(used):
                if _fetch(shape, bank, slot, piece, result):
                    _test(shape, tests, for_tests, sample == samples - 1, piece, first, result)
                z.copy(piece, 0, bank, slot * shape.rows, shape.rows)
            if alarm[0]:
                return
            if not used:
                break
        for k in range(fields):
            store(found, k * blocks + block, load(result, k))
        for slot in range(min(used, ends.shape[1])):
            for lane in range(min(LANES, len(low) - block * LANES)):
                for k in range(2 * shape.states if bank[(slot * shape.rows + shape.alive) * LANES + lane] > 0 else 0):
                    ends[block * LANES + lane, slot, k // 2, k % 2] = bank[(slot * shape.rows + k) * LANES + lane]
