"""The stock shields for MuJoCo's two pendulums, on MuJoCo itself. SAFEAGENT_EPISODES=20 runs them for longer."""

import os

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent.gym import make, make_vec, stock

SINGLE, DOUBLE = NAMES = ["InvertedPendulum-v5", "InvertedDoublePendulum-v5"]
EPISODES = int(os.environ.get("SAFEAGENT_EPISODES", 1))

# Each gives a share of the largest force, from the simulator's positions, its speeds and the step.
AGENTS = {
    "constant": lambda q, v, step, rng: 1,
    "random": lambda q, v, step, rng: rng.choice([-1, 1]),
    "topple": lambda q, v, step, rng: -np.sign(q[1] + 0.1 * v[1]),
    "race": lambda q, v, step, rng: np.sign(q[1:].sum() + 0.1 * v[1:].sum() + 0.15 * (-1) ** (step // 40)),
    "whip": lambda q, v, step, rng: (-1) ** (step // (2 + step // 100)),
}


@pytest.mark.parametrize("name", NAMES)
def test_the_shipped_certificate_is_about_this_mujoco_and_covers_the_rounding(name):
    formulation = stock.formulation_for(name)
    shipped = sa.Certificate.load(stock.CERTIFICATES / f"{formulation.name}.cert")
    shipped.require_about(formulation)
    assert make(name).shield.certificate.to_bytes() == shipped.to_bytes()


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("name", NAMES)
def test_no_agent_ends_an_episode_or_meets_the_end_of_the_rail(name, agent):
    env, rng = make(name), np.random.default_rng(0)
    data, force = env.unwrapped.data, env.action_space.high
    for seed in range(EPISODES):
        env.reset(seed=seed)
        for step in range(1000):
            _, _, terminated, truncated, _ = env.step(
                np.float32(force * AGENTS[agent](data.qpos, data.qvel, step, rng))
            )
            assert not terminated and data.nefc == 0 and abs(data.qvel).max() < 10
        assert truncated
    assert env.record.interventions > 100 and not env.record.violations


@pytest.mark.parametrize("name", NAMES)
def test_every_reset_is_recoverable_and_so_is_a_cart_at_rest_on_most_of_the_rail(name):
    env = make(name)
    for seed in range(200 * EPISODES):
        env.reset(seed=seed)
    assert env.shield.certified(np.linspace(-1, 1, 41)[:, None] * np.eye(len(env.shield.states))[0]).mean() >= 0.9


def test_the_tip_that_gymnasium_reads_is_within_the_margin_of_the_true_one():
    plant, rng = gymnasium.make(DOUBLE).unwrapped, np.random.default_rng(0)
    for _ in range(500):
        plant.set_state(rng.uniform(-1, 1, 3) * [0.3, 1.2, 1.3], rng.uniform(-9.9, 9.9, 3))
        plant.step(rng.choice([-1.0, 1.0], 1))
        _, first, second = plant.data.qpos
        assert (
            plant.data.nefc or abs(plant.data.site_xpos[0, 2] - 0.6 * (np.cos(first) + np.cos(first + second))) < 1e-3
        )


@pytest.mark.parametrize("name", NAMES)
def test_a_vector_is_shielded_too(name):
    env = make_vec(name, 3)
    env.reset(seed=0)
    assert not any(env.step(env.action_space.high)[2].any() for _ in range(40))
    assert env.record.interventions > 0 == env.record.violations


def test_another_frame_skip_is_proved_anew_and_another_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    env = make(SINGLE, frame_skip=1)
    env.reset(seed=0)
    assert not any(env.step(env.action_space.high)[2] for _ in range(100))
    assert len(list((tmp_path / "safeagent").iterdir())) == 1
    with pytest.raises(sa.ModelError, match="from_mujoco"):
        make(DOUBLE, xml_file="mine.xml")


def test_a_heavier_pole_trips_the_monitor():
    env = make(SINGLE)
    env.unwrapped.model.body_mass[2] *= 1.05
    env.reset(seed=0)
    with pytest.raises(sa.Violation):
        env.step(env.action_space.high)
