"""Whether a tube has ended in the certified set. These kernels allocate nothing, and their work is bounded."""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF, down, up
from safeagent.check.tube import flow
from safeagent.check.tube import forms as f
from safeagent.check.tube.evaluate import Formulas, evaluate
from safeagent.check.tube.flow import Workspace
from safeagent.check.tube.forms import BLUR, TINY, Forms, above
from safeagent.compiling.jit import lean_inline, subroutine, summing_kernel

MOST_AXES = 128  # Of a ball, so that a sum over a whole matrix has fewer than 4 * MOST_TERMS terms.
MOST_NODES = 4096  # Of a table, that one test may visit.
SQUARINGS = 6
_ROUNDS = 5  # Of choosing the weights in `_in_ball`.
_EVENNESS = 0.02  # Keeps a generator's weight away from zero.
_SMALL = 2.0**-100


class Ball(NamedTuple):
    """Room to test a set against the unit ball."""

    columns: np.ndarray  # (axes, generators)
    weighted: np.ndarray  # The same shape.
    weights: np.ndarray  # For each generator.
    lengths: np.ndarray
    directions: np.ndarray  # (axes, axes): where the set seems to reach furthest.
    shape: np.ndarray  # (axes, axes), as are the next two.
    power: np.ndarray
    square: np.ndarray
    sizes: np.ndarray  # SQUARINGS + 1 of them.
    rows: np.ndarray  # 0, 1, ..., axes - 1.


class Table(NamedTuple):
    """A Tree, with the highest rank under each node. A cell that is not certified has an infinite one."""

    axes: np.ndarray
    cuts: np.ndarray  # Tree.thresholds
    numbers: np.ndarray  # Tree.ranks
    highest: np.ndarray
    slack: np.ndarray  # For each state. With no states there is no table.
    seams: np.ndarray  # (states, 2): a measurement that may lie beyond these may have been wrapped.
    stack: np.ndarray


class Target(NamedTuple):
    """The states at which a condition holds, whose image is in the unit ball, and that lie in certified cells.

    The roots of `code` are L, the axes of the ball, the states that the table reads, and the condition.
    """

    code: Formulas
    ball: Ball
    table: Table


def new_ball(axes: int, symbols: int) -> Ball:
    count = symbols + axes + 1
    columns, weighted = np.zeros((2, axes, count))
    directions, shape, power, square = np.zeros((4, axes, axes))
    weights, lengths, sizes = np.zeros(count), np.zeros(count), np.zeros(SQUARINGS + 1)
    return Ball(columns, weighted, weights, lengths, directions, shape, power, square, sizes, np.arange(axes))


@summing_kernel
def _dot(a: np.ndarray, b: np.ndarray, count: int) -> float:
    total = 0.0
    for j in range(count):
        total += a[j] * b[j]
    return total


@lean_inline
def _gram(result: np.ndarray, a: np.ndarray, b: np.ndarray, count: int) -> None:
    """a @ b.T, which must be symmetric but for rounding, and is made exactly so."""
    for i in range(len(result)):
        for k in range(i + 1):
            result[i, k] = result[k, i] = _dot(a[i], b[k], count)


@subroutine
def _normalise(result: np.ndarray, matrix: np.ndarray) -> float:
    """result = matrix / size, whose Frobenius norm is at most 1 + BLUR. Returns the size."""
    squares = 0.0
    for i in range(len(matrix)):
        squares += _dot(matrix[i], matrix[i], len(matrix))
    size = math.sqrt(squares) + _SMALL
    for i in range(len(matrix)):
        for k in range(len(matrix)):
            result[i, k] = matrix[i, k] / size
    return size


@lean_inline
def _spectral_norm(b: Ball) -> float:
    """At least that of `shape`. For a symmetric A, |A|**2 = |A A|, and the Frobenius norm bounds the last power."""
    b.sizes[0] = _normalise(b.power, b.shape)
    for k in range(1, SQUARINGS + 1):
        _gram(b.square, b.power, b.power, len(b.power))
        b.sizes[k] = _normalise(b.power, b.square)
    norm = 1 + BLUR
    for k in range(SQUARINGS, 0, -1):
        norm = above(math.sqrt(above(b.sizes[k] * (norm + BLUR) + BLUR)))
    return above(b.sizes[0] * (norm + BLUR))


@lean_inline
def _weigh(b: Ball, count: int) -> float:
    """Weigh each generator by its length along `directions`. Nothing rests on these, but that they are positive.

    Returns about the least bound that any weights can give.
    """
    axes, along, least = len(b.columns), b.weighted[0], 0.0
    for j in range(count):
        b.weights[j] = 0.0
    for i in range(axes):
        for j in range(count):
            along[j] = 0.0
        f.add_rows(along, b.columns, b.rows, b.directions[i], axes, count)
        for j in range(count):
            b.weights[j] += along[j] ** 2
    for j in range(count):
        least += math.sqrt(b.weights[j])
        b.weights[j] = math.sqrt(b.weights[j] + _EVENNESS * b.lengths[j] / axes) + _SMALL
    return least


@subroutine
def _in_ball(b: Ball, forms: Forms, roots: np.ndarray) -> bool:
    """Whether these rows are surely in the unit ball.

    Take the centre and each slack as further generators m_j. For weights d_j > 0 and a unit vector w, by Cauchy and
    Schwarz, (sum of |w' m_j|)**2 <= (sum of d_j) w' Q w, where Q is the sum of m_j m_j' / d_j.
    """
    axes, symbols = len(roots), forms.symbols[0].count
    count = symbols + axes + 1
    for j in range(count):
        b.lengths[j] = 0.0
    for i in range(axes):
        form, row, terms = forms.about[roots[i]], b.columns[i], forms.terms[roots[i]]
        if not (form.low >= -1.0 and form.high <= 1.0 and form.size < 1 / _SMALL):
            return False
        for j in range(symbols):
            row[j] = terms[j]
        for k in range(axes):
            row[symbols + k], b.directions[i, k] = form.slack if k == i else 0.0, (k == i) / math.sqrt(axes)
        row[count - 1] = form.centre
        for j in range(count):
            b.lengths[j] += row[j] ** 2
    for _ in range(_ROUNDS):
        if _weigh(b, count) > 1.0:
            return False
        total = trace = 0.0
        for j in range(count):
            total += b.weights[j]
        for i in range(axes):
            for j in range(count):
                b.weighted[i, j] = b.columns[i, j] / b.weights[j]
        _gram(b.shape, b.weighted, b.columns, count)
        for i in range(axes):
            trace += b.shape[i, i]
        # Each entry of Q is off by at most BLUR times that of a matrix whose norm is below the trace.
        if above(above(total) * (_spectral_norm(b) + 2 * BLUR * trace + TINY)) <= 1.0:
            return True
        for _ in range(2):
            for i in range(axes):
                for k in range(axes):
                    b.square[i, k] = _dot(b.directions[i], b.shape[k], axes)
            _normalise(b.directions, b.square)
    return False


@subroutine
def _highest_rank(table: Table, forms: Forms, roots: np.ndarray) -> float:
    """At least the rank of every cell in which a measurement of these rows can be looked up."""
    for k in range(len(roots)):
        form = forms.about[roots[k]]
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
            form, cut = forms.about[roots[axis]], table.cuts[number]
            if down(form.low - table.slack[axis]) <= cut:
                table.stack[waiting], waiting = 2 * number + 1, waiting + 1
            if up(form.high + table.slack[axis]) > cut:
                table.stack[waiting], waiting = 2 * number + 2, waiting + 1
    return INF


@subroutine
def value_in(target: Target, work: Workspace) -> tuple[float, bool]:
    """At least L, or the rank, on all of the tube's set. It is infinite unless that set is surely in the target.

    Also whether the set came near enough to be worth the whole test.
    """
    code, nodes, symbols = target.code, work.nodes, work.now.symbols[0]
    roots, axes, count = code.tape.roots, len(target.ball.columns), symbols.count
    flow.load(code, work, work.now, False)
    evaluate(code, nodes, work.operands, 0)
    squares = 0.0
    for i in range(axes):
        squares += nodes.about[roots[1 + i]].centre ** 2
    if nodes.about[roots[-1]].high < 1.0 or not squares < 1.0:
        return INF, False
    rank = _highest_rank(target.table, nodes, roots[1 + axes : -1]) if len(target.table.slack) else -INF
    if rank == INF:
        return INF, False
    flow.load(code, work, work.now, True)
    evaluate(code, nodes, work.operands, 0 if axes else work.room)
    inside = nodes.about[roots[-1]].low == 1.0 and (not axes or _in_ball(target.ball, nodes, roots[1 : 1 + axes]))
    symbols.count = count
    return max(rank, nodes.about[roots[0]].high) if inside else INF, axes > 0
