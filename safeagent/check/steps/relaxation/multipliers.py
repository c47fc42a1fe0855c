"""A search for the multipliers of the S-procedure. Nothing rests on it: `refute.py` confirms whatever it proposes.

Write row r as (t, 1) . M_r . (t, 1). Shor's relaxation puts a semidefinite matrix of moments X for (t, 1)(t, 1)':

    maximise <M_0, X>   with  X_kk <= 1,  X_nn = 1  and every other <M_r, X> >= 0.

Its dual minimises the sum of a diagonal, such that  Z = diagonal - M_0 - the sum of weight_r M_r  is semidefinite. For
linear rows these are linear programs. They are solved by the primal-dual interior-point method of Helmberg, Rendl,
Vanderbei and Wolkowicz (1996), until the sign of the optimum is plain.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.relaxation.rows import Rows
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import larger, smaller, some, spread, sqrt, where

_FIRST_WEIGHT, _FIRST_ROOM = 0.1, 0.05  # With each row scaled to the size of row 0.
_TO_THE_BOUNDARY = 0.9  # The share of the way that a step may go.
_BACKTRACK, _MOST_BACKTRACKS = 0.7, 24
_FIRST_LENGTH, _LEAST_CENTRING = 0.6, 0.1  # The shorter a step was, the more the next one aims at the central path.
_NEARLY_FEASIBLE = 0.1  # The share of the primal's first infeasibility that may be left when it gives up.


class Patience(NamedTuple):
    margin: float  # The bound must be below minus this times the size of row 0.
    steps: int
    gives_up: bool  # Once the bound is above the duality gap, so that the optimum seems to be positive.


class Search(NamedTuple):
    """The unknowns of the dual are the n + 1 entries of the diagonal, and then the weights from row 1 on."""

    weights: Any
    slacks: Any  # Of the primal constraint that goes with each.
    step: Any
    slack_step: Any
    vectors: Any  # (2, n + 1), to work in.
    moments: Any  # X
    dual: Any  # Z
    inverse: Any  # Of Z.
    moments_step: Any
    dual_step: Any
    product: Any
    spare: Any
    lifted: Any  # (rows, n + 1, n + 1): each M_r. That of a linear row has only its last row and column.
    schur: Any


def search_for(rows: Rows) -> Search:
    count, n = rows.slopes.shape[:2]
    unknowns, squares = allocate(4, n + count), allocate(7, n + 1, n + 1)
    lifted, schur = allocate(count, n + 1, n + 1), allocate(n + count, n + count)
    return Search._make([*unknowns, allocate(2, n + 1), *squares, lifted, schur])


@inline
def _dot(a: Any, b: Any, count: int) -> Any:
    total = spread(0.0)
    for k in range(count):
        total += a[k] * b[k]
    return total


@subroutine
def _factor(matrix: Any, count: int) -> Any:
    """Cholesky's, in the lower triangle, with the diagonal inverted. Returns whether the matrix is definite."""
    for i in range(count):
        for j in range(i):
            matrix[i, j] = (matrix[i, j] - _dot(matrix[i], matrix[j], j)) * matrix[j, j]
        matrix[i, i] = 1.0 / sqrt(matrix[i, i] - _dot(matrix[i], matrix[i], i))
    return matrix[count - 1, count - 1] > 0.0


@subroutine
def _solve(factors: Any, vector: Any, count: int) -> None:
    for i in range(count):
        vector[i] = (vector[i] - _dot(factors[i], vector, i)) * factors[i, i]
    for i in range(count - 1, -1, -1):
        vector[i] = found = vector[i] * factors[i, i]
        for j in range(i):
            vector[j] = vector[j] - factors[i, j] * found


@subroutine
def _sandwich(search: Search, middle: Any) -> None:
    """product = inverse . middle . moments, for a symmetric `middle`."""
    size = len(middle)
    for i in range(size):
        for j in range(size):
            search.vectors[0, j] = _dot(search.inverse[i], middle[j], size)
        for j in range(size):
            search.product[i, j] = _dot(search.vectors[0], search.moments[j], size)


@subroutine
def _inner(rows: Rows, search: Search, row: int, matrix: Any) -> Any:
    """<M_row, matrix>"""
    lifted, n = search.lifted[row], len(matrix) - 1
    total = _dot(lifted[n], matrix[n], n + 1)
    for i in range(n):
        total += _dot(lifted[i], matrix[i], n + 1) if row < len(rows.bends) else lifted[i, n] * matrix[i, n]
    return total


@subroutine
def _combine(rows: Rows, count: int, search: Search, weights: Any, of_row_0: float, matrix: Any) -> None:
    """Z for these weights, or with none `of_row_0` its change."""
    n = len(matrix) - 1
    for i in range(n + 1):
        for j in range(i + 1):
            entry = (weights[i] if i == j else spread(0.0)) - of_row_0 * search.lifted[0, i, j]
            for row in range(1, count if i == n else len(rows.bends)):
                entry -= weights[n + row] * search.lifted[row, i, j]
            matrix[i, j] = matrix[j, i] = entry


@subroutine
def _lift(rows: Rows, row: int, lifted: Any) -> Any:
    """Fill in M_row, and return the sum of the sizes of its entries."""
    n = len(lifted) - 1
    lifted[n, n], size = rows.value[row], abs(rows.value[row])
    for i in range(n):
        lifted[i, n] = lifted[n, i] = 0.5 * rows.slopes[row, i]
        size += abs(rows.slopes[row, i])
        for j in range(n if row < len(rows.bends) else 0):
            lifted[i, j], size = rows.bends[row, i, j], size + abs(rows.bends[row, i, j])
    return size


@subroutine
def _start(rows: Rows, count: int, search: Search) -> Any:
    """Small weights, and a diagonal that dominates. A row of zeros gets no weight. Returns the size of row 0."""
    n, weights, scale = len(search.dual) - 1, search.weights, _lift(rows, 0, search.lifted[0])
    for row in range(1, count):
        size = _lift(rows, row, search.lifted[row])
        weights[n + row], search.slacks[n + row] = where(size > 0.0, _FIRST_WEIGHT * scale / size, 0.0), 0.5 * size
    for i in range(n + 1):
        weights[i] = 0.0
    _combine(rows, count, search, weights, 1.0, search.dual)
    for i in range(n + 1):
        needed = spread(0.0)
        for j in range(n + 1):
            needed += -search.dual[i, i] if i == j else abs(search.dual[i, j])
            search.moments[i, j] = 0.0
        weights[i] = (larger(needed, 0.0) if i < n else needed) + _FIRST_ROOM * scale
        search.moments[i, i], search.slacks[i] = (0.5, 0.5) if i < n else (1.0, 0.0)
    return scale


@subroutine
def _invert(search: Search) -> None:
    size = len(search.dual)
    for i in range(size):
        for j in range(size):
            search.spare[i, j], search.inverse[i, j] = search.dual[i, j], 1.0 if i == j else 0.0
    _factor(search.spare, size)
    for i in range(size):
        _solve(search.spare, search.inverse[i], size)


@inline
def _linear_sandwich(search: Search, lifted: Any) -> None:
    """As `_sandwich`, for a linear row. Its M is e a' + a e', where e is the last unit vector."""
    n, left, right = len(lifted) - 1, search.vectors[0], search.vectors[1]
    for i in range(n + 1):
        left[i] = _dot(search.inverse[i], lifted[n], n) + 0.5 * lifted[n, n] * search.inverse[i, n]
        right[i] = _dot(search.moments[i], lifted[n], n) + 0.5 * lifted[n, n] * search.moments[i, n]
    for i in range(n + 1):
        for j in range(n + 1):
            search.product[i, j] = search.inverse[i, n] * right[j] + left[i] * search.moments[n, j]


@subroutine
def _dual_direction(rows: Rows, count: int, search: Search, target: Any) -> None:
    """Newton's step toward X Z = target I, and slack * weight = target, from the Schur complement."""
    n, schur, step, weights = len(search.dual) - 1, search.schur, search.step, search.weights
    for i in range(n + 1):
        step[i] = target * search.inverse[i, i] - 1.0
        for j in range(i + 1):
            schur[i, j] = search.inverse[i, j] * search.moments[i, j]
    for row in range(1, count):
        if row < len(rows.bends):
            _sandwich(search, search.lifted[row])
        else:
            _linear_sandwich(search, search.lifted[row])
        step[n + row] = -(target * _inner(rows, search, row, search.inverse))
        for i in range(n + 1):
            schur[n + row, i] = -search.product[i, i]
        for other in range(1, row + 1):
            schur[n + row, n + other] = _inner(rows, search, other, search.product)
    for r in range(n + count):
        if r != n:
            schur[r, r] = where(weights[r] > 0.0, schur[r, r] + search.slacks[r] / weights[r], 1.0)
            step[r] = where(weights[r] > 0.0, step[r] + target / weights[r], 0.0)
    _factor(schur, n + count)
    _solve(schur, step, n + count)
    _combine(rows, count, search, step, 0.0, search.dual_step)


@subroutine
def _primal_direction(count: int, search: Search, target: Any) -> None:
    n, weights, product = len(search.dual) - 1, search.weights, search.product
    _sandwich(search, search.dual_step)
    for i in range(n + 1):
        for j in range(n + 1):
            wanted = target * search.inverse[i, j] - 0.5 * (product[i, j] + product[j, i])
            search.moments_step[i, j] = wanted - search.moments[i, j]
    for r in range(n + count):
        rise = (target - search.slacks[r] * (weights[r] + search.step[r])) / weights[r]
        search.slack_step[r] = where((weights[r] > 0.0) & (r != n), rise, 0.0)


@subroutine
def _advance(matrix: Any, change: Any, vector: Any, step: Any, count: int, wanted: Any, spare: Any) -> Any:
    """Go most of the way to where the matrix or the vector, but for its entry n, is no longer positive."""
    n, fall = len(matrix) - 1, spread(_TO_THE_BOUNDARY)
    for r in range(n + count):
        fall = larger(-step[r] / vector[r], fall) if r != n else fall
    length, too_far = 1.0 / fall, wanted
    for _ in range(_MOST_BACKTRACKS):
        for i in range(n + 1):
            for j in range(i + 1):
                spare[i, j] = matrix[i, j] + length * change[i, j]
        too_far = wanted & ~_factor(spare, n + 1)
        if not some(too_far):
            break
        length = where(too_far, _BACKTRACK * length, length)
    length, moves = _TO_THE_BOUNDARY * length, wanted & ~too_far
    for r in range(n + count):
        vector[r] = where(moves, vector[r] + length * step[r], vector[r])
    for i in range(n + 1):
        for j in range(n + 1):
            matrix[i, j] = where(moves, matrix[i, j] + length * change[i, j], matrix[i, j])
    return where(moves, length, 0.0)


@inline
def _standing(count: int, search: Search) -> tuple[Any, Any, Any]:
    """The dual's objective, the duality gap, and the number of terms in that."""
    n, bound = len(search.dual) - 1, spread(0.0)
    gap, terms = _dot(search.slacks, search.weights, n + count), spread(2.0 * n + 1.0)
    for i in range(n + 1):
        bound, gap = bound + search.weights[i], gap + _dot(search.moments[i], search.dual[i], n + 1)
    for row in range(1, count):
        terms += where(search.weights[n + row] > 0.0, 1.0, 0.0)
    return bound, gap, terms


@subroutine
def find_multipliers(rows: Rows, count: int, search: Search, wanted: Any, patience: Patience) -> Any:
    """Where, among the lanes `wanted`, the bound fell below zero, with a margin.

    It leaves in `weights` those of the faces 1 - t_k**2, and then those of the rows.
    """
    enough, infeasibility, last = -patience.margin * _start(rows, count, search), spread(1.0), spread(_FIRST_LENGTH)
    _combine(rows, count, search, search.weights, 1.0, search.dual)
    bound, gap, terms = _standing(count, search)
    for _ in range(patience.steps):
        hopeless = (gap <= bound) & (infeasibility <= _NEARLY_FEASIBLE) & patience.gives_up
        wanted &= (bound >= enough) & (last > 0.0) & ~hopeless
        if not some(wanted):
            break
        target = larger((1.0 - last) * (1.0 - last), _LEAST_CENTRING) * gap / terms
        _invert(search)
        _dual_direction(rows, count, search, target)
        _primal_direction(count, search, target)
        dual = _advance(search.dual, search.dual_step, search.weights, search.step, count, wanted, search.spare)
        primal = _advance(
            search.moments, search.moments_step, search.slacks, search.slack_step, count, wanted, search.spare
        )
        infeasibility, last = infeasibility * (1.0 - primal), smaller(primal, dual)
        bound, gap, terms = _standing(count, search)
    search.weights[len(search.dual) - 1] = 1.0
    return bound < enough
