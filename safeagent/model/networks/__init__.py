"""Neural networks, from numpy's arrays or an ONNX file, as functions that a formulation can call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import Term
from safeagent.model.networks.layers import Circuit, Evaluation
from safeagent.model.networks.packing import pack, unpack
from safeagent.model.networks.tensors import Recorder

ACTIVATIONS = ("linear", "tanh", "relu", "sigmoid", "elu", "silu", "gelu", "softplus")


class Network:
    """Layers y = activation(weights @ x + bias), with each matrix shaped (outputs, inputs).

    `activation` is one name for the hidden layers, with a linear output, or a name for every layer. A weight stands
    for its exact binary value.
    """

    precision = "float32"  # The coarsest format that it is taken to run in. An ONNX file may show a coarser one.

    def __init__(
        self, weights: Sequence[Any], biases: Sequence[Any] | None = None, activation: str | Sequence[str] = "tanh"
    ) -> None:
        names = [*[activation] * (len(weights) - 1), "linear"] if isinstance(activation, str) else list(activation)
        if not len(weights) == len(names) == len(weights if biases is None else biases) > 0:
            raise ModelError("a network needs one matrix, one bias and one activation for each layer.")
        layers = [_dense(k + 1, weights[k], None if biases is None else biases[k]) for k in range(len(names))]
        recorder = Recorder(layers[0][0].shape[1])
        units = recorder.inputs
        for k, ((matrix, bias), name) in enumerate(zip(layers, names, strict=True), 1):
            if name not in ACTIVATIONS:
                raise ModelError(f"there is no activation {name}. {suggest(str(name), ACTIVATIONS)}")
            if matrix.shape[1] != units.size:
                raise ModelError(
                    f"layer {k} takes {matrix.shape[1]} inputs, and is given {units.size}. "
                    "A matrix is (outputs, inputs)."
                )
            units = units.dense(matrix, bias)
            units = units if name == "linear" else units.apply(name)
        self.circuit = recorder.circuit([units])
        self.circuit.require_within_limits()

    @staticmethod
    def from_circuit(circuit: Circuit) -> Network:
        if not circuit.outputs:
            raise ModelError("the network has no output.")
        circuit.require_within_limits()
        network = object.__new__(Network)
        network.circuit = circuit
        return network

    @staticmethod
    def from_onnx(path: str | Path, outputs: str | Sequence[str] | None = None) -> Network:
        """The network in an ONNX file, for one sample.

        Its inputs are the elements of the file's inputs, in order, and its outputs those of the file's outputs, or of
        the ones named in `outputs`. An output that needs an unsupported operator raises ModelError where it is used.
        """
        with located(str(path)):
            if find_spec("onnx") is None:
                raise ModelError('reading ONNX needs the extra onnx. In safeagent\'s folder: pip install ".[onnx]"')
            from safeagent.model.networks.onnx_graph.file import read_circuit

            names = [outputs] if isinstance(outputs, str) else outputs
            if names is not None and not (isinstance(names, Sequence) and all(isinstance(n, str) for n in names)):
                raise ModelError('outputs: expected the names of the file\'s outputs, as in ["action"].')
            circuit, precision = read_circuit(path, names)
            network = Network.from_circuit(circuit)
            network.precision = precision
            return network

    @staticmethod
    def from_table(table: Mapping[str, Any]) -> Network:
        """The network that `table()` stored."""
        if set(table) != {"inputs", "outputs", "layers"} or not isinstance(table["layers"], str):
            raise ModelError("a stored network has the keys inputs, outputs and layers. Save the formulation again.")
        network = Network.from_circuit(unpack(table["layers"]))
        if (table["inputs"], table["outputs"]) != (network.inputs, network.outputs):
            raise ModelError(f"its layers have inputs = {network.inputs} and outputs = {network.outputs}. Write those.")
        return network

    def table(self) -> dict[str, Any]:
        """The whole network, as a formulation's file holds it."""
        return {"inputs": self.inputs, "outputs": self.outputs, "layers": self._packed}

    @cached_property
    def _packed(self) -> str:
        return pack(self.circuit)

    @property
    def inputs(self) -> int:
        return self.circuit.inputs

    @property
    def outputs(self) -> int:
        return len(self.circuit.outputs)

    @property
    def size(self) -> int:
        """About how many operations one call takes."""
        return self.circuit.weights + self.circuit.units

    def at(self, arguments: Sequence[Term]) -> Evaluation:
        """The network applied to expressions."""
        return Evaluation(self.circuit, arguments)

    def __repr__(self) -> str:
        return f"<Network: {self.inputs} inputs, {self.outputs} outputs, {self.circuit.weights} weights>"


def _dense(number: int, weights: Any, biases: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        matrix = np.array(weights, float, ndmin=2)
        bias = np.zeros(len(matrix)) if biases is None else np.array(biases, float).reshape(-1)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"layer {number} needs arrays of numbers ({error}).") from None
    if matrix.shape[:-1] != bias.shape:
        raise ModelError(
            f"layer {number} has shape {matrix.shape} and {len(bias)} biases. Give it as (outputs, inputs)."
        )
    if not matrix.size:
        raise ModelError("a network needs a matrix of weights, and none may be empty.")
    if not (np.isfinite(matrix).all() and np.isfinite(bias).all()):
        raise ModelError(f"layer {number} has a weight that is not finite.")
    return matrix, bias
