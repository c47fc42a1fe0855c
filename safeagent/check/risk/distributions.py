"""Rigorous probabilities for each distribution of noise, in ball arithmetic."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from flint import arb

from safeagent.check.jobs import require
from safeagent.floating import arb_precision
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.noise import Finite, Triangular, TruncatedNormal

MAX_REACH = 20  # Deviations. The tails beyond are below 1e-88.
PRECISION = 400  # Bits: differences of the distribution function stay accurate that far out.
LEAST = 1e-100  # A bound on a probability is zero or at least this, so that no product of two underflows.


class Bins(NamedTuple):
    """Intervals of one noise that share no probability, with bounds on that of each."""

    low: np.ndarray
    high: np.ndarray
    least: np.ndarray
    most: np.ndarray
    tail: float  # At least the probability of a draw that is in none of them.


def above(ball: Any) -> float:
    """A double that is at least every number in a ball of probabilities."""
    require(ball.is_finite(), "a probability of the noise cannot be bounded. Rescale it")
    return 0.0 if ball <= 0 else max(math.nextafter(float(ball.upper()), math.inf), LEAST)


def below(ball: Any) -> float:
    return math.nextafter(float(ball.lower()), 0.0) if ball > 2 * LEAST else 0.0


def support(noise: Variable, reach: Fraction) -> tuple[Fraction, Fraction]:
    """An interval that holds every draw, but for normal ones beyond `reach` deviations."""
    if noise.deviation is not None:
        return -reach * noise.deviation, reach * noise.deviation
    low, high = (
        end.data if end is not None and end.op == "const" else Fraction(outer)
        for end, outer in zip((noise.low, noise.high), noise.box, strict=True)
    )
    if isinstance(noise, TruncatedNormal):
        return max(low, -reach * noise.scale), min(high, reach * noise.scale)
    return low, high


def is_continuous(noise: Variable) -> bool:
    """Whether each single value has probability zero."""
    return not isinstance(noise, Finite) and (
        noise.low is None or exact.holds(g.lt(noise.low, noise.high or 0)) is True
    )


def _normal_below(deviations: Any) -> Any:
    return (-deviations / arb(2).sqrt()).erfc() / 2


def _share_below(noise: Variable, value: Fraction) -> Any:
    """The distribution function of a continuous noise."""
    if noise.deviation is not None:
        return _normal_below(exact.ball(value / noise.deviation))
    assert noise.low is not None and noise.high is not None
    ends = [exact.evaluate(end - value, precision=PRECISION) for end in (noise.low, noise.high)]
    if ends[0] >= 0 or ends[1] <= 0:
        return arb(0 if ends[0] >= 0 else 1)
    before, after, z = -arb(ends[0]), arb(ends[1]), exact.ball(value)
    if isinstance(noise, TruncatedNormal):
        first, own, last = (_normal_below(x / exact.ball(noise.scale)) for x in (z - before, z, z + after))
        return (own - first) / (last - first)
    if isinstance(noise, Triangular):
        to_mode = exact.ball(noise.mode - value)
        if value <= noise.mode:
            return before * before / (before + after) / (before + to_mode)
        return 1 - after * after / (before + after) / (after - to_mode)
    return (before / (before + after)).max(0).min(1)


def _shortfall(noise: Variable, value: Fraction) -> Any:
    """The integral of the distribution function of a continuous noise, up to `value`."""

    def of_normal(z: Any, deviation: Fraction) -> Any:
        t = z / exact.ball(deviation)
        return z * _normal_below(t) + exact.ball(deviation) * (-t * t / 2).exp() / (2 * arb.pi()).sqrt()

    if noise.deviation is not None:
        return of_normal(exact.ball(value), noise.deviation)
    assert noise.low is not None and noise.high is not None
    low, high = (arb(exact.evaluate(end, precision=PRECISION)) for end in (noise.low, noise.high))
    z = exact.ball(value).max(low).min(high)
    before, after, beyond = z - low, high - z, (exact.ball(value) - high).max(0)
    if isinstance(noise, TruncatedNormal):
        first, last = (_normal_below(end / exact.ball(noise.scale)) for end in (low, high))
        return (of_normal(z, noise.scale) - of_normal(low, noise.scale) - before * first) / (last - first) + beyond
    if not isinstance(noise, Triangular):
        return before * before / (high - low) / 2 + beyond
    mode = exact.ball(noise.mode)
    if value < noise.mode:
        return arb(0) if before.is_zero() else before * before * before / (high - low) / (mode - low) / 3
    rest = arb(0) if noise.high is g.const(noise.mode) else after * after * after / (high - low) / (high - mode) / 3
    return z - (low + mode + high) / 3 + rest + beyond


def mean_between(noise: Variable, low: Fraction, high: Fraction) -> tuple[float, float]:
    """The mean of a continuous noise, given that it is between these, and a bound on how far that double is off."""
    with arb_precision(PRECISION):
        first, last = _share_below(noise, low), _share_below(noise, high)
        area = _shortfall(noise, high) - _shortfall(noise, low) - exact.ball(high - low) * first
        mean = exact.ball(high) - area / (last - first)
        return float(mean), above(abs(mean - float(mean)))


def _bins(ends: Sequence[tuple[Fraction, Fraction]], masses: Sequence[Any], tail: Any) -> Bins:
    low, high = np.array([(exact.float_below(a), -exact.float_below(-b)) for a, b in ends]).T
    return Bins(low, high, np.array([below(p) for p in masses]), np.array([above(p) for p in masses]), above(tail))


def between(noise: Variable, edges: Sequence[Fraction]) -> Bins:
    """The bins of a continuous noise between increasing edges."""
    with arb_precision(PRECISION):
        shares = [_share_below(noise, edge) for edge in edges]
        masses = [b - a for a, b in itertools.pairwise(shares)]
        return _bins(list(itertools.pairwise(edges)), masses, shares[0] + (1 - shares[-1]))


def bins_of(noise: Variable, count: int, reach: Fraction) -> Bins:
    """`count` bins of equal width, or one for each value of a noise that is not continuous."""
    low, high = support(noise, reach)
    if is_continuous(noise):
        return between(noise, [low + (high - low) * Fraction(k, count) for k in range(count + 1)])
    with arb_precision(PRECISION):
        if isinstance(noise, Finite):
            return _bins([(z, z) for z in noise.values], [exact.ball(p) for p in noise.probabilities], arb(0))
        return _bins([(low, high)], [arb(1)], arb(0))


class Moments(NamedTuple):
    """The mean is within `error` of `mean`, and E exp(t (z - E z)) <= exp(t**2 variance / 2) for every t."""

    mean: float
    error: float
    variance: float


def moments(noise: Variable) -> Moments:
    """A normal or uniform noise has its own variance, and truncation does not raise that of a normal one. For any
    bounded noise, Hoeffding's lemma gives the square of half its width."""
    if noise.low is None or noise.high is None:
        assert noise.deviation is not None
        return Moments(0.0, 0.0, -exact.float_below(-(noise.deviation**2)))
    with arb_precision(PRECISION):
        low, high = (arb(exact.evaluate(end, precision=PRECISION)) for end in (noise.low, noise.high))
        variance = (high - low) * (high - low) / 4
        if isinstance(noise, Finite):
            mean = exact.ball(sum(z * p for z, p in zip(noise.values, noise.probabilities, strict=True)))
        elif isinstance(noise, Triangular):
            mean = (low + exact.ball(noise.mode) + high) / 3
        elif isinstance(noise, TruncatedNormal):
            scale = exact.ball(noise.scale)
            a, b = low / scale, high / scale
            fall = ((-a * a / 2).exp() - (-b * b / 2).exp()) / (2 * arb.pi()).sqrt()
            mean, variance = scale * fall / (_normal_below(b) - _normal_below(a)), variance.min(scale * scale)
        else:
            mean, variance = (low + high) / 2, variance / 3
        return Moments(float(mean), above(abs(mean - float(mean))), above(variance))


def power_mean(noise: Variable, power: int) -> Fraction:
    """E z**power, exactly."""
    if noise.deviation is not None:
        return Fraction(0) if power % 2 else noise.deviation**power * math.prod(range(1, power, 2))
    if isinstance(noise, Finite):
        return sum((p * z**power for z, p in zip(noise.values, noise.probabilities, strict=True)), Fraction(0))
    rational = all(end is not None and end.op == "const" for end in (noise.low, noise.high))
    require(rational and not isinstance(noise, TruncatedNormal), f"the moments of {noise.name} are not rational")
    # Either is a weighted mean of its corners, with weights that are uniform on a simplex.
    low, high = support(noise, Fraction(MAX_REACH))
    corners = (low, noise.mode, high) if isinstance(noise, Triangular) else (low, high)
    products = [math.prod(chosen) for chosen in itertools.combinations_with_replacement(corners, power)]
    return Fraction(sum(products), len(products))
