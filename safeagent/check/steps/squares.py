"""Two steps that use a given ellipsoid: confining an obligation to it, and dropping squares to be rid of variables."""

import math
from fractions import Fraction

from safeagent.certificate import Proof
from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation, narrowed, obligation, weighted
from safeagent.check.steps.matrices import inverse, pivots, quadratic
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr


def in_ellipsoid(ob: Obligation, index: int | None) -> Obligation:
    """The ranges cut to a given (x - m)'P(x - m) <= c, and every min and max that never switches there resolved.

    With P positive definite, w'x is at most w'm + sqrt(c w'P^-1 w) on that set.
    """
    if index is None:
        return ob
    gap = ob.constraints[index].args[0]
    symbols, ranges = g.variables(gap), {v.symbol: v.box for v in ob.variables}
    matrix = quadratic(algebra.polynomial(gap) or {}, symbols)
    require(all(entry.op == "const" for row in matrix for entry in row), "the given is not quadratic")
    *rows, (*linear, offset) = ([entry.data for entry in row] for row in matrix)
    P = [row[:-1] for row in rows]
    require((diagonal := pivots(P, P)) and min(diagonal) > 0, "the given is not an ellipsoid")
    spread = inverse(P)
    middle = [-_dot(row, linear) for row in spread]
    c = max(0, -offset - _dot(middle, linear))

    def highest(node: Expr) -> Fraction | float:
        """A bound on an affine `node`: over the ellipsoid in its variables, and over their ranges in any others."""
        constant, weights = g.terms(node)
        w = [weights.pop(x, Fraction(0)) for x in symbols]
        ends = [ranges[x][weight > 0] if x in ranges else math.inf for x, weight in weights.items()]
        square = sum(weight * _dot(row, w) for weight, row in zip(w, spread, strict=True) if weight)
        reach = exact.bounds(g.call("sqrt", g.const(c * square)))[1]
        if not all(map(math.isfinite, (reach, *ends))):
            return math.inf
        return constant + _dot(w, middle) + Fraction(reach) + _dot([*weights.values()], [*map(Fraction, ends)])

    def resolved(node: Expr, args: list[Expr]) -> Expr:
        for low, high in (args, args[::-1]) if node.op in ("min", "max") else ():
            if highest(low - high) <= 0:
                return low if node.op == "min" else high
        return node if tuple(args) == node.args else g.build(node.op, node.data, args)

    def confined(v: Variable) -> Variable:
        sides = (v.symbol, -v.symbol) if v.symbol in symbols else ()
        return narrowed(v, [g.le(side, Fraction(top)) for side in sides if (top := highest(side)) < math.inf])

    return Obligation(tuple(map(confined, ob.variables)), ob.given, g.fold([ob.show], resolved)[0])


def _dot(left: list[Fraction], right: list[Fraction]) -> Fraction:
    return sum((a * b for a, b in zip(left, right, strict=True) if a and b), Fraction(0))


def last_option(ob: Obligation) -> Expr:
    """One alternative of what is to be shown. To show it is enough."""
    return ob.show.args[-1] if ob.show.op == "or" and ob.show.args else ob.show


def without_squares(ob: Obligation, proof: Proof) -> Obligation:
    """An obligation that implies `ob`, if `check_squares` passes."""
    upper, _, lower, lowered = proof.squares
    gone = set(g.variables(lowered)) - set(g.variables(lower))
    given = [part for part in ob.given if gone.isdisjoint(g.variables(part))]
    return obligation(ob.variables, [g.le(lower), *given], g.atom(last_option(ob).op, upper))


def check_squares(ob: Obligation, proof: Proof) -> None:
    """The old gap is `upper` - `raised`, and the ellipsoid's is `lower` + `lowered`.

    `raised` and `lowered` are sums of squares. So lower <= 0 may be assumed, and it is enough to show upper <= 0.
    """
    upper, raised, lower, lowered = proof.squares
    require(g.is_atom(last_option(ob)) and proof.ellipsoid is not None, "these squares do not apply")
    for offset, weights in map(g.terms, (raised, lowered)):
        even = all(weight > 0 and term.op == "pow" and term.data % 2 == 0 for term, weight in weights.items())
        require(even and offset >= 0, "what is dropped is no sum of squares")
    gap, given = weighted(ob, last_option(ob).args[0], proof.multipliers), ob.constraints[proof.ellipsoid or 0].args[0]
    require(algebra.defined_with([gap, given], proof.squares), "the squares may be undefined")
    same = algebra.identical(gap, upper - raised) and algebra.identical(given, lower + lowered)
    require(same, "the squares were not completed by an identity")
