"""LL on bare simulators. SAFEAGENT_EPISODES=1000 runs the environments at full size."""

import contextlib
import itertools
import math
import os

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeagent as sa
from safeagent.gym import LLWrapper
from safeagent.ll.adaptive import AdaptiveLL

EPISODES = max(int(os.environ.get("SAFEAGENT_EPISODES", 0)), 60)
# Gravity is 0.0025 in the simulator, so none of these is its energy.
ENERGIES = [f"-(v**2 / 2 + {gravity} * sin(3 * x) / 3)" for gravity in (0.0005, 0.001, 0.002, 0.004, 0.008)]


def mountain_car(candidates=ENERGIES, name="MountainCar-v0", **settings):
    return LLWrapper(gymnasium.make(name), candidates, ["x", "v"], **settings)


def acrobot():
    def angles(observation):
        c1, s1, c2, s2, *speeds = observation.tolist()
        return [math.atan2(s1, c1), math.atan2(s2, c2), *speeds]

    energies = [f"{gravity} * (cos(a) + cos(a + b)) - (p**2 + (p + q)**2) / 2" for gravity in (2, 5, 10, 20)]
    return LLWrapper(gymnasium.make("Acrobot-v1"), energies, ["a", "b", "p", "q"], state=angles)


def arrivals(env, episodes, seed=0):
    """Whether a random agent reaches the goal, by episode."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    found = []
    for _ in range(episodes):
        env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            mask, action = env.action_masks(), env.action_space.sample()
            _, _, terminated, truncated, info = env.step(action)
            assert mask[info["executed_action"]] and info["intervened"] == (not mask[action])
        found.append(terminated)
    return found


@pytest.mark.parametrize("make", [mountain_car, acrobot, lambda: mountain_car(name="MountainCarContinuous-v0")])
def test_with_no_equations_a_random_agent_learns_to_reach_the_goal(make):
    last = arrivals(make(), EPISODES)[-min(EPISODES // 2, 100) :]
    assert np.mean(last) >= 0.9


def test_candidates_that_lead_nowhere_are_ruled_out_within_the_bound():
    env = mountain_car({"slow": "v**2", "low": "sin(3 * x)"}, chances=3)
    with pytest.raises(sa.NoLyapunovFunction, match=r"slow: ruled out at x=.*\nlow: ruled out"):
        arrivals(env, 20)
    begun = env.record.episodes - 2  # Not the reset that seeds, nor the one after which LL had no action.
    assert begun - env.ll.standing.arrivals.sum() == 2 * 3


def test_a_time_limit_outside_the_wrapper_counts_as_a_setback():
    env = gymnasium.wrappers.TimeLimit(mountain_car(), 10)
    for _ in range(2):
        env.reset(seed=0)
        while not env.step(0)[3]:
            pass
    assert env.env.ll.standing.setbacks.sum() == 1


@given(seed=st.integers(0, 10**6), noisy=st.booleans())
def test_an_agent_that_shuns_the_goal_never_exceeds_the_bound(seed, noisy):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(3, 9))
    moves, values = rng.integers(size, size=(size, 2)), rng.integers(1, 5, (2, size))  # State 0 is the goal.
    candidates = [lambda state, row=row: row[state[0]] for row in values]
    ll = AdaptiveLL(candidates, actions=2, states=["s"], delta=0.9, patience=int(rng.integers(1, 4)), chances=3)
    bound, lengths = ll.bound(4), []
    with contextlib.suppress(sa.NoLyapunovFunction):
        for _ in range(30):
            state = int(rng.integers(1, size))
            lengths.append(0)
            while state and lengths[-1] <= bound.steps + bound.loss:
                action = max(np.flatnonzero(ll.allowed([state])), key=lambda a, s=state: moves[s, a] != 0)
                after = int(rng.integers(size) if noisy else moves[state, action])
                ll.observe([state], action, [after], goal=after == 0)
                state, lengths[-1] = after, lengths[-1] + 1
    for stated in (bound, ll.bound()):
        assert sum(max(n - stated.steps, 0) for n in lengths) <= stated.loss
        assert sum(n > stated.steps for n in lengths[: None if ll.survivors else -1]) <= stated.long_trials


def test_the_bound_on_the_steps_is_attained():
    ll = AdaptiveLL(["x"], actions=1, states=["x"], delta=0.9, patience=3, chances=1)
    path = [4, 4, 4, 3, 3, 3, 2, 2, 2, 1, 1, 1, 1]  # Each new low comes as late as it may.
    for before, after in itertools.pairwise(path):
        assert ll.survivors
        ll.observe([before], 0, [after])
    assert not ll.survivors and ll.bound().steps == len(path) - 1


def test_a_bin_in_which_no_action_descends_is_split_and_its_halves_get_their_own():
    ll = AdaptiveLL(["abs(x)"], actions=["left", "right"], states=["x"], delta=0.5, patience=100)
    for x in [-4, -3, -2, -1, 1, 2, 3, 4]:
        ll.observe([x], "left", [x - 1])
        ll.observe([x], "right", [x + 1])
    ll.give_up([0])
    assert (ll.allowed([-3]).tolist(), ll.allowed([3]).tolist()) == ([False, True], [True, False])


def test_a_candidate_without_a_value_makes_no_progress():
    ll = AdaptiveLL(["sqrt(x)"], actions=1, states=["x"], delta=0.1, patience=2, chances=1)
    ll.observe([1], 0, [-1])
    assert ll.allowed([-1]).tolist() == [True]
    ll.observe([-1], 0, [-2])
    assert ll.witnesses["sqrt(x)"] == [-2]


def test_what_was_learned_goes_on_from_a_file(tmp_path):
    env = mountain_car()
    arrivals(env, 8)
    env.ll.save(tmp_path / "car.ll")
    twin = LLWrapper(gymnasium.make("MountainCar-v0"), AdaptiveLL.load(tmp_path / "car.ll"))
    assert arrivals(env, 4, seed=1) == arrivals(twin, 4, seed=1)
    assert len(twin.ll.bins) > 1 and str(twin.ll) == str(env.ll)
    assert np.array_equal(twin.unwrapped.state, env.unwrapped.state)
    env.ll.bins.nodes.child[1] = 1
    env.ll.save(tmp_path / "car.ll")
    with pytest.raises(sa.ModelError, match="damaged"):
        AdaptiveLL.load(tmp_path / "car.ll")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 0}, "patience"),
        ({"chances": 1.5}, "chances"),
        ({"delta": -1}, "delta"),
        ({"actions": []}, "actions"),
    ],
)
def test_senseless_settings_are_refused(settings, message):
    with pytest.raises(sa.ModelError, match=message):
        mountain_car(**settings)
