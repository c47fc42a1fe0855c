"""How far an expression may be from its computed value, when its variables are known only to within a radius.

The results are again graphs, so they run as machine code and print as C. They decide what to excuse as rounding or
sensor error. Gentle operations get a radius, which is cheap. From a pole, a root or a jump on, each end is followed
by itself, since there a radius would excuse on one side all that is possible on the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce

from safeagent.model import graph as g
from safeagent.model.core import Variable, seen
from safeagent.model.graph import ONE, ZERO, Expr
from safeagent.numeric.compile import cleared

ROUNDOFF = Fraction(1, 2**44)  # Some hundreds of roundings of a double.
_TINY = g.const(2.0**-200)
_STEEP = ("inv", "log", "sqrt", "asin", "exp", "floor", "ite")
_RISING = ("sqrt", "log", "asin", "exp", "tanh", "atan", "erf")
_SLOPES = {**dict.fromkeys(("sin", "cos", "tanh", "atan", "abs"), Fraction(1)), "erf": Fraction(113, 100)}
_DOMAINS = {"log": (g.const(2.0**-1022), None), "sqrt": (ZERO, None), "asin": (-ONE, ONE)}

size = partial(g.call, "abs")
larger = partial(g.extreme, "max")
smaller = partial(g.extreme, "min")

Ends = tuple[Expr, Expr]


def _sizes(low: Expr, high: Expr) -> Ends:
    return larger(larger(low, -high), ZERO), larger(-low, high)


class ErrorBound:
    """Bounds on expressions, from `radii` of their variables, with `roundoff` times the terms of each sum.

    Both sides count of a jump, a pole or the seam of one of `angles`, if it is within `reach`. By default that is this
    bound itself. With a narrower one, a state that only rounding puts next to a jump is not excused by its height.
    """

    def __init__(
        self,
        radii: Mapping[Expr, Expr],
        roundoff: Fraction = ROUNDOFF,
        angles: Sequence[Variable] = (),
        reach: ErrorBound | None = None,
    ) -> None:
        self._radii, self._roundoff, self._angles, self._reach = dict(radii), roundoff, angles, reach or self
        self._steep: dict[Expr, Ends] = {}

    def radius(self, root: Expr) -> Expr:
        """How far `root` may be from its computed value, while no angle crosses its seam."""
        for node in g.order([root], lambda node: node.constant or node in self._radii):
            if node not in self._radii and node.op not in g.PREDICATES:
                radius = ZERO if node.constant or node.op == "var" else self._spread(node)
                # The abs changes no value. It keeps sums of radii from being multiplied out, layer after layer.
                self._radii[node] = size(radius) if radius.op == "sum" else radius
        return self._radii.get(root, ZERO)

    def lowest(self, root: Expr) -> Expr:
        return self._around(root, self._ends(root)[0], lambda at, own, other: g.ite(at, smaller(own, other), own))

    def highest(self, root: Expr) -> Expr:
        return self._around(root, self._ends(root)[1], lambda at, own, other: g.ite(at, larger(own, other), own))

    def possibly(self, predicate: Expr) -> Expr:
        found = self._shifted(predicate, 0)
        return self._around(predicate, found, lambda at, own, other: g.any_of(own, g.all_of(at, other)))

    def surely(self, predicate: Expr) -> Expr:
        found = self._shifted(predicate, 1)
        return self._around(predicate, found, lambda at, own, other: g.all_of(own, g.implies(at, other)))

    def _around(self, root: Expr, found: Expr, join: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
        """`found` joined with itself a turn away, wherever the true angle may be on the other side of its seam."""
        for angle in self._angles:
            x, low, high, reach = angle.symbol, angle.low, angle.high, self._reach.radius(angle.symbol)
            if low is not None and high is not None and reach is not ZERO and seen([angle], [root])[0] is not root:
                past = g.lt(high, x + reach)
                other = g.substitute([found], {x: x + g.ite(past, low - high, high - low)})[0]
                found = join(g.any_of(past, g.lt(x - reach, low)), found, other)
        return found

    def _shifted(self, predicate: Expr, end: int) -> Expr:
        def visit(node: Expr, parts: list[Expr]) -> Expr:
            if g.is_atom(node):
                return g.atom(node.op, self._ends(cleared(node.args[0]))[end])
            return g.build(node.op, None, parts)

        return g.fold([predicate], visit, g.is_atom)[0]

    def _ends(self, node: Expr) -> Ends:
        radius = self.radius(node)
        return self._steep.get(node) or (node - radius, node + radius)

    def _spread(self, node: Expr) -> Expr:
        radii = [self._radii.get(arg, ZERO) for arg in node.args]
        x, r = node.args[0], radii[0]
        rounds = node.op == "sum" and self._roundoff and not node.integer
        settled = node.op != "ite" or self._reach._shifted(x, 0) is self._reach._shifted(x, 1)
        if all(radius is ZERO for radius in radii) and settled and not rounds:
            return ZERO
        if node.op in _STEEP or any(arg in self._steep for arg in node.args):
            low, high = self._steep[node] = self._followed(node)
            return larger(node - low, high - node)
        match node.op:
            case "sum":
                offset, weights = node.data
                terms = [radius + self._roundoff * size(arg) for arg, radius in zip(node.args, radii, strict=True)]
                return g.total(zip(map(abs, weights), terms, strict=True), self._roundoff * abs(offset))
            case "mul":
                return size(x) * radii[1] + r * (size(node.args[1]) + radii[1])
            case "pow":
                return node.data * r * (size(x) + r) ** (node.data - 1)
            case "min" | "max":
                return larger(*radii)
            case op if op in _SLOPES:
                return r * _SLOPES[op]
        raise NotImplementedError(f"the shield has no error bound for {node!r}")

    def _followed(self, node: Expr) -> Ends:
        """Interval arithmetic. A measurement may lie outside a function's domain, and then the nearest point counts."""
        x, (c, d) = node.args[0], self._ends(node.args[-1])
        a, b = self._ends(node.args[node.op == "ite"])
        match node.op:
            case "sum":
                return self._sum(node, -1), self._sum(node, 1)
            case "mul":
                corners = [a * c, a * d, b * c, b * d]
                return reduce(smaller, corners), reduce(larger, corners)
            case "pow":
                a, b = (a, b) if node.data % 2 else _sizes(a, b)
                return a**node.data, b**node.data
            case "abs":
                return _sizes(a, b)
            case "min" | "max":
                return g.extreme(node.op, a, c), g.extreme(node.op, b, d)
            case "sin" | "cos":
                middle = g.call(node.op, (a + b) / 2)
                return middle - (b - a) / 2, middle + (b - a) / 2
            case "ite":
                possible, sure = self._reach._shifted(x, 0), self._reach._shifted(x, 1)
                low = g.ite(sure, a, g.ite(possible, smaller(a, c), c))
                return low, g.ite(sure, b, g.ite(possible, larger(b, d), d))
            case "inv":
                least, most = self._reach._ends(x)
                across = g.all_of(g.lt(least), g.lt(-most))
                gap = g.ite(g.lt(-size(x)), smaller(size(x) / 2, _TINY), _TINY)  # Never further from the pole than x.
                a, b = g.ite(g.lt(-x), larger(a, gap), a), g.ite(g.lt(x), smaller(b, -gap), b)
                return g.call("inv", g.ite(across, -gap, b)), g.call("inv", g.ite(across, gap, a))
            case "floor":
                a, b = self._reach._ends(x)
            case op if op not in _RISING:
                raise NotImplementedError(f"the shield has no error bound for {node!r}")
        low, high = (g.call(node.op, g.clip(end, *_DOMAINS.get(node.op, (None, None)))) for end in (a, b))
        return low, high

    def _sum(self, node: Expr, sign: int) -> Expr:
        offset, weights = node.data
        ends = [self._ends(arg)[sign * weight > 0] for arg, weight in zip(node.args, weights, strict=True)]
        total = g.total(zip(weights, ends, strict=True), offset)
        error = g.total(zip(map(abs, weights), map(size, ends), strict=True), abs(offset))
        return total if total.integer else total + sign * self._roundoff * error
