"""Dense neural networks, from numpy weights or ONNX, as definitions of a formulation.

A weight stands for its exact binary value, so the proof is about the very network that was trained, evaluated in
exact arithmetic. Each neuron becomes one row of an affine layer in the graph; sympy never sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.storage import read_bytes

ACTIVATIONS = {"linear": "{}", "tanh": "tanh({})", "relu": "relu({})", "sigmoid": "sigmoid({})"}
MAX_WEIGHTS = 250_000
MAX_WIDTH = 2_000


@dataclass(frozen=True, eq=False)
class Layer:
    weights: np.ndarray  # (outputs, inputs)
    bias: np.ndarray
    activation: str


class Network:
    """Layers y = activation(weights @ x + bias), with each matrix shaped (outputs, inputs).

    `activation` is one name for the hidden layers, with a linear output, or a name for every layer.
    """

    def __init__(
        self, weights: Sequence[Any], biases: Sequence[Any] | None = None, activation: str | Sequence[str] = "tanh"
    ) -> None:
        names = [*[activation] * (len(weights) - 1), "linear"] if isinstance(activation, str) else list(activation)
        if not len(weights) == len(names) == len(weights if biases is None else biases) or not len(weights):
            raise ModelError("a network needs one matrix, one bias and one activation for each layer.")
        self.layers: list[Layer] = []
        for k, name in enumerate(names):
            matrix = np.atleast_2d(np.asarray(weights[k], float))
            bias = np.zeros(len(matrix)) if biases is None else np.asarray(biases[k], float).reshape(-1)
            expected = len(self.layers[-1].bias) if k else matrix.shape[1]
            if matrix.shape != (len(bias), expected):
                raise ModelError(
                    f"layer {k + 1} has shape {matrix.shape}, and needs (outputs, inputs) = {(len(bias), expected)}."
                )
            if not (np.isfinite(matrix).all() and np.isfinite(bias).all()):
                raise ModelError(f"layer {k + 1} has a weight that is not finite.")
            if name not in ACTIVATIONS:
                raise ModelError(f"there is no activation {name}. {suggest(name, ACTIVATIONS)}")
            self.layers.append(Layer(matrix, bias, name))
        sizes = [layer.weights.shape for layer in self.layers]
        if sum(m * n for m, n in sizes) > MAX_WEIGHTS or max(map(max, sizes)) > MAX_WIDTH:
            raise ModelError(f"the limits of a network are {MAX_WEIGHTS} weights and {MAX_WIDTH} units in a layer.")

    def definitions(self, name: str) -> dict[str, str]:
        """Entries for [define]: `name(inputs)` for one output, or `name_1(inputs)`, `name_2(inputs)`, ..."""
        inputs = [f"x{k}" for k in range(self.layers[0].weights.shape[1])]
        call, units, found = f"({', '.join(inputs)})", inputs, {}
        for depth, layer in enumerate(self.layers, 1):
            prefix = f"{name}_" if depth == len(self.layers) else f"_{name}_{depth}_"
            heads = [f"{prefix}{k + 1}{call}" for k in range(len(layer.bias))]
            heads = [f"{name}{call}"] if depth == len(self.layers) and len(heads) == 1 else heads
            for head, row, bias in zip(heads, layer.weights.tolist(), layer.bias.tolist(), strict=True):
                terms = [f"{Decimal(weight)} * {unit}" for weight, unit in zip(row, units, strict=True) if weight]
                found[head] = ACTIVATIONS[layer.activation].format(
                    " + ".join([*terms, str(Decimal(bias))]).replace("+ -", "- ")
                )
            units = heads
        return found

    @staticmethod
    def from_onnx(path: str | Path) -> Network:
        """Read a chain of Gemm, MatMul, Add, Tanh, Relu and Sigmoid nodes. Weights in other files are refused."""
        with located(str(path)):
            try:
                import onnx
                from google.protobuf.message import DecodeError
            except ImportError:
                raise ModelError("reading ONNX needs an extra: pip install 'safeagent[onnx]'.") from None
            try:
                graph = onnx.load_model_from_string(read_bytes(path, 50_000_000)).graph
            except DecodeError:
                raise ModelError("this is not an ONNX file.") from None
            if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in graph.initializer):
                raise ModelError("its weights are in another file. Export it with external_data=False.")
            tensors = {tensor.name: onnx.numpy_helper.to_array(tensor).astype(float) for tensor in graph.initializer}
            nodes = [(n, {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute}) for n in graph.node]
            return _chain(
                nodes, tensors, [x.name for x in graph.input if x.name not in tensors], [y.name for y in graph.output]
            )


def _chain(
    nodes: list[tuple[Any, dict[str, Any]]], tensors: dict[str, np.ndarray], inputs: list[str], outputs: list[str]
) -> Network:
    layers: list[list[Any]] = []
    current = inputs
    for node, settings in nodes:
        kind, flowing = node.op_type, [name for name in node.input if name and name not in tensors]
        fixed, open_ = (
            [tensors[name] for name in node.input if name in tensors],
            bool(layers) and layers[-1][2] == "linear",
        )
        if flowing != current or len(current) != 1 or node.domain not in ("", "ai.onnx"):
            raise ModelError(f"the node {kind} is not part of one chain of dense layers, from one input.")
        plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
        if kind in ("Gemm", "MatMul") and plain and node.input[0] == current[0] and fixed and fixed[0].ndim == 2:
            matrix = fixed[0] if settings.get("transB") else fixed[0].T
            layers.append([matrix, fixed[1] if len(fixed) > 1 else None, "linear"])
        elif kind == "Add" and open_ and layers[-1][1] is None and fixed:
            layers[-1][1] = fixed[0]
        elif kind in ("Tanh", "Relu", "Sigmoid") and open_:
            layers[-1][2] = kind.lower()
        elif kind != "Identity" and not (kind == "Flatten" and settings.get("axis", 1) == 1):
            raise ModelError(
                f"this use of {kind} is not supported. Use Gemm or MatMul and Add, then Tanh, Relu or Sigmoid."
            )
        current = list(node.output)
    if current != outputs or any(
        b is not None and b.size not in (1, b.shape[-1] if b.ndim else 1) for _, b, _ in layers
    ):
        raise ModelError("the chain of layers must end in the one output, and each bias must be a row.")
    biases = [
        np.zeros(len(w)) if b is None else b.reshape(-1) if b.size > 1 else np.full(len(w), b.item())
        for w, b, _ in layers
    ]
    return Network([layer[0] for layer in layers], biases, [layer[2] for layer in layers])
