"""Elementary functions on lanes, as Taylor polynomials with known error. The C library's accuracy is no proof.

Write u = 2**-53. Horner's rule of degree n errs by at most (2n + 1) u times the sum of the terms' sizes, counting
the rounding of the coefficients, and far less when the terms shrink quickly, as the k-th passes through only
2k + 2 roundings. Each bound below, but that of erf, is under 40 u, and ERROR is 128 u.
"""

import math
from typing import Any

from safeagent.compiling.jit import inline
from safeagent.compiling.lanes import exponent, floor, larger, power_of_two, smaller, spread, sqrt

ERROR = 2.0**-46
ERF_ERROR = 16 * ERROR

_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_SIN = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))
_ATANH = tuple(1 / (2 * k + 1) for k in range(11, -1, -1))
_ERF = tuple(1 / math.prod(range(1, 2 * k + 2, 2)) for k in range(105, -1, -1))
_ERF_FLAT = 6.0  # Past this, erf is within u / 5 of its limit, and its second derivative within 30 u of zero.
_LOG2_HEAD, _LOG2_TAIL = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")


@inline
def _horner(coefficients: Any, x: Any) -> Any:
    total = spread(0.0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@inline
def exp(x: Any) -> Any:
    """exp(clip(x, -700, 700)), to a relative error of ERROR."""
    x = smaller(larger(x, -700.0), 700.0)
    k = floor(x * (1 / math.log(2)) + 0.5)
    # The head has 32 bits, so its product and the first difference are exact. |r| < 0.35, and r**14 / 14! < u / 20.
    return _horner(_EXP, (x - k * _LOG2_HEAD) - k * _LOG2_TAIL) * power_of_two(k)


@inline
def tanh(x: Any) -> Any:
    """To an absolute error of ERROR: a relative error in exp moves the result by at most half as much."""
    return 1.0 - 2.0 / (exp(2.0 * x) + 1.0)


@inline
def sin(x: Any) -> Any:
    """To an absolute error of ERROR * (1 + |x|), which also covers a few roundings of x itself."""
    k = floor(x * (1 / math.pi) + 0.5)
    # r errs by at most 4 u (1 + |x|). While ERROR |x| < 2, |r| < 1.64, and r**23 / 23! < u / 20.
    r = smaller(larger(x - k * math.pi, -2.0), 2.0)
    return (1.0 - 2.0 * (k - 2.0 * floor(0.5 * k))) * r * _horner(_SIN, r * r)


@inline
def log(x: Any) -> Any:
    """For x in [2**-1000, 2**1000], to an absolute error of ERROR * (1 + |log x|)."""
    k = exponent(x * math.sqrt(2))
    m = x * power_of_two(-k)
    s = (m - 1.0) / (m + 1.0)  # log m = 2 atanh s, with |s| < 0.172, and s**25 < u / 100.
    return k * math.log(2) + 2.0 * s * _horner(_ATANH, s * s)


@inline
def atan(x: Any) -> Any:
    """To an absolute error of ERROR."""
    t = smaller(larger(x, -1e100), 1e100)
    for _ in range(3):  # Each halves the angle with a relative error of 4 u. Then |t| < 0.2, and t**25 / 25 < u / 100.
        t = t / (1.0 + sqrt(1.0 + t * t))
    return 8.0 * t * _horner(_ATANH, -(t * t))


@inline
def asin(x: Any) -> Any:
    """For |x| <= 1, to an absolute error of ERROR."""
    return 2.0 * atan(x / (1.0 + sqrt((1.0 - x) * (1.0 + x))))


@inline
def erf(x: Any) -> Any:
    """To an absolute error of ERF_ERROR, as 2 / sqrt(pi) * x * exp(-x**2) * the sum of (2 x**2)**k / (2k + 1)!!.

    No term is negative, so relative errors add: 320 u for the sum, 128 u for exp and 36 u for its argument. The terms
    that are left out are less than u / 1000 of the sum.
    """
    x = smaller(larger(x, -_ERF_FLAT), _ERF_FLAT)
    return (2 / math.sqrt(math.pi)) * x * exp(-(x * x)) * _horner(_ERF, 2.0 * (x * x))


@inline
def erf_bend(x: Any) -> Any:
    """The second derivative of erf, to an absolute error of ERF_ERROR."""
    x = smaller(larger(x, -_ERF_FLAT), _ERF_FLAT)
    return (-4 / math.sqrt(math.pi)) * x * exp(-(x * x))
