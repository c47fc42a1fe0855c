"""How far an expression may be from its computed value, when its variables are known only to within a radius.

This is midpoint-radius arithmetic whose result is again a graph, so it runs as machine code and prints as C. It
decides what to excuse as rounding or sensor error. No proof rests on it.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import partial

from safeagent.model import graph as g
from safeagent.model.graph import ZERO, Expr

ROUNDOFF = Fraction(1, 2**44)  # Some hundreds of roundings of a double.
_TINY = g.const(2.0**-500)

size = partial(g.call, "abs")
larger = partial(g.extreme, "max")
smaller = partial(g.extreme, "min")


def _cleared(gap: Expr) -> Expr:
    """A comparison of whole numbers without its fractions, so that it is exact and nothing needs excusing."""
    offset, weights = g.terms(gap)
    scale = math.lcm(offset.denominator, *(weight.denominator for weight in weights.values()))
    return scale * gap if scale < 2**24 and all(term.integer for term in weights) else gap


class Doubt:
    """Radii of expressions, from `radii` of their variables, with `roundoff` times the terms of each sum.

    With `jumps`, a radius spans both sides of a jump that is within reach. Without, it follows the side that the
    computed value is on, so that a state next to a jump is never excused by the jump's whole height.
    """

    def __init__(self, radii: Mapping[Expr, Expr], jumps: bool, roundoff: Fraction = ROUNDOFF) -> None:
        self._radii, self._jumps, self._roundoff = dict(radii), jumps, roundoff

    def radius(self, root: Expr) -> Expr:
        for node in g.order([root], lambda node: node.constant or node in self._radii):
            if node not in self._radii and node.op not in g.PREDICATES:
                radius = ZERO if node.constant or node.op == "var" else self._spread(node)
                # The abs changes no value. It keeps sums of radii from being multiplied out, layer after layer.
                self._radii[node] = size(radius) if radius.op == "sum" else radius
        return self._radii.get(root, ZERO)

    def possibly(self, predicate: Expr) -> Expr:
        return self._shifted(predicate, -1)

    def surely(self, predicate: Expr) -> Expr:
        return self._shifted(predicate, 1)

    def _shifted(self, predicate: Expr, sign: int) -> Expr:
        def visit(node: Expr, parts: list[Expr]) -> Expr:
            if g.is_atom(node):
                gap = _cleared(node.args[0])
                return g.atom(node.op, gap + sign * self.radius(gap))
            return g.build(node.op, None, parts)

        return g.fold([predicate], visit, g.is_atom)[0]

    def _spread(self, node: Expr) -> Expr:
        radii = [self._radii.get(arg, ZERO) for arg in node.args]
        x, r = node.args[0], radii[0]
        if node.op == "ite":
            if not self._jumps or (sure := self.surely(x)) is (possible := self.possibly(x)):
                return g.ite(x, radii[1], radii[2])
            both = larger(radii[1], radii[2]) + size(node.args[1] - node.args[2])
            return g.ite(sure, radii[1], g.ite(possible, both, radii[2]))
        exact = all(radius is ZERO for radius in radii)
        if node.op == "sum" and not (exact and node.integer):
            offset, weights = node.data
            terms = [radius + self._roundoff * size(arg) for arg, radius in zip(node.args, radii, strict=True)]
            return g.total(zip(map(abs, weights), terms, strict=True), self._roundoff * abs(offset))
        if exact:
            return ZERO
        match node.op:
            case "mul":
                return size(x) * radii[1] + r * (size(node.args[1]) + radii[1])
            case "pow":
                return node.data * r * (size(x) + r) ** (node.data - 1)
            case "min" | "max":
                return larger(*radii)
            case "inv":
                return r * size(node) / larger(size(x) - r, _TINY)
            case "exp":
                return g.call("exp", x + r) - node
            case "log":
                return r / larger(x - r, _TINY)
            case "sqrt":
                return r / larger(node, larger(g.call("sqrt", r), _TINY))
            case "asin":  # The slope there, or twice the rise over the last r before 1.
                return smaller(r / g.call("sqrt", larger(1 - (size(x) + r) ** 2, _TINY)), 3 * g.call("sqrt", r))
            case "floor":
                return g.call("floor", x + r) - g.call("floor", x - r) if self._jumps else ZERO
        return r  # The slopes of sin, cos, tanh, atan and abs are at most 1.
