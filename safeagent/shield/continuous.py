"""Continuous actions: whether inputs held for one sample keep the guarantee, shown afresh from the present state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check.rules import obligations
from safeagent.check.rules.program import bounded_noise, program
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.model.errors import ModelError
from safeagent.numeric import affine
from safeagent.numeric.compile import Compiled
from safeagent.numeric.tape import Tape, record
from safeagent.shield import segment
from safeagent.shield.machine import FLOAT32, Room, entry_point
from safeagent.shield.memory import ACTION, HELD
from safeagent.shield.rule import MAX_TURNS

if TYPE_CHECKING:
    from safeagent.shield.shield import Shield

Array = np.ndarray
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
    low = np.array([-math.inf if u.low is None else exact.bounds(u.low)[1] for u in inputs])
    high = np.array([math.inf if u.high is None else exact.bounds(u.high)[0] for u in inputs])
    with np.errstate(over="ignore"):
        a, b = low.astype(np.float32), high.astype(np.float32)
    a = np.where(a < low, np.nextafter(a, np.float32(np.inf)), a)
    return np.array([low, high, a, np.where(b > high, np.nextafter(b, np.float32(-np.inf)), b)])


class Holder:
    """Filters inputs for one shield. Nothing carries over from one call to the next."""

    def __init__(self, shield: Shield) -> None:
        rule, core = shield.rule, shield.formulation.core
        if not core.inputs:
            raise ModelError(f"{core.name!r} has no inputs. Propose one of its actions, by index or by name.")
        self._tables, self._proofs, self._shape = shield.tables, rule.proofs, (len(core.inputs),)
        self._law = slice(rule.layout.inputs.start, rule.layout.inputs.stop)
        # The search keeps every candidate within the limits, so the enclosures need not.
        self._core = replace(core, inputs=tuple(replace(u, low=None, high=None) for u in core.inputs))
        self._loose = bounded_noise(core, shield.certificate.deviations if shield.certificate else None)
        self._ranked = bool(rule.proofs) and rule.proofs[0].cells.rank is not None
        self._laws = Compiled([rule.here(u) for action in core.actions for u in action.law], rule.layout.variables)
        axes = rule.proofs[0].cells.axes if self._ranked else None
        geometry = np.hstack([[_geometry(x) for x in core.states], np.eye(len(core.states)) if axes is None else axes])
        self._setup = segment.Setup(
            self._laws.address,
            limits(core.inputs),
            geometry,
            np.array([w.box for w in self._loose], float).reshape(-1, 2),
            int(core.property == "reaches") if self._ranked else -1,
            2**31 if core.property == "returns" else 0,
            rule.persist,
        )
        self._is_map = core.time == "step"
        size = segment.scratch_size(len(core.states), len(core.inputs), len(core.actions), len(self._loose))
        self._room = Room(size + (len(affine.workspace.py_func(self._tape)) if self._is_map else 0))

    def _task(self, phase: int) -> tuple[Task, Fraction | None]:
        """What must be kept in a phase, and the level. A table's ranks are read apart from that."""
        tasks = self._core.tasks
        phase = min(phase, len(tasks) - 1)
        if not self._ranked:
            return tasks[phase], self._proofs[phase].level
        # A cell of rank 0 lies in the goal, so only a flow can leave the goal unnoticed.
        task = tasks[0 if self._core.time == "step" else phase]
        return replace(task, lyapunov=None, decay=None, goal=task.goal if len(tasks) == 1 else None), None

    @cached_property
    def _tape(self) -> Tape:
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
        inputs = [x.symbol for x in (*core.states, *core.inputs, *self._loose)]
        # Affine forms pay only where some box is wider than rounding.
        wide = any(high - low > 1e-5 for low, high in self._setup.loose)
        return record(roots, inputs, len(inputs) if wide else 0)

    @cached_property
    def _search(self) -> Callable[..., bool]:
        """From the room, a memory, inputs that it overwrites and whether they are float32, to whether they changed."""
        if self._is_map:
            fixed = (self._tables, self._setup, self._tape)
            return partial(entry_point(segment.filter_on_map, *fixed, *[np.empty(0)] * 3, False), *fixed)
        from safeagent.numeric.flow import Flow
        from safeagent.shield.segment_flow import FlowSearch

        core, steps, phases = with_held_inputs(self._core), max((p.substeps for p in self._proofs), default=1), []
        for task, level in map(self._task, range(len(core.tasks))) if self._proofs else [(_NO_TASK, None)]:
            limit = obligations.level_of(task, level)
            share = -math.expm1(-float((task.decay or 0) * core.period)) * (1 + 2.0**-40)
            flow = Flow(program(core, task, core.actions[0], self._loose), steps)
            phases.append((flow, math.inf if limit is None else exact.bounds(limit)[0], share))
        return FlowSearch(self._tables, self._setup, phases, self._core.time == "continuous")

    def filter(self, memory: Array, proposal: Any) -> tuple[Array, bool]:
        """Start a sample. Returns its inputs, and whether they differ from the proposal.

        They are float32 if the proposal is, unless that would round a law of the menu.
        """
        try:
            inputs = np.array(proposal, float)
        except (TypeError, ValueError, OverflowError):
            inputs = np.empty(0)
        if inputs.shape != self._shape:
            names = ", ".join(u.name for u in self._core.inputs)
            raise ModelError(
                f"a proposal is an action's index or name, or a sequence with a number for each input ({names}). "
                f"This is {proposal!r:.200}."
            )
        single = getattr(proposal, "dtype", None) == FLOAT32
        changed = self._search(self._room.array, memory, inputs, single)
        if not single:
            return inputs, changed
        if memory[ACTION] != HELD and ((law := memory[self._law].clip(*self._setup.limits[:2])) != inputs).any():
            return law, True
        return inputs.astype(FLOAT32), changed

    def filter_rows(self, memories: Array, proposals: Array, rows: Array) -> Array:
        """As `filter`, for these rows of a batch, but always in the proposals' type. Other rows stay as they are."""
        inputs, single = np.array(proposals, float, order="C"), proposals.dtype == FLOAT32
        if inputs.shape != (len(memories), *self._shape):
            raise ModelError(f"expected {len(memories)} rows of {self._shape[0]} inputs, and got {inputs.shape}.")
        if self._is_map:
            segment.filter_rows_on_map(
                self._tables, self._setup, self._tape, self._room.array, memories, inputs, single, rows
            )
        else:
            for row in rows:
                self._search(self._room.array, memories[row], inputs[row], single)
        return inputs.astype(FLOAT32) if single else inputs


def _geometry(state: Variable) -> list[float]:
    """The error of a measurement, which is -1 if it is exact, and the seams."""
    error = -1.0 if state.integer else -exact.float_below(-state.sensor)
    if not state.periodic:
        return [error, -math.inf, math.inf]
    low, high = state.box
    return [error + MAX_TURNS * (high - low) * 2.0**-51, low, high]  # Wrapping an angle rounds it.
