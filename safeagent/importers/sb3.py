"""The deterministic policy of a Stable-Baselines3 model, as a network."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safeagent.model.errors import ModelError
from safeagent.model.networks import Network, activations
from safeagent.model.networks.tensors import Recorder, Tensor, concatenate

_EXPORT = "Export the policy to ONNX, and read it with Network.from_onnx."
_LIBRARIES = ("stable_baselines3", "torch")
# The methods through which `predict` computes an action. A subclass that replaces one computes something else.
_ON_THE_WAY = {
    *("predict", "_predict", "obs_to_tensor", "unscale_action", "extract_features", "forward", "forward_actor"),
    *("get_distribution", "_get_action_dist_from_latent", "get_action_dist_params", "proba_distribution", "mode"),
    *("get_actions", "actions_from_params", "normalize_obs", "_normalize_obs", "__call__"),
}
_PASS_OBSERVATIONS_ON = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def from_sb3(model: Any, normalize: Any = None) -> Network:
    """What `model.predict(observation, deterministic=True)` computes, for PPO, A2C, SAC, TD3, DDPG or DQN.

    The network takes the elements of the observation, before VecNormalize, and gives those of the action: scaled and
    clipped for a Box, and otherwise indices. It is a copy, which further training does not change.

    `normalize` is the VecNormalize, if the model no longer has it, or False to take observations as already
    normalized. Raises ModelError, naming the part, for a policy that it cannot read exactly.
    """
    policy = getattr(model, "policy", model)
    family = next((cls.__name__ for cls in type(policy).__mro__ if cls.__name__ in _POLICIES), None)
    if family is None:
        raise ModelError(f"expected a model of PPO, A2C, SAC, TD3, DDPG or DQN, and got {type(model).__name__}.")
    _require_unaltered(model)
    _require_unaltered(policy)
    space = policy.observation_space
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    if any(part.shape is None for part in parts.values()):
        raise ModelError(f"observations of the space {space} are not supported.")
    sizes = [math.prod(part.shape or ()) for part in parts.values()]
    recorder, normalizer = Recorder(sum(sizes)), _normalizer(model, normalize)
    observation = {
        key: _preprocessed(_normalized(recorder.inputs[end - size : end], key, normalizer), part)
        for (key, part), size, end in zip(parts.items(), sizes, np.cumsum(sizes), strict=True)
    }
    action = _POLICIES[family](policy, observation)
    if isinstance(policy.action_space, spaces.Box):
        low, high = (end.ravel().astype(float) for end in (policy.action_space.low, policy.action_space.high))
        action = (
            (action + 1) * 0.5 * (action.lift(high) - low) + low if policy.squash_output else action.clip(low, high)
        )
    return Network.from_circuit(recorder.circuit([action]))


def _stock_class(part: Any) -> str | None:
    """The name of the library's class whose computation `part` performs."""
    _require_unaltered(part)
    return next((cls.__name__ for cls in type(part).__mro__ if _is_stock(cls)), None)


def _is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def _require_unaltered(part: Any) -> None:
    own = getattr(part, "__dict__", {})  # A VecNormalize with no environment recurses on any name that it lacks.
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks"):
        raise ModelError(f"{type(part).__name__} has a forward hook, which is not supported. {_EXPORT}")
    for owner in (part, *(cls for cls in type(part).__mro__ if not _is_stock(cls))):
        if replaced := _ON_THE_WAY & set(getattr(owner, "__dict__", ())):
            raise ModelError(f"{type(part).__name__} has its own {min(replaced)}, which is not supported. {_EXPORT}")


def _unsupported(part: Any) -> ModelError:
    return ModelError(f"{type(part).__name__} is not supported. {_EXPORT}")


# Observations

Observation = dict[str | None, Tensor]  # Under None, if the space is not a Dict.


def _had_a_normalizer(model: Any) -> bool:
    """PPO and A2C save a raw observation only if they had one.

    The learners with a replay buffer always do. They show it only if what they last saw cannot have been raw.
    """
    if (raw := getattr(model, "_last_original_obs", None)) is None or not hasattr(model, "replay_buffer"):
        return raw is not None
    space, seen = model.observation_space, model._last_obs
    if not isinstance(space, spaces.Box) or seen is None:
        return False
    raw_fits, seen_fits = (((space.low <= each) & (each <= space.high)).all() for each in (raw, seen))
    return bool(raw_fits and not seen_fits)


def shows_its_normalizer(model: Any) -> bool:
    """Whether `model` has its VecNormalize, or is known to have been trained without one."""
    if not hasattr(model, "policy"):  # It is a policy without its model.
        return False
    if model.get_vec_normalize_env() is not None or not model.num_timesteps or not hasattr(model, "replay_buffer"):
        return True
    # It must have learned in the environment that it has. Loading empties the buffer, and a new environment clears
    # the last observation.
    return model.get_env() is not None and model._last_obs is not None and model.replay_buffer.size() > 0


def _normalizer(model: Any, normalize: Any) -> Any:
    if normalize is False:
        return None
    if normalize is None:
        normalize = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
        if normalize is None:
            if _had_a_normalizer(model):
                raise ModelError(
                    "this model was trained behind VecNormalize, and has been loaded without it. Pass "
                    "normalize=VecNormalize.load(path, env), or normalize=False if it left observations as they were."
                )
            return None
        outer = model.get_env()
        while outer is not normalize:
            if type(outer).__name__ not in _PASS_OBSERVATIONS_ON:
                raise ModelError(
                    f"{type(outer).__name__} stands between VecNormalize and the policy, which is not supported. "
                    "Pass normalize=False, and give the network what the policy sees."
                )
            outer = outer.venv
    if _stock_class(normalize) != "VecNormalize":
        raise ModelError(f"normalize: expected a VecNormalize or False, and got {type(normalize).__name__}.")
    return normalize


def _normalized(x: Tensor, key: str | None, normalizer: Any) -> Tensor:
    if normalizer is None or not normalizer.norm_obs:
        return x
    if isinstance(normalizer.obs_rms, dict) != (key is not None):
        raise ModelError("this VecNormalize is for another observation space than the policy's.")
    if key is not None and key not in normalizer.norm_obs_keys:
        return x
    statistics = normalizer.obs_rms if key is None else normalizer.obs_rms[key]
    if statistics.mean.size != x.size:
        raise ModelError(f"this VecNormalize is for {statistics.mean.size} numbers, and the policy takes {x.size}.")
    deviation = np.sqrt(statistics.var + normalizer.epsilon).ravel()
    return ((x - statistics.mean.ravel()) / deviation).clip(-normalizer.clip_obs, normalizer.clip_obs)


def _preprocessed(x: Tensor, space: Any) -> Tensor:
    from stable_baselines3.common.preprocessing import is_image_space

    if is_image_space(space):
        raise ModelError("images are not supported as observations.")
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return x
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return concatenate([x[k].equals(np.arange(count)) for k, count in enumerate(counts)])


def _features(extractor: Any, observation: Observation) -> Tensor:
    kind = _stock_class(extractor)
    if kind == "FlattenExtractor":
        return _forward(extractor.flatten, observation[None])
    if kind == "CombinedExtractor":
        return concatenate([_forward(part, observation[key]) for key, part in extractor.extractors.items()])
    raise _unsupported(extractor)


# Policies, up to the scaling of their actions


def _actor_critic(policy: Any, observation: Observation) -> Tensor:
    if _stock_class(policy.mlp_extractor) != "MlpExtractor":
        raise _unsupported(policy.mlp_extractor)
    latent = _forward(policy.mlp_extractor.policy_net, _features(policy.pi_features_extractor, observation))
    return _mode(policy.action_dist, _forward(policy.action_net, latent))


def _soft_actor(policy: Any, observation: Observation) -> Tensor:
    actor = _part(policy.actor, "Actor")
    latent = _forward(actor.latent_pi, _features(actor.features_extractor, observation))
    return _mode(actor.action_dist, _forward(actor.mu, latent))


def _deterministic_actor(policy: Any, observation: Observation) -> Tensor:
    actor = _part(policy.actor, "Actor")
    return _forward(actor.mu, _features(actor.features_extractor, observation))


def _greedy(policy: Any, observation: Observation) -> Tensor:
    values = _part(policy.q_net, "QNetwork")
    return _forward(values.q_net, _features(values.features_extractor, observation)).argmax()


def _part(part: Any, kind: str) -> Any:
    if _stock_class(part) != kind:
        raise _unsupported(part)
    return part


def _mode(distribution: Any, parameters: Tensor) -> Tensor:
    match _stock_class(distribution):
        case "DiagGaussianDistribution":
            return parameters
        case "SquashedDiagGaussianDistribution":
            return parameters.apply("tanh")
        case "StateDependentNoiseDistribution":
            return parameters if distribution.bijector is None else parameters.apply("tanh")
        case "CategoricalDistribution":
            return parameters.argmax()
        case "MultiCategoricalDistribution":
            choices = np.split(np.arange(parameters.size), np.cumsum(distribution.action_dims)[:-1])
            return concatenate([parameters[logits].argmax()[None] for logits in choices])
        case "BernoulliDistribution":
            return parameters > 0
    raise _unsupported(distribution)


_POLICIES: dict[str, Callable[[Any, Observation], Tensor]] = {
    "ActorCriticPolicy": _actor_critic,
    "SACPolicy": _soft_actor,
    "TD3Policy": _deterministic_actor,
    "DQNPolicy": _greedy,
}


# torch's modules, as they compute in evaluation mode


def _forward(module: Any, x: Tensor) -> Tensor:
    match _stock_class(module):
        case "Sequential":
            for inner in module:
                x = _forward(inner, x)
            return x
        case "Linear":
            return x.dense(_array(module.weight), _array(module.bias, 0))
        case "Flatten" | "Identity" | "Dropout":
            return x
        case "Tanh" | "ReLU" | "Sigmoid" | "SiLU" as name:
            return x.apply(name.lower())
        case "Hardtanh" | "ReLU6":
            return x.clip(module.min_val, module.max_val)
        case "LeakyReLU":
            return activations.leaky_relu(x, module.negative_slope)
        case "PReLU":
            return activations.leaky_relu(x, _array(module.weight))
        case "ELU":
            return activations.elu(x, module.alpha)
        case "CELU":
            return activations.celu(x, module.alpha)
        case "SELU":
            return activations.elu(x, activations.SELU_ALPHA) * activations.SELU_SCALE
        case "GELU":
            return x.apply("gelu") if module.approximate == "none" else activations.tanh_gelu(x)
        case "Softplus":
            return (x * module.beta > module.threshold).choose(x, (x * module.beta).apply("softplus") / module.beta)
        case "Softsign":
            return activations.softsign(x)
        case "Mish":
            return activations.mish(x)
        case "Hardswish":
            return activations.hard_swish(x)
        case "LayerNorm":
            return activations.standardized(x, module.eps) * _array(module.weight, 1) + _array(module.bias, 0)
        case "BatchNorm1d" if module.running_mean is not None:
            deviation = (x.lift(_array(module.running_var)) + module.eps).apply("sqrt")
            scale = x.lift(_array(module.weight, 1)) / deviation
            return (x - _array(module.running_mean)) * scale + _array(module.bias, 0)
    raise _unsupported(module)


def _array(parameter: Any, absent: float = np.nan) -> np.ndarray:
    return np.array(absent if parameter is None else parameter.detach().cpu().double().numpy(), float)
