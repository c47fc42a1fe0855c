"""Fewer generators, for a set that is a little larger.

Two moves change the set, and each can only enlarge it:

    boxing    a generator is dropped, and the sizes of its entries are added to the slack of their rows;
    merging   a generator g = a k + r is dropped, k is lengthened by the factor 1 + |a|, and r is boxed.

The rest of this file only chooses among them, and any choice is sound. What a disturbance added in one sample is nearly
parallel to what it added in the next, so merging those loses far less than boxing them would.
"""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.tube import forms as f
from safeagent.check.tube.forms import BLUR, TINY, Forms, above
from safeagent.jit import lean_inline, subroutine

_BESIDE_THE_SLACK = 0.05  # An entry below this share of its row's slack is no reason to keep a generator.
_NO_PARTNER = -1


class Choices(NamedTuple):
    """Room to work in. A *place* counts the generators from the longest to the shortest."""

    scales: np.ndarray  # For each row, what makes its remainder 1.
    directions: np.ndarray  # (rows, places): the scaled generators, with length 1.
    columns: np.ndarray  # For each place.
    lengths: np.ndarray
    partners: np.ndarray  # The place of the longer generator that is most nearly parallel.
    cosines: np.ndarray
    costs: np.ndarray
    ranking: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


def new_choices(rows: int, columns: int) -> Choices:
    def numbers(kind: type = float) -> np.ndarray:
        return np.zeros(max(rows, columns), kind)

    return Choices(
        scales=numbers(), directions=np.zeros((rows, columns)), columns=numbers(np.int64), lengths=numbers(),
        partners=numbers(np.int64), cosines=numbers(), costs=numbers(), ranking=numbers(np.int64),
        rows=numbers(np.int64), weights=numbers(),
    )  # fmt: skip


@lean_inline
def _merge(forms: Forms, column: int, into: int, a: float) -> None:
    """With a = 0 this is boxing."""
    for row in range(len(forms.about)):
        g, k = forms.terms[row, column], forms.terms[row, into]
        if g != 0.0 or a * k != 0.0:
            longer = (1 + abs(a)) * k
            forms.about[row].slack = above(forms.about[row].slack + abs(g - a * k) + BLUR * (abs(g) + abs(longer)))
            forms.terms[row, into] = longer
            forms.terms[row, column] = 0.0


@subroutine
def _close_up(forms: Forms, first: int, choices: Choices) -> None:
    """Drop the columns from `first` on that are zero, and bring each form up to date."""
    symbols, count = forms.symbols[0], first
    for column in range(first, symbols.count):
        for row in range(len(forms.about)):
            if forms.terms[row, column] != 0.0:
                choices.ranking[count], count = column, count + 1
                break
    for row in range(len(forms.about)):
        form, terms = forms.about[row], forms.terms[row]
        if form.width > first:
            for j in range(first, count):
                terms[j] = terms[choices.ranking[j]]
            for j in range(count, symbols.count):
                terms[j] = 0.0
            form.width = count
            f.finish(forms, row, form.centre, form.slack, form.low, form.high)
    symbols.count = count


@subroutine
def box_lonely(forms: Forms, first: int, choices: Choices) -> None:
    """Box the generators from `first` on that matter in one row at most, which loses next to nothing."""
    for column in range(first, forms.symbols[0].count):
        rows = 0
        for row in range(len(forms.about)):
            rows += abs(forms.terms[row, column]) > _BESIDE_THE_SLACK * forms.about[row].slack
        if rows <= 1:
            _merge(forms, column, column, 0.0)
    _close_up(forms, first, choices)


@subroutine
def _sort(order: np.ndarray, keys: np.ndarray, count: int) -> None:
    """order[:count] becomes the indices of keys[:count], from the largest key down (Shell's method)."""
    for k in range(count):
        order[k] = k
    gap = count
    while gap > 1:
        gap = max(1, gap * 3 // 8)
        for k in range(gap, count):
            index, place = order[k], k
            while place >= gap and keys[order[place - gap]] < keys[index]:
                order[place], place = order[place - gap], place - gap
            order[place] = index


@lean_inline
def _lay_out(forms: Forms, c: Choices, first: int, count: int) -> None:
    """Fill `scales`, `columns`, `lengths` and `directions` for the `count` generators from `first` on."""
    squares = c.costs
    for j in range(count):
        squares[j] = 0.0
    for row in range(len(forms.about)):
        terms = forms.terms[row, first:]
        scale = c.scales[row] = 1 / (f.norms(terms, 1.0, terms, 0.0, 0, count)[1] + forms.about[row].slack + TINY)
        for j in range(count):
            squares[j] += (scale * terms[j]) ** 2
    _sort(c.columns, squares, count)
    for place in range(count):
        c.lengths[place] = math.sqrt(squares[c.columns[place]]) + TINY
        c.columns[place] += first
        for row in range(len(forms.about)):
            c.directions[row, place] = forms.terms[row, c.columns[place]] * (c.scales[row] / c.lengths[place])


@lean_inline
def _find_partner(c: Choices, place: int) -> None:
    """The longer generator that is most nearly parallel, unless an axis is more so."""
    used, best, partner, dots = 0, 0.0, _NO_PARTNER, c.costs
    for row in range(len(c.directions)):
        if c.directions[row, place] != 0.0:
            c.rows[used], c.weights[used], used = row, c.directions[row, place], used + 1
            best = max(best, abs(c.directions[row, place]))
    for other in range(place):
        dots[other] = 0.0
    f.add_rows(dots, c.directions, c.rows, c.weights, used, place)
    for other in range(place):
        if abs(dots[other]) > best:
            best, partner = abs(dots[other]), other
    c.partners[place], c.cosines[place] = partner, best if partner == _NO_PARTNER else dots[partner]


@lean_inline
def _cost(c: Choices, place: int) -> float:
    """The length of what would be boxed askew."""
    return c.lengths[place] * math.sqrt(max(1 - c.cosines[place] ** 2, 0.0))


@subroutine
def reduce(forms: Forms, most: int, c: Choices) -> None:
    """If more than `most` generators follow those of the start, merge the cheapest, down to about 3/4 of that."""
    symbols = forms.symbols[0]
    while symbols.count - symbols.kept > most:
        count = symbols.count - symbols.kept
        _lay_out(forms, c, symbols.kept, count)
        for place in range(count):
            _find_partner(c, place)
        for place in range(count):
            c.costs[place] = _cost(c, place)
        _sort(c.ranking, c.costs, count)
        affordable = c.costs[c.ranking[most * 3 // 4]]
        for place in range(count - 1, -1, -1):
            column, partner = c.columns[place], c.partners[place]
            if _cost(c, place) > affordable:
                continue
            if partner == _NO_PARTNER:
                _merge(forms, column, column, 0.0)
            else:
                along = c.cosines[place] * c.lengths[place]
                _merge(forms, column, c.columns[partner], along / c.lengths[partner])
                c.lengths[partner] += abs(along)
        for row in range(len(forms.about)):
            if forms.about[row].width > symbols.kept:
                forms.about[row].width = symbols.count
        _close_up(forms, symbols.kept, c)
