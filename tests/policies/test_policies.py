"""From a policy to a verdict. Gymnasium's own environments are the judge of each closed loop and each refutation."""

import json
import zipfile
from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import safeagent as sa
from safeagent.cli import run
from safeagent.gym import ShieldWrapper
from safeagent.gym.stock import pendulum_state

BALANCE = np.array([0.7, 0.85, 3.2, 1.4])  # Push toward the side on which this is positive.
PUMP = np.array([0.0, 100.0])


def scores(*rows):
    """A score for each action: a hidden unit for each row, and the tanh of that."""
    return sa.Network([np.array(rows, float), np.eye(len(rows))])


def export(path, weights, last):
    """One dense layer and then the operator `last`, with a value beside it, as an actor-critic's export has."""
    nodes = [
        helper.make_node("MatMul", ["obs", "W"], ["logits"]),
        helper.make_node(last, ["logits"], ["act"], **({"axis": 1} if last == "ArgMax" else {})),
        helper.make_node("ReduceSum", ["obs"], ["value"]),
    ]
    kinds = {"act": onnx.TensorProto.INT64 if last == "ArgMax" else onnx.TensorProto.FLOAT, "value": 1}
    graph = helper.make_graph(
        nodes, "policy", [helper.make_tensor_value_info("obs", 1, [1, len(weights[0])])],
        [helper.make_tensor_value_info(name, kind, [1, 1]) for name, kind in kinds.items()],
        [numpy_helper.from_array(np.array(weights, np.float32).T, "W")],
    )  # fmt: skip
    onnx.save(helper.make_model(graph), path)
    return path


def episode(name, state, act):
    """The states of Gymnasium's own episode from there, and whether it was terminated."""
    env = gymnasium.make(name)
    env.reset(seed=0)
    env.unwrapped.state = np.array(state, float)
    states, ended = [env.unwrapped.state], (False, False)
    while not any(ended):
        _, _, *ended, _ = env.step(act(np.array(states[-1])))
        states.append(np.array(env.unwrapped.state, float))
    return np.array(states), ended[0]


RULES = {
    "CartPole-v1": (scores(-BALANCE, BALANCE), {}, lambda x: int(BALANCE @ x > 0), [0.02, 0, -0.03, 0.01]),
    "MountainCar-v0": (
        sa.Network([[-PUMP, 0 * PUMP, PUMP]], [[-0.02, -1, 0.02]]),
        {},
        lambda x: 2 * int(x[1] > -2e-4),
        [-0.55, 0],
    ),
    "MountainCarContinuous-v0": (sa.Network([[9 * PUMP]], [[0.9]]), {}, lambda x: [900 * x[1] + 0.9], [-0.45, 0]),
    "Pendulum-v1": (
        sa.Network([[[0, -4, -1]]], activation=["tanh"]),
        {"action": "3 * output"},
        lambda x: [3 * np.tanh(-4 * np.sin(x[0]) - x[1])],
        [0.35, -0.5],
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_closed_loop_moves_as_the_environment_does(name):
    network, options, act, start = RULES[name]
    states = episode(name, start, act)[0][:40]
    path = sa.simulate(sa.close_loop(network, name, goal=None, **options), "policy", start, repeat=len(states) - 1)
    assert path.rows[:, : len(start)] == pytest.approx(states, abs=1e-4)


def test_an_environment_clips_an_action_however_it_is_given():
    loops = [sa.close_loop(RULES["Pendulum-v1"][0], "Pendulum-v1", action=each)
             for each in ("3 * output", {"torque": "3 * output"})]  # fmt: skip
    assert loops[0].fingerprint == loops[1].fingerprint


@pytest.mark.parametrize("action", ["10 if output > 0 else -10", "20 * (output > 0) - 10"])
def test_an_action_may_choose_among_the_inputs_of_a_discrete_environment(action):
    _, _, act, start = RULES["CartPole-v1"]
    path = sa.simulate(sa.close_loop(scores(BALANCE), "CartPole-v1", action=action), "policy", start, repeat=9)
    assert path.rows == pytest.approx(episode("CartPole-v1", start, act)[0][:10])


def test_a_car_that_only_pushes_right_is_refuted_with_a_run_that_the_environment_repeats(tmp_path):
    verdict = sa.verify_policy(export(tmp_path / "car.onnx", [[1, 0], [0, 0], [-1, 0]], "ArgMax"), "MountainCar-v0")
    assert verdict.status == "refuted" and verdict.fault == "run" and "by step 200" in verdict.reason
    states, arrived = episode("MountainCar-v0", verdict.state, lambda x: 2 if x[0] < 0 else 0)
    assert not arrived and verdict.trajectory.rows == pytest.approx(states, abs=1e-9)


def test_a_pole_that_falls_is_refuted_at_the_step_at_which_the_environment_ends():
    verdict = sa.verify_policy(scores(BALANCE, -BALANCE), "CartPole-v1")
    states, fell = episode("CartPole-v1", verdict.state, lambda x: int(BALANCE @ x < 0))
    assert fell and len(verdict.run) == len(states) - 1


def test_a_car_that_pumps_is_proved_for_the_time_limit_and_refuted_for_less():
    network = RULES["MountainCar-v0"][0]
    verdict = sa.verify_policy(network, "MountainCar-v0", start={"position": [-0.6, -0.55], "velocity": 0}, jobs=1)
    assert (
        verdict
        and len(episode("MountainCar-v0", [-0.55, 0], RULES["MountainCar-v0"][2])[0]) <= verdict.step_bound + 1 <= 201
    )
    assert sa.verify_policy(network, "MountainCar-v0", within=60).status == "refuted"


def test_the_share_of_a_balancing_policy_shields_the_real_pendulum():
    network, options, *_ = RULES["Pendulum-v1"]
    start = {"theta": [-1, 1], "omega": [-0.1, 0.1]}
    verdict = sa.verify_policy(network, "Pendulum-v1", 300, start=start, share=0.2, jobs=1, **options)
    assert verdict.status == "refuted" and 0.2 <= verdict.share.at_least < np.arcsin(0.4) + 0.03
    env = ShieldWrapper(gymnasium.make("Pendulum-v1"), sa.Shield(verdict.share.certificate), pendulum_state)
    env.reset(seed=0, options={"x_init": 0.1, "y_init": 0.1})
    assert min(env.step(np.float32([2]))[0][0] for _ in range(60)) >= np.cos(0.3)


LINE = sa.Formulation(
    state={"x": [-2, 2]}, input={"u": [-1, 1]}, step={"x": "x + u / 2"}, task={"start": {"x": [-1, 1]}},
    actions={"down": {"u": -1}, "up": {"u": 1}},
)  # fmt: skip
KEEPS = {"goal": "abs(x) <= 0.3", "property": "reaches_and_remains"}


def test_a_goal_that_is_to_be_kept_is_refuted_by_a_run_that_leaves_it():
    drifting = sa.Network([[[0.0]]], [[0.5]])
    assert sa.verify_policy(drifting, LINE, **KEEPS, start={"x": -1}).fault == "run"
    assert "not in the goal at step 6" in sa.verify_policy(drifting, LINE, **KEEPS, start={"x": -1}, within=6).reason
    assert sa.verify_policy(drifting, LINE, **KEEPS, start={"x": -1}, within=5).status != "refuted"
    assert sa.verify_policy(sa.Network([[[-0.5]]]), LINE, **KEEPS)


def test_a_policy_that_settles_beside_the_goal_is_refuted_with_its_trajectory():
    verdict = sa.verify_policy(sa.Network([[[-0.25]]], [[0.25]]), LINE, **KEEPS)
    assert verdict.status == "refuted" and verdict.trajectory.rows[-1, 0] == pytest.approx(1)


def test_a_choice_lasts_as_long_as_the_action_does():
    slow = LINE.replace(timing={"duration": 2})
    closed = sa.close_loop(scores([1], [-1]), slow, safe="abs(x) <= 1")
    assert sa.simulate(closed, "down", [0.25], repeat=1).rows[-1, 0] == -0.75
    assert sa.Shield.unrestricted(closed).allowed(np.array([[0.25], [0.0], [-0.25]])).tolist() == [
        [1, 0],
        [1, 0],
        [0, 1],
    ]


def test_a_policy_may_not_choose_an_action_that_is_not_offered():
    guarded = LINE.replace(actions={"down": {"u": -1, "when": "x > 0.2"}})
    assert sa.verify_policy(scores([1], [-1]), LINE, within=3)
    assert "is not offered" in sa.verify_policy(scores([1], [-1]), guarded, within=3).reason


@pytest.mark.parametrize(
    ("policy", "system", "options", "message"),
    [
        (RULES["Pendulum-v1"][0], "Pendulum-v1", {}, r'action="2 \* output"'),
        (sa.Network([np.eye(3), [[0, -3, -1]]], activation=["tanh", "tanh"]), "Pendulum-v1", {}, "leaves out the scal"),
        (RULES["Pendulum-v1"][0], "Pendulum-v1", {"action": {"u": "output"}}, "each of torque"),
        (scores(BALANCE), "CartPole-v1", {"action": "1 if output > 0 else 0"}, "one of -10, 10"),
        (scores(BALANCE), "CartPole-v1", {"action": "10 * output"}, "one of -10, 10"),
        (RULES["Pendulum-v1"][0], "CartPole-v1", {}, "takes 3 numbers"),
        (scores(PUMP, PUMP), "MountainCar-v0", {}, "one of 3 actions"),
        (scores(PUMP, PUMP, PUMP), "MountainCarContinuous-v0", {}, "3 at a time"),
        (scores(PUMP), "MountainCar-v1", {}, "MountainCar-v0"),
        (scores([1]), LINE, {"gaol": "x > 1"}, "goal"),
        (scores([1]), LINE.replace(define={"output": 1}), {}, "already has the name output"),
        (scores([1]), LINE, {"normalize": "stats.pkl"}, "observation"),
        (object(), LINE, {}, "expected a model of PPO"),
        ("missing.zip", LINE, {}, "missing.zip"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(policy, system, options, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.close_loop(policy, system, **options)


def test_a_zip_of_something_else_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("data", "[]")
    with pytest.raises(sa.ModelError, match="Stable-Baselines3 model saves"):
        sa.close_loop(tmp_path / "photos.zip", LINE)


def test_the_command_writes_a_loop_that_its_certificate_is_checked_against(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LINE.save("line.toml")
    command = ["policy", str(export("law.onnx", [[-1]], "Tanh")), "line.toml", "--goal", "abs(x) <= 0.1"]
    assert run([*command, "--within", "6", "--out", "law.cert", "--loop", "loop.toml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step_bound"] in (4, 5, 6)
    assert run(["check", "law.cert", "--against", "loop.toml"]) == 0
    assert run([*command, "--within", "2"]) == 1
    assert run([*command, "--loop", "line.toml"]) == 2 and sa.load("line.toml").actions == ("down", "up")


# A cart on a hill, under a relay whose switch is a little bent. No plain tube holds it for long.
HILL = sa.Formulation(
    state={"x": [-1, 1], "v": [-2, 2]}, input={"u": [-1, 1]}, step={"x": "x + v / 10", "v": "v + (u + sin(x)) / 10"},
    task={"within": 80, "safe": "abs(x) <= 0.06", "start": {"x": [-0.03, 0.03], "v": [-0.03, 0.03]}},
    actions={"relay": {"u": "-1 if tanh(20 * x + 10 * v) + x**2 > 0 else 1"}},
)  # fmt: skip


@cache
def relay():
    return sa.verify(HILL, 60, jobs=1).certificate


def test_a_relay_is_proved_along_a_staircase_whose_tube_holds_every_run():
    from safeagent.report.tubes import tubes_of

    certificate = sa.Certificate.from_bytes(relay().to_bytes())
    assert certificate.tasks[0].staircase is not None and sa.check_certificate(certificate, HILL)
    low, high = tubes_of(certificate).hull()
    x, v = np.random.default_rng(0).uniform(-0.03, 0.03, (2, 5000))
    for least, most in zip(low, high, strict=True):
        x, v = x + v / 10, v + (np.where(np.tanh(20 * x + 10 * v) + x**2 > 0, -1, 1) + np.sin(x)) / 10
        assert (least <= np.column_stack([x, v])).all() and (np.column_stack([x, v]) <= most).all()


def test_a_relay_with_too_little_room_is_refuted():
    assert sa.verify(HILL.replace(task={"safe": "abs(x) <= 0.032"}), 60).status == "refuted"


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda s: {"edges": s.edges.mean() + np.array([0, 1e-9])}, "step"),
        (lambda s: {"least": s.least / 2, "most": s.most / 2}, "step"),
        (lambda s: {"bounds": s.bounds / 2}, "has no solution|step"),
        (lambda s: {"slope": 0 * s.slope}, "it may be that"),
        (lambda s: {"edges": s.edges[::-1]}, "out of order"),
        (lambda s: {"growth": np.nan}, "malformed"),
    ],
)
def test_a_forged_staircase_is_rejected(forge, message):
    (proof,) = relay().tasks
    forged = replace(proof, staircase=replace(proof.staircase, **forge(proof.staircase)))
    with pytest.raises(sa.InvalidCertificate, match=message):
        sa.check_certificate(replace(relay(), tasks=(forged,)))


@pytest.mark.parametrize(
    "change",
    [
        {"actions": {"relay": {"u": "-1 if tanh(20 * x + 10 * v) + x**2 > 0.5 else 1"}}},
        {"actions": {"relay": {"u": "-1 if tanh(20 * x + 10 * v) + x**2 > 0 else 1", "when": "x < 0.02"}}},
        {"input": {"u": [-0.9, 1]}},
        {"sensor": {"v": 0.05}},
    ],
)
def test_a_staircase_proves_nothing_of_another_law(change):
    with pytest.raises(sa.InvalidCertificate):
        sa.check_certificate(replace(relay(), formulation=HILL.replace(**change)))


def test_a_shield_runs_the_relay_from_a_start():
    episode, (x, v) = sa.Shield(relay()).start([0.02, 0.01]), (0.02, 0.01)
    while not episode.done:
        episode.filter("relay")
        x, v = x + v / 10, v + (episode.inputs[0] + np.sin(x)) / 10
        episode.observe([x, v])
    assert episode.step == 80 and abs(x) <= 0.06 and not episode.violated
