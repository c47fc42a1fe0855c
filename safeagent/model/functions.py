"""The functions users may write, each as graph operations and the condition under which it is defined."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial, reduce
from typing import NamedTuple

from flint import fmpz

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import SEAMLESS, nonnegative, nonzero, positive
from safeagent.model.errors import ModelError
from safeagent.model.graph import ONE, PI, TRUE, ZERO, Expr

_SATURATING = ("ite", "min", "max", "sin", "cos", "tanh")
_DEEPEST = 32
# Past these sizes, asinh and softplus change to an equal formula that neither overflows nor cancels.
_ASINH_CORE = g.const(16)
_SOFTPLUS_CORE = g.const(32)


class Term(NamedTuple):
    """An expression, and where it has a value."""

    value: Expr
    defined: Expr = TRUE


def as_number(term: Term) -> Term:
    """As in Python, a condition counts as 1 or 0."""
    return Term(g.ite(term.value, ONE, ZERO), term.defined) if term.value.op in g.PREDICATES else term


def as_predicate(term: Term) -> Term:
    if term.value.op not in g.PREDICATES:
        raise ModelError("found a number where a condition is needed. Compare it with something, as in x <= 1.")
    return term


def weighted_sum(weights: Sequence[g.Rational], terms: Sequence[Term]) -> Term:
    value = g.total(zip(weights, (as_number(term).value for term in terms), strict=True))
    return Term(value, g.all_of(*(term.defined for term in terms if term.defined is not TRUE)))


def both(a: Term, b: Term) -> Term:
    """a and b, where b need not be defined unless a holds."""
    return Term(g.all_of(a.value, b.value), g.all_of(a.defined, g.implies(a.value, b.defined)))


def either(a: Term, b: Term) -> Term:
    return Term(g.any_of(a.value, b.value), g.all_of(a.defined, g.any_of(a.value, b.defined)))


def conjunction(tests: Sequence[Term]) -> Term:
    if all(as_predicate(test).defined is TRUE for test in tests):
        return Term(g.all_of(*(test.value for test in tests)))
    return reduce(both, map(as_predicate, tests))


def disjunction(tests: Sequence[Term]) -> Term:
    if all(as_predicate(test).defined is TRUE for test in tests):
        return Term(g.any_of(*(test.value for test in tests)))
    return reduce(either, map(as_predicate, tests))


def choose(test: Term, a: Term, b: Term) -> Term:
    """a if test else b. The branch that is not taken need not be defined."""
    if (a.value.op in g.PREDICATES) != (b.value.op in g.PREDICATES):
        a, b = as_number(a), as_number(b)
    defined = g.all_of(test.defined, g.implies(test.value, a.defined), g.any_of(test.value, b.defined))
    return Term(g.ite(test.value, a.value, b.value), defined)


def decide(predicate: Expr) -> Expr:
    """Settle a comparison of constants, such as pi > 3."""
    truth = exact.holds(predicate) if predicate.constant and predicate.args else None
    return predicate if truth is None else TRUE if truth else g.FALSE


def bounded(value: Expr, bound: Expr, sign: int, op: str = "le") -> Expr:
    """sign * value <= sign * bound (or <), taken inside whatever saturates, so that a limit is met exactly."""
    if value.op == "var":  # Every range asks this, and it has no inside.
        return decide(g.atom(op, g.total([(sign, value), (-sign, bound)])))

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
        return decide(g.atom(op, g.total([(sign, node), (-sign, bound)])))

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


def _sigmoid(x: Expr) -> Expr:
    return Fraction(1, 2) * (1 + g.call("tanh", x / 2))


def _cosh(x: Expr) -> Expr:
    """1 + 2 sinh(x / 2)^2, which is at least 1 by its form."""
    return 1 + (g.call("exp", x / 2) - g.call("exp", -x / 2)) ** 2 / 2


def _sinh(x: Expr) -> Expr:
    return g.call("tanh", x) * _cosh(x)  # A difference of exponentials would cancel near zero.


def _asinh(x: Expr) -> Expr:
    def tail(y: Expr) -> Expr:
        y = g.extreme("max", y, _ASINH_CORE)
        return g.call("log", y) + g.call("log", 1 + g.call("sqrt", 1 + y**-1 * y**-1))

    # Inside the core the tails cancel. Outside it, one of them cancels the core's value at its edge.
    y = g.clip(x, -_ASINH_CORE, _ASINH_CORE)
    return g.call("log", y + g.call("sqrt", 1 + y**2)) + tail(x) - tail(-x)


def _acosh(x: Expr) -> Term:
    root = g.call("sqrt", x - 1) * g.call("sqrt", x + 1)
    return Term(g.call("log", x + root), decide(nonnegative(x - 1)))


def _atanh(x: Expr) -> Term:
    value = (g.call("log", 1 + x) - g.call("log", 1 - x)) / 2
    return Term(value, decide(g.all_of(g.lt(x, 1), g.lt(-x, 1))))


def _cbrt(x: Expr) -> Expr:
    if x.op == "const":
        top, bottom = (int(fmpz(abs(part)).root(3)) for part in x.data.as_integer_ratio())
        if Fraction(top, bottom) ** 3 == abs(x.data):
            return g.const(Fraction(top if x.data > 0 else -top, bottom))
    above, below = (g.call("exp", g.call("log", y) / 3) for y in (x, -x))
    return g.ite(decide(g.lt(x)), -below, g.ite(decide(g.lt(-x)), above, ZERO))


def _softplus(x: Expr) -> Expr:
    """log(1 + exp(x)) = m + log(exp(-m) + exp(x - m)) for any m. Here m is 0 until x is large."""
    excess = g.extreme("max", x - _SOFTPLUS_CORE, ZERO)
    return excess + g.call("log", g.call("exp", -excess) + g.call("exp", g.extreme("min", x, _SOFTPLUS_CORE)))


def _elu(x: Expr) -> Expr:
    y = g.extreme("min", x, ZERO)
    return g.extreme("max", x, ZERO) + g.call("tanh", y / 2) * (1 + g.call("exp", y))  # The product is exp(y) - 1.


def _gelu(x: Expr) -> Expr:
    return x * (1 + g.call("erf", x * g.call("sqrt", ONE / 2))) / 2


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
    "sigmoid": (1, lambda x: Term(_sigmoid(x.value))),
    "sinh": (1, lambda x: Term(_sinh(x.value))),
    "cosh": (1, lambda x: Term(_cosh(x.value))),
    "asinh": (1, lambda x: Term(_asinh(x.value))),
    "acosh": (1, lambda x: _acosh(x.value)),
    "atanh": (1, lambda x: _atanh(x.value)),
    "cbrt": (1, lambda x: Term(_cbrt(x.value))),
    "softplus": (1, lambda x: Term(_softplus(x.value))),
    "elu": (1, lambda x: Term(_elu(x.value))),
    "silu": (1, lambda x: Term(x.value * _sigmoid(x.value))),
    "gelu": (1, lambda x: Term(_gelu(x.value))),
}


def _norm(terms: Sequence[Term]) -> Term:
    values, defined = [as_number(term).value for term in terms], g.all_of(*(term.defined for term in terms))
    if len(values) == 1:
        return Term(g.call("abs", values[0]), defined)
    return Term(g.call("sqrt", g.total((1, value**2) for value in values)), defined)


def _extreme_of(op: str, terms: Sequence[Term]) -> Term:
    if not terms:
        raise ModelError(f"{op} needs at least one number, and got none.")
    return Term(_extreme(op, *map(as_number, terms)).value, g.all_of(*(term.defined for term in terms)))


# The functions that take all the elements of an array to one term.
REDUCTIONS: dict[str, Callable[[Sequence[Term]], Term]] = {
    "sum": lambda terms: weighted_sum([1] * len(terms), terms),
    "norm": _norm,
    "min": partial(_extreme_of, "min"),
    "max": partial(_extreme_of, "max"),
    "all": conjunction,
    "any": disjunction,
}
