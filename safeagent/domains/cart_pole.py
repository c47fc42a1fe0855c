"""The cart-pole of Riedmiller's paper: push left or right until the cart is centred and the pole is upright.

The paper gives the forces, the goal, the failure set and the horizon. The plant is the usual frictionless one of
Barto, Sutton and Anderson (1983), under Euler's rule.
"""

from safeagent.model.formulation import Formulation


def cart_pole() -> Formulation:
    """Starts are at rest, within `offset` metres and `tilt` degrees. `length` is half the pole's."""
    return Formulation(
        name="cart-pole",
        state={"x": [-2.4, 2.4], "v": [-20, 20], "theta": ["-45 * degree", "45 * degree"], "omega": [-20, 20]},
        input={"force": [-10, 10]},
        define={
            "cart": "1",
            "pole": "0.1",
            "length": "0.5",
            "offset": "1.5",
            "tilt": "20",
            "dt": "0.02",
            "degree": "pi / 180",
            "mass": "cart + pole",
            "push": "(force + pole * length * omega**2 * sin(theta)) / mass",
            "alpha": "(9.8 * sin(theta) - push * cos(theta)) / (length * (4/3 - pole * cos(theta)**2 / mass))",
            "accel": "push - pole * length * alpha * cos(theta) / mass",
        },
        step={"x": "x + dt * v", "v": "v + dt * accel", "theta": "theta + dt * omega", "omega": "omega + dt * alpha"},
        task={
            "goal": "abs(x) < 0.05 and abs(theta) < degree",
            "safe": "abs(x) <= 2.4 and abs(theta) <= 45 * degree",
            "start": {"x": ["-offset", "offset"], "v": 0, "theta": ["-tilt * degree", "tilt * degree"], "omega": 0},
        },
        actions={"left": {"force": -10}, "right": {"force": 10}},
        simulation={"horizon": 500},
        learning={
            "ranges": {"v": [-3, 3], "omega": [-3, 3]},
            "neural": {"scales": {"x": 0.5, "v": 0.5, "theta": 0.12, "omega": 0.5}},
        },
    )


def cart_pole_safe() -> Formulation:
    """No goal: one of the pushes keeps the state in an ellipsoid, which lies inside the safe set.

    It was found by maximising the volume, subject to a push that takes sampled points of its surface to V <= 0.995.
    """
    R = [[0.619, 0.408, 2.083, 0.471], [0, 0.428, 1.268, 0.387], [0, 0, 1.942, 0.276], [0, 0, 0, 0.255]]
    return cart_pole().replace(
        name="cart-pole-safe",
        define={"offset": "0.5", "tilt": "10", "R": R, "V": "sum((R @ [x, v, theta, omega])**2)"},
        task={"goal": None, "lyapunov": "V", "level": 1},
    )
