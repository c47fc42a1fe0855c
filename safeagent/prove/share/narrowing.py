"""Boxes of starts, and the formulation that has only those."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.check.rules.share import StartSpace
from safeagent.check.steps.volumes import Blocks, cut_along
from safeagent.model import graph as g
from safeagent.model.formulation import Formulation
from safeagent.model.graph import Expr
from safeagent.prove.outcomes import Undecided
from safeagent.prove.share import schedule


class Narrowing:
    """A narrowed start is a list of boxes, each of which lies within one entry of the task's `start`."""

    def __init__(self, formulation: Formulation) -> None:
        self.formulation, self.core = formulation, formulation.core
        self.space = StartSpace(self.core)

    @cached_property
    def roots(self) -> dict[int, Blocks]:
        """In the space of starts: the box of each entry that has a volume, less the very edge of a condition."""
        space, found = self.space, {}
        for k, start in enumerate(space.starts):
            low, high = space.outer.rows([k])
            least, most = np.array([x.box for x in start.ranges]).T
            margin = ~space.whole * schedule.MARGIN * (abs(low) + abs(high))
            if (space.inner.low[k] < space.inner.high[k]).all():
                found[k] = Blocks(low + margin * (low > least), high - margin * (high < most))
        return found

    def _placed(self, boxes: Blocks) -> Blocks:
        """Boxes of states, in the space of starts."""
        space = self.space
        low = np.where(space.integer, np.ceil(boxes.low), boxes.low)
        high = np.where(space.integer, np.floor(boxes.high) + 1, boxes.high)
        for axis, bounds in space.pinned_bounds.items():
            met = (boxes.low[:, axis, None] <= bounds[:, 1]) & (bounds[:, 0] <= boxes.high[:, axis, None])
            low[:, axis], high[:, axis] = met.argmax(1), (len(bounds) - met[:, ::-1].argmax(1)) * met.any(1)
        return Blocks(low, high)

    def avoiding(self, obstacles: Blocks, condition: Expr) -> Formulation:
        """As `where`, less the insides of these boxes of states."""
        return self._free(self.roots, self._placed(obstacles), condition)

    def inside(self, box: Blocks) -> Formulation:
        """With the starts in one box of states."""
        (low,), (high,) = self._placed(box)
        return self._free({k: root.within(low, high) for k, root in self.roots.items()}, box.rows([]), g.TRUE)

    def where(self, condition: Expr) -> Formulation:
        """With the starts that surely satisfy `condition`."""
        return self._free(self.roots, self.space.outer.rows([]), condition)

    def _free(self, roots: dict[int, Blocks], obstacles: Blocks, condition: Expr) -> Formulation:
        space, entries, found = self.space, [], []
        cuts = schedule.CUTS_FOR_EACH_BOX * schedule.MOST_BOXES // len(self.roots)
        for k, root in roots.items():
            both = g.all_of(space.starts[k].condition, condition)
            _, *doubtful = space.cut_by(both, root, schedule.TESTS_OF_A_CONDITION // len(self.roots))
            found.append(cut_along(root, Blocks.joined([obstacles, *doubtful], space.axes), cuts).outside)
            entries += [k] * len(found[-1].low)
        boxes = Blocks.joined(found, space.axes)
        kept = worth_naming(boxes.volumes(space.scale))
        return self.to([entries[row] for row in kept], space.states(boxes.rows(kept)))

    def to(self, entries: Sequence[int], boxes: Blocks) -> Formulation:
        """With these boxes of states as its starts, each cut to that entry's ranges. Raises Undecided for none."""
        if not entries:
            raise Undecided("No start was proved.")
        starts = [self._written(*each) for each in zip(entries, boxes.low.tolist(), boxes.high.tolist(), strict=True)]
        return self.formulation.replace(task={"start": starts})

    def _written(self, entry: int, low: list[float], high: list[float]) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for x, a, b in zip(self.space.starts[entry].ranges, low, high, strict=True):
            least = x.low if x.low is not None and a <= x.box[0] else g.const(Fraction(a))
            most = x.high if x.high is not None and b >= x.box[1] else g.const(Fraction(b))
            written |= {} if x.clock else {x.name: [_spelled(least), _spelled(most)]}
        return written


def worth_naming(volumes: np.ndarray) -> list[int]:
    """The boxes to keep, from the largest down."""
    order = np.argsort(-volumes, kind="stable")
    from_here_on = volumes[order][::-1].cumsum()[::-1]
    return list(order[from_here_on > schedule.NOT_WORTH_NAMING * volumes.sum()][: schedule.MOST_BOXES].tolist())


def _spelled(number: Expr) -> Any:
    if number.op == "const":
        return str(number.data)
    from safeagent.model.symbolic import to_sympy  # sympy takes a while to import.

    return to_sympy(number)
