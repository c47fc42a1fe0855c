"""The exported C of a shield with recovery gives the bits that Python does."""

import subprocess

import numpy as np
import pytest

import safeagent as sa
from benchmarks.recovery_c import SANITIZERS, STRICT, Recorded
from safeagent.cli import run
from safeagent.shield.export import export_c
from tests.recovery.models import DOCK, SLED, discs, dock, formulation, proved, returning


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


def run_with(main, folder):
    (folder / "main.c").write_text(main)
    subprocess.run(["cc", *STRICT, "main.c", "shield.c", "-lm", "-o", "main"], cwd=folder, check=True)
    subprocess.run(folder / "main", check=True)


MISUSE = r"""
#include <assert.h>
#include <fenv.h>
#include "shield.h"
int main(void)
{
    static shield_workspace w;
    shield_episode episode;
    const double margin = 0.5, middle = 0, near = 0.4, unsafe = 1.5;
    shield_prepare(&w);
    fesetround(FE_UPWARD);
    assert(shield_start(&w, &episode, &middle, &margin) == SHIELD_NOT_FINITE);
    fesetround(FE_TONEAREST);
    assert(*shield_parameters(&episode) == margin);

    assert(shield_start(&w, &episode, &unsafe, &margin) == SHIELD_UNSAFE);
    assert(shield_observe(&w, &episode, &middle, 1) >= SHIELD_NOT_FINITE); /* The hidden state is anywhere by now. */
    assert(shield_filter(&w, &episode, 0, 0) == SHIELD_NO_ACTION);

    assert(shield_start(&w, &episode, &near, &margin) == SHIELD_CERTIFIED && shield_allowed(&w, &episode, 0));
    assert(shield_observe(&w, &episode, &middle, 1) == SHIELD_NOT_FINITE && !shield_allowed(&w, &episode, 0));
    return 0;
}
"""


def test_nothing_is_promised_wrongly_after_a_call_that_failed(tmp_path):
    model = {
        "state": {"x": [-2, 2], "w": {"range": [-9, 9], "measured": False}},
        "input": {"u": [-1, 1]},
        "parameter": {"margin": [0, 0.5]},
        "uncertain": {"d": [-0.01, 0.01]},
        "step": {"x": "0.5 * x + u + 0.1 * w + d", "w": "0.5 * w + u + d"},
        "task": {"safe": "abs(x) <= 1 - margin", "start": {"x": 0, "w": 0}},
        "actions": {"rest": {"u": 0}},
    }
    export_c(sa.Shield(returning(model), recovery=30), tmp_path)
    run_with(MISUSE, tmp_path)


@pytest.mark.parametrize("flags", ["-ffast-math -fno-finite-math-only", "-fsingle-precision-constant"])
def test_a_compiler_that_would_round_otherwise_is_refused(flags, tmp_path):
    export_c(sa.Shield(dock()), tmp_path)
    command = ["cc", "-fsyntax-only", tmp_path / "shield.c"]
    subprocess.run(command, check=True)
    assert subprocess.run([*command, *flags.split()], capture_output=True, check=False).returncode


TOSSES = r"""
#include <assert.h>
#include "shield.h"
int main(void)
{
    static shield_workspace w;
    shield_episode episode;
    const double back = -1, away = 0.3;
    double x = 3, u;
    shield_prepare(&w);
    shield_start(&w, &episode, &x);
    for (int sample = 0; sample < 2; ++sample) { /* The toss after the first is not due, and descent stays forced. */
        assert(shield_filter_inputs(&w, &episode, sample ? &away : &back, &u) != SHIELD_NO_ACTION && u < 0);
        shield_toss(&episode, 0.99);
        x += u;
        shield_observe(&w, &episode, &x, 1);
    }
    return shield_filter_inputs(&w, &episode, &away, &u) != SHIELD_HELD || u != away;
}
"""


def test_held_inputs_share_one_toss_for_the_time_of_an_action(tmp_path):
    export_c(sa.Shield(proved(DOCK, timing={"duration": 2}), recovery=20, probability=0.5), tmp_path)
    run_with(TOSSES, tmp_path)


def test_a_prefix_may_not_hide_a_header_of_the_library(tmp_path):
    with pytest.raises(sa.ModelError, match="would hide"):
        export_c(sa.Shield(dock()), tmp_path, "math")


@pytest.mark.parametrize("name", ["*/ #error x", 'a"\\\n??/'])
def test_names_stay_text(name, tmp_path, capsys):
    proof = sa.verify(dock().formulation.replace(name=name)).certificate
    proof.save(tmp_path / "dock.cert")
    assert run(["export", str(tmp_path / "dock.cert"), "--c", str(tmp_path), "--recovery", "9"]) == 0
    assert "samples of tubes" in capsys.readouterr().out
    assert all(name[:4] not in (tmp_path / f"shield.{suffix}").read_text() for suffix in "ch")
