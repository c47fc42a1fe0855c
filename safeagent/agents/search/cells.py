"""An admissible heuristic from a graph of cells, read optimistically.

The checker's validated flow bounds where each action can take each cell of a grid, and how little that can cost.
An agent that may land in whichever of those cells it likes does at least as well as the real one, so its cost is a
lower bound.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from safeagent.agents.search.heuristics import Derivation
from safeagent.agents.search.sample_bounds import ends_on
from safeagent.agents.search.space import Array, Estimate
from safeagent.check.rules.program import can_integrate, program
from safeagent.check.steps.flow import MAX_SUBSTEPS, Ends, ValidatedFlow
from safeagent.compiling.jit import inline, kernel
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable, seen
from safeagent.model.graph import TRUE, ZERO
from safeagent.numeric.simulator import Simulator

MAX_STATES = 4
_MAX_EDGES = 2_000_000
_CHUNK = 512
_SIDES = np.array([-1, 1])[:, None, None]
_MARGIN = 1e-9  # Of a cell's width. It covers the rounding of a look-up.
_STEPS_PER_NANOSECOND = 8  # Of the steps that `ValidatedFlow.work` counts.
_WIDEST = 256  # An edge to more cells than this is taken to lead anywhere.


def has_cells(core: Core) -> bool:
    bounded = all(x.low is not None and x.high is not None for x in core.states)
    return bounded and len(core.states) <= MAX_STATES and can_integrate(core)


class Grid:
    """About this many equal cells over the ranges of some states."""

    def __init__(self, states: tuple[Variable, ...], cells: float) -> None:
        self.integer = np.array([x.integer for x in states])
        self.periodic = np.array([x.periodic for x in states])
        self.low, high = np.array([x.box for x in states]).T
        spans = high - self.low + self.integer
        self.shape, self.width = np.ones(len(states), np.int64), np.ones(len(states))
        most = np.where(self.integer, spans, np.where(spans > 0, np.inf, 1))
        for done, j in enumerate(np.argsort(most)):  # An axis with few values leaves its share to the others.
            count = max(1, int(min(most[j], (cells / self.shape.prod()) ** (1 / (len(states) - done)))))
            self.width[j] = math.ceil(spans[j] / count) if self.integer[j] else spans[j] / count or 1.0
            self.shape[j] = math.ceil(spans[j] / self.width[j]) if self.integer[j] else count
        self._high, self.size = high, int(self.shape.prod())

    def boxes(self, cells: Array) -> tuple[Array, Array]:
        low = self.low + np.column_stack(np.unravel_index(cells, self.shape)) * self.width
        margin = np.where(self.integer, 0, _MARGIN * self.width + 1e-14 * np.abs(low))
        return np.maximum(low - margin, self.low), np.minimum(low + self.width - self.integer + margin, self._high)

    def indices(self, points: Array) -> Array:
        return np.floor((points - self.low) / self.width)

    def cell(self, rows: Array) -> Array:
        """The indices of the nearest cell to the state in each row."""
        return np.clip(self.indices(rows[:, : len(self.shape)]), 0, self.shape - 1).astype(np.int64)

    def covering(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The first cell that a box meets along each axis, and how many it meets. Angles may go round."""
        low, high = np.where(self.integer, np.ceil(low), low), np.where(self.integer, np.floor(high), high)
        first, last = (np.clip(self.indices(ends), -1e9, 1e9) for ends in (low, high))
        empty = ((low > high) | (~self.periodic & ((high < self.low) | (low > self._high)))).any(axis=1)
        first, last = (np.where(self.periodic, ends, np.clip(ends, 0, self.shape - 1)) for ends in (first, last))
        return first % self.shape, np.where(empty[:, None], 0, np.minimum(last - first + 1, self.shape))


def _relaxed(core: Core) -> Core:
    """The model with no safe set, ranges or input limits, which can only make plans cheaper.

    The goal counts as unsafe in its place, so that the flow is undecided wherever a path may enter the goal.
    Angles are left to run on where that changes nothing, so that a box across a seam stays small.
    """
    unwind = core.reset == core.symbols and (core.time != "step" or core.samples == 1)
    angles = [x for x in core.states if x.periodic and unwind]
    free = [
        x if x.saturate or (x.periodic and not unwind) else Variable(x.name, None, None, x.integer) for x in core.states
    ]
    wrapped = angles if core.samples > 1 or core.time == "continuous" else []
    task = core.tasks[0]
    outside = g.negate(seen(angles, [task.goal or g.FALSE])[0])
    return replace(
        core,
        states=tuple(free),
        inputs=tuple(Variable(u.name, None, None) for u in core.inputs),
        actions=tuple(Action(action.name, tuple(seen(wrapped, action.law))) for action in core.actions),
        tasks=(replace(task, safe=outside, lyapunov=None, defined=TRUE, goal=None),),
        defined=TRUE,
        reset_defined=TRUE,
    )


def _flow(core: Core, relaxed: Core, index: int, substeps: int) -> ValidatedFlow:
    """The action's validated flow, with the running cost of a flow in the place of L."""
    action = relaxed.actions[index]
    steps = program(relaxed, relaxed.tasks[0], action, (*core.disturbances, *core.noises))
    if steps.field:
        rate = core.closed(core.actions[index], [core.cost.rate]) if core.time == "continuous" else [core.cost.rate]
        steps = steps._replace(field=(*steps.field[:-1], *core.seen(rate)), remainder=ZERO)
    return ValidatedFlow(steps, min(substeps, MAX_SUBSTEPS))


def _hulls(ends: Ends, count: int) -> Array:
    """(2, count, states): the corners of a box around the ends of each start's paths."""
    hulls = np.tile(-_SIDES * np.inf, (1, count, ends.low.shape[1]))
    np.minimum.at(hulls[0], ends.source, ends.low)
    np.maximum.at(hulls[1], ends.source, ends.high)
    return hulls


def cell_heuristic(derivation: Derivation, simulator: Simulator, work: float, check: Callable[[], None]) -> Estimate:
    """The heuristic on the finest grid that takes about `work` nanoseconds. `check` is called now and then."""
    core, menu, d = derivation.core, len(derivation.core.actions), len(derivation.core.states)
    relaxed = _relaxed(core)
    flows = [_flow(core, relaxed, index, simulator.substeps) for index in range(menu)]
    each = sum(flow.work / _STEPS_PER_NANOSECOND + 300 * d for flow in flows)
    grid = Grid(core.states, min(work / each, _MAX_EDGES / menu))

    task, plan = core.tasks[0], flows[0].program
    uncertain = [w.box for w in (*(w for w in plan.coordinates[d:] if w.constant), *plan.loose)]
    live = g.all_of(task.safe, g.negate(task.goal or g.FALSE))
    rate = core.cost.rate if core.time == "step" else ZERO
    first_sample = rate + (derivation.samples.after(core.cost.sample) if core.time == "step" else ZERO)
    roots = [part for a in core.actions for part in (g.all_of(live, a.when), *core.closed(a, [first_sample]))]
    at_start = derivation.samples.enclosure(roots, inputs=False)
    least, extra = derivation.least_cost, 0.0 if core.time == "step" else derivation.least_sample_cost

    finish, costs = np.full(grid.size, np.inf), np.empty((grid.size, menu))
    firsts, counts = np.zeros((2, grid.size, menu, d), np.int32)
    for cells in np.array_split(np.arange(grid.size), -(-grid.size // (_CHUNK * (1 + 16 // core.samples)))):
        low, high = grid.boxes(cells)
        lows, highs = ends_on(at_start, low, high)
        for index, flow in enumerate(flows):
            check()
            on = np.flatnonzero(highs[2 * index] > 0)
            if not len(on):
                continue
            paths, here = flow.follow(low[on], high[on], np.reshape(uncertain, (-1, 2))), cells[on]
            begin, lost = np.fmax(lows[2 * index + 1, on], least), paths.undecided
            finish[here] = np.minimum(finish[here], np.where(lost, begin, np.inf))
            whole = begin + (core.samples - 1) * least
            costs[here, index] = np.fmax(whole, np.where(lost, 0, paths.change.low + core.samples * extra))
            ends = np.clip(_hulls(paths.ends, len(on)), -1e300, 1e300)
            ends += _SIDES * simulator.tolerance * (1 + np.abs(ends))
            firsts[here, index], counts[here, index] = grid.covering(*np.where(lost[:, None], _SIDES * np.inf, ends))

    values, backwards = finish, False
    while _relax(values, costs, firsts, counts, grid.shape, backwards := not backwards):
        check()
    table = (values * (1 - 1e-12) + derivation.least_terminal).reshape(grid.shape)
    return lambda rows: table[tuple(grid.cell(rows).T)]


@inline
def _least(values: Array, first: Array, count: Array, shape: Array, cells: int) -> float:
    least = np.inf
    for number in range(cells):
        cell, rest = 0, number
        for j in range(len(shape)):
            index, rest = first[j] + rest % count[j], rest // count[j]
            cell = cell * shape[j] + (index if index < shape[j] else index - shape[j])
        least = min(least, values[cell])
    return least


@kernel
def _relax(values: Array, costs: Array, firsts: Array, counts: Array, shape: Array, backwards: bool) -> bool:
    """One sweep of Bellman and Ford's method. True if it lowered a value."""
    changed = False
    for step in range(len(values)):
        cell = len(values) - 1 - step if backwards else step
        for action in range(costs.shape[1]):
            cells = 1
            for j in range(len(shape)):
                cells *= counts[cell, action, j]
            if cells and costs[cell, action] < values[cell]:
                first, count = firsts[cell, action], counts[cell, action]
                value = costs[cell, action] + (_least(values, first, count, shape, cells) if cells <= _WIDEST else 0.0)
                changed |= value < values[cell]
                values[cell] = min(value, values[cell])
    return changed
