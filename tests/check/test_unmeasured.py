"""No proof may choose among actions by a state that is not measured."""

from dataclasses import replace

import pytest

import safeagent as sa

# Which way to push depends on the sign of x. The state w changes nothing.
SEEN = sa.Formulation(
    state={"x": [-2, 2], "w": [0, 1]},
    input={"u": [-1, 1]},
    step={"x": "x + u", "w": "w / 2"},
    task={"lyapunov": "abs(x)", "goal": "abs(x) <= 0.5"},
    actions={"left": {"u": -0.5}, "right": {"u": 0.5}},
)
BLIND = SEEN.replace(state={"x": {"range": [-2, 2], "measured": False}})
PARTLY = SEEN.replace(state={"w": {"range": [0, 1], "measured": False}})
NO_FUNCTION = {"lyapunov": None}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("prove", "task"), [(sa.verify, {}), (sa.verify, NO_FUNCTION | {"goal": None}), (sa.synthesize, NO_FUNCTION)]
)
def test_a_choice_that_needs_a_hidden_state_is_not_proved(prove, task, check):
    verdict = prove(BLIND.replace(task=task), jobs=1, check=check)
    assert verdict.status == "unknown" and "not measured: x" in verdict.reason


def test_the_checker_refuses_such_a_choice():
    with pytest.raises(sa.InvalidCertificate, match="not measured"):
        sa.check_certificate(replace(sa.verify(SEEN, jobs=1).certificate, formulation=BLIND))


def test_a_choice_by_what_is_measured_is_proved():
    assert sa.verify(PARTLY, jobs=1)
    by_sign = {"left": {"u": -0.5, "when": "x > 0"}, "right": {"u": 0.5, "when": "x <= 0"}}
    assert sa.verify(PARTLY.replace(actions=by_sign, task={"require": "all"}), jobs=1)


def test_one_action_that_serves_everywhere_needs_no_choice():
    assert sa.verify(BLIND.replace(step={"x": "x / 2 + u"}, actions={"wait": {"u": 0}}), jobs=1)
