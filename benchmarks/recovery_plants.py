"""The plants of `recovery.py`, written by hand from their physics. They share no code with the product."""

from collections.abc import Callable
from math import cos, sin, sqrt, tan
from typing import NamedTuple

import numpy as np

Array = np.ndarray
NOTHING = np.zeros(0)


class Plant(NamedTuple):
    rate: Callable[[Array, Array, Array], list[float]]  # From the state, the inputs and the disturbances.
    law: Callable[[Array, Array], Array]  # The file's first, from the state and the setpoint.
    safe: Callable[[Array, Array], bool]  # From the state and the obstacles.
    period: float
    ranges: Array  # (states, 2)
    limits: Array  # (inputs, 2)
    sampled: Array  # (states, 2): where states are drawn from.
    horizon: int  # Of the shield, in samples.
    disturbance: Array = NOTHING
    sensor: Array | float = 0.0
    substeps: int = 2

    def sample(self, x: Array, u: Array, push: Callable[[], Array], obstacles: Array) -> tuple[Array, bool]:
        """The next state by Runge and Kutta, and whether the sample was admissible. `push` is asked at each step."""
        h, fine = self.period / self.substeps, bool(((self.limits[:, 0] <= u) & (u <= self.limits[:, 1])).all())
        for _ in range(self.substeps):
            w = push()
            a = np.array(self.rate(x, u, w))
            b = np.array(self.rate(x + h / 2 * a, u, w))
            c = np.array(self.rate(x + h / 2 * b, u, w))
            x = x + h / 6 * (a + 2 * b + 2 * c + np.array(self.rate(x + h * c, u, w)))
            fine = fine and self.safe(x, obstacles)
        return x, fine and bool(((self.ranges[:, 0] <= x) & (x <= self.ranges[:, 1])).all())


def around(*sizes: float) -> Array:
    return np.column_stack([np.negative(sizes), sizes])


def _tanks(x: Array, u: Array, w: Array) -> list[float]:
    q = [a * sqrt(2 * 981 * max(h, 0)) for a, h in zip((0.071, 0.057, 0.071, 0.057), x.tolist(), strict=True)]
    return [
        (q[2] - q[0] + 0.7 * 3.33 * u[0]) / 28 + w[0],
        (q[3] - q[1] + 0.6 * 3.35 * u[1]) / 32 + w[1],
        (0.4 * 3.35 * u[1] - q[2]) / 28,
        (0.3 * 3.33 * u[0] - q[3]) / 32,
    ]


def _weight(q1: float, q2: float) -> tuple[float, float]:
    return 38.465 * sin(q1) + 1.827 * sin(q1 + q2), 1.827 * sin(q1 + q2)


def _arm(x: Array, u: Array, w: Array) -> list[float]:
    q1, q2, w1, w2 = x.tolist()
    a, b, d, (g1, g2) = 2.351 + 0.168 * cos(q2), 0.102 + 0.084 * cos(q2), 0.102, _weight(q1, q2)
    f1, f2 = u[0] - g1 + 0.084 * sin(q2) * (2 * w1 * w2 + w2**2), u[1] - g2 - 0.084 * sin(q2) * w1**2
    return [w1, w2, (d * f1 - b * f2) / (a * d - b * b), (a * f2 - b * f1) / (a * d - b * b)]


def _turning(roll: float, pitch: float, yaw: float, p: float, q: float, r: float) -> tuple[list[float], list[float]]:
    """The body's upward axis, and the rates of its Euler angles."""
    up = [
        cos(roll) * sin(pitch) * cos(yaw) + sin(roll) * sin(yaw),
        cos(roll) * sin(pitch) * sin(yaw) - sin(roll) * cos(yaw),
        cos(roll) * cos(pitch),
    ]
    turn = q * sin(roll) + r * cos(roll)
    return up, [p + turn * tan(pitch), q * cos(roll) - r * sin(roll), turn / cos(pitch)]


def _crazyflie(x: Array, u: Array, w: Array) -> list[float]:
    _, _, _, roll, pitch, yaw, vx, vy, vz, p, q, r = x.tolist()
    (up, angles), lift, (ix, iy, iz) = _turning(roll, pitch, yaw, p, q, r), u[0] / 0.027, (1.657e-5, 1.666e-5, 2.926e-5)
    spin = [(u[1] + (iy - iz) * q * r) / ix, (u[2] + (iz - ix) * p * r) / iy, (u[3] + (ix - iy) * p * q) / iz]
    return [vx, vy, vz, *angles, lift * up[0], lift * up[1], lift * up[2] - 9.81, *spin]


def _lqr(state: Array, _: Array) -> Array:
    x, y, z, roll, pitch, yaw, vx, vy, vz, p, q, r = state.tolist()
    return np.array([
        0.027 * 9.81 - 0.122633 * z - 0.101892 * vz,
        0.00202145 * y - 0.00616992 * roll + 0.00188794 * vy - 0.00060419 * p,
        -0.00202314 * x - 0.00617759 * pitch - 0.00188979 * vx - 0.000605528 * q,
        -0.00186908 * yaw - 0.000379885 * r,
    ])  # fmt: skip


def _quadrotor(x: Array, u: Array, wind: Array) -> list[float]:
    _, _, _, vx, vy, vz, roll, pitch, yaw, p, q, r = x.tolist()
    up, angles = _turning(roll, pitch, yaw, p, q, r)
    push = [u[0] * up[0] + wind[0], u[0] * up[1] + wind[1], u[0] * up[2] - 9.81 + wind[2]]
    return [vx, vy, vz, *push, *angles, u[1] - 0.55 * q * r, u[2] + 0.55 * p * r, u[3]]


def hover(x: Array, rest: Array) -> Array:
    e, v = x[:3] - rest, x[3:6]
    lean = np.clip(0.35 * e[:2] + 0.33 * v[:2], -0.6, 0.6)
    turn = [100 * (lean[1] - x[6]) - 16 * x[9], 100 * (-lean[0] - x[7]) - 16 * x[10], -16 * x[8] - 7 * x[11]]
    return np.clip([9.81 - 6 * e[2] - 4.5 * v[2], *turn], [2, -80, -80, -20], [18, 80, 80, 20])


def in_room(x: Array, pillars: Array) -> bool:
    inside = max(abs(x[0]), abs(x[1])) <= 2 and 0.2 <= x[2] <= 2.5 and max(abs(x[6]), abs(x[7])) <= 1
    return bool(inside and np.hypot(*(pillars - x[:2]).T).min() >= 0.25)


PLANTS = {
    "four-tank": Plant(
        _tanks, lambda *_: np.array([3.0, 3.0]), lambda x, _: 5 <= min(x[:2]) <= max(x[:2]) <= 18 and min(x[2:]) >= 0.2,
        5.0, np.array([[0, 20]] * 4), np.array([[0, 10]] * 2), np.array([[5, 18]] * 2 + [[0.2, 20]] * 2), 100,
        disturbance=np.full(2, 0.01), substeps=10,
    ),
    "arm-sampled": Plant(
        _arm, lambda x, _: _weight(x[0], x[1]) - [60, 6] * x[:2] - [20, 1.5] * x[2:],
        lambda x, _: max(abs(x[:2])) <= 1.5,
        0.0025, around(1.6, 1.6, 8, 20), around(150, 15), around(1.5, 1.5, 8, 20), 600, substeps=1,
    ),
    "crazyflie": Plant(
        _crazyflie, _lqr, lambda x, _: max(abs(x[:3])) <= 1, 0.01, around(*[1.2] * 3, *[0.6] * 3, *[3] * 3, *[8] * 3),
        np.array([[0, 0.6], *around(0.005, 0.005, 0.002)]), around(*[0.9] * 3, *[0.3] * 3, *[1] * 3, *[2] * 3), 400,
    ),
    "quadrotor-in-wind": Plant(
        _quadrotor, hover, in_room, 0.02,
        np.array([*around(2.2, 2.2), [0, 2.7], *around(5, 5, 5, 1.1, 1.1, 1.5, 12, 12, 12)]),
        np.array([[2, 18], *around(80, 80, 20)]),
        np.array([*around(2, 2), [0.2, 2.5], *around(2, 2, 2, 0.5, 0.5, 0.5, 2, 2, 2)]), 200,
        disturbance=np.full(3, 0.09), sensor=np.repeat([0.0015, 0.006, 0.0015, 0.006], 3),
    ),
}  # fmt: skip
