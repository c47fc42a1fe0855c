"""The expression graph, linearised on a set. What reads only bounds is in check/tube/node_rules.py.

Let d be a point of the set, less its centre. Each node has a row, which encloses its value there:

    |value - centre - gradient @ d| <= slack    and    low <= value <= high.

The first rows are the coordinates, and then come the loose variables. A predicate's row has only its `truth_bounds`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.realtime.zonotope import Zonotope, in_use, new_zonotope
from safeagent.check.steps.intervals import INF, curve, domain, down, middle_of, product, up, widened
from safeagent.check.steps.tape import Op, Tape
from safeagent.check.tube.forms import BLUR, above
from safeagent.check.tube.node_rules import extreme_weights, is_predicate, off_line, sum_bounds, truth_bounds
from safeagent.compiling import rows
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import LANES, ceil, load, spread, store

Array = np.ndarray

_OUTDONE = 1.9  # An interval narrower than so many times the slack tells more than the gradient does.
LARGEST = 2.0**300  # Of a coordinate, so that no product of a radius and an error of underflow exceeds TINY.

FORM = np.dtype(
    [
        ("centre", np.float64),
        ("spread", np.float64),  # At least abs(gradient) @ radii.
        ("slack", np.float64),
        ("low", np.float64),
        ("high", np.float64),
    ]
)


class Stage(NamedTuple):
    """Some formulas: the nodes from `first` up to `last`."""

    first: int
    last: int
    roots: Array


class Forms(NamedTuple):
    nodes: Array  # Of all stages, as in a Tape.
    operands: Array
    about: Array  # A FORM for each node,
    gradients: Array  # and a row.
    set: Zonotope  # d is in its generators' zonotope,
    boxed: Array  # plus a box with these radii,
    radii: Array  # and so in the box with these.
    image: Array  # Room for a row of generators,
    difference: Array  # for a gradient,
    picked: Array  # and for `rows.multiply`.


class _Blend(NamedTuple):
    """p a + q b + something from `least` to `most`, which is known to be from `low` to `high`."""

    p: float
    a: int
    q: float
    b: int
    least: float
    most: float
    low: float
    high: float


def new_forms(tapes: Sequence[Tape], coordinates: int, blocks: int) -> tuple[Forms, list[Stage]]:
    """A stage for each of these tapes, which have the same inputs."""
    inputs, stages = tapes[0].inputs, []
    nodes, operands = tapes[0].nodes[:inputs], tapes[0].operands[:0]
    for tape in tapes:
        place = np.r_[:inputs, len(nodes) : len(nodes) + len(tape.nodes) - inputs]
        own, read = tape.nodes[inputs:].copy(), tape.operands.copy()
        own["first"], own["last"] = own["first"] + len(operands), own["last"] + len(operands)
        read["node"] = place[read["node"]]
        stages.append(Stage(len(nodes), len(nodes) + len(own), place[tape.roots]))
        nodes, operands = (np.concatenate(parts, dtype=parts[0].dtype) for parts in ((nodes, own), (operands, read)))
    z = new_zonotope(coordinates, blocks)
    boxed, radii, difference = (rows.new_rows(coordinates) for _ in range(3))
    forms = Forms(
        nodes, operands, np.zeros(len(nodes), FORM), rows.new_rows(len(nodes), coordinates), z, boxed, radii,
        rows.new_rows(z.generators.shape[1]), difference, np.zeros(coordinates + 1, np.int64),
    )  # fmt: skip
    return forms, stages


@subroutine
def set_interval(f: Forms, row: int, low: float, high: float) -> None:
    form = f.about[row]
    rows.clear(f.gradients[row])
    form.low, form.high = widened(low, high)
    form.centre, form.slack = middle_of(form.low, form.high)
    form.spread = 0.0


@inline
def present(f: Forms, row: int, middle: float, radius: float, low: float, high: float) -> None:
    """Let formulas read a coordinate plus anything within `radius` of `middle`, which is from `low` to `high`."""
    x, form = f.set.about[row], f.about[row]
    form.centre, form.slack = x.centre + middle, above(BLUR * (abs(x.centre) + abs(middle)))
    form.low, form.high = widened(low, high)
    f.boxed[row] = up(x.slack + radius)
    f.radii[row] = form.spread = up(x.reach + x.slack + radius)


@subroutine
def present_set(f: Forms) -> bool:
    """Let formulas read the set as it is. False if it has grown too large to go on with."""
    bounded = True
    for row in range(len(f.set.about)):
        present(f, row, 0.0, 0.0, f.set.about[row].low, f.set.about[row].high)
        bounded &= abs(f.about[row].centre) + f.radii[row] < LARGEST
    return bounded


@inline
def size_of(form: Any) -> float:
    return abs(form.centre) + form.spread + form.slack


@subroutine
def bounds_on_difference(f: Forms, a: int, q: float, b: int) -> tuple[float, float]:
    """Bounds on a - q b from the generators, which know more than the box does. q is 0 or 1."""
    x, y = f.about[a], f.about[b]
    rows.blend(f.difference, 1.0, f.gradients[a], -q, f.gradients[b])
    reach = rows.multiply(f.image[: in_use(f.set)], f.difference, f.set.generators, f.picked)
    slack = x.slack + q * y.slack + BLUR * (size_of(x) + size_of(y))
    centre, radius = x.centre - q * y.centre, above(reach + rows.dot_sizes(f.difference, f.boxed) + slack)
    return down(centre - radius), up(centre + radius)


@inline
def tighten(f: Forms, row: int) -> None:
    low, high = bounds_on_difference(f, row, 0.0, row)
    form = f.about[row]
    form.low, form.high = widened(max(form.low, low), min(form.high, high))


@inline
def _finish(f: Forms, row: int, centre: float, slack: float, low: float, high: float) -> None:
    """Complete a form whose gradient is written. One that overflows is replaced by its interval."""
    form = f.about[row]
    form.centre, form.spread, form.slack = centre, above(rows.dot_sizes(f.gradients[row], f.radii)), slack
    radius = up(form.spread + slack)
    form.low, form.high = widened(max(down(centre - radius), low), min(up(centre + radius), high))
    if not abs(centre) + radius < INF:
        set_interval(f, row, low, high)
    elif form.high - form.low < _OUTDONE * slack:
        set_interval(f, row, form.low, form.high)


@inline
def _copy(f: Forms, row: int, origin: int, low: float, high: float) -> None:
    new, old = f.about[row], f.about[origin]
    new.centre, new.spread, new.slack = old.centre, old.spread, old.slack
    new.low, new.high = widened(max(old.low, low), min(old.high, high))
    rows.copy(f.gradients[row], f.gradients[origin])


@inline
def _sum(f: Forms, row: int) -> tuple[float, float]:
    """Write the gradient. Returns the centre and the slack."""
    node = f.nodes[row]
    centre, slack, size = node.low, node.high - node.low, abs(node.low)
    for k in range(np.uint64(node.first), np.uint64(node.last)):
        x, weight = f.about[np.uint64(f.operands[k].node)], f.operands[k].weight
        centre, slack, size = centre + weight * x.centre, slack + abs(weight) * x.slack, size + abs(weight) * size_of(x)
    for j in range(f.set.width // LANES):
        sums = spread(0.0)
        for k in range(np.uint64(node.first), np.uint64(node.last)):
            sums = sums + f.operands[k].weight * load(f.gradients[np.uint64(f.operands[k].node)], j)
        store(f.gradients[row], j, sums)
    return centre, above(slack + BLUR * size)


@inline
def _blend(f: Forms, row: int, rule: _Blend) -> tuple[float, float]:
    """As `_sum`."""
    p, q, x, y = rule.p, rule.q, f.about[rule.a], f.about[rule.b]
    shift, error = middle_of(rule.least, rule.most)
    rounding = BLUR * (abs(p) * size_of(x) + abs(q) * size_of(y) + abs(shift))
    rows.blend(f.gradients[row], p, f.gradients[rule.a], q, f.gradients[rule.b])
    return p * x.centre + q * y.centre + shift, above(abs(p) * x.slack + abs(q) * y.slack + error + rounding)


@inline
def _product(f: Forms, a: int, b: int) -> _Blend:
    """a b = q a + p b - p q + (a - p)(b - q)"""
    x, y = f.about[a], f.about[b]
    p, r = middle_of(x.low, x.high)
    q, s = middle_of(y.low, y.high)
    error = above(r * s + BLUR * abs(p * q))
    low, high = product(x.low, x.high, y.low, y.high)
    return _Blend(q, a, p, b, down(-error - p * q), up(error - p * q), low, high)


@inline
def _function(f: Forms, op: int, exponent: int, arg: int, linear: bool) -> _Blend:
    """The slope of the chord times the argument, and bounds on what that leaves of the function."""
    x = f.about[arg]
    if linear and ((op == Op.ABS and x.low < 0.0 < x.high) or op == Op.FLOOR):
        tighten(f, arg)
    a, b = domain(op, x.low, x.high)
    c = curve(op, exponent, a, b)
    slope = (c.at_b - c.at_a) / (b - a)
    if not (linear and abs(slope) + c.over + c.under + c.error < INF):
        return _Blend(0.0, arg, 0.0, arg, c.low, c.high, c.low, c.high)
    least, most = off_line(c, a, b, slope)
    return _Blend(slope, arg, 0.0, arg, least, most, c.low, c.high)


@inline
def _extreme(f: Forms, largest: bool, a: int, b: int, linear: bool) -> _Blend:
    x, y = f.about[a], f.about[b]
    low = max(x.low, y.low) if largest else min(x.low, y.low)
    high = max(x.high, y.high) if largest else min(x.high, y.high)
    least, most = down(x.low - y.high), up(x.high - y.low)
    if linear and least < 0.0 < most:
        lower, upper = bounds_on_difference(f, a, 1.0, b)
        least, most = max(least, lower), min(most, upper)
    if least >= 0.0 or most <= 0.0:
        chosen = a if (least >= 0.0) == largest else b
        return _Blend(1.0, chosen, 0.0, chosen, 0.0, 0.0, low, high)
    p, q, least, most = extreme_weights(largest, least, most)
    return _Blend(p, a, q, b, least, most, low, high)


@inline
def _choice(f: Forms, condition: int, a: int, b: int, linear: bool) -> _Blend:
    """If the condition is open, the value is the mean of the two, plus or minus half their difference."""
    truth, x, y = f.about[condition], f.about[a], f.about[b]
    if truth.low == truth.high:
        chosen = a if truth.low == 1.0 else b
        return _Blend(1.0, chosen, 0.0, chosen, 0.0, 0.0, f.about[chosen].low, f.about[chosen].high)
    least, most = bounds_on_difference(f, a, 1.0, b) if linear else (-INF, INF)
    gap = above(max(-least, most) / 2)
    return _Blend(0.5, a, 0.5, b, -gap, gap, min(x.low, y.low), max(x.high, y.high))


@inline
def _truth(f: Forms, row: int, linear: bool) -> None:
    node = f.nodes[row]
    if linear and (node.op == Op.LE or node.op == Op.LT):
        gap = f.operands[node.first].node
        if f.about[gap].low < 0.0 < f.about[gap].high:
            tighten(f, gap)
    f.about[row].low, f.about[row].high = truth_bounds(node, f.operands, f.about)


@inline
def _rule(f: Forms, node: Any, linear: bool) -> _Blend:
    a, b = f.operands[node.first].node, f.operands[node.last - 1].node
    if node.op == Op.MUL:
        return _product(f, a, b)
    if node.op == Op.MIN or node.op == Op.MAX:
        return _extreme(f, node.op == Op.MAX, a, b, linear)
    if node.op == Op.ITE:
        return _choice(f, a, f.operands[node.first + 1].node, b, linear)
    return _function(f, node.op, node.exponent, a, linear)


@subroutine
def evaluate(f: Forms, stage: Stage, linear: bool) -> None:
    """Fill the rows of a stage. Unless it is to be `linear`, which costs more, only `low` and `high` are written."""
    for row in range(max(stage.first, 0), stage.last):
        node, form = f.nodes[row], f.about[row]
        if node.op == Op.CONST:
            continue
        if is_predicate(node.op):
            _truth(f, row, linear)
            continue
        if node.op == Op.SUM:
            low, high = sum_bounds(node, f.operands, f.about)
            centre, slack = _sum(f, row) if linear else (0.0, INF)
        else:
            rule = _rule(f, node, linear)
            low, high = rule.low, rule.high
            if linear and rule.p == 1.0 and rule.q == 0.0 and rule.least == 0.0 and rule.most == 0.0:
                _copy(f, row, rule.a, low, high)
                continue
            centre, slack = _blend(f, row, rule) if linear else (0.0, INF)
        if linear:
            _finish(f, row, centre, slack, low, high)
        else:
            form.low, form.high = widened(low, high)
        if node.whole and form.high - form.low < 1.0:  # It is the one whole number there.
            set_interval(f, row, ceil(form.low), ceil(form.low))
