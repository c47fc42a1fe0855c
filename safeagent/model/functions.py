"""The functions users may write, each as graph operations and the condition under which it is defined."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial, reduce
from typing import NamedTuple

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import SEAMLESS, nonnegative, nonzero, positive
from safeagent.model.graph import ONE, PI, TRUE, ZERO, Expr

_SATURATING = ("ite", "min", "max", "sin", "cos", "tanh")
_DEEPEST = 32


class Term(NamedTuple):
    """An expression, and where it has a value."""

    value: Expr
    defined: Expr = TRUE


def decide(predicate: Expr) -> Expr:
    """Settle a comparison of constants, such as pi > 3."""
    truth = exact.holds(predicate) if predicate.constant and predicate.args else None
    return predicate if truth is None else TRUE if truth else g.FALSE


def bounded(value: Expr, bound: Expr, sign: int, op: str = "le") -> Expr:
    """sign * value <= sign * bound (or <), taken inside whatever saturates, so that a limit is met exactly."""

    @cache
    def within(node: Expr, bound: Expr, sign: int, depth: int) -> Expr:
        inner = partial(within, bound=bound, sign=sign, depth=depth + 1)
        if depth < _DEEPEST and node.op == "ite":
            return g.ite(node.args[0], inner(node.args[1]), inner(node.args[2]))
        if depth < _DEEPEST and node.op in ("min", "max"):
            return (g.any_of if (node.op == "min") == (sign > 0) else g.all_of)(*map(inner, node.args))
        if node.op in ("sin", "cos", "tanh") and decide(g.atom(op, 1 - sign * bound)) is TRUE:
            return TRUE
        if node.op == "sum" and len(node.args) == 1 and node.args[0].op in _SATURATING:
            offset, (weight,) = node.data
            return within(node.args[0], (bound - offset) / weight, sign if weight > 0 else -sign, depth + 1)
        return decide(g.atom(op, sign * (node - bound)))

    return within(value, bound, sign, 0)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """a <= b ("le") or a < b ("lt")."""
    for value, bound, sign in ((a, b, 1), (b, a, -1)):
        if value.op in ("min", "max") and bound in g.order([value], lambda node: node.op not in ("min", "max")):
            return bounded(value, bound, sign, op)
    return g.atom(op, a - b)


def divide(a: Expr, b: Expr) -> Term:
    return Term(a / b, decide(nonzero(b)))


def remainder(a: Expr, b: Expr) -> Term:
    value = a - b * g.call("floor", a / b)
    if b.constant and decide(positive(b)) is TRUE:  # The clip changes no value, and tightens enclosures.
        value = g.clip(value, ZERO, b - 1 if value.integer and b.integer else b)
    return Term(value, decide(nonzero(b)))


def raise_to(base: Expr, exponent: Expr) -> Term:
    if exponent.op == "const" and exponent.data.denominator <= 2:
        root = Term(base) if exponent.integer else _sqrt(base)
        count = exponent.data.numerator
        return Term(root.value**count, g.all_of(root.defined, decide(nonzero(base)) if count < 0 else TRUE))
    value, inside = g.call("exp", exponent * g.call("log", base)), decide(positive(base))
    at_zero = g.all_of(decide(nonnegative(base)), decide(g.le(-exponent)))
    whole = g.all_of(decide(g.lt(base)), decide(g.le(exponent, g.call("floor", exponent))))
    if whole is not g.FALSE:  # A negative base with a whole exponent: the sign alternates.
        signed = g.call("exp", exponent * g.call("log", -base)) * (1 - 2 * remainder(exponent, g.const(2)).value)
        other = g.ite(whole, signed, g.ite(decide(g.lt(-exponent)), ZERO, ONE))
    else:
        other = g.ite(decide(g.lt(-exponent)), ZERO, ONE)
    return Term(g.ite(inside, value, other), g.any_of(inside, at_zero, whole))


def wrap(x: Expr, low: Expr = -PI, high: Expr = PI) -> Expr:
    """The value in [low, high) that differs from `x` by whole periods."""
    period = high - low
    return g.clip(x - period * g.call("floor", (x - low) / period), low, high)


def unwrapped(node: Expr) -> Expr | None:
    """The x of which `node` is wrap(x), if there is one."""
    clipped = [y for x in node.args if x.op == "max" for y in x.args if y.op == "sum"] if node.op == "min" else []
    for offset, weights in map(g.terms, clipped):
        x = g.total(((w, t) for t, w in weights.items() if not any(a.op == "floor" for a in t.args)), offset)
        if wrap(x) is node:
            return x
    return None


def _sqrt(x: Expr) -> Term:
    return Term(g.call("sqrt", x), decide(nonnegative(x)))


def _asin(x: Expr) -> Term:
    value = x * PI / 2 if x.op == "const" and abs(x.data) == 1 else g.call("asin", x)
    return Term(value, decide(g.all_of(g.le(x, 1), g.le(-x, 1))))


def _atan2(y: Expr, x: Expr) -> Term:
    # Each quotient is used only well away from its pole.
    steep = -g.call("atan", x / y)
    left = g.call("atan", y / x) + g.ite(g.lt(y), -PI, PI)
    sideways = g.ite(g.lt(-x), g.call("atan", y / x), left)
    switch = g.lt(y**2, x**2)
    value = g.ite(switch, sideways, steep + g.ite(g.lt(y), -PI / 2, PI / 2))
    if value.op == "ite" and value.args[0] is switch:
        SEAMLESS.add(value)
    return Term(g.clip(value, -PI, PI), decide(positive(x**2 + y**2)))


def _total(op: str, x: Term) -> Term:
    return Term(g.call(op, x.value))


def _extreme(op: str, *args: Term) -> Term:
    return Term(reduce(partial(g.extreme, op), (arg.value for arg in args)))


BUILT_IN: dict[str, tuple[int, Callable[..., Term]]] = {
    **{op: (1, partial(_total, op)) for op in ("abs", "floor", "exp", "sin", "cos", "tanh", "atan", "erf")},
    **{op: (2, partial(_extreme, op)) for op in ("min", "max")},
    "clip": (3, lambda x, low, high: Term(g.clip(x.value, low.value, high.value))),
    "sign": (1, lambda x: Term(g.ite(g.lt(x.value), -ONE, g.ite(g.lt(-x.value), ONE, ZERO)))),
    "ceil": (1, lambda x: Term(-g.call("floor", -x.value))),
    "wrap": (1, lambda x: Term(wrap(x.value))),
    "sqrt": (1, lambda x: _sqrt(x.value)),
    "log": (1, lambda x: Term(g.call("log", x.value), decide(positive(x.value)))),
    "tan": (1, lambda x: divide(g.call("sin", x.value), g.call("cos", x.value))),
    "asin": (1, lambda x: _asin(x.value)),
    "acos": (1, lambda x: Term(PI / 2 - _asin(x.value).value, _asin(x.value).defined)),
    "atan2": (2, lambda y, x: _atan2(y.value, x.value)),
    "relu": (1, lambda x: Term(g.extreme("max", x.value, ZERO))),
    "sigmoid": (1, lambda x: Term(Fraction(1, 2) * (1 + g.call("tanh", x.value / 2)))),
}
