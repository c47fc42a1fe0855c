"""Affine forms for the gates of a circuit, and the model of each gate that the backward pass reads.

With the box written as x = middle + radius * t, each gate f has  |f - CENTRE - sum of SLOPE_k t_k| <= ERROR,  and

    |f - OFFSET - sum of GAIN_i operand_i - BEND (x - its centre)(y - its centre)| <= SLACK

for its first operand x, and y the second in a product and otherwise x. The last term lies within BLUR of SHIFT.
"""

from typing import Any

from safeagent.check.steps.relaxation.circuit import Circuit, Kind
from safeagent.check.steps.tape import Op
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, smaller, spread, sqrt, where
from safeagent.numeric import tape as t
from safeagent.numeric.affine import EPS, INF, function_on, middle_of

# The fields of a gate. WIDTH is the error and the sizes of the slopes together, and MASS bounds all that is summed.
CENTRE, ERROR, WIDTH, OFFSET, SLACK, MASS, BEND, SHIFT, BLUR, GAIN = range(10)
SLOPE = GAIN + 3
_LARGEST, TINY = 2.0**190, 2.0**-290
_OPERATIONS = tuple(getattr(t, op.name) for op in Op)


@inline
def rounding(circuit: Circuit) -> float:
    """Relative to the mass, more than all rounding errors together."""
    return (len(circuit.gates) + len(circuit.operands) + 8) * 2.0**-45


@inline
def operands_of(circuit: Circuit, f: int) -> tuple[int, int]:
    """The first operand, and the second or else the first again."""
    first, last = circuit.gates[f].first, circuit.gates[f].last
    return circuit.operands[first].node, circuit.operands[min(first + 1, last - 1)].node


@inline
def _size(form: Any) -> Any:
    return abs(form[CENTRE]) + form[WIDTH]


@subroutine
def _settle(form: Any, centre: Any, error: Any, slack: Any, mass: Any, unit: float) -> None:
    slack += unit * mass + TINY
    width = error = error + slack
    for k in range(SLOPE, len(form)):
        width += abs(form[k])
    spoilt = where(abs(centre) + width < _LARGEST, 0.0, INF)
    form[CENTRE], form[ERROR], form[WIDTH] = centre, error + spoilt, width * (1 + unit) + spoilt
    form[SLACK], form[MASS] = slack, mass + 2.0 * slack


@subroutine
def _dense(circuit: Circuit, forms: Any, f: int) -> None:
    gate, operands, form = circuit.gates[f], circuit.operands, forms[f]
    centre, error, mass = spread(gate.offset), spread(0.0), spread(abs(gate.offset) + gate.radius)
    first, last = gate.first, gate.last
    for i in range(first, last):
        term, weight = forms[operands[i].node], operands[i].weight
        centre += weight * term[CENTRE]
        error += abs(weight) * term[ERROR]
        mass += abs(weight) * _size(term)
    for k in range(SLOPE, len(form)):
        slope = spread(0.0)
        for i in range(first, last):
            slope += operands[i].weight * forms[operands[i].node, k]
        form[k] = slope
    form[OFFSET] = gate.offset
    _settle(form, centre, error, spread(gate.radius), mass, rounding(circuit))


@inline
def _chord(gate: Any, low: Any, high: Any, side: Any) -> Any:
    """The gain, offset and slack of a kink."""
    below, above = where(side > 0.0, 0.0, larger(-low, 0.0)), where(side < 0.0, 0.0, larger(high, 0.0))
    share, turn = where(below > 0.0, above / (above + below), 1.0), gate.right - gate.left
    sag, noise = 0.5 * turn * share * below, EPS * (abs(gate.left) + abs(gate.right)) * (abs(low) + abs(high))
    return gate.left + turn * share, sag, abs(sag) + noise


@subroutine
def _values(op: int, a: Any, b: Any) -> Any:
    at_a, at_b, noise, low, high, _, _ = function_on(op, 0, a, b)
    return at_a, at_b, noise, low, high


@inline
def _jerk(op: int, a: Any, b: Any, low: Any, high: Any) -> Any:
    """A bound on the size of the third derivative on [a, b], where the function lies in [low, high]."""
    top = larger(-low, high)
    if op == t.TANH:
        bottom = larger(larger(low, -high), 0.0)
        near, far = bottom * bottom, top * top
        hump = where((near < 0.67) & (far > 0.66), 0.335, 0.0)
        return (
            2.0 * larger(hump, larger(abs((4.0 - 3.0 * near) * near - 1.0), abs((4.0 - 3.0 * far) * far - 1.0))) + EPS
        )
    if op == t.INV:
        return 6.0 * top * top * top * top
    if op == t.SQRT or op == t.LOG:
        return (0.375 * sqrt(a) if op == t.SQRT else spread(2.0)) / a / a / a
    if op == t.ASIN:
        cosine = sqrt((1.0 - larger(-a, b)) * (1.0 + larger(-a, b)))
        return 3.0 / (cosine * cosine * cosine * cosine * cosine)
    if op == t.EXP:
        return high
    if op == t.SIN or op == t.COS or op == t.ATAN or op == t.ERF or op == t.FLOOR:
        return spread(INF if op == t.FLOOR else 2.26 if op == t.ERF else 2.0 if op == t.ATAN else 1.0)
    raise NotImplementedError("the prover's arithmetic has no third derivative for this operation")


@subroutine
def _parabola(op: int, x: Any, form: Any) -> Any:
    """Through the function at the centre of x and at both ends, unless its range is narrower. Gives the slack."""
    c, r = x[CENTRE], larger(2.0**-20 * (abs(x[CENTRE]) + 2.0**-20), x[WIDTH])
    at_a, at_b, noise, low, high = _values(op, c - r, c + r)
    at_c, _, noise_at_c, _, _ = _values(op, c, c)
    gain, bulge = 0.5 * (at_b - at_a) / r, 0.5 * (at_a + at_b) - at_c
    slack = 0.065 * (_jerk(op, c - r, c + r, low, high) + TINY) * r * r * r + 8.0 * (noise + noise_at_c)
    slack += 64 * EPS * (abs(at_a) + abs(at_b) + abs(at_c) + (abs(gain) + abs(bulge) / r) * abs(c))
    middle, radius = middle_of(low, high)
    lowest, highest = 0.0 if op in (t.SQRT, t.LOG) else -1.0 if op == t.ASIN else -INF, 1.0 if op == t.ASIN else INF
    fits = (c - r > lowest) & (c + r < highest) & (slack + 0.5 * abs(bulge) < radius)
    form[OFFSET], form[GAIN] = where(fits, at_c - gain * c, middle), where(fits, gain, 0.0)
    form[BEND] = where(fits, bulge / r / r, 0.0)
    return where(fits, slack, radius)


@inline
def _change(circuit: Circuit, forms: Any, f: int, sides: Any) -> Any:
    """Either the moved kink less the twin, or y times a slope between those of the kink. Gives the slack."""
    gate, form, (first, second) = circuit.gates[f], forms[f], operands_of(circuit, f)
    x, y, twin_side = forms[first], forms[second], sides[circuit.operands[gate.last - 1].node]
    centre, width = x[CENTRE] + y[CENTRE], x[ERROR] + y[ERROR] + rounding(circuit) * (_size(x) + _size(y))
    for k in range(SLOPE, len(form)):
        width += abs(x[k] + y[k])
    width *= 1 + rounding(circuit)
    low = larger(where(twin_side > 0.0, y[CENTRE] - y[WIDTH], -INF), centre - width)
    high = smaller(where(twin_side < 0.0, y[CENTRE] + y[WIDTH], INF), centre + width)
    gain, offset, slack = _chord(gate, low, high, sides[f])
    narrow = (0.5 * abs(gate.right - gate.left) + EPS * (abs(gate.left) + abs(gate.right))) * _size(y)
    apart = ~(narrow < slack)
    form[OFFSET], form[GAIN], form[GAIN + 2] = (
        where(apart, offset, 0.0),
        where(apart, gain, 0.0),
        where(apart, -1.0, 0.0),
    )
    form[GAIN + 1] = where(apart, gain, 0.5 * (gate.left + gate.right))
    return where(apart, slack, narrow)


@inline
def _model(circuit: Circuit, forms: Any, f: int, sides: Any) -> Any:
    """Store all of the model but its slack, which is returned."""
    gate, form, (first, second) = circuit.gates[f], forms[f], operands_of(circuit, f)
    x, y = forms[first], forms[second]
    low, high = x[CENTRE] - x[WIDTH], x[CENTRE] + x[WIDTH]
    if gate.kind == Kind.KINK:
        form[GAIN], form[OFFSET], slack = _chord(gate, low, high, sides[f])
        return slack
    if gate.kind == Kind.CHANGE:
        return _change(circuit, forms, f, sides)
    if gate.kind == Kind.PRODUCT:
        form[OFFSET], form[GAIN], form[GAIN + 1], form[BEND] = -(x[CENTRE] * y[CENTRE]), y[CENTRE], x[CENTRE], 1.0
        return spread(0.0)
    if gate.kind == Kind.FUNCTION:
        return _parabola(_OPERATIONS[gate.function - 1], x, form)
    if gate.kind == Kind.STEP:
        form[OFFSET] = where((high < 0.0) | (sides[f] < 0.0), 1.0, where((low > 0.0) | (sides[f] > 0.0), 0.0, 0.5))
        return where(form[OFFSET] == 0.5, 0.5, 0.0)
    raise NotImplementedError("the prover's arithmetic has no model of this gate")


@inline
def _nonlinear(circuit: Circuit, forms: Any, f: int, sides: Any) -> None:
    gate, form, (first, second) = circuit.gates[f], forms[f], operands_of(circuit, f)
    x, y, slack = forms[first], forms[second], _model(circuit, forms, f, sides)
    centre, error = form[OFFSET] + form[GAIN] * x[CENTRE], abs(form[GAIN]) * x[ERROR]
    mass = abs(form[OFFSET]) + 2.0 * slack + abs(form[GAIN]) * _size(x)
    for k in range(SLOPE, len(form)):
        form[k] = form[GAIN] * x[k]
    if gate.kind == Kind.CHANGE:
        twin = forms[circuit.operands[gate.last - 1].node]
        error = abs(form[GAIN] + form[GAIN + 2] * twin[GAIN]) * x[ERROR] + abs(form[GAIN + 2]) * twin[SLACK]
    for i in range(1, gate.last - gate.first):
        term, gain = forms[circuit.operands[gate.first + i].node], form[GAIN + i]
        centre, mass = centre + gain * term[CENTRE], mass + abs(gain) * _size(term)
        error += abs(gain) * term[ERROR] if i == 1 else spread(0.0)
        for k in range(SLOPE, len(form)):
            form[k] = form[k] + gain * term[k]
    if gate.kind == Kind.PRODUCT or gate.kind == Kind.FUNCTION:
        squares, sizes = spread(0.0), spread(0.0)
        for k in range(SLOPE, len(form)):
            squares, sizes = squares + x[k] * y[k], sizes + abs(x[k] * y[k])
        form[SHIFT], form[BLUR] = 0.5 * form[BEND] * squares, abs(form[BEND]) * (x[WIDTH] * y[WIDTH] - 0.5 * sizes)
        centre, error = centre + form[SHIFT], error + form[BLUR]
        mass += 8.0 * abs(form[BEND]) * _size(x) * _size(y)
    _settle(form, centre, error, slack, mass, rounding(circuit))


@subroutine
def run(circuit: Circuit, low: Any, high: Any, sides: Any, forms: Any) -> None:
    """`forms` is (gates, SLOPE + inputs). A field that a gate does not use stays zero."""
    for f in range(len(circuit.gates)):
        if f < circuit.inputs:
            middle, radius = middle_of(low[f], high[f])
            forms[f, CENTRE], forms[f, SLOPE + f], forms[f, WIDTH] = middle, radius, radius * (1 + rounding(circuit))
            forms[f, MASS] = abs(middle) + radius
        elif circuit.gates[f].kind <= Kind.SUM:
            _dense(circuit, forms, f)
        else:
            _nonlinear(circuit, forms, f, sides)
