"""From a measurement to a box that holds the true state."""

from fractions import Fraction

import numpy as np

from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.shield.rule import MAX_TURNS

Array = np.ndarray

_ROUNDOFF = 2.0**-52
_ROUNDINGS = 8  # A plant that computes in float32 rounds several times in a step.
_OUTWARD = np.array([-np.inf, np.inf])
_SIDES = np.array([-1.0, 1.0])


class Sensing:
    """A *row* has every state, parameter and setpoint. A box is (row, 2). Hidden states have a box of their own."""

    def __init__(self, core: Core, tolerance: Fraction) -> None:
        states, chosen = core.states, {name for setpoint in core.setpoints for name in setpoint.states}
        self.ranges = np.array([x.box for x in states], float)
        self.hidden = np.flatnonzero([x.hidden for x in states])
        self.told = np.flatnonzero([not x.hidden for x in states])
        self.whole = np.flatnonzero([x.integer for x in states])
        self._angles = np.flatnonzero([x.periodic for x in states])
        self._periods = np.diff(self.ranges[self._angles]).ravel()
        self._rounded = np.array([not (x.integer or x.name in chosen) for x in states], float)
        self._errors = np.array([0.0 if x.name in chosen else -exact.float_below(-x.sensor) for x in states])
        self._errors[self._angles] += MAX_TURNS * self._periods * 2 * _ROUNDOFF  # Wrapping an angle rounds it.
        self._tolerance = float(tolerance) * self._rounded * [not x.parameter for x in states]
        # These are always in range: by the model, or by the assumptions of the theorem.
        confined = [x.saturate or x.delayed or (x.parameter and x.name not in chosen) for x in states]
        self._limits = np.where(np.array(confined)[:, None], self.ranges, _OUTWARD)

        setting = Setting(core, core.tasks[0])
        starts = [g.all_of(start.condition, *(x.contains() for x in start.ranges)) for start in setting.starts]
        self._is_start = Function([], [g.any_of(*starts)], setting.symbols)
        self._constants = np.array([w.box for w in setting.given[len(states) :]], float).reshape(-1, 2)
        self.first_estimate = self.ranges[self.hidden]
        if len(self.hidden) and setting.starts:
            low, high = zip(*map(setting.box_around, setting.starts), strict=True)
            self.first_estimate = np.column_stack([np.min(low, axis=0), np.max(high, axis=0)])[self.hidden]

    def _around(self, row: Array, radius: Array, estimate: Array) -> Array:
        box = row[:, None] + radius[:, None] * _SIDES
        np.nextafter(box, _OUTWARD, out=box, where=radius[:, None] > 0)
        box[self.hidden] = estimate
        np.maximum(box[:, 0], self._limits[:, 0], out=box[:, 0])
        np.minimum(box[:, 1], self._limits[:, 1], out=box[:, 1])
        return box

    def _across_seams(self, box: Array) -> Array:
        """An angle that may be on either side of its seam may, for all that a box can say, be anywhere."""
        for k in self._angles:
            if not self.ranges[k, 0] < box[k, 0] <= box[k, 1] < self.ranges[k, 1]:
                box[k] = self.ranges[k]
        return box

    def _radius(self, row: Array, rounding: float) -> Array:
        return (self._errors + rounding * self._rounded * abs(row)) * (1 + 4 * _ROUNDOFF)

    def _excuse(self, row: Array, rounding: float) -> Array:
        return self._radius(row, _ROUNDINGS * (rounding + _ROUNDOFF)) + self._tolerance * (1 + abs(row))

    def box(self, row: Array, rounding: float, estimate: Array) -> Array:
        """Every true state that fits a measurement with this relative rounding. If none does, it is inside out."""
        return self._across_seams(self._around(row, self._radius(row, rounding), estimate))

    def lenient_box(self, row: Array, rounding: float, estimate: Array) -> Array:
        """As `box`, with all that the monitor excuses."""
        return self._across_seams(self._around(row, self._excuse(row, rounding), estimate))

    def is_start(self, row: Array, rounding: float, estimate: Array, surely: bool) -> bool:
        """Whether a measurement may come from a start, or `surely` does."""
        box = np.vstack([self._around(row, self._radius(row, rounding), estimate), self._constants])
        truth = self._is_start.on(Zonotope.box(*box.T))
        return bool((truth.low if surely else truth.high)[0] == 1)

    def strays(self, row: Array, rounding: float, expected: Array) -> bool:
        """Whether a measurement cannot have come from the box `expected`, which has no parameters."""
        own = len(expected)
        state, excuse = row[:own].copy(), self._excuse(row, rounding)[:own]
        excuse[self.hidden] = np.inf
        for k, period in zip(self._angles, self._periods, strict=True):
            if np.isfinite(expected[k]).all():
                state[k] -= period * np.round((state[k] - expected[k].mean()) / period)
        return not ((expected[:, 0] - excuse <= state) & (state <= expected[:, 1] + excuse)).all()

    def estimate(self, expected: Array) -> Array:
        """The hidden states of the box `expected`, at the end of an admissible sample, where they are in range."""
        low, high = self.ranges[self.hidden].T
        return np.clip(expected[self.hidden], low[:, None], high[:, None])
