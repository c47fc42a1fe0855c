"""Many episodes with recovery side by side, with one call of the kernels for all. Each has its own plan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.batch import Episodes
from safeagent.shield.continuous import limits
from safeagent.shield.passing import Ruling
from safeagent.shield.record import Record
from safeagent.shield.recovery import state as s
from safeagent.shield.recovery.episode import require_takes_inputs, turn_to_singles
from safeagent.shield.recovery.kernel import Request
from safeagent.shield.recovery.log import EpisodeLog

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


class RecoveryEpisodes(Episodes):
    def __init__(self, shield: Shield, count: int, record: Record, single: bool) -> None:
        recovery = shield.recoverer.recovery
        at = self._places = recovery.places
        super().__init__(shield, np.zeros((count, at.size)), record, single)
        self._states = at.row + np.flatnonzero(~recovery.sensors["hidden"])[: len(shield.states)]
        self._inputs, self._broken = slice(at.inputs, at.after_inputs), at.run + s.VIOLATED
        self._singles = limits(shield.formulation.core.inputs)[2:]
        self._logs: dict[int, EpisodeLog] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_logs": {}}

    def _ruler(self) -> tuple[Shield | None, Ruling | None]:
        at = self._places
        return self.shield.plain, Ruling(at.run + s.RULING, at.run + at.mask, at.run + at.estimate)

    def _serve(self, request: Request, rows: Array, number: float, given: Array | None = None) -> Array:
        """The answers of these rows. `given` has a vector for every row."""
        run = self._memories[:, self._places.run :]
        if given is not None:
            run[:, self._places.given :][:, : given.shape[1]] = given
        self.shield.recoverer.serve_rows(np.ascontiguousarray(rows, np.int64), self._memories, request, number)
        return run[rows, s.ANSWER]

    def _measured(self, request: Request, states: Array, rows: Array, samples: float) -> bool:
        for row in rows[self._memories[rows, m.ROUNDING] == 0] if states.itemsize == 4 else ():
            turn_to_singles(self.shield, self._memories[row])
        self._codes[rows] = codes = self._serve(request, rows, samples, states)
        return bool((codes >= m.OUTSIDE).any())

    def _enter(self, states: Array, rows: Array) -> bool:
        for row in rows.tolist():
            self._logs.pop(row, None)
            if self.shield.log is not None:
                self._logs[row], self._passing = EpisodeLog(self.shield.log), None  # A log has every decision.
        return self._measured(Request.START, states, rows, 0.0)

    def _see(self, states: Array, rows: Array, samples: float) -> bool:
        return self._measured(Request.OBSERVE, states[:, : len(self._states)], rows, samples)

    def _decide(self, request: Request, rows: Array, number: float, proposals: Array) -> Array:
        statuses = self.statuses if self._logs else self._codes
        answers = self._serve(request, rows, number, proposals)
        for row in filter(self._logs.__contains__, rows.tolist()) if self._logs else ():
            self._logs[row].decided(self._memories[row], self._places, statuses[row])
        return answers

    def _begin(self, actions: Array, rows: Array) -> None:
        actions[rows] = self._decide(Request.GIVEN_ACTION, rows, 0.0, actions[:, None])

    def _hold(self, proposals: Array, rows: Array) -> Array:
        inputs, single = np.array(proposals, float), proposals.dtype == np.float32
        if inputs.shape != (wanted := self._memories[:, self._inputs].shape) or not inputs.size:
            raise ModelError(f"expected {wanted[0]} rows of {wanted[1]} inputs, and got {inputs.shape}.")
        require_takes_inputs(self.shield)
        self._decide(Request.INPUTS, rows, single, inputs)
        started = self._memories[rows, self._inputs]
        inputs[rows] = started.clip(*self._singles) if single else started
        return inputs.astype(np.float32) if single else inputs

    def _require_in_time(self, rows: Array) -> None:
        for row in rows[self._memories[rows, self._places.run + s.RULING] > 0]:
            assert self.shield.plain is not None
            self.shield.plain.require_in_time(self._memories[row])

    @ieee()
    def allowed(self) -> Array:
        """This looks for a plan for each action that needs one."""
        rows, actions = np.arange(len(self._memories)), range(len(self.shield.actions))
        return np.column_stack([self._serve(Request.ALLOWED, rows, action) > 0 for action in actions])
