"""Taylor models over the unit ball (Makino and Berz, 2003): a polynomial, and a bound on what it leaves out.

A model *encloses* a function of e in the unit ball and t in [0, 1] if, at each such point,

    |value - sum over k and m of terms[k, m] t**k e**m| <= slack + e' form e.

The quadratic form keeps the remainder small in directions where the function hardly bends.

The part of degree d in e is at most its Bombieri norm, the root of the sum of terms[m]**2 m! / d!. That norm of a
product is at most the product of the norms, and it does not notice signs. So rounding is bounded as in forms.py, with
the sum of a model's norms as its size.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from safeagent import budget
from safeagent.check.tube.forms import BLUR, TINY

DEGREE = 4
MOST_VARIABLES = 20
_TOO_HIGH = np.add.outer(range(DEGREE + 1), range(DEGREE + 1)) > DEGREE


def above(x: float) -> float:
    """As in forms.py."""
    return x * (1 + 4 * BLUR) + TINY


class Monomials:
    """Those of at most DEGREE, in order of degree. The first is 1, and the next are the variables."""

    def __init__(self, variables: int) -> None:
        by_degree = [list(itertools.combinations_with_replacement(range(variables), d)) for d in range(DEGREE + 1)]
        place = {monomial: k for k, monomial in enumerate(itertools.chain(*by_degree))}
        self.variables, self.count = variables, len(place)
        self.first = np.cumsum([0, *map(len, by_degree)])  # Of each degree.
        self.weights = np.array(
            [math.prod(map(math.factorial, Counter(m).values())) / math.factorial(len(m)) for m in place]
        )
        products = [
            (place[tuple(sorted(a + b))], place[a], place[b])
            for a in place
            for b in itertools.chain(*by_degree[: DEGREE + 1 - len(a)])
        ]
        self.product, self.left, self.right = np.array(sorted(products)).T.copy()
        self.first_product = np.searchsorted(self.product, np.arange(self.count))
        lower = list(place)[: self.first[DEGREE]]
        # The place of e[i] times each monomial of a lower degree.
        self.raised = np.array([[place[tuple(sorted((i, *m)))] for m in lower] for i in range(variables)])
        self.gradient_weights = self.weights[self.raised] / np.sqrt(self.weights[: len(lower)])
        self.no_form = np.zeros((variables, variables))

    def model(self, coefficients: Iterable[float], slack: float = 0.0) -> Model:
        """From the coefficients of the first monomials."""
        terms = np.array([list(coefficients)], float)
        return Model(self, np.pad(terms, ((0, 0), (0, self.count - terms.size))), slack, self.no_form)

    def interval(self, low: float, high: float) -> Model:
        middle = low / 2 + high / 2
        if not math.isfinite(middle):
            return self.model([], math.inf)
        return self.model([middle], above(max(high - middle, middle - low)))


@dataclass(frozen=True, eq=False)
class Model:
    """One that has overflowed has a `size` or a `remainder` that is not finite, and so has all that is made of it."""

    monomials: Monomials
    terms: np.ndarray  # (powers of t, monomials)
    slack: float
    form: np.ndarray  # (variables, variables)

    @cached_property
    def norms(self) -> np.ndarray:
        """(powers of t, degrees)"""
        squares = np.add.reduceat(self.terms**2 * self.monomials.weights, self.monomials.first[:-1], axis=1)
        norms: np.ndarray = np.sqrt(squares) * (1 + 4 * BLUR) + TINY
        return norms

    @cached_property
    def size(self) -> float:
        """At least the size of the polynomial, anywhere."""
        return above(float(self.norms.sum()))

    @cached_property
    def remainder(self) -> float:
        """At least what the polynomial leaves out, anywhere."""
        return above(self.slack + float(np.linalg.norm(self.form)))

    @property
    def centre(self) -> float:
        return float(self.terms[0, 0])

    @property
    def bounds(self) -> tuple[float, float]:
        """Strictly below and above the value."""
        radius = above(float(self.norms.ravel()[1:].sum()) + self.remainder + BLUR * abs(self.centre))
        return (self.centre - radius, self.centre + radius) if radius < math.inf else (-math.inf, math.inf)

    @property
    def error(self) -> Model:
        """The polynomial slack + e' form e."""
        m, terms = self.monomials, np.zeros((1, self.monomials.count))
        np.add.at(terms[0], m.raised[:, 1 : m.variables + 1], self.form)
        terms[0, 0] = above(self.slack + BLUR * self.remainder)
        return Model(m, terms, 0.0, m.no_form)

    def within(self, slack: float) -> Model:
        """The same polynomial, with another remainder."""
        return Model(self.monomials, self.terms, slack, self.monomials.no_form)

    def _majorant(self, factors: np.ndarray) -> np.ndarray:
        """Q with e' Q e at least the sum of factors[d] p(e)**2 / norm, over the parts p of each degree d >= 1.

        By Euler's identity p(e) = e' grad p(e) / d. For a fixed v, the norm of v' grad p / d is quadratic in v.
        """
        m = self.monomials
        scales = np.repeat(factors[1:] / self.norms[:, 1:], np.diff(m.first[:-1]), axis=1)
        gradients = self.terms[:, m.raised] * m.gradient_weights
        form: np.ndarray = ((gradients * scales[:, None]) @ gradients.swapaxes(1, 2)).sum(axis=0)
        return form

    def __mul__(self, other: Model) -> Model:
        """It keeps as many powers of t as either factor has.

        Parts p and q, with norms a and b, whose product has too high a degree, leave out (p**2 b / a + q**2 a / b) / 2.
        """
        budget.consult()
        m, powers = self.monomials, max(len(self.terms), len(other.terms))
        left, right = self.terms.take(m.left, axis=1), other.terms.take(m.right, axis=1)
        products = np.zeros((powers, len(m.product)))
        for k, row in enumerate(left):
            products[k : k + len(right)] += row * right[: powers - k]
        k, d, j, c = np.indices((*self.norms.shape, *other.norms.shape), sparse=True)
        slack = float((self.norms[k, d] * other.norms[j, c])[(k + j >= powers) & (d + c <= DEGREE)].sum())
        form = m.no_form
        for x, y in ((self, other), (other, self)):
            reach = above(y.size + y.remainder / 2)
            slack += (x.slack + 4 * BLUR * (x.size + x.remainder)) * reach
            form = form + x.form * reach + x._majorant(_TOO_HIGH @ y.norms.sum(axis=0) / 2)
        return Model(m, np.add.reduceat(products, m.first_product, axis=1), above(slack), form)

    def integral(self) -> Model:
        """Over the times from 0 to t."""
        terms = np.pad(self.terms / np.arange(1, len(self.terms) + 1)[:, None], ((1, 0), (0, 0)))
        return replace(self, terms=terms, slack=above(self.slack + BLUR * self.size))

    def at_the_end(self) -> Model:
        """With t = 1."""
        return replace(self, terms=self.terms.sum(axis=0, keepdims=True), slack=above(self.slack + BLUR * self.size))


def total(parts: Iterable[tuple[float, Model]]) -> Model:
    """A weighted sum of at least one model, and at most MOST_TERMS. A weight may be the nearest double."""
    weights, models = zip(*parts, strict=True)
    m = models[0].monomials
    terms, slack, form = np.zeros((max(len(x.terms) for x in models), m.count)), 0.0, m.no_form
    for weight, x in zip(weights, models, strict=True):
        terms[: len(x.terms)] += weight * x.terms
        slack, form = slack + abs(weight) * (x.slack + BLUR * (x.size + x.remainder)), form + abs(weight) * x.form
    return Model(m, terms, above(slack), form)
