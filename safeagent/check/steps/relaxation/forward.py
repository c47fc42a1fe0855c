"""From the inputs on, an affine form for each gate, and from those of its operands its model (`gates.py`).

With t as in `rows.py`, each gate f has  |f - centre - slopes . t| <= error  at every point of the case.

Each sum that is computed here or in `backward.py` has fewer than 32 (gates + operands) terms, and those that come from
one gate are together no larger than its `magnitude`, times its multiplier. So `rounding` times that bounds their error.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.intervals import INF, down, middle_of, up
from safeagent.check.steps.relaxation import gates
from safeagent.check.steps.relaxation.circuit import Circuit, Kind
from safeagent.check.steps.relaxation.gates import Model
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import larger, smaller, spread, where

# Nothing is said of a gate of this size. An underflow, times any two smaller numbers, is then far below UNDERFLOW.
_TOO_LARGE, UNDERFLOW = 2.0**200, 2.0**-300


class Forms(NamedTuple):
    centre: Any
    slopes: Any  # (gates, inputs)
    error: Any
    width: Any  # The error and the sizes of the slopes together.
    size: Any  # That and the size of the centre. It is infinite or NaN if any of them is.
    # The models. Only the gains of a sum, which are its weights, are not stored.
    offset: Any
    gains: Any  # (gates, 3)
    bend: Any
    slack: Any
    shift: Any  # The term with the bend lies within `blur` of this.
    blur: Any
    magnitude: Any


def forms_for(circuit: Circuit) -> Forms:
    count = len(circuit.gates)
    centre, error, width, size, offset, *others = allocate(10, count)
    return Forms(centre, allocate(count, circuit.inputs), error, width, size, offset, allocate(count, 3), *others)


@inline
def rounding(circuit: Circuit) -> float:
    return (len(circuit.gates) + len(circuit.operands) + 8) * 2.0**-48


@inline
def factors(circuit: Circuit, gate: Any) -> tuple[int, int]:
    """The two operands that the bend multiplies."""
    return circuit.operands[gate.first].node, circuit.operands[gate.first + (gate.kind == Kind.PRODUCT)].node


@subroutine
def _finish(forms: Forms, f: int, centre: Any, error: Any, unit: float) -> None:
    width = error
    for k in range(len(forms.slopes[f])):
        width += abs(forms.slopes[f, k])
    width *= 1 + unit
    size = abs(centre) + width
    usable = size < _TOO_LARGE
    forms.centre[f], forms.error[f] = centre, where(usable, error, INF)
    forms.width[f], forms.size[f] = where(usable, width, INF), where(usable, size, INF)


@subroutine
def _sum(circuit: Circuit, forms: Forms, f: int) -> None:
    """Also for a constant, which has no operands. The rounding of the weights and the offset goes into the slack."""
    gate, operands, unit = circuit.gates[f], circuit.operands, rounding(circuit)
    centre, error, magnitude = spread(gate.offset), spread(0.0), spread(abs(gate.offset) + gate.radius)
    for i in range(gate.first, gate.last):
        x, weight = operands[i].node, operands[i].weight
        centre += weight * forms.centre[x]
        error += abs(weight) * forms.error[x]
        magnitude += abs(weight) * forms.size[x]
    for k in range(circuit.inputs):
        slope = spread(0.0)
        for i in range(gate.first, gate.last):
            slope += operands[i].weight * forms.slopes[operands[i].node, k]
        forms.slopes[f, k] = slope
    slack = gate.radius + unit * magnitude + UNDERFLOW
    forms.offset[f], forms.slack[f], forms.magnitude[f] = gate.offset, slack, magnitude + 2.0 * slack
    _finish(forms, f, centre, error + slack, unit)


@inline
def _range(forms: Forms, x: int) -> tuple[Any, Any]:
    return down(forms.centre[x] - forms.width[x]), up(forms.centre[x] + forms.width[x])


@subroutine
def argument(circuit: Circuit, forms: Forms, f: int, slopes: Any) -> tuple[Any, Any, Any]:
    """The centre, the error and the width of the argument of a kink, a change or a step. It fills in the `slopes`."""
    gate, unit = circuit.gates[f], rounding(circuit)
    x = circuit.operands[gate.first].node
    y, share = (circuit.operands[gate.first + 1].node, 1.0) if gate.kind == Kind.CHANGE else (x, 0.0)
    width = error = forms.error[x] + share * forms.error[y] + unit * (forms.size[x] + forms.size[y])
    for k in range(len(slopes)):
        slopes[k] = forms.slopes[x, k] + share * forms.slopes[y, k]
        width += abs(slopes[k])
    return forms.centre[x] + share * forms.centre[y], error, width * (1 + unit)


@inline
def _change(circuit: Circuit, forms: Forms, f: int, sides: Any) -> Model:
    """Where the side of x is known, x + y is also bounded by y."""
    gate = circuit.gates[f]
    y, z = circuit.operands[gate.first + 1].node, circuit.operands[gate.first + 2].node
    centre, _, width = argument(circuit, forms, f, forms.slopes[f])
    low, high = down(centre - width), up(centre + width)
    y_low, y_high = _range(forms, y)
    low, high = where(sides[z] > 0.0, larger(low, y_low), low), where(sides[z] < 0.0, smaller(high, y_high), high)
    return gates.change(gate.left, gate.right, gates.kink(gate.left, gate.right, low, high, sides[f]), forms.size[y])


@inline
def _model(circuit: Circuit, forms: Forms, f: int, sides: Any) -> Model:
    gate = circuit.gates[f]
    x, y = factors(circuit, gate)
    if gate.kind == Kind.PRODUCT:
        return gates.product(forms.centre[x], forms.centre[y])
    if gate.kind == Kind.FUNCTION:
        return gates.function(gate.function, forms.centre[x], forms.width[x])
    if gate.kind == Kind.CHANGE:
        return _change(circuit, forms, f, sides)
    low, high = _range(forms, x)
    if gate.kind == Kind.KINK:
        return gates.kink(gate.left, gate.right, low, high, sides[f])
    if gate.kind == Kind.STEP:
        return gates.step(low, high, sides[f])
    raise NotImplementedError("the checker has no model of this gate")


@inline
def _second_order(forms: Forms, x: int, y: int, bend: Any) -> tuple[Any, Any]:
    """A shift and a blur. Each t_k**2 in the product is 1/2 +- 1/2, and every other term is 0 +- its size."""
    shift, saved = spread(0.0), spread(0.0)
    for k in range(len(forms.slopes[x])):
        half_square = 0.5 * forms.slopes[x, k] * forms.slopes[y, k]
        shift, saved = shift + half_square, saved + abs(half_square)
    return bend * shift, abs(bend) * (forms.width[x] * forms.width[y] - saved)


@inline
def _apply(circuit: Circuit, forms: Forms, f: int, model: Model) -> None:
    """Put the forms of the operands into the model."""
    gate, unit, gains = circuit.gates[f], rounding(circuit), forms.gains[f]
    gains[0], gains[1], gains[2] = model.gain_x, model.gain_y, model.gain_z
    x, y = factors(circuit, gate)
    shift, blur = spread(0.0), spread(0.0)
    if gate.kind == Kind.PRODUCT or gate.kind == Kind.FUNCTION:
        shift, blur = _second_order(forms, x, y, model.bend)
    centre, error = model.offset + shift, blur
    magnitude = abs(model.offset) + 2.0 * model.slack + 8.0 * abs(model.bend) * forms.size[x] * forms.size[y]
    for i in range(gate.last - gate.first):
        operand = circuit.operands[gate.first + i].node
        centre += gains[i] * forms.centre[operand]
        error += abs(gains[i]) * forms.error[operand]
        magnitude += abs(gains[i]) * forms.size[operand]
        for k in range(circuit.inputs):
            forms.slopes[f, k] = gains[i] * forms.slopes[operand, k] + (forms.slopes[f, k] if i else 0.0)
    if gate.kind == Kind.CHANGE:  # The error of z is that of x times its gain, and its slack. The first may cancel.
        y, z = circuit.operands[gate.first + 1].node, circuit.operands[gate.first + 2].node
        error = abs(gains[0] + gains[2] * forms.gains[z, 0]) * forms.error[x] + abs(gains[1]) * forms.error[y]
        error += abs(gains[2]) * forms.slack[z]
    slack = model.slack + unit * magnitude + UNDERFLOW
    forms.offset[f], forms.bend[f], forms.slack[f] = model.offset, model.bend, slack
    forms.shift[f], forms.blur[f], forms.magnitude[f] = shift, blur, magnitude + 2.0 * slack
    _finish(forms, f, centre, error + slack, unit)


@subroutine
def evaluate(circuit: Circuit, low: Any, high: Any, sides: Any, forms: Forms) -> None:
    """Fill in `forms`. `sides` has -1 or 1 for each gate that is split, and 0 for the others."""
    for f in range(len(circuit.gates)):
        kind = circuit.gates[f].kind
        if kind == Kind.INPUT:
            centre, forms.slopes[f, f] = middle_of(low[f], high[f])
            _finish(forms, f, centre, spread(0.0), rounding(circuit))
            forms.magnitude[f] = forms.size[f]
        elif kind == Kind.CONSTANT or kind == Kind.SUM:
            _sum(circuit, forms, f)
        else:
            _apply(circuit, forms, f, _model(circuit, forms, f, sides))
