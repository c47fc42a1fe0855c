"""What sympy assumes, shares and reorders must not change what a formulation means."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp

import safeagent as sa
from safeagent.model import graph as g
from tests.model.test_meaning import claim_of, holds

x, y = sp.symbols("x y", real=True)
k, p = sp.symbols("k p", positive=True)


def test_an_assumption_outlives_define_replace_save_and_pickle(tmp_path):
    formulation = sa.Formulation(state={p: [1, 2]}, define={k: 1}, claims=[{"show": sp.sqrt(k**2) * sp.Abs(p) <= 2}])
    formulation.save(tmp_path / "f.toml")
    for copy in (formulation, sa.load(tmp_path / "f.toml"), pickle.loads(pickle.dumps(formulation))):
        assert copy.define({"k": 3}).reader().scope.number("k").value is g.const(3)
        with pytest.raises(sa.ModelError, match="k is assumed positive"):
            copy.define({"k": -1})
        with pytest.raises(sa.ModelError, match="p is assumed positive"):
            copy.replace(state={"p": [-5, 2]})
    with pytest.raises(sa.ModelError, match="k is assumed positive"):
        sa.load(tmp_path / "f.toml", {"k": 0})


def test_a_condition_that_sympy_settled_with_a_symbol_that_is_lost_is_refused():
    with pytest.raises(sa.ModelError, match="that symbol is lost"):
        claim_of(p > 0, state={"p": [-1, 1]})
    with pytest.raises(sa.ModelError, match="that symbol is lost"):
        sa.Formulation(state={"p": [-1, 1]}, step={"p": 0}, task={}).replace(task={"safe": p > 0})


def test_numpys_print_options_do_not_round_a_number():
    with np.printoptions(legacy="1.13", precision=2):
        ends = [np.float32(0.1), np.float64(1.2345678901234567)]
        (state,) = sa.Formulation(state={"x": ends}, step={"x": 0}, task={}).core.states
    assert (state.low.data, state.high.data) == (Fraction("0.1"), Fraction("1.2345678901234567"))


def test_an_assumption_on_a_definition_must_hold_on_the_ranges():
    claim_of(sp.Abs(p) - p + x <= 1, state={x: [0, 1]}, define={p: x + 1})
    with pytest.raises(sa.ModelError, match="p is assumed positive"):
        claim_of(sp.Abs(p) - p + x <= 1, state={x: [0, 1]}, define={p: x - 1})


@pytest.mark.parametrize(
    "facts",
    [
        *({fact: True} for fact in ("even", "odd", "prime", "zero", "irrational", "imaginary", "infinite")),
        *({fact: False} for fact in ("real", "integer", "positive", "zero", "finite", "commutative")),
    ],
    ids=str,
)
def test_every_kind_of_assumption_is_held_to_the_range(facts):
    n = sp.Symbol("n", **facts)
    with pytest.raises(sa.ModelError, match="n is assumed"):
        claim_of("n <= 9", state={n: {"range": [0, 5], "integer": True}})


@pytest.mark.parametrize("facts", [{}, {"real": True}, {"finite": True}, {"complex": True}])
def test_what_is_true_of_every_real_number_is_not_recorded(facts):
    assert "assume" not in sa.Formulation(state={sp.Symbol("n", **facts): [-1, 1]}, claims=[{"show": "n<2"}]).tables()


def test_a_state_that_leaves_what_was_assumed_is_unsafe():
    n = sp.Symbol("x", nonnegative=True)
    task = {"lyapunov": n, "goal": n <= 0.5, "safe": n >= 0, "start": {n: 4}}
    assert sa.verify(sa.Formulation(state={n: [0, 10]}, step={n: n - 3}, task=task)).status == "refuted"
    assert sa.verify(sa.Formulation(state={n: [0, 10]}, step={n: n / 2}, task=task))


def test_what_is_read_outside_the_range_is_undefined_where_an_assumption_fails():
    state, u = {p: [1, 2]}, sp.Symbol("u", positive=True)
    assert not holds(claim_of(sp.Function("next")(sp.Abs(p)) <= 2, state=state, step={p: p - 9}).defined, {"p": 1})
    tables = {"state": state, "input": {u: [1, 2]}, "step": {p: sp.Abs(u)}, "actions": {"a": {u: sp.Abs(p)}}}
    core = sa.Formulation(**tables, task={}, sensor={p: 3}, actuator={u: 3}, reset={p: sp.Abs(p)}).core
    assert not holds(core.actions[0].defined, {"p": 1, "p error": -3})
    assert not holds(core.defined, {"u": 1, "u error": -3})
    assert not holds(core.reset_defined, {"p": -1, "u": 1, "u error": 0})
    assert not holds(claim_of(sp.Abs(u) <= 2, "a", **tables | {"actions": {"a": {u: -5}}}).defined, {})


def test_assumptions_on_an_argument_or_a_function_hold_at_each_call():
    f, h = sp.Function("f"), sp.Function("h", positive=True)
    of_argument = claim_of(f(x) <= 1, state={x: [-9, 1]}, define={f(p): sp.Abs(p)})
    of_function = claim_of(sp.Abs(h(x)) <= 1, state={x: [-9, 1]}, define={h(y): y})
    for claim in (of_argument, of_function):
        assert holds(claim.show, {"x": 1}) and not holds(claim.show, {"x": -9})


def test_a_long_shared_part_of_a_function_reads_its_argument_and_not_the_state():
    f, part = sp.Function("f"), sum(sp.sin(n * x) for n in range(1, 30))
    formulation = sa.Formulation(state={x: [0, 1]}, define={f(x): sp.exp(part) + part**2}, flow={x: f(0)}, task={})
    assert formulation.core.dynamics == (g.ONE,)


def test_a_guard_protects_its_neighbour_in_whatever_order_sympy_keeps_them():
    for guarded in (sp.log(x) < 1, sp.sqrt(x) < 1, 1 / x < 9):
        assert holds(claim_of(sp.Or(x <= 0, guarded), state={x: [-1, 1]}).show, {"x": 0})
        assert holds(claim_of(sp.Not(sp.And(x > 0, guarded)), state={x: [-1, 1]}).show, {"x": Fraction(-1)})


def test_names_that_sympy_keeps_apart_are_not_merged():
    with pytest.raises(sa.ModelError, match="two different symbols"):
        claim_of(x - sp.Dummy("x") <= 0, state={x: [0, 1]})
    with pytest.raises(sa.ModelError, match="built-in sign, which a function of yours hides"):
        claim_of(sp.sign(x) <= 0, state={x: [0, 1]}, define={"sign(a)": 0})


A = [[0, 1], [-2, -3]]
REFERENCE = {"state": {"z": {"shape": [2], "range": [-1, 1]}}, "flow": {"z": "[z[1], -2 * z[0] - 3 * z[1]]"}}
z, indexed = sp.MatrixSymbol("z", 2, 1), sp.IndexedBase("z")


@pytest.mark.parametrize(
    "tables",
    [
        {"state": {z: [-1, 1]}, "flow": {z: sp.Matrix(A) * z}},
        {"state": {z: [-1, 1]}, "define": {"A": np.array(A)}, "flow": {z: sp.MatrixSymbol("A", 2, 2) * z}},
        {"define": {"A": sp.Matrix(A)}, "flow": {"z": "A @ z"}},
        {"define": {"A": np.array(A, np.float32).view(np.matrix)}, "flow": {"z": "A @ z"}},
        {"flow": {"z": np.array(A) @ np.array([indexed[0], indexed[1]])}},
        {"flow": {(z[0], z[1]): sp.Matrix(A) * sp.Matrix(z)}},
        {"state": {"z": {"low": -np.ones(2), "high": sp.ones(2, 1)}}},
    ],
)
def test_arrays_may_be_numpys_or_sympys(tables):
    reference = sa.Formulation(**REFERENCE, task={})
    assert sa.Formulation(**REFERENCE | tables, task={}).fingerprint == reference.fingerprint
    assert reference.replace(flow={"z": None} | reference.to_sympy()["dynamics"]).fingerprint == reference.fingerprint


def test_a_matrix_symbol_must_have_the_declared_shape():
    with pytest.raises(sa.ModelError, match=r"shape \[3, 1\], and it is declared with \[2\]"):
        sa.Formulation(**REFERENCE, task={"safe": sp.MatrixSymbol("z", 3, 1)[0] <= 1})
