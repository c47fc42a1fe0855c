"""Many episodes side by side, with one call of the shield for all of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.compiling.jit import lean_kernel
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.episode import BREACH_UNIT, begin, explain, report, require_finite, see
from safeagent.shield.memory import OUTSIDE, WHOLE_ACTION
from safeagent.shield.record import Record

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray


@lean_kernel
def _see_all(tables: Array, memories: Array, rows: Array, states: Array, samples: float, codes: Array) -> bool:
    trouble = False
    for row in rows:
        codes[row] = see(tables, memories[row], states[row], samples)
        trouble |= codes[row] >= OUTSIDE
    return trouble


@lean_kernel
def _begin_all(tables: Array, memories: Array, rows: Array, actions: Array) -> None:
    for row in rows:
        actions[row] = begin(tables, memories[row], actions[row])


class Episodes:
    """As `Episode`, with a leading axis. Each call takes arrays for all rows, and acts on the indices in `rows`."""

    def __init__(self, shield: Shield, count: int, record: Record, single: bool) -> None:
        self.shield, self.record, self._single = shield, record, single
        self.rng = np.random.default_rng()
        self._memories, self._codes = shield.memory(count), np.zeros(count, np.int64)
        self._decisions = np.zeros(count, np.int64)
        self._troubled = False
        self._before, self._executed = np.empty(0), np.empty(0)
        self.seen = np.empty(0)  # The states last given, for all rows.
        self._feedback = not all(shield.rule.holdable)
        nothing = np.empty(0, np.int64)  # What a step needs is compiled now, and not in the first one.
        _begin_all(shield.tables, self._memories, nothing, nothing)
        if inputs := len(shield.formulation.core.inputs):
            shield.held_inputs.filter_rows(self._memories, np.zeros((count, inputs)), nothing)

    def _read(self, entries: range) -> Array:
        return self._memories[:, entries.start : entries.stop]

    @property
    def violated(self) -> Array:
        return self._memories[:, m.BROKEN] > 0

    @property
    def statuses(self) -> Array:
        """The Status of each row, as its number."""
        return self._codes % BREACH_UNIT

    @property
    def actions(self) -> Array:
        """The action under way in each row, or HELD."""
        return self._memories[:, m.ACTION].astype(int)

    def inputs(self, rows: Array) -> Array:
        inputs = self._read(self.shield.rule.layout.inputs).copy()
        self._require_applicable(inputs, rows)
        return inputs

    def _require_applicable(self, inputs: Array, rows: Array) -> None:
        for row in rows[~np.isfinite(inputs[rows]).all(axis=1)]:
            require_finite(self.shield, inputs[row].tolist(), self._before[row])
        for row in rows if self._feedback else ():
            self.shield.held_inputs.require_holdable(self._memories[row])

    def allowed(self) -> Array:
        return self._read(self.shield.rule.layout.allowed) > 0

    def start(self, states: Array, rows: Array) -> None:
        """If the task has parameters, each state goes on with its own: see `Shield.with_parameters`."""
        if self.shield.parameters:
            states = self.shield.with_parameters(self.shield.read(states, singles=True), None)
        self._memories[rows], self._decisions[rows] = 0, 0
        self._memories[rows, m.ROUNDING] = m.SINGLE * self._single
        self.record.episodes += len(rows)
        self.observe(states, rows, None)
        for row in rows if self.shield.freedom.deadline is not None else ():
            self.shield.require_in_time(self._memories[row])

    @ieee()
    def observe(self, states: Any, rows: Array, samples: int | None) -> None:
        shield, states = self.shield, self.shield.read(states, singles=True)
        if states.shape[:-1] != self._codes.shape:
            raise ModelError(f"expected {len(self._codes)} states, and got an array of shape {states.shape}.")
        self.seen = states
        if shield.freedom.probability is not None:
            due = rows[shield.tosses(self._memories[rows])]
            self._memories[due, m.COIN] = self.rng.random(len(due))
        if not _see_all(shield.tables, self._memories, rows, states, float(samples or WHOLE_ACTION), self._codes):
            return
        self._troubled = True
        for row in rows[self._codes[rows] >= OUTSIDE]:
            code = int(self._codes[row])
            if code >= BREACH_UNIT:
                moved = self._before[row].tolist(), self._executed[row].tolist(), states[row].tolist()
                report(shield, self.record, code, int(self._decisions[row]) - 1, *moved)
            if code % BREACH_UNIT >= OUTSIDE:
                shield.require_fallback(states[row], code % BREACH_UNIT)

    def _refused(self, statuses: Array, rows: Array) -> Array:
        """Where the guarantee does not apply. Raises if that is in one of `rows`, and there is no fallback."""
        refused = (statuses >= OUTSIDE) | (self.violated & (self.shield.on_violation == "stop"))
        for row in rows[refused[rows]][:1]:
            self.shield.require_fallback(self._before[row], statuses[row])
        return refused

    @ieee()
    def filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        """What to execute for a vector of indices or a matrix of inputs, and where that differs from the proposal."""
        shield, statuses = self.shield, self.statuses
        self._before = self._read(shield.rule.layout.state).copy()
        refused = self._refused(statuses, rows) if self._troubled else np.zeros(len(statuses), bool)
        if proposals.ndim == 2:
            executed = shield.held_inputs.filter_rows(self._memories, proposals, rows)
            self._require_applicable(executed, rows)
            changed = np.zeros(len(executed), bool)
            changed[rows] = (executed != proposals).any(axis=1)[rows]
        else:
            executed = proposals.astype(np.int64)
            if proposals.dtype.kind not in "iu" or executed.view(np.uint64).max() >= len(shield.actions):
                raise ModelError(f"an action is an index from 0 to {len(shield.actions) - 1}, and got {proposals}.")
            _begin_all(shield.tables, self._memories, rows, executed)
            changed = executed != proposals
        self._executed = executed.copy()
        noted = rows[(changed | refused)[rows]]
        causes = 2 * statuses[noted] + refused[noted]
        for cause in sorted(set(causes.tolist())):
            alike = noted[causes == cause]
            columns = [column[alike].tolist() for column in (self._decisions, self._before, proposals, executed)]
            self.record.add_all(*explain(bool(cause % 2), cause // 2), columns)
        self._decisions[rows] += 1
        self.record.steps += len(rows)
        return executed, changed
