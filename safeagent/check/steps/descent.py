"""Replay of a `Descent`: what each action does from each cell. These are the rows that a shield will act on.

Theorem. Suppose that the cells cover the ranges, and that on each cell, widened by the sensor's error,

  1. every action that is said to keep is admissible from each state that needs an action and at which it is offered,
     ends in the goal or the certified region, and changes L as its row says;
  2. each such state is offered an action whose row says that it descends, and with require = "all" only those.

Then whoever looks up the cell of a measurement, and takes an offered action that keeps, stays in the certified region
until the goal; and one that descends is always to be had. Actions that are `ruled` have (1) from their lemmas,
or from their image.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Descent
from safeagent.check.jobs import Job, RowReplay, batches, require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import can_integrate, near_seams, program
from safeagent.check.rules.switches import sharp
from safeagent.check.steps.cells import flow_of, frame, never_above, some_offered, step_roots
from safeagent.check.steps.covers import flow_pieces, joined, leaves, pieces_of, shards_of, unconfirmed, with_margin
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.enclosure import Bounds, Enclosure, Truth, up, work_of
from safeagent.check.steps.flow import MAX_SUBSTEPS, ValidatedFlow
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task, Variable


class _Found(NamedTuple):
    """For each box, under one part of the disturbances: the action keeps, and bounds on how far L falls."""

    keeps: np.ndarray
    least: np.ndarray
    most: np.ndarray


class _Region(NamedTuple):
    """For each box: whether its states need an action, L on it, and as (boxes, actions) whether each is offered."""

    need: Truth
    lyapunov: Bounds
    offered: Truth


class DescentReplay(RowReplay):
    def __init__(
        self, core: Core, task: Task, proof: Descent, disturbances: tuple[Variable, ...], strict: bool
    ) -> None:
        super().__init__(core, proof, self._jobs, strict)
        self.core, self.task, self.proof, self.disturbances = core, task, proof, disturbances
        self.view = view = frame(core, task, proof.level, proof.cells.axes)
        self.inputs = [v.symbol for v in (*view.variables, *disturbances)]
        whens = g.substitute(near_seams(core, [action.when for action in core.actions]), view.back)
        self._region = Enclosure([view.need, view.lyapunov, *whens], self.inputs)
        self._by_cells = [a for a in range(len(core.actions)) if a not in proof.ruled]

    def _jobs(self) -> Iterator[Job]:
        for image in self.proof.images:
            from safeagent.check.rules.invariance import image_jobs  # Tubes take a while to import.

            yield from image_jobs(self.core, self.task, self.proof.level, image)
        cells = self.proof.cells
        low, high = leaves(cells.tree, self.view.variables)
        self._require_well_formed(len(low))
        self._by_cells = [a for a in self._by_cells if cells.keeps[:, a].any()]
        low, high = with_margin(self.view.variables, cells.slack, low, high)
        work = work_of(self._region.tape)
        if self.proof.method == "map":
            work += sum(work_of(self._steps[a].tape) for a in self._by_cells)
        else:
            work += sum(self._flows[a].work for a in self._by_cells)
        for part in batches(len(low), work):
            yield partial(self._check, np.arange(len(low))[part], low[part], high[part])

    def _require_well_formed(self, count: int) -> None:
        core, proof, cells = self.core, self.proof, self.proof.cells
        drops = [column for column in (cells.least, cells.most) if column is not None]
        fits = all(column.shape == (count, len(core.actions)) for column in (cells.keeps, *drops))
        require(fits and len(drops) == (0 if self.task.goal is None else 2), "the rows do not match the cells")
        require(not any(np.isnan(column).any() for column in drops), "a row holds something that is not a number")
        wide_enough = cells.slack.shape == self.view.slack.shape and (cells.slack >= self.view.slack).all()
        require(wide_enough, "the margin is too small")
        require(proof.method in ("map", "flow") and 0 < proof.substeps <= MAX_SUBSTEPS, "the method is malformed")
        if cells.keeps[:, self._by_cells].any():
            one_step, integrable = core.time == "step" and core.samples == 1, can_integrate(core)
            suits = one_step if proof.method == "map" else integrable and self.task.decay is None
            require(suits, "the method does not suit the model")

    def _check(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        cells = self.proof.cells
        shards = [(*box, self._region_on(*box)) for box in shards_of(cells.slack, self.proof.shards, low, high)]
        for shard_low, shard_high, region in shards:
            claimed = cells.keeps[rows] & region.need.possible[:, None]
            for a in self.proof.ruled:  # Its lemmas show that it lowers L by delta, and no more than that.
                by_rule = _Found(np.array(True), np.array(self.proof.least_delta), np.array(np.inf))
                require(self._as_stated(a, rows[claimed[:, a]], by_rule).all(), "a rule is overstated")
            for a in self._by_cells:
                chosen = claimed[:, a]
                self._confirm_rows(a, rows[chosen], shard_low[chosen], shard_high[chosen])
        for *_, region in shards:
            self._require_an_action(rows, region)

    def _region_on(self, low: np.ndarray, high: np.ndarray) -> _Region:
        need, lyapunov, *whens = self._region.on(*joined(low, high, pieces_of(self.disturbances, ())[0]))
        return _Region(need, lyapunov, Truth(*np.transpose(whens, (1, 2, 0))))

    def _require_an_action(self, rows: np.ndarray, region: _Region) -> None:
        """Hypothesis 2."""
        needed, proof = region.need.possible, self.proof
        descends, offered = (proof.descends[rows] & ~self.struck[rows])[needed], region.offered
        if "offered" in proof.lemmas:  # That lemma says that one of the ruled actions is offered.
            covered = descends[:, list(proof.ruled)].all(1)
        else:
            covered = some_offered(self.core, descends, offered.sure[needed])
        require(covered.all(), "some certified states are left without an action")
        for a, action in enumerate(self.core.actions if self.task.require == "all" else ()):
            require((descends[:, a] | ~offered.possible[needed, a]).all(), f"{action.name} does not descend everywhere")

    def _confirm_rows(self, a: int, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """Hypothesis 1, for one action."""
        find = self._by_map if self.proof.method == "map" else self._by_flow

        def holds(which: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
            return np.all([self._as_stated(a, rows[which], found) for found in find(a, low, high)], axis=0)

        for box in unconfirmed(holds, low, high, self.view.variables):
            self.strike(rows[box], a, "does not do as stated", low[box], high[box])

    def _as_stated(self, a: int, rows: np.ndarray, found: _Found) -> np.ndarray:
        cells = self.proof.cells
        if cells.least is None or cells.most is None:
            return found.keeps
        return found.keeps & (cells.least[rows, a] <= found.least) & (cells.most[rows, a] >= found.most)

    @cached_property
    def _steps(self) -> dict[int, Enclosure]:
        proof = self.proof
        roots = step_roots(self.core, self.task, self.view, proof.cells.axes, proof.level, proof.delta)
        return {a: Enclosure(roots[4 * a : 4 * a + 4], self.inputs, self.view.constraints) for a in self._by_cells}

    def _by_map(self, a: int, low: np.ndarray, high: np.ndarray) -> Iterator[_Found]:
        """By one enclosure of the conditions on a step. Where it surely descends, the drop counts as delta at least."""
        for part in pieces_of(self.disturbances, self.proof.parts):
            keeps, descends, enters, change = self._steps[a].on(*joined(low, high, part))
            drop = np.maximum(-change.high, np.where(descends.sure, self.proof.least_delta, -np.inf))
            yield _Found(keeps.sure | descends.sure, np.where(enters.sure, np.inf, drop), -change.low)

    @cached_property
    def _flows(self) -> dict[int, ValidatedFlow]:
        core, proof, flows = self.core, self.proof, {}
        for a in self._by_cells:
            plan = program(core, self.task, core.actions[a], self.disturbances, derivative)
            moved = flow_of(core, plan, self.view, proof.cells.axes, proof.shear, derivative)
            flows[a] = ValidatedFlow(moved, proof.substeps)
        return flows

    @cached_property
    def _level(self) -> float:
        """A double that is no more than the level, or infinity if no state in range is above the level."""
        if (level := o.level_of(self.task, self.proof.level)) is None or self.task.lyapunov is None:
            return np.inf
        c = exact.bounds(level)[0]
        return np.inf if never_above(self.core, sharp(self.task.lyapunov), c) else c

    def _by_flow(self, a: int, low: np.ndarray, high: np.ndarray) -> Iterator[_Found]:
        """By the validated flow. L starts at or below the level c, so each of three bounds shows that it ends there."""
        before, c = self._region_on(low, high).lyapunov, self._level
        for part in flow_pieces(self.disturbances, self.proof.parts):
            paths = self._flows[a].follow(low, high, part)
            change = np.fmin(paths.change.high, up(paths.after.high - before.low))
            below = (change <= 0) | (paths.after.high <= c) | (up(before.high + change) <= c)
            yield _Found(~paths.undecided & below, -change, -paths.deepest)
