"""A Gymnasium environment stands for its MuJoCo model only if it hands each action to that model as its controls."""

import copy
from dataclasses import is_dataclass
from typing import Any

import gymnasium
import mujoco
import numpy as np

from safeagent.importers.mujoco.formulating import TOLERANCE
from safeagent.importers.mujoco.reading import Mechanism, read
from safeagent.model.errors import ModelError

# The wrappers whose `step` hands the action on, once.
_TRANSPARENT = {
    *("Wrapper", "ObservationWrapper", "RewardWrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("Autoreset", "RecordEpisodeStatistics", "RecordVideo", "NormalizeReward", "FrameStackObservation", "Monitor"),
}
_MOVING = ("step", "reset", "reset_model")  # Where an environment of one's own adds forces, or draws another model.
_STEPS_TRIED, _LONGEST_EPISODE = 300, 60
_REMEDY = "Pass its model, with frame_skip, to work with the model's own controls and motion. Or use fit_model."


def unwrapped(env: Any) -> Any:
    while isinstance(env, gymnasium.Wrapper):
        if _owner(env, "step") not in _TRANSPARENT and not isinstance(env, gymnasium.wrappers.ClipAction):
            raise ModelError(
                f"{type(env).__name__} may change or repeat the actions, which is not supported. "
                "Pass env.unwrapped, and put the shield inside that wrapper."
            )
        if _owner(env, "reset") not in _TRANSPARENT and not _is_gymnasiums(env.reset):
            raise ModelError(
                f"{type(env).__name__} has its own reset, which may change the model. If not, pass env.unwrapped."
            )
        env = env.env
    return env


def _owner(env: Any, method: str) -> str:
    return next(cls.__name__ for cls in type(env).__mro__ if method in vars(cls))


def require_plain_steps(env: Any, model: Any, frame_skip: int) -> None:
    """Refuse an environment whose step is not `frame_skip` steps of `model`, with the action as ctrl."""
    name = type(env).__name__
    for method in ("do_simulation", "_step_mujoco_simulation"):
        if hasattr(env, method) and not _is_gymnasiums(getattr(env, method)):
            raise ModelError(f"{name} has its own {method}, which may change the controls or the motion. {_REMEDY}")
    own = [method for method in _MOVING if hasattr(env, method) and not _is_gymnasiums(getattr(env, method))]
    if not isinstance(env, gymnasium.Env) or not own:
        return
    space: Any = env.action_space
    is_vector = isinstance(space, gymnasium.spaces.Box) and space.shape == (model.nu,)
    # Gymnasium's own steps are plain, even after an edit of ctrlrange has left their action space behind.
    if "step" in own and not (
        is_vector and np.allclose(np.transpose([space.low, space.high]), model.actuator_ctrlrange)
    ):
        raise ModelError(f"{name} takes {space}, which is not the range of ctrl. {_REMEDY}")
    if replaced := [method for method in own if method in vars(env)]:  # It would act on `env`, and not on a copy.
        raise ModelError(f"the {replaced[0]} of this {name} has been replaced. {_REMEDY}")
    mechanism = read(model)
    try:
        follows = _follows(_twin(env), model, mechanism, frame_skip)
    except Exception as error:
        raise ModelError(
            f"{name} has its own {own[0]}, which could not be tried on a copy ({error!r}). {_REMEDY}"
        ) from error
    if not follows:
        raise ModelError(
            f"a step of {name} does not end where {frame_skip} steps of its model do. It may scale or delay the "
            f"action, add a force or noise, or change the model at a reset. {_REMEDY}"
        )


def _is_gymnasiums(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("gymnasium.")


def _twin(env: Any) -> Any:
    """A copy that draws nothing. Copying `env` itself would build it anew, without what has been edited since."""
    twin = object.__new__(type(env))
    vars(twin).update(copy.deepcopy(vars(env) | {"render_mode": None, "mujoco_renderer": None}, {id(env): twin}))
    return twin


def _same(a: Any, b: Any) -> bool:
    if is_dataclass(a):
        return _same(tuple(vars(a).values()), tuple(vars(b).values()))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return np.array_equal(a, b)


def _follows(env: Any, model: Any, mechanism: Mechanism, frame_skip: int) -> bool:
    """Whether some episodes under random actions are those of `model`, wherever that meets no limit or contact.

    They seldom meet one, so a limit or an obstacle that has been moved shows only in the environment's own model.
    """
    env.action_space.seed(0)
    ended = True
    for seed in range(_STEPS_TRIED):
        if ended or seed % _LONGEST_EPISODE == 0:
            env.reset(seed=seed)
        action, plain = env.action_space.sample(), copy.copy(env.data)
        plain.ctrl[:], plain.qfrc_applied[:], plain.xfrc_applied[:] = action, 0, 0
        mujoco.mj_step(model, plain, nstep=frame_skip)
        _, _, terminated, truncated, _ = env.step(action)
        reached, expected = (np.concatenate([data.qpos, data.qvel]) for data in (env.data, plain))
        if not (plain.nefc or np.allclose(reached, expected, TOLERANCE, TOLERANCE)):
            return False
        if not _same(read(env.model), mechanism):
            return False
        ended = terminated or truncated or plain.nefc
    return True
