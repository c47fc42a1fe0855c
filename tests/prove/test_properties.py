"""The five properties and the everyday models: each proved, checked, and refuted when changed a little."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import safeagent as sa
from safeagent.check.rules.chance import chance_of

LINE = {
    "state": {"x": [-2, 2]},
    "input": {"u": [-1, 1]},
    "uncertain": {"w": ["-wind", "wind"]},
    "step": {"x": "x + u + w"},
}
MENU = {"left": {"u": -0.2}, "right": {"u": 0.2}}
NEAR = {"lyapunov": "abs(x)", "goal": "abs(x) <= 0.3", "start": {"x": [-1.5, 1.5]}}
SPRING = {"state": {"x": [-3, 3], "v": [-3, 3]}, "flow": {"x": "v", "v": "-sin(x) - c * v"}, "define": {"c": 1}}
ENERGY = "1.5 * x**2 + x * v + v**2"
HELD = {"state": {"x": [-2, 2]}, "input": {"u": [-3, 3]}, "timing": {"period": 0.1, "duration": 0.5}}
HOME = {"lyapunov": "x**2", "goal": "abs(x) <= 0.2", "start": {"x": [-1, 1]}}

# Each entry: the tables of a true formulation, and the constant that makes it false.
PAIRS = {
    "remains": (LINE | {"actions": MENU, "define": {"wind": 0.1}, "task": {"safe": "abs(x) <= 1"}}, {"wind": 0.21}),
    "reaches": (LINE | {"actions": MENU, "define": {"wind": 0.1}, "task": NEAR}, {"wind": 0.21}),
    "reaches and remains": (
        LINE | {"actions": MENU, "define": {"wind": 0.09}, "task": NEAR | {"property": "reaches_and_remains"}},
        {"wind": 0.11},
    ),
    "returns": (
        LINE
        | {
            "step": {"x": "x + u + w + (kick if abs(x) <= 0.3 else 0)"},
            "actions": MENU,
            "define": {"wind": 0.1, "kick": 1},
        }
        | {"task": NEAR | {"property": "returns", "level": 1.5}},
        {"kick": 1.4},
    ),
    "approaches, as a map": (
        {
            "state": {"x": [-1, 1]},
            "step": {"x": "a * sin(x)"},
            "define": {"a": 0.7},
            "task": {"lyapunov": "x**2", "decay": 0.5},
        },
        {"a": 0.71},
    ),
    "approaches, as a flow": (
        SPRING
        | {
            "task": {
                "lyapunov": ENERGY,
                "decay": 0.3,
                "distance": "(x**2 + v**2) / 2",
                "start": {"x": [-0.5, 0.5], "v": 0},
            }
        },
        {"c": 0.4},
    ),
    "a level set of a flow": (
        SPRING | {"task": {"lyapunov": ENERGY, "level": 1, "start": {"x": 0, "v": 0}}},
        {"c": -0.1},
    ),
    "a sliding mode": (
        {
            "state": {"x": [-2, 2], "y": [-2, 2]},
            "input": {"u": [-1, 1]},
            "define": {"a": 0.5},
            "flow": {"x": "u + a", "y": "-y"},
        }
        | {
            "actions": {"slide": {"u": "-sign(x)"}},
            "task": {"lyapunov": "x**2 + y**2", "goal": "x**2 + y**2 <= 0.01", "start": {"x": 1, "y": 1}},
        },
        {"a": 1.1},
    ),
    "a saturating law": (
        HELD
        | {
            "flow": {"x": "x + u"},
            "define": {"top": 1.3},
            "actions": {"p": {"u": "clip(-9 * x, -top, top)"}},
            "task": HOME,
        },
        {"top": 0.99},
    ),
    "an unknown constant": (
        HELD
        | {
            "flow": {"x": "a * x + u"},
            "uncertain": {"a": {"range": [0, "top"], "constant": True}},
            "define": {"top": 1.8},
        }
        | {"actions": {"p": {"u": "-2 * x"}}, "task": HOME},
        {"top": 2.1},
    ),
    "sensor error": (
        HELD
        | {
            "flow": {"x": "u"},
            "sensor": {"x": "error"},
            "define": {"error": 0.1},
            "actions": {"p": {"u": "-2 * x"}},
            "task": HOME,
        },
        {"error": 0.3},
    ),
    "a delay": (
        {
            "state": {"x": [-2, 2]},
            "input": {"u": [-2, 2]},
            "step": {"x": "x + u"},
            "timing": {"delay": 1},
            "define": {"k": 1},
        }
        | {"actions": {"p": {"u": "-0.5 * (x + k * u_1)"}}}
        | {
            "task": {
                "lyapunov": "(x + u_1)**2 + u_1**2",
                "goal": "x**2 + u_1**2 <= 0.01",
                "start": {"x": [-1, 1], "u_1": 0},
            }
        },
        {"k": -1},
    ),
    "a queue": (
        {"state": {"n": {"range": [0, 50], "integer": True}}, "input": {"served": [0, 3]}, "define": {"most": 2}}
        | {
            "uncertain": {"arrivals": {"range": [0, "most"], "integer": True}},
            "step": {"n": "max(n - served, 0) + arrivals"},
        }
        | {"actions": {"slow": {"served": 1}, "fast": {"served": 3}}, "task": {"lyapunov": "n", "goal": "n <= 2"}},
        {"most": 3},
    ),
    "actions offered in some states": (
        {"state": {"x": [0, 1]}, "input": {"u": [-1, 0]}, "step": {"x": "x + u"}, "define": {"edge": 0.3}}
        | {
            "actions": {"far": {"u": -0.2, "when": "x >= edge"}, "near": {"u": -0.05, "when": "x < 0.3"}},
            "task": {"lyapunov": "x", "goal": "x <= 0.1"},
        },
        {"edge": 0.3001},
    ),
    "a field that is tangent to the edge": (
        {"state": {"x": [-2, 2], "y": [-2, 2]}, "define": {"top": 1}, "task": {"safe": "4/5 <= x^2 + y^2 <= top"}}
        | {"flow": {"x": "x - y - x*(x^2 + 2*y^2)", "y": "x + y - y*(x^2 + y^2)"}},
        {"top": 0.85},
    ),
    "standing still at a wall": (
        {
            "state": {"x": [-1, 11], "v": {"range": [0, 3], "saturate": True}},
            "input": {"a": [-1, 1]},
            "define": {"braking": 1},
            "flow": {"x": "v", "v": "a"},
            "timing": {"period": 0.1},
            "task": {"lyapunov": "x + v**2", "level": 10, "safe": "x <= 10", "start": {"x": 0, "v": 1}},
            "actions": {"brake": {"a": "-braking"}, "go": {"a": 1}},
        },
        {"braking": 0.1},
    ),
    "cruise control": (
        {
            "state": {
                "gap": ["-inf", "inf"],
                "v": {"range": [0, 30], "saturate": True},
                "lead": {"range": [0, 30], "saturate": True},
            },
            "input": {"a": [-6, 2]},
            "uncertain": {"b": ["-hardest", 2]},
            "define": {"hardest": 6},
            "step": {"gap": "gap + 0.1 * (lead - v)", "v": "v + 0.1 * a", "lead": "lead + 0.1 * b"},
            "task": {"safe": "gap >= 2 + 0.2 * v and gap >= 2 + 0.2 * v + (v**2 - lead**2) / 12"},
            "actions": {"brake": {"a": -6}, "coast": {"a": 0}, "go": {"a": 2}},
        },
        {"hardest": 9},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_it_is_proved_and_its_twin_is_refuted(name):
    tables, change = PAIRS[name]
    formulation = sa.Formulation(**tables)
    verdict = sa.verify(formulation, 60)
    assert verdict, verdict
    sa.check_certificate(verdict.certificate, formulation, jobs=1)
    twin = sa.verify(formulation.define(change), 60)
    assert twin.status == "refuted", twin


def test_each_candidate_gets_its_own_verdict():
    task = {"candidates": {"wrong": "(x - 1)**2", "right": "x**2"}, "goal": "abs(x) <= 0.1"}
    formulation = sa.Formulation(state={"x": [-2, 2]}, step={"x": "x / 2"}, task=task)
    verdict = sa.verify(formulation)
    assert {name: each.status for name, each in verdict.candidates.items()} == {"wrong": "refuted", "right": "proved"}
    sa.check_certificate(verdict.certificate, formulation)


def test_a_region_that_just_fits_its_ranges_is_proved():
    task = {"lyapunov": "x", "goal": "x <= 0.1", "start": {"x": 1}}
    verdict = sa.verify(sa.Formulation(state={"x": [0, 2]}, step={"x": "x / 2 if x <= 1 else 2"}, task=task), 60)
    assert verdict.certificate.level == 1


def test_a_solution_that_may_escape_in_finite_time_is_not_proved():
    tables = {"state": {"x": [0, 1], "y": ["-inf", "inf"]}, "task": {"lyapunov": "x", "goal": "x <= 0.1"}}
    assert sa.verify(sa.Formulation(**tables, flow={"x": "-x", "y": "y"}), 20)
    assert not sa.verify(sa.Formulation(**tables, flow={"x": "-x", "y": "y**2"}), 2)


@pytest.mark.parametrize("noise", [{"normal": 0.2}, {"uniform": [-0.5, 0.5]}])
def test_the_proved_chance_of_descent_is_not_above_the_observed_one(noise):
    state = {"x": {"range": [0, 4], "saturate": True}}
    formulation = sa.Formulation(
        state=state, noise={"n": noise}, step={"x": "x - 0.3 + n"}, task={"lyapunov": "x", "goal": "x <= 0.5"}
    )
    verdict = sa.verify(formulation)
    chance, rng = chance_of(verdict.certificate), np.random.default_rng(0)
    draws = rng.normal(0, 0.2, 100_000) if "normal" in noise else rng.uniform(-0.5, 0.5, 100_000)
    assert 0.3 < 10**chance.log10_p <= np.mean(0.3 - draws >= verdict.delta)
    assert verdict.step_bound is None and "no sure guarantee" in str(verdict) and chance.log10_miss(10**40) < -1
    sa.check_certificate(verdict.certificate)


def test_small_bounded_noise_gives_a_sure_guarantee():
    tables = {"state": {"x": [-1, 4]}, "step": {"x": "x - 0.3 + n"}, "task": {"lyapunov": "x", "goal": "x <= 0.5"}}
    assert sa.verify(sa.Formulation(**tables, noise={"n": {"uniform": [-0.1, 0.1]}})).step_bound >= 18


tenths = st.integers(-3, 3).map(lambda k: k / 10)


@settings(max_examples=30)
@given(
    gains=st.tuples(tenths, tenths, tenths),
    wind=st.sampled_from([0, 0.02, 0.05]),
    free=st.integers(0, 4),
    seed=st.integers(0, 99),
)
def test_no_adversary_breaks_the_promise_of_a_random_proved_formulation(gains, wind, free, seed):
    a, b, c = gains
    formulation = sa.Formulation(
        state={"x": [-2, 2], "y": [-2, 2]},
        input={"u": [-1, 1]},
        uncertain={"w": [-wind, wind]},
        step={"x": f"x + {a} * sin(y) + u + w", "y": f"0.5 * y + {b} * x * y + {c} * x"},
        task={
            "lyapunov": "x**2 + y**2",
            "goal": "x**2 + y**2 <= 0.25",
            "safe": "y <= 1.5",
            "start": {"x": [-1, 1], "y": [-1, 1]},
        },
        actions={"left": {"u": -0.5}, "right": {"u": 0.5}, "pull": {"u": "-0.5 * x"}},
    )
    verdict = sa.verify(formulation, 20)
    assert verdict.status != "unknown"
    if not verdict:
        return
    shield, rng = sa.Shield(verdict.certificate, free_steps=free), np.random.default_rng(seed)
    for x, y in rng.uniform(-1, 1, (20, 2)):
        step = 0
        while x * x + y * y > 0.25:  # The agent and the wind together do their worst.
            inputs = np.array([-0.5, 0.5, -0.5 * x])[shield.allowed([x, y], step=step)]
            x, y = (
                max((x + a * np.sin(y) + u + w for u in inputs for w in (-wind, wind)), key=abs),
                0.5 * y + b * x * y + c * x,
            )
            step += 1
            assert y <= 1.5 and step <= shield.step_bound
