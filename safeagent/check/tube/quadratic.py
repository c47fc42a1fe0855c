"""The most that a quadratic form reaches on a set, by the S-procedure (Boyd et al., 1994, section 2.6.3).

Write the set as Z @ z, where z[0] = 1 and the rest of z satisfies constraints |N_k @ z|**2 <= b_k. If t_k >= 0 and

    t_0 e_0 e_0' + sum of t_k N_k' N_k - Z' P Z    is positive semidefinite,

then x' P x <= t_0 + sum of t_k b_k on the set. `_by_ascent` and `_by_newton` look for the t. Nothing rests on them.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from safeagent import budget
from safeagent.check.tube.forms import BLUR, MOST_TERMS, TINY
from safeagent.check.tube.tube import Zonotope

_ASCENTS, _NEWTON_STEPS = 60, 120
_SHRINKING = 0.2  # Of the barrier's weight, once Newton's method has settled.
_PRECISION = 1e-5


class Constraints(NamedTuple):
    """The rows of every N_k, with the k of each. The first is z[0] itself."""

    rows: np.ndarray
    groups: np.ndarray
    bounds: np.ndarray


def _above(sizes: np.ndarray) -> np.ndarray:
    return sizes * (1 + 4 * BLUR) + TINY


def is_definite(matrix: np.ndarray, error: np.ndarray) -> bool:
    """Whether every symmetric matrix within `error` of `matrix` is positive definite.

    It is if, less some C C', it is diagonally dominant. Exact scaling by powers of two evens out the diagonal.
    """
    diagonal = np.diag(matrix)
    if not (len(matrix) < MOST_TERMS and np.isfinite(matrix).all() and ((diagonal > 1e-60) & (diagonal < 1e60)).all()):
        return False
    scale = np.ldexp(1.0, -(np.frexp(diagonal)[1] // 2))
    matrix, error = matrix * np.outer(scale, scale), error * np.outer(scale, scale)
    spare = 2 * error.sum(1) + 32 * BLUR * len(matrix)
    factor, failed = lapack.dpotrf(matrix - np.diag(spare), lower=True, clean=True)
    rest = matrix - factor @ factor.T
    doubt = error + 2 * BLUR * (abs(matrix) + abs(factor) @ abs(factor).T)
    return not failed and bool((np.diag(rest) > _above((abs(rest - np.diag(np.diag(rest))) + doubt).sum(1))).all())


def congruent(matrix: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """change' matrix change, and a bound on its error, also if `matrix` holds only the nearest doubles."""
    sizes = abs(change).T @ (abs(matrix) + TINY) @ abs(change)
    return change.T @ matrix @ change, _above(4 * BLUR * sizes)


def _combined(constraints: Constraints, multipliers: np.ndarray) -> np.ndarray:
    return constraints.rows.T @ (multipliers[constraints.groups, None] * constraints.rows)


def _by_ascent(matrix: np.ndarray, Z: np.ndarray, groups: np.ndarray, target: float) -> np.ndarray | None:
    """With no slabs, in as few dimensions as `matrix` has. None if that leaves open whether `target` can be met.

    Let W' W = Z' P Z. Any t serves, once scaled by the largest eigenvalue of M = sum of W_k W_k' / t_k. For |U| = 1,
    the sum of |U' W_k|, squared, is below every bound. Those lengths are the next t, and M U is the next U.
    """
    root, failed = lapack.dpotrf(matrix, lower=True, clean=True)
    W, U = root.T @ Z, np.eye(len(Z))
    for _ in range(0 if failed else _ASCENTS):
        budget.consult()
        t = np.sqrt(np.bincount(groups, ((U.T @ W) ** 2).sum(0)) / (U**2).sum()) + TINY
        M = W / t[groups] @ W.T
        if not np.isfinite(M).all():
            break
        largest = np.linalg.eigvalsh(M)[-1]
        if largest * t.sum() < target * (1 - _PRECISION) or t.sum() ** 2 > target:
            return max(largest, (largest + target / t.sum()) / 2) * t
        U = M @ U / largest
    return None


def _by_newton(form: np.ndarray, constraints: Constraints, target: float) -> np.ndarray:
    """Newton's method on a barrier. It stops once the bound is below `target`, or clearly cannot get there."""
    rows, groups, costs = constraints
    member = (groups[:, None] == np.arange(len(costs))).astype(float)
    lengths = np.sqrt(np.maximum(np.diag(form), 0.0))
    scale = max(abs(target), lengths.sum() ** 2)
    t = np.full(len(costs), 1e-3 * scale / len(costs)) / costs
    own = np.count_nonzero(rows, axis=1) == 1  # By Cauchy and Schwarz, these start it off inside the cone.
    np.maximum.at(t, groups[own], 2 * (rows[own] ** 2 @ lengths) * lengths.sum() / costs[groups[own]])
    size, signed = len(form) + len(costs), np.arange(len(costs)) > 0
    identity = np.eye(len(costs))
    weight, last = costs @ t / size, t
    for _ in range(_NEWTON_STEPS):
        budget.consult()
        factor, failed = lapack.dpotrf(_combined(constraints, t) - form, lower=True)
        if failed:
            return last
        if costs @ t < target - _PRECISION * abs(target):
            return t
        half = lapack.dtrtrs(factor, rows.T, lower=True)[0]
        inner, pull = half.T @ half, np.where(signed, 1 / t, 0.0)
        inward = inner.diagonal() @ member + pull
        hessian = lapack.dpotrf(member.T @ inner**2 @ member + identity * pull**2, lower=True)[0]
        while True:
            gradient = costs / weight - inward
            step = lapack.dpotrs(hessian, gradient, lower=True)[0]
            decrement = np.sqrt(abs(gradient @ step))
            if not decrement < 1:
                break
            if costs @ t - 1.5 * size * weight > target or size * weight < _PRECISION * abs(target):
                return t
            weight *= _SHRINKING
        last, length = t, 1.0
        safe = 1 / (1 + decrement)  # That much is always safe, and up to most of the way to the edge is faster.
        while length > safe:
            ahead = t - 1.3 * length * step
            if (ahead[1:] > 0).all() and not lapack.dpotrf(_combined(constraints, ahead) - form, lower=True)[1]:
                break
            length *= 0.6
        t = t - max(length, safe) * step
    return last


def _columns(points: Zonotope, width: int) -> np.ndarray:
    """Z: the centre, and the generators, padded to `width`."""
    return np.column_stack(
        [points.centre, np.pad(points.generators, ((0, 0), (0, width - points.generators.shape[1])))]
    )


def _constraints(size: int, round_: int, slabs: Zonotope | None) -> Constraints:
    """Each symbol is in its ball or its interval, and each row of `slabs` is between its bounds."""
    rows, bounds = np.eye(size), np.ones(size - max(round_ - 1, 0))
    groups = np.concatenate([[0], np.ones(round_, int), np.arange(size - 1 - round_) + 1 + (round_ > 0)])
    if slabs is not None:
        cut = _columns(slabs, size - 1)
        middle = slabs.low / 2 + slabs.high / 2
        cut[:, 0] -= middle
        sizes = abs(slabs.centre) + abs(slabs.low) + abs(slabs.high)
        radius = _above(slabs.high / 2 - slabs.low / 2 + slabs.slack + BLUR * sizes)
        rows, bounds = np.vstack([rows, cut]), np.concatenate([bounds, _above(radius**2)])
        groups = np.concatenate([groups, groups[-1] + 1 + np.arange(len(cut))])
    return Constraints(rows, groups, bounds)


@np.errstate(all="ignore")
def stays_below(points: Zonotope, matrix: np.ndarray, target: float, slabs: Zonotope | None = None) -> bool:
    """Whether x' matrix x <= target surely holds on `points`.

    `slabs` are more rows over the first of the same symbols. Only points at which those are within their bounds count.
    """
    Z = np.column_stack([_columns(points, points.generators.shape[1]), np.diag(points.slack)])
    constraints = _constraints(Z.shape[1], points.round, slabs)
    form, error = congruent(matrix, Z)
    if not (np.isfinite(error).all() and np.isfinite(constraints.bounds).all()):
        return False
    t = _by_ascent(matrix, Z, constraints.groups, target) if slabs is None else None
    t = _by_newton(form, constraints, target) if t is None else t
    t = t + _PRECISION / 4 * abs(target) / len(t) / constraints.bounds  # Room for the rounding.
    sizes = _combined(constraints._replace(rows=abs(constraints.rows)), abs(t))
    error = _above(error + 2 * BLUR * (sizes + abs(form)))
    bound = t @ constraints.bounds + _above(BLUR * (abs(t) @ constraints.bounds + abs(target)))
    return bool((t[1:] >= 0).all() and bound < target) and is_definite(_combined(constraints, t) - form, error)
