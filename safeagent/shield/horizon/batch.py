"""Many episodes of a promise that ends, side by side, behind the interface of `Episodes`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.shield.continuous import limits
from safeagent.shield.horizon.episode import HorizonEpisode
from safeagent.shield.memory import HELD
from safeagent.shield.record import Record

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


class HorizonEpisodes:
    def __init__(self, shield: Shield, count: int, record: Record, single: bool) -> None:
        self.shield, self.record, self._single, self._count = shield, record, single, count
        self._singles = limits(shield.formulation.core.inputs)[2:]
        self.rng = np.random.default_rng()
        self.seen = np.empty(0)  # The states last given, for all rows.
        self._episodes: dict[int, HorizonEpisode] = {}

    def _all(self) -> list[HorizonEpisode]:
        return [self._episodes[row] for row in range(self._count)]

    @property
    def violated(self) -> Array:
        return np.array([episode.violated for episode in self._all()])

    @property
    def statuses(self) -> Array:
        return np.array([episode.status for episode in self._all()], np.int64)

    @property
    def actions(self) -> Array:
        return np.array([HELD if episode.action is None else episode.action for episode in self._all()])

    def inputs(self, rows: Array) -> Array:
        inputs = np.zeros((self._count, len(self.shield.formulation.core.inputs)))
        for row in rows:
            inputs[row] = self._episodes[row].inputs
        return inputs

    def allowed(self) -> Array:
        return np.array([episode.allowed() for episode in self._all()])

    def _see(self, states: Any) -> Array:
        self.seen = self.shield.read(states, singles=True)
        if self.seen.shape[:-1] != (self._count,):
            raise ModelError(f"expected {self._count} states, and got an array of shape {self.seen.shape}.")
        return self.seen

    def start(self, states: Array, rows: Array) -> None:
        for row, state in zip(rows.tolist(), self._see(states)[rows], strict=True):
            self._episodes[row] = self.shield.start(state, self.rng, self.record, self._single)

    def observe(self, states: Any, rows: Array, samples: int | None) -> None:
        for row, state in zip(rows, self._see(states)[rows], strict=True):
            self._episodes[row].observe(state, samples)

    def filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        """What to execute, in the type of the proposals, and where that differs from them."""
        if proposals.ndim == 1 and proposals.dtype.kind not in "iu":
            raise ModelError(f"an action is an index from 0 to {len(self.shield.actions) - 1}, and got {proposals}.")
        single = proposals.dtype == np.float32
        executed = proposals.astype(np.int64 if proposals.ndim == 1 else np.float32 if single else float)
        changed = np.zeros(self._count, bool)
        for row in rows:
            answer = self._episodes[row].filter(proposals[row])
            executed[row] = answer.clip(*self._singles) if single else answer
            changed[row] = self._episodes[row].intervened
        return executed, changed
