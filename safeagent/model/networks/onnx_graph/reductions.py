"""ONNX's operators that combine the elements along an axis."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from safeagent.model.networks.onnx_graph.node import Node, Operator
from safeagent.model.networks.onnx_graph.shapes import flat_from
from safeagent.model.networks.tensors import Tensor, require_small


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


def _softmax(node: Node, logarithm: bool) -> Tensor:
    x = node.x
    axis = node.attribute("axis", 1 if node.opset < 13 else -1) % x.ndim
    rows = flat_from(x, axis) if node.opset < 13 else x.swapped(axis, -1)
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


OPERATORS: dict[str, Operator] = {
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
    "GlobalAveragePool": lambda node: flat_from(node.x, 2).mean().reshape(node.x.shape[:2] + (1,) * (node.x.ndim - 2)),
    "LpNormalization": _lp_normalization,
    "CumSum": _cumulative_sum,
    "ArgMax": partial(_arg_extreme, largest=True),
    "ArgMin": partial(_arg_extreme, largest=False),
    "Softmax": partial(_softmax, logarithm=False),
    "LogSoftmax": partial(_softmax, logarithm=True),
}
