"""What an algorithm may ask of a problem, and the answers for a formulation behind its shield."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeagent.jit import kernel
from safeagent.model import graph as g
from safeagent.model.document import as_text
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import GOAL, INADMISSIBLE, Simulator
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
    def root(self, start: Any) -> Array:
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
def _consult(tables: Array, rows: Array) -> tuple[Array, Array, Array]:
    """For each row: the actions that the shield allows, the budget spent after each, and L (inf if not certified)."""
    states, actions = tables[kernels.STATES], tables[kernels.ACTIONS]
    allowed, spent = np.zeros((len(rows), actions), np.bool_), np.zeros((len(rows), actions))
    values, memory, copy = np.full(len(rows), np.inf), np.empty(tables[kernels.SIZE]), np.empty(tables[kernels.SIZE])
    for i in range(len(rows)):
        memory.fill(0.0)
        if rows.shape[1] > states:
            memory[STEP], memory[SPENT] = rows[i, states], rows[i, states + 1]
        if kernels.observe(tables, memory, rows[i]) >= OUTSIDE:
            continue
        values[i] = memory[VALUE]
        for action in range(actions):
            allowed[i, action] = memory[ALLOWED + action] > 0
            if allowed[i, action] and rows.shape[1] > states:
                for entry in range(len(memory)):
                    copy[entry] = memory[entry]
                kernels.act(tables, copy, action)
                spent[i, action] = copy[SPENT]
    return allowed, spent, values


class ModelSpace(Space):
    """A row is the state and, if the shield grants any freedom, its clock and the budget spent.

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
        self.core = core = core if only is None else replace(core, actions=(core.actions[only],))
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
        if shield and shield.certificate and shield.certificate.tasks[0].cells.rank is not None:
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
        return _consult(self.shield.tables, np.ascontiguousarray(rows[:, : self._states]))[2]

    @cached_property
    def _standing(self) -> Estimate:
        """1 in the goal, 0 in another state that a plan may start from, and -1 elsewhere."""
        task = self.core.tasks[0]
        elsewhere = g.ite(self.core.in_range, g.ZERO, -g.ONE)
        return self.compiled(g.ite(task.safe, g.ite(task.goal or g.FALSE, g.ONE, elsewhere), -g.ONE))

    def root(self, start: Any, step: int = 0, spent: float = 0.0) -> Array:
        state = read_state(self.formulation, start)
        rows = np.array([[*state, min(step, self._last_step), spent] if self._remembers else state])
        standing = self._standing(rows)[0]
        if standing < 0 or (self.prunes and standing == 0 and self.certified_value(rows)[0] == np.inf):
            place = "unsafe or outside the declared ranges" if standing < 0 else "outside the certified region"
            where = ", ".join(f"{name} = {x:g}" for name, x in zip(self.formulation.states, state, strict=True))
            raise ModelError(f"start: {where} is {place}. Give another start.")
        return rows

    def in_goal(self, rows: Array) -> Array:
        return self._standing(rows) > 0

    def _children(self, rows: Array) -> Children:
        allowed = np.ones((len(rows), len(self.core.actions)), bool)
        if self.shield and self.prunes:
            allowed, spent, _ = _consult(self.shield.tables, rows)
        parent, action = np.divmod(np.flatnonzero(allowed), allowed.shape[1])
        ends, cost, samples, flags = self.simulator.run(rows[:, : self._states].take(parent, axis=0), action)
        self.effort += int(samples.sum()) * float(self.core.period)
        if self._remembers:
            clock = np.minimum(rows[parent, self._states] + 1, self._last_step)
            ends = np.column_stack([ends, clock, spent[parent, action]])
        children, faults = Children(parent, action, ends, cost, (flags & GOAL) > 0), flags & INADMISSIBLE
        return children.only(np.flatnonzero(faults == 0)) if faults.any() else children

    def state(self, row: Array) -> Any:
        return row[: self._states].copy()

    def label(self, row: Array, action: int) -> Any:
        return self.core.actions[action].name
