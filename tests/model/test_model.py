"""The file format, the parser and the sympy front end."""

import math
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp

import safeagent as sa
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.parse import Scope
from tests import graph_reference as reference
from tests.conftest import CASES

PD = (CASES / "pd-100-hz.toml").read_text()
x, y = g.var("x"), g.var("y")


def read(text, **definitions):
    return Scope({"x": x, "y": y}, definitions).term(text)


def at(text, a, b=0):
    term, point = read(text), {x: Fraction(a), y: Fraction(b)}
    return exact.bounds(term.value, point)[0] if exact.holds(term.defined, point) else None


def saved(tmp_path, text, name="model.toml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        *("x % 3", "x % -3", "x // 2", "2 ** -x", "-x ** 2", "x ** 3 ** 2 / 1e9", "abs(x) ** 1.5", "abs(x) ** (1 / 3)"),
        *("ceil(x) + floor(y)", "atan2(y, x)", "atan2(x, y)", "tan(x)", "acos(x / 9)", "asin(x / 9)", "max(x, y, 1)"),
        *(
            "x if -1 < y <= x else 7",
            "(x > 0) + 2 * (y != 0)",
            "1 if not x > 0 or y == 0 and x < 3 else 0",
            "(-2) ** floor(x)",
        ),
    ],
)
def test_expressions_mean_what_they_do_in_python(text):
    for a, b in [(-4.5, 2), (2.25, 0), (-3, 0), (1, -5), (-1, -1), (0, 2)]:
        assert at(text, a, b) == pytest.approx(eval(text, vars(math) | {"x": a, "y": b}), abs=1e-12)


@pytest.mark.parametrize(
    ("text", "a"),
    [
        ("x / x", 0),
        ("0 * log(x)", 0),
        ("sqrt(x) ** 2", -1),
        ("1 / x - 1 / x", 0),
        ("x ** -1", 0),
        ("x ** 0.3", -1),
        ("asin(x)", 2),
        ("atan2(x, x)", 0),
        ("1 % x", 0),
    ],
)
def test_cancelling_does_not_hide_where_an_expression_is_undefined(text, a):
    assert at(text, a) is None


def test_a_branch_that_is_not_taken_need_not_be_defined():
    assert at("1 / x if x != 0 else 5", 0) == 5
    assert at("1 if x > 0 and log(x) < 1 else 2", -1) == 2


def test_a_caret_is_a_power_with_the_precedence_of_one():
    assert read("2 * x ^ 2 + 1").value is read("2 * x ** 2 + 1").value


def test_one_tenth_is_one_tenth_however_it_is_given(tmp_path):
    file = saved(tmp_path, '[state]\nx = [0, 0.1]\n[[claims]]\nshow = "x >= 0"')
    others = [
        sa.Formulation(state={"x": [0, t]}, claims=[{"show": "x >= 0"}])
        for t in ("0.1", 0.1, np.float64(0.1), sp.Float(0.1))
    ]
    assert {f.core.states[0].high.data for f in [sa.load(file), *others]} == {Fraction(1, 10)}


@pytest.mark.parametrize("name", ["E", "I", "gamma", "θ", "lambda", "µ", "pi", "N", "S", "exp"])
def test_a_declared_name_is_the_users(name):
    formulation = sa.Formulation(state={name: [0, 1]}, claims=[{"show": f"{name} + exp(0) <= 1.5"}])
    assert sa.verify(formulation).status == "refuted"


@pytest.mark.parametrize("path", sorted(CASES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_formulation_survives_toml_and_pickle(path, tmp_path):
    formulation = sa.load(path)
    formulation.save(tmp_path / "again.toml")
    for again in (sa.load(tmp_path / "again.toml"), pickle.loads(pickle.dumps(formulation))):
        assert again == formulation and again.fingerprint == formulation.fingerprint


def test_saving_keeps_the_order_of_the_states(tmp_path):
    formulation = sa.Formulation(
        state={"a": {"range": [0, 1], "saturate": True}, "b": [0, 1]}, claims=[{"show": "a + b >= 0"}]
    )
    assert sa.load(saved(tmp_path, formulation.to_toml())).states == ("a", "b")


def test_sympy_objects_give_the_same_formulation_as_the_file():
    theta, omega, u = sp.symbols("theta omega u")
    formulation = sa.Formulation(
        state={theta: [-0.5, 0.5], omega: [-1, 1]},
        input={u: [-20, 20]},
        flow={theta: omega, omega: 15 * sp.sin(theta) + 3 * u},
        timing={"period": sp.Rational(1, 100), "duration": 0.5},
        task={
            "lyapunov": 2 * theta**2 + theta * omega / 10 + omega**2 / 2,
            "goal": theta**2 + omega**2 <= 0.0025,
            "start": {theta: [-0.2, 0.2], omega: [-0.2, 0.2]},
        },
        actions={"pd": {u: -10 * theta - 15 * omega}},
    )
    assert formulation.fingerprint == sa.load(CASES / "pd-100-hz.toml").fingerprint


def test_expressions_go_to_sympy_and_back():
    rng = random.Random(0)
    for _ in range(25):
        text = reference.random_text(rng, reference.ALGEBRAIC + reference.TRANSCENDENTAL, 3)
        first = sa.Formulation(state={"x": [0, 1], "y": [0, 1]}, flow={"x": text, "y": 0}, task={})
        second = first.replace(flow=first.to_sympy()["dynamics"])
        values = [reference.value(f.core.dynamics[0], {x: Fraction(3, 7), y: Fraction(-5, 9)}) for f in (first, second)]
        assert abs(values[0] - values[1]) < 1e-40


@pytest.mark.parametrize("name", ["sinh", "cosh", "sec", "csc", "cot", "frac", "Heaviside", "sign", "ceiling"])
def test_sympys_functions_mean_what_they_do_in_sympy(name):
    s = sp.Symbol("x")
    expression = getattr(sp, name)(sp.sin(s) - s**2)
    [flow] = sa.Formulation(state={s: [-1, 1]}, flow={s: expression}, task={}).core.dynamics
    for at in (Fraction(1, 3), Fraction(-2, 3)):
        assert exact.bounds(flow, {x: at})[0] == pytest.approx(float(expression.subs(s, at)))


def test_a_quadratic_form_may_be_left_as_a_matrix_and_a_float_may_be_tiny():
    v = sp.Matrix(sp.symbols("x y"))
    flow = {"x": v.T * sp.diag(2, 3) * v, "y": sp.Float("1e-400", precision=53)}
    found = sa.Formulation(state={"x": [0, 1], "y": [0, 1]}, flow=flow, task={}).core.dynamics
    assert found[0] is 2 * x**2 + 3 * y**2 and found[1].data > 0


def test_a_comparison_that_python_has_already_decided_is_refused():
    s = sp.Symbol("x")
    with pytest.raises(sa.ModelError, match=r"claims\.show: .*sympy\.Ne"):
        sa.Formulation(state={s: [-1, 1]}, claims=[{"show": s != 0}])
    assert sa.verify(sa.Formulation(state={s: [-1, 1]}, claims=[{"show": sp.Ne(s, 0)}])).status == "refuted"


@pytest.mark.parametrize("fact", ["positive", "nonnegative", "nonzero", "integer"])
def test_what_a_symbol_assumes_must_hold_on_its_range(fact):
    s = sp.Symbol("x", **{fact: True})
    claims = [{"show": sp.Abs(s) <= 2}]
    narrow = sa.Formulation(state={s: {"range": [1, 2], "integer": True}}, claims=claims)
    with pytest.raises(sa.ModelError, match=f"x is assumed {fact}"):
        sa.Formulation(state={s: [-9, 2]}, claims=claims)
    with pytest.raises(sa.ModelError, match=f"x is assumed {fact}"):
        narrow.replace(state={s: [-9, 2]})


def test_constants_are_overridden_from_python_and_from_a_file(tmp_path):
    config = saved(tmp_path, "[define]\nu_max = 0.25\n", "config.toml")
    for define in ({"u_max": 0.25}, {sp.Symbol("u_max"): "1/4"}, config):
        assert sa.load(CASES / "pendulum-mea.toml", define).core.inputs[0].high.data == Fraction(1, 4)
    with pytest.raises(sa.ModelError, match="Did you mean u_max"):
        sa.load(CASES / "pendulum-mea.toml", {"umax": 1})


def test_a_start_angle_is_wrapped():
    formulation = sa.load(CASES / "pendulum-mea.toml").replace(task={"start": {"theta": [3, 3.5], "omega": 0}})
    found = [start.ranges[0].box for start in formulation.core.tasks[0].starts]
    assert np.allclose(found, [(3, math.pi), (-math.pi, 3.5 - 2 * math.pi)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("15 * sin(theta)", "15 * sin(thetta)", "flow.omega: unknown name thetta. Did you mean theta"),
        ("lyapunov =", "lyapunof =", "task: unknown key lyapunof. Did you mean lyapunov"),
        ('theta = "omega"\n', "", "the state theta has no dynamics"),
        ("[flow]", '[define]\na = "b"\nb = "a + 1"\n[flow]', "circular definition: a -> b -> a"),
        ("omega = [-1, 1]", "omega = [1, -1]", r"state.omega: the range \[1, -1\] is empty"),
        ("duration = 0.5", "duration = 0.505", "timing.duration: 0.505 is not a multiple of the period 0.01"),
        (
            '"-10 * theta - 15 * omega" }',
            '"w" }\n[uncertain]\nw = [0, 1]',
            "actions.pd.u: this reads the uncertain value w",
        ),
        ("pd = { u =", "pd = { v =", "actions.pd.v: there is no such input"),
        ("omega**2 <= 0.0025", "omega**2", "task.goal: found a number where a condition is needed"),
        ("15 * sin(theta)", "__import__('os').system('true')", "is not allowed"),
        ("15 * sin(theta)", "theta.real", "is not allowed"),
        ("15 * sin(theta)", "15 sin(theta)", "flow.omega: cannot read"),
        ("15 * sin(theta)", "9**9**9", "beyond the limit"),
        ("15 * sin(theta)", "((9**999)**999)**999", "more than 20000 bits"),
        ("15 * sin(theta)", "1e999999999", "beyond the limit"),
        ("15 * sin(theta)", "(" * 500 + "1" + ")" * 500, "nested"),
        ("15 * sin(theta)", "-" * 5000 + "1", "nested"),
        ("duration = 0.5", "duration = 1e7", "at most 100000 samples"),
        ("period = 0.01", 'period = "1e-330"', "timing.period: it must be between 1e-20 and"),
        ("duration = 0.5", "duration = 1e200", "timing.duration: it must be between 1e-20 and"),
        ("omega = [-1, 1]", "omega = [nan, 1]", "state.omega"),
        ("omega = [-1, 1]", "omega = 1", "state.omega"),
        ("omega = [-1, 1]", "omega = [-1, 1", "not valid TOML"),
        ('name = "pd-100-hz"', "format = 3", "Upgrade safeagent"),
        ("omega = [-1, 1]", "omega = { range = [-1, 1], integer = true }", "may not be whole"),
    ],
)
def test_bad_input_names_the_file_the_key_and_the_cause(tmp_path, old, new, message):
    assert old in PD
    with pytest.raises(sa.ModelError, match=rf"(?s)model\.toml: .*{message}"):
        sa.load(saved(tmp_path, PD.replace(old, new)))


def chained(count, link, **others):
    define = {"a0": "x"} | {f"a{k}": link.format(k=k, last=f"a{k - 1}") for k in range(1, count)} | others
    return sa.Formulation(state={"x": [1, 2]}, define=define, step={"x": f"a{count - 1}"}, task={})


@pytest.mark.parametrize(
    "link", ["{last} + log({k} + x)", "sqrt({k} * x) - 0.5 * {last}", "{last} + {last} - log({last})", "-{last} + pi"]
)
def test_a_chain_of_sums_means_what_it_does_link_by_link(link):
    formulation = chained(40, link)
    scope = formulation.reader().scope
    terms = [scope.number(f"a{k}") for k in range(40)]
    assert (*formulation.core.dynamics, formulation.core.defined) == terms[-1]


def test_no_partial_sum_of_a_long_chain_is_built(monkeypatch):
    lengths, total = [], g.total
    monkeypatch.setattr(g, "total", lambda *given: lengths.append(len((found := total(*given)).args)) or found)
    chained(400, "{last} + sin({k} * x)")
    assert 400 <= sum(lengths) < 20 * 400


@pytest.mark.parametrize(
    ("text", "message"),
    [("a2 + y", "define.a3: unknown name y"), ("a2 + (", "define.a3: cannot"), ("a9 + 1", "circular")],
)
def test_a_fault_deep_in_a_chain_of_sums_is_named(text, message):
    with pytest.raises(sa.ModelError, match=message):
        chained(40, "{last} + sin({k} * x)", a3=text)


def test_definitions_that_double_at_each_level_are_refused():
    define = {"f0(a)": "sin(a)"} | {f"f{k}(a)": f"f{k - 1}(2 * a) + f{k - 1}(3 * a + 1)" for k in range(1, 40)}
    with pytest.raises(sa.ModelError, match="beyond the limit of size"):
        sa.Formulation(state={"x": [0, 1]}, define=define, claims=[{"show": "f39(x) <= 0"}])


def test_any_text_is_read_or_refused_with_a_model_error():
    rng = random.Random(0)
    words = [*"xy10+-*/%^()(),<[]':;=@~é\\\0", ".5", "1e3", "2j", "**", "<=", "==", "!=", "and", "or", "not", "if"]
    words += ["else", "sin", "min", "clip", "pi", "rate", "lambda"]
    read_at_all = 0
    for _ in range(4000):
        try:
            read(" ".join(rng.choices(words, k=rng.randint(1, 7))))
            read_at_all += 1
        except sa.ModelError:
            pass
    assert read_at_all > 50


def test_a_law_cannot_read_the_error_of_an_actuator():
    tables = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"}}
    tables |= {"task": {"lyapunov": "x**2", "level": 1}}
    actions = {"a": {"u": "-x / 2"}, "b": {"u": "-x / 3", "descend": {"fallback": "a", "rate": 0.01}}}
    exactly, missing = (sa.Formulation(actions=actions, actuator={"u": most}, **tables) for most in (0, 0.1))
    assert missing.core.actions == exactly.core.actions
    with pytest.raises(sa.ModelError, match="uncertain value u error"):
        sa.Formulation(actions={"a": {"u": "-next(x)"}}, actuator={"u": 0.1}, timing={"delay": 1}, **tables)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ({"actuator": {"v": 0.1}}, "actuator.v: there is no such input"),
        ({"actuator": {"u": -0.1}}, "actuator.u: an error cannot be negative"),
        ({"sensor": {"a": 1}}, "half a period or more"),
    ],
)
def test_an_error_that_makes_no_sense_is_refused(errors, message):
    tables = {"state": {"a": {"range": [0, 2], "periodic": True}}, "input": {"u": [-1, 1]}, "step": {"a": "a + u"}}
    tables |= {"task": {}, "actions": {"rest": {"u": 0}}}
    sa.Formulation(**tables, actuator={"u": 0.1}, sensor={"a": 0.99})
    with pytest.raises(sa.ModelError, match=message):
        sa.Formulation(**tables, **errors)
