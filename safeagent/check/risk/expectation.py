"""The expected value of a function of one sample's noise, as an expression in everything else."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from safeagent.certificate import InvalidCertificate
from safeagent.check.jobs import require
from safeagent.check.risk.distributions import between, is_continuous, mean_between, power_mean, support
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr
from safeagent.model.noise import Finite

MAX_JOINT_BINS = 256

Edges = Sequence[Sequence[Fraction]]  # For each noise. Those of a noise that is not continuous are not read.


def by_moments(value: Expr, noises: Sequence[Variable]) -> Expr:
    """The exact expected value of something that is a polynomial in the noise."""
    by_symbol, (offset, summands), parts = {z.symbol: z for z in noises}, g.terms(value), []
    for summand, scale in summands.items():  # One at a time, since each reads few of the states.
        if (terms := algebra.polynomial(summand)) is None:
            raise InvalidCertificate("the next value of the Lyapunov function is too large to expand.")
        for monomial, weight in terms.items():
            rest = [(factor, power) for factor, power in monomial if factor not in by_symbol]
            means = [power_mean(by_symbol[factor], power) for factor, power in monomial if factor in by_symbol]
            parts.append((scale * weight * math.prod(means), algebra.product(rest)))
    mean = g.total(parts, offset)
    require(not by_symbol.keys() & g.variables(mean), "the next value of L is not a polynomial in the noise")
    return mean


class Bin(NamedTuple):
    """A draw is between `low` and `high` with a probability of at most `mass`. Its mean is then `mean` +- `error`."""

    low: Fraction
    high: Fraction
    mass: Fraction
    mean: Fraction
    error: Fraction


def _bins(noise: Variable, edges: Sequence[Fraction]) -> tuple[list[Bin], float]:
    """The bins of one noise, and a bound on the probability of a draw that is in none."""
    if isinstance(noise, Finite):
        return [Bin(z, z, p, z, Fraction(0)) for z, p in zip(noise.values, noise.probabilities, strict=True)], 0.0
    if not is_continuous(noise):
        low, high = support(noise, Fraction(0))
        return [Bin(low, high, Fraction(1), low, high - low)], 0.0
    require(1 < len(edges) <= MAX_JOINT_BINS + 1, "a noise has no bins, or too many")
    require(all(a < b for a, b in itertools.pairwise(edges)), "the edges of the bins do not increase")
    found = between(noise, edges)
    return [
        Bin(low, high, Fraction(mass), *map(Fraction, mean_between(noise, low, high)))
        for (low, high), mass in zip(itertools.pairwise(edges), found.most, strict=True)
    ], found.tail


class Binned:
    """The noises, cut into boxes. A draw is in none of them with a probability of at most `tail`."""

    def __init__(self, noises: Sequence[Variable], edges: Edges) -> None:
        require(len(edges) == len(noises), "the bins do not match the noises")
        each, tails = zip(*map(_bins, noises, edges), strict=True)
        require(math.prod(map(len, each)) <= MAX_JOINT_BINS, "the noise is cut into too many bins")
        self.noises, self.boxes = noises, list(itertools.product(*each))
        self.tail = sum(map(Fraction, tails), Fraction(0))
        self.masses = [math.prod((part.mass for part in box), start=Fraction(1)) for box in self.boxes]
        self.draws = tuple(
            Variable(z.name, g.const(own[0].low), g.const(own[-1].high), z.integer)
            for z, own in zip(noises, each, strict=True)
        )

    def bound(self, value: Expr, guide: Expr, errors: Sequence[Variable]) -> tuple[Expr, list[Variable]]:
        """A sum over the boxes, and the new variables that it reads.

        Theorem. For any slope s that does not read the noise z, the mean of `value` on a box is that of
        value - s (z - m), where m is the mean of z there. So it is at most the highest value of that on the box. Each
        box has its own copy of z, and of the `errors` that may depend on z. The highest value of the sum, over all the
        copies, is therefore at least the sum over the boxes of `masses` times the mean of `value`.

        The slopes are those of secants of `guide`. Where that is like `value`, a box loses only its width squared.
        """
        terms: list[tuple[Fraction, Expr]] = []
        variables: list[Variable] = []
        for number, (box, mass) in enumerate(zip(self.boxes, self.masses, strict=True)):
            pairs = list(zip(self.noises, box, strict=True))
            ranges = [Variable(z.name, g.const(part.low), g.const(part.high), z.integer) for z, part in pairs]
            copies = {v.symbol: replace(v, name=f"{v.name} in bin {number}") for v in (*ranges, *errors)}
            variables += copies.values()
            terms.append((mass, g.substitute([value], {x: copy.symbol for x, copy in copies.items()})[0]))
            middle = {z.symbol: g.const(part.mean) for z, part in pairs}
            for z, part in pairs:
                if part.low < part.high:
                    a, b = (g.substitute([guide], middle | {z.symbol: g.const(end)})[0] for end in part[:2])
                    slope = (b - a) / (part.high - part.low)
                    terms.append((-mass, slope * (copies[z.symbol].symbol - part.mean)))
                    terms.append((mass * part.error, g.call("abs", slope)))
        return g.total(terms), variables
