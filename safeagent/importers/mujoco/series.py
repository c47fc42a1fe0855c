"""Sums of products of named factors and of sines and cosines of sums of angles.

The equations of a tree of joints have this form. Multiplying out in it turns cos a cos b - sin a sin b into
cos(a + b), and cancels sin² + cos², which leaves the short equations that one would derive by hand.
"""

from __future__ import annotations

import cmath
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

CANCELLED = 1e-13  # A sum this small beside its terms is rounding left over from an exact zero.


class Monomial(NamedTuple):
    """The product of `factors`, and of exp(i Σ multiple * x[index]) over the (index, multiple) of `angles`."""

    factors: tuple[str, ...] = ()
    angles: tuple[tuple[int, int], ...] = ()

    def times(self, other: Monomial) -> Monomial:
        multiples = dict(self.angles)
        for index, multiple in other.angles:
            multiples[index] = multiples.get(index, 0) + multiple
        angles = tuple(sorted(pair for pair in multiples.items() if pair[1]))
        return Monomial(tuple(sorted(self.factors + other.factors)), angles)


class Series:
    """A real function. Each term with angles comes with its complex conjugate."""

    def __init__(self, terms: Iterable[tuple[Monomial, complex]]) -> None:
        sums: dict[Monomial, complex] = {}
        sizes: dict[Monomial, float] = {}
        for monomial, weight in terms:
            sums[monomial] = sums.get(monomial, 0) + weight
            sizes[monomial] = sizes.get(monomial, 0) + abs(weight)
        self.terms: dict[Monomial, complex] = {}
        for monomial, total in sums.items():
            real, imaginary = (
                part if abs(part) > CANCELLED * sizes[monomial] else 0 for part in (total.real, total.imag)
            )
            if real or imaginary:
                self.terms[monomial] = complex(real, imaginary)

    @staticmethod
    def of(value: Any) -> Series:
        """A number, or a text that can stand as a factor of a product."""
        if isinstance(value, Series):
            return value
        return Series([(Monomial((value,)), 1) if isinstance(value, str) else (Monomial(), float(value))])

    @staticmethod
    def cosine(index: int, shift: float) -> Series:
        """cos(x[index] - shift)."""
        half = cmath.exp(-1j * shift) / 2
        return Series([(Monomial((), ((index, 1),)), half), (Monomial((), ((index, -1),)), half.conjugate())])

    def __add__(self, other: Any) -> Series:
        return Series(itertools.chain(self.terms.items(), Series.of(other).terms.items()))

    def __mul__(self, other: Any) -> Series:
        pairs = itertools.product(self.terms.items(), Series.of(other).terms.items())
        return Series((a.times(b), p * q) for (a, p), (b, q) in pairs)

    def __neg__(self) -> Series:
        return self * -1

    def __sub__(self, other: Any) -> Series:
        return self + -Series.of(other)

    def __rsub__(self, other: Any) -> Series:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def constant(self) -> float | None:
        """Its value, if that never changes."""
        return None if set(self.terms) - {Monomial()} else self.terms.get(Monomial(), 0j).real

    @property
    def least(self) -> float:
        """A bound from below, wherever the angles are."""
        if any(monomial.factors for monomial in self.terms):
            return -float("inf")
        return sum(-abs(weight) if monomial.angles else weight.real for monomial, weight in self.terms.items())

    def __str__(self) -> str:
        products = []
        for (factors, angles), weight in sorted(self.terms.items()):
            powers = [factor if count == 1 else f"{factor}**{count}" for factor, count in Counter(factors).items()]
            if not angles:
                products.append(_product(weight.real, powers))
            elif angles[0][1] > 0:  # With its conjugate.
                angle = _sum([_product(multiple, [f"x[{index}]"]) for index, multiple in angles])
                waves = {"cos": 2 * weight.real, "sin": -2 * weight.imag}
                products += [_product(size, [*powers, f"{wave}({angle})"]) for wave, size in waves.items() if size]
        return _sum(products)


def _product(weight: float, factors: list[str]) -> str:
    size = f"{abs(weight):.15g}"
    return "-" * int(weight < 0) + " * ".join(factors if factors and size == "1" else [size, *factors])


def _sum(products: list[str]) -> str:
    return " + ".join(products).replace("+ -", "- ") or "0"


class Definitions:
    """Entries for [define]. Each is a function of the vector x."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}

    def add(self, name: str, text: Any) -> Series:
        self.texts[f"{name}(x)"] = str(text)
        return Series.of(f"{name}(x)")

    def named(self, name: str, value: Any) -> Series:
        """`value` under a name of its own, unless it is a number."""
        value = Series.of(value)
        return value if value.constant is not None else self.add(name, value)
