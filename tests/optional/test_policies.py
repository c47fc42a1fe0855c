"""A model of Stable-Baselines3, or its saved files, closes the loop that `predict` does."""

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safeagent as sa


def assert_same_run(closed, name, act):
    env = gymnasium.make(name)
    observation, _ = env.reset(seed=1)
    states = [np.array(env.unwrapped.state, float)]
    for _ in range(6):
        observation, *_ = env.step(act(observation))
        states.append(np.array(env.unwrapped.state, float))
    assert sa.simulate(closed, "policy", states[0], repeat=6).rows == pytest.approx(np.array(states), abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        (PPO, "CartPole-v1"),
        (A2C, "Pendulum-v1"),
        (DQN, "MountainCar-v0"),
        (SAC, "Pendulum-v1"),
        (TD3, "MountainCarContinuous-v0"),
        (DDPG, "Pendulum-v1"),
    ],
)
def test_a_saved_model_is_the_model(algorithm, name, tmp_path):
    model = algorithm("MlpPolicy", name, policy_kwargs={"net_arch": [8]}, seed=0)
    model.save(tmp_path / "agent")
    closed = sa.close_loop(tmp_path / "agent.zip", name, goal=None)
    assert closed.fingerprint == sa.close_loop(model, name, goal=None).fingerprint
    assert_same_run(closed, name, lambda seen: model.predict(seen, deterministic=True)[0])


def test_saved_statistics_are_needed_and_applied(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, policy_kwargs={"net_arch": [8]}, seed=0).learn(64)
    model.save(tmp_path / "agent.zip")
    env.save(tmp_path / "statistics.pkl")
    with pytest.raises(sa.ModelError, match="VecNormalize"):
        sa.close_loop(tmp_path / "agent.zip", "Pendulum-v1")
    closed = sa.close_loop(tmp_path / "agent.zip", "Pendulum-v1", goal=None, normalize=tmp_path / "statistics.pkl")
    assert_same_run(closed, "Pendulum-v1", lambda seen: model.predict(env.normalize_obs(seen), deterministic=True)[0])


def test_a_model_that_was_trained_behind_a_wrapper_is_refused_until_that_is_written_out():
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1.0, 1.0)
    rescaled = SAC("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [8]}, seed=0)
    with pytest.raises(sa.ModelError, match="action space"):
        sa.close_loop(rescaled, "Pendulum-v1")
    closed = sa.close_loop(rescaled, "Pendulum-v1", goal=None, action="2 * output")
    assert_same_run(closed, "Pendulum-v1", lambda seen: 2 * rescaled.predict(seen, deterministic=True)[0])
    normalized = PPO("MlpPolicy", gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")))
    with pytest.raises(sa.ModelError, match="observation space"):
        sa.close_loop(normalized, "CartPole-v1")


def test_a_learner_with_a_replay_buffer_is_refused_until_it_is_said_whether_it_normalized(tmp_path):
    env = VecNormalize(make_vec_env("MountainCar-v0", seed=0))
    DQN("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [8]}, seed=0).learn(20).save(tmp_path / "agent")
    with pytest.raises(sa.ModelError, match="VecNormalize"):
        sa.close_loop(tmp_path / "agent.zip", "MountainCar-v0")
    assert sa.close_loop(tmp_path / "agent.zip", "MountainCar-v0", normalize=False).actions == ("policy",)
