"""The exported C of a shield with recovery gives the bits that Python does."""

import numpy as np
import pytest

import safeagent as sa
from benchmarks.recovery_c import SANITIZERS, Recorded
from safeagent.cli import run
from tests.recovery.models import DOCK, SLED, discs, dock, formulation, returning


def test_inputs_are_projected_and_setpoints_moved_alike_under_the_sanitizers(tmp_path):
    calls, rng = Recorded(sa.Shield(discs(), recovery=40)), np.random.default_rng(0)
    p, v = np.array([-1.0, 0]), np.zeros(2)
    calls.start([*p, *v], {"discs": [[0, 0.05], [1, 1]]})
    for step in range(50):
        proposal = np.array([np.nan, np.inf]) if step == 20 else 3 * ([1, 0] - p) - v
        v = 0.8 * v + 0.2 * calls.filter(proposal) + rng.choice([-0.002, 0.002], 2)
        p = p + 0.1 * v
        calls.observe([*p, *v])
    assert p[0] > 0.9 and calls.shield.record.interventions > 5
    calls.answers[-2][1] = np.nextafter(calls.answers[-2][1], 9)  # So that the comparison is seen to work.
    assert calls.differences(tmp_path, SANITIZERS) == 1


def test_masks_and_a_deadline_are_alike_over_a_table(tmp_path):
    task = formulation(DOCK, timing={"duration": 2}, task={"safe": "x <= 9"})
    proof = sa.synthesize(task.replace(task={"lyapunov": None, "level": None}), method="table", jobs=1).certificate
    calls = Recorded(sa.Shield(proof, recovery=12, deadline=25))
    for proposal in (2, np.array([1.0])):
        calls.start([x := 3.0])
        while not calls.episode.done:
            calls.allowed()
            calls.observe([x := x + calls.filter(proposal)[0] + 0.1])
        assert 20 < calls.episode.step <= 25
    assert not calls.differences(tmp_path, ["-DSHIELD_CHECK_BOUNDS"])


def test_a_flow_with_a_state_that_is_not_measured_is_alike(tmp_path):
    every = "tanh(v) + exp(x) + log(3 + x) + atan(v) + asin(x / 3) + erf(v) + sqrt(3 + x) + x**3 / (3 + x)"
    plant = {"flow": {"v": f"gain * u + gust - 3 * sin(v) + 1e-4 * ({every})"}, "timing": {"delay": 0}}
    unseen = {"state": {"v": {"range": [-3, 3], "measured": False}}, "actions": {"hold": {"u": "clip(-2 * x, -2, 2)"}}}
    model = SLED | {"sensor": {"x": 0.002}}
    calls, x, v = Recorded(sa.Shield(returning(model, **plant | unseen))), 0.0, 0.0
    calls.start([x])
    for _ in range(40):
        (u,) = calls.filter(np.array([2.0]))
        for _ in range(100):
            x, v = x + 0.001 * v, v + 0.001 * (u - 3 * np.sin(v))
        calls.observe([x])
    assert 0.8 < x <= 1 and calls.shield.record.interventions
    assert not calls.differences(tmp_path, ["-DSHIELD_CHECK_BOUNDS"])


@pytest.mark.parametrize("name", ["*/ #error x", 'a"\\\n??/'])
def test_names_stay_text(name, tmp_path, capsys):
    proof = sa.verify(dock().formulation.replace(name=name)).certificate
    proof.save(tmp_path / "dock.cert")
    assert run(["export", str(tmp_path / "dock.cert"), "--c", str(tmp_path), "--recovery", "9"]) == 0
    assert "samples of tubes" in capsys.readouterr().out
    assert all(name[:4] not in (tmp_path / f"shield.{suffix}").read_text() for suffix in "ch")
