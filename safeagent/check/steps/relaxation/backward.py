"""The rows of a case (`rows.py`). Each condition is bounded by passing multipliers from its gate back to the inputs.

Throughout that pass,  condition <= row(t) + the sum over gates f of (level_f + tilt_f . t) f.  Each gate in turn is
replaced by its model, which moves its multiplier to its operands and to the row, until only the row is left. So a
gate's slack counts once, with the net multiplier of all its uses, and what cancels in next(V) - V costs nothing.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.intervals import INF, up
from safeagent.check.steps.relaxation.circuit import NO_GATE, Circuit, Kind, Reading
from safeagent.check.steps.relaxation.forward import UNDERFLOW, Forms, argument, factors, rounding
from safeagent.check.steps.relaxation.rows import Rows, append, clear, keep_only
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import larger, some, spread, where


class Multipliers(NamedTuple):
    level: Any
    tilt: Any  # (gates, inputs). It is zero, and is not stored, unless the gate's reading is curved.
    scratch: Any  # (inputs,)


def multipliers_for(circuit: Circuit) -> Multipliers:
    count = len(circuit.gates)
    return Multipliers(allocate(count), allocate(count, circuit.inputs), allocate(circuit.inputs))


@inline
def _input(forms: Forms, m: Multipliers, f: int, tilts: int, rows: Rows, row: int) -> None:
    """(level + tilt . t)(centre + radius t_f)"""
    centre, radius = forms.centre[f], forms.slopes[f, f]
    rows.value[row] = rows.value[row] + m.level[f] * centre
    rows.slopes[row, f] = rows.slopes[row, f] + m.level[f] * radius
    for k in range(tilts):
        rows.slopes[row, k] = rows.slopes[row, k] + m.tilt[f, k] * centre
        rows.bends[row, f, k] = rows.bends[row, f, k] + m.tilt[f, k] * radius


@inline
def _offset_and_slack(forms: Forms, m: Multipliers, f: int, tilts: int, swing: Any, rows: Rows, row: int) -> None:
    """As tilt . t runs over [-swing, swing], |level + tilt . t| is below its chord, most + level / most * tilt . t.

    The tilt times the term with the bend is of third order, so that term counts only as its shift and its blur.
    """
    level, slack = m.level[f], forms.slack[f]
    most = larger(abs(level), swing)
    rows.value[row] = rows.value[row] + (level * forms.offset[f] + most * slack + swing * forms.blur[f])
    if tilts:
        factor = forms.offset[f] + forms.shift[f] + where(most > 0.0, level / most, 0.0) * slack
        for k in range(tilts):
            rows.slopes[row, k] = rows.slopes[row, k] + m.tilt[f, k] * factor


@inline
def _bend(forms: Forms, m: Multipliers, x: int, y: int, weight: Any, rows: Rows, row: int) -> None:
    """Write x - centre = a + d and y - centre = b + e, where a and b are the terms in t, and d and e the errors.

    Their product is  a (y - centre) + b (x - centre) - a b + d e.
    """
    rows.value[row] = rows.value[row] + abs(weight) * forms.error[x] * forms.error[y]
    for i in range(len(m.scratch)):
        a, b = weight * forms.slopes[x, i], weight * forms.slopes[y, i]
        m.tilt[y, i] = m.tilt[y, i] + a
        m.tilt[x, i] = m.tilt[x, i] + b
        rows.slopes[row, i] = rows.slopes[row, i] - (a * forms.centre[y] + b * forms.centre[x])
        for j in range(len(m.scratch)):
            rows.bends[row, i, j] = rows.bends[row, i, j] - a * forms.slopes[y, j]


@inline
def _pass_on(m: Multipliers, f: int, tilts: int, operand: int, gain: Any) -> None:
    m.level[operand] = m.level[operand] + gain * m.level[f]
    for k in range(tilts):
        m.tilt[operand, k] = m.tilt[operand, k] + gain * m.tilt[f, k]


@subroutine
def _pass_on_by_weight(m: Multipliers, f: int, tilts: int, operands: Any, first: int, last: int) -> None:
    """The same for all operands of a sum. This is a dense layer's inner loop, so the multiplier stays in registers."""
    level = m.level[f]
    for i in range(first, last):
        m.level[operands[i].node] = m.level[operands[i].node] + operands[i].weight * level
    for k in range(tilts):
        tilt = m.tilt[f, k]
        for i in range(first, last):
            m.tilt[operands[i].node, k] = m.tilt[operands[i].node, k] + operands[i].weight * tilt


@subroutine
def _condition(circuit: Circuit, forms: Forms, m: Multipliers, rows: Rows, row: int) -> None:
    root, n, mass = circuit.conditions[row], circuit.inputs, spread(0.0)
    for f in range(root + 1):
        m.level[f] = 1.0 if f == root else 0.0
        for k in range(n if circuit.reading[row, f] == Reading.CURVED else 0):
            m.tilt[f, k] = 0.0
    for f in range(root, -1, -1):
        if circuit.reading[row, f] == Reading.NONE:
            continue
        gate, tilts, swing = circuit.gates[f], n if circuit.reading[row, f] == Reading.CURVED else 0, spread(0.0)
        for k in range(tilts):
            swing += abs(m.tilt[f, k])
        mass += (abs(m.level[f]) + swing) * forms.magnitude[f]
        if gate.kind == Kind.INPUT:
            _input(forms, m, f, tilts, rows, row)
            continue
        _offset_and_slack(forms, m, f, tilts, swing, rows, row)
        if gate.kind == Kind.SUM:
            _pass_on_by_weight(m, f, tilts, circuit.operands, gate.first, gate.last)
            continue
        for i in range(gate.first, gate.last):
            _pass_on(m, f, tilts, circuit.operands[i].node, forms.gains[f, i - gate.first])
        if gate.kind == Kind.PRODUCT or gate.kind == Kind.FUNCTION:
            x, y = factors(circuit, gate)
            _bend(forms, m, x, y, m.level[f] * forms.bend[f], rows, row)
    for i in range(n):
        for j in range(i):
            rows.bends[row, i, j] = rows.bends[row, j, i] = 0.5 * (rows.bends[row, i, j] + rows.bends[row, j, i])
    rows.value[row] = rows.value[row] + (rounding(circuit) * mass + UNDERFLOW)
    keep_only(rows, row, 4.0 * mass < INF)


@subroutine
def _clause(circuit: Circuit, clause: int, forms: Forms, slopes: Any, rows: Rows) -> None:
    """If only one of its gates may be >= 0, that one is. If none may, there is no counterexample."""
    options, value, useful = spread(0.0), spread(-1.0), spread(0.0) == 0.0
    for k in range(len(slopes)):
        slopes[k] = 0.0
    for place in range(circuit.clauses.shape[1]):
        f = circuit.clauses[clause, place]
        if f != NO_GATE:
            centre, width = forms.centre[f], forms.width[f]
            possible = ~(centre + width < 0.0)
            options, value = options + where(possible, 1.0, 0.0), where(possible, up(centre + forms.error[f]), value)
            useful &= ~possible | ((centre + 2.0 * forms.error[f] < width) & (width < INF))
            for k in range(len(slopes)):
                slopes[k] = where(possible, forms.slopes[f, k], slopes[k])
    append(rows, useful & (options <= 1.0), value, slopes)


@subroutine
def find_rows(circuit: Circuit, forms: Forms, sides: Any, m: Multipliers, rows: Rows) -> None:
    """A linear row that holds on the whole box is of no use, and is left out."""
    clear(rows)
    for row in range(len(circuit.conditions)):
        _condition(circuit, forms, m, rows, row)
    for clause in range(len(circuit.clauses)):
        _clause(circuit, clause, forms, m.scratch, rows)
    for f in range(len(circuit.gates)):
        side = sides[f]
        if circuit.gates[f].kind >= Kind.KINK and some(side != 0.0):
            centre, error, width = argument(circuit, forms, f, m.scratch)
            for k in range(circuit.inputs):
                m.scratch[k] = side * m.scratch[k]
            useful = (side != 0.0) & (side * centre + 2.0 * error < width) & (width < INF)
            append(rows, useful, up(side * centre + error), m.scratch)
