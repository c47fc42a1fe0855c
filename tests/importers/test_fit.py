"""Models fitted to data: what they recover, what their bound claims, and what they refuse."""

from contextlib import nullcontext
from fractions import Fraction

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent.importers.fit import coverage
from safeagent.model import graph as g
from tests.importers.doubles import evaluate

STATE, INPUT = {"x": [-1, 1], "v": [-1, 1]}, {"u": [-1, 1]}
A, B = np.array([[0.9, 0.1], [-0.2, 0.8]]), np.array([[0.0], [0.3]])


def linear(state, held):
    return state @ A.T + held @ B.T


def draws(count, plant=linear, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    states, inputs = rng.uniform(-1, 1, (count, 2)), rng.uniform(-1, 1, (count, 1))
    return states, inputs, plant(states, inputs) + noise * rng.standard_t(4, (count, 2))


def episodes(count, length):
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        state = rng.uniform(-1, 1, 2)
        for held in rng.uniform(-1, 1, (length, 1)):
            rows.append((state, held, state := linear(state, held) + rng.uniform(-0.3, 0.3, 2)))
    return tuple(map(np.array, zip(*rows, strict=True)))


def bounds(formulation):
    return np.array([w.box[1] for w in formulation.core.uncertain])


def errors(formulation, states, inputs, next_states):
    core = formulation.core
    nominal = g.substitute(core.dynamics, {w.symbol: g.ZERO for w in core.uncertain})
    return next_states - evaluate(
        nominal, [x.symbol for x in (*core.states, *core.inputs)], np.hstack([states, inputs])
    )


def share_within(formulation, data):
    return (np.abs(errors(formulation, *data)) <= bounds(formulation)).all(1).mean()


@pytest.mark.parametrize("source", [draws(200), linear], ids=["arrays", "simulator"])
def test_a_linear_plant_is_recovered(source):
    formulation = sa.fit_model(source, STATE, INPUT, samples=200)
    assert bounds(formulation).max() < 1e-10
    assert share_within(formulation, draws(100, seed=1)) == 1


def test_the_coverage_is_wilkss():
    """59 draws for 95 % at 95 %, and 459 for 99 % at 99 %, are the textbook's sample sizes."""
    assert coverage(58, 0.95) < 0.95 <= coverage(59, 0.95)
    assert coverage(458, 0.99) < 0.99 <= coverage(459, 0.99)
    for count in (5, 100, 10_000):
        assert Fraction(str(coverage(count, 0.9))) ** count <= Fraction(1, 10)


def test_the_stated_coverage_holds_as_often_as_the_confidence_says():
    fresh, held = draws(4000, noise=0.01, seed=1000), 0
    for seed in range(60):
        formulation = sa.fit_model(draws(80, noise=0.01, seed=seed), STATE, INPUT, confidence=0.8, margin=1)
        assert share_within(formulation, draws(80, noise=0.01, seed=seed)) == 1
        held += share_within(formulation, fresh) >= formulation.core.fitted[0].coverage
    assert formulation.core.fitted[0].samples == 40
    assert held >= 48


@pytest.mark.parametrize(("count", "length", "held_out"), [(30, 20, 15), (1, 900, 14)])
def test_steps_of_one_run_do_not_count_as_independent(count, length, held_out):
    data, wide = episodes(count, length), {name: [-1.2, 1.2] for name in STATE}
    assert sa.fit_model(data, wide, INPUT).core.fitted[0].samples == pytest.approx(held_out, abs=1)


def test_shuffling_or_repeating_a_log_adds_no_confidence():
    rows = np.random.default_rng(0).permutation(1200) % 600
    assert sa.fit_model([part[rows] for part in episodes(30, 20)], STATE, INPUT).core.fitted[0].samples == 15


def drag(state, held):
    return linear(state, held) - 0.3 * state * abs(state)


def test_terms_or_a_network_fit_what_a_line_cannot():
    data, fresh = draws(1500, drag), draws(1000, drag, seed=1)
    line, network = sa.fit_model(data, STATE, INPUT), sa.fit_model(data, STATE, INPUT, hidden=8)
    assert bounds(sa.fit_model(data, STATE, INPUT, terms=["x * abs(x)", "v * abs(v)"])).max() < 1e-10
    assert (bounds(network) < bounds(line) / 5).all()
    assert min(share_within(line, fresh), share_within(network, fresh)) >= line.core.fitted[0].coverage


def test_a_saturating_state_is_fitted_away_from_its_limits():
    state = {"x": {"range": [-1, 1], "saturate": True}, "v": [-1, 1]}
    data = draws(600, lambda state, held: np.clip(1.5 * linear(state, held), [-1, -9], [1, 9]))
    assert bounds(sa.fit_model(data, state, INPUT)).max() < 1e-10


def test_an_environment_is_explored_and_an_angle_is_fitted_across_its_seam():
    formulation = sa.fit_model(
        gymnasium.make("Pendulum-v1"),
        {"theta": {"range": ["-pi", "pi"], "periodic": True}, "omega": [-6, 6]},
        {"u": [-2, 2]},
        observe=lambda seen: [np.arctan2(seen[1], seen[0]), seen[2]],
    )
    assert bounds(formulation).max() < 1e-5
    speed = 1 + 0.05 * (15 * np.sin(0.5) + 3 * -2)  # Gymnasium's equations.
    assert errors(formulation, [[0.5, 1]], [[-2]], [[0.5 + 0.05 * speed, speed]]) == pytest.approx(0, abs=1e-5)


def test_the_verdict_states_the_confidence_and_the_monitor_watches_the_bound(tmp_path):
    task = {"lyapunov": "x**2 + v**2", "goal": "x**2 + v**2 <= 0.25", "start": {"x": 0.8, "v": 0}}
    formulation = sa.fit_model(draws(400, noise=1e-4), STATE, INPUT, task=task)
    formulation.save(tmp_path / "fitted.toml")
    verdict = sa.verify(sa.load(tmp_path / "fitted.toml"))
    assert verdict and "95" in str(verdict) and "98.5" in str(verdict)
    for push, silent in ((0.9, True), (1.1, False)):
        episode, state = sa.Shield(verdict.certificate).start([0.8, 0]), np.array([0.8, 0])
        episode.filter("middle")
        with nullcontext() if silent else pytest.raises(sa.Violation):
            episode.observe(linear(state, np.array(episode.inputs)) + push * bounds(formulation))

    assert not sa.verify(sa.fit_model(draws(400, noise=0.05), STATE, INPUT, task=task))


def under_feedback():
    states, _, _ = draws(300)
    return states, -states[:, :1], linear(states, -states[:, :1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": under_feedback()}, "u follows from the rest"),
        ({"state": {"x": [-1, 3], "v": [-1, 1]}}, "nothing about much of the range of x"),
        ({"state": {"x": ["-inf", 1], "v": [-1, 1]}}, "nothing about much of the range of x"),
        ({"state": {"x": [5, 6], "v": [-1, 1]}}, "only 0 transitions"),
        ({"data": draws(400, lambda state, held: (state + 1.05) % 2 - 1)}, "declare it with periodic = true"),
        ({"data": draws(20)}, "only 20 transitions"),
        ({"data": draws(0)}, "only 0 transitions"),
        ({"data": draws(200)[:2]}, r"expected \(states, inputs, next_states\)"),
        ({"data": (*draws(200)[:2], draws(199)[2])}, r"next_states: expected the shape \(200, 2\), and got \(199, 2\)"),
        ({"data": draws(200, lambda state, held: state * np.nan)}, r"next_states\[0\] is not finite"),
        ({"data": linear, "input": {"u": [0, "inf"]}}, "u needs a finite range"),
        ({"terms": ["log(x)"]}, "is undefined at some logged state"),
        ({"terms": ["y"]}, "unknown name y"),
        ({"terms": "sin(x)"}, "a list of expressions"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"margin": 0.5}, "at least 1"),
        ({"hidden": (8, 8)}, "a number of units"),
        ({"step": {"x": "x"}}, "the dynamics come from the data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_cannot_support_the_model_are_refused(arguments, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.fit_model(**{"data": draws(200), "state": STATE, "input": INPUT} | arguments)
