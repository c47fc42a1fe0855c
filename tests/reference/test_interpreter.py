"""The interpreter itself, against what can be worked out by hand."""

import ast
import math
from pathlib import Path

import pytest
from flint import fmpq

from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import ZERO, Undecided, Undefined, precise
from tests.reference.meaning.moment import Moment, judge, law_of
from tests.reference.meaning.system import Draw, System
from tests.reference.meaning.task import Task

CALM = [Draw()] * 4
PUSHED = {"input": {"u": [-1, 1]}, "actions": {"push": {"u": 1}}}


@pytest.fixture(autouse=True)
def _precision():
    with precise():
        yield


def at(**values):
    return {"time": ZERO} | {name: fmpq(value) for name, value in values.items()}


def value(text, action=None, state=None, **tables):
    system = System({"state": {"x": [-9, 9]}} | tables)
    return Moment(system, state or at(x=0), law_of(system, action), CALM).number(text)


def test_it_imports_nothing_of_the_product():
    for path in (Path(__file__).parent / "meaning").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else []
            modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            assert all(m.startswith("tests.reference.meaning") for m in modules if m.startswith(("safeagent", "tests")))


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("0.1 + 0.2 == 0.3", 1),
        ("100 * 29 // 100", 29),
        ("-7 % 3 + -7 // 2", -2),
        ("−3² ÷ 2 × 4  # in print", -18),
        ("2^3^2", 512),
        ("1 < 2 < 2", 0),
        ("3 if x == 0 else 1 / x", 3),
        ("x != 0 and 1 / x > 1", 0),
        ("[1, 2] @ [[0, 1], [2, 0]].T @ [1, 1]", 4),
        ("norm([3, 4]) + sum(max(row) for row in [[1, 2], [4, 3]])", 11),
    ],
)
def test_numbers_are_exact(text, right):
    assert value(text) == right


@pytest.mark.parametrize("text", ["x / x", "0 * log(x)", "sqrt(x - 1)**2", "(x - 8)**(1/3)", "x**-1", "1 % x"])
def test_what_would_simplify_is_still_undefined(text):
    with pytest.raises(Undefined):
        value(text)


def test_a_comparison_that_no_ball_settles_is_left_open():
    with pytest.raises(Undecided):
        value("sin(pi) == 0")


def test_each_step_has_its_own_input():
    loop = {"input": {"u": [-9, 9]}, "step": {"x": "-x + u"}, "actions": {"wild": {"u": "-x"}}}
    assert value("next(next(x))", "wild", at(x=1), **loop) == 4


def test_a_rate_looks_forward_at_a_kink_and_is_undefined_at_a_jump():
    assert value("rate(abs(x))", flow={"x": -2}) == 2
    assert abs(value("rate(rate(sin(x)))", state=at(x=1), flow={"x": 1}) + math.sin(1)) < 1e-15
    assert (
        judge(System({"state": {"x": [0, 1]}, "flow": {"x": 1}}), {"show": "rate(floor(x)) < 1"}, at(x=1), CALM)
        == "undefined"
    )


def test_a_reset_comes_before_the_end_stop():
    states = {"x": {"range": [0, 1], "stops": "v"}, "v": [-9, 9]}
    system = System({"state": states, "step": {"x": "x + v", "v": "v"}, "reset": {"v": "v + x"}})
    assert system.step(at(x=0, v="1/2"), {}, Draw()) == at(x="1/2", v=1, time=1)
    assert system.step(at(x=0, v=2), {}, Draw()) == at(x=1, v=0, time=1)


def test_a_delayed_input_arrives_late():
    tables = {"state": {"x": [-9, 9]}, "step": {"x": "x + u"}, "timing": {"delay": 2, "duration": 3}, **PUSHED}
    outcome = Task(System(tables)).act("push", at(x=0, u_1="1/2", u_2="1/4"), CALM)
    assert outcome.state == at(x="7/4", u_1=1, u_2=1, time=3)


def test_a_flow_follows_its_closed_form_and_is_watched_between_samples():
    tables = {"state": {"x": [-2, 2], "v": [-2, 2]}, "flow": {"x": "v", "v": "-x"}, "timing": {"period": 3}}
    outcome = Task(System(tables | {"task": {"safe": "x <= 0.5"}}), flow.FINE).act("run", at(x=0, v=1), CALM)
    assert abs(float(outcome.state["x"]) - math.sin(3)) < 1e-11
    assert outcome.faults == {"unsafe"}


def test_a_sliding_mode_stays_on_its_surface():
    outcome = Task(System({"state": {"x": [-2, 2]}, "flow": {"x": "-sign(x)"}})).act("run", at(x="1/3"), CALM)
    assert outcome.state["x"].contains(0) and outcome.state["x"].rad() < 0.03
