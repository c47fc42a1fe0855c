"""Gymnasium's classic-control environments, as the maps that their code computes.

Their observations are float32, which `sensor` covers: half a unit in the last place at the end of each range. What
their own arithmetic rounds is under `uncertain`.
"""

from typing import Any

from safeagent.model.formulation import Formulation


def _within(**sizes: float) -> dict[str, list[float]]:
    return {name: [-size, size] for name, size in sizes.items()}


def gym_acrobot() -> Formulation:
    """Acrobot-v1: one Runge-Kutta step of 0.2 s. The goal lies just inside Gymnasium's, whose test is rounded."""
    angle, names = {"range": ["-pi", "pi"], "periodic": True}, ("theta1", "theta2", "omega1", "omega2")
    stages: dict[str, str] = {}
    for stage, h in enumerate((0, 0.1, 0.1, 0.2), 1):  # The rate of x in a stage is x_1, x_2, x_3 or x_4.
        a, b, p, q = (f"({x} + {h} * {x}_{stage - 1})" if h else x for x in names)
        rates = (p, q, f"alpha1({a}, {b}, {p}, {q})", f"alpha2({a}, {b}, {p}, {q})")
        stages |= {f"{x}_{stage}": rate for x, rate in zip(names, rates, strict=True)}
    return Formulation(
        name="gym-acrobot",
        state={
            "theta1": angle,
            "theta2": angle,
            "omega1": {"range": ["-4 * pi", "4 * pi"], "saturate": True},
            "omega2": {"range": ["-9 * pi", "9 * pi"], "saturate": True},
        },
        input=_within(torque=1),
        sensor={"theta1": 5e-8, "theta2": 5e-8, "omega1": 4.8e-7, "omega2": 9.6e-7},
        uncertain=_within(**{f"round_{x}": 1e-7 for x in names}),
        define={
            "inertia(b)": "3.5 + cos(b)",
            "coupling(b)": "1.25 + cos(b) / 2",
            "load1(a, b, p, q)": "14.7 * sin(a) + 4.9 * sin(a + b) - (p + q / 2) * q * sin(b)",
            "load2(a, b, p)": "4.9 * sin(a + b) + p**2 / 2 * sin(b)",
            "alpha2(a, b, p, q)": (
                "(torque - load2(a, b, p) + coupling(b) / inertia(b) * load1(a, b, p, q))"
                " / (1.25 - coupling(b)**2 / inertia(b))"
            ),
            "alpha1(a, b, p, q)": "-(coupling(b) * alpha2(a, b, p, q) + load1(a, b, p, q)) / inertia(b)",
            **stages,
        },
        step={x: f"{x} + ({x}_1 + 2 * {x}_2 + 2 * {x}_3 + {x}_4) / 30 + round_{x}" for x in names},
        task={
            "goal": "-cos(theta1) - cos(theta1 + theta2) >= 1 + 1e-12",
            "start": _within(**dict.fromkeys(names, 0.1000001)),  # A reset is rounded to float32.
        },
        actions={"back": {"torque": -1}, "coast": {"torque": 0}, "forth": {"torque": 1}},
    )


def gym_cartpole() -> Formulation:
    """CartPole-v1. In an ellipsoid that holds every reset, one of the two pushes keeps the pole up for ever."""
    return Formulation(
        name="gym-cartpole",
        state=_within(x=2.4, v=3, theta=0.2094, omega=3),
        input=_within(force=10),
        sensor={"x": 1.2e-7, "v": 1.2e-7, "theta": 7.5e-9, "omega": 1.2e-7},
        uncertain=_within(round_x=1e-14, round_v=1e-14, round_theta=1e-14, round_omega=1e-14),
        define={
            "g": 9.8,
            "push": "(force + 0.05 * omega**2 * sin(theta)) / 1.1",
            "alpha": "(g * sin(theta) - push * cos(theta)) / (0.5 * (4/3 - 0.1 * cos(theta)**2 / 1.1))",
            "state": ["x", "v", "theta", "omega"],
            "P": [
                [23.3247542, 12.93180548, 36.78502319, 10.17325631],
                [12.93180548, 9.95897455, 25.74907802, 7.94527056],
                [36.78502319, 25.74907802, 92.49203645, 21.1596218],
                [10.17325631, 7.94527056, 21.1596218, 6.74056183],
            ],
        },
        step={
            "x": "x + 0.02 * v + round_x",
            "v": "v + 0.02 * (push - 0.05 * alpha * cos(theta) / 1.1) + round_v",
            "theta": "theta + 0.02 * omega + round_theta",
            "omega": "omega + 0.02 * alpha + round_omega",
        },
        task={
            "lyapunov": "sum(P[i, j] * state[i] * state[j] for i in range(4) for j in range(4))",
            "level": 1,
            "start": _within(x=0.05, v=0.05, theta=0.05, omega=0.05),
        },
        actions={"left": {"force": -10}, "right": {"force": 10}},
    )


def _mountain_car(name: str, power: float, flag: float, **tables: Any) -> Formulation:
    return Formulation(
        name=name,
        state={"position": [-1.2, 0.6], "velocity": [-0.07, 0.07]},
        input=_within(push=1),
        sensor={"position": 6e-8, "velocity": 4e-9},
        define={
            "power": power,
            "goal_velocity": 0,
            "v": "clip(velocity + power * push - 0.0025 * cos(3 * position) + round_velocity, -0.07, 0.07)",
            "p": "clip(position + v + round_position, -1.2, 0.6)",
        },
        step={"position": "p", "velocity": "0 if p <= -1.2 and v < 0 else v"},
        task={
            "goal": f"position >= {flag} and velocity >= goal_velocity",
            "start": {"position": [-0.6, -0.4], "velocity": 0},
        },
        actions={"left": {"push": -1}, "coast": {"push": 0}, "right": {"push": 1}},
        **tables,
    )


def gym_mountain_car() -> Formulation:
    """MountainCar-v0. It has no Lyapunov function: `synthesize` finds one."""
    rounding = _within(round_position=1e-14, round_velocity=1e-14)
    return _mountain_car("gym-mountain-car", 0.001, 0.5, uncertain=rounding)


def gym_mountain_car_continuous() -> Formulation:
    """MountainCarContinuous-v0, which computes in float32, and whose limits so lie just outside the ranges."""
    rounding = _within(round_position=3e-7, round_velocity=3e-8)
    return _mountain_car("gym-mountain-car-continuous", 0.0015, 0.45, uncertain=rounding)


def gym_pendulum() -> Formulation:
    """Pendulum-v1, to be swung up and then kept within 0.3 rad of upright. A float32 torque is scaled in float32."""
    return Formulation(
        name="gym-pendulum",
        state={"theta": {"range": ["-pi", "pi"], "periodic": True}, "omega": [-8, 8]},
        input=_within(torque=2),
        sensor={"theta": 5e-8, "omega": 2.4e-7},
        uncertain=_within(round_theta=1e-10, round_omega=1e-7),
        define={"g": 10, "speed": "clip(omega + 0.075 * g * sin(theta) + 0.15 * torque + round_omega, -8, 8)"},
        step={"theta": "theta + 0.05 * speed + round_theta", "omega": "speed"},
        task={
            "property": "reaches_and_remains",
            "goal": "abs(theta) <= 0.3",
            "start": {"theta": ["-pi", "pi"], "omega": [-1, 1]},
        },
        actions={f"torque {torque}": {"torque": torque} for torque in range(-2, 3)},
        cost={"rate": "theta**2 + 0.1 * omega**2 + 0.001 * torque**2"},
    )
