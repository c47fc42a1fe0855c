"""The tasks of MuJoCo's two inverted pendulums, as the tables that `from_mujoco` adds to their equations.

Each has one law: a saturated linear regulator, which balances the pendulum over the setpoint `rest` on the track.
Its gains are those of LQR, with the weights that a random search found to recover from the most states.
"""

from typing import Any

Tables = dict[str, Any]

_SINGLES = 2.4e-7  # The actions are float32, and this is their spacing up to 4.
_NEAR_REST = 0.01  # The starts.


def _balancing(sizes: dict[str, float], force: float, track: float, gains: list[float], guess: list[float]) -> Tables:
    state = f"[{', '.join(sizes)}]"
    offsets = ["slider - rest", *list(sizes)[1:]]
    return {
        "state": {name: [-size, size] for name, size in sizes.items()},
        "actuator": {"slide": _SINGLES},
        "setpoint": {"rest": {"range": [-track, track], "guess": f"clip({guess} @ {state}, {-track}, {track})"}},
        "task": {"start": " and ".join(f"abs({offset}) <= {_NEAR_REST}" for offset in offsets)},
        "actions": {"balance": {"slide": f"clip(-{gains} @ [{', '.join(offsets)}], {-force}, {force})"}},
    }


def single() -> Tables:
    """InvertedPendulum-v5, which terminates beyond 0.2 rad. The cart is also kept off the ends of its rail."""
    sizes = {"slider": 0.99, "hinge": 0.2, "slider_dot": 5, "hinge_dot": 10}
    tables = _balancing(sizes, force=3, track=0.9, gains=[-1.95, -11.7, -2.22, -2.08], guess=[1, 0.86, 1.33, 0.35])
    return {"name": "gym-inverted-pendulum", **tables}


def double() -> Tables:
    """InvertedDoublePendulum-v5, which terminates once the tip is down to 1 m. Its observations clip speeds at 10.

    Gymnasium reads the tip's height at the integrator's last stage, which the extra centimetre covers. Its resets have
    Gaussian speeds, so no set of starts holds them all: a plan is verified from each.
    """
    sizes = {"slider": 0.98, "hinge": 1.2, "hinge2": 1.3, "slider_dot": 9.9, "hinge_dot": 9.9, "hinge2_dot": 9.9}
    gains, guess = [0.3, 1.86, 5.37, 0.37, 0.91, 0.83], [1, 2.76, 2.49, 0.34, 1, 0.49]
    tables = _balancing(sizes, force=1, track=0.8, gains=gains, guess=guess)
    tables["task"]["safe"] = "0.6 * cos(hinge) + 0.6 * cos(hinge + hinge2) >= 1.01"
    tables["sensor"] = {"hinge": 1e-15, "hinge2": 1e-15}  # They are worked out from a sine and a cosine.
    return {"name": "gym-inverted-double-pendulum", **tables}
