"""The shield spends the risk and no more, and its monitor tests the noise."""

import pickle
from dataclasses import replace
from fractions import Fraction

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent.gym import ShieldWrapper, VectorShieldWrapper
from safeagent.shield import OutsideRegion, Shield, Violation
from safeagent.testing import assert_within_risk, simulate_risk
from tests.risk.problems import chain, homing, leaky, ledge, proved, ruin

LEFT, STAY, RIGHT = range(3)


def outward(states, steps):
    return np.where(states[:, 0] < 0, LEFT, RIGHT)


def gambling(shield, count, rng):
    """An agent that takes the allowed action that leads furthest out. Returns the share of episodes that fail."""
    x, rows = np.zeros((count, 1)), np.arange(count)
    run = shield.start_many(x)
    for _ in range(15):
        proposals = np.where(run.allowed(), abs(x + 0.25 * np.arange(-1, 2)), -1).argmax(1)
        executed, changed = run.filter(proposals, rows)
        assert not changed.any()
        x[rows, 0] += 0.25 * (executed[rows] - 1) + rng.normal(0, 0.15, len(rows))
        run.observe(x, rows, 1)
        rows = rows[abs(x[rows, 0]) <= 1]
    assert (run.spare >= 0).all()
    return 1 - len(rows) / count


def test_a_hostile_agent_gets_to_use_the_risk_and_no_more():
    assert 0.035 < gambling(Shield(proved(ledge).certificate), 20_000, np.random.default_rng(0)) < 0.05 + 0.003


@pytest.mark.parametrize("tables", [{}, {"sensor": {"x": 0.05}}, {"timing": {"duration": 2}}])
def test_simulation_stays_within_the_risk_with_no_alarm(tables):
    trials = assert_within_risk(sa.verify(ledge(**tables), jobs=1), outward, episodes=4000)
    assert trials.interventions > 0 < trials.failures
    assert trials.alarms == trials.unfinished == 0


def test_the_testing_kit_sees_a_shield_that_overspends():
    shield = Shield(proved(ledge).certificate)
    shield.risk = 0.5
    with pytest.raises(AssertionError, match="episodes failed"):
        assert_within_risk(shield, outward, episodes=1000)
    with pytest.raises(sa.ModelError, match="all of them fail"):
        assert_within_risk(shield, outward, episodes=4)
    with pytest.raises(sa.ModelError, match="raise max_steps"):
        assert_within_risk(shield, outward, episodes=1000, max_steps=1)


def test_with_no_time_limit_every_episode_ends():
    trials = simulate_risk(proved(ruin), episodes=2000)
    assert trials.unfinished == trials.alarms == 0
    assert 19 < trials.mean_steps < proved(ruin).expected_steps


def test_an_episode_pays_for_each_action_and_ends_with_the_promise():
    episode = pickle.loads(pickle.dumps(Shield(proved(ledge).certificate))).start([0.0])
    assert episode.spare == pytest.approx(0.05 - proved(ledge).risk, rel=1e-3)
    while not episode.done:
        allowed, spare = episode.allowed(), episode.spare
        action = episode.filter("right")
        assert allowed[action]
        assert episode.intervened != allowed[RIGHT]
        assert 0 <= episode.spare <= spare
        episode.observe(episode.state + 0.25 * episode.inputs)
    assert (episode.step, episode.failed, episode.violated) == (15, False, False)
    assert episode.record.interventions > 0


def test_a_failure_ends_the_promise_and_is_no_violation():
    episode = Shield(proved(ledge).certificate).start([0.5])
    episode.filter(STAY)
    episode.observe([1.01])
    assert (episode.failed, episode.violated, episode.done) == (True, False, False)
    with pytest.raises(OutsideRegion, match="has failed"):
        episode.filter(STAY)


@pytest.mark.parametrize("tables", [{}, {"sensor": {"x": 0.01}}])
def test_to_end_a_sample_above_a_stated_level_is_a_failure(tables):
    verdict = sa.verify(leaky("0.9", within=5, task={"lyapunov": "x**2", "level": 0.16}, **tables), jobs=1)
    assert Shield(verdict.certificate).certified([[0.3], [0.42]]).tolist() == [True, False]
    trials = assert_within_risk(verdict, episodes=2000)
    assert 0.85 * verdict.risk < trials.failures / 2000 < 1.1 * verdict.risk


def test_a_row_that_is_listed_twice_takes_one_step():
    shield, x = Shield(proved(ledge).certificate), np.full((2, 1), 0.4)
    run = shield.start_many(x)
    run.filter(np.full(2, RIGHT), np.array([0, 1, 1]))
    run.observe(x, np.array([0, 1, 1]), 1)
    assert run.steps.tolist() == [1, 1]
    assert run.spent[0] == run.spent[1] > 0
    with pytest.raises(IndexError):
        run.filter(np.full(2, RIGHT), np.array([2]))


def test_a_state_beside_the_edge_of_a_cell_is_priced_as_its_own_cell():
    proof, shield = proved(ledge).certificate.tasks[0], Shield(proved(ledge).certificate)
    (cells,) = proof.cells
    edges = -1 + 2 * np.arange(1, cells, 7) / cells
    x = np.concatenate([edges + shift for shift in (-1e-9, -2e-16, 0, 2e-16, 1e-9)])
    middles = np.array([-1 + (2 * ((Fraction(value) + 1) * cells // 2) + 1) / cells for value in x])
    assert np.array_equal(*(shield.prices.of(each[:, None], np.zeros(len(x), int)) for each in (x, middles)))


def test_what_the_proof_does_not_cover_is_refused():
    certificate = proved(ledge).certificate
    shield = Shield(certificate)
    assert shield.certified([[0.0], [0.999], [2.0], [np.nan]]).tolist() == [True, False, False, False]
    with pytest.raises(OutsideRegion, match="not proved"):
        shield.start([0.999])
    assert Shield(certificate, fallback="left").start([0.999]).filter(RIGHT) == LEFT
    for attempt, words in [
        (lambda: Shield(certificate, free_steps=3), "free_steps"),
        (lambda: Shield(certificate, false_alarms=0), "false_alarms"),
        (lambda: Shield(certificate, false_alarms=0.05), "counts toward the risk"),
        (lambda: shield.start([0.0]).filter([0.5]), "not inputs"),
        (lambda: shield.start([0.0]).observe([0.0]), "Call `filter` first"),
        (lambda: shield.start(np.zeros(1, np.float32)), "float32"),
        (lambda: shield.start([np.float32(0.1)]), "float32"),
        (lambda: shield.start({"x": np.float16(0.1)}), "float16"),
    ]:
        with pytest.raises(sa.ModelError, match=words):
            attempt()


def test_a_false_alarm_that_would_end_the_episode_is_paid_from_the_risk():
    certificate = proved(ledge).certificate
    going_on = Shield(certificate, false_alarms=0.02, on_violation="continue").start([0.0]).spare
    assert Shield(certificate, false_alarms=0.02).start([0.0]).spare == pytest.approx(going_on - 0.02)
    strict = sa.verify(leaky("1e-9", 0.05), jobs=1)
    assert 0 < Shield(strict.certificate).false_alarms < 1e-9 - strict.risk


def test_a_task_that_asks_for_just_the_risk_that_was_proved_keeps_its_monitor():
    assert Shield(sa.verify(homing(proved(homing).risk), jobs=1).certificate).false_alarms > 1e-9


def test_episodes_side_by_side_pay_once_for_each_action():
    x, rows, stay = np.zeros((2, 1)), np.arange(2), np.full(2, STAY)
    run = Shield(proved(ledge).certificate).start_many(x)
    run.filter(stay, rows[:1])
    for attempt, words in [
        (lambda: run.filter(stay, rows), "twice in a row"),
        (lambda: run.observe(x, rows, 1), "Call `filter` first"),
        (lambda: run.observe(x, rows[:1], 0), "at least 1"),
    ]:
        with pytest.raises(sa.ModelError, match=words):
            attempt()
    assert run.steps.tolist() == [1, 0]


def test_a_state_past_a_limit_at_which_it_saturates_is_not_the_model():
    railing = ledge(state={"x": {"range": [-1, 1], "saturate": True}}, task={"safe": "x > -0.9"})
    shield = Shield(sa.verify(railing, jobs=1).certificate)
    assert shield.certified([[1.0], [1.2]]).tolist() == [True, False]
    episode = shield.start([1.0])
    episode.filter(RIGHT)
    with pytest.raises(Violation):
        episode.observe([1.2])


def test_only_a_measurement_that_fits_a_start_gets_the_risk_of_one():
    shield = Shield(sa.verify(ledge("1e-6", sensor={"x": 0.3}, task={"within": 1}), jobs=1).certificate)
    assert shield.certified([[0.3], [0.30001]]).tolist() == [True, False]


def test_an_episode_fails_where_the_proof_of_its_expected_steps_ends():
    """Beyond 25 the state is safe, and stuck for ever."""
    trap = homing("0.05", safe="x >= -20").replace(
        noise={"z": {"finite": [0, 30], "weights": [999, 1]}}, step={"x": "x / 2 + z if x < 25 else x"}
    )
    verdict = sa.verify(trap, jobs=1)
    trials = assert_within_risk(verdict, episodes=5000, max_steps=20)
    assert trials.unfinished == 0 < trials.failures
    assert "counts as a failure too" in str(verdict)


def test_a_certificate_cannot_make_the_monitor_cry_wolf():
    certificate = proved(homing).certificate
    narrow = replace(certificate, tasks=(replace(certificate.tasks[0], reach=Fraction(1, 10)),))
    assert simulate_risk(Shield(narrow, on_violation="continue"), episodes=200).alarms == 0
    with pytest.raises(sa.InvalidCertificate, match="substeps"):
        Shield(replace(certificate, tasks=(replace(certificate.tasks[0], substeps=0),)))


@pytest.mark.parametrize(
    ("law", "kick", "calm"),
    [
        ("0.1", "u > 0.1", lambda u: u <= Fraction(1, 10)),
        ("0.3", "3 - floor(10 * u)", lambda u: u >= Fraction(3, 10)),
        ("0.1", "(sqrt(x - 0.5) if u > 0 else 1) if x > 0.6 else 0", lambda u: u == 0.1),
        ("0.1", "1 - (u == 0.1)", None),  # No double will do.
    ],
)
def test_an_input_is_on_the_side_of_a_jump_in_the_plant_that_was_proved(law, kick, calm):
    tables = {"input": {"u": [-1, 1]}, "step": {"x": f"z + 2 * ({kick})"}, "actions": {"only": {"u": law}}}
    verdict = sa.verify(leaky("0.01", within=1, **tables), jobs=1)
    episode = Shield(verdict.certificate).start([0.0])
    episode.filter(0)
    if calm is None:
        with pytest.raises(OutsideRegion, match="jump"):
            _ = episode.inputs
    else:
        assert calm(Fraction(episode.inputs[0]))
        assert episode.inputs[0] == pytest.approx(float(law), rel=1e-15)


def test_laws_and_offers_are_exact_at_a_jump():
    """In doubles, 100 * 29 * (1 / 100) may be below 29."""
    formulation = sa.Formulation(
        state={"n": {"range": [28, 30], "integer": True}, "m": {"range": [99, 100], "integer": True}},
        input={"u": [0, 100]},
        noise={"z": {"finite": [0, 1]}},
        step={"n": "n", "m": "m - z * (m > 99)"},
        actions={"share": {"u": "100 * n // m"}, "tie": {"u": 0, "when": "100 * n / m >= 29"}},
        task={"start": {"n": 29, "m": 100}, "within": 3, "risk": "1e-3"},
    )
    episode = Shield(sa.verify(formulation).certificate).start([29, 100])
    assert episode.allowed().all()
    episode.filter("share")
    assert episode.inputs.tolist() == [29]


def long_run(tables):
    return leaky("0.9", 0.05, 200, **tables)


@pytest.mark.parametrize("step", ["0.8 * x + z", "0.8 * x + max(z, -9)"])
@pytest.mark.parametrize(("mean", "deviation", "alarms"), [(0, 0.05, False), (0, 0.1, True), (0.05, 0.05, True)])
def test_the_monitor_tells_the_stated_noise_from_another(step, mean, deviation, alarms):
    certificate = sa.verify(long_run({"step": {"x": step}}), jobs=1).certificate
    rng, x, rows = np.random.default_rng(1), np.zeros((100, 1)), np.arange(100)
    run = Shield(certificate, false_alarms=0.01, fallback=0).start_many(x)
    with pytest.warns(RuntimeWarning, match="not the model") if alarms else np.errstate():
        for _ in range(150):
            run.filter(np.zeros(100, int), rows)
            x = 0.8 * x + rng.normal(mean, deviation, x.shape)
            run.observe(x, rows, 1)
    assert run.violated.mean() >= 0.95 if alarms else not run.violated.any()


@pytest.mark.parametrize(("make", "start", "after"), [(ruin, [10], [12]), (chain, [0] * 6, [0.01, 0, 0, 0, 0, 0])])
def test_a_move_that_no_draw_explains_is_a_violation(make, start, after):
    episode = Shield(proved(make).certificate).start(start)
    episode.filter(0)
    with pytest.raises(Violation, match="not one that the model can reach"):
        episode.observe(after)


class Ledge(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, dtype=np.float64):
        self.observation_space = gymnasium.spaces.Box(-9, 9, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = 0.0, 0
        return np.zeros(1, self.observation_space.dtype), {}

    def step(self, action):
        self.x, self.steps = self.x + 0.25 * (int(action) - 1) + self.np_random.normal(0, 0.15), self.steps + 1
        return np.array([self.x], self.observation_space.dtype), self.x, abs(self.x) > 1, self.steps == 15, {}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_wrapper_keeps_an_agent_on_the_ledge(dtype):
    env, falls = ShieldWrapper(Ledge(dtype), Shield(proved(ledge).certificate)), 0
    for seed in range(30):
        env.reset(seed=seed)
        fell = over = False
        while not (fell or over):
            _, _, fell, over, _ = env.step(RIGHT)
        falls += fell
    assert falls <= 5 < env.record.interventions
    assert env.record.violations == 0


def test_the_vector_wrapper_does_too():
    env = VectorShieldWrapper(gymnasium.vector.SyncVectorEnv([Ledge] * 8), Shield(proved(ledge).certificate))
    env.reset(seed=0)
    falls = sum(env.step(np.full(8, RIGHT))[2].sum() for _ in range(160))
    assert falls <= 0.12 * env.record.episodes
    assert env.record.violations == 0
