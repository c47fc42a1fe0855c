"""Interval and affine arithmetic with outward rounding, on LANES boxes at once.

Write a box as x_k = centre_k + radius_k t_k, with every |t_k| <= 1. For each node f of a tape, `evaluate` finds

    low <= f <= high    and    |f - centre - slopes . t| <= error

at every point of the box where f is defined. Each of the two tightens the other. Even where f is undefined,
low <= high, so that a switch on it always takes some branch. For a predicate it finds where that surely holds, and
where it possibly does. Every term with EPS in it bounds the roundings of the lines around it, and TINY an underflow.
"""

from typing import Any, NamedTuple

from safeagent.check.steps.intervals import EPS, INF, TINY, curve, domain, down, middle_of, product, up, widened
from safeagent.check.steps.tape import Op, Tape
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lane_arrays import allocate
from safeagent.compiling.lanes import ceil, floor, larger, smaller, some, spread, where

_KEEP_FORM = 1.01  # A form whose error is this much more than the radius of the interval is replaced by the interval.


class Forms(NamedTuple):
    """What is known of each node."""

    low: Any
    high: Any
    centre: Any
    error: Any
    slopes: Any  # (nodes, inputs)
    reach: Any  # The sum of the sizes of the slopes.
    size: Any  # |centre| + reach + error, which bounds each part of the form.
    sure: Any
    possible: Any


def forms_for(*tapes: Tape) -> Forms:
    """Room for any of these tapes, which have the same inputs. An input's slopes in the other inputs stay zero."""
    count = max(len(tape.nodes) for tape in tapes)
    low, high, centre, error, reach, size = allocate(6, count)
    sure, possible = allocate(2, count, dtype=bool)
    return Forms(low, high, centre, error, allocate(count, tapes[0].inputs), reach, size, sure, possible)


@inline
def _store(forms: Forms, f: int, low: Any, high: Any, centre: Any, error: Any, reach: Any) -> None:
    forms.low[f], forms.high[f], forms.centre[f], forms.error[f], forms.reach[f] = low, high, centre, error, reach
    forms.size[f] = abs(centre) + reach + error


@inline
def _input(forms: Forms, k: int, low: Any, high: Any) -> None:
    low, high = widened(low, high)
    centre, radius = middle_of(low, high)
    slope = spread(0.0)
    if k < len(forms.slopes[k]):  # An input that `forms` has no slopes for is a plain interval.
        forms.slopes[k, k] = slope = where(radius < INF, radius, 0.0)
    _store(forms, k, low, high, centre, radius - slope, slope)


@inline
def _constant(forms: Forms, f: int, node: Any) -> None:
    low, high = widened(spread(node.low), spread(node.high))
    centre, radius = middle_of(low, high)
    for k in range(len(forms.slopes[f])):
        forms.slopes[f, k] = 0.0
    _store(forms, f, low, high, centre, radius, spread(0.0))


class _Draft(NamedTuple):
    """A node's bounds and form, before either has tightened the other. Its slopes are already in place."""

    low: Any
    high: Any
    centre: Any
    error: Any


@inline
def _finish(forms: Forms, f: int, draft: _Draft, whole: bool) -> None:
    """Tighten the interval by the form, and fall back on the interval where the form is the worse of the two."""
    slopes, reach, error = forms.slopes[f], spread(0.0), up(draft.error) + TINY
    for k in range(len(slopes)):
        reach += abs(slopes[k])
    width = (reach + error) * (1 + EPS * (len(slopes) + 1))
    usable = abs(draft.centre) + width < INF
    low = where(usable, larger(draft.low, down(draft.centre - width)), draft.low)
    high = where(usable, smaller(draft.high, up(draft.centre + width)), draft.high)
    if whole:
        low, high = ceil(low), floor(high)
    low, high = widened(low, high)
    middle, radius = middle_of(low, high)
    keep = usable & (error <= _KEEP_FORM * radius)
    if some(~keep):
        for k in range(len(slopes)):
            slopes[k] = where(keep, slopes[k], 0.0)
    _store(forms, f, low, high, where(keep, draft.centre, middle), where(keep, error, radius), where(keep, reach, 0.0))


@inline
def _sum(forms: Forms, f: int, node: Any, operands: Any) -> _Draft:
    """A sum of n terms, each with a rounded weight, errs by less than n + 3 roundings of the sum of their sizes."""
    low, high = widened(spread(node.low), spread(node.high))
    centre, error = middle_of(low, high)
    low_size, high_size, size = abs(low), abs(high), abs(centre)
    for i in range(node.first, node.last):
        x, weight = operands[i].node, operands[i].weight
        lowest = weight * (forms.low[x] if weight > 0 else forms.high[x])
        highest = weight * (forms.high[x] if weight > 0 else forms.low[x])
        low, high, low_size, high_size = low + lowest, high + highest, low_size + abs(lowest), high_size + abs(highest)
        centre += weight * forms.centre[x]
        error += abs(weight) * forms.error[x]
        size += abs(weight) * forms.size[x]
    for k in range(len(forms.slopes[f])):
        slope = spread(0.0)
        for i in range(node.first, node.last):
            slope += operands[i].weight * forms.slopes[operands[i].node, k]
        forms.slopes[f, k] = slope
    rounding = (node.last - node.first + 3) * 2.0**-52
    if not node.one_addition:
        low, high = low - rounding * low_size, high + rounding * high_size
    return _Draft(down(low), up(high), centre, error + rounding * size)


@inline
def _product(forms: Forms, f: int, x: int, y: int) -> _Draft:
    """The terms in t_k t_j go into the error, but for the middle of each t_k**2, which is 1/2 +- 1/2.

    That middle shifts the centre, and what it saves is taken off the product of the two radii.
    """
    count, shift, saved = len(forms.slopes[f]), spread(0.0), spread(0.0)
    for k in range(count):
        half_square = 0.5 * forms.slopes[x, k] * forms.slopes[y, k]
        shift, saved = shift + half_square, saved + abs(half_square)
        forms.slopes[f, k] = forms.centre[x] * forms.slopes[y, k] + forms.centre[y] * forms.slopes[x, k]
    second_order = (forms.reach[x] + forms.error[x]) * (forms.reach[y] + forms.error[y]) - saved
    error = abs(forms.centre[x]) * forms.error[y] + abs(forms.centre[y]) * forms.error[x] + second_order
    error += EPS * (count + 2) * forms.size[x] * forms.size[y]
    low, high = product(forms.low[x], forms.high[x], forms.low[y], forms.high[y])
    return _Draft(low, high, forms.centre[x] * forms.centre[y] + shift, error)


@inline
def _extreme(forms: Forms, f: int, x: int, y: int, greatest: bool) -> _Draft:
    """With x - y in [-below, above] and any p in [0, 1], max(x, y) - p x - (1 - p) y lies in [0, gap].

    Here gap = max(p below, (1 - p) above), which is least at p = above / (above + below). And min = x + y - max.
    """
    count, sizes = len(forms.slopes[f]), forms.size[x] + forms.size[y]
    width = forms.error[x] + forms.error[y] + EPS * (count + 2) * sizes
    for k in range(count):
        width += abs(forms.slopes[x, k] - forms.slopes[y, k])
    apart = forms.centre[x] - forms.centre[y]
    above = larger(smaller(width + apart, up(forms.high[x] - forms.low[y])), 0.0)
    below = larger(smaller(width - apart, up(forms.high[y] - forms.low[x])), 0.0)
    p = where(below > 0.0, above / (above + below), 1.0)
    half_gap = 0.5 * larger(p * below, (1.0 - p) * above)
    half_gap = where(above + below < INF, half_gap, INF)
    if greatest:
        low, high, shift = larger(forms.low[x], forms.low[y]), larger(forms.high[x], forms.high[y]), half_gap
        of_x, of_y = p, 1.0 - p
    else:
        low, high, shift = smaller(forms.low[x], forms.low[y]), smaller(forms.high[x], forms.high[y]), -half_gap
        of_x, of_y = 1.0 - p, p
    for k in range(count):
        forms.slopes[f, k] = of_x * forms.slopes[x, k] + of_y * forms.slopes[y, k]
    error = of_x * forms.error[x] + of_y * forms.error[y] + half_gap + EPS * (sizes + half_gap)
    return _Draft(low, high, of_x * forms.centre[x] + of_y * forms.centre[y] + shift, error)


@inline
def _function(forms: Forms, f: int, x: int, node: Any) -> _Draft:
    """A function of one argument is its chord, moved to the middle of how far it may lie above and below that.

    The error is that of the argument times the slope, half the bend, the error of the chord's ends, and rounding.
    """
    a, b = domain(node.op, forms.low[x], forms.high[x])
    found = curve(node.op, node.exponent, a, b)
    slope = where(b > a, (found.at_b - found.at_a) / (b - a), 0.0)
    for k in range(len(forms.slopes[f])):
        forms.slopes[f, k] = slope * forms.slopes[x, k]
    bend = 0.5 * (found.over + found.under)
    error = abs(slope) * forms.error[x] + bend + found.error + TINY * (b - a)
    error += EPS * (abs(found.at_a) + abs(found.at_b) + abs(slope) * (forms.size[x] + abs(a) + abs(b)) + bend)
    centre = found.at_a + slope * (forms.centre[x] - a) + 0.5 * (found.over - found.under)
    return _Draft(found.low, found.high, centre, error)


@inline
def _choice(forms: Forms, f: int, test: int, x: int, y: int) -> None:
    """x where the test surely holds, y where it surely fails, and elsewhere the interval around both."""
    is_x, is_y = forms.sure[test], ~forms.possible[test]
    low = where(is_x, forms.low[x], where(is_y, forms.low[y], smaller(forms.low[x], forms.low[y])))
    high = where(is_x, forms.high[x], where(is_y, forms.high[y], larger(forms.high[x], forms.high[y])))
    middle, radius = middle_of(low, high)
    for k in range(len(forms.slopes[f])):
        forms.slopes[f, k] = where(is_x, forms.slopes[x, k], where(is_y, forms.slopes[y, k], 0.0))
    centre = where(is_x, forms.centre[x], where(is_y, forms.centre[y], middle))
    error = where(is_x, forms.error[x], where(is_y, forms.error[y], radius))
    _store(forms, f, low, high, centre, error, where(is_x, forms.reach[x], where(is_y, forms.reach[y], 0.0)))


@inline
def _highest_where(forms: Forms, x: int, h: int, best: Any) -> Any:
    """A bound on x where h <= 0, if one is below `best`: x <= x - m h for any m >= 0. Each m tried cancels a slope."""
    count = len(forms.slopes[x])
    for cancelled in range(count):
        m = larger(forms.slopes[x, cancelled] / forms.slopes[h, cancelled], 0.0)
        bound = forms.centre[x] - m * forms.centre[h] + forms.error[x] + m * forms.error[h]
        for k in range(count):
            bound += abs(forms.slopes[x, k] - m * forms.slopes[h, k])
        best = smaller(bound + (EPS * (count + 2) * (forms.size[x] + m * forms.size[h]) + TINY), best)
    return best


@inline
def _comparison(forms: Forms, f: int, gap: int, node: Any, constraints: Any) -> None:
    """gap <= 0, or gap < 0. It is sure if it holds at each point that satisfies the constraints it may assume."""
    low, high = forms.low[gap], forms.high[gap]
    for i in range(len(constraints) if node.assumes else 0):
        if some(high >= 0.0):
            high = _highest_where(forms, gap, constraints[i], high)
    forms.sure[f] = sure = high <= 0.0 if node.op == Op.LE else high < 0.0
    forms.possible[f] = sure | (low <= 0.0 if node.op == Op.LE else low < 0.0)


@inline
def _connective(forms: Forms, f: int, node: Any, operands: Any) -> None:
    every = node.op == Op.AND
    forms.sure[f] = forms.possible[f] = every
    for i in range(node.first, node.last):
        sure, possible = forms.sure[operands[i].node], forms.possible[operands[i].node]
        forms.sure[f] = forms.sure[f] & sure if every else forms.sure[f] | sure
        forms.possible[f] = forms.possible[f] & possible if every else forms.possible[f] | possible


@subroutine
def evaluate(tape: Tape, low: Any, high: Any, forms: Forms) -> None:
    """Fill in `forms`, on the boxes whose input k runs from low[k] to high[k]."""
    operands = tape.operands
    for f in range(len(tape.nodes)):
        node = tape.nodes[f]
        op, first = node.op, node.first
        if op == Op.VAR:
            _input(forms, f, low[f], high[f])
        elif op == Op.CONST:
            _constant(forms, f, node)
        elif op == Op.LE or op == Op.LT:
            _comparison(forms, f, operands[first].node, node, tape.constraints)
        elif op == Op.AND or op == Op.OR:
            _connective(forms, f, node, operands)
        elif op == Op.ITE:
            _choice(forms, f, operands[first].node, operands[first + 1].node, operands[first + 2].node)
        else:
            if op == Op.SUM:
                draft = _sum(forms, f, node, operands)
            elif op == Op.MUL:
                draft = _product(forms, f, operands[first].node, operands[first + 1].node)
            elif op == Op.MIN or op == Op.MAX:
                draft = _extreme(forms, f, operands[first].node, operands[first + 1].node, op == Op.MAX)
            else:
                draft = _function(forms, f, operands[first].node, node)
            _finish(forms, f, draft, node.whole)
