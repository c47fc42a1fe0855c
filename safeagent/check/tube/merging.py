"""Fewer generators, for a set that is a little larger.

Two moves change the set, and each can only enlarge it:

    boxing    a generator is dropped, and the sizes of its entries are added to the slack of their rows;
    merging   a generator g = a k + b m + r is dropped, k and m grow by the factors 1 + |a| and 1 + |b|, and r is boxed.

The rest of this file only chooses among them, and any choice is sound. What a disturbance added in one sample is nearly
parallel to what it added in the next, so merging those loses far less than boxing them would.
"""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.tube import forms as f
from safeagent.check.tube.forms import BLUR, TINY, Forms, above
from safeagent.compiling.jit import inline, subroutine

_BESIDE_THE_SLACK = 0.05  # An entry below this share of its row's slack is no reason to keep a generator.
_HARM_OF_BOXING = 2.0  # Beside that of lengthening a generator by as much.
_NEARLY_PARALLEL = 1e-9
_NO_PARTNER = -1


class Choices(NamedTuple):
    """Room to work in. A *place* counts the generators from the longest to the shortest."""

    scales: np.ndarray  # For each row, what makes its remainder 1.
    directions: np.ndarray  # (rows, places): the scaled generators, with length 1.
    columns: np.ndarray  # For each place.
    lengths: np.ndarray
    partners: np.ndarray  # The place of the longer generator that is most nearly parallel.
    cosines: np.ndarray
    to_it: np.ndarray  # Cosines with the generator at hand,
    to_partner: np.ndarray  # and with its partner.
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
        to_it=numbers(), to_partner=numbers(), rows=numbers(np.int64), weights=numbers(),
    )  # fmt: skip


@subroutine
def _merge(forms: Forms, column: int, first: int, a: float, second: int, b: float) -> None:
    """The two that take it in are different columns, unless b = 0. With a = b = 0 this is boxing."""
    for row in range(len(forms.about)):
        terms = forms.terms[row]
        g, k, m = terms[column], terms[first], terms[second]
        if g != 0.0 or a * k != 0.0 or b * m != 0.0:
            terms[second] = (1 + abs(b)) * m
            terms[first] = (1 + abs(a)) * k
            rounding = BLUR * (abs(g) + abs(terms[first]) + abs(terms[second]))
            forms.about[row].slack = above(forms.about[row].slack + abs(g - a * k - b * m) + rounding)
            terms[column] = 0.0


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
            _merge(forms, column, column, 0.0, column, 0.0)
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


@inline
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


@subroutine
def _compare(cosines: np.ndarray, c: Choices, place: int, count: int) -> float:
    """Fill in the cosines between one direction and the first `count`. Returns the highest with an axis."""
    used, nearest_axis = 0, 0.0
    for row in range(len(c.directions)):
        if c.directions[row, place] != 0.0:
            c.rows[used], c.weights[used], used = row, c.directions[row, place], used + 1
            nearest_axis = max(nearest_axis, abs(c.directions[row, place]))
    for other in range(count):
        cosines[other] = 0.0
    f.add_rows(cosines, c.directions, c.rows, c.weights, used, count)
    return nearest_axis


@inline
def _find_partner(c: Choices, place: int) -> None:
    """The longer generator that is most nearly parallel, unless an axis is more so."""
    best, partner = _compare(c.to_it, c, place, place), _NO_PARTNER
    for other in range(place):
        if abs(c.to_it[other]) > best:
            best, partner = abs(c.to_it[other]), other
    c.partners[place], c.cosines[place] = partner, best if partner == _NO_PARTNER else c.to_it[partner]


@inline
def _least_squares(cosine: float, to_it: float, to_partner: float) -> tuple[float, float, float]:
    """The a and b for a direction, its partner and another, given their cosines; and how much that enlarges the set."""
    aside = to_it - cosine * to_partner
    b = aside / (1 + _NEARLY_PARALLEL - to_partner**2)
    a = cosine - b * to_partner
    return a, b, abs(a) + abs(b) + _HARM_OF_BOXING * math.sqrt(max(1 - cosine**2 - b * aside, 0.0))


@subroutine
def _merge_with_partners(forms: Forms, c: Choices, place: int) -> None:
    """Between two generators, what is left over is of the second order in the angle. Beside one, it is of the first."""
    first, cosine, harms = c.partners[place], c.cosines[place], c.costs
    _compare(c.to_it, c, place, place)
    _compare(c.to_partner, c, first, place)
    for other in range(place):
        harms[other] = _least_squares(cosine, c.to_it[other], c.to_partner[other])[2]
    second = first
    for other in range(place):
        if harms[other] < harms[second]:
            second = other
    a, b, _ = (cosine, 0.0, 0.0) if second == first else _least_squares(cosine, c.to_it[second], c.to_partner[second])
    a, b = a * c.lengths[place], b * c.lengths[place]
    _merge(forms, c.columns[place], c.columns[first], a / c.lengths[first], c.columns[second], b / c.lengths[second])
    c.lengths[first] += abs(a)
    c.lengths[second] += abs(b)


@inline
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
                _merge(forms, column, column, 0.0, column, 0.0)
            else:
                _merge_with_partners(forms, c, place)
        for row in range(len(forms.about)):
            if forms.about[row].width > symbols.kept:
                forms.about[row].width = symbols.count
        _close_up(forms, symbols.kept, c)
