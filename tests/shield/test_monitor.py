"""The monitor is silent on the model, and loud at the first sample that the model cannot make."""

import ctypes
import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import safeagent as sa
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.shield import Shield, Violation
from safeagent.shield.double_double import DoubleDoubles
from safeagent.shield.error_bound import ErrorBound
from safeagent.shield.forecast import _clear_of_kink
from safeagent.shield.intervals import Interval, Intervals
from safeagent.shield.machine import assemble
from tests.shield.test_export_c import build

ANY = ["-inf", "inf"]


def watching(**tables):
    """A shield whose task asks nothing, so that only the forecast can object."""
    return Shield(sa.verify(sa.Formulation(task={}, **tables), timeout=20, jobs=1).certificate)


def objects(shield, state, end, proposal=0):
    episode = shield.start(state)
    episode.filter(proposal)
    try:
        episode.observe(end, samples=1)
    except Violation:
        return True
    return False


@pytest.mark.parametrize(
    ("step", "ends"),
    [("n + k", [4, 5, 6]), ("n + (1 if k > 0 else 0)", [5, 6]), ("n + k * k", [5, 6]), ("min(n + k, 4)", [4])],
)
def test_a_disturbed_count_may_end_where_the_model_can_and_nowhere_else(step, ends):
    whole = {"integer": True}
    shield = watching(
        state={"n": whole | {"range": ANY}}, uncertain={"k": whole | {"range": [-1, 1]}}, step={"n": step}
    )
    assert [n for n in range(10) if not objects(shield, [5], [n])] == ends


def swing(t, x, length=1.0, wind=0.0):
    return [x[1], 9.81 / length * np.sin(x[0]) - x[1] / 2 + 1 + wind]


def pendulum(**tables):
    flow = {"x": "v", "v": "9.81 * sin(x) - v / 2 + u" + " + w" * ("uncertain" in tables)}
    rest = {"input": {"u": [-2, 2]}, "actions": {"push": {"u": 1}}, "timing": {"period": 0.05}}
    return watching(
        state={"x": {"range": ["-pi", "pi"], "periodic": True}, "v": [-40, 40]}, flow=flow, **rest, **tables
    )


def test_a_pendulum_one_percent_longer_is_caught_at_the_first_sample_in_python_and_in_c(tmp_path):
    shield, rng = pendulum(), np.random.default_rng(0)
    ask = build(shield, tmp_path)
    for state, length in zip(rng.uniform([0.3, -3], [2.5, 3], (20, 2)), itertools.cycle([1, 1.01])):
        end = solve_ivp(swing, (0, 0.05), state, args=(length,), rtol=1e-11, atol=1e-11).y[:, -1]
        assert objects(shield, state, end) == (length != 1) == (ask([0, -1], 0, np.array([state, end]))[1, 1] > 0)


def test_sensor_error_and_wind_at_their_worst_are_excused_and_half_as_much_again_is_not():
    shield, rng = pendulum(uncertain={"w": [-1, 1]}, sensor={"x": 0.001, "v": 0.002}), np.random.default_rng(0)
    for state in rng.uniform(-3, 3, (20, 2)):
        for sign, more in itertools.product([-1, 1], [1, 1.5]):
            end = solve_ivp(swing, (0, 0.05), state, args=(1, sign * more), rtol=1e-11, atol=1e-11).y[:, -1]
            error = sign * np.array([0.001, 0.002])
            assert objects(shield, state - error, end + error) == (more > 1)


def test_a_stiff_plant_and_a_chain_at_rest_are_watched_too():
    stiff = watching(state={"x": [-1, 2]}, flow={"x": "-80 * (x - 1)"}, timing={"period": 0.1})
    assert [objects(stiff, [0], [1 - np.exp(-rate)]) for rate in (8, 7)] == [False, True]
    names = list("abcde")
    flow = {x: f"{y} / 2 - {x}" for x, y in zip(names, [*names[1:], "1"], strict=True)}
    chain = watching(state={x: [-1, 1] for x in names}, flow=flow, timing={"period": 0.1})
    end = expm(0.1 * (np.eye(6, k=1) / 2 - np.diag([1, 1, 1, 1, 1, 0])))[:5, 5]
    assert [objects(chain, np.zeros(5), end + shift) for shift in (0, np.eye(5)[0] * 1e-4)] == [False, True]


def test_dry_friction_gets_a_shield_that_is_silent_across_the_switch_and_sharp_away_from_it():
    tables = {"state": {"x": [-3, 3]}, "input": {"u": [-1, 1]}, "flow": {"x": "u - 0.15 * sign(x - 1)"}}
    tables |= {"timing": {"period": 0.5}, "task": {"lyapunov": "abs(x)", "goal": "abs(x) <= 0.9", "start": {"x": 2}}}
    shield = Shield(sa.verify(sa.Formulation(**tables, actions={"left": {"u": -1}, "right": {"u": 1}})).certificate)
    for x in np.linspace(0.95, 2, 30):
        above = np.clip((x - 1) / 1.15, 0, 0.5)
        assert not objects(shield, [x], [x - 1.15 * above - 0.85 * (0.5 - above)])
    assert objects(shield, [2], [2 - 0.5 * 1.14])


def test_inputs_that_are_held_for_longer_than_was_checked_are_a_violation():
    shield = watching(state={"x": ANY}, input={"u": [-1, 1]}, step={"x": "x"}, actions={"rest": {"u": 0}})
    episode = shield.start([0])
    episode.filter([0.5])
    with pytest.raises(Violation, match="more samples"):
        episode.observe([0], samples=2)


X = g.var("x")


@pytest.mark.parametrize("op", g.FUNCTIONS)
def test_every_arithmetic_of_the_shield_encloses_every_function(op):
    root = g.call(op, X * 3 / 7 + Fraction(1, 10))

    def function(code, memory):
        wide = Intervals(code, {X: Interval(memory[0] - memory[1], memory[0] + memory[1])})(root)
        fine = DoubleDoubles(code, {X: (memory[0], memory[1])})(root).interval
        return dict(enumerate([*wide, *fine], 2))

    code, bound = assemble(function, 6), ErrorBound({X: g.const(Fraction(1, 16))})
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    for x, radius, side in itertools.product([0.125, 0.75, 1.875], [0, 2**-30, 2**-4], [-1, 0, 1]):
        run((memory := np.array([x, radius, 0, 0, 0, 0])).ctypes.data)
        low, high = exact.bounds(root, {X: Fraction(x + side * radius)})
        assert max(memory[2::2]) <= low <= high <= min(memory[3::2])
        assert np.ptp(memory[2:]) <= 100 * radius + 1e-13
        assert exact.bounds(bound.lowest(root), {X: Fraction(x)})[0] <= high
        assert exact.bounds(bound.highest(root), {X: Fraction(x)})[1] >= low
    assert _clear_of_kink(root).op in g.PREDICATES
