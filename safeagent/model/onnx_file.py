"""An ONNX graph as a chain of layers. Whatever is not such a chain is refused, never approximated."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.shape_inference import InferenceError, infer_shapes

from safeagent.model.errors import ModelError
from safeagent.model.networks import MAX_WEIGHTS, Dense, Elementwise, Layer
from safeagent.model.storage import read_bytes

MAX_BYTES = 50_000_000
_OLDEST_OPSET = 7  # Before it, broadcasting was not numpy's.
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_ACTIVATIONS = {"Tanh": "tanh({x})", "Relu": "relu({x})", "Sigmoid": "sigmoid({x})", "Neg": "-{x}"}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_SUPPORTED = ("Gemm", "MatMul", *_ARITHMETIC, *_ACTIVATIONS, "LeakyRelu", "Clip")
_DAMAGE = (DecodeError, InferenceError, ValueError, TypeError, LookupError, AttributeError, RuntimeError)


def read_layers(path: str | Path) -> list[Layer]:
    data = read_bytes(path, MAX_BYTES)
    try:
        return _chain(_graph(onnx.load_model_from_string(data), Path(path).parent))
    except ModelError:
        raise
    except (onnx.checker.ValidationError, OSError) as error:
        raise ModelError(f"cannot read its weights ({error}). Keep its .data file beside it.") from None
    except _DAMAGE as error:
        raise ModelError(f"this is not an ONNX file, or it is damaged ({str(error)[:200]}). Export it again.") from None


def _graph(model: Any, folder: Path) -> Any:
    """The graph with its weights, which torch keeps in a second file, and the shape of each value."""
    if max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0) < _OLDEST_OPSET:
        raise ModelError(f"this is not an ONNX model of opset {_OLDEST_OPSET} or later. Export it again.")
    if sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > 2 * MAX_WEIGHTS:
        raise ModelError(f"the limit of a network is {MAX_WEIGHTS} weights.")
    onnx.load_external_data_for_model(model, str(folder))  # It refuses a location outside the folder.
    return infer_shapes(model).graph


def _chain(graph: Any) -> list[Layer]:
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    current = [value.name for value in graph.input if value.name not in tensors]
    layers: list[Layer] = []
    reshaped = False
    for node in graph.node:
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        settings = {setting.name: onnx.helper.get_attribute_value(setting) for setting in node.attribute}
        given = [tensors.get(name) for name in node.input]
        flowing = [name for name in node.input if name and name not in tensors]
        if not flowing:
            tensors[node.output[0]] = _constant(kind, settings, given)
            continue
        if flowing != current or len(current) != 1:
            raise ModelError(f"the node {kind} is not part of one chain of dense layers, from one input.")
        if kind in _RESHAPES and node.input[0] == current[0]:
            reshaped = True
        elif kind != "Identity" and not (kind == "Cast" and settings["to"] in _FLOATS):
            added = _layers(kind, settings, given, node.input[0] == current[0])
            # A layer acts along the last axis. That is the axis of the units only if it is as long as they are many.
            last = shapes[current[0]][-1].dim_value if shapes.get(current[0]) else 0
            if added[0].width is not None and last != added[0].width and (last or reshaped):
                raise ModelError(f"the input of {kind} must be one row of {added[0].width} numbers for each sample.")
            layers += added
        current = list(node.output)
    if current != [value.name for value in graph.output]:
        raise ModelError("the chain of layers must end in the one output. Export that part of the model alone.")
    return layers


def _constant(kind: str, settings: dict[str, Any], given: list[Any]) -> np.ndarray:
    if kind == "Constant" and "value" in settings:
        return np.asarray(onnx.numpy_helper.to_array(settings["value"]))
    if kind == "Identity":  # torch writes equal tensors once.
        return np.asarray(given[0])
    if kind == "Transpose":
        return np.transpose(given[0], settings.get("perm"))
    raise ModelError(f"{kind} of constants is not supported. Export it with constant folding.")


def _layers(kind: str, settings: dict[str, Any], given: list[Any], first: bool) -> list[Layer]:
    """What one node does. `given` has its constant inputs in their places, and `first` says where the other is."""
    if kind in ("Gemm", "MatMul") and first and given[1].ndim == 2 and not settings.get("transA"):
        matrix = _numbers(given[1] if settings.get("transB") else given[1].T)
        bias = _row(given[2] if len(given) > 2 and given[2] is not None else 0.0)
        alpha, beta = settings.get("alpha", 1.0), settings.get("beta", 1.0)
        if alpha == beta == 1:
            return [Dense(matrix, np.broadcast_to(bias, len(matrix)))]
        scaled = Elementwise("{0} * {x} + {1} * {2}", (_row(alpha), _row(beta), bias))
        return [Dense(matrix, np.zeros(len(matrix))), scaled]
    if kind in _ACTIVATIONS:
        return [Elementwise(_ACTIVATIONS[kind])]
    if kind in _ARITHMETIC:
        left, right = ("{x}", "{0}") if first else ("{0}", "{x}")
        return [Elementwise(f"{left} {_ARITHMETIC[kind]} {right}", (_row(given[int(first)]),))]
    if kind == "LeakyRelu" and (slope := settings.get("alpha", np.float32(0.01))) <= 1:
        return [Elementwise("max({x}, {0} * {x})", (_row(slope),))]
    if kind == "Clip" and first:
        low, high = [*given, None, None][1:3] if len(given) > 1 else (settings.get("min"), settings.get("max"))
        ends = [("max({x}, {0})", low), ("min({x}, {0})", high)]
        return [Elementwise(form, (_row(end),)) for form, end in ends if end is not None] or [Elementwise("{x}")]
    raise ModelError(f"this use of {kind} is not supported. Use a chain of {', '.join(_SUPPORTED)}.")


def _numbers(tensor: Any) -> np.ndarray:
    """Doubles hold every narrower float exactly. Whole numbers would have ONNX round its quotients."""
    if np.asarray(tensor).dtype.kind not in "fV":
        raise ModelError("its weights must be floating-point numbers. Export it without quantisation.")
    with np.errstate(invalid="ignore"):
        return np.asarray(tensor).astype(float)


def _row(tensor: Any) -> np.ndarray:
    if math.prod(np.shape(tensor)[:-1]) != 1:
        raise ModelError(f"a bias or a scale has the shape {np.shape(tensor)}, and must be a number or a row.")
    return _numbers(tensor).reshape(-1)
