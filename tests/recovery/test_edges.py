"""Where a sensor leaves open whether a state is certified or in the goal, and where parameters come with a state."""

import json
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Certificate
from safeagent.certificate.plans import Plans
from safeagent.certificate.tree import Tree
from safeagent.check.rules.recovery_log import FORMAT, replay
from tests.recovery.models import DOCK, TROLLEY, proved, returning


def test_a_first_plan_from_the_edge_of_the_region_must_meet_the_deadline():
    proof = proved(DOCK, sensor={"x": 0.05}, actions={"back": {"u": "-0.3 - 0.05 * x"}})
    deadline = proof.step_bound
    assert sa.Shield(proof, recovery=2).start([4.0]).step_bound > deadline
    with pytest.raises(sa.OutsideRegion, match="deadline"):
        sa.Shield(proof, recovery=2, deadline=deadline).start([4.0])


def test_a_stored_plan_may_end_where_the_sensor_leaves_the_goal_open():
    task = sa.Formulation(
        state={"x": [-1, 10]},
        input={"u": [-1, 1]},
        sensor={"x": 0.1},
        uncertain={"drift": [0, 0.1]},
        step={"x": "x + u + drift"},
        task={"goal": "x <= 0.8", "start": {"x": 3.25}},
        actions={"back": {"u": -1}},
    )
    tree = Tree(np.array([-1.0]), np.array([10.0]), np.array([0, -1, 0, -1, -1], np.int8), np.array([3.0, 3.375]))
    plans = Plans(
        tree=tree, slack=np.array([0.11]), rank=np.array([-1, 3, -1]), lengths=np.array([0, 3, 0]),
        actions=np.zeros(3, np.int8), generators=8, substeps=1, guide=task.core.symbols,
        delta=Fraction(1), floor=Fraction(0), top=Fraction(3), level=None,
    )  # fmt: skip
    episode = sa.Shield(Certificate(task, tasks=(plans,), claims=())).start([3.37])
    for x in (2.55, 1.65, 0.75):
        episode.filter("back")
        episode.observe([x + 0.1])
    assert episode.done and not episode.violated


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
    with pytest.raises(sa.InvalidCertificate, match=r"line 8 .* not the certificate's"):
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
