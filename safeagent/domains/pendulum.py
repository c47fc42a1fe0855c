"""The pendulum swing-up of Perkins (2002). theta is 0 upright, and the torque is too weak to lift it directly."""

from typing import Any

from safeagent.model.formulation import Formulation

# MEA(w), the modified energy ascent of section 6.1, pushes along the motion with the torque w. It halves the torque
# where gravity could balance it, within `band(w)` of those angles.
_PUMP = {
    "u_max": "0.2222",
    "duration": "1",
    "period": "0.01",
    "energy": "1 + cos(theta) + omega**2 / 2",
    "band(w)": "(asin(w) - asin(w / 2)) / 2",
    "near(centre, w)": "abs(theta - centre) <= band(w)",
    "forward": "omega > 0 or (omega == 0 and theta >= 0)",
    "stalls_forward(w)": "0 < omega <= 0.1 and (near(asin(w) - pi, w) or near(-asin(w), w))",
    "stalls_back(w)": "-0.1 <= omega < 0 and (near(pi - asin(w), w) or near(asin(w), w))",
    "mea(w)": "(w / 2 if stalls_forward(w) else w) if forward else (-w / 2 if stalls_back(w) else -w)",
}

# With energy 2 the pendulum coasts to the top. `swing` is the time until it is within `top` of it, which is where
# theta² + omega² = 0.01². If it is moving away, it goes the long way round.
_SWING = {
    "top": "0.00707107518",
    "angle": "max(abs(theta), top)",
    "climb(a)": "log(tan(a / 4))",
    "coast": "(climb(angle) if theta * omega < 0 else -climb(angle)) - climb(top)",
    "swing": "0 if abs(theta) <= top else period * ceil(coast / period)",
}

# A lower bound on the time to the top. With s = sin(|theta| / 2) and energy at most 2, the first term falls at a rate
# of at most s, and the others at most 1 - s. `lag` allows for a sample that overshoots the energy; the 0.001 keeps
# the root smooth at rest.
_PUMPING_TIME = "(2 - sqrt(2 * energy + 0.001)) / u_max"
_TIME_TO_TOP = f"{_PUMPING_TIME} + climb(angle + lag) - climb(top + lag) - (angle - top) / 2"

_MEA = {"full": {"u": "mea(u_max)"}, "half": {"u": "mea(u_max / 2)"}}
_PLUS, _MINUS = {"plus": {"u": "u_max"}}, {"minus": {"u": "-u_max"}}
_HANGING = {"theta": "pi", "omega": 0}
_CLIPPED = {"range": [-4, 4], "saturate": True}
_LEARNING = {"layers": 10, "bins": 24, "ranges": {"omega": [-4.01, 4.01]}}


def _pendulum(name: str, omega: Any, define: dict[str, str], **tables: Any) -> Formulation:
    common = {
        "state": {"theta": {"range": ["-pi", "pi"], "periodic": True}, "omega": omega},
        "input": {"u": ["-u_max", "u_max"]},
        "define": _PUMP | define,
        "flow": {"theta": "omega", "omega": "sin(theta) + u"},
        "timing": {"period": "period", "duration": "duration"},
        "simulation": {"horizon": 999},
        "learning": _LEARNING,
    }
    return Formulation(name=name, **(common | tables))


def _to_energy(name: str, actions: dict[str, Any], require: str = "some") -> Formulation:
    return _pendulum(
        name,
        [-2.5, 2.5],
        _SWING | {"lag": "1.5 * u_max * period"},
        task={"lyapunov": "2 - energy", "goal": "energy >= 2", "start": _HANGING, "require": require},
        actions=actions,
        cost={"terminal": "swing"},
        search={"heuristic": _TIME_TO_TOP},
    )


def pendulum_descending() -> Formulation:
    """Formulation 1 of Table 7.1: both actions raise the energy."""
    return _to_energy("pendulum-descending", _MEA, require="all")


def pendulum_mixed() -> Formulation:
    """Formulation 2: those two, and the constant torques."""
    return _to_energy("pendulum-mixed", _MEA | _MINUS | _PLUS)


def pendulum_torques() -> Formulation:
    """Formulation 3: the constant torques alone, for which the thesis has no guarantee."""
    return _to_energy("pendulum-torques", _PLUS | _MINUS)


def pendulum_lqr() -> Formulation:
    """Formulation 4: all the way to the top, with a saturating linear regulator. It has no Lyapunov function."""
    return _pendulum(
        "pendulum-lqr",
        _CLIPPED,
        {},
        task={"goal": "theta**2 + omega**2 <= 0.01**2", "start": _HANGING},
        actions=_PLUS | _MINUS | {"balance": {"u": "clip(-2.4142 * theta - 2.1974 * omega, -u_max, u_max)"}},
        # The time to gain or lose the energy. The cap is for high speeds, where the limit on omega also brakes.
        search={"heuristic": f"abs(max({_PUMPING_TIME}, -1 / u_max))"},
    )


def _noisy(name: str, laws: dict[str, str], **task: Any) -> Formulation:
    """Section 8.3: noise shakes the angle, and each second away from upright costs 1. A trial has no end."""
    return _pendulum(
        name,
        _CLIPPED,
        {
            "duration": "0.25",
            "shake": "0.1",
            "slack": "0.001",
            "upright": "abs(theta) < 0.5 and abs(omega) < 0.3",
            "to_two": "mea(u_max) if energy < 2 - slack else -sign(omega) * u_max if energy > 2 + slack else 0",
        },
        noise={"kick": {"normal": 1}},
        reset={"theta": "theta + shake * sqrt(period) * kick"},
        task={"start": _HANGING} | task,
        actions={action: {"u": law} for action, law in laws.items()},
        cost={"rate": 0, "sample": "0 if upright else period", "discount": 0.95},
    )


_THREE = {"plus": "u_max", "zero": "0", "minus": "-u_max"}


def pendulum_noisy_torques() -> Formulation:
    """Formulation 1 of Table 8.3: three constant torques."""
    return _noisy("pendulum-noisy-torques", _THREE)


def pendulum_noisy_mixed() -> Formulation:
    """Formulation 2: full and half torques."""
    laws = {"plus": "u_max", "half_plus": "u_max / 2", "zero": "0", "half_minus": "-u_max / 2", "minus": "-u_max"}
    return _noisy("pendulum-noisy-mixed", laws)


def pendulum_noisy_descending() -> Formulation:
    """Formulation 3: the agent chooses only while upright. Elsewhere MEto2 steers the energy to 2."""
    return _noisy(
        "pendulum-noisy-descending",
        {action: f"{torque} if upright else to_two" for action, torque in _THREE.items()},
        property="returns_by_chance",
        lyapunov="abs(energy - 2)",
        goal="upright or abs(energy - 2) <= 0.01",  # Wider than `slack`, which one sample can step across.
        level=8,  # Every state.
        require="all",
    )


def pendulum_unknown_length() -> Formulation:
    """Section 9.2: swing through the top. MEA is tuned for length 1, and LL has nine guesses at the energy."""
    guesses = [1 + k / 4 for k in range(9)]
    candidates = {f"length {n:g}": f"-({n} * (1 + cos(theta)) + {n}**2 * omega**2 / 2)" for n in guesses}
    cells = {"bins": 80, "ranges": {"theta": [-4, 4], "omega": [-4, 4]}}
    return _pendulum(
        "pendulum-unknown-length",
        [-4, 4],
        {"length": "1", "energy": "length * (1 + cos(theta)) + length**2 * omega**2 / 2", "band(w)": "0.1"},
        flow={"theta": "omega", "omega": "sin(theta) / length + u / length**2"},
        # No swing from rest gains this much energy before the top. The second clause only gives L a floor.
        task={"lyapunov": "-energy", "goal": "abs(theta) < 0.1 or energy >= 2 * length + 9 * u_max", "start": _HANGING},
        actions=_PLUS | _MINUS | {"pump": {"u": "mea(u_max)"}},
        learning=_LEARNING | {"ll": {"candidates": candidates, "delta": 1e-5} | cells},
    )
