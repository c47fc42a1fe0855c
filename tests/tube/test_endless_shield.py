"""The shield over an ellipsoid that returns, with a goal or under guards, against agents that pull away from it."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import safeagent as sa
from safeagent.shield import Status
from safeagent.shield.export import export_c
from tests.tube.test_invariance import certificate_for

GUST, SENSOR = 0.01, 0.001


def drift(promise="reaches_and_remains", duration=1, **changes):
    """`home` halves x, and `out` adds 0.3 to it. The goal is |x| <= 1."""
    tables = {
        "state": {"x": [-9, 9]}, "input": {"u": [-5, 5]}, "uncertain": {"w": [-GUST, GUST]}, "sensor": {"x": SENSOR},
        "step": {"x": "x + u + w"}, "timing": {"duration": duration},
        "actions": {"home": {"u": "-x / 2"}, "out": {"u": 0.3}},
        "task": {"property": promise, "start": {"x": 3}, "safe": "abs(x) <= 4", "goal": "abs(x) <= 1"},
    }  # fmt: skip
    return sa.Formulation(**(tables | changes))


def pulled_away(shield, proposals, x=3.0):
    """The states of a run in which the gust and the sensor take the agent's side."""
    episode, states = shield.start([x - SENSOR]), [x]
    for proposal in proposals:
        episode.filter(proposal)
        states.append(x := x + episode.inputs[0] + GUST)
        episode.observe([x - SENSOR], 1)
    assert not episode.done and max(states) <= 4
    return np.array(states), episode


@pytest.mark.parametrize(("proposal", "duration"), [("out", 1), ("out", 2), ([5.0], 1)])
def test_the_goal_is_entered_by_the_deadline_and_then_never_left(proposal, duration):
    shield = pickle.loads(pickle.dumps(sa.Shield(certificate_for(drift(duration=duration)), deadline=10)))
    states, episode = pulled_away(shield, [proposal] * 30)
    assert shield.step_bound == 10 == shield.with_certificate(shield.certificate).step_bound
    assert states[:10].max() > 3.5 and 0.7 < states[10 * duration :].max() <= 1 and episode.status == Status.HOLDING


def test_a_goal_that_is_kept_is_not_left_before_the_deadline_either():
    states, _ = pulled_away(sa.Shield(certificate_for(drift()), deadline=20), ["home"] * 4 + ["out"] * 12)
    assert 0.7 < states[4:].max() <= 1


def test_a_goal_to_return_to_is_left_for_no_longer_than_the_step_bound():
    states, _ = pulled_away(sa.Shield(certificate_for(drift("returns")), deadline=8), ["out"] * 40)
    gaps = np.diff(np.flatnonzero(np.append(True, states[1:] <= 1)))
    assert gaps.max() == 8 and (gaps[1:] > 4).sum() > 2 and states[10:].max() > 2


def test_guards_are_followed_for_ever_and_other_actions_pass_while_they_are_safe():
    actions = {"above": {"u": "-x / 2", "when": "x >= -1"}, "below": {"u": 0.5, "when": "x < -1"}}
    guarded = drift(actions=actions | {"out": {"u": 0.3}}, task={"start": {"x": [-3, 3]}, "safe": "abs(x) <= 4"})
    shield = sa.Shield(certificate_for(guarded), recovery=30)
    assert shield.certificate.tasks[0].action == 3 and shield.step_bound is None
    assert pulled_away(shield, ["out"] * 12)[0].max() > 3.7
    assert shield.allowed([[-2], [3.9]]).tolist() == [[False, True, True], [True, False, False]]


def test_a_state_that_is_too_far_for_the_step_bound_is_refused_and_another_plant_is_seen():
    shield = sa.Shield(certificate_for(drift(task=drift().tables()["task"] | {"start": {"x": 1.5}})))
    assert shield.certified([[0], [1.5], [3.9], [5]]).tolist() == [True, True, False, False]
    episode = shield.start([0])
    episode.filter("home")
    with pytest.raises(sa.Violation):
        episode.observe([0.5])


def test_a_setpoint_beyond_its_range_is_refused_whether_it_is_given_or_guessed():
    """Toward 1.4, x passes through the ellipsoid that was proved for the range, and leaves the goal."""
    task = {"property": "reaches_and_remains", "start": {"x": 0}, "goal": "abs(x) <= 1"}
    setpoint, actions = {"r": {"range": [-0.3, 0.3], "guess": "1.4 + x"}}, {"home": {"u": "(r - x) / 2"}}
    shield = sa.Shield(certificate_for(drift(setpoint=setpoint, actions=actions, task=task)))
    assert [bool(shield.certified([0], {"r": r})) for r in (0, 0.3, 0.31, 1.4, -1.4)] == [True] * 2 + [False] * 3
    assert not shield.certified([0])


@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_plan_does_not_end_in_the_part_of_an_ellipsoid_that_is_past_a_seam(kind):
    """The law leads 3.3 back to 3. But that angle is read as -2.98, from where it leads out of the goal."""
    model = sa.Formulation(
        state={"a": {"range": ["-pi", "pi"], "periodic": True}}, input={"u": [-2, 2]}, step={"a": "a + u"},
        actions={"home": {"u": "(9 - a**2) / 6.3"}},
        task={"property": "reaches_and_remains", "start": {"a": 3}, "goal": "cos(a - 3) >= 0.5"},
    )  # fmt: skip
    found = certificate_for(model)
    shield = sa.Shield(replace(found, tasks=(replace(found.tasks[0], matrix=np.array([[4.0]])),)))
    for push, allowed in [(0.1, True), (0.3, False)]:
        assert (shield.start(np.array([3], kind)).filter([push])[0] == push) == allowed


@pytest.mark.parametrize("settings", [{"free_steps": 3}, {"recovery": 0}, {"deadline": 1}, {"deadline": 10**9}])
def test_what_it_does_not_cover_is_refused(settings):
    with pytest.raises(sa.ModelError, match=next(iter(settings))):
        sa.Shield(certificate_for(drift()), **settings)


def test_it_is_not_exported_as_c(tmp_path):
    with pytest.raises(sa.ModelError, match="stay in a goal"):
        export_c(sa.Shield(certificate_for(drift())), tmp_path)
