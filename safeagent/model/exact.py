"""The value of an expression at one point: a rational where possible, else an Arb ball that contains it."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from flint import arb, fmpq

from safeagent.floating import arb_precision, ieee
from safeagent.model import graph as g
from safeagent.model.graph import Expr

_PRECISIONS = (128, 2048)
_EXACT_BITS = 100_000  # Longer rationals become balls, so that nested powers stay cheap.
_BALL_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "inv": lambda x: 1 / x,
    "sqrt": arb.sqrt,
    "exp": arb.exp,
    "log": arb.log,
    "sin": arb.sin,
    "cos": arb.cos,
    "tanh": arb.tanh,
    "atan": arb.atan,
    "asin": arb.asin,
    "abs": abs,
    "floor": arb.floor,
    "erf": arb.erf,
}


def ball(number: Any) -> Any:
    """A Fraction, a rational or a ball, as a ball."""
    return arb(fmpq(number.numerator, number.denominator)) if isinstance(number, Fraction) else arb(number)


def _compare(op: str, x: Any) -> bool | None:
    if x < 0 or (op == "le" and x <= 0):
        return True
    return False if x > 0 or (op == "lt" and x >= 0) else None


def _function(op: str, x: Any) -> Any:
    value = g.rational_value(op, Fraction(int(x.p), int(x.q))) if isinstance(x, fmpq) else None
    if value is not None:
        return fmpq(*value.as_integer_ratio())
    return _BALL_FUNCTIONS[op](arb(x))


def _power(x: Any, n: int) -> Any:
    """By repeated squaring. Arb's own power is NaN on a ball that holds zero."""
    half = x if n < 4 else _power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _visit(node: Expr, args: list[Any]) -> Any:
    args = [arb(x) if isinstance(x, fmpq) and x.height_bits() > _EXACT_BITS else x for x in args]
    match node.op:
        case "const":
            return fmpq(*node.data.as_integer_ratio())
        case "pi":
            return arb.pi()
        case "sum":
            offset, *weights = [fmpq(*w.as_integer_ratio()) for w in (node.data[0], *node.data[1])]
            return sum((w * x for w, x in zip(weights, args, strict=True)), offset)
        case "mul":
            return args[0] * args[1]
        case "pow":
            return args[0] ** node.data if isinstance(args[0], fmpq) else _power(args[0], node.data)
        case "min" | "max":
            a, b = args
            if a <= b or b <= a:
                return a if (a <= b) == (node.op == "min") else b
            return getattr(arb(a), node.op)(arb(b))
        case "ite":
            return arb(args[1]).union(arb(args[2])) if args[0] is None else args[1 if args[0] else 2]
        case "le" | "lt":
            return _compare(node.op, args[0])
        case "and" | "or":
            decisive = node.op == "or"
            return decisive if decisive in args else None if None in args else not decisive
    return _function(node.op, args[0])


def evaluate(node: Expr, point: Mapping[Expr, Fraction] | None = None, precision: int = _PRECISIONS[0]) -> Any:
    """A rational or a ball for a number; True, False or None (undecided) for a predicate."""
    values = {x: fmpq(*value.as_integer_ratio()) for x, value in (point or {}).items()}
    with arb_precision(precision):
        return g.fold([node], lambda n, args: values[n] if n.op == "var" else _visit(n, args))[0]


def holds_throughout(predicate: Expr, boxes: Mapping[Expr, tuple[float, float]]) -> bool:
    """Whether one evaluation on balls shows that `predicate` is true for all values in `boxes`."""
    with arb_precision(_PRECISIONS[0]):
        balls = {x: arb(low).union(arb(high)) for x, (low, high) in boxes.items()}
        return g.fold([predicate], lambda n, args: balls[n] if n.op == "var" else _visit(n, args))[0] is True


def holds(predicate: Expr, point: Mapping[Expr, Fraction] | None = None) -> bool | None:
    """Whether `predicate` is true at `point`. None if 2048 bits cannot tell."""
    for precision in _PRECISIONS:
        if (truth := evaluate(predicate, point, precision)) is not None:
            return bool(truth)
    return None


@ieee()
def float_below(number: Fraction) -> float:
    """The largest double that is at most `number`."""
    try:
        nearest = float(number)
    except OverflowError:
        nearest = math.nextafter(math.inf if number > 0 else -math.inf, 0)
    (a, b), (c, d) = nearest.as_integer_ratio(), number.as_integer_ratio()  # Quicker than a Fraction compares.
    return nearest if a * d <= c * b else math.nextafter(nearest, -math.inf)


@ieee()
def bounds(node: Expr, point: Mapping[Expr, Fraction] | None = None) -> tuple[float, float]:
    """Doubles below and above the value of `node`. They are infinite where it is undefined."""
    value = node.data if node.op == "const" else evaluate(node, point)
    if isinstance(value, fmpq):
        value = Fraction(int(value.p), int(value.q))
    if isinstance(value, Fraction):
        return float_below(value), -float_below(-value)
    if not value.is_finite():
        return -math.inf, math.inf
    with arb_precision(_PRECISIONS[0]):
        low, high = float(value.lower()), float(value.upper())
        return (
            low if arb(low) <= value else math.nextafter(low, -math.inf),
            high if arb(high) >= value else math.nextafter(high, math.inf),
        )


@ieee()
def nearest(node: Expr) -> float:
    """The double nearest to a constant expression."""
    if node.op == "const" and abs(node.data) < 2**1023:
        return float(node.data)
    with arb_precision(_PRECISIONS[0]):
        return float(arb(evaluate(node)))
