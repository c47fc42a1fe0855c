"""Policies of Stable-Baselines3, held against `predict`."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import safeagent as sa
from safeagent.policies.reading import read_policy
from safeagent.policies.rounding import rounded
from tests.importers.doubles import network_values

PLAIN = spaces.Box(-20, 20, (3,))
LOPSIDED = spaces.Box(np.float32([-1, 0.5]), np.float32([3, 0.75]))
MIXED = spaces.Dict(pose=spaces.Box(-3, 3, (2, 2)), gear=spaces.Discrete(3), pad=spaces.MultiDiscrete([2, 3]))


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def build(learner, seen, done, normalize=None, policy=None, settings=None, **policy_settings):
    env = DummyVecEnv([lambda: Noise(seen, done)])
    if normalize is not None:
        env = VecNormalize(env, **normalize)
        env.reset()
        for _ in range(20):
            env.step(np.array([done.sample()]))
    policy = policy or ("MultiInputPolicy" if isinstance(seen, spaces.Dict) else "MlpPolicy")
    settings = (settings or {}) | ({} if learner in (PPO, A2C) else {"buffer_size": 10})
    model = learner(policy, env, seed=0, policy_kwargs={"net_arch": [8, 8]} | policy_settings, **settings)
    for weights in model.policy.parameters():  # A fresh policy barely moves, and would never be clipped.
        nn.init.normal_(weights, std=0.5 if weights.ndim > 1 else 0.1)
    return model


def assert_matches_predict(model, network, normalizer=None):
    observations = [model.observation_space.sample() for _ in range(300)]
    seen = map(normalizer.normalize_obs, observations) if normalizer else observations
    expected = np.array([model.predict(each, deterministic=True)[0].ravel() for each in seen], float)
    flat = [np.hstack([*map(np.ravel, each.values() if isinstance(each, dict) else [each])]) for each in observations]
    assert np.ptp(expected, axis=0).max() > 0
    assert network_values(network, flat) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("normalize", [None, {"clip_obs": 1.2}, {"norm_obs": False}], ids=str)
@pytest.mark.parametrize(
    ("learner", "actions"),
    [
        *((learner, LOPSIDED) for learner in (PPO, A2C, SAC, TD3, DDPG)),
        *((learner, spaces.Discrete(4)) for learner in (PPO, A2C, DQN)),
        (PPO, spaces.MultiDiscrete([3, 2])),
        (A2C, spaces.MultiBinary(3)),
    ],
)
def test_a_policy_matches_predict(learner, actions, normalize):
    model = build(learner, PLAIN, actions, normalize)
    assert_matches_predict(model, sa.from_sb3(model), model.get_vec_normalize_env())


@pytest.mark.parametrize("learner", [PPO, SAC, TD3])
def test_a_dict_of_observations_is_read_in_its_own_order(learner):
    model = build(learner, MIXED, LOPSIDED, {"norm_obs_keys": ["pose"]})
    assert_matches_predict(model, sa.from_sb3(model), model.get_vec_normalize_env())


@pytest.mark.parametrize(("learner", "settings"), [(PPO, {}), (PPO, {"squash_output": True}), (SAC, {})])
def test_state_dependent_exploration_matches_predict(learner, settings):
    model = build(learner, PLAIN, LOPSIDED, settings={"use_sde": True}, **settings)
    assert_matches_predict(model, sa.from_sb3(model))


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus),
        *(nn.Softsign, nn.Mish, nn.Hardswish, nn.Hardtanh),
        lambda: nn.Sequential(nn.LayerNorm(8), nn.GELU("tanh"), nn.Dropout(), nn.BatchNorm1d(8), nn.Softplus(2, 1)),
    ],
)
def test_each_activation_matches_predict(activation):
    model = build(PPO, PLAIN, spaces.Box(-1e3, 1e3, (2,)), activation_fn=activation)
    assert_matches_predict(model, sa.from_sb3(model))


def test_a_model_loaded_without_its_normalization_is_refused(tmp_path):
    model = build(PPO, PLAIN, LOPSIDED, {}, settings={"n_steps": 8, "batch_size": 8})
    model.learn(8).save(tmp_path / "model")
    loaded, normalizer = PPO.load(tmp_path / "model"), model.get_vec_normalize_env()
    with pytest.raises(sa.ModelError, match="trained behind VecNormalize"):
        sa.from_sb3(loaded)
    assert_matches_predict(loaded, sa.from_sb3(loaded, normalize=normalizer), normalizer)
    assert_matches_predict(loaded, sa.from_sb3(loaded, normalize=False))


@pytest.mark.parametrize("normalize", [None, {}], ids=str)
@pytest.mark.parametrize(("learner", "actions"), [(SAC, LOPSIDED), (TD3, LOPSIDED), (DQN, spaces.Discrete(4))])
def test_a_saved_learner_with_a_replay_buffer_drives_no_loop_on_a_guess(learner, actions, normalize, tmp_path):
    model = build(learner, PLAIN, actions, normalize).learn(8)
    model.save(tmp_path / "model")
    normalizer, plain = model.get_vec_normalize_env(), DummyVecEnv([lambda: Noise(PLAIN, actions)])
    assert_matches_predict(model, read_policy(model).network, normalizer)
    for options in ({}, {"env": plain}, {"env": plain, "force_reset": False}):
        loaded = learner.load(tmp_path / "model", **options)
        with pytest.raises(sa.ModelError, match="VecNormalize"):
            read_policy(loaded)
    assert_matches_predict(loaded, read_policy(loaded, normalizer or False).network, normalizer)
    if normalizer is None:
        assert_matches_predict(loaded, sa.from_sb3(loaded))


def test_a_policy_without_its_model_drives_no_loop_on_a_guess():
    model = build(PPO, PLAIN, LOPSIDED, {})
    with pytest.raises(sa.ModelError, match="does not show whether"):
        read_policy(model.policy)
    normalizer = model.get_vec_normalize_env()
    assert_matches_predict(model, sa.from_sb3(model.policy, normalize=normalizer), normalizer)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.GELU, nn.Mish])
@pytest.mark.parametrize("learner", [PPO, SAC])
def test_the_bound_on_rounding_holds_what_predict_computes(learner, activation):
    model = build(learner, PLAIN, LOPSIDED, {}, activation_fn=activation)
    network, ends = sa.from_sb3(model), np.full(3, 20.0)
    _, errors = rounded(network, -ends, ends, ends < 0, "float32", [(-np.inf, np.inf)] * 2)
    points = np.random.default_rng(0).uniform(-20, 20, (5000, 3))
    computed = model.predict(model.get_vec_normalize_env().normalize_obs(points), deterministic=True)[0]
    assert (abs(computed - network_values(network, points)) <= errors).all() and max(errors) < 0.01


def test_further_training_does_not_change_the_network():
    model = build(PPO, PLAIN, LOPSIDED)
    model.policy.double()
    network = sa.from_sb3(model)
    before = network_values(network, np.eye(3))
    nn.init.zeros_(model.policy.action_net.weight)
    assert (network_values(network, np.eye(3)) == before).all()


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


def test_what_would_be_misread_is_refused_by_name():
    hooked, stacked = build(PPO, PLAIN, LOPSIDED), build(PPO, PLAIN, LOPSIDED, {})
    hooked.policy.action_net.register_forward_hook(lambda module, given, result: torch.abs(result))
    for model, message in [
        (build(PPO, PLAIN, LOPSIDED, features_extractor_class=Doubling), "Doubling has its own forward"),
        (build(PPO, PLAIN, LOPSIDED, policy=Contrary), "Contrary has its own _predict"),
        (build(PPO, PLAIN, LOPSIDED, activation_fn=nn.Tanhshrink), "Tanhshrink is not supported"),
        (hooked, "forward hook"),
        (PPO("MlpPolicy", VecFrameStack(stacked.get_env(), 2)), "VecFrameStack stands between"),
        ("model.zip", "expected a model"),
    ]:
        with pytest.raises(sa.ModelError, match=message):
            sa.from_sb3(model)


def test_a_policy_is_a_law_whose_limits_are_proved():
    policy = sa.from_sb3(PPO("MlpPolicy", "Pendulum-v1", seed=0))
    law = "policy(cos(theta), sin(theta), omega)"
    tables = {"state": {"theta": [-4, 4], "omega": [-8, 8]}, "networks": {"policy": policy}}
    assert sa.verify(sa.Formulation(**tables, claims=[{"show": f"abs({law}) <= 2"}]))
    assert sa.verify(sa.Formulation(**tables, claims=[{"show": f"abs({law}) <= 0.001"}])).status == "refuted"
