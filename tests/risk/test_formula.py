"""The task's own function as a supermartingale."""

import math
from fractions import Fraction

import pytest

import safeagent as sa
from safeagent.certificate import Certificate
from safeagent.check.risk.distributions import power_mean
from safeagent.check.risk.expectation import by_moments
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.testing import simulate_risk
from tests.risk.problems import homing, proved
from tests.risk.test_distributions import CONTINUOUS, drawing
from tests.risk.test_forgeries import assert_rejected


@pytest.mark.parametrize(("entry", "truth"), [CONTINUOUS[0], *CONTINUOUS[3:]])
def test_the_moments_are_those_of_the_distribution(entry, truth):
    (noise,) = drawing(entry).noises
    assert [float(power_mean(noise, n)) for n in range(1, 7)] == pytest.approx([truth.moment(n) for n in range(1, 7)])


def test_expected_descent_gives_kushners_bounds():
    verdict = proved(homing)
    assert 9 / 400 <= verdict.risk <= 1.02 * 9 / 400
    assert 1 <= verdict.expected_steps / (9 / (0.75 - math.cos(1) ** 2 / 4)) <= 1.05
    sa.check_certificate(Certificate.from_bytes(verdict.certificate.to_bytes()))
    trials = simulate_risk(verdict, episodes=500)
    assert trials.failures == trials.alarms == trials.unfinished == 0
    assert 1 < trials.mean_steps < verdict.expected_steps


def test_a_function_that_does_not_fall_on_average_proves_nothing():
    assert "not shown to fall on average" in sa.verify(homing().replace(step={"x": "x + cos(x) + z"}), jobs=1).reason


def test_the_mean_of_a_long_sum_is_exact():
    noises = [Variable(f"z{k}", None, None, deviation=Fraction(2)) for k in range(150)]
    assert by_moments(g.total([(1, (z.symbol + 1) ** 2) for z in noises]), noises) is g.const(150 * 5)


def test_with_nothing_unsafe_the_goal_is_reached_with_probability_one():
    assert sa.verify(homing(safe=None).replace(step={"x": "x / 2 + z"}, task={"risk": "1e-40"}), jobs=1).risk == 0


@pytest.mark.parametrize(
    ("message", "tables", "changes"),
    [
        ("drift", None, {"drift": lambda drift: 2 * drift}),
        ("drift", {"noise": {"z": {"normal": 0.6}}}, {}),
        ("drift", {"noise": {"z": {"uniform": [0, 1]}}}, {}),
        ("height", None, {"at_start": Fraction(8)}),
        ("below the ceiling", None, {"ceiling": Fraction(500)}),
        ("below the ceiling", None, {"ceiling": None}),
        ("not negative", {"task": {"lyapunov": "x**2 - 1"}}, {}),
        ("admissible", {"step": {"x": "x * cos(x) / 2 + z + 0 * sqrt(z)"}}, {}),
        ("admissible", {"actions": {"run": {"when": "x > 0"}}}, {}),
        ("polynomial in the noise", {"step": {"x": "x * cos(x) / 2 + abs(z)"}}, {}),
        ("more than the proof states", {"task": {"within": 20}}, {}),
        ("more than the proof states", None, {"risk": 0.02}),
        ("expected steps", None, {"expected_steps": 10.0}),
        ("not expected to fall", None, {"drift": Fraction(0)}),
        ("stated level", {"task": {"level": 100}}, {}),
        ("bonus is negative", None, {"bonus": Fraction(-1)}),
    ],
)
def test_expected_descent_is_held_to_each_hypothesis(message, tables, changes):
    assert_rejected(homing, message, tables, **changes)
