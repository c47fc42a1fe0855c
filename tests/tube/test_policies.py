"""Tubes that follow guards, let go of runs in the goal, start on a line, take long strides, or end in a kept goal."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import safeagent as sa
from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.check.tube.trimming import on_the_positive_side
from safeagent.check.tube.tube import Zonotope
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.tube.returning import find_returning
from safeagent.report import report_html
from tests.tube.test_invariance import certificate_for, pendulum, robot
from tests.tube.test_step import holds, seeds


def proved(formulation):
    verdict = sa.verify(formulation, jobs=1)
    assert verdict, verdict
    return sa.check_certificate(Certificate.from_bytes(verdict.certificate.to_bytes())).certificate


def rejects(certificate, formulation=None, match=None, **changes):
    forged = replace(certificate, tasks=(replace(certificate.tasks[0], **changes),))
    with pytest.raises(InvalidCertificate, match=match):
        sa.check_certificate(replace(forged, formulation=formulation or certificate.formulation))


def lift(up="time < 1", down="time >= 1", **task):
    """A second's push and a second's braking take it from rest at 0 to rest at 1."""
    return sa.Formulation(
        state={"x": [-1, 3], "v": [-3, 3]}, input={"u": [-1, 1]}, flow={"x": "v", "v": "u"}, timing={"period": 0.1},
        actions={"up": {"u": 1, "when": up}, "down": {"u": -1, "when": down}},
        task={"within": 2, "start": {"x": [0, 0.01], "v": 0}, "goal": "abs(x - 1) <= 0.02 and abs(v) <= 0.01"} | task,
    )  # fmt: skip


@pytest.mark.parametrize("require", ["some", "all"])
def test_a_tube_takes_the_action_that_is_offered(require):
    certificate = proved(lift(require=require))
    assert certificate.tasks[0].action == 2 and "that is offered" in str(sa.verify(lift(require=require), jobs=1))
    rejects(certificate, action=0)
    rejects(certificate, action=3, match="no action of the menu")
    rejects(certificate, lift(down="time >= 1.1", require=require), match="not offered")
    rejects(certificate, lift(require=require).replace(timing={"duration": 0.2}))


def test_where_guards_overlap_some_takes_the_first_and_all_must_cover_both():
    certificate = proved(lift(down="time >= 0.5"))
    rejects(certificate, lift(down="time >= 0.5", require="all"), match="goal")


def thermostat(cold="x < 0", warm="x >= 0", **task):
    return sa.Formulation(
        state={"x": [-1, 1]}, input={"u": [-0.1, 0.1]}, step={"x": "x / 2 + u"}, sensor={"x": 0.01},
        actions={"heat": {"u": 0.1, "when": cold}, "cool": {"u": -0.1, "when": warm}},
        task={"start": {"x": [-0.5, 0.5]}, "require": "all"} | task,
    )  # fmt: skip


def test_guards_that_meet_leave_no_gap_and_those_that_do_not_are_refused():
    certificate = proved(thermostat(within=20))
    proved(thermostat("x < 0.001", "x > -0.001", within=20))
    for cold, warm in [("x < 0", "x > 0"), ("x <= 0", "x >= 0.001")]:
        rejects(certificate, thermostat(cold, warm, within=20), match="not offered")


def gate(width=0.6, wall=11.2):
    """Each step is from 0.3 to 0.5 long, so every run enters a gate that is wider, at steps from 20 to 34."""
    return sa.Formulation(
        state={"x": [-1, 30], "y": [-9, 9]}, uncertain={"w": [0.3, 0.5]}, step={"x": "x + w", "y": "y / 2 + w"},
        task={"within": 35, "start": {"x": [0, 0.1], "y": 0}, "safe": f"x <= {wall}",
              "goal": f"abs(x - 10 - {width} / 2) <= {width} / 2 and y <= 2"},
    )  # fmt: skip


def test_runs_need_not_enter_the_goal_at_the_same_sample():
    certificate = proved(gate())
    assert certificate.tasks[0].trimmed and certificate.step_bound == 34
    rejects(certificate, trimmed=False)
    for false in (gate(width=0.45), gate(wall=10.45), gate().replace(task={"goal": "10 <= x <= 10.6 and y <= 0.9"})):
        rejects(certificate, false)


@settings(max_examples=20)
@given(seeds)
def test_trimming_keeps_every_point_on_the_positive_side_and_little_else(seed):
    rng, free = np.random.default_rng(seed), np.full(3, np.inf)
    points = Zonotope(rng.normal(size=3), rng.normal(size=(3, 5)), np.zeros(3), -free, free)
    normal = rng.normal(size=3)
    terms, centre = normal @ points.generators, rng.uniform(-0.5, 0.5) * abs(normal @ points.generators).sum()
    ends = (np.array([centre + sign * abs(terms).sum()]) for sign in (-1, 1))
    trimmed = on_the_positive_side(points, Zonotope(np.array([centre]), terms[None], np.zeros(1), *ends))
    for e in rng.choice([-1.0, 1.0], (8, 5)):
        assert centre + terms @ e < 0 or holds(trimmed, points.centre + points.generators @ e, e)
    least = centre + normal @ (trimmed.centre - points.centre) - abs(normal @ trimmed.generators).sum()
    assert abs(least) < 1e-6


def line(start="-1 <= x <= 1 and y == 2 * x + 0.5 and z == x + y", most=0.6):
    state = {"x": [-9, 9], "y": [-9, 9], "z": [-9, 9]}
    task = {"within": 3, "start": start, "safe": f"abs(y - 2 * x) <= {most} and abs(z) <= 4"}
    return sa.Formulation(state=state, step={"x": "0.9 * x", "y": "0.9 * y", "z": "y - 2 * x"}, task=task)


def test_starts_on_a_line_take_one_tube_and_a_false_twin_is_refuted_on_the_line():
    certificate = proved(line())
    assert len(certificate.tasks[0].starts[0].samples) == 1
    rejects(certificate, line("-1 <= x <= 1 and y >= 2 * x + 0.5 and z == x + y"))
    rejects(certificate, line("-1 <= x <= 1.3 and y == 2 * x + 0.5 and z == x + y"))
    found = sa.verify(line("-1 <= x <= 1.3 and y == 2 * x + 0.5 and z == x + y"), jobs=1).counterexample
    assert found["z"] == found["x"] + found["y"] > 4


def test_a_start_beyond_a_limit_is_refuted():
    task = {"within": 3, "start": {"x": [-0.3, 0.3]}}
    beyond = sa.Formulation(state={"x": {"range": [0, 1], "saturate": True}}, step={"x": "x / 2"}, task=task)
    assert sa.verify(beyond, jobs=1).counterexample["x"] < 0


def test_starts_on_a_curve_with_many_shared_terms_are_proved():
    curve = "abs(x) <= 1 and y == (sin(x) + 1) * cos(x) + sin(x) * exp(x) + exp(x) * cos(x) and z == 0"
    assert proved(line(curve, most=9).replace(task={"safe": "y <= 7"}))


def test_a_box_of_starts_around_a_fixed_setpoint_is_led_in():
    assert certificate_for(robot(start={"p": [-0.02, 0.02], "rest": 0}))


def test_slow_continuous_feedback_takes_long_strides_and_a_sampled_loop_cannot():
    slow = sa.Formulation(
        state={"x": [-1, 1], "y": [-1, 1]}, uncertain={"w": [-1e-5, 1e-5]},
        flow={"x": "-1e-3 * sin(x) + w", "y": "2e-4 * (x - y)"}, task={"start": {"x": [-0.9, 0.9], "y": 0.9}},
    )  # fmt: skip
    certificate = certificate_for(slow)
    assert certificate.tasks[0].stride > 1000
    rejects(certificate, stride=0)
    rejects(certificate, slow.replace(timing={"period": 0.01}), match="continuous feedback")
    rejects(certificate, slow.replace(uncertain={"w": [-1e-3, 1e-3]}))


@pytest.mark.parametrize("name", ["reaches_and_remains", "returns"])
def test_an_ellipsoid_in_the_goal_is_entered_within_the_bound_and_kept(name):
    true = pendulum(property=name, goal="abs(a) <= 0.1")
    certificate = certificate_for(true)
    run = sa.simulate(true.replace(task={"property": None, "goal": None}), "pd", {"a": 0.5, "w": 0}, repeat=200, seed=0)
    assert 0 < np.flatnonzero(abs(run.rows[:, 0]) > 0.1).max() < certificate.step_bound < 100
    rejects(certificate, top=certificate.tasks[0].top - 1, match="bound is wrong")
    for task in ({"goal": "abs(a) <= 0.01"}, {"within": 0.1}, {"property": "reaches"}, {"safe": "abs(a) <= 0.4"}):
        rejects(certificate, true.replace(task=task))
    with pytest.raises((Undecided, Refutation)):  # A steady gust holds it at 0.0125.
        find_returning(true.replace(task={"goal": "abs(a) <= 0.01"}).core)
    assert sa.Shield(certificate).step_bound == certificate.step_bound


@pytest.mark.parametrize("formulation", [lift, line])
def test_the_report_draws_tubes_that_no_one_simulation_follows(formulation):
    assert "data:image/svg" in report_html(sa.verify(formulation(), jobs=1))
