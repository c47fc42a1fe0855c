"""From a measurement to a box that holds the true state.

A *row* has every state, parameter and setpoint. An *estimate* has two bounds for each, of which only those of the
states that are not measured are read.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from safeagent.check.steps.intervals import INF, down, up
from safeagent.compiling.jit import inline, lean_kernel
from safeagent.compiling.lanes import floor
from safeagent.model import exact
from safeagent.model.core import Core

Array = np.ndarray

MAX_TURNS = 2**16  # Wrapping an angle from further away would round it by more than the cells' margin.
# The rounding of float32. It is twice the unit roundoff, which covers an angle from its sine and cosine.
SINGLE = 2.0**-23
MOST_SIDES = 16  # Both sides of four seams. Further angles that lie on theirs stay on the side where they are measured.
_ROUNDOFF = 2.0**-52
_ROUNDINGS = 8  # A plant that computes in float32 rounds several times in a step.

SENSOR = np.dtype(
    [
        ("low", np.float64),  # The state's range.
        ("high", np.float64),
        ("error", np.float64),
        ("tolerance", np.float64),  # The monitor's.
        ("rounded", np.bool_),  # It may have passed through a shorter float.
        ("confined", np.bool_),  # It is always in range: by the model, or by the assumptions of the theorem.
        ("periodic", np.bool_),
        ("hidden", np.bool_),
        ("whole", np.bool_),
    ],
    align=True,
)


def sensors_of(core: Core, tolerance: Fraction) -> Array:
    chosen, sensors = {name for setpoint in core.setpoints for name in setpoint.states}, []
    for x in core.states:
        (low, high), rounded = x.box, not (x.integer or x.name in chosen)
        error = 0.0 if x.name in chosen else -exact.float_below(-x.sensor)
        wrapping = MAX_TURNS * (high - low) * 2 * _ROUNDOFF if x.periodic else 0.0
        confined = x.saturate or x.delayed or (x.parameter and x.name not in chosen)
        excused = float(tolerance) if rounded and not x.parameter else 0.0
        sensors.append((low, high, error + wrapping, excused, rounded, confined, x.periodic, x.hidden, x.integer))
    return np.array(sensors, SENSOR)


@inline
def radius_at(sensor: Any, value: float, rounding: float, lenient: bool) -> float:
    """How far the truth may be from a value with this relative rounding. If `lenient`, all that the monitor excuses."""
    relative = _ROUNDINGS * (rounding + _ROUNDOFF) if lenient else rounding
    radius = up(sensor.error + (relative * abs(value) if sensor.rounded else 0.0))
    return radius + sensor.tolerance * (1 + abs(value)) if lenient else radius


@lean_kernel
def fill_box(box: Array, sensors: Array, row: Array, estimate: Array, rounding: float, lenient: bool) -> None:
    """Every true state that fits a measurement. If none does, the box is inside out."""
    for k in range(len(sensors)):
        sensor, low, high = sensors[k], row[k], row[k]
        radius = radius_at(sensor, row[k], rounding, lenient)
        if sensor.hidden:
            low, high = estimate[2 * k], estimate[2 * k + 1]
        elif radius > 0.0:
            low, high = down(low - radius), up(high + radius)
        if sensor.confined:
            low, high = max(low, sensor.low), min(high, sensor.high)
        # An angle that may be on either side of its seam may, for all that a box can say, be anywhere.
        if sensor.periodic and not (sensor.low < low and high < sensor.high):
            low, high = sensor.low, sensor.high
        box[k, 0], box[k, 1] = low, high


@lean_kernel
def cut_at_seams(box: Array, sensors: Array, row: Array, rounding: float, lenient: bool, sides: int) -> bool:
    """After `fill_box`: keep only one side of each seam that an angle may be across. False if no such `sides` exist.

    Each such angle has a bit of `sides`, which is 0 for the side where it is measured. That the whole box may hold
    some state says little, since it has the whole range of these angles. That one of its sides may says more.
    """
    for k in range(len(sensors)):
        sensor = sensors[k]
        radius = radius_at(sensor, row[k], rounding, lenient)
        low, high = down(row[k] - radius), up(row[k] + radius)
        if sensor.periodic and not sensor.hidden and not (sensor.low < low and high < sensor.high):
            turn = (sides & 1) * (sensor.high - sensor.low) * (1 if low <= sensor.low else -1)
            box[k, 0], box[k, 1], sides = max(low + turn, sensor.low), min(high + turn, sensor.high), sides >> 1
    return sides == 0


@lean_kernel
def is_well_formed(sensors: Array, row: Array) -> bool:
    """Whether each angle is wrapped, and each count is whole."""
    for k in range(len(sensors)):
        sensor, value = sensors[k], row[k]
        if (sensor.periodic and not sensor.low <= value <= sensor.high) or (sensor.whole and floor(value) < value):
            return False
    return True


@lean_kernel
def carry(estimate: Array, sensors: Array, expected: Array) -> None:
    """Bound the hidden states by the tube's box at the end of an admissible sample, where they are in range."""
    for k in range(len(expected) // 2):
        if sensors[k].hidden:
            estimate[2 * k] = min(max(expected[2 * k], sensors[k].low), sensors[k].high)
            estimate[2 * k + 1] = max(min(expected[2 * k + 1], sensors[k].high), sensors[k].low)


@lean_kernel
def strays(sensors: Array, row: Array, rounding: float, expected: Array) -> bool:
    """Whether a measurement cannot have come from the tube's box, for all that the monitor excuses."""
    for k in range(len(expected) // 2):
        sensor, value, low, high = sensors[k], row[k], expected[2 * k], expected[2 * k + 1]
        excuse = radius_at(sensor, value, rounding, True)
        if sensor.periodic and high - low < INF:
            period = sensor.high - sensor.low
            value -= period * floor((value - (low + high) / 2) / period + 0.5)
        if not (sensor.hidden or low - excuse <= value <= high + excuse):
            return True
    return False
