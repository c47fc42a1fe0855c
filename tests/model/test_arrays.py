"""Vectors and matrices, parameters and setpoints, and the files that hold them."""

import tomllib
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.arrays import element_names, items_of, shape_of
from safeagent.model.parse import Scope
from tests.model.test_meaning import claim_of, holds

VALUES = {"x": np.array([0.5, -2, 3]), "M": np.array([[1, -0.25, 2], [4, 0, -3]]), "s": np.array(1.5)}
POINT = {
    g.var(name): Fraction(number)
    for array, numbers in VALUES.items()
    for name, number in zip(element_names(array, numbers.shape), numbers.ravel(), strict=True)
}
NUMPY = {name: getattr(np, name) for name in ("sin", "abs", "clip", "where", "sum", "min", "max", "all", "any")}
NUMPY |= {"norm": np.linalg.norm, "array": np.array}


def read(text, **definitions):
    return Scope({x.data[0]: x for x in POINT}, definitions).value(text)


def numbers(value):
    found = [exact.evaluate(term.value, POINT) for term in items_of(value)]
    return np.reshape([float(number) for number in found], shape_of(value))


@pytest.mark.parametrize(
    "text",
    [
        *(
            "M @ x",
            "x @ M.T",
            "x @ x",
            "M.T @ M",
            "x @ M.T @ M @ x",
            "2 * x",
            "-1 * M + 2 * x - 3",
            "M * x / s",
            "x**2",
        ),
        *(
            "x[0]",
            "x[-1]",
            "x[1:]",
            "x[::-1]",
            "x[[2, 0]]",
            "M[1]",
            "M[:, 1]",
            "M[1, :2]",
            "M[0][2]",
            "x[1 + 1]",
            "x.T",
        ),
        *("sin(M)", "abs(x) % 2", "clip(M, -1, x)", "where(x > 0, M, s)", "M >= x", "x if s > 1 else -x", "2**x // 3"),
        *(
            "sum(M)",
            "sum(M, axis=0)",
            "norm(x)",
            "norm(M)",
            "norm(M - x, axis=1)",
            "norm(x[1:2])",
            "min(M)",
            "sum(x > 0)",
        ),
        *("max(M, axis=-1)", "all(x < 4)", "all(x > 0)", "any(M > 3)", "any(M > 3, axis=1)", "sum(x[:0])"),
        *(
            "[row @ x for row in M]",
            "[a * b for a, b in M.T]",
            "[x[i] - x[j] for i in range(3) for j in range(i) if j > 0]",
        ),
        "[a + b[0] for a, b in zip(x, M.T)]",
    ],
)
def test_arrays_mean_what_they_do_in_numpy(text):
    expected = np.array(eval(text, NUMPY | VALUES), float)
    found = numbers(read(text))
    assert found.shape == expected.shape and found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1, 2] + [3, 4]", [4, 6]),
        ("2 * [s, x[1]]", [3, -4]),
        ("sum(row for row in M)", [5, -0.25, -1]),
        ("min(norm(row) for row in M[1:])", 5),
        ("all(row > -4 for row in M) and not any(s > 9 for s in x)", 1),
        ("max(x, 0)", [0.5, 0, 3]),
        ("-3 < x < 1", [1, 1, 0]),
        ("twice(x)[1] + sum(twice(s) for s in x)", -1),
        ("sum(lambda for lambda in x)", 1.5),
    ],
)
def test_lists_are_arrays_and_a_generator_runs_over_rows(text, expected):
    assert numbers(read(text, **{"twice(a)": "2 * a"})).tolist() == expected


def test_each_element_is_defined_or_not_by_itself():
    def defined(text):
        return [exact.holds(term.defined, POINT) for term in items_of(read(text))]

    assert defined("sqrt(x)") == [True, False, True]
    assert defined("[1, 0, 0] @ sqrt(x)") == defined("sum(log(x))") == [False]
    assert defined("all([x[1] > 0, log(x[1]) > 0])") == defined("where(x > 0, log(x), 0)[1]") == [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x @ M", r"shape \[3\] by shape \[2, 3\]"),
        ("s @ x", r"shape \[\]\) by shape \[3\]"),
        ("x * M.T", r"shape \[3\] and shape \[3, 2\] do not match"),
        ("[x, x[:2]]", r"shape \[3\] and shape \[2\]"),
        ("x[3]", r"x\[3\]: no such part of an array of shape \[3\]"),
        ("x[0, 0]", "no such part"),
        ("s[0]", "takes no index"),
        ("x[s]", "whole number that is constant"),
        ("x[0.5]", "whole number that is constant"),
        ("x > 0 and s > 0", r"shape \[3\] where one condition.*all\(...\)"),
        ("all(x)", "where a condition is needed"),
        ("min(row for row in M)", "compares numbers"),
        ("min(x[:0])", "at least one number"),
        ("sum(a for a in s)", "runs over the rows"),
        ("sum(a for a in x if a > 0)", "must be constant"),
        ("sum(a for a, b in M)", "each of the 3"),
        ("sum(a for a, b in zip(x, M))", "as many rows"),
        ("sum(M, axis=2)", "no axis 2"),
        ("norm(x, 1)", "takes 1 argument"),
        ("norm(x, ord=1)", "perhaps `axis`"),
        ("[1 2; 3 4]", "with commas"),
        ("[1 -2]", "is one entry"),
        ("[[1, 2] [0]]", "commas between the rows"),
        ("x(1)", r"first element is x\[0\]"),
        ("x' * x", r"A\.T"),
        ("2 * ||x||", "norm"),
        ("(1, 2)", "square brackets"),
        ("[*x, 1]", "never joined"),
        ("np.array([1, 2])", "no prefix"),
        ("sum(1 for i in range(9999) for j in range(9999))", "limit"),
        ("sum(1 for i in range(10**30))", "limit"),
    ],
)
def test_a_wrong_shape_or_notation_is_named(text, message):
    with pytest.raises(sa.ModelError, match=message):
        read(text)


ROBOT = """\
format = 2
name = "robot"

[state]
p = { shape = [2], range = [-2, 2], stops = "v" }
v = { low = [-1, -inf], high = [1, "pi"] }
w = { range = [-1, 1], measured = false }

[input]
u = { shape = [2], range = ["-limit", "limit"] }

[noise]
z = { normal = [0.1, 1e-9] }

[parameter]
discs = { shape = ["n", 2], range = [-1.5, 1.5] }

[setpoint]
rest = { shape = [2], range = [-1, 1], when = "all(norm(rest - c) >= 0.4 for c in discs)", guess = "p" }

[sensor]
p = 0.01
v = [0.1, 0]

[define]
n = 3
limit = [1, 2.5]
K = [[1, 0], [0, "1/3"]]

[step]
p = "p + v"
"v[0]" = "u[0] + z[0]"
"v[1]" = "u[1] + z[1] + w"
w = 0

[timing]
delay = 1

[task]
safe = "all(norm(p - c) >= 0.3 for c in discs)"
start = { p = "[0, 1]", v = [0, 0.5], u_1 = { low = [0, 1], high = 1 } }

[actions]
hold = { u = "K @ (rest - p)" }
push = { u = ["discs[0, 0]", 1] }
"""


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    (path := tmp_path_factory.mktemp("robot") / "robot.toml").write_text(ROBOT)
    return sa.load(path)


def test_vectors_are_flat_and_in_the_order_of_declaration(robot):
    core = robot.core
    assert robot.states == ("p[0]", "p[1]", "v[0]", "v[1]", "w", "u_1[0]", "u_1[1]")
    assert robot.parameters == (*(f"discs[{i},{j}]" for i in range(3) for j in range(2)), "rest[0]", "rest[1]")
    assert [u.box for u in core.inputs] == [(-1, 1), (-2.5, 2.5)] and core.states[3].low is None
    assert [x.stops for x in core.states[:2]] == ["v[0]", "v[1]"]
    assert [float(x.sensor) for x in core.states[:4]] == [0.01, 0.01, 0.1, 0]
    assert [x.box for x in core.tasks[0].starts[0].ranges[:7]] == [
        *((0, 0), (1, 1), (0, 0.5), (0, 0.5), (-1, 1), (0, 1), (1, 1))
    ]
    assert core.dynamics[7:] == core.reset[7:] == core.symbols[7:]


def test_a_file_is_saved_as_it_was_typed(robot):
    assert robot.to_toml() == ROBOT


def test_numbers_and_awkward_text_survive_saving(tmp_path):
    define = {
        "a": 1e-5,
        "b": "-0",
        "c": 10**200,
        "d": "007",
        "e": "1e3",
        "f": Fraction(1, 3),
        "g": "1 +\r\n 2",
        "h": -0.0,
    }
    define |= {"θ(x, y)": 'x  # """\n + y', "wide": np.arange(90).reshape(3, 30) / 7}
    formulation = sa.Formulation(
        name="1", state={"name": [0, 1]}, define=define, step={"name": 0.5}, actions={"2": {}},
        claims=[{"name": "3", "action": "2", "show": "name <= 1"}], learning={"a": {"b": [1, 0.5, "1"]}},
    )  # fmt: skip
    formulation.save(tmp_path / "f.toml")
    assert sa.load(tmp_path / "f.toml") == formulation
    assert tomllib.loads(formulation.to_toml())["define"]["a"] == 1e-5


def test_a_network_is_saved_as_its_weights_and_takes_and_gives_vectors(tmp_path):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=shape).astype(np.float32) for shape in [(64, 3), (2, 64)])
    state = {"x": {"shape": [2], "range": [-1, 1]}}
    formulation = sa.Formulation(
        state=state, networks={"N": sa.Network([first, second])}, step={"x": "N(x, 1)"}, task={}
    )
    formulation.save(tmp_path / "f.toml")
    again = sa.load(tmp_path / "f.toml")
    assert again.fingerprint == formulation.fingerprint and (tmp_path / "f.toml").stat().st_size < 4_000
    found = [exact.bounds(f, dict.fromkeys(again.core.symbols, Fraction(1)))[0] for f in again.core.dynamics]
    assert found == pytest.approx(second @ np.tanh(first @ np.ones(3)))
    assert again.replace(step={"x": ["N_1(x[0], x[1], 1)", "N_2([x[0], x[1], 1])"]}).fingerprint == again.fingerprint
    with pytest.raises(sa.ModelError, match="N takes 3 numbers, and was given 2"):
        again.replace(step={"x": "N(x)"})


def test_a_file_of_the_first_format_reads_as_it_stands():
    tables = {"state": {"x": ["0", "1E+1"]}, "claims": [{"show": "x <= 10"}]}
    assert sa.Formulation(format=1, **tables) == sa.Formulation(**tables)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": {"p": "discs[:, 0]"}}, r"step.p: got shape \[3\], and shape \[2\] is needed"),
        ({"step": {"p": "w"}}, r"step.p: got one number \(shape \[\]\), and shape \[2\]"),
        ({"step": {"w": "p"}}, r"step.w: got shape \[2\], and one number"),
        ({"step": {"v[1]": None}}, r"the state v\[1\] has no dynamics"),
        ({"step": {"v": "u"}}, r"v\[0\] is also given as step.v\[0\]"),
        ({"step": {"discs": 0}}, "step.discs: there is no such state"),
        ({"step": {"v[0] + 1": 0}}, "a key names an array or a part of one"),
        ({"sensor": {"p": [1, 2, 3]}}, r"sensor.p: got shape \[3\], and shape \[2\]"),
        ({"actions": {"hold": {"u": "K"}}}, r"actions.hold.u: got shape \[2, 2\], and shape \[2\]"),
        ({"task": {"safe": "abs(p) <= 1"}}, r"task.safe: found shape \[2\] where one condition"),
        ({"task": {"start": {"p": [0, 1, 2]}}}, r"low = \[...\], high"),
        ({"task": {"start": {"p": {"shape": [3], "range": [0, 1]}}}}, r"shape \[3\], and shape \[2\]"),
        ({"input": {"u": {"low": [0, 0], "high": [1, 1, 1]}}}, r"low has shape \[2\], and high has shape \[3\]"),
        ({"input": {"u": {"low": [0, 2], "high": [1, 1]}}}, r"the range of u\[1\] is empty"),
        ({"input": {"u": [[0, 1], [0, 1]]}}, r"low = \[...\], high"),
        ({"input": {"u": {"shape": [2], "low": 0}}}, "both low and high"),
        ({"input": {"u": {"shape": [0], "range": [0, 1]}}}, "at least 1"),
        ({"input": {"u": {"shape": [10**9], "range": [0, 1]}}}, "limit"),
        ({"define": {"n": 1001}}, "parameter: the limit is 2000"),
        ({"define": {"K": [[1, 0], [0]]}}, r"define.K: .*shape \[2\] and shape \[1\]"),
        ({"actions": {"hold": {"u": "w * p"}}}, "actions.hold.u: this reads the unmeasured state w"),
        ({"actions": {"hold": {"u": 0, "when": "w > 0"}}}, "when: this reads the unmeasured state w"),
        ({"sensor": {"w": 0.1}}, "has no sensor"),
        ({"step": {"p": "rest"}}, r"step.p: this reads the setpoint rest\[0\]"),
        ({"task": {"safe": "rest[0] < p[0]"}}, "task.safe: this reads the setpoint"),
        ({"task": {"goal": "rest[0] < p[0]"}}, "task.goal: this reads the setpoint"),
        ({"setpoint": {"rest": {"shape": 2, "range": [0, 1], "when": "p[0] > 0"}}}, "when: this reads the state"),
        ({"setpoint": {"rest": {"shape": 2, "range": [0, 1], "guess": "[w, 0]"}}}, "guess: this reads the unmeasured"),
    ],
)
def test_what_does_not_fit_or_may_not_be_read_is_refused(robot, change, message):
    with pytest.raises(sa.ModelError, match=message):
        robot.replace(**change)


def test_a_descending_law_may_not_read_an_unmeasured_state_through_its_test():
    tables = {"state": {"x": [-1, 1], "w": {"range": [0, 1], "measured": False}}, "input": {"u": [-1, 1]}}
    actions = {"a": {"u": "-x"}, "b": {"u": 1, "descend": {"fallback": "a", "rate": 0}}}
    with pytest.raises(sa.ModelError, match="unmeasured state w"):
        sa.Formulation(**tables, flow={"x": "u + w", "w": 0}, task={"lyapunov": "x**2", "level": 1}, actions=actions)


def test_a_law_sees_a_parameter_through_its_sensor(robot):
    law = robot.replace(sensor={"discs[0]": 0.5}).core.actions[1].law[0]
    assert law is g.var("discs[0,0]") + g.var("discs[0,0] error")
    with pytest.raises(sa.ModelError, match=r"sensor\.rest: there is no such state"):
        robot.replace(sensor={"rest": 0.5})


def test_values_are_spread_over_elements(robot):
    assert robot.elements("start", {"p": np.array([1, 2]), "v": 0, "discs[1]": ["pi", 3]}) == {
        "p[0]": 1, "p[1]": 2, "v[0]": 0, "v[1]": 0, "discs[1,0]": "pi", "discs[1,1]": 3,
    }  # fmt: skip
    with pytest.raises(sa.ModelError, match=r"given.discs: got shape \[2, 3\], and shape \[3, 2\]"):
        robot.elements("given", {"discs": np.zeros((2, 3))})


def test_the_written_text_of_an_element_means_that_element(robot):
    reader, written = robot.replace(sensor=None).reader(), robot.written
    for action in robot.replace(sensor=None).core.actions:
        assert tuple(reader.scope.number(law).value for law in written.laws[action.name].values()) == action.law
    assert reader.constant("high", written.ranges["u[1]"][1]) is g.const(2.5)
    assert written.ranges["v[1]"] == (None, "pi")


def resting(margin):
    return sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-1, 1]},
        parameter={"wall": [-1, 1]},
        setpoint={"rest": {"range": [-1, 1], "when": f"abs(rest - wall) >= {margin}"}},
        step={"x": "x + u"},
        task={
            "safe": "abs(x - wall) >= 0.1",
            "lyapunov": "(x - rest)**2",
            "level": 0.01,
            "start": "abs(x - rest) < 0.09",
        },
        actions={"hold": {"u": "(rest - x) / 2"}},
    )


def test_a_task_is_proved_for_every_parameter_and_each_setpoint_that_is_allowed():
    assert sa.verify(resting(0.3))
    assert sa.verify(resting(0.15)).status == "refuted"


def test_a_claim_about_a_setpoint_is_given_its_condition():
    tables = {"state": {"x": [0, 1]}, "setpoint": {"r": {"range": [-1, 1], "when": "r > 0"}}}
    assert not holds(g.all_of(*claim_of("r >= x", **tables).given), {"r": -1})
    assert claim_of("x <= 0", **tables).given == ()


@pytest.mark.parametrize(("factor", "status"), [(12, "proved"), (12.1, "refuted")])
def test_a_claim_in_matrices_gets_its_verdict(factor, status):
    """A'P + PA = -12 I."""
    formulation = sa.Formulation(
        state={"x": {"shape": [2], "range": [-3, 3]}},
        define={"A": [[0, 1], [-2, -3]], "P": [[15, 3], [3, 3]]},
        flow={"x": "A @ x"},
        claims=[{"show": f"rate(x @ P @ x) <= -{factor} * sum(x**2)"}],
    )
    assert sa.verify(formulation).status == status
