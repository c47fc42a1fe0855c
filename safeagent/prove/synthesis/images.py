"""Where each action may take the states of a cell: one box for each, as check/table.py will find it, or larger."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from safeagent.check import table
from safeagent.check.cells import flow_pieces, joined, pieces_of
from safeagent.check.obligations import region
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.program import Program, program
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.flow import Flow
from safeagent.numeric.tape import cost
from safeagent.prove import sampling

_ROOM = 1 + 2.0**-6  # The checker rounds in its own way, so the prover allows for a wider margin than it states.
_SHARP = 3e-4
_MOST_STEPS = 2048


class Images(NamedTuple):
    """By cell, and from `offered` on by (cell, action)."""

    needed: np.ndarray  # Some state in it may need an action.
    final: np.ndarray  # It may have rank 0.
    borders: np.ndarray  # It may meet the goal, or the level set that is to be kept.
    start: np.ndarray
    offered: np.ndarray  # Surely.
    withheld: np.ndarray  # Surely not offered.
    keeps: np.ndarray  # Admissible.
    holds: np.ndarray  # Admissible from a cell of rank 0.
    doomed: np.ndarray  # A hint: no smaller cell would make it admissible.
    touches: np.ndarray  # It may end the task.
    lands: np.ndarray  # It may end in the box below. If it keeps and does not land, it ends the task.
    low: np.ndarray  # (cell, action, axis). Above `high` where the box lies across a seam.
    high: np.ndarray


def margin(core: Core) -> np.ndarray:
    """Sensor error, and the rounding of a measurement to single precision, up to a size of 128."""
    sizes = np.array([min(max(map(abs, state.box)), 128.0) * (not state.integer) for state in core.states])
    return np.array([-exact.float_below(-state.sensor) for state in core.states]) + 2.0**-23 * sizes


class Mapper:
    """Finds the images of cells. `cost` is the work for one cell."""

    def __init__(self, core: Core, disturbances: tuple[Variable, ...], substeps: int = 1) -> None:
        self.core, self.disturbances, self.substeps, self.slack = core, disturbances, substeps, margin(core)
        self.whole = np.array([state.integer for state in core.states])
        self.periods = {
            k: exact.nearest(s.high - s.low) for k, s in enumerate(core.states) if s.periodic and s.high and s.low
        }
        inputs = [v.symbol for v in (*core.states, *disturbances)]
        target = core.tasks[0].goal or region(core, core.tasks[0], None)
        self._tests, self._rest = record([*table.cell_tests(core), target], inputs), pieces_of(disturbances, ())[0]
        if table.one_step(core):
            self._step = record([root for a in core.actions for root in table.step_tests(core, a)], inputs)
            self.cost = cost(self._tests) + cost(self._step) + 150 * len(core.actions)
        else:
            self.cost = cost(self._tests) + sum(flows[0].cost for flows in self._flows)

    def _plans(self, held: bool) -> list[Program]:
        task = table.motion(self.core, held)
        return [program(self.core, task, action, self.disturbances) for action in self.core.actions]

    @cached_property
    def _flows(self) -> list[list[Flow]]:
        """For each action, a flow for each angle. What it bounds as L is that angle, with its seam half a turn away."""
        states, turned = self.core.states, []
        for k in self.periods:
            x, low, high = states[k].symbol, states[k].low or g.ZERO, states[k].high or g.ZERO
            turned.append(g.ite(g.lt(2 * x, low + high), x + high - low, x))
        plans = self._plans(False)
        return [[Flow(plan._replace(lyapunov=L), self.substeps) for L in turned or [g.ZERO]] for plan in plans]

    @cached_property
    def _holding(self) -> list[Flow]:
        differs = table.motion(self.core, True) != table.motion(self.core)
        return [Flow(plan, self.substeps) for plan in self._plans(True)] if differs else []

    @np.errstate(all="ignore")
    def __call__(self, low: np.ndarray, high: np.ndarray) -> Images:
        owner, low, high = table.around(self.core.states, self.slack * _ROOM, low, high)
        order = np.argsort(owner, kind="stable")
        owner, low, high = owner[order], low[order], high[order]
        tests = enclose(self._tests, *joined(low, high, self._rest))
        sure, possible = tests.low > 0, tests.high > 0
        follow = self._by_enclosure if table.one_step(self.core) else self._by_flow
        found = Images(
            possible[0], sure[1], possible[-1], possible[2], sure[3:-1].T, ~possible[3:-1].T,
            *follow(low, high, possible[0][:, None] & possible[3:-1].T, sure[1]),
        )  # fmt: skip
        return self._wrapped(self._merged(found, owner))

    def _by_enclosure(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        bounds = enclose(self._step, *joined(low, high, self._rest))
        least, most = (ends.T.reshape(len(low), len(self.core.actions), -1) for ends in bounds[:2])
        keeps, doomed = (least[..., 0] > 0) | ~wanted, (most[..., 0] == 0) | ~wanted
        lands = wanted & ~doomed & (least[..., 1] == 0)
        return [keeps, keeps, doomed, ~doomed & (most[..., 1] > 0), lands, least[..., 2:], most[..., 2:]]

    def _by_flow(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, final: np.ndarray) -> list[np.ndarray]:
        keeps, doomed, touches, lands = ~wanted, ~wanted, np.zeros_like(wanted), np.zeros_like(wanted)
        least, most = np.zeros((2, *wanted.shape, low.shape[1]))
        rest = flow_pieces(self.disturbances, ())[0]
        for a, flows in enumerate(self._flows):
            if not len(rows := np.flatnonzero(wanted[:, a])):
                continue
            runs = [flow.push(low[rows], high[rows], rest) for flow in flows]
            first, last = runs[0].end_low.copy(), runs[0].end_high.copy()
            keeps[rows, a], doomed[rows, a], touches[rows, a] = runs[0].admissible, runs[0].doomed, runs[0].touched
            lands[rows, a] = runs[0].admissible & (first <= last).all(1)
            for (k, period), run in zip(self.periods.items(), runs, strict=False):
                turned = (last[:, k] - first[:, k] > period / 2) & (run.after_high - run.after_low < period / 2)
                first[turned, k], last[turned, k] = run.after_low[turned], run.after_high[turned]
            room = (last - first) / 64  # The checker cuts and merges its pieces a little differently.
            least[rows, a], most[rows, a] = np.fmin(first - room, first), np.fmax(last + room, last)
        holds = keeps.copy()
        for a, flow in enumerate(self._holding):
            if len(rows := np.flatnonzero(final & wanted[:, a] & keeps[:, a])):
                holds[rows, a] = flow.push(low[rows], high[rows], rest).admissible
        return [keeps, holds, doomed, touches, lands, least, most]

    def _merged(self, parts: Images, owner: np.ndarray) -> Images:
        """One row for each cell, from those of the parts into which a seam cut its margin."""
        first = np.flatnonzero(np.diff(owner, prepend=-1))
        if len(first) == len(owner):
            return parts
        cells, extra = Images(*(column[first] for column in parts)), np.delete(np.arange(len(owner)), first)
        for turn in range(1, np.diff(first, append=len(owner)).max()):
            part = Images(*(column[rows := extra[extra - first[owner[extra]] == turn]] for column in parts))
            cell = owner[rows]
            low, high = cells.low[cell], cells.high[cell]
            for k, period in self.periods.items():
                shift = np.nan_to_num(period * np.round((low - part.low)[..., k] / period), posinf=0, neginf=0)
                part.low[..., k] += shift
                part.high[..., k] += shift
            old, new = cells.lands[cell, :, None], part.lands[..., None]
            cells.low[cell] = np.minimum(np.where(old, low, np.inf), np.where(new, part.low, np.inf))
            cells.high[cell] = np.maximum(np.where(old, high, -np.inf), np.where(new, part.high, -np.inf))
            for name in Images._fields[:-2]:
                either = name in ("needed", "borders", "start", "touches", "lands")
                column = getattr(cells, name)
                column[cell] = (np.logical_or if either else np.logical_and)(column[cell], getattr(part, name))
        return cells

    def _wrapped(self, found: Images) -> Images:
        """The images with their margin, and with angles brought into range."""
        low, high = found.low - self.slack * _ROOM, found.high + self.slack * _ROOM
        for k, state in enumerate(self.core.states):
            (a, b), first, last = state.box, low[..., k], high[..., k]
            if k in self.periods:
                period, pad = self.periods[k], 1e-13 * (abs(first) + abs(last) + abs(a) + abs(b))
                short = last - first + 4 * pad < period
                first[:] = np.where(short, a + (first - pad - a) % period, a)
                last[:] = np.where(short, a + (last + pad - a) % period, b)
            else:
                first[:], last[:] = np.clip(first, a, b), np.clip(last, a, b)
            if state.integer:
                first[:], last[:] = np.ceil(first), np.floor(last)
        return found._replace(low=low, high=high)


def fine_enough(core: Core, disturbances: tuple[Variable, ...]) -> Mapper:
    """A mapper with enough validated steps that the image of a single state is small beside the ranges."""
    mapper = Mapper(core, disturbances)
    if core.time == "step" or not len(points := sampling.sample(core.states, table.cell_tests(core)[0], 64)):
        return mapper
    spans, previous = np.array([min(state.box[1] - state.box[0], 100) for state in core.states]) + 1e-300, np.inf
    while mapper.substeps * core.samples < _MOST_STEPS:
        found = mapper(points, points)
        widths = np.where(found.keeps, found.lands * (abs(found.high - found.low) / spans).max(2), 1.0)
        blur = float(np.quantile(widths[~found.doomed], 0.75)) if not found.doomed.all() else 0.0
        if blur < _SHARP or 0.7 * previous < blur < 1:  # What is left comes from the disturbances.
            break
        mapper, previous = Mapper(core, disturbances, 2 * mapper.substeps), blur
    return mapper
