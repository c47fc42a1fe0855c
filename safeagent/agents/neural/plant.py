"""The neural model of a plant, fitted to observed transitions by Rprop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent.model.core import Variable


class PlantModel(NamedTuple):
    """(change in each state, cost) = tanh(features @ inner + biases[action]) @ outer + offset."""

    inner: np.ndarray
    biases: np.ndarray
    outer: np.ndarray
    offset: np.ndarray


def turn_of(state: Variable) -> float:
    """The period of an angle, and 0 for any other state."""
    return state.box[1] - state.box[0] if state.periodic else 0.0


def features(states: Sequence[Variable], rows: np.ndarray) -> np.ndarray:
    """What the networks read: each state, but for an angle its cosine and its sine."""
    columns = []
    for state, column in zip(states, rows.T, strict=True):
        angle = 2 * np.pi / (turn_of(state) or 1) * column
        columns += [np.cos(angle), np.sin(angle)] if state.periodic else [column]
    return np.column_stack(columns)


def spread_of(columns: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 for a column that does not vary."""
    deviation = columns.std(axis=0)
    return np.where(deviation > 1e-9 * abs(columns).max(axis=0), deviation, 1.0)


def fit(
    states: Sequence[Variable],
    transitions: np.ndarray,
    actions: int,
    hidden: int,
    epochs: int,
    rng: np.random.Generator,
) -> tuple[PlantModel, float]:
    """The model of rows (state, next state, cost, action), and its RMS error as a share of each output's deviation."""
    size = len(states)
    before, change = transitions[:, :size], transitions[:, size:-1].copy()
    change[:, :size] -= before
    for i, state in enumerate(states):
        if turn := turn_of(state):
            change[:, i] -= turn * np.round(change[:, i] / turn)
    seen = features(states, before)
    centre, width, offset, unit = seen.mean(axis=0), 3 * spread_of(seen), change.mean(axis=0), spread_of(change)
    inputs = np.hstack([(seen - centre) / width, np.eye(actions)[transitions[:, -1].astype(int)]])
    targets = (change - offset) / unit
    inner, outer, error = _rprop(inputs.astype(np.float32), targets.astype(np.float32), hidden, epochs, rng)
    outer = outer * unit * (abs(targets).max(axis=0) > 1e-6)  # What never varied is predicted exactly.
    weights = inner[:-actions] / width[:, None]
    return PlantModel(weights, inner[-actions:] - centre @ weights, outer[:-1], offset + outer[-1]), error


def _rprop(
    inputs: np.ndarray, targets: np.ndarray, hidden: int, epochs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Minimise the squared error of one tanh layer by iRprop- (Riedmiller and Braun 1993; Igel and Hüsken 2000).

    Each weight has its own step, which grows while its gradient keeps its sign and shrinks when that turns.
    """
    split = inputs.shape[1] * hidden
    weights = rng.uniform(-0.5, 0.5, split + (hidden + 1) * targets.shape[1]).astype(np.float32)
    inner, outer = weights[:split].reshape(-1, hidden), weights[split:].reshape(hidden + 1, -1)
    steps, last = np.full_like(weights, 0.01), np.zeros_like(weights)
    for _ in range(epochs):
        active = np.tanh(inputs @ inner)
        errors = active @ outer[:-1] + outer[-1] - targets
        parts = inputs.T @ (errors @ outer[:-1].T * (1 - active**2)), active.T @ errors, errors.sum(axis=0)
        signs = np.sign(np.concatenate([part.ravel() for part in parts]))
        steps = np.clip(steps * np.select([signs * last > 0, signs * last < 0], [1.2, 0.5], 1), 1e-6, 1)
        last = np.where(signs * last < 0, 0, signs)
        weights -= last * steps
    return inner.astype(float), outer.astype(float), float(np.sqrt(np.mean(errors**2)))
