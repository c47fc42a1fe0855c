"""What each gate does on a case, to second order, with a bound on the rest. On LANES cases at once.

The `Model` of a gate f with operands x, y and z says that at each point of the case

    |f - offset - gain_x x - gain_y y - gain_z z - bend (x - centre of x) (w - centre of w)| <= slack

where w is y in a product, and otherwise x. A slack that is infinite or NaN says nothing. The functions here take the
centre of each operand, and a `width` that bounds its distance from that.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.intervals import EPS, INF, TINY, Curve, curve, domain, down, middle_of, up
from safeagent.check.steps.tape import Op
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import larger, smaller, spread, sqrt, where

_INTERPOLATION = 0.065  # Above the maximum of |t**3 - t| / 3! on [-1, 1], which is 0.06415...
_NARROWEST = 2.0**-20  # Of the nodes of an interpolation, relative to where they are. Nearer ones differ by noise.


class Model(NamedTuple):
    offset: Any
    gain_x: Any
    gain_y: Any
    gain_z: Any
    bend: Any
    slack: Any


@inline
def _line(offset: Any, gain: Any, slack: Any) -> Model:
    zero = spread(0.0)
    return Model(offset, gain, zero, zero, zero, slack)


@inline
def product(x: Any, y: Any) -> Model:
    """Around the centres x and y this is an identity, but for the rounding of the offset."""
    return Model(-(x * y), y, x, spread(0.0), spread(1.0), EPS * abs(x * y))


@inline
def step(low: Any, high: Any, side: Any) -> Model:
    holds, fails = (high < 0.0) | (side < 0.0), (low > 0.0) | (side > 0.0)
    return _line(where(holds, 1.0, where(fails, 0.0, 0.5)), spread(0.0), where(holds | fails, 0.0, 0.5))


@subroutine
def kink(left: float, right: float, low: Any, high: Any, side: Any) -> Model:
    """The gain is the chord's. What is left is linear on each side of zero, so it is extreme at 0 or at an end."""
    rounding = EPS * (abs(left) + abs(right)) * (abs(low) + abs(high))
    low, high = where(side > 0.0, 0.0, smaller(low, 0.0)), where(side < 0.0, 0.0, larger(high, 0.0))
    gain = left + (right - left) * where(low < 0.0, high / (high - low), 1.0)
    at_low, at_high = (left - gain) * low, (right - gain) * high
    offset, slack = middle_of(smaller(smaller(at_low, at_high), 0.0), larger(larger(at_low, at_high), 0.0))
    return _line(offset, gain, slack + rounding)


@inline
def change(left: float, right: float, moved: Model, y_size: Any) -> Model:
    """k(x + y) - z, from the model of the `moved` kink; or else as y times a slope between the two, since z is k(x)."""
    slack = (0.5 * abs(right - left) + EPS * (abs(left) + abs(right))) * y_size
    small = slack < moved.slack
    return Model(
        where(small, 0.0, moved.offset),
        where(small, 0.0, moved.gain_x),
        where(small, 0.5 * (left + right), moved.gain_x),
        where(small, 0.0, -1.0),
        spread(0.0),
        where(small, slack, moved.slack),
    )


@inline
def _third_derivative(op: int, a: Any, b: Any, f: Curve) -> Any:
    """Its greatest size on [a, b], to within a few roundings and an underflow."""
    most = larger(-f.low, f.high)
    if op == Op.SIN or op == Op.COS:
        return spread(1.0)
    if op == Op.TANH:  # It is 2 (1 - s)(3 s - 1) at s = tanh**2, which has its one extreme at s = 2/3.
        least = larger(larger(f.low, -f.high), 0.0)
        s, t = least * least, most * most
        ends = 2.0 * larger(abs((1.0 - s) * (3.0 * s - 1.0)), abs((1.0 - t) * (3.0 * t - 1.0)))
        return larger(where((s < 0.67) & (t > 0.66), 0.67, 0.0), ends) + 4 * EPS
    if op == Op.EXP:
        return f.high
    if op == Op.INV:
        return 6.0 * (most * most) * (most * most)
    if op == Op.SQRT:
        return 0.375 / a / a / sqrt(a)
    if op == Op.LOG:
        return 2.0 / a / a / a
    if op == Op.ATAN:
        return spread(2.0)
    if op == Op.ASIN:  # (1 + 2 x**2) / (1 - x**2)**2.5
        room = (1.0 - larger(-a, b)) * (1.0 + larger(-a, b))
        return 3.0 / room / room / sqrt(room)
    if op == Op.ERF:  # 4 / sqrt(pi) (2 x**2 - 1) exp(-x**2)
        return spread(2.26)
    if op == Op.FLOOR:
        return spread(INF)
    raise NotImplementedError("the checker has no third derivative for this operation")


@subroutine
def function(op: int, c: Any, width: Any) -> Model:
    """The parabola through f at both ends and the centre c, or the range of f if that is the narrower.

    Errors in the three values move the parabola by less than twice the greatest, since its nodes are nearly evenly
    spaced. It needs f to be defined throughout. The range holds for a root or an arcsine whose argument is clipped to
    its domain, which is as good a value as any where it has none. At a pole the range is infinite.
    """
    width = larger(_NARROWEST * (abs(c) + _NARROWEST), width)
    a, b = down(c - width), up(c + width)
    least, most = domain(op, a, b)
    defined = (least == a) & (most == b) & (b - a < INF)
    ends, centre = curve(op, 0, least, most), curve(op, 0, c, c)
    before, after = (centre.at_a - ends.at_a) / (c - a), (ends.at_b - centre.at_a) / (b - c)
    bend = (after - before) / (b - a)
    gain, reach = before + bend * (c - a), larger(c - a, b - c)
    slack = _INTERPOLATION * (_third_derivative(op, a, b, ends) + TINY) * reach * reach * reach
    slack += 2.0 * (ends.error + centre.error)
    slack += 4 * EPS * (abs(ends.at_a) + abs(centre.at_a) + abs(ends.at_b) + abs(gain * c))
    middle, radius = middle_of(ends.low, ends.high)
    curved, zero = defined & (slack + 0.5 * abs(bend) * reach * reach < radius), spread(0.0)
    return Model(
        where(curved, centre.at_a - gain * c, middle),
        where(curved, gain, 0.0),
        zero,
        zero,
        where(curved, bend, 0.0),
        where(curved, slack, radius),
    )
