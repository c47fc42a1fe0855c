"""What an algorithm may ask of a problem, and the answers for a formulation behind its shield."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeagent.compiling.jit import kernel
from safeagent.model import graph as g
from safeagent.model.document import as_text
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import CUT_AFTER, GOAL, INADMISSIBLE, Simulator, samples_elapsed, samples_within
from safeagent.numeric.starts import read_state
from safeagent.shield import kernels
from safeagent.shield.memory import ALLOWED, OUTSIDE, SPENT, STEP, VALUE
from safeagent.shield.shield import Shield

Array = np.ndarray
Estimate = Callable[[Array], Array]  # A number for each row.

_BATCH = 1024
_ROUND = 2_000_000  # The most integration steps asked for at once, so that the limits are looked at often.


class Children(NamedTuple):
    """The admissible, allowed actions from some rows, in the order of those rows and then of the actions."""

    parent: Array
    action: Array
    rows: Array
    cost: Array
    goal: Array

    def only(self, chosen: Array) -> Children:
        return Children(*(part.take(chosen, axis=0) for part in self))


class Space(ABC):
    """A node is a row of doubles. Two nodes with the same row have the same future."""

    batch: int  # How many nodes it pays to expand at once.
    lyapunov: Estimate | None
    stated: Estimate | None  # The problem's own heuristic, as it was written.
    expansions = 0
    effort = 0.0  # The time simulated, or the successors made.
    bytes = 0  # What the space itself has had to remember.

    @abstractmethod
    def root(self, start: Any, parameters: Mapping[Any, Any] | None = None) -> Array:
        """A matrix of one row."""

    @abstractmethod
    def in_goal(self, rows: Array) -> Array: ...

    @abstractmethod
    def _children(self, rows: Array) -> Children: ...

    @abstractmethod
    def estimate(self, function: Any) -> Estimate:
        """A user's function of the state, on rows."""

    @abstractmethod
    def state(self, row: Array) -> Any:
        """A row in the user's terms."""

    @abstractmethod
    def label(self, row: Array, action: int) -> Any:
        """An action in the user's terms."""

    def expand(self, rows: Array) -> Children:
        self.expansions += len(rows)
        children = self._children(rows)
        sound = np.isfinite(children.cost) & (children.goal | (children.cost >= 0))
        if not sound.all():
            row, first = rows[children.parent[sound.argmin()]], sound.argmin()
            raise ModelError(
                f"the action {self.label(row, children.action[first])!r} costs {children.cost[first]:g} from the state "
                f"{self.state(row)}. Search needs running costs that are finite and not negative."
            )
        return children


@kernel
def _consult(tables: Array, states: Array, used: Array) -> tuple[Array, Array, Array]:
    """For each state: the actions that the shield allows, the budget spent after each, and L (inf if not certified).

    `used` has the actions taken so far and the budget spent, or no columns if the shield grants no freedom.
    """
    actions, size = tables[kernels.ACTIONS], tables[kernels.SIZE]
    allowed, spent = np.zeros((len(states), actions), np.bool_), np.zeros((len(states), actions))
    values, memory, copy = np.full(len(states), np.inf), np.empty(size), np.empty(size)
    for i in range(len(states)):
        memory.fill(0.0)
        if used.shape[1]:
            memory[STEP], memory[SPENT] = used[i, 0], used[i, 1]
        if kernels.observe(tables, memory, states[i]) >= OUTSIDE:
            continue
        values[i] = memory[VALUE]
        for action in range(actions):
            allowed[i, action] = memory[ALLOWED + action] > 0
            if allowed[i, action] and used.shape[1]:
                for entry in range(len(memory)):
                    copy[entry] = memory[entry]
                kernels.act(tables, copy, action)
                spent[i, action] = copy[SPENT]
    return allowed, spent, values


class ModelSpace(Space):
    """A row has a value for each of `core.names`. If the shield grants any freedom, the actions taken and the budget
    spent follow. Under `task.within` it ends with the samples that are left.

    The shield prunes the tree if `prunes`; otherwise it only tells where its certificate applies. Whatever is
    uncertain takes its nominal value. With `only`, that is the one action.
    """

    def __init__(
        self, formulation: Formulation, shield: Shield | None = None, prunes: bool = True, only: int | None = None
    ) -> None:
        core = formulation.core
        if not core.tasks or core.tasks[0].goal is None:
            raise ModelError("search needs a goal to plan for. Add task.goal.")
        self.formulation, self.shield, self.prunes = formulation, shield, prunes and shield is not None
        self.proof = shield.certificate.tasks[0] if shield and shield.certificate else None
        self.core = core = core if only is None else replace(core, actions=(core.actions[only],))
        self._shown = len(formulation.states)
        self.simulator, self._states = Simulator(core, _BATCH), len(core.states)
        steps = len(core.actions) * core.samples * self.simulator.substeps
        self.batch = max(1, min(_BATCH, _ROUND // steps))
        size = len(g.order(core.dynamics))
        self.work_per_expansion = steps * (4 + size / 3) + 150 * len(core.actions)  # In about nanoseconds.
        freedom = shield.freedom if shield and prunes else None
        self._remembers = bool(freedom and (freedom.free_steps or freedom.budget or freedom.deadline is not None))
        # Once the free steps are over the clock no longer matters, and stopping it lets equal states merge.
        self._last_step = np.inf if freedom is None or freedom.deadline is not None else freedom.free_steps
        self.stated = None if core.heuristic is None else self.compiled(core.heuristic)
        self.lyapunov = None if (L := core.tasks[0].lyapunov) is None else self.compiled(L)
        if self.proof is not None and not self.proof.uses_lyapunov:
            self.lyapunov = self.certified_value

    def compiled(self, expression: g.Expr) -> Estimate:
        function = Compiled([expression], self.core.symbols, fast=True)
        return lambda rows: function(rows[:, : self._states])[:, 0]

    def estimate(self, function: Any) -> Estimate:
        if callable(function) and not hasattr(function, "free_symbols"):
            return lambda rows: np.array([function(self.state(row)) for row in rows], float)
        written = self.formulation.replace(search={"heuristic": function if callable(function) else as_text(function)})
        return self.compiled(written.core.heuristic or g.ZERO)

    def certified_value(self, rows: Array) -> Array:
        """The certificate's L, or infinity outside its region."""
        assert self.shield is not None
        return _consult(self.shield.tables, np.ascontiguousarray(rows), np.empty((len(rows), 0)))[2]

    @cached_property
    def _standing(self) -> Estimate:
        """1 in the goal, 0 in another state that a plan may start from, and -1 elsewhere."""
        task = self.core.tasks[0]
        elsewhere = g.ite(self.core.in_range, g.ZERO, -g.ONE)
        return self.compiled(g.ite(task.safe, g.ite(task.goal or g.FALSE, g.ONE, elsewhere), -g.ONE))

    def root(self, start: Any, parameters: Mapping[Any, Any] | None = None, step: int = 0, spent: float = 0.0) -> Array:
        core, state = self.core, read_state(self.formulation, start, parameters)
        elapsed = min(samples_elapsed(core, state) or step * core.samples, samples_within(core))
        if core.clock:
            state[-1] = float(elapsed * core.period)
        used = [min(step, self._last_step), spent] if self._remembers else []
        rows = np.array([[*state, *used, *([] if core.within is None else [samples_within(core) - elapsed])]])
        standing = self._standing(rows)[0]
        if standing < 0 or (self.prunes and standing == 0 and self.certified_value(rows)[0] == np.inf):
            place = "unsafe or outside the declared ranges" if standing < 0 else "outside the certified region"
            where = ", ".join(f"{name} = {x:g}" for name, x in zip(core.names, state, strict=True))
            raise ModelError(f"start: {where} is {place}. Give another start.")
        return rows

    def in_goal(self, rows: Array) -> Array:
        return self._standing(rows) > 0

    def _children(self, rows: Array) -> Children:
        timed, d = self.core.within is not None, self._states
        allowed = np.ones((len(rows), len(self.core.actions)), bool)
        if self.shield and self.prunes:
            allowed, spent, _ = _consult(self.shield.tables, rows, rows[:, d : d + 2 * self._remembers].copy())
        if timed:
            allowed &= rows[:, -1:] > 0
        parent, action = np.divmod(np.flatnonzero(allowed), allowed.shape[1])
        cut = CUT_AFTER * np.minimum(rows[parent, -1], self.core.samples).astype(np.int64) if timed else 0
        ends, cost, samples, flags = self.simulator.run(rows[:, :d].take(parent, axis=0), action + cut)
        self.effort += int(samples.sum()) * float(self.core.period)
        if self._remembers:
            ends = np.column_stack([ends, np.minimum(rows[parent, d] + 1, self._last_step), spent[parent, action]])
        goal, faults = (flags & GOAL) > 0, flags & INADMISSIBLE
        if timed:
            ends = np.column_stack([ends, rows[parent, -1] - samples])
            faults |= ~goal & (ends[:, -1] == 0)
        children = Children(parent, action, ends, cost, goal)
        return children.only(np.flatnonzero(faults == 0)) if faults.any() else children

    def state(self, row: Array) -> Any:
        return row[: self._shown].copy()

    def label(self, row: Array, action: int) -> Any:
        return self.core.actions[action].name
