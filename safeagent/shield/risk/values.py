"""Laws and tests at many measured states, as exact arithmetic has them. The proof is about those."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from safeagent.check.steps.enclosure import Enclosure, Truth
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.numeric.compile import Compiled
from safeagent.shield.exact_values import REFUSED, ROUGH, as_measured


def _at(root: g.Expr, point: dict[g.Expr, Fraction]) -> float:
    if root.op in g.PREDICATES:
        return math.nan if (truth := exact.holds(root, point)) is None else float(truth)
    low, high = exact.bounds(root, point)
    return low if high - low <= REFUSED * (1 + min(abs(low), abs(high))) else math.nan


class Exactly:
    """Doubles give each value where its enclosure vouches for them. Elsewhere, as at a jump, rationals or balls do."""

    def __init__(self, core: Core, roots: Sequence[g.Expr]) -> None:
        self._roots, self._symbols = as_measured(core, roots), core.symbols
        self._doubles, self._enclosure = Compiled(self._roots, core.symbols), Enclosure(self._roots, core.symbols)

    @np.errstate(all="ignore")
    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(states, roots), with a predicate as 1 or 0. NaN stands for what has no value, or cannot be settled."""
        values, finite = self._doubles(states), np.isfinite(states).all(1)
        for root, column, found in zip(self._roots, values.T, self._enclosure.on(states, states), strict=True):
            if isinstance(found, Truth):
                column[:], settled = found.sure, found.sure == found.possible
            else:
                settled = np.maximum(found.high - column, column - found.low) < ROUGH * (1 + abs(column))
            if len(rows := np.flatnonzero(finite & ~settled)):
                points, which = np.unique(states[rows], axis=0, return_inverse=True)
                exactly = [_at(root, dict(zip(self._symbols, map(Fraction, x), strict=True))) for x in points.tolist()]
                column[rows] = np.array(exactly)[which.ravel()]
        return values
