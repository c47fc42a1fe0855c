"""The real-time tube holds every path, and little more."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import erf

import safeagent as sa
from safeagent.check.realtime.follow import Ending
from safeagent.check.rules.recovery import BLOCKS, CertifiedSet, Verifier
from safeagent.model import graph as g


def tube(box, samples, substeps=1, **tables):
    """(samples, states, 2): its boxes. They are those of one long action."""
    names = [f"x{k}" for k in range(len(box))]
    tables = {"state": dict.fromkeys(names, (-99, 99)), "task": {"start": dict.fromkeys(names, 0)}} | tables
    timing = {"period": 0.05, "duration": f"0.05 * {samples}"} if "flow" in tables else {"duration": samples}
    verifier = Verifier(sa.Formulation(timing=timing, **tables).core, CertifiedSet(g.FALSE), samples, substeps)
    assert verifier.verify(np.array(box, float), [0]).ending == Ending.SHORT
    return verifier.sheet.first


@pytest.mark.parametrize("size", [2, 18])
def test_a_linear_map_reaches_what_it_exactly_does_long_after_generators_are_merged(size):
    """18 states need rows of more than one vector of lanes."""
    rng, samples = np.random.default_rng(size), 6 * BLOCKS
    turn = rng.normal(size=(size, size)) / np.sqrt(size)
    A, B = expm(0.05 * (turn - turn.T) - 0.02 * np.eye(size)).round(6), rng.uniform(0, 1, size).round(3)
    step = {f"x{i}": " + ".join([f"{B[i]} * w{i}", *(f"{a} * x{j}" for j, a in enumerate(A[i]))]) for i in range(size)}
    boxes = tube([[0.9, 1.1]] * size, samples, step=step, uncertain={f"w{i}": [-0.01, 0.01] for i in range(size)})
    power, pushed = np.eye(size), np.zeros(size)
    for box in boxes:
        pushed, power = pushed + 0.01 * abs(power) @ B, A @ power
        centre, radius = power.sum(axis=1), pushed + 0.1 * abs(power).sum(axis=1)
        assert (box[:, 0] <= centre - radius + 1e-13).all() and (centre + radius - 1e-13 <= box[:, 1]).all()
        assert (box[:, 1] - box[:, 0] <= 2 * 1.25 * radius).all()


FIELDS = {
    "x1 * cos(x0) - 3 * sin(x0) - 2 * x1": lambda x, v: v * np.cos(x) - 3 * np.sin(x) - 2 * v,
    "clip(-9 * x0 - 4 * x1, -2, 2)": lambda x, v: np.clip(-9 * x - 4 * v, -2, 2),
    "-x0 - x1 * abs(x1) - x1": lambda x, v: -x - v * abs(v) - v,
    "(-x0 if x0 > 0.3 else -2 * x0) - 3 * x1": lambda x, v: (-x if x > 0.3 else -2 * x) - 3 * v,
    "-200 * (x1 + tanh(x0))": lambda x, v: -200 * (v + np.tanh(x)),
    "1 - exp(x0) - erf(2 * x1) - atan(x1) / (2 + x0)": lambda x, v: 1 - np.exp(x) - erf(2 * v) - np.arctan(v) / (2 + x),
}


@pytest.mark.parametrize("rate", FIELDS)
def test_a_flow_stays_in_its_tube_under_pushes_that_switch(rate):
    rng, start = np.random.default_rng(0), np.array([[0.99, 1.01], [-0.01, 0.01]])
    boxes = tube(start, 50, flow={"x0": "x1", "x1": f"{rate} + w"}, uncertain={"w": [-0.05, 0.05]})
    reached = []
    for switch in (0, 10, 25, 35, 44):
        for side in (0, 1):
            x, path = np.array([start[0, side], start[1, rng.integers(2)]]), []
            for first, last, sign in ((0, switch, 1 - 2 * side), (switch, 50, 2 * side - 1)):
                times = 0.05 * np.arange(first, last + 1)
                field = lambda _, x, w=0.05 * sign: [x[1], FIELDS[rate](*x) + w]  # noqa: E731
                if last > first:
                    path += list(solve_ivp(field, times[[0, -1]], x, "LSODA", times[1:], rtol=1e-9, atol=1e-11).y.T)
                    x = path[-1]
            reached.append(path)
    low, high = np.min(reached, axis=0), np.max(reached, axis=0)
    assert (boxes[..., 0] <= low + 1e-7).all() and (high - 1e-7 <= boxes[..., 1]).all()
    assert np.diff(boxes[-1, 0]) < 6 * (high - low)[-1, 0]


@pytest.mark.parametrize(("wall", "fine"), [(7.001, True), (6.999, False)])
def test_a_test_that_was_passed_over_for_a_while_is_made_again_in_time(wall, fine):
    line = {"state": {"x": [-99, 99]}, "step": {"x": "x + 0.1"}, "task": {"safe": f"x <= {wall}", "start": {"x": 0}}}
    verifier = Verifier(sa.Formulation(**line).core, CertifiedSet(g.FALSE), 70, 1)
    assert (verifier.verify(np.zeros((1, 2)), [0] * 70).ending == Ending.SHORT) == fine


@pytest.mark.parametrize("box", [[1, 0], [0, np.inf], [np.nan, np.nan], [-1e200, 1e200]])
def test_no_plan_sets_out_from_a_box_that_is_empty_or_endless(box):
    model = sa.Formulation(state={"x": [-99, 99]}, step={"x": "0"}, task={"start": {"x": 0}})
    assert not Verifier(model.core, CertifiedSet(g.TRUE), 9, 1).verify(np.array([box], float), [0]).verified
