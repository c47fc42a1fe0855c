from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sympy as sp

import safeagent as sa
from safeagent.agents.neural import plant
from safeagent.agents.neural.controller import evaluate
from safeagent.agents.neural.learner import compile_step
from safeagent.agents.neural.lookahead import Design
from safeagent.domains.cart_pole import cart_pole, cart_pole_safe
from safeagent.numeric.simulator import Simulator

NEAR = {"offset": 0.5, "tilt": 10}
BRIEF = {"steps": 300_000, "rounds": 6, "validation": 256}


@cache
def shield():
    return sa.Shield(sa.verify(cart_pole_safe()).certificate)


@cache
def trained(shielded):
    return sa.train_neural(cart_pole().define(NEAR), shield=shielded and shield(), **BRIEF)


def test_the_plant_is_gymnasiums_cart_pole():
    from gymnasium.envs.classic_control import CartPoleEnv

    env, state = CartPoleEnv(), np.array([0.3, -1.0, 0.15, 0.7])
    env.state = state.copy()
    env.step(1)
    assert Simulator(cart_pole().core).run(state, 1).states[0] == pytest.approx(env.state, abs=1e-12)


def test_rprop_fits_a_map_across_the_seam_of_an_angle():
    states, rng = sa.load("pendulum-mixed").core.states, np.random.default_rng(0)
    before, actions = rng.uniform([-np.pi, -1], [np.pi, 1], (500, 2)), rng.integers(2, size=500)
    change = 0.1 * np.column_stack([before[:, 1], np.sin(before[:, 0]) + actions])
    after = before + change
    after[:, 0] = (after[:, 0] + np.pi) % (2 * np.pi) - np.pi
    model, error = plant.fit(states, np.column_stack([before, after, np.full(500, 7), actions]), 2, 10, 500, rng)
    predicted = (
        np.tanh(plant.features(states, before) @ model.inner + model.biases[actions]) @ model.outer + model.offset
    )
    assert error < 0.05 and predicted[:, :2] == pytest.approx(change, abs=0.02) and np.all(predicted[:, 2] == 7)


def test_a_step_is_gradient_descent_on_the_temporal_difference():
    core, rng = cart_pole().core, np.random.default_rng(0)
    model = plant.PlantModel(np.zeros((4, 1)), np.zeros((2, 1)), np.zeros((1, 5)), np.zeros(5))
    weights, before, now = rng.normal(size=13), rng.normal(size=4), rng.normal(size=4)

    def value(w, state):
        rows = w[:-1].reshape(2, 6)
        return 1 / (1 + np.exp(-(np.tanh(rows[:, :4] @ state / 2 + rows[:, 4]) @ rows[:, 5] + w[-1])))

    gradient = np.array([value(weights + d, before) - value(weights - d, before) for d in 1e-6 * np.eye(13)]) / 2e-6
    step = compile_step(core, Design(model, np.zeros(4), np.full(4, 2.0), 1.0, 2))
    row = step(np.concatenate([weights, before, now, [0.01, 0.9, 0.1], [0, 0]]))
    assert row[:13] == pytest.approx(
        weights + 0.1 * (0.01 + 0.9 * value(weights, now) - value(weights, before)) * gradient
    )
    assert row[-2:] == pytest.approx([value(weights, now)] * 2)


def test_the_controller_reaches_the_goal_from_1000_unseen_starts_as_in_the_paper():
    trials = sa.train_neural("cart-pole", shield=False).controller.evaluate(1_000)
    assert trials.arrived.sum() >= 995 and trials.steps.mean() < 150
    assert evaluate(cart_pole(), 1_000).failed.sum() > 900  # Random pushes.


def test_behind_the_shield_no_trial_of_training_fails():
    assert trained(True).failures == trained(True).violations == 0 and trained(False).failures > 100
    assert trained(True).controller.evaluate(500, shield=shield()).arrived.mean() > 0.98


def test_the_same_agent_learns_the_mountain_car():
    car = sa.load("gym-mountain-car")
    trials = sa.train_neural(car, shield=False, steps=200_000, rounds=5, validation=64).controller.evaluate(100)
    assert trials.arrived.all() and trials.steps.mean() < 200 < evaluate(car, 100).steps.mean()


def test_the_law_given_to_the_prover_is_the_controller_that_was_saved(tmp_path):
    trained(False).controller.save(tmp_path / "controller")
    controller = sa.NeuralController.load(tmp_path / "controller")
    states = np.random.default_rng(0).uniform(-0.3, 0.3, (500, 4))
    actions = controller.act(states)
    assert np.array_equal(actions, trained(False).controller.act(states)) and 0.2 < actions.mean() < 0.8
    expected = Simulator(cart_pole().core).run(states, actions).states
    assert Simulator(controller.to_formulation().core).run(states, 0).states == pytest.approx(expected, abs=1e-12)


def test_alone_the_controller_is_refuted_at_a_state_that_it_does_push_out_of_the_region():
    safe, controller = cart_pole_safe(), trained(False).controller
    verdict = sa.verify(controller.to_formulation(safe))
    state, value = np.array(verdict.state, float), sp.lambdify(safe.states, safe.to_sympy()["lyapunov"])
    assert value(*state) <= 1 < value(*Simulator(safe.core).run(state, controller.act(state)).states[0])


def test_the_controller_in_proofs_fails_alone_and_not_guarded_from_the_state_that_its_file_names():
    guarded = sa.load(Path(__file__).parents[2] / "proofs" / "neural-cart-pole.toml")
    alone = guarded.replace(actions={"controller": {"force": "-10 if net_score0 <= net_score1 else 10"}})
    runs = [sa.simulate(loop, start=[-0.7, -1.7, 0.5, -0.7]) for loop in (alone, guarded)]
    assert [run.outcome for run in runs] == ["unsafe", "finished"] and runs[1].lyapunov.max() <= 1


def test_guarded_it_is_proved():
    assert sa.verify(trained(False).controller.to_formulation(cart_pole_safe(), guard=0.7))


def test_a_shield_for_another_plant_or_safe_set_is_refused():
    for other in (cart_pole().define({"cart": 2}), cart_pole().replace(task={"safe": "abs(x) <= 1"})):
        with pytest.raises(sa.InvalidCertificate):
            sa.train_neural(other, shield=shield())
    with pytest.raises(sa.ModelError, match="Did you mean hidden"):
        sa.train_neural("cart-pole", shield=False, hiden=3)
