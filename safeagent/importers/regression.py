"""Least-squares fits of a linear map, and of a linear map beside one layer of tanh units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from safeagent.budget import consult
from safeagent.model.networks import Network

_ITERATIONS = 1_500
_MOST_ROWS = 5_000  # The hidden layer is trained on so many, and the output layer on all.
_WEIGHT_DECAY = 1e-7  # Large weights that cancel would fit no better, and blur every enclosure.


@dataclass(frozen=True)
class Regression:
    """targets ≈ offset + slopes @ features + network(features)."""

    offset: np.ndarray
    slopes: np.ndarray  # (targets, features)
    network: Network | None


def regress(features: np.ndarray, targets: np.ndarray, hidden: int, rng: np.random.Generator) -> Regression:
    centre, spread = features.mean(0), features.std(0)
    spread[spread == 0] = 1
    z = (features - centre) / spread
    linear = np.column_stack([np.ones(len(z)), z])
    weights, network = np.linalg.lstsq(linear, targets)[0], None
    if hidden:
        left = targets - linear @ weights
        rows = rng.permutation(len(z))[:_MOST_ROWS]
        first = _hidden_layer(linear[rows], left[rows] / np.maximum(left.std(0), 1e-12), hidden, rng)
        design = np.column_stack([linear, np.tanh(linear @ first)])
        penalty = np.sqrt(_WEIGHT_DECAY * len(z)) * np.eye(design.shape[1])[-hidden:]
        weights = np.linalg.lstsq(np.vstack([design, penalty]), np.pad(targets, [(0, hidden), (0, 0)]))[0]
        matrix = first[1:].T / spread
        network = Network([matrix, weights[-hidden:].T], [first[0] - matrix @ centre, np.zeros(targets.shape[1])])
    slopes = weights[1 : linear.shape[1]].T / spread
    return Regression(weights[0] - slopes @ centre, slopes, network)


def _hidden_layer(linear: np.ndarray, targets: np.ndarray, hidden: int, rng: np.random.Generator) -> np.ndarray:
    """The weights from the columns of `linear` to the tanh units.

    The output layer is solved exactly at each step, so that only these are searched for (variable projection).
    """
    count, width = linear.shape
    decay = _WEIGHT_DECAY * count * np.diag([0.0] * width + [1.0] * hidden) + 1e-12 * np.eye(width + hidden)

    def log_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        consult()
        units = np.tanh(linear @ flat.reshape(width, hidden))
        design = np.column_stack([linear, units])
        last = np.linalg.solve(design.T @ design + decay, design.T @ targets)
        errors = design @ last - targets
        loss = np.sum(errors**2) + np.sum(last * (decay @ last)) + _WEIGHT_DECAY * count * flat @ flat
        slope = linear.T @ ((errors @ last[width:].T) * (1 - units**2))
        return np.log(loss), 2 * (slope.ravel() + _WEIGHT_DECAY * count * flat) / loss

    start = rng.normal(size=width * hidden) / np.sqrt(width)
    found = minimize(log_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS, "ftol": 1e-6})
    return np.asarray(found.x).reshape(width, hidden)
