"""What share of one formulation's starts are also starts of another, by volume.

The volume is over the coordinates that vary among the starts. An integer counts its values, and so does a coordinate
that each start pins to a single value.
"""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.steps.enclosure import Enclosure, Truth
from safeagent.check.steps.volumes import Blocks, Parts, cut_along, cut_by_test
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Start, Variable
from safeagent.model.errors import ModelError
from safeagent.model.graph import Expr

_MOST_CUTS = 100_000
_MOST_TESTS = 1_000_000
_ROUNDING = 1e-9  # Covers the relative error of a sum of a few million products of a few thousand factors,
_UNDERFLOW = 1e-290  # and this what they lose near zero.


class Measured(NamedTuple):
    at_least: float
    rest: Blocks  # Boxes of states that hold the volume of the other starts.


class StartSpace:
    """The starts of a task, as boxes in coordinates whose plain volume is the measure above.

    There the integer k is the interval from k to k + 1, and so is the k-th value of a pinned coordinate.
    Raises ModelError if the starts have no finite volume above zero.
    """

    def __init__(self, core: Core) -> None:
        if not core.tasks:
            raise ModelError("a share is of the starts of a [task], and there is none.")
        self.core, self._setting = core, Setting(core, core.tasks[0])
        self.starts, self.axes = self._setting.starts, len(core.states)
        self.integer = np.array([x.integer for x in core.states])
        values = zip(*map(self._single_values, self.starts), strict=True)
        self.pinned = {
            axis: [value for value in dict.fromkeys(found) if value is not None]
            for axis, found in enumerate(values)
            if None not in found and not self.integer[axis]
        }
        self.pinned_bounds = {axis: np.array(list(map(exact.bounds, found))) for axis, found in self.pinned.items()}
        self.whole = self.integer | np.isin(np.arange(self.axes), list(self.pinned))
        self.outer = Blocks.joined((self._box(start, inward=False) for start in self.starts), self.axes)
        self.inner = Blocks.joined((self._box(start, inward=True) for start in self.starts), self.axes)
        self.scale = self.outer.high.max(0) - self.outer.low.min(0)
        self._require_a_volume()

    def _require_a_volume(self) -> None:
        for axis, state in enumerate(self.core.states):
            ends = self.outer.low[:, axis], self.outer.high[:, axis]
            if not np.isfinite(self.scale[axis]) or (state.integer and np.abs(ends).max() > 2**52):
                raise ModelError(f"task.start: a share is by volume, so give {state.name} a finite range there.")
        for axis, bounds in self.pinned_bounds.items():
            if any(a[1] >= b[0] for a, b in itertools.pairwise(sorted(bounds.tolist()))):
                raise ModelError(f"task.start: two values of {self.core.names[axis]} may be equal. Write them alike.")
        if not (self.inner.low < self.inner.high).all(1).any():
            raise ModelError("task.start: a share is by volume, and no start spans all the coordinates that vary.")

    def _single_values(self, start: Start) -> list[Expr | None]:
        """For each state, its one value in this start, if it has only one."""
        low, high = self._setting.box_around(start)
        return [
            x.low if x.low is x.high is not None else g.const(a) if a == b and math.isfinite(a) else None
            for x, a, b in zip(start.ranges, low.tolist(), high.tolist(), strict=False)
        ]

    def _box(self, start: Start, inward: bool) -> Blocks:
        """A box that holds the start. With `inward`, it is less the part that rounding may put beyond the ranges."""
        low, high = (ends[: self.axes] for ends in self._setting.box_around(start))
        if inward:
            least, most = np.array([_within(x) for x in start.ranges]).T
            low, high = np.maximum(low, least), np.minimum(high, most)
        low, high = np.where(self.integer, np.ceil(low), low), np.where(self.integer, np.floor(high) + 1, high)
        single = self._single_values(start) if self.pinned else []
        for axis, values in self.pinned.items():
            place = next((k for k, value in enumerate(values) if value is single[axis]), None)
            low[axis], high[axis] = (0, 0) if place is None else (place, place + 1)
        return Blocks(low[None], high[None])

    def states(self, boxes: Blocks) -> Blocks:
        """The states that boxes of this space stand for, if each lies within one of `outer`."""
        low, high = boxes.low.copy(), boxes.high - self.integer
        for axis, bounds in self.pinned_bounds.items():
            low[:, axis], high[:, axis] = bounds[boxes.low[:, axis].astype(int)].T
        return Blocks(low, high)

    def cut_by(self, condition: Expr, boxes: Blocks, most: int) -> Parts:
        """The parts of `boxes` where `condition` holds, and fails."""
        if condition is g.TRUE:
            return Parts(boxes, boxes.rows([]), boxes.rows([]))
        read = np.isin(self.core.names, [x.data[0] for x in g.variables(condition)])
        return cut_by_test(
            boxes, partial(self._test, Enclosure([condition], self.core.symbols)), read, self.whole, most
        )

    def _test(self, condition: Enclosure, boxes: Blocks) -> Truth:
        return Truth(*condition.on(*self.states(boxes))[0])

    def measure(self, narrowed: Core) -> Measured:
        """A lower bound on the share of these starts that are starts of `narrowed`, which has the same states.

        If the starts that surely are have a volume of at least a, and the others one of at most b, it is a / (a + b).
        A start that two entries hold is counted in a at most once, and in b at least once.
        """
        theirs = Setting(narrowed, narrowed.tasks[0]).starts
        if theirs == self.starts:
            return Measured(1.0, self.outer.rows([]))
        offered = Blocks.joined((self._box(start, inward=True) for start in theirs), self.axes)
        plain = np.array([start.condition is g.TRUE for start in self.starts])
        cuts, tests = (most // len(self.starts) + 64 for most in (_MOST_CUTS, _MOST_TESTS))
        conditions = {start.condition for start in theirs}
        covered, rest = [], []
        for k, start in enumerate(self.starts):
            # Only an entry whose condition follows from this one's covers all of this one that lies in its box.
            implied = {each for each in conditions if set(g.conjuncts(each)) <= set(g.conjuncts(start.condition))}
            boxes = offered.rows([row for row, each in enumerate(theirs) if each.condition in implied])
            box = self.outer.rows([k]).within(-np.inf * self.scale, np.inf * self.scale)
            inside, *others = cut_along(box, boxes, cuts)
            inside = inside.within(self.inner.low[k], self.inner.high[k])
            first_here = cut_along(inside, self.outer.rows(slice(k)), cuts).outside if k else inside
            covered.append(self.cut_by(start.condition, first_here, tests).inside)
            left = Blocks.joined(others, self.axes)
            left = Blocks.joined(cut_along(left, self.inner.rows(np.flatnonzero(plain[:k])), cuts)[1:], self.axes)
            starts, _, maybe = self.cut_by(start.condition, left, tests)
            rest += [starts, maybe]
        a, b = (math.fsum(Blocks.joined(found, self.axes).volumes(self.scale)) for found in (covered, rest))
        shown = Blocks.joined(rest, self.axes)
        shown = shown.rows((np.nextafter(shown.low, np.inf) < shown.high).all(1))
        return Measured(a / (a + b + _UNDERFLOW) * (1 - _ROUNDING), self.states(shown))


def _within(x: Variable) -> tuple[float, float]:
    """Doubles between which every value is in the range."""
    if x.integer:  # Its box is exact unless an end is within rounding of a whole number.
        unsure = [math.isfinite(end) and not exact.holds(x.contains(g.const(end))) for end in x.box]
        return x.box[0] + unsure[0], x.box[1] - unsure[1]
    least = -math.inf if x.low is None else exact.bounds(x.low)[1]
    return least, math.inf if x.high is None else exact.bounds(x.high)[0]
