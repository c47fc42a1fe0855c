"""Matrix inequalities, posed to Clarabel. A solution is in floating point, so it only proposes, and proves nothing.

program = Program()
P = program.symmetric(2)
program.require_semidefinite(P - np.eye(2))
program.require_semidefinite(-(A.T @ P + P @ A))
solution = program.minimise(P.trace())
matrix = None if solution is None else P.at(solution)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import clarabel
import numpy as np
from scipy import sparse

from safeagent import budget

_USABLE = ("Solved", "AlmostSolved")
_BYTES_PER_ENTRY = 60  # Clarabel holds a dense block, and its factor, for the pairs of entries of each matrix.


class Affine:
    """An array whose entries are affine in the unknowns. It follows numpy, with a constant on one side of * and @."""

    __array_ufunc__ = None  # So that numpy leaves `array @ affine` to this class.

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights  # Along the last axis: the constant, then each unknown that existed when it was made.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[:-1]

    @property
    def T(self) -> Affine:
        return Affine(self.weights.swapaxes(0, 1)) if len(self.shape) == 2 else self

    def __getitem__(self, index: Any) -> Affine:
        return Affine(self.weights[index])

    def __add__(self, other: Value) -> Affine:
        left, right = _alike([self, other])
        return Affine(left + right)

    def __neg__(self) -> Affine:
        return Affine(-self.weights)

    def __sub__(self, other: Value) -> Affine:
        return self + -other

    def __rsub__(self, other: Value) -> Affine:
        return -self + other

    def __mul__(self, factor: np.ndarray | float) -> Affine:
        return Affine(self.weights * np.asarray(factor)[..., None])

    def __rmatmul__(self, matrix: np.ndarray) -> Affine:
        return Affine(np.tensordot(matrix, self.weights, 1))

    def __matmul__(self, matrix: np.ndarray) -> Affine:
        return (matrix.T @ self.T).T

    __radd__, __rmul__ = __add__, __mul__

    def sum(self) -> Affine:
        return Affine(self.weights.reshape(-1, self.weights.shape[-1]).sum(0))

    def trace(self) -> Affine:
        return Affine(self.weights.trace())

    def at(self, solution: np.ndarray) -> np.ndarray:
        return self.weights @ solution[: self.weights.shape[-1]]


Value = Affine | np.ndarray | float


def _alike(values: Sequence[Value], least: int = 1) -> list[np.ndarray]:
    """The weights of each, over the same unknowns."""
    each = [x.weights if isinstance(x, Affine) else np.asarray(x, float)[..., None] for x in values]
    width = max(least, *(weights.shape[-1] for weights in each))
    return [np.concatenate([w, np.zeros((*w.shape[:-1], width - w.shape[-1]))], -1) for w in each]


def block(rows: Sequence[Sequence[Value]]) -> Affine:
    """As `np.block`, for matrices. A number is a 1 by 1 matrix."""
    parts = iter(_alike([part for row in rows for part in row]))
    shaped = [[w if (w := next(parts)).ndim == 3 else w[None, None] for _ in row] for row in rows]
    return Affine(np.concatenate([np.concatenate(row, 1) for row in shaped]))


class Program:
    """Unknowns, and convex conditions on them. Scale the problem so that its numbers are near 1."""

    def __init__(self) -> None:
        self._width, self._entries = 1, 0
        self._cones: list[Any] = []
        self._rows: list[np.ndarray] = []

    @property
    def work(self) -> float:
        """Roughly the nanoseconds that solving takes."""
        return 10.0 * (self._entries + sum(map(np.count_nonzero, self._rows))) * min(self._width, 300)

    def array(self, *shape: int) -> Affine:
        """New unknowns. With no shape, one number."""
        count, before = math.prod(shape), self._width
        self._width += count
        return Affine(np.eye(count, self._width, before).reshape(*shape, self._width))

    def symmetric(self, size: int) -> Affine:
        place = np.zeros((size, size), int)
        place[np.tril_indices(size)] = np.arange(count := size * (size + 1) // 2)
        return self.array(count)[np.maximum(place, place.T)]

    def _require(self, cone: Any, value: Affine) -> None:
        self._cones.append(cone)
        self._rows.append(value.weights.reshape(-1, value.weights.shape[-1]))

    def require_zero(self, value: Affine) -> None:
        self._require(clarabel.ZeroConeT(math.prod(value.shape)), value)

    def require_nonnegative(self, value: Affine) -> None:
        """Entry by entry."""
        self._require(clarabel.NonnegativeConeT(math.prod(value.shape)), value)

    def require_semidefinite(self, matrix: Affine) -> None:
        """The symmetric part of `matrix` is positive semidefinite."""
        if (size := matrix.shape[0]) == 1:
            return self.require_nonnegative(matrix)
        rows, columns = np.tril_indices(size)
        packed = (matrix[rows, columns] + matrix[columns, rows]) * np.where(rows == columns, 0.5, math.sqrt(0.5))
        self._entries += len(rows) ** 2
        self._require(clarabel.PSDTriangleConeT(size), packed)

    def log_det(self, matrix: Affine) -> Affine:
        """A new unknown that is at most log det `matrix`, which must be definite. It is meant to be maximised."""
        size = matrix.shape[0]
        place = np.zeros((size, size), int)
        place[np.tril_indices(size)] = np.arange(count := size * (size + 1) // 2)
        factor, logarithms = self.array(count)[place] * np.tri(size), self.array(size)
        self.require_semidefinite(block([[matrix, factor], [factor.T, factor * np.eye(size)]]))
        for k in range(size):
            self._require(clarabel.ExponentialConeT(), block([[logarithms[k], 1.0, factor[k, k]]]))
        return logarithms.sum()

    def minimise(self, cost: Value = 0.0, tolerance: float = 1e-8) -> np.ndarray | None:
        """A solution, for `Affine.at`. None if there is none or the solver fails. Raises OutOfBudget."""
        budget.reserve(_BYTES_PER_ENTRY * self._entries)
        (objective,), count = _alike([cost], self._width), self._width - 1
        rows = np.vstack(_alike([Affine(each) for each in self._rows], self._width))
        if not (np.isfinite(rows).all() and np.isfinite(objective).all()):
            return None
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.max_threads, settings.chordal_decomposition_enable = False, 1, False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tolerance
        settings.time_limit = math.inf if (left := budget.seconds_left()) is None else left
        no_squares, slopes = sparse.csc_matrix((count, count)), sparse.csc_matrix(-rows[:, 1:])
        found = clarabel.DefaultSolver(no_squares, objective[1:], slopes, rows[:, 0], self._cones, settings).solve()
        budget.consult()
        return np.array([1.0, *found.x]) if str(found.status) in _USABLE else None
