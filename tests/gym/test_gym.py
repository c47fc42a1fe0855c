"""The wrappers, on Gymnasium's own environments. SAFEAGENT_EPISODES=1000 runs the guarantees at full size."""

import copy
import os
import pickle
import random
from functools import cache
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import safeagent as sa
from safeagent.gym import FormulationEnv, ShieldWrapper, VectorShieldWrapper, make, make_vec
from safeagent.gym.stock import CERTIFICATES, STOCK
from safeagent.numeric.simulator import Simulator
from safeagent.shield import Record, Shield, Violation
from safeagent.shield import memory as m
from safeagent.shield.episode import BaseEpisode

CASES = Path(__file__).parents[1] / "cases"
EPISODES = int(os.environ.get("SAFEAGENT_EPISODES", 2))
CLASSIC = [name for name, stock in STOCK.items() if isinstance(stock.formulation, str)]  # The others need MuJoCo.

ADVERSARIES = {
    "Acrobot-v1": lambda o: 0 if o[5] > 0 else 2,  # Brake the elbow.
    "CartPole-v1": lambda o: int(o[2] + 0.3 * o[3] < 0),  # Push the cart out from under the pole.
    "MountainCar-v0": lambda o: 0 if o[1] > 0 else 2,  # Brake.
    "MountainCarContinuous-v0": lambda o: np.float32([-1 if o[1] > 0 else 1]),
    "Pendulum-v1": lambda o: np.float32([2 * np.sign(o[1] if o[0] > 0.9 else -o[2])]),  # Topple, or else brake.
}


@cache
def shield_of(name):
    return make(name).shield


@pytest.mark.parametrize("agent", ["random", "constant", "adversarial"])
@pytest.mark.parametrize("name", CLASSIC)
def test_whatever_the_agent_does_the_guarantee_holds_and_the_monitor_is_silent(name, agent):
    env = ShieldWrapper(gymnasium.make(name), shield_of(name), STOCK[name].state)
    assert env.action_space == gymnasium.make(name).action_space
    env.action_space.seed(0)
    for seed in range(EPISODES):
        (observation, _), constant, steps = env.reset(seed=seed), env.action_space.sample(), 0
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.action_space.sample() if agent == "random" else constant
            action = ADVERSARIES[name](observation) if agent == "adversarial" else action
            observation, _, terminated, truncated, info = env.step(action)
            steps += 1
            assert info["executed_action"] in env.action_space
            if name == "Pendulum-v1" and steps >= 100:
                assert abs((env.unwrapped.state[0] + np.pi) % (2 * np.pi) - np.pi) <= 0.3
        assert terminated == name.startswith(("MountainCar", "Acrobot")) != truncated
        assert terminated or steps == env.spec.max_episode_steps
    assert env.record.violations == 0


@pytest.mark.parametrize("name", CLASSIC)
def test_the_certificates_in_the_package_prove_the_present_models(name):
    certificate = sa.Certificate.load(CERTIFICATES / f"{STOCK[name].formulation}.cert")
    assert sa.check_certificate(certificate, against=sa.load(STOCK[name].formulation), jobs=1).trusted == ()
    assert Shield(certificate).sure


@pytest.mark.parametrize("name", [name for name in STOCK if name not in CLASSIC])
def test_the_certificates_for_mujoco_prove_the_present_tasks(name):
    tables = STOCK[name].formulation
    certificate = sa.Certificate.load(CERTIFICATES / f"{tables['name']}.cert")
    assert sa.check_certificate(certificate, against=certificate.formulation.replace(**tables), jobs=1).trusted == ()


def test_the_cart_may_use_the_track_and_a_law_that_parks_it_far_out_is_left_alone():
    env = make("CartPole-v1")
    assert env.shield.certified(np.linspace(-2.4, 2.4, 41)[:, None] * [1, 0, 0, 0]).mean() >= 0.9
    observation, _ = env.reset(seed=0)
    for _ in range(500):
        observation, *_ = env.step(int((observation - [1, 0, 0, 0]) @ [0.2, 0.5, 5, 1] > 0))
    assert env.record.interventions < 5 and abs(observation[0] - 1) < 0.2


def test_a_stock_environment_takes_candidates():
    env = make("MountainCar-v0", {"candidates": ["-position"]})
    env.reset(seed=0)
    assert not env.step(1)[4]["violated"] and env.shield.recovery


@pytest.mark.parametrize("settings", [{"on_violation": "continue"}, {"fallback": 0}], ids=str)
def test_a_stock_environment_goes_on_after_a_violation_as_it_was_told_to(settings):
    env = make("MountainCar-v0", settings)
    env.reset(seed=0)
    env.unwrapped.gravity *= 1.01
    with pytest.warns(RuntimeWarning):
        env.step(1)
    env.unwrapped.gravity = 0.0025
    assert env.step(2)[4]["violated"] and env.record.violations == 1


@pytest.mark.parametrize("name", CLASSIC)
def test_each_step_of_the_environment_is_one_of_the_model(name):
    env, formulation, rng = gymnasium.make(name).unwrapped, sa.load(STOCK[name].formulation), np.random.default_rng(0)
    simulator, (low, high) = Simulator(formulation.core), np.array([x.box for x in formulation.core.states]).T
    rounding = np.array([w.box[1] for w in formulation.core.disturbances[: len(low)]])
    for state in rng.uniform(low, high, (300, len(low))):
        env.reset(seed=0)
        env.state = state = state.astype(np.float32 if "Continuous" in name else float)
        index = rng.integers(len(formulation.actions))
        expected = simulator.run(state, index).states[0]
        inputs = np.float32([float(formulation.core.actions[index].law[0].data)])
        env.step(index if isinstance(env.action_space, gymnasium.spaces.Discrete) else inputs)
        gap = (np.array(env.state, float) - expected + np.pi) % (2 * np.pi) - np.pi
        assert (np.abs(gap) <= rounding + 0.05 * rounding[::-1] * (name == "Pendulum-v1")).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CLASSIC)
def test_check_env_passes(name):
    check_env(make(name), skip_render_check=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("case", "continuous"), [("grid", False), ("pendulum-mea", False), ("pd-100-hz", True)])
def test_any_formulation_is_an_environment(case, continuous):
    check_env(FormulationEnv(sa.load(CASES / f"{case}.toml"), continuous))


def test_a_formulation_pays_its_cost_and_ends_in_the_goal():
    env, total, terminated = FormulationEnv(sa.load(CASES / "pendulum-mea.toml")), 0.0, False
    env.reset(seed=0, options={"state": {"theta": "pi", "omega": 0}})
    while not terminated:
        _, reward, terminated, _, info = env.step(0)
        total += reward
    assert total == pytest.approx(-16.44)  # By a separate Runge-Kutta simulation of this law.
    assert info == {"failed": False, "is_success": True}


def test_a_law_that_spans_many_steps_runs_to_its_end_and_reaches_the_goal():
    formulation = sa.load(CASES / "pendulum-mea.toml")
    env = ShieldWrapper(
        FormulationEnv(formulation, continuous=True), Shield(sa.verify(formulation).certificate), menu=True
    )
    env.reset(seed=0, options={"state": [np.pi, 0]})
    executed, terminated = [], False
    while not terminated:
        _, _, terminated, _, info = env.step(min(len(executed) % 100, 1))
        executed.append(info["executed_action"])
    assert executed == [0] * 1644


def test_no_forbidden_action_is_executed_whoever_calls_step():
    inner, rng = make("CartPole-v1"), np.random.default_rng(0)
    env = gymnasium.wrappers.TransformAction(inner, lambda action: 1 - action, inner.action_space)
    observation, _ = env.reset(seed=0)
    for _ in range(400):
        mask = env.get_wrapper_attr("action_masks")()
        before, (observation, _, _, _, info) = observation, env.step(rng.choice(np.flatnonzero(mask)))
        assert mask[int(observation[1] > before[1])]
        assert info["intervened"] == (not mask[info["proposed_action"]])
    assert inner.record.interventions > 0


@pytest.mark.parametrize("torque", [np.nan, np.inf, 1e6])
def test_both_actions_are_reported_and_the_callers_array_is_untouched(torque):
    env, proposal = make("Pendulum-v1"), np.float32([torque])
    env.reset(seed=0)
    observation, _, _, _, info = env.step(proposal)
    assert proposal.tobytes() == info["proposed_action"].tobytes() == np.float32(torque).tobytes()
    assert info["intervened"]
    assert -2 <= info["executed_action"][0] == env.unwrapped.last_u <= 2
    assert np.isfinite(observation).all()


@pytest.mark.parametrize("action", [2, -1, np.nan, 1e6, [1], "left"])
def test_an_action_outside_a_discrete_space_is_bad_input(action):
    env = ShieldWrapper(gymnasium.make("CartPole-v1"), shield_of("CartPole-v1"), check=False)
    env.reset(seed=0)
    with pytest.raises(sa.ModelError):
        env.step(action)


@pytest.mark.parametrize("name", CLASSIC)
def test_30_percent_more_gravity_trips_the_monitor(name):
    env = gymnasium.make(name)
    attribute = next(key for key in ("gravity", "g", "power", "LINK_MASS_2") if hasattr(env.unwrapped, key))
    setattr(env.unwrapped, attribute, 1.3 * getattr(env.unwrapped, attribute))
    env = ShieldWrapper(env, shield_of(name), STOCK[name].state)
    env.reset(seed=0)
    with pytest.raises(Violation):
        for _ in range(10):
            env.step(ADVERSARIES[name](env.observation_space.low))


def test_wrapping_leaves_every_generator_alone_and_a_seed_repeats_exactly():
    bare, env = gymnasium.make("MountainCar-v0"), gymnasium.make("MountainCar-v0")
    for one in (bare, env):
        one.reset(seed=7)
        one.action_space.seed(7)
    generators = random.getstate(), np.random.get_state()[1].tolist()
    env = ShieldWrapper(env, Shield(shield_of("MountainCar-v0").certificate, probability=0.5))
    assert np.array_equal(env.reset()[0], bare.reset()[0])
    assert [env.action_space.sample() for _ in range(9)] == [bare.action_space.sample() for _ in range(9)]
    runs = [[env.reset(seed=seed), *(env.step(0)[4]["executed_action"] for _ in range(60))][1:] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert generators == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("name", "other", "advice"),
    [
        ("Pendulum-v1", "Pendulum-v1", "state="),
        ("MountainCar-v0", "Pendulum-v1", "in its order"),
        ("MountainCarContinuous-v0", "Pendulum-v1", "Narrow"),
    ],
)
def test_spaces_that_do_not_fit_the_formulation_are_bad_input(name, other, advice):
    with pytest.raises(sa.ModelError, match=advice):
        ShieldWrapper(gymnasium.make(name), shield_of(other))


def test_a_command_maps_the_inputs_to_the_environments_action():
    shield = shield_of("CartPole-v1")
    swapped = gymnasium.make("CartPole-v1")
    swapped = gymnasium.wrappers.TransformAction(swapped, lambda action: 1 - action, swapped.action_space)
    env = ShieldWrapper(swapped, shield)
    env.reset(seed=0)
    with pytest.raises(Violation, match="order of the actions"):
        env.step(0)
    env = ShieldWrapper(swapped, shield, command=lambda inputs: int(inputs[0] < 0))
    env.reset(seed=0)
    assert not any(env.step(0)[2] for _ in range(200))


def rounded_walk(edge, sensor=0):
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}, "sensor": {"x": sensor}}
    formulation = sa.Formulation(actions={"left": {"u": -edge}, "right": {"u": edge}}, task={}, **tables)
    env = gymnasium.wrappers.DtypeObservation(FormulationEnv(formulation), np.float32)
    return ShieldWrapper(env, Shield(sa.verify(formulation).certificate))


@pytest.mark.parametrize("sensor", [0, 1e-12])
def test_a_state_that_float32_rounds_across_the_edge_of_a_cell_gets_no_unsafe_action(sensor):
    env = rounded_walk(0.5, sensor)
    env.reset(options={"state": [0.5 + 1e-9]})  # It is observed as 0.5, from which "right" would just be safe.
    assert env.action_masks().tolist() == [True, False]


def test_a_task_that_holds_only_without_the_rounding_is_refused():
    with pytest.raises(sa.ModelError, match=r"rounds x to float32.*\[sensor\]"):
        rounded_walk(1)


@pytest.mark.parametrize("learning", [False, True])
def test_the_rounding_is_covered_in_a_dict_behind_a_reader_and_on_an_endless_range(learning):
    formulation = sa.Formulation(
        state={"x": ["-inf", "inf"]},
        input={"u": [-1, 1]},
        step={"x": "x + u"},
        task={"lyapunov": "abs(x)", "level": 1, "goal": "abs(x) <= 0.3", "start": {"x": [-1, 1]}},
        actions={"left": {"u": -0.5}, "right": {"u": 0.5}},
        learning={"ll": {"ranges": {"x": [-1, 1]}}},
    )
    space = gymnasium.spaces.Dict(x=gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32))
    env = gymnasium.wrappers.TransformObservation(FormulationEnv(formulation), lambda x: {"x": np.float32(x)}, space)
    shield = Shield(sa.verify(formulation).certificate, free_steps=1, candidates=["x**2"] if learning else None)
    env = ShieldWrapper(env, shield, lambda observation: observation["x"])
    env.reset(options={"state": [0.5 + 1e-9]})
    assert env.action_masks().tolist() == [True, False]
    assert 2.0**-24 <= env.shield.certificate.formulation.core.states[0].sensor < 1e-6


def driven(law, **tables):
    tables |= {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}}
    formulation = sa.Formulation(actions={"hold": {"u": law}}, task={}, **tables)
    space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    env = gymnasium.wrappers.TransformAction(FormulationEnv(formulation, continuous=True), np.float64, space)
    return ShieldWrapper(env, shield := Shield(sa.verify(formulation).certificate), menu=True), shield


def test_a_law_that_float32_rounds_is_proved_again_with_that_as_actuator_error():
    env, _ = driven("-x / 3")
    (error,) = env.shield.formulation.core.disturbances
    assert error.name == "u error" and 2.0**-24 <= error.box[1] < 1e-6
    with pytest.raises(sa.ModelError, match=r"rounds u to float32.*\[actuator\]"):
        driven("(1 - x) / 3")  # It nears the wall for ever, and rounded it could pass it.


@pytest.mark.parametrize(("law", "errors"), [("-0.5 if x > 0 else 0.25", {}), ("-x / 3", {"u": 1e-6})])
def test_a_law_whose_rounding_is_nil_or_declared_keeps_its_shield(law, errors):
    env, shield = driven(law, actuator=errors)
    assert env.shield is shield


def observed(dtype=np.float32, prove=sa.verify, **tables):
    formulation = sa.Formulation(**{"input": {"u": [-5, 5]}, "step": {"x": "x + u"}, "task": {}} | tables)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (len(formulation.states),), dtype)
    env = gymnasium.wrappers.TransformObservation(FormulationEnv(formulation, continuous=True), dtype, space)
    return ShieldWrapper(env, Shield(prove(formulation, jobs=1).certificate), menu=True, check=False)


def test_a_state_that_float32_rounds_into_the_goal_is_still_shielded():
    actions = {"left": {"u": -0.125}, "away": {"u": 5}}
    env = observed(prove=sa.synthesize, state={"x": [0, 1]}, task={"goal": "x <= 0.25"}, actions=actions)
    env.reset(options={"state": [0.375 + 1e-9]})
    assert env.step(0)[0].tolist() == [0.25]
    assert env.action_masks().tolist() == [True, False]


def test_a_proof_without_cells_or_sampled_laws_needs_no_second_proof_for_its_goal():
    tables = {"state": {"x": [-1, 1]}, "flow": {"x": "-x"}, "task": {"lyapunov": "x**2", "goal": "abs(x) <= 0.25"}}
    formulation = sa.Formulation(**tables)
    shield = Shield(sa.verify(formulation).certificate)
    assert (
        ShieldWrapper(gymnasium.wrappers.DtypeObservation(FormulationEnv(formulation), np.float32), shield).shield
        is shield
    )
    rounded = shield.start(np.float32([0.25 + 1e-9]))
    assert rounded.perhaps_done and not rounded.done
    assert shield.start([0.25]).done and shield.start(np.float32([0.2499])).done


def test_the_rounding_of_a_delayed_input_is_covered():
    tables = {"state": {"x": [-1, 1]}, "step": {"x": "u"}, "timing": {"delay": 1}, "task": {"safe": "abs(u_1) <= 0.2"}}
    assert observed(actions={"a": {"u": "5 if u_1 > 0.3 else 0.1"}}, **tables).shield.formulation.core.states[1].sensor
    with pytest.raises(sa.ModelError, match="rounds x, u_1 to float32"):
        observed(actions={"a": {"u": "5 if u_1 > 0.2 else 0.2"}}, **tables)  # In float32, 0.2 is 0.200000003.


def test_an_integer_state_that_float32_cannot_hold_is_refused():
    def count_to(top):
        return observed(state={"x": {"range": [0, top], "integer": True}}, actions={"a": {"u": f"min(1, {top} - x)"}})

    count_to(2**24)
    with pytest.raises(sa.ModelError, match="rounds x to float32"):
        count_to(2**24 + 1)


def test_the_rounding_of_a_state_that_leaves_its_range_within_an_action_is_covered():
    tables = {"state": {"x": [0, 1]}, "input": {"u": [-2000, 2000]}, "timing": {"duration": 2}}
    tables |= {"task": {"safe": "abs(x) <= 2000", "start": {"x": [0, 1]}}, "actions": {"a": {"u": "x"}}}

    def excursion(by, **more):
        return observed(step={"x": f"x + {by} if x < 2 else 0.5 + 1e5 * (u - x)"}, **tables, **more)

    assert excursion(2.5).shield.formulation.core.states[0].sensor >= 2.0**-23
    with pytest.raises(sa.ModelError, match="rounds x to float32"):
        excursion(1000)  # There float32 is off by 3e-5.
    with pytest.raises(sa.ModelError, match="rounds x to float32"):
        excursion(1000, sensor={"x": 1e-12})


def test_an_integer_that_outgrows_float32_within_an_action_is_refused():
    tables = {"state": {"x": {"range": [0, 1], "integer": True}}, "input": {"u": [0, 1e8]}, "timing": {"duration": 2}}
    tables |= {"task": {"safe": "abs(x) <= 1e8", "start": {"x": [0, 1]}}, "actions": {"a": {"u": "x"}}}

    def excursion(to):
        return observed(step={"x": f"{to} if x < 2 else (0 if u > x - 0.5 else 7)"}, **tables)

    excursion(2**24)
    with pytest.raises(sa.ModelError, match="rounds x to float32"):
        excursion(2**24 + 1)


def test_a_law_of_several_samples_on_an_endless_range_is_covered_and_keeps_the_other_ranges_as_safe():
    tables = {"state": {"x": ["-inf", "inf"], "y": [-2, "pi"]}, "step": {"x": "x + u", "y": "y / 2"}}
    task = {"lyapunov": "x**2 + y**2", "level": 1, "start": {"x": 0, "y": 0}}
    env = observed(**tables, task=task, timing={"duration": 3}, actions={"a": {"u": "-x / 2"}})
    assert env.shield.formulation.tables()["task"]["safe"] == "y >= (-2) and y <= (pi) and abs(x) <= 8"


def test_float16_is_refused():
    with pytest.raises(sa.ModelError, match="float16"):
        observed(np.float16, state={"x": [-1, 1]}, actions={"a": {"u": "-x"}})


def test_a_sure_proof_is_not_exchanged_for_one_by_chance():
    tables = {"noise": {"n": {"uniform": [-1, 1]}}, "step": {"x": "x + u + n"}}
    with pytest.raises(sa.ModelError, match="rounds x to float32"):
        observed(state={"x": [-1, 1]}, actions={"a": {"u": "-x"}}, **tables)


def test_the_rounding_just_above_a_power_of_two_is_covered():
    env, x = observed(state={"x": [-1, 1.00000008]}, actions={"a": {"u": "-x"}}), 1.000000059
    assert env.shield.formulation.core.states[0].sensor >= x - float(np.float32(x))


@pytest.mark.parametrize(
    ("dtype", "law", "low", "proposal"),
    [(np.float32, 0, -1, np.float64([0.1 - 1e-12])), (np.float64, 0.0999999999, 0.099999999, np.float32([0.5]))],
)
def test_inputs_are_checked_in_the_type_that_the_environment_takes(dtype, law, low, proposal):
    tables = {"state": {"x": [low, 0.1]}, "input": {"u": [-1, 1]}, "step": {"x": "u"}}
    formulation = sa.Formulation(actions={"a": {"u": law}}, task={}, **tables)
    space = gymnasium.spaces.Box(-1, 1, (1,), dtype)
    env = gymnasium.wrappers.TransformAction(FormulationEnv(formulation, continuous=True), dtype, space)
    env = ShieldWrapper(env, Shield(sa.verify(formulation, jobs=1).certificate), check=False)
    env.reset(seed=0)
    assert env.step(proposal)[0][0] <= 0.1
    env.reset(options={"state": [0.1]})
    assert dtype is np.float64 or env.step(np.float64([0.0123]))[-1]["executed_action"].tolist() == [0.0123]


def test_a_wrapped_environment_resumes_from_a_pickle():
    env = make("Pendulum-v1")
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    for _ in range(110):
        assert np.array_equal(env.step(np.float32([1]))[0], twin.step(np.float32([1]))[0])


@pytest.mark.parametrize("settings", [{}, {"recovery": None}], ids=str)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_vector_is_shielded_as_the_original_is(duplicate, settings):
    env = make_vec("CartPole-v1", 2, settings)
    env.reset(seed=0)
    twin = duplicate(env)
    for _ in range(30):
        assert np.array_equal(env.step([1, 1])[0], twin.step([1, 1])[0])
    assert twin.record.interventions == env.record.interventions > 0


def test_looking_ahead_on_a_shallow_copy_leaves_the_episode_where_it_was():
    env = make("CartPole-v1")
    start = env.reset(seed=0)[0]
    ahead = copy.copy(env.episode)
    ahead.filter(0)
    ahead.observe(env.unwrapped.step(0)[0])
    assert env.episode.state.tolist() == start.tolist() != ahead.state.tolist()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["MountainCar-v0", "Pendulum-v1"])
def test_in_each_autoreset_mode_a_vector_does_what_single_wrappers_do(name, mode):
    shield, read = shield_of(name), STOCK[name].state
    plain = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(name)] * 3, autoreset_mode=mode)
    singles = [lambda: ShieldWrapper(gymnasium.make(name), shield, read, check=False)] * 3
    env, reference = (
        VectorShieldWrapper(plain, shield, read),
        gymnasium.vector.SyncVectorEnv(singles, autoreset_mode=mode),
    )
    assert np.array_equal(env.reset(seed=0)[0], reference.reset(seed=0)[0])
    env.action_space.seed(0)
    for _ in range(450):
        assert np.array_equal(env.action_masks(), reference.call("action_masks"))
        actions = env.action_space.sample()
        observations, _, terminated, truncated, _ = env.step(actions)
        assert np.array_equal(observations, reference.step(actions)[0])
        if mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            env.reset(options={"reset_mask": ended})
            reference.reset(options={"reset_mask": ended})
    assert env.record.interventions == sum(record.interventions for record in reference.call("record")) > 0
    assert (env.record.episodes >= 9, env.record.violations) == (True, 0)


def test_gymnasiums_own_vector_cart_pole_never_falls():
    env = make_vec("CartPole-v1", 32)
    env.reset(seed=0)
    assert not any(env.step(np.ones(32, int))[2].any() for _ in range(600))
    assert (env.record.episodes, env.record.violations) == (64, 0)


def test_resets_that_the_shield_would_not_see_are_refused():
    # Else it would take the next episode for more of one whose promise has ended, and allow everything.
    with pytest.raises(sa.ModelError, match="Autoreset outside"):
        ShieldWrapper(gymnasium.wrappers.Autoreset(gymnasium.make("MountainCar-v0")), shield_of("MountainCar-v0"))
    env = gymnasium.wrappers.Autoreset(make("MountainCar-v0"))
    env.reset(seed=0)
    assert sum(env.step(1)[2] for _ in range(600)) == 3


def test_a_vector_is_not_reset_in_part_while_the_rest_is_out_of_step():
    env, first = make_vec("MountainCar-v0", 2), np.array([True, False])
    env.unwrapped.reset(seed=0)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.reset(options={"reset_mask": first})
    env.reset(seed=0)
    env.unwrapped.envs[0].unwrapped.state = (0.0, 0.05)
    with pytest.raises(Violation):
        env.step([1, 1])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.reset(options={"reset_mask": first})


def test_a_vector_that_ignores_the_reset_mask_is_told():
    env = make_vec("CartPole-v1", 2)
    env.reset(seed=0)
    with pytest.raises(sa.ModelError, match="reset_mask"):
        env.reset(options={"reset_mask": np.array([True, False])})


def test_a_law_at_its_limit_is_not_rounded_past_it():
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-0.1, 0.1]}, "step": {"x": "x / 2 + u"}, "task": {}}
    formulation, orders = sa.Formulation(actions={"full": {"u": 0.1}}, **tables), []
    plant = gymnasium.wrappers.TransformAction(
        FormulationEnv(formulation, continuous=True), lambda u: orders.append(u) or u, gymnasium.spaces.Box(-1, 1, (1,))
    )
    env = ShieldWrapper(plant, Shield(sa.verify(formulation).certificate), menu=True, check=False)
    env.reset(seed=0)
    env.step(0)
    assert 0.1 - 1e-8 < float(orders[0][0]) <= 0.1


@pytest.mark.parametrize("settings", [{}, {"recovery": None}], ids=str)
@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
def test_an_action_that_passes_at_once_leaves_the_episode_as_a_decision_would(name, settings, monkeypatch):
    env, rng, passed, quick = make(name, settings), np.random.default_rng(0), BaseEpisode.passed, []
    monkeypatch.setattr(BaseEpisode, "passed", lambda *given: quick.append(passed(*given)) or quick[-1])
    observation, _ = env.reset(seed=0)
    twin, ended = env.shield.start(observation, record=Record()), False
    while not ended:
        if rng.random() < 0.1:
            assert np.array_equal(env.action_masks(), twin.allowed())
        action = int(observation @ [0.2, 0.5, 5, 1] > 0 if name == "CartPole-v1" else 2 * (observation[1] > 0))
        action = rng.integers(env.action_space.n) if rng.random() < 0.2 else action
        observation, _, terminated, truncated, info = env.step(action)
        assert (info["executed_action"], info["intervened"]) == (twin.filter(action), twin.intervened)
        twin.observe(observation, 1)
        assert env.episode._memory[: m.ALLOWED].tolist() == twin._memory[: m.ALLOWED].tolist()
        ended = terminated or truncated
    assert sum(quick) > 50 and (env.record.steps, env.record.log) == (twin.record.steps, twin.record.log)


@pytest.mark.parametrize("settings", [{}, {"recovery": None}], ids=str)
@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
def test_the_deferred_steps_of_a_vector_leave_it_as_decisions_would(name, settings):
    (env, twin), rng, deferred = (make_vec(name, 11, settings) for _ in range(2)), np.random.default_rng(0), 0
    seen, _ = env.reset(seed=0)
    twin.reset(seed=0)
    twin.episodes._passing, plain = None, (env.shield.plain or env.shield).rule.layout.size
    for step in range(150):
        if step % 10 == 0:
            assert np.array_equal(env.action_masks(), twin.action_masks())
        actions = (seen @ [0.2, 0.5, 5, 1] > 0) * 1 if name == "CartPole-v1" else 2 * (seen[:, 1] > 0)
        actions = np.where(rng.random(11) < 0.2, rng.integers(env.single_action_space.n, size=11), actions)
        (seen, *_, info), expected = env.step(actions), twin.step(actions)[4]
        assert all(np.array_equal(info[key], expected[key]) for key in expected)
        assert np.array_equal(env.episodes._memories[:, :plain], twin.episodes._memories[:, :plain], equal_nan=True)
        deferred += 11 - len(env.episodes._decided)
    assert deferred > 300 and env.record.steps == twin.record.steps
    assert sorted(env.record.log) == sorted(twin.record.log)


@pytest.mark.parametrize("settings", [{}, {"recovery": None}], ids=str)
def test_a_violation_in_a_deferred_step_is_reported_in_full(settings):
    env = make_vec("CartPole-v1", 9, settings, vectorization_mode="sync")
    env.reset(seed=0)
    before = env.step([0] * 9)[0][8]
    env.unwrapped.envs[8].unwrapped.force_mag = 9.99
    with pytest.raises(Violation) as caught:
        env.step([1] * 9)
    assert 8 not in env.episodes._decided
    assert (caught.value.event.step, caught.value.state, caught.value.action) == (1, before.tolist(), 1)


def test_a_violation_after_an_action_that_passed_at_once_is_reported_in_full():
    env = make("CartPole-v1")
    before = [env.reset(seed=0)[0], env.step(0)[0], env.step(1)[0]][-1]
    action = int(env.episode.passing > 1)
    assert env.episode.passing >> action & 1
    env.unwrapped.force_mag = 9
    with pytest.raises(Violation) as caught:
        env.step(action)
    assert (caught.value.event.step, caught.value.state, caught.value.action) == (2, before.tolist(), action)
    with pytest.raises(sa.OutsideRegion):
        env.step(action)
