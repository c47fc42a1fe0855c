"""The functions that are built from the primitives, against mpmath."""

import math
from fractions import Fraction

import mpmath as mp
import pytest
import sympy as sp

import safeagent as sa
from safeagent.model import calculus, exact
from safeagent.model import graph as g
from safeagent.model.parse import Scope
from safeagent.model.symbolic import to_sympy
from safeagent.numeric.compile import Compiled

x = g.var("x")
SIZES = [1e-300, 1e-20, 1e-3, 0.5, 1.5, 16, 32, 40, 700, 1e8, 1e300]
EXACT = {
    **{name: getattr(mp, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh", "erf")},
    "cbrt": lambda t: mp.sign(t) * mp.cbrt(abs(t)),
    "softplus": lambda t: max(t, 0) + mp.log1p(mp.exp(-abs(t))),
    "elu": lambda t: t if t > 0 else mp.expm1(t),
    "silu": lambda t: t * (1 + mp.tanh(t / 2)) / 2,
    "gelu": lambda t: t * (1 + mp.erf(t / mp.sqrt(2))) / 2,
}
DOMAINS = {"acosh": lambda t: t >= 1, "atanh": lambda t: abs(t) < 1}
ABSOLUTE = {"asinh": 2e-15, "atanh": 2e-16, "softplus": 2e-16, "silu": 1e-14, "gelu": 1e-14}  # Where a result is tiny.


def term(name):
    return Scope({"x": x}, {}).term(f"{name}(x)")


def points(name):
    sizes = [t for t in SIZES if t <= 700 or name not in ("sinh", "cosh")]
    return [t for t in (0.0, 1.0, *sizes, *(-t for t in sizes)) if DOMAINS.get(name, math.isfinite)(t)]


@pytest.mark.parametrize("name", EXACT)
def test_a_function_is_accurate_in_doubles_near_zero_and_far_out(name):
    compiled = Compiled([term(name).value], [x])
    with mp.workdps(40):
        for t in points(name):
            expected = float(EXACT[name](mp.mpf(t)))
            assert compiled([t])[0] == pytest.approx(expected, rel=1e-13, abs=ABSOLUTE.get(name, 0)), t


@pytest.mark.parametrize("name", EXACT)
def test_a_function_has_its_own_domain_and_a_rate_wherever_it_is_smooth(name):
    value, defined = term(name)
    slope, smooth = calculus.derivative(value, {x: g.ONE}), calculus.differentiable(value)
    for t in (-32, -16, -1, -0.5, 0, 0.5, 1, 16, 32):
        point = {x: Fraction(t)}
        assert exact.holds(defined, point) == DOMAINS.get(name, math.isfinite)(t)
        if (name, t) in (("cbrt", 0), ("acosh", 1)):
            assert not exact.holds(smooth, point)
        elif exact.holds(defined, point):
            with mp.workdps(40):
                expected = float(mp.diff(EXACT[name], mp.mpf(t)))
            assert exact.holds(smooth, point) and exact.bounds(slope, point)[0] == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("name", ["sinh", "cosh", "asinh", "acosh", "atanh", "erf"])
def test_sympy_and_text_give_one_graph(name):
    s = sp.Symbol("x")
    assert sa.Formulation(state={s: [0, 1]}, flow={s: getattr(sp, name)(s)}, task={}).core.dynamics[0] is term(name)[0]


@pytest.mark.parametrize(
    ("true", "false", "span"),
    [
        ("cosh(x) >= 1", "cosh(x) > 1", [-700, 700]),
        ("x * sinh(x) >= 0", "sinh(x) >= 0", [-3, 3]),
        ("sinh(x) > 0", "sinh(x) > 1e-3", [1e-30, 1]),
        ("asinh(x) >= -70", "asinh(x) >= -69", [-1e30, 0]),
        ("acosh(x) <= 1.4", "acosh(x) <= 1.3", [1, 2]),
        ("atanh(x) <= 1.5", "atanh(x) <= 1.4", [-0.9, 0.9]),
        ("abs(cbrt(x)) <= 2.01", "cbrt(x) >= -1.99", [-8, 8]),
        ("softplus(x) <= 2000.1", "softplus(x) <= 1999", [-2000, 2000]),
        ("elu(x) >= -1.001", "elu(x) >= -0.99", [-2000, 2000]),
        ("silu(x) >= -0.28", "silu(x) >= -0.27", [-50, 50]),
        ("gelu(x) >= -0.171", "gelu(x) >= -0.169", [-50, 50]),
        ("erf(x) <= 0.843", "erf(x) <= 0.842", [-9, 1]),
    ],
)
def test_a_true_bound_is_proved_and_its_false_twin_refuted(true, false, span):
    verdicts = [sa.verify(sa.Formulation(state={"x": span}, claims=[{"show": show}])) for show in (true, false)]
    assert [verdict.status for verdict in verdicts] == ["proved", "refuted"]


def test_the_cube_root_of_a_cube_is_exact():
    assert Scope({}, {}).term("cbrt(-27 / 8)").value is g.const(-1.5)


@pytest.mark.parametrize("op", g.FUNCTIONS)
def test_each_primitive_has_an_entry_in_every_table_of_the_model(op):
    node, half = g.call(op, x), {x: Fraction(1, 2)}
    written, s = to_sympy(node), sp.Symbol("x", real=True)
    assert exact.bounds(node, half)[0] == pytest.approx(float(written.subs(s, 0.5)))
    slope = 0 if op == "floor" else float(written.diff(s).subs(s, 0.5))
    assert exact.bounds(calculus.derivative(node, {x: g.ONE}), half)[0] == pytest.approx(slope)
    assert exact.holds(calculus.differentiable(node), half)


def test_an_unknown_operation_is_refused():
    with pytest.raises(ValueError, match="unknown function"):
        g.build("cosh", None, [x])
