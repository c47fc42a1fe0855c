"""Where one sample of each action leads, from each cell and for each bin of the noise.

A noise that is simply added to one state at the end of a sample is left out of that: its bins are as wide as the
cells, so it moves a state by a known number of cells from wherever the rest of the sample ends.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.risk.distributions import LEAST, Bins, bins_of, is_continuous
from safeagent.check.risk.grid import Grid
from safeagent.check.rules.program import near_seams, program, within_limits
from safeagent.check.steps.covers import flow_pieces, joined, pieces_of
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import Enclosure, down, up
from safeagent.check.steps.flow import Ends, ValidatedFlow
from safeagent.check.steps.table import motion
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable
from safeagent.model.graph import ZERO

_BATCH = 32_768


class Outcome(IntEnum):
    """What is known of a sample, from a cell and for a bin."""

    ADMISSIBLE = 0  # It ends in the box.
    MAY_FAIL = 1  # It fails on the way, or ends in the box.
    FAILS = 2
    UNKNOWN = 3


class Added(NamedTuple):
    """The last thing that a sample does, before wrapping and saturation, is to add `weight` times this noise."""

    noise: Variable
    axis: int
    weight: Fraction


class Images(NamedTuple):
    outcome: np.ndarray
    ends: Ends


def split_noise(core: Core) -> tuple[Core, list[Added]]:
    """The model without the noises that are simply added, and those noises."""
    if core.time == "step":  # [reset] becomes part of the step.
        *stepped, defined = core.at(core.dynamics, [*core.reset, core.reset_defined])
        defined = g.all_of(core.defined, defined)
        core = replace(core, dynamics=tuple(stepped), defined=defined, reset=core.symbols, reset_defined=g.TRUE)
    field, added = "dynamics" if core.time == "step" else "reset", []
    for noise, (k, state) in itertools.product(core.noises, enumerate(core.states)):
        last = list(getattr(core, field))
        weight = g.terms(last[k])[1].get(noise.symbol)
        settles_late = core.time == "step" or not state.saturate  # The validated flow saturates its ends.
        if not (weight and is_continuous(noise) and settles_late) or any(x.stops for x in core.states):
            continue
        last[k] -= weight * noise.symbol
        changes: dict[str, Any] = {field: tuple(last), "noises": tuple(z for z in core.noises if z is not noise)}
        calm = replace(core, **changes)
        if noise.symbol not in g.variables(*calm.dynamics, calm.defined, *calm.reset, calm.reset_defined):
            core = calm
            added.append(Added(noise, k, weight))
    read = g.variables(*core.dynamics, core.defined, *core.reset, core.reset_defined)
    return replace(core, noises=tuple(z for z in core.noises if z.symbol in read)), added


def joint_bins(noises: Sequence[Variable], count: int, reach: Fraction) -> Bins:
    """Every combination of the bins of independent noises. The ends are (bins, noises)."""
    joint = Bins(np.empty((1, 0)), np.empty((1, 0)), np.ones(1), np.ones(1), 0.0)
    for noise in noises:
        own = bins_of(noise, count, reach)
        budget.reserve(16 * len(joint.most) * len(own.most) * (len(noises) + 2))
        old, new = np.indices((len(joint.most), len(own.most))).reshape(2, -1)
        least, most = down(joint.least[old] * own.least[new]), up(joint.most[old] * own.most[new])
        joint = Bins(
            np.column_stack([joint.low[old], own.low[new]]),
            np.column_stack([joint.high[old], own.high[new]]),
            np.where(least < LEAST, 0.0, least),
            most.clip(min=LEAST),
            float(up(joint.tail + own.tail)),
        )
    return joint


def step_of(core: Core, action: Action) -> list[g.Expr]:
    """For a map: whether a step is lawful and defined, and then where it ends.

    The ends are not wrapped, and are saturated only if a limit stops a velocity.
    """
    unwrapped = replace(core, states=tuple(replace(x, periodic=False) for x in core.states))
    ends = core.at(core.dynamics, unwrapped.settle) if any(x.stops for x in core.states) else core.dynamics
    lawful, defined, *ends = near_seams(
        core, [within_limits(core, action), *core.closed(action, [core.defined, *ends])]
    )
    return [g.all_of(lawful, defined), *ends]


class _StepImage:
    """One step of a map."""

    def __init__(self, core: Core, action: Action) -> None:
        inputs = [v.symbol for v in (*core.states, *core.noises, *core.disturbances)]
        self._step = Enclosure(step_of(core, action), inputs)
        self._disturbances = pieces_of(core.disturbances, ())[0]

    def of(self, low: np.ndarray, high: np.ndarray) -> Images:
        """From boxes of the states and then the noises."""
        admissible, *ends = self._step.on(*joined(low, high, self._disturbances))
        otherwise = np.where(admissible.possible, Outcome.MAY_FAIL, Outcome.FAILS)
        end_low, end_high = np.transpose(ends, (1, 2, 0))
        return Images(
            np.where(admissible.sure, Outcome.ADMISSIBLE, otherwise), Ends(end_low, end_high, np.arange(len(low)))
        )


class FlowImage:
    """One sample of a flow. Each noise is held for it, as a state that does not move.

    Only if nothing is added to its end may it be asked to show that a sample fails, with `refutes`.
    """

    def __init__(self, core: Core, action: Action, substeps: int, refutes: bool) -> None:
        held = tuple(Variable(z.name, None, None, z.integer) for z in core.noises)
        self._states = len(core.states)
        task = replace(motion(core), goal=None)
        # With no goal, the flow takes an end out of range for a failure. That it is, if it is also unsafe.
        self._refutes = refutes and set(g.conjuncts(core.in_range)) <= set(g.conjuncts(task.safe))
        core = replace(
            core,
            states=(*core.states, *held),
            dynamics=(*core.dynamics, *(ZERO for _ in held)),
            reset=(*core.reset, *(z.symbol for z in held)),
            noises=(),
            samples=1,
        )
        plan = program(core, task, action, core.disturbances, derivative)
        self._all, self._admissible = ValidatedFlow(plan, substeps), ValidatedFlow(plan, substeps, refute=True)
        self._disturbances = flow_pieces(core.disturbances, ())[0]

    def of(self, low: np.ndarray, high: np.ndarray) -> Images:
        paths = self._all.follow(low, high, self._disturbances)
        outcome = np.where(paths.undecided, Outcome.UNKNOWN, Outcome.ADMISSIBLE)
        ends = Ends(*(part[~paths.undecided[paths.ends.source]] for part in paths.ends))
        if self._refutes and len(rest := np.flatnonzero(paths.undecided)):
            paths = self._admissible.follow(low[rest], high[rest], self._disturbances)
            survives = np.isin(np.arange(len(rest)), paths.ends.source)
            known = np.where(survives, Outcome.MAY_FAIL, Outcome.FAILS)
            outcome[rest] = np.where(paths.undecided, Outcome.UNKNOWN, known)
            more = paths.ends._replace(source=rest[paths.ends.source])
            ends = Ends(*map(np.concatenate, zip(ends, more, strict=True)))
        return Images(outcome, Ends(ends.low[:, : self._states], ends.high[:, : self._states], ends.source))


class Moves(NamedTuple):
    """By action, source and bin: the outcome, and along each state the first and last cell of the box."""

    outcome: np.ndarray
    first: np.ndarray
    last: np.ndarray


def moves_of(calm: Core, added: Sequence[Added], grid: Grid, sources: np.ndarray, bins: Bins, substeps: int) -> Moves:
    shape, states = (len(calm.actions), len(sources), len(bins.most)), len(grid.axes)
    budget.reserve(math.prod(shape) * (16 * states + 16))
    outcome = np.empty((shape[0], shape[1] * shape[2]), np.int8)
    first, last = np.zeros((2, *outcome.shape, states), np.int32)
    for a, action in enumerate(calm.actions):
        image = _StepImage(calm, action) if calm.time == "step" else FlowImage(calm, action, substeps, not added)
        for start in range(0, outcome.shape[1], _BATCH):
            part = slice(start, min(start + _BATCH, outcome.shape[1]))
            source, chosen = np.divmod(np.arange(part.start, part.stop), shape[2])
            low, high = grid.boxes(sources[source])
            outcome[a, part], ends = image.of(np.hstack([low, bins.low[chosen]]), np.hstack([high, bins.high[chosen]]))
            first[a, part], last[a, part] = _cells_around(grid, ends, len(source))
    return Moves(outcome.reshape(shape), first.reshape(*shape, states), last.reshape(*shape, states))


def _cells_around(grid: Grid, ends: Ends, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` sources, one box of cells that holds all its ends, up to whole turns."""
    firsts, lasts = np.zeros((2, len(grid.axes), count), np.int32)
    for k, axis in enumerate(grid.axes):
        first, last = axis.span(ends.low[:, k], ends.high[:, k])
        firsts[k, ends.source] = lasts[k, ends.source] = first  # That of any one end.
        if axis.state.periodic:
            turns = np.rint((first - firsts[k, ends.source]) / axis.cells).astype(np.int32)
            first, last = first - turns * axis.cells, last - turns * axis.cells
        np.minimum.at(firsts[k], ends.source, first)
        np.maximum.at(lasts[k], ends.source, last)
        if axis.state.periodic:
            more = np.minimum(lasts[k] - firsts[k], axis.cells - 1)
            firsts[k] %= axis.cells
            lasts[k] = firsts[k] + more
    return firsts.T, lasts.T
