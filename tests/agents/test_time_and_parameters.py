"""Arrays, parameters, `within` and `time`, wherever a formulation is run."""

import json

import numpy as np
import pytest

import safeagent as sa
from safeagent import budget, cli
from safeagent.agents import world
from safeagent.numeric.simulator import Simulator

# A walk on a grid to a place that each episode is given.
ERRAND = {
    "state": {"p": {"shape": [2], "range": [0, 4], "integer": True}},
    "input": {"u": {"shape": [2], "range": [-1, 1]}},
    "parameter": {"place": {"shape": [2], "range": [1, 2], "integer": True}},
    "step": {"p": "p + u"},
    "actions": {"east": {"u": [1, 0]}, "north": {"u": [0, 1]}},
    "task": {"goal": "p[0] == place[0] and p[1] == place[1]", "start": {"p": 0}},
}
# To hurry is dearer, and each action lasts two steps.
RACE = {
    "state": {"x": {"range": [0, 20], "integer": True}},
    "input": {"u": [0, 2]},
    "step": {"x": "x + u"},
    "timing": {"duration": 2},
    "actions": {"walk": {"u": 1}, "run": {"u": 2}},
    "cost": {"rate": "u**2"},
    "task": {"goal": "x >= 8", "start": {"x": 0}},
}


def race(within):
    return sa.Formulation(**RACE).replace(task={"within": within})


def test_a_simulation_holds_its_parameters_apart_from_its_states():
    run = sa.simulate(sa.Formulation(**ERRAND), ["east", "north", "north"], [0, 0], parameters={"place": [1, 2]})
    assert run.outcome == "goal" and run.states.tolist() == [[0, 0], [1, 0], [1, 1], [1, 2]]
    assert run.parameters == {"place[0]": 1, "place[1]": 2}
    assert run.to_csv().startswith("time,action,cost,p[0],p[1],u[0],u[1]\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"place": [1, 2, 1]}}, r"3.*2"),
        ({"parameters": {"place": [1, 3]}}, r"place\[1\]: got 3, beyond"),
        ({"parameters": {"plaec": 1}}, "Did you mean place"),
        ({"parameters": {"p": 1}}, "no such parameter"),
        ({"parameters": [1, 2]}, "mapping"),
        ({"parameters": {"place": 1}, "start": {"place[0]": 1}}, "once"),
        ({"start": [0, 0, 1, 2]}, r"each of p\[0\], p\[1\], or"),
    ],
)
def test_a_wrong_parameter_is_explained(options, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.simulate(sa.Formulation(**ERRAND), "east", **options)


def test_a_plan_is_for_its_parameters_and_replays_with_them(tmp_path, capsys):
    errand = sa.Formulation(**ERRAND)
    plan = sa.search(errand, parameters={"place": np.array([2, 2])})
    assert (plan.cost, plan.optimal, plan.states[-1].tolist(), plan.replay().outcome) == (4, True, [2, 2], "goal")
    assert sa.Lookahead(errand, 2, "zero").act([2, 1], parameters={"place": [2, 2]}) == 1
    errand.save(file := tmp_path / "errand.toml")
    assert cli.run(["search", str(file), "--start", "place=[2, 1]", "--out", str(saved := tmp_path / "plan.json")]) == 0
    capsys.readouterr()
    assert cli.run(["simulate", str(file), "--start", str(saved), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["end"] == {"p[0]": 2, "p[1]": 1, "place[0]": 2, "place[1]": 1}


@pytest.mark.parametrize("shield", [False, True])
def test_a_learner_sees_the_parameters_of_each_episode(shield):
    training = sa.train(sa.Formulation(**ERRAND), 500, shield=shield, jobs=1)
    assert training.test.arrived[0, -50:].all() and set(training.test.costs[0, -50:]) == {2, 3, 4}
    if shield:
        assert training.failures == training.violations == 0
    else:
        assert [training.agent().act([1, 1, *place]) for place in ((2, 1), (1, 2))] == [0, 1]


def test_a_learner_cannot_see_a_state_that_is_not_measured():
    state = RACE["state"] | {"w": {"range": [0, 1], "measured": False}}
    hidden = sa.Formulation(**RACE | {"state": state, "step": {"x": "x + u", "w": "w"}, "cost": {"rate": "1 + w"}})
    agent = sa.train(hidden, 20, shield=False, jobs=1).agent()
    assert agent.values([0, 0]).any() and np.array_equal(agent.values([0, 0]), agent.values([0, 1]))


def test_the_neural_controller_takes_arrays_and_refuses_parameters():
    small = {"steps": 200, "rounds": 1, "validation": 2, "population": 1, "transitions": 20, "epochs": 2}
    with pytest.raises(sa.ModelError, match=r"place\[0\] is not one"):
        sa.train_neural(sa.Formulation(**ERRAND), shield=False, **small)
    fixed = sa.Formulation(**ERRAND).replace(parameter=None, define={"place": [1, 2]})
    controller = sa.train_neural(fixed, shield=False, **small).controller
    run = sa.simulate(controller.to_formulation(), repeat=1)
    assert run.states[1].tolist() == [[1, 0], [0, 1]][controller.act([0, 0])]


@pytest.mark.parametrize(("within", "outcome", "end"), [(8, "goal", 8), (7, "late", 7), (1, "late", 1)])
def test_a_simulation_ends_with_the_promise_even_within_an_action(within, outcome, end):
    run = sa.simulate(race(within), "walk", repeat=100)
    assert (run.outcome, run.states[-1, 0], run.times[-1]) == (outcome, end, end)


def test_time_is_exact_at_each_sample_and_held_in_a_law():
    ramp = sa.Formulation(
        state={"x": [-1, 1], "y": [-1, 1]},
        input={"u": [0, 1]},
        flow={"x": "u", "y": "time"},
        timing={"period": 0.1},
        actions={"follow": {"u": "time"}},
        task={"goal": "time >= 0.8", "within": 0.8, "start": {"x": 0, "y": 0}},
    )
    run = sa.simulate(ramp)
    assert run.outcome == "goal" and run.rows[:, -1].tolist() == run.times.tolist() == [k / 10 for k in range(9)]
    assert run.states[-1] == pytest.approx([0.28, 0.32])
    assert sa.simulate(ramp, start={"time": 0.6}).times.tolist() == [0.6, 0.7, 0.8]


def test_a_disturbance_may_be_given_sample_by_sample():
    drift = sa.Formulation(
        state={"p": {"shape": [2], "range": [-9, 9]}},
        uncertain={"w": {"shape": [2], "range": [-2, 2]}},
        step={"p": "p + w"},
        timing={"duration": 3},
        task={"within": 4, "start": {"p": 0}},
    )
    for given, end in (({"w": [1, 2]}, [4, 8]), ({"w": [[1, 2], [0, -1]]}, [1, -1]), ({"w[1]": [1, 2, 0, 1]}, [0, 4])):
        assert sa.simulate(drift, uncertain=given).states[-1].tolist() == end


@pytest.mark.parametrize("algorithm", ["astar", "dfbnb", "idastar"])
def test_a_plan_arrives_within_the_time_or_there_is_none(algorithm):
    costs = [sa.search(race(within), algorithm).cost for within in (8, 7, 5, 4, 3)]
    assert costs == [8, 10, 14, 16, np.inf]  # Each step that is saved costs 2 more.


def test_a_trial_ends_with_the_promise():
    training = sa.train(race(3).replace(cost={"rate": 1}), 5, shield=False, jobs=1)
    assert training.timeouts == 10 and (training.learning.costs == 3).all()


def test_the_cache_of_transitions_changes_no_result(monkeypatch):
    def trained():
        return sa.train("pendulum-mixed", 30, runs=3, shield=False, jobs=1)

    cached = trained()
    assert cached.world.repeats
    monkeypatch.setattr(world, "_FEW_STARTS", 0)
    assert all(np.array_equal(array, cached.arrays[name]) for name, array in trained().arrays.items())


def test_one_endless_action_ends_with_the_budget():
    slow = sa.Formulation(
        state={"x": [-1, 1]},
        flow={"x": "-sin(x)"},
        timing={"period": 1, "duration": 100_000},
        simulation={"step": 1e-9},
        task={"goal": "x >= 2", "start": {"x": 1}},
    )
    for run in (lambda: Simulator(slow.core).run([1.0], 0), lambda: sa.simulate(slow)):
        with pytest.raises(budget.OutOfTime), budget.limited(0.05):
            run()
    assert sa.search(slow, timeout=0.05).stopped == "time"
