"""One step of dx/dt = f(x, w), by the theorem of check/tube/flow.py, in whose letters this is written.

The field is linearised on the set plus the guess for y. Its gradient J, in the columns that move, is A. The part
b = centre + J (d - the middle of the guess) is constant along a path, and the slack is v.
"""

from typing import NamedTuple

import numpy as np

from safeagent.check.realtime.forms import Forms, Stage, evaluate, present, present_set, size_of
from safeagent.check.realtime.zonotope import assign
from safeagent.check.steps.intervals import INF, down, middle_of, product, up
from safeagent.check.tube.flow import moved, path_bounds
from safeagent.check.tube.forms import BLUR, above
from safeagent.check.tube.response import Response, new_response, respond
from safeagent.compiling import rows
from safeagent.compiling.jit import inline, subroutine

Array = np.ndarray

GUESSES = 6
_PRECISION = 2.0**-24  # Of the response.
_MARGIN = 0.06  # A guess is the last bound on y, with this share of its width added on each side,
_MARGIN_OF_THE_SET = 0.03  # this share of the set's own,
_SHARED_MARGIN = 2.0**-20  # and this share of the widest.
_STALE, _STALE_BESIDE_B = 0.1, 1e-4  # An old response may add these shares of |v| and of |b| to v.

MOTION = np.dtype(
    [
        ("guess_low", np.float64),
        ("guess_high", np.float64),
        ("shift_low", np.float64),  # Bounds on gain (b + v).
        ("shift_high", np.float64),
        ("low", np.float64),  # Bounds on y(t), at all times.
        ("high", np.float64),
        ("bow", np.float64),  # The terms after +- in y(t),
        ("miss", np.float64),  # and in y(h).
        ("extra", np.float64),  # See `_update_response`.
        ("start_low", np.float64),  # Bounds on x(0).
        ("start_high", np.float64),
    ]
)


class Flow(NamedTuple):
    field: Stage  # The rate of each moving coordinate, and then the condition that all of them are defined.
    moving: Array  # The rows of the coordinates whose rate is not zero.
    h: float
    motion: Array  # A MOTION for each,
    gradients: Array  # the rows of J,
    images: Array  # and those of I + gain J.
    centres: Array  # Of b,
    steady: Array  # bounds on |b|,
    varying: Array  # and on |v|.
    middles: Array  # For each coordinate: of its guess,
    before: Array  # and its centre when the last step began.
    response: Response
    slopes: Array  # A as it was when the response was last worked out, in the columns of J,
    error: Array  # and its error then, as one number. Zero if there is none.
    reaches: Array  # For each coordinate: the most that its guess reaches.


def new_flow(field: Stage, moving: Array, coordinates: int, h: float) -> Flow:
    count = len(moving)
    gradients, images = (rows.new_rows(count, coordinates) for _ in range(2))
    centres, steady, varying = (rows.new_rows(count) for _ in range(3))
    middles, before, reaches = (rows.new_rows(coordinates) for _ in range(3))
    return Flow(
        field, moving, h, np.zeros(count, MOTION), gradients, images, centres, steady, varying, middles, before,
        new_response(count, _PRECISION), rows.new_rows(count, coordinates), np.zeros(1), reaches,
    )  # fmt: skip


@subroutine
def forget(flow: Flow) -> None:
    """So that the guesses of a tube depend on no earlier one."""
    flow.error[0] = 0.0
    for i in range(len(flow.moving)):
        flow.motion[i].shift_low = flow.motion[i].shift_high = flow.motion[i].bow = 0.0
        rows.clear(flow.gradients[i])


@inline
def _predict(flow: Flow, f: Forms) -> None:
    """The last step's motion, corrected by its J for how far the centre has moved. Nothing rests on it."""
    for row in range(len(f.set.about)):
        flow.middles[row], flow.before[row] = f.set.about[row].centre - flow.before[row], f.set.about[row].centre
    for i in range(len(flow.moving)):
        flow.centres[i] = rows.dot(flow.gradients[i], flow.middles)
    for i in range(len(flow.moving)):
        m = flow.motion[i]
        change = rows.dot(flow.response.gain[i], flow.centres) if m.bow > 0.0 else 0.0
        m.low, m.high = min(m.shift_low + change, 0.0) - m.bow, max(m.shift_high + change, 0.0) + m.bow
    rows.clear(flow.middles)


@inline
def _guess(flow: Flow, f: Forms, tries: int) -> None:
    widest = 0.0
    for i in range(len(flow.moving)):
        widest = max(widest, flow.motion[i].high - flow.motion[i].low)
    for i in range(len(flow.moving)):
        m, row = flow.motion[i], flow.moving[i]
        x = f.set.about[row]
        margin = (
            tries * (_MARGIN * (m.high - m.low) + _MARGIN_OF_THE_SET * x.reach) + _SHARED_MARGIN * widest + 2.0**-40
        )
        m.guess_low, m.guess_high = min(0.0, m.low) - margin, max(0.0, m.high) + margin
        middle, radius = middle_of(m.guess_low, m.guess_high)
        flow.middles[row], flow.reaches[row] = middle, max(-m.guess_low, m.guess_high)
        present(f, row, middle, radius, down(x.low + m.guess_low), up(x.high + m.guess_high))


@inline
def _linearise(flow: Flow, f: Forms) -> bool:
    """Fill J, b and v for the present guess, and present the set as it is. False unless the field is defined."""
    count = len(flow.moving)
    evaluate(f, flow.field, True)
    for i in range(count):
        rate, m, gradient = f.about[flow.field.roots[i]], flow.motion[i], flow.gradients[i]
        rows.copy(gradient, f.gradients[flow.field.roots[i]])
        # Each middle is within its radius, so the spread also bounds the rounding of this.
        flow.centres[i] = rate.centre - rows.dot(gradient, flow.middles)
        flow.varying[i] = above(rate.slack + 4 * BLUR * size_of(rate))
        slowest, fastest = product(down(flow.h), up(flow.h), rate.low, rate.high)
        m.low, m.high = slowest, fastest
    present_set(f)
    for i in range(count):
        flow.steady[i] = above(abs(flow.centres[i]) + rows.dot_sizes(flow.gradients[i], f.radii))
    return f.about[flow.field.roots[count]].low == 1.0


@inline
def _update_response(flow: Flow, f: Forms) -> None:
    """The last one still serves if the change in A, times y, is made a part of v. It is kept while that is small."""
    count, serves = len(flow.moving), 0.0 < flow.error[0] < INF
    for i in range(count if serves else 0):
        rows.blend(f.difference, 1.0, flow.gradients[i], -1.0, flow.slopes[i])
        flow.motion[i].extra = rows.dot_sizes(f.difference, flow.reaches)
        serves &= flow.motion[i].extra <= _STALE * flow.varying[i] + _STALE_BESIDE_B * flow.steady[i]
    for i in range(count):
        if serves:
            flow.varying[i] = above(flow.varying[i] + flow.motion[i].extra)
        else:
            rows.copy(flow.slopes[i], flow.gradients[i])
            for j in range(count):
                flow.response.slopes[i, j] = flow.gradients[i, np.uint64(flow.moving[j])]
    if not serves:
        flow.error[0] = respond(flow.response, flow.h)


@inline
def _solve(flow: Flow, f: Forms) -> bool:
    """Fill `images`, the set's `values` and the bounds on y. True if those are strictly inside the guess."""
    r, inside, largest = flow.response, True, 0.0
    for i in range(len(flow.moving)):
        largest = max(largest, flow.steady[i]) if flow.steady[i] + flow.varying[i] < INF else INF
    error = above(flow.error[0] * largest)
    for i in range(len(flow.moving)):
        m, row, image, end = flow.motion[i], flow.moving[i], flow.images[i], f.set.values[i]
        x, gain = f.set.about[row], r.gain[i]
        rows.multiply(image, gain, flow.gradients, f.picked)
        size = rows.dot_sizes(gain, flow.steady)
        shift, slack = rows.dot(gain, flow.centres), above(rows.dot_sizes(gain, flow.varying) + BLUR * size)
        radius = above(rows.dot_sizes(image, f.radii) + slack)
        m.shift_low, m.shift_high = down(shift - radius), up(shift + radius)
        m.miss = above(error + rows.dot(r.sway[i], flow.varying))
        m.bow = above(rows.dot(r.sway[i], flow.steady) / 2 + m.miss)
        image[row] += 1.0
        end.centre, end.spread, end.source = x.centre + shift, above(size + f.radii[row]), i
        end.slack = above(slack + m.miss + BLUR * (abs(x.centre) + end.spread))
        end.low, end.high = moved(x.low, x.high, m.low, m.high)
        m.start_low, m.start_high = x.low, x.high
        m.low = max(down(min(m.shift_low, 0.0) - m.bow), min(m.low, 0.0))
        m.high = min(up(max(m.shift_high, 0.0) + m.bow), max(m.high, 0.0))
        inside &= m.guess_low < m.low and m.high < m.guess_high
    return inside and error < INF


@inline
def _present_path(flow: Flow, f: Forms) -> None:
    """After the step. A path is within `bow` of the segment from x(0) to x(0) + shift, whose end is near x(h)."""
    for i in range(len(flow.moving)):
        m, row = flow.motion[i], flow.moving[i]
        x, aside = f.set.about[row], up(m.bow + m.miss)
        low, high = path_bounds(m, x.centre, up(x.reach + x.slack))
        middle, radius = middle_of(down(min(-m.shift_high, 0.0) - aside), up(max(-m.shift_low, 0.0) + aside))
        present(f, row, middle, radius, low, high)


@subroutine
def step(flow: Flow, f: Forms, exactly: bool) -> bool:
    """Carry the set over one step, and present the coordinates at any one time in it. False if no guess holds."""
    _predict(flow, f)
    for tries in range(1, GUESSES + 1):
        _guess(flow, f, tries)
        defined = _linearise(flow, f)
        _update_response(flow, f)
        if _solve(flow, f) and defined:
            assign(f.set, flow.moving, flow.images, exactly)
            _present_path(flow, f)
            return True
    return False
