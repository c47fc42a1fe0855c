"""A counterexample is confirmed only if the action surely fails there."""

from fractions import Fraction

import pytest

import safeagent as sa
from safeagent.check.refutation import defeats, refutes
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import for_claim


def defeat_at(formulation, *state):
    core = formulation.core
    point = dict(zip(core.symbols, map(Fraction, state), strict=True))
    found = defeats(Duty(core, core.tasks[0], core.actions[0], None, ()), point, 1)
    return found and found.kind


def test_a_limit_that_holds_a_state_still_is_no_failure_to_decay():
    """At x = 1 the limit holds x, so L = y**2 decays at the rate 2. Below the limit x grows, and L decays slower."""
    held = sa.Formulation(
        state={"x": {"range": [0, 1], "saturate": True}, "y": [-1, 1]},
        flow={"x": "1", "y": "-y"},
        task={"property": "approaches", "lyapunov": "x * y**2", "decay": 1.5},
    )
    assert defeat_at(held, "1", "1/2") is None
    assert defeat_at(held, "9/10", "1/2") == "decays too slowly"


@pytest.mark.parametrize(
    ("when", "kind"),
    [("sin(x)**2 + cos(x)**2 < 1", None), ("sin(x)**2 + cos(x)**2 < 2", "unsafe"), ("x < 0", "not offered")],
)
def test_an_action_that_may_not_be_offered_does_not_refute_that_all_must_keep(when, kind):
    formulation = sa.Formulation(
        state={"x": [-1, 1]},
        input={"u": [-9, 9]},
        step={"x": "u"},
        task={"require": "all"},
        actions={"away": {"u": 5, "when": when}, "home": {"u": 0}},
    )
    assert defeat_at(formulation, "1/2") == kind


@pytest.mark.parametrize("values", [[-1, 1], [-0.5, 0.5]])
@pytest.mark.parametrize("later", ["next(x)", "next(next(x))"])
def test_a_claim_is_about_only_the_values_that_a_finite_noise_takes(values, later):
    core = sa.Formulation(
        state={"x": [-2, 2]},
        noise={"z": {"finite": values}},
        step={"x": "z"},
        task={"within": 1, "risk": 0.01},
        claims=[{"show": f"{later} > 0.1"}],
    ).core
    ob = for_claim(core, core.claims[0])
    (z,) = ob.variables
    assert [refutes(ob, {z.symbol: Fraction(value)}) for value in (values[0], 0, values[1])] == [True, False, False]
