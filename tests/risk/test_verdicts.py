"""Proved and refuted risks, against true ones. Each true claim has a false twin."""

import json
import math

import numpy as np
import pytest
from scipy.stats import norm

import safeagent as sa
from safeagent import cli
from safeagent.cli.verdicts import summary
from safeagent.report import report_html
from safeagent.shield.export import export_c
from safeagent.testing import simulate_risk
from tests.risk.problems import RUIN, RUIN_STEPS, by_quadrature, chain, leaky, ledge, proved, ruin


def assert_brackets(make, truth, factor=1.5):
    """The task is proved at that factor above its true risk, and refuted as far below."""
    verdict = sa.verify(make(min(truth * factor, 0.99)), jobs=1)
    assert verdict, verdict
    assert truth <= verdict.risk <= truth * factor
    assert sa.verify(make(truth / factor), jobs=1).status == "refuted"
    return verdict


def test_the_gamblers_ruin_has_its_known_risk_and_duration():
    verdict = assert_brackets(ruin, float(RUIN), 1.01)
    assert RUIN_STEPS <= verdict.expected_steps <= 1.1 * RUIN_STEPS
    found = json.loads(json.dumps(summary(verdict)))
    assert (found["risk"], found["expected_steps"]) == (verdict.risk, verdict.expected_steps)
    assert (found["sure"], found["step_bound"]) == (False, None)


@pytest.mark.parametrize("deviation", [0.25, 0.1])
def test_gaussian_noise_on_a_stable_map(deviation):
    assert_brackets(lambda risk: leaky(risk, deviation), by_quadrature([lambda x: 0.8 * x], deviation, 20))


def test_the_best_and_the_worst_choice_of_actions():
    drifts = [lambda x, u=u: x + 0.25 * u for u in (-1, 0, 1)]
    assert_brackets(ledge, by_quadrature(drifts, 0.15, 15), 2)
    worst = by_quadrature(drifts, 0.15, 2, np.max)
    assert_brackets(lambda risk: ledge(risk, task={"require": "all", "within": 2}), worst)


def test_a_disturbance_beside_the_noise_does_its_worst():
    truth = by_quadrature([lambda x, w=w: 0.8 * x + w for w in (-0.05, 0.05)], 0.2, 20, np.max)
    assert_brackets(lambda risk: leaky(risk, uncertain={"w": [-0.05, 0.05]}, step={"x": "0.8 * x + w + z"}), truth, 2)


@pytest.mark.parametrize(
    "tables",
    [
        {"step": {"x": "0.8 * x - z"}, "timing": {"duration": 3}},
        {"step": {"x": "0.8 * x"}, "reset": {"x": "x + z"}},
        {"step": {"x": "0.8 * x + 0.6 * z + 0.8 * y"}, "noise": {"y": {"normal": 0.2}}},
        {"step": {"x": "0.8 * x + max(z, -9)"}},
        {"step": None, "flow": {"x": "log(0.8) * x"}, "reset": {"x": "x + z"}, "timing": {"period": 1}},
        {"step": None, "flow": {"x": "log(0.8) * (x - 5 * z)"}, "timing": {"period": 1}},
    ],
)
def test_other_ways_to_write_one_system_have_its_risk(tables):
    assert_brackets(lambda risk: leaky(risk, **tables), by_quadrature([lambda x: 0.8 * x], 0.2, 20), 3)


@pytest.mark.parametrize(
    ("state", "truth"),
    [
        ({"range": [-1, 1], "saturate": True}, norm.sf(0.5)),
        ({"range": [-1, 1], "periodic": True}, sum(norm.sf(k + 0.5) - norm.sf(k + 1) for k in range(-8, 9, 2))),
        ({"range": ["-pi / 3", "pi / 3"], "saturate": True}, norm.sf(0.5)),
    ],
)
def test_noise_is_wrapped_and_saturated(state, truth):
    assert_brackets(lambda risk: leaky(risk, 1, 1, state={"x": state}, task={"safe": "x <= 0.5"}), truth, 1.05)


def test_a_state_may_leave_its_range_within_an_action():
    there_and_back = leaky(
        "0.01",
        state={"n": {"range": [0, 0], "integer": True}},
        step={"x": "0 * z", "n": "1 - n"},
        timing={"duration": 2},
        task={"safe": "n <= 1"},
    )
    assert sa.verify(there_and_back, jobs=1).status != "refuted"


def test_the_expected_steps_count_a_run_that_strays_out_of_range_and_comes_back():
    """Each action arrives or comes back to the start, with even odds, so it takes two on average."""
    straying = sa.Formulation(
        state={"n": {"range": [0, 1], "integer": True}},
        noise={"z": {"finite": [0, 1]}},
        step={"n": "0 if n >= 2 else 1 + z"},
        timing={"duration": 2},
        task={"safe": "n <= 2", "goal": "n == 1", "start": {"n": 0}, "risk": 0.9},
    )
    assert 2 <= sa.verify(straying, jobs=1).expected_steps < 2.2


def test_never_arriving_is_a_failure():
    def trapped(risk):
        return ruin(risk, safe="n >= 0").replace(step={"n": "n + z if n >= 1 else 0"})

    assert assert_brackets(trapped, float(RUIN), 1.01).expected_steps is None


def test_an_endless_promise_that_noise_must_break_is_refuted():
    assert sa.verify(leaky("0.99", 0.001, None)).status == "refuted"
    assert sa.verify(leaky("0.99", within=None, noise={"z": {"uniform": [-0.3, 0.3]}}), jobs=1).status == "refuted"
    assert sa.verify(leaky("1e-30", within=None, noise={"z": {"uniform": [-0.1, 0.1]}}), jobs=1).risk == 0


def test_an_endless_promise_may_have_a_risk_between_none_and_all():
    assert_brackets(lambda risk: ruin(risk, goal=None).replace(step={"n": "n + z if n < 20 else n"}), float(RUIN), 1.01)


def test_a_sensor_that_blurs_the_choice_raises_the_risk():
    assert proved(ledge).risk * 10 < sa.verify(ledge("0.9", sensor={"x": 0.3}), jobs=1).risk


def test_the_command_line_calls_a_risk_no_sure_promise_and_writes_no_c_for_it(tmp_path, capsys):
    proved(ruin).certificate.save(path := tmp_path / "ruin.cert")
    assert cli.run(["check", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["sure"], found["risk"]) == (False, proved(ruin).risk)
    with pytest.raises(sa.ModelError, match="or a risk"):
        export_c(sa.Shield(proved(ruin).certificate), tmp_path)


def test_an_unsafe_start_is_refuted():
    assert sa.verify(ruin(start={"n": [0, 10]})).fault == "start"


def test_a_stated_level_is_kept_too():
    truth = by_quadrature([lambda x: 0.8 * x], 0.2, 20)
    verdict = sa.verify(leaky("0.1", 0.1, task={"lyapunov": "x**2", "level": 0.25}), jobs=1)
    assert truth <= verdict.risk <= 2 * truth


@pytest.mark.parametrize(
    ("formulation", "words"),
    [
        (lambda: ruin(property="returns"), 'not for "returns"'),
        (lambda: leaky("0.1", step=None, flow={"x": "-x + z"}), "state timing.period"),
        (lambda: chain(deviation=0.4), "more than 4 states"),
    ],
)
def test_what_is_not_covered_is_unknown(formulation, words):
    assert words in sa.verify(formulation(), jobs=1).reason


def test_synthesize_gives_the_same_proof_and_fits_no_template():
    assert sa.synthesize(ruin()).risk == proved(ruin).risk
    with pytest.raises(sa.ModelError, match="no template"):
        sa.synthesize(ruin(), degree=2)


def copies(risk, noise, step="0.8 * x + z", **task):
    return sa.Formulation(
        state={"x": {"shape": [6], "range": [-1, 1]}},
        noise={"z": {"shape": [6]} | noise},
        step={"x": step},
        task={"start": {"x": 0}, "within": 20, "risk": risk} | task,
    )


def test_six_independent_states_have_about_six_times_the_risk_of_one():
    truth = 6 * by_quadrature([lambda x: 0.8 * x], 0.12, 20)
    assert truth <= sa.verify(copies("0.1", {"normal": 0.12})).risk <= 1.5 * truth
    assert not sa.verify(copies(0.99 * truth, {"normal": 0.12}))


@pytest.mark.parametrize(
    "formulation",
    [
        lambda: copies("0.9", {"normal": 0.1}, safe="norm(x) <= 0.9"),
        lambda: copies("0.9", {"normal": 0.1}, safe="all(abs(e - 0.1) <= 0.65 for e in x)"),
        lambda: copies("0.9", {"normal": 0.1}, goal="norm(x) <= 0.7", start={"x": 0.5}),
        lambda: copies("0.9", {"uniform": [-0.2, 0.3]}),
        lambda: copies("0.9", {"normal": 0.15}, "0.8 * x + 0.02 * sin(x) ** 2 + z"),
        lambda: chain(deviation=0.33, risk="0.9"),
        lambda: chain(deviation=0.2, risk="0.9", law="clip(-2 * v[0], -1, 1)"),
    ],
)
def test_a_nearly_linear_loop_fails_no_more_often_than_is_proved(formulation):
    verdict = sa.verify(formulation())
    assert verdict, verdict
    trials = simulate_risk(verdict, episodes=1000)
    assert trials.failures <= 1000 * verdict.risk + 3 * math.sqrt(1000 * verdict.risk)
    assert trials.alarms <= 1000 * verdict.risk


@pytest.mark.parametrize("make", [ledge, chain])
def test_the_report_states_the_risk(make):
    page = report_html(proved(make))
    assert "chance of failure, at most" in page
    assert "to be certified" not in page


@pytest.mark.parametrize(("rounding", "status"), [(False, "refuted"), (True, "unknown")])
def test_a_refutation_does_not_rest_on_rounding_at_its_bound(rounding, status):
    walk = ruin().replace(uncertain={"e": {"range": [-1e-6, 1e-6], "rounding": rounding}})
    if rounding:
        law = {"input": {"u": [-1, 1]}, "actions": {"go": {"u": "e"}}}
        walk = walk.replace(step={"n": "n + z if u <= 0 else 0"}, **law)
    else:
        walk = walk.replace(step={"n": "n + z if e <= 0 else 0"})
    assert sa.verify(walk, jobs=1).status == status
