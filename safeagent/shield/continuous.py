"""Continuous actions: whether inputs held for one sample keep the guarantee, shown afresh from the present state."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from safeagent.check.rules import obligations
from safeagent.check.rules.program import bounded_noise, program
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.check.steps.tape import record
from safeagent.floating import ieee
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled
from safeagent.shield import memory as m
from safeagent.shield import segment
from safeagent.shield.exact_values import doubles_within
from safeagent.shield.machine import FLOAT32, FLOAT64
from safeagent.shield.memory import ACTION, HELD, Status
from safeagent.shield.rule import MAX_TURNS, Rule
from safeagent.shield.segment_flow import FlowSearch, Phase
from safeagent.shield.segment_map import MapSearch
from safeagent.shield.table import UNBOUNDED

Array = np.ndarray
_CHANGED, _WRONG_MODE = segment.CHANGED, segment.WRONG_MODE
_NARROW = 1e-5
_NO_TASK = Task(g.TRUE, None, None, g.TRUE, None, None, "some", Fraction(1))


def with_held_inputs(core: Core) -> Core:
    """The model with its inputs as further states that never change, and one action: a single sample."""
    held = tuple(u.symbol for u in core.inputs)
    return replace(
        core,
        time="step" if core.time == "step" else "sampled",
        states=(*core.states, *core.inputs),
        inputs=(),
        dynamics=core.dynamics + (held if core.time == "step" else (g.ZERO,) * len(held)),
        reset=core.reset + held,
        actions=(Action("held", ()),),
        samples=1,
    )


def limits(inputs: tuple[Variable, ...]) -> Array:
    """The lowest and the highest doubles within each input's limits, and then the same for singles."""
    low, high = np.array([doubles_within(u) for u in inputs]).reshape(-1, 2).T
    with np.errstate(over="ignore"):
        a, b = low.astype(np.float32), high.astype(np.float32)
    a = np.where(a < low, np.nextafter(a, np.float32(np.inf)), a)
    return np.array([low, high, a, np.where(b > high, np.nextafter(b, np.float32(-np.inf)), b)])


def whole_inputs(core: Core) -> list[bool] | None:
    """By input, whether it must be whole for the integer states to stay so. None if not even that will do."""
    counts = [k for k, x in enumerate(core.states) if x.integer]
    changes = [core.dynamics[k] for k in counts]
    if core.time != "step" and any(rate is not g.ZERO for rate in changes):
        return None
    nexts = [y for y in (*changes, *(core.reset[k] for k in counts)) if not y.integer]
    read = g.variables(*nexts)
    whole = g.substitute(nexts, {u.symbol: g.var(u.name, True) for u in core.inputs})
    return [u.symbol in read for u in core.inputs] if all(y.integer for y in whole) else None


def read_inputs(core: Core, proposal: Any) -> Array:
    """A new array of doubles, with a number for each input."""
    try:
        inputs = np.array(proposal, float)
    except (TypeError, ValueError, OverflowError):
        inputs = np.empty(0)
    if not core.inputs:
        raise ModelError(f"{core.name!r} has no inputs. Propose one of its actions, by index or by name.")
    if inputs.shape != (len(core.inputs),):
        raise ModelError(
            f"a proposal is an action's index or name, or a sequence with a number for each input "
            f"({', '.join(u.name for u in core.inputs)}). This is {proposal!r:.200}."
        )
    return inputs


class HeldInputs:
    """Filters inputs for one shield. Nothing carries over from one call to the next."""

    def __init__(self, rule: Rule, tables: Array, deviations: Fraction | None) -> None:
        core, self._rule = rule.core, rule
        self._tables, self._proofs, self._shape = tables, rule.proofs, (len(core.inputs),)
        self._law = slice(rule.layout.inputs.start, rule.layout.inputs.stop)
        # The search keeps every candidate within the limits, so the enclosures need not.
        unlimited = tuple(replace(u, low=None, high=None) for u in core.inputs)
        self._core = replace(_with_parameters_accepted(core), inputs=unlimited)
        if not core.inputs:
            return
        self._loose, self._ranked = bounded_noise(core, deviations), rule.by_cells
        self._whole = whole_inputs(core) if rule.proofs else [False] * len(core.inputs)
        self._laws = Compiled([rule.here(u) for action in core.actions for u in action.law], rule.layout.variables)
        axes = rule.proofs[0].cells.axes if self._ranked else None
        chosen = {name for setpoint in core.setpoints for name in setpoint.states}
        errors = [_geometry(x, exactly=x.integer or x.name in chosen) for x in core.states]
        geometry = np.hstack([errors, np.eye(len(core.states)) if axes is None else axes])
        self._setup = segment.Setup(
            self._laws.address,
            np.vstack([limits(core.inputs), self._whole or [False] * len(core.inputs)]),
            geometry,
            np.array([w.box for w in self._loose], float).reshape(-1, 2),
            int(core.promise.ends_at_goal) if self._ranked else -1,
            2**31 if core.promise.returns_to_goal else 0,
            bool(rule.persist),
        )
        self._search = self._on_map() if core.time == "step" else self._on_flow()

    def _task(self, phase: int) -> tuple[Task, Fraction | None]:
        """What must be kept in a phase, and the level. A table's ranks are read apart from that."""
        tasks = self._core.tasks
        if self._whole is None:  # Only the laws of the menu are known to keep the integer states whole.
            return replace(_NO_TASK, safe=g.FALSE), None
        phase = min(phase, len(tasks) - 1)
        if not self._ranked:
            return tasks[phase], self._proofs[phase].level
        # A cell of rank 0 lies in the goal, so only a flow can leave the goal unnoticed.
        task = tasks[0 if self._core.time == "step" else phase]
        return replace(task, lyapunov=None, decay=None, goal=task.goal if len(tasks) == 1 else None), None

    def _on_map(self) -> MapSearch:
        core = self._core
        held = Action("held", tuple(u.symbol for u in core.inputs))
        roots = [g.TRUE, g.TRUE, g.FALSE, g.ZERO]
        for phase in (1, 0) if self._proofs else ():
            task, level = self._task(phase)
            change = roots[segment.CHANGE] = obligations.change_of(core, task, held)
            step = obligations.step_conditions(core, task, held, level, None, task.lyapunov or g.ZERO, change)
            roots[segment.KEEPS + phase], roots[segment.ENTERS] = step.keeps, step.enters
        if self._ranked:  # The kernel wraps angles far more cheaply than an enclosure does.
            unwrapped = replace(core, states=tuple(replace(x, periodic=False) for x in core.states))
            roots += obligations.successor(unwrapped, held)
        tape = record(roots, [x.symbol for x in (*core.states, *core.inputs, *self._loose)])
        wide = any(w.box[1] - w.box[0] > _NARROW for w in self._loose)  # Slopes pay only beyond mere rounding.
        return MapSearch(self._tables, self._setup, tape, slopes=wide)

    def _on_flow(self) -> FlowSearch:
        core, steps, phases = with_held_inputs(self._core), self._rule.substeps, []
        for task, level in map(self._task, range(len(core.tasks))) if self._proofs else [(_NO_TASK, None)]:
            limit = obligations.level_of(task, level)
            share = -math.expm1(-float((task.decay or 0) * core.period)) * (1 + 2.0**-40)
            flow = ValidatedFlow(program(core, task, core.actions[0], self._loose, derivative), steps)
            phases.append(Phase(flow, math.inf if limit is None else exact.bounds(limit)[0], share))
        return FlowSearch(self._tables, self._setup, phases)

    def filter(self, memory: Array, proposal: Any) -> tuple[Array, bool]:
        """Start a sample. Returns its inputs, and whether they differ from the proposal.

        They are float32 if the proposal is, unless that would round a law of the menu.
        """
        if type(proposal) is Array and proposal.dtype is FLOAT64 and proposal.shape == self._shape != (0,):
            inputs, single = proposal.copy(), False
        else:
            inputs, single = read_inputs(self._core, proposal), getattr(proposal, "dtype", None) == FLOAT32
        if (outcome := self._search.filter(memory, inputs, single)) == _WRONG_MODE:
            with ieee():
                return self.filter(memory, proposal)
        changed = outcome == _CHANGED
        if not single:
            return inputs, changed
        if memory[ACTION] != HELD and ((law := memory[self._law].clip(*self._setup.limits[:2])) != inputs).any():
            return law, True
        return inputs.astype(FLOAT32), changed

    def filter_rows(self, memories: Array, proposals: Array, rows: Array) -> Array:
        """As `filter`, for these rows of a batch, but always in the proposals' type. Other rows stay as they are."""
        inputs, single = np.array(proposals, float, order="C"), proposals.dtype == FLOAT32
        if inputs.shape != (len(memories), *self._shape) or not self._core.inputs:
            raise ModelError(f"expected {len(memories)} rows of {self._shape[0]} inputs, and got {inputs.shape}.")
        self._search.filter_rows(memories, inputs, single, rows)
        return inputs.astype(FLOAT32) if single else inputs

    @ieee()
    def require_holdable(self, memory: Array) -> None:
        """Under continuous feedback, raise ModelError unless the inputs of the law under way may be held for a sample.

        They must be safe and keep the certified region. In the action's last sample they must leave L where it was
        proved to end.
        """
        action = int(memory[ACTION])
        if action == HELD or not memory[m.PROMISED] or self._rule.holdable[action] or not self._core.inputs:
            return
        trial, inputs = memory.copy(), memory[self._law].copy()
        trial[m.REQUIRED] = max(memory[m.VALUE] - memory[m.CEILING] if memory[m.LEFT] == 1 else -math.inf, UNBOUNDED)
        trial[m.LEFT], trial[m.STATUS] = 0, Status.CERTIFIED
        trial[self._rule.layout.allowed] = np.arange(len(self._core.actions)) == action
        if self._search.filter(trial, inputs, False) != segment.UNCHANGED or trial[ACTION] != HELD:
            raise ModelError(
                f"{self._core.actions[action].name} is proved as continuous feedback, and to hold its inputs for "
                f"{float(self._core.period):g} cannot be shown to keep the guarantee here. State the period of your "
                f"control loop as [timing] period, and prove it again."
            )


def _with_parameters_accepted(core: Core) -> Core:
    """The model, less the conditions on parameters alone. They held at the start, and no input can break them.

    A measurement's error would otherwise cast doubt on a parameter that is near the end of its range.
    """
    fixed = {x.symbol for x in core.states if x.parameter}
    if not fixed or not core.tasks:
        return core
    parts = g.conjuncts(g.all_of(core.tasks[0].safe, core.in_range))
    known = {part: g.TRUE for part in parts if not part.constant and fixed.issuperset(g.variables(part))}
    tasks = []
    for task in core.tasks:
        safe, goal = g.substitute([task.safe, task.goal or g.FALSE], known)
        tasks.append(replace(task, safe=safe, goal=task.goal and goal))
    states = tuple(replace(x, low=None, high=None) if x.parameter else x for x in core.states)
    return replace(core, states=states, tasks=tuple(tasks))


def _geometry(state: Variable, exactly: bool) -> list[float]:
    """The error of a measurement, which is -1 if it is exact, and the seams."""
    error = -1.0 if exactly else -exact.float_below(-state.sensor)
    if not state.periodic:
        return [error, -math.inf, math.inf]
    low, high = state.box
    return [error + MAX_TURNS * (high - low) * 2.0**-51, low, high]  # Wrapping an angle rounds it.
