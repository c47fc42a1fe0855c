"""Many episodes side by side, with one call of the shield for all of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from safeagent.compiling.jit import lean_kernel
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.shield import memory as m
from safeagent.shield.episode import explain, report, require_finite
from safeagent.shield.machine import FLOATS
from safeagent.shield.memory import BREACH_UNIT, OUTSIDE, WHOLE_ACTION
from safeagent.shield.passing import Passing, Ruling
from safeagent.shield.record import Record
from safeagent.shield.steps import begin, see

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


class Episodes(ABC):
    """As `Episode`, with a leading axis. Each call takes arrays for all rows, and acts on the indices in `rows`."""

    _states: Any  # The columns of the memories that hold the measured states,
    _inputs: slice  # the inputs,
    _broken: int  # and whether there has been a violation.

    def __init__(self, shield: Shield, memories: Array, record: Record, single: bool) -> None:
        self.shield, self.record, self._memories, self._single = shield, record, memories, single
        self.rng = np.random.default_rng()
        self._codes, self._decisions = np.zeros((2, len(memories)), np.int64)
        self._troubled, self._shape = False, (len(memories), len(shield.states))
        self._before, self._executed = np.empty(0), np.empty(0)
        self.seen = np.empty(0)  # The states last given, for all rows.
        self._samples, self._passing, self._decided = 0, cast(Passing | None, None), np.empty(0, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._samples:
            self.defer_steps(self._samples)

    def defer_steps(self, samples: int) -> None:
        """Promise that each `filter` of actions is followed at once by `observe`, after so many samples.

        Rows that need no decision then begin their action only in `observe`: see passing.py.
        """
        plain, ruling = self._ruler()
        if plain is not None and plain.freedom.probability is None:
            self._samples = samples
            self._passing = Passing(plain, self._memories, self._decisions, self._broken, ruling, samples)

    def _ruler(self) -> tuple[Shield | None, Ruling | None]:
        """The shield whose tables decide, if there is one, and under recovery when they do."""
        return self.shield, None

    @abstractmethod
    def _enter(self, states: Array, rows: Array) -> bool:
        """As `_see`, for the first states, which go on with the parameters."""

    @abstractmethod
    def _see(self, states: Array, rows: Array, samples: float) -> bool:
        """Set the codes, as `steps.see` returns them. True if one of them is not below OUTSIDE."""

    @abstractmethod
    def _begin(self, actions: Array, rows: Array) -> None:
        """Overwrite each proposal with the action that starts."""

    @abstractmethod
    def _hold(self, proposals: Array, rows: Array) -> Array:
        """The inputs that start, in the type of the proposals."""

    @abstractmethod
    def _require_in_time(self, rows: Array) -> None: ...

    @abstractmethod
    def allowed(self) -> Array: ...

    @property
    def violated(self) -> Array:
        return self._memories[:, self._broken] > 0 if self._troubled else np.zeros(len(self._memories), bool)

    @property
    def statuses(self) -> Array:
        """The Status of each row, as its number."""
        return self._memories[:, m.STATUS].astype(np.int64)

    @property
    def actions(self) -> Array:
        """The action under way in each row, or HELD."""
        return self._memories[:, m.ACTION].astype(int)

    def inputs(self, rows: Array) -> Array:
        inputs = self._memories[:, self._inputs].copy()
        self._require_applicable(inputs, rows)
        return inputs

    def _require_applicable(self, inputs: Array, rows: Array) -> None:
        if np.count_nonzero(finite := np.isfinite(inputs)) == inputs.size:
            return
        for row in rows[~finite[rows].all(axis=1)]:
            require_finite(self.shield, inputs[row].tolist(), self._before[row])

    def _take(self, states: Any, rows: Array) -> Array:
        """Read the states, and toss the coins that are due."""
        shield, usual = self.shield, type(states) is Array and states.shape == self._shape and states.dtype in FLOATS
        states = states.copy() if usual else shield.read(states, singles=True)
        if states.shape[:-1] != self._codes.shape:
            raise ModelError(f"expected {len(self._codes)} states, and got an array of shape {states.shape}.")
        if shield.freedom.probability is not None:
            due = rows[shield.tosses(self._memories[rows])]
            self._memories[due, m.COIN] = self.rng.random(len(due))
        self.seen = states
        return states

    @ieee()
    def start(self, states: Array, rows: Array) -> None:
        """If the task has parameters, each state goes on with its own: see `Shield.with_parameters`."""
        if self.shield.parameters:
            states = self.shield.with_parameters(self.shield.read(states, singles=True), None)
        self._memories[rows], self._decisions[rows] = 0, 0
        self._memories[rows, m.ROUNDING] = m.SINGLE * self._single
        self.record.episodes += len(rows)
        if self._enter(self._take(states, rows), rows):
            self._conclude(rows)
        if self.shield.freedom.deadline is not None:
            self._require_in_time(rows)

    def observe(self, states: Any, rows: Array, samples: int | None) -> None:
        """The parameters stay as they began, whatever follows the states."""
        states = self._take(states, rows)
        if self.shield.parameters:
            states = np.ascontiguousarray(states[:, : len(self.shield.states)])
        if self._passing is not None and (deferred := self._passing.count):
            rows, late = self._decided, self._passing.take_steps(states)
            self.record.steps += deferred - len(late)
            if len(late):
                self._filter(self._executed, late)
                rows = np.union1d(rows, late)
        if len(rows):
            with ieee():
                if self._see(states, rows, float(samples or WHOLE_ACTION)):
                    self._conclude(rows)

    def _conclude(self, rows: Array) -> None:
        """Report each violation, and raise where nothing is allowed."""
        shield, statuses, self._troubled = self.shield, self.statuses, True
        for row in rows[self._codes[rows] >= OUTSIDE]:
            if (code := int(self._codes[row])) >= BREACH_UNIT:
                moved = self._before[row].tolist(), self._executed[row].tolist(), self.seen[row].tolist()
                report(shield, self.record, code, int(self._decisions[row]) - 1, *moved)
            if statuses[row] >= OUTSIDE:
                shield.require_fallback(self.seen[row], statuses[row])

    def _refused(self, statuses: Array, rows: Array) -> Array:
        """Where the guarantee does not apply. Raises if that is in one of `rows`, and there is no fallback."""
        refused = (statuses >= OUTSIDE) | (self.violated & (self.shield.on_violation == "stop"))
        for row in rows[refused[rows]][:1]:
            self.shield.require_fallback(self._before[row], statuses[row])
        return refused

    def filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        """What to execute for a vector of indices or a matrix of inputs, and where that differs from the proposal."""
        if self._passing is None or proposals.shape != self._codes.shape or proposals.dtype.kind not in "iu":
            return self._filter(proposals, rows)
        self._executed = proposals.astype(np.int64)
        rows = self._decided = self._passing.defer(self._executed, np.ascontiguousarray(rows, np.int64))
        return self._filter(proposals, rows) if len(rows) else (self._executed.copy(), np.zeros(len(proposals), bool))

    @ieee()
    def _filter(self, proposals: Array, rows: Array) -> tuple[Array, Array]:
        shield, statuses = self.shield, self.statuses
        self._before = self._memories[:, self._states].copy()
        refused = self._refused(statuses, rows) if self._troubled else np.zeros(len(statuses), bool)
        if proposals.ndim == 2:
            executed = self._hold(proposals, rows)
            self._require_applicable(executed, rows)
            changed = np.zeros(len(executed), bool)
            changed[rows] = (executed != proposals).any(axis=1)[rows]
        else:
            executed = proposals.astype(np.int64)
            if proposals.dtype.kind not in "iu" or np.count_nonzero(executed.view(np.uint64) >= len(shield.actions)):
                raise ModelError(f"an action is an index from 0 to {len(shield.actions) - 1}, and got {proposals}.")
            self._begin(executed, rows)
            changed = executed != proposals
        self._executed = executed.copy()
        if self._troubled or np.count_nonzero(changed):
            self._note(rows[(changed | refused)[rows]], statuses, refused, proposals)
        self._decisions[rows] += 1
        self.record.steps += len(rows)
        return executed, changed

    def _note(self, noted: Array, statuses: Array, refused: Array, proposals: Array) -> None:
        """Record an event for each of these rows."""
        causes = 2 * statuses[noted] + refused[noted]
        for cause in sorted(set(causes.tolist())):
            alike = noted[causes == cause]
            columns = [column[alike].tolist() for column in (self._decisions, self._before, proposals, self._executed)]
            self.record.add_all(*explain(bool(cause % 2), cause // 2), columns)


class PlainEpisodes(Episodes):
    """Those of a shield without recovery."""

    def __init__(self, shield: Shield, count: int, record: Record, single: bool) -> None:
        super().__init__(shield, shield.memory(count), record, single)
        layout, self._broken, self._feedback = shield.rule.layout, m.BROKEN, not all(shield.rule.holdable)
        self._allowed, self._states, self._inputs = (
            slice(entries.start, entries.stop) for entries in (layout.allowed, layout.state, layout.inputs)
        )
        nothing = np.empty(0, np.int64)  # What a step needs is compiled now, and not in the first one.
        self._begin(nothing, nothing)
        if inputs := len(shield.formulation.core.inputs):
            self._hold(np.zeros((count, inputs)), nothing)

    def _enter(self, states: Array, rows: Array) -> bool:
        return self._see(states, rows, WHOLE_ACTION)

    def _see(self, states: Array, rows: Array, samples: float) -> bool:
        return bool(_see_all(self.shield.tables, self._memories, rows, states, samples, self._codes))

    def _begin(self, actions: Array, rows: Array) -> None:
        _begin_all(self.shield.tables, self._memories, rows, actions)

    def _hold(self, proposals: Array, rows: Array) -> Array:
        return self.shield.held_inputs.filter_rows(self._memories, proposals, rows)

    def _require_in_time(self, rows: Array) -> None:
        for row in rows[self._memories[rows, m.TOO_FAR] > 0]:
            self.shield.require_in_time(self._memories[row])

    def _require_applicable(self, inputs: Array, rows: Array) -> None:
        super()._require_applicable(inputs, rows)
        for row in rows if self._feedback else ():
            self.shield.held_inputs.require_holdable(self._memories[row])

    def allowed(self) -> Array:
        return self._memories[:, self._allowed] > 0
