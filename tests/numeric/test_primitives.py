"""Every arithmetic knows every primitive function of the graph, and means the same by it as mpmath does.

A new primitive fails here until it has an entry in each.
"""

import ctypes
import subprocess
from fractions import Fraction
from functools import partial, reduce

import mpmath
import numpy as np
import pytest
import sympy
import z3

import safeagent as sa
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps import smt
from safeagent.check.steps.derivative import derivative as checkers_derivative
from safeagent.check.steps.enclosure import Enclosure
from safeagent.check.tube.tube import Function, Zonotope
from safeagent.model import calculus, exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.symbolic import to_sympy
from safeagent.numeric.compile import Compiled, evaluate
from safeagent.numeric.enclose import enclose, record
from safeagent.shield import c_code
from safeagent.shield.double_double import DoubleDoubles
from safeagent.shield.error_bound import ErrorBound
from safeagent.shield.intervals import Interval, Intervals
from safeagent.shield.machine import assemble

x, radius = g.var("x"), g.var("radius")
POINT = 0.375  # Every primitive is defined and smooth here.
# As a middle and a radius. A function that turns round in one of these catches a table that takes it to be monotone.
BOXES = [(POINT, 2.0**-10), (0.5, 0.375), (0.125, 0.75), (1.0, 3.0)]
every_primitive = pytest.mark.parametrize("op", g.FUNCTIONS)


def truth(op):
    return {"inv": lambda t: 1 / mpmath.mpf(t), "abs": mpmath.fabs}.get(op) or getattr(mpmath, op)


def in_c(function, memory, folder):
    """The memory after one of the shield's functions has been printed as C, compiled and run."""
    name = folder / f"f{len(list(folder.iterdir()))}.so"
    body = "\n".join(c_code.statements(function, len(memory)).lines)
    source = f"#include <math.h>\nvoid run(double *m) {{\n{body}\n}}\n"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", name], input=source.encode(), check=True)
    array = (ctypes.c_double * len(memory))(*memory)
    ctypes.CDLL(str(name)).run(array)
    return list(array)


def through_sympy(node):
    """Out to sympy, and in again as a formulation's dynamics."""
    (back,) = sa.Formulation(state={"x": [0.25, 0.5]}, step={"x": to_sympy(node)}, task={}).core.dynamics
    return exact.bounds(back, {x: Fraction(POINT)})[0]


VALUES = {
    "exact": lambda node: exact.bounds(node, {x: Fraction(POINT)})[0],
    "exact, of a constant": lambda node: exact.nearest(g.substitute([node], {x: g.const(POINT)})[0]),
    "compiled": lambda node: Compiled([node], [x])([POINT])[0],
    "simulator": lambda node: Compiled([node], [x], fast=True)([[POINT]])[0, 0],
    "to sympy": lambda node: float(to_sympy(node).subs(sympy.Symbol("x", real=True), POINT)),
    "from sympy": through_sympy,
}


@every_primitive
@pytest.mark.parametrize("arithmetic", VALUES)
def test_its_value_is_right(arithmetic, op):
    assert VALUES[arithmetic](g.call(op, x)) == pytest.approx(float(truth(op)(POINT)), rel=1e-14)


@every_primitive
@pytest.mark.parametrize("derivative", [calculus.derivative, checkers_derivative], ids=["prover", "checker"])
def test_its_derivative_is_right(derivative, op):
    slope = exact.bounds(derivative(g.call(op, x), {x: g.ONE}), {x: Fraction(POINT)})[0]
    assert slope == pytest.approx(float(mpmath.diff(truth(op), POINT)), rel=1e-12)


def by_prover(node, low, high):
    bounds = enclose(record([node], [x]), low, high)
    return bounds.low[0, 0], bounds.high[0, 0]


def by_checker(node, low, high):
    return [side[0] for side in Enclosure([node], [x]).on(low, high)[0]]


def by_tube(node, low, high):
    image = Function([node], [], [x]).on(Zonotope.box(low[0], high[0]))
    return image.low[0], image.high[0]


def by_error_bound(node, low, high):
    bound = ErrorBound({x: radius})
    return Compiled([bound.lowest(node), bound.highest(node)], [x, radius])(np.hstack([high + low, high - low])[0] / 2)


def require_enclosure(op, box, low, high):
    middle, reach = box
    values = [truth(op)(t) for t in np.linspace(middle - reach, middle + reach, 49).tolist() if t]
    values = [value for value in values if isinstance(value, mpmath.mpf) and mpmath.isfinite(value)]
    assert not any(value < low - 1e-15 or value > high + 1e-15 for value in values), box
    assert box != BOXES[0] or high - low <= 20 * reach


@every_primitive
@pytest.mark.parametrize("enclosure", [by_prover, by_checker, by_tube, by_error_bound])
def test_its_enclosure_is_sound_and_tight(enclosure, op):
    for middle, reach in BOXES:
        ends = np.array([[middle - reach]]), np.array([[middle + reach]])
        require_enclosure(op, (middle, reach), *enclosure(g.call(op, x), *ends))


@every_primitive
def test_the_shields_arithmetics_are_right_in_c(op, tmp_path):
    node = g.call(op, x)

    def function(box, code, memory):
        """memory[0] is 0, which keeps the C compiler from working anything out."""
        middle, reach = (memory[0] + number for number in box)
        interval = Intervals(code, {x: Interval(middle - reach, middle + reach)})(node)
        ball = DoubleDoubles(code, {x: (middle, reach)})(node).interval
        return dict(enumerate([*evaluate(code, [node], {x: middle}, fast=False), *interval, *ball]))

    for box in BOXES[::2]:
        value, *ends = in_c(partial(function, box), [0.0] * 5, tmp_path)
        assert value == pytest.approx(float(truth(op)(box[0])), rel=1e-14)
        require_enclosure(op, box, *ends[:2])
        require_enclosure(op, box, *ends[2:])


def test_a_dense_layer_is_enclosed_alike_in_machine_code_and_in_c(tmp_path):
    rng, units = np.random.default_rng(0), [g.var(f"unit {k}") for k in range(16)]
    weights = [[Fraction(int(k) or 1, 10) for k in row] for row in rng.integers(-99, 99, (17, 17))]
    sums = [g.total(zip(row[1:], units, strict=True), row[0] * (k % 2)) for k, row in enumerate(weights)]
    root = reduce(partial(g.extreme, "max"), sums)

    def function(code, memory):
        intervals = Intervals(code, {unit: Interval(memory[k], memory[16 + k]) for k, unit in enumerate(units)})
        intervals(root)
        _, *values = evaluate(code, [root, *sums], dict(zip(units, memory, strict=False)), fast=False)
        return dict(enumerate([*(end for each in sums for end in intervals(each)), *values]))

    low = rng.normal(size=16)
    high, memory = low + rng.uniform(size=16) * (np.arange(16) % 2), np.zeros(51)
    memory[:32] = *low, *high
    printed, machine = in_c(function, memory, tmp_path), assemble(function, len(memory))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(machine.address)(memory.ctypes.data)
    assert printed == memory.tolist() and c_code.statements(function, 51).table_bytes == 8 * 17 * 17
    for each, (least, most) in zip(sums, memory[:34].reshape(-1, 2), strict=True):
        offset, factors = g.terms(each)
        ends = [sorted(factors[unit] * Fraction(end[k]) for end in (low, high)) for k, unit in enumerate(units)]
        below, above = (offset + sum(column) for column in zip(*ends, strict=True))
        assert below - 1e-11 < least <= below and above <= most < above + 1e-11


@every_primitive
def test_what_z3_is_told_of_it_allows_its_true_value(op):
    for point in (Fraction(3, 8), Fraction(7, 8)):
        value, here = Fraction(float(truth(op)(float(point)))), Variable("x", g.const(point), g.const(point))
        elsewhere = g.lt(g.const(Fraction(1, 10**9)), g.call("abs", g.call(op, x) - value))
        assert smt.translate(Obligation((here,), (), elsewhere))[0].check() == z3.sat
