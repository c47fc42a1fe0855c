"""The expression graph on affine forms. If the inputs' rows enclose a point, every row then encloses its value there.

A predicate's row is the interval [1, 1] if it surely holds, [0, 0] if it surely fails, and [0, 1] otherwise. As in the
graph, a value means nothing where it is undefined, so the caller must also ask whether it is defined.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF, curve, domain, down, middle_of, product, up
from safeagent.check.steps.tape import Op, Tape, record
from safeagent.check.tube import forms as f
from safeagent.check.tube.forms import BLUR, Forms, above
from safeagent.check.tube.node_rules import extreme_weights, is_predicate, off_line, sum_bounds, truth_bounds
from safeagent.compiling.jit import inline, subroutine
from safeagent.model.graph import Expr

_PIECES = 4  # A function is compared with its chord on this many parts of its argument's range,
_NEARLY_STRAIGHT = 2.0**-9  # unless on the whole it strays from the chord by less than this share of its own range.


class Formulas(NamedTuple):
    """The first roots of `tape` are values, and the rest are conditions."""

    tape: Tape
    read: np.ndarray  # For each input: whether anything reads it.
    shared: np.ndarray  # For each node: whether its error can reach the values by two ways. Only a hint.
    sloped: bool = False  # Another hint: see `_choice`.


class Operands(NamedTuple):
    """Room for the rows and weights of one sum."""

    rows: np.ndarray
    weights: np.ndarray


def formulas(values: Sequence[Expr], conditions: Sequence[Expr], inputs: Sequence[Expr]) -> Formulas:
    tape = record([*values, *conditions], inputs)
    nodes, operands = tape.nodes, tape.operands["node"]
    # The values are recorded first, so the nodes up to the last of them are those that they are made of.
    last = max(tape.roots[: len(values)], default=0)
    readers = Counter([*operands[: nodes["last"][last]].tolist(), *tape.roots[: len(values)].tolist()])
    if not values:
        readers = Counter(operands.tolist())
    shared = np.array([readers[node] > 1 for node in range(len(nodes))]) & (nodes["op"] != Op.CONST)
    shared &= ~np.isin(nodes["op"], [Op.LE, Op.LT, Op.AND, Op.OR])
    return Formulas(tape, np.isin(np.arange(len(inputs)), [*operands.tolist(), *tape.roots.tolist()]), shared)


@inline
def _sum(tape: Tape, forms: Forms, operands: Operands, row: int) -> None:
    node = tape.nodes[row]
    centre, slack, size = node.low, node.high - node.low, abs(node.low)
    count = width = 0
    for k in range(node.first, node.last):
        arg, weight = tape.operands[k].node, tape.operands[k].weight
        x = forms.about[arg]
        centre += weight * x.centre
        slack += abs(weight) * x.slack
        size += abs(weight) * x.size
        if x.width:
            operands.rows[count], operands.weights[count] = arg, weight
            count, width = count + 1, max(width, x.width)
    low, high = sum_bounds(node, tape.operands, forms.about)
    f.clear(forms, row)
    f.add_rows(forms.terms[row], forms.terms, operands.rows, operands.weights, count, width)
    forms.about[row].width = width
    f.finish(forms, row, centre, above(slack + BLUR * size), low, high)


@inline
def _product(forms: Forms, row: int, a: int, b: int) -> None:
    """a b = q a + p b - p q + X Y, where X = a - p and Y = b - q. Usually p and q are the centres.

    For r, s > 0, X Y = ((X / r + Y / s)**2 - (X / r - Y / s)**2) r s / 4, which is one-sided if X and Y are alike.
    """
    x, y = forms.about[a], forms.about[b]
    r, s = above(x.spread + x.slack), above(y.spread + y.slack)
    p, q, most = x.centre, y.centre, above(r * s)
    least = -most
    if x.width and y.width and most < INF:
        quarter = above(most / 4)
        most = min(most, above(quarter * f.deviation(1 / r, forms, a, 1 / s, forms, b) ** 2))
        least = max(least, -above(quarter * f.deviation(1 / r, forms, a, -1 / s, forms, b) ** 2))
    (x_middle, x_radius), (y_middle, y_radius) = middle_of(x.low, x.high), middle_of(y.low, y.high)
    if 2 * x_radius * y_radius < most - least:  # The bounds are narrower than the forms, so their middles are better.
        p, q, most = x_middle, y_middle, above(x_radius * y_radius)
        least = -most
    corner = p * q
    rounding = above(BLUR * abs(corner))
    low, high = product(x.low, x.high, y.low, y.high)
    least, most = down(least - rounding - corner), up(most + rounding - corner)
    f.blend(forms, row, q, forms, a, p, forms, b, least, most, low, high)


@inline
def _function(forms: Forms, row: int, op: int, exponent: int, arg: int) -> None:
    """The slope of the chord times the argument, and bounds on what that leaves of the function."""
    x = forms.about[arg]
    a, b = domain(op, x.low, x.high)
    whole = curve(op, exponent, a, b)
    slope = (whole.at_b - whole.at_a) / (b - a)
    if not (x.width and abs(slope) + whole.over + whole.under + whole.error < INF):
        f.set_interval(forms, row, whole.low, whole.high)
        return
    exact = exponent == 2 or op == Op.ABS
    pieces = 1 if exact or whole.over + whole.under < _NEARLY_STRAIGHT * (whole.high - whole.low) else _PIECES
    least, most, left = INF, -INF, a
    for k in range(1, pieces + 1):
        right = b if k == pieces else min(b, a + (b - a) * k / pieces)
        part = whole if pieces == 1 else curve(op, exponent, left, right)
        lower, upper = off_line(part, left, right, slope)
        if not upper - lower < INF:
            f.set_interval(forms, row, whole.low, whole.high)
            return
        least, most, left = min(least, lower), max(most, upper), right
    f.blend(forms, row, slope, forms, arg, 0.0, forms, arg, least, most, whole.low, whole.high)


@inline
def _difference(forms: Forms, a: int, b: int) -> tuple[float, float]:
    """Bounds on a - b."""
    x, y = forms.about[a], forms.about[b]
    low, high = down(x.low - y.high), up(x.high - y.low)
    if low < 0.0 < high and x.width and y.width:
        centre, radius = x.centre - y.centre, f.deviation(1.0, forms, a, -1.0, forms, b)
        low, high = max(low, down(centre - radius)), min(high, up(centre + radius))
    return low, high


@inline
def _extreme(forms: Forms, row: int, largest: bool, a: int, b: int) -> None:
    x, y = forms.about[a], forms.about[b]
    least, most = _difference(forms, a, b)
    if least >= 0.0 or most <= 0.0:
        f.copy(forms, row, forms, a if (least >= 0.0) == largest else b)
        form = forms.about[row]
        form.low = max(x.low, y.low) if largest else form.low
        form.high = form.high if largest else min(x.high, y.high)
        return
    p, q, least, most = extreme_weights(largest, least, most)
    low, high = (max(x.low, y.low), max(x.high, y.high)) if largest else (min(x.low, y.low), min(x.high, y.high))
    f.blend(forms, row, p, forms, a, q, forms, b, least, most, low, high)


@inline
def _choice(code: Formulas, forms: Forms, row: int, condition: int, a: int, b: int) -> None:
    """If the condition is open, the value is the mean of the two plus t (a - b), where t is 1/2 or -1/2.

    For a condition d <= 0 with |d| <= r, and any k from 0 to 1 / r, t + k d is also within 1/2 of zero. So the jump
    may be given that slope with no more error, and a relay that draws the state to its switch then contracts the set.
    """
    truth, x, y, test = forms.about[condition], forms.about[a], forms.about[b], code.tape.nodes[condition]
    if truth.low == truth.high:
        f.copy(forms, row, forms, a if truth.low == 1.0 else b)
        return
    jump, low, high = x.centre - y.centre, min(x.low, y.low), max(x.high, y.high)
    gap = above((abs(jump) + f.deviation(1.0, forms, a, -1.0, forms, b)) / 2)
    if code.sloped and (test.op == Op.LE or test.op == Op.LT):
        d = code.tape.operands[test.first].node
        slope = -jump / above(max(-forms.about[d].low, forms.about[d].high))
        f.blend(forms, row, 0.5, forms, a, 0.5, forms, b, -gap, gap, -INF, INF)
        f.blend(forms, row, 1.0, forms, row, slope, forms, d, 0.0, 0.0, low, high)
    else:
        f.blend(forms, row, 0.5, forms, a, 0.5, forms, b, -gap, gap, low, high)


@subroutine
def evaluate(code: Formulas, forms: Forms, operands: Operands, room: int) -> None:
    """Fill a row for each node, given those of the inputs. New symbols are taken until `room` are in use."""
    tape = code.tape
    for row in range(len(tape.nodes)):
        node = tape.nodes[row]
        op = node.op
        if op == Op.CONST:
            f.set_interval(forms, row, node.low, node.high)
        elif op == Op.SUM:
            _sum(tape, forms, operands, row)
        elif is_predicate(op):
            forms.about[row].low, forms.about[row].high = truth_bounds(node, tape.operands, forms.about)
        elif op != Op.VAR:
            a, b = tape.operands[node.first].node, tape.operands[node.last - 1].node
            if op == Op.MUL:
                _product(forms, row, a, b)
            elif op == Op.MIN or op == Op.MAX:
                _extreme(forms, row, op == Op.MAX, a, b)
            elif op == Op.ITE:
                _choice(code, forms, row, a, tape.operands[node.first + 1].node, b)
            else:
                _function(forms, row, op, node.exponent, a)
        form = forms.about[row]
        if node.whole and op != Op.VAR and form.high - form.low < 1.0:  # It is the one whole number there.
            whole = np.ceil(form.low)
            f.set_interval(forms, row, whole, whole)
        if code.shared[row]:
            f.name_slack(forms, row, room)
