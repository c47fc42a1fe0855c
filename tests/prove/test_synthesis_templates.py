"""Formulas that are fitted, the choice of method, and the command."""

import json
import math
import tomllib
from functools import cache

import numpy as np
import pytest
import sympy

import safeagent as sa
from safeagent import cli

VAN_DER_POL = sa.Formulation(
    state={"x": [-3, 3], "y": [-3, 3]},
    flow={"x": "-y", "y": "x + (x**2 - 1) * y"},
    task={"goal": "x**2 + y**2 <= 0.01", "start": {"x": [-0.3, 0.3], "y": [-0.3, 0.3]}},
)
PENDULUM = sa.Formulation(
    state={"theta": [-2, 2], "omega": [-4, 4]},
    input={"u": [-0.8, 0.8]},
    flow={"theta": "omega", "omega": "sin(theta) + u"},
    task={"goal": "theta**2 + omega**2 <= 0.01", "start": {"theta": [-0.3, 0.3], "omega": 0}},
    actions={"idle": {"u": 0}},
)


def certified_volume(verdict, count=200_000):
    """From the formula itself, by sympy."""
    formulation, rng = verdict.formulation, np.random.default_rng(0)
    L = sympy.lambdify(list(formulation.to_sympy()["dynamics"]), formulation.to_sympy()["lyapunov"])
    low, high = np.array([state.box for state in formulation.core.states]).T
    return np.prod(high - low) * np.mean(
        L(*rng.uniform(low, high, (count, len(low))).T) <= verdict.certificate.level * 1.0
    )


@cache
def van_der_pol():
    return sa.synthesize(VAN_DER_POL, degree=6)


def test_a_polynomial_certifies_nine_tenths_of_the_van_der_pol_cycle():
    assert 0.9 * 13.72 < certified_volume(van_der_pol()) < 13.72  # The area inside the limit cycle.
    assert van_der_pol().volume == pytest.approx(certified_volume(van_der_pol()), rel=0.04)
    sa.check_certificate(van_der_pol().certificate, VAN_DER_POL, jobs=1)


def test_the_formula_can_be_pasted_into_the_file():
    assert sa.verify(VAN_DER_POL.replace(**tomllib.loads(van_der_pol().toml)))


def test_in_six_dimensions_a_quadratic_nearly_fills_the_ranges():
    names = [f"x{k}" for k in range(6)]
    ring = sa.Formulation(
        state={x: [-1, 1] for x in names},
        flow={x: f"-{x} + 0.3 * {names[k - 1]}**2" for k, x in enumerate(names)},
        task={"goal": " + ".join(f"{x}**2" for x in names) + " <= 0.01", "start": {x: [0, 0.2] for x in names}},
    )
    verdict = sa.synthesize(ring)
    assert certified_volume(verdict) > 0.8 * math.pi**3 / 6  # The unit ball.
    sa.check_certificate(verdict.certificate, ring, jobs=1)


def test_a_controller_is_designed_on_request():
    assert not sa.synthesize(PENDULUM, degree=2)
    sampled = PENDULUM.replace(timing={"period": 0.05})
    verdict = sa.synthesize(sampled, degree=2, controller=True)
    assert verdict.formulation.actions == ("idle", "regulate")
    sa.check_certificate(verdict.certificate, sampled.replace(actions=verdict.keys["actions"]), jobs=1)


def test_terms_of_your_own_are_the_only_ones_used():
    theta, omega = sympy.symbols("theta omega")
    hanging = PENDULUM.replace(flow={"omega": "-sin(theta) - omega / 2 + u"})
    verdict = sa.synthesize(hanging, terms=[1 - sympy.cos(theta), omega**2, "omega * sin(theta)"])
    assert "cos(theta)" in verdict.toml and "theta**2" not in verdict.toml
    assert certified_volume(verdict) > 5  # Energy alone holds 9.6 within these ranges, if it fell strictly.


@pytest.mark.parametrize(
    "changes",
    [
        {"task": {"property": "reaches_and_remains"}},
        {"task": {"goal": None}},
        {"timing": {"period": 0.05, "duration": 0.2}},
        {"uncertain": {"w": [-0.005, 0.005]}, "flow": {"x": "w - y"}},
        {"flow": None, "step": {"x": "x - 0.1 * y", "y": "y + 0.1 * (x + (x**2 - 1) * y)"}},
        {"flow": {"x": "0.5 - y", "y": "x + (x**2 - 1) * (y - 0.5)"}, "task": {"goal": "x**2 + (y - 0.5)**2 <= 0.01"}},
        {"claims": [{"show": "x**2 <= 9"}]},
        {"state": {"x": [-30, 30], "y": [-30, 30]}},
    ],
    ids=["stays", "invariance", "sampled", "disturbed", "map", "off centre", "claims", "wide ranges"],
)
def test_a_quadratic_is_found_for_each_kind_of_task(changes):
    formulation = VAN_DER_POL.replace(**changes)
    verdict = sa.synthesize(formulation, degree=2)
    assert verdict and verdict.volume > 4
    sa.check_certificate(verdict.certificate, formulation, jobs=1)


def test_a_start_that_sampling_misses_is_learned_from_the_prover():
    start = "x**2 + y**2 <= 0.25 or (x - 1.2)**2 + y**2 <= 1e-12"  # The second is outside the first ellipse.
    verdict = sa.synthesize(VAN_DER_POL.replace(task={"start": start}), degree=2)
    assert verdict and sa.Shield(verdict.certificate).certified([1.2, 0])


def test_a_start_outside_the_region_of_attraction_is_refuted():
    verdict = sa.synthesize(VAN_DER_POL.replace(task={"start": {"x": 2.5, "y": 2}}))
    assert verdict.counterexample == {"x": 2.5, "y": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tabel"}, "table"),
        ({"degree": 1}, "from 2 to 20"),
        ({"degree": 4, "method": "table"}, "shape a template"),
        ({"terms": "x**2"}, "a list"),
        ({"terms": ["z**2"]}, "z"),
        ({"controller": True}, "no .input."),
        ({"refine": -1}, "0 or more"),
    ],
)
def test_options_that_make_no_sense_are_bad_input(options, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.synthesize(VAN_DER_POL, **options)


def test_the_command_writes_a_certificate_for_the_file(tmp_path, capsys):
    VAN_DER_POL.save(file := tmp_path / "model.toml")
    assert cli.run(["synthesize", str(file), "--degree", "2", "--out", str(tmp_path / "proof.json"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["verdict"] == "proved" and result["method"] == "template" and "lyapunov" in result["keys"]["task"]
    assert cli.run(["check", str(tmp_path / "proof.json"), "--against", str(file)]) == 0


def test_in_many_states_the_designed_regulator_is_proved_by_tubes_unless_the_gusts_beat_it():
    def pendulums(gust):
        return sa.Formulation(
            state={"x": {"shape": [7], "range": [-2, 2]}, "v": {"shape": [7], "range": [-4, 4]}},
            input={"u": {"shape": [7], "range": [-5, 5]}}, uncertain={"d": {"shape": [7], "range": [-gust, gust]}},
            flow={"x": "v", "v": "sin(x) + u + d"}, timing={"period": 0.1},
            task={"safe": "all(abs(a) <= 1 for a in x)", "start": {"x": 0, "v": 0}},
        )  # fmt: skip

    verdict = sa.synthesize(pendulums(0.02), jobs=1)
    assert verdict.method == "tube" and list(verdict.formulation.actions) == ["regulate"]
    assert not sa.synthesize(pendulums(5.5), jobs=1, timeout=2)
