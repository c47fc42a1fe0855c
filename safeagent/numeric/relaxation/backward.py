"""Quadratic bounds on a circuit's conditions, by reverse-mode differentiation, and what each gate costs them.

The adjoint of a gate is affine in t: LEVEL + the sum of TILT_k t_k. EXPOSURE is what its error costs besides, through
products with other errors; only the choice of splits reads that.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.relaxation.circuit import NO_GATE, Circuit, Kind, Reading
from safeagent.check.steps.relaxation.rows import Rows, append, clear, keep_only
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, some, spread, where
from safeagent.numeric.affine import INF
from safeagent.numeric.relaxation.forward import (
    BEND,
    BLUR,
    CENTRE,
    ERROR,
    GAIN,
    MASS,
    OFFSET,
    SHIFT,
    SLACK,
    SLOPE,
    TINY,
    WIDTH,
    operands_of,
    rounding,
)  # fmt: skip

EXPOSURE, LEVEL, TILT = range(3)


@inline
def _second_order(x: Any, y: Any, of_x: Any, of_y: Any, weight: Any, slopes: Any, bends: Any) -> Any:
    """Account for weight (x - its centre)(y - its centre), and return what it adds to the value."""
    for i in range(len(slopes)):
        from_x, from_y = weight * x[SLOPE + i], weight * y[SLOPE + i]
        of_x[TILT + i] = of_x[TILT + i] + from_y
        of_y[TILT + i] = of_y[TILT + i] + from_x
        slopes[i] = slopes[i] - from_x * y[CENTRE] - from_y * x[CENTRE]
        for j in range(len(slopes)):
            bends[i, j] = bends[i, j] - from_x * y[SLOPE + j]
    of_x[EXPOSURE] = of_x[EXPOSURE] + 0.5 * abs(weight) * y[ERROR]
    of_y[EXPOSURE] = of_y[EXPOSURE] + 0.5 * abs(weight) * x[ERROR]
    return abs(weight) * x[ERROR] * y[ERROR]


@inline
def _through_weights(operands: Any, first: int, last: int, own: Any, adjoints: Any, k: int) -> None:
    """The inner loop of a dense layer."""
    for i in range(first, last):
        x, weight = operands[i].node, operands[i].weight
        adjoints[x, k] = adjoints[x, k] + (abs(weight) if k == EXPOSURE else weight) * own


@inline
def _to_operands(circuit: Circuit, f: int, form: Any, adjoints: Any, tilts: int) -> None:
    gate, operands = circuit.gates[f], circuit.operands
    for k in range(EXPOSURE if tilts else LEVEL, TILT + tilts):
        own = adjoints[f, k]
        if gate.kind == Kind.SUM:
            _through_weights(operands, gate.first, gate.last, own, adjoints, k)
            continue
        for i in range(gate.first, gate.last):
            x, gain = operands[i].node, form[GAIN + i - gate.first]
            adjoints[x, k] = adjoints[x, k] + (abs(gain) if k == EXPOSURE else gain) * own


@subroutine
def _bound(circuit: Circuit, forms: Any, adjoints: Any, rows: Rows, row: int, losses: Any) -> None:
    root, n, slopes, bends = circuit.conditions[row], circuit.inputs, rows.slopes[row], rows.bends[row]
    value, mass = spread(0.0), spread(0.0)
    for k in range(n):
        losses[k] = 0.0
    for f in range(root + 1):
        for k in range(TILT + n if circuit.reading[row, f] == Reading.CURVED else TILT):
            adjoints[f, k] = 1.0 if f == root and k == LEVEL else 0.0
    for f in range(root, -1, -1):
        if circuit.reading[row, f] == Reading.NONE:
            continue
        form, own, tilts = forms[f], adjoints[f], n if circuit.reading[row, f] == Reading.CURVED else 0
        level, swing, kind = own[LEVEL], spread(0.0), circuit.gates[f].kind
        for k in range(tilts):
            swing += abs(own[TILT + k])
        top = larger(abs(level), swing)
        mass += (abs(level) + swing) * form[MASS]
        if f < n:
            value, factor = value + level * form[CENTRE], form[CENTRE]
            slopes[f] = slopes[f] + level * form[SLOPE + f]
            for k in range(tilts):
                bends[f, k] = bends[f, k] + own[TILT + k] * form[SLOPE + f]
        else:
            value += level * form[OFFSET] + top * form[SLACK] + swing * form[BLUR]
            factor = form[OFFSET] + form[SHIFT] + where(top > 0.0, level / top, 0.0) * form[SLACK]
            losses[f] = (top + own[EXPOSURE]) * form[SLACK] + (swing + own[EXPOSURE]) * form[BLUR]
            swayed = form[BLUR] + where(swing > abs(level), form[SLACK], 0.0)
            for k in range(tilts):
                losses[k] = losses[k] + abs(own[TILT + k]) * swayed
        for k in range(tilts):
            slopes[k] = slopes[k] + own[TILT + k] * factor
        _to_operands(circuit, f, form, adjoints, tilts)
        if kind == Kind.PRODUCT or kind == Kind.FUNCTION:
            x, y = operands_of(circuit, f)
            value += _second_order(forms[x], forms[y], adjoints[x], adjoints[y], level * form[BEND], slopes, bends)
    for i in range(n):
        for j in range(i):
            bends[i, j] = bends[j, i] = 0.5 * bends[i, j] + 0.5 * bends[j, i]
    rows.value[row] = value + rounding(circuit) * mass + TINY
    keep_only(rows, row, 8.0 * mass < INF)


@inline
def _append_if_it_cuts(rows: Rows, wanted: Any, value: Any, slopes: Any) -> Any:
    """Returns the number of the new row, or 0."""
    reach = spread(0.0)
    for k in range(len(slopes)):
        reach += abs(slopes[k])
    cuts, row = wanted & (value < reach) & (reach + abs(value) < INF), rows.used[0]
    append(rows, cuts, value, slopes)
    return where(cuts, row, 0.0)


@subroutine
def _last_option(circuit: Circuit, clause: int, forms: Any, slopes: Any, rows: Rows, row_of: Any) -> None:
    left, value = spread(0.0), spread(-1.0)
    for k in range(len(slopes)):
        slopes[k] = 0.0
    for place in range(circuit.clauses.shape[1]):
        if circuit.clauses[clause, place] != NO_GATE:
            form = forms[circuit.clauses[clause, place]]
            ruled_out = form[CENTRE] + form[WIDTH] < 0.0
            left, value = where(ruled_out, left, left + 1.0), where(ruled_out, value, form[CENTRE] + form[ERROR])
            for k in range(len(slopes)):
                slopes[k] = where(ruled_out, slopes[k], form[SLOPE + k])
    row = _append_if_it_cuts(rows, left < 2.0, value, slopes)
    for f in circuit.clauses[clause]:
        if f != NO_GATE:
            row_of[f] = where(forms[f, CENTRE] + forms[f, WIDTH] < 0.0, row_of[f], row)


class Findings(NamedTuple):
    rows: Rows
    losses: Any  # (conditions, gates): what the model of a gate adds to a bound, or the width of an input to a tilt.
    row_of: Any  # (gates,): a linear row that was made from the gate's form, and so has its error; or 0.


@subroutine
def bound_rows(circuit: Circuit, forms: Any, sides: Any, adjoints: Any, slopes: Any, found: Findings) -> None:
    """`adjoints` and `slopes` are room to work in."""
    rows, losses, row_of = found
    clear(rows)
    for f in range(len(circuit.gates)):
        row_of[f] = 0.0
    for row in range(len(circuit.conditions)):
        _bound(circuit, forms, adjoints, rows, row, losses[row])
    for clause in range(len(circuit.clauses)):
        _last_option(circuit, clause, forms, slopes, rows, row_of)
    for f in range(len(circuit.gates)):
        if circuit.gates[f].kind >= Kind.KINK and some(sides[f] != 0.0):
            first, second = operands_of(circuit, f)
            x, y, side = forms[first], forms[second], sides[f]
            moved = 1.0 if circuit.gates[f].kind == Kind.CHANGE else 0.0
            for k in range(len(slopes)):
                slopes[k] = side * (x[SLOPE + k] + moved * y[SLOPE + k])
            value = side * (x[CENTRE] + moved * y[CENTRE]) + x[ERROR] + moved * y[ERROR]
            value += rounding(circuit) * (abs(x[CENTRE]) + x[WIDTH] + abs(y[CENTRE]) + y[WIDTH])
            row = _append_if_it_cuts(rows, side != 0.0, value, slopes)
            row_of[first] = where(row > 0.0, row, row_of[first])
            row_of[second] = where(row > 0.0, row, row_of[second])
