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
    """Some formulas: the nodes from `first` up to `last`, and the constants before those."""

    first: int
    last: int
    roots: Array


class Forms(NamedTuple):
    nodes: Array  # Of all stages, as in a Tape.
    operands: Array
    layers: Array  # For each node, where its layer ends.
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


def _in_layers(tape: Tape) -> tuple[Array, Array]:
    """Its nodes after the inputs, in layers that read only earlier ones; and for each, where its layer ends.

    The constants come first. A processor works on several nodes of a layer at once, above all if they are alike.
    """
    nodes, read, depths = tape.nodes, tape.operands["node"].tolist(), list[int]()
    for op, first, last in nodes[["op", "first", "last"]].tolist():
        depths.append(max((depths[node] for node in read[first:last]), default=0) + (op not in (Op.VAR, Op.CONST)))
    own, depth = nodes[tape.inputs :], np.array(depths[tape.inputs :], np.int64)
    order = np.lexsort((own["last"] - own["first"], own["op"], depth))
    return tape.inputs + order, np.searchsorted(depth[order], depth[order], "right")


def new_forms(tapes: Sequence[Tape], coordinates: int, blocks: int) -> tuple[Forms, list[Stage]]:
    """A stage for each of these tapes, which have the same inputs."""
    inputs, stages = tapes[0].inputs, []
    nodes, operands, layers = tapes[0].nodes[:inputs], tapes[0].operands[:0], np.zeros(inputs, np.int64)
    for tape in tapes:
        (order, ends), place = _in_layers(tape), np.arange(len(tape.nodes))
        layers = np.append(layers, len(nodes) + ends)
        place[order] = len(nodes) + np.arange(len(order))
        own, read = tape.nodes[order], tape.operands.copy()
        own["first"], own["last"] = own["first"] + len(operands), own["last"] + len(operands)
        read["node"] = place[read["node"]]
        constants = int((own["op"] == Op.CONST).sum())
        stages.append(Stage(len(nodes) + constants, len(nodes) + len(own), place[tape.roots]))
        nodes, operands = (np.concatenate(parts, dtype=parts[0].dtype) for parts in ((nodes, own), (operands, read)))
    z = new_zonotope(coordinates, blocks)
    boxed, radii, difference = (rows.new_rows(coordinates) for _ in range(3))
    forms = Forms(
        nodes, operands, layers, np.zeros(len(nodes), FORM), rows.new_rows(len(nodes), coordinates), z, boxed, radii,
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
def _finish(f: Forms, row: int) -> None:
    """Give a form its spread, and narrow its bounds by that. One that overflows is replaced by its interval."""
    form = f.about[row]
    low, high = form.low, form.high
    form.spread = above(rows.dot_sizes(f.gradients[row], f.radii))
    radius = up(form.spread + form.slack)
    form.low, form.high = widened(max(down(form.centre - radius), low), min(up(form.centre + radius), high))
    if not abs(form.centre) + radius < INF:
        set_interval(f, row, low, high)
    elif form.high - form.low < _OUTDONE * form.slack:
        set_interval(f, row, form.low, form.high)


@inline
def _sum(f: Forms, row: int) -> None:
    """Write the gradient, the centre and the slack."""
    node, form = f.nodes[row], f.about[row]
    centre, slack, size = node.low, node.high - node.low, abs(node.low)
    for k in range(np.uint64(node.first), np.uint64(node.last)):
        x, weight = f.about[np.uint64(f.operands[k].node)], f.operands[k].weight
        centre, slack, size = centre + weight * x.centre, slack + abs(weight) * x.slack, size + abs(weight) * size_of(x)
    for j in range(f.set.width // LANES):
        sums = spread(0.0)
        for k in range(np.uint64(node.first), np.uint64(node.last)):
            sums = sums + f.operands[k].weight * load(f.gradients[np.uint64(f.operands[k].node)], j)
        store(f.gradients[row], j, sums)
    form.centre, form.slack = centre, above(slack + BLUR * size)


@inline
def _blend(f: Forms, row: int, rule: _Blend) -> None:
    """As `_sum`. A mere copy rounds nothing, and has the bounds of its origin too."""
    p, q, x, y, form = rule.p, rule.q, f.about[rule.a], f.about[rule.b], f.about[row]
    if p == 1.0 and q == 0.0 and rule.least == 0.0 and rule.most == 0.0:
        rows.copy(f.gradients[row], f.gradients[rule.a])
        form.centre, form.slack, form.low, form.high = x.centre, x.slack, max(x.low, form.low), min(x.high, form.high)
        return
    shift, error = middle_of(rule.least, rule.most)
    rounding = BLUR * (abs(p) * size_of(x) + abs(q) * size_of(y) + abs(shift))
    rows.blend(f.gradients[row], p, f.gradients[rule.a], q, f.gradients[rule.b])
    form.centre = p * x.centre + q * y.centre + shift
    form.slack = above(abs(p) * x.slack + abs(q) * y.slack + error + rounding)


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
    first, last = np.uint64(node.first), np.uint64(node.last - 1)
    a, b = np.uint64(f.operands[first].node), np.uint64(f.operands[last].node)
    if node.op == Op.MUL:
        return _product(f, a, b)
    if node.op == Op.MIN or node.op == Op.MAX:
        return _extreme(f, node.op == Op.MAX, a, b, linear)
    if node.op == Op.ITE:
        return _choice(f, a, np.uint64(f.operands[node.first + 1].node), b, linear)
    return _function(f, node.op, node.exponent, a, linear)


@inline
def _begin(f: Forms, row: int, linear: bool) -> None:
    """All of a row but what `_finish` writes."""
    node, form = f.nodes[row], f.about[row]
    if is_predicate(node.op):
        _truth(f, row, linear)
    elif node.op == Op.SUM:
        form.low, form.high = sum_bounds(node, f.operands, f.about)
        if linear:
            _sum(f, row)
    else:
        rule = _rule(f, node, linear)
        form.low, form.high = rule.low, rule.high
        if linear:
            _blend(f, row, rule)


@subroutine
def evaluate_rows(f: Forms, first: int, last: int, linear: bool) -> None:
    """Fill those of a stage. Unless they are to be `linear`, which costs more, only `low` and `high` are written."""
    while first < last:
        end = f.layers[first]
        for row in range(np.uint64(first), np.uint64(end)):
            _begin(f, row, linear)
        for row in range(np.uint64(first), np.uint64(end)):  # Apart, so that more of them fit the processor at once.
            node, form = f.nodes[row], f.about[row]
            if is_predicate(node.op):
                continue
            if linear:
                _finish(f, row)
            else:
                form.low, form.high = widened(form.low, form.high)
            if node.whole and form.high - form.low < 1.0:  # It is the one whole number there.
                set_interval(f, np.int64(row), ceil(form.low), ceil(form.low))
        first = end


@inline
def evaluate(f: Forms, stage: Stage, linear: bool) -> None:
    evaluate_rows(f, stage.first, stage.last, linear)
