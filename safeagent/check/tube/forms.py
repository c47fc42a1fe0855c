"""Affine forms (Stolfi and de Figueiredo, 1997), stored as the rows of a matrix.

All forms share symbols e. The first `round` symbols lie together in the Euclidean unit ball, and each of the others
lies in [-1, 1]. Rows *enclose* some real values if there is one such e for which, in every row,

    |value - centre - terms @ e| <= slack    and    low <= value <= high.

A column of `terms` is a generator. With no round symbols the rows are a zonotope, and with only those an ellipsoid.

Rounding. Every number below is a sum of at most MOST_TERMS products, whose factors may be the doubles nearest to the
true ones. In whatever order it is added up, its error is below BLUR times the sum of the products' sizes, plus TINY for
underflow. Each operation adds that to its slack. A form that overflows is replaced by its interval.
"""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF, down, middle_of, up, widened
from safeagent.compiling.jit import inline, subroutine, summing_kernel

MOST_TERMS = 2**13
BLUR = 2.0**-38  # Four times MOST_TERMS roundings.
TINY = 2.0**-330
_WORTH_A_SYMBOL = 2.0**-26  # Slack below this share of a form's size is rounding, and stays slack.
_OUTDONE = 1.9  # An interval narrower than so many times the slack tells more than the terms do.

FORM = np.dtype(
    [
        ("centre", np.float64),
        ("slack", np.float64),
        ("low", np.float64),
        ("high", np.float64),
        ("spread", np.float64),  # At least |terms @ e|, for every e.
        ("size", np.float64),  # At least TINY + |centre| + slack + the sum of |terms|.
        ("width", np.int64),  # Terms from this column on are zero.
    ],
    align=True,
)
SYMBOLS = np.dtype(
    [
        ("round", np.int64),
        ("kept", np.int64),  # The first symbols stand for the start. They keep their place and their meaning.
        ("count", np.int64),  # How many are in use.
    ]
)


class Forms(NamedTuple):
    about: np.ndarray  # A FORM for each row.
    terms: np.ndarray  # (rows, room for symbols)
    symbols: np.ndarray  # One SYMBOLS, shared by all forms of a tube.


def new_forms(rows: int, columns: int, symbols: np.ndarray) -> Forms:
    return Forms(np.zeros(rows, FORM), np.zeros((rows, columns)), symbols)


@inline
def above(x: float) -> float:
    """At least the true value of a sum of products that are not negative, which was computed as `x`."""
    return x * (1 + BLUR) + TINY


@summing_kernel
def norms(a: np.ndarray, p: float, b: np.ndarray, q: float, round_: int, width: int) -> tuple[float, float]:
    """For the terms p a + q b, as computed: the most that they reach, and the sum of their sizes."""
    squares = in_ball = in_box = 0.0
    for j in range(round_):
        term = p * a[j] + q * b[j]
        squares += term * term
        in_ball += abs(term)
    a, b = a[round_:], b[round_:]
    for j in range(width - round_):
        in_box += abs(p * a[j] + q * b[j])
    return math.sqrt(squares) + in_box, in_ball + in_box


@summing_kernel
def add_rows(
    total: np.ndarray, matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, count: int, width: int
) -> None:
    """total += weights[:count] @ matrix[rows[:count]], in the first `width` columns.

    Four rows at a time, since otherwise most of the time goes to loading and storing `total`.
    """
    for k in range(0, count - 3, 4):
        a, b, c, d = matrix[rows[k]], matrix[rows[k + 1]], matrix[rows[k + 2]], matrix[rows[k + 3]]
        p, q, r, s = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for j in range(width):
            total[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for k in range(count - count % 4, count):
        a, p = matrix[rows[k]], weights[k]
        for j in range(width):
            total[j] += p * a[j]


@inline
def clear(forms: Forms, row: int) -> None:
    terms = forms.terms[row]
    for j in range(forms.about[row].width):
        terms[j] = 0.0
    forms.about[row].width = 0


@subroutine
def set_interval(forms: Forms, row: int, low: float, high: float) -> None:
    """A form that reads no symbol."""
    clear(forms, row)
    form = forms.about[row]
    form.low, form.high = widened(low, high)
    form.centre, form.slack = middle_of(form.low, form.high)
    form.spread, form.size = 0.0, above(abs(form.centre) + form.slack)


@subroutine
def finish(forms: Forms, row: int, centre: float, slack: float, low: float, high: float) -> None:
    """Complete a form whose terms and width are written, and whose value is also known to be from `low` to `high`."""
    form, terms = forms.about[row], forms.terms[row]
    reach, length = norms(terms, 1.0, terms, 0.0, forms.symbols[0].round, form.width)
    form.centre, form.slack, form.spread = centre, slack, above(reach)
    form.size = above(abs(centre) + slack + length)
    radius = up(form.spread + slack)
    if not (form.size < INF and radius < INF):
        set_interval(forms, row, low, high)
        return
    low, high = widened(low, high)
    form.low, form.high = widened(max(low, down(centre - radius)), min(high, up(centre + radius)))
    if form.high - form.low < _OUTDONE * slack:
        set_interval(forms, row, form.low, form.high)


@subroutine
def copy(target: Forms, row: int, source: Forms, origin: int) -> None:
    new, old = target.terms[row], source.terms[origin]
    for j in range(max(target.about[row].width, source.about[origin].width)):
        new[j] = old[j]
    target.about[row] = source.about[origin]


@subroutine
def blend(
    target: Forms, row: int, p: float, first: Forms, a: int, q: float, second: Forms, b: int,
    least: float, most: float, low: float, high: float,
) -> None:  # fmt: skip
    """p a + q b + something from `least` to `most`, which is known to be from `low` to `high`."""
    x, y = first.about[a], second.about[b]
    shift, error = middle_of(least, most)
    centre = p * x.centre + q * y.centre + shift
    rounding = BLUR * (abs(p) * x.size + abs(q) * y.size + abs(shift))
    slack = above(abs(p) * x.slack + abs(q) * y.slack + error + rounding)
    width = max(x.width, y.width)
    terms, left, right = target.terms[row], first.terms[a], second.terms[b]
    for j in range(width):
        terms[j] = p * left[j] + q * right[j]
    for j in range(width, target.about[row].width):
        terms[j] = 0.0
    target.about[row].width = width
    finish(target, row, centre, slack, low, high)


@inline
def deviation(p: float, first: Forms, a: int, q: float, second: Forms, b: int) -> float:
    """How far p a + q b may be from the same blend of their centres, also as that is computed."""
    x, y = first.about[a], second.about[b]
    reach, _ = norms(first.terms[a], p, second.terms[b], q, first.symbols[0].round, max(x.width, y.width))
    return above(reach + abs(p) * (x.slack + BLUR * x.size) + abs(q) * (y.slack + BLUR * y.size))


@inline
def name_slack(forms: Forms, row: int, room: int) -> None:
    """Give a form's slack a new symbol, so that it can cancel later, unless `room` symbols are in use."""
    form, symbols = forms.about[row], forms.symbols[0]
    if symbols.count < room and _WORTH_A_SYMBOL * form.size < form.slack < INF:
        forms.terms[row, symbols.count] = form.slack
        symbols.count += 1
        form.spread, form.slack, form.width = up(form.spread + form.slack), 0.0, symbols.count
