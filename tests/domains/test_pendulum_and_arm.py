"""Expected values are from Perkins (2002), or for the arm's costs from an independent replica of it."""

import numpy as np
import pytest

import safeagent as sa
from safeagent.numeric.compile import Compiled
from safeagent.numeric.simulator import HOLDING, Simulator, scatter
from safeagent.numeric.starts import point_starts


@pytest.mark.parametrize(("action", "seconds"), [("full", 24.19), ("half", 37.27)])
def test_the_energy_pumps_take_the_times_of_the_thesis(action, seconds):
    assert sa.simulate(sa.load("pendulum-descending"), action).cost == pytest.approx(seconds, abs=1e-9)


@pytest.mark.parametrize(("length", "seconds"), [(1, 19.39), (2, 45.43), (3, 80.58)])
def test_a_longer_pendulum_takes_the_time_of_the_thesis(length, seconds):
    formulation = sa.load("pendulum-unknown-length", {"length": length})
    assert sa.simulate(formulation, "pump").cost == pytest.approx(seconds, abs=1e-9)


def test_steering_the_energy_keeps_the_noisy_pendulum_up_half_of_the_time():
    steering = sa.load("pendulum-noisy-descending").replace(actions={"zero": {"u": "to_two"}})
    seeds = np.arange(96, dtype=np.uint64)
    costs = Simulator(steering.core).run([[np.pi, 0]] * 96, 1 + HOLDING, seeds=seeds, samples=99_900).costs
    assert costs.mean() == pytest.approx(507, rel=0.02)


def test_the_derived_arm_obeys_the_equations_written_out():
    core, rng = sa.load("arm-free").core, np.random.default_rng(0)
    rates = Compiled(core.dynamics[3:], [*core.symbols, *(u.symbol for u in core.inputs)])
    for state in scatter(core.states, rng, 20):
        (_, q2, q3, w1, w2, w3), torque = state, rng.normal(0, 20, 3)
        c2, s2, c3, s3, c23, s23 = (f(angle) for angle in (q2, q3, q2 + q3) for f in (np.cos, np.sin))
        r2, r3 = 1 + c2, 1 + c2 + c23
        i2, i3 = -2 * r2 * s2 - 2 * r3 * (s2 + s23), -2 * r3 * s23
        mass = [[1 + r2**2 + r3**2, 0, 0], [0, 3 + 2 * c3, 1 + c3], [0, 1 + c3, 1]]
        spin = [(i2 * w2 + i3 * w3) * w1, -i2 * w1**2 / 2 - s3 * (2 * w2 * w3 + w3**2), -i3 * w1**2 / 2 + s3 * w2**2]
        gravity = 9.8 * np.array([0, 2 * c2 + c23, c23])
        assert rates([*state, *torque]) == pytest.approx(np.linalg.solve(mass, torque - spin - gravity))


def test_the_arms_laws_cost_what_the_replica_found():
    core = sa.load("arm-descending").core
    costs = [Simulator(core).run(point_starts(core), action, samples=25_000).costs for action in range(5)]
    assert costs[0] == pytest.approx([766.53, 692.68, 542.65, 470.72, 307.85, 436.64, 307.88, 76.96, 387.68], abs=0.01)
    assert np.mean(costs[1:], axis=1) == pytest.approx([797.8, 383.2, 471.0, 424.0], abs=0.05)


def test_a_folding_law_climbs_unless_it_is_made_to_descend():
    start = [0, 0.5, 0, 0, 0, 0]
    ends = [sa.simulate(sa.load(name), "FL4", start, repeat=1).lyapunov[-1] for name in ("arm-free", "arm-descending")]
    assert ends == pytest.approx([8.394, 0.079], abs=0.001)


def test_the_arms_noise_grows_with_its_speed():
    simulator, seeds = Simulator(sa.load("arm-noisy-free").core), np.arange(4000, dtype=np.uint64)
    ends = simulator.run([[0, 0, 0, 2, 1, 0]] * 4000, 0, seeds=seeds, samples=1).states
    assert ends[:, :3].std(axis=0) == pytest.approx(0.2 * np.sqrt(0.01) * np.abs(ends[0, 3:]), rel=0.05, abs=1e-9)
