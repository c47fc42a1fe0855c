"""Networks that are trained as Lyapunov and barrier functions."""

import tomllib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import safeagent as sa
from safeagent.prove.synthesis.learned import schedule
from safeagent.prove.synthesis.learned.perceptron import Perceptron
from safeagent.prove.synthesis.learned.training import Training
from safeagent.prove.synthesis.methods import Methods

# In reversed time Van der Pol's limit cycle bounds the region of attraction, and holds an area of 13.72.
OSCILLATOR = sa.Formulation(
    state={"x": [-3, 3], "y": [-3, 3]},
    define={"mu": 1},
    flow={"x": "-y", "y": "x + mu * (x**2 - 1) * y"},
    task={"property": "reaches_and_remains", "goal": "x**2 + y**2 <= 0.1", "start": {"x": 1, "y": 0}},
)
# Its paths tend to 0 from below 1, and leave the range from above. The state is named as the network would be.
SQUARING = sa.Formulation(
    state={"V": [-2, 2]},
    uncertain={"w": [-0.001, 0.001]},
    step={"V": "V**2 + w"},
    task={"start": {"V": [-0.5, 0.5]}},
)


@cache
def learned(formulation):
    return sa.synthesize(formulation, method="network", jobs=1)


def test_a_network_holds_nearly_all_of_a_region_of_attraction():
    verdict = learned(OSCILLATOR)
    assert verdict.method == "network" and verdict.checked
    states = np.random.default_rng(0).uniform(-3, 3, (20_000, 2))
    area = 36 * sa.Shield(verdict.certificate).certified(states).mean()
    assert 0.9 * 13.72 < area < 13.72 and verdict.volume == pytest.approx(area, rel=0.05)


def test_the_same_network_is_refuted_once_the_equilibrium_repels():
    pasted = OSCILLATOR.replace(**tomllib.loads(learned(OSCILLATOR).toml))
    assert sa.verify(pasted.define({"mu": -1}), jobs=1).status == "refuted"


def test_a_barrier_of_a_disturbed_map_ends_just_short_of_the_states_that_escape():
    shield = sa.Shield(learned(SQUARING).certificate)
    assert shield.certified([[-0.9], [0.9], [-1], [1]]).tolist() == [True, True, False, False]
    sa.check_certificate(learned(SQUARING).certificate, SQUARING, jobs=1)


def test_a_certificate_may_not_bring_a_network_that_changes_the_dynamics():
    growing = sa.Formulation(state={"x": [-1, 1]}, step={"x": "cosh(x) + x"}, task={"start": {"x": 0}})
    cancels = sa.Network([np.array([[-1.0]])])
    forged = growing.replace(networks={"cosh": cancels}, task={"lyapunov": "x**2", "level": 0.25})
    with pytest.raises(sa.InvalidCertificate, match="another formulation"):
        sa.check_certificate(sa.verify(forged, jobs=1).certificate, growing, jobs=1)


def test_the_keys_are_enough_for_verify(tmp_path):
    SQUARING.replace(**tomllib.loads(learned(SQUARING).toml)).save(tmp_path / "pasted.toml")
    assert sa.verify(sa.load(tmp_path / "pasted.toml"), jobs=1)


def test_a_loop_with_a_policy_gets_a_network_by_default_once_the_other_methods_fail(monkeypatch):
    for method in ("convex", "barrier", "template", "table", "plans", "tubes"):
        monkeypatch.setattr(Methods, method, lambda *arguments, **options: None)
    loop = sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-1, 1]},
        networks={"V": sa.Network([np.array([[2.0]]), np.array([[-1.0]])])},
        flow={"x": "x + u"},
        task={"goal": "abs(x) <= 0.05", "start": {"x": [-0.9, 0.9]}},  # tanh(2 x) = x at 0.9575.
        actions={"policy": {"u": "V(x)"}},
    )
    verdict = sa.synthesize(loop, jobs=1)
    assert verdict.method == "network" and verdict.checked


def test_a_start_that_escapes_gets_no_proof():
    verdict = learned(SQUARING.replace(task={"start": {"V": [-0.5, 1.01]}}))
    assert verdict.status == "unknown" and "no network was trained" in verdict.reason


def test_a_fault_that_no_sample_meets_is_found_by_the_prover_and_gets_no_proof(monkeypatch):
    monkeypatch.setattr(schedule, "WIDTHS", ((6,),))
    monkeypatch.setattr(schedule, "MOST_ROUNDS", 12)
    counterexamples, learn = [], Training.learn
    monkeypatch.setattr(Training, "learn", lambda *a, **k: (counterexamples.append(a[1][0]), learn(*a, **k)))
    verdict = learned(SQUARING.replace(step={"V": "5 if V == 0.25 else V**2 + w"}))
    assert verdict.status == "unknown" and 0.25 in counterexamples


@pytest.mark.parametrize(
    ("tables", "need"),
    [({"state": {"V": [-2, "inf"]}}, "finite ranges"), ({"noise": {"z": {"uniform": [0, 1]}}}, "noise")],
)
def test_a_model_that_cannot_be_sampled_is_told_what_it_lacks(tables, need):
    verdict = learned(SQUARING.replace(**tables))
    assert verdict.status == "unknown" and need in verdict.reason


def test_options_of_other_methods_are_refused():
    with pytest.raises(sa.ModelError, match="is not trained with"):
        sa.synthesize(SQUARING, method="network", degree=4)


def test_the_derivative_in_the_weights_agrees_with_finite_differences():
    rng = np.random.default_rng(0)
    V, points = Perceptron.random(3, (4, 5), rng), rng.normal(size=(7, 3))
    step = 1e-6 * rng.normal(size=len(V.weights))
    change = replace(V, weights=V.weights + step)(points) - replace(V, weights=V.weights - step)(points)
    assert V.jacobian(points, np.full(7, 2.0)) @ step == pytest.approx(change, rel=1e-6)
