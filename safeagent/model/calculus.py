"""Derivatives of expressions. The checker has its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from safeagent.model import graph as g
from safeagent.model.graph import ZERO, Expr

Derivative = Callable[[Expr, Mapping[Expr, Expr]], Expr]

SEAMLESS: WeakSet[Expr] = WeakSet()  # The `if`s inside built-in functions that choose between equal formulas.

_SIGNS: WeakKeyDictionary[Expr, int] = WeakKeyDictionary()  # So that a long chain of roots is not walked for each.


class _Slope(NamedTuple):
    """For y = f(x): the derivative, and what it needs besides that y is defined."""

    value: Callable[[Expr, Expr], Expr]
    holds: Callable[[Expr, Expr], Expr] = lambda x, y: g.TRUE


_SLOPES = {
    "inv": _Slope(lambda x, y: -(y**2)),
    "sqrt": _Slope(lambda x, y: Fraction(1, 2) * g.call("inv", y), lambda x, y: positive(x)),
    "exp": _Slope(lambda x, y: y),
    "log": _Slope(lambda x, y: g.call("inv", x)),
    "sin": _Slope(lambda x, y: g.call("cos", x)),
    "cos": _Slope(lambda x, y: -g.call("sin", x)),
    "tanh": _Slope(lambda x, y: 1 - y**2),
    "atan": _Slope(lambda x, y: g.call("inv", 1 + x**2)),
    "asin": _Slope(lambda x, y: g.call("inv", g.call("sqrt", 1 - x**2)), lambda x, y: g.lt(x**2, 1)),
    "floor": _Slope(lambda x, y: ZERO, lambda x, y: g.lt(y, x)),
    "erf": _Slope(lambda x, y: 2 * (g.call("inv", g.call("sqrt", g.PI)) * g.call("exp", -(x**2)))),
}


def derivative(function: Expr, direction: Mapping[Expr, Expr]) -> Expr:
    """The rate of `function` when each variable in `direction` changes at the rate given there.

    At a kink of abs, min or max it is the one-sided rate, forward in time. It holds where `differentiable` does.
    """

    def visit(node: Expr, rates: list[Expr]) -> Expr:
        if node.op == "var":
            return direction.get(node, ZERO)
        if node.op in g.PREDICATES or all(rate is ZERO for rate in rates):
            return ZERO
        x = node.args[0]
        match node.op:
            case "sum":
                return g.total(zip(node.data[1], rates, strict=True))
            case "mul":
                return rates[0] * node.args[1] + x * rates[1]
            case "pow":
                return node.data * (x ** (node.data - 1) * rates[0])
            case "ite":
                return g.ite(x, rates[1], rates[2])
            case "abs":
                return g.ite(g.lt(x), -rates[0], g.ite(g.lt(-x), rates[0], g.call("abs", rates[0])))
            case "min" | "max":
                gap = x - node.args[1] if node.op == "min" else node.args[1] - x
                return g.ite(g.lt(gap), rates[0], g.ite(g.lt(-gap), rates[1], g.extreme(node.op, *rates)))
        return _SLOPES[node.op].value(x, node) * rates[0]

    return g.fold([function], visit)[0]


def difference(function: Expr, step: Mapping[Expr, Expr], thorough: bool = False) -> Expr:
    """f(x + step) - f(x), in a form whose terms are all small when the step is.

    If `thorough`, that goes for powers, quotients, roots and branches too, at the price of a larger expression.
    """
    nodes = g.order([function])
    moved = dict(zip(nodes, g.substitute(nodes, {x: x + dx for x, dx in step.items()}), strict=True))

    def visit(f: Expr, d: list[Expr]) -> Expr:
        if f.op in g.PREDICATES or moved[f] is f:
            return ZERO
        if f.op == "sum":
            return g.total(zip(f.data[1], d, strict=True))
        if f.op == "mul":
            return d[0] * f.args[1] + moved[f.args[0]] * d[1]
        if f.op == "pow" and f.data == 2:
            return d[0] * (2 * f.args[0] + d[0])
        if f.op in ("sin", "cos"):
            between = f.args[0] + d[0] / 2
            return 2 * g.call("sin", d[0] / 2) * (g.call("cos", between) if f.op == "sin" else -g.call("sin", between))
        if f.op == "abs":
            return g.clip(moved[f] - f, -g.call("abs", d[0]), g.call("abs", d[0]))
        return _thorough_difference(f, moved, d) if thorough and d else moved[f] - f

    return g.fold([function], visit)[0]


def _thorough_difference(f: Expr, moved: Mapping[Expr, Expr], d: list[Expr]) -> Expr:
    """moved[f] - f, where `d` are the differences of its arguments."""
    x, y, plain = f.args[0], f.args[-1], moved[f] - f
    if f.op == "pow":
        return d[0] * g.total((1, x**k * moved[x] ** (f.data - 1 - k)) for k in range(f.data))
    if f.op == "inv":
        return -d[0] * (f * moved[f])
    if f.op == "sqrt":
        return g.ite(g.lt(-x), d[0] / (f + moved[f]), plain)
    if f.op == "exp":
        return f * (g.call("exp", d[0]) - 1)
    if f.op in ("min", "max", "ite"):
        first = [x, moved[x]]
        if f.op != "ite":
            first = [g.le(a, b) if f.op == "min" else g.le(b, a) for a, b in ((x, y), (moved[x], moved[y]))]
        return g.ite(g.all_of(*first), d[-2], g.ite(g.any_of(*first), plain, d[-1]))
    return plain


def differentiable(function: Expr, still: Collection[Expr] = ()) -> Expr:
    """Where a function that is defined also has one-sided derivatives: off its jumps and vertical tangents.

    The variables in `still` do not move, so nothing that reads only those can jump.
    """
    fixed = set(still)
    stepwise: set[Expr] = set()  # Constant between its own jumps, as sign(x) is, so it adds none to what reads it.

    def visit(node: Expr, inner: list[Expr]) -> Expr:
        if node.op != "var" and fixed.issuperset(node.args):
            fixed.add(node)
        if node in fixed or node.op == "var":
            return g.TRUE
        x, flat = node.args[0], all(part in fixed or part in stepwise for part in node.args)
        if flat or node.op == "floor" or g.is_atom(node):
            stepwise.add(node)
        if node.op in ("and", "or"):  # One part that settles it, and does not switch, makes the others idle.
            settling = node.args if node.op == "or" else map(g.negate, node.args)
            steady = (g.all_of(smooth, *off_poles([part])) for smooth, part in zip(inner, node.args, strict=True))
            return g.any_of(g.all_of(*inner), *map(g.all_of, settling, steady))
        if flat and node.op != "ite":
            return g.all_of(*inner)
        if node.op == "ite":
            return g.all_of(g.TRUE if node in SEAMLESS else inner[0], g.ite(x, inner[1], inner[2]))
        if node.op in g.FUNCTIONS and node.op != "abs":
            inner.append(_SLOPES[node.op].holds(x, node))
        elif g.is_atom(node):
            inner.append(nonzero(x))
        return g.all_of(*inner)

    return g.fold([function], visit)[0]


def off_poles(functions: Sequence[Expr]) -> list[Expr]:
    """Conditions under which no quotient or logarithm in `functions` is infinite."""
    return [(nonzero if n.op == "inv" else positive)(n.args[0]) for n in g.order(functions) if n.op in ("inv", "log")]


def _sign(node: Expr) -> int:
    """1 if the form of `node` shows that it is positive, 0 if that it is not negative, else -1."""

    def is_leaf(part: Expr) -> bool:
        return part in _SIGNS or part.op not in ("sum", "mul", "pow", "abs", "sqrt", "min", "max")

    def visit(part: Expr, signs: list[int]) -> int:
        if part not in _SIGNS:
            _SIGNS[part] = by_form(part, signs)
        return _SIGNS[part]

    def by_form(part: Expr, signs: list[int]) -> int:
        if part.op == "sum":
            offset, weights = part.data
            return -1 if min(signs) < 0 or min(offset, *weights) < 0 else max(int(offset > 0), *signs)
        if part.op == "const":
            return int(part.data > 0) - int(part.data < 0)
        if part.op in ("abs", "sqrt", "max") or (part.op == "pow" and part.data % 2 == 0):
            return max(signs) if part.op == "max" else max(0, *signs)
        return min(signs) if part.op in ("mul", "min", "pow") else 1 if part.op in ("pi", "exp") else -1

    return g.fold([node], visit, is_leaf)[0]


def positive(node: Expr) -> Expr:
    return g.TRUE if _sign(node) > 0 else g.lt(-node)


def nonnegative(node: Expr) -> Expr:
    return g.TRUE if _sign(node) >= 0 else g.le(-node)


def nonzero(node: Expr) -> Expr:
    return positive(node) if _sign(node) >= 0 else g.any_of(g.lt(node), g.lt(-node))
