"""One run behind a shield: its clock, its budget and its monitor."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.compiling.jit import inline
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.kernels import act, drive, look, put, rounds_as_usual
from safeagent.shield.machine import FLOAT32, FLOAT64, any_vector, brief_kernel, entry_point
from safeagent.shield.memory import BREACH, OUTSIDE, REASONS, ROUNDING, SINGLE, WHOLE_ACTION, Breach, Status
from safeagent.shield.record import Event, OutsideRegion, Record, report_violation

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray

BREACH_UNIT = 8  # `see` returns a Status plus this times a Breach.
WRONG_MODE = 1024  # From a kernel that did nothing, since the floating-point mode is not the default one.
_FLOATS: frozenset[np.dtype[Any]] = frozenset([FLOAT64, FLOAT32])
_RUNNING, _GOAL = int(Status.RUNNING), int(Status.GOAL)


@inline
def see(tables: Array, memory: Array, state: Array, samples: float) -> int:
    if state.itemsize == 4:
        memory[ROUNDING] = SINGLE
    put(tables, memory, state)
    status = look(tables, memory, samples)
    return status + BREACH_UNIT * int(memory[BREACH])


@inline
def begin(tables: Array, memory: Array, proposal: int) -> int:
    action = act(tables, memory, proposal)
    drive(tables, memory)
    return action


@brief_kernel
def _see(tables: Array, memory: Array, state: Array, samples: float) -> int:
    return see(tables, memory, state, samples) if rounds_as_usual(tables) else WRONG_MODE


@brief_kernel
def _begin(tables: Array, memory: Array, proposal: int) -> int:
    return begin(tables, memory, proposal) if rounds_as_usual(tables) else WRONG_MODE


@cache
def explain(fell_back: bool, status: int) -> tuple[str, str]:
    """The kind and the reason of the event in which a proposal was not simply passed on."""
    if fell_back:
        return "fallback", REASONS[Status(status).name] if status >= OUTSIDE else "the monitor saw a violation"
    if status == _RUNNING:
        return "intervention", "an action that has started runs to its end"
    return "intervention", "the proposal is not proved to keep the guarantee"


def require_finite(shield: Shield, inputs: list[float], state: Array) -> None:
    if not (math.isfinite(sum(inputs)) or all(map(math.isfinite, inputs))):
        raise OutsideRegion(
            f"the action's law has no value at {shield.describe(state)}, or is too near a jump or a pole there for "
            f"doubles to vouch for one. Move the jump, of the law or of the plant, or make it continuous there."
        )


def report(shield: Shield, record: Record, code: int, step: int, before: Any, executed: Any, after: Any) -> None:
    """Report the violation for which `see` returned `code`."""
    breach, status = divmod(code, BREACH_UNIT)
    reason = REASONS[Status(status).name if breach == Breach.LEFT else Breach(breach).name]
    event = Event("violation", reason, step, before, None, executed, after)
    remedy = "Correct the model, or declare the difference under [uncertain] or [sensor]"
    report_violation(shield, record, event, "neither safety nor the goal is promised", remedy)


@cache
def entry_points() -> tuple[dict[int, Callable[..., int]], Callable[..., int]]:
    tables, memory = np.empty(0, np.int64), np.empty(0)
    by_size = {dtype.itemsize: entry_point(_see, tables, memory, any_vector(dtype), 0.0) for dtype in _FLOATS}
    return by_size, entry_point(_begin, tables, memory, 0)


class Episode:
    """Made by `Shield.start`. Call `filter` and `observe` in turn.

        episode = shield.start(state)
        while not episode.done:
            action = episode.filter(proposal)
            episode.observe(plant.run(action))

    A loop that runs sample by sample applies `episode.inputs`, and passes `samples=1` to `observe`.
    """

    @ieee()
    def __init__(self, shield: Shield, row: Array, rng: Any, record: Record, single: bool) -> None:
        self.shield, self.record = shield, record
        self._memory = shield.memory()
        self._memory[ROUNDING] = SINGLE * single
        self._rng = np.random.default_rng(rng) if shield.freedom.probability is not None else None
        self._attach()
        self.intervened = False  # Whether `filter` changed the last proposal.
        self.violated = False  # Whether the monitor has seen a violation in this episode.
        self._executed: Any = None
        self._waiting = self._refused = False
        self._status = self._decisions = 0
        record.episodes += 1
        self._row[:] = row
        self.observe(row[: len(shield.states)])
        self._highest = self._memory[m.HIGHEST] if self._status < OUTSIDE else math.inf
        shield.require_in_time(self._memory)

    @ieee()
    def _attach(self) -> None:
        layout, self._tables = self.shield.rule.layout, self.shield.tables
        self._allowed, self._row, self._inputs = (
            self._memory[entries.start : entries.stop] for entries in (layout.allowed, layout.state, layout.inputs)
        )
        self._state = self._row[: len(self.shield.states)]
        self._see, self._begin = entry_points()
        self._held, self._feedback = self.shield.held_inputs, not all(self.shield.rule.holdable)
        self._shape, self._actions = self._state.shape, len(self._allowed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_tables", "_see", "_begin", "_held"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    @property
    def state(self) -> Array:
        """The last state observed, with angles wrapped."""
        return self._state.copy()

    @property
    def parameters(self) -> Array:
        """The value of each of the shield's `parameters`."""
        return self._row[len(self._state) :].copy()

    @property
    def status(self) -> Status:
        return Status(self._status)

    @property
    def done(self) -> bool:
        """The goal has been entered, and the task asks nothing more."""
        return self._status == _GOAL

    @property
    def perhaps_done(self) -> bool:
        """As `done`, or else a sensor has left it open."""
        return self.shield.formulation.core.promise.ends_at_goal and bool(self._memory[m.ARRIVED])

    @property
    def action(self) -> int | None:
        """After `filter`: the action of the menu that is under way, or None if inputs are held."""
        return None if self._memory[m.ACTION] == m.HELD else int(self._memory[m.ACTION])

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
        if self.violated or not math.isfinite(self._highest):
            return None
        return self.shield.bound_from(Fraction(self._highest))

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample. They are within their limits.

        A proof about continuous feedback does not cover holding them, so that is checked now, or raises ModelError.
        """
        if not self._waiting:
            raise ModelError("no action is under way. Call `filter` first, before each sample.")
        require_finite(self.shield, self._inputs.tolist(), self._state)
        if self._feedback:
            self._held.require_holdable(self._memory)
        return self._inputs.copy()

    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one."""
        if self._refused:
            self.shield.require_fallback(self._state, self._status)
        return self._allowed > 0

    def filter(self, proposal: Any) -> Any:
        """The action to execute, which starts now: the proposal if it is allowed, else the one that descends most.

        An index or a name gives an index. A sequence of inputs, to be held for one sample, gives an array of inputs:
        a copy of the proposal, bit for bit, if that provably keeps the guarantee, and else nearby ones that do.
        """
        if self._waiting:
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        if self._refused:
            self.shield.require_fallback(self._state, self._status)
        if not (0 <= proposal < self._actions if type(proposal) is int else type(proposal) is Array and proposal.ndim):
            proposal = self._read(proposal)
        before = self._state.tolist()
        if type(proposal) is int:
            result: Any = self._begin(self._tables, self._memory, proposal)
            if result == WRONG_MODE:
                with ieee():
                    result = self._begin(self._tables, self._memory, proposal)
            executed, changed = result, result != proposal
        else:
            result, changed = self._held.filter(self._memory, proposal)
            executed = result.tolist()
        self._waiting, self.intervened, self._before, self._executed = True, changed, before, executed
        if changed or self._refused:
            if type(proposal) is not int:
                require_finite(self.shield, executed, self._state)
                proposal = (proposal if type(proposal) is Array else np.asarray(proposal)).tolist()
            self.record.add((*explain(self._refused, self._status), self._decisions, before, proposal, executed))
        self.record.steps += 1
        self._decisions += 1
        if self._feedback and type(result) is not int:
            self._held.require_holdable(self._memory)
        return result

    def _read(self, proposal: Any) -> Any:
        """The index of an action. Anything else is left to be read as inputs."""
        if type(proposal) is Array:
            proposal = proposal[()]
        return self.shield.index(proposal) if isinstance(proposal, (int, np.integer, str)) else proposal

    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples, and run the monitor.

        Raises Violation if the transition contradicts the certificate, and OutsideRegion if nothing is allowed.
        """
        if not (type(state) is Array and state.shape == self._shape and state.dtype in _FLOATS):
            state = self.shield.read(state, rows=False, singles=True)
            if state.shape != self._shape and (state[len(self._state) :] != self.parameters).any():
                raise ModelError("the parameters hold for a whole episode. Start a new one for other values.")
        if samples is not None and not ((type(samples) is int or isinstance(samples, Integral)) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        if self._rng is not None and self.shield.tosses(self._memory):
            self._memory[m.COIN] = self._rng.random()
        code = self._see[state.itemsize](self._tables, self._memory, state, samples or WHOLE_ACTION)
        self._waiting, self._status = False, code
        if code >= OUTSIDE or self._refused:
            if code == WRONG_MODE:
                with ieee():
                    code = self._see[state.itemsize](self._tables, self._memory, state, samples or WHOLE_ACTION)
            self._trouble(code)

    def _trouble(self, code: int) -> None:
        shield, self._status, self.violated = self.shield, code % BREACH_UNIT, bool(self._memory[m.BROKEN])
        self._refused = self._status >= OUTSIDE or (self.violated and shield.on_violation == "stop")
        if code >= BREACH_UNIT:
            report(shield, self.record, code, self._decisions - 1, self._before, self._executed, self._state.tolist())
        if self._refused:
            shield.require_fallback(self._state, self._status)
