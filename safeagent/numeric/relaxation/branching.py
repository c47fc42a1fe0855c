"""Decide cases: close each one, or else clip its box and choose whether to halve an input or to split a kink."""

from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate.cases import CLIP_STEPS, LEAF, MOST_SPLITS, Cases
from safeagent.check.steps.relaxation.circuit import Circuit, Kind, Reading
from safeagent.check.steps.relaxation.multipliers import Patience, Search, find_multipliers, search_for
from safeagent.check.steps.relaxation.rows import Rows, count_of, rows_for, spread_sides
from safeagent.compiling.jit import inline, lean_kernel, subroutine
from safeagent.compiling.lane_arrays import allocate, in_blocks, in_lanes
from safeagent.compiling.lanes import LANES, floor, larger, smaller, some, spread, where
from safeagent.numeric.affine import INF
from safeagent.numeric.relaxation.backward import EXPOSURE, TILT, Findings, bound_rows
from safeagent.numeric.relaxation.forward import BLUR, CENTRE, GAIN, SLACK, SLOPE, WIDTH, operands_of, run

JAMMED = -2  # In place of a move: the case is open, and too small to halve.
_PATIENCE = Patience(margin=2.0**-28, steps=40, gives_up=True)
_ROOM = 2.0**-16  # Of a clip, as a share of the side.
_FINEST = 2.0**-30  # Relative to its position, or squared and relative to its range, a narrower side is not halved.
_WORK_PER_CALL = 20_000_000
_POLE = 1e100
_THINNEST = 2.0**-10  # A side that is so much thinner than another, each for its range, is not halved.
_MOST_SIDES = 8  # No kink is split while this many linear rows cut the box.
# How much of each kind of loss a move is expected to win back. They were set by experiment.
_HALVING_A_KINK, _HALVING_A_CURVE, _HALVING_THE_MOMENTS = 0.5, 0.75, 1.5
_SPLITTING_A_KINK, _SPLITTING_ITS_TWIN, _IN_A_LINEAR_ROW = 0.8, 0.5, 0.5


class Decisions(NamedTuple):
    moves: Any  # For each case: LEAF, JAMMED, an input to halve or a gate to split.
    clips: Any  # (cases, 2, inputs)
    suspects: Any  # (cases, inputs): where its bound is worst.


class _Room(NamedTuple):
    sides: Any
    forms: Any
    adjoints: Any
    slopes: Any
    blame: Any  # (gates,): for an input, what halving it would take off the bound, and for a kink, splitting it.
    found: Findings
    search: Search


def cost(circuit: Circuit) -> int:
    """Roughly the nanoseconds that one case takes."""
    n = circuit.inputs
    terms = circuit.gates["last"] - circuit.gates["first"] + 4
    backward = np.where(circuit.reading == Reading.CURVED, n + 2, circuit.reading == Reading.FLAT).sum(axis=0)
    return int(terms @ (n + 3 + backward)) // 3 + 8 * (n + 4) ** 3


@subroutine
def _clip(rows: Rows, count: int, clips: Any) -> Any:
    """The steps at each end of each side on which some row is negative. Returns where that leaves nothing."""
    n, closed = len(clips[0]), spread(0.0) > 0.0
    for k in range(n):
        clips[0, k] = clips[1, k] = 0.0
    for row in range(count):
        rise = spread(0.0)
        for i in range(n):
            rise += abs(rows.slopes[row, i])
            for j in range(n if row < len(rows.bends) else 0):
                rise += larger(rows.bends[row, i, i], 0.0) if i == j else abs(rows.bends[row, i, j])
        top = rows.value[row] + rise * (1 + _PATIENCE.margin)
        closed |= top < 0.0
        for k in range(n):
            slope = rows.slopes[row, k]
            share = 1.0 - _ROOM - 0.5 * top / abs(slope)
            clips[0, k] = where(slope > 0.0, larger(share, clips[0, k]), clips[0, k])
            clips[1, k] = where(slope < 0.0, larger(share, clips[1, k]), clips[1, k])
    for k in range(n):
        closed |= clips[0, k] + clips[1, k] > 1.0
        clips[0, k], clips[1, k] = floor(CLIP_STEPS * clips[0, k]), floor(CLIP_STEPS * clips[1, k])
    return closed


@inline
def _blame_the_relaxation(rows: Rows, search: Search, blame: Any) -> None:
    """The moments gain on a single point by their covariance, times the bends. At the optimum, the part of an input
    in that is its variance times the weight of its face."""
    n, moments = len(search.moments) - 1, search.moments
    for k in range(n):
        gain = spread(0.0)
        for j in range(n):
            bend = spread(0.0)
            for row in range(len(rows.bends)):
                bend += search.weights[n + row] * rows.bends[row, k, j]
            gain += larger(bend * (moments[k, j] - moments[k, n] * moments[j, n]), 0.0)
        blame[k] = blame[k] + _HALVING_THE_MOMENTS * smaller(
            search.weights[k] * (moments[k, k] - moments[k, n] * moments[k, n]), gain
        )


@inline
def _weigh_the_losses(circuit: Circuit, room: _Room, count: int) -> None:
    """Blame each gate for its losses in the conditions, and for its part in the errors of the linear rows."""
    n, weights, (_, losses, row_of) = circuit.inputs, room.search.weights, room.found
    for f in range(len(circuit.gates)):
        loss, exposure = spread(0.0), spread(0.0)
        for row in range(len(losses)):
            loss += weights[n + row] * losses[row, f]
        for row in range(len(losses), count if some(row_of[f] > 0.0) else 0):
            exposure = where(row_of[f] == row, _IN_A_LINEAR_ROW * weights[n + row], exposure)
        room.blame[f], room.adjoints[f, EXPOSURE] = loss, exposure
    for f in range(len(circuit.gates) - 1, n - 1, -1):
        gate, form, exposure = circuit.gates[f], room.forms[f], room.adjoints[f, EXPOSURE]
        if some(exposure > 0.0):
            room.blame[f] = room.blame[f] + exposure * (form[SLACK] + form[BLUR])
            for i in range(gate.first, gate.last):
                x, weight = circuit.operands[i].node, circuit.operands[i].weight
                gain = spread(weight) if gate.kind == Kind.SUM else form[GAIN + i - gate.first]
                room.adjoints[x, EXPOSURE] = room.adjoints[x, EXPOSURE] + abs(gain) * exposure


@inline
def _blame_the_inputs(circuit: Circuit, room: _Room) -> None:
    """The loss at a gate is shared among the inputs by their part in the width of its operands.

    A function that may have a pole outweighs all else, and the losses that it spoils count for nothing.
    """
    n, blame = circuit.inputs, room.blame
    for f in range(len(circuit.gates)):
        blame[f] = where(blame[f] < INF, blame[f], 0.0)
        if circuit.gates[f].kind == Kind.FUNCTION:
            blame[f] = where(room.forms[f, SLACK] < INF, blame[f], _POLE)
    for f in range(n, len(circuit.gates)):
        kind, loss = circuit.gates[f].kind, blame[f]
        if kind <= Kind.SUM:
            continue
        (first, second), won = operands_of(circuit, f), _HALVING_A_KINK if kind >= Kind.KINK else _HALVING_A_CURVE
        for operand in (first, second if kind == Kind.PRODUCT else first):
            x, reach = room.forms[operand], spread(0.0)
            for k in range(n):
                reach += abs(x[SLOPE + k])
            share = 0.5 * won * loss / reach
            for k in range(n):
                blame[k] = blame[k] + where(share + x[WIDTH] < INF, share * abs(x[SLOPE + k]), 0.0)
        if kind == Kind.CHANGE:  # While its twin may switch, that is split first.
            twin, x = circuit.operands[circuit.gates[f].last - 1].node, room.forms[first]
            undecided = (room.sides[twin] == 0.0) & (abs(x[CENTRE]) < x[WIDTH])
            blame[twin], blame[f] = (
                blame[twin] + where(undecided, _SPLITTING_ITS_TWIN * loss, 0.0),
                where(undecided, 0.0, loss),
            )


@inline
def _input_to_halve(room: _Room, clips: Any, scale: np.ndarray) -> tuple[Any, Any]:
    """The one with the most blame, and that blame. Where blame says nothing, it is the one that is widest."""
    best, most, thickness = spread(JAMMED), spread(0.0), spread(0.0)
    widest, greatest = spread(JAMMED), spread(0.0)
    for k in range(len(scale)):
        kept = 1.0 - (clips[0, k] + clips[1, k]) / CLIP_STEPS
        radius, blame = kept * room.forms[k, SLOPE + k], kept * room.blame[k]
        wide = radius > _FINEST * (abs(room.forms[k, CENTRE]) + _FINEST * scale[k])
        share = where(wide, radius / scale[k], 0.0)
        best, thickness = where(blame > most, k, best), where(blame > most, share, thickness)
        widest, greatest, most = where(share > greatest, k, widest), larger(share, greatest), larger(blame, most)
    return where(thickness > _THINNEST * greatest, best, widest), most


@subroutine
def _choose(circuit: Circuit, room: _Room, clips: Any, scale: np.ndarray) -> Any:
    _weigh_the_losses(circuit, room, count_of(room.found.rows))
    _blame_the_inputs(circuit, room)
    _blame_the_relaxation(room.found.rows, room.search, room.blame)
    (best, most), splits = _input_to_halve(room, clips, scale), spread(0.0)
    for f in range(circuit.inputs, len(circuit.gates)):
        splits += abs(room.sides[f])
    may_split = (splits < MOST_SPLITS) & (room.found.rows.used[0] < len(circuit.conditions) + _MOST_SIDES)
    for f in range(circuit.inputs, len(circuit.gates)):
        if circuit.gates[f].kind >= Kind.KINK:
            gain = _SPLITTING_A_KINK * room.blame[f]
            better = may_split & (room.sides[f] == 0.0) & (gain > most)
            best, most = where(better, f, best), where(better, gain, most)
    return best


@lean_kernel
def _decide(
    circuit: Circuit, boxes: Cases, scale: np.ndarray, first: int, last: int, arrays: _Room, results: Decisions
) -> None:
    room, low, high, found = in_lanes(arrays), in_lanes(boxes.low), in_lanes(boxes.high), in_lanes(results)
    for block in range(first, last):
        spread_sides(arrays.sides, boxes.splits, block)
        run(circuit, low[block], high[block], room.sides, room.forms)
        bound_rows(circuit, room.forms, room.sides, room.adjoints, room.slopes, room.found)
        count, move = count_of(room.found.rows), spread(LEAF)
        closed = _clip(room.found.rows, count, found.clips[block])
        if some(~closed):
            closed |= find_multipliers(room.found.rows, count, room.search, ~closed, _PATIENCE)
            for k in range(circuit.inputs):
                mean = room.search.moments[k, circuit.inputs]
                found.suspects[block, k] = room.forms[k, CENTRE] + mean * room.forms[k, SLOPE + k]
            move = _choose(circuit, room, found.clips[block], scale)
        found.moves[block] = where(closed, LEAF, move)


def decide(circuit: Circuit, scale: np.ndarray, cases: Cases) -> Decisions:
    """`scale` has the width of each input's range."""
    count, gates, n, rows = len(cases.low), len(circuit.gates), circuit.inputs, rows_for(circuit)
    budget.reserve(8 * LANES * gates * (SLOPE + TILT + 2 * n + 2 + len(circuit.conditions)))
    forms, adjoints, losses = allocate(gates, SLOPE + n), allocate(gates, TILT + n), allocate(*circuit.reading.shape)
    room = _Room(
        allocate(gates),
        forms,
        adjoints,
        allocate(n),
        allocate(gates),
        Findings(rows, losses, allocate(gates)),
        search_for(rows),
    )
    boxes = Cases(in_blocks(cases.low), in_blocks(cases.high), np.ascontiguousarray(cases.splits))
    blocks, stride = len(boxes.low), 1 + _WORK_PER_CALL // (LANES * cost(circuit))
    found = Decisions(allocate(blocks), allocate(blocks, 2, n), allocate(blocks, n))
    for first in range(0, blocks, stride):
        budget.consult()
        _decide(circuit, boxes, scale, first, min(first + stride, blocks), room, found)
    moves, clips, suspects = (np.moveaxis(part, -1, 1).reshape(-1, *part.shape[1:-1])[:count] for part in found)
    return Decisions(moves.astype(np.int32), np.clip(clips, 0, CLIP_STEPS - 1).astype(np.int8), suspects)
