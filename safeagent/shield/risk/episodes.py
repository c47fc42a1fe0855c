"""Runs behind a shield that spends a risk: their clocks, their budgets and their monitors."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.steps.enclosure import down
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield.memory import OUTSIDE, REASONS, Breach, Status
from safeagent.shield.record import Event, Record, report_violation

if TYPE_CHECKING:
    from safeagent.shield.risk.shield import RiskShield

Array = np.ndarray

UNLIKELY_NOISE = "the noise does not have its stated distribution"
_TOO_RISKY = "the proposal would spend more risk than is left"


class RiskEpisodes:
    """Many episodes side by side. Each call takes arrays for all of them, and acts on the indices in `rows`.

    The prices hold only if each action is paid for once, so `filter` and `observe` must take turns in every row.
    """

    def __init__(self, shield: RiskShield, count: int, record: Record) -> None:
        self.shield, self.record, self._core = shield, record, shield.formulation.core
        self.rng: Any = None  # The wrappers seed this. Nothing here is random.
        self.seen = np.zeros((count, len(shield.states)))  # The states last given.
        self.states = self.seen.copy()  # The same, with angles wrapped.
        self.statuses, self.violated = np.full(count, int(Status.NOT_FINITE)), np.zeros(count, bool)
        self.spare, self.spent = np.zeros((2, count))
        self._under_way = np.zeros(count, bool)  # Between `filter` and `observe`.
        self.actions, self.steps, self._samples, self._decisions, self._played = np.zeros((5, count), int)
        self._prices = np.zeros((count, len(shield.actions)))
        self._wealth = np.zeros((count, *shield.bets.shape))

    def _read(self, states: Any) -> Array:
        states = self.shield.read(states)
        if states.shape != self.seen.shape:
            raise ModelError(f"expected {len(self.seen)} states, and got an array of shape {states.shape}.")
        self.seen = states
        return self.shield.wrapped(states)

    @ieee()
    def start(self, states: Any, rows: Array) -> None:
        self.states[rows] = self._read(states)[rows]
        for column in (self.spent, self.violated, self.steps, self._samples, self._decisions, self._played):
            column[rows] = 0
        self._wealth[rows], self._under_way[rows] = 0, False
        self.statuses[rows], self.spare[rows] = self.shield.beginning(self.states[rows])
        self.record.episodes += len(rows)
        self._price(rows)
        self._require_promise(rows)

    def _price(self, rows: Array) -> None:
        self._prices[rows] = self.shield.prices_at(self.states[rows], self.statuses[rows], self.steps[rows])
        stuck = (self.statuses[rows] == Status.CERTIFIED) & ~(self._prices[rows] <= self.spare[rows, None]).any(1)
        self.statuses[rows[stuck]] = Status.UNCERTIFIED

    def _refused(self, rows: Any) -> Array:
        """Where the guarantee does not apply."""
        return np.asarray(
            (self.statuses[rows] >= OUTSIDE) | (self.violated[rows] & (self.shield.on_violation == "stop"))
        )

    def _require_promise(self, rows: Array) -> None:
        for row in rows[self._refused(rows)][:1]:
            self.shield.require_fallback(self.states[row], self.statuses[row], self._samples[row] > 0)

    def allowed(self, rows: Any = slice(None)) -> Array:
        """Booleans by episode and action. Within an action, only that one."""
        menu = np.arange(len(self.shield.actions))
        masks = self._prices[rows] <= self.spare[rows, None]
        masks = np.where(self.statuses[rows, None] == Status.RUNNING, menu == self.actions[rows, None], masks)
        return np.where(self._refused(rows)[:, None], menu == self.shield.fallback, masks)

    @ieee()
    def filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        """What to execute for a vector of indices, and where that differs from the proposal."""
        shield = self.shield
        if proposals.ndim != 1 or proposals.dtype.kind not in "iu":
            raise ModelError(
                "a risk is proved for the actions of the menu, so propose the index of one, and not inputs. "
                "A wrapper does that with menu=True."
            )
        if proposals.min() < 0 or proposals.max() >= len(shield.actions):
            raise ModelError(f"an action is an index from 0 to {len(shield.actions) - 1}, and got {proposals}.")
        if self._under_way[rows].any():
            raise ModelError("`filter` was called twice in a row. Pass the next state to `observe` in between.")
        self._require_promise(rows)
        masks, refused, statuses = self.allowed(rows), self._refused(rows), self.statuses[rows]
        changed = np.zeros(len(proposals), bool)
        changed[rows] = ~masks[np.arange(len(rows)), proposals[rows]] & masks.any(1)
        executed = proposals.astype(np.int64)
        own = changed[rows]
        cheapest = np.where(masks[own], self._prices[rows[own]].clip(max=1), np.inf).argmin(1)
        executed[rows[own]] = cheapest
        paying = rows[(statuses == Status.CERTIFIED) & ~refused]
        price = self._prices[paying, executed[paying]]
        self.spare[paying], self.spent[paying] = down(self.spare[paying] - price), self.spent[paying] + price
        self.actions[rows], self._under_way[rows] = executed[rows], True
        self.steps[rows] += statuses != Status.RUNNING
        running = statuses == Status.RUNNING
        for kind, reason, which in (
            ("fallback", "nothing is promised any more", refused),
            ("intervention", "an action that has started runs to its end", own & ~refused & running),
            ("intervention", _TOO_RISKY, own & ~refused & ~running),
        ):
            if len(noted := rows[which]):
                columns = (self._decisions, self.states, proposals, executed)
                self.record.add_all(kind, reason, [column[noted].tolist() for column in columns])
        self._decisions[rows] += 1
        self.record.steps += len(rows)
        return executed, changed

    def _require_under_way(self, rows: Array) -> None:
        if not self._under_way[rows].all():
            raise ModelError("no action is under way. Call `filter` first, so that its risk is paid for.")

    def inputs(self, rows: Array) -> Array:
        self._require_under_way(rows)
        inputs = np.zeros((len(self.states), len(self._core.inputs)))
        inputs[rows] = self.shield.inputs_at(self.states[rows], self.actions[rows])
        return inputs

    @ieee()
    def observe(self, states: Any, rows: Array, samples: int | None) -> None:
        """A failure is no violation, since the risk allows it. It ends the promise, so the next `filter` is refused."""
        if samples is not None and not (isinstance(samples, Integral) and samples >= 1):
            raise ModelError(f"samples={samples!r}: give the number of samples since the last state, at least 1.")
        self._require_under_way(rows)
        shield, after, whole = self.shield, self._read(states)[rows], self._core.samples
        before, going = self.states[rows], self.statuses[rows] < Status.GOAL
        left = whole - self._samples[rows] % whole
        passed = left if samples is None else np.full(len(rows), samples)
        self.states[rows], self._under_way[rows] = after, False
        self._samples[rows] += passed
        statuses = shield.statuses_at(after)
        statuses[(statuses == Status.CERTIFIED) & (passed < left)] = Status.RUNNING
        if (limit := shield.prices.samples) is not None:
            late = (statuses < Status.GOAL) & (self._samples[rows] >= limit)
            statuses[late] = Status.UNCERTIFIED if self._core.promise.has_goal else Status.GOAL
        self.statuses[rows[going]] = statuses[going]
        self._price(rows)

        watched = going & ~self.violated[rows]
        breaches = {REASONS[Breach.OVERRAN.name]: watched & (passed > left)}
        breaches[REASONS[Status.NOT_FINITE.name]] = watched & (statuses == Status.NOT_FINITE)
        if (tested := watched & (passed == 1) & (statuses != Status.NOT_FINITE)).any():
            for reason, found in self._test(rows[tested], before[tested], after[tested]).items():
                breaches[reason] = np.zeros(len(rows), bool)
                breaches[reason][tested] = found
        faults = [(k, reason) for reason, found in breaches.items() for k in np.flatnonzero(found).tolist()]
        self.violated[rows[[k for k, _ in faults]]] = True
        for k, reason in faults:
            self._report(reason, rows[k], before[k])

    def _test(self, rows: Array, before: Array, after: Array) -> dict[str, Array]:
        """For transitions of one sample: which of them contradict the model, by reason."""
        strayed, first, last = self.shield.inverse.draws(before, self.actions[rows], after)
        wealth = self._wealth[rows] = self.shield.bets.settle(self._wealth[rows], self._played[rows], first, last)
        self._played[rows] += 1
        unlikely = wealth.sum((1, 2)) * self.shield.false_alarms >= 1
        return {REASONS[Breach.STRAYED.name]: strayed, UNLIKELY_NOISE: unlikely & ~strayed}

    def _report(self, reason: str, row: int, before: Array) -> None:
        step, after = int(self._decisions[row]) - 1, self.states[row].tolist()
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
        chosen = proposal if np.ndim(proposal) else self.shield.index(np.asarray(proposal).item())
        executed, changed = self._one.filter(np.array([chosen]), self._row)
        self.intervened = bool(changed[0])
        return int(executed[0])

    def observe(self, state: Any, samples: int | None = None) -> None:
        """Take the state at the end of the action, or after this many of its samples. Raises Violation."""
        self._one.observe(self.shield.read(state, rows=False)[None], self._row, samples)
