"""Expressions cleared of fractions, so that a comparison or a floor needs only sums and products of doubles.

Those can be worked out with no error, which settles a tie such as 0.1 * 3 = 0.3, or 100 * 29 / 100 = 29.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from safeagent.model import graph as g
from safeagent.model.graph import ONE, ZERO, Expr

_RATIONAL = ("const", "sum", "mul", "pow", "inv", "abs", "min", "max", "ite")


class Quotient(NamedTuple):
    """top / (scale * bottom). Both `scale` and `bottom` are positive wherever the expression is defined."""

    top: Expr
    scale: int = 1
    bottom: Expr = ONE


def as_quotient(root: Expr) -> Quotient:
    """`root`, with only doubles for the weights in its top and bottom. Other functions are left as they are."""

    def visit(node: Expr, parts: list[Quotient]) -> Quotient:
        match node.op, parts:
            case "const", _:
                scale = _clearing(node.data.denominator)
                return Quotient(g.const(node.data * scale), scale)
            case "sum", _:
                tops, scale, bottom = _together([Quotient(ONE), *parts], [node.data[0], *node.data[1]])
                return Quotient(g.total((1, top) for top in tops), scale, bottom)
            case "mul", [x, y]:
                return Quotient(x.top * y.top, x.scale * y.scale, x.bottom * y.bottom)
            case "pow", [x]:
                return Quotient(x.top**node.data, x.scale**node.data, x.bottom**node.data)
            case "inv", [x]:
                return Quotient(x.scale * g.ite(g.lt(x.top), -x.bottom, x.bottom), 1, g.call("abs", x.top))
            case "abs", [x]:
                return x._replace(top=g.call("abs", x.top))
            case "min" | "max" | "ite", [*_, x, y]:
                tops, scale, bottom = _together([x, y], [Fraction(1)] * 2)
                return Quotient(g.build(node.op, None, [*node.args[:-2], *tops]), scale, bottom)
        return Quotient(node)

    return g.fold([root], visit, lambda node: node.op not in _RATIONAL)[0]


def same_sign(gap: Expr) -> Expr:
    """Something with the sign of `gap` that has no fractions. Of a product it takes signs, which cannot underflow."""
    offset, weights = g.terms(top := as_quotient(gap).top)
    if offset or len(weights) != 1:
        return top
    ((term, weight),) = weights.items()
    if term.op not in ("mul", "pow"):
        return top
    signs = [g.ite(g.lt(x), -ONE, g.ite(g.lt(-x), ONE, ZERO)) for x in term.args]
    return (signs[0] * signs[1] if term.op == "mul" else signs[0] ** term.data) * (1 if weight > 0 else -1)


def _together(parts: Sequence[Quotient], weights: Sequence[Fraction]) -> tuple[list[Expr], int, Expr]:
    """Each part times its weight, over one scale and one bottom."""
    weights = [weight / part.scale for weight, part in zip(weights, parts, strict=True)]
    scale = _clearing(math.lcm(*(weight.denominator for weight in weights)))
    bottoms = list(dict.fromkeys(part.bottom for part in parts))
    tops = [
        reduce(g.multiply, [other for other in bottoms if other is not part.bottom], part.top) * (weight * scale)
        for weight, part in zip(weights, parts, strict=True)
    ]
    return tops, scale, reduce(g.multiply, bottoms)


def _clearing(denominator: int) -> int:
    """What to multiply by. A large power of two, as in a network's weights, is left: a double holds that exactly."""
    return denominator if denominator < 2**32 else denominator // (denominator & -denominator)
