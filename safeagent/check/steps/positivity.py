"""A polynomial obligation, by sums of squares (Putinar's Positivstellensatz), in exact arithmetic.

Theorem. Let each hypothesis say h_k <= 0, and let the s_k be sums of squares. If the polynomial

    r = -gap + sum of s_k h_k - s_0

is nowhere negative, then gap <= 0 wherever the hypotheses hold. A solver's rounding leaves an r that is small but for
its squares, and 2|a b| <= a**2 + b**2 charges each of its other terms to two of those.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from flint import fmpq, fmpq_mat, fmpq_mpoly_ctx

from safeagent import budget
from safeagent.certificate.pointwise import Positivity, SumOfSquares
from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.squares import last_option
from safeagent.model import graph as g
from safeagent.model.graph import Expr

MOST_TERMS = 20_000  # That a polynomial of the highest degree could have.


def degree_of(node: Expr) -> float:
    """At least the degree, as it is written. Infinite unless it is a polynomial with rational coefficients."""

    def visit(part: Expr, degrees: list[float]) -> float:
        match part.op:
            case "const" | "var":
                return part.op == "var"
            case "sum":
                return max(degrees)
            case "mul" | "pow":
                return float(sum(degrees) * (part.data or 1))
        return math.inf

    return g.fold([node], visit)[0]


def hypotheses(ob: Obligation) -> list[Expr]:
    """Gaps that are at most 0 at any counterexample: the givens, the other ways to be right, and the ranges."""
    others = ob.show.args[:-1] if ob.show.op == "or" else ()
    found = [part.args[0] for part in ob.constraints] + [-part.args[0] for part in others if g.is_atom(part)]
    for v in ob.variables:
        low, high = v.box
        sides = [side for end, side in ((low, -1), (high, 1)) if math.isfinite(end)]
        gaps = [side * (v.symbol - g.const(high if side > 0 else low)) for side in sides]
        found += [-gaps[0] * gaps[1]] if len(gaps) == 2 else gaps
    return found


def _exact(numbers: np.ndarray) -> fmpq_mat:
    return fmpq_mat(*numbers.shape, [fmpq(*number.as_integer_ratio()) for number in numbers.ravel().tolist()])


def _require_small(count: int, degree: float) -> None:
    require(degree < math.inf and math.comb(count + int(degree), count) <= MOST_TERMS, "it is no small polynomial")


def _expanded(node: Expr, values: dict[Expr, Any], ring: Any) -> Any:
    """The polynomial, with these polynomials for its variables."""
    _require_small(len(values), degree_of(node))

    def visit(part: Expr, args: list[Any]) -> Any:
        match part.op:
            case "var":
                return values[part]
            case "mul":
                return args[0] * args[1]
            case "pow":
                return args[0] ** part.data
        offset, weights = part.data if part.op == "sum" else (part.data, ())
        terms = (arg * fmpq(*weight.as_integer_ratio()) for weight, arg in zip(weights, args, strict=True))
        return sum(terms, ring.constant(fmpq(*offset.as_integer_ratio())))

    return g.fold([node], visit)[0]


def _sum_of_squares(squares: SumOfSquares, ring: Any) -> Any:
    """|factor @ m|**2, for its monomials m."""
    exponents, factor = squares.exponents, squares.factor
    fits = exponents.ndim == factor.ndim == 2 and exponents.shape == (factor.shape[1], ring.nvars())
    require(fits and exponents.size and (exponents >= 0).all(), "a sum of squares is malformed")
    _require_small(ring.nvars(), 2 * int(exponents.astype(np.int64).sum(1).max()))
    gram = _exact(factor).transpose() * _exact(factor)
    terms: dict[tuple[int, ...], Any] = defaultdict(fmpq)
    for i, left in enumerate(exponents):
        budget.consult()
        for j, product in enumerate((left + exponents).tolist()):
            terms[tuple(product)] += gram[i, j]
    return ring.from_dict(terms)


def _halves(exponents: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Two monomials of about equal degree whose product is this one."""
    odd = [k for k, power in enumerate(exponents) if power % 2]
    first = tuple(power // 2 + (k in odd[::2]) for k, power in enumerate(exponents))
    return first, tuple(power - half for power, half in zip(exponents, first, strict=True))


def _squares_below(polynomial: Any) -> dict[tuple[int, ...], Any]:
    """Weights w_m such that the polynomial is everywhere at least the sum of w_m m**2."""
    weights: dict[tuple[int, ...], Any] = defaultdict(fmpq)
    for exponents, weight in polynomial.terms():
        a, b = _halves([int(power) for power in exponents])
        for half in (a, b):
            weights[half] += (weight if a == b else -abs(weight)) / 2
    return weights


def check_positivity(ob: Obligation, evidence: Positivity | None) -> None:
    """The polynomials are in z, with x = origin + axes @ z. Every x has a z, since the axes are not singular."""
    count, shown = len(ob.variables), last_option(ob)
    require(evidence is not None and count and g.is_atom(shown), "sums of squares do not apply")
    assert evidence is not None
    fits = evidence.origin.shape == (count,) and evidence.axes.shape == (count, count)
    require(fits and _exact(evidence.axes).det() != 0, "the axes of the sums of squares are malformed")
    ring = fmpq_mpoly_ctx.get(("z", count), "lex")
    rows = _exact(np.column_stack([evidence.origin, evidence.axes])).tolist()
    values = {
        v.symbol: sum((weight * z for weight, z in zip(row, ring.gens(), strict=True)), ring.constant(origin))
        for v, (origin, *row) in zip(ob.variables, rows, strict=True)
    }
    known, rest = dict(enumerate(hypotheses(ob))), -_expanded(shown.args[0], values, ring)
    for squares in evidence.terms:
        gap = g.const(-1) if squares.hypothesis is None else known[squares.hypothesis]
        rest += _sum_of_squares(squares, ring) * _expanded(gap, values, ring)
    weights = _squares_below(rest)
    require(all(weight >= 0 for weight in weights.values()), "the sums of squares leave something negative")
    require(shown.op == "le" or weights[(0,) * count] > 0, "the sums of squares leave no room for a strict claim")
