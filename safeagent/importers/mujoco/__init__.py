"""A MuJoCo model as a formulation, whose [step] is the map that MuJoCo's integrator computes."""

from importlib.util import find_spec
from numbers import Integral
from typing import Any

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

MAX_FRAME_SKIP = 1_000


@ieee()
def from_mujoco(source: Any, frame_skip: int | None = None, **tables: Any) -> Formulation:
    """The formulation of a Gymnasium MuJoCo environment or a `mujoco.MjModel`, as it is now. Neither is changed.

    The states are `qpos` and then `qvel`, named after the joints, with `_dot` for a velocity. The inputs are `ctrl`.
    One step is `frame_skip` steps of MuJoCo's integrator: by default the environment's number, or 1. Further tables,
    such as `state`, `task` and `actions`, are merged in as by `Formulation.replace`.

    The step is undefined wherever MuJoCo would meet a joint limit or a contact, so a proof shows that it meets none.
    Raises ModelError if one is found at a safe state, and for anything else that acts on the motion and is not
    modelled. The result is also held against MuJoCo's own steps, and an environment's own `step` against its model.
    """
    if find_spec("mujoco") is None:
        raise ModelError('reading MuJoCo needs the extra mujoco. In safeagent\'s folder: pip install ".[mujoco]"')
    from mujoco import MjModel

    from safeagent.importers.mujoco.environments import require_plain_steps, unwrapped
    from safeagent.importers.mujoco.formulating import formulate
    from safeagent.importers.mujoco.reading import private_copy

    name = getattr(getattr(source, "spec", None), "id", "mujoco")
    source = unwrapped(source)
    model = source if isinstance(source, MjModel) else getattr(source, "model", None)
    if not isinstance(model, MjModel):
        raise ModelError(f"expected one MuJoCo environment or a mujoco.MjModel, and got {type(source).__name__}.")
    frame_skip = getattr(source, "frame_skip", 1) if frame_skip is None else frame_skip
    if not isinstance(frame_skip, Integral) or not 1 <= int(frame_skip) <= MAX_FRAME_SKIP:
        raise ModelError(f"frame_skip: got {frame_skip!r:.40}, and expected a whole number from 1 to {MAX_FRAME_SKIP}.")
    model = private_copy(model, getattr(source, "data", None))
    require_plain_steps(source, model, int(frame_skip))
    return formulate(name, model, int(frame_skip), getattr(source, "init_qpos", model.qpos0), tables)
