"""Arrays of a network's units. Computing with them, as with numpy's arrays, records the network's layers.

Shapes and broadcasting are numpy's, since a tensor is an array of units' numbers. Nothing is ever rounded: constants
are combined at once only where the result is exact, and otherwise become layers too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.networks.layers import LIMITS, MAX_UNITS, MAX_WEIGHTS, Affine, Circuit, Elementwise, Layer

_MAX_ELEMENTS = 2 * MAX_WEIGHTS
_MAX_RECORDED = 20 * MAX_UNITS  # Before those that feed no output are dropped.
_EXACT: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "at_most": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
_EXACT_ON_INTEGERS: dict[str, Callable[..., Any]] = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def require_small(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > _MAX_ELEMENTS:
        raise ModelError(LIMITS)


class Recorder:
    """The layers of one network, as they are computed."""

    def __init__(self, inputs: int) -> None:
        require_small([inputs])
        self.inputs = Tensor(self, np.arange(inputs), known=False)
        self._layers: list[Layer] = []
        self._units = inputs

    def constant(self, values: Any) -> Tensor:
        """Doubles hold every narrower float exactly."""
        array = np.asarray(values)
        require_small(array.shape)
        if array.dtype.kind not in "biufV":  # V is how numpy sees bfloat16.
            raise ModelError(f"it holds values of the type {array.dtype}, which are not real numbers.")
        with np.errstate(invalid="ignore"):
            return Tensor(self, array.astype(np.int64 if array.dtype.kind in "biu" else float), known=True)

    def tensor(self, units: Any) -> Tensor:
        """The units of these numbers."""
        return Tensor(self, units, known=False)

    def append(self, layer: Layer) -> np.ndarray:
        """The numbers of the layer's units."""
        self._layers.append(layer)
        self._units += len(layer)
        if self._units > _MAX_RECORDED:
            raise ModelError(LIMITS)
        return np.arange(self._units - len(layer), self._units)

    def circuit(self, outputs: Sequence[Tensor | str]) -> Circuit:
        """The network whose outputs are the elements of `outputs`, in order. A text stands for one that is unread."""
        units = [
            unit for part in outputs for unit in ([part] if isinstance(part, str) else part.units.ravel().tolist())
        ]
        return Circuit(self.inputs.size, tuple(self._layers), tuple(units)).pruned()


class Tensor:
    """`array` holds the values themselves if they are `known`, and otherwise the numbers of the units."""

    __array_ufunc__ = None  # numpy's arrays then leave `array + tensor` to the tensor.

    def __init__(self, recorder: Recorder, array: Any, known: bool) -> None:
        self.recorder, self.array, self.known = recorder, np.asarray(array), known
        self.shape: tuple[int, ...] = self.array.shape
        self.ndim: int = self.array.ndim
        self.size: int = self.array.size
        require_small(self.shape)

    @property
    def units(self) -> np.ndarray:
        if not self.known:
            return self.array
        values, places = np.unique(self.array.ravel(), return_inverse=True)
        constants = Affine(np.zeros(0, np.int64), np.zeros((len(values), 0)), values.astype(float))
        return np.asarray(self.recorder.append(constants)[places]).reshape(self.shape)

    def lift(self, other: Any) -> Tensor:
        return other if isinstance(other, Tensor) else self.recorder.constant(other)

    def moved(self, move: Callable[..., Any], *others: Any) -> Tensor:
        """The result of `move`, a function of arrays that only copies their elements, on this tensor and `others`."""
        tensors = [self, *map(self.lift, others)]
        known = all(tensor.known for tensor in tensors)
        return Tensor(self.recorder, move(*(tensor.array if known else tensor.units for tensor in tensors)), known)

    def apply(self, function: str, *others: Any) -> Tensor:
        """One of the layers' FUNCTIONS, of each element of this tensor and of `others`."""
        tensors = [self, *map(self.lift, others)]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        require_small(shape)
        if all(tensor.known for tensor in tensors):
            arrays = [tensor.array for tensor in tensors]
            if function in _EXACT:
                return self.lift(_EXACT[function](*arrays))
            if function in _EXACT_ON_INTEGERS and all(array.dtype.kind == "i" for array in arrays):
                return self.lift(_EXACT_ON_INTEGERS[function](*arrays))
        sources = np.stack([np.broadcast_to(tensor.units, shape).ravel() for tensor in tensors], axis=1)
        return Tensor(self.recorder, self.recorder.append(Elementwise(function, sources)).reshape(shape), known=False)

    def dense(self, weights: np.ndarray, bias: Any = 0.0) -> Tensor:
        """self @ weights.T + bias, along the last axis."""
        if weights.ndim != 2 or self.shape[-1:] != weights.shape[1:]:
            raise ModelError(f"a matrix of the shape {weights.shape} is given numbers of the shape {self.shape}.")
        shape = (*self.shape[:-1], len(weights))
        require_small(shape)
        weights, bias = np.asarray(weights, float), np.broadcast_to(np.asarray(bias, float), len(weights))
        rows = [self.recorder.append(Affine(row, weights, bias)) for row in self.units.reshape(-1, self.shape[-1])]
        return Tensor(self.recorder, np.reshape(rows, shape), known=False)

    def __matmul__(self, other: Tensor) -> Tensor:
        if other.ndim == 1:
            return (self @ other[:, None])[..., 0]
        if self.ndim == 1:
            return (self[None] @ other)[..., 0, :]
        if self.shape[-1] != other.shape[-2]:
            raise ModelError(f"the shapes {self.shape} and {other.shape} cannot be multiplied.")
        if other.known and other.ndim == 2:
            return self.dense(other.array.T)
        if self.known and self.ndim == 2:
            return other.swapped(-1, -2).dense(self.array).swapped(-1, -2)
        return (self[..., None, :] * other.swapped(-1, -2)[..., None, :, :]).sum()

    def __add__(self, other: Any) -> Tensor:
        return self.apply("add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("subtract", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply("divide", other)

    def __neg__(self) -> Tensor:
        return self.lift(-self.array) if self.known else self * -1

    def __lt__(self, other: Any) -> Tensor:
        return self.apply("less", other)

    def __le__(self, other: Any) -> Tensor:
        return self.apply("at_most", other)

    def __gt__(self, other: Any) -> Tensor:
        return self.lift(other) < self

    def __ge__(self, other: Any) -> Tensor:
        return self.lift(other) <= self

    def __and__(self, other: Tensor) -> Tensor:
        return self.apply("and", other)

    def __or__(self, other: Tensor) -> Tensor:
        return self.apply("or", other)

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def __getitem__(self, index: Any) -> Tensor:
        return self.moved(lambda array: array[index])

    def equals(self, other: Any) -> Tensor:
        return (self <= other) & (self >= other)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return self.moved(lambda array: array.reshape(shape))

    def swapped(self, axis: int, other: int) -> Tensor:
        return self.moved(lambda array: np.swapaxes(array, axis, other))

    def choose(self, then: Any, otherwise: Any) -> Tensor:
        """`then` where this tensor is true, and `otherwise` elsewhere."""
        then, otherwise = self.lift(then), self.lift(otherwise)
        require_small(np.broadcast_shapes(self.shape, then.shape, otherwise.shape))
        if self.known:
            return then.moved(lambda a, b: np.where(self.array, a, b), otherwise)
        return self.apply("where", then, otherwise)

    def extreme(self, function: str, other: Any) -> Tensor:
        """The "min" or the "max", of which an infinite constant on the losing side is no part."""
        other, losing = self.lift(other), np.inf if function == "min" else -np.inf
        result = self.apply(function, other)
        for bound, rest in ((self, other), (other, self)):
            if bound.known:
                result = self.lift(bound.array == losing).choose(rest, result)
        return result

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.extreme("max", low).extreme("min", high)

    # What follows acts along the last axis, and removes it.

    def columns(self) -> list[Tensor]:
        return [self[..., k] for k in range(self.shape[-1])]

    def sum(self) -> Tensor:
        if self.known and self.array.dtype.kind == "i":
            return self.lift(self.array.sum(-1))
        return self.dense(np.ones((1, self.shape[-1])))[..., 0]

    def mean(self) -> Tensor:
        return self.sum() / self.shape[-1]

    def log_sum_exp(self) -> Tensor:
        """Written with softplus, which is defined everywhere and cannot overflow."""
        return reduce(lambda a, b: a + (b - a).apply("softplus"), self.columns())

    def argmax(self) -> Tensor:
        """The first index of the largest element: the first that is no smaller than any after it."""
        *earlier, _ = self.columns()
        index = self.lift(np.full(self.shape[:-1], len(earlier)))
        for k, column in reversed(list(enumerate(earlier))):
            index = reduce(Tensor.__and__, (column[..., None] >= self[..., k + 1 :]).columns()).choose(k, index)
        return index

    def element(self, index: Tensor) -> Tensor:
        """The element at `index`, which counts from the end if negative. Any other index leaves it undefined."""
        count = self.shape[-1]
        hits = [index.equals(k) | index.equals(k - count) for k in range(count)]
        *earlier, chosen = self.columns()
        for hit, column in reversed(list(zip(hits, earlier, strict=False))):
            chosen = hit.choose(column, chosen)
        return chosen.apply("provided", (index >= -count) & (index < count) & index.equals(index.apply("floor")))


def concatenate(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    require_small([sum(tensor.size for tensor in tensors)])
    return tensors[0].moved(lambda *arrays: np.concatenate(arrays, axis), *tensors[1:])
