"""`assert_proved`, and the five properties on recorded trajectories."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import safeagent as sa
from safeagent import testing

CASES = Path(__file__).parents[1] / "cases"


def scaling(factor=0.5, **task):
    usual = {"lyapunov": "abs(x)", "goal": "abs(x) <= 0.1", "start": {"x": [-1, 1]}}
    task = {key: value for key, value in (usual | task).items() if value is not None}
    return sa.Formulation(state={"x": [-2, 2]}, define={"k": factor}, step={"x": "k * x"}, task=task)


HALVING = scaling()


def rows(*values):
    return [[value] for value in values]


def test_a_refutation_fails_with_its_counterexample():
    with pytest.raises(AssertionError, match=r"refuted.*\n  At x = "):
        testing.assert_proved(HALVING, {"k": 1.5})


def test_min_delta_is_held_to_the_true_drop_and_not_to_the_one_first_reported():
    # Steps that miss the goal start above 0.2, and so drop by more than 0.1.
    assert testing.assert_proved(HALVING, min_delta=0.099).delta >= 0.099
    with pytest.raises(AssertionError, match=r"not min_delta = 0.11.\nrefuted"):
        testing.assert_proved(HALVING, min_delta=0.11)


@pytest.mark.parametrize(
    ("floor", "met", "missed"), [("min_level", 1, 1.01), ("min_region", 0.49, 0.51), ("max_steps", 100, 3)]
)
def test_a_floor_fails_just_beyond_the_truth(floor, met, missed):
    assert testing.assert_proved(HALVING, **{floor: met})
    with pytest.raises(AssertionError, match=f"{floor} = {missed}"):
        testing.assert_proved(HALVING, **{floor: missed})


def test_a_kept_proof_is_believed_only_if_the_checker_confirms_it(tmp_path):
    cache, doubling = tmp_path / "kept.cert", scaling(2)
    true = testing.assert_proved(HALVING, cache=cache).certificate
    assert testing.assert_proved(HALVING, cache=cache).seconds == 0
    for kept in (true, replace(true, formulation=doubling)):  # Stale, and then false with a good checksum.
        kept.save(cache)
        with pytest.raises(AssertionError, match="refuted"):
            testing.assert_proved(doubling, cache=cache)
    replace(true, tasks=(replace(true.tasks[0], delta=Fraction(1)),)).save(cache)
    assert testing.assert_proved(HALVING, cache=cache).delta == float(true.delta)
    cache.write_text("{")
    assert testing.assert_proved(HALVING, cache=cache).seconds > 0


def test_a_shipped_certificate_must_be_about_the_formulation_as_overridden():
    certificate = sa.verify(HALVING).certificate
    assert testing.assert_proved(HALVING, certificate=certificate)
    with pytest.raises(AssertionError, match=r"differ in define\.k"):
        testing.assert_proved(HALVING, {"k": 0.25}, certificate=certificate)


@pytest.mark.parametrize(
    ("check", "options", "good", "bad", "message"),
    [
        ("remains", {}, [1, 2, -2], [1, 2.01, 0], r"unsafe.\n  row 0.*\n  row 1, time 1: State\(x=2.01\)"),
        ("remains", {}, [1], [1, np.nan], "unsafe"),
        ("remains", {"safe": "x > 0"}, [1, 3], [1, 0], "unsafe"),
        ("reaches", {}, [1, 0.1, 5], [1, 5, 0.1], "unsafe"),
        ("reaches", {}, [0], [1, 0.11], "without reaching"),
        ("reaches", {"within": 2}, [1, 1, 0], [1, 1, 1, 0], "only at time 3, and the limit is 2"),
        ("reaches", {"goal": "x == 1"}, [0, 1], [0, 0], "without reaching"),
        ("reaches_and_remains", {}, [1, 0, 1, 0, 0], [1, 0, 0, 1], r"for good.\n  row 2"),
        ("reaches_and_remains", {}, [0], [1, 1], "never reaches"),
        ("reaches_and_remains", {"within": 1}, [1, 0, 0, 0], [0, 1, 0, 0], "at time 2"),
        ("returns", {"every": 2}, [1, 1, 0, 1, 1, 0, 1, 1], [0, 1, 1, 1, 0], "longer than 2"),
        ("returns", {"every": 2}, [0, 1, 1, 1], [0, 1, 1, 1, 1], "longer than 2"),
        ("returns", {"every": 2}, [0], [1], "without visiting"),
        ("approaches", {"decay": 0.5}, [1, 0.5, -0.25], [1, 0.5, 0.26], "between 0 and 0.25"),
    ],
)
def test_each_property_accepts_a_record_and_rejects_its_neighbour(check, options, good, bad, message):
    assertion = getattr(testing, f"assert_{check}")
    assertion(rows(*good), HALVING, **options)
    with pytest.raises(AssertionError, match=message):
        assertion(rows(*bad), HALVING, **options)


@pytest.mark.parametrize(
    ("task", "bad", "message"),
    [
        ({}, [1] * 100 + [0], "the limit is"),
        ({"property": "reaches_and_remains"}, [1, 0, 1, 0], "leaves the goal"),
        ({"property": "returns", "level": 1}, [0] + [1] * 100, "stays out"),
        ({"goal": None, "level": 1}, [1, 1.1], "above the level 1"),
        ({"goal": None, "decay": 0.4, "lyapunov": "x**2"}, [1, 0.8], "rate 0.4"),
    ],
)
def test_a_proved_task_has_its_property_in_simulation(task, bad, message):
    verdict = sa.verify(scaling(**task))
    testing.assert_property(sa.simulate(verdict.formulation, start=[1], repeat=20), verdict)
    with pytest.raises(AssertionError, match=message):
        testing.assert_property(rows(*bad), verdict)


def test_a_flow_decays_exponentially_in_the_recorded_times():
    task = {"lyapunov": "x**2", "decay": 2}
    flow, times = sa.Formulation(state={"x": [-2, 2]}, flow={"x": "-x"}, task=task), np.array([5, 5.1, 7])
    testing.assert_property(np.exp(5 - times)[:, None], flow, times=times)
    with pytest.raises(AssertionError, match="rate 2"):
        testing.assert_property(np.exp(0.99 * (5 - times))[:, None], flow, times=times)


def test_recorded_angles_may_have_turned_and_rows_may_be_named():
    record = [{"omega": 0, "theta": 3 + 2 * np.pi}, {"omega": 0, "theta": 0.05 - 4 * np.pi}]
    testing.assert_reaches(record, CASES / "pendulum-mea.toml", goal="abs(theta) < 0.1", within=0.01)


def test_with_no_task_a_record_is_held_to_the_ranges():
    claims = sa.Formulation(state={"x": [0, 1]}, claims=[{"show": "x >= 0"}])
    testing.assert_remains(rows(0, 1), claims)
    with pytest.raises(AssertionError, match="is unsafe"):
        testing.assert_remains(rows(0, 5), claims)


def test_a_fault_between_the_rows_of_a_simulation_counts():
    limited = sa.load(CASES / "pd-100-hz.toml").replace(input={"u": [-1, 1]})
    with pytest.raises(AssertionError, match=r"(?s)input limit.*under the action pd"):
        testing.assert_remains(sa.simulate(limited, start=[0.2, 0.2]))


OFFERED_RIGHT = sa.Formulation(
    state={"x": [-1, 1]}, input={"u": [-1, 1]}, step={"x": "u / x"}, actions={"a": {"u": 0, "when": "x > 0"}}, task={}
)


def table():
    return sa.synthesize(HALVING, jobs=1, method="table").certificate


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: testing.assert_remains(rows(1)), "need their formulation"),
        (lambda: testing.assert_remains([], HALVING), "at least one row"),
        (lambda: testing.assert_remains([[1, 2]], HALVING), "a number for each of x"),
        (lambda: testing.assert_reaches(rows(1), scaling(goal=None, level=1)), "no goal"),
        (lambda: testing.assert_proved(scaling(goal=None, level=1), min_delta=1), "need a task with a goal"),
        (lambda: testing.assert_proved(HALVING, min_level=np.nan), "finite"),
        (lambda: testing.assert_proved(HALVING, certificate=table(), min_level=99), "proof by a formula"),
        (lambda: testing.assert_remains(rows(99), scaling(within=3), times=[np.nan]), "one time for each row"),
        (lambda: testing.assert_remains(rows(1, 99), scaling(within=3), times=[0, 1000]), "only the first row"),
        (lambda: testing.assert_approaches(rows(1, 1), HALVING, decay=0.5, tolerance=1), "tolerance=1"),
        (lambda: testing.assert_matches_law(OFFERED_RIGHT, lambda x: 9, states=[[-0.5]]), "nothing was tested"),
        (lambda: testing.assert_conforms(OFFERED_RIGHT, lambda x, u: 9, cases=[[0, 0]]), "nothing was tested"),
    ],
)
def test_a_question_that_makes_no_sense_is_not_a_pass(call, message):
    with pytest.raises(sa.ModelError, match=message):
        call()
