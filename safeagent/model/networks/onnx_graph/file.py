"""An ONNX graph as a network. An output that needs anything unsupported is refused by name, never approximated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from safeagent.budget import consult
from safeagent.model.errors import ModelError, suggest
from safeagent.model.networks.layers import Circuit
from safeagent.model.networks.onnx_graph import arithmetic, layers, reductions, shapes
from safeagent.model.networks.onnx_graph.node import FLOATS, INTEGERS, Node, result_type
from safeagent.model.networks.packing import pack
from safeagent.model.networks.tensors import Recorder, Tensor, require_small
from safeagent.model.storage import read_bytes

OPERATORS = arithmetic.OPERATORS | layers.OPERATORS | reductions.OPERATORS | shapes.OPERATORS
MAX_BYTES = 50_000_000
NEWEST_OPSET = 29  # A later one may give an operator another meaning.
_ROWS_COMPARED = 64
_COARSE = {onnx.TensorProto.BFLOAT16: "bfloat16", onnx.TensorProto.FLOAT16: "float16"}
_STANDARD = ("", "ai.onnx")
_WITHOUT_EFFECT = ("consumed_inputs",)  # The first opsets' hint for reusing memory.
_DAMAGE = (DecodeError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)

Shape = tuple[int, ...]


class Value(NamedTuple):
    tensor: Tensor
    type: int  # Of its elements.


class Unread(NamedTuple):
    """A value that could not be read. That is an error only once an output in use depends on it."""

    reason: str


def read_circuit(path: str | Path, outputs: Sequence[str] | None) -> tuple[Circuit, str]:
    """The network, and the formats of floats that it computes in, if coarser than float32."""
    data = read_bytes(path, MAX_BYTES)
    try:
        model = onnx.load_model_from_string(data)
        with np.errstate(all="ignore"):
            file = _File(model, Path(path).parent, outputs)
            circuit = file.circuit()
            return circuit, " and ".join(name for kind, name in _COARSE.items() if kind in file.types) or "float32"
    except ModelError:
        raise
    except (*_DAMAGE, onnx.checker.ValidationError) as error:
        raise ModelError(f"this is not an ONNX file, or it is damaged ({str(error)[:200]}). Export it again.") from None


class _File:
    def __init__(self, model: Any, folder: Path, outputs: Sequence[str] | None) -> None:
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)
        if not self.opset or not model.graph.output:
            raise ModelError("this is not an ONNX model, or it has no output. Export it again.")
        if self.opset > NEWEST_OPSET:
            raise ModelError(f"it has opset {self.opset}. Export it with opset {NEWEST_OPSET} or an earlier one.")
        self.graph = (onnx.inliner.inline_local_functions(model) if model.functions else model).graph
        self.folder = folder
        weights = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [value for value in self.graph.input if value.name not in weights]
        self.types = {value.type.tensor_type.elem_type for value in self.inputs}  # And of all that is computed.
        declared = {value.name: value for value in self.graph.output}
        for name in outputs or ():
            if name not in declared:
                raise ModelError(f"it has no output {name}. {suggest(name, declared)}")
        self.outputs = [declared[name] for name in outputs] if outputs else list(self.graph.output)
        for value in self.inputs:
            if value.type.tensor_type.elem_type not in (*FLOATS, *INTEGERS, onnx.TensorProto.BOOL):
                raise ModelError(f"its input {value.name} must be a tensor of floating-point or whole numbers.")
        if not self.inputs:
            raise ModelError("it has no input.")

    def circuit(self) -> Circuit:
        """The network for one sample."""
        shapes = [self._input_shape(value) for value in self.inputs]
        batch = shapes[0][0] if all(len(shape) > 1 and shape[0] == shapes[0][0] for shape in shapes) else 1
        # A large batch may be beyond the limits, and a graph with the size written into it takes no smaller one.
        for rows in sorted({min(batch, _ROWS_COMPARED), batch} - {1}):
            if sample := self._one_row([(rows, *shape[1:]) for shape in shapes]):
                return sample
        recorder, results = self._run(shapes)
        return recorder.circuit(self._parts(results))

    def _one_row(self, shapes: list[Shape]) -> Circuit | None:
        """The first row's network, if the rows are samples, as they are after an export with a batch as the example.

        They are if each row of the outputs reads only its own inputs, and all do so alike.
        """
        (recorder, results), rows = self._run(shapes), shapes[0][0]
        if {result.tensor.shape[:1] for result in results if isinstance(result, Value)} != {(rows,)}:
            return None
        row_of_input = np.concatenate([np.repeat(np.arange(rows), math.prod(shape[1:])) for shape in shapes])
        compared = sorted({*range(min(rows, _ROWS_COMPARED)), rows - 1})
        samples = (recorder.circuit(self._parts(results, row)).of_only(row_of_input == row) for row in compared)
        if (first := next(samples)) is None:
            return None
        packed = pack(first)
        return first if all(sample and pack(sample) == packed for sample in samples) else None

    def _parts(self, results: list[Value | Unread], row: int | None = None) -> list[Tensor | str]:
        """The outputs, or one row of each. One that is unread gives its reason, once for each of its elements."""
        parts: list[Tensor | str] = []
        for declared, result in zip(self.outputs, results, strict=True):
            if isinstance(result, Value):
                parts.append(result.tensor if row is None else result.tensor[row])
                continue
            shape = _declared_shape(declared)
            require_small(shape or ())
            count = math.prod((shape or ())[row is not None :])
            parts += [f"the output {declared.name} cannot be read: {result.reason}"] * count
            if shape is None:  # Those that follow could not be numbered.
                break
        if all(isinstance(part, str) for part in parts):
            others = [out.name for out, result in zip(self.outputs, results, strict=True) if isinstance(result, Value)]
            raise ModelError(f"{parts[0]}{f' To read the others, give outputs = {others}.' if others else ''}")
        return parts

    def _input_shape(self, value: Any) -> Shape:
        """An input that declares no length is one row, as long as the first matrix takes."""
        declared, axes = _declared_shape(value), value.type.tensor_type.shape.dim
        if declared is not None and (not axes or any(axis.dim_value > 0 for axis in axes)):
            return declared
        matrices = {tensor.name: tensor.dims for tensor in self.graph.initializer if len(tensor.dims) == 2}
        for node in self.graph.node:
            if node.op_type in ("Gemm", "MatMul") and node.input[1] in matrices and len(self.inputs) == 1:
                transposed = any(setting.name == "transB" and setting.i for setting in node.attribute)
                return (1, matrices[node.input[1]][transposed])
        if declared is None:
            raise ModelError(f"its input {value.name} has no shape. Export it with one.")
        return declared

    def _run(self, shapes: list[Shape]) -> tuple[Recorder, list[Value | Unread]]:
        sizes = [math.prod(shape) for shape in shapes]
        recorder = Recorder(sum(sizes))
        values: dict[str, Value | Unread] = {}
        for value, shape, size, end in zip(self.inputs, shapes, sizes, np.cumsum(sizes), strict=True):
            values[value.name] = Value(
                recorder.inputs[end - size : end].reshape(shape), value.type.tensor_type.elem_type
            )
        _Interpreter(recorder, self.opset, self.folder, self.types).run(self.graph, values)
        return recorder, [values[output.name] for output in self.outputs]


def _declared_shape(value: Any) -> Shape | None:
    """An axis of any length counts samples, and is given one. None if that leaves the size unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    lengths = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
    if any(length > 0 for length in lengths) or len(lengths) <= 1:
        return tuple(max(length, 1) for length in lengths)
    return None


class _Interpreter:
    def __init__(self, recorder: Recorder, opset: int, folder: Path, types: set[int]) -> None:
        self.recorder, self.opset, self.folder, self.types = recorder, opset, folder, types
        self.softmax_input: dict[Tensor, tuple[Tensor, int]] = {}

    def run(self, graph: Any, values: dict[str, Value | Unread]) -> None:
        """Add to `values` all that `graph` holds and computes."""
        for tensor in graph.initializer:
            try:
                values[tensor.name] = Value(self.recorder.constant(self._array(tensor)), tensor.data_type)
            except ModelError as error:
                values[tensor.name] = Unread(str(error))
        for node in graph.node:
            consult()
            operator = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            given = [values[name] if name else None for name in node.input]
            results: list[Value | Unread] = []
            rest = next((value for value in given if isinstance(value, Unread)), None)
            if rest is None and operator not in OPERATORS and operator != "If":
                rest = Unread(f"the operator {operator} is not supported. Export the network without it.")
            if rest is None:
                try:
                    results = self._branch(node, values) if operator == "If" else self._apply(operator, node, given)
                    rest = Unread(f"only the first output of {operator} is supported.")
                except _DAMAGE as error:
                    rest = Unread(f"this use of {operator} is not supported: {str(error)[:200].rstrip('.')}.")
            values.update({name: results[k] if k < len(results) else rest for k, name in enumerate(node.output)})

    def _array(self, tensor: Any) -> np.ndarray:
        """torch keeps weights in a second file. onnx refuses one that is outside the folder."""
        require_small(tensor.dims)
        try:
            return np.asarray(onnx.numpy_helper.to_array(tensor, str(self.folder)))
        except (onnx.checker.ValidationError, OSError) as error:
            raise ModelError(f"cannot read its weights ({error}). Keep its .data file beside it.") from None

    def _apply(self, operator: str, node: Any, given: list[Any]) -> list[Value | Unread]:
        attributes = {
            setting.name: self._array(setting.t) if setting.HasField("t") else onnx.helper.get_attribute_value(setting)
            for setting in node.attribute
            if setting.name not in _WITHOUT_EFFECT
        }
        tensors, types = [value and value.tensor for value in given], [value and value.type for value in given]
        outputs = sum(map(bool, node.output))
        use = Node(self.recorder, self.opset, tensors, types, dict(attributes), outputs, self.softmax_input)
        result = OPERATORS[operator](use)
        if use.attributes:
            raise ModelError(f"it has the attribute {', '.join(use.attributes)}")
        element = result_type(operator, types, attributes)
        if element not in (*FLOATS, *INTEGERS, onnx.TensorProto.BOOL):
            raise ModelError(f"it computes in {onnx.TensorProto.DataType.Name(element)}. Export without quantisation")
        self.types.add(element)
        return [Value(tensor, element) for tensor in (result if isinstance(result, list) else [result])]

    def _branch(self, node: Any, values: dict[str, Any]) -> list[Value | Unread]:
        """If. Exporters use it to test shapes, and scripted models to switch between laws."""
        test: Tensor = values[node.input[0]].tensor.reshape([])
        graphs = {setting.name: setting.g for setting in node.attribute}
        sides = []
        for name in ("then_branch", "else_branch"):
            inner = dict(values)
            self.run(graphs[name], inner)
            sides.append([inner[output.name] for output in graphs[name].output])
        if test.known:
            return sides[0 if test.array else 1]
        results: list[Value | Unread] = []
        for then, otherwise in zip(*sides, strict=True):
            if isinstance(then, Unread) or isinstance(otherwise, Unread):
                results.append(then if isinstance(then, Unread) else otherwise)
            elif then.tensor.shape != otherwise.tensor.shape:
                raise ModelError("its branches have different shapes")
            else:
                results.append(Value(test.choose(then.tensor, otherwise.tensor), then.type))
        return results
