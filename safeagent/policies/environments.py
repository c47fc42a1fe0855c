"""What Gymnasium's own environments show to a policy, take from it, and count as success."""

from typing import Any, NamedTuple


class Environment(NamedTuple):
    formulation: str  # A built-in name. For a discrete environment, its actions are in the order of their indices.
    discrete: bool
    steps: int  # The time limit.
    observation: tuple[str, ...] | None = None  # None: the states.
    tables: dict[str, Any] | None = None


# The cars' own step clips their state. A tube cannot show that a clipped value is within a range that ends just there.
_PAST_THE_CLIPS = {"state": {"position": [-1.21, 0.61], "velocity": [-0.071, 0.071]}}
_SINGLE = 1e-6  # Covers the rounding of an action to float32.

ENVIRONMENTS = {
    # An episode ends only by the position or the angle. The speeds cannot reach these ranges before then.
    "CartPole-v1": Environment(
        "gym-cartpole",
        discrete=True,
        steps=500,
        tables={
            "state": {"v": [-15, 15], "theta": ["-pi / 15", "pi / 15"], "omega": [-15, 15]},
            "sensor": {"v": 4.8e-7, "omega": 4.8e-7},
        },
    ),
    "MountainCar-v0": Environment("gym-mountain-car", discrete=True, steps=200, tables=_PAST_THE_CLIPS),
    "MountainCarContinuous-v0": Environment(
        "gym-mountain-car-continuous",
        discrete=False,
        steps=999,
        tables=_PAST_THE_CLIPS | {"actuator": {"push": _SINGLE}},
    ),
    "Pendulum-v1": Environment(
        "gym-pendulum",
        discrete=False,
        steps=200,
        observation=("cos(theta)", "sin(theta)", "omega"),
        tables={"actuator": {"torque": _SINGLE}},
    ),
}
