"""Two steps that use a given ellipsoid: confining an obligation to it, and bounding a gap by its support function."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from weakref import WeakKeyDictionary

from flint import fmpq_mat

from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation, narrowed
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.check.steps.matrices import as_fraction, in_flint, pivots, quadratic
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr


@dataclass(frozen=True)
class Ellipsoid:
    """The x with (x - middle)'P(x - middle) <= c, for a positive definite P."""

    symbols: list[Expr]
    middle: fmpq_mat  # A column.
    spread: fmpq_mat  # c times the inverse of P.

    def support(self, weights: Mapping[Expr, Fraction]) -> Fraction | float:
        """A bound on w'x, which is at most w'middle + sqrt(w' spread w). Other weights than x's are ignored."""
        w = in_flint([[weights.get(x, 0) for x in self.symbols]])
        square = as_fraction((w * self.spread * w.transpose())[0, 0])
        reach = exact.bounds(g.call("sqrt", g.const(square)))[1]
        return as_fraction((w * self.middle)[0, 0]) + Fraction(reach) if math.isfinite(reach) else math.inf

    @cached_property
    def walls(self) -> dict[Expr, list[Expr]]:
        """For each variable, the comparisons with a number that make its part of the bounding box."""
        tops = {x: [(sign, self.support({x: Fraction(sign)})) for sign in (1, -1)] for x in self.symbols}
        return {x: [g.le(sign * x, Fraction(top)) for sign, top in tops[x] if top < math.inf] for x in tops}


_ELLIPSOIDS: WeakKeyDictionary[Expr, Ellipsoid] = WeakKeyDictionary()  # Each wall of a task asks about the same one.


def ellipsoid(gap: Expr) -> Ellipsoid:
    """One that holds each point with gap <= 0. Raises unless the gap is a positive definite quadratic."""
    if gap not in _ELLIPSOIDS:
        symbols = g.variables(gap)
        matrix = quadratic(algebra.polynomial(gap) or {}, symbols)
        require(all(entry.op == "const" for row in matrix for entry in row), "the given is not quadratic")
        *rows, (*linear, offset) = ([entry.data for entry in row] for row in matrix)
        P = [row[:-1] for row in rows]
        require((diagonal := pivots(P, P)) and min(diagonal) > 0, "the given is not an ellipsoid")
        inverse, b = in_flint(P).inv(), in_flint([linear])
        middle = -inverse * b.transpose()
        c = (-in_flint([[offset]]) - b * middle)[0, 0]
        _ELLIPSOIDS[gap] = Ellipsoid(symbols, middle, inverse * max(c, 0))
    return _ELLIPSOIDS[gap]


def _confined(v: Variable, inside: Ellipsoid) -> Variable:
    return narrowed(v, inside.walls.get(v.symbol, ()))


def in_ellipsoid(ob: Obligation, index: int | None) -> Obligation:
    """The ranges cut to a given ellipsoid, and every min and max that never switches there resolved."""
    if index is None:
        return ob
    inside, ranges = ellipsoid(ob.constraints[index].args[0]), {v.symbol: v.box for v in ob.variables}

    def highest(node: Expr) -> Fraction | float:
        """A bound on an affine `node`: over the ellipsoid in its variables, and over their ranges in any others."""
        constant, weights = g.terms(node)
        others = [(w, ranges[x][w > 0] if x in ranges else math.inf) for x, w in _beside(inside, weights).items()]
        if not all(math.isfinite(end) for _, end in others) or (top := inside.support(weights)) == math.inf:
            return math.inf
        return constant + top + sum(w * Fraction(end) for w, end in others)

    def resolved(node: Expr, args: list[Expr]) -> Expr:
        for low, high in (args, args[::-1]) if node.op in ("min", "max") else ():
            if highest(low - high) <= 0:
                return low if node.op == "min" else high
        return node if tuple(args) == node.args else g.build(node.op, node.data, args)

    return Obligation(tuple(_confined(v, inside) for v in ob.variables), ob.given, g.fold([ob.show], resolved)[0])


def _beside(inside: Ellipsoid, weights: Mapping[Expr, Fraction]) -> dict[Expr, Fraction]:
    """The terms that are not variables of the ellipsoid."""
    return {term: weight for term, weight in weights.items() if term not in inside.symbols}


def holds_by_support(ob: Obligation, index: int) -> bool:
    """Whether `show` is one comparison, whose gap w'x + rest is negative on a given ellipsoid in x.

    w'x is bounded by the support function, and the rest by one enclosure over the ellipsoid's bounding box.
    """
    if not g.is_atom(ob.show):
        return False
    inside, (offset, weights) = ellipsoid(ob.constraints[index].args[0]), g.terms(ob.show.args[0])
    if (top := inside.support(weights)) == math.inf:
        return False
    holds = g.lt(g.total(((w, term) for term, w in _beside(inside, weights).items()), offset + Fraction(top)))
    read = g.variables(holds)
    return bool(enclose_ranges([holds], [_confined(v, inside) for v in ob.variables if v.symbol in read])[0].sure)
