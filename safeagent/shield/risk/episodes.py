"""Runs behind a shield that spends a risk: their clocks, their budgets and their monitors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield.memory import OUTSIDE, REASONS, Breach, Status
from safeagent.shield.record import Event, Record, report_violation
from safeagent.shield.risk import ledger
from safeagent.shield.risk.ledger import NONE, Decision, Fault, Transition

if TYPE_CHECKING:
    from safeagent.shield.risk.shield import RiskShield

Array = np.ndarray

UNLIKELY_NOISE = "the noise does not have its stated distribution"
_EVENTS: dict[int, tuple[str, str]] = {
    Decision.FALLBACK: ("fallback", "nothing is promised any more"),
    Decision.RUNS_ON: ("intervention", "an action that has started runs to its end"),
    Decision.TOO_RISKY: ("intervention", "the proposal would spend more risk than is left"),
}
_BREACHES = {
    Transition.OVERRAN: REASONS[Breach.OVERRAN.name],
    Transition.NOT_FINITE: REASONS[Status.NOT_FINITE.name],
}
_NOT_UNDER_WAY = "no action is under way. Call `filter` first, so that its risk is paid for."


class RiskEpisodes:
    """Many episodes side by side. Each call takes arrays for all of them, and acts on the indices in `rows`.

    The prices hold only if each action is paid for once, so `filter` and `observe` must take turns in every row.
    """

    def __init__(self, shield: RiskShield, count: int, record: Record) -> None:
        self.shield, self.record, self._core = shield, record, shield.formulation.core
        self.rng: Any = None  # The wrappers seed this. Nothing here is random.
        self.seen = np.zeros((count, len(shield.states)))  # The states last given.
        self.states = self.seen.copy()  # The same, with angles wrapped.
        self._ledger = own = ledger.new_ledger(count, len(shield.actions))
        self.statuses, self.violated, self.spare, self.spent = own.statuses, own.violated, own.spare, own.spent
        self.actions, self.steps = own.actions, own.steps
        self._wealth = shield.bets.unplayed(count)
        self._all = np.arange(count)  # The kernels check no index, so each is first looked up here.
        at_the_limit = Status.UNCERTIFIED if self._core.promise.has_goal else Status.GOAL
        self._clock = self._core.samples, shield.prices.samples or NONE, int(at_the_limit)

    @property
    def _terms(self) -> tuple[bool, int]:
        """Whether a violation ends the guarantee, and the fallback."""
        shield = self.shield
        return shield.on_violation == "stop", NONE if shield.fallback is None else shield.fallback

    def _read(self, states: Any, rows: Array) -> Array:
        states = self.shield.read(states)
        if states.shape != self.seen.shape:
            raise ModelError(f"expected {len(self.seen)} states, and got an array of shape {states.shape}.")
        self.seen = states
        return self.shield.wrapped(states.take(rows, 0))

    @ieee()
    def start(self, states: Any, rows: Array) -> None:
        states = self.states[rows] = self._read(states, rows := self._all[rows])
        for column in (*self._ledger, *self._wealth):
            column[rows] = 0
        self.statuses[rows], self.spare[rows] = self.shield.beginning(states)
        self.record.episodes += len(rows)
        self._price(states, rows)
        self._require_promise(rows)

    def _price(self, states: Array, rows: Array) -> None:
        prices = self.shield.prices.of(states, self.steps[rows])
        ledger.set_prices(self._ledger, rows, prices, self.shield.offered(states))

    def _require_promise(self, rows: Array) -> None:
        if (row := ledger.first_refused(self._ledger, rows, self._terms[0])) != NONE:
            self.shield.require_fallback(self.states[row], self.statuses[row], self._ledger.samples[row] > 0)

    @ieee()
    def allowed(self, rows: Any = slice(None)) -> Array:
        """Booleans by episode and action. Within an action, only that one."""
        masks = np.empty((len(rows := self._all[rows]), len(self.shield.actions)), bool)
        ledger.fill_masks(self._ledger, rows, *self._terms, masks)
        return masks

    @ieee()
    def filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        """What to execute for a vector of indices, and where that differs from the proposal."""
        if proposals.ndim != 1 or proposals.dtype.kind not in "iu":
            raise ModelError(
                "a risk is proved for the actions of the menu, so propose the index of one, and not inputs. "
                "A wrapper does that with menu=True."
            )
        if len(proposals) != len(self._all):
            raise ModelError(f"expected {len(self._all)} proposals, and got {len(proposals)}.")
        executed, decisions = proposals.astype(np.int64), np.zeros(len(rows := self._all[rows]), np.int64)
        if noted := ledger.decide(self._ledger, rows, *self._terms, executed, decisions):
            if noted == Fault.NO_SUCH_ACTION:
                raise ModelError(
                    f"an action is an index from 0 to {len(self.shield.actions) - 1}, and got {proposals}."
                )
            if noted == Fault.OUT_OF_TURN:
                raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
            if noted == Fault.NO_PROMISE:
                self._require_promise(rows)
            for decision in sorted(set(decisions.tolist()) & _EVENTS.keys()):
                own = rows[decisions == decision]
                columns = (self._ledger.decisions[own] - 1, self.states[own], proposals[own], executed[own])
                self.record.add_all(*_EVENTS[decision], [column.tolist() for column in columns])
        self.record.steps += len(rows)
        return executed, executed != proposals

    @ieee()
    def inputs(self, rows: Array) -> Array:
        if not self._ledger.under_way[rows].all():
            raise ModelError(_NOT_UNDER_WAY)
        inputs = np.zeros((len(self.states), len(self._core.inputs)))
        inputs[rows] = self.shield.inputs_at(self.states[rows], self.actions[rows])
        return inputs

    @ieee()
    def observe(self, states: Any, rows: Array, samples: int | None) -> None:
        """A failure is no violation, since the risk allows it. It ends the promise, so the next `filter` is refused."""
        if samples is not None and not (isinstance(samples, int | np.integer) and 1 <= samples < 2**52):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        after, seen = self._read(states, rows := self._all[rows]), np.zeros(len(rows), np.int64)
        found = self.shield.statuses_at(after)
        others = ledger.advance(self._ledger, rows, found, int(samples or NONE), *self._clock, seen)
        if others == Fault.OUT_OF_TURN:
            raise ModelError(_NOT_UNDER_WAY)
        before, self.states[rows] = self.states.take(rows, 0), after
        self._price(after, rows)
        if not others:
            faults = self._test(rows, before, after)
        else:
            faults = [(_BREACHES[seen[at]], rows[at], before[at]) for at in np.flatnonzero(seen > Transition.TESTED)]
            if (tested := seen == Transition.TESTED).any():
                faults += self._test(rows[tested], before[tested], after[tested])
        for _, row, _ in faults:
            self.violated[row] = True
        for fault in faults:
            self._report(*fault)

    def _test(self, rows: Array, before: Array, after: Array) -> list[tuple[str, int, Array]]:
        """For transitions of one sample: the reason, the episode and the first state of each that contradicts the
        model."""
        shield = self.shield
        strayed, low, high = shield.inverse.draws(before, self.actions[rows], after)
        unlikely = shield.bets.settle(self._wealth, rows, low, high) * shield.false_alarms >= 1
        return [
            (REASONS[Breach.STRAYED.name] if strayed[at] else UNLIKELY_NOISE, rows[at], before[at])
            for at in (strayed | unlikely).nonzero()[0].tolist()
        ]

    def _report(self, reason: str, row: int, before: Array) -> None:
        step, after = int(self._ledger.decisions[row]) - 1, self.states[row].tolist()
        event = Event("violation", reason, step, before.tolist(), None, int(self.actions[row]), after)
        report_violation(
            self.shield, self.record, event, "the risk is not promised", "Correct the model or its [noise]"
        )


class RiskEpisode:
    """Made by `RiskShield.start`, and used as any `Episode`: call `filter` and `observe` in turn."""

    step_bound = None  # Under noise no number of actions is sure.

    def __init__(self, shield: RiskShield, state: Array, record: Record) -> None:
        self.shield, self.record, self._row = shield, record, np.zeros(1, int)
        self._one = RiskEpisodes(shield, 1, record)
        self.intervened = False
        self._one.start(state[None], self._row)

    @property
    def state(self) -> Array:
        return np.array(self._one.states[0])

    @property
    def status(self) -> Status:
        return Status(self._one.statuses[0])

    @property
    def done(self) -> bool:
        """The promise has been kept, and has ended."""
        return self.status == Status.GOAL

    @property
    def failed(self) -> bool:
        """The promise has been seen to fail, as the risk allows now and then."""
        return self.status >= OUTSIDE

    @property
    def violated(self) -> bool:
        return bool(self._one.violated[0])

    @property
    def action(self) -> int:
        return int(self._one.actions[0])

    @property
    def step(self) -> int:
        return int(self._one.steps[0])

    @property
    def spare(self) -> float:
        """How much risk the agent may still spend."""
        return float(self._one.spare[0])

    @property
    def spent(self) -> float:
        return float(self._one.spent[0])

    @property
    def inputs(self) -> Array:
        """After `filter`: the inputs to apply for the next sample."""
        return np.asarray(self._one.inputs(self._row)[0])

    def allowed(self) -> Array:
        return np.asarray(self._one.allowed()[0])

    def filter(self, proposal: Any) -> int:
        """The index of the action to execute: the proposal if the spare risk pays for it, else the least risky."""
        given = np.asarray(proposal)
        chosen = given if given.ndim else self.shield.index(given.item())
        executed, changed = self._one.filter(np.array([chosen]), self._row)
        self.intervened = bool(changed[0])
        return int(executed[0])

    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples. Raises Violation."""
        self._one.observe(self.shield.read(state, rows=False)[None], self._row, samples)
