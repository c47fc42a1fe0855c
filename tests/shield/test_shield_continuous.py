"""Continuous inputs: what keeps the guarantee passes bit for bit, and the rest is moved to what does."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher
from scipy.integrate import solve_ivp

import safeagent as sa
from safeagent.gym import FormulationEnv, ShieldWrapper
from safeagent.numeric.assembly import Code
from safeagent.shield import OutsideRegion, Shield, Status

CASES = Path(__file__).parents[1] / "cases"


def line(task, **tables):
    """x' = x + u, on [-2, 2]."""
    actions = {"left": {"u": -0.25}, "right": {"u": 0.25}}
    common = {"state": {"x": [-2, 2]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}, "actions": actions}
    return sa.Formulation(task=task, **common | tables)


@cache
def fence():
    return Shield(sa.verify(line({"lyapunov": "x**2", "level": 1, "start": {"x": 0}})).certificate)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_proposal_that_keeps_passes_bit_for_bit_and_any_other_stops_near_the_fence(dtype):
    rng = np.random.default_rng(0)
    for x, u in rng.uniform(-1, 1, (500, 2)):
        proposal, episode = np.array([u], dtype), fence().start([x])
        proposal.flags.writeable = False
        inputs = episode.filter(proposal)
        assert inputs.dtype == dtype
        assert (inputs.tobytes() == proposal.tobytes()) == (abs(x + u) <= 1) == (not episode.intervened)
        assert abs(x + float(inputs[0])) <= 1
        assert abs(inputs[0] - np.clip(u, -1 - x, 1 - x)) <= 0.01
        episode.observe([x + float(inputs[0])])


@pytest.mark.parametrize("settings", [{}, {"candidates": ()}], ids=str)
def test_inputs_are_observed_after_one_sample_also_where_an_action_of_the_menu_gives_them(settings):
    """The first of the action's four samples raises L whatever the input, so none may be held."""
    task = {"lyapunov": "x", "goal": "x <= 0.2", "start": {"x": 1.5, "n": 0}, "safe": "x >= -2"}
    tables = {"state": {"x": [-2, 2], "n": {"range": [0, 3], "integer": True}}, "timing": {"duration": 4}}
    steps = {"x": "x + u if n > 0 else x + 0.25", "n": "n + 1 if n < 3 else 0"}
    formulation = line(task, step=steps, actions={"left": {"u": -0.25}}, **tables)
    episode = Shield(sa.verify(formulation, jobs=1).certificate, **settings).start([1.5, 0])
    for state in ([1.75, 1], [1.5, 2], [1.25, 3], [1.0, 0]):
        assert episode.filter([1.0]).tolist() == [-0.25] and episode.action == 0
        episode.observe(state)
    assert (episode.step, episode.status, episode.violated) == (1, Status.CERTIFIED, False)


@pytest.mark.parametrize("u", [np.nan, np.inf, -np.inf, 1e6, -1e308])
def test_a_wild_proposal_gets_an_input_within_the_limits(u):
    episode = fence().start([0.5])
    (executed,) = episode.filter([u])
    assert -1 <= executed <= 0.5
    assert episode.intervened


@pytest.mark.parametrize("proposal", [0.5, [0.1, 0.2], [[0.1]], None, ["a"]])
def test_a_proposal_of_the_wrong_shape_is_bad_input(proposal):
    with pytest.raises(sa.ModelError, match="each input"):
        fence().start([0]).filter(proposal)


def test_sensor_error_and_disturbances_are_kept_clear_of_the_fence():
    tables = {"sensor": {"x": 0.02}, "uncertain": {"w": [-0.05, 0.05]}, "step": {"x": "x + u + w"}}
    shield = Shield(sa.verify(line({"lyapunov": "x**2", "level": 1, "start": {"x": 0}}, **tables)).certificate)
    assert 0.4 <= shield.start([0.5]).filter([1.0])[0] <= 1 - 0.5 - 0.02 - 0.05


@pytest.mark.parametrize("method", ["verify", "synthesize"])
@pytest.mark.parametrize("freedom", [{}, {"free_steps": 3}, {"budget": 2}, {"deadline": 40}])
def test_an_agent_that_runs_away_reaches_the_goal_within_the_bound(method, freedom):
    task = {"goal": "x <= 0", "start": {"x": 1}} | ({"lyapunov": "x", "level": 2} if method == "verify" else {})
    shield = Shield(getattr(sa, method)(line(task)).certificate, **freedom)
    x, episode = 1.0, shield.start([1.0])
    for _ in range(shield.step_bound):
        if not episode.done:
            x += episode.filter([0.7])[0]
            episode.observe([x])
            assert x <= 2
    assert x <= 0


def test_a_fallback_whose_law_has_no_value_raises_rather_than_spread_nan():
    formulation = line({"lyapunov": "x**2", "level": 1, "start": {"x": 0}}, actions={"home": {"u": "-x / 2"}})
    shield = Shield(sa.verify(formulation).certificate, fallback="home")
    assert shield.start([1.5]).filter([1.0]).tolist() == [-0.75]
    with pytest.raises(OutsideRegion, match="no value"):
        shield.start([np.nan]).filter([1.0])


def test_a_held_input_is_safe_between_samples():
    # A ball thrown up at speed 1 comes back within the period, and peaks at 1 / (2 |u|) on the way.
    formulation = sa.Formulation(
        state={"x": [-0.5, 0.5], "v": [-2, 2]},
        input={"u": [-8, 8]},
        flow={"x": "v", "v": "u"},
        timing={"period": 0.25},
        task={
            "lyapunov": "x**2 + x * v / 4 + v**2 / 8",
            "level": 0.1,
            "safe": "abs(x) <= 0.5",
            "start": {"x": 0, "v": 0},
        },
        actions={"brake": {"u": "-4 * x - 3 * v"}},
    )
    shield = Shield(sa.verify(formulation).certificate)
    state = np.zeros(2)
    episode = shield.start(state)
    for push in np.repeat([8.0, -8.0, 1.0], 10):
        (u,) = episode.filter([push])
        path = solve_ivp(lambda t, y, u=u: [y[1], u], (0, 0.25), state, rtol=1e-12, atol=1e-12, max_step=0.01).y
        state = path[:, -1]
        episode.observe(state)
        assert np.abs(path[0]).max() <= 0.5
        assert state[0] ** 2 + state[0] * state[1] / 4 + state[1] ** 2 / 8 <= 0.1


def test_the_arm_has_no_cells_and_still_filters_torques():
    formulation = sa.load("arm-descending")
    shield = Shield(sa.verify(formulation).certificate)
    env = ShieldWrapper(FormulationEnv(formulation, continuous=True), shield, check=False)
    state, _ = env.reset(seed=0, options={"state": [-1, 0.5, -0.5, 0, 0, 0]})
    k, rng, passed = np.sqrt(2.01), np.random.default_rng(0), 0

    def lyapunov(x):
        return (k * x[:3] ** 2 + 2 * x[:3] * x[3:] + k * x[3:] ** 2).sum()

    for _ in range(300):
        before, (state, _, _, _, info) = state, env.step(rng.normal([0, 29.4, 9.8], 10))
        assert lyapunov(state) < lyapunov(before)
        assert env.episode.status is Status.CERTIFIED
        passed += not info["intervened"]
    assert 50 < passed < 300


def test_held_inputs_share_one_coin_for_the_time_of_an_action():
    task = {"lyapunov": "x", "goal": "x <= -1", "level": 2, "start": {"x": 1.9}}
    actions = {"left": {"u": -0.01}, "stay": {"u": 0}}
    shield = Shield(sa.verify(line(task, actions=actions, timing={"duration": 4})).certificate, probability=0.5)
    x, episode, forced = 1.9, shield.start([1.9], rng=0), []
    for _ in range(160):
        x += episode.filter([0.0])[0]
        forced.append(episode.intervened)
        episode.observe([x])
    blocks = np.reshape(forced, (-1, 4))
    assert (blocks == blocks[:, :1]).all()
    assert 0.3 < blocks.mean() < 0.7


def test_an_action_that_starts_among_held_inputs_must_descend():
    task = {"lyapunov": "x", "goal": "x <= -1", "level": 2, "start": {"x": 1.9}}
    actions = {"left": {"u": -0.01}, "stay": {"u": 0}}
    shield = Shield(sa.verify(line(task, actions=actions, timing={"duration": 4})).certificate, probability=1e-9)
    episode = shield.start([1.9], rng=0)
    assert episode.allowed().all()
    assert episode.filter([0.0]).tolist() == [0]
    episode.observe([1.9])
    assert episode.filter("stay") == 0
    episode.observe([1.86])
    assert episode.filter([0.0])[0] < 0


def test_after_a_violation_the_fallback_rules_in_the_goal_too():
    episode = Shield(sa.verify(line({"lyapunov": "x", "goal": "x <= 0"})).certificate, fallback="left").start([1])
    episode.filter("left")
    with pytest.warns(RuntimeWarning):
        episode.observe([-1])
    assert episode.filter([0.5]).tolist() == [-0.25]


def test_with_no_shield_a_flow_takes_any_input_within_the_limits():
    assert Shield.unrestricted(sa.load(CASES / "pendulum-mea.toml")).start([1, 0]).filter([0.1]).tolist() == [0.1]


def test_a_law_that_only_a_double_holds_is_not_rounded_for_a_float32_proposal():
    tables = {"state": {"x": [0.0999999999, 0.1000000001]}, "input": {"u": [-1, 1]}, "step": {"x": "u"}, "task": {}}
    shield = sa.Shield(sa.verify(sa.Formulation(**tables, actions={"hold": {"u": 0.1}})).certificate)
    assert shield.start([0.1]).filter(np.float32([0.5])).tolist() == [0.1]


def test_a_double_that_float32_would_round_past_its_limit_is_moved_inside():
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-0.1, 0.1]}, "step": {"x": "u"}, "task": {}}
    shield = sa.Shield(sa.verify(sa.Formulation(**tables, actions={"rest": {"u": 0}}), jobs=1).certificate)
    assert shield.start([0]).filter([0.1 - 1e-12]).tolist() == [0.1 - 1e-12]
    assert 0.0999999 < float(np.float32(shield.start([0], single=True).filter([0.1 - 1e-12])[0])) < 0.1


@pytest.mark.parametrize(
    ("step", "executed"), [("n + u", -2), ("n + 2 * u", -2), ("n + floor(u)", -1.5), ("n + u / 2", -4)]
)
def test_held_inputs_leave_an_integer_state_whole(step, executed):
    tables = {"state": {"n": {"range": [-9, 10], "integer": True}}, "input": {"u": [-4, 4]}, "step": {"n": step}}
    formulation = sa.Formulation(**tables, task={"lyapunov": "n", "goal": "n <= 0"}, actions={"down": {"u": -4}})
    assert Shield(sa.verify(formulation).certificate, free_steps=1).start([5]).filter([-1.5]).tolist() == [executed]


def feedback(law, **task):
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-500, 500]}, "flow": {"x": "u"}, "actions": {"home": {"u": law}}}
    return Shield(sa.verify(sa.Formulation(**tables, task={"safe": "abs(x) <= 1"} | task)).certificate)


def test_a_law_proved_as_continuous_feedback_is_held_only_where_that_is_safe():
    gentle, harsh = (feedback(law).start([0.9]) for law in ("-x", "-500 * x"))
    assert gentle.filter("home") == harsh.filter("home") == 0
    assert gentle.inputs.tolist() == [-0.9]
    with pytest.raises(sa.ModelError, match="period"):
        harsh.inputs  # noqa: B018


def test_a_held_law_that_would_step_over_the_goal_for_ever_is_refused():
    x, episode = (
        0.5,
        feedback("-100 * sign(x)", lyapunov="abs(x)", goal="abs(x) <= 0.1", start={"x": 0.5}, level=0.6).start([0.5]),
    )
    with pytest.raises(sa.ModelError, match="period"):
        for _ in range(100):
            episode.filter("home")
            x += 0.01 * episode.inputs[0]
            episode.observe([x], samples=1)
    with pytest.raises(sa.ModelError, match="period"):
        feedback("-500 * sign(x)", lyapunov="abs(x)", goal="abs(x) <= 0.1").start([0.11]).filter([500.0])


@pytest.mark.parametrize("model", [{"step": {"x": "x + u"}}, {"flow": {"x": "u"}, "timing": {"period": 0.5}}])
def test_nothing_is_compiled_after_the_start(model, monkeypatch):
    formulation = line({"lyapunov": "x**2", "level": 1, "start": {"x": 0}}, **{"step": None} | model)
    episode = Shield(sa.verify(formulation).certificate).start([0.5])
    monkeypatch.setattr(Code, "finish", lambda code: pytest.fail("a function was assembled"))
    monkeypatch.setattr(Dispatcher, "compile", lambda *_: pytest.fail("a kernel was compiled"))
    for proposal in (np.array([1.0]), np.float32([-1]), "left"):
        episode.filter(proposal)
        episode.observe(episode.state + episode.inputs * float(formulation.core.period))
