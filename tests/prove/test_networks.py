"""Claims on networks are proved by relaxation, their false twins are refuted, and the work can be shared."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Tree
from safeagent.certificate.cases import LEAF, CaseTree
from safeagent.numeric.relaxation.growing import GrowingTree
from safeagent.prove import schedule
from tests.network_problems import ACTIVATIONS, loop


@pytest.mark.parametrize("time", ["step", "flow"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_loop_in_five_states_needs_few_cases_and_its_false_twin_is_refuted(activation, time):
    formulation = loop(activation, time, states=5)
    (proof,) = sa.verify(formulation, jobs=1).certificate.claims
    assert proof.method == "relaxation" and sum(map(len, proof.trees)) < 10_000
    assert sa.verify(formulation.replace(define={"decay": 0.9}), method="relaxation", jobs=1).status == "refuted"


def test_an_equilibrium_at_which_a_smooth_network_has_no_margin_is_cut_out():
    falls = {"name": "V falls", "given": ["V <= 1"], "show": "rate(V) <= -decay * V"}
    (proof,) = sa.verify(
        loop("tanh", "flow", states=4, width=12, share=0).replace(claims=[falls]), jobs=1
    ).certificate.claims
    assert proof.method == "relaxation" and not any(proof.equilibrium.point.values())


def claim(show, *given, define=None, **ranges):
    return sa.Formulation(
        state=ranges, define=define or {}, claims=[{"name": "it", "given": list(given), "show": show}]
    )


def test_a_weight_that_has_decayed_to_nothing_does_no_harm():
    formulation = claim("relu(x + 1e-200 * 1e-200 * y) + relu(1e-42 * x - y) < 2.001", x=[-1, 1], y=[-1, 1])
    assert sa.verify(formulation, method="relaxation", jobs=1)


def test_a_conjunct_with_no_margin_does_not_hold_up_the_rest():
    both = {"name": "both", "given": ["V <= 1", "x @ x >= 0.04"], "show": "relu(K) * relu(N) >= 0 and next(V) < V"}
    certificate = sa.verify(loop("relu", "step", states=5).replace(claims=[both]), jobs=1).certificate
    stored = sa.Certificate.from_bytes(certificate.to_bytes())
    assert [type(tree) for tree in stored.claims[0].trees] == [Tree, CaseTree]


def test_a_piecewise_linear_claim_with_no_margin_still_reaches_z3():
    rng = np.random.default_rng(0)
    define = {"a": f"{rng.integers(-4, 5, (10, 4)).tolist()} @ x + {rng.integers(-3, 4, 10).tolist()}"}
    formulation = claim("sum(relu(a)) >= relu(sum(a))", x={"shape": [4], "range": [-1, 1]}, define=define)
    assert sa.verify(formulation, jobs=1)


def test_a_hole_may_be_written_with_a_norm():
    falls = {"name": "V falls", "given": ["V <= 1", "norm(x) >= 0.2"], "show": "next(V) < V"}
    assert sa.verify(loop("relu", "step", states=4).replace(claims=[falls]), method="relaxation", jobs=1)


def test_each_conjunct_gets_a_tree_and_a_pole_is_cut_away():
    formulation = claim("y / cos(x) < 2.5 and x + y < 2.1", "x**2 + y**2 <= 2", "abs(x) <= 1", x=[-3, 3], y=[-3, 3])
    (proof,) = sa.verify(formulation, method="relaxation", jobs=1).certificate.claims
    assert len(proof.trees) == 3 and sum(map(len, proof.trees)) < 500


@pytest.mark.parametrize(
    "formulation",
    [
        claim("(x - 1 / 3)**2 >= 0", x=[-1, 1]),
        claim("x**2 > -1", x=[0, "inf"]),
        claim("1e200 * 1e200 * x < 1", x=[-1, 0]),
    ],
    ids=["no margin", "no range", "no scale"],
)
def test_what_relaxation_cannot_decide_is_soon_unknown(formulation):
    verdict = sa.verify(formulation, method="relaxation", jobs=1)
    assert verdict.status == "unknown" and verdict.stopped is None


def test_a_search_that_is_cut_short_estimates_the_share_that_is_left(monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", 1)
    monkeypatch.setattr(schedule, "FIRST_TURN_OF_A_CLAIM", 1)
    monkeypatch.setattr(schedule, "FIRST_TURN_OF_RELAXATION", 10 * schedule.MILLISECOND)
    verdict = sa.verify(loop("tanh", "step", states=6), method="relaxation", jobs=1)
    assert 0 < verdict.undecided.share < 1 and "% of the volume of the ranges is undecided" in str(verdict)


def test_the_open_cases_do_not_grow_with_the_width_of_the_tree():
    growing, batch, depth, most = GrowingTree(np.zeros(1), np.ones(1)), 32, 13, 0
    while not growing.complete:
        low, high, _ = growing.take(batch)
        moves = np.where((high - low)[:, 0] > 2.0**-depth, 0, LEAF).astype(np.int32)
        growing.settle(moves, np.zeros((len(moves), 2, 1), np.int8))
        most = max(most, growing.waiting)
    assert len(growing.tree()) == 2 ** (depth + 1) - 1 and most <= batch * depth


@pytest.fixture
def many_batches(monkeypatch):
    """A formulation and its certificate, with batches so small that many are sent away."""
    monkeypatch.setattr(schedule, "LARGEST_BATCH", 64)
    monkeypatch.setattr(schedule, "LONGEST_CHUNK", schedule.MILLISECOND // 4)
    monkeypatch.setattr(schedule, "WORK_BETWEEN_REPORTS", 5 * schedule.MILLISECOND)
    formulation = loop("relu", "step", states=5, width=8, share=0.1)
    return formulation, sa.verify(formulation, method="relaxation", jobs=1).certificate


def test_an_executor_shares_the_search_and_the_check_and_changes_nothing(many_batches):
    class Counting(ThreadPoolExecutor):
        calls = 0

        def submit(self, *arguments):
            self.calls += 1
            return super().submit(*arguments)

    (formulation, expected), calls = many_batches, []
    for check in (False, True):
        with Counting(3) as executor:
            verdict = sa.verify(formulation, method="relaxation", jobs=executor, check=check)
        assert verdict.certificate.to_bytes() == expected.to_bytes()
        calls.append(executor.calls)
    assert 10 < calls[0] < calls[1]


def test_a_worker_killed_in_mid_proof_changes_nothing(many_batches, tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, local_directory=tmp_path
    )
    with cluster, distributed.Client(cluster) as client:
        (formulation, expected), (first,), killed = many_batches, client.run(os.getpid).values(), []

        def kill_once(share):
            if not killed:
                time.sleep(0.02)
                os.kill(first, signal.SIGKILL)
                killed.append(share)

        verdict = sa.verify(formulation, method="relaxation", jobs=client.get_executor(), progress=kill_once)
        assert killed and first not in client.run(os.getpid).values()
    assert verdict.checked and verdict.certificate.to_bytes() == expected.to_bytes()
