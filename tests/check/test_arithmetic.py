"""Both rigorous arithmetics, the prover's and the checker's, against mpmath."""

import math
import random
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safeagent.check.steps import elementary
from safeagent.check.steps.affine import forms_for
from safeagent.check.steps.derivative import derivative as checkers_derivative
from safeagent.check.steps.enclosure import Enclosure
from safeagent.compiling.jit import lean_kernel
from safeagent.model import graph as g
from safeagent.model.calculus import derivative, difference
from safeagent.model.parse import Scope
from safeagent.numeric.enclose import enclose, record
from tests import graph_reference as reference

x, y = g.var("x"), g.var("y")
OPERATIONS = {op: g.call(op, x) for op in g.FUNCTIONS} | {
    "sum": x * Fraction(1, 10) - y * 3 + Fraction(1, 3),
    "difference": x - y,
    "tiny weight": x * Fraction(1, 10**400) + y * 10**400,
    "mul": x * y,
    "square": x**2,
    "cube": x**3,
    "high power": x**40,
    "min": g.extreme("min", x, y),
    "max": g.extreme("max", x, y),
    "ite": g.ite(g.lt(x, y), x * 2, y - 1),
}
ends = st.floats(allow_nan=False) | st.floats(-8, 8) | st.floats(-1e-300, 1e-300)
spans = st.tuples(ends, ends, ends).map(sorted).filter(lambda three: math.isfinite(three[1]))
narrow = st.tuples(st.floats(-8, 8), st.integers(0, 60)).map(lambda p: [p[0] - 2.0 ** -p[1], p[0], p[0] + 2.0 ** -p[1]])


def by_prover(node, low, high):
    found = enclose(record([node, x, y], [x, y]), np.array([low]), np.array([high]), forms=True)
    return found.low[0, 0], found.high[0, 0], found.forms[..., 0]


def by_checker(node, low, high):
    enclosure = Enclosure([node, x, y], [x, y])
    found, *_ = enclosure.on(np.array([low]), np.array([high]), forms := forms_for(enclosure.tape))
    rows = [[forms.centre[f, 0], forms.error[f, 0], *forms.slopes[f, :, 0]] for f in enclosure.tape.roots]
    return found.low[0], found.high[0], rows


BOTH = pytest.mark.parametrize("bound", [by_prover, by_checker])


def assert_encloses(bound, node, xs, ys):
    low, high, ((centre, error, *slopes), *inputs) = bound(node, [xs[0], ys[0]], [xs[2], ys[2]])
    assert not math.isnan(low) and not math.isnan(high) and not math.isnan(error)
    with mp.workdps(700):
        for point in [
            (a, b) for a, b in zip(xs, [ys[2], ys[1], ys[0]], strict=True) if math.isfinite(a) and math.isfinite(b)
        ]:
            true = reference.value(node, {x: point[0], y: point[1]}, 700)
            if mp.isnan(true):
                continue
            assert low <= true <= high
            linear = sum(
                s * (mp.mpf(p) - i[0]) / i[2 + k]
                for k, (s, p, i) in enumerate(zip(slopes, point, inputs, strict=True))
                if s
            )
            assert abs(true - centre - linear) <= error


@BOTH
@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=50)
@given(xs=spans | narrow, ys=spans | narrow)
@example(xs=[5e-324] * 3, ys=[0.25] * 3)
@example(xs=[-math.inf, 0.0, math.inf], ys=[0.0, 0.0, 0.0])
@example(xs=[1e308, 1.5e308, math.inf], ys=[-math.inf, -1e308, -1e308])
@example(xs=[1.0, math.pi / 2, 2.0], ys=[-1.0, 0.0, 1.0])
@example(xs=[-800.0, -750.0, -720.0], ys=[720.0, 750.0, 800.0])
def test_every_operation_encloses_the_true_value(bound, name, xs, ys):
    assert_encloses(bound, OPERATIONS[name], xs, ys)


@BOTH
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_nan_bound_means_no_bound(bound, name):
    low, high, _ = bound(OPERATIONS[name], [math.nan, -1.0], [math.nan, 1.0])
    widest = bound(OPERATIONS[name], [-math.inf, -1.0], [math.inf, 1.0])
    assert (low, high) == widest[:2]


@pytest.mark.parametrize("op", g.FUNCTIONS)
@pytest.mark.parametrize("top", [0.0, 1.0])
def test_the_sign_of_a_zero_bound_changes_no_enclosure(op, top):
    enclosure = Enclosure([g.call(op, x), g.call(op, g.extreme("min", x, g.const(2)))], [x])
    plain, signed = enclosure.on(np.array([[0.0], [-0.0]]), np.full((2, 1), top))
    assert (signed.low <= signed.high).all()
    assert all(np.allclose(a, b) for a, b in zip(plain, signed, strict=True))


@BOTH
@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - {"tiny weight"}))
def test_a_point_is_enclosed_to_twelve_digits(bound, name):
    low, high, _ = bound(OPERATIONS[name], [0.7, 1.3], [0.7, 1.3])
    assert high - low <= 1e-12 * max(1, abs(high))


@lean_kernel
def elementary_values(x):
    log, asin = elementary.log(abs(x)), elementary.asin(x / (1 + abs(x)))
    return elementary.exp(x), elementary.tanh(x), elementary.sin(x), log, elementary.atan(x), asin, elementary.erf(x)


def test_the_checkers_elementary_functions_err_by_less_than_they_state():
    rng = np.random.default_rng(0)
    points = [*rng.uniform(-7, 7, 300), *(rng.normal(size=300) * 10.0 ** rng.uniform(-30, 2.3, 300))]
    points += [k * math.pi / 2 for k in range(1, 50)] + [(k + 0.5) * math.log(2) / 2 for k in range(9)] + [1 + 2**-52]
    with mp.workdps(60):
        for point in points:
            at = mp.mpf(point)
            true = mp.exp(at), mp.tanh(at), mp.sin(at), mp.log(abs(at)), mp.atan(at)
            true += mp.asin(point / (1 + abs(point))), mp.erf(at)
            allowed = [elementary.ERROR * abs(value) for value in true]
            allowed[2], allowed[-1] = elementary.ERROR * abs(at), elementary.ERF_ERROR * abs(true[-1])
            for found, value, error in zip(elementary_values(point), true, allowed, strict=True):
                assert abs(found - value) <= error / 2


@BOTH
def test_random_expressions_are_enclosed(bound):
    rng, scope = random.Random(0), Scope({"x": x, "y": y}, {})
    for _ in range(150):
        node = scope.number(reference.random_text(rng, reference.ALGEBRAIC + reference.TRANSCENDENTAL, 4)).value
        width = 10 ** rng.uniform(-6, 0.5)
        assert_encloses(
            bound,
            node,
            *(sorted(c + width * rng.random() for _ in range(3)) for c in (rng.uniform(-3, 3), rng.uniform(-3, 3))),
        )


@BOTH
def test_the_excess_width_falls_with_the_square_of_the_box(bound):
    node = g.call("sin", x) * y - x * y + x**3 * y / 6  # Nearly flat at (0.1, 1), though each term is not.
    widths = [np.diff(bound(node, [0.1, 1.0], [0.1 + w, 1.0 + w])[:2])[0] for w in (1e-1, 1e-2)]
    assert widths[1] < widths[0] / 50


@pytest.mark.parametrize("differentiate", [derivative, checkers_derivative])
def test_derivatives_match_one_sided_difference_quotients(differentiate):
    rng, scope, step = random.Random(1), Scope({"x": x, "y": y}, {}), Fraction(1, 10**40)
    forms = [
        *reference.ALGEBRAIC[:-1],
        *reference.TRANSCENDENTAL[:5],
        "asin(tanh({}) / 2)",
        "sqrt(1 + ({})**2)",
        "log(2 + sin({}))",
    ]
    for _ in range(150):
        node = scope.number(reference.random_text(rng, forms, 3)).value
        a, b = Fraction(rng.randint(-2, 2)), Fraction(rng.randint(-2, 2))  # Whole numbers land on the kinks.
        with mp.workdps(120):
            quotient = (
                reference.value(node, {x: a + 2 * step, y: b - step}) - reference.value(node, {x: a, y: b})
            ) * 10**40
            rate = reference.value(differentiate(node, {x: g.const(2), y: g.const(-1)}), {x: a, y: b})
            assert abs(rate - quotient) < 1e-20


def test_the_difference_form_is_an_identity():
    rng, scope = random.Random(2), Scope({"x": x, "y": y}, {})
    for _ in range(100):
        node = scope.number(reference.random_text(rng, reference.ALGEBRAIC + reference.TRANSCENDENTAL, 3)).value
        a, b = Fraction(rng.random()), Fraction(rng.random())
        with mp.workdps(120):
            true = reference.value(node, {x: a + b, y: b - 1}) - reference.value(node, {x: a, y: b})
            assert abs(reference.value(difference(node, {x: y, y: -g.ONE}), {x: a, y: b}) - true) < 1e-50
