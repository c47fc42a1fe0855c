"""Polynomials of the state, in axes of their own in which the set that matters is about the unit ball."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from safeagent.prove.polynomials import Monomials
from safeagent.prove.synthesis.formulas import written_offsets, written_product, written_sum

_WRITTEN_ERROR = 1e-5  # In the unit ball, and relative to the values there.


@dataclass(frozen=True, eq=False)
class Frame:
    """The state is centre + axes @ z."""

    centre: np.ndarray
    axes: np.ndarray

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.axes)

    def states(self, z: np.ndarray) -> np.ndarray:
        return self.centre + z @ self.axes.T

    def coordinates(self, states: np.ndarray) -> np.ndarray:
        return (states - self.centre) @ self.inverse.T


@dataclass(frozen=True, eq=False)
class Polynomial:
    """basis(z) @ weights. A law has one column of weights for each input."""

    frame: Frame
    basis: Monomials
    weights: np.ndarray

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return self.basis(z) @ self.weights

    def at(self, states: np.ndarray) -> np.ndarray:
        return self(self.frame.coordinates(states))

    def times(self, factor: float) -> "Polynomial":
        return replace(self, weights=factor * self.weights)

    def in_frame(self, frame: Frame, basis: Monomials | None = None) -> "Polynomial":
        """The same function. The centre stays, and `basis` has at least the monomials that it had."""
        basis = basis or self.basis
        return Polynomial(frame, basis, basis.fit @ self(basis.nodes @ (self.frame.inverse @ frame.axes).T))

    def written(self, names: Sequence[str], offset: float = 0.0) -> str:
        """In the states, with the fewest digits that leave it as it is. A thin set needs many."""
        basis, spans = self.basis, np.linalg.norm(self.frame.axes, axis=1)
        plain = self.in_frame(Frame(self.frame.centre, np.diag(spans)))
        columns, wanted = basis(basis.nodes @ self.frame.axes.T / spans), self(basis.nodes)
        sizes = np.array([spans[list(product)].prod() for product in basis.products])
        for digits in range(6, 18, 2):
            kept = abs(plain.weights) > 10.0**-digits * abs(plain.weights).max() / 100
            weights = np.array([float(f"{w:.{digits}g}") for w in kept * plain.weights / sizes])
            if abs(columns @ (weights * sizes) - wanted).max() <= _WRITTEN_ERROR * abs(wanted).max():
                break
        offsets, constant = written_offsets(names, self.frame.centre), basis.degrees == 0
        terms = [written_product(offsets[k] for k in product) for product in basis.products if product]
        return written_sum(weights[~constant], terms, offset + weights[constant].sum(), digits)
