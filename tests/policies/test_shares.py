"""A share of the starts. Each true share is known in closed form, and no bound may pass it."""

import json
import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import safeagent as sa
from safeagent import report
from safeagent.check.rules.share import StartSpace
from safeagent.cli import run
from safeagent.prove.effort import Effort
from safeagent.prove.share.choice import share_by_tubes
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question
from safeagent.prove.verification import decide

# Below 1 it falls to 0, and above 1 it runs away.
SQUARING = {"state": {"x": [0, 5]}, "step": {"x": "x**2"}}
PLANE = {"state": {"x": [-2, 2], "y": [-2, 2]}, "step": {"x": "x * (x**2 + y**2)", "y": "y * (x**2 + y**2)"}}
SQUARE = {"x": [-1, 1], "y": [-1, 1]}
GOAL = {"goal": "x <= 0.1", "start": {"x": [0, 2]}}

# The tables, the command, and the true share.
CASES = {
    "tubes": (PLANE | {"task": {"within": 1, "safe": "x**2 + y**2 <= 1", "start": SQUARE}}, sa.verify, math.pi / 4),
    "tubes to a goal": (SQUARING | {"task": GOAL | {"within": 3}}, sa.verify, 0.1 ** (1 / 8) / 2),
    "tubes of a flow": (
        {"state": {"x": [0, 9]}, "flow": {"x": "x"}, "task": {"within": 1, "safe": "x <= 2", "start": {"x": [0, 1]}}},
        sa.verify,
        2 / math.e,
    ),
    "every value of a constant": (
        {
            "state": {"x": [0, 9]},
            "uncertain": {"a": {"range": [0, 1], "constant": True}},
            "step": {"x": "x * (1 + 4 * a * (1 - a))"},
            "task": {"within": 2, "safe": "x <= 2", "start": {"x": [0, 1]}},
        },
        sa.verify,
        1 / 2,
    ),
    "a condition": (
        PLANE | {"task": {"within": 1, "safe": "x <= 0", "start": "x**2 + y**2 <= 1"}}, sa.verify, 1 / 2
    ),
    "whole numbers": (
        {
            "state": {"n": {"range": [0, 20], "integer": True}},
            "step": {"n": "n + 1"},
            "task": {"within": 3, "safe": "n <= 9.5", "start": {"n": [0, 9]}},
        },
        sa.verify,
        7 / 10,
    ),
    "single states": (
        SQUARING | {"task": {"within": 9, "start": [{"x": 0.1}, {"x": "pi / 4"}, {"x": 0.9}, {"x": 1.1}]}},
        sa.verify,
        3 / 4,
    ),
    "a stated level": (SQUARING | {"task": GOAL | {"lyapunov": "x", "level": 0.8}}, sa.verify, 0.4),
    "the highest level": (SQUARING | {"task": GOAL | {"lyapunov": "x"}}, sa.verify, 1 / 2),
    "a table": (SQUARING | {"task": GOAL}, sa.synthesize, 1 / 2),
    "a table with a deadline": (SQUARING | {"task": GOAL | {"within": 3}}, sa.synthesize, 0.1 ** (1 / 8) / 2),
    "a function that is found": (
        {"state": {"x": [-3, 3]}, "flow": {"x": "x**3 - x"},
         "task": {"goal": "abs(x) <= 0.1", "start": {"x": [-2, 2]}}},
        sa.synthesize,
        1 / 2,
    ),
}  # fmt: skip


@cache
def verdict_on(name):
    tables, command, truth = CASES[name]
    return command(sa.Formulation(**tables), 120, share=0.92 * truth, jobs=1)


@pytest.mark.parametrize("name", CASES)
def test_a_share_is_close_below_the_truth_and_proves_only_the_narrowed_start(name):
    verdict, truth = verdict_on(name), CASES[name][2]
    assert not verdict and 0.9 * truth < verdict.share.at_least <= truth
    saved = sa.Certificate.from_bytes(verdict.share.certificate.to_bytes())
    assert sa.check_share(saved, verdict.formulation).share == verdict.share.at_least
    with pytest.raises(sa.InvalidCertificate, match=r"task\.start"):
        sa.check_certificate(saved, verdict.formulation)


def test_the_maps_of_a_share_and_of_the_rest_tile_the_starts():
    share, points = verdict_on("tubes").share, np.random.default_rng(0).uniform(-1, 1, (500, 1, 2))
    proved, rest = (((b.low <= points) & (points <= b.high)).all(2).sum(1) for b in (share.proved, share.rest))
    assert (proved + rest == 1).all() and (np.linalg.norm(points[proved > 0, 0], axis=1) <= 1).all()


def test_tubes_lead_a_share_into_a_set_that_returns():
    step = {"x": "x**2", "y": "y / 2 + x / 10"}
    tables = {"state": {"x": [-5, 5], "y": [-5, 5]}, "step": step, "task": {"start": {"x": [-0.9, 1.6], "y": [-4, 4]}}}
    formulation, effort = sa.Formulation(**tables), Effort(check=True)
    prove = partial(decide, effort=effort)
    with np.errstate(all="ignore"):
        certificate = share_by_tubes(Question(Narrowing(formulation), 0.7, effort, prove, prove)).certificate
    assert certificate.tasks[0].method == "returning" and 0.7 <= sa.check_share(certificate, formulation).share <= 0.76


def test_a_risk_has_a_share():
    tables = {"state": {"x": [-4, 4]}, "noise": {"z": {"normal": 0.05}}, "step": {"x": "x + z"}}
    task = {"safe": "abs(x) <= 1", "within": 2, "risk": 1e-3, "start": {"x": [-1, 1]}}
    verdict = sa.verify(sa.Formulation(**tables, task=task), 120, share=0.4, jobs=1)
    assert not verdict and 0.4 <= verdict.share.at_least < 1 - 3 * 0.05 and verdict.share.certificate.risk <= 1e-3


def test_a_proof_is_the_whole_share_and_a_lost_task_has_none():
    task = GOAL | {"within": 9}
    assert sa.verify(sa.Formulation(**SQUARING, task=task | {"start": {"x": [0, 0.9]}}), share=1).share.at_least == 1
    lost = sa.verify(sa.Formulation(**SQUARING, task=task | {"start": {"x": [1.1, 2]}}), share=1)
    assert lost.status == "refuted" and lost.share is None and "No share" in str(lost)


def test_a_false_claim_leaves_no_share():
    tables = SQUARING | {"task": GOAL | {"within": 3}, "claims": [{"show": "x <= 4"}]}
    assert sa.verify(sa.Formulation(**tables), share=1).share is None


@pytest.mark.parametrize("name", ["a table", "a table with a deadline", "tubes to a goal", "a stated level"])
def test_a_shield_runs_a_share_and_falls_back_outside_it(name):
    certificate = verdict_on(name).share.certificate
    with pytest.raises(sa.OutsideRegion):
        sa.Shield(certificate).start([1.5]).filter(0)
    shield = sa.Shield(certificate, fallback=0)
    assert shield.start([1.5]).filter(0) == 0 and not shield.certified([1.5])
    episode = shield.start([x := 0.65])
    while not episode.done:
        episode.filter(0)
        episode.observe([x := x**2])
    assert x <= 0.1 and not episode.violated and episode.step == 3


def restarted(certificate, start):
    return replace(certificate, formulation=certificate.formulation.replace(task={"start": start}))


@pytest.mark.parametrize("name", ["a table", "a table with a deadline", "tubes to a goal", "a stated level"])
def test_a_certificate_that_names_more_starts_than_it_proves_is_rejected(name):
    verdict = verdict_on(name)
    _, *others = verdict.share.certificate.formulation.tables()["task"]["start"]
    with pytest.raises(sa.InvalidCertificate):
        sa.check_share(restarted(verdict.share.certificate, [{"x": [0, 1.01]}, *others]), verdict.formulation)


def test_a_table_does_not_meet_a_deadline_below_its_bound():
    certificate = verdict_on("a table with a deadline").share.certificate
    with pytest.raises(sa.InvalidCertificate, match="longer than `within`"):
        sa.check_certificate(replace(certificate, formulation=certificate.formulation.replace(task={"within": 2})))


@pytest.mark.parametrize("change", [{"task": {"goal": "x <= 0.01"}}, {"step": {"x": "1.1 * x**2"}}])
def test_a_share_of_another_question_is_rejected(change):
    verdict = verdict_on("a table")
    with pytest.raises(sa.InvalidCertificate, match="another formulation"):
        sa.check_share(verdict.share.certificate, verdict.formulation.replace(**change))


def measured(start, narrowed, state=PLANE["state"]):
    cores = [sa.Formulation(state=state, step=PLANE["step"], task={"start": each}).core for each in (start, narrowed)]
    return StartSpace(cores[0]).measure(cores[1]).at_least


@pytest.mark.parametrize(
    ("start", "narrowed", "truth"),
    [
        (SQUARE, [{"x": [0, 1], "y": [0, 1]}] * 4, 1 / 4),  # A box counts once, however often it is named,
        (SQUARE, {"x": [0, 2], "y": [-2, 2]}, 1 / 2),  # and only as far as it holds starts.
        (SQUARE, "x**2 + y**2 <= 1", 0),  # A condition does not fill the box around it.
        ("x**2 + y**2 <= 1", {"x": [0.75, 1], "y": [0.75, 1]}, 0),
        ({"x": [0, 1], "y": 0.1}, {"x": [0, 0.5], "y": 0.1}, 1 / 2),
        ({"x": [0, 1], "y": 0.1}, {"x": [0, 1], "y": "0.1 + 1e-30"}, 0),
        ([SQUARE, {"x": 2, "y": 2}], {"x": 2, "y": 2}, 0),  # A point has no volume beside a box.
        ([{"x": [0, 1], "y": 0}, {"x": [0, 0.5], "y": 1}], {"x": [0, 1], "y": 1}, 1 / 3),
    ],
)
def test_only_the_volume_of_true_starts_counts(start, narrowed, truth):
    assert truth * 0.999 <= measured(start, narrowed) <= truth


ENDS = st.lists(st.integers(-4, 4), min_size=2, max_size=2, unique=True).map(sorted)
BOXES = st.lists(st.fixed_dictionaries({"x": ENDS, "y": ENDS}), min_size=1, max_size=4)


@settings(max_examples=25)
@given(start=BOXES, narrowed=BOXES, whole=st.booleans())
def test_a_share_of_overlapping_boxes_is_their_count_on_a_grid(start, narrowed, whole):
    def cells(boxes):
        return {(x, y) for b in boxes for x in range(b["x"][0], b["x"][1] + whole) for y in range(*b["y"])}

    state = {"x": {"range": [-4, 4], "integer": whole}, "y": [-4, 4]}
    step = {"x": "x", "y": "y"}
    first, second = (sa.Formulation(state=state, step=step, task={"start": each}).core for each in (start, narrowed))
    truth = len(cells(start) & cells(narrowed)) / len(cells(start))
    assert truth * 0.999 <= StartSpace(first).measure(second).at_least <= truth


@pytest.mark.parametrize(
    ("tables", "share", "message"),
    [
        ({"state": {"x": [0, math.inf]}, "task": {"within": 1}}, 1, "finite range"),
        ({"task": {"within": 1, "start": [{"x": "pi / 4"}, {"x": "atan(1)"}]}}, 1, "may be equal"),
        ({"claims": [{"show": "x >= 0"}]}, 1, r"\[task\]"),
        ({"task": {"within": 1}}, 95, "such as 0.95"),
    ],
)
def test_a_share_that_has_no_meaning_is_refused(tables, share, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.verify(sa.Formulation(**SQUARING | tables), share=share)


def test_the_commands_save_a_share_and_confirm_it_only_as_a_share(tmp_path, capsys):
    model, certificate, page = (str(tmp_path / name) for name in ("model.toml", "share.cert", "page.html"))
    sa.Formulation(**CASES["a table"][0]).save(model)
    assert run(["synthesize", model, "--share", "0.45", "--out", certificate, "--report", page, "--json"]) == 1
    share = json.loads(capsys.readouterr().out)["share"]
    assert 0.45 <= share["at_least"] <= 0.5 and share["states"] == ["x"] and share["rest"]["high"][-1] == [2]
    assert "The share that is proved" in (tmp_path / "page.html").read_text()
    check = ["check", certificate, "--against", model]
    assert [run(check), run([*check, "--share", "0.45"]), run([*check, "--share", "0.6"])] == [1, 0, 1]


def test_the_map_of_a_share_is_blue_just_where_it_is_proved():
    pixels = report.plot_share(verdict_on("tubes")).images[0].get_array()
    blue = pixels[..., 2] > pixels[..., 0]
    assert blue[200, 200] and not blue[15, 15]
    assert blue.sum() / (pixels[..., 3] > 0).sum() == pytest.approx(verdict_on("tubes").share.at_least, abs=0.02)
