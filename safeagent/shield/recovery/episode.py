"""One run behind a shield with recovery, as Python sees it."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.rules.recovery import minds_rounding
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.continuous import read_inputs
from safeagent.shield.episode import BaseEpisode
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import OUTSIDE, SINGLE, WHOLE_ACTION, WRONG_MODE
from safeagent.shield.record import Record
from safeagent.shield.recovery import state as s
from safeagent.shield.recovery.clock import exact_value
from safeagent.shield.recovery.kernel import OUT_OF_TURN, Request
from safeagent.shield.recovery.log import EpisodeLog
from safeagent.shield.steps import steps

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


def require_takes_inputs(shield: Shield) -> None:
    if not shield.recoverer.takes_inputs:
        raise ModelError("these inputs drive a whole number, so a shield with recovery takes only named actions.")


def turn_to_singles(shield: Shield, memory: Array) -> None:
    run = memory[shield.recoverer.recovery.places.run :]
    if run[s.KEPT] and run[s.LENGTH] and minds_rounding(shield.formulation.core):
        raise ModelError(
            "this state is float32, and the plan under way was verified for doubles. Start the episode from a "
            "float32 state, or with single=True."
        )
    memory[m.ROUNDING] = SINGLE


class RecoveryEpisode(BaseEpisode):
    """Made by `Shield.start`, and used as any `Episode`. `plan` has the actions that it would fall back on."""

    _ATTACHED = (*BaseEpisode._ATTACHED, "_rows", "_given", "_mask", "_entries", "_plain", "_tables")

    def __init__(
        self, shield: Shield, row: Array, rng: Any, record: Record, single: bool, step: float = 0, spent: float = 0
    ) -> None:
        self._places = shield.recoverer.recovery.places
        super().__init__(shield, np.zeros(self._places.size), rng, record, single)
        self._memory[m.STEP], self._memory[m.SPENT], self._given[: len(row)] = step, spent, row
        self._toss()
        self._conclude(self._serve(Request.START, 0.0))
        self._first_value = self._value(m.HIGHEST) if self._status < OUTSIDE else None

    def _attach(self) -> None:
        at, memory, hidden = self._places, self._memory, self.shield.recoverer.recovery.sensors["hidden"]
        self._rows, self._given = memory[None], memory[at.run + at.given :]
        row = self._row = memory[at.row : at.inputs]
        self._inputs, measured = memory[at.inputs : at.after_inputs], np.flatnonzero(~hidden)[: len(self.shield.states)]
        self._listed = (lambda: row[measured].tolist()) if hidden.any() else row[: len(measured)].tolist
        self._see = dict.fromkeys([FLOAT32.itemsize, FLOAT64.itemsize], self._observe)
        self._begin, self._hold = self._filter_action, self._filter_inputs
        self._mask, self._entries = memory[at.run + at.mask : at.run + at.estimate], memory.data
        self._ruling = at.run + s.RULING
        if self.shield.plain is not None:  # Where the certificate decides, its own kernels take half the time to call.
            self._plain, self._tables = steps(), self.shield.plain.tables

    @property
    def _run(self) -> Array:
        return self._memory[self._places.run :]

    def log_to(self, log: EpisodeLog) -> None:
        """Write each decision from now on. A copy of the episode does not."""
        self._after_decision = lambda _: log.decided(self._memory, self._places, self._status)

    @property
    def _ruling_tables(self) -> Array | None:
        plain = self.shield.plain
        return plain.tables if plain and self._run[s.RULING] and self._after_decision is None else None

    def _serve(self, request: Request, number: float) -> int:
        if (answer := self.shield.recoverer.serve(self._rows, request, number)) != WRONG_MODE:
            return answer
        with ieee():
            return self.shield.recoverer.serve(self._rows, request, number)

    def require_start(self) -> None:
        """Raise OutsideRegion unless an episode may begin with this one's first state."""
        if self.shield.plain is not None and self._run[s.RULING]:
            self.shield.plain.require_in_time(self._memory)
        self._require_promise()

    @property
    def estimate(self) -> Array:
        """(states that are not measured, 2): bounds on each of them."""
        bounds = self._run[self._places.estimate : self._places.expected].reshape(-1, 2)
        return bounds[self.shield.recoverer.recovery.sensors["hidden"]]

    @property
    def plan(self) -> list[int]:
        """The actions of the kept plan that have yet to start. After them the certificate takes over."""
        run = self._run
        actions = run[self._places.actions :][int(run[s.NEXT]) : int(run[s.LENGTH] * run[s.KEPT])]
        return actions.astype(int).tolist()

    @property
    def work(self) -> int:
        """How many samples the tubes of this episode's decisions have computed."""
        return int(self._run[s.WORK])

    def _value(self, bound: int) -> Fraction | None:
        """That of the kept plan, or under the certificate a bound on L. None if there is no goal."""
        progress, run = (self.shield.plain or self.shield)._progress, self._run
        if not progress or (end := run[s.END] if run[s.KEPT] else self._memory[bound]) == math.inf or math.isnan(end):
            return None
        if run[s.KEPT]:
            return exact_value(progress, end, int(run[s.LENGTH] - run[s.NEXT]))
        return max(Fraction(end), progress.floor) if end > -math.inf else progress.floor

    @property
    def value(self) -> float:
        """That of the kept plan: L at its end plus δ for each action. With none it is L, and with no goal infinite."""
        return math.inf if (value := self._value(m.LOWEST)) is None else float(value)

    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one. This looks for a plan for each that needs one."""
        self._require_promise()
        self.passing = 0  # The kernels keep these answers until they observe, which `passed` would go round.
        request = Request.SETTLED if self._waiting else Request.ALLOWED
        return np.array([self._serve(request, action) for action in range(self._actions)], bool)

    def _filter_action(self, proposal: int) -> int:
        if self._entries[self._ruling] and self._entries[m.ALLOWED + proposal]:
            return self._plain.begin(self._tables, self._memory, proposal)
        return self._serve(Request.ACTION, proposal)

    def _filter_inputs(self, proposal: Any) -> tuple[Array, bool]:
        """The answer is float32 if the proposal is, and that rounds nothing."""
        given = self._given[: len(self._inputs)] = read_inputs(self.shield.formulation.core, proposal)
        require_takes_inputs(self.shield)
        single = getattr(proposal, "dtype", None) == FLOAT32
        self._serve(Request.INPUTS, single)
        executed, answer = self._inputs.tolist(), self._inputs.astype(FLOAT32 if single else FLOAT64)
        return answer if answer.tolist() == executed else self._inputs.copy(), executed != given.tolist()

    def _observe(self, state: Array, samples: float) -> int:
        if self._entries[self._ruling]:
            if (code := self._plain.see[state.itemsize](self._tables, self._memory, state, samples)) < OUTSIDE:
                self._mask.fill(0.0)
            if code < OUTSIDE or code == WRONG_MODE:
                return code
            return self._serve(Request.SEEN, 0.0)
        self._given[: len(state)] = state
        if state.itemsize == 4 and not self._memory[m.ROUNDING]:
            turn_to_singles(self.shield, self._memory)
        if (code := self._serve(Request.OBSERVE, min(samples, WHOLE_ACTION))) == OUT_OF_TURN:
            raise ModelError("`observe` was called twice in a row. Call `filter` in between.")
        return code
