"""A network as floating-point hardware computes it: the exact one, with a bounded error in a few of its units.

Bounds on each unit's computed value and on its error are passed forward, for inputs within a box. This is the running
error analysis of Higham, Accuracy and Stability of Numerical Algorithms, chapter 3. A small error in what a comparison
or a `floor` reads may change its result by much. So there, and at the outputs, the error becomes a further input.
For some values of those inputs, the exact network then gives just what the hardware does.

It is assumed that each layer is computed as it is written, in the format or in a finer one, with rounding to nearest.
A sum may be taken in any order, with fused multiply-adds, and with its bias at any point. Tiny numbers may be flushed
to zero. An elementary function is within `_LIBRARY` units of roundoff, and tanh and sigmoid keep to their ranges.
"""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.enclosure import Enclosure
from safeagent.model import calculus
from safeagent.model import graph as g
from safeagent.model.errors import ModelError, suggest
from safeagent.model.functions import Term
from safeagent.model.networks import Network
from safeagent.model.networks.layers import FUNCTIONS, Affine, Circuit, Elementwise
from safeagent.model.networks.tensors import Recorder


class Format(NamedTuple):
    bits: int  # Of the significand.
    tiny: float  # The least normal number.
    huge: float  # Nothing below this overflows.

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits

    def above(self, x: np.ndarray) -> np.ndarray:
        """The least normal number of the format, or zero, that is at least x."""
        fraction, exponent = np.frexp(x)
        nearby = np.ldexp(np.ceil(fraction / self.roundoff) * self.roundoff, exponent)
        return np.where(np.abs(x) < self.tiny, self.tiny * (x > 0), nearby)

    def error(self, roundings: np.ndarray | float, size: np.ndarray) -> np.ndarray:
        """That of a sum of terms whose sizes add up to `size`, each of which is rounded so many times."""
        return np.asarray(np.expm1(roundings * self.roundoff) * size + 4 * roundings * self.tiny)


FORMATS = {
    "float32": Format(24, 2.0**-126, 2.0**127),
    "float16": Format(11, 2.0**-14, 2.0**15),
    "bfloat16": Format(8, 2.0**-126, 2.0**127),
    "bfloat16 and float16": Format(8, 2.0**-14, 2.0**15),
}
_LIBRARY = 16  # Relative to the largest of 1, the result and, unless the function levels off, the argument.
_ARITHMETIC = 3  # Roundings in one operation: a divisor may be inverted first, and the result cast.
_OUR_ROUNDING = 1 + 2.0**-30  # Covers the doubles in which an error is worked out here.

# By function, the arguments that must be just as they were computed, since it jumps.
_JUMPS = {
    **dict.fromkeys(("less", "at_most", "and", "or"), (0, 1)),
    **dict.fromkeys(("sign", "floor", "ceil", "not", "where"), (0,)),
    "provided": (1,),
}
_STEEPEST = {"tanh": 1, "sigmoid": 0.25, "softplus": 1, "elu": 1, "silu": 1.1, "gelu": 1.13, "asinh": 1}
_RANGES = {"tanh": (-1, 1), "sigmoid": (0, 1)}
_OF_ENDS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}  # Extreme where both arguments are.


class _Units(NamedTuple):
    """What is known of each of some units."""

    low: np.ndarray  # Bounds on the computed value.
    high: np.ndarray
    error: np.ndarray  # How far that may be from the exact one.
    whole: np.ndarray  # It is a whole number, with no error.
    terms: np.ndarray  # Of the sum that gave it. A bias that is added next may have gone through all its roundings.

    @property
    def size(self) -> np.ndarray:
        return np.asarray(np.maximum(-self.low, self.high))

    def at(self, places: np.ndarray) -> "_Units":
        return _Units(*(column[places] for column in self))


def rounded(
    network: Network,
    low: np.ndarray,
    high: np.ndarray,
    whole: np.ndarray,
    precision: str,
    limits: Sequence[tuple[float, float]],
) -> tuple[Network, list[float]]:
    """The network with further inputs, and the largest size of each, for inputs in a box of which some are `whole`.

    `limits` bound the exact outputs, at any input. Where the computed ones keep to them, so do those with an error.
    """
    if precision not in FORMATS:
        raise ModelError(f"precision: got {precision!s:.40}. {suggest(str(precision), [*FORMATS, 'exact'])}")
    circuit, form = network.circuit, FORMATS[precision]
    with np.errstate(all="ignore"):
        size = np.maximum(-low, high)
        units, errors = _forward(circuit, _stored(form, low, high, form.error(_ARITHMETIC, size), whole), form)
    if not ((units.size < form.huge).all() and (errors < form.huge).all()):
        raise ModelError(
            f"the policy's rounding in {precision} has no bound on the ranges of the states, since it may overflow, "
            'divide by zero or take a root near it. Narrow the ranges, or leave rounding out with precision="exact".'
        )
    perturbed = np.flatnonzero(errors)
    recorder = Recorder(circuit.inputs + len(perturbed))
    further = np.zeros(circuit.units, int)
    further[perturbed] = circuit.inputs + np.arange(len(perturbed))
    number = np.zeros(circuit.units, int)  # Of each unit in the new network.
    for layer, span in [(None, slice(0, circuit.inputs)), *circuit.spans()]:
        every = np.arange(span.stop - span.start)
        number[span] = every if layer is None else recorder.append(layer.part(every, number))
        if len(moved := span.start + np.flatnonzero(errors[span])):
            number[moved] = recorder.append(Elementwise("add", np.column_stack([number[moved], further[moved]])))
    outputs = []
    with np.errstate(over="ignore"):
        ends = np.array(limits, np.float32).tolist()  # Without the little by which an enclosure is too wide.
    for unit, (least, most) in zip(map(int, circuit.outputs), ends, strict=True):
        output = recorder.tensor(number[unit])
        outputs.append(
            output.clip(min(least, units.low[unit]), max(most, units.high[unit])) if errors[unit] else output
        )
    sizes = [float(Context(2, ROUND_CEILING).create_decimal_from_float(error)) for error in errors[perturbed].tolist()]
    return Network.from_circuit(recorder.circuit(outputs)), sizes


def _forward(circuit: Circuit, inputs: _Units, form: Format) -> tuple[_Units, np.ndarray]:
    """Bounds for all units, and for each the error that is taken out of it to become an input."""
    read_as_computed = np.zeros(circuit.units, bool)
    read_as_computed[list(map(int, circuit.outputs))] = True
    compared = np.zeros(circuit.units, bool)
    for reader in circuit.layers:
        if isinstance(reader, Elementwise):
            compared[reader.sources[:, list(_JUMPS.get(reader.function, ()))]] = True
    read_as_computed |= compared
    units = _Units(*(np.zeros(circuit.units, column.dtype) for column in inputs))
    taken = np.zeros(circuit.units)
    for layer, span in [(None, slice(0, circuit.inputs)), *circuit.spans()]:
        if isinstance(layer, Elementwise):
            found = _elementwise(layer.function, [units.at(column) for column in layer.sources.T], form)
        else:
            found = inputs if layer is None else _affine(layer, units.at(layer.sources), form)
        for column, part in zip(units, found, strict=True):
            column[span] = part
        # Scores are often compared after a softmax, whose rounding can make near ones equal.
        tie = _LIBRARY * form.roundoff * (compared[span] & (found.error > 0))
        taken[span] = np.where(read_as_computed[span], (found.error + tie) * _OUR_ROUNDING, 0)
        units.error[span] = np.where(read_as_computed[span], 0, found.error * _OUR_ROUNDING)
    return units, taken


def _stored(
    form: Format,
    low: np.ndarray,
    high: np.ndarray,
    error: np.ndarray,
    whole: np.ndarray | bool = False,
    terms: np.ndarray | int = 0,
) -> _Units:
    """Units that are rounded from values between `low` and `high`. Small `whole` numbers are not changed by that."""
    whole = whole & (np.maximum(-low, high) * form.roundoff <= 1)
    return _Units(-form.above(-low), form.above(high), np.where(whole, 0, error), whole, np.full(len(low), terms))


def _affine(layer: Affine, x: _Units, form: Format) -> _Units:
    weights, bias, terms = layer.weights, layer.bias, len(layer.sources)
    if not terms:  # Constants.
        return _stored(form, bias, bias, form.above(bias) + form.above(-bias), bias % 1 == 0)
    # A weight that is flushed to zero counts as one whose rounding is all of its size.
    sizes = np.abs(weights) + form.tiny / form.roundoff * (np.abs(weights) < form.tiny) * (weights != 0)
    size = sizes @ (x.size + form.tiny / form.roundoff) + np.abs(bias)
    own = form.error(terms + _ARITHMETIC, size)
    whole = x.whole.all() & (weights % 1 == 0).all(1) & (bias % 1 == 0) & (size * form.roundoff <= 1)
    centre, radius = weights @ (x.low + x.high) / 2 + bias, np.abs(weights) @ (x.high - x.low) / 2 + own
    radius = np.where(
        np.maximum(size, sizes.max(1)) < form.huge, radius, np.inf
    )  # A partial sum or a weight overflows.
    return _stored(form, centre - radius, centre + radius, np.abs(weights) @ x.error + own, whole, terms)


def _elementwise(function: str, arguments: list[_Units], form: Format) -> _Units:
    x, y = arguments[0], arguments[-1]
    zero, whole = np.zeros(len(x.low)), x.whole & y.whole
    if function in _OF_ENDS:
        ends = np.array([_OF_ENDS[function](a, b) for a in (x.low, x.high) for b in (y.low, y.high)])
        if function == "multiply":
            error = x.error * (y.size + y.error) + y.error * x.size + form.error(_ARITHMETIC, x.size * y.size)
            return _stored(form, ends.min(0), ends.max(0), error, whole, x.terms + y.terms)  # A scaled sum is one too.
        fused = form.error(x.terms + y.terms, x.size + y.size)
        error = x.error + y.error + fused + form.error(_ARITHMETIC, np.abs(ends).max(0))
        return _stored(form, ends.min(0) - fused, ends.max(0) + fused, error, whole)
    match function:
        case "min" | "max":
            pick = np.minimum if function == "min" else np.maximum
            return _stored(form, pick(x.low, y.low), pick(x.high, y.high), np.maximum(x.error, y.error), whole)
        case "relu":
            off = x.high + x.error <= 0
            return _stored(form, np.maximum(x.low, 0), np.maximum(x.high, 0), np.where(off, 0, x.error), whole)
        case "abs":
            return _stored(form, zero, x.size, x.error, whole)
        case "provided":
            return x
        case "where":
            x = arguments[1]
            low, high = np.minimum(x.low, y.low), np.maximum(x.high, y.high)
            return _stored(form, low, high, np.maximum(x.error, y.error), x.whole & y.whole)
        case "floor" | "ceil":
            return _stored(form, np.floor(x.low), np.ceil(x.high), zero, True)
        case "sign" | "less" | "at_most" | "and" | "or" | "not":
            return _stored(form, zero - (function == "sign"), zero + 1, zero, True)
    return _smooth(function, arguments, form)


def _smooth(function: str, arguments: list[_Units], form: Format) -> _Units:
    """By the mean value theorem, on a box that holds the computed arguments and the exact ones."""
    symbols = [g.var(f"argument {k}") for k in range(len(arguments))]
    # An exponent that is one constant is read as that, since a negative base has no other powers.
    given = [
        g.const(x.low[0]) if not x.error.any() and x.low.min() == x.high.max() < form.huge else symbol
        for x, symbol in zip(arguments, symbols, strict=True)
    ]
    value, defined = FUNCTIONS[function][1](*map(Term, given))
    slopes = [calculus.derivative(value, {symbol: g.ONE}) for symbol in symbols]
    low = np.nextafter(np.column_stack([x.low - x.error for x in arguments]), -np.inf)
    high = np.nextafter(np.column_stack([x.high + x.error for x in arguments]), np.inf)
    values, has_value, *steepness = Enclosure([value, defined, *slopes], symbols).on(low, high)
    error = sum(
        np.where(
            x.error == 0, 0, np.fmin(np.maximum(-slope.low, slope.high), _STEEPEST.get(function, np.inf)) * x.error
        )
        for x, slope in zip(arguments, steepness, strict=True)
    )
    size = np.maximum(-values.low, values.high)
    if function == "divide":
        own = form.error(_ARITHMETIC, size) + form.tiny * arguments[0].size
    else:
        own = form.error(_LIBRARY, np.maximum(size, 1 if function in _RANGES else np.maximum(arguments[0].size, 1)))
    least, most = _RANGES.get(function, (-np.inf, np.inf))
    own = np.where(has_value.sure, own, np.inf)
    return _stored(form, np.maximum(values.low - own, least), np.minimum(values.high + own, most), error + own)
