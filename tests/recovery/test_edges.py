"""Where a sensor leaves open whether a state is certified or in the goal, and where parameters come with a state."""

import json
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Certificate
from safeagent.certificate.plans import Plans
from safeagent.certificate.tree import Tree
from safeagent.check.rules.measurement import Sensing
from safeagent.check.rules.recovery_log import FORMAT, replay
from safeagent.shield.recovery.batch import RecoveryEpisodes
from tests.recovery.models import DOCK, TROLLEY, countdown, formulation, proved, replayed, returning


def test_a_first_plan_from_the_edge_of_the_region_must_meet_the_deadline():
    proof = proved(DOCK, sensor={"x": 0.05}, actions={"back": {"u": "-0.3 - 0.05 * x"}})
    deadline = proof.step_bound
    assert sa.Shield(proof, recovery=2).start([4.0]).step_bound > deadline
    with pytest.raises(sa.OutsideRegion, match="deadline"):
        sa.Shield(proof, recovery=2, deadline=deadline).start([4.0])


def one_stored_plan():
    task = sa.Formulation(
        state={"x": [-1, 3.484375]},
        input={"u": [-1, 1]},
        sensor={"x": 0.1},
        uncertain={"drift": [0, 0.1]},
        step={"x": "x + u + drift"},
        task={"goal": "x <= 0.8", "start": {"x": 3.25}},
        actions={"back": {"u": -1}},
    )
    tree = Tree(np.array([-1.0]), np.array([3.484375]), np.array([0, -1, -1], np.int8), np.array([3.0]))
    plans = Plans(
        tree=tree, slack=np.array([0.11]), rank=np.array([-1, 3]), lengths=np.array([0, 3]),
        actions=np.zeros(3, np.int8), generators=8, substeps=1, guide=task.core.symbols,
        delta=Fraction(1), floor=Fraction(0), top=Fraction(3), level=None,
    )  # fmt: skip
    return Certificate(task, tasks=(plans,), claims=())


def test_a_stored_plan_may_end_where_the_sensor_leaves_the_goal_open():
    episode = sa.Shield(one_stored_plan()).start([3.37])
    for x in (2.55, 1.65, 0.75):
        episode.filter("back")
        episode.observe([x + 0.1])
    assert episode.done and not episode.violated


def test_after_a_fallback_a_stored_plan_is_taken_only_from_a_state_that_is_surely_in_range():
    episode = sa.Shield(one_stored_plan(), fallback="back").start([9.0])
    for x, status in ((3.46, sa.shield.Status.UNCERTIFIED), (3.3, sa.shield.Status.CERTIFIED)):
        episode.filter("back")
        episode.observe([x])
        assert episode.status == status


def test_a_log_may_not_take_a_stored_plan_from_beyond_the_range():
    proof = one_stored_plan()
    assert replayed(proof, {"state": [3.3], "action": 0}).decisions == 1
    with pytest.raises(sa.InvalidCertificate, match="out of range"):
        replayed(proof, {"state": [9], "action": 0})


def test_a_log_may_not_begin_with_a_parameter_beyond_its_range():
    proof = proved(DOCK, parameter={"wall": [5, 9]}, task={"safe": "x <= wall"})
    assert replayed(proof, {"state": [3, 5], "action": 0}).decisions == 1
    with pytest.raises(sa.InvalidCertificate, match="out of range"):
        replayed(proof, {"state": [3, 1], "action": 0})


def test_a_log_may_not_take_all_of_a_goal_for_the_ellipsoid_that_stays_in_it():
    model = {"state": {"x": [-9, 9]}, "input": {"u": [-1, 1]}, "step": {"x": "1.5 * x + u"}}
    task = {"property": "reaches_and_remains", "goal": "abs(x) <= 3", "start": {"x": 0.1}}
    proof = returning(model, task=task, actions={"hold": {"u": "clip(-x, -1, 1)"}})
    with pytest.raises(sa.InvalidCertificate, match="no plans"):
        replayed(proof, {"state": [2.9], "action": 0})


def test_a_first_state_that_is_only_perhaps_in_the_goal_needs_a_plan():
    task = {"lyapunov": "x + 10 * load", "start": {"x": 3, "load": 0}}
    shield = sa.Shield(
        proved(DOCK, state={"load": [0, 1]}, step={"load": "load"}, sensor={"x": 0.1}, task=task), recovery=4
    )
    assert shield.start([0.3, 1]).done
    episode = shield.start([0.55, 1])
    assert not episode.done and episode.filter("away") == 0
    episode.observe([0.05, 1])
    assert episode.done


def test_a_log_may_not_go_on_past_the_verified_part_of_a_plan():
    proof = returning(TROLLEY, task={"lyapunov": None, "level": None}, actions={"push": {"u": 1}})
    x, v, lines = 0.0, 0.0, [{"format": FORMAT, "model": proof.formulation.name, "recovery": 60, "tolerance": 1e-9}]
    for step in range(30):
        lines.append({"episode": 0, "state": [x, v], "action": int(step > 5)})
        v = 0.8 * v + 0.2 * (step > 5)
        x += 0.1 * v
    lines[1]["plan"] = [[0, 6], [1, 50]]
    assert x > 1.5
    with pytest.raises(sa.InvalidCertificate, match=r"line 2 .* not verified"):
        replay(proof, map(json.dumps, lines))


def test_no_step_is_passed_at_once_with_other_parameters():
    proof = proved(DOCK, parameter={"wall": [5, 9]}, sensor={"wall": 0.5}, task={"safe": "x <= wall"})
    episode = sa.Shield(proof).start(first := np.array([3.0, 6.0]))
    episode.find_passing(first)
    assert not (episode.passing and episode.passed(0, np.array([2.5, 6.25])))
    assert episode.parameters.tolist() == [6.0]


def test_the_step_bound_covers_a_start_whose_setpoint_needs_a_plan():
    setpoint = {"rest": {"range": [-0.01, 0], "guess": "0"}}
    task = {"lyapunov": "x - rest", "level": 3, "start": "x - rest <= 3"}
    shield = sa.Shield(proved(DOCK, sensor={"x": 0.3}, setpoint=setpoint, task=task), recovery=12)
    assert shield.start([3.25], parameters={"rest": 0}).step_bound <= shield.step_bound


def test_a_plan_covers_the_side_of_a_jump_to_which_float32_rounds_a_later_state():
    law = "5.1 if x > 7 else 0 if x > 5.1 - 1e-8 or x < 4 else 15"
    task = {"safe": "abs(x) <= 9", "lyapunov": "x**2", "level": 1, "start": {"x": 0}}
    model = {"state": {"x": [-20, 20]}, "input": {"u": [-20, 20]}, "step": {"x": "u"}, "actions": {"home": {"u": law}}}
    shield = sa.Shield(proved(model, task=task), recovery=5)
    assert float(np.float32(5.1)) < 5.1 - 1e-8
    assert shield.certified([8.0]) and shield.certified(np.float32([6])) and not shield.certified(np.float32([8]))
    episode = shield.start([8.0])
    episode.filter("home")
    with pytest.raises(sa.ModelError, match="single=True"):
        episode.observe(np.float32([5.1]))
    episodes, rows = RecoveryEpisodes(shield, 1, shield.record, False), np.arange(1)
    episodes.start(np.array([[8.0]]), rows)
    episodes.filter(np.zeros(1, int), rows)
    with pytest.raises(sa.ModelError, match="single=True"):
        episodes.observe(np.float32([[5.1]]), rows, None)
    first, second = {"state": [8], "action": 0, "plan": [[0, 2]]}, {"state": [5.1], "action": 0}
    assert replayed(shield.certificate, first, second).decisions == 2
    with pytest.raises(sa.InvalidCertificate, match=r"line 3 .* no plan"):
        replayed(shield.certificate, first, second | {"state": [float(np.float32(5.1))], "single": True})


@pytest.mark.parametrize("promise", ["reaches", "reaches_and_remains"])
def test_after_a_fallback_the_promise_returns_only_with_a_state_that_is_surely_recoverable(promise):
    task = {"property": promise, "safe": "1 <= x <= 4", "goal": "x >= 3", "lyapunov": "4 - x", "start": {"x": 2}}
    law = {"back": {"u": "clip(3.5 - x, -1, 1)"}}
    proof = proved(DOCK | {"actions": law}, sensor={"x": 0.05}, task=task)
    episode = sa.Shield(proof, recovery=3, fallback="back").start([0.5])
    for x in (0.98, 4.02 if promise != "reaches" else 0.98):
        episode.filter("back")
        episode.observe([x])
        assert episode.status == sa.shield.Status.UNCERTIFIED
    episode.filter("back")
    episode.observe([3.9])
    assert episode.status < sa.shield.Status.NOT_FINITE


def test_the_monitor_of_a_plan_sees_a_count_that_is_not_whole():
    episode = sa.Shield(countdown(), recovery=9).start([6.0])
    episode.filter("down")
    with pytest.raises(sa.Violation, match="not whole"):
        episode.observe([4.5])


WHEEL = {
    "state": {"theta": {"range": ["-pi", "pi"], "periodic": True}},
    "input": {"u": [-1, 1]},
    "uncertain": {"slip": [-0.01, 0.01]},
    "sensor": {"theta": 0.01},
    "step": {"theta": "theta + u + slip"},
    "actions": {"back": {"u": "clip(-theta / 2, -1, 1)"}},
}


def test_an_angle_on_its_seam_is_not_taken_for_a_start_elsewhere():
    proof, states = returning(WHEEL, task={"start": {"theta": [-0.1, 0.1]}}), np.array([[0.105], [np.pi], [-3.135]])
    assert sa.Shield(proof, recovery=1).certified(states).tolist() == [True, False, False]
    sensing = Sensing(proof.formulation.core, Fraction(0))
    assert [sensing.is_start(state, 0.0, False) for state in states] == [True, False, False]


def test_an_angle_on_its_seam_is_not_taken_for_a_goal_that_excuses_a_violation():
    task = {
        "safe": "theta >= -0.3",
        "goal": "abs(theta) <= 0.3",
        "lyapunov": "theta",
        "level": 1,
        "start": {"theta": 1},
    }
    proof = proved(WHEEL, task=task, actions={"back": {"u": -0.3}})
    episode = sa.Shield(proof, recovery=20, free_steps=1).start([3.12])
    assert episode.filter([0.0]) == 0
    episode.observe([3.135])
    episode.filter("back")
    with pytest.raises(sa.Violation):
        episode.observe([-2.0])


@pytest.mark.parametrize("measured", [3.14, -3.14])
def test_both_sides_of_a_seam_are_tried(measured):
    sensing = Sensing(formulation(WHEEL, task={"start": {"theta": 0}}).core, Fraction(0))
    near, far = (np.sort(np.sign(measured) * box[0]) for box in sensing.pieces(np.array([measured]), 0.0))
    assert np.allclose([near, far], [[3.13, np.pi], [-np.pi, 3.15 - 2 * np.pi]])
