"""Elementary functions without branches or calls, so that all lanes advance together.

They are for simulation: no proof, and none of the shield's error bounds, rests on them. sin, exp, log and tanh are
within 4 ulp, and cos within 5e-16 in absolute terms. Beyond 1e15, where doubles are too sparse to have a phase, sin
and cos give NaN or some number in [-1, 1].

Taking multiples of pi from an angle needs a fused multiply-add. On a processor without one, sin and cos are instead the
C library's, with its accuracy.
"""

import math
from collections.abc import Sequence

from safeagent.numeric.assembly import REAL, WHOLE, Operand, Value, has_fma

_ROUNDER = 1.5 * 2.0**52  # Adding this rounds to a whole number, and leaves that number in the lowest bits.
_PI_REST = 1.2246467991473532e-16  # pi - math.pi
_PI_LAST = -2.9947698097183397e-33  # pi - math.pi - _PI_REST
_LN2, _LN2_REST = 0.6931471803691238, 1.9082149292705877e-10  # The first has 21 spare bits: its multiples are exact.


def fused(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, with one rounding where the processor can."""
    return a.call("fmuladd", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. Even and odd powers form two chains, which the processor runs side by side."""
    chains = []
    for part in (coefficients[0::2], coefficients[1::2]):
        total = x.like(part[-1])
        for coefficient in part[-2::-1]:
            total = fused(total, x * x, coefficient)
        chains.append(total)
    return fused(chains[1], x, chains[0])


def _reduce(x: Value, unit: float, rest: float) -> tuple[Value, Value]:
    """r and n with x = r + n (unit + rest) and |r| <= unit / 2. n is in the lowest bits of an integer."""
    shifted = fused(x, 1 / unit, _ROUNDER)
    n = shifted - _ROUNDER
    return fused(n, -rest, fused(n, -unit, x)), shifted.cast("bitcast", WHOLE)


def _alternate(y: Value, half_turns: Value) -> Value:
    signed = y.at_most(1).at_least(-1).cast("bitcast", WHOLE) ^ (half_turns << 63)
    return signed.cast("bitcast", REAL)


def sin(x: Value) -> Value:
    if not has_fma():
        return x.call("sin")
    r, half_turns = _reduce(x, math.pi, _PI_REST)
    series = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)])
    # The last part of pi matters only where r is tiny, so the series need not wait for it.
    linear = fused(half_turns.cast("bitcast", REAL) - _ROUNDER, -_PI_LAST, r)
    return _alternate(fused(r * (r * r), series, linear), half_turns)


def cos(x: Value) -> Value:
    if not has_fma():
        return x.call("cos")
    r, half_turns = _reduce(x, math.pi, _PI_REST)
    series = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(1, 11)])
    return _alternate(fused(r * r, series, 1), half_turns)


def _exponential(x: Value) -> tuple[Value, Value]:
    """p and n with exp(x) = (1 + p) 2^n."""
    r, n = _reduce(x, _LN2, _LN2_REST)
    return fused(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, 14)]), r), n


def _power_of_two(n: Value) -> Value:
    return ((n + 1023) << 52).cast("bitcast", REAL)


def exp(x: Value) -> Value:
    p, n = _exponential(x.at_most(710).at_least(-746))
    half = n >> 1  # Two factors, so that the result can overflow or be subnormal.
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def tanh(x: Value) -> Value:
    p, n = _exponential(x.call("fabs").at_most(20) * 2)
    grown = fused(p, _power_of_two(n), _power_of_two(n) - 1)  # exp(2|x|) - 1, without cancellation.
    return (grown / (grown + 2)).call("copysign", x)


def log(x: Value) -> Value:
    tiny = x < 2.0**-1022
    bits = tiny.select(x * 2.0**54, x).cast("bitcast", WHOLE)
    exponent = (bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)) >> 52  # Rounds up from a mantissa of sqrt(2).
    m = (bits - ((exponent - 1023) << 52)).cast("bitcast", REAL)
    n = exponent.cast("sitofp", REAL) - tiny.select(x.like(1023 + 54), 1023)
    s = (m - 1) / (m + 1)
    near = fused(s * (s * s), _polynomial(s * s, [2 / (2 * k + 1) for k in range(1, 11)]), s * 2)
    value = (x < math.inf).select(fused(n, _LN2, fused(n, _LN2_REST, near)), x)
    return (x > 0).select(value, x.equals(0).select(x.like(-math.inf), math.nan))


def uniform(seed: Value) -> tuple[Value, Value]:
    """A draw from (0, 1), and the next seed. This is SplitMix64 (Steele, Lea and Flood 2014)."""
    z = seed = seed + 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    between_one_and_two = (((z ^ (z >> 31)) >> 12) | 0x3FF0000000000000).cast("bitcast", REAL)
    return between_one_and_two - (1 - 2.0**-53), seed


def normal(seed: Value) -> tuple[Value, Value]:
    """A standard normal draw, by Box and Muller's method, and the next seed."""
    radius, seed = uniform(seed)
    angle, seed = uniform(seed)
    return (log(radius) * -2).call("sqrt") * cos(angle * math.pi), seed


FUNCTIONS = {"sin": sin, "cos": cos, "exp": exp, "tanh": tanh, "log": log}
