"""The three-link arm of Perkins (2002, section 6.3), to be brought to rest straight out.

Each link has length 1 and a unit mass at its end. Link 1 is level and turns about the vertical by q1; q2 raises
link 2, and q3 bends link 3 against it. A joint that meets its stop at ±pi loses its speed.
"""

from functools import cache
from typing import Any

import sympy as sp
from sympy.physics import mechanics

from safeagent.model.ecosystem import from_mechanics
from safeagent.model.formulation import Formulation

_JOINTS = (1, 2, 3)
_STARTS = [
    {"q1": x, "q2": y, "q3": f"-({y})", "w1": 0, "w2": 0, "w3": 0}
    for x in ("-pi", "-2 * pi / 3", "-pi / 3")
    for y in ("-pi / 2", "0", "pi / 2")
]
_DEFINE = {
    "g": "9.8",
    "duration": "1",
    "step": "0.01",
    "radius": "0.01",
    "k": "sqrt(2.01)",
    "joint(q, w)": "k * q**2 + 2 * q * w + k * w**2",  # The Riccati solution for one joint under FL1.
    # Feedback linearisation: the torques that give the joints the accelerations a, b and c.
    **{f"torque{i}(a, b, c)": f"mass_{i}_1 * a + mass_{i}_2 * b + mass_{i}_3 * c + bias_{i}" for i in _JOINTS},
}


@cache
def _equations_of_motion() -> Any:
    q, w = mechanics.dynamicsymbols("q1:4"), mechanics.dynamicsymbols("w1:4")
    torques, gravity = sp.symbols("tau1:4"), sp.Symbol("g")
    frame = ground = mechanics.ReferenceFrame("ground")
    end = mechanics.Point("base")
    end.set_vel(ground, 0)
    bodies, loads = [], []
    for i in range(3):
        axis = frame.z if i == 0 else -frame.y
        link = frame.orientnew(f"link{i}", "Axis", (q[i], axis))
        link.set_ang_vel(frame, w[i] * axis)
        joint, end = end, end.locatenew(f"end{i}", link.x)
        end.v2pt_theory(joint, ground, link)
        bodies.append(mechanics.Particle(f"mass{i}", end, 1))
        loads += [(end, -gravity * ground.z), (link, torques[i] * axis), (frame, -torques[i] * axis)]
        frame = link
    method = mechanics.KanesMethod(ground, q, w, kd_eqs=[x.diff() - v for x, v in zip(q, w, strict=True)])
    method.kanes_equations(bodies, loads)
    return method


def _law(stiffness: str, damping: str, target: tuple[str, ...] = ("0", "0", "0")) -> dict[str, Any]:
    wanted = ", ".join(f"-{stiffness} * (q{i} - ({target[i - 1]})) - {damping} * w{i}" for i in _JOINTS)
    return {f"tau{i}": f"torque{i}({wanted})" for i in _JOINTS}


def _arm(name: str, descending: bool, noisy: bool) -> Formulation:
    actions = {
        "FL1": _law("1", "k"),
        "FL2": _law("2", "sqrt(4.04)"),
        "FL3": _law("0.5", "sqrt(1.0025)"),
        "FL4": _law("1", "k", ("0", "-pi / 2", "pi")) | {"tau1": "0"},  # These two fold the arm, and let it spin.
        "FL5": _law("1", "k", ("0", "pi / 2", "-pi")) | {"tau1": "0"},
    }
    for action in list(actions)[1:] if descending else ():
        actions[action]["descend"] = {"fallback": "FL1", "rate": 0.1, "above": 0.1}
    angles = {f"q{i}": {"range": ["-pi", "pi"], "stops": f"w{i}"} for i in _JOINTS}
    tables = from_mechanics(
        _equations_of_motion(),
        state=angles | {f"w{i}": [-10, 10] for i in _JOINTS},
        input={f"tau{i}": ["-inf", "inf"] for i in _JOINTS},
        define=_DEFINE,
    )
    if noisy:
        tables["define"] |= {"shake": "0.2", "sample": "duration / ceil(duration / step)"}
        tables["noise"] = {f"kick{i}": {"normal": 1} for i in _JOINTS}
        tables["flow"] |= {f"q{i}": f"w{i} * (1 + shake * kick{i} / sqrt(sample))" for i in _JOINTS}
    return Formulation(
        name=name,
        **tables,
        timing={"duration": "duration"},
        task={
            "property": "reaches_by_chance" if noisy else None,
            "lyapunov": "joint(q1, w1) + joint(q2, w2) + joint(q3, w3)",
            "goal": "q1**2 + q2**2 + q3**2 + w1**2 + w2**2 + w3**2 <= radius**2",
            "start": _STARTS,
            "require": "all" if descending else "some",
        },
        actions=actions,
        # Torque is charged for what it differs from that which holds the arm straight out.
        cost={"rate": "q1**2 + q2**2 + q3**2 + tau1**2 + (tau2 - 3 * g)**2 + (tau3 - g)**2"},
        simulation={"step": "step", "horizon": 250},
        learning={
            "layers": 20,
            "bins": 5,
            "ranges": {f"q{i}": [-3.2, 3.2] for i in _JOINTS} | {f"w{i}": [-5, 5] for i in _JOINTS},
        },
    )


def arm_free() -> Formulation:
    """Formulation 1 of Table 7.3: FL1 to FL5, of which only the first is sure to descend."""
    return _arm("arm-free", descending=False, noisy=False)


def arm_descending() -> Formulation:
    """Formulation 2: FL1, and LD[FL2] to LD[FL5], which fall back on FL1 wherever they would not descend."""
    return _arm("arm-descending", descending=True, noisy=False)


def arm_noisy_free() -> Formulation:
    """Formulation 1, with noise on each angle in proportion to its speed (section 6.3.3)."""
    return _arm("arm-noisy-free", descending=False, noisy=True)


def arm_noisy_descending() -> Formulation:
    """Formulation 2, with that noise."""
    return _arm("arm-noisy-descending", descending=True, noisy=True)
