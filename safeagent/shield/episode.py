"""One run behind a shield: its clock, its budget and its monitor."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.machine import FLOATS
from safeagent.shield.memory import BREACH_UNIT, OUTSIDE, REASONS, SINGLE, WHOLE_ACTION, WRONG_MODE, Breach, Status
from safeagent.shield.record import Event, OutsideRegion, Record, report_violation
from safeagent.shield.steps import steps

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray

_RUNNING, _GOAL = int(Status.RUNNING), int(Status.GOAL)


@cache
def explain(fell_back: bool, status: int) -> tuple[str, str]:
    """The kind and the reason of the event in which a proposal was not simply passed on."""
    if fell_back:
        return "fallback", REASONS[Status(status).name] if status >= OUTSIDE else "the monitor saw a violation"
    if status == _RUNNING:
        return "intervention", "an action that has started runs to its end"
    return "intervention", "the proposal is not proved to keep the guarantee"


def require_finite(shield: Shield, inputs: list[float], state: Any) -> None:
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


class BaseEpisode:
    """What Python does of an episode: it reads, records and raises. Kernels decide, on the array `_memory`.

    A subclass says in `_attach` which kernels those are.
    """

    _ATTACHED: tuple[str, ...] = ("_row", "_inputs", "_listed", "_see", "_begin", "_hold", "_begin_and_see")

    _row: Array  # Views of the memory: the states and the parameters,
    _inputs: Array
    _listed: Callable[[], list[float]]  # and the states that are measured.
    _see: dict[int, Callable[[Array, float], int]]  # By the size of a float: as `steps.see`.
    _begin: Callable[[int], int]  # From a proposal to the action that starts.
    _hold: Callable[[Any], tuple[Array, bool]]  # From proposed inputs to those that start, and whether they differ.
    _begin_and_see: Callable[[int, Array], int]  # Set by `find_passing`, for states of this type.
    _state_type: np.dtype[Any]
    _first_value: Fraction | None  # A bound on L at the start, if there is one.

    def __init__(self, shield: Shield, memory: Array, rng: Any, record: Record, single: bool) -> None:
        self.shield, self.record, self._memory = shield, record, memory
        memory[m.ROUNDING] = SINGLE * single
        self._rng = np.random.default_rng(rng) if shield.freedom.probability is not None else None
        self._shape, self._actions = (len(shield.states),), len(shield.actions)
        self.intervened = False  # Whether `filter` changed the last proposal.
        self.violated = False  # Whether the monitor has seen a violation in this episode.
        self.passing = 0  # See `find_passing`.
        self._decided: tuple[Any, Any] = None, None  # The state at the last decision, and what was executed.
        self._waiting = self._refused = False
        self._decisions = 0
        self._after_decision: Callable[[Any], None] | None = None  # It gets what `filter` returns.
        self._attach()
        record.episodes += 1

    def _attach(self) -> None:
        """Set the attributes that are `_ATTACHED`, which hold in one process only."""
        raise NotImplementedError

    @property
    def _ruling_tables(self) -> Array | None:
        """Those of the certificate, if just now it alone starts an action that it allows, and monitors that."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys([*self._ATTACHED, "_after_decision"]) | {"passing": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _memory=state["_memory"].copy())  # Also a shallow copy goes its own way.
        self._attach()

    @property
    def state(self) -> Array:
        """The last state observed, with angles wrapped."""
        return np.array(self._listed())

    @property
    def parameters(self) -> Array:
        """The value of each of the shield's `parameters`. Under recovery, a setpoint is where the kept plan put it."""
        return self._row[len(self._row) - len(self.shield.parameters) :].copy()

    @property
    def _status(self) -> int:
        return int(self._memory.item(m.STATUS))

    @property
    def status(self) -> Status:
        """Where the last state is, such as CERTIFIED, GOAL or UNSAFE."""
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
        return None if self.violated or self._first_value is None else self.shield.bound_from(self._first_value)

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample. They are within their limits."""
        if not self._waiting:
            raise ModelError("no action is under way. Call `filter` first, before each sample.")
        require_finite(self.shield, self._inputs.tolist(), self._listed())
        return self._inputs.copy()

    def _require_promise(self) -> None:
        if self._refused:
            self.shield.require_fallback(self.state, self._status)

    def filter(self, proposal: Any) -> Any:
        """The action to execute, which starts now: the proposal if it is allowed, and else one that is.

        That is the one that descends most, or under a kept plan its next. An index or a name gives an index.
        A sequence of inputs, to be held for one sample, gives an array of inputs: a copy of the proposal, bit for bit,
        if that provably keeps the guarantee, and else nearby ones that do.
        """
        if self._waiting:
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        if self._refused:
            self._require_promise()
        if not (0 <= proposal < self._actions if type(proposal) is int else type(proposal) is Array and proposal.ndim):
            proposal = self._read(proposal)
        before, self.passing = self._listed(), 0
        if type(proposal) is int:
            result: Any = self._begin(proposal)
            if result == WRONG_MODE:
                with ieee():
                    result = self._begin(proposal)
            executed, changed = result, result != proposal
        else:
            result, changed = self._hold(proposal)
            executed = result.tolist()
        self._waiting, self.intervened, self._decided = True, changed, (before, executed)
        if changed or self._refused:
            if type(proposal) is not int:
                require_finite(self.shield, executed, before)
                proposal = (proposal if type(proposal) is Array else np.asarray(proposal)).tolist()
            kind, reason = explain(self._refused, self._status)
            self.record.add((kind, reason, self._decisions, before, proposal, executed))
        self.record.steps += 1
        self._decisions += 1
        if self._after_decision is not None:
            self._after_decision(result)
        return result

    def _read(self, proposal: Any) -> Any:
        """The index of an action. Anything else is left to be read as inputs."""
        if type(proposal) is Array:
            proposal = proposal[()]
        return self.shield.index(proposal) if isinstance(proposal, (int, np.integer, str)) else proposal

    def _toss(self) -> None:
        if self._rng is not None and self.shield.tosses(self._memory):
            self._memory[m.COIN] = self._rng.random()

    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples, and run the monitor.

        Inputs from `filter` are for one sample, so after them that is the default. Raises Violation if the transition
        contradicts the certificate, and OutsideRegion if nothing is allowed.
        """
        if samples is None and self._waiting and type(self._decided[1]) is list:
            samples = 1
        if not (type(state) is Array and state.shape == self._shape and state.dtype in FLOATS):
            state = self._without_parameters(self.shield.read(state, rows=False, singles=True))
        if samples is not None and not ((type(samples) is int or isinstance(samples, Integral)) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        if self._rng is not None:
            self._toss()
        code = self._see[state.itemsize](state, samples or WHOLE_ACTION)
        self._waiting, self.passing = False, 0
        if code >= OUTSIDE or self._refused:
            if code == WRONG_MODE:
                with ieee():
                    code = self._see[state.itemsize](state, samples or WHOLE_ACTION)
            self._conclude(code)
            self._require_promise()

    def _without_parameters(self, row: Array) -> Array:
        if len(row) == (count := self._shape[0]):
            return row
        if (row[count:] != self.parameters).any():
            raise ModelError("the parameters hold for a whole episode. Start a new one for other values.")
        return row[:count]

    def _conclude(self, code: int) -> None:
        """From what an observation returned."""
        self.violated = self.violated or code >= BREACH_UNIT
        self._refused = self._status >= OUTSIDE or (self.violated and self.shield.on_violation == "stop")
        if code >= BREACH_UNIT:
            report(self.shield, self.record, code, self._decisions - 1, *self._decided, self._listed())

    def find_passing(self, state: Any, samples: int = 1) -> None:
        """After observing `state`: set a bit of `passing` for each action that needs no decision.

        The plant may run `samples` samples of such an action at once, and `passed` then takes the whole step in one
        kernel. Any other call clears the bits. This halves what a wrapper adds to a step of CartPole-v1.
        """
        steady = self.shield.recovery is not None  # Recovery has its own say on what follows a change of status.
        settled = (self._status < _RUNNING and samples == 1) if steady else self._status < _GOAL
        settled = settled and not (self._waiting or self.violated) and self._rng is None
        plain = type(state) is Array and state.shape == self._shape and state.dtype in FLOATS  # With no parameters.
        if settled and plain and (tables := self._ruling_tables) is not None:
            kernels, memory, self._state_type = steps(), self._memory, state.dtype
            self._begin_and_see = partial(
                kernels.begin_and_see[state.itemsize], tables, memory, len(state), samples, steady
            )
            self.passing = kernels.allowed_bits(tables, memory)

    def passed(self, action: int, state: Any) -> bool:
        """`filter` and `observe`, for an action of `passing`. If False, both are yet to call."""
        if type(state) is Array and state.dtype is self._state_type and state.ndim == 1:
            self.passing = passing = self._begin_and_see(action, state)
            if passing:
                self.intervened = False
                self.record.steps += 1
                self._decisions += 1
                return True
        return False


class Episode(BaseEpisode):
    """Made by `Shield.start`. Call `filter` and `observe` in turn.

        episode = shield.start(state)
        while not episode.done:
            action = episode.filter(proposal)
            episode.observe(plant.run(action))

    A loop that runs sample by sample applies `episode.inputs`, and passes `samples=1` to `observe`. `intervened` says
    whether `filter` changed the last proposal, and `violated` whether the monitor has seen a violation.
    """

    _ATTACHED = (*BaseEpisode._ATTACHED, "_allowed")

    @ieee()
    def __init__(self, shield: Shield, row: Array, rng: Any, record: Record, single: bool) -> None:
        super().__init__(shield, shield.memory(), rng, record, single)
        self._row[:] = row
        self.observe(row[: len(shield.states)])
        highest = self._memory[m.HIGHEST]
        self._first_value = Fraction(highest) if self._status < OUTSIDE and math.isfinite(highest) else None
        shield.require_in_time(self._memory)

    @ieee()
    def _attach(self) -> None:
        shield, memory, layout = self.shield, self._memory, self.shield.rule.layout
        self._allowed, self._row, self._inputs = (
            memory[entries.start : entries.stop] for entries in (layout.allowed, layout.state, layout.inputs)
        )
        self._listed = self._row[: len(shield.states)].tolist
        self._see = {size: partial(entry, shield.tables, memory) for size, entry in steps().see.items()}
        self._begin = partial(steps().begin, shield.tables, memory)
        self._hold = partial(shield.held_inputs.filter, memory)
        self._after_decision = None if all(shield.rule.holdable) else self._require_holdable

    @property
    def _ruling_tables(self) -> Array:
        return self.shield.tables

    def _require_holdable(self, executed: Any) -> None:
        """A proof about continuous feedback does not cover holding a law's inputs, so that is checked now."""
        if type(executed) is not int:
            self.shield.held_inputs.require_holdable(self._memory)

    @property
    def inputs(self) -> Array:
        """As for any episode. Under continuous feedback it raises ModelError unless they may be held for a sample."""
        inputs = super().inputs
        if self._after_decision is not None:
            self._require_holdable(inputs)
        return inputs

    def allowed(self) -> Array:
        """Booleans by action. Within an action, only that one."""
        self._require_promise()
        return self._allowed > 0
