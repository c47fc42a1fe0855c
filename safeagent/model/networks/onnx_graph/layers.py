"""ONNX's operators for the layers of a network: activations, products and normalizations."""

from collections import Counter
from functools import partial, reduce

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.networks import activations
from safeagent.model.networks.onnx_graph.node import Node, Operator
from safeagent.model.networks.onnx_graph.shapes import flat_from, padded
from safeagent.model.networks.tensors import Tensor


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
    x = padded(x, [0, 0, *before], [0, 0, *after], 0.0)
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


def _layer_normalization(node: Node) -> Tensor:
    node.ignore("stash_type")
    rows = activations.standardized(flat_from(node.x, node.attribute("axis", -1)), node.coefficient("epsilon", 1e-5))
    return rows.reshape(node.x.shape) * node.inputs[1] + (node.given(2) or 0)


def _rms_normalization(node: Node) -> Tensor:
    node.ignore("stash_type")
    rows = flat_from(node.x, node.attribute("axis", -1))
    size = ((rows * rows).mean()[..., None] + node.coefficient("epsilon", 1e-5)).apply("sqrt")
    return (rows / size).reshape(node.x.shape) * node.inputs[1]


def _dropout(node: Node) -> Tensor:
    node.ignore("ratio", "seed")
    if node.constant(2, "training_mode", False) or not node.attribute("is_test", node.opset > 6):
        raise ModelError("it was exported while training")
    return node.x


def _linear_regressor(node: Node) -> Tensor:
    node.require("post_transform", "NONE")
    weights = np.reshape(node.attribute("coefficients"), (node.attribute("targets", 1), -1))
    return node.x.dense(weights, node.attribute("intercepts", 0))


def _gelu(node: Node) -> Tensor:
    return (
        node.x.apply("gelu") if node.require("approximate", "none", "tanh") == "none" else activations.tanh_gelu(node.x)
    )


def _selu(node: Node) -> Tensor:
    alpha, gamma = (1.6732, 1.0507) if node.opset < 6 else (activations.SELU_ALPHA, activations.SELU_SCALE)
    return activations.elu(node.x, node.coefficient("alpha", alpha)) * node.coefficient("gamma", gamma)


def _prelu(node: Node) -> Tensor:
    return activations.leaky_relu(node.x, _by_channel(node, 1)[0] if node.opset < 7 else node.inputs[1])


OPERATORS: dict[str, Operator] = {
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
    "Gemm": _gemm,
    "Conv": _convolve,
    "Einsum": _einsum,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "Dropout": _dropout,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.Scaler": lambda node: (node.x - node.attribute("offset", 0)) * node.attribute("scale", 1),
}
