import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import safeagent as sa
from safeagent.cli import run
from safeagent.numeric import simulator as sim
from safeagent.numeric.simulator import Simulator
from safeagent.numeric.starts import start_states

CASES = Path(__file__).parents[1] / "cases"


def line(**tables):
    return sa.Formulation(**{"state": {"x": [-10, 10]}, "task": {}} | tables)


def once(formulation, state, action=0, **options):
    return [part[0] for part in Simulator(formulation.core).run([state], action, **options)]


@pytest.mark.parametrize(("timing", "expected"), [({"period": 0.25}, 0.75**4), ({}, math.exp(-1))])
def test_feedback_is_held_only_if_there_is_a_period(timing, expected):
    loop = line(input={"u": [-10, 10]}, flow={"x": "u"}, actions={"a": {"u": "-x"}}, timing=timing | {"duration": 1})
    assert once(loop, [1])[0][0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("rate", "period"), [(3000, 0.01), (1, 5)])
def test_a_stiff_or_long_sample_is_integrated_within_the_stated_tolerance(rate, period):
    states = {"x": [-2, 2], "y": [-2, 2], "z": [-2, 2]}
    model = line(state=states, flow={"x": f"-{rate} * x", "y": "z", "z": "-y"}, timing={"period": period})
    simulator = Simulator(model.core)
    error = simulator.run([1, 0, 1], 0).states[0] - [math.exp(-rate * period), math.sin(period), math.cos(period)]
    assert np.abs(error).max() <= simulator.tolerance <= 1e-5


def test_a_stated_step_is_used_as_it_is():
    model = line(flow={"x": "x"}, timing={"period": 1}, simulation={"step": 1})
    assert once(model, [1])[0][0] == pytest.approx(1 + 1 + 1 / 2 + 1 / 6 + 1 / 24, rel=1e-15)


def test_a_flow_that_is_undefined_over_half_its_range_is_still_simulated():
    model = line(flow={"x": "sqrt(x)"}, timing={"period": 1})
    assert once(model, [4])[0][0] == pytest.approx(6.25)
    assert once(model, [-4])[3] & sim.UNDEFINED


def test_a_flow_too_stiff_to_integrate_is_refused():
    with pytest.raises(sa.ModelError, match="stiff"):
        once(line(flow={"x": "-1e9 * x"}, timing={"period": 1}), [1])


def test_an_action_stops_at_the_goal_and_pays_each_kind_of_cost():
    costs = {"rate": "x", "sample": "100", "terminal": "1000 * x"}
    model = line(flow={"x": "1"}, timing={"period": 0.5, "duration": 5}, task={"goal": "x >= 1.9"}, cost=costs)
    assert once(model, [0])[1:] == [pytest.approx(2 + 400 + 2000), 4, sim.GOAL]
    assert once(model, [0], sim.HOLDING)[1:] == [pytest.approx(12.5 + 1000), 10, sim.GOAL]


def test_each_fault_has_its_flag():
    laws = {"fine": "0", "unsafe": "-1", "strong": "1.5", "undefined": "0 / x", "far": "1"}
    actions = {name: {"u": law} for name, law in laws.items()} | {"never": {"u": "0", "when": "x > 0"}}
    model = line(input={"u": [-1, 1]}, step={"x": "x + u"}, task={"safe": "x > -1"}, actions=actions)
    flags = Simulator(model.core).run([[0], [0], [0], [0], [10], [0]], range(6)).flags
    assert flags.tolist() == [0, sim.UNSAFE, sim.INPUT_LIMIT, sim.UNDEFINED, sim.OUT_OF_RANGE, sim.NOT_OFFERED]


def test_a_state_that_is_unsafe_only_between_samples_is_flagged():
    states, period = {"x": [-2, 2], "y": [-2, 2]}, 3.14
    model = line(state=states, flow={"x": "y", "y": "-x"}, timing={"period": period}, task={"safe": "x < 0.9"})
    end, _, _, flags = once(model, [0, 1])
    assert abs(end[0]) < 0.01
    assert flags == sim.UNSAFE


def test_angles_wrap_and_a_stop_zeroes_the_speed():
    states = {"a": {"range": [0, 1], "periodic": True}, "q": {"range": [0, 1], "stops": "w"}, "w": [-9, 9]}
    model = line(state=states, step={"a": "a + 2.75", "q": "q + w", "w": "w"})
    assert once(model, [0.5, 0.5, 2])[0].tolist() == [0.25, 1, 0]


def test_a_delayed_input_arrives_late():
    model = line(input={"u": [0, 9]}, step={"x": "x + u"}, timing={"delay": 2}, actions={"a": {"u": "1"}})
    assert sa.simulate(model, "a", [0, 0, 0], repeat=4).states[:, 0].tolist() == [0, 0, 0, 1, 2]


def test_a_row_does_not_depend_on_its_lane_or_its_batch():
    core, rng = sa.load("pendulum-noisy-descending").core, np.random.default_rng(0)
    simulator, states, actions = Simulator(core, rows=1), sim.scatter(core.states, rng, 37), rng.integers(3, size=37)
    seeds = np.arange(37, dtype=np.uint64)
    together = Simulator(core, rows=37).run(states, actions, seeds=seeds, samples=400)
    assert len(set(together.samples)) > 1
    for row in range(37):
        seed = np.array([row], np.uint64)
        alone = simulator.run(states[row], actions[row], seeds=seed, samples=400)
        assert [part[0].tobytes() for part in alone] == [part[row].tobytes() for part in together]
        assert seed[0] == seeds[row]


def test_noise_and_disturbances_have_their_distributions():
    model = line(
        state={name: ["-inf", "inf"] for name in "abc"},
        uncertain={"k": {"range": [1, 3], "integer": True}},
        noise={"n": {"normal": 2}, "f": {"uniform": [1, 2]}},
        step={"a": "a + n", "b": "b + f", "c": "k"},
        timing={"duration": 4},
    )
    simulator, n = Simulator(model.core), 40_000
    ends = simulator.run(np.zeros((n, 3)), 0, seeds=np.arange(n, dtype=np.uint64)).states
    assert ends.mean(axis=0) == pytest.approx([0, 6, 2], abs=0.06)
    assert ends.var(axis=0) == pytest.approx([16, 4 / 12, 2 / 3], rel=0.03)
    assert simulator.run([0, 0, 0], 0).states.tolist() == [[0, 6, 2]]


def test_starts_are_drawn_from_each_entry_in_turn():
    model = line(step={"x": "x"}, task={"start": [{"x": 3}, {"x": [-2, -1]}, "x > 9"]})
    point, box, predicate = start_states(model.core, np.random.default_rng(0), 30).reshape(10, 3).T
    assert (point == 3).all()
    assert (np.abs(box + 1.5) <= 0.5).all()
    assert (predicate > 9).all()


def test_the_command_replays_a_counterexample_with_its_disturbance(tmp_path, capsys):
    line(uncertain={"w": [-1, 1]}, step={"x": "x + w"}, task={"safe": "x < 1"}).save(file := tmp_path / "m.toml")
    (found := tmp_path / "found.json").write_text(json.dumps({"counterexample": {"x": "1/4", "w": "7/8"}}))
    assert run(["simulate", str(file), "--start", str(found), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["outcome"], result["trajectory"]["x"]) == ("unsafe", [0.25, 1.125])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "which action"),
        (["--action", "eastt"], "Did you mean east"),
        (["--action", "east", "--start", "z=1"], "no such state"),
        (["--action", "east", "--start", "x=1/2"], "integer"),
        (["--action", "east", "--start", "x=1/0"], "undefined"),
        (["--action", "east", "--start", "x"], "name=value"),
        (["--action", "east", "--start", "missing.json"], "cannot read"),
        (["--action", "east", "--repeat", "0"], "repeat"),
        (["--action", "east", "--out", "a.xls"], ".csv"),
    ],
)
def test_the_command_explains_bad_input(arguments, message, capsys):
    assert run(["simulate", str(CASES / "grid.toml"), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_name_stays_text_in_a_spreadsheet_and_in_a_picture(tmp_path):
    model = line(name="$\\oops$", step={"x": "x - 1"}, actions={"=1+1": {}})
    trajectory = sa.simulate(model, start=[0], repeat=1)
    trajectory.save(tmp_path / "run.csv")
    trajectory.save(tmp_path / "run.svg")
    assert list(csv.reader((tmp_path / "run.csv").read_text().splitlines()))[2] == ["1.0", "'=1+1", "1.0", "-1.0"]
    assert "<svg" in (tmp_path / "run.svg").read_text()
