"""Each rule of the checker rejects a certificate that breaks it."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Certificate, InvalidCertificate
from tests.risk.problems import chain, ledge, proved, ruin


def assert_rejected(make, message, tables=None, **changes):
    certificate = proved(make).certificate
    proof = certificate.tasks[0]
    changes = {name: change(getattr(proof, name)) if callable(change) else change for name, change in changes.items()}
    formulation = certificate.formulation.replace(**tables or {})
    with pytest.raises(InvalidCertificate, match=message):
        sa.check_certificate(replace(certificate, formulation=formulation, tasks=(replace(proof, **changes),)))


@pytest.mark.parametrize("make", [ruin, ledge, chain])
def test_a_saved_certificate_is_checked_and_cannot_claim_more(make):
    certificate = Certificate.from_bytes(proved(make).certificate.to_bytes())
    assert sa.check_certificate(certificate, make()).certificate.risk == proved(make).risk
    assert_rejected(make, "more than the proof states", risk=lambda risk: 0.98 * risk)
    assert_rejected(make, "more than the proof states", risk=np.nan)
    assert_rejected(make, "more than the task allows", {"task": {"risk": certificate.risk / 2}})
    assert_rejected(make, "expected steps", expected_steps=lambda steps: 0.9 * steps)
    assert_rejected(make, "no level or step bound", delta=Fraction(1), floor=Fraction(0), top=Fraction(1))
    assert_rejected(make, "noise is cut|reach", reach=Fraction(-8))
    with pytest.raises(InvalidCertificate, match="another formulation"):
        sa.check_certificate(certificate, make().replace(task={"risk": "0.5"}))


def test_a_sure_proof_serves_for_a_risk_and_not_the_reverse():
    assert_rejected(ledge, "states no risk", {"task": {"risk": None}})
    calm = ledge(None, noise={"z": {"uniform": [-0.01, 0.01]}}, actions={"left": None, "right": None})
    sure = sa.verify(calm).certificate
    sa.check_certificate(replace(sure, formulation=calm.replace(task={"risk": 0.5})))
    with pytest.raises(InvalidCertificate, match="all the noise"):
        sa.check_certificate(replace(proved(ledge).certificate, deviations=Fraction(1)))


def lowered_at(index):
    return lambda table: table * np.where(np.arange(len(table)) == index, 0.9, 1)


def test_a_given_table_must_be_a_supermartingale():
    assert_rejected(ruin, "not a supermartingale", risks=lowered_at(3))
    assert_rejected(ruin, "not a supermartingale", {"noise": {"z": {"finite": [-1, 1], "weights": [1, 2.9]}}})
    assert_rejected(ruin, "do not fall by one", steps=lowered_at(3))
    assert_rejected(ruin, "steps is out of range", steps=lambda steps: steps * np.inf)
    assert_rejected(ruin, "expected steps", steps=None)
    assert_rejected(ruin, "risk is out of range", risks=lambda risks: risks * np.nan)
    assert_rejected(ruin, "do not match the cells", risks=lambda risks: risks[1:])
    assert_rejected(ruin, "do not match the states", cells=(20,))


def test_standing_still_is_not_arriving():
    still = {"step": {"n": "n + 0 * z"}}
    assert_rejected(ruin, "risk is out of range", still, risks=np.zeros_like, steps=None, expected_steps=None)
    assert_rejected(ruin, "not a supermartingale", still, risks=lambda risks: 0 * risks + 1e-9, steps=None)


@pytest.mark.parametrize(
    "tables",
    [
        {"noise": {"z": {"normal": 0.16}}},
        {"task": {"within": 17}},
        {"task": {"start": {"x": [0, 0.9]}}},
        {"task": {"require": "all"}},
        {"task": {"safe": "x <= 0.8"}},
        {"input": {"u": [-0.5, 1]}},
        {"sensor": {"x": 0.1}},
        {"actuator": {"u": 0.1}},
        {"actions": {"left": {"u": -1, "when": "x <= 0.3"}}},
        {"step": {"x": "x + 0.25 * u + z + 0 * sqrt(0.5 - x)"}},
    ],
)
def test_a_table_does_not_prove_a_harder_task(tables):
    assert_rejected(ledge, "task 1", tables)


def test_a_probability_that_cannot_be_enclosed_is_not_taken_for_zero():
    wide = {"noise": {"z": {"normal": "1e130", "truncate": [-5, 5]}}}
    assert_rejected(ledge, "cannot be bounded", wide, cells=(4,))


def test_the_tails_count_as_failure():
    assert_rejected(ledge, "more than the proof states", reach=Fraction(3))
    assert_rejected(chain, "more than the proof states", reach=Fraction(3))


@pytest.mark.parametrize(
    ("message", "tables", "changes"),
    [
        ("time limit", None, {"samples": 99}),
        ("no such action", None, {"action": 1}),
        ("not within the ranges", None, {"high": lambda high: high + 2}),
        ("malformed", None, {"low": lambda low: low * np.nan}),
        ("start is outside", None, {"low": lambda low: 0 * low + 0.01}),
        ("more than the proof states", None, {"high": lambda high: high / 10}),
        ("more than the proof states", {"noise": {"z": {"shape": [3], "normal": 0.1}}}, {}),
        ("more than the proof states", {"task": {"safe": "norm(x) <= 0.1"}}, {}),
        ("more than the proof states", {"task": {"goal": "x[0] >= 0"}}, {}),
        ("more than the proof states", {"actions": {"damp": {"u": "-v[0]", "when": "x[0] <= 0.03"}}}, {}),
        ("more than the proof states", {"actions": {"damp": {"u": "-v[0] if x[0] <= 0.03 else 9"}}}, {}),
        ("undefined", {"actions": {"damp": {"u": "-v[0] + 0 * sqrt(x[0] + 0.03)"}}}, {}),
        ("one action only", {"task": {"require": "all"}, "actions": {"push": {"u": 1}}}, {}),
    ],
)
def test_a_nearly_linear_proof_is_held_to_each_hypothesis(message, tables, changes):
    assert_rejected(chain, message, tables, **changes)


def test_a_flow_must_be_safe_between_its_samples():
    """In each sample this turns once, so that at the samples it is always where it began."""
    turning = sa.Formulation(
        state={"x": {"shape": [5], "range": [-2, 2]}},
        noise={"z": {"normal": 0.001}},
        flow={"x": "[2 * pi * x[1], -2 * pi * x[0] + z, -x[2], -x[3], -x[4]]"},
        timing={"period": 1},
        task={"start": {"x": "[1, 0, 0, 0, 0]"}, "within": 3, "risk": "1e-6", "safe": "x[0] >= -1.1"},
    )
    assert sa.verify(turning)
    assert not sa.verify(turning.replace(task={"safe": "x[0] >= -0.999"}))
