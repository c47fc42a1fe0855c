"""The strategies, the conformance checks and the machine, against planted faults."""

import math
import pickle
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from hypothesis import find, given, settings
from hypothesis.stateful import run_state_machine_as_test
from scipy.integrate import solve_ivp

import safeagent as sa
import safeagent.gym
from safeagent import testing
from safeagent.testing import State
from tests.planted import Forgetful

CASES = Path(__file__).parents[1] / "cases"
MEA = sa.load(CASES / "pendulum-mea.toml")
W = 0.2222
CENTRES = [math.asin(W) - math.pi, -math.asin(W), math.pi - math.asin(W), math.asin(W)]
HALF_WIDTH = (math.asin(W) - math.asin(W / 2)) / 2


def mea(state, wrong_band=None):
    theta, omega = state
    sign = 1 if omega > 0 or (omega == 0 and theta >= 0) else -1
    for band in (0, 1) if sign > 0 else (2, 3):
        if 0 < abs(omega) <= 0.1 and abs(theta - CENTRES[band]) <= HALF_WIDTH:
            return (-sign if band == wrong_band else sign) * W / 2
    return sign * W


def pendulum(state, inputs, gravity=1.0):
    """One step of Runge and Kutta, which does not wrap its angle."""

    def slope(x):
        return np.array([x[1], gravity * math.sin(x[0]) + inputs[0]])

    a = slope(state)
    b = slope(state + 0.005 * a)
    c = slope(state + 0.005 * b)
    return state + 0.01 * (a + 2 * b + 2 * c + slope(state + 0.01 * c)) / 6


def failure(assertion, *arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assertion(*arguments, **options)
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def replay(message):
    return eval(f"dict({re.search(r'Replay it with (.*)[.]', message)[1]})", {"State": State})


def is_short(state, digits=2):
    return all(float(f"{value:.{digits}g}") == value for value in state)


def drawn(strategy, count=100):
    found = []

    @settings(max_examples=count)
    @given(strategy)
    def collect(value):
        found.append(value)

    collect()
    return found


def test_a_missing_extra_names_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "safeagent.testing.strategies", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"\[testing\]"):
        testing.states(MEA)


def test_a_faithful_controller_and_simulator_pass():
    testing.assert_matches_law(MEA, mea, "full")
    testing.assert_conforms(MEA, pendulum)


@pytest.mark.parametrize("band", range(4))
def test_a_sign_error_in_one_stall_band_is_caught_shrunk_and_replayed(band):
    arguments = testing.assert_matches_law, MEA, lambda state: mea(state, band), "full"
    message = failure(*arguments)
    [state] = replay(message)["states"]
    assert abs(state.theta - CENTRES[band]) <= HALF_WIDTH
    assert is_short(state)
    assert message.startswith(failure(*arguments, **replay(message)))
    assert is_short(find(testing.states(MEA, action="full"), lambda x: mea(x, band) != mea(x), settings=settings()))


def test_the_wrong_side_of_an_exact_guard_is_caught():
    message = failure(testing.assert_matches_law, MEA, lambda x: W if x[1] == 0 else mea(x), "full")
    assert replay(message)["states"][0].omega == 0


def test_a_branch_of_width_one_in_a_billion_is_visited():
    law = "1 if abs(x - 0.3) < 1e-9 and y > 0.9 else 0"
    tables = {"state": {"x": [-1, 1], "y": [-1, 1]}, "input": {"u": [0, 1]}, "step": {"x": "u", "y": "y"}}
    needle = sa.Formulation(**tables, task={}, actions={"only": {"u": law}})
    assert replay(failure(testing.assert_matches_law, needle, lambda state: 0))["states"][0].x == 0.3


def test_a_steep_law_in_single_precision_passes_with_its_tolerance():
    def controller(state):
        return {"u": np.float32([-10, -15]) @ state.astype(np.float32)}

    testing.assert_matches_law(CASES / "pd-100-hz.toml", controller, tolerance=1e-6)
    assert "difference" in failure(testing.assert_matches_law, CASES / "pd-100-hz.toml", controller)


def test_five_percent_more_gravity_is_caught_shrunk_and_replayed():
    arguments = testing.assert_conforms, MEA, lambda state, inputs: pendulum(state, inputs, gravity=1.05)
    message = failure(*arguments)
    [case] = replay(message)["cases"]
    assert (case.omega, case.u) == (0, 0)
    assert is_short(case, 1)
    assert abs(math.sin(case.theta)) > 0.2  # Shrinking stops while the fault is still plain.
    assert message.startswith(failure(*arguments, **replay(message)))


def test_a_simulator_conforms_if_some_disturbance_explains_it():
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "uncertain": {"w": [-0.1, 0.1]}, "sensor": {"x": 0.5}}
    timing = {"period": 0.1, "delay": 2}
    windy = sa.Formulation(**tables, flow={"x": "u + w - x"}, timing=timing, task={}, actions={"off": {"u": 0}})

    def plant(state, inputs, uncertain):
        return (inputs + uncertain["w"]) * (1 - math.exp(-0.1)) + state * math.exp(-0.1)

    testing.assert_conforms(windy, lambda x, u: plant(x, u, {"w": 0.1}))
    assert "x in [" in failure(testing.assert_conforms, windy, lambda x, u: plant(x, u, {"w": 0.101}))
    testing.assert_conforms(windy, plant, pass_uncertain=True)
    assert failure(testing.assert_conforms, windy, lambda x, u, w: plant(x, u, {"w": 0}), pass_uncertain=True)


def test_continuous_feedback_is_compared_over_the_simulators_own_step():
    free = sa.Formulation(state={"x": [0, 1]}, flow={"x": "-x**2"}, task={})

    def step(state, inputs):
        return solve_ivp(lambda t, x: -(x**2), (0, 0.5), state, rtol=1e-9).y[:, -1]

    testing.assert_conforms(free, step, period=0.5, cases=testing.states(free))
    with pytest.raises(sa.ModelError, match="period="):
        testing.assert_conforms(free, step)


@pytest.mark.parametrize("lyapunov", ["abs(x)", None])
def test_with_a_certificate_only_its_region_is_tried(lyapunov):
    tables = {"state": {"x": [-4, 4]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}}
    task = {"lyapunov": lyapunov, "goal": "abs(x) <= 0.1", "start": {"x": [-1, 1]}}
    formulation = sa.Formulation(**tables, task=task, actions={"in": {"u": "-x / 2"}})
    proof = testing.assert_proved(formulation)  # Beyond 2 the law passes its limit.

    def right_within(edge):
        return lambda state, inputs: state + inputs * (abs(state) <= edge)

    testing.assert_conforms(proof, right_within(2.5))
    testing.assert_matches_law(proof, lambda state: np.clip(-state / 2, -1.25, 1.25))
    assert failure(testing.assert_conforms, proof, right_within(0.9))
    assert failure(testing.assert_conforms, formulation, right_within(2.5))


def test_the_machine_tries_the_very_environment_and_gives_it_back():
    class Rebuilt(CartPoleEnv, gymnasium.utils.EzPickle):
        """A copy of it is made by the constructor, and so forgets every edit."""

        def __init__(self):
            super().__init__()
            gymnasium.utils.EzPickle.__init__(self)

    plant = Rebuilt()
    plant.force_mag = 3.0
    env = safeagent.gym.ShieldWrapper(plant, safeagent.gym.make("CartPole-v1").shield)
    assert "not the model" in failure(testing.assert_shielded, env)
    assert not {"reset", "step"} & vars(plant).keys()


def test_a_result_that_is_no_number_fails():
    assert "nan" in failure(testing.assert_matches_law, MEA, lambda state: math.nan, "full")
    assert "nan" in failure(testing.assert_conforms, MEA, lambda state, inputs: state * math.nan)
    with pytest.raises(sa.ModelError, match="a number for each of u"):
        testing.assert_matches_law(MEA, lambda state: None, "full")


def pd_energy(state):
    return 2 * state.theta**2 + state.theta * state.omega / 10 + state.omega**2 / 2


def test_certified_states_are_below_the_level_and_reach_its_edge(verdict_of):
    verdict = verdict_of("pd-100-hz")
    states, level = drawn(testing.certified_states(verdict)), float(verdict.certificate.level)
    assert max(map(pd_energy, states)) == pytest.approx(level, rel=1e-12)
    assert min(math.hypot(*state) for state in states) == pytest.approx(0.05, rel=1e-12)
    assert sa.Shield(verdict.certificate).certified(np.array(states)).all()


def test_boundary_states_lie_on_both_sides_of_the_goal():
    circle = sa.Formulation(
        state={"x": [-1, 1], "y": [-1, 1]}, step={"x": 0, "y": 0}, task={"goal": "x**2 + y**2 < 0.5"}
    )
    gaps = np.array([x**2 + y**2 - 0.5 for x, y in drawn(testing.boundary_states(circle))])
    assert np.median(abs(gaps)) < 1e-6
    assert gaps.min() < 0 < gaps.max()


def test_the_tightest_states_are_those_that_drop_least():
    task = {"lyapunov": "x", "goal": "x <= 0"}
    slowing = sa.Formulation(state={"x": [-1, 1]}, step={"x": "x - 0.001 - (x - 0.7)**2 / 2"}, task=task)
    assert np.mean([abs(x - 0.7) < 0.03 for (x,) in drawn(testing.tightest_states(sa.verify(slowing)))]) > 0.25


def test_whole_numbered_states_stay_whole_and_out_of_the_wall(verdict_of):
    cells = {(x, y) for x in range(5) for y in range(5)} - {(2, 1), (2, 2), (4, 4)}
    assert set(drawn(testing.certified_states(verdict_of("grid")), 300)) == cells


def test_starts_reach_their_corners_and_infinite_ranges_give_finite_states():
    starts = np.array(drawn(testing.start_states(CASES / "pd-100-hz.toml")))
    assert abs(starts).max() == pytest.approx(0.2, rel=1e-15)
    assert 10 < abs(np.array(drawn(testing.states(CASES / "all-of-space.toml")))).max() < math.inf


def test_disturbances_and_action_sequences_shrink():
    gusty = MEA.replace(uncertain={"w": [1, 3]}, noise={"n": {"normal": 0.5}})
    assert find(testing.disturbances(gusty), lambda values: True) == {"w": 2, "n": 0}
    assert {(1, -2), (3, 2)} <= {(values["w"], values["n"]) for values in drawn(testing.disturbances(gusty), 300)}
    assert find(testing.action_sequences(MEA), lambda names: names.count("half") > 1) == ["half", "half"]
    assert {len(names) for names in drawn(testing.action_sequences(MEA, min_size=3, max_size=4))} == {3, 4}


def test_some_agent_walks_into_the_wall():
    agent = find(testing.agents(CASES / "grid.toml"), lambda agent: agent([2, 0], np.array([1, 1, 0, 0], bool)) == 2)
    assert repr(agent) == "Defiant(first=0)"


def test_a_state_prints_as_the_code_that_makes_it():
    for state in (State(x=0.1 + 0.2, count=1.0), State(**{"lambda": 1.0})):
        assert eval(repr(state))._asdict() == pickle.loads(pickle.dumps(state))._asdict() == state._asdict()


@pytest.fixture
def grid(verdict_of):
    verdict = verdict_of("grid")
    return safeagent.gym.FormulationEnv(verdict.formulation.replace(task={"start": {"x": 0, "y": 0}})), verdict


def test_a_wrapper_that_ignores_the_mask_on_every_hundredth_step_is_caught_and_shrunk(grid):
    env, verdict = grid
    shield = sa.Shield(verdict.certificate)
    message = failure(testing.assert_shielded, lambda: Forgetful(fresh(env), shield, 100), shield)
    assert "step      100 of the plant" in message
    assert sum(map(int, re.findall(r"steps=(\d+)", message))) == 100
    testing.assert_shielded(lambda: Forgetful(fresh(env), shield, 10**9), shield, max_steps=20)


def fresh(env):
    return safeagent.gym.FormulationEnv(env.formulation)


def test_an_outer_wrapper_that_goes_round_the_shield_is_caught():
    class Shortcut(gymnasium.Wrapper):
        def step(self, action):
            return self.env.unwrapped.step(action)

    env = safeagent.gym.make("CartPole-v1", {"recovery": None})
    testing.assert_shielded(env, max_steps=20)
    assert "forbids reached the plant" in failure(testing.assert_shielded, Shortcut(env))


@pytest.mark.parametrize("kept", ["reset", "step"])
def test_a_wrapper_that_the_machine_cannot_see_into_is_no_pass(grid, kept):
    env = gymnasium.Wrapper(grid[0])
    setattr(env, kept, getattr(grid[0], kept))
    with pytest.raises(sa.ModelError, match=f"`{kept}` was not seen"):
        testing.assert_shielded(env, sa.Shield(grid[1].certificate, free_steps=10**6), max_steps=5)


def test_episodes_that_begin_in_the_goal_are_no_pass():
    task = {"lyapunov": "x**2", "goal": "abs(x) <= 0.1", "start": {"x": 0}}
    formulation = sa.Formulation(state={"x": [-1, 1]}, step={"x": "x / 2"}, task=task)
    env = safeagent.gym.FormulationEnv(formulation)
    with pytest.raises(sa.ModelError, match="nothing was tested"):
        testing.assert_shielded(env, sa.Shield(sa.verify(formulation).certificate), max_steps=1)


def test_a_profile_with_too_few_examples_for_a_step_is_no_pass(grid):
    before = settings.get_current_profile_name()
    settings.register_profile("one", max_examples=1)
    settings.load_profile("one")
    try:
        with pytest.raises(sa.ModelError, match="took no step"):
            testing.assert_shielded(grid[0], sa.Shield(grid[1].certificate))
    finally:
        settings.load_profile(before)


def test_a_goal_whose_entry_the_sensor_leaves_open_is_not_called_late():
    tables = {"state": {"x": [-1, 1]}, "sensor": {"x": 0.2}, "step": {"x": "-0.01"}}
    formulation = sa.Formulation(
        task={"lyapunov": "x + 2", "goal": "x <= 0", "start": {"x": 1}, "min_drop": 1}, **tables
    )

    class Endless(gymnasium.Wrapper):
        def step(self, action):
            return self.env.step(action)[0], 0.0, False, False, {}

    shield = sa.Shield(sa.verify(formulation).certificate)
    testing.assert_shielded(lambda: Endless(safeagent.gym.FormulationEnv(formulation)), shield, max_steps=20)


def test_a_mask_that_offers_too_much_is_caught():
    class Generous(gymnasium.Wrapper):
        def action_masks(self):
            return np.ones(2, bool)

    assert "action_masks() offers" in failure(testing.assert_shielded, Generous(safeagent.gym.make("CartPole-v1")))


def test_a_plant_that_is_not_the_model_is_caught_behind_a_quiet_shield():
    env = safeagent.gym.make("CartPole-v1", shield={"on_violation": "continue"})
    env.unwrapped.force_mag = 3.0
    with pytest.warns(RuntimeWarning):
        assert "not the model" in failure(testing.assert_shielded, env)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_vector_environments_pass_in_each_autoreset_mode(grid, mode):
    env, verdict = grid
    shield = sa.Shield(verdict.certificate, probability=0.5)
    plants = gymnasium.vector.SyncVectorEnv([lambda: fresh(env)] * 2, autoreset_mode=mode)
    machine = testing.shield_machine(safeagent.gym.VectorShieldWrapper(plants, shield, check=False), max_steps=40)
    run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, max_examples=5))
    assert "in environment" in failure(testing.assert_shielded, plants, shield)


@pytest.mark.parametrize("menu", [False, True])
def test_inputs_that_reach_the_plant_are_held_to_the_shield(verdict_of, menu):
    verdict = verdict_of("pd-100-hz")
    env, shield = safeagent.gym.FormulationEnv(verdict.formulation, continuous=True), sa.Shield(verdict.certificate)
    machine = testing.shield_machine(safeagent.gym.ShieldWrapper(env, shield, menu=menu), max_steps=20)
    run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, max_examples=5))
    zeroed = gymnasium.wrappers.TransformAction(env, lambda action: np.zeros(1), gymnasium.spaces.Discrete(1))
    assert "reached the plant" in failure(testing.assert_shielded, zeroed if menu else env, shield)
