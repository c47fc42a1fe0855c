"""Numbers and the functions of the format. A number is an exact rational, or else a ball that contains it."""

from contextlib import contextmanager
from fractions import Fraction

from flint import arb, ctx, fmpq

BITS = 400  # Enough for a difference quotient of a difference quotient.
LONGEST_RATIONAL = 4000  # Bits. A longer one becomes a ball.
ZERO, ONE = fmpq(0), fmpq(1)


class Undefined(Exception):
    """The expression has no value here."""


class Undecided(Exception):
    """The interpreter cannot tell: a ball straddles a comparison, or the manual leaves the case open."""


@contextmanager
def precise():
    """The context in which to interpret. At a lower precision the answers are as right, and more are undecided."""
    with ctx.workprec(BITS):
        yield


def exact(value):
    """The very value of an integer, a Fraction or a double."""
    ratio = Fraction(value)
    return fmpq(ratio.numerator, ratio.denominator)


def ball(middle, radius):
    return arb(middle) + arb(0, radius)


def radius(x):
    return float(x.rad()) if type(x) is arb else 0.0


def shortened(x):
    return arb(x) if type(x) is fmpq and x.height_bits() > LONGEST_RATIONAL else x


def sign(x):
    if x > 0:
        return 1
    if x < 0:
        return -1
    if x == 0:
        return 0
    raise Undecided


def floor(x):
    whole = x.floor() if type(x) is fmpq else x.floor().unique_fmpz()
    if whole is None:
        raise Undecided
    return fmpq(whole)


def is_whole(x):
    return sign(x - floor(x)) == 0


def larger(a, b):
    return a if a >= b else b if b >= a else arb(a).max(arb(b))


def smaller(a, b):
    return -larger(-a, -b)


def clip(x, low, high):
    return smaller(larger(x, low), high)


def divide(a, b):
    if sign(b) == 0:
        raise Undefined
    return a / b


def sqrt(x):
    if sign(x) < 0:
        raise Undefined
    if type(x) is fmpq and x.p.is_square() and x.q.is_square():
        return fmpq(x.p.isqrt(), x.q.isqrt())
    return arb(x).sqrt()


def power(base, exponent):
    if type(exponent) is fmpq and exponent.q == 1:
        product = ONE
        for _ in range(abs(int(exponent))):
            product = product * base
        return shortened(product if exponent >= 0 else divide(ONE, product))
    if sign(base) < 0 or (sign(base) == 0 and sign(exponent) <= 0):
        raise Undefined
    return ZERO if sign(base) == 0 else (arb(base).log() * exponent).exp()


def atan2(y, x):
    if sign(x) > 0:
        return arb(y / x).atan()
    if sign(y) == 0 and sign(x) == 0:
        raise Undefined
    return arb.atan2(arb(y), arb(x))


def _of_arb(name, inside=lambda x: True):
    def function(x):
        if not inside(x):
            raise Undefined
        return getattr(arb(x), name)()

    return function


# Each of these is continuous wherever it is defined. Those that jump are in `expressions`, which records their side.
CONTINUOUS = {
    **{name: _of_arb(name) for name in ("exp", "sin", "cos", "tanh", "atan", "sinh", "cosh", "asinh", "erf")},
    "abs": abs,
    "clip": clip,
    "sqrt": sqrt,
    "log": _of_arb("log", lambda x: sign(x) > 0),
    "asin": _of_arb("asin", lambda x: sign(1 - abs(x)) >= 0),
    "acos": _of_arb("acos", lambda x: sign(1 - abs(x)) >= 0),
    "acosh": _of_arb("acosh", lambda x: sign(x - 1) >= 0),
    "atanh": _of_arb("atanh", lambda x: sign(1 - abs(x)) > 0),
    "tan": lambda x: divide(arb(x).sin(), arb(x).cos()),
    "cbrt": lambda x: sign(x) * arb(abs(x)).root(3),
    "relu": lambda x: larger(x, ZERO),
    "sigmoid": lambda x: 1 / (1 + arb(-x).exp()),
    "softplus": lambda x: (1 + arb(x).exp()).log(),
    "elu": lambda x: larger(x, ZERO) + arb(smaller(x, ZERO)).exp() - 1,
    "silu": lambda x: x / (1 + arb(-x).exp()),
    "gelu": lambda x: x * (1 + (x / arb(2).sqrt()).erf()) / 2,
}
