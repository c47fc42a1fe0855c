"""Elementary functions at a point, as Taylor polynomials with a stated error. The C library's accuracy is no proof.

Each takes a number or lanes. Write u = 2**-53 for one rounding. In Horner's rule the term of degree k passes through
2k + 2 roundings, its coefficient's among them, so a series whose terms shrink quickly errs by a few u in all. Every
bound derived below is under 40 u, and ERROR is 64 u. A result may also underflow, which `intervals` allows for.
"""

import math
from typing import Any

from safeagent.compiling.jit import inline
from safeagent.compiling.lanes import exponent, filled, floor, larger, power_of_two, smaller, some, sqrt, where

ERROR = 2.0**-47
ERF_ERROR = 2.0**-44
EXP_LIMIT = 700.0
LOG_LIMIT = 2.0**1000

# Coefficients, from the highest degree down.
_EXPM1_OVER_X = tuple(1 / math.factorial(k + 1) for k in range(13, -1, -1))
_SIN_OVER_X = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))  # In x**2.
_ATANH_OVER_X = tuple(1 / (2 * k + 1) for k in range(11, -1, -1))  # In x**2. In -x**2 it is atan(x) / x.
# log 2 = head + tail to within 2**-85. The head has 32 bits, so its products with whole numbers below 2**21 are exact.
_LOG2_HEAD, _LOG2_TAIL = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")


@inline
def clipped(x: Any, low: float, high: float) -> Any:
    return smaller(larger(x, low), high)


@inline
def _horner(coefficients: Any, x: Any) -> Any:
    total = filled(x, 0.0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@inline
def _exp_parts(x: Any) -> Any:
    """(s, p) with exp x = s (1 + p), where s is a power of two. p errs by 8 u of itself, plus u / 2 if s != 1.

    Write x = k log 2 + r. Then |r| < 0.35, and the series of expm1(r) / r is cut where its terms are below u / 100.
    """
    k = floor(x * (1 / math.log(2)) + 0.5)
    r = (x - k * _LOG2_HEAD) - k * _LOG2_TAIL
    return power_of_two(k), r * _horner(_EXPM1_OVER_X, r)


@inline
def exp(x: Any) -> Any:
    """exp of x clipped to +-EXP_LIMIT, to a relative error of ERROR."""
    scale, rest = _exp_parts(clipped(x, -EXP_LIMIT, EXP_LIMIT))
    return scale * (1.0 + rest)


@inline
def tanh(x: Any) -> Any:
    """To a relative error of ERROR, as t / (t + 2) with t = expm1(2 |x|). Beyond 20 it is 1 to within u / 10."""
    scale, rest = _exp_parts(2.0 * smaller(abs(x), 20.0))
    t = scale * rest + (scale - 1.0)  # Unless the scale is 1, t > 0.41 and this cancels less than two bits.
    size = t / (t + 2.0)
    return where(x < 0.0, -size, size)


@inline
def sin(x: Any) -> Any:
    """To an absolute error of ERROR * |x|.

    Write x = k pi + r. The computed r errs by at most 3 u |x|, and while ERROR |x| < 2 it is below 1.75 in size,
    where the series errs by 12 u |r|. Beyond that, any value in [-1, 1] will do.
    """
    k = floor(x * (1 / math.pi) + 0.5)
    r = clipped(x - k * math.pi, -2.0, 2.0)
    sign = 1.0 - 2.0 * (k - 2.0 * floor(0.5 * k))
    return clipped(sign * r * _horner(_SIN_OVER_X, r * r), -1.0, 1.0)


@inline
def log(x: Any) -> Any:
    """log of x clipped to [1 / LOG_LIMIT, LOG_LIMIT], to a relative error of ERROR.

    Write x = 2**k m with m in [0.70, 1.42]. Then log m = 2 atanh(s), with |s| < 0.172. Unless k = 0, the result is
    over 0.34 in size, and the last sum cancels less than two bits.
    """
    x = clipped(x, 1 / LOG_LIMIT, LOG_LIMIT)
    k = exponent(x * math.sqrt(2))
    m = x * power_of_two(-k)
    s = (m - 1.0) / (m + 1.0)
    return k * math.log(2) + 2.0 * s * _horner(_ATANH_OVER_X, s * s)


@inline
def atan(x: Any) -> Any:
    """To a relative error of ERROR. Each halving of the angle errs by 4 u, and after three |t| < 0.2."""
    t = clipped(x, -1e100, 1e100)
    for _ in range(3):
        t = t / (1.0 + sqrt(1.0 + t * t))
    return 8.0 * t * _horner(_ATANH_OVER_X, -(t * t))


@inline
def asin(x: Any) -> Any:
    """For |x| <= 1, to a relative error of ERROR."""
    return 2.0 * atan(x / (1.0 + sqrt((1.0 - x) * (1.0 + x))))


@inline
def erf(x: Any) -> Any:
    """To a relative error of ERF_ERROR, by erf x = 2 / sqrt(pi) exp(-x**2) * sum of x (2 x**2)**n / (2n + 1)!!.

    Beyond 6 it is 1 to within u / 5. The terms have one sign, and weigh most near n = x**2 <= 36, by when each has
    passed through 3 n roundings. With under 110 additions, and 100 u for the exponential, that is below 400 u. When a
    term is under u / 100 of the sum, each later one is less than half of the one before.
    """
    x = clipped(x, -6.0, 6.0)
    term, total, n = x, x, 0
    while some(abs(term) > 2.0**-60 * abs(total)):
        n += 1
        term = term * (2.0 * x * x) / (2 * n + 1)
        total = total + term
    return 2.0 / math.sqrt(math.pi) * exp(-(x * x)) * total
