"""The tube against runs that know nothing of the graph: Python evaluates the text, and mpmath or scipy solves it."""

import math

import mpmath
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import linprog

import safeagent as sa
from safeagent.check.tube.loop import Conditions, closed_loop, with_sloped_switches
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope

NAMES = ("x", "y", "z")
MATH = vars(math) | {"clip": lambda x, low, high: min(max(x, low), high)}
TERMS = [
    "x * y", "sin(2 * z)", "y**2", "x**3", "tanh(3 * x)", "cos(x + y)", "z / (2 + x**2)", "abs(y)", "sqrt(3 + z**2)",
    "w * x", "k * y", "u * cos(z)", "max(x, z)", "exp(-y**2)", "w", "k",
]  # fmt: skip
LAWS = ["-x - y", "clip(-3 * x, -0.4, 0.4)", "tanh(z - x)", "0.2 if y < 0 else -0.2", "y if x < 0.1 else z - 1"]
seeds = st.integers(0, 2**32)


def tube_of(generators=40, **tables):
    core = sa.Formulation(task={"within": 1}, **tables).core
    return Tube(closed_loop(core, core.actions[0], Conditions()), generators)


def holds(points, state, symbols):
    """Whether the set holds `state`, with the symbols of the start at their true values."""
    rest = np.hstack([points.generators[:, len(symbols) :], np.diag(points.slack + 1e-9)])
    gap = state - points.centre - points.generators[:, : len(symbols)] @ symbols
    scale = abs(rest).sum(1)
    inside = linprog(np.zeros(rest.shape[1]), A_eq=rest / scale[:, None], b_eq=gap / scale, bounds=(-1, 1)).success
    return inside and (points.low - 1e-9 <= state).all() and (state <= points.high + 1e-9).all()


@settings(max_examples=60)
@given(st.sampled_from(["step", "sampled", "continuous"]), st.sampled_from([3, 40]), st.sampled_from([1, 3]), seeds)
def test_the_tube_holds_a_run_under_extreme_switching_disturbances(time, generators, substeps, seed):
    rng, period = np.random.default_rng(seed), 0.1
    rates = [f"{rng.normal():.2f} * {rng.choice(NAMES)} - {name} + u" for name in NAMES]
    rates = [rate + "".join(f" + {rng.normal():.2f} * ({term})" for term in rng.choice(TERMS, 2)) for rate in rates]
    law, error = str(rng.choice(LAWS[:3] if time == "continuous" else LAWS)), 0.01
    lines = [f"{name} + 0.1 * ({rate})" if time == "step" else rate for name, rate in zip(NAMES, rates, strict=True)]
    tube = tube_of(
        generators, state=dict.fromkeys(NAMES, (-9, 9)), input={"u": [-9, 9]}, sensor={"x": error},
        actions={"a": {"u": law}},
        uncertain={"w": [-0.1, 0.2], "k": {"range": [0.4, 0.5], "constant": True}},
        **{"step" if time == "step" else "flow": dict(zip(NAMES, lines, strict=True))},
        **{"sampled": {"timing": {"period": period}}, "continuous": {"simulation": {"step": period}}}.get(time, {}),
    )  # fmt: skip
    tube = Tube(with_sloped_switches(tube.loop), generators) if seed % 2 else tube
    middle, radius = np.append(rng.uniform(-0.5, 0.5, 3), 0.45), np.append(10.0 ** rng.uniform(-4, -1, 3), 0.05)
    tube.begin(Zonotope.box(middle - radius, middle + radius))
    symbols = rng.choice([-1.0, 1.0], 4)
    *state, k = middle + radius * symbols
    field, control = compile(f"[{', '.join(lines)}]", "", "eval"), compile(law, "", "eval")

    def ask(at, miss):
        return eval(control, MATH, dict(zip(NAMES, at + np.array([miss, 0, 0]), strict=True)))

    def value(at, u, w):
        return np.array(eval(field, MATH, dict(zip(NAMES, at, strict=True), u=u, w=w, k=k)))

    w, miss, restless = 0.2, error, rng.choice([0.0, 0.2, 0.9])
    for sample in range(8):
        assume(tube.advance(1, substeps).fault == Fault.NONE)
        held, span = ask(state, miss), tube.spans[sample][:3]
        for length in [None] if time == "step" else np.diff([0, *np.sort(rng.uniform(0, period, 2)), period]):
            w, miss = 0.1 - w if rng.random() < restless else w, -miss if rng.random() < restless else miss
            if length is None:
                state = value(state, held, w)
                continue

            def rate(_, at, w=w, miss=miss, held=held):
                return value(at, held if time == "sampled" else ask(at, miss), w)

            state = solve_ivp(rate, (0, length), state, "DOP853", rtol=1e-12, atol=1e-13).y[:, -1]
            assert (span["low"] - 1e-9 <= state).all() and (state <= span["high"] + 1e-9).all()
        assert holds(tube.now, np.append(state, k), symbols)


def linear_tube(A, push, period, generators=40):
    names = NAMES[: len(A)]
    rows = [" + ".join(f"{a!r} * {name}" for a, name in zip(row, names, strict=True)) for row in A.tolist()]
    flow = {name: f"{row} + {b!r} * w" for name, row, b in zip(names, rows, push.tolist(), strict=True)}
    state = dict.fromkeys(names, (-1e6, 1e6))
    return tube_of(generators, state=state, uncertain={"w": [-1, 1]}, flow=flow, timing={"period": period})


@settings(max_examples=20)
@given(st.sampled_from([1.0, 30.0, 1e4]), seeds)
def test_a_linear_flow_is_exact_however_stiff(stiffness, seed):
    rng = np.random.default_rng(seed)
    A = np.round(rng.normal(size=(3, 3)) - np.diag([1, 1, stiffness]), 3)
    tube = linear_tube(A, np.zeros(3), 0.25)
    tube.begin(Zonotope.box(np.array([0.0, 1, -1]), np.array([1.0, 3, 1])))
    assert tube.advance(4, 1).fault == Fault.NONE
    with mpmath.workdps(40):
        E = np.array(
            mpmath.expm(mpmath.matrix([[mpmath.mpf(repr(a)) for a in row] for row in A.tolist()])).tolist(), float
        )
    centre, radius, now = E @ [0.5, 2, 0], abs(E) @ [0.5, 1, 1], tube.now
    assert (now.low <= centre - radius).all() and (centre + radius <= now.high).all()
    assert (now.high - now.low <= 2 * radius + 1e-6 * stiffness).all()


@settings(max_examples=15)
@given(st.floats(0.5, 3), st.floats(0.1, 1), st.sampled_from([12, 60]))
def test_the_tube_is_close_to_what_the_worst_disturbance_reaches(frequency, damping, generators):
    """That is the integral of |exp(A t) b|, reached by a disturbance that switches with its sign."""
    A, push = np.round([[0, 1], [-(frequency**2), -damping]], 2), np.array([0.3, 1.0])
    tube = linear_tube(A, push, 0.05, generators)
    tube.begin(Zonotope.box(np.zeros(2), np.zeros(2)))
    assert tube.advance(200, 2).fault == Fault.NONE
    rates, modes = np.linalg.eig(A + 1e-9 * np.eye(2, k=1))
    times = (np.arange(100_000) + 0.5) / 10_000
    response = (modes @ (np.exp(rates[:, None] * times) * np.linalg.solve(modes, push)[:, None])).real
    reach = abs(response).mean(1) * 10
    assert (reach * (1 - 1e-6) <= tube.now.high).all()
    assert (tube.now.high <= reach * (1.15 if generators == 60 else 2.5)).all()


def test_a_nonlinear_tube_is_within_a_tenth_of_the_true_width():
    tube = tube_of(state={"x": [-9, 9], "y": [-9, 9]}, flow={"x": "y", "y": "-sin(x) - y / 5"}, timing={"period": 0.1})
    tube.begin(Zonotope.box(np.array([0.99, -0.01]), np.array([1.01, 0.01])))
    tube.advance(50, 8)
    ends = [
        solve_ivp(lambda _, s: [s[1], -math.sin(s[0]) - s[1] / 5], (0, 5), [x, y], rtol=1e-11, atol=1e-12).y[:, -1]
        for x in (0.99, 1.01) for y in (-0.01, 0.01)
    ]  # fmt: skip
    ratio = (tube.now.high - tube.now.low) / np.ptp(ends, axis=0)
    assert (ratio >= 1).all() and (ratio < 1.1).all()


def test_a_sliding_mode_stays_in_the_tube():
    tube = tube_of(state={"x": [-9, 9]}, flow={"x": "-sign(x)"}, simulation={"step": 0.01})
    tube.begin(Zonotope.box(np.array([0.05]), np.array([0.05])))
    assert tube.advance(10, 1).fault == Fault.NONE and tube.now.low[0] <= 0 <= tube.now.high[0]


@pytest.mark.parametrize("rate", ["x**2", "-1 / x", "-sqrt(x) - 1"])
def test_the_tube_is_lost_where_the_solution_ends(rate):
    tube = tube_of(state={"x": [-9, 9]}, flow={"x": rate}, timing={"period": 0.25})
    tube.begin(Zonotope.box(np.ones(1), np.ones(1)))
    outcome = tube.advance(8, 64)
    assert outcome.fault == Fault.LOST and 1 <= outcome.samples <= 3


def test_a_tube_does_not_remember_its_last_start():
    tube = tube_of(state={"x": [-9, 9]}, flow={"x": "-x**3"}, timing={"period": 0.1})
    ends = []
    for low in (0.5, 2.0, 0.5):
        tube.begin(Zonotope.box(np.array([low]), np.array([low + 0.1])))
        tube.advance(5, 4)
        ends.append((tube.now.low[0], tube.now.high[0]))
    assert ends[0] == ends[2]
