"""Dense neural networks, from numpy weights or ONNX, as definitions of a formulation.

A weight stands for its exact binary value, so the proof is about the very network that was trained, evaluated in
exact arithmetic. Each neuron becomes one row of an affine layer in the graph; sympy never sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError, located, suggest

ACTIVATIONS = ("linear", "tanh", "relu", "sigmoid")
MAX_WEIGHTS = 250_000
MAX_WIDTH = 2_000
MAX_UNITS = 30_000


@dataclass(frozen=True, eq=False)
class Dense:
    weights: np.ndarray  # (outputs, inputs)
    bias: np.ndarray
    activation: str = "linear"

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return self.weights, self.bias

    def texts(self, units: list[str]) -> list[str]:
        rows = []
        for row, bias in zip(self.weights.tolist(), self.bias.tolist(), strict=True):
            terms = [f"{Decimal(weight)!s} * {unit}" for weight, unit in zip(row, units, strict=True) if weight]
            rows.append(" + ".join([*terms, str(Decimal(bias))]).replace("+ -", "- "))
        return rows if self.activation == "linear" else [f"{self.activation}({row})" for row in rows]


@dataclass(frozen=True, eq=False)
class Elementwise:
    """`form` applied to each unit {x}, with {0}, {1}, ... from `constants`: each one number, or one for each unit."""

    form: str
    constants: tuple[np.ndarray, ...] = ()

    @property
    def width(self) -> int | None:
        return next((row.size for row in self.constants if row.size != 1), None)

    def texts(self, units: list[str]) -> list[str]:
        rows = [map(Decimal, np.broadcast_to(row, len(units)).tolist()) for row in self.constants]
        return [self.form.format(*numbers, x=unit) for unit, *numbers in zip(units, *rows, strict=True)]


Layer = Dense | Elementwise


class Network:
    """Layers y = activation(weights @ x + bias), with each matrix shaped (outputs, inputs).

    `activation` is one name for the hidden layers, with a linear output, or a name for every layer.
    """

    def __init__(
        self, weights: Sequence[Any], biases: Sequence[Any] | None = None, activation: str | Sequence[str] = "tanh"
    ) -> None:
        names = [*[activation] * (len(weights) - 1), "linear"] if isinstance(activation, str) else list(activation)
        if not len(weights) == len(names) == len(weights if biases is None else biases):
            raise ModelError("a network needs one matrix, one bias and one activation for each layer.")
        layers: list[Layer] = []
        for k, name in enumerate(names):
            try:
                matrix = np.array(weights[k], float, ndmin=2)
                bias = np.zeros(len(matrix)) if biases is None else np.array(biases[k], float).reshape(-1)
            except (TypeError, ValueError, RuntimeError) as error:
                raise ModelError(f"layer {k + 1} needs arrays of numbers ({error}).") from None
            if matrix.shape[:-1] != bias.shape:
                raise ModelError(
                    f"layer {k + 1} has shape {matrix.shape} and {len(bias)} biases. Give it as (outputs, inputs)."
                )
            if name not in ACTIVATIONS:
                raise ModelError(f"there is no activation {name}. {suggest(str(name), ACTIVATIONS)}")
            layers.append(Dense(matrix, bias, name))
        self._take(layers)

    def _take(self, layers: list[Layer]) -> None:
        dense = [layer.weights for layer in layers if isinstance(layer, Dense)]
        if not dense or not all(matrix.size for matrix in dense):
            raise ModelError("a network needs a matrix of weights, and none may be empty.")
        self.layers, self.inputs = layers, dense[0].shape[1]
        widths = [self.inputs]
        for k, layer in enumerate(layers, 1):
            if layer.width not in (None, widths[-1]):
                raise ModelError(
                    f"layer {k} takes {layer.width} inputs, and is given {widths[-1]}. A matrix is (outputs, inputs)."
                )
            if not all(np.isfinite(array).all() for array in layer.constants):
                raise ModelError(f"layer {k} has a weight that is not finite.")
            widths.append(len(layer.weights) if isinstance(layer, Dense) else widths[-1])
        if sum(matrix.size for matrix in dense) > MAX_WEIGHTS or max(widths) > MAX_WIDTH or sum(widths) > MAX_UNITS:
            raise ModelError(
                f"the limits of a network are {MAX_WEIGHTS} weights, {MAX_UNITS} units, and {MAX_WIDTH} in a layer."
            )

    def definitions(self, name: str) -> dict[str, str]:
        """Entries for [define]: `name(inputs)` for one output, or `name_1(inputs)`, `name_2(inputs)`, ..."""
        found: dict[str, str] = {}
        units = [f"x{k}" for k in range(self.inputs)]
        call = f"({', '.join(units)})"
        for depth, layer in enumerate(self.layers, 1):
            texts, last = layer.texts(units), depth == len(self.layers)
            prefix = f"{name}_" if last else f"_{name}_{depth}_"
            units = [name + call] if last and len(texts) == 1 else [f"{prefix}{k + 1}{call}" for k in range(len(texts))]
            found.update(zip(units, texts, strict=True))
        return found

    @staticmethod
    def from_onnx(path: str | Path) -> Network:
        """Read one chain of dense layers, activations, and arithmetic with constants. Any other graph is refused."""
        with located(str(path)):
            if find_spec("onnx") is None:
                raise ModelError('reading ONNX needs the extra onnx. In safeagent\'s folder: pip install ".[onnx]"')
            from safeagent.model.onnx_file import read_layers

            network = object.__new__(Network)
            network._take(read_layers(path))
            return network
