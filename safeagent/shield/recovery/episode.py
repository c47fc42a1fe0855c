"""One run behind a shield with recovery, as Python sees it. The kernels decide: this reads, records and raises."""

from __future__ import annotations

import math
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.realtime.follow import HELD
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.continuous import read_inputs
from safeagent.shield.episode import BREACH_UNIT, WRONG_MODE, explain, report, require_finite
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import OUTSIDE, SINGLE, WHOLE_ACTION, Status
from safeagent.shield.record import Record
from safeagent.shield.recovery import state as s
from safeagent.shield.recovery.clock import exact_value
from safeagent.shield.recovery.kernel import OUT_OF_TURN, Request
from safeagent.shield.recovery.log import EpisodeLog

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray
_START, _OBSERVE, _ALLOWED, _SETTLED, _ACTION, _INPUTS = map(int, list(Request)[:6])
_VIEWS = ("_rows", "_run", "_row", "_inputs", "_given_state", "_given_inputs", "_measured")


class RecoveryEpisode:
    """Made by `Shield.start`, with the interface of `Episode`. `plan` has the actions that it would fall back on."""

    def __init__(
        self, shield: Shield, row: Array, rng: Any, record: Record, single: bool, step: float = 0, spent: float = 0
    ) -> None:
        self.shield, self.record, self._places = shield, record, shield.recoverer.recovery.places
        memory = self._memory = np.zeros(self._places.size)
        memory[m.ROUNDING], memory[m.STEP], memory[m.SPENT] = SINGLE * single, step, spent
        self._rng = np.random.default_rng(rng) if shield.freedom.probability is not None else None
        self._attach()
        self.intervened = self.violated = self._waiting = self._refused = False
        self._decisions = 0
        self._before: Any = None
        self._executed: Any = None
        self.log: EpisodeLog | None = None
        record.episodes += 1
        self._run[self._places.given :][: len(row)] = row
        self._toss()
        self._take(self._serve(_START, 0.0))
        self._first_value = self._value(m.HIGHEST) if self._status < OUTSIDE else None

    def _attach(self) -> None:
        at, memory, hidden = self._places, self._memory, self.shield.recoverer.recovery.sensors["hidden"]
        self._run, self._row, self._inputs = (
            memory[at.run :],
            memory[at.row : at.inputs],
            memory[at.inputs : at.after_inputs],
        )
        self._given_state, self._given_inputs = (
            self._run[at.given :][: len(x)] for x in (self.shield.states, self._inputs)
        )
        self._rows, count = memory[None], len(self.shield.states)
        self._measured = np.flatnonzero(~hidden)[:count] if hidden.any() else slice(count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys([*_VIEWS, "log"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _serve(self, request: int, number: float) -> int:
        if (answer := self.shield.recoverer.serve(self._rows, request, number)) != WRONG_MODE:
            return answer
        with ieee():
            return self.shield.recoverer.serve(self._rows, request, number)

    def _take(self, status: int) -> None:
        self._status = status
        self._refused = status >= OUTSIDE or (self.violated and self.shield.on_violation == "stop")

    def require_start(self) -> None:
        """Raise OutsideRegion unless an episode may begin with this one's first state."""
        if self.shield.plain is not None and self._run[s.RULING]:
            self.shield.plain.require_in_time(self._memory)
        self._require_promise()

    def _require_promise(self) -> None:
        if self._refused:
            self.shield.require_fallback(self.state, self._status)

    @property
    def state(self) -> Array:
        """The last state observed, with angles wrapped."""
        return self._row[self._measured].copy()

    @property
    def estimate(self) -> Array:
        """(states that are not measured, 2): bounds on each of them."""
        bounds = self._run[self._places.estimate : self._places.expected].reshape(-1, 2)
        return bounds[self.shield.recoverer.recovery.sensors["hidden"]]

    @property
    def parameters(self) -> Array:
        """The value of each of the shield's `parameters`. A setpoint is where the kept plan has put it."""
        return self._row[len(self._row) - len(self.shield.parameters) :].copy()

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
        progress, run = self.shield.plain and self.shield.plain._progress, self._run
        if not progress or (end := run[s.END] if run[s.KEPT] else self._memory[bound]) == math.inf or math.isnan(end):
            return None
        if run[s.KEPT]:
            return exact_value(progress, end, int(run[s.LENGTH] - run[s.NEXT]))
        return max(Fraction(end), progress.floor) if end > -math.inf else progress.floor

    @property
    def value(self) -> float:
        """That of the kept plan: L at its end plus δ for each action. With none it is L, and with no goal infinite."""
        return math.inf if (value := self._value(m.LOWEST)) is None else float(value)

    @property
    def status(self) -> Status:
        return Status(self._status)

    @property
    def done(self) -> bool:
        """The goal has been entered, and the task asks nothing more."""
        return self._status == Status.GOAL

    @property
    def perhaps_done(self) -> bool:
        """As `done`, or else a sensor has left it open."""
        return self.shield.formulation.core.promise.ends_at_goal and bool(self._memory[m.ARRIVED])

    @property
    def action(self) -> int | None:
        """After `filter`: the action of the menu that is under way, or None if inputs are held."""
        return None if (action := int(self._memory[m.ACTION])) == HELD else action

    @property
    def step(self) -> int:
        """The actions started so far. Held inputs count by their share of an action, rounded up."""
        return int(self._memory[m.STEP] - self._memory[m.SAMPLES_HELD] // -self.shield.formulation.core.samples)

    @property
    def spent(self) -> float:
        """How much of the budget has been charged."""
        return float(self._memory[m.SPENT])

    @property
    def step_bound(self) -> int | None:
        """How many actions, in all, reach the goal from this episode's first state. None if no bound is sure."""
        return None if self.violated or self._first_value is None else self.shield.bound_from(self._first_value)

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample. They are within their limits."""
        if not self._waiting:
            raise ModelError("no action is under way. Call `filter` first, before each sample.")
        require_finite(self.shield, self._inputs.tolist(), self._row[self._measured])
        return self._inputs.copy()

    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one. This looks for a plan for each that needs one."""
        self._require_promise()
        request = _SETTLED if self._waiting else _ALLOWED
        return np.array([self._serve(request, float(action)) for action in range(len(self.shield.actions))], bool)

    def filter(self, proposal: Any) -> Any:
        """The action to execute, which starts now: the proposal if it is allowed, else that of the kept plan.

        An index or a name gives an index. A sequence of inputs, to be held for one sample, gives an array of inputs:
        a copy of the proposal, bit for bit, if it leaves the state recoverable, and else the nearest found that do.
        """
        if self._waiting:
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        if self._refused:
            self._require_promise()
        if type(proposal) is Array and not proposal.ndim:
            proposal = proposal[()]
        before = self._row[self._measured].tolist()
        result: Any
        executed: Any
        if isinstance(proposal, (int, np.integer, str)):
            if not (type(proposal) is int and 0 <= proposal < len(self.shield.actions)):
                proposal = self.shield.index(proposal)
            executed = result = self._serve(_ACTION, float(proposal))
        else:
            result, proposal, executed = self._filter_inputs(proposal)
        changed = executed != proposal
        self._waiting, self.intervened, self._before, self._executed = True, changed, before, executed
        if self.log is not None:
            self.log.decided(self._memory, self._places, self._status)
        if changed or self._refused:
            self.record.add((*explain(self._refused, self._status), self._decisions, before, proposal, executed))
        self.record.steps += 1
        self._decisions += 1
        return result

    def _filter_inputs(self, proposal: Any) -> tuple[Array, list[float], list[float]]:
        """The answer, which is float32 if the proposal is and that rounds nothing; and both as lists."""
        self._given_inputs[:] = read_inputs(self.shield.formulation.core, proposal)
        if not self.shield.recoverer.takes_inputs:
            raise ModelError("these inputs drive a whole number, so a shield with recovery takes only named actions.")
        single = getattr(proposal, "dtype", None) == FLOAT32
        held, executed = self._serve(_INPUTS, float(single)) == HELD, self._inputs.tolist()
        if not held:
            require_finite(self.shield, executed, self.state)
            single = single and self._inputs.astype(FLOAT32).tolist() == executed
        return self._inputs.astype(FLOAT32 if single else FLOAT64), self._given_inputs.tolist(), executed

    def _toss(self) -> None:
        if self._rng is not None and self.shield.tosses(self._memory):
            self._memory[m.COIN] = self._rng.random()

    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples, and run the monitor.

        Raises Violation if the transition contradicts the model, and OutsideRegion if nothing is allowed.
        """
        shield, given = self.shield, self._given_state
        if not (type(state) is Array and state.shape == given.shape and state.dtype in (FLOAT64, FLOAT32)):
            state = shield.read(state, rows=False, singles=True)
            if len(state) > len(given) and (state[len(given) :] != self.parameters).any():
                raise ModelError("only the shield changes parameters in an episode. Start a new one for other values.")
            state = state[: len(given)]
        if samples is not None and not ((type(samples) is int or isinstance(samples, Integral)) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        if self._rng is not None:
            self._toss()
        given[:] = state
        if state.itemsize == 4:
            self._memory[m.ROUNDING] = SINGLE
        if (
            code := self._serve(_OBSERVE, float(min(samples, WHOLE_ACTION / 2)) if samples else WHOLE_ACTION)
        ) == OUT_OF_TURN:
            raise ModelError("`observe` was called twice in a row. Call `filter` in between.")
        self._waiting, self._status = False, code
        if code >= OUTSIDE or self._refused:
            self.violated |= code >= BREACH_UNIT
            self._take(int(self._memory[m.STATUS]))
            if code >= BREACH_UNIT:
                report(
                    shield, self.record, code, self._decisions - 1, self._before, self._executed, self.state.tolist()
                )
            self._require_promise()
