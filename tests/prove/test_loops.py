"""Loops as they are deployed, with all that is uncertain in them: each is proved and checked, and its twin refuted."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import safeagent as sa
from tests.conftest import CASES

EXAMPLES = Path(__file__).parents[2] / "examples"
STIFF = sa.load(CASES / "pd-100-hz.toml")
QUADROTOR = sa.load(EXAMPLES / "quadrotor.toml")
HOVER = "clip(9.81 + lift, 0, 20)", "clip(lean, -60, 60)"
_GYM = sa.load("gym-cartpole").tables()
CART = sa.Formulation(
    state=_GYM["state"] | {"theta": [-0.4, 0.4]},
    input={"force": [-50, 50]},
    define=_GYM["define"] | {"V": _GYM["task"]["lyapunov"]},
    flow={"x": "v", "v": "push - 0.05 * alpha * cos(theta) / 1.1", "theta": "omega", "omega": "alpha"},
    timing={"period": 0.02, "duration": 0.2},
    task={"lyapunov": "V", "goal": "V <= 0.05", "level": 1, "start": "V <= 1"},
    actions={"hold": {"force": 0}},
)


def stiff(rate="15 * sin(theta) + 3 * u", **tables):
    return STIFF.replace(flow={"omega": rate}, **tables)


def euler(formulation, step, steps):
    flow = formulation.tables()["flow"]
    tables = formulation.tables() | {"step": {x: f"{x} + {step} * ({rate})" for x, rate in flow.items()}}
    return sa.Formulation(
        **{key: table for key, table in tables.items() if key != "flow"} | {"timing": {"duration": steps}}
    )


# Each entry gives a true formulation for its first number, and a false one for its second.
LOOPS = {
    "a stiff loop in a wind": (
        lambda most: stiff("15 * sin(theta) + 3 * u + wind", uncertain={"wind": [-most, most]}),
        (0.1, 3),
    ),
    "a stiff loop with a sensor": (lambda most: stiff(sensor={"theta": 0.001, "omega": most}), (0.001, 0.1)),
    "a stiff loop with an actuator that misses": (lambda most: stiff(actuator={"u": most}), (0.03, 1)),
    "an energy pump with a measured angle, in a wind that may move its stall out of the band": (
        lambda most: sa.load(CASES / "pendulum-mea.toml").replace(
            sensor={"theta": 1e-7},
            uncertain={"wind": [-most, most]},
            flow={"omega": "sin(theta) + u + wind"},
            actions={"full": None},
        ),
        (0, 0.03),
    ),
    "a stiff loop with unknown gravity": (
        lambda most: stiff("g * sin(theta) + 3 * u", uncertain={"g": {"range": [13, most], "constant": True}}),
        (17, 31),
    ),
    "an obstacle with corners": (
        lambda edge: sa.Formulation(
            state={"x": [-2, 2], "y": [-2, 2]},
            flow={"x": "-x", "y": "-y"},
            timing={"period": 0.1},
            task={"lyapunov": "x**2 + y**2", "goal": "x**2 + y**2 <= 0.1", "safe": f"x <= 1 or y <= 1 or y >= {edge}"},
        ),
        (3, 1.5),
    ),
    "a wrapped error": (
        lambda gain: sa.Formulation(
            state={"heading": {"range": ["-pi", "pi"], "periodic": True}},
            input={"turn": [-4, 4]},
            define={"error": "wrap(1 - heading)"},
            flow={"heading": "turn"},
            timing={"period": 0.1, "duration": 0.3},
            task={"lyapunov": "abs(error)", "goal": "abs(error) <= 0.1"},
            actions={"steer": {"turn": f"{gain} * error"}},
        ),
        (1, -0.01),
    ),
    "a measured angle at its seam": (
        lambda error: sa.Formulation(
            state={"heading": {"range": ["-pi", "pi"], "periodic": True}},
            input={"turn": [-4, 4]},
            sensor={"heading": error},
            flow={"heading": "turn"},
            timing={"period": 0.1},
            task={"lyapunov": "heading**2", "goal": "abs(heading) <= 0.1"},
            actions={"steer": {"turn": "-heading"}},
        ),
        (0.01, 0.2),
    ),
    "a measured angle whose seam is above the level": (
        lambda error: sa.Formulation(
            state={"heading": {"range": ["-pi", "pi"], "periodic": True}},
            input={"turn": [-1.1, 1.1]},
            sensor={"heading": error},
            flow={"heading": "turn * cos(heading)"},
            timing={"period": 0.1, "duration": 0.3},
            task={"lyapunov": "heading**2", "goal": "abs(heading) <= 0.1", "start": {"heading": [-0.8, 0.8]}},
            actions={"steer": {"turn": "-1 if heading > 0 else 1"}},
        ),
        (0.01, 0.2),
    ),
    "a measured angle whose goal lies across its seam": (
        lambda error: sa.Formulation(
            state={"phase": {"range": [0, "2 * pi"], "periodic": True}, "w": [-3, 3]},
            input={"u": [-8, 8]},
            sensor={"phase": error},
            define={"e": "wrap(phase)"},
            flow={"phase": "w", "w": "u"},
            timing={"period": 0.05, "duration": 1},
            task={
                "lyapunov": "2 * e**2 + e * w + w**2 / 2",
                "goal": "e**2 + w**2 <= 0.02",
                "start": {"phase": 1, "w": 0},
            },
            actions={"lock": {"u": "clip(-4 * e - 3 * w, -8, 8)"}},
        ),
        (0.01, 0.5),
    ),
    "shares that near zero and one, and never pass them": (
        lambda leak: sa.Formulation(
            state={"well": [0, 1], "ill": [0, 0.05]},
            uncertain={"contact": [0.05, 0.07]},
            flow={"well": "-contact * well * ill", "ill": f"contact * well * ill - 0.1 * ill - {leak}"},
            timing={"period": 1, "duration": 7},
            task={},
        ),
        (0, 1e-6),
    ),
    "a sliding mode in a wind": (
        lambda most: sa.Formulation(
            state={"x": [-1.5, 1.5], "v": [-2, 2]},
            input={"u": [-3, 3]},
            uncertain={"wind": [-most, most]},
            flow={"x": "v", "v": "u + wind"},
            timing={"period": 0.01, "duration": 2},
            task={"lyapunov": "x**2 + 2 * (v + x)**2", "goal": "x**2 + v**2 <= 0.04", "start": {"x": 0.5, "v": 0.1}},
            actions={"slide": {"u": "-3 if v + x > 0 else 3"}},
        ),
        (0.3, 3.2),
    ),
    "four states, sampled, in a long thin region": (
        lambda gain: CART.replace(actions={"hold": {"force": f"22.5 * x + 21.5 * v + 100 * theta + {gain} * omega"}}),
        (22, 12),
    ),
    "six states, with a limit that is met": (
        lambda most: QUADROTOR.replace(
            actions={"gentle": {"thrust": HOVER[0], "torque": f"clip(lean, -{most}, {most})"}, "brisk": None}
        ),
        (12, 0.5),
    ),
    "six states, with an actuator that misses": (
        lambda most: QUADROTOR.replace(actuator={"thrust": most}, actions={"brisk": None}),
        (0.001, 2),
    ),
    "six states, sampled": (lambda period: QUADROTOR.define({"period": period}), (0.02, 0.2)),
    "six states, with limits that are never met": (
        lambda wind: QUADROTOR.replace(
            uncertain={"wind": [-wind, wind]},
            timing={"period": None},
            actions={"gentle": dict(zip(("thrust", "torque"), HOVER, strict=True)), "brisk": None},
        ),
        (0.02, 2),
    ),
    "six states, as a map of several steps": (lambda step: euler(QUADROTOR, step, 5), (0.01, 0.5)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_is_proved_and_checked(name):
    build, (true, _) = LOOPS[name]
    verdict = sa.verify(build(true))
    assert verdict, verdict
    sa.check_certificate(verdict.certificate, jobs=1)


@pytest.mark.parametrize("name", LOOPS)
def test_its_twin_is_refuted(name):
    build, (_, false) = LOOPS[name]
    verdict = sa.verify(build(false))
    assert verdict.status == "refuted", verdict


def test_a_fall_through_the_floor_in_the_last_step_before_a_bounce_is_refuted():
    ball = sa.Formulation(
        state={"h": [-0.2, 3], "v": [-8, 8]},
        flow={"h": "v", "v": -9.81},
        reset={"v": "-0.7 * v if h <= 0 and v < 0 else v"},
        define={"energy": "9.81 * h + v**2 / 2"},
        timing={"period": 0.01, "duration": 1.5},
        task={"lyapunov": "energy", "goal": "energy <= 1", "safe": "h >= -0.1 or v >= 0", "start": {"h": 2, "v": 0}},
    )
    assert "leaves the safe set" in sa.verify(ball).reason


def test_cells_along_the_axes_of_the_function_promise_no_more_than_a_simulation_gives():
    formulation = LOOPS["four states, sampled, in a long thin region"][0](22)
    certificate = sa.verify(formulation).certificate
    shield, cells = sa.Shield(certificate), certificate.tasks[0].cells
    for state in np.linalg.solve(cells.axes, np.random.default_rng(0).uniform(-0.49, 0.49, (4, 40))).T:
        episode, run = shield.start(state), sa.simulate(formulation, "hold", state, repeat=1)
        assert run.outcome == "goal" or run.lyapunov[0] - run.lyapunov[-1] >= certificate.delta
        episode.filter("hold")
        episode.observe(run.states[-1])  # The monitor holds it to both bounds of its cell.
    with pytest.raises(sa.InvalidCertificate, match="does not do as stated"):
        overstated = replace(certificate.tasks[0], cells=replace(cells, least=cells.least * 2))
        sa.check_certificate(replace(certificate, tasks=(overstated,)), jobs=1)


def test_a_rule_for_sampled_flows_promises_no_more_than_a_simulation_gives():
    certificate, rng = sa.verify(QUADROTOR).certificate, np.random.default_rng(0)
    shield, seen = sa.Shield(certificate), 0
    states = rng.normal(size=(4000, 6)) * [0.1, 0.1, 0.04, 0.1, 0.1, 0.2]
    for state in states[shield.certified(states)][:60]:
        run = sa.simulate(QUADROTOR, "brisk", state, repeat=1, uncertain={"wind": rng.choice([-0.02, 0.02])})
        seen += run.outcome == "finished"
        assert run.outcome == "goal" or run.lyapunov[0] - run.lyapunov[-1] >= certificate.delta
    assert seen > 10


@pytest.mark.parametrize("name", ["boat", "quadrotor"])
def test_a_learner_behind_the_proof_always_arrives(name):
    training = sa.train(sa.load(EXAMPLES / f"{name}.toml"), 50, free_steps=5)
    assert training.timeouts == training.violations == 0 and training.test.arrived.all()
