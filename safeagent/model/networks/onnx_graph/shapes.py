"""ONNX's operators that make constants, or only move elements about."""

import math
from functools import partial
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.networks.onnx_graph.arithmetic import truncated
from safeagent.model.networks.onnx_graph.node import FLOATS, Node, Operator
from safeagent.model.networks.tensors import Tensor, concatenate, require_small


def flat_from(x: Tensor, axis: int) -> Tensor:
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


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


def padded(x: Tensor, before: Any, after: Any, value: Any) -> Tensor:
    if min([*before, *after]) < 0:
        raise ModelError("negative padding is not supported")
    widths = list(zip(before, after, strict=True))
    require_small([size + sum(width) for size, width in zip(x.shape, widths, strict=True)])
    return x.moved(lambda a, fill: np.pad(a, widths, constant_values=fill.item()), value)


def _pad(node: Node) -> Tensor:
    node.require("mode", "constant")
    widths = np.zeros((2, node.x.ndim), int)
    widths[:, node.constant(3, "axes", slice(None))] = np.reshape(node.constant(1, "pads"), (2, -1))
    return padded(node.x, widths[0], widths[1], node.given(2) or node.attribute("value", 0))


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
    index = (truncated(node.x) if node.types[0] in FLOATS else node.x)[..., None]
    hits = index.equals(np.arange(depth)) | index.equals(np.arange(-depth, 0))
    return hits.choose(node.inputs[2][1], node.inputs[2][0]).moved(lambda a: np.moveaxis(a, -1, axis))


OPERATORS: dict[str, Operator] = {
    "Identity": lambda node: node.x,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye,
    "Trilu": _triangle,
    "Range": _range,
    "Shape": lambda node: node.x.lift(np.array(node.x.shape, int)[node.attribute("start") : node.attribute("end")]),
    "Size": lambda node: node.x.lift(node.x.size),
    "Reshape": _reshape,
    "Flatten": lambda node: flat_from(node.x, node.attribute("axis", 1)),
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
