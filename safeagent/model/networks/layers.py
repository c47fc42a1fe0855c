"""What a network means: numbered units, each computed from earlier ones.

The inputs are the first units, and every layer appends its own. A weight stands for its exact binary value, so the
proof is about the very network that was trained, evaluated in exact arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from safeagent.budget import consult
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.functions import BUILT_IN, Term, as_number, bounded, choose, compare, decide, divide, raise_to
from safeagent.model.graph import Expr

MAX_WEIGHTS = 1_000_000
MAX_WIDTH = 2_000
MAX_UNITS = 100_000
MAX_TERMS = 20_000_000  # Affine layers with nothing between them are multiplied out, in rational arithmetic.
LIMITS = f"the limits of a network are {MAX_WEIGHTS} weights, {MAX_UNITS} units, and {MAX_WIDTH} in a layer."


@dataclass(frozen=True, eq=False)
class Affine:
    """weights @ (the units `sources`) + bias. With no sources, these are constants."""

    sources: np.ndarray
    weights: np.ndarray  # (units, sources)
    bias: np.ndarray

    def __len__(self) -> int:
        return len(self.bias)

    def read_by(self, rows: np.ndarray) -> np.ndarray:
        return self.sources

    def part(self, rows: np.ndarray, renumbered: np.ndarray) -> Affine:
        return Affine(renumbered[self.sources], self.weights[rows], self.bias[rows])


@dataclass(frozen=True, eq=False)
class Elementwise:
    """One of FUNCTIONS, applied to the units in each row of `sources`."""

    function: str
    sources: np.ndarray  # (units, arguments)

    def __len__(self) -> int:
        return len(self.sources)

    def read_by(self, rows: np.ndarray) -> np.ndarray:
        return self.sources[rows]

    def part(self, rows: np.ndarray, renumbered: np.ndarray) -> Elementwise:
        return Elementwise(self.function, renumbered[self.sources[rows]])


Layer = Affine | Elementwise


@dataclass(frozen=True, eq=False)
class Circuit:
    """Each of `outputs` is a unit, or the reason why that output could not be read."""

    inputs: int
    layers: tuple[Layer, ...]
    outputs: tuple[int | str, ...]

    @property
    def units(self) -> int:
        return self.inputs + sum(map(len, self.layers))

    @property
    def weights(self) -> int:
        return sum(layer.weights.size for layer in self.layers if isinstance(layer, Affine))

    def spans(self) -> list[tuple[Layer, slice]]:
        """Each layer, with the numbers of its units."""
        ends = np.cumsum([self.inputs, *map(len, self.layers)]).tolist()
        return [(layer, slice(ends[k], ends[k + 1])) for k, layer in enumerate(self.layers)]

    def feeding(self, units: Sequence[int]) -> np.ndarray:
        """A mask of `units`, and of all that they are computed from."""
        needed = np.zeros(self.units, bool)
        needed[list(units)] = True
        for layer, span in reversed(self.spans()):
            if needed[span].any():
                needed[layer.read_by(needed[span])] = True
        return needed

    def of_only(self, inputs: np.ndarray) -> Circuit | None:
        """The same outputs, from the inputs in this mask and no unit that is not needed. None if they read another."""
        kept = self.feeding([unit for unit in self.outputs if isinstance(unit, int)])
        if (kept[: self.inputs] & ~inputs).any():
            return None
        kept[: self.inputs] = inputs
        renumbered = np.cumsum(kept) - 1
        layers = [layer.part(kept[span], renumbered) for layer, span in self.spans() if kept[span].any()]
        outputs = [int(renumbered[unit]) if isinstance(unit, int) else unit for unit in self.outputs]
        return Circuit(int(inputs.sum()), tuple(layers), tuple(outputs))

    def pruned(self) -> Circuit:
        return self.of_only(np.ones(self.inputs, bool)) or self

    def require_within_limits(self) -> None:
        affine = [layer for layer in self.layers if isinstance(layer, Affine)]
        widest = max([self.inputs, *(max(layer.weights.shape) for layer in affine if layer.weights.size)])
        if self.weights > MAX_WEIGHTS or self.units > MAX_UNITS or widest > MAX_WIDTH:
            raise ModelError(LIMITS)
        if not all(np.isfinite(layer.weights).all() and np.isfinite(layer.bias).all() for layer in affine):
            raise ModelError("it has a weight that is not finite.")


class Evaluation:
    """A network applied to some expressions. A unit is built when an output first needs it."""

    def __init__(self, circuit: Circuit, arguments: Sequence[Term]) -> None:
        if len(arguments) != circuit.inputs:
            raise ModelError(f"the network takes {circuit.inputs} numbers, and was given {len(arguments)}.")
        self._circuit = circuit
        self._units = dict(enumerate(arguments))
        self._terms_left = MAX_TERMS

    def output(self, index: int) -> Term:
        wanted = self._circuit.outputs[index]
        if isinstance(wanted, str):
            raise ModelError(wanted)
        if wanted not in self._units:
            missing = self._circuit.feeding([wanted])
            missing[list(self._units)] = False
            for layer, span in self._circuit.spans():
                if rows := np.flatnonzero(missing[span]).tolist():
                    built = self._affine(layer, rows) if isinstance(layer, Affine) else self._elementwise(layer, rows)
                    self._units.update(zip([span.start + row for row in rows], built, strict=True))
        return as_number(self._units[wanted])

    def _affine(self, layer: Affine, rows: list[int]) -> list[Term]:
        sources = [as_number(self._units[unit]) for unit in layer.sources.tolist()]
        values, defined = [term.value for term in sources], g.all_of(*(term.defined for term in sources))
        lengths = np.array([len(value.args) if value.op == "sum" else 1 for value in values])
        self._terms_left -= ((layer.weights[rows] != 0) @ lengths).sum()
        if self._terms_left < 0:
            raise ModelError("wide layers with no activation between them are beyond the limit of size. Merge them.")
        built = []
        for weights, bias in zip(layer.weights[rows].tolist(), layer.bias[rows].tolist(), strict=True):
            consult()
            parts = [(Fraction(*w.as_integer_ratio()), value) for w, value in zip(weights, values, strict=True) if w]
            built.append(Term(g.total(parts, Fraction(bias)), defined))
        return built

    def _elementwise(self, layer: Elementwise, rows: list[int]) -> list[Term]:
        consult()
        _, function = FUNCTIONS[layer.function]
        return [function(*(self._units[unit] for unit in sources)) for sources in layer.sources[rows].tolist()]


def _condition(term: Term) -> Expr:
    """A number counts as true unless it is 0."""
    return term.value if term.value.op in g.PREDICATES else g.negate(g.equal(term.value, g.ZERO))


def _strict(function: Callable[..., Term], *arguments: Term) -> Term:
    """`function` of numbers, which is defined only where they all are."""
    result = function(*map(as_number, arguments))
    return Term(result.value, g.all_of(*(argument.defined for argument in arguments), result.defined))


def _built_in(name: str, *arguments: Term) -> Term:
    return _strict(BUILT_IN[name][1], *arguments)


def _compare(op: str, a: Term, b: Term) -> Term:
    """a <= b or a < b. Comparing a chosen index with a constant gives back the condition that chose it."""
    for value, bound, sign in ((a.value, b.value, 1), (b.value, a.value, -1)):
        if value.op == "ite" and value.integer and bound.op == "const":
            return Term(bounded(value, bound, sign, op))
    return Term(decide(compare(op, a.value, b.value)))


def _connect(join: Callable[..., Expr], a: Term, b: Term) -> Term:
    return Term(join(_condition(a), _condition(b)), g.all_of(a.defined, b.defined))


_OF_ONE_NUMBER = (
    *("abs", "sign", "floor", "ceil", "sqrt", "exp", "log", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("relu", "sigmoid", "softplus", "elu", "silu", "gelu"),
)

# Each function's number of arguments, and its meaning. Stored networks use these names.
FUNCTIONS: dict[str, tuple[int, Callable[..., Term]]] = {
    **{name: (1, partial(_built_in, name)) for name in _OF_ONE_NUMBER},
    **{name: (2, partial(_built_in, name)) for name in ("min", "max")},
    "add": (2, partial(_strict, lambda a, b: Term(a.value + b.value))),
    "subtract": (2, partial(_strict, lambda a, b: Term(a.value - b.value))),
    "multiply": (2, partial(_strict, lambda a, b: Term(a.value * b.value))),
    "divide": (2, partial(_strict, lambda a, b: divide(a.value, b.value))),
    "power": (2, partial(_strict, lambda a, b: raise_to(a.value, b.value))),
    "less": (2, partial(_strict, partial(_compare, "lt"))),
    "at_most": (2, partial(_strict, partial(_compare, "le"))),
    "and": (2, partial(_connect, g.all_of)),
    "or": (2, partial(_connect, g.any_of)),
    "not": (1, lambda a: Term(g.negate(_condition(a)), a.defined)),
    "where": (3, lambda test, a, b: choose(Term(_condition(test), test.defined), a, b)),
    "provided": (2, lambda a, test: Term(a.value, g.all_of(a.defined, test.defined, _condition(test)))),
}
