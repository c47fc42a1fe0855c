"""Bounds on the expected value of a table after one sample, from every state of a cell.

A run is *going* while it is safe, in range and outside the goal. A table gives a value to each going state, by its
slot. A run that has failed, and one that has arrived, have values of their own.

Every entry and every probability is zero or at least LEAST, and none is negative. So nothing underflows, a sum of n
products is off by a factor of at most 1 + n EPS / 8, and a bound is zero only if it is exactly so. Sums are taken in a
fixed order, so the bounds are the same on every machine, and a higher table never gets a lower bound.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.check.jobs import require
from safeagent.check.risk.distributions import LEAST, MAX_REACH, Bins, between, support
from safeagent.check.risk.grid import MAX_SLOTS, MAX_STATES, Axis, Grid
from safeagent.check.risk.moves import Added, Moves, Outcome, joint_bins, moves_of, split_noise
from safeagent.check.risk.promise import below_level
from safeagent.check.rules import obligations as o
from safeagent.check.steps.covers import joined, pieces_of
from safeagent.check.steps.enclosure import Enclosure, Truth
from safeagent.check.steps.flow import MAX_SUBSTEPS
from safeagent.check.steps.intervals import EPS
from safeagent.compiling.jit import lean_kernel
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core

MAX_BINS = 100_000  # For one noise.
_BLOCK = 1024  # Entries of a sum that are kept in the cache together.


@lean_kernel
def _weighted_shifts(table: np.ndarray, weights: np.ndarray, stride: int, sums: np.ndarray) -> None:
    """sums[row, t] += weights[k] * table[row, t + k * stride], for each k in turn."""
    for row in range(len(sums)):
        for start in range(0, sums.shape[1], _BLOCK):
            part = sums[row, start : start + _BLOCK]
            for k in range(len(weights)):
                weight, shifted = weights[k], table[row, start + k * stride :]
                for t in range(len(part)):
                    part[t] += weight * shifted[t]


class Boxes(NamedTuple):
    """Boxes of a flat table, by (source, bin). Each has a corner and one of a few shapes."""

    corner: np.ndarray
    shape: np.ndarray
    outcome: np.ndarray
    sizes: np.ndarray  # (shapes, MAX_STATES)
    strides: np.ndarray


@lean_kernel
def _weighted_highest(
    table: np.ndarray, boxes: Boxes, weights: np.ndarray, otherwise: np.ndarray, sums: np.ndarray
) -> None:
    """For each source, the weighted sum over bins of the highest of: the entries in the box, if the sample may end
    there, and what `otherwise` has for the outcome."""
    corner, shape, outcomes, sizes, strides = boxes
    for source in range(len(sums)):
        total = 0.0
        for b in range(len(weights)):
            outcome, own = outcomes[source, b], shape[source, b]
            highest = otherwise[outcome]
            for i in range(sizes[own, 0] if outcome <= Outcome.MAY_FAIL else 0):
                for j in range(sizes[own, 1]):
                    for k in range(sizes[own, 2]):
                        row = corner[source, b] + i * strides[0] + j * strides[1] + k * strides[2]
                        for place in range(row, row + sizes[own, 3]):
                            highest = max(highest, table[np.uint64(place)])
            total += weights[b] * highest
        sums[source] = total


class Shift(NamedTuple):
    """An added noise. In its k-th bin it moves a state by between `first` + k and `first` + k + `spread` cells."""

    axis: int
    first: int
    spread: int
    bins: Bins


def _shift(added: Added, axis: Axis, reach: Fraction) -> Shift:
    """The bins are as wide as the cells. If that width is irrational they are a little off, and spread further."""
    rational = axis.width.op == "const"
    width = axis.width.data if rational else Fraction(exact.nearest(axis.width))
    low, high = sorted(added.weight * end / width for end in support(added.noise, reach))
    first, last = math.floor(low), math.ceil(high)
    require(last - first <= MAX_BINS and max(-first, last) <= MAX_SLOTS, "the noise spans too many cells")
    edges = [width * k / added.weight for k in range(first, last + 1)]
    bins = between(added.noise, sorted(edges))
    if added.weight < 0:
        bins = Bins(bins.low[::-1], bins.high[::-1], bins.least[::-1].copy(), bins.most[::-1].copy(), bins.tail)
    if rational:
        return Shift(added.axis, first, 1, bins)
    return Shift(added.axis, first - 1, 3, bins)


class Chain:
    """The model on a grid. Tables have an entry for each of `sources`: the slots in which a run may be going."""

    def __init__(self, core: Core, cells: tuple[int, ...], bins: int, reach: Fraction, substeps: int) -> None:
        require(0 < reach <= MAX_REACH and 0 < bins <= MAX_BINS, "the noise is cut wrongly")
        require(0 < substeps <= MAX_SUBSTEPS, "the number of substeps is out of range")
        self.core, self.grid = core, Grid(core, cells)
        budget.reserve(self.grid.size * (64 + 32 * len(cells)))
        self._classify()
        calm, added = split_noise(core)
        self._shifts = [_shift(each, self.grid.axes[each.axis], reach) for each in added]
        self._bins = joint_bins(calm.noises, bins, reach)
        self._lay_out(moves_of(calm, added, self.grid, self.sources, self._bins, substeps))

    def _classify(self) -> None:
        """What a run that ends a sample in each slot may be, and which actions it may be offered there."""
        core, grid, task = self.core, self.grid, self.core.tasks[0]
        arrived = task.goal or g.FALSE
        tests = [task.safe, g.all_of(task.safe, g.any_of(arrived, below_level(core))), arrived]
        roots = [*tests, *o.assume(g.conjuncts(core.in_range), [*tests, *(a.when for a in core.actions)])]
        boxes = joined(*grid.boxes(np.arange(grid.size)), pieces_of(core.disturbances, ())[0])
        found = Enclosure(roots, [v.symbol for v in (*core.states, *core.disturbances)]).on(*boxes)
        safe, held, goal = (Truth(*np.where(grid.beyond, a, b)) for a, b in zip(found[:3], found[3:6], strict=True))
        if set(g.conjuncts(core.in_range)) <= set(g.conjuncts(task.safe)):
            safe = Truth(safe.sure & ~grid.beyond, safe.possible & ~grid.beyond)
        # Within an action of several samples, a safe state may leave its range and come back.
        self._astray = grid.beyond & safe.possible & ~goal.sure & (core.samples > 1)
        self.may_arrive = safe.possible & goal.possible
        self.may_fail = ~held.sure | (grid.beyond & ~goal.sure)
        self.sources = np.flatnonzero(safe.possible & ~goal.sure & ~grid.beyond)
        self.offered = Truth(*np.transpose(found[6:], (1, 0, 2))[:, :, self.sources])  # (actions, sources)

    def _lay_out(self, moves: Moves) -> None:
        """Number the cells in which a sample may end, before the shifts, and list the slots that those lead to."""
        self._slots_along, lengths = [], []
        for k, axis in enumerate(self.grid.axes):
            first, last = moves.first[..., k], moves.last[..., k]
            back = sum(shift.first for shift in self._shifts if shift.axis == k)
            more = sum(len(shift.bins.most) - 1 + shift.spread for shift in self._shifts if shift.axis == k)
            if not axis.state.periodic:  # From further out, every shift leads to the slot at the end, as from here.
                for cell in (first, last):
                    cell.clip(-1 - back - more, axis.cells - back, out=cell)
            least, most = (int(first.min()), int(last.max())) if first.size else (0, 0)
            self._slots_along.append(axis.slot_of(np.arange(least + back, most + back + more + 1)))
            lengths.append(most - least + 1)
            first -= least
            last -= least
        require(math.prod(map(len, self._slots_along)) <= 4 * MAX_SLOTS, "the noise spans too many cells")
        budget.reserve(32 * math.prod(map(len, self._slots_along)))
        corner = np.ravel_multi_index(tuple(np.moveaxis(moves.first, -1, 0)), lengths).astype(np.int32)
        across = np.ravel_multi_index(tuple(np.moveaxis(moves.last - moves.first, -1, 0)), lengths)
        occurs = np.bincount(across.ravel(), minlength=1) > 0
        shape = (np.cumsum(occurs, dtype=np.int32) - 1)[across]
        lengths = [1] * (MAX_STATES - len(lengths)) + lengths
        sizes = np.column_stack(np.unravel_index(np.flatnonzero(occurs), lengths)) + 1
        strides = np.array([math.prod(lengths[k + 1 :]) for k in range(MAX_STATES)])
        self._boxes = [Boxes(*own, sizes, strides) for own in zip(corner, shape, moves.outcome, strict=True)]

    def share_of(self, outcome: Outcome) -> float:
        """On what share of the actions, sources and bins that is what is known."""
        return float(np.mean([boxes.outcome == outcome for boxes in self._boxes]))

    def may_succeed(self, table: np.ndarray, actions: list[int]) -> np.ndarray:
        """(actions, sources): whether a sample may arrive, or end in a source that `table` marks."""
        landed = (self.may_arrive | self._astray).astype(float)
        landed[self.sources] += table
        return self._expected(landed, np.array([0.0, 0.0, 0.0, 1.0]), actions, _Upper(1.0)) > 0

    def at_most(self, table: np.ndarray, failed: float, anywhere: float, actions: list[int]) -> np.ndarray:
        """(actions, sources): upper bounds, with `failed` for a run that fails and 0 for one that arrives.

        `anywhere` bounds the value of any run, also of one that is out of range and may yet come back.
        """
        landed = np.zeros(self.grid.size)
        landed[self.sources] = table
        landed = np.maximum(landed, failed * self.may_fail)
        landed[self._astray] = anywhere
        return self._expected(landed, np.array([0.0, failed, failed, anywhere]), actions, _Upper(anywhere))

    def at_least(self, table: np.ndarray, actions: list[int]) -> np.ndarray:
        """Lower bounds, for entries up to 1, with 1 for a run that fails and 0 for one that arrives."""
        landed = np.ones(self.grid.size)
        landed[self.sources] = table
        landed[self.may_arrive | self._astray] = 0.0
        return -self._expected(-landed, np.array([-1.0, -1.0, -1.0, 0.0]), actions, _Lower())

    def _expected(
        self, landed: np.ndarray, otherwise: np.ndarray, actions: list[int], side: "_Upper | _Lower"
    ) -> np.ndarray:
        """Upper bounds on the expected value of `landed`, which has an entry for each slot.

        The disturbances know the past, but not the noise to come. They choose within each box, before the shifts.
        """
        budget.consult()
        table = landed.reshape(self.grid.shape)
        for k, slots in enumerate(self._slots_along):
            table = table.take(slots, k)
        for shift in self._shifts:
            before, after = table.shape[: shift.axis], table.shape[shift.axis + 1 :]
            rows, stride = table.reshape(math.prod(before), -1), math.prod(after)
            for _ in range(shift.spread):
                rows = np.maximum(rows[:, :-stride], rows[:, stride:])
            weights = side.weights(shift.bins)
            sums = np.zeros((len(rows), rows.shape[1] - (len(weights) - 1) * stride))
            _weighted_shifts(rows, weights, stride, sums)
            table = side.rounded(sums, shift.bins).reshape(*before, -1, *after)
        sums = np.empty((len(actions), len(self.sources)))
        for action, row in zip(actions, sums, strict=True):
            _weighted_highest(table.ravel(), self._boxes[action], side.weights(self._bins), otherwise, row)
        return side.rounded(sums, self._bins)


class _Upper(NamedTuple):
    """For a table that is not negative. A draw in the tail may lead to the highest value of all."""

    anywhere: float

    def weights(self, bins: Bins) -> np.ndarray:
        return bins.most

    def rounded(self, sums: np.ndarray, bins: Bins) -> np.ndarray:
        """Strictly above the true sums, unless those are zero."""
        sums += bins.tail * self.anywhere
        sums *= 1 + (len(bins.most) + 4) * EPS
        return np.maximum(sums, LEAST, out=sums, where=sums > 0)


class _Lower(NamedTuple):
    """For a table that is not positive. A draw in the tail may lead to zero."""

    def weights(self, bins: Bins) -> np.ndarray:
        return bins.least

    def rounded(self, sums: np.ndarray, bins: Bins) -> np.ndarray:
        sums *= 1 - (len(bins.least) + 4) * EPS
        sums[sums > -LEAST] = 0.0
        return sums
