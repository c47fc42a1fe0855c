"""What each ONNX operator computes, on tensors of units."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from safeagent.model.errors import ModelError
from safeagent.model.networks import activations
from safeagent.model.networks.tensors import Recorder, Tensor, concatenate, require_small

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
INTEGERS = (TensorProto.INT64, TensorProto.INT32)


@dataclass
class Node:
    """One use of an operator. Reading an attribute removes it, so that the reader can refuse any that is left."""

    recorder: Recorder
    opset: int
    inputs: list[Any]  # Tensors, with None for an optional one that is left out.
    types: list[int]  # Of the inputs' elements.
    attributes: dict[str, Any]
    outputs: int
    softmax_input: dict[Tensor, tuple[Tensor, int]]  # For the whole graph: what each softmax was of, along which axis.

    @property
    def x(self) -> Tensor:
        first: Tensor = self.inputs[0]
        return first

    def given(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """These attributes do not change what is computed, once it is exact and not training."""
        for name in names:
            self.attribute(name)

    def coefficient(self, name: str, default: float) -> float:
        """An attribute that is a float. Its default has 32 bits, as the attribute would."""
        return float(np.float32(self.attribute(name, default)))

    def constant(self, place: int, name: str, default: Any = None) -> Any:
        """A setting as plain numbers. Later opsets made inputs of many that had been attributes."""
        if (tensor := self.given(place)) is None:
            return self.attribute(name, default)
        if not tensor.known:
            raise ModelError(f"its {name} must be constant, and is computed")
        return tensor.array.tolist()

    def require(self, name: str, *supported: Any) -> Any:
        """An attribute, whose default is the first of the values that are supported."""
        if (value := self.attribute(name, supported[0])) not in supported:
            raise ModelError(f"{name} = {value} is not supported")
        return value

    def require_floats(self) -> None:
        if self.types[0] not in FLOATS:
            raise ModelError("it rounds whole numbers, and is supported only for floating-point ones")


# Arithmetic


def _pair(node: Node) -> tuple[Tensor, Tensor]:
    """Both operands. Before opset 7, `axis` could say where the second one's axes begin."""
    a, b = node.inputs
    node.ignore("broadcast")
    if (axis := node.attribute("axis")) is not None:
        b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
    return a, b


def _truncated(x: Tensor) -> Tensor:
    return (x < 0).choose(x.apply("ceil"), x.apply("floor"))


def _divide(node: Node) -> Tensor:
    a, b = _pair(node)
    if node.types[0] in FLOATS:
        return a / b
    if a.known and b.known and b.array.all():
        return a.lift((a.array - np.fmod(a.array, b.array)) // b.array)
    return _truncated(a / b)


def _mod(node: Node) -> Tensor:
    a, b = node.inputs
    toward_zero = node.attribute("fmod", 0)
    if a.known and b.known and b.array.all() and node.types[0] not in FLOATS:
        return a.lift((np.fmod if toward_zero else np.mod)(a.array, b.array))
    return a - b * (_truncated(a / b) if toward_zero else (a / b).apply("floor"))


def _power(node: Node) -> Tensor:
    node.require_floats()
    base, exponent = _pair(node)
    return base.apply("power", exponent)


def _round(node: Node) -> Tensor:
    """Halves go to the even neighbour."""
    up = (node.x + 0.5).apply("floor")
    return up.equals(node.x + 0.5).choose((up / 2).apply("floor") * 2, up)


def _clip(node: Node) -> Tensor:
    low, high = node.given(1) or node.attribute("min", -np.inf), node.given(2) or node.attribute("max", np.inf)
    return node.x.clip(low, high)


def _cast(node: Node, to: int) -> Tensor:
    """A computed value is never rounded to a narrower float, since a network is proved in exact arithmetic."""
    x, source = node.x, node.types[0]
    node.ignore("saturate", "round_mode")  # Only floats of 8 bits heed these.
    if to in FLOATS:
        narrow = {TensorProto.FLOAT: np.float32, TensorProto.FLOAT16: np.float16}.get(to, float)
        return x.lift(x.array.astype(narrow)) if x.known else x
    if to in INTEGERS:
        whole = _truncated(x) if source in FLOATS else x
        return x.lift(whole.array.astype(np.int64)) if whole.known else whole
    if to == TensorProto.BOOL:
        return ~~x
    raise ModelError(f"the type {TensorProto.DataType.Name(to)} is not supported")


# Layers


def _gemm(node: Node) -> Tensor:
    a, b = node.inputs[:2]
    node.ignore("broadcast")
    if a.ndim > 2 and node.opset < 29:  # MATLAB leaves the axes of an image on a vector.
        a = a.reshape([a.shape[0], -1])
    a = a.swapped(-1, -2) if node.attribute("transA") and a.ndim > 1 else a
    b = b.swapped(0, 1) if node.attribute("transB") else b
    alpha, beta, c = node.coefficient("alpha", 1), node.coefficient("beta", 1), node.given(2) or a.lift(0)
    if alpha == beta == 1 and b.known and c.known and c.shape[:-1] in ((), (1,)):
        return a.dense(b.array.T, c.array.ravel())
    return (a @ b) * alpha + (c * beta if beta else 0)


def _convolve(node: Node) -> Tensor:
    """Each position of the kernel is a dense layer over the elements that it covers."""
    x, kernel = node.x, np.array(node.constant(1, "kernel"), float)
    bias = node.constant(2, "bias", 0.0)
    axes = tuple(range(2, x.ndim))
    node.require("group", 1)
    node.require("kernel_shape", list(kernel.shape[2:]))
    strides, dilations = (node.attribute(name, [1] * len(axes)) for name in ("strides", "dilations"))
    if set(kernel.shape[2:]) == {1}:
        node.ignore("auto_pad")
    node.require("auto_pad", "NOTSET", "VALID")
    before, after = np.split(np.array(node.attribute("pads", [0] * 2 * len(axes))), 2)
    x = _padded(x, [0, 0, *before], [0, 0, *after], 0.0)
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel.shape[2:], dilations, strict=True)]
    steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))
    windows = x.moved(
        lambda a: np.moveaxis(np.lib.stride_tricks.sliding_window_view(a, reach, axes)[steps], 1, a.ndim - 1)
    )
    rows = windows.reshape([*windows.shape[: x.ndim - 1], -1]).dense(kernel.reshape(len(kernel), -1), bias)
    return rows.moved(lambda a: np.moveaxis(a, -1, 1))


def _einsum(node: Node) -> Tensor:
    equation = node.attribute("equation").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    labels = operands.split(",")
    counts = Counter("".join(labels))
    if "." in equation or any(len(set(own)) < len(own) for own in labels):
        raise ModelError(f"the equation {equation} is not supported, as it has an ellipsis or a diagonal")
    result = result if arrow else "".join(sorted(label for label in counts if counts[label] == 1))
    order = [*result, *(label for label in counts if label not in result)]
    factors = []
    for tensor, own in zip(node.inputs, labels, strict=True):
        turned = tensor.moved(partial(np.transpose, axes=[own.index(label) for label in order if label in own]))
        factors.append(turned[tuple(slice(None) if label in own else None for label in order)])
    product = reduce(Tensor.__mul__, factors)
    return product.reshape([*product.shape[: len(result)], -1]).sum()


def _by_channel(node: Node, count: int) -> list[Tensor]:
    """The inputs after the first, lined up with its second axis."""
    return [tensor.reshape([-1] + [1] * (node.x.ndim - 2)) for tensor in node.inputs[1 : 1 + count]]


def _batch_normalization(node: Node) -> Tensor:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    node.ignore("momentum")
    if node.outputs > 1 or not node.attribute("is_test", node.opset > 6):
        raise ModelError("it was exported while training")
    scale, bias, mean, variance = _by_channel(node, 4)
    return (node.x - mean) * (scale / (variance + node.coefficient("epsilon", 1e-5)).apply("sqrt")) + bias


def _instance_normalization(node: Node) -> Tensor:
    x, (scale, bias) = node.x, _by_channel(node, 2)
    rows = activations.standardized(x.reshape([*x.shape[:2], -1]), node.coefficient("epsilon", 1e-5))
    return rows.reshape(x.shape) * scale + bias


def _flat_from(x: Tensor, axis: int) -> Tensor:
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _layer_normalization(node: Node) -> Tensor:
    node.ignore("stash_type")
    rows = activations.standardized(_flat_from(node.x, node.attribute("axis", -1)), node.coefficient("epsilon", 1e-5))
    return rows.reshape(node.x.shape) * node.inputs[1] + (node.given(2) or 0)


def _rms_normalization(node: Node) -> Tensor:
    node.ignore("stash_type")
    rows = _flat_from(node.x, node.attribute("axis", -1))
    size = ((rows * rows).mean()[..., None] + node.coefficient("epsilon", 1e-5)).apply("sqrt")
    return (rows / size).reshape(node.x.shape) * node.inputs[1]


def _softmax(node: Node, logarithm: bool) -> Tensor:
    x = node.x
    axis = node.attribute("axis", 1 if node.opset < 13 else -1) % x.ndim
    rows = _flat_from(x, axis) if node.opset < 13 else x.swapped(axis, -1)
    count = rows.shape[-1]
    if logarithm:
        shares = rows - rows.log_sum_exp()[..., None]
    elif count == 1:
        shares = rows * 0 + 1
    else:  # Each against all the others, which keeps it between 0 and 1 by its form.
        require_small([count, *rows.shape])
        others = np.array([np.delete(np.arange(count), k) for k in range(count)])
        shares = (rows - rows[..., others].log_sum_exp()).apply("sigmoid")
    result = shares.reshape(x.shape) if node.opset < 13 else shares.swapped(axis, -1)
    node.softmax_input[result] = (x, axis)
    return result


def _dropout(node: Node) -> Tensor:
    node.ignore("ratio", "seed")
    if node.constant(2, "training_mode", False) or not node.attribute("is_test", node.opset > 6):
        raise ModelError("it was exported while training")
    return node.x


def _gelu(node: Node) -> Tensor:
    return (
        node.x.apply("gelu") if node.require("approximate", "none", "tanh") == "none" else activations.tanh_gelu(node.x)
    )


def _selu(node: Node) -> Tensor:
    alpha, gamma = (1.6732, 1.0507) if node.opset < 6 else (activations.SELU_ALPHA, activations.SELU_SCALE)
    return activations.elu(node.x, node.coefficient("alpha", alpha)) * node.coefficient("gamma", gamma)


def _prelu(node: Node) -> Tensor:
    return activations.leaky_relu(node.x, _by_channel(node, 1)[0] if node.opset < 7 else node.inputs[1])


# Reductions


def _reduce(node: Node, along_last: Callable[[Tensor], Tensor], rounds: bool = False) -> Tensor:
    if rounds:
        node.require_floats()
    x, keep, skip = node.x, node.attribute("keepdims", 1), node.attribute("noop_with_empty_axes", 0)
    listed = np.ravel(node.constant(1, "axes", [])).tolist() or ([] if skip else range(x.ndim))
    axes = np.lib.array_utils.normalize_axis_tuple(listed, x.ndim)
    rest = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.moved(lambda a: a.transpose([*rest, *axes]).reshape([*(a.shape[axis] for axis in rest), -1]))
    return along_last(rows).moved(lambda a: np.expand_dims(a, axes) if keep else a)


def _cumulative_sum(node: Node) -> Tensor:
    axis = np.ravel(node.constant(1, "axis")).item()
    rows = node.x.swapped(axis, -1)
    require_small([rows.shape[-1]] * 2)
    earlier = np.tri(rows.shape[-1], k=-node.require("exclusive", 0, 1))
    return rows.dense(earlier.T if node.attribute("reverse") else earlier).swapped(axis, -1)


def _lp_normalization(node: Node) -> Tensor:
    """A row of zeros stays as it is."""
    axis = node.attribute("axis", -1)
    rows = node.x.swapped(axis, -1)
    size = (_length(rows) if node.require("p", 2, 1) == 2 else rows.apply("abs").sum())[..., None]
    return (size > 0).choose(rows / size, 0).swapped(axis, -1)


def _length(x: Tensor) -> Tensor:
    return (x * x).sum().apply("sqrt")


def _pairwise(function: str, x: Tensor) -> Tensor:
    return reduce(lambda a, b: a.apply(function, b), x.columns())


def _arg_extreme(node: Node, largest: bool) -> Tensor:
    x = node.x
    axis = np.lib.array_utils.normalize_axis_index(node.attribute("axis", 0), x.ndim)
    # A softmax keeps the order. Its least shares may all be rounded to zero, so only the largest is sought before it.
    if largest and x in node.softmax_input and node.softmax_input[x][1] == axis:
        x = node.softmax_input[x][0]
    rows = (x if largest else -x).moved(lambda a: np.moveaxis(a, axis, -1))
    index = -rows[..., ::-1].argmax() + (x.shape[axis] - 1) if node.attribute("select_last_index") else rows.argmax()
    return index.moved(lambda a: np.expand_dims(a, axis)) if node.attribute("keepdims", 1) else index


# Shapes


def _constant(node: Node) -> Tensor:
    names = ("value", "value_float", "value_floats", "value_int", "value_ints")
    if not (values := [node.attribute(name) for name in names if name in node.attributes]):
        raise ModelError("only dense tensors of numbers are supported")
    return node.recorder.constant(values[0])


def _constant_of_shape(node: Node) -> Tensor:
    return node.recorder.constant(np.broadcast_to(np.ravel(node.attribute("value", 0.0))[0], node.constant(0, "shape")))


def _eye(node: Node) -> Tensor:
    node.ignore("dtype")
    rows, columns = node.x.shape
    return node.x.lift(np.eye(rows, columns, k=node.attribute("k", 0)))


def _triangle(node: Node) -> Tensor:
    keep = np.triu if node.attribute("upper", 1) else np.tril
    return node.x.lift(keep(np.ones(node.x.shape[-2:], bool), np.ravel(node.constant(1, "k", 0)).item())).choose(
        node.x, 0
    )


def _is_not_finite(node: Node) -> Tensor:
    """Never true of a computed value: where that would not be finite, it is undefined, and so is this test."""
    node.ignore("detect_negative", "detect_positive")
    if node.x.known and not np.isfinite(node.x.array).all():
        raise ModelError("it tests a constant that is not finite")
    return node.x < node.x


def _linear_regressor(node: Node) -> Tensor:
    node.require("post_transform", "NONE")
    weights = np.reshape(node.attribute("coefficients"), (node.attribute("targets", 1), -1))
    return node.x.dense(weights, node.attribute("intercepts", 0))


def _range(node: Node) -> Tensor:
    start, limit, step = (node.constant(place, "ends and step") for place in range(3))
    count = max(0, math.ceil((limit - start) / step))
    require_small([count])
    return node.x + node.inputs[2] * np.arange(count)


def _reshape(node: Node) -> Tensor:
    copies_zeros = not node.attribute("allowzero")
    shape = node.constant(1, "shape")
    return node.x.reshape([node.x.shape[k] if size == 0 and copies_zeros else size for k, size in enumerate(shape)])


def _squeeze(node: Node) -> Tensor:
    axes = tuple(np.ravel(node.constant(1, "axes", [])).tolist()) or None
    return node.x.moved(lambda a: np.squeeze(a, axes))


def _expand(node: Node) -> Tensor:
    shape = np.broadcast_shapes(node.x.shape, tuple(node.constant(1, "shape")))
    return node.x.moved(lambda a: np.broadcast_to(a, shape))


def _tile(node: Node) -> Tensor:
    repeats = node.constant(1, "repeats")
    require_small([node.x.size, *repeats])
    return node.x.moved(lambda a: np.tile(a, repeats))


def _slice(node: Node) -> Tensor:
    starts, ends = node.constant(1, "starts"), node.constant(2, "ends")
    axes, steps = node.constant(3, "axes", range(len(starts))), node.constant(4, "steps", [1] * len(starts))
    index = [slice(None)] * node.x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(max(start, -node.x.shape[axis]), end, step)  # Backwards too, ONNX starts at the first.
    return node.x[tuple(index)]


def _split(node: Node) -> list[Tensor]:
    axis, parts = node.attribute("axis", 0), node.require("num_outputs", node.outputs)
    sizes = node.constant(1, "split") or [math.ceil(node.x.shape[axis] / parts)] * parts
    places = np.split(np.arange(node.x.shape[axis]), np.cumsum(sizes)[:-1])
    return [node.x.moved(partial(np.take, indices=part, axis=axis)) for part in places]


def _split_to_sequence(node: Node) -> tuple[Tensor, ...]:
    axis, keep, sizes = node.attribute("axis", 0), node.attribute("keepdims", 1), node.constant(1, "split")
    length = node.x.shape[axis]
    if sizes is None:
        places: Any = np.arange(length)[:, None] if keep else range(length)
    else:
        places = np.split(np.arange(length), np.cumsum(sizes)[:-1] if np.ndim(sizes) else range(sizes, length, sizes))
    return tuple(node.x.moved(partial(np.take, indices=part, axis=axis)) for part in places)


def _padded(x: Tensor, before: Any, after: Any, value: Any) -> Tensor:
    if min([*before, *after]) < 0:
        raise ModelError("negative padding is not supported")
    widths = list(zip(before, after, strict=True))
    require_small([size + sum(width) for size, width in zip(x.shape, widths, strict=True)])
    return x.moved(lambda a, fill: np.pad(a, widths, constant_values=fill.item()), value)


def _pad(node: Node) -> Tensor:
    node.require("mode", "constant")
    widths = np.zeros((2, node.x.ndim), int)
    widths[:, node.constant(3, "axes", slice(None))] = np.reshape(node.constant(1, "pads"), (2, -1))
    return _padded(node.x, widths[0], widths[1], node.given(2) or node.attribute("value", 0))


def _gather(node: Node) -> Tensor:
    x, index = node.inputs
    axis = np.lib.array_utils.normalize_axis_index(node.attribute("axis", 0), x.ndim)
    require_small([index.size, *x.shape[:axis], *x.shape[axis + 1 :]])
    if index.known:
        return x.moved(lambda a: np.take(a, index.array, axis))
    rows = x.moved(lambda a: np.expand_dims(np.moveaxis(a, axis, -1), tuple(range(axis, axis + index.ndim))))
    return rows.element(index.reshape(index.shape + (1,) * (x.ndim - 1 - axis)))


def _gather_elements(node: Node) -> Tensor:
    x, index = node.inputs
    axis = np.lib.array_utils.normalize_axis_index(node.attribute("axis", 0), x.ndim)
    x = x[tuple(slice(None if k == axis else size) for k, size in enumerate(index.shape))]
    if index.known:
        return x.moved(lambda a: np.take_along_axis(a, index.array, axis))
    return x.moved(lambda a: np.expand_dims(np.moveaxis(a, axis, -1), axis)).element(index)


def _coordinates(node: Node) -> tuple[np.ndarray, ...]:
    coordinates = np.array(node.constant(1, "indices"), int)
    require_small(coordinates.shape[:-1] + node.x.shape[coordinates.shape[-1] :])
    return tuple(np.moveaxis(coordinates, -1, 0))


def _gather_nd(node: Node) -> Tensor:
    node.require("batch_dims", 0)
    x, index = node.inputs
    if index.known:
        return node.x[_coordinates(node)]
    places, rest = index.shape[:-1], x.shape[index.shape[-1] :]
    rows = x.moved(lambda a: np.broadcast_to(a, places + a.shape))
    for column in index.columns():
        rows = rows.moved(lambda a: np.moveaxis(a, len(places), -1))
        rows = rows.element(column.reshape(places + (1,) * (rows.ndim - 1 - len(places))))
    return rows.reshape(places + rest)


def _assigned(node: Node, coordinates: tuple[np.ndarray, ...]) -> Tensor:
    """This is how torch writes an assignment to a part of a tensor."""
    node.require("reduction", "none")

    def assign(old: np.ndarray, updates: np.ndarray) -> np.ndarray:
        new = old.astype(np.result_type(old, updates))
        new[coordinates] = updates
        return new

    return node.x.moved(assign, node.inputs[2])


def _scatter_elements(node: Node) -> Tensor:
    index = np.array(node.constant(1, "indices"), int)
    coordinates = np.indices(index.shape)
    coordinates[node.attribute("axis", 0)] = index
    return _assigned(node, tuple(coordinates))


def _one_hot(node: Node) -> Tensor:
    depth, axis = int(np.ravel(node.constant(1, "depth"))[0]), node.attribute("axis", -1)
    require_small([depth])
    index = (_truncated(node.x) if node.types[0] in FLOATS else node.x)[..., None]
    hits = index.equals(np.arange(depth)) | index.equals(np.arange(-depth, 0))
    return hits.choose(node.inputs[2][1], node.inputs[2][0]).moved(lambda a: np.moveaxis(a, -1, axis))


def _unary(function: str, node: Node) -> Tensor:
    return node.x.apply(function)


def _binary(function: Callable[[Tensor, Tensor], Tensor], node: Node) -> Tensor:
    return function(*_pair(node))


_SAME_NAME = (
    *("Abs", "Sign", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Erf", "Not", "Relu", "Sigmoid", "Softplus"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": Tensor.__add__,
    "Sub": Tensor.__sub__,
    "Mul": Tensor.__mul__,
    "MatMul": Tensor.__matmul__,
    "Less": Tensor.__lt__,
    "LessOrEqual": Tensor.__le__,
    "Greater": Tensor.__gt__,
    "GreaterOrEqual": Tensor.__ge__,
    "Equal": Tensor.equals,
    "And": Tensor.__and__,
    "Or": Tensor.__or__,
    "Xor": lambda a, b: (a | b) & ~(a & b),
}

# A list is several outputs, and a tuple is one that is a sequence.
OPERATORS: dict[str, Callable[[Node], Any]] = {
    **{name: partial(_unary, name.lower()) for name in _SAME_NAME},
    **{name: partial(_binary, function) for name, function in _BINARY.items()},
    "Neg": lambda node: -node.x,
    "Reciprocal": lambda node: node.x.lift(1) / node.x,
    "Div": _divide,
    "Mod": _mod,
    "Pow": _power,
    "Round": _round,
    "Clip": _clip,
    "Min": lambda node: reduce(lambda a, b: a.extreme("min", b), node.inputs),
    "Max": lambda node: reduce(lambda a, b: a.extreme("max", b), node.inputs),
    "Sum": lambda node: reduce(Tensor.__add__, node.inputs),
    "Mean": lambda node: reduce(Tensor.__add__, node.inputs) / len(node.inputs),
    "Where": lambda node: node.x.choose(*node.inputs[1:]),
    "IsNaN": _is_not_finite,
    "IsInf": _is_not_finite,
    "Cast": lambda node: _cast(node, node.attribute("to")),
    "CastLike": lambda node: _cast(node, node.types[1]),
    "LeakyRelu": lambda node: activations.leaky_relu(node.x, node.coefficient("alpha", 0.01)),
    "PRelu": _prelu,
    "ThresholdedRelu": lambda node: (node.x > node.coefficient("alpha", 1)).choose(node.x, 0),
    "Elu": lambda node: activations.elu(node.x, node.coefficient("alpha", 1)),
    "Celu": lambda node: activations.celu(node.x, node.coefficient("alpha", 1)),
    "Selu": _selu,
    "Gelu": _gelu,
    "Swish": lambda node: node.x * (node.x * node.coefficient("alpha", 1)).apply("sigmoid"),
    "HardSigmoid": lambda node: (node.x * node.coefficient("alpha", 0.2) + node.coefficient("beta", 0.5)).clip(0, 1),
    "HardSwish": lambda node: activations.hard_swish(node.x),
    "Softsign": lambda node: activations.softsign(node.x),
    "Mish": lambda node: activations.mish(node.x),
    "Softmax": partial(_softmax, logarithm=False),
    "LogSoftmax": partial(_softmax, logarithm=True),
    "Gemm": _gemm,
    "Conv": _convolve,
    "Einsum": _einsum,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "LpNormalization": _lp_normalization,
    "Dropout": _dropout,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.Scaler": lambda node: (node.x - node.attribute("offset", 0)) * node.attribute("scale", 1),
    "ReduceSum": partial(_reduce, along_last=Tensor.sum),
    "ReduceMin": partial(_reduce, along_last=partial(_pairwise, "min")),
    "ReduceMax": partial(_reduce, along_last=partial(_pairwise, "max")),
    "ReduceProd": partial(_reduce, along_last=partial(_pairwise, "multiply")),
    "ReduceL1": partial(_reduce, along_last=lambda x: x.apply("abs").sum()),
    "ReduceSumSquare": partial(_reduce, along_last=lambda x: (x * x).sum()),
    "ReduceMean": partial(_reduce, along_last=Tensor.mean, rounds=True),
    "ReduceL2": partial(_reduce, along_last=_length, rounds=True),
    "ReduceLogSum": partial(_reduce, along_last=lambda x: x.sum().apply("log"), rounds=True),
    "ReduceLogSumExp": partial(_reduce, along_last=Tensor.log_sum_exp, rounds=True),
    "GlobalAveragePool": lambda node: _flat_from(node.x, 2).mean().reshape(node.x.shape[:2] + (1,) * (node.x.ndim - 2)),
    "CumSum": _cumulative_sum,
    "ArgMax": partial(_arg_extreme, largest=True),
    "ArgMin": partial(_arg_extreme, largest=False),
    "Identity": lambda node: node.x,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye,
    "Trilu": _triangle,
    "Range": _range,
    "Shape": lambda node: node.x.lift(np.array(node.x.shape, int)[node.attribute("start") : node.attribute("end")]),
    "Size": lambda node: node.x.lift(node.x.size),
    "Reshape": _reshape,
    "Flatten": lambda node: _flat_from(node.x, node.attribute("axis", 1)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node: node.x.moved(partial(np.expand_dims, axis=node.constant(1, "axes"))),
    "Transpose": lambda node: node.x.moved(partial(np.transpose, axes=node.attribute("perm"))),
    "Expand": _expand,
    "Tile": _tile,
    "Concat": lambda node: concatenate(node.inputs, node.attribute("axis", 1)),
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda node: node.inputs[0][np.ravel(node.constant(1, "position")).item()],
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda node: _assigned(node, _coordinates(node)),
    "OneHot": _one_hot,
}

_TRUTHS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "IsNaN", "IsInf")
_COUNTS = ("ArgMax", "ArgMin", "Shape", "Size")
_TYPED_LIKE = {"Where": 1, "CastLike": 1, "OneHot": 2}


def result_type(operator: str, types: list[int], attributes: dict[str, Any]) -> int:
    """The type of an operator's elements, which decides whether a later quotient or cast rounds."""
    if operator in _TRUTHS or operator in _COUNTS:
        return int(TensorProto.BOOL if operator in _TRUTHS else TensorProto.INT64)
    if operator in ("Constant", "ConstantOfShape"):
        if "value" in attributes:
            return int(np_dtype_to_tensor_dtype(attributes["value"].dtype))
        return int(TensorProto.INT64 if {"value_int", "value_ints"} & set(attributes) else TensorProto.FLOAT)
    if operator.startswith("ai.onnx.ml."):
        return int(TensorProto.FLOAT)
    return int(attributes.get("to") or attributes.get("dtype") or types[_TYPED_LIKE.get(operator, 0)])
