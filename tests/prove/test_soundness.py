"""Traps whose right verdict is known, and forged evidence."""

from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Equilibrium, Proof, Tree
from safeagent.check.rules.actions import rule
from safeagent.check.rules.chance import chance_of
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import for_claim
from safeagent.model import graph as g
from safeagent.model.calculus import derivative
from safeagent.prove.effort import Effort
from safeagent.prove.pointwise import Attempt

ANGLE = {"range": ["-pi", "pi"], "periodic": True}
DOWN = {"lyapunov": "x", "goal": "x <= 0"}
HALVED = {"lyapunov": "y", "goal": "y <= 0.1"}


def whole(low, high):
    return {"range": [low, high], "integer": True}


def flowing(rate, span=(-1, 1), **task):
    return {"state": {"x": span}, "flow": {"x": rate}, "task": task}


def turning(rate):
    return {"state": {"x": [0, 1], "t": ANGLE}, "flow": {"x": -1, "t": rate}, "task": DOWN}


def measuring(span):
    """y falls only while the law's idea of t is near the truth."""
    return {"state": {"t": span, "y": [0, 1]}, "sensor": {"t": 0.1}, "input": {"u": [-4, 4]}} | {
        "flow": {"t": 0, "y": "-y * (1 - abs(u - t))"},
        "actions": {"copy": {"u": "t"}},
        "task": HALVED,
    }


def coasting(**task):
    """It hits an end stop at x = 1."""
    state = {"x": {"range": [0, 1], "stops": "v"}, "v": [-1, 2]}
    return {"state": state, "flow": {"x": "v", "v": "1 - v"}, "task": {"lyapunov": "-x", "safe": "v >= 0.5"} | task}


def pressing(rate):
    """x is held at its limit."""
    state = {"x": {"range": [1, "inf"], "saturate": True}, "y": [1, "inf"]}
    return {"state": state, "flow": {"x": "-y**4", "y": rate}, "task": {"safe": "y >= 1"}}


def side_by_side(goal, safe="v >= -1"):
    """From x = y with v = w = 1, both stops are hit at once."""
    state = {"x": {"range": [0, 1], "stops": "v"}, "y": {"range": [0, 1], "stops": "w"}, "v": [-1, 2], "w": [-1, 2]}
    task = {"lyapunov": "100 * ((v - 1)**2 + (w - 1)**2) - x", "level": 1, "goal": goal, "safe": safe}
    return {"state": state, "flow": {"x": "v", "y": "w", "v": "1 - v", "w": "1 - w"}, "task": task}


def stopped(rate):
    """The stop holds v at zero, which is not its limit."""
    state = {"x": {"range": [0, 1], "stops": "v"}, "v": {"range": [-1, "inf"], "saturate": True}, "y": [1, "inf"]}
    return {"state": state, "flow": {"x": "v", "v": "-y**4", "y": rate}, "task": {"safe": "y >= 1"}}


def held_still(rate):
    """The stop keeps v at exactly zero, where y has this rate."""
    state = {"x": {"range": [0, 1], "stops": "v"}, "v": {"range": ["-inf", "inf"]}, "y": ["-inf", 1]}
    return {"state": state, "flow": {"x": "v", "v": 1, "y": f"{rate} if v == 0 else -1"}, "task": {"safe": "y <= 1"}}


def rule_holds(tables):
    core = sa.Formulation(**tables).core
    task = core.tasks[0]
    delta = None if task.goal is None else Fraction(1, 1000)
    parts = rule(Duty(core, task, core.actions[0], None, core.disturbances), delta, derivative)
    return parts is not None and all(isinstance(Attempt(ob, Effort()).decide(1e9), Proof) for ob in parts.values())


# Continuous feedback: a true task, and a false one that is nearly the same.
RULES = {
    "an open wall is touched on entering the goal": (
        flowing(-1, safe="x >= 0", **DOWN),
        flowing(-1, safe="x > 0", **DOWN),
    ),
    "so is one of several parts": (
        flowing(-1, safe="x > -0.1 or x < -0.5", **DOWN),
        flowing(-1, safe="x > 0 or x < -0.5", **DOWN),
    ),
    "the path has no limit at the goal": (turning("1 / (x + 0.1)"), turning("1 / x")),
    "nor at a pole behind an if": (
        turning("1 / (x - 0.4) if x > 0.5 else 0"),
        turning("1 / (x - 0.5) if x > 0.5 else 0"),
    ),
    "a reset that changes nothing is undefined": (
        flowing(-1, lyapunov="x", goal="x <= -0.5"),
        flowing(-1, lyapunov="x", goal="x <= -0.5") | {"reset": {"x": "sqrt(x)**2"}},
    ),
    "a measured angle is wrapped": (measuring(["-pi", "pi"]), measuring(ANGLE)),
    "a solution is not unique": (flowing("sqrt(abs(x)) - 0.1", safe="x <= 0"), flowing("sqrt(abs(x))", safe="x <= 0")),
    "a wall is flat where it is crossed": (flowing("-x - 0.5", safe="x <= 0"), flowing(1, safe="x**3 <= 0")),
    "only a Lipschitz field may rest on a wall": (flowing("x * (1 - x)", [0, 2]), flowing("-sqrt(abs(x)) - x", [0, 2])),
    "nor may a field that switches": (flowing("-x", [0, 2]), flowing("-x if x >= 0 else -1", [0, 2])),
    "a wall is one point": (flowing("-x", safe="x < 0.3"), flowing("0.9 - x", safe="x != 0.3")),
    "L falls on both sides of a sliding mode, and not along it": (
        flowing("-1 if x >= -0.5 else 1", lyapunov="abs(x + 0.5)", goal="abs(x + 0.5) <= 0.1"),
        flowing("-1 if x >= -0.5 else 1", lyapunov="abs(x + 0.5)", goal="x <= -0.9"),
    ),
    "a limit stops the descent": (
        flowing(-1, {"range": [-1, 1], "saturate": True}, lyapunov="x", goal="x <= -0.9"),
        flowing(-1, {"range": [-1, 1], "saturate": True}, lyapunov="x", goal="x <= -2"),
    ),
    "a stop is hit on entering the goal": (coasting(goal="x >= 0.99"), coasting(goal="x >= 1")),
    "a state that is held does not make up for one that escapes": (pressing("y"), pressing("y**3")),
    "two stops are hit at once, and each alone would enter the goal": (
        side_by_side("x >= 0.9 or y >= 0.9"),
        side_by_side("abs(v - w) >= 0.5"),
    ),
    "two stops are hit at once, and each alone would be safe": tuple(
        side_by_side("x >= 1 or y >= 1", f"v + w >= {least}") for least in (-0.5, 0.5)
    ),
    "a stopped velocity does not make up for a state that escapes": (stopped("1"), stopped("1 + (v + 1) * y**2")),
    "a stop holds its velocity on a switch": (held_still(-2), held_still(2)),
    "L jumps at the seam": (flowing(-1, ANGLE, safe="x <= 3", **DOWN), flowing(-1, ANGLE, lyapunov="x", goal="x >= 9")),
}


@pytest.mark.parametrize("name", RULES)
def test_the_rule_for_continuous_feedback_tells_a_trap_from_its_twin(name):
    true, false = RULES[name]
    assert rule_holds(true) and not rule_holds(false)


def starting(step, start, high=2, **task):
    task = task or {"goal": "x <= 0.1"}
    return {"state": {"x": [0, high]}, "step": {"x": step}, "task": {"lyapunov": "x", "start": start, **task}}


def claiming(show, state, flow):
    return {"state": state, "flow": flow, "claims": [{"show": show}]}


TRUE = {
    "no start is rational": starting("x / 2 if x < 1.5 else x", "x**2 == 2", 10),
    "the highest start is not attained": starting("x / 2 if x <= 1 else 2", "x < 1"),
    "the highest start is irrational": starting("x / 2 if x**2 <= 2 else 2", "x**2 <= 2"),
    "the distance passes L just above the level": starting("x / 2", {"x": 1}, decay=0.1, distance="x**2"),
    "one measurement decides what is offered": {
        "state": {"x": [-1, 1], "y": [0, 1]},
        "input": {"u": [0, 2]},
        "sensor": {"x": 0.1},
        "step": {"x": "x / 2", "y": "y / 2 + u / 1000"},
        "actions": {"a": {"u": "x", "when": "x >= 0"}, "b": {"u": "-x", "when": "x < 0"}},
        "task": HALVED,
    },
    "atan2 has a rate on the diagonals": claiming(
        "rate(atan2(y, x)) > 0.5", {"x": [0.5, 1], "y": [-1, 1]}, {"x": "-y", "y": "x"}
    ),
    "an if on a sign switches only where the sign does": claiming(
        "rate(x if sign(v - 2) == -1 else 0) == 1", {"x": [-1, 1], "v": [-1, 1]}, {"x": 1, "v": 1}
    ),
    "an if does not switch where another part settles it": claiming(
        "rate(0 if x > 2 and v > 0 else x) == 1", {"x": [-1, 1], "v": [-1, 1]}, {"x": 1, "v": 1}
    ),
    "an if on a state that is still does not switch": claiming(
        "rate((1 if n == 0 else 2) * x**2) <= 0", {"x": [-1, 1], "n": whole(0, 1)}, {"x": "-x", "n": 0}
    ),
}


@pytest.mark.parametrize("name", TRUE)
def test_what_is_true_is_not_refuted(name):
    verdict = sa.verify(sa.Formulation(**TRUE[name]), 3)
    assert verdict.status != "refuted", verdict
    if verdict:
        sa.check_certificate(verdict.certificate, jobs=1)


FALSE = {
    "a given reads a law that is undefined": {
        "state": {"x": [-1, 1]},
        "input": {"u": [0, 1]},
        "flow": {"x": "u"},
        "actions": {"root": {"u": "sqrt(x)"}},
        "claims": [{"action": "root", "given": ["u > 0.5"], "show": "x > 0"}],
    },
    "atan2 has no rate where it jumps": claiming(
        "rate(atan2(y, x)) > 0.5", {"x": [-1, -0.5], "y": [-1, 1]}, {"x": "-y", "y": "x"}
    ),
    "an if on a sign does switch where the sign does": claiming(
        "rate(x if sign(v - 1) <= 0 else 0) == 1", {"x": [-1, 1], "v": [-1, 1]}, {"x": 1, "v": 1}
    ),
    "an if does switch where no other part settles it": claiming(
        "rate(0 if x < 2 and v > 1 else x) == 1", {"x": [-1, 1], "v": [-1, 1]}, {"x": 1, "v": 1}
    ),
    "an if on a state that moves does switch": claiming("rate(1 if x == 0 else 2) == 0", {"x": [-1, 1]}, {"x": 1}),
    "a measured angle is wrapped": measuring(ANGLE)
    | {"flow": None, "step": {"t": "t", "y": "y / 2 if abs(u - t) < 1 else y"}},
}


@pytest.mark.parametrize("name", FALSE)
def test_what_is_false_is_refuted(name):
    assert sa.verify(sa.Formulation(**FALSE[name]), 60).status == "refuted"


@pytest.mark.parametrize(
    "dynamics",
    [
        {"step": {"t": "t", "y": "y * k"}, "timing": {"duration": 2}},
        {"flow": {"t": 0, "y": 0}, "reset": {"y": "y * k"}, "timing": {"period": 0.1}},
    ],
)
def test_a_margin_past_the_seam_stands_for_the_states_on_the_other_side(dynamics):
    """No action lowers y both at t = 0.99 and at t = 0.01, and the sensor cannot tell those apart."""
    formulation = sa.Formulation(
        state={"t": {"range": [0, 1], "periodic": True}, "y": [0, 1]},
        sensor={"t": 0.05},
        input={"u": [0, 1]},
        define={"k": "0.1 + 1.7 * abs(u - t)"},
        actions={"low": {"u": 0.25}, "high": {"u": 0.75}},
        task=HALVED,
        **dynamics,
    )
    assert not sa.verify(formulation, 2)


def test_a_field_that_only_touches_a_wall_and_a_level_set_may_leave_both():
    """The region is the origin alone, and the circle through it is followed out of the safe set."""
    task = {"lyapunov": "(x - 1)**2 + y**2", "level": 1, "safe": "x <= 0", "start": {"x": 0, "y": 0}}
    assert not rule_holds({"state": {"x": [-3, 3], "y": [-3, 3]}, "flow": {"x": "-y", "y": "x - 1"}, "task": task})


def test_a_rewrite_may_not_divide_where_an_if_avoided_it():
    false = sa.Formulation(state={"n": whole(0, 1)}, claims=[{"show": "(1 / n if n > 0 else 3) < 2"}])
    n, gap = false.core.symbols[0], for_claim(false.core, false.core.claims[0]).show.args[0]
    tree = Tree(np.zeros(1), np.ones(1), np.array([0, -1, -1], np.int8), np.zeros(1))
    forged = Proof("boxes", tree, rewrites=(gap, gap + 5 * (n * g.call("inv", n) - 1)))
    with pytest.raises(sa.InvalidCertificate, match="not an identity"):
        sa.check_certificate(sa.Certificate(false, (forged,)))


def test_an_equilibrium_may_not_lie_between_whole_numbers():
    """The gap is concave at n = 1, the one whole number within the radius, and not all the way from 1/2."""
    show = "(2 * n - 1)**2 * (2 * (2 * n - 1) - (2 * n - 1)**2 - 0.5) <= 0"
    false = sa.Formulation(state={"n": whole(1, 2)}, claims=[{"given": ["n <= 1"], "show": show}])
    assert sa.verify(false).status == "refuted"
    around = Equilibrium({"n": Fraction(1, 2)}, {"n": Fraction(1)})
    with pytest.raises(sa.InvalidCertificate, match="real variables"):
        tree = Tree(np.ones(1), np.full(1, 2.0), np.array([0, -1, -1], np.int8), np.ones(1))
        sa.check_certificate(sa.Certificate(false, (Proof("boxes", tree, equilibrium=around),)))


@pytest.mark.parametrize(
    ("change", "certain"),
    [
        ({}, True),
        ({"state": {"z": ["-inf", "inf"]}, "flow": {"z": "max(n - 9, 0) * z**2"}}, False),
        ({"actions": {"push": {"u": "-1 if x > 0.1 else -9"}}}, False),
    ],
    ids=["closed", "large noise can escape", "large noise can break a limit"],
)
def test_the_goal_is_certain_in_the_end_only_if_no_noise_can_do_harm(change, certain):
    formulation = sa.Formulation(
        state={"x": {"range": [0, 4], "saturate": True}},
        input={"u": [-1, 1]},
        noise={"n": {"normal": 0.1}},
        flow={"x": "u + n"},
        timing={"period": 0.1, "duration": 0.2},
        actions={"push": {"u": -1}},
        task={"lyapunov": "x", "goal": "x <= 0.5"},
    )
    proved = sa.verify(formulation).certificate
    claimed = sa.Certificate(formulation.replace(**change), (), proved.tasks, proved.deviations)
    assert (chance_of(claimed).retries is not None) == certain
