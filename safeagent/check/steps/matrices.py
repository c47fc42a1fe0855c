"""Exact linear algebra: changes of axes, and definiteness by LDL^T."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from flint import fmpq, fmpq_mat

from safeagent.certificate import InvalidCertificate
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import ZERO, Expr


def in_flint(rows: Sequence[Sequence[g.Rational]]) -> fmpq_mat:
    return fmpq_mat([[fmpq(*entry.as_integer_ratio()) for entry in row] for row in rows])


def as_fraction(entry: fmpq) -> Fraction:
    return Fraction(int(entry.p), int(entry.q))


def inverse(rows: Sequence[Sequence[Fraction]]) -> list[list[Fraction]]:
    matrix = in_flint(rows)
    if matrix.det() == 0:
        raise InvalidCertificate("a matrix is singular.")
    return [[as_fraction(entry) for entry in row] for row in matrix.inv().tolist()]


def rotated(variables: Sequence[Variable], axes: np.ndarray) -> tuple[tuple[Variable, ...], dict[Expr, Expr]]:
    """Variables z = axes @ x whose ranges cover those of x, and each x in terms of them."""
    n = len(variables)
    if (
        axes.shape != (n, n)
        or not np.isfinite(axes).all()
        or any(x.integer or math.isinf(x.box[1] - x.box[0]) for x in variables)
    ):
        raise InvalidCertificate("a change of axes needs a square matrix, and real variables with finite ranges.")
    new = []
    for k, row in enumerate(axes.tolist()):
        ends = [
            sorted(Fraction(entry) * Fraction(end) for end in x.box) for entry, x in zip(row, variables, strict=True)
        ]
        low, high = (g.const(sum(side)) for side in zip(*ends, strict=True))
        new.append(Variable(f"axis {k}", low, high))
    rows = inverse([[Fraction(entry) for entry in row] for row in axes.tolist()])
    back = [g.total(zip(row, (z.symbol for z in new), strict=True)) for row in rows]
    return tuple(new), {x.symbol: value for x, value in zip(variables, back, strict=True)}


def quadratic(terms: algebra.Polynomial, symbols: Sequence[Expr]) -> list[list[Expr]]:
    """A symmetric M with polynomial = (symbols, 1) M (symbols, 1). Terms above degree two leave variables in M."""
    n, place = len(symbols), {x: k for k, x in enumerate(symbols)}
    matrix = [[ZERO] * (n + 1) for _ in range(n + 1)]
    for monomial, weight in terms.items():
        rest, taken = dict(monomial), []
        for _ in range(2):  # Odd powers give first, so that what is left has a sign.
            x = max((x for x in rest if x in place and rest[x]), key=lambda x: (rest[x] % 2, rest[x]), default=None)
            taken.append(n if x is None else place[x])
            rest |= {} if x is None else {x: rest[x] - 1}
        (i, j), left = taken, algebra.product([(x, power) for x, power in rest.items() if power])
        matrix[i][j] = matrix[j][i] = g.total([(1, matrix[i][j]), (weight if i == j else weight / 2, left)])
    return matrix


def pivots(low: Sequence[Sequence[Fraction]], high: Sequence[Sequence[Fraction]]) -> list[Fraction] | None:
    """The pivots of a matrix below every symmetric M with low <= M <= high, or None if it is not semidefinite.

    The middle matrix less the row sums of the radii on its diagonal is such a matrix, by Gershgorin's theorem.
    """
    n = len(low)
    bottom, top = in_flint(low), in_flint(high)
    a = bottom.tolist()
    for i, j in itertools.product(range(n), repeat=2):
        if low[i][j] is not high[i][j]:
            radius = (top[i, j] - bottom[i, j]) / 2
            a[i][j] += radius
            a[i][i] -= radius
    for k in range(n):
        if a[k][k] < 0 or (a[k][k] == 0 and any(a[k][k:])):
            return None
        for i in range(k + 1, n):
            if a[k][i]:  # What is left stays symmetric, so only its upper triangle is kept.
                factor = a[k][i] / a[k][k]
                a[i][i:] = [x - factor * y for x, y in zip(a[i][i:], a[k][i:], strict=True)]
    return [as_fraction(a[k][k]) for k in range(n)]
