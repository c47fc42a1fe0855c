"""Evidence for one pointwise obligation: hints that let the checker confirm it without searching."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from safeagent.certificate.cases import CaseTree
from safeagent.certificate.fields import Doubles, Exact, Graph, Integers
from safeagent.certificate.tree import Tree


@dataclass(frozen=True)
class Equilibrium:
    """A point at which a gap and its gradient vanish, and a box around it on which its Hessian is definite."""

    point: dict[str, Exact]
    radius: dict[str, Exact]


@dataclass(frozen=True, eq=False)
class Part:
    """How one conjunct of what is to be shown is made an obligation of its own."""

    givens: tuple[int, ...]  # Those that it keeps.
    axes: Doubles | None = None  # It is stated in z = axes @ x, for the variables x that it then reads.
    inner: Proof | None = None  # None if it is identical to an earlier part.


@dataclass(frozen=True, eq=False)
class SumOfSquares:
    """|factor @ m|**2, for the monomials m whose powers are the rows of `exponents`."""

    hypothesis: int | None  # The one that it multiplies, if any.
    exponents: Integers
    factor: Doubles


@dataclass(frozen=True, eq=False)
class Positivity:
    """Sums of squares in z, where the variables are origin + axes @ z."""

    origin: Doubles
    axes: Doubles
    terms: tuple[SumOfSquares, ...]


@dataclass(frozen=True)
class Factors:
    """A gap, and then the factors whose powers multiply to it."""

    expressions: Graph
    exponents: tuple[int, ...]


@dataclass(frozen=True)
class Substitution:
    """The one expression of `base` is put as a power of a new variable, which takes the place of `variable`."""

    base: Graph
    variable: str
    exponent: int


@dataclass(frozen=True, eq=False)
class Proof:
    """Evidence for one pointwise obligation.

    "boxes"     the obligation holds on each leaf of `tree`, by one affine form for each comparison
    "relaxation"  no leaf of `trees` holds a counterexample, by bounds that are passed backward
    "definite"  with `multipliers`, its gap is a negative semidefinite quadratic form
    "support"   the gap is negative on a given `ellipsoid`, by the most that its affine part can be there
    "squares"   with `multipliers`, and less some squares, it is a smaller obligation, which `inner` proves
    "parts"     each conjunct follows from some of the givens
    "cases"     by its `factors`, a `substitution` or a `cut`, it follows from obligations that `cases` prove
    "positivity"  sums of squares show that a polynomial gap is not positive
    "z3"        z3 finds no counterexample; the checker asks it again, and says so
    """

    method: Literal["boxes", "relaxation", "definite", "support", "squares", "parts", "cases", "positivity", "z3"]
    tree: Tree | None = None
    axes: Doubles | None = None  # The tree divides z = axes @ x.
    rewrites: Graph = ()  # In pairs: an expression, and an identical one to enclose in its place.
    multipliers: tuple[tuple[int, Exact], ...] = ()  # Which given comparison, and its weight.
    equilibrium: Equilibrium | None = None
    ellipsoid: int | None = None  # A given that confines the variables, whose ranges are cut to it first.
    parameters: tuple[str, ...] = ()  # Variables that count as coefficients of the quadratic form.
    centre: dict[str, Exact] | None = None  # Functions give way to secants from here, whose slopes are coefficients.
    squares: Graph = ()  # A, S, B, T with gap = A - S, the ellipsoid's gap = B + T, and sums of squares S and T.
    inner: Proof | None = None
    parts: tuple[Part, ...] = ()
    factors: tuple[Factors, ...] = ()
    substitution: Substitution | None = None
    cut: Graph = ()  # One polynomial: the first case is where it is at most zero, and the second where it is above.
    cases: tuple[Proof, ...] = ()
    positivity: Positivity | None = None
    trees: tuple[CaseTree | Tree, ...] = ()  # One for each conjunct of what is to be shown. Boxes may do for some.
    twins: tuple[tuple[int, int], ...] = ()  # A kink, and an earlier one from which it is taken to differ little.
    option: int | None = None  # Before any of this, what is to be shown is replaced, by `Obligation.with_option`.

    @property
    def trusts_z3(self) -> bool:
        inner = (self.inner, *self.cases, *(part.inner for part in self.parts))
        return self.method == "z3" or any(proof is not None and proof.trusts_z3 for proof in inner)
