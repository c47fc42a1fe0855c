"""One use of an ONNX operator: its inputs, its attributes, and the type of its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from safeagent.model.errors import ModelError
from safeagent.model.networks.tensors import Recorder, Tensor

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


Operator = Callable[[Node], Any]  # It gives a tensor, a list of several outputs, or a tuple for one that is a sequence.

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
