"""A run's log replays, and each way of forging it is rejected."""

import copy
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import safeagent as sa
from safeagent.check.rules.recovery_log import replay
from safeagent.cli import run
from safeagent.shield.recovery.batch import RecoveryEpisodes
from tests.recovery.models import DOCK, countdown, discs, dock, proved, sled, trolley


def logged(shield, fly):
    with TemporaryDirectory() as folder:
        with sa.log_plans(shield, path := Path(folder, "run.jsonl")):
            fly()
        return path.read_text()


@cache
def toward_a_disc():
    """It presses against a disc, and from the 25th step on proposes nothing, so that the kept plan runs out."""
    shield = sa.Shield(discs(), recovery=40)

    def fly():
        p, v = np.array([-0.8, 0]), np.zeros(2)
        episode = shield.start([*p, *v], parameters={"discs": [[0, 0], [1, 1]]})
        for step in range(45):
            v = 0.8 * v + 0.2 * episode.filter([1.0 if step < 25 else np.nan, 0])
            episode.observe([*(p := p + 0.1 * v), *v])

    return logged(shield, fly)


def test_check_replays_a_log_as_people_save_it(tmp_path, capsys):
    discs().save(tmp_path / "robot.cert")
    (tmp_path / "run.jsonl").write_text(toward_a_disc() + "\n", "utf-8-sig", newline="\r\n")
    command = ["check", str(tmp_path / "robot.cert"), "--json", "--plans"]
    assert run([*command, str(tmp_path / "run.jsonl")]) == 0
    counts = json.loads(capsys.readouterr().out)["replayed"]
    assert counts["decisions"] == 45 and 20 <= counts["plans"] <= 25 and 0 < counts["by_certificate"] <= 20
    for text, code in [("", 2), ("{", 2), (toward_a_disc().replace('"format":1', '"format":2'), 2)]:
        (tmp_path / "bad.jsonl").write_text(text)
        assert run([*command, str(tmp_path / "bad.jsonl")]) == code
    assert run([*command, str(tmp_path / "none.jsonl")]) == run([*command, str(tmp_path / "robot.cert")]) == 2


def moved(column, change):
    return lambda line: line | {"state": [x + change * (k == column) for k, x in enumerate(line["state"])]}


@pytest.mark.parametrize(
    ("number", "forge", "message"),
    [
        (0, lambda line: line | {"model": "other"}, "another model"),
        (0, lambda line: line | {"recovery": 3}, "too long"),
        (10, lambda line: line | {"inputs": [1.0, 0.0]}, "not verified"),
        (4, lambda line: line | {"inputs": [1.5, 0.0]}, "within their limits"),
        (4, lambda line: line | {"inputs": [1.0]}, "do not fit"),
        (4, lambda line: line | {"plan": [[0, 1]]}, "not verified"),
        (4, lambda line: line | {"plan": [[1, 30]]}, "not in the menu"),
        (4, lambda line: line | {"plan": [[0, 10**12]]}, "too long"),
        (4, lambda line: line | {"action": 0}, "either an action or inputs"),
        (4, moved(0, -0.01), "cannot lead here"),
        (4, moved(4, 1.0), "a parameter has changed"),
        (4, moved(8, 0.3), "not verified"),
        (27, moved(8, -0.1), "a setpoint without a new plan"),
        (4, lambda _: None, "cannot lead here"),
        (1, lambda line: moved(2, 0.5)({"episode": 0, "state": line["state"], "action": 0}), "no plan yet"),
    ],
)
def test_a_forged_log_is_rejected(number, forge, message):
    lines = toward_a_disc().splitlines()
    forged = forge(json.loads(lines[number]))
    lines[number] = json.dumps(forged) if forged else ""
    with pytest.raises(sa.InvalidCertificate, match=message):
        replay(discs(), lines)


def test_a_log_may_not_leave_its_kept_plan():
    shield = sa.Shield(dock(), recovery=12)

    def fly():
        episode, x = shield.start([7.0]), 7.0
        while not episode.done:
            episode.filter("away")
            episode.observe([x := x + episode.inputs[0]])

    lines = logged(shield, fly).splitlines()
    assert replay(dock(), lines).decisions == 13
    with pytest.raises(sa.InvalidCertificate, match=r"line 3 .* not the next of the kept plan"):
        replay(dock(), [*lines[:2], lines[2].replace('"action":0', '"action":2'), *lines[3:]])


def offered_only_above_3():
    return proved(DOCK, actions={"rush": {"u": -1, "when": "x >= 3"}})


@pytest.mark.parametrize(
    ("proof", "honest", "forged", "message"),
    [
        (dock, [(3, 0), (2.5, 2)], [(3, 2), (3.5, 2), (4, 2)], "not the certificate's"),
        (dock, [(3, 0), (2.5, 0)], [(3, 0), (3, 0)], "cannot lead here"),
        (dock, [(4.2, 0, [[0, 1]]), (3.7, 0)], [(4.2, 0, [[0, 1], [2, 11]]), (3.7, 2)], "not verified"),
        (offered_only_above_3, [(3, 3)], [(3, 0), (2.5, 3)], "not the certificate's"),
        (countdown, [(2, 0), (1, 0)], [(2, 0), (0.5, 0)], "does not fit"),
        (countdown, [(2, 0)], [(2, [-2.5])], "whole number"),
    ],
)
def test_a_log_is_held_to_the_certificate_too(proof, honest, forged, message):
    def line(x, began, plan=()):
        return {"episode": 0, "state": [x], "action" if isinstance(began, int) else "inputs": began, "plan": plan}

    certificate = proof()
    header = {"format": 1, "model": certificate.formulation.name, "recovery": 12, "tolerance": 0}
    honest, forged = (map(json.dumps, [header, *(line(*own) for own in log)]) for log in (honest, forged))
    assert replay(certificate, honest).by_certificate > 0
    with pytest.raises(sa.InvalidCertificate, match=message):
        replay(certificate, forged)


def test_logs_replay_with_a_lasting_action_and_in_a_goal():
    task = {"property": "reaches_and_remains", "goal": "abs(x) <= 1", "lyapunov": "x**2", "level": 16, "hold": 0.81}
    stays = proved(DOCK, state={"x": [-10, 10]}, task=task, actions={"back": {"u": "clip(-x, -1, 1)"}})

    def slide(state, u):
        return [state[0] + 0.1 * state[1] + 0.005 * state[2], state[1] + 0.1 * state[2], u]

    for proof, first, plant in [(sled(), [0.0] * 3, slide), (stays, [3.0], lambda state, u: [state[0] + u])]:
        shield = sa.Shield(proof, recovery=60)

        def fly(shield=shield, state=first, plant=plant):
            episode = shield.start(state)
            for step in range(90):
                episode.observe(state := plant(state, episode.filter([1.0 if 3 < step < 25 else np.nan])[0]))

        counts = replay(proof, logged(shield, fly).splitlines())
        assert counts.decisions == 90 and counts.plans >= 3 and counts.by_certificate > 3


def test_a_log_is_not_valid_for_a_stricter_task_of_the_same_name():
    wider = sa.verify(discs().formulation.replace(task={"safe": "all(norm(p - h) >= 0.31 for h in discs)"}))
    with pytest.raises(sa.InvalidCertificate, match="not verified"):
        replay(wider.certificate, toward_a_disc().splitlines())


def test_a_stored_log_still_replays():
    folder = Path(__file__).parents[1] / "stored" / "plans"
    assert run(["check", str(folder / "dock.cert"), "--plans", str(folder / "dock.jsonl")]) == 0


def test_a_copy_of_a_vector_is_not_logged():
    shield, rows = sa.Shield(dock(), recovery=5), np.arange(1)

    def fly():
        episodes = RecoveryEpisodes(shield, 1, shield.record, False)
        episodes.start(np.array([[3.0]]), rows)
        for own in (copy.deepcopy(episodes), episodes):
            own.filter(np.zeros(1, int), rows)

    assert replay(dock(), logged(shield, fly).splitlines()).decisions == 1


def test_a_plain_shield_has_no_plans_to_log(tmp_path):
    with (
        pytest.raises(sa.ModelError, match="only a Shield with recovery"),
        sa.log_plans(sa.Shield(trolley()), tmp_path),
    ):
        pass
