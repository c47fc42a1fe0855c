"""Both validated flows, against closed forms and high-order integration."""

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import safeagent as sa
from safeagent.check.rules.program import program
from safeagent.check.rules.shear import sheared
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.numeric.flow import Flow
from tests.conftest import CASES


def plan_of(formulation, action=0):
    core = formulation.core
    return program(core, core.tasks[0], core.actions[action], core.disturbances)


def by_prover(plan, low, high, substeps=1):
    found = Flow(plan, substeps).push(np.array([low], float), np.array([high], float))
    return found.admissible[0], found.end_low[0], found.end_high[0], (found.change_low[0], found.change_high[0])


def by_checker(plan, low, high, substeps=1):
    disturbances = (*plan.coordinates, *plan.loose)[plan.states + len(plan.law.targets) :]
    rest = np.array([w.box for w in disturbances]).reshape(-1, 2)
    paths = ValidatedFlow(plan, substeps).follow(np.array([low], float), np.array([high], float), rest)
    ends = paths.ends.low.min(0, initial=np.inf), paths.ends.high.max(0, initial=-np.inf)
    return not paths.undecided[0], *ends, np.array(paths.change)[:, 0]


BOTH = pytest.mark.parametrize("push", [by_prover, by_checker])


def scalar(rate, **tables):
    task = {"lyapunov": "x", "level": 1e9}
    return sa.Formulation(
        state={"x": ["-inf", "inf"]}, flow={"x": rate}, timing={"period": 0.125, "duration": 0.5}, task=task, **tables
    )


@BOTH
@settings(max_examples=25)
@given(start=st.floats(-2, 0.6) | st.floats(-1e-300, 1e-300), width=st.floats(0, 0.05))
def test_the_flow_holds_the_closed_form_solution(push, start, width):
    admissible, low, high, _ = push(plan_of(scalar("x**2")), [start], [start + width], 2)
    assert admissible
    with mp.workdps(400):
        for x in map(mp.mpf, (start, start + width)):
            assert low[0] <= x / (1 - x / 2) <= high[0]


@BOTH
@pytest.mark.parametrize("box", [(2.5, 2.5), (1.0, np.inf), (np.nan, np.nan), (1e308, 1e308)])
def test_a_solution_that_escapes_is_not_admissible(push, box):
    assert not push(plan_of(scalar("x**2")), box[:1], box[1:])[0]


@BOTH
def test_a_disturbance_may_vary_in_time_and_a_constant_may_not(push):
    def reach(constant):
        tables = {"state": {"x": [-9, 9], "y": [-9, 9]}, "flow": {"x": "y", "y": "-x + w"}, "task": {}}
        uncertain = {"w": {"range": [-0.1, 0.1], "constant": constant}}
        formulation = sa.Formulation(**tables, uncertain=uncertain, timing={"period": 0.157, "duration": 6.28})
        return push(plan_of(formulation), [0, 0], [0, 0], 2)[2][0]

    assert reach(False) >= 0.4  # Pushed in resonance for one turn, x gains 4 * 0.1.
    assert reach(True) < 0.1  # Under a constant force it returns to where it began.


@BOTH
def test_sliding_along_a_switching_surface_is_enclosed(push):
    formulation = scalar("-sign(x)").replace(timing={"period": None})
    admissible, low, high, _ = push(plan_of(formulation), [0.2], [0.25])
    assert admissible and low[0] <= 0 <= high[0]


@BOTH
def test_crossing_a_switching_surface_costs_one_step_of_width(push):
    formulation = scalar("-1 if x > 0 else -2").replace(timing={"period": None})
    admissible, low, high, _ = push(plan_of(formulation), [0.2], [0.2])
    assert admissible and low[0] <= -0.6 <= high[0] and high[0] - low[0] < 0.05


def held(law, rate, state, period, samples):
    for _ in range(samples):
        u = law(*state)
        state = solve_ivp(
            lambda t, s, u=u: [s[1], rate(s[0], u)], (0, period), state, "DOP853", rtol=1e-13, atol=1e-15
        ).y[:, -1]
    return state


@BOTH
def test_a_stiff_held_law_shrinks_the_box_as_it_does_the_truth(push):
    plan = plan_of(sa.load(CASES / "pd-100-hz.toml"))
    admissible, low, high, _ = push(plan, [0.19, 0.09], [0.21, 0.11])
    ends = np.array(
        [
            held(lambda a, w: -10 * a - 15 * w, lambda a, u: 15 * np.sin(a) + 3 * u, s, 0.01, 50)
            for s in ([0.19, 0.09], [0.21, 0.11])
        ]
    )
    assert admissible and (low <= ends).all() and (ends <= high).all()
    assert high[0] - low[0] < 1.05 * np.ptp(ends[:, 0])


@BOTH
@settings(max_examples=8)
@given(theta=st.floats(-3, 3), omega=st.floats(-0.1, 0.1), share=st.floats(0, 1))
def test_a_switching_law_is_enclosed_with_its_change_in_energy(push, theta, omega, share):
    plan = plan_of(sa.load(CASES / "pendulum-ea.toml").replace(timing={"duration": 0.3}, task={"goal": "energy >= 3"}))
    admissible, low, high, change = push(plan, [theta, omega], [theta + 0.003, omega + 0.003])
    start = np.array([theta, omega]) + 0.003 * share
    end = held(
        lambda a, w: 0.2222 if w > 0 or (w == 0 and a >= 0) else -0.2222, lambda a, u: np.sin(a) + u, start, 0.01, 30
    )
    assert admissible and (low - 1e-12 <= end).all() and (end <= high + 1e-12).all()
    assert (
        change[0] - 1e-12 <= np.cos(start[0]) - np.cos(end[0]) + (start[1] ** 2 - end[1] ** 2) / 2 <= change[1] + 1e-12
    )


@BOTH
@pytest.mark.parametrize(
    ("rate", "stays"), [("-x * y", True), ("y - x", True), ("-sqrt(abs(x))", False), ("-y", False)]
)
def test_a_field_that_vanishes_on_a_wall_keeps_it_only_if_it_is_lipschitz(push, rate, stays):
    """From x = 0, x = -t**2 / 4 solves the third."""
    tables = {"state": {"x": [0, 1], "y": [0, 1]}, "timing": {"period": 0.1, "duration": 0.3}, "task": {}}
    assert push(plan_of(sa.Formulation(flow={"x": rate, "y": "-y"}, **tables)), [0, 0], [0.1, 0.1])[0] == stays


SWITCHED = sa.Formulation(
    state={"a": {"range": ["-pi", "pi"], "periodic": True}, "w": [-9, 9]},
    input={"u": [-3, 3]},
    flow={"a": "w", "w": "sin(a) + u"},
    reset={"w": "0.99 * w"},
    timing={"period": 0.05, "duration": 0.05},
    task={"lyapunov": "w**2 - cos(a)", "level": 100},
    actions={"slide": {"u": "-3 if 2 * w + a + sin(a) - 1 > 0 else 3"}},
)


@BOTH
@settings(max_examples=20)
@given(angle=st.floats(-3.1, 3.1) | st.just(3.13), gap=st.floats(-0.3, 0.3) | st.just(4.0), share=st.floats(0, 1))
def test_the_shear_follows_the_same_paths_through_switches_resets_and_seams(push, angle, gap, share):
    def rest(a):
        return (a + np.sin(a)) / 2

    corner = np.array([angle, gap - rest(angle) + 0.5])
    plan = sheared(SWITCHED.core, plan_of(SWITCHED)._replace(samples=8))
    admissible, low, high, change = push(plan, corner, corner + 0.002, 2)
    start = end = corner + 0.002 * share
    for _ in range(8):
        a, w = held(lambda a, w: -3 if w + rest(a) > 0.5 else 3, lambda a, u: np.sin(a) + u, end, 0.05, 1)
        end = np.array([(a + np.pi) % (2 * np.pi) - np.pi, 0.99 * w])
    seen = np.array([end[0], end[1] + rest(end[0])])
    assert admissible and (low - 1e-12 <= seen).all() and (seen <= high + 1e-12).all()
    assert change[0] - 1e-12 <= np.diff([w**2 - np.cos(a) for a, w in (start, end)])[0] <= change[1] + 1e-12
    assert abs(angle) > 2.5 or high[1] - low[1] < 0.7


@pytest.mark.parametrize("gap", ["w + 1 / a", "w + floor(a)", "w + sqrt(abs(a))", "w + a * w", "w - pi"])
def test_no_shear_rests_on_a_pole_a_jump_or_the_state_that_it_replaces(gap):
    formulation = SWITCHED.replace(actions={"slide": {"u": f"-3 if {gap} > 0 else 3"}})
    assert not sheared(formulation.core, plan_of(formulation)).entry


@BOTH
def test_a_disturbance_far_from_zero_blurs_no_more_than_its_true_effect(push):
    formulation = scalar("(w - 20) / 10", uncertain={"w": [18, 22]}).replace(
        task={"lyapunov": "(x - 60)**2 + x**2 / 1e9"}
    )
    change = push(plan_of(formulation), [61], [61])[3]  # x moves by at most 0.1.
    assert -0.23 < change[0] <= -0.19 and 0.21 <= change[1] < 0.23


@BOTH
def test_a_guard_on_a_varying_disturbance_says_nothing_about_its_next_value(push):
    tables = {"state": {"x": [-9, 9], "y": [-9, 9]}, "uncertain": {"w": [-1, 1]}, "timing": {"duration": 2}, "task": {}}
    formulation = sa.Formulation(**tables, step={"x": "1 if w > 0.5 else 0", "y": "x * w"})
    assert push(plan_of(formulation), [0, 0], [0, 0])[1][1] <= -1


@BOTH
def test_pieces_on_either_side_of_a_seam_are_not_merged(push):
    formulation = sa.Formulation(
        state={"x": [-9, 9], "heading": {"range": ["-pi", "pi"], "periodic": True}},
        flow={"x": "cos(heading)", "heading": "x / 1e30"},
        timing={"period": 0.1, "duration": 1},
        task={},
    )
    _, low, high, _ = push(plan_of(formulation), [0, -3.1415926535897936], [0, -3.13])
    assert low[0] <= -1 and high[0] < -0.99
