"""A parameter costs a proof only where it is read, and a condition over many obstacles is proved for one."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa


def among_discs(count, clearance=0.36, gain=10):
    """A robot that holds a setpoint. Under `hold`, L falls to 0.81 at most, and L <= 1 keeps it within 0.03 of it."""
    return sa.Formulation(
        state={"p": {"shape": [2], "range": [-2, 2]}, "v": {"shape": [2], "range": [-1.1, 1.1]}},
        input={"u": {"shape": [2], "range": [-1, 1]}},
        parameter={"discs": {"shape": [count, 2], "range": [-1.5, 1.5]}},
        setpoint={
            "rest": {"shape": [2], "range": [-1.85, 1.85], "when": f"all(norm(rest - h) >= {clearance} for h in discs)"}
        },
        define={"w": "0.8 * v + 0.2 * u", "L": "(p - rest) @ (p - rest) / 0.03**2 + v @ v / 0.15**2"},
        step={"p": "p + 0.1 * w", "v": "w"},
        task={"safe": "all(norm(p - h) >= 0.3 for h in discs)", "lyapunov": "L", "level": 1, "start": "L <= 1"},
        actions={"hold": {"u": f"clip(-{gain} * (p - rest) - 4 * v, -1, 1)"}},
    )


def proved_parts(verdict):
    lemmas = verdict.certificate.tasks[0].lemmas.values()
    return sum(part.inner is not None for lemma in lemmas for part in lemma.parts)


def test_more_discs_need_no_more_proofs():
    few, many = (sa.verify(among_discs(count), jobs=1) for count in (2, 12))
    assert 0 < proved_parts(few) == proved_parts(many)
    sa.check_certificate(sa.Certificate.from_bytes(many.certificate.to_bytes()), among_discs(12), jobs=1)


def test_too_little_clearance_is_refuted_with_a_place_for_every_disc():
    verdict = sa.verify(among_discs(12, clearance=0.32), jobs=1)
    p, _, *discs, rest = np.array(verdict.state, float).reshape(-1, 2)
    assert np.hypot(*(discs - p).T).min() < 0.3 < 0.32 - 1e-12 <= np.hypot(*(discs - rest).T).min()


def test_a_law_that_leaves_the_level_set_is_refuted():
    assert sa.verify(among_discs(3, gain=-10), 60, jobs=1).status == "refuted"


def ordered(show):
    parameter = dict.fromkeys("abc", (0, 1))
    claim = {"given": ["x <= a", "a <= b", "b <= c"], "show": show}
    return sa.Formulation(state={"x": [0, 1]}, parameter=parameter, claims=[claim])


def test_a_part_gets_the_givens_that_it_needs_through_a_chain_of_parameters():
    assert sa.verify(ordered("x <= c + 0.1 and x <= a + 0.1"), jobs=1)
    assert sa.verify(ordered("x <= c + 0.1 and c <= a + 0.1"), jobs=1).status == "refuted"


def test_parts_that_differ_only_in_a_range_are_not_taken_for_one():
    tables = {"state": {"x": [0, 1]}, "claims": [{"show": "sin(a) <= 0.9 and sin(b) <= 0.9"}]}
    true, false = (sa.Formulation(**tables, parameter={"a": [0, 1], "b": [0, top]}) for top in (1, 2))
    certificate = sa.verify(true, jobs=1).certificate
    assert [part.inner is None for part in certificate.claims[0].parts] == [False, True]
    with pytest.raises(sa.InvalidCertificate, match="missing"):
        sa.check_certificate(replace(certificate, formulation=false), jobs=1)
    assert sa.verify(false, jobs=1).counterexample["b"] > Fraction(11, 10)


@pytest.mark.parametrize(
    "forge",
    [
        lambda parts: parts[:1],
        lambda parts: (replace(parts[0], givens=()), *parts[1:]),
        lambda parts: (replace(parts[0], givens=(-1, 9)), *parts[1:]),
        lambda parts: (replace(parts[0], axes=np.zeros((2, 2))), *parts[1:]),
        lambda parts: (replace(parts[0], inner=None), *parts[1:]),
    ],
    ids=["a part left out", "a given left out", "no such given", "singular axes", "no proof"],
)
def test_forged_parts_are_refused(forge):
    certificate = sa.verify(ordered("x <= a + 0.1 and x <= c + 0.1"), jobs=1).certificate
    (proof,) = certificate.claims
    with pytest.raises(sa.InvalidCertificate):
        sa.check_certificate(replace(certificate, claims=(replace(proof, parts=forge(proof.parts)),)), jobs=1)


def test_a_setpoint_that_cannot_exist_is_bad_input():
    with pytest.raises(sa.ModelError, match="there is no start"):
        sa.verify(among_discs(12, clearance=9), jobs=1)


@pytest.mark.parametrize("prove", [sa.verify, sa.synthesize])
def test_no_cell_is_cut_along_a_parameter_that_nothing_reads(prove):
    formulation = sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-1, 1]},
        parameter={"target": {"shape": [5], "range": [0, 1]}},
        flow={"x": "u"},
        timing={"period": 0.1},
        actions={"left": {"u": -1}, "right": {"u": 1}},
        task={"lyapunov": "x**2", "goal": "abs(x) <= 0.2", "start": {"x": [-1, 1]}},
    )
    assert set(prove(formulation, jobs=1).certificate.tasks[0].cells.tree.axes.tolist()) == {-1, 0}


def test_one_template_is_fitted_for_every_value_of_a_parameter():
    tables = {
        "state": {"x": [-2, 2]},
        "step": {"x": "a * x"},
        "task": {"goal": "abs(x) <= 0.1", "start": {"x": [-1, 1]}},
    }
    verdict = sa.synthesize(sa.Formulation(**tables, parameter={"a": [0.4, 0.6]}), jobs=1, degree=2)
    assert verdict and "a" not in verdict.keys["task"]["lyapunov"]
    assert not sa.synthesize(sa.Formulation(**tables, parameter={"a": [0.4, 1.1]}), jobs=1, degree=2)
