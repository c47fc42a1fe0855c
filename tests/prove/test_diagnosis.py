"""What a verdict says is true, and names its cause."""

import pytest

import safeagent as sa
from safeagent.prove.effort import Effort
from safeagent.prove.schedule import MILLISECOND
from safeagent.prove.verification import decide

SQUARE = {"lyapunov": "x**2", "goal": "abs(x) <= 0.01"}


def reason(**tables):
    verdict = sa.verify(sa.Formulation(**{"state": {"x": [-8, 8]}} | tables), jobs=1)
    assert verdict.status == "refuted", verdict
    return verdict.reason


@pytest.mark.parametrize(
    ("rate", "words"),
    [
        ("-x^(1/3)", "sign(x) * abs(x)**(1/3)"),
        ("-x * (1 + sqrt(x))", "In flow.x, sqrt(x) is undefined"),
        ("-x * (1 + log(x + 4)**2)", "In flow.x, log(x + 4) is undefined"),
    ],
)
def test_what_is_undefined_is_named(rate, words):
    assert words in reason(flow={"x": rate}, task=SQUARE)


def test_a_branch_that_is_not_taken_is_not_blamed():
    found = reason(claims=[{"show": "(sqrt(x - 9) if x > 8.5 else 1) / (x - 1)**2 > 0"}])
    assert "/ (x - 1)**2 is undefined" in found


def test_an_input_beyond_its_limits_is_named():
    tables = {"input": {"u": [-1, 1]}, "step": {"x": "x + u"}, "actions": {"home": {"u": "-x / 2"}}}
    assert "needs u in [-1, 1]" in reason(**tables, task=SQUARE)


def test_a_slow_fall_names_the_two_settings_that_decide_it():
    found = reason(state={"x": [-1, 1]}, flow={"x": "-x**7"}, task=SQUARE)
    assert "min_drop" in found and "duration" in found


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"start": {"x": 9}, "safe": "x < 20"}, "out of range"),
        ({"start": {"x": 3}, "safe": "x < 2"}, "is unsafe."),
        ({"start": {"x": 3}, "level": 4}, "above the level: L = 9, and the level is 4."),
    ],
)
def test_a_bad_start_says_which_condition_it_fails(task, words):
    assert words in reason(step={"x": "x / 2"}, task=SQUARE | task)


def test_a_state_that_was_not_decided_is_not_said_to_fail_and_no_goal_is_invented():
    """The field is tangent to the ring at some points of its edge, and never leaves it."""
    ring = sa.Formulation(
        state={"x": [-2, 2], "y": [-2, 2]},
        flow={"x": "x - y - x*(x^2 + 2*y^2)", "y": "x + y - y*(x^2 + y^2)"},
        task={"safe": "4/5 <= x^2 + y^2 <= 1"},
    )
    verdict = decide(ring, Effort(method="flow").limited_to(50 * MILLISECOND))
    assert (
        verdict.status == "unknown"
        and verdict.shares == {"run": 1}
        and verdict.failures == {}
        and "goal" not in str(verdict)
    )


def test_an_action_that_only_the_worst_disturbance_defeats_is_seen_to_fail():
    formulation = sa.Formulation(
        state={"x": [-1, 4]},
        input={"u": [-1, 0]},
        uncertain={"w": [-0.2, 0.2]},
        step={"x": "x + u + w"},
        actions={"firm": {"u": -0.5}, "weak": {"u": -0.1}},
        task={"lyapunov": "x", "goal": "x <= 0", "start": {"x": 3}},
    )
    verdict = sa.verify(formulation, jobs=1)
    assert verdict.shares["firm"] == 1 and verdict.shares["weak"] < 0.1 and list(verdict.failures) == ["weak"]


def spring(level):
    """The law reaches its limit where x + v = 1, which the circle x**2 + v**2 = 1/2 touches."""
    return sa.Formulation(
        state={"x": [-3, 3], "v": [-3, 3]},
        input={"u": [-1, 1]},
        flow={"x": "v", "v": "u"},
        actions={"pd": {"u": "-x - v"}},
        task={"lyapunov": "x**2 + v**2", "level": level, "start": {"x": 0.1, "v": 0}},
    )


@pytest.mark.parametrize("level", [0.1, 0.49999, 2])
def test_the_largest_level_heeds_the_limits_of_the_inputs_and_is_never_below_one_that_is_proved(level):
    verdict = sa.largest_level(spring(level), jobs=1)
    assert (level if level < 0.5 else 0) <= verdict.largest_level and 0.499 < verdict.largest_level <= 0.5
    assert "highest level that was proved" in str(verdict)


def test_a_table_states_the_part_of_the_goal_that_it_keeps():
    formulation = sa.Formulation(
        state={"x": [-3, 3]},
        input={"u": [-1, 1]},
        step={"x": "x + u"},
        actions={"left": {"u": -0.4}, "stay": {"u": 0, "when": "x < 1"}, "home": {"u": "-x / 2", "when": "abs(x) < 1"}},
        task={"property": "reaches_and_remains", "goal": "abs(x) <= 0.5 or x >= 2", "start": {"x": 2.5}},
    )
    text = str(sa.synthesize(formulation, jobs=1, method="table", refine=0))
    low, high = map(float, text.split("lies within x in [")[1].split("]")[0].split(","))
    assert -0.5 <= low < 0 < high <= 0.5 and "may pass through the rest of the goal" in text
