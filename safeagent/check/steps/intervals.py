"""Outward rounding, and what each primitive function does on an interval. All of it takes numbers or lanes.

Everything assumes IEEE 754's default mode. A new primitive needs one function here, and its line in `curve`.
"""

import math
from typing import Any, NamedTuple

from safeagent.check.steps import elementary
from safeagent.check.steps.elementary import ERF_ERROR, ERROR, EXP_LIMIT, LOG_LIMIT
from safeagent.check.steps.tape import Op
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import filled, floor, larger, smaller, sqrt, where

EPS = 2.0**-50  # Eight roundings.
TINY = 2.0**-510  # Covers any underflow. Bounds are zero or at least this large, so their products cannot underflow.
HUGE = 1e300  # Whatever overflows is at least this large.
INF = math.inf


@inline
def down(x: Any) -> Any:
    """At most any number that a few roundings, without underflow, turned into `x`. NaN and +inf give -inf."""
    return larger(x - EPS * abs(x), -INF)


@inline
def up(x: Any) -> Any:
    """At least any number that a few roundings, without underflow, turned into `x`. NaN and -inf give +inf."""
    return smaller(x + EPS * abs(x), INF)


@inline
def middle_of(low: Any, high: Any) -> Any:
    """The middle of an interval, and a radius that covers it: 0 and inf if it is unbounded."""
    middle = where(abs(high - low) < INF, 0.5 * low + 0.5 * high, 0.0)
    return middle, up(larger(high - middle, middle - low))


@inline
def widened(low: Any, high: Any) -> Any:
    """The interval with no end that is NaN, a negative zero, infinite on the wrong side, or nearer to 0 than TINY."""
    low = where(abs(low) < TINY, where(low < 0.0, -TINY, 0.0), where(low < INF, low, -INF))
    high = where(abs(high) < TINY, where(high > 0.0, TINY, 0.0), where(high > -INF, high, INF))
    return low, high


@inline
def _times(a: Any, b: Any) -> Any:
    product = a * b
    return where(product == product, product, 0.0)  # 0 * inf, whose factors stand for real numbers.


@inline
def product(a_low: Any, a_high: Any, b_low: Any, b_high: Any) -> Any:
    """Bounds on a * b, for intervals that are `widened`."""
    p, q, r, s = _times(a_low, b_low), _times(a_low, b_high), _times(a_high, b_low), _times(a_high, b_high)
    return down(smaller(smaller(p, q), smaller(r, s))), up(larger(larger(p, q), larger(r, s)))


class Curve(NamedTuple):
    """A function f on [a, b]. `low` and `high` always hold. The rest says nothing if any of it is not finite."""

    low: Any
    high: Any
    at_a: Any  # f(a) and f(b), each to within `error`.
    at_b: Any
    error: Any
    over: Any  # How far f may lie above its chord,
    under: Any  # and below it.


@inline
def _off_chord(a: Any, b: Any, bend: Any) -> Any:
    """f differs from its chord by -f''/2 (x - a)(b - x), which is at most `bend` (b - a)**2 / 8 if -f'' <= bend."""
    return (larger(0.0, bend) * (1 + 2 * EPS) + TINY) * (b - a) * (b - a) / 8 + where(b > a, TINY, 0.0)


@inline
def _below(y: Any, relative: float) -> Any:
    """A lower bound on a value that was computed as `y` with this relative error, and may have overflowed."""
    y = smaller(y, HUGE)
    return y - (relative + EPS) * abs(y)


@inline
def _above(y: Any, relative: float) -> Any:
    return -_below(-y, relative)


@inline
def _error(at_a: Any, at_b: Any, relative: float) -> Any:
    return 2 * relative * larger(abs(at_a), abs(at_b)) + TINY


@inline
def _odd_increasing(a: Any, b: Any, at_a: Any, at_b: Any, relative: float) -> Any:
    """The range of an increasing function that has the sign of its argument."""
    low, high = _below(at_a, relative) - TINY, _above(at_b, relative) + TINY
    return where(a < 0.0, low, larger(low, 0.0)), where(b > 0.0, high, smaller(high, 0.0))


@inline
def _raised(x: Any, n: int) -> Any:
    """x**n by repeated squaring, to a relative error of n roundings unless it underflows."""
    result = filled(x, 1.0)
    while n:
        if n & 1:
            result = result * x
        x, n = x * x, n >> 1
    return result


@inline
def _power(a: Any, b: Any, n: int) -> Curve:
    at_a, at_b, relative = _raised(a, n), _raised(b, n), EPS * n
    if n & 1:
        low, high = _odd_increasing(a, b, at_a, at_b, relative)
    else:
        low = where((a < 0.0) & (b > 0.0), 0.0, larger(_below(smaller(at_a, at_b), relative) - TINY, 0.0))
        high = _above(larger(at_a, at_b), relative) + where((a == 0.0) & (b == 0.0), 0.0, TINY)
    factor = n * (n - 1) * (1 + relative)  # f'' is monotone, or for an even n convex and not negative.
    bend_a, bend_b = factor * _raised(a, n - 2), factor * _raised(b, n - 2)
    over, under = _off_chord(a, b, -smaller(bend_a, bend_b)), _off_chord(a, b, larger(bend_a, bend_b))
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, relative), over, under)


@inline
def _inverse(a: Any, b: Any) -> Curve:
    """On one side of the pole it runs from 1/b up to 1/a, with that side's sign. Toward the pole it has no bound."""
    at_a, at_b = 1.0 / a, 1.0 / b
    low, high = _odd_increasing(where(b < 0.0, -1.0, 1.0), where(a < 0.0, -1.0, 1.0), at_b, at_a, EPS)
    low, high = where((a < 0.0) & (b >= 0.0), -INF, low), where((a <= 0.0) & (b > 0.0), INF, high)
    over = _off_chord(a, b, where(a > 0.0, 0.0, where(b < 0.0, -2.0 * low * low * low, INF)))  # f'' = 2 f**3.
    under = _off_chord(a, b, where(b < 0.0, 0.0, where(a > 0.0, 2.0 * high * high * high, INF)))
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, EPS), over, under)


@inline
def _sqrt(a: Any, b: Any) -> Curve:
    """-f'' = x**-1.5 / 4 is positive, and greatest at a."""
    at_a, at_b = sqrt(a), sqrt(b)
    low, high = _odd_increasing(a, b, at_a, at_b, EPS)
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, EPS), _off_chord(a, b, 0.25 / a / low), filled(a, 0.0))


@inline
def _exp(a: Any, b: Any) -> Curve:
    """f'' = f. Below -EXP_LIMIT, both the true value and the computed one are under TINY."""
    at_a, at_b = elementary.exp(a), where(b > EXP_LIMIT, INF, elementary.exp(b))
    low, high = larger(_below(at_a, ERROR) - TINY, 0.0), _above(at_b, ERROR)
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, ERROR), filled(a, 0.0), _off_chord(a, b, high))


@inline
def _log(a: Any, b: Any) -> Curve:
    """-f'' = 1 / x**2 is positive, and greatest at a."""
    at_a, at_b = where(a < 1 / LOG_LIMIT, -INF, elementary.log(a)), where(b > LOG_LIMIT, INF, elementary.log(b))
    over = _off_chord(a, b, 1.0 / a / a)
    return Curve(_below(at_a, ERROR), _above(at_b, ERROR), at_a, at_b, _error(at_a, at_b, ERROR), over, filled(a, 0.0))


@inline
def _sine(a: Any, b: Any, shift: float) -> Curve:
    """sin(x + shift). Between its ends it has an extreme only at a quarter or three quarters of a turn."""
    first, last = a + shift, b + shift
    at_a, at_b = elementary.sin(first), elementary.sin(last)
    error = ERROR * (larger(abs(first), abs(last)) + shift) + TINY  # The spare part of ERROR covers the shift.
    # In turns, rounded outward. It reaches -1 if [first, last] + 1/4 holds a whole number, and 1 if that less 1/2 does.
    first, last = first * (0.5 / math.pi), last * (0.5 / math.pi)
    first, last = first - EPS * (1.0 + abs(first)), last + EPS * (1.0 + abs(last))
    low = where(floor(last + 0.25) < first + 0.25, larger(down(smaller(at_a, at_b) - error), -1.0), -1.0)
    high = where(floor(last - 0.25) < first - 0.25, smaller(up(larger(at_a, at_b) + error), 1.0), 1.0)
    if shift == 0.0:  # It has the sign of its argument for half a turn.
        low = where((a >= 0.0) & (b <= 3.0), larger(low, 0.0), low)
        high = where((b <= 0.0) & (a >= -3.0), smaller(high, 0.0), high)
    return Curve(low, high, at_a, at_b, error, _off_chord(a, b, high), _off_chord(a, b, -low))  # f'' = -f.


@inline
def _tanh(a: Any, b: Any) -> Curve:
    """f'' = 2 (y**3 - y) at y = tanh x. Its extremes are +-0.76980..., at y = -+0.57735..."""
    at_a, at_b = elementary.tanh(a), elementary.tanh(b)
    low, high = _odd_increasing(a, b, at_a, at_b, ERROR)
    low, high = larger(low, -1.0), smaller(high, 1.0)
    bend_a, bend_b = 2.0 * (low * low - 1.0) * low, 2.0 * (high * high - 1.0) * high
    concave = where((low < 0.5774) & (high > 0.5773), 0.77, 2 * EPS - smaller(bend_a, bend_b))
    convex = where((low < -0.5773) & (high > -0.5774), 0.77, 2 * EPS + larger(bend_a, bend_b))
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, ERROR), _off_chord(a, b, concave), _off_chord(a, b, convex))


@inline
def _atan(a: Any, b: Any) -> Curve:
    """f'' has the sign of -x, and is below 0.65 in size."""
    at_a, at_b = elementary.atan(a), elementary.atan(b)
    low, high = _odd_increasing(a, b, at_a, at_b, ERROR)
    low, high = larger(low, -math.pi / 2 - EPS), smaller(high, math.pi / 2 + EPS)
    over, under = _off_chord(a, b, where(b > 0.0, 0.65, 0.0)), _off_chord(a, b, where(a < 0.0, 0.65, 0.0))
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, ERROR), over, under)


@inline
def _asin(a: Any, b: Any) -> Curve:
    """f'' = x / (1 - x**2)**1.5, which increases."""
    at_a, at_b = elementary.asin(a), elementary.asin(b)
    low, high = _odd_increasing(a, b, at_a, at_b, ERROR)
    bend_a, bend_b = a / _raised(sqrt((1.0 - a) * (1.0 + a)), 3), b / _raised(sqrt((1.0 - b) * (1.0 + b)), 3)
    return Curve(low, high, at_a, at_b, _error(at_a, at_b, ERROR), _off_chord(a, b, -bend_a), _off_chord(a, b, bend_b))


@inline
def _erf(a: Any, b: Any) -> Curve:
    """f'' = -4 / sqrt(pi) x exp(-x**2) is below 0.97 in size, and its size falls beyond |x| = 0.7072."""
    at_a, at_b = elementary.erf(a), elementary.erf(b)
    low, high = _odd_increasing(a, b, at_a, at_b, ERF_ERROR)
    nearest = smaller(larger(a, -b), 6.0)  # The least |x|, if the interval does not hold zero.
    bend = where(nearest > 0.71, 2.26 * nearest * elementary.exp(-(nearest * nearest)), 0.97)
    bend = smaller(2.26 * larger(-a, b), bend)
    over, under = _off_chord(a, b, where(b > 0.0, bend, 0.0)), _off_chord(a, b, where(a < 0.0, bend, 0.0))
    return Curve(larger(low, -1.0), smaller(high, 1.0), at_a, at_b, _error(at_a, at_b, ERF_ERROR), over, under)


@inline
def _abs(a: Any, b: Any) -> Curve:
    """Across zero, it lies furthest below its chord at zero."""
    across, zero = (a < 0.0) & (b > 0.0), filled(a, 0.0)
    under = where(across, up(2.0 * b * (a / (a - b))) + TINY * (1.0 + b), 0.0)
    return Curve(where(across, 0.0, smaller(abs(a), abs(b))), larger(abs(a), abs(b)), abs(a), abs(b), zero, zero, under)


@inline
def _floor(a: Any, b: Any) -> Curve:
    """Only its range is given."""
    return Curve(floor(a), floor(b), floor(a), floor(b), filled(a, 0.0), filled(a, INF), filled(a, INF))


@inline
def domain(op: int, low: Any, high: Any) -> Any:
    """The part of an interval on which a primitive may be defined: the nearest point of that, if there is none.

    Adding zero turns -0.0 into 0.0. Dividing by it would put a pole on the wrong side.
    """
    least = 0.0 if op == Op.SQRT or op == Op.LOG else -1.0 if op == Op.ASIN else -INF
    most = 1.0 if op == Op.ASIN else INF
    return elementary.clipped(low, least, most) + 0.0, elementary.clipped(high, least, most) + 0.0


@subroutine
def curve(op: int, n: int, a: Any, b: Any) -> Curve:
    """The primitive `op` on [a, b], which `domain` gave. A power has the exponent n."""
    if op == Op.POW:
        return _power(a, b, n)
    if op == Op.SIN or op == Op.COS:
        return _sine(a, b, 0.0 if op == Op.SIN else math.pi / 2)
    if op == Op.TANH:
        return _tanh(a, b)
    if op == Op.INV:
        return _inverse(a, b)
    if op == Op.SQRT:
        return _sqrt(a, b)
    if op == Op.EXP:
        return _exp(a, b)
    if op == Op.LOG:
        return _log(a, b)
    if op == Op.ATAN:
        return _atan(a, b)
    if op == Op.ASIN:
        return _asin(a, b)
    if op == Op.ERF:
        return _erf(a, b)
    if op == Op.ABS:
        return _abs(a, b)
    if op == Op.FLOOR:
        return _floor(a, b)
    raise NotImplementedError("the checker has no bounds for this operation")
