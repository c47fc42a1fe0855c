"""Hostile agents, with extreme and switching disturbances, on plants that are simulated by hand."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

import safeagent as sa
from safeagent.certificate.tube import LedToTable
from safeagent.gym import FormulationEnv, ShieldWrapper, VectorShieldWrapper, make, make_vec
from safeagent.gym.stock import certificate_for
from safeagent.prove import schedule
from safeagent.shield import OutsideRegion, Status, Violation
from safeagent.testing import shield_machine
from tests.recovery.models import (
    DOCK,
    SLED,
    TROLLEY,
    discs,
    dock,
    formulation,
    proved,
    replayed,
    returning,
    sled,
    trolley,
)
from tests.tube.test_invariance import edge


def roll(x, v, u, slip):
    w = 0.8 * v + 0.2 * u + slip
    return x + 0.1 * w, w


def extreme(rng, size, count=None):
    return size * rng.choice([-1.0, 1.0], count)


@pytest.mark.parametrize("single", [False, True])
def test_a_hostile_agent_reaches_the_walls_and_never_passes_them(single):
    shield, rng, kind = sa.Shield(trolley(), recovery=60), np.random.default_rng(0), np.float32 if single else float
    x, v, seen, planner = 0.0, 0.0, [], shield.recoverer.recovery.planner
    episode = shield.start(np.array([x, v], kind))
    for step in range(400):
        side, work = 1 if step // 100 % 2 else -1, episode.work
        inputs = episode.filter(np.array([side], kind))
        assert episode.work - work <= planner.allowance + 1
        assert abs(inputs[0]) <= 1 and episode.intervened == (inputs[0] != side)
        x, v = roll(x, v, float(inputs[0]), side * 0.002 if step % 50 < 40 else extreme(rng, 0.002))
        episode.observe(np.array([x, v], kind))
        seen.append(x)
    assert 0.99 < max(seen) <= 1 and -1 <= min(seen) < -0.99


def test_the_kept_plan_leads_back_to_the_certificate():
    x, v = 0.8, 0.5
    assert not sa.Shield(trolley()).certified([x, v])
    episode = sa.Shield(trolley(), recovery=60).start([x, v])
    for _ in range(len(episode.plan)):
        inputs = episode.filter([np.nan])
        assert episode.action == 0 and inputs[0] == pytest.approx(np.clip(-10 * x - 4 * v, -1, 1))
        x, v = roll(x, v, inputs[0], 0.002)
        episode.observe([x, v])
    assert not episode.plan and (x / 0.03) ** 2 + (v / 0.15) ** 2 <= 1


def test_a_state_is_recoverable_only_if_a_plan_is_safe_and_short_enough():
    shield = sa.Shield(trolley(), recovery=60)
    assert shield.certified([[0.9, 0.5], [0.99, 0.5], [1.01, 0], [np.nan, 0], [0, 0]]).tolist() == [1, 0, 0, 0, 1]
    assert not sa.Shield(trolley(), recovery=5).certified([0.9, 0.5])
    assert shield.allowed([0.9, 0.5]).tolist() == [True]
    with pytest.raises(OutsideRegion, match="no plan of at most 60 samples"):
        shield.start([0.99, 0.5])
    with pytest.raises(OutsideRegion, match="unsafe"):
        shield.start([1.01, 0])


def test_refused_inputs_move_no_further_than_they_must():
    episode = sa.Shield(trolley(), recovery=60).start([0.99, 0])
    most = (0.01 / 0.1 - 0.002) / 0.2
    assert 0.97 * most < episode.filter([1.0])[0] <= most


@pytest.mark.parametrize("gain", [0.9, 1.1])
def test_a_returning_proof_is_a_shield_by_default(gain):
    """The gain is unknown, the command arrives a sample late, and the sensors lie toward the middle."""
    shield, rng = sa.Shield(sled()), np.random.default_rng(1)
    x, v, queued, furthest = 0.0, 0.0, 0.0, 0.0
    episode = shield.start([x, v, queued])
    for step in range(200):
        side = 1 if step // 50 % 2 else -1
        (u,) = episode.filter([2.0 * side])
        for _ in range(10):
            a = gain * queued + (0.02 * side if step % 3 else extreme(rng, 0.02))
            x, v = x + 0.01 * v + 0.00005 * a, v + 0.01 * a
            furthest = max(furthest, abs(x))
        lie = -0.002 * side if step % 7 else extreme(rng, 0.002)
        episode.observe([x + lie, v + lie, queued := u])
    assert 0.9 < furthest <= 1 and not shield.record.violations


def test_a_start_is_accepted_even_if_no_plan_is_short_enough():
    certificate = returning(SLED, task={"start": {"x": [0.7, 0.8], "v": 0}})
    shield = sa.Shield(certificate, recovery=1)
    assert shield.certified([[0.75, 0, 0], [0.85, 0, 0]]).tolist() == [True, False]
    episode = shield.start([0.75, 0, 0])
    assert episode.filter([2.0]).tolist() == [-1.5]


def test_a_start_that_a_table_misses_is_led_into_it(monkeypatch):
    monkeypatch.setattr(schedule, "FIRST_TURN_OF_A_TABLE", schedule.SECOND / 20)
    certificate, rng = sa.synthesize(edge(), jobs=1).certificate, np.random.default_rng(4)
    assert isinstance(certificate.tasks[0], LedToTable)
    for shield in (sa.Shield(certificate), sa.Shield(certificate, recovery=1)):
        x, episode = 0.85, shield.start([0.9 - 1e-9])
        for _ in range(60):
            x = 1.5 * x + (0.45, -0.45)[episode.filter("up")]
            episode.observe([x + extreme(rng, 0.05 - 1e-9)])
            assert abs(x) <= 1
        assert shield.record.interventions < 60
    episode = sa.Shield(certificate, recovery=1, tolerance=1).start([0.0])
    assert episode.filter([0.1]) == 0.1
    with pytest.raises(Violation):  # The tolerance excuses this, but the proof's first action is only for its starts.
        episode.observe([0.99])
    down = [{"state": [0.9 - 0.1 * 1.5**step], "action": 1} for step in range(9)]
    assert replayed(certificate, *down[:3]).decisions == 3
    with pytest.raises(sa.InvalidCertificate, match="not the certificate's"):  # Nor may a log keep to it.
        replayed(certificate, *down)


@pytest.mark.parametrize("count", [None, 2])
def test_both_wrappers_take_the_parameters_of_each_reset(count):
    shield, rng = sa.Shield(discs(), recovery=40), np.random.default_rng(5)

    def plant():
        return FormulationEnv(shield.formulation, continuous=True)

    if count:
        env = VectorShieldWrapper(gymnasium.vector.SyncVectorEnv([plant] * count), shield)
    else:
        env = ShieldWrapper(plant(), shield)
    for seed in range(2):
        seen, _ = env.reset(seed=seed)
        for _ in range(60):
            seen, *_ = env.step(np.clip(9 * (seen[..., 4:6] - seen[..., :2]) + rng.normal(size=2), -1, 1))
            assert (np.linalg.norm(seen[..., 4:6] - seen[..., :2], axis=-1) >= 0.3).all()
        assert (np.linalg.norm(seen[..., 4:6] - seen[..., :2], axis=-1) < 0.4).any()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_returning_proof_covers_an_environment_in_float32():
    certificate = returning(
        TROLLEY, parameter={"wall": [0.9, 1]}, task={"safe": "abs(x) <= wall", "lyapunov": None, "level": None}
    )
    plant = gymnasium.wrappers.DtypeObservation(FormulationEnv(certificate.formulation, continuous=True), np.float32)
    plant.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    env = ShieldWrapper(plant, sa.Shield(certificate))
    env.reset(seed=0)
    for _ in range(60):
        (x, _, wall), _, failed, _, info = env.step(np.ones(1, np.float32))
        assert not failed and info["executed_action"].dtype == np.float32
    assert wall - 0.01 < x <= wall


def test_the_setpoint_moves_with_the_robot_which_slides_round_a_disc():
    shield, rng, obstacles = sa.Shield(discs(), recovery=40), np.random.default_rng(2), np.array([[0, 0.05], [1, 1]])
    p, v, goal = np.array([-1.0, 0]), np.zeros(2), np.array([1.0, 0])
    episode = shield.start([*p, *v], parameters={"discs": obstacles})
    for _ in range(60):
        v = 0.8 * v + 0.2 * episode.filter(np.clip(3 * (goal - p) - v, -1, 1)) + extreme(rng, 0.002, 2)
        p = p + 0.1 * v
        episode.observe([*p, *v])
        assert np.hypot(*(obstacles - p).T).min() >= 0.3
        assert np.hypot(*(obstacles - episode.parameters[-2:]).T).min() >= 0.36
    assert np.hypot(*(goal - p)) < 0.05 and shield.record.interventions


def test_recoverable_depends_on_the_parameters():
    shield, state = sa.Shield(discs(), recovery=40), [-0.32, 0, 0.9, 0]
    assert shield.certified(state, {"discs": [[1, 0], [1, 1]]})
    assert not shield.certified(state, {"discs": [[0, 0], [1, 1]]})
    assert not shield.certified(state, {"discs": [[1.6, 0], [1, 1]]})
    assert shield.certified([1.95, 0, 0, 0], {"discs": [[1, 0], [1, 1]]})  # The guess is out of range.


def test_a_guessed_setpoint_gets_no_benefit_of_the_doubt():
    """The wall is at 1.05, and seen at 1.25. The guess 0.9 is then no setpoint that was proved for."""
    level = "(x - r)**2"
    certificate = proved({
        "state": {"x": [-2, 2]}, "input": {"u": [-1, 1]}, "parameter": {"wall": [0, 1.5]}, "sensor": {"wall": 0.2},
        "setpoint": {"r": {"range": [-1, 1.2], "guess": "x", "when": "r <= wall - 0.3"}}, "step": {"x": "x + u"},
        "task": {"safe": "x <= wall", "lyapunov": level, "level": 0.0625, "start": f"{level} <= 0.0625"},
        "actions": {"hold": {"u": "(r - x) / 2"}, "up": {"u": 0.2}},
    })  # fmt: skip
    episode = sa.Shield(certificate, recovery=9).start([0.9], parameters={"wall": 1.25})
    assert episode.allowed().tolist() == [True, False] and episode.parameters[1] <= 0.75


def run_to_dock(shield, x, proposal, seed=0):
    """The actions taken, the furthest state, and the episode's bound."""
    episode, rng, furthest = shield.start([x], rng=seed), np.random.default_rng(seed), x
    while not episode.done:
        for _ in range(shield.formulation.core.samples if isinstance(proposal, str) else 1):
            episode.filter(proposal)
            x += episode.inputs[0] + (0.1 if seed % 2 == 0 else extreme(rng, 0.1))
            episode.observe([x], 1)
            furthest = max(furthest, x)
            if episode.done:
                break
        assert episode.step < 500 and x <= 10
    assert x <= 0.5 + 1e-9
    return episode.step, furthest, episode.step_bound


@pytest.mark.parametrize("proposal", ["away", "wait", [1.0]])
@pytest.mark.parametrize(
    "freedom", [{}, {"free_steps": 12}, {"budget": 6}, {"deadline": 40}, {"free_steps": 30, "deadline": 35}]
)
def test_the_step_bound_holds_with_plans(freedom, proposal):
    shield = sa.Shield(dock(), recovery=12, **freedom)
    for seed, start in enumerate([3.0, 3.0, 6.0, 6.0]):
        steps, furthest, bound = run_to_dock(shield, start, proposal, seed)
        assert steps <= bound <= freedom.get("deadline", bound)
        assert start > 3 or (bound <= shield.step_bound and (furthest > 4) >= (bool(freedom) and proposal != "wait"))
        assert freedom or furthest == start


@pytest.mark.parametrize("proposal", ["away", [1.0]])
def test_a_deadline_holds_with_a_table_and_with_actions_of_two_samples(proposal):
    task = formulation(DOCK, timing={"duration": 2}, task={"safe": "x <= 9"}).replace(
        task={"lyapunov": None, "level": None}
    )
    shield = sa.Shield(sa.synthesize(task, method="table", jobs=1).certificate, recovery=12, deadline=25)
    for seed in range(2):
        steps, furthest, _ = run_to_dock(shield, 3.0, proposal, seed)
        assert steps <= 25 and 7 < furthest <= 9


def test_a_start_too_far_for_the_deadline_is_refused():
    assert sa.Shield(dock(), recovery=12, deadline=25).start([8.0]).step_bound == 25
    with pytest.raises(OutsideRegion):
        sa.Shield(dock(), recovery=12, deadline=12).start([8.0])


def test_forced_descent_lowers_the_rank_of_a_plan():
    assert sa.Shield(dock(), recovery=12, probability=0.5).allowed([6.0]).tolist() == [True, False, False]
    assert sa.Shield(dock(), recovery=12, free_steps=1).allowed([6.0]).tolist() == [True, True, True]
    assert sa.Shield(dock(), recovery=12, free_steps=1).allowed([6.0], step=1).tolist() == [True, False, False]
    runs = [run_to_dock(sa.Shield(dock(), recovery=12, probability=0.6), 3.9, "away", seed) for seed in (1, 3, 5, 7)]
    assert max(furthest for _, furthest, _ in runs) > 4


def test_the_goal_is_kept_once_it_is_entered():
    task = {"property": "reaches_and_remains", "goal": "abs(x) <= 1", "lyapunov": "x**2", "level": 16, "hold": 0.81}
    menu = {"back": {"u": "clip(-x, -1, 1)"}}
    shield = sa.Shield(proved(DOCK, state={"x": [-10, 10]}, task=task, actions=menu), recovery=8, free_steps=6)
    x, seen = 3.0, []
    episode = shield.start([x])
    for _ in range(shield.step_bound + 20):
        x += episode.filter([1.0])[0] + 0.1
        episode.observe([x])
        seen.append(x)
    entered = next(step for step, x in enumerate(seen) if abs(x) <= 0.9)
    assert max(seen) > 8 and entered < shield.step_bound and max(np.abs(seen[entered:])) <= 1
    assert episode.status == Status.HOLDING and 0.85 < seen[-1] <= 0.9  # It may go as far as `hold` allows.


def test_a_state_that_is_not_measured_is_carried_as_a_set():
    unseen = {"v": {"range": [-2, 2], "measured": False}}
    task = {"lyapunov": None, "level": None}
    certificate = returning(TROLLEY, state=unseen, actions={"hold": {"u": "clip(-x, -1, 1)"}}, task=task)
    shield, rng = sa.Shield(certificate), np.random.default_rng(3)
    x, v, furthest = 0.0, 0.0, 0.0
    assert shield.states == ("x",)
    episode = shield.start([x])
    for step in range(300):
        side = 1 if step // 75 % 2 else -1
        x, v = roll(x, v, episode.filter([float(side)])[0], side * 0.002 if step % 20 else extreme(rng, 0.002))
        episode.observe([x])
        assert episode.estimate[0, 0] - 1e-12 <= v <= episode.estimate[0, 1] + 1e-12
        furthest = max(furthest, abs(x))
    assert 0.95 < furthest <= 1


@pytest.mark.parametrize(("slip", "samples", "reason"), [(0.0021, 1, "can reach"), (0.0, 2, "more samples")])
def test_the_monitor_watches_a_plan(slip, samples, reason):
    episode = sa.Shield(trolley(), recovery=60).start([0.5, 0])
    after = roll(0.5, 0, episode.filter([0.3])[0], slip)
    with pytest.raises(Violation, match=reason):
        episode.observe(after, samples)
    with pytest.raises(OutsideRegion):
        episode.filter([0.0])


def test_a_fallback_takes_over_after_a_violation_or_outside():
    shield = sa.Shield(dock(), recovery=4, fallback="wait")
    episode = shield.start([9.0])
    assert episode.status == Status.UNCERTIFIED and episode.filter("back") == 1
    episode.observe([5.0])
    assert episode.status == Status.CERTIFIED and episode.filter("back") == 0
    with pytest.warns(RuntimeWarning):
        episode.observe([3.0])
    assert episode.violated and episode.allowed().tolist() == [False, True, False] and episode.step_bound is None
    assert episode.filter([-1.0]).tolist() == [0.0]


def test_a_shield_and_an_episode_pickle_and_serve_threads():
    shield = sa.Shield(trolley(), recovery=60)
    episode = shield.start([0.99, 0])
    twins = [pickle.loads(pickle.dumps(episode)), copy.deepcopy(episode)]
    twins.append(sa.Shield(trolley(), **shield.settings).start([0.99, 0]))
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda twin: twin.filter([1.0]).tolist(), twins))
    assert answers == [episode.filter([1.0]).tolist()] * 3


def cartpole():
    return sa.Shield(certificate_for(sa.load("gym-cartpole")), recovery=200)


def test_a_search_lets_the_cart_use_the_track():
    env, furthest = ShieldWrapper(gymnasium.make("CartPole-v1"), cartpole()), 0.0
    (x, v, theta, omega), _ = env.reset(seed=0)
    for _ in range(300):
        (x, v, theta, omega), _, fell, _, _ = env.step(int(-1 + 0.25 * v + 3 * theta + 0.6 * omega > 0))
        furthest = max(furthest, x)
        assert not fell
    assert furthest > 1.5


@pytest.mark.parametrize("vector", [False, True])
def test_the_testing_kit_accepts_a_wrapper_with_recovery(vector):
    env = make_vec("CartPole-v1", 2, {"recovery": 200}) if vector else make("CartPole-v1", {"recovery": 200})
    machine = shield_machine(env, max_steps=30)
    run_state_machine_as_test(
        machine, settings=settings(machine.TestCase.settings, max_examples=4, stateful_step_count=8)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recovery": 0}, "a whole number"),
        ({"recovery": 2.5}, "a whole number"),
        ({"recovery": True}, "a whole number"),
        ({"recovery": 9, "deadline": 5}, "no goal"),
    ],
)
def test_settings_that_recovery_does_not_cover_are_refused(options, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.Shield(trolley(), **options)


def test_after_a_violation_an_episode_may_go_on_from_a_new_plan():
    episode = sa.Shield(trolley(), recovery=60, on_violation="continue").start([0.5, 0])
    episode.filter([0.3])
    with pytest.warns(RuntimeWarning):
        episode.observe([0.99, 0])
    assert episode.violated and episode.plan and episode.filter([1.0])[0] < 0.5
    with pytest.warns(RuntimeWarning), pytest.raises(OutsideRegion, match="no plan"):
        episode.observe([0.99, 0.5])


def test_continuous_feedback_is_refused():
    task = {"lyapunov": "x**2", "level": 1, "start": {"x": 0}}
    certificate = proved({"state": {"x": [-2, 2]}, "flow": {"x": "-x"}, "task": task})
    with pytest.raises(sa.ModelError, match="period"):
        sa.Shield(certificate, recovery=9)
