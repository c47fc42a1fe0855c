"""Continuous actions: whether inputs held for one sample keep the guarantee, shown afresh from the present state."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.check import obligations
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.model.errors import ModelError
from safeagent.model.program import bounded_noise, program
from safeagent.numeric import affine
from safeagent.numeric.compile import Compiled
from safeagent.numeric.lanes import LANES
from safeagent.numeric.tape import Tape, record
from safeagent.shield import segment
from safeagent.shield.machine import Room, entry_point
from safeagent.shield.memory import DROP, PHASE
from safeagent.shield.rule import MAX_TURNS

if TYPE_CHECKING:
    from safeagent.numeric.flow import Flow
    from safeagent.shield.shield import Shield

Array = np.ndarray
_FLOAT32 = np.dtype(np.float32)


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
    def _filter_on_map(self) -> Callable[..., bool]:
        fixed = (self._tables, self._setup, self._tape)
        return partial(entry_point(segment.filter_on_map, *fixed, *[np.empty(0)] * 3, False), *fixed)

    @cached_property
    def _flows(self) -> list[tuple[Flow, float, float | None]]:
        """For each phase the flow, the level, and the share of L that must decay in a sample."""
        from safeagent.numeric.flow import Flow

        core, steps, found = with_held_inputs(self._core), max(proof.substeps for proof in self._proofs), []
        for task, level in map(self._task, range(len(core.tasks))):
            limit = obligations.level_of(task, level)
            share = None if task.decay is None else -math.expm1(-float(task.decay * core.period)) * (1 + 2.0**-40)
            flow = Flow(program(core, task, core.actions[0], self._loose), steps)
            found.append((flow, math.inf if limit is None else exact.bounds(limit)[0], share))
        return found

    def _push(self, phase: int, scratch: segment.Scratch) -> None:
        """Fill the rows that `segment.choose` reads, from the validated flow."""
        (flow, level, share), states = self._flows[phase], len(self._core.states)
        box = scratch.box.reshape(-1, LANES)[: 2 * (states + len(scratch.proposal))]
        found, lanes = flow.push(box[0::2].T, box[1::2].T), scratch.lanes
        enters = lanes[segment.ENTERS] = found.change_low > found.change_high
        if share is None:
            below = enters | (found.change_high <= 0) | (found.after_high <= level)
        else:  # L was at most its value afterwards, less its change.
            below = found.change_high <= -share * (found.after_high - found.change_low)
        lanes[segment.KEEPS + phase], lanes[segment.CHANGE] = found.admissible & below, found.change_high
        lanes[segment.END :: 2], lanes[segment.END + 1 :: 2] = found.end_low.T[:states], found.end_high.T[:states]

    def _filter_on_flow(self, memory: Array, inputs: Array, single: bool) -> bool:
        scratch = segment.carve.py_func(self._tables, self._setup, self._room.array)
        common, tried, scratch.proposal[:] = (self._tables, self._setup, memory, scratch), np.int64(0), inputs
        nearest = action = segment.aim(*common, single, tried)
        # A law that descends over its whole duration need not when held for one sample, so each is tried.
        while action >= 0 and segment.searches.py_func(self._setup, memory):
            for _ in range(segment.ROUNDS):
                segment.lay(*common, single)
                self._push(int(memory[PHASE]), scratch)
                if not segment.choose(*common):
                    break
            if memory[DROP] == -math.inf:
                tried |= np.int64(1) << action
                action = segment.aim(*common, single, tried)
        if action < 0 and self._core.time == "continuous":
            warnings.warn(
                "No held input could be proved to keep the guarantee, so an action of the menu has started. The "
                "proof covers it only as continuous feedback, not with its inputs held between samples.",
                RuntimeWarning,
                stacklevel=5,
            )
        return bool(segment.finish(*common, single, nearest, inputs))

    def filter(self, memory: Array, proposal: Any) -> tuple[Array, bool]:
        """Start a sample. Returns its inputs, float32 if the proposal is, and whether they differ from the proposal."""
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
        single = getattr(proposal, "dtype", None) == _FLOAT32
        if self._is_map:
            changed = self._filter_on_map(self._room.array, memory, inputs, single)
        else:
            changed = self._filter_on_flow(memory, inputs, single)
        return inputs.astype(_FLOAT32) if single else inputs, changed

    def filter_rows(self, memories: Array, proposals: Array, rows: Array) -> Array:
        """As `filter`, for these rows of a batch. The other rows come back as they are."""
        inputs, single = np.array(proposals, float, order="C"), proposals.dtype == _FLOAT32
        if inputs.shape != (len(memories), *self._shape):
            raise ModelError(f"expected {len(memories)} rows of {self._shape[0]} inputs, and got {inputs.shape}.")
        if self._is_map:
            segment.filter_rows_on_map(
                self._tables, self._setup, self._tape, self._room.array, memories, inputs, single, rows
            )
        else:
            for row in rows:
                self._filter_on_flow(memories[row], inputs[row], single)
        return inputs.astype(_FLOAT32) if single else inputs


def _geometry(state: Variable) -> list[float]:
    """The error of a measurement, which is -1 if it is exact, and the seams."""
    error = -1.0 if state.integer else -exact.float_below(-state.sensor)
    if not state.periodic:
        return [error, -math.inf, math.inf]
    low, high = state.box
    return [error + MAX_TURNS * (high - low) * 2.0**-51, low, high]  # Wrapping an angle rounds it.
