"""Under noise, "proved" means sure or with probability one, unless the statement about one action is asked for."""

from dataclasses import replace

import pytest

import safeagent as sa
from safeagent.check.rules.chance import chance_of, require_promise

UNIFORM, NORMAL = {"uniform": [-0.5, 0.5]}, {"normal": 0.01}
CLOSED = {"range": [0, 4], "saturate": True}
DOWN = {"lyapunov": "x", "goal": "x <= 0.5"}


def halving(noise, step="x / 2 + z", **task):
    return sa.Formulation(state={"x": [-1, 1]}, noise={"z": noise}, step={"x": step}, task=task)


def sinking(state, noise, **task):
    return sa.Formulation(state={"x": state}, noise={"z": noise}, step={"x": "x - 0.3 + z"}, task=DOWN | task)


@pytest.mark.parametrize("prove", [sa.verify, sa.synthesize])
@pytest.mark.parametrize("noise", [{"uniform": [-100, 100]}, {"uniform": [-0.2, 1.2]}, NORMAL])
def test_a_safe_set_that_noise_can_leave_is_refuted(prove, noise):
    verdict = prove(halving(noise), jobs=1)
    assert verdict.status == "refuted"
    x, z = verdict.counterexample["x"], verdict.counterexample["z"]
    for _ in range(50):
        x = x / 2 + z
    assert abs(x) > 1


def test_a_counterexample_is_replayed_with_its_noise():
    assert abs(sa.verify(halving({"uniform": [-100, 100]}), jobs=1).trajectory.states[-1, 0]) > 1


@pytest.mark.parametrize("formulation", [halving({"uniform": [-0.4, 0.4]}), halving(NORMAL, "x / 2 + tanh(z) / 4")])
def test_a_safe_set_that_no_noise_can_leave_is_sure(formulation):
    certificate = sa.verify(formulation, jobs=1).certificate
    assert certificate.deviations is None and chance_of(certificate) is None


@pytest.mark.parametrize("prove", [sa.verify, sa.synthesize])
def test_a_goal_is_reached_with_probability_one_if_every_state_is_certified(prove):
    verdict = prove(
        sinking(CLOSED, UNIFORM), jobs=1, **({"refine": 0, "method": "table"} if prove is sa.synthesize else {})
    )
    assert verdict.step_bound is None and "probability one" in str(verdict)


def test_a_draw_that_only_undoes_progress_refutes_nothing():
    verdict = sa.verify(sinking(CLOSED, UNIFORM, start={"x": 4}), jobs=1)  # True, with probability one.
    assert verdict.status == "unknown" and "reaches_by_chance" in verdict.advice


def test_a_draw_that_is_unsafe_on_the_way_to_the_goal_refutes():
    assert sa.verify(sinking([0, 4], NORMAL), jobs=1).status == "refuted"


def test_a_goal_that_noise_can_leave_is_not_kept():
    assert not sa.verify(sinking(CLOSED, UNIFORM, property="reaches_and_remains"), jobs=1)


def test_with_no_bound_on_the_function_small_noise_proves_nothing():
    task = {"lyapunov": "x", "goal": "x <= 0"}  # The mean drift is upward, by 0.2.
    tables = {"state": {"x": ["-inf", "inf"]}, "noise": {"z": {"normal": 1}}, "step": {"x": "x - 0.3 + z**2 / 2"}}
    assert sa.verify(sa.Formulation(**tables, task=task), jobs=1).status == "unknown"


def test_the_statement_about_one_action_is_proved_by_name_and_passes_for_nothing_more():
    verdict = sa.verify(halving(NORMAL, property="remains_by_chance"), jobs=1)
    assert "no sure guarantee" in str(verdict)
    require_promise(verdict.formulation.core, verdict.certificate)
    forged = replace(verdict.certificate, formulation=halving(NORMAL))
    with pytest.raises(sa.InvalidCertificate, match="only for small noise"):
        require_promise(forged.formulation.core, forged)


def test_a_claim_with_no_task_is_about_every_draw():
    tables = {"state": {"x": [-1, 1]}, "noise": {"z": NORMAL}, "step": {"x": "x / 2 + z"}}
    assert sa.verify(sa.Formulation(**tables, claims=[{"show": "next(x) - z <= 0.5"}]), jobs=1)
    assert sa.verify(sa.Formulation(**tables, claims=[{"show": "next(x) <= 5"}]), jobs=1).status == "refuted"
