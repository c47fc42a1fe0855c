"""An even grid over the ranges of the states.

Along a real state, cell i holds the x with i <= (x - low) / width < i + 1, and the last cell holds `high` too. Along an
integer state each value is a cell. The numbering goes on past both ends of a range. A table has one *slot* for each
cell in range and, unless the state is periodic, one at each end for all the cells beyond it. A real
state that saturates is in the slot at an end just when it is on that limit.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from safeagent.check.jobs import require
from safeagent.check.steps.enclosure import down, up
from safeagent.check.steps.intervals import EPS, TINY
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable

MAX_STATES = 4
MAX_SLOTS = 20_000_000
_FAR = 2**29  # Cell numbers are cut off here, so that they and their differences fit 32 bits.


@dataclass(frozen=True)
class Axis:
    state: Variable
    cells: int

    @cached_property
    def width(self) -> g.Expr:
        assert self.state.low is not None and self.state.high is not None
        return g.ONE if self.state.integer else (self.state.high - self.state.low) / self.cells

    @property
    def slots(self) -> int:
        return self.cells + 2 * (not self.state.periodic)

    def slot_of(self, cell: np.ndarray) -> np.ndarray:
        if self.state.periodic:
            return cell % self.cells
        whole = self.state.integer and self.saturates
        return cell.clip(whole - 1, self.cells - whole) + 1

    @property
    def saturates(self) -> bool:
        """A delayed input is in range too, since the action that gave it was admissible."""
        return self.state.saturate or self.state.delayed

    @cached_property
    def beyond(self) -> np.ndarray:
        """For each slot, whether its states are out of range. Those past a limit that saturates are on the limit."""
        found = np.zeros(self.slots, bool)
        found[[0, -1]] = not (self.state.periodic or self.saturates)
        return found

    @cached_property
    def _ends(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Bounds on each end of the range."""
        state = self.state
        assert state.low is not None and state.high is not None
        (low, high), whole = state.box, state.integer
        return ((low, low), (high, high)) if whole else (exact.bounds(state.low), exact.bounds(state.high))

    @cached_property
    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each slot, an interval that holds its states, once they are wrapped or saturated."""
        state, (bottom, top) = self.state, self._ends
        if state.integer:
            low = high = bottom[0] + np.arange(self.cells)
        else:
            edges = np.linspace(bottom[0], top[1], self.cells + 1)
            error = 4 * EPS * (abs(bottom[0]) + abs(top[1])) + (bottom[1] - bottom[0]) + (top[1] - top[0]) + TINY
            low, high = (edges[:-1] - error).clip(min=bottom[0]), (edges[1:] + error).clip(max=top[1])
        if state.periodic:
            return low, high
        under, over = (bottom, top) if self.saturates else (
            (-np.inf, bottom[1] - state.integer), (top[0] + state.integer, np.inf)
        )  # fmt: skip
        return np.hstack([under[0], low, over[0]]), np.hstack([under[1], high, over[1]])

    @np.errstate(all="ignore")
    def span(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last cell that a point of each interval may lie in."""
        bottom, top = self._ends
        if self.state.integer:
            first, last = np.ceil(low) - bottom[0], np.floor(high) - bottom[0]
        else:
            widths = np.array(exact.bounds(self.width))[:, None]
            first = np.floor(down((down(low - bottom[1]) / widths).min(0)) - TINY)
            last = np.floor(up((up(high - bottom[0]) / widths).max(0)) + TINY)
            if not (self.state.periodic or self.saturates):  # Rounding must not take a state out of its range.
                first = np.where(low >= bottom[1], first.clip(min=0), first)
                last = np.where(high <= top[0], last.clip(max=self.cells - 1), last)
        first, last = np.fmax(first, -_FAR).clip(max=_FAR), np.fmin(last, _FAR).clip(min=-_FAR)
        if self.state.periodic:
            around = (last - first >= self.cells) | (first == -_FAR) | (last == _FAR)
            first, last = np.where(around, 0, first), np.where(around, self.cells - 1, last)
        return first.astype(np.int32), np.maximum(first, last).astype(np.int32)

    @cached_property
    def blur(self) -> int:
        """By how many cells a measurement may be off."""
        if not self.state.sensor:
            return 0
        return min(self.slots, 1 + self.state.sensor // Fraction(exact.bounds(self.width)[0]))


def why_no_grid(core: Core) -> str | None:
    """What keeps a table of risks from covering this model, if anything does."""
    faults = {
        f"it has more than {MAX_STATES} states": len(core.states) > MAX_STATES,
        "something reads `time`": core.clock is not None,
        "it has a [parameter] or a [setpoint]": any(x.parameter for x in core.states),
        "the range of a state is infinite": not all(max(map(abs, x.box)) < 2**52 for x in core.states),
        "the range of a real state is a single point": any(x.low is x.high and not x.integer for x in core.states),
        "there is a choice of actions, and a state is not measured": (
            len(core.actions) > 1 and any(x.hidden for x in core.states)
        ),
    }
    return next((fault for fault, present in faults.items() if present), None)


def values_of(state: Variable) -> int:
    """How many values an integer state has."""
    return int(state.box[1] - state.box[0]) + 1


class Grid:
    """Tables over it are flat, with the last state varying fastest."""

    def __init__(self, core: Core, cells: tuple[int, ...]) -> None:
        require((fault := why_no_grid(core)) is None, f"no table of risks suits the model: {fault}")
        self.axes = [Axis(state, count) for state, count in zip(core.states, cells, strict=True)]
        whole = all(axis.cells == values_of(axis.state) for axis in self.axes if axis.state.integer)
        require(whole and min(cells) > 0, "the cells do not match the states")
        self.shape = tuple(axis.slots for axis in self.axes)
        self.size = math.prod(self.shape)
        require(self.size <= MAX_SLOTS, "the grid has too many cells")
        require(all(exact.bounds(axis.width)[0] > TINY for axis in self.axes), "the cells are too narrow")

    def boxes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corners of these slots, as (slots, states)."""
        places = list(zip(self.axes, np.unravel_index(slots, self.shape), strict=True))
        low, high = (np.column_stack([axis.boxes[side][place] for axis, place in places]) for side in (0, 1))
        return low, high

    @cached_property
    def beyond(self) -> np.ndarray:
        """For each slot, whether it is out of range."""
        return np.any(np.meshgrid(*(axis.beyond for axis in self.axes), indexing="ij"), axis=0).ravel()

    def meeting(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The slots that a point of one box may lie in."""
        along = []
        for k, axis in enumerate(self.axes):
            (first,), (last,) = axis.span(low[k : k + 1], high[k : k + 1])
            ends = (first, last) if axis.state.periodic else np.clip([first, last], -1, axis.cells)
            along.append(np.unique(axis.slot_of(np.arange(ends[0], ends[1] + 1))))
        return np.ravel(np.ravel_multi_index(np.ix_(*along), self.shape))

    def blurred(self, tables: np.ndarray) -> np.ndarray:
        """For tables as (count, slots): the highest entry within sensor error of each slot."""
        found = tables.reshape(len(tables), *self.shape)
        for k, axis in enumerate(self.axes, 1):
            for _ in range(axis.blur):
                for shift in (-1, 1):
                    near = np.arange(axis.slots) + shift
                    found = np.maximum(found, found.take(near, k, mode="wrap" if axis.state.periodic else "clip"))
        return found.reshape(tables.shape)
