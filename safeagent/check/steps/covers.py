"""Boxes that cover other boxes. What holds on each part of a cover holds on the whole."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from safeagent.certificate import InvalidCertificate, Tree
from safeagent.check.jobs import require
from safeagent.check.steps.enclosure import down, up
from safeagent.model.core import Variable

MAX_PARTS = 4096
_MOST_HALVINGS = 24  # Of a box that is not confirmed as a whole,
_MOST_OPEN = 256  # of which so many parts may be open at once.

# Whether what is stated of some boxes holds on parts of them: (which box each part is of, low, high) -> flags.
Holds = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def leaves(tree: Tree | None, variables: Sequence[Variable]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes of a tree that covers the ranges of `variables`."""
    if tree is None:
        raise InvalidCertificate("a proof by boxes has no boxes.")
    low, high = tree.leaves(np.array([v.integer for v in variables], bool))
    covered = all(a <= v.box[0] and v.box[1] <= b for a, b, v in zip(tree.low, tree.high, variables, strict=True))
    require(covered, "the tree of boxes does not cover the region")
    return low, high


def unconfirmed(holds: Holds, low: np.ndarray, high: np.ndarray, variables: Sequence[Variable]) -> Iterator[int]:
    """The boxes on which `holds` confirms nothing, neither as a whole nor on each of some smaller parts.

    The prover rounds and merges in its own way, so what it only just showed may need a few more cuts here.
    """
    for box in np.flatnonzero(~holds(np.arange(len(low)), low, high)).tolist() if len(low) else ():
        axes = np.flatnonzero(np.isfinite(high[box] - low[box]) & (low[box] < high[box]))
        lows, highs = low[box][None], high[box][None]
        for axis in np.resize(axes, _MOST_HALVINGS if len(axes) else 0).tolist():
            lows, highs = _halves(lows, highs, axis, variables[axis].integer)
            still_open = ~holds(np.full(len(lows), box), lows, highs)
            lows, highs = lows[still_open], highs[still_open]
            if not 0 < len(lows) <= _MOST_OPEN:
                break
        if len(lows):
            yield box


def _halves(low: np.ndarray, high: np.ndarray, axis: int, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    middle = np.clip(low[:, axis] / 2 + high[:, axis] / 2, low[:, axis], high[:, axis])
    first_high, second_low = high.copy(), low.copy()
    first_high[:, axis], second_low[:, axis] = (np.floor(middle), np.ceil(middle)) if whole else (middle, middle)
    return np.vstack([low, second_low]), np.vstack([first_high, high])


def with_margin(
    variables: Sequence[Variable], slack: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The states that may be measured in each cell: it is widened by `slack`, but not past the end of a range unless
    that is the seam of an angle."""
    if not slack.any():
        return low, high
    least, most = np.array([(-np.inf, np.inf) if v.periodic else v.box for v in variables]).T
    low, high = np.where(slack > 0, down(low - slack), low), np.where(slack > 0, up(high + slack), high)
    return np.clip(low, least, most), np.clip(high, least, most)


def shards_of(
    slack: np.ndarray, count: int, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pieces that cover each box. However small a cell is, its margin is not, so this is the way to tighten it."""
    require(
        count > 0 and count ** max(1, int((slack > 0).sum())) <= MAX_PARTS, "the cells are cut into too many shards"
    )
    with np.errstate(invalid="ignore"):
        cuts = [
            low,
            *(np.clip(np.nan_to_num(low + (high - low) * k / count), low, high) for k in range(1, count)),
            high,
        ]
    for picks in itertools.product(*(range(count if margin > 0 else 1) for margin in slack)):
        ends = [(cuts[k][:, i], cuts[k + 1 if slack[i] > 0 else -1][:, i]) for i, k in enumerate(picks)]
        yield np.column_stack([end[0] for end in ends]), np.column_stack([end[1] for end in ends])


def pieces_of(disturbances: Sequence[Variable], parts: Sequence[int]) -> list[np.ndarray]:
    """Boxes, each (disturbances, 2), that cover the ranges of the disturbances."""
    parts = parts or [1] * len(disturbances)
    require(len(parts) == len(disturbances) and min(parts, default=1) > 0, "the disturbances are cut wrongly")
    require(math.prod(parts) <= MAX_PARTS, "the disturbances are cut into too many parts")
    choices = []
    for w, count in zip(disturbances, parts, strict=True):
        low, high = w.box
        require(count == 1 or abs(low) + abs(high) < 2**50, "an unbounded disturbance cannot be cut")
        cuts = np.clip(np.linspace(low, high + w.integer, count + 1)[1:-1], low, high) if count > 1 else np.empty(0)
        ends, starts = (np.floor(cuts) - 1, np.floor(cuts)) if w.integer else (cuts, cuts)
        choices.append([pair for pair in zip([low, *starts], [*ends, high], strict=True) if pair[0] <= pair[1]])
    return [np.reshape(box, (-1, 2)) for box in itertools.product(*choices)]


def joined(low: np.ndarray, high: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each box of states, times the one box `rest`."""
    more = np.broadcast_to(rest, (len(low), *rest.shape))
    return np.hstack([low, more[..., 0]]), np.hstack([high, more[..., 1]])


def flow_pieces(disturbances: Sequence[Variable], parts: Sequence[int]) -> list[np.ndarray]:
    """As `pieces_of`, in a program's order. Only constants are cut: anything else may pass from part to part."""
    require(
        all(n == 1 or w.constant for w, n in zip(disturbances, parts, strict=False)), "a varying disturbance is cut"
    )
    order = sorted(range(len(disturbances)), key=lambda k: not disturbances[k].constant)
    return [box[order] for box in pieces_of(disturbances, parts)]
