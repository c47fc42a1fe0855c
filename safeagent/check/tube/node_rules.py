"""The part of each operation's rule that reads only bounds. It serves evaluate.py, and check/realtime/forms.py.

`about` has a record for each node, with its bounds `low` and `high`. `operands` are those of a Tape.
"""

from typing import Any

import numpy as np

from safeagent.check.steps.intervals import EPS, INF, Curve, down, up
from safeagent.check.steps.tape import Op
from safeagent.check.tube.forms import BLUR, above
from safeagent.compiling.jit import inline

Array = np.ndarray


@inline
def sum_bounds(node: Any, operands: Array, about: Array) -> tuple[float, float]:
    low, high, low_size, high_size = node.low, node.high, abs(node.low), abs(node.high)
    for k in range(np.uint64(node.first), np.uint64(node.last)):
        x, weight = about[np.uint64(operands[k].node)], operands[k].weight
        least, most = weight * (x.low if weight > 0 else x.high), weight * (x.high if weight > 0 else x.low)
        low, low_size, high, high_size = low + least, low_size + abs(least), high + most, high_size + abs(most)
    if not node.one_addition:
        roundings = EPS * (node.last - node.first)
        low, high = low - roundings * low_size, high + roundings * high_size
    return down(low), up(high)


@inline
def is_predicate(op: int) -> bool:
    return op == Op.LE or op == Op.LT or op == Op.AND or op == Op.OR


@inline
def truth_bounds(node: Any, operands: Array, about: Array) -> tuple[float, float]:
    """Of a predicate: [1, 1] if it surely holds, [0, 0] if it surely fails, and [0, 1] otherwise."""
    if node.op == Op.LE or node.op == Op.LT:
        gap = about[operands[node.first].node]
        surely = gap.high <= 0.0 if node.op == Op.LE else gap.high < 0.0
        possibly = gap.low <= 0.0 if node.op == Op.LE else gap.low < 0.0
    else:
        sure = possible = 0.0
        for k in range(np.uint64(node.first), np.uint64(node.last)):
            part = about[np.uint64(operands[k].node)]
            sure, possible = sure + part.low, possible + part.high
        needed = node.last - node.first if node.op == Op.AND else 1
        surely, possibly = sure >= needed, possible >= needed
    return 1.0 if surely else 0.0, 1.0 if possibly else 0.0


@inline
def off_line(part: Curve, left: float, right: float, slope: float) -> tuple[float, float]:
    """Bounds on f(x) - slope x, for the Curve of f from `left` to `right`. They are infinite if that says nothing."""
    first, last = part.at_a - slope * left, part.at_b - slope * right
    sizes = abs(part.at_a) + abs(part.at_b) + abs(slope) * (abs(left) + abs(right))
    over, under = above(part.error + part.over + BLUR * sizes), above(part.error + part.under + BLUR * sizes)
    if not over + under < INF:
        return -INF, INF
    return down(min(first, last) - under), up(max(first, last) + over)


@inline
def extreme_weights(largest: bool, least: float, most: float) -> tuple[float, float, float, float]:
    """(p, q, low, high): max(a, b), or the min, less p a + q b is within those bounds, if least <= a - b <= most.

    With d = a - b, max is b + relu(d) and min is a - relu(d). For t in [0, 1], relu(d) - t d is convex and >= 0.
    `least` must be below zero, and `most` above.
    """
    t = most / (most - least)
    gap = above(max(-t * least, (1 - t) * most)) if most - least < INF else INF
    return (t, 1 - t, 0.0, gap) if largest else (1 - t, t, -gap, 0.0)
