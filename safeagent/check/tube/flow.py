"""One step of dx/dt = f(x, w), of length h, from every state of a set and for every way in which w may vary.

Write x(t) = x(0) + y(t), and guess a box around 0 that holds y throughout. The field is evaluated once, on the set plus
that box, with a symbol for each side. Its terms in those symbols are a matrix A, and so, while y is in the box,

    dy/dt = A y + b + v(t).

Here b is affine in the symbols of the set, and is constant along a path. The rest, v, holds the disturbances and the
errors of linearisation, and may vary in any way within its own generators and slack. That set is convex, so the field
need not be smooth, and Filippov's solutions are covered. With `gain`, `sway` and `error` of response.py,

    y(t) = (t / h) gain (b + the mean of v so far)  +-  (sway / 2 + error) |b|  +-  sway |v|,
    y(h) = gain (b + the mean of v)  +-  error |b|  +-  sway |v|.

If the first is strictly inside the guess, no path can be the first to reach its edge, and both hold. The field is
bounded there, so solutions exist. A linear field without disturbances loses nothing but rounding.
"""

from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF, down, middle_of, product, up, widened
from safeagent.check.tube import forms as f
from safeagent.check.tube.evaluate import Formulas, Operands, evaluate
from safeagent.check.tube.forms import BLUR, TINY, Forms, above
from safeagent.check.tube.merging import Choices, box_lonely
from safeagent.check.tube.response import Response, respond
from safeagent.compiling.jit import inline, subroutine

_GUESSES = 10
_MARGIN = 0.125  # A guess is the last bound on y, with this share of its width added on each side,
_SHARED_MARGIN = 2.0**-24  # and this share of the widest.

MOTION = np.dtype(
    [
        ("guess_low", np.float64),
        ("guess_high", np.float64),
        ("low", np.float64),  # Bounds on y(t), at all times.
        ("high", np.float64),
        ("slowest", np.float64),  # Bounds on h f.
        ("fastest", np.float64),
        ("start_low", np.float64),  # Bounds on x(0).
        ("start_high", np.float64),
        ("steady", np.float64),  # |b|
        ("varying", np.float64),  # |v|
        ("bow", np.float64),  # The terms after +- in y(t),
        ("miss", np.float64),  # and in y(h).
    ]
)


class Field(NamedTuple):
    code: Formulas  # The rate of each moving coordinate, and then the condition that all of them are defined.
    moving: np.ndarray  # The rows of the coordinates whose rate is not zero.
    jumps: bool  # Whether a rate may be discontinuous.


class Workspace(NamedTuple):
    now: Forms  # The set: a row for each coordinate.
    loose: np.ndarray  # (variables, 2): bounds on what may take a new value at any time. Formulas read these last.
    nodes: Forms  # A row for each node of the formulas at hand.
    between: Forms  # After a step: encloses the coordinates at any one time in it.
    rates: Forms  # b + v, for each moving coordinate,
    shifts: Forms  # and `gain` times that.
    motion: np.ndarray  # A MOTION for each.
    response: Response
    operands: Operands
    choices: Choices
    room: int  # Formulas take no new symbol once this many are in use.


@subroutine
def load(code: Formulas, work: Workspace, source: Forms, with_terms: bool) -> None:
    """Make the coordinates in `source`, and the loose variables, the inputs of `code`."""
    coordinates = len(source.about)
    for row in range(code.tape.inputs):
        if not code.read[row]:
            continue
        if row >= coordinates:
            f.set_interval(work.nodes, row, work.loose[row - coordinates, 0], work.loose[row - coordinates, 1])
        elif with_terms:
            f.copy(work.nodes, row, source, row)
        else:
            f.set_interval(work.nodes, row, source.about[row].low, source.about[row].high)


@inline
def moved(low: float, high: float, least: float, most: float) -> tuple[float, float]:
    """An interval plus another. An end that cannot move outward stays exactly where it is."""
    lower, higher = down(low + least), up(high + most)
    return max(lower, low) if least >= 0.0 else lower, min(higher, high) if most <= 0.0 else higher


@inline
def path_bounds(m: Any, centre: float, reach: float) -> tuple[float, float]:
    """Bounds on a coordinate throughout a step, from its motion `m`. x(0) + shift is within `reach` of `centre`.

    A path is within `bow` of the segment from x(0) to x(0) + shift, and within the bounds on y of x(0).
    """
    low, high = moved(m.start_low, m.start_high, m.low, m.high)
    low = max(low, down(min(m.start_low, down(centre - reach)) - m.bow))
    high = min(high, up(max(m.start_high, up(centre + reach)) + m.bow))
    return low, high


@inline
def _guess(motion: np.ndarray) -> None:
    widest = 0.0
    for m in motion:
        widest = max(widest, m.high - m.low)
    for m in motion:
        margin = _MARGIN * (m.high - m.low) + _SHARED_MARGIN * widest + 2.0**-40
        m.guess_low, m.guess_high = min(m.low, 0.0) - margin, max(m.high, 0.0) + margin


@subroutine
def _linearise(field: Field, work: Workspace, h: float) -> bool:
    """Fill A and `rates` for the present guess. False unless the field is defined on all of it."""
    nodes, rates, symbols, size = work.nodes, work.rates, work.now.symbols[0], len(field.moving)
    first = symbols.count
    load(field.code, work, work.now, True)
    for i in range(size):
        row, m = field.moving[i], work.motion[i]
        if field.code.read[row]:
            x = nodes.about[row]
            middle, radius = middle_of(m.guess_low, m.guess_high)
            nodes.terms[row, first + i], x.width = radius, first + i + 1
            x.centre, x.slack = x.centre + middle, above(x.slack + BLUR * (x.size + abs(middle)))
            x.low, x.high = down(x.low + m.guess_low) - TINY, up(x.high + m.guess_high) + TINY
            x.spread, x.size = up(x.spread + radius), above(x.size + x.slack + 2 * radius)
    symbols.count += size
    evaluate(field.code, nodes, work.operands, work.room)
    for i in range(size):
        f.copy(rates, i, nodes, field.code.tape.roots[i])
        rate, m = rates.about[i], work.motion[i]
        m.slowest, m.fastest = product(down(h), up(h), rate.low, rate.high)
        for j in range(size):  # The symbol of side j is (y[j] - middle) / radius, and |middle| < radius.
            middle, radius = middle_of(work.motion[j].guess_low, work.motion[j].guess_high)
            slope = work.response.slopes[i, j] = rates.terms[i, first + j] / radius
            rate.centre -= slope * middle
            rates.terms[i, first + j] = 0.0
        rate.slack, rate.low, rate.high = above(rate.slack + 2 * BLUR * rate.size), -INF, INF
        terms = rates.terms[i]
        m.steady = above(abs(rate.centre) + f.norms(terms, 1.0, terms, 0.0, symbols.round, first)[0])
        m.varying = above(rate.slack + f.norms(terms[first:], 1.0, terms[first:], 0.0, 0, symbols.count - first)[0])
    box_lonely(rates, first, work.choices)
    return nodes.about[field.code.tape.roots[size]].low == 1.0


@subroutine
def _solve(work: Workspace, h: float) -> bool:
    """Fill `shifts` and the bounds on y. True if they are strictly inside the guess."""
    r, rates, shifts, operands, motion = work.response, work.rates, work.shifts, work.operands, work.motion
    error, inside, largest = respond(r, h), True, 0.0
    for m in motion:
        largest = max(largest, m.steady) if m.steady + m.varying < INF else INF
    error = above(error * largest)
    for i in range(len(motion)):
        centre = slack = size = steady = varying = 0.0
        count = 0
        for j in range(len(motion)):
            gain, rate = r.gain[i, j], rates.about[j]
            steady, varying = steady + r.sway[i, j] * motion[j].steady, varying + r.sway[i, j] * motion[j].varying
            if gain != 0.0:
                centre, slack, size = (
                    centre + gain * rate.centre,
                    slack + abs(gain) * rate.slack,
                    size + abs(gain) * rate.size,
                )
                operands.rows[count], operands.weights[count], count = j, gain, count + 1
        f.clear(shifts, i)
        shift, m = shifts.about[i], motion[i]
        shift.width = rates.symbols[0].count
        f.add_rows(shifts.terms[i], rates.terms, operands.rows, operands.weights, count, shift.width)
        f.finish(shifts, i, centre, above(slack + BLUR * size), -INF, INF)
        m.bow, m.miss = above(steady / 2 + error + varying), above(error + varying)
        m.low = max(down(min(shift.low, 0.0) - m.bow), min(m.slowest, 0.0))
        m.high = min(up(max(shift.high, 0.0) + m.bow), max(m.fastest, 0.0))
        inside &= m.guess_low < m.low and m.high < m.guess_high
    return inside and error < INF


@inline
def _advance(field: Field, work: Workspace) -> None:
    """Move `now` to the end of the step, and fill `between`."""
    now, between, shifts = work.now, work.between, work.shifts
    for row in range(len(now.about)):
        f.copy(between, row, now, row)
    for i in range(len(field.moving)):
        row, m = field.moving[i], work.motion[i]
        old, shift = between.about[row], shifts.about[i]
        m.start_low, m.start_high = old.low, old.high
        low, high = moved(old.low, old.high, m.slowest, m.fastest)
        f.blend(now, row, 1.0, between, row, 1.0, shifts, i, -m.miss, m.miss, low, high)
        low, high = path_bounds(m, old.centre + shift.centre, f.deviation(1.0, between, row, 1.0, shifts, i))
        aside = above(max(-shift.low, shift.high) / 2 + m.bow)
        f.blend(between, row, 1.0, between, row, 0.5, shifts, i, -aside, aside, low, high)


@subroutine
def step(field: Field, work: Workspace, h: float) -> bool:
    """Carry `now` over the step whose nearest double is `h`. If no guess holds, leave it as it is and return False."""
    symbols = work.now.symbols[0]
    count = symbols.count
    for _ in range(_GUESSES):
        _guess(work.motion)
        defined = _linearise(field, work, h)
        if _solve(work, h) and defined:
            _advance(field, work)
            return True
        symbols.count = count
    return False


@subroutine
def sharpen(field: Field, work: Workspace, h: float) -> None:
    """After a step, narrow its bounds: the rates are those on `between`, which is less than the guess.

    This shows that a state which starts at rest on a limit moves away from it. It is left out where the field jumps,
    since a Filippov solution's rate also depends on the field just outside `between`.
    """
    if field.jumps:
        return
    load(field.code, work, work.between, False)
    evaluate(field.code, work.nodes, work.operands, 0)
    for i in range(len(field.moving)):
        rate, m = work.nodes.about[field.code.tape.roots[i]], work.motion[i]
        path, end = work.between.about[field.moving[i]], work.now.about[field.moving[i]]
        least, most = product(down(h), up(h), rate.low, rate.high)
        low, high = moved(m.start_low, m.start_high, least, most)
        end.low, end.high = widened(max(end.low, low), min(end.high, high))
        low, high = moved(m.start_low, m.start_high, min(least, 0.0), max(most, 0.0))
        path.low, path.high = widened(max(path.low, low), min(path.high, high))
