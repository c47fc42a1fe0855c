"""The exported C, compiled strictly, run under the sanitizers, and held against Python."""

import hashlib
import json
import platform
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import safeagent as sa
from safeagent.cli import run
from safeagent.gym.stock import certificate_for
from safeagent.numeric.simulator import Simulator
from safeagent.shield import Shield, Status
from safeagent.shield.export import export_c

CASES = Path(__file__).parents[1] / "cases"
FLAGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O1"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]

# Each record is a step, a proposal and a state. A negative step goes on with the episode.
DRIVER = r"""
#include <stdio.h>
#include "shield.h"
int main(void)
{
    double in[2 + SHIELD_STATES], out[3 + SHIELD_ACTIONS + SHIELD_INPUTS] = {0};
    unsigned char mask[SHIELD_ACTIONS];
    shield_episode episode;
    while (fread(in, sizeof in, 1, stdin)) {
        if (in[0] > 0) out[0] = shield_mask(in + 2, (unsigned long)in[0], mask);
        else {
            out[0] = in[0] < 0 ? shield_observe(&episode, in + 2, 1) : shield_start(&episode, in + 2);
            for (int a = 0; a < SHIELD_ACTIONS; ++a) mask[a] = (unsigned char)shield_allowed(&episode, a);
            out[1] = shield_last_breach(&episode);
            out[2] = shield_filter(&episode, (int)in[1], out + 3 + SHIELD_ACTIONS);
        }
        for (int a = 0; a < SHIELD_ACTIONS; ++a) out[3 + a] = mask[a];
        fwrite(out, sizeof out, 1, stdout);
    }
    return 0;
}
"""


@cache
def certificate(name):
    if name.startswith("gym-"):
        return certificate_for(sa.load(name))
    if name == "blurred":  # A sensor beside a seam, a root, a pole and a jump.
        state = {"x": {"range": ["-pi", "pi"], "periodic": True}, "y": [-1, 2]}
        task = {"safe": "y >= 0 and (x if y < 1 else -x) + sqrt(y) + 1 / (y + 0.25) >= 1.5"}
        tables = {"state": state, "sensor": {"x": 0.1, "y": 0.1}, "step": {"x": "2", "y": "0.5"}}
        return sa.verify(sa.Formulation(task=task, **tables)).certificate
    return sa.verify(sa.load(CASES / f"{name}.toml")).certificate


def build(shield, folder, *flags):
    export_c(shield, folder)
    (folder / "main.c").write_text(DRIVER)
    subprocess.run(["cc", *FLAGS, *flags, "main.c", "shield.c", "-lm", "-o", "main"], cwd=folder, check=True)

    def ask(steps, proposals, states):
        records = np.column_stack([*np.broadcast_arrays(steps, proposals, states[:, 0])[:2], states])
        options = {"ASAN_OPTIONS": "detect_leaks=0"}  # There is no heap, and that check needs ptrace.
        done = subprocess.run([folder / "main"], input=records.tobytes(), capture_output=True, env=options, check=True)
        return np.frombuffer(done.stdout).reshape(len(states), -1)

    return ask


def awkward_states(shield, count):
    """Random states, with a third on cuts, on the edge of the region or a hair from those, and some not finite."""
    rng, core, cells = np.random.default_rng(0), shield.formulation.core, shield.certificate.tasks[0].cells
    low, high = np.array([x.box for x in core.states]).T
    states = rng.uniform(low, high, (count, len(low))) * rng.choice([0.03, 0.1, 1, 1.1], (count, 1))
    states = np.where([x.integer for x in core.states], states.round(), states)
    inside, part = shield.certified(states), count // 6
    near, far = (rng.choice(states[side], part) for side in (inside, ~inside))
    for _ in range(55):
        middle = (near + far) / 2
        within = shield.certified(middle)[:, None]
        near, far = np.where(within, middle, near), np.where(within, far, middle)
    states[:part] = np.where(rng.random((part, 1)) < 0.5, near, far)
    if len(cells.tree.cuts):
        axes, chosen = (
            np.eye(len(low)) if cells.axes is None else cells.axes,
            rng.integers(len(cells.tree.cuts), size=part),
        )
        points = states[part : 2 * part] @ axes.T
        points[np.arange(part), cells.tree.axes[cells.tree.axes >= 0][chosen]] = cells.tree.cuts[chosen]
        states[part : 2 * part] = points @ np.linalg.inv(axes).T
    states[: 2 * part : 3] = np.nextafter(states[: 2 * part : 3], np.inf)
    wild = rng.random(states.shape) < 0.005
    states[wild] = rng.choice([np.nan, np.inf, -np.inf, 1e308, -1e19, 5e-324, -0.0, *low, *high], wild.sum())
    return states


@pytest.mark.parametrize(
    ("name", "freedom", "count"),
    [
        ("gym-pendulum", {"deadline": 100}, 1_000_000),
        ("gym-cartpole", {}, 200_000),
        ("blurred", {}, 60_000),
        ("grid", {"budget": 2}, 6_000),
        ("pendulum-mea", {"free_steps": 70}, 6_000),
    ],
)
def test_c_allows_exactly_what_python_does(name, freedom, count, tmp_path):
    shield = Shield(certificate(name), **freedom)
    states = awkward_states(shield, count)
    answers = build(shield, tmp_path, *SANITIZERS)(60, 0, states)
    inside, masks = shield.certified(states), answers[:, 3 : 3 + len(shield.actions)] > 0
    assert 0.05 < inside.mean() < 0.99
    assert np.array_equal(answers[:, 0] < Status.NOT_FINITE, inside)
    assert not masks[~inside].any()
    assert np.array_equal(masks[inside], shield.allowed(states[inside], step=60))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the x87 unit")
def test_with_the_excess_precision_of_a_32_bit_target_whatever_is_allowed_keeps(tmp_path):
    shield = Shield(certificate("gym-cartpole"))
    states = awkward_states(shield, 60_000)
    rows, actions = np.nonzero(build(shield, tmp_path, "-mfpmath=387", "-std=gnu99")(1, 0, states)[:, 3:5])
    assert len(rows) > 10_000
    assert shield.certified(Simulator(shield.formulation.core).run(states[rows], actions).states).all()


def test_c_runs_an_episode_as_python_does_and_its_monitor_trips_on_more_gravity(tmp_path):
    shield, rng = Shield(certificate("pendulum-mea")), np.random.default_rng(0)
    simulator, states, rows = Simulator(shield.formulation.core), [np.array([np.pi, 0])], []
    episode = shield.start(states[0])
    while not episode.done:
        action = episode.filter(proposal := rng.integers(2))
        rows.append([proposal, action, *episode.inputs])
        states.append(simulator.run(states[-1], action, samples=1).states[0])
        episode.observe(states[-1], samples=1)
    ask, rows, states = build(shield, tmp_path, *SANITIZERS), np.array([*rows, [0, 0, 0]]), np.array(states)
    steps = -np.sign(np.arange(len(states)))
    answers = ask(steps, rows[:, 0], states)
    assert np.array_equal(answers[:-1, [2, 5]], rows[:-1, 1:])
    assert answers[-1, 0] == Status.GOAL
    assert not answers[:, 1].any()
    heavy = Simulator(shield.formulation.replace(flow={"omega": "1.3 * sin(theta) + u"}).core)
    states[200] = heavy.run(states[199], int(rows[199, 1]), samples=1).states[0]
    answers = ask(steps, rows[:, 0], states)
    assert np.flatnonzero(answers[:, 1])[0] == 200
    assert (answers[200:, 2] == -1).all()


def test_names_stay_text_and_a_system_without_inputs_compiles(tmp_path):
    hostile = '*/ #error "é" ??/\n/*'
    tables = {"state": {"θ": [-1, 1]}, "step": {"θ": "θ / 2"}, "task": {"safe": "θ <= 1"}, "actions": {hostile: {}}}
    shield = Shield(sa.verify(sa.Formulation(name=hostile, **tables)).certificate)
    assert build(shield, tmp_path)(0, 7, np.array([[0.5], [2.0]]))[:, 2].tolist() == [0, -1]


def test_the_command_reports_the_hash_of_the_certificate_and_the_size(tmp_path, capsys):
    certificate("grid").save(path := tmp_path / "grid.cert")
    assert run(["export", str(path), "--c", str(tmp_path), "--prefix", "grid", "--free-steps", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert f'GRID_CERTIFICATE_SHA256 "{report["sha256"]}"' in (tmp_path / "grid.h").read_text()
    assert report["step_bound"] == 10
    assert 0 < report["table_bytes"] < 2000
    assert run(["export", str(path), "--smtlib", str(tmp_path / "smt")]) == 0
    assert run(["export", str(path)]) == run(["export", str(path), "--c", str(tmp_path), "--prefix", "a b"]) == 2
