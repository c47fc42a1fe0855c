"""Wrapping leaves the environment alone, and what then runs in it is what was proved."""

import contextlib
import copy
import dataclasses
import json
import math
import pickle
import tomllib
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import safeagent as sa
from safeagent.gym import FormulationEnv, ShieldWrapper, VectorShieldWrapper, make, stock
from safeagent.gym.guard import Probe


@cache
def cart_pole():
    return make("CartPole-v1").shield


def shield_for(formulation, **settings):
    return sa.Shield(sa.verify(formulation, jobs=1).certificate, **settings)


def single(make_env, shield, **arguments):
    return ShieldWrapper(make_env(), shield, **arguments)


def vector(make_env, shield, **arguments):
    return VectorShieldWrapper(SyncVectorEnv([make_env] * 2), shield, **arguments)


def step(env, action=0):
    return env.step(np.full(2, action) if isinstance(env, VectorShieldWrapper) else action)


either_wrapper = pytest.mark.parametrize("wrap", [single, vector])


class Line(gymnasium.Env):
    """x moves by each action's speed, `samples` times in a step. `sense` makes the observation."""

    def __init__(self, start, speeds, samples=1, dtype=np.float64, sense=np.float64):
        self.start, self.speeds, self.samples, self.sense = start, speeds, samples, sense
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.action_space = spaces.Discrete(len(speeds))

    def reset(self, *, seed=None, options=None):
        self.x = self.start
        return self.sense([self.x]), {}

    def step(self, action):
        self.x += self.samples * self.speeds[action]
        return self.sense([self.x]), 0.0, False, False, {}


def test_wrapping_sends_nothing_to_a_remote_plant():
    calls = []

    class Remote(gymnasium.Env):
        observation_space, action_space = CartPoleEnv().observation_space, spaces.Discrete(2)
        reset = step = close = __reduce_ex__ = __getattr__ = lambda self, *what, **how: calls.append(what)

    ShieldWrapper(wrappers.TimeLimit(Remote(), 10), cart_pole())
    assert calls == []


def test_the_workers_of_a_wrapped_vector_live_on():
    plants = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
    env = VectorShieldWrapper(wrappers.vector.RecordEpisodeStatistics(plants), cart_pole())
    env.reset(seed=0)
    assert env.step(np.array([0, 1]))[0].shape == (2, 4)
    env.close()


@either_wrapper
def test_an_edit_that_a_copy_would_forget_is_caught_at_the_first_step(wrap):
    class Rebuilt(CartPoleEnv, gymnasium.utils.EzPickle):
        def __init__(self):
            CartPoleEnv.__init__(self)
            gymnasium.utils.EzPickle.__init__(self)

    def edited():
        plant = Rebuilt()
        plant.force_mag = 9.99
        return plant

    env = wrap(edited, cart_pole())
    env.reset(seed=0)
    with pytest.raises(sa.Violation):
        step(env)


@cache
def descent(wanted):
    """Four samples of "down" take 1.5 to -2.5, unless the action ends in the goal."""
    task = {"property": wanted, "lyapunov": "x", "goal": "-0.5 <= x <= 1", "safe": "x >= -0.5", "start": {"x": 5.5}}
    tables = {"state": {"x": [-5, 10]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}, "timing": {"duration": 4}}
    return sa.Formulation(**tables, task=task, actions={"down": {"u": -1}, "stay": {"u": 0}})


@either_wrapper
@pytest.mark.parametrize("wanted", ["reaches", "reaches_and_remains"])
def test_a_step_that_may_run_past_the_goal_is_refused(wrap, wanted):
    shield = shield_for(descent(wanted))
    with pytest.raises(sa.ModelError, match="may run past"):
        wrap(lambda: Line(5.5, (-1, 0), 4), shield, samples=4)
    for make_env in (lambda: Line(5.5, (-1, 0)), lambda: FormulationEnv(descent(wanted))):
        env = wrap(make_env, shield)
        env.reset(seed=0)
        lowest = 5.5
        while lowest > 1:
            lowest = np.min(step(env)[0])
        assert lowest == 0.5


@either_wrapper
def test_a_step_that_ends_at_the_goal_may_say_so(wrap):
    class Stopping(Line):
        def step(self, action):
            self.x = max(self.x + 4 * self.speeds[action], 0.5)
            return np.array([self.x]), 0.0, False, False, {}

    shield = shield_for(descent("reaches_and_remains"))
    env = wrap(lambda: Stopping(5.5, (-1, 0)), shield, samples=4, stop_at_goal=True)
    env.reset(seed=0)
    assert [np.min(step(env)[0]) for _ in range(3)] == [1.5, 0.5, 0.5]
    with pytest.raises(sa.ModelError, match="may run past"):
        wrap(lambda: FormulationEnv(descent("reaches_and_remains"), stop_at_goal=False), shield)


@either_wrapper
def test_a_step_that_ends_at_the_goal_is_refused_under_a_table_that_runs_through(wrap):
    task = {"lyapunov": None, "goal": "-3 <= x <= 4", "safe": "x >= -3"}
    formulation = descent("reaches_and_remains").replace(task=task, step={"x": "x + (u if u < 0 else -x / 10)"})
    shield = sa.Shield(sa.synthesize(formulation, 5, jobs=1, method="table").certificate)
    with pytest.raises(sa.ModelError, match="stop_at_goal=False"):
        wrap(lambda: FormulationEnv(formulation), shield)
    env = wrap(lambda: Line(5.5, (-1, 0), 4), shield, samples=4)
    env.reset(seed=0)
    assert np.min(step(env)[0]) == 1.5


def test_a_learning_shield_has_the_same_guard_at_the_goal():
    with pytest.raises(sa.ModelError, match="may run past"):
        ShieldWrapper(Line(5.5, (-1, 0), 4), shield_for(descent("reaches"), candidates=["x**2"]), samples=4)


def test_an_asynchronous_vector_tells_its_samples_unasked():
    plants = AsyncVectorEnv([lambda: FormulationEnv(descent("reaches"))])
    assert VectorShieldWrapper(plants, shield_for(descent("reaches"))).adapter.samples == 4
    with pytest.raises(sa.ModelError, match="says that its step is 4"):
        VectorShieldWrapper(plants, shield_for(descent("reaches")), samples=2)
    plants.close()


@either_wrapper
@pytest.mark.parametrize(
    ("name", "argument"),
    [("StickyAction", 0.1), ("DelayObservation", 1), ("MaxAndSkipObservation", 2), ("RepeatAction", 2)],
)
def test_a_wrapper_that_comes_between_the_shield_and_the_plant_is_refused(wrap, name, argument):
    if not hasattr(wrappers, name):
        pytest.skip(f"this Gymnasium has no {name}")
    with pytest.raises(sa.ModelError, match=f"Put {name} outside"):
        wrap(lambda: getattr(wrappers, name)(CartPoleEnv(), argument), cart_pole())


def lag(law="-x", **tables):
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "flow": {"x": "u - x"}, "task": {}} | tables
    return sa.Formulation(actions={"a": {"u": law}}, **tables)


@either_wrapper
def test_a_law_is_not_held_for_another_period_than_was_proved(wrap):
    task = {"lyapunov": "x**2", "level": 0.25, "start": {"x": 0}}
    shield = shield_for(lag(timing={"period": 0.1}, task=task))
    with pytest.raises(sa.ModelError, match=r"lasts 0.3, and the proof is for 0.1"):
        wrap(lambda: FormulationEnv(lag(timing={"period": 0.3}), continuous=True), shield, menu=True)
    env = wrap(lambda: FormulationEnv(lag(timing={"period": 0.1}, task=task), continuous=True), shield, menu=True)
    env.reset(seed=0)
    step(env)


@either_wrapper
def test_a_step_of_several_samples_must_say_that_it_does_not_hold_a_law(wrap):
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-2, 2]}, "step": {"x": "x + u"}, "timing": {"duration": 4}}
    formulation = sa.Formulation(**tables, task={}, actions={"a": {"u": "-x"}})  # Held for 4, it gives -3 x.
    with pytest.raises(sa.ModelError, match="may hold an input for 4"):
        wrap(lambda: Line(0.5, (-0.5,), 4), shield_for(formulation), samples=4)
    env = wrap(lambda: FormulationEnv(formulation), shield_for(formulation), samples=4)
    env.reset(seed=0)
    assert not step(env)[0].any()


@either_wrapper
def test_continuous_feedback_needs_an_environment_that_applies_it(wrap):
    shield = shield_for(lag())
    with pytest.raises(sa.ModelError, match="holds each input"):
        wrap(lambda: Line(0, (0,)), shield)
    wrap(lambda: FormulationEnv(lag()), shield)
    with pytest.raises(sa.ModelError, match="may run past"):
        wrap(lambda: Line(0, (0,)), shield_for(lag(0, task={"lyapunov": "x**2", "goal": "abs(x) <= 0.1"})))


def walk(**tables):
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}, "task": {}} | tables
    return sa.Formulation(actions={"left": {"u": -0.5}, "right": {"u": 0.5}}, **tables)


@either_wrapper
@pytest.mark.parametrize(("sensor", "covered"), [(0, False), (1e-6, False), (1e-4, True)])
def test_rounding_that_a_reader_magnifies_must_be_covered(wrap, sensor, covered):
    def offset():  # Near 1000, singles are 6e-5 apart.
        return Line(0.5 + 2e-5, (-0.5, 0.5), dtype=np.float32, sense=lambda x: np.float32(np.add(x, 1000)))

    env = wrap(offset, shield_for(walk(sensor={"x": sensor})), state=lambda observation: observation - 1000)
    if covered:
        env.reset()
        assert np.max(step(env, 1)[0]) < 1000.5
    else:
        with pytest.raises(sa.ModelError, match=r"moves x by up to 3.1e-05"):
            env.reset()
        with pytest.raises(gymnasium.error.ResetNeeded):
            step(env, 1)


def beside(x, entries):
    """The first entry less the last, near 1000, where singles are 6e-5 apart."""
    return np.float32(np.r_[x, np.zeros(entries - 1)] + 1000)


@either_wrapper
@pytest.mark.parametrize(
    ("entries", "read"),
    [(2, lambda seen: np.float32(seen[..., :1]) - 1000), (33, lambda seen: seen[..., :1] - seen[..., -1:])],
    ids=["in float32", "a difference in a long observation"],
)
def test_no_reader_hides_from_the_probe_that_it_magnifies(wrap, entries, read):
    def offset():
        plant = Line(0.5 + 2e-5, (-0.5, 0.5), sense=lambda x: beside(x, entries))
        plant.observation_space = spaces.Box(-np.inf, np.inf, (entries,), np.float32)
        return plant

    with pytest.raises(sa.ModelError, match="moves x by up to"):
        wrap(offset, shield_for(walk(sensor={"x": 1e-6})), state=read).reset()


@either_wrapper
def test_a_reader_is_probed_again_where_it_leaves_its_tangent(wrap):
    def folded():  # From 0.5 on, a single's gap stands for a thousand times as much.
        return Line(
            -0.9, (-0.5, 0.5), 1, np.float32, lambda x: np.float32(np.interp(x, [-1, 0.5, 1], [-1, 0.5, 0.5005]))
        )

    def read(seen):
        calls.append(seen)
        return np.interp(seen, [-1, 0.5, 0.5005], [-1, 0.5, 1])

    calls, env = [], wrap(folded, shield_for(walk(sensor={"x": 2e-5})), state=read)
    env.reset()
    calls.clear()
    step(env, 1), step(env, 1)
    assert len(calls) == 2
    with pytest.raises(sa.ModelError, match="moves x by up to 3e-05"):
        step(env, 1)


def test_a_reader_that_writes_into_its_argument_or_one_buffer_hides_nothing():
    def in_place(seen):
        seen %= 1000
        return seen

    def buffered(seen, state=np.zeros(1)):  # noqa: B008
        state[0] = seen[0] - 1000
        return state

    shield = shield_for(walk(sensor={"x": 1e-6}))
    env = ShieldWrapper(Line(0.25, (-0.5, 1000.5), 1, np.float32, np.float32), shield, in_place)
    env.reset()
    with pytest.raises(sa.ModelError, match="moves x by up to"):
        env.step(1)
    plant = Line(0.25, (-0.5, 0.5), sense=lambda x: beside(x, 2))
    plant.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    with pytest.raises(sa.ModelError, match="moves x by up to"):
        ShieldWrapper(plant, shield, buffered).reset()


def test_a_copy_of_a_wrapper_with_a_reader_goes_on_as_the_original():
    env = ShieldWrapper(gymnasium.make("CartPole-v1"), cart_pole(), np.copy)
    env.reset(seed=0), env.step(0), env.step(1)
    for twin in [pickle.loads(pickle.dumps(env)), copy.deepcopy(env), env]:
        assert [twin.step(1)[4]["executed_action"] for _ in range(30)].count(0) > 5
    assert twin.record.violations == 0


def test_a_reader_that_looks_into_the_plant_gets_what_the_observation_would():
    plant = gymnasium.make("CartPole-v1")
    env, usual = ShieldWrapper(plant, cart_pole(), lambda _: plant.unwrapped.state), make("CartPole-v1")
    env.reset(seed=0), usual.reset(seed=0)
    assert all(np.array_equal(env.step(k // 3 % 2)[0], usual.step(k // 3 % 2)[0]) for k in range(30))
    assert env.episode.state.tolist() == list(plant.unwrapped.state)


@pytest.mark.parametrize("samples", [1, 2, 4])
def test_an_action_of_several_samples_runs_to_its_end_though_most_need_no_decision(samples):
    formulation = walk(state={"x": [-5, 5]}, timing={"duration": 4})
    env = ShieldWrapper(Line(0.0, (-0.5, 0.5), samples), shield_for(formulation), samples=samples)
    env.reset()
    proposals = np.repeat([1, 1, 1, 0, 1], 4)
    proposals[[1, 7, 14]] ^= 1
    places = [env.step(proposal)[0][0] for proposal in proposals[::samples]]
    assert places[4 // samples - 1 :: 4 // samples] == [2, 4, 2, 0, 2]


def test_an_environment_that_resets_itself_is_not_run_under_a_promise_that_has_ended():
    class Restarting(Line):
        def step(self, action):
            if self.x <= 1:
                return self.reset()[0], 0.0, False, False, {}
            return super().step(action)[0], 0.0, self.x <= 1, False, {}

    env = ShieldWrapper(Restarting(2.5, (-1, 0)), shield_for(descent("reaches")))
    env.reset()
    assert [env.step(1)[2], env.step(1)[2], env.action_masks().all()] == [False, True, True]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)


def test_a_wrapper_that_resets_a_vector_at_once_is_followed():
    class AtOnce(gymnasium.vector.VectorWrapper):
        metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

        def step(self, actions):
            last, rewards, terminated, truncated, _ = self.env.step(actions)
            return self.env.reset()[0] if truncated.any() else last, rewards, terminated, truncated, {"final_obs": last}

    plants = SyncVectorEnv([lambda: wrappers.TimeLimit(Line(0.75, (-0.5, 0.5)), 1)], autoreset_mode="Disabled")
    env = VectorShieldWrapper(AtOnce(plants), shield_for(walk()))
    env.reset()
    assert [env.step([1])[4]["final_obs"].item() for _ in range(3)] == [0.25] * 3


def test_a_vector_whose_filter_raised_half_way_needs_a_reset():
    formulation = lag("-30 * x", input={"u": [-30, 30]}, simulation={"step": 0.1})
    env = vector(lambda: FormulationEnv(formulation, continuous=True), shield_for(formulation))
    env.reset(options={"state": [0.5]})
    with pytest.raises(sa.ModelError, match="numbers of shape"):
        env.step([["a"], ["b"]])
    with pytest.raises(sa.ModelError, match="continuous feedback"):
        env.step([[np.nan], [0.0]])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([[0.0], [30.0]])


@either_wrapper
def test_wrappers_that_hide_the_state_or_the_limits_of_the_inputs_are_refused(wrap):
    with pytest.raises(sa.ModelError, match="NormalizeObservation outside"):
        wrap(lambda: wrappers.NormalizeObservation(CartPoleEnv()), cart_pole())
    weak = walk(input={"u": [-0.5, 0.5]})
    with pytest.raises(sa.ModelError, match=r"the environment takes \[-0.5, 0.5\]"):
        wrap(lambda: wrappers.ClipAction(FormulationEnv(weak, continuous=True)), shield_for(walk()))


@either_wrapper
def test_a_synthesized_menu_runs_on_discrete_actions_only_if_each_law_is_one_of_them(wrap):
    task = {"goal": "abs(x) <= 0.7", "start": {"x": 3}}
    formulation = sa.Formulation(state={"x": [-4, 4]}, input={"u": [-1, 1]}, step={"x": "x + u"}, task=task)
    law, table = (
        sa.Shield(sa.synthesize(formulation, jobs=1, method=how).certificate) for how in ("template", "table")
    )
    for shield, fault in [(law, "varies by degrees"), (table, "same action for hold -1 and hold 0")]:
        with pytest.raises(sa.ModelError, match=fault):
            wrap(lambda: Line(3.0, (-1, 1)), shield, command=lambda inputs: (inputs[..., 0] > 0).astype(int))
    env = wrap(lambda: Line(3.0, (-1, 0, 1)), table)
    env.reset()
    assert [np.max(step(env, 2)[0]) for _ in range(3)] == [2, 1, 0]
    with pytest.raises(sa.ModelError, match="evenly spaced") as refusal:
        wrap(lambda: Line(3.0, (-1, 1)), law)
    pasted = formulation.replace(**tomllib.loads(str(refusal.value).partition("\n")[2]))
    env = wrap(lambda: Line(3.0, (-1, 1)), sa.Shield(sa.synthesize(pasted, jobs=1, refine=0).certificate))
    env.reset()
    assert [np.max(step(env, 1)[0]) for _ in range(3)] == [2, 1, 0]


@pytest.mark.parametrize(
    ("laws", "error", "fault"),
    [(["-x / 4"], 1e-6, "by degrees"), ([-1, -0.5], 0.2, "same action"), (["-x / 4"], 0.5, ""), ([-1, -0.5], 0.25, "")],
)
def test_an_actuator_error_excuses_only_a_rounding_of_its_own_size(laws, error, fault):
    tables = {"state": {"x": [-4, 4]}, "input": {"u": [-1, 1]}, "step": {"x": "x / 2 + u"}, "actuator": {"u": error}}
    shield = shield_for(sa.Formulation(**tables, task={}, actions={f"law {u}": {"u": u} for u in laws}))
    with pytest.raises(sa.ModelError, match=fault) if fault else contextlib.nullcontext():
        assert ShieldWrapper(Line(3.0, (-0.5, 0.5)), shield, command=lambda u: int(u[0] > 0)).adapter.takes_inputs


def test_a_vector_that_does_not_say_how_it_resets_is_refused():
    """The action that follows an episode's end is not shielded, since a vector that then resets drops it."""
    plants = gymnasium.make_vec("CartPole-v1", 2)
    plants.metadata = {}
    with pytest.raises(sa.ModelError, match="autoreset_mode"):
        VectorShieldWrapper(plants, cart_pole())


@pytest.mark.parametrize("read", [None, np.float64])
def test_observations_that_turn_to_float32_after_the_first_are_refused(read):
    plant = Line(0.25, (-0.5, 0.5))
    env = ShieldWrapper(plant, shield_for(walk()), read)
    env.reset()
    plant.sense = np.float32
    with pytest.raises(sa.ModelError, match="first were not"):
        env.step(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_reader_in_plain_numpy_is_covered_by_the_stock_proof(dtype):
    shield = make("Pendulum-v1").shield
    env = ShieldWrapper(
        gymnasium.make("Pendulum-v1"), shield, lambda o: np.array([np.arctan2(o[1], o[0]), o[2]], dtype)
    )
    for seed in range(3):
        env.reset(seed=seed)
        assert all(env.step(np.float32([2]))[4]["violated"] is False for _ in range(150))
    assert env.shield is shield


def test_the_stock_pendulums_reader_rounds_by_no_more_than_it_says():
    rng = np.random.default_rng(0)
    true = rng.uniform([-3.14, -8], [3.14, 8], (20_000, 2))
    seen = np.float32(np.column_stack([np.cos(true[:, 0]), np.sin(true[:, 0]), true[:, 1]]))
    read = stock.pendulum_state(seen)
    estimate = Probe(stock.pendulum_state, sa.load("gym-pendulum").core.states, True)(seen, read)
    assert (np.abs(read - true) <= 1.001 * estimate + 1e-15).all()
    assert (estimate <= stock.pendulum_state.rounding).all()


@either_wrapper
def test_a_state_that_outgrows_its_declared_error_is_refused(wrap):
    tables = {"state": {"x": [0, "inf"]}, "input": {"u": [0, 1]}, "step": {"x": "x + u"}, "sensor": {"x": 1e-6}}
    formulation = sa.Formulation(**tables, task={}, actions={"on": {"u": 1, "when": "x > -1"}})
    env = wrap(lambda: Line(30.0, (1,), dtype=np.float32, sense=np.float32), shield_for(formulation))
    env.reset()
    step(env), step(env)
    with pytest.raises(sa.ModelError, match=r"at x = 33.*1.9e-06"):
        step(env)


@either_wrapper
@pytest.mark.parametrize("hidden_by", ["a wrapper", "the reader"])
def test_float32_is_covered_where_the_outer_space_does_not_show_it(wrap, hidden_by):
    def make_env():
        if hidden_by == "the reader":
            return Line(0.5 + 1e-9, (-0.5, 0.5))
        return wrappers.DtypeObservation(Line(0.5 + 1e-9, (-0.5, 0.5), 1, np.float32, np.float32), np.float64)

    env = wrap(make_env, shield_for(walk()), state=np.float32 if hidden_by == "the reader" else None)
    env.reset()
    assert np.atleast_2d(env.action_masks())[0].tolist() == [True, False]


@either_wrapper
def test_a_law_that_outgrows_its_declared_error_is_refused(wrap):
    tables = {
        "state": {"x": [-99, 99]},
        "input": {"u": ["-inf", "inf"]},
        "step": {"x": "x + u"},
        "actuator": {"u": 1e-6},
    }
    task = {"lyapunov": "abs(x)", "level": 4, "start": {"x": 0}}
    formulation = sa.Formulation(**tables, task=task, actions={"a": {"u": "-x / 3"}})

    def make_env():
        space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        return wrappers.TransformAction(FormulationEnv(formulation, continuous=True), np.float64, space)

    env = wrap(make_env, shield_for(formulation, fallback="a"), menu=True)
    env.reset(options={"state": [3]})
    step(env)
    env.reset(options={"state": [90]})
    with pytest.raises(sa.ModelError, match="so large"):
        step(env)


def test_the_rounding_of_a_command_is_covered_at_its_own_size():
    formulation, space = walk(), spaces.Box(999, 1001, (1,), np.float32)
    plant = wrappers.TransformAction(FormulationEnv(formulation, continuous=True), lambda a: a - 1000.0, space)
    env = ShieldWrapper(plant, shield_for(formulation), command=lambda inputs: np.float32(inputs + 1000))
    (error,) = env.shield.formulation.core.disturbances
    assert 2.0**-15 <= error.box[1] <= 2.0**-13


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_spec_gives_the_shielded_environment_again_through_json(name):
    env = wrappers.RecordEpisodeStatistics(make(name, shield={"on_violation": "continue"}))
    for spec in (env.spec, EnvSpec.from_json(env.spec.to_json())):
        twin = gymnasium.make(spec)
        assert twin.env.shield.on_violation == "continue"
        assert np.array_equal(twin.reset(seed=0)[0], env.reset(seed=0)[0])
        action = np.ones_like(env.action_space.sample())
        assert all(np.array_equal(twin.step(action)[0], env.step(action)[0]) for _ in range(110))
        assert twin.env.record.interventions > 0


def test_a_spec_with_a_lambda_is_written_and_never_gives_an_unshielded_environment():
    spec = ShieldWrapper(gymnasium.make("CartPole-v1"), cart_pole(), lambda observation: observation).spec
    text = spec.to_json()
    assert json.loads(text)["id"] == "CartPole-v1"
    assert isinstance(gymnasium.make(spec), ShieldWrapper)
    with pytest.raises(sa.ModelError, match="wrap it again"):
        gymnasium.make(EnvSpec.from_json(text))


@pytest.mark.parametrize("mode", [None, "sync"])
def test_the_spec_of_a_vector_never_gives_an_unshielded_one(mode):
    spec = stock.make_vec("CartPole-v1", 2, vectorization_mode=mode).spec
    assert spec.max_episode_steps == 500
    with pytest.raises((sa.ModelError, gymnasium.error.Error), match=r"[Ww]rap"):
        gymnasium.make_vec(spec)


def forged(formulation):
    """A certificate, with a correct checksum, that allows every action everywhere."""
    certificate = sa.verify(formulation, jobs=1).certificate
    proof = certificate.tasks[0]
    cells = dataclasses.replace(proof.cells, keeps=np.ones_like(proof.cells.keeps))
    false = dataclasses.replace(certificate, tasks=(dataclasses.replace(proof, cells=cells),))
    return sa.Certificate.from_bytes(false.to_bytes())


@either_wrapper
def test_a_forged_certificate_steers_no_wrapper(wrap):
    with pytest.raises(sa.InvalidCertificate):
        wrap(lambda: FormulationEnv(walk()), sa.Shield(forged(walk())), check=False)


def test_a_forged_certificate_in_the_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    formulation = walk(name="cached walk")
    (tmp_path / "safeagent").mkdir()
    forged(formulation).save(kept := tmp_path / "safeagent" / formulation.fingerprint)
    assert sa.Shield(stock.certificate_for(formulation)).allowed([math.nextafter(1, 0)]).tolist() == [True, False]
    sa.check_certificate(sa.Certificate.load(kept))
