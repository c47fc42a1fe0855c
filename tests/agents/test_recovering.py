"""Learning and search behind a shield with recovery."""

import json
import pickle
from functools import cache

import numpy as np
import pytest

import safeagent as sa
from safeagent import cli
from safeagent.agents import runs
from safeagent.agents.relay import Relay
from safeagent.agents.runs import Training
from safeagent.agents.search.guarantee import ALGORITHMS
from safeagent.training import Stopped
from tests.agents.test_learning import same
from tests.recovery.models import DOCK, SLED, TROLLEY, dock, formulation, proved, returning

PUSHES = {"left": {"u": -1}, "right": {"u": 1}}


def test_a_learner_behind_recovery_earns_what_lies_outside_the_certified_region_and_never_fails():
    """The certificate allows 3 cm. The reward grows toward the wall at 1."""
    pushes = {f"push {u}": {"u": u} for u in (0.8, 0.9, 1)}
    model = formulation(TROLLEY, actions=pushes, cost={"rate": "-x"}, simulation={"horizon": 50})
    free, plain = sa.train(model, 4, shield=False, exploration=1), sa.train(model, 4, exploration=1)
    recovering = sa.train(model, 4, shield=plain.shield.certificate, recovery=40, exploration=1)
    assert free.failures > 0 == recovering.failures == recovering.violations
    assert recovering.learning.costs.max() < -10 < -50 * 0.03 <= plain.learning.costs.min()


def test_under_a_sensor_the_laws_read_what_the_shield_was_told():
    certificate = proved(TROLLEY, actions=PUSHES, sensor={"x": 0.001}, simulation={"horizon": 20})
    training = sa.train(certificate.formulation, 10, shield=sa.Shield(certificate, recovery=40))
    assert (training.steps, training.violations) == (400, 0)


def test_a_proof_by_tubes_guards_a_learner_on_a_flow_with_a_delay():
    certificate = returning(SLED, actions=PUSHES, cost={"rate": "-x"}, simulation={"horizon": 3})
    training = sa.train(certificate.formulation, 3, runs=2, shield=certificate)
    assert (training.steps, training.violations) == (2 * 6 * 30, 0) and training.learning.costs.min() < -0.2


def test_the_simulator_follows_a_setpoint_that_the_shield_moves():
    """With the setpoint left at the start, `hold` would not do what its plan verified, and the monitor would say so."""
    rest = {"rest": {"range": [-0.9, 0.9], "guess": "x + 0.2 * v"}}
    task = {"lyapunov": "(x - rest)**2 / 0.03**2 + v**2 / 0.15**2", "start": {"x": 0, "v": 0, "rest": 0}}
    laws = {"hold": {"u": "clip(-10 * (x - rest) - 4 * v, -1, 1)"}} | PUSHES
    certificate = proved(TROLLEY, setpoint=rest, task=task, actions=laws, simulation={"horizon": 25})
    training = sa.train(certificate.formulation, 5, shield=certificate, recovery=30, exploration=1)
    assert (training.steps, training.violations) == (250, 0)


def test_runs_behind_recovery_keep_the_bound_and_repeat_whatever_pauses_them(tmp_path):
    shield = sa.Shield(dock(), recovery=9, free_steps=8, probability=0.5)
    whole = sa.train(dock().formulation, 6, runs=2, shield=shield, exploration=1)
    assert not whole.violations and not whole.timeouts and whole.learning.steps.max() > dock().step_bound
    sa.train(dock().formulation, 2, runs=2, shield=shield, exploration=1).save(tmp_path / "runs")
    assert same(whole, Training.load(tmp_path / "runs").resume(4))
    (group,) = runs._groups(whole.world, whole.settings, 2, 6)
    for _ in range(7):
        group.advance(0)
    assert np.array_equal(pickle.loads(pickle.dumps(group)).advance(1e9).lasting()["costs"], whole.arrays["costs"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_plant_that_is_not_the_model_stops_the_run_or_turns_it_to_the_fallback():
    plant, settings = formulation(DOCK, step={"x": "x + u + drift + 0.3"}), {"shield": dock(), "recovery": 9}
    with pytest.raises(Stopped, match="The proof does not cover this plant"):
        sa.train(dock().formulation, 3, plant=plant, **settings)
    training = sa.train(dock().formulation, 3, plant=plant, fallback="back", **settings)
    assert training.violations == 6 and not training.timeouts and not training.failures


def test_an_error_in_the_shield_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(Relay, "_measure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sa.train(dock().formulation, 1, shield=dock(), recovery=9)


def test_the_command_trains_with_recovery(tmp_path, capsys):
    dock().formulation.save(file := tmp_path / "dock.toml")
    assert cli.run(["train", str(file), "--trials", "3", "--recovery", "9", "--free-steps", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["violations"] == 0 and result["step_bound"] == sa.Shield(dock(), recovery=9, free_steps=2).step_bound


@cache
def ferry():
    """Only x <= 4 is certified. The one cheap way to the goal is a current that runs from beyond that."""
    tables = {
        "state": {"x": [-1, 10]},
        "input": {"u": [-8, 2]},
        "step": {"x": "x + u"},
        "task": {"lyapunov": "x", "goal": "x <= 0.5", "start": {"x": 4}, "level": 4},
        "actions": {"back": {"u": -0.5}, "away": {"u": 1}, "ride": {"u": "-x", "when": "5.8 <= x <= 7.2"}},
        "cost": {"rate": 1},
    }
    return proved(tables)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_search_finds_a_plan_that_the_shield_lets_through(algorithm):
    shield = sa.Shield(ferry(), recovery=6, free_steps=2)
    plan = sa.search(shield, algorithm, depth=3)
    assert plan.guarantee.terminates and len(plan.actions) <= shield.step_bound
    if ALGORITHMS[algorithm][1]:
        assert plan.optimal and plan.actions == ("away", "away", "ride")
    episode = shield.start(plan.states[0])
    for action, state in zip(plan.actions, plan.states[1:], strict=True):
        episode.filter(action)
        episode.observe(state)
    assert episode.done and shield.record.interventions == 0


def test_a_search_is_pruned_to_what_recovery_allows():
    """A start at 8.5 needs three steps back to the current, and then the ride."""
    assert sa.search(sa.Shield(ferry(), free_steps=2)).cost == 7
    assert sa.search(sa.Shield(ferry(), recovery=6), start=[8.5]).actions == ("back", "back", "back", "ride")
    with pytest.raises(sa.ModelError, match="no plan that recovers"):
        sa.search(sa.Shield(ferry(), recovery=3), start=[8.5])


def test_a_lookahead_acts_from_an_episode_and_leaves_it_as_it_was():
    shield = sa.Shield(ferry(), recovery=6, free_steps=2)
    agent, episode, x = sa.Lookahead(shield, depth=2), shield.start([4]), 4
    while not episode.done:
        episode.filter(agent.act(episode))
        episode.observe([x := x + episode.inputs[0]])
    assert (shield.record.steps, shield.record.interventions) == (3, 0)
    with pytest.raises(sa.ModelError, match="Pass the episode"):
        agent.act([4], step=1)


def test_the_command_searches_with_recovery(tmp_path, capsys):
    ferry().formulation.save(file := tmp_path / "ferry.toml")
    assert cli.run(["search", str(file), "--recovery", "6", "--free-steps", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cost"] == 3


def test_ll_takes_over_from_a_plan_that_the_plant_contradicts():
    shield = sa.Shield(ferry(), recovery=6, free_steps=2, candidates=["x**2"])
    episode = shield.start([4])
    assert episode.filter("away") == 1  # Only recovery allows it.
    with pytest.warns(RuntimeWarning, match="Going on under LL"):
        episode.observe([5.25])
    assert episode.violated and episode.allowed().any() and not shield.covered
