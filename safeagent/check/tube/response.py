"""How dy/dt = A y + r(t), from y = 0, responds to r over a step of length h.

The kernel finds a matrix `gain` near the integral of exp(A s) over the step. With D(s) = exp(A s) - gain / h, it bounds

    the integral of |D| by `sway`, entry by entry,  and  each row sum of |the integral of D| by `error`.

A step that is short beside A is done by Taylor's series. A longer one is a short one, doubled again and again, so a
stiff A costs only the logarithm of its stiffness. Norms are the largest row sum.
"""

from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF
from safeagent.check.tube.forms import BLUR, above
from safeagent.compiling import rows
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import LANES, load, store

_MOST_DOUBLINGS = 30
_MOST_ORDER = 20
_SWAY_OF_A_POWER = 0.26  # The integral of |t**k - 1 / (k + 1)| from 0 to 1 is below this, for every k.


class Response(NamedTuple):
    """Square matrices with padded rows. The first is given, the next two are found, and the rest are room."""

    slopes: np.ndarray  # A
    gain: np.ndarray
    sway: np.ndarray
    exponential: np.ndarray
    term: np.ndarray
    spare: np.ndarray
    picked: np.ndarray
    precision: float  # The series stops at a term whose norm is below this.


def new_response(size: int, precision: float = 8 * BLUR) -> Response:
    slopes, gain, sway, exponential, term, spare = (rows.new_rows(size, size) for _ in range(6))
    return Response(slopes, gain, sway, exponential, term, spare, np.zeros(size + 1, np.int64), precision)


@subroutine
def _norm(matrix: np.ndarray) -> float:
    largest = 0.0
    for i in range(len(matrix)):
        total = rows.sum_sizes(matrix[i])
        largest = max(largest, total) if total < INF else INF
    return above(largest)


@subroutine
def _multiply(result: np.ndarray, left: np.ndarray, right: np.ndarray, picked: np.ndarray) -> None:
    for i in range(len(left)):
        rows.multiply(result[i], left[i], right, picked)


@inline
def _series(r: Response, h: float) -> float:
    """For |A h| <= 1. Returns a bound on the norm of what the series for exp(A s), as computed, misses at any s <= h.

    With T_k = (A h)**k / k!, exp(A s) is the sum of T_k (s / h)**k. The terms after T_k add up to less than |T_k|.
    """
    size = len(r.slopes)
    for i in range(size):
        rows.clear(r.term[i])
        rows.clear(r.exponential[i])
        rows.clear(r.gain[i])
        rows.clear(r.sway[i])
        r.term[i, i], r.exponential[i, i], r.gain[i, i] = 1.0, 1.0, h
    last = 1.0
    for k in range(1, _MOST_ORDER + 1):
        scale, share, last = h / k, h / (k + 1), 0.0
        for i in range(size):
            last = max(last, scale * rows.multiply(r.spare[i], r.slopes[i], r.term, r.picked))
        for j in range(size * r.term.shape[1] // LANES):
            term = scale * load(r.spare, j)
            store(r.term, j, term)
            store(r.exponential, j, load(r.exponential, j) + term)
            store(r.gain, j, load(r.gain, j) + share * term)
            store(r.sway, j, load(r.sway, j) + _SWAY_OF_A_POWER * h * abs(term))
        if last < r.precision:
            break
    missed = above(above(last) + 8 * BLUR)  # T_k has k BLUR / k! of rounding, and the sums of them have e BLUR.
    for i in range(size):
        sway = r.sway[i]
        for j in range(size):
            sway[j] = above(sway[j] + 2 * h * missed)
    return missed


@subroutine
def _doubled(r: Response, missed: float, error: float) -> tuple[float, float]:
    """From a step to twice that. `missed` bounds the norm of the error of `exponential`.

    On the second half, exp(A s) is exp(A h) times what it was on the first. The mean of each half is off the mean of
    the whole by half the difference of the two.
    """
    size, growth, gain = len(r.slopes), _norm(r.exponential), _norm(r.gain)
    slip = above(missed * gain + 2 * BLUR * (1 + growth) * gain)
    floor = above(slip + missed * _norm(r.sway))
    lanes = size * r.term.shape[1] // LANES
    for j in range(lanes):
        store(r.term, j, abs(load(r.exponential, j)))
    _multiply(r.spare, r.term, r.sway, r.picked)
    _multiply(r.term, r.exponential, r.gain, r.picked)
    for i in range(size):
        for j in range(size):
            r.sway[i, j] = above(r.sway[i, j] + r.spare[i, j] + abs(r.term[i, j] - r.gain[i, j]) + floor)
            r.gain[i, j] += r.term[i, j]
    _multiply(r.spare, r.exponential, r.exponential, r.picked)
    for j in range(lanes):
        store(r.exponential, j, load(r.spare, j))
    return above(missed * (2 * growth + missed) + BLUR * (growth * growth)), above(error * (1 + growth + missed) + slip)


@subroutine
def respond(r: Response, h: float) -> float:
    """Fill `gain` and `sway` for the step whose nearest double is `h`. Returns `error`: infinite if this fails."""
    stiffness, doublings = above(_norm(r.slopes) * h), 0
    while not stiffness <= 1.0:
        if doublings == _MOST_DOUBLINGS:
            return INF
        stiffness, h, doublings = stiffness / 2, h / 2, doublings + 1
    missed = _series(r, h)
    error = above(h * missed)
    for _ in range(doublings):
        missed, error = _doubled(r, missed, error)
    return error if _norm(r.gain) + _norm(r.sway) < INF else INF
