"""Taylor models against runs that scipy solves, and the squares that keep an ellipsoid on which the loop bends."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import safeagent as sa
from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.check.tube.loop import Conditions, Unsupported, closed_loop
from safeagent.check.tube.polynomials import DEGREE, Monomials
from safeagent.check.tube.taylor import after_a_sample
from tests.tube.test_invariance import confirm, image_of
from tests.tube.test_step import LAWS, MATH, NAMES, TERMS, seeds

MONOMIALS = Monomials(3)
SMOOTH = ["x * y", "sin(2 * z)", "x**3", "cos(x + y)", "z / (2 + x**2)", "u * cos(z)", "exp(-y**2)"]


def at(model, e):
    """The polynomial's value at a point, and how far the truth may be from it."""
    powers = np.ones(MONOMIALS.count)
    for _ in range(DEGREE):
        powers[MONOMIALS.raised] = np.outer(e, powers[: MONOMIALS.raised.shape[1]])
    return model.terms[0] @ powers, model.slack + e @ model.form @ e


def sample_and_truth(rng, time, terms, law, radius):
    """For points of the unit ball: the true next state, the polynomials' values, and their remainders."""
    rates = [f"u - {name}" + "".join(f" + {rng.normal():.2f} * ({t})" for t in rng.choice(terms, 2)) for name in NAMES]
    core = sa.Formulation(
        state=dict.fromkeys(NAMES, (-9, 9)), input={"u": [-9, 9]}, actions={"a": {"u": law}}, task={"within": 1},
        uncertain={"w": [-0.1, 0.2], "k": {"range": [0.4, 0.5], "constant": True}},
        **{time: dict(zip(NAMES, rates, strict=True))}, **{"timing": {"period": 0.05}} if time == "flow" else {},
    ).core  # fmt: skip
    centre, axes = rng.uniform(-0.5, 0.5, 3), radius * rng.uniform(-1, 1, (3, 3))
    start = [*map(MONOMIALS.model, np.column_stack([centre, axes])), MONOMIALS.interval(0.4, 0.5)]
    image = after_a_sample(closed_loop(core, core.actions[0], Conditions()), start, int(rng.integers(1, 3)))[:3]
    field = compile(f"[{', '.join(rates)}]", "", "eval")
    for e in rng.normal(size=(6, 3)):
        e *= rng.choice([1, 1, 0.3]) / np.linalg.norm(e)
        state = centre + axes @ e
        known = {"u": eval(law, MATH, dict(zip(NAMES, state, strict=True))), "k": rng.choice([0.4, 0.5])}
        for w in rng.choice([-0.1, 0.2], 2 if time == "flow" else 1):

            def rate(_, x, known=known | {"w": w}):
                return np.array(eval(field, MATH, known | dict(zip(NAMES, x, strict=True))))

            flow = time == "flow" and solve_ivp(rate, (0, 0.025), state, "DOP853", rtol=1e-12, atol=1e-13)
            state = flow.y[:, -1] if flow else rate(0, state)
        yield state, *np.transpose([at(x, e) for x in image])


@settings(max_examples=16)
@given(st.sampled_from(["step", "flow"]), st.sampled_from([0.01, 0.2]), seeds)
def test_the_polynomials_hold_a_run_under_extreme_switching_disturbances(time, radius, seed):
    rng = np.random.default_rng(seed)
    try:
        found = list(sample_and_truth(rng, time, TERMS, str(rng.choice(LAWS)), radius))
    except Unsupported:
        reject()
    for truth, value, remainder in found:
        assert (abs(truth - value) <= remainder + 1e-11).all()


@settings(max_examples=8)
@given(st.sampled_from(["step", "flow"]), seeds)
def test_a_smooth_loop_errs_only_in_the_fifth_order(time, seed):
    for truth, value, remainder in sample_and_truth(np.random.default_rng(seed), time, SMOOTH, LAWS[0], 0.03):
        assert (abs(truth - value) <= remainder + 1e-11).all() and (remainder < 3e-6).all()


def test_what_a_product_leaves_out_is_small_where_its_factors_are():
    x, y = MONOMIALS.model([0, 1]), MONOMIALS.model([0, 0, 1])
    fifth = x * x * x * y * y
    assert at(fifth, np.array([0, 0, 1.0]))[1] < 1e-9
    assert at(fifth, np.array([0.6, 0.4, 0]) ** 0.5)[1] >= 0.6**1.5 * 0.4


@pytest.mark.parametrize("rate", ["x**2", "-1 / x"])
def test_polynomials_do_not_outlive_the_solution(rate):
    core = sa.Formulation(state={"x": [-9, 9]}, flow={"x": rate}, timing={"period": 1.1}, task={"within": 1.1}).core
    with pytest.raises(Unsupported):
        after_a_sample(closed_loop(core, core.actions[0], Conditions()), [MONOMIALS.model([1, 0.01])], 4)


def spinning(level, push=0.0, most=1):
    """Two rigid bodies, whose gyroscopic terms keep the length. Only a**2 can add to it: 0.1 r**2 > 0.1 r if r > 1."""
    flow = {
        "a": "3 * b * c + u + 0.1 * a**2", "b": "-5 * a * c - b / 10 + push", "c": "2 * a * b - c / 10",
        "d": "3 * e * f - d / 10", "e": "-5 * d * f - e / 10", "f": "2 * d * e - f / 10",
    }  # fmt: skip
    return sa.Formulation(
        state=dict.fromkeys(flow, (-2, 2)), input={"u": [-most, most]}, uncertain={"push": [-push, push]}, flow=flow,
        timing={"period": 0.01}, actions={"damp": {"u": "-a / 10"}},
        task={"lyapunov": " + ".join(f"{x}**2" for x in flow), "level": level, "start": dict.fromkeys(flow, 0)},
    )  # fmt: skip


def test_an_ellipsoid_that_bends_far_more_than_it_contracts_is_proved_and_no_false_twin():
    certificate = Certificate.from_bytes(sa.verify(spinning(0.49, 0.01), jobs=1).certificate.to_bytes())
    (image,) = sa.check_certificate(certificate).certificate.tasks[0].images
    assert image.squares is not None
    for false in (spinning(1.05), spinning(0.49, 0.075), spinning(0.49, 0.01, most=0.069)):
        assert image_of(false) is None
        with pytest.raises(InvalidCertificate, match=r"within the region|do not cover"):
            confirm(false, replace(image, tree=image.tree.whole(np.full(6, -9.0), np.full(6, 9.0))))


def test_forged_squares_are_rejected():
    image = image_of(true := spinning(0.49, 0.01))
    squares = image.squares
    for change, message in [
        ({"alone": 0 * squares.alone, "inward": 0 * squares.inward}, "do not show"),
        ({"inward": 1.1 * squares.inward}, "do not show"),
        ({"alone": math.nan * squares.alone}, "do not show"),
        ({"weights": math.inf * squares.weights}, "do not show"),
        ({"weights": -squares.weights}, "malformed"),
        ({"weights": squares.weights[1:]}, "malformed"),
        ({"inward": squares.alone}, "malformed"),
        ({"substeps": 0}, "too large"),
    ]:
        with pytest.raises(InvalidCertificate, match=message):
            confirm(true, replace(image, squares=replace(squares, **change)))
