import copy
import csv
import json
import multiprocessing
import pickle
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest

import safeagent as sa
from safeagent import cli
from safeagent.agents.curves import Trials
from safeagent.agents.exchange import ARRIVED, FAILED
from safeagent.agents.finite import FiniteProblem, value_iteration

# A walk along a corridor. To run is quicker but dearer, and it can overshoot the end and fall off.
CORRIDOR = {
    "state": {"x": {"range": [0, 6], "integer": True}},
    "input": {"u": [-1, 2]},
    "step": {"x": "x + u"},
    "task": {"lyapunov": "6 - x", "goal": "x == 6", "start": {"x": 0}},
    "actions": {"back": {"u": -1}, "walk": {"u": 1}, "run": {"u": 2}},
    "cost": {"rate": "1 + abs(u) / 4"},
}


@cache
def certificate(name):
    return sa.verify(sa.Formulation(**CORRIDOR) if name == "corridor" else sa.load(name)).certificate


def same(first, second):
    return all(np.array_equal(a, second.arrays[name], equal_nan=True) for name, a in first.arrays.items())


def test_a_forged_certificate_with_a_correct_checksum_trains_nothing(tmp_path, capsys):
    honest = certificate("corridor")
    (proof,) = honest.tasks
    everything = np.ones_like(proof.cells.keeps)
    cells = replace(proof.cells, keeps=everything, least=np.ones_like(proof.cells.least))
    replace(honest, tasks=(replace(proof, cells=cells),)).save(path := tmp_path / "forged.cert")
    forged = sa.Certificate.load(path)
    for use in (partial(sa.train, honest.formulation, shield=forged), partial(sa.search, forged)):
        with pytest.raises(sa.InvalidCertificate):
            use()
    honest.formulation.save(file := tmp_path / "corridor.toml")
    assert cli.run(["train", str(file), "--certificate", str(path)]) != 0
    assert "final test cost" not in capsys.readouterr().out

    training = sa.train(honest.formulation, 1, shield=honest)
    training.shield = copy.copy(training.shield)
    training.shield.certificate = forged
    sa.Training(replace(training.world, shield=training.shield), training.settings, training.arrays, 0).save(path)
    with pytest.raises((sa.InvalidCertificate, sa.ModelError)):
        sa.Training.load(path)


def test_sarsa_makes_the_textbook_updates():
    settings = {"algorithm": "sarsa", "trace_decay": 0.5, "discount": 0.8, "step_size": 0.5, "step_decay": "none"}
    agent = sa.Agent([("s", 0, 2, True)], 1, **settings)
    for _ in range(2):
        agent.begin([0])
        agent.step(1.0, [1])
        agent.end(2.0, [2])
    q0, q1 = 0.0, 0.0
    for _ in range(2):
        q0 += 0.5 * (1 + 0.8 * q1 - q0)
        q0, q1 = q0 + 0.5 * 0.4 * (2 - q1), q1 + 0.5 * (2 - q1)
    assert [agent.values([s])[0] for s in range(3)] == pytest.approx([q0, q1, 0])


def test_a_learner_credits_the_executed_action_and_a_test_trial_teaches_nothing():
    agent = sa.Agent([("s", 0, 1, True)], 2)
    assert agent.begin([0], [True, False]) == 0
    agent.end(3.0, [1], executed=1)
    agent.begin([0], learning=False)
    agent.end(7.0, [1])
    assert agent.values([0]).tolist() == [0, 3]
    assert (agent.act([0]), agent.act([0], [False, True])) == (0, 1)


@pytest.mark.parametrize("discount", [1, 0.9])
@pytest.mark.parametrize("slip", [0, 1])
def test_q_learning_with_a_table_finds_the_values_of_value_iteration(discount, slip):
    walk = sa.Formulation(**CORRIDOR).replace(
        uncertain={"w": {"range": [0, slip], "integer": True}},
        step={"x": "clip(x + u - w, 0, 6)"},
        task={"start": None},
        cost={"discount": discount},
    )
    agent = sa.train(walk, 20_000, shield=False, exploration=0.3, step_size=0.3).agent()
    exact = value_iteration(FiniteProblem.of(walk)).values
    assert [agent.values([x]).min() for x in range(6)] == pytest.approx(exact[:6], rel=0.03 if slip else 1e-3)


def test_only_the_unshielded_learner_falls_off_and_both_learn_to_run():
    corridor = sa.Formulation(**CORRIDOR)
    guarded, free = (sa.train(corridor, 300, runs=4, shield=shield) for shield in (certificate("corridor"), False))
    assert guarded.violations == guarded.failures == 0 < free.failures == free.violations
    assert guarded.final_test_cost == free.final_test_cost == 3 * 1.5


def test_the_best_agent_is_not_the_one_that_fails_soonest():
    training = sa.train(sa.Formulation(**CORRIDOR), 3, runs=2, shield=False)
    training.test.costs[:], training.test.outcomes[:] = [[1.25], [4.5]], [[FAILED], [ARRIVED]]
    assert np.array_equal(training.agent().memory.stream, training.agent(1).memory.stream)


def test_an_action_that_is_not_offered_is_never_taken():
    slow = sa.Formulation(**CORRIDOR).replace(actions={"back": None, "run": {"u": 2, "when": "x == 0"}})
    training = sa.train(slow, 100, shield=False, exploration=1)
    assert training.failures == 0 and set(training.learning.steps.ravel()) == {5, 6}


@pytest.mark.parametrize("freedom", [{}, {"free_steps": 3}, {"budget": 4}, {"deadline": 9}])
def test_a_random_agent_keeps_the_bound_of_each_freedom_setting(freedom):
    training = sa.train(
        sa.Formulation(**CORRIDOR), 500, runs=4, shield=certificate("corridor"), exploration=1, **freedom
    )
    assert training.learning.arrived.all() and training.violations == 0
    assert (6 if freedom else 5) < training.learning.steps.max() <= training.shield.step_bound


def test_descent_by_chance_is_late_no_more_often_than_theorem_8_2_says():
    shield = sa.Shield(certificate("corridor"), probability=0.8)
    steps = sa.train(shield.formulation, 2_000, shield=shield, exploration=1).learning.steps
    assert steps.max() > 6 and all((steps > n).mean() <= shield.chance_late(n) for n in (7, 14, 28))


def test_the_shielded_pendulum_never_times_out_and_nears_the_optimum_of_19_33():
    options = {"runs": 16, "trials": 2_000}
    guarded = sa.train("pendulum-mixed", shield=certificate("pendulum-mixed"), free_steps=20, **options)
    assert guarded.timeouts == guarded.violations == 0
    assert 19.329 < guarded.test.costs.min() < 19.6 and guarded.final_test_cost < 19.9
    assert sa.train("pendulum-mixed", 200, runs=16, shield=False).timeouts > 0


@pytest.mark.parametrize(
    ("name", "define", "trials", "published"),
    [("pendulum-descending", {}, 3_000, 21.03), ("arm-descending", {"step": 0.1}, 1_800, 315.3)],
)
def test_sarsa_reaches_the_final_test_cost_of_tables_8_2_and_8_6(name, define, trials, published):
    training = sa.train(sa.load(name, define), trials, runs=8, shield=False, algorithm="sarsa")
    assert training.timeouts == 0 and training.test.final_cost(99) == pytest.approx(published, rel=0.03)


def test_on_the_noisy_pendulum_learning_beats_the_507_of_the_energy_law_alone():
    training = sa.train("pendulum-noisy-descending", 8, runs=8, shield=False)
    assert training.timeouts == 0 and training.test.final_cost(3) < 350


def noisy(trials=2, **options):
    short = sa.load("pendulum-noisy-torques").replace(simulation={"horizon": 20}, task={"start": {"omega": [0, 1]}})
    return sa.train(short, trials, shield=False, **{"runs": 20, "seed": 5} | options)


def test_a_run_depends_on_the_seed_and_not_on_its_company_or_the_workers():
    reference = noisy(jobs=1)
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert same(reference, noisy(jobs=threads)) and same(reference, noisy(executor=processes))
    assert np.array_equal(noisy(runs=3).arrays["agent_weights"], reference.arrays["agent_weights"][:3])
    assert not same(reference, noisy(seed=6))


def test_a_saved_training_resumes_exactly(tmp_path):
    shield = sa.Shield(certificate("corridor"), probability=0.5)

    def guarded(trials):
        return sa.train(shield.formulation, trials, runs=18, shield=shield)

    for train in (noisy, guarded):
        train(3).save(tmp_path / "runs")
        assert same(sa.Training.load(tmp_path / "runs").resume(4), train(7))


def test_a_saved_agent_resumes_exactly_in_a_gymnasium_environment(tmp_path):
    env = gymnasium.make("CartPole-v1")
    agent = sa.Agent.for_env(env)
    agent.learn(env, 5)
    agent.save(tmp_path / "agent")
    loaded = sa.Agent.load(tmp_path / "agent")
    assert np.array_equal(agent.learn(env, 5).learning.costs, loaded.learn(env, 5).learning.costs)
    assert np.array_equal(agent.memory.weights, loaded.memory.weights) and agent.memory.weights.any()


def test_q_learning_finds_the_13_steps_along_the_cliff():
    env = gymnasium.make("CliffWalking-v1")
    assert sa.Agent.for_env(env, horizon=100).learn(env, 400).test.final_cost(10) == 13


@pytest.mark.parametrize("name", ["Blackjack-v1", "Taxi-v4", "MountainCar-v0"])
def test_any_environment_with_discrete_actions_can_be_learned_in(name):
    env = gymnasium.make(name)
    curves = sa.Agent.for_env(env).learn(env, 3)
    assert np.isfinite(curves.test.costs).all() and curves.steps >= 6


def test_behind_the_wrapper_the_learner_keeps_to_the_mask():
    from safeagent.gym import FormulationEnv, ShieldWrapper

    shield = sa.Shield(certificate("corridor"))
    env = ShieldWrapper(FormulationEnv(shield.formulation), shield)
    curves = sa.Agent.for_env(env, discount=1).learn(env, 100)
    assert curves.failures == env.record.interventions == 0 and curves.test.final_cost(10) == 4.5


def test_a_damaged_foreign_or_pickled_file_is_refused(tmp_path):
    path = tmp_path / "agent"
    sa.Agent([("x", 0, 1)], 2).save(path)
    with pytest.raises(sa.ModelError, match="another kind"):
        sa.Training.load(path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(entries["header.json"])
    np.save(tmp_path / "objects.npy", np.array([print], object))
    for change, message in [
        ({"header.json": json.dumps(header | {"format": 2})}, "upgrade"),
        ({"header.json": json.dumps(header | {"actions": 3})}, "does not fit"),
        ({"weights.npy": (tmp_path / "objects.npy").read_bytes()}, "allow_pickle"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (entries | change).items():
                archive.writestr(name, data)
        with pytest.raises(sa.ModelError, match=message):
            sa.Agent.load(path)
    path.write_bytes(pickle.dumps(header))
    with pytest.raises(sa.ModelError, match="cannot read it"):
        sa.Agent.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exploraton": 0.2}, "Did you mean exploration"),
        ({"exploration": 2}, "exploration"),
        ({"ranges": {"y": [0, 1]}}, "no such state"),
        ({"ranges": {"x": [1, 0]}}, "low below high"),
        ({"trials": 0}, "at least 1"),
        ({"runs": 10**9}, "the limit is"),
        ({"free_steps": 3}, "none is to be made"),
        ({"plant": {"mass": 2}}, "cannot set mass"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(options, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.train(sa.Formulation(**CORRIDOR), shield=False, **options)


def test_a_shield_for_another_formulation_is_refused():
    other = sa.Formulation(**CORRIDOR).replace(step={"x": "x + 2 * u"})
    for shield in (certificate("corridor"), sa.Shield(certificate("corridor"))):
        with pytest.raises(sa.InvalidCertificate, match=r"step\.x"):
            sa.train(other, shield=shield)


def test_a_goal_met_within_an_action_is_no_violation_of_a_shield_that_only_keeps_the_safe_set():
    """Half-way through its action the state is safe, and outside the certified disc."""
    held = sa.Formulation(
        state={"x": [-9, 9], "y": [-9, 9]},
        step={"x": "2 * y", "y": "0.4 * x"},
        timing={"duration": 2},
        task={"lyapunov": "x**2 + y**2", "level": 1, "safe": "abs(x) <= 5", "start": {"x": 0, "y": 0.9}},
    )
    reach = held.replace(task={"lyapunov": None, "level": None, "goal": "x >= 1.5"})
    training = sa.train(reach, 5, shield=sa.Shield(sa.verify(held).certificate))
    assert training.violations == 0 and training.test.arrived.all()


def test_the_confidence_band_is_students():
    band = Trials(np.array([[1.0, 3], [3, 5], [5, 7]]), np.ones((3, 2)), np.ones((3, 2))).curve(points=1)
    assert band.mean == [4] and band.high == pytest.approx([4 + 4.302653 * 2 / 3**0.5])


def test_the_command_says_when_a_low_cost_comes_from_failing_early(capsys):
    assert cli.run(["train", "cart-pole", "--no-shield", "--trials", "3"]) == 0
    assert "but 3 of those trials failed" in capsys.readouterr().out


def test_the_command_reports_what_its_files_hold_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sa.Formulation(**CORRIDOR).save("walk.toml")

    def train(*words):
        return cli.run(["train", "walk.toml", "--json", *words]), json.loads(capsys.readouterr().out)

    code, result = train("--runs", "2", "--trials", "30", "--csv", "t.csv", "--plot", "t.svg", "--save", "t.zip")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (code, len(rows), result["timeouts"], result["violations"]) == (0, 120, 0, 0)
    assert result["steps"] == sum(int(row["steps"]) for row in rows) and "<svg" in (tmp_path / "t.svg").read_text()
    assert result["final_test_cost"] == pytest.approx(np.mean([float(r["cost"]) for r in rows if r["kind"] == "test"]))
    assert (
        train("--resume", "t.zip", "--trials", "20")[1]["steps"] == train("--runs", "2", "--trials", "50")[1]["steps"]
    )
    assert train("--resume", "t.zip", "--runs", "3")[0] == train("--no-shield", "--budget", "1")[0] == 2
    assert train("--save", "walk.toml/inside")[0] == 2
    monkeypatch.setattr(sa.Training, "save", Mock(side_effect=sa.ModelError("cannot write: the disk is full")))
    code, result = train("--trials", "5", "--save", "t.zip", "--csv", "kept.csv")
    assert code == 2 and "cannot write" in result["error"] and result["steps"] and (tmp_path / "kept.csv").exists()
    sa.Formulation(**CORRIDOR).replace(task={"lyapunov": "x + 1", "level": 9}).save("walk.toml")
    code, result = train()
    assert (code, result["verdict"]) == (1, "refuted")
