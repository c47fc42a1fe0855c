"""A MuJoCo model as a formulation, whose [step] is the map that MuJoCo's integrator computes."""

from importlib.util import find_spec
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

MAX_FRAME_SKIP = 1_000
# The wrappers whose `step` hands the action on, once.
_TRANSPARENT = {
    *("Wrapper", "ObservationWrapper", "RewardWrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("Autoreset", "RecordEpisodeStatistics", "RecordVideo", "NormalizeReward", "FrameStackObservation", "Monitor"),
}


@ieee()
def from_mujoco(source: Any, frame_skip: int | None = None, **tables: Any) -> Formulation:
    """The formulation of a Gymnasium MuJoCo environment or a `mujoco.MjModel`, as it is now. Neither is changed.

    The states are `qpos` and then `qvel`, named after the joints, with `_dot` for a velocity. The inputs are `ctrl`.
    One step is `frame_skip` steps of MuJoCo's integrator: by default the environment's number, or 1. Further tables,
    such as `state`, `task` and `actions`, are merged in as by `Formulation.replace`.

    The step is undefined wherever MuJoCo would meet a joint limit or a contact, so a proof shows that it meets none.
    Raises ModelError if one is found at a safe state, and for anything else that acts on the motion and is not
    modelled. The result is also held against MuJoCo's own steps.
    """
    if find_spec("mujoco") is None:
        raise ModelError('reading MuJoCo needs the extra mujoco. In safeagent\'s folder: pip install ".[mujoco]"')
    from mujoco import MjModel

    from safeagent.importers.mujoco.formulating import formulate
    from safeagent.importers.mujoco.reading import private_copy

    name = getattr(getattr(source, "spec", None), "id", "mujoco")
    source = _unwrapped(source)
    model = source if isinstance(source, MjModel) else getattr(source, "model", None)
    if not isinstance(model, MjModel):
        raise ModelError(f"expected one MuJoCo environment or a mujoco.MjModel, and got {type(source).__name__}.")
    if isinstance(source, gymnasium.Env) and not _takes_controls(source, model):
        raise ModelError(
            f"{type(source).__name__} takes {source.action_space}, which is not the range of ctrl, so its step turns "
            "actions into controls in a way of its own. Pass its model, with frame_skip, to work with the controls."
        )
    if own := _own_stepping(source):
        raise ModelError(
            f"{type(source).__name__} has its own {own}, which may change the controls or the motion. Pass its model, "
            "with frame_skip, if it changes neither. Otherwise use fit_model."
        )
    frame_skip = getattr(source, "frame_skip", 1) if frame_skip is None else frame_skip
    if not isinstance(frame_skip, Integral) or not 1 <= int(frame_skip) <= MAX_FRAME_SKIP:
        raise ModelError(f"frame_skip: got {frame_skip!r:.40}, and expected a whole number from 1 to {MAX_FRAME_SKIP}.")
    model = private_copy(model, getattr(source, "data", None))
    return formulate(name, model, int(frame_skip), getattr(source, "init_qpos", model.qpos0), tables)


def _unwrapped(env: Any) -> Any:
    while isinstance(env, gymnasium.Wrapper):
        stepping = next(cls.__name__ for cls in type(env).__mro__ if "step" in vars(cls))
        if stepping not in _TRANSPARENT and not isinstance(env, gymnasium.wrappers.ClipAction):
            raise ModelError(
                f"{type(env).__name__} may change or repeat the actions, which is not supported. "
                "Pass env.unwrapped, and put the shield inside that wrapper."
            )
        env = env.env
    return env


def _own_stepping(env: Any) -> str | None:
    """A method between `step` and MuJoCo that is not Gymnasium's."""
    for name in ("do_simulation", "_step_mujoco_simulation"):
        if hasattr(env, name) and not getattr(getattr(env, name), "__module__", "").startswith("gymnasium."):
            return name
    return None


def _takes_controls(env: Any, model: Any) -> bool:
    """Gymnasium's own environments do, even after an edit of ctrlrange has left their action space behind."""
    if type(env).step.__module__.startswith("gymnasium.envs."):
        return True
    space = env.action_space
    is_vector = isinstance(space, gymnasium.spaces.Box) and space.shape == (model.nu,)
    return is_vector and np.allclose(np.column_stack([space.low, space.high]), model.actuator_ctrlrange)
