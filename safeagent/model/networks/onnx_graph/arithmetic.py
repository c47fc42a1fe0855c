"""ONNX's operators that act on each element: arithmetic, comparisons and casts."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from safeagent.model.errors import ModelError
from safeagent.model.networks.onnx_graph.node import FLOATS, INTEGERS, Node, Operator
from safeagent.model.networks.tensors import Tensor


def _pair(node: Node) -> tuple[Tensor, Tensor]:
    """Both operands. Before opset 7, `axis` could say where the second one's axes begin."""
    a, b = node.inputs
    node.ignore("broadcast")
    if (axis := node.attribute("axis")) is not None:
        b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
    return a, b


def truncated(x: Tensor) -> Tensor:
    return (x < 0).choose(x.apply("ceil"), x.apply("floor"))


def _divide(node: Node) -> Tensor:
    a, b = _pair(node)
    if node.types[0] in FLOATS:
        return a / b
    if a.known and b.known and b.array.all():
        return a.lift((a.array - np.fmod(a.array, b.array)) // b.array)
    return truncated(a / b)


def _mod(node: Node) -> Tensor:
    a, b = node.inputs
    toward_zero = node.attribute("fmod", 0)
    if a.known and b.known and b.array.all() and node.types[0] not in FLOATS:
        return a.lift((np.fmod if toward_zero else np.mod)(a.array, b.array))
    return a - b * (truncated(a / b) if toward_zero else (a / b).apply("floor"))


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
    """In exact arithmetic a narrower float is the same number. It gets a unit of its own, which hardware may round."""
    x, source = node.x, node.types[0]
    node.ignore("saturate", "round_mode")  # Only floats of 8 bits heed these.
    if to in FLOATS:
        narrow = {TensorProto.FLOAT: np.float32, TensorProto.FLOAT16: np.float16}.get(to, float)
        if x.known:
            return x.lift(x.array.astype(narrow))
        return x * 1 if source in FLOATS and to not in (source, TensorProto.DOUBLE) else x
    if to in INTEGERS:
        whole = truncated(x) if source in FLOATS else x
        return x.lift(whole.array.astype(np.int64)) if whole.known else whole
    if to == TensorProto.BOOL:
        return ~~x
    raise ModelError(f"the type {TensorProto.DataType.Name(to)} is not supported")


def _is_not_finite(node: Node) -> Tensor:
    """Never true of a computed value: where that would not be finite, it is undefined, and so is this test."""
    node.ignore("detect_negative", "detect_positive")
    if node.x.known and not np.isfinite(node.x.array).all():
        raise ModelError("it tests a constant that is not finite")
    return node.x < node.x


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


OPERATORS: dict[str, Operator] = {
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
}
