"""A small tanh network in floating point, and Levenberg and Marquardt's method for its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg

from safeagent import budget
from safeagent.model.networks import Network
from safeagent.prove.synthesis.learned import schedule


@dataclass(frozen=True, eq=False)
class Perceptron:
    """`weights` holds each layer in turn, as a matrix (inputs + 1, outputs) whose last row is the bias."""

    widths: tuple[int, ...]  # From the inputs to the one output.
    weights: np.ndarray
    damping: float = schedule.FIRST_DAMPING  # Of the next step in training.

    @staticmethod
    def random(inputs: int, hidden: tuple[int, ...], rng: np.random.Generator) -> "Perceptron":
        widths = (inputs, *hidden, 1)
        layers = [rng.normal(0, (m + 1) ** -0.5, (m + 1) * n) for m, n in pairwise(widths)]
        return Perceptron(widths, np.concatenate(layers))

    @cached_property
    def layers(self) -> list[np.ndarray]:
        shapes = [(m + 1, n) for m, n in pairwise(self.widths)]
        parts = np.split(self.weights, np.cumsum([m * n for m, n in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _units(self, inputs: np.ndarray) -> list[np.ndarray]:
        """What each layer reads."""
        units = [inputs]
        for layer in self.layers[:-1]:
            units.append(np.tanh(units[-1] @ layer[:-1] + layer[-1]))
        return units

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self._units(inputs)[-1] @ self.layers[-1][:-1, 0] + self.layers[-1][-1, 0]

    def jacobian(self, inputs: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """(points, weights): the derivative of the output at each point, times its factor."""
        slopes, blocks = factors[:, None], []
        for layer, units in zip(self.layers[::-1], self._units(inputs)[::-1], strict=True):
            blocks += [slopes, np.einsum("pi,po->pio", units, slopes).reshape(len(inputs), layer[:-1].size)]
            slopes = slopes @ layer[:-1].T * (1 - units**2)
        return np.hstack(blocks[::-1])

    def as_network(self, origin: np.ndarray, axes: np.ndarray) -> Network:
        """The function x -> self((x - origin) @ axes), with weights of single precision."""
        first, *others = self.layers
        matrix = axes @ first[:-1]
        layers = [layer.astype(np.float32) for layer in (np.vstack([matrix, first[-1] - origin @ matrix]), *others)]
        return Network([layer[:-1].T for layer in layers], [layer[-1] for layer in layers])


class Residuals(NamedTuple):
    """Each depends on the network's value `here`, and perhaps `there`, with these derivatives."""

    values: np.ndarray
    here: np.ndarray
    by_here: np.ndarray
    there: np.ndarray
    by_there: np.ndarray

    @staticmethod
    def at(inputs: np.ndarray, values: np.ndarray, slopes: np.ndarray | float) -> "Residuals":
        return Residuals(values, inputs, np.broadcast_to(slopes, values.shape), inputs, np.zeros(len(inputs)))

    def mapped(self, values: np.ndarray, slopes: np.ndarray) -> "Residuals":
        """A function of these, given its values and derivatives."""
        return Residuals(values, self.here, slopes * self.by_here, self.there, slopes * self.by_there)


def _loss(V: Perceptron, parts: list[Residuals]) -> float:
    return float(sum(part.values @ part.values for part in parts) + schedule.WEIGHT_DECAY * V.weights @ V.weights)


def _normal_equations(V: Perceptron, parts: list[Residuals]) -> tuple[np.ndarray, np.ndarray]:
    hessian, gradient = schedule.WEIGHT_DECAY * np.eye(len(V.weights)), schedule.WEIGHT_DECAY * V.weights
    least = schedule.NEGLIGIBLE * np.sqrt(np.mean(np.concatenate([part.values for part in parts]) ** 2))
    for part in parts:
        rows = np.flatnonzero(abs(part.values) > least)
        J, both = V.jacobian(part.here[rows], part.by_here[rows]), part.by_there[rows] != 0
        J[both] += V.jacobian(part.there[rows[both]], part.by_there[rows[both]])
        hessian, gradient = hessian + J.T @ J, gradient + part.values[rows] @ J
    return hessian, gradient


def least_squares(V: Perceptron, residuals: Callable[[Perceptron], list[Residuals]], steps: int) -> Perceptron:
    """`V` after that many steps. Unlike scipy's solvers, this skips the many rows at which a hinge is zero."""
    parts, damping = residuals(V), V.damping
    for _ in range(steps):
        budget.consult()
        hessian, gradient = _normal_equations(V, parts)
        floor = np.finfo(float).eps * hessian.trace()  # Keeps the matrix positive definite under rounding.
        for _ in range(schedule.MOST_DAMPINGS):
            factor = linalg.cho_factor(hessian + (damping + floor) * np.eye(len(hessian)))
            trial = replace(V, weights=V.weights - linalg.cho_solve(factor, gradient), damping=damping / 3)
            if _loss(trial, tried := residuals(trial)) < _loss(V, parts):
                V, parts, damping = trial, tried, trial.damping
                break
            damping *= 4
    return V
