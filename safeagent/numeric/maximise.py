"""An upper bound on a function over a box, by best-first branch and bound."""

from collections.abc import Callable

import numpy as np

from safeagent import budget
from safeagent.numeric.bisect import bisect

Array = np.ndarray

_SPLITS = 1024  # The worst boxes are split, this many in a round.
_ROUNDS = 80


@np.errstate(all="ignore")
def upper_bound(
    upper: Callable[[Array, Array], Array], box: tuple[Array, Array], scale: Array, whole: Array,
    good_enough: Callable[[float], float], boxes: float,
) -> float:  # fmt: skip
    """The greatest of `upper(low, high)`, which bounds the function on each of some boxes, over a cover of `box`.

    The cover is refined until that is at most `good_enough` of the greatest value seen at a point, or until about so
    many `boxes` have been tried. `scale` is the size of each axis, and `whole` marks the integer ones.
    """
    low, high, seen = box[0][None], box[1][None], -np.inf
    uppers = upper(low, high)
    for _ in range(_ROUNDS):
        budget.consult()
        target = good_enough(seen) if seen > -np.inf else -np.inf
        rough = np.flatnonzero((uppers > target) & (low < high).any(axis=1))
        chosen = np.zeros(len(low), bool)
        chosen[rough[np.argsort(-uppers[rough], kind="stable")[:_SPLITS]]] = True
        axes, _, new_low, new_high = bisect(low, high, chosen, np.zeros(low.T.shape), scale, whole, 0.0)
        if not len(new_low) or boxes < 0 or seen == np.inf:
            break
        cut, boxes = axes >= 0, boxes - 1.5 * len(new_low)
        points = np.where(np.isfinite(high - low), low / 2 + high / 2, np.clip(0, low, high))[cut]
        points = np.where(whole, np.floor(points), points)
        found = upper(np.vstack([points, new_low]), np.vstack([points, new_high]))
        seen, rest = max(seen, found[: len(points)].max()), ~cut & (uppers > -np.inf)
        uppers = np.concatenate([uppers[rest], np.minimum(found[len(points) :], uppers[cut].repeat(2))])
        low, high = np.vstack([low[rest], new_low]), np.vstack([high[rest], new_high])
    return float(uppers.max())
