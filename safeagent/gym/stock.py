"""Gymnasium's own environments behind shields that are ready to use."""

from __future__ import annotations

import contextlib
import math
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.certify import NotProved, certify
from safeagent.check.checker import require_checked
from safeagent.domains import inverted_pendulums
from safeagent.gym.reading import Reader, rounds_by
from safeagent.gym.vector import VectorShieldWrapper
from safeagent.gym.wrapper import ShieldWrapper
from safeagent.importers.mujoco import from_mujoco
from safeagent.loading import load
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.shield import Shield

CERTIFICATES = Path(__file__).with_name("certificates")


# A cosine c and a sine s are each within 2**-25, which turns the angle by at most 2**-25 (|c| + |s|).
@rounds_by(4.3e-8, 2.0**-22)
def pendulum_state(observation: np.ndarray) -> np.ndarray:
    """The angle and the speed, from Pendulum-v1's observation or a batch of them."""
    if observation.ndim == 1:  # Four times as quick as numpy.
        cosine, sine, speed = observation.tolist()
        return np.array([math.atan2(sine, cosine), speed])
    return np.column_stack([np.arctan2(observation[:, 1], observation[:, 0], dtype=float), observation[:, 2]])


@rounds_by(4.3e-8, 4.3e-8, 2.0**-21, 2.0**-20)
def acrobot_state(observation: np.ndarray) -> np.ndarray:
    """The angles and the speeds, from Acrobot-v1's observation or a batch of them."""
    angles = np.arctan2(observation[..., 1:4:2], observation[..., 0:4:2], dtype=float)
    return np.concatenate([angles, observation[..., 4:]], axis=-1)


def double_pendulum_state(observation: np.ndarray) -> np.ndarray:
    """The positions and the speeds, from InvertedDoublePendulum-v5's observation or a batch of them."""
    angles = np.arctan2(observation[..., 1:3], observation[..., 3:5])
    return np.concatenate([observation[..., :1], angles, observation[..., 5:8]], axis=-1)


class Stock(NamedTuple):
    formulation: str | dict[str, Any]  # A built-in name, or the tables to add to a MuJoCo model.
    recovery: int
    deadline: int | None = None
    state: Reader | None = None


# The cars and the acrobot arrive before their last step, so that no episode is also truncated.
STOCK = {
    "Acrobot-v1": Stock("gym-acrobot", 150, deadline=499, state=acrobot_state),
    "CartPole-v1": Stock("gym-cartpole", 200),
    "MountainCar-v0": Stock("gym-mountain-car", 200, deadline=199),
    "MountainCarContinuous-v0": Stock("gym-mountain-car-continuous", 200, deadline=998),
    "Pendulum-v1": Stock("gym-pendulum", 100, deadline=100, state=pendulum_state),
    "InvertedPendulum-v5": Stock(inverted_pendulums.single(), 60),
    "InvertedDoublePendulum-v5": Stock(inverted_pendulums.double(), 60, state=double_pendulum_state),
}
_CONSTANTS = ("g", "goal_velocity")  # The constructors' arguments that change the model.


@cache
def certificate_for(formulation: Formulation) -> Certificate:
    """The package's certificate, or one from the user's cache folder, if the checker confirms it. Else a new one."""
    kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "safeagent" / formulation.fingerprint
    for path in (CERTIFICATES / f"{formulation.name}.cert", kept):
        with contextlib.suppress(ModelError, InvalidCertificate):
            certificate = Certificate.load(path)
            certificate.require_about(formulation)
            require_checked(certificate)
            return certificate
    try:
        certificate = certify(formulation)
    except NotProved as failure:
        raise ModelError(f"with these arguments there is no shield for {formulation.name}. {failure.verdict}") from None
    with contextlib.suppress(ModelError):  # A folder that cannot be written only costs time.
        certificate.save(kept)
    return certificate


def formulation_for(name: str, **arguments: Any) -> Formulation:
    """The model and the task of `gymnasium.make(name, **arguments)`."""
    if name not in STOCK:
        raise ModelError(f"no shield is ready for {name!r}. {suggest(name, STOCK)} For another, see ShieldWrapper.")
    if isinstance(source := STOCK[name].formulation, str):
        return load(source, {key: arguments[key] for key in _CONSTANTS if key in arguments})
    if "xml_file" in arguments:
        raise ModelError(f"xml_file: the task of {name} is written for its own model. For yours, see from_mujoco.")
    return from_mujoco(gymnasium.make(name), arguments.get("frame_skip"), **source)


def _shield(name: str, settings: dict[str, Any] | None, arguments: dict[str, Any]) -> Shield:
    formulation = formulation_for(name, **arguments)
    stock = STOCK[name]
    defaults: dict[str, Any] = {"recovery": stock.recovery, "deadline": stock.deadline}
    if formulation.core.promise.ends_at_goal and (limit := arguments.get("max_episode_steps") or 0) > 0:
        defaults["deadline"] = limit - 1
    return Shield(certificate_for(formulation), **defaults | (settings or {}))


def make(name: str, shield: dict[str, Any] | None = None, **arguments: Any) -> ShieldWrapper:
    """`gymnasium.make(name, **arguments)` with its own action space, behind a shield. Whatever the agent does:

        Acrobot-v1                  the tip is swung over the line before the time limit
        CartPole-v1                 the pole stays up and the cart on the track, for ever
        MountainCar-v0              the flag is reached before the time limit
        MountainCarContinuous-v0    the same
        Pendulum-v1                 from step 100 on, the pendulum is within 0.3 rad of upright
        InvertedPendulum-v5         the episode never terminates, and the cart never meets an end of its rail
        InvertedDoublePendulum-v5   the same

    The shield has recovery. `shield` has settings for it, such as {"deadline": 150} or {"recovery": None}.
    Other physics, such as g=9.81, is proved anew.
    """
    guard = _shield(name, shield, arguments)
    return ShieldWrapper(gymnasium.make(name, **arguments), guard, STOCK[name].state)


def make_vec(
    name: str, num_envs: int = 1, shield: dict[str, Any] | None = None, **arguments: Any
) -> VectorShieldWrapper:
    """As `make`, for `gymnasium.make_vec`."""
    guard = _shield(name, shield, arguments)
    return VectorShieldWrapper(gymnasium.make_vec(name, num_envs, **arguments), guard, STOCK[name].state)
