"""Factors, substitutions and sums of squares: true claims with no margin, their false twins, and forged evidence."""

from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Proof, Tree
from safeagent.certificate.pointwise import Factors, Positivity, Substitution, SumOfSquares
from safeagent.check.rules.obligations import for_claim
from safeagent.model import graph as g
from safeagent.prove.positivity import SumsOfSquares
from safeagent.prove.reductions import reductions

X, Y = g.var("x"), g.var("y")
TRIVIAL = Proof("definite")


def claim(show, *given, names="xy"):
    return sa.Formulation(state={name: [-2, 2] for name in names}, claims=[{"show": show, "given": list(given)}])


def obligation_of(formulation):
    return for_claim(formulation.core, formulation.core.claims[0])


def check(formulation, proof):
    saved = sa.Certificate(formulation, (proof,)).to_bytes()
    return sa.check_certificate(sa.Certificate.from_bytes(saved), jobs=1)


@pytest.mark.parametrize(
    ("show", "true", "false"),
    [
        ("x * sign(x) * abs(x)**0.5 >= {} * (x**2)**0.75", 1, 1.001),
        ("x * cbrt(x) >= {} * abs(x)**(4/3)", 0.5, 1.001),
        ("(x - y) * sign(x - y) * abs(x - y)**0.6 >= {} * abs(x - y)**1.6", 0.9, 1.001),
        # With d = atan(x) - y, this is d**2 (cos(y / 2) - c), and cos(1) is 0.5403.
        ("(atan(x) - y) * (atan(x) * cos(y / 2) - y * cos(y / 2) - {0} * atan(x) + {0} * y) >= 0", 0.54, 0.55),
    ],
    ids=["a power at zero", "a cube root", "a power of a difference", "a square times a factor"],
)
def test_a_claim_with_no_margin_is_proved_and_its_twin_refuted(show, true, false):
    verdict = sa.verify(claim(show.format(true)), jobs=1)
    assert verdict and not check(verdict.formulation, verdict.certificate.claims[0]).trusted
    assert sa.verify(claim(show.format(false)), jobs=1).status == "refuted"


def test_a_given_equation_is_solved_for_one_variable():
    ((_, cases),) = reductions(obligation_of(claim("sin(x) <= 2 * y", "2 * y == x", "x >= 0")))
    assert [len(case.variables) for case in cases if case.show is not g.TRUE] == [1]


@pytest.mark.parametrize(
    ("show", "factors", "exponents", "fault"),
    [
        ("x * y**2 <= 0", (-g.ONE, Y), (1, 2), "do not multiply"),
        ("x * y**2 <= 0", (X, Y), (1, 2), "not definite"),  # True factors, but x has both signs.
        ("-y**2 < 0", (-g.ONE, Y), (1, 2), "not definite"),  # A square may be zero.
        ("x <= 0", (X, -g.ONE, Y), (1, 1, 0), "out of range"),
        ("x <= 0", (-g.ONE, g.ZERO, g.ZERO), (1, 2, -2), "not definite"),  # 0 x = 0 says nothing.
        ("x <= 0", (-g.ONE, g.call("sqrt", -X)), (1, 2), "do not multiply"),
    ],
)
def test_factors_of_a_false_claim_are_rejected(show, factors, exponents, fault):
    gap = obligation_of(false := claim(show)).show.args[0]
    with pytest.raises(sa.InvalidCertificate, match=fault):
        check(false, Proof("cases", factors=(Factors((gap, *factors), exponents),), cases=(TRIVIAL,)))


@pytest.mark.parametrize(
    ("show", "base", "count"),
    [
        ("sign(x) >= 0", X, 3),  # False below zero,
        ("sign(x) <= 0", X, 3),  # above it,
        ("abs(sign(x)) >= 1", X, 3),  # and at zero alone.
        ("sign(x) >= 0", X, 1),
        ("sign(x) >= 0", X**2, 3),
        ("sign(x) >= 0", Y, 3),
    ],
)
def test_a_substitution_must_cover_every_case(show, base, count):
    with pytest.raises(sa.InvalidCertificate):
        check(claim(show), Proof("cases", substitution=Substitution((base,), "x", 2), cases=(TRIVIAL,) * count))


def test_no_case_can_give_its_own_meaning_to_a_variable_that_the_claim_lacks():
    whole, ones = Tree.whole(np.array([-2.0]), np.array([2.0])), ((0, Fraction(1)),)
    mirrored = tuple(Proof("boxes", whole, axes=np.array([[side]]), multipliers=ones) for side in (1.0, -1.0))
    with pytest.raises(sa.InvalidCertificate, match="unknown variable"):  # Both cases would be x <= 0.
        check(claim("x <= 1"), Proof("cases", cut=(g.var("axis 0"),), cases=mirrored))
    unbounded = sa.Formulation(state={"x": [-np.inf, np.inf]}, claims=[{"show": "x <= 1"}])
    shifted = Substitution((X + g.var("root for x"),), "x", 1)  # x would be 0, -2 t or -t.
    with pytest.raises(sa.InvalidCertificate, match="unknown variable"):
        check(unbounded, Proof("cases", substitution=shifted, cases=(Proof("z3"),) * 3))


# On the unit ball the quartic is at least 1/3, by Cauchy and Schwarz.
QUARTIC = "x**4 + y**4 + z**4 > {}", "x**2 + y**2 + z**2 >= 1"
TIGHT = "x**4 + y**4 + x**2 + y**2 + {} * x * y * (1 + x * y) >= 0"


@cache
def sums_for(show, *given):
    return SumsOfSquares(obligation_of(claim(show, *given, names="xyz"))).attempt(10)


@pytest.mark.parametrize(("form", "true", "false"), [(QUARTIC, 0.333, 0.334), ((TIGHT,), -1.9, -2.01)])
def test_sums_of_squares_prove_the_true_claim_and_not_its_twin(form, true, false):
    show, *given = form
    proof = sums_for(show.format(true), *given)
    assert not check(claim(show.format(true), *given, names="xyz"), proof).trusted
    assert sums_for(show.format(false), *given) is None
    with pytest.raises(sa.InvalidCertificate, match="leave"):
        check(claim(show.format(false), *given, names="xyz"), proof)


def test_a_sum_of_squares_that_is_zero_somewhere_shows_nothing_strict():
    proof = sums_for(TIGHT.format(-1.9))
    with pytest.raises(sa.InvalidCertificate, match="strict"):
        check(claim(TIGHT.format(-1.9).replace(">=", ">")), proof)


ONE = SumOfSquares(None, np.zeros((1, 1), np.int32), np.ones((1, 1)))


@pytest.mark.parametrize(
    "forged",
    [
        None,
        Positivity(np.zeros(1), np.zeros((1, 1)), ()),  # Axes that reach only x = 0, where it holds.
        Positivity(np.zeros(1), np.full((1, 1), np.nan), ()),
        Positivity(np.zeros(1), np.eye(1), ()),
        Positivity(np.zeros(1), np.eye(1), (replace(ONE, hypothesis=5),)),
        Positivity(np.zeros(1), np.eye(1), (replace(ONE, exponents=np.full((1, 1), -1)),)),
        Positivity(np.zeros(1), np.eye(1), (replace(ONE, exponents=np.full((1, 1), 2**30)),)),
    ],
)
def test_forged_sums_of_squares_are_rejected(forged):
    with pytest.raises(sa.InvalidCertificate):
        check(claim("x**2 <= 1"), Proof("positivity", positivity=forged))
