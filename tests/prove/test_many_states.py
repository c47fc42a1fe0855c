"""Options, support functions and sectors: proofs in many states with no boxes, and their false twins."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest

import safeagent as sa
from safeagent.certificate import Proof
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.secants import with_secants
from safeagent.model import graph as g
from safeagent.model.core import Variable

BALL = "x @ x <= 1"


def claim(show, *given, size=2):
    return sa.Formulation(state={"x": {"shape": [size], "range": [-2, 2]}}, claims=[{"show": show, "given": given}])


def accepts(formulation, proof):
    try:
        return bool(sa.check_certificate(sa.Certificate.from_bytes(sa.Certificate(formulation, (proof,)).to_bytes())))
    except sa.InvalidCertificate:
        return False


@pytest.mark.parametrize(("time", "change"), [("flow", "{}"), ("step", "x + ({}) / 10")])
def test_a_ring_of_twelve_oscillators_is_proved_by_algebra_alone(time, change):
    def ring(gain):
        rates = f"[{gain} * sin(x[i - 1]) - x[i] for i in range(12)]"
        task = {"lyapunov": "x @ x", "goal": "x @ x <= 0.01", "start": BALL}
        return sa.Formulation(
            state={"x": {"shape": [12], "range": [-2, 2]}}, task=task, **{time: {"x": change.format(rates)}}
        )

    assert not sa.check_certificate(sa.verify(ring(0.5), method="algebra", jobs=1).certificate).trusted
    assert not sa.verify(ring(1.1), method="algebra", jobs=1)


@pytest.mark.parametrize(
    ("show", "ball", "true", "false"),
    [
        ("3 * x[0] + 4 * x[1] <= {}", BALL, 5.001, 4.999),
        ("3 * x[0] + 4 * x[1] <= {}", "(x[0] - 0.5)**2 + 4 * x[1]**2 <= 1", 5.106, 5.105),  # 1.5 + sqrt(13)
        ("x[0] + x[1]**2 <= {}", BALL, 2.001, 1.249),
    ],
)
def test_the_support_function_bounds_a_gap_on_an_ellipsoid(show, ball, true, false):
    proof = Proof("support", ellipsoid=0)
    assert accepts(claim(show.format(true), ball), proof) and not accepts(claim(show.format(false), ball), proof)


@pytest.mark.parametrize("given", ["x[0]**2 - x[1]**2 <= 1", "x @ x >= 1", "x @ x + x[0]**3 <= 1", "x[0] <= x[1]"])
def test_only_an_ellipsoid_has_a_support_function(given):
    assert not accepts(claim("x[0] <= 1.9", given), Proof("support", ellipsoid=0))


def test_an_option_is_an_alternative_or_the_failure_of_a_given():
    def options(show, *given):
        return [k for k in range(-2, 5) if accepts(claim(show, BALL, *given), Proof("support", ellipsoid=0, option=k))]

    assert options("x[0] <= 0 or x[1] <= 1.1") == [2]
    assert options("x[0] <= 0 and x[1] <= 1.1") == []
    assert options("x[0] <= 0", "x[0] + x[1] >= 1.42") == [1]
    assert options("x[0] <= 0", "x[0] + x[1] >= 1.41") == []


@pytest.mark.parametrize(("f", "slope"), [("sin(x[0])", 1), ("clip(3 * x[0], -1, 1)", 3), ("abs(tanh(x[0]))", 1)])
def test_a_function_lies_in_the_sector_of_its_slopes(f, slope):
    proof = Proof("definite", ellipsoid=0, centre={"x[0]": Fraction(0), "x[1]": Fraction(0)})
    true, false = (claim(f"x[0] * {f} <= {slope + more} * x[0]**2", BALL) for more in (0.001, -0.001))
    assert accepts(true, proof) and not accepts(false, proof)


def test_a_sector_reaches_to_its_centre_and_spans_no_jump_or_pole():
    def slopes(function, centre):
        x = Variable("x", g.const(1.25), g.const(1.75))
        ob = Obligation((x,), (), g.le(g.call(function, x.symbol)))
        return with_secants(ob, {"x": Fraction(centre)}).variables[1].box

    assert slopes("exp", 3) == pytest.approx((math.exp(1.25), math.exp(3)))
    assert slopes("floor", 1.1) == (0, 0) and slopes("inv", 0.5)[0] == pytest.approx(-4)
    for function, centre in (("floor", 0.5), ("inv", -1), ("sqrt", 0)):
        with pytest.raises(sa.InvalidCertificate, match="no sector"):
            slopes(function, centre)


@pytest.mark.parametrize("far", ["norm(x) >= 0.5", "any(abs(x) >= 0.5)", "any(x >= 0.5) or any(x <= -0.5)"])
def test_a_goal_of_any_shape_keeps_the_state_from_the_origin(far):
    def proved(least):
        return sa.verify(
            claim(f"x @ x + x[0] * sin(x[1]) / 10 >= {least}", BALL, far, size=7), method="algebra", jobs=1
        )

    assert proved(0.15) and not proved(0.26)


def test_a_cut_needs_a_polynomial_and_both_its_cases():
    x, proof = g.var("x[0]"), Proof("definite", multipliers=((0, Fraction(1)),))
    either = claim("x[0] <= 1 or x[0] >= 0")
    cases = (replace(proof, option=1), replace(proof, option=2))
    assert accepts(either, Proof("cases", cut=(x,), cases=cases))
    assert not accepts(either, Proof("cases", cut=(x,), cases=cases[:1]))
    assert not accepts(claim("x[0] <= 1 or x[0] >= 1.5"), Proof("cases", cut=(x,), cases=cases))
    with pytest.raises(sa.InvalidCertificate, match="no polynomial"):
        sa.check_certificate(sa.Certificate(either, (Proof("cases", cut=(g.call("log", x),), cases=cases),)))


def test_a_root_is_compared_by_its_square():
    proof = Proof("definite", multipliers=((0, Fraction(1)),), centre={"x[0]": Fraction(0), "x[1]": Fraction(0)})
    assert accepts(claim("x @ x >= 0.25", "norm(x) >= 0.5"), proof)
    assert not accepts(claim("x @ x >= 0.26", "norm(x) >= 0.5"), proof)
    assert not accepts(claim("x @ x >= 0.25", "norm(x) >= -0.5"), proof)
