"""The shield of a promise that ends, against hostile agents and against what exact arithmetic allows."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent.gym import ShieldWrapper
from safeagent.shield.export import export_c
from tests.tube.test_policies import gate, lift, proved


def walk(**task):
    """From x with n steps left, the goal can be reached if and only if x + n >= 3.5."""
    return sa.Formulation(
        state={"x": [-9, 9]}, input={"u": [-1, 1]}, step={"x": "x + u"},
        actions={"back": {"u": -1}, "stay": {"u": 0}, "on": {"u": 1}},
        task={"within": 8, "start": {"x": 0}, "goal": "x >= 3.5", "safe": "x >= -1.5"} | task,
    )  # fmt: skip


def test_it_allows_exactly_the_actions_after_which_the_goal_is_still_in_time():
    shield = pickle.loads(pickle.dumps(sa.Shield(proved(walk()))))
    assert shield.step_bound == 8 and shield.with_certificate(shield.certificate).step_bound == 8
    for x in range(-1, 4):
        for step in [*range(10), np.inf]:
            right = [step < 8 and x + u >= -1.5 and x + u + 7 - step >= 3.5 for u in (-1, 0, 1)]
            if any(right):
                assert shield.allowed([x], step).tolist() == right
            else:
                with pytest.raises(sa.OutsideRegion, match="keeps the promise"):
                    shield.allowed([x], step)


@pytest.mark.parametrize(("deadline", "steps"), [(None, 8), (6, 6)])
def test_an_agent_that_always_backs_away_arrives_at_the_last_moment(deadline, steps):
    episode, x = sa.Shield(proved(walk()), deadline=deadline).start([0]), 0
    while not episode.done:
        x += episode.filter("back") - 1
        assert x >= -1.5
        episode.observe([x])
    assert (x, episode.step) == (4, steps) and episode.allowed().all()


@pytest.mark.parametrize("state", [[-2, 2], {"range": [-2, 2], "periodic": True}])
def test_a_plan_is_refused_if_float32_would_take_its_law_across_a_jump(state):
    """float32 reads 0.7 + 1e-9 as less than 0.7."""
    law = {"u": "-0.5 if x >= 0.7 else (0.9 if x >= 0.6 else 0)"}
    task = {"within": 3, "start": {"x": 0}, "safe": "x <= 1"}
    model = sa.Formulation(state={"x": state}, input={"u": [-1, 1]}, step={"x": "x + u"}, actions={"a": law}, task=task)
    shield = sa.Shield(proved(model))
    for kind, push, allowed in [(float, 0.7 + 1e-9, True), (np.float32, 0.7 + 1e-9, False), (np.float32, 0.701, True)]:
        assert (shield.start(np.zeros(1, kind)).filter([push])[0] == push) == allowed


def car(duration=0.1):
    return sa.Formulation(
        state={"x": [-5, 5], "v": [-5, 5]}, input={"u": [-1, 1]}, uncertain={"w": [-0.05, 0.05]}, sensor={"x": 0.01},
        flow={"x": "v", "v": "u + w"}, timing={"period": 0.1, "duration": duration},
        actions={"hold": {"u": "clip(-x - 2 * v, -1, 1)"}, "go": {"u": 1}},
        task={"within": 4, "start": {"x": [-0.1, 0.1], "v": 0}, "safe": "x <= (1 if time < 3 else 0.8)"},
    )  # fmt: skip


@pytest.mark.parametrize(("proposal", "duration"), [("go", 0.1), ("go", 0.3), ([7.0], 0.1), ([1.0], 0.3)])
def test_a_hostile_agent_gets_near_a_wall_that_moves_and_never_past_it(proposal, duration):
    x, v, highest = 0.1, 0.0, 0.0
    episode = sa.Shield(proved(car(duration))).start([x - 0.01, v])
    for sample in range(1, 41):
        episode.filter(proposal)
        push = episode.inputs[0] + 0.05
        x, v = x + 0.1 * v + 0.005 * push, v + 0.1 * push
        episode.observe([x - 0.01, v], 1)
        highest = max(highest, x)
        assert x <= (1 if sample < 30 else 0.8)
    assert highest > 0.75 and episode.done and episode.record.interventions
    with pytest.raises(sa.OutsideRegion, match="has ended"):
        episode.filter(proposal)


def test_a_law_that_switches_at_a_time_does_so_on_the_right_sample():
    episode, x, v, taken = sa.Shield(proved(lift())).start([0, 0]), 0.0, 0.0, []
    while not episode.done:
        taken.append(episode.filter("up"))
        x, v = x + 0.1 * v + 0.005 * episode.inputs[0], v + 0.1 * episode.inputs[0]
        episode.observe([x, v])
    assert taken == [0] * 10 + [1] * 10


def test_a_copy_of_an_episode_goes_its_own_way():
    episode = sa.Shield(proved(walk())).start([0])
    for twin in (copy.copy(episode), pickle.loads(pickle.dumps(episode))):
        twin.filter("on")
        twin.observe([1])
        assert (twin.state, twin.step, episode.state, episode.step) == ([1], 1, [0], 0)


def test_the_monitor_sees_another_plant_and_a_fallback_takes_over():
    certificate = proved(walk())
    episode = sa.Shield(certificate).start([0])
    episode.filter("on")
    with pytest.raises(sa.Violation, match="can reach"):
        episode.observe([0.9])
    shield = sa.Shield(certificate, fallback="stay")
    assert shield.certified([[0], [-2], [np.nan], [-10]]).tolist() == [True, False, False, False]
    assert shield.start([-2]).filter("on") == 1


def test_a_parameter_that_no_start_has_gets_no_plan():
    task = {"safe": "x >= -1.5 and k <= 1", "start": "x == 0 and k <= 1"}
    moving = walk().replace(parameter={"k": [0, 2]}, task=task)
    shield = sa.Shield(proved(moving))
    assert shield.certified([1], {"k": 0.5}) and not shield.certified([1], {"k": 1.5})


def test_an_angle_at_its_seam_is_not_taken_for_a_start_or_for_the_goal():
    dial = sa.Formulation(
        state={"a": {"range": ["-pi", "pi"], "periodic": True}}, input={"u": [-1, 1]}, step={"a": "a + u"},
        actions={"go": {"u": 0.1}}, task={"within": 5, "start": {"a": [0, 0.1]}, "goal": "0.45 <= a <= 1"},
    )  # fmt: skip
    assert sa.Shield(proved(dial)).certified([[0], [3], [np.pi], [-np.pi]]).tolist() == [True, False, False, False]
    episode = sa.Shield(proved(dial.replace(task={"start": {"a": "pi"}, "goal": "-2.7 <= a <= -2"}))).start([np.pi])
    episode.filter("go")
    episode.observe([0.1 - np.pi])
    episode.filter("go")
    with pytest.raises(sa.Violation):
        episode.observe([2.0])


def test_runs_that_enter_the_goal_at_any_step_end_their_episodes():
    shield = sa.Shield(proved(gate()))
    for w, steps in [(0.3, 34), (0.5, 20)]:
        episode, x, y = shield.start([0.05, 0]), 0.05, 0.0
        while not episode.done:
            episode.filter(0)
            episode.observe([x := x + w, y := y / 2 + w])
        assert episode.step == steps


@pytest.mark.parametrize(
    "settings",
    [{"free_steps": 3}, {"recovery": 5}, {"deadline": 3}, {"on_violation": "continue"}, {"candidates": ["x"]}],
)
def test_what_it_does_not_cover_is_refused(settings):
    with pytest.raises(sa.ModelError):
        sa.Shield(proved(walk()), **settings)


class Walk(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,), float), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.x = 0.0
        return np.array([self.x]), {}

    def step(self, action):
        self.x += action - 1
        return np.array([self.x]), 0.0, self.x >= 3.5, False, {}


def test_it_runs_behind_the_wrapper():
    env = ShieldWrapper(Walk(), sa.Shield(proved(walk())))
    env.reset(seed=0)
    assert [env.step(0)[2] for _ in range(8)] == [False] * 7 + [True]


def test_it_is_not_exported_as_c(tmp_path):
    with pytest.raises(sa.ModelError, match="finite time"):
        export_c(sa.Shield(proved(walk())), tmp_path)
