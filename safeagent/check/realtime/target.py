"""Whether a set is in the certified region."""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.realtime.forms import Forms, Stage, evaluate, tighten
from safeagent.check.realtime.zonotope import in_use
from safeagent.check.steps.intervals import INF, down, up
from safeagent.check.tube.forms import BLUR, TINY, above
from safeagent.compiling import rows
from safeagent.compiling.jit import inline, subroutine
from safeagent.compiling.lanes import LANES, load, spread, sqrt, store

Array = np.ndarray

MOST_AXES = 128  # Of a ball, so that a sum over a whole matrix has fewer than 4 * MOST_TERMS terms.
MOST_NODES = 4096  # Of a table, that one test may visit.
_SQUARINGS = 6
_ROUNDS = 5  # Of choosing the weights in `_in_ball`.
_EVENNESS = 0.02  # Keeps a generator's weight away from zero.
_SIDEWAYS = 0.02  # The set is first thought to reach furthest along its centre, and this much along each axis.
_SMALL = 2.0**-100


class Ball(NamedTuple):
    """Room to test a set against the unit ball."""

    columns: Array  # (axes, generators)
    weighted: Array  # The same shape.
    weights: Array  # For each generator.
    lengths: Array
    directions: Array  # (axes, axes): where the set seems to reach furthest.
    form: Array  # (axes, axes), as are the next two.
    power: Array
    square: Array
    sizes: Array  # Of each power.
    picked: Array


class Table(NamedTuple):
    """A Tree, with the highest rank under each node. A cell that is not certified has an infinite one."""

    axes: Array
    cuts: Array  # Tree.thresholds
    numbers: Array  # Tree.ranks
    highest: Array
    slack: Array  # For each state. With no states there is no table.
    seams: Array  # (states, 2): a measurement that may lie beyond these may have been wrapped.
    stack: Array


class Target(NamedTuple):
    """The states at which a condition holds, whose image is in the unit ball, and that lie in certified cells."""

    stage: Stage  # Its roots are L, the condition, the axes of the ball, and the states that the table reads.
    ball: Ball
    table: Table


def new_ball(axes: int, generators: int) -> Ball:
    count = generators + rows.padded(axes + 1)
    columns, weighted = (rows.new_rows(axes, count) for _ in range(2))
    directions, form, power, square = (rows.new_rows(axes, axes) for _ in range(4))
    return Ball(
        columns, weighted, rows.new_rows(count), rows.new_rows(count), directions, form, power, square,
        np.zeros(_SQUARINGS + 1), np.zeros(axes + 1, np.int64),
    )  # fmt: skip


@subroutine
def _gram(result: Array, a: Array, b: Array, count: int) -> None:
    """a @ b.T over so many columns, which must be symmetric but for rounding, and is made exactly so."""
    for i in range(len(result)):
        for k in range(i + 1):
            result[i, k] = result[k, i] = rows.dot(a[i][:count], b[k])


@subroutine
def _normalise(result: Array, matrix: Array) -> float:
    """result = matrix / size, whose Frobenius norm is at most 1 + BLUR. Returns the size."""
    squares, lanes = spread(0.0), len(matrix) * matrix.shape[1] // LANES
    for j in range(lanes):
        squares = squares + load(matrix, j) * load(matrix, j)
    size = math.sqrt(rows.total(squares)) + _SMALL
    for j in range(lanes):
        store(result, j, load(matrix, j) * (1 / size))
    return size


@inline
def _spectral_norm(b: Ball) -> float:
    """At least that of `form`. For a symmetric A, |A|**2 = |A A|, and the Frobenius norm bounds the last power."""
    b.sizes[0] = _normalise(b.power, b.form)
    for k in range(1, _SQUARINGS + 1):
        _gram(b.square, b.power, b.power, b.power.shape[1])
        b.sizes[k] = _normalise(b.power, b.square)
    norm = 1 + BLUR
    for k in range(_SQUARINGS, 0, -1):
        norm = above(math.sqrt(above(b.sizes[k] * (norm + BLUR) + BLUR)))
    return above(b.sizes[0] * (norm + BLUR))


@inline
def _weigh(b: Ball, count: int) -> float:
    """Weigh each generator by its length along `directions`. Nothing rests on these, but that they are positive.

    Returns about the least bound that any weights can give.
    """
    along, weights, least = b.weighted[0][:count], b.weights[:count], spread(0.0)
    rows.clear(weights)
    for i in range(len(b.columns)):
        rows.multiply(along, b.directions[i], b.columns, b.picked)
        for j in range(count // LANES):
            store(weights, j, load(weights, j) + load(along, j) * load(along, j))
    for j in range(count // LANES):
        least = least + sqrt(load(weights, j))
        store(weights, j, sqrt(load(weights, j) + _EVENNESS / len(b.columns) * load(b.lengths, j)) + _SMALL)
    return rows.total(least)


@inline
def _lay_out(b: Ball, f: Forms, roots: Array) -> int:
    """The generators of these rows, with each slack and the centre. Returns how many, or 0 if one row is too long."""
    axes, used = len(roots), in_use(f.set)
    count = used + b.columns.shape[1] - f.set.generators.shape[1]
    rows.clear(b.lengths)
    for i in range(axes):
        form, row, gradient = f.about[roots[i]], b.columns[i], f.gradients[roots[i]]
        reach = rows.multiply(row[:used], gradient, f.set.generators, f.picked)
        slack = above(form.slack + rows.dot_sizes(gradient, f.boxed) + BLUR * form.spread)
        if not abs(form.centre) + reach + slack <= 1.0:
            return 0
        rows.clear(row[used:count])
        row[used + i], row[used + axes] = slack, form.centre
        for j in range(count // LANES):
            store(b.lengths, j, load(b.lengths, j) + load(row, j) * load(row, j))
        rows.clear(b.directions[i])
        for k in range(axes):
            b.directions[i, k] = form.centre * f.about[roots[k]].centre
        b.directions[i, i] += _SIDEWAYS
    _normalise(b.directions, b.directions)
    return count


@inline
def _pokes_out(f: Forms, roots: Array) -> bool:
    """Whether these rows seem to leave the unit ball in the direction of their centre, which is quickly seen."""
    squares = 0.0
    rows.clear(f.difference)
    for i in range(len(roots)):
        centre = f.about[roots[i]].centre
        squares += centre * centre
        rows.blend(f.difference, 1.0, f.difference, centre, f.gradients[roots[i]])
    reach = rows.multiply(f.image[: in_use(f.set)], f.difference, f.set.generators, f.picked)
    return squares + reach > math.sqrt(squares)


@subroutine
def _in_ball(b: Ball, f: Forms, roots: Array) -> bool:
    """Whether these rows are surely in the unit ball.

    Take the centre and each slack as further generators m_j. For weights d_j > 0 and a unit vector w, by Cauchy and
    Schwarz, (sum of |w' m_j|)**2 <= (sum of d_j) w' Q w, where Q is the sum of m_j m_j' / d_j.
    """
    axes, count = len(roots), _lay_out(b, f, roots)
    for _ in range(_ROUNDS if count else 0):
        if _weigh(b, count) > 1.0:
            return False
        for j in range(count // LANES):
            inverse = 1.0 / load(b.weights, j)
            for i in range(axes):
                store(b.weighted[i], j, load(b.columns[i], j) * inverse)
        _gram(b.form, b.weighted, b.columns, count)
        trace = 0.0
        for i in range(axes):
            trace += b.form[i, i]
        # Each entry of Q is off by at most BLUR times that of a matrix whose norm is below the trace.
        if above(above(rows.sum_sizes(b.weights[:count])) * (_spectral_norm(b) + 2 * BLUR * trace + TINY)) <= 1.0:
            return True
        for _ in range(2):
            for i in range(axes):
                rows.multiply(b.square[i], b.directions[i], b.form, b.picked)
            _normalise(b.directions, b.square)
    return False


@subroutine
def _highest_rank(table: Table, f: Forms, roots: Array) -> float:
    """At least the rank of every cell in which a measurement of these rows can be looked up."""
    for k in range(len(roots)):
        form = f.about[roots[k]]
        low, high = down(form.low - table.slack[k]), up(form.high + table.slack[k])
        if not (table.seams[k, 0] <= low and high <= table.seams[k, 1]):
            return INF
    table.stack[0], waiting, highest = 0, 1, 0.0
    for _ in range(MOST_NODES):
        if not waiting or highest == INF:
            return highest
        waiting -= 1
        node = table.stack[waiting]
        axis, number = table.axes[node], table.numbers[node]
        if axis < 0:
            highest = max(highest, table.highest[node])
        elif table.highest[node] > highest:
            form, cut = f.about[roots[axis]], table.cuts[number]
            if down(form.low - table.slack[axis]) <= cut:
                table.stack[waiting], waiting = 2 * number + 1, waiting + 1
            if up(form.high + table.slack[axis]) > cut:
                table.stack[waiting], waiting = 2 * number + 2, waiting + 1
    return INF


@subroutine
def value_in(target: Target, f: Forms) -> tuple[float, bool]:
    """At least L, or the rank, on all of the set. It is infinite unless that is surely in the target.

    Also whether the set came near enough to be worth the whole test.
    """
    roots, axes = target.stage.roots, len(target.ball.columns)
    value, condition, squares = f.about[roots[0]], f.about[roots[1]], 0.0
    evaluate(f, target.stage, False)
    for i in range(axes):
        middle = f.about[roots[2 + i]].low / 2 + f.about[roots[2 + i]].high / 2
        squares += middle * middle
    if condition.high < 1.0 or not squares < 1.0:
        return INF, False
    rank = _highest_rank(target.table, f, roots[2 + axes :]) if len(target.table.slack) else -INF
    if rank == INF:
        return INF, False
    evaluate(f, target.stage, True)
    if roots[0] >= target.stage.first and value.low < value.high:
        tighten(f, roots[0])
    if axes and _pokes_out(f, roots[2 : 2 + axes]):
        return INF, False
    inside = condition.low == 1.0 and (not axes or _in_ball(target.ball, f, roots[2 : 2 + axes]))
    return max(rank, value.high) if inside else INF, axes > 0
