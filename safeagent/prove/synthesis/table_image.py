"""Where each action may take the states of a cell: the boxes that check/steps/table.py will find, or larger ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from typing import ClassVar, NamedTuple

import numpy as np

from safeagent.check.rules.obligations import region, starts_of
from safeagent.check.rules.program import program
from safeagent.check.rules.resting import Limit
from safeagent.check.steps import table
from safeagent.check.steps.covers import flow_pieces, pieces_of
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.numeric import sampling
from safeagent.prove import schedule
from safeagent.prove.images import FlowImage, StepImage, one_step, room

_ROOM = 1 + 2.0**-6  # The checker rounds in its own way, so the prover allows for a wider margin than it states.


class Flags(NamedTuple):
    """By cell, and from `offered` on by (cell, action)."""

    needed: np.ndarray  # Some state in it may need an action.
    final: np.ndarray  # It may have rank 0.
    borders: np.ndarray  # It may meet the goal, or the level set that is to be kept.
    start: np.ndarray
    offered: np.ndarray  # Surely.
    withheld: np.ndarray  # Surely not offered.
    keeps: np.ndarray  # Admissible.
    holds: np.ndarray  # Admissible from a cell of rank 0.
    doomed: np.ndarray  # Nowhere admissible. For a flow this is only a hint.
    escapes: np.ndarray  # It may end outside its boxes: in the goal, or where a flow could not be followed.


FOR_SOME_STATE = ("needed", "borders", "start", "escapes")  # The others speak for every state.


class Ends(NamedTuple):
    """Boxes that actions may end in. A row is cell * actions + action."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray

    @staticmethod
    def joined(parts: Sequence[Ends]) -> Ends:
        return Ends(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, chosen: np.ndarray) -> Ends:
        return Ends(*(column.take(chosen, axis=0) for column in self))


def margin(core: Core) -> np.ndarray:
    """Sensor error, and the rounding of a measurement to single precision, up to a size of 128."""
    sizes = np.array([min(max(map(abs, state.box)), 128.0) * (not state.integer) for state in core.states])
    return np.array([-exact.float_below(-state.sensor) for state in core.states]) + 2.0**-23 * sizes


class TableImage:
    """Finds the images of cells. `cost` is the work for one cell."""

    step_image: ClassVar[type[StepImage]] = StepImage

    def __init__(self, core: Core, disturbances: tuple[Variable, ...], substeps: int = 1) -> None:
        self.core, self.disturbances, self.substeps, self.slack = core, disturbances, substeps, margin(core)
        inputs, task = [v.symbol for v in (*core.states, *disturbances)], core.tasks[0]
        need, final, *whens = table.cell_tests(core)
        starts = [g.all_of(s.condition, *(v.contains() for v in s.ranges)) for s in starts_of(core, task)]
        start, border = g.all_of(need, g.any_of(*starts)), task.goal or region(core, task, None)
        self._tests = self.step_image([[need, final, start, *whens, border]], inputs)
        self._rest, self.cost = pieces_of(disturbances, ())[0], self._tests.cost + 150 * len(core.actions)
        if one_step(core):
            tests = [(a, roots) for a, action in enumerate(core.actions) for roots in table.step_tests(core, action)]
            self._actions = [a for a, _ in tests]
            self._step = self.step_image([roots for _, roots in tests], inputs)
            self.cost += self._step.cost
        else:
            self._flows = [
                FlowImage({a: program(core, task, each, disturbances) for a, each in enumerate(core.actions)}, substeps)
                for task in dict.fromkeys([table.motion(core), table.motion(core, held=True)])
            ]
            self.cost += 2 * self._flows[0].cost

    def finer(self, factor: int) -> TableImage:
        """With so many times the validated steps."""
        image = copy(self)
        image.substeps *= factor
        if not one_step(self.core):
            plans = [{a: flow.program for a, flow in each.flows.items()} for each in self._flows]
            image._flows = [FlowImage(programs, image.substeps) for programs in plans]
            image.cost += 2 * (image._flows[0].cost - self._flows[0].cost)
        return image

    @property
    def faces(self) -> list[Limit]:
        """The limits that get cells of their own, with no width."""
        return []

    @np.errstate(all="ignore")
    def __call__(self, low: np.ndarray, high: np.ndarray) -> tuple[Flags, Ends]:
        """The boxes come in no particular order."""
        count, actions, slack = len(low), len(self.core.actions), self.slack * _ROOM
        low, high, owner = table.around(self.core.states, slack, low, high)
        sure, possible = (ends[0] > 0 for ends in self._tests(low, high, self._rest)[:2])
        wanted = possible[0][:, None] & possible[3:-1].T
        flags = Flags(
            possible[0], sure[1], possible[-1], possible[2], sure[3:-1].T, ~possible[3:-1].T,
            np.ones_like(wanted), np.ones_like(wanted), np.ones_like(wanted), np.zeros_like(wanted),
        )  # fmt: skip
        follow = self._by_enclosure if one_step(self.core) else self._by_flow
        ends = Ends.joined([Ends(low[:0], high[:0], owner[:0]), *follow(low, high, wanted, flags)])
        *boxes, part = table.around(self.core.states, slack, ends.low, ends.high)
        rows = ends.rows[part]
        if len(owner) > count:  # A seam cut the margins of some cells into parts.
            first, rows = np.flatnonzero(np.diff(owner, prepend=-1)), owner[rows // actions] * actions + rows % actions
            join = [np.logical_or if name in FOR_SOME_STATE else np.logical_and for name in Flags._fields]
            flags = Flags(*(how.reduceat(column, first) for how, column in zip(join, flags, strict=True)))
        return flags, Ends(boxes[0], boxes[1], rows)

    def _by_enclosure(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, flags: Flags) -> Iterator[Ends]:
        least, most, _ = self._step(low, high, self._rest)
        for a, sure, possible in zip(self._actions, least, most, strict=True):
            applies = wanted[:, a] & (possible[0] > 0)
            viable = applies & (possible[1] > 0)
            flags.keeps[:, a] &= ~applies | (sure[1] > 0)
            flags.doomed[:, a] &= ~viable
            flags.escapes[:, a] |= viable & (possible[2] > 0)
            cells = np.flatnonzero(viable & (sure[2] == 0))
            yield Ends(sure[3:, cells].T, possible[3:, cells].T, cells * wanted.shape[1] + a)
        flags.holds[:] = flags.keeps

    def _by_flow(self, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, flags: Flags) -> Iterator[Ends]:
        rest = flow_pieces(self.disturbances, ())[0]
        for a, cells, run in self._flows[0](low, high, rest, wanted, pieces=True):
            flags.keeps[cells, a] = flags.holds[cells, a] = run.admissible
            flags.doomed[cells, a] = doomed = run.doomed & ~run.touched
            flags.escapes[cells, a] = run.touched | ~run.admissible & ~doomed
            box, piece = np.nonzero(run.admissible[:, None] & ~np.isnan(run.pieces[..., 0, 0]))
            first, last = np.moveaxis(run.pieces[box, piece], 2, 0)
            yield Ends(first - room(first, last), last + room(first, last), cells[box] * wanted.shape[1] + a)
        for held in self._flows[1:]:
            for a, cells, run in held(low, high, rest, wanted & flags.keeps & flags.final[:, None]):
                flags.holds[cells, a] = run.admissible


def needy_points(core: Core) -> np.ndarray:
    """Some states that need an action."""
    return sampling.sample(core.states, table.cell_tests(core)[0], 64)


def fine_enough(core: Core, disturbances: tuple[Variable, ...]) -> TableImage:
    """With enough validated steps that the image of a single state is small beside the ranges."""
    image = TableImage(core, disturbances)
    if core.time == "step" or not len(points := needy_points(core)):
        return image
    spans, previous = np.array([min(state.box[1] - state.box[0], 100) for state in core.states]) + 1e-300, np.inf
    while image.substeps * core.samples < schedule.MOST_STEPS_FOR_A_TABLE:
        flags, ends = image(points, points)
        counted = ~flags.doomed
        if flags.keeps.any() and (counted & ~flags.keeps).any():  # What still fails with far more steps truly fails.
            counted &= image.finer(16)(points, points)[0].keeps
        widths = np.ascontiguousarray(~flags.keeps, float)
        np.maximum.at(widths.reshape(-1), ends.rows, ((ends.high - ends.low) / spans).max(1))
        blur = float(np.quantile(widths[counted], 0.75)) if counted.any() else 0.0
        if blur < schedule.SHARP_IMAGE or 0.7 * previous < blur < 1:  # What is left then comes from the disturbances.
            break
        image, previous = image.finer(2), blur
    return image
