"""Affine forms against exact arithmetic, and the S-procedure against vertices."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeagent import budget
from safeagent.check.tube.quadratic import is_definite, stays_below
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g

X, Y = g.var("x"), g.var("y")
seeds = st.integers(0, 2**32)


def zonotope(centre, generators, round_=0):
    centre, generators = np.array(centre, float), np.array(generators, float)
    everything = np.full(len(centre), np.inf)
    return Zonotope(centre, generators, np.zeros(len(centre)), -everything, everything, round_)


def grown(parts):
    """Each operation is kept within its domain, so that every expression has a value."""
    total = [op for op in g.FUNCTIONS if op not in ("inv", "sqrt", "log", "asin", "exp")]
    return st.one_of(
        st.builds(lambda a, b, w: a + w * b, parts, parts, st.fractions(-3, 3, max_denominator=10)),
        st.builds(g.multiply, parts, parts),
        st.builds(g.power, parts, st.integers(2, 5)),
        st.builds(g.call, st.sampled_from(total), parts),
        st.builds(lambda op, a: g.call(op, a**2 + Fraction(1, 10)), st.sampled_from(["inv", "sqrt", "log"]), parts),
        st.builds(
            lambda op, a: g.call(op, g.call("sin", a) * Fraction(9, 10)), st.sampled_from(["asin", "exp"]), parts
        ),
        st.builds(g.extreme, st.sampled_from(["min", "max"]), parts, parts),
        st.builds(lambda c, a, b: g.ite(g.lt(c), a, b), parts, parts, parts),
    )


@settings(max_examples=400)
@given(st.recursive(st.sampled_from([X, Y, X - Y, g.const(Fraction(1, 3))]), grown, max_leaves=6), seeds)
def test_a_form_holds_the_exact_value_at_the_same_symbols(expression, seed):
    rng = np.random.default_rng(seed)
    round_ = int(rng.choice([0, 2]))
    points = zonotope(rng.normal(size=2), rng.normal(size=(2, 3)) * 10.0 ** rng.integers(-9, 1), round_)
    e = np.where(rng.random(3) < 0.6, rng.choice([-1.0, 1.0], 3), rng.uniform(-1, 1, 3))
    e[:round_] /= max(1, np.linalg.norm(e[:round_]) * (1 + 1e-15))

    def at(forms, row):
        return Fraction(forms.centre[row]) + sum(map(lambda a, b: Fraction(a) * Fraction(b), forms.generators[row], e))

    point = {X: at(points, 0), Y: at(points, 1)}
    if rng.random() < 0.3:  # Bounds that are narrower than the forms.
        near, reach = np.array(list(point.values()), float), abs(points.generators).sum(1) * rng.random((2, 2)) / 3
        points = points._replace(low=near - reach[0] - 1e-14, high=near + reach[1] + 1e-14)
    function = Function([expression], [], [X, Y])
    function._code = function._code._replace(sloped=seed % 2 == 1)
    form = function.on(points)
    low, high = exact.bounds(expression, point)
    assert form.low[0] <= high and low <= form.high[0]
    if np.isfinite(form.slack[0]):
        rest = Fraction(form.slack[0]) + sum(map(Fraction, abs(form.generators[0, 3:])))
        assert at(form, 0) - rest <= high and low <= at(form, 0) + rest


@pytest.mark.parametrize("op", [op for op in g.FUNCTIONS if op != "floor"])
def test_every_function_errs_only_in_the_second_order(op):
    form = Function([g.call(op, X)], [], [X]).on(zonotope([0.5], [[1e-3]]))
    assert form.slack[0] < 1e-5 < abs(form.generators[0, 0])


def test_a_product_of_like_factors_has_one_sign():
    form = Function([X * Y], [], [X, Y]).on(zonotope([0, 0], [[1, 1], [2, 2]]))
    assert form.low[0] == pytest.approx(0, abs=1e-8) and form.high[0] == pytest.approx(8)


def test_an_error_that_is_used_twice_cancels():
    bent = g.call("exp", X)
    form = Function([g.extreme("max", bent + 5, g.ZERO) - bent], [], [X]).on(zonotope([0], [[1]]))
    assert form.high[0] - form.low[0] < 1e-8


def test_what_overflows_is_unbounded_and_satisfies_nothing():
    huge = g.call("exp", X) * Y
    form = Function([huge], [g.le(huge, 10**300), g.le(-huge, 10**300)], [X, Y]).on(zonotope([800, 0], np.eye(2)))
    assert (form.low.tolist(), form.high.tolist()) == ([-np.inf, 0, 0], [np.inf, 1, 1])


def test_a_set_of_the_wrong_shape_never_reaches_a_kernel():
    with pytest.raises(ValueError, match="does not fit"):
        Function([X], [], [X, Y]).on(zonotope([0], [[1]]))


@settings(max_examples=25)
@given(seeds)
def test_the_s_procedure_is_sound_and_within_its_known_ratio(seed):
    rng = np.random.default_rng(seed)
    points, root = zonotope(rng.normal(size=3), rng.normal(size=(3, 6))), rng.normal(size=(3, 3))
    vertices = points.centre + np.array(list(itertools.product([-1, 1], repeat=6))) @ points.generators.T
    highest = ((vertices @ root) ** 2).sum(1).max()
    assert not stays_below(points, root @ root.T, highest * (1 - 1e-9))
    assert stays_below(points, root @ root.T, highest * np.pi / 2)  # Nesterov, 1998.


def test_the_s_procedure_is_exact_on_a_ball_and_heeds_a_slab():
    ball = zonotope([0, 0], np.diag([2.0, 1.0]), 2)
    assert stays_below(ball, np.eye(2), 4.001) and not stays_below(ball, np.eye(2), 3.999)
    slab = ball.rows(slice(1))._replace(low=np.array([-1.0]), high=np.array([1.0]))  # There the most is 1 + 3 / 4.
    assert stays_below(ball, np.eye(2), 1.751, slab) and not stays_below(ball, np.eye(2), 1.749, slab)


def test_the_s_procedure_stops_when_time_is_up():
    with pytest.raises(budget.OutOfBudget), budget.limited(1e-9):
        stays_below(zonotope([0, 0], np.eye(2)), np.eye(2), 2.001)


def test_definiteness_counts_the_error_and_not_the_scale():
    nearly = np.array([[1, 0.999], [0.999, 1]]) * np.outer([1e-9, 1e9], [1e-9, 1e9])
    assert is_definite(nearly, np.zeros((2, 2))) and not is_definite(nearly, 0.001 * nearly)
    assert not is_definite(np.ones((2, 2)), np.zeros((2, 2)))
    assert not is_definite(np.array([[1, np.nan], [np.nan, 1]]), np.zeros((2, 2)))
