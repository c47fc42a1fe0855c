"""What a measurement says of the true state, for Python code. The kernels are in check/realtime/sensing.py."""

from fractions import Fraction
from functools import cached_property

import numpy as np

from safeagent.check.realtime.sensing import MOST_SIDES, carry, cut_at_seams, fill_box, sensors_of, strays
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Core

Array = np.ndarray


class Sensing:
    """A row has every state, parameter and setpoint, and a box is (row, 2). Call it under `ieee`.

    An `estimate` bounds the states that are not measured. By default it is `first_estimate`.
    """

    def __init__(self, core: Core, tolerance: Fraction) -> None:
        self.sensors, self._setting = sensors_of(core, tolerance), Setting(core, core.tasks[0])
        self.whole = np.flatnonzero(self.sensors["whole"])
        box, starts = np.array([x.box for x in core.states], float), self._setting.starts
        if starts and self.sensors["hidden"].any():
            low, high = zip(*map(self._setting.box_around, starts), strict=True)
            box = np.column_stack([np.min(low, axis=0), np.max(high, axis=0)])[: len(box)]
        self.first_estimate = box.flatten()

    def box(self, row: Array, rounding: float, estimate: Array | None = None, lenient: bool = False) -> Array:
        """Every true state that fits a measurement with this relative rounding. If none does, it is inside out."""
        box, estimate = np.zeros((len(self.sensors), 2)), self.first_estimate if estimate is None else estimate
        fill_box(box, self.sensors, np.array(row, float), estimate, float(rounding), lenient)
        return box

    def pieces(self, row: Array, rounding: float, lenient: bool = False) -> Array:
        """(boxes, row, 2). As `box`, but an angle at its seam is on either side of that, and not anywhere.

        There are none if too many angles are at their seams.
        """
        box, row, found = self.box(row, rounding, lenient=lenient), np.array(row, float), list[Array]()
        while cut_at_seams(box, self.sensors, row, float(rounding), lenient, len(found)):
            if len(found) == MOST_SIDES:
                return np.empty((0, *box.shape))
            found.append(box.copy())
        return np.array(found)

    @cached_property
    def _is_start(self) -> Function:
        starts = [g.all_of(start.condition, *(x.contains() for x in start.ranges)) for start in self._setting.starts]
        return Function([], [g.any_of(*starts)], self._setting.symbols)

    def is_start(self, row: Array, rounding: float, surely: bool) -> bool:
        """Whether a measurement may come from a start, or `surely` does."""
        constants = [w.box for w in self._setting.given[len(row) :]]

        def truth(box: Array) -> Zonotope:
            return self._is_start.on(Zonotope.box(*np.array([*box, *constants], float).T))

        if truth(self.box(row, rounding)).low[0] == 1:
            return True
        return not surely and any(truth(box).high[0] == 1 for box in self.pieces(row, rounding))

    def strays(self, row: Array, rounding: float, expected: Array) -> bool:
        """Whether a measurement cannot have come from the box `expected`, which has no parameters."""
        return bool(strays(self.sensors, np.array(row, float), float(rounding), expected.flatten()))

    def carry(self, estimate: Array, expected: Array) -> None:
        carry(estimate, self.sensors, expected.flatten())
