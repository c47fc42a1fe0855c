"""Polynomials in floating point, and the condition that one is a sum of squares (Parrilo, 2000).

A polynomial is given by its values at fixed nodes. Products, changes of axes and rates along a field are then plain
arithmetic on arrays, and one matrix turns values into coefficients (Löfberg and Parrilo, 2004).
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from math import comb
from typing import Any, NamedTuple

import numpy as np

from safeagent.prove.semidefinite import Affine, Program

_NOISE = 1e-11  # Relative to the largest weight, what a fit leaves in place of zero.


class Monomials:
    """The products of from `lowest` to `degree` of `count` variables, the lowest first."""

    def __init__(self, count: int, degree: int, lowest: int) -> None:
        self.count, self.degree, self.lowest = count, degree, lowest
        layers = [list(combinations_with_replacement(range(count), d)) for d in range(degree + 1)]
        self.products = [product for layer in layers[lowest:] for product in layer]
        self.degrees = np.array([len(product) for product in self.products])
        places = {product: k for layer in layers for k, product in enumerate(layer)}
        self._steps = [(np.array([places[p[:-1]] for p in layer]), [p[-1] for p in layer]) for layer in layers[1:]]

    def __len__(self) -> int:
        return len(self.products)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """(points, monomials)."""
        layers, coordinates = [np.ones((1, len(points)))], np.ascontiguousarray(points.T)
        for earlier, last in self._steps:
            layers.append(layers[-1][earlier] * coordinates[last])
        return np.concatenate(layers[self.lowest :]).T

    @cached_property
    def nodes(self) -> np.ndarray:
        """Points in and around the unit ball, in opposite pairs: twice as many as fix a polynomial of this degree."""
        rng, pairs = np.random.default_rng(0), comb(self.count + self.degree, self.degree) + 2
        points = unit_vectors(pairs, self.count, rng) * rng.uniform(0.3, 1.3, (pairs, 1))
        return np.vstack([points, -points])

    @cached_property
    def at_nodes(self) -> np.ndarray:
        return self(self.nodes)

    @cached_property
    def fit(self) -> np.ndarray:
        """The matrix that takes values at the nodes to coefficients, by least squares."""
        return np.linalg.pinv(self.at_nodes)

    def explains(self, values: np.ndarray) -> bool:
        """Whether each column of `values` at the nodes is that of a sum of these monomials."""
        return bool((abs(self.at_nodes @ (self.fit @ values) - values) <= 1e-8 * abs(values).max(0)).all())

    @cached_property
    def pairs(self) -> np.ndarray:
        """For each two of these monomials, the place of their product among those of twice the degrees."""
        doubled = monomials(self.count, 2 * self.degree, 2 * self.lowest)
        places = {product: k for k, product in enumerate(doubled.products)}
        return np.array([[places[tuple(sorted(a + b))] for b in self.products] for a in self.products])


@lru_cache(64)
def monomials(count: int, degree: int, lowest: int = 0) -> Monomials:
    return Monomials(count, degree, lowest)


def unit_vectors(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.normal(size=(count, size))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def gram_size(count: int, degree: int) -> int:
    """Of the matrix that shows a polynomial of this degree to be a sum of squares."""
    return comb(count + (degree + 1) // 2, count)


class Given(NamedTuple):
    """A polynomial that is at most 0 wherever a condition is asked."""

    values: np.ndarray  # At the nodes.
    degree: int


class Gram(NamedTuple):
    """The sum of squares m' matrix m, for the monomials m."""

    basis: Monomials
    matrix: Affine


def gram_of(program: Program, basis: Monomials, coefficients: Affine) -> Gram:
    """Every symmetric matrix that gives these coefficients. What they leave open becomes new unknowns."""
    rows, columns = np.tril_indices(len(basis))
    products, twice = basis.pairs[rows, columns], np.where(rows == columns, 1.0, 2.0)
    first = np.unique(products, return_index=True)[1]
    others = np.setdiff1d(np.arange(len(products)), first)
    moves = np.zeros((len(products), len(others)))  # Each passes weight from a product's first entry to another.
    moves[others, np.arange(len(others))], moves[first[products[others]], np.arange(len(others))] = 1, -1
    entries = coefficients[products] * np.isin(np.arange(len(products)), first) + moves @ program.array(len(others))
    place = np.zeros((len(basis), len(basis)), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return Gram(basis, (entries * (1 / twice))[place])


def require_nonnegative(
    program: Program, space: Monomials, values: Affine, givens: Sequence[Given] = (), room: Any = 0.0
) -> list[Gram]:
    """The polynomial in `space` with these values at its nodes is not negative wherever the givens hold.

    That is so if it is s0 - sum of s_k * given_k, for sums of squares s (Putinar), which are returned. The
    matrix of s0 has no eigenvalue below `room`. The degrees of `space` are even.
    """
    count, lowest, multipliers = space.count, space.lowest // 2, []
    for given in givens:
        basis = monomials(count, max(0, space.degree - given.degree) // 2, lowest)
        multipliers.append(Gram(basis, matrix := program.symmetric(len(basis))))
        program.require_semidefinite(matrix)
        at_nodes = basis(space.nodes)
        squares = (at_nodes[:, :, None] * at_nodes[:, None]).reshape(len(at_nodes), -1)
        values = values + given.values[:, None] * squares @ Affine(matrix.weights.reshape(len(basis) ** 2, -1))
    weights = (space.fit @ values).weights
    coefficients = Affine(np.where(abs(weights) > _NOISE * abs(weights).max(0), weights, 0.0))
    first = gram_of(program, monomials(count, space.degree // 2, lowest), coefficients)
    program.require_semidefinite(first.matrix - room * np.eye(len(first.basis)))
    return [first, *multipliers]
