"""What the rows of a case say of its counterexamples: a smaller box that holds them, or that there are none."""

from typing import Any

from safeagent.check.steps.intervals import EPS, INF, TINY, down, up
from safeagent.check.steps.relaxation.forward import Forms
from safeagent.check.steps.relaxation.rows import Rows
from safeagent.compiling.jit import subroutine
from safeagent.compiling.lanes import larger, smaller, spread, sqrt, where


@subroutine
def _ceiling(rows: Rows, row: int) -> Any:
    """An upper bound on the row over the whole box, from each term's own."""
    n, rise = len(rows.slopes[row]), spread(0.0)
    for i in range(n):
        rise += abs(rows.slopes[row, i])
        for j in range(n if row < len(rows.bends) else 0):
            rise += larger(0.0, rows.bends[row, i, j]) if i == j else abs(rows.bends[row, i, j])
    return up(rows.value[row] + rise * (1 + EPS * (n + 1) ** 2))


@subroutine
def narrow(rows: Rows, count: int, forms: Forms, low: Any, high: Any) -> Any:
    """Shrink the box, and say where nothing is left of it.

    A row with the slope s > 0 in t_k is at most ceiling - s (1 - t_k). So t_k >= 1 - ceiling / s where it is >= 0.
    """
    empty = spread(0.0) > 0.0
    for row in range(count):
        ceiling = _ceiling(rows, row)
        empty |= ceiling < 0.0
        for k in range(len(low)):
            slope, centre, radius = rows.slopes[row, k], forms.centre[k], forms.slopes[k, k]
            reach = up(up(up(ceiling / abs(slope)) + TINY - 1.0) * radius) + TINY
            low[k] = where(slope > 0.0, larger(down(centre - reach), low[k]), low[k])
            high[k] = where(slope < 0.0, smaller(up(centre + reach), high[k]), high[k])
            empty |= low[k] > high[k]
    return empty


@subroutine
def _is_positive_definite(matrix: Any) -> Any:
    """Whether Cholesky's method runs to its end, on the lower triangle.

    If so, a matrix is semidefinite whose entry (i, j) is within (size + 2) roundings of sqrt(m_ii m_jj) of this one's
    (Higham, Accuracy and Stability of Numerical Algorithms, section 10.1).
    """
    positive = spread(1.0) > 0.0
    for i in range(len(matrix)):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = rest / matrix[j, j] if j < i else sqrt(rest)
        positive &= (matrix[i, i] > 0.0) & (matrix[i, i] < INF)
    return positive


@subroutine
def is_refuted(rows: Rows, count: int, weights: Any, matrix: Any) -> Any:
    """The S-procedure. The n faces 1 - t_k**2 and the rows are >= 0 at a counterexample, and so is a weighted sum.

    Write that sum as -(t, 1) . M . (t, 1). There is no counterexample if this is negative on the box. Since no |t_k| is
    above 1, the errors in forming M and in factoring it are covered by lowering its last entry.
    """
    n = len(matrix) - 1
    valid, mass = spread(1.0) > 0.0, spread(0.0)
    for r in range(n + count):
        valid &= weights[r] >= 0.0
    for i in range(n + 1):
        for j in range(i + 1):
            entry = spread(0.0)
            for k in range(n):
                term = weights[k] if i == j == k else -weights[k] if j == n else spread(0.0)
                entry, mass = entry + term, mass + abs(term)
            for row in range(count if i == n else len(rows.bends)):
                part = rows.value[row] if j == n else 0.5 * rows.slopes[row, j] if i == n else rows.bends[row, i, j]
                entry, mass = entry - weights[n + row] * part, mass + weights[n + row] * (abs(part) + TINY)
            matrix[i, j] = entry
    matrix[n, n] = matrix[n, n] - (EPS * ((n + 3) ** 2 + count) * mass + TINY)
    return valid & _is_positive_definite(matrix)
