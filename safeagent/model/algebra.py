"""Expressions as exact polynomials in their variables and in whatever else is not a sum, a product or a power."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from flint import fmpq, fmpq_mpoly_ctx

from safeagent.budget import consult
from safeagent.model import graph as g
from safeagent.model.graph import Expr

MAX_TERMS = 20_000
MAX_UNKNOWNS = 120
MAX_DEGREE = 200
# These have a value wherever their arguments do.
_TOTAL = ("const", "pi", "sum", "mul", "pow", "exp", "sin", "cos", "tanh", "atan", "erf", "abs", "floor", "min", "max")

Monomial = tuple[tuple[Expr, int], ...]
Polynomial = dict[Monomial, Fraction]


class TooLarge(Exception):
    """The expansion would pass the limits above."""


def _times(a: Any, b: Any) -> Any:
    consult()
    if len(a) * len(b) > 50 * MAX_TERMS or a.total_degree() + b.total_degree() > MAX_DEGREE:
        raise TooLarge
    if len(product := a * b) > MAX_TERMS:
        raise TooLarge
    return product


def quotient(root: Expr, divide: bool) -> tuple[Any, Any, list[Expr]]:
    """Numerator, denominator and unknowns. With `divide`, 1/x is a quotient, and else one more unknown."""

    def opaque(node: Expr) -> bool:
        return node.op not in ("const", "sum", "mul", "pow") and not (divide and node.op == "inv")

    unknowns = sorted(filter(opaque, g.order([root], opaque)), key=lambda node: node.key)
    if len(unknowns) > MAX_UNKNOWNS:
        raise TooLarge
    ring = fmpq_mpoly_ctx.get(("x", max(1, len(unknowns))), "lex")
    generator, one = dict(zip(unknowns, ring.gens(), strict=False)), ring.constant(1)

    def lowest(top: Any, bottom: Any) -> tuple[Any, Any]:
        if bottom.is_one():
            return top, bottom
        consult()
        if bottom.is_zero():
            raise TooLarge  # Defined nowhere, so there is nothing to simplify.
        common = top.gcd(bottom) * bottom.leading_coefficient()
        return top / common, bottom / common

    def visit(node: Expr, args: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        if opaque(node):
            return generator[node], one
        if node.op == "inv":
            return lowest(args[0][1], args[0][0])
        if node.op in ("mul", "pow"):
            tops, bottoms = zip(*(args * (node.data or 1)), strict=True)
            return lowest(reduce(_times, tops), reduce(_times, bottoms))
        offset, weights = node.data if node.op == "sum" else (node.data, ())
        top, bottom = one * fmpq(*offset.as_integer_ratio()), one
        for weight, (upper, lower) in zip(weights, args, strict=True):
            upper = upper * fmpq(*weight.as_integer_ratio())
            if lower == bottom:
                top = top + upper
            else:
                top, bottom = lowest(_times(top, lower) + _times(upper, bottom), _times(bottom, lower))
        return lowest(top, bottom)

    top, bottom = g.fold([root], visit, opaque)[0]
    for node in unknowns if divide else ():  # sin**2 = 1 - cos**2, and sqrt(c)**2 = c for a number c.
        x, partner = generator[node], generator.get(g.call("cos", node.args[0])) if node.op == "sin" else None
        if partner is not None or (node.op == "sqrt" and node.args[0].op == "const"):
            relation = (
                x**2 + partner**2 - 1 if partner is not None else x**2 - fmpq(*node.args[0].data.as_integer_ratio())
            )
            top, bottom = top % relation, bottom % relation
    return *lowest(top, bottom), unknowns


def polynomial(root: Expr, divide: bool = False, most: int = MAX_TERMS) -> Polynomial | None:
    """`root` multiplied out, or None if that has over `most` terms or, with `divide`, leaves a denominator."""
    try:
        top, bottom, unknowns = quotient(root, divide)
    except TooLarge:
        return None
    if not bottom.is_one() or len(top) > most:
        return None
    return terms_of(top, unknowns)


def terms_of(top: Any, unknowns: Sequence[Expr]) -> Polynomial:
    """One of the polynomials that `quotient` returns."""
    return {
        tuple((x, int(n)) for x, n in zip(unknowns, powers, strict=False) if n): Fraction(int(c.p), int(c.q))
        for powers, c in top.terms()
    }


def product(monomial: Sequence[tuple[Expr, int]]) -> Expr:
    return math.prod([x**n for x, n in monomial[1:]], start=monomial[0][0] ** monomial[0][1]) if monomial else g.ONE


def expression(terms: Polynomial) -> Expr:
    return g.total((weight, product(monomial)) for monomial, weight in terms.items())


def expanded(root: Expr) -> Expr:
    """`root` multiplied out, unless that has too many terms."""
    return root if (terms := polynomial(root)) is None else expression(terms)


def shortened(root: Expr) -> Expr:
    """`root` multiplied out, if terms cancel so that it gets no longer."""
    size = len(g.order([root]))
    if (terms := polynomial(root, most=size)) is None:
        return root
    return tidy if len(g.order([tidy := expression(terms)])) <= size else root


def defined_with(known: Sequence[Expr], others: Sequence[Expr]) -> bool:
    """Whether `others` are numbers that surely have a value wherever all of `known` do."""
    # What lies inside an `if` may be undefined even where the whole is defined.
    needed, used = (g.order(roots, lambda node: node.op == "ite") for roots in (known, others))
    risky = {node for node in used if node.op not in _TOTAL}
    return risky <= set(needed) and not any(node.op in g.PREDICATES for node in (*needed, *used))


def identical(a: Expr, b: Expr) -> bool:
    """Whether algebra shows that a = b wherever `a` is defined."""
    return defined_with([a], [b]) and (a is b or polynomial(a - b) == {} or polynomial(a - b, divide=True) == {})
