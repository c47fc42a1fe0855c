"""A sequential test that the noise has its stated distribution (Shafer 2021, "Testing by betting").

A bet on one noise multiplies its stake by a factor that depends on the bin of the draw, and whose expected value is at
most 1. Where several bins may be the true one, it gets the least of their factors. One unit is staked in all, spread
over the bets and over time, so that a late change is seen too. If the noise is as stated, the wealth is a
supermartingale, and the chance that it ever reaches 1 / p is at most p (Ville's inequality).
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from safeagent.check.risk.distributions import Bins
from safeagent.compiling.jit import lean_kernel

Array = np.ndarray

# What each bet expects of a draw's normal score, as (mean, deviation).
_SUSPICIONS = np.array([(0.3, 1), (-0.3, 1), (1, 1), (-1, 1), (3, 1), (-3, 1), (0, 1.25), (0, 1.7), (0, 3)])
_ROUNDING = 1 + 1e-9


def _factors(bins: Bins) -> Array:
    """(bins, bets): likelihood ratios, scaled so that the expected value of each is at most 1."""
    under, over = np.cumsum(bins.most) - bins.most / 2, np.cumsum(bins.most[::-1])[::-1] - bins.most / 2
    score = np.array([NormalDist().inv_cdf(share) for share in np.minimum(under, over).clip(1e-30, 0.5).tolist()])
    score = np.where(under < over, score, -score)[:, None]
    mean, deviation = _SUSPICIONS.T
    ratios = np.exp((score**2 - ((score - mean) / deviation) ** 2) / 2)
    return np.asarray(ratios / (bins.most @ ratios * _ROUNDING))


class Wealth(NamedTuple):
    """By episode."""

    bets: Array  # (episodes, noises, bets)
    rounds: Array  # How many have been played.


class _Odds(NamedTuple):
    """By noise, and then by bin. A noise with fewer bins than another leaves the rest of its row unused."""

    counts: Array
    low: Array
    high: Array
    factors: Array  # (noises, bins, bets)
    worst: Array  # (noises, bets): the bin with the least factor.


@lean_kernel
def _settle(odds: _Odds, wealth: Wealth, rows: Array, low: Array, high: Array, totals: Array) -> None:
    """The factors rise, fall, or fall and then rise with the bin, so the least is the nearest to the least of all."""
    noises, bets = odds.worst.shape
    for at in range(len(rows)):
        row = rows[at]
        wealth.rounds[row] += 1
        stake = 1 / (wealth.rounds[row] * (wealth.rounds[row] + 1.0) * noises * bets)
        for k in range(noises):
            first = 0
            while first + 1 < odds.counts[k] and odds.high[k, first] < low[at, k]:
                first += 1
            last = first
            while last + 1 < odds.counts[k] and not odds.low[k, last + 1] > high[at, k]:
                last += 1
            for bet in range(bets):
                factor = odds.factors[k, min(max(odds.worst[k, bet], first), last), bet]
                wealth.bets[row, k, bet] = (wealth.bets[row, k, bet] + stake) * factor
                totals[at] += wealth.bets[row, k, bet]


class Bets:
    def __init__(self, noises: Sequence[Bins]) -> None:
        counts = np.array([len(bins.low) for bins in noises], np.int64)
        low, high = (np.zeros((len(noises), counts.max(initial=1))) for _ in range(2))
        factors = np.full((*low.shape, len(_SUSPICIONS)), np.inf)
        for k, bins in enumerate(noises):
            low[k, : counts[k]], high[k, : counts[k]], factors[k, : counts[k]] = bins.low, bins.high, _factors(bins)
        self._odds = _Odds(counts, low, high, factors, factors.argmin(1))

    def unplayed(self, episodes: int) -> Wealth:
        return Wealth(np.zeros((episodes, *self._odds.worst.shape)), np.zeros(episodes, np.int64))

    def settle(self, wealth: Wealth, rows: Array, low: Array, high: Array) -> Array:
        """Play a round in these episodes, whose draws are between `low` and `high`. Returns the wealth of each."""
        totals = np.zeros(len(rows))
        _settle(self._odds, wealth, rows, low, high, totals)
        return totals
