"""Verdicts on the cases, and on the ways a proof attempt can be limited."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from tests import differential
from tests.conftest import CASES

EXPECTED = {
    path.stem: path.read_text().splitlines()[0].removeprefix("# expect: ") for path in sorted(CASES.glob("*.toml"))
}
VAN_DER_POL = {
    "state": {"x": [-2.5, 2.5], "y": [-3.5, 3.5]},
    "flow": {"x": "-y", "y": "x - (1 - x**2) * y"},
    "define": {"V": "1.5 * x**2 - x * y + y**2"},
}


def claim(show, given=(), **state):
    return sa.Formulation(state=state or {"x": [-1, 1], "y": [-1, 1]}, claims=[{"given": list(given), "show": show}])


def hard():
    """True, since cos(2 s) = 1 - 2 sin(s)**2, but by a margin that boxes cannot reach in five dimensions."""
    define = {"s": "a * b + c * d * e"}
    return sa.Formulation(
        state=dict.fromkeys("abcde", (0, 2)),
        define=define,
        claims=[{"show": "cos(2 * s) + 2 * sin(s)**2 < 1.000000001"}],
    )


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if expected != "synthesized"])
def test_each_case_gets_its_verdict_and_each_proof_is_accepted(verdict_of, name):
    verdict = verdict_of(name)
    assert verdict.status == EXPECTED[name].replace("not proved", "unknown")
    assert bool(verdict) == (verdict.status == "proved")
    if verdict:
        sa.check_certificate(verdict.certificate, sa.load(CASES / f"{name}.toml"), jobs=1)


def test_delta_for_the_energy_pump_is_within_half_of_the_truth(verdict_of):
    assert 2.7e-4 <= verdict_of("pendulum-mea").delta <= 5.4e-4  # The least drop found by grid search is 5.4e-4.


def test_the_obvious_pump_stalls_where_torque_balances_gravity(verdict_of):
    verdict = verdict_of("pendulum-ea")
    theta, omega = map(float, verdict.state)
    assert abs(abs(np.sin(theta)) - 0.2222) < 1e-6 and abs(omega) < 1e-6
    assert np.ptp(verdict.trajectory.states[:, 0]) < 1e-6
    assert "may still be safe" in verdict.reason


def test_whole_numbers_give_an_exact_delta_and_step_bound(verdict_of):
    assert (verdict_of("grid").delta, verdict_of("grid").step_bound) == (1, 8)


def test_a_counterexample_is_exact(verdict_of):
    assert 0 < verdict_of("trap-underflow").counterexample["x"] < Fraction(1, 10**100)
    assert verdict_of("trap-undefined").state == (0,) and "undefined" in verdict_of("trap-undefined").reason


@pytest.mark.parametrize(
    ("true", "false"),
    [
        (claim("x**2 + y**2 >= 2 * x * y"), claim("x**2 + y**2 > 2 * x * y")),
        (claim("x * sin(x) + y**2 > 0", ["x != 0 or y != 0"]), claim("x * sin(x) + y**2 > 0")),
        (
            claim("atan2(y, x) > -pi", ["x < -0.1", "y > -1e-300 * x"]),
            claim("atan2(y, x) > 0", ["x < -0.1", "y >= -1e-9"]),
        ),
        (claim("log(x) < 1", ["x > 0"]), claim("log(x) < 1", ["x >= 0"])),
        (claim("y < 2", ["x > 0", "log(x) < 0"]), claim("y < 2", ["log(x) < 0"])),
        (claim("n % 3 != 1.5", n={"range": [0, 99], "integer": True}), claim("n % 3 != 1.5", n=[0, 99])),
        (claim("exp(x) >= 1 + x", x=["-inf", "inf"]), claim("exp(x) >= 1 + 1.01 * x", x=["-inf", "inf"])),
        (claim("x <= pi", x=[0, "pi"]), claim("x <= 3.14159265358979", x=[0, "pi"])),
        (claim("0.3 * clip(5 * x, -1, 1) <= 0.3"), claim("0.3 * clip(5 * x, -1, 1) < 0.3")),
    ],
)
def test_a_true_claim_is_proved_and_its_false_twin_refuted(true, false):
    sa.check_certificate(sa.verify(true, 20).certificate, true)
    assert sa.verify(false, 20).status == "refuted"


def test_an_uncertain_value_may_have_a_range_of_one_point():
    formulation = sa.Formulation(
        state={"x": [-1, 1]},
        uncertain={"w": [0, 0]},
        flow={"x": "-x + w"},
        timing={"period": 0.1},
        task={"lyapunov": "x**2", "goal": "abs(x) <= 0.1"},
    )
    sa.check_certificate(sa.verify(formulation).certificate, formulation)


def test_a_claim_with_no_variables_gets_a_verdict():
    assert sa.verify(claim("tanh(1e9) <= 1")).status in ("proved", "unknown")  # True, by less than any precision.
    assert sa.verify(claim("tanh(1) <= 1")) and sa.verify(claim("tanh(1) <= 0.7")).status == "refuted"


@pytest.mark.parametrize("ends", [[-2, 2], ["-inf", "inf"]])
def test_a_sum_may_saturate_on_an_ellipsoid_whatever_the_ranges(ends):
    size = " + ".join(f"{x}**2" for x in "abcdefg")
    show = f"a * clip(a + b, -0.5, 0.5) <= 0.2 + {size}"
    formulation = claim(show, [f"{size} <= 1"], **dict.fromkeys("abcdefg", ends))
    sa.check_certificate(sa.verify(formulation, 20).certificate)


def test_no_proof_cuts_an_axis_that_its_tree_cannot_name():
    idle = {f"w{k}": [0, 1e-9] for k in range(128)}
    show = f"sin(3 * z) * cos(z) + {' + '.join(idle)} <= 0.9"
    formulation = sa.Formulation(state={"x": [0, 1]}, uncertain=idle | {"z": [0, 3]}, claims=[{"show": show}])
    assert sa.verify(formulation, method="boxes", memory=1e5).status == "unknown"


def test_boxes_z3_and_high_precision_never_disagree():
    tally = Counter(map(differential.compare, range(250)))
    assert tally["proved", "proved"] > 40 and tally["refuted", "refuted"] > 20


@pytest.mark.parametrize(("method", "used"), [("z3", "z3"), ("algebra", "definite"), ("boxes", "boxes")])
def test_a_tactic_can_be_forced(method, used):
    certificate = sa.verify(claim("x**2 - x * y + y**2 > -0.1"), method=method).certificate
    assert certificate.claims[0].method == used
    assert bool(sa.check_certificate(certificate).trusted) == (used == "z3")


def test_the_largest_level_is_just_below_the_true_one():
    formulation = sa.Formulation(**VAN_DER_POL, claims=[{"given": ["V <= 1"], "show": "rate(V) <= 0"}])
    verdict = sa.largest_level(formulation)
    assert 0.999 * 2.30448 < verdict.largest_level < 2.30448
    sa.check_certificate(verdict.certificate)


def test_the_largest_level_of_a_task_is_found_too():
    task = {"lyapunov": "x**2", "goal": "abs(x) <= 0.1", "start": {"x": 0.2}}
    verdict = sa.largest_level(sa.Formulation(state={"x": [-3, 3]}, step={"x": "x**3 / 4"}, task=task))
    assert 3.99 < verdict.largest_level < 4  # The fixed points are x = 0 and +-2.


@pytest.mark.parametrize(
    ("formulation", "message"),
    [
        (claim("x < 2", ["x > 0.5", "x**2 < 0.1"]), "says nothing"),
        (claim("x < 0", ["x > 3"]), "says nothing"),
        (sa.Formulation(state={"x": [0, 1]}, step={"x": "x"}, task={"start": "x > 2"}), "there is no start"),
        (sa.Formulation(state={"x": [0, 1]}, step={"x": "x"}, task={"safe": "x > 2"}), "there is no start"),
        (sa.load(CASES / "mountain-car.toml"), "safeagent synthesize"),
    ],
)
def test_an_empty_question_is_bad_input(formulation, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.verify(formulation)


def test_a_timeout_says_what_is_undecided():
    verdict = sa.verify(hard(), timeout=0.5)
    assert verdict.status == "unknown" and "Time ran out" in verdict.reason and len(verdict.undecided) > 1000


def test_a_memory_cap_ends_the_search():
    assert sa.verify(hard(), memory=2e7, method="boxes").status == "unknown"


def test_ctrl_c_gives_unknown():
    def interrupt(share):
        if not sent.is_set():
            sent.set()
            os.kill(os.getpid(), signal.SIGINT)

    sent = threading.Event()
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        verdict = sa.verify(hard(), timeout=60, progress=interrupt, method="boxes")
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert verdict.reason == "Interrupted." and verdict.undecided


@pytest.mark.parametrize("name", ["cartpole-v1", "pendulum-mea"])
def test_the_certificate_does_not_depend_on_the_threads_or_the_process(verdict_of, name, tmp_path):
    command = [
        sys.executable,
        "-m",
        "safeagent",
        "verify",
        CASES / f"{name}.toml",
        "--jobs",
        "1",
        "--out",
        tmp_path / "cert",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert (tmp_path / "cert").read_bytes() == verdict_of(name).certificate.to_bytes()
    assert sa.verify(sa.load(CASES / f"{name}.toml"), jobs=3).certificate.to_bytes() == (tmp_path / "cert").read_bytes()


def test_a_disturbance_outside_its_range_refutes_nothing():
    tables = {"state": {"x": [-1, 1]}, "uncertain": {"w": ["pi", "pi"]}, "step": {"x": "x / 2 + (5 if w < pi else 0)"}}
    assert sa.verify(sa.Formulation(task={}, **tables), method="flow", jobs=1).status != "refuted"


@pytest.mark.parametrize("timing", [{"duration": 0.1}, {"period": 0.1, "duration": 0.1}])
def test_a_disturbance_with_no_bound_can_pull_a_state_through_a_wall_on_which_the_field_vanishes(timing):
    """From x = 0, x = -k * t is a solution under w = 3 / t, where k = tanh(3 * k)**2 is about 0.99."""
    tables = {"state": {"x": [0, 1]}, "flow": {"x": "-tanh(w * x)**2"}, "timing": timing, "task": {}}
    assert sa.verify(sa.Formulation(uncertain={"w": [0, 3]}, **tables), jobs=1)
    assert not sa.verify(sa.Formulation(uncertain={"w": [0, "inf"]}, **tables), jobs=1, timeout=1)
