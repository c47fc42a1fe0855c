"""Identities that make an expression kinder to affine arithmetic. The checker confirms each one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr
from safeagent.prove import schedule


def _bilinear(node: Expr) -> dict[tuple[Expr, Expr], Fraction]:
    """`node` as a sum of weight * a * b, with the products at its top multiplied out. ONE stands in for no factor."""
    offset, weights = g.terms(node)
    found: dict[tuple[Expr, Expr], Fraction] = defaultdict(Fraction, {(g.ONE, g.ONE): offset})
    for term, weight in weights.items():
        sides = (
            term.args if term.op == "mul" else term.args * 2 if term.op == "pow" and term.data == 2 else (term, g.ONE)
        )
        left, right = ((parts | {g.ONE: shift}) if shift else parts for shift, parts in map(g.terms, sides))
        for a, p in left.items():
            for b, q in right.items():
                found[(a, b) if a.key <= b.key else (b, a)] += weight * p * q
    return {pair: weight for pair, weight in found.items() if weight}


def collected(node: Expr) -> Expr:
    """Squares, plus each variable times one sum. Terms then cancel inside the sums, before any product blurs them."""
    loose: list[tuple[Fraction, Expr]] = []
    factors: dict[Expr, list[tuple[Fraction, Expr]]] = defaultdict(list)
    pairs = _bilinear(node)
    if len(pairs) > schedule.MOST_REWRITTEN_TERMS:
        return node
    for (a, b), weight in pairs.items():
        if a is b or g.ONE in (a, b):
            loose.append((weight, a * b))
        else:
            a, b = (b, a) if b.op == "var" and a.op != "var" else (a, b)
            factors[a].append((weight, b))
    return g.total([*loose, *((1, a * g.total(parts)) for a, parts in factors.items())])


def _horner(terms: algebra.Polynomial) -> Expr:
    """Factor out whatever most terms share, squares first, since a square has a sign."""
    parts = []
    while len(terms) > 1:
        squares = Counter(x for monomial in terms for x, n in monomial if n > 1)
        shared = (
            squares if max(squares.values(), default=0) > 1 else Counter(x for monomial in terms for x, _ in monomial)
        )
        if max(shared.values(), default=0) < 2:
            break
        x = shared.most_common(1)[0][0]
        inner = {m: w for m, w in terms.items() if dict(m).get(x, 0) > (shared is squares)}
        power = min(dict(m)[x] for m in inner)
        lowered = {
            tuple((y, n - power * (y is x)) for y, n in m if y is not x or n > power): w for m, w in inner.items()
        }
        parts.append(x**power * _horner(lowered))
        terms = {m: w for m, w in terms.items() if m not in inner}
    return g.total((1, part) for part in [*parts, algebra.expression(terms)])


def nested(node: Expr) -> Expr:
    """`node` multiplied out, so that terms cancel exactly, and then in Horner's form."""
    size = len(g.order([node]))
    most = min(schedule.MOST_REWRITTEN_TERMS, 3 * size)
    terms = algebra.polynomial(node, most=most)
    if any(part.op == "inv" for part in g.order([node])) and size < 2000:
        cancelled = algebra.polynomial(node, True, most)
        terms = terms if cancelled is None else cancelled
    return node if terms is None else _horner(terms)


def quadratic_form(terms: algebra.Polynomial, symbols: Sequence[Expr]) -> np.ndarray | None:
    """About the symmetric M with polynomial = (symbols, 1) M (symbols, 1), if there is a constant one."""
    place, last = {x: k for k, x in enumerate(symbols)}, len(symbols)
    matrix = np.zeros((last + 1, last + 1))
    for monomial, weight in terms.items():
        factors = [place.get(x) for x, n in monomial if not x.constant for _ in range(n)]
        if len(factors) > 2 or None in factors:
            return None
        numbers, entry = [pair for pair in monomial if pair[0].constant], (*factors, last, last)[:2]
        is_double = not numbers and weight.numerator.bit_length() < 1000
        matrix[entry] += float(weight) if is_double else exact.nearest(weight * algebra.product(numbers))
    return matrix / 2 + matrix.T / 2


def quadratic_part(node: Expr, symbols: Sequence[Expr]) -> np.ndarray | None:
    """The matrix of the terms of degree two, if `node` is a quadratic in `symbols`."""
    if any(part.op not in ("var", "sum", "mul", "pow") and not part.constant for part in g.order([node])):
        return None
    matrix = quadratic_form(algebra.polynomial(node) or {}, symbols)
    return None if matrix is None else matrix[:-1, :-1]


def own_axes(
    functions: Sequence[Expr],
    variables: Sequence[Variable],
    points: np.ndarray | None = None,
    skew: float = schedule.SKEW_FOR_OWN_AXES,
) -> np.ndarray | None:
    """Axes in which the first positive definite quadratic among `functions` is a sum of squares.

    There are none unless its least eigenvalue, with the diagonal scaled to 1, is below `skew`.
    For a polynomial of higher degree, they are those in which `points`, a uniform sample of its set, is round.
    """
    if any(v.integer or v.periodic or v.saturate or not np.isfinite(v.box).all() for v in variables):
        return None
    for function in functions:
        matrix = quadratic_part(function, [v.symbol for v in variables])
        if matrix is None and points is not None and len(points) > 100 and len(variables) > 2:
            polynomial = all(n.op in ("var", "sum", "mul", "pow") or n.constant for n in g.order([function]))
            matrix = np.linalg.pinv((len(variables) + 2) * np.cov(points.T)) if polynomial else None
        if matrix is None or not (used := np.flatnonzero(matrix.any(0))).size or not np.isfinite(matrix).all():
            continue
        block = matrix[np.ix_(used, used)]
        if (np.diag(block) > 0).all():
            spectrum = np.linalg.eigvalsh(block / np.sqrt(np.outer(np.diag(block), np.diag(block))))
            if 1e-9 < spectrum[0] < skew:
                axes = np.eye(len(variables))
                # Short entries keep the exact inverse short, and the result the same on every machine.
                mantissa, exponent = np.frexp(np.linalg.cholesky(block).T)
                axes[np.ix_(used, used)] = np.ldexp(np.round(mantissa * 2**20), exponent - 20)
                return axes
    return None
