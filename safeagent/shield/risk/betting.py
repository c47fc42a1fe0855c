"""A sequential test that the noise has its stated distribution (Shafer 2021, "Testing by betting").

A bet on one noise multiplies its stake by a factor that depends on the bin of the draw, and whose expected value is at
most 1. Where several bins may be the true one, it gets the least of their factors. One unit is staked in all, spread
over the bets and over time, so that a late change is seen too. If the noise is as stated, the wealth is a
supermartingale, and the chance that it ever reaches 1 / p is at most p (Ville's inequality).
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from safeagent.check.risk.distributions import Bins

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


class Bets:
    def __init__(self, noises: Sequence[Bins]) -> None:
        self._factors = [_factors(bins) for bins in noises]
        self.shape = (len(noises), len(_SUSPICIONS))

    def settle(self, wealth: Array, played: Array, first: Array, last: Array) -> Array:
        """The wealth, as (episodes, noises, bets), after one more round. `played` counts the rounds before it.

        The ratios rise, fall, or fall and then rise with the bin, so the least is the nearest to the lowest of all.
        """
        stake = 1 / ((played + 1.0) * (played + 2.0) * max(1, self.shape[0] * self.shape[1]))
        wealth = wealth + stake[:, None, None]
        for k, factors in enumerate(self._factors):
            lowest = factors.argmin(0).clip(first[:, k, None], last[:, k, None])
            wealth[:, k] *= factors[lowest, np.arange(factors.shape[1])]
        return wealth
