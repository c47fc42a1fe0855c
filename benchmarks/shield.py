"""The shield's speed, beside a quadratic program solved by DAQP and the safety filter of cbfpy.

    pip install daqp cbfpy && pip install --no-deps elastiqp
    python benchmarks/shield.py

All hold Pendulum-v1 within 0.3 rad of upright, on one core. Times are CPU time, the
best of several rounds, with the loop's own cost taken off. The peers get their quickest setting: cbfpy has its faster
solver, and DAQP is handed its matrices ready made. Single calls take and give numpy arrays, as a control loop would.
"""

import os
import time

os.environ |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "OPENBLAS_NUM_THREADS": "1", "JAX_ENABLE_X64": "1"}
os.environ["JAX_PLATFORMS"] = "cpu"

import daqp
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from cbfpy import CBF, CBFConfig

import safeagent.gym

CALLS, BATCH, ROUNDS = 5_000, 10_000, 15


def microseconds(function, arguments):
    def best(call):
        times = []
        for _ in range(ROUNDS):
            start = time.process_time()
            for one in arguments:
                call(*one)
            times.append(time.process_time() - start)
        return min(times)

    return 1e6 * (best(function) - best(lambda *one: None)) / len(arguments)


def filter_times(shield, propose):
    """Replays one long episode in the goal. The time of `filter`, that of `observe`, and the share replaced."""
    episode, steps, (theta, omega), replaced = shield.start([0, 0]), [], (0, 0), 0
    for _ in range(CALLS):
        (u,) = episode.filter(proposal := np.array([propose(theta, omega)]))
        omega += 0.75 * np.sin(theta) + 0.15 * u
        theta += 0.05 * omega
        episode.observe(state := np.array([theta, omega]))
        steps.append((proposal, state))
        replaced += episode.intervened

    def replay(filtering):
        episode = shield.start([0, 0])
        for proposal, state in steps:
            if filtering:
                episode.filter(proposal)
            episode.observe(state)

    both, observing = (microseconds(replay, [(filtering,)]) / CALLS for filtering in (True, False))
    return both - observing, observing, replaced / CALLS


class Upright(CBFConfig):
    def __init__(self):
        super().__init__(n=2, m=1, u_min=[-2.0], u_max=[2.0], backend="elastiqp")

    def f(self, z):
        return jnp.array([z[1], 15 * jnp.sin(z[0])])

    def g(self, z):
        return jnp.array([[0.0], [3.0]])

    def h_2(self, z):
        return jnp.array([0.3 - z[0], 0.3 + z[0]])


def program(state, proposal):
    """The least change of the proposal under which θ² + θω + ω² falls, with a slack so that it is feasible."""
    theta, omega = state
    slope = theta + 2 * omega
    drift = (2 * theta + omega) * omega + slope * 15 * np.sin(theta) + theta**2 + theta * omega + omega**2
    bounds = np.array([2.0, 1e30, -drift]), np.array([-2.0, 0.0, -1e30])
    return np.diag([1.0, 100.0]), np.array([-proposal[0], 0.0]), np.array([[3 * slope, -1.0]]), *bounds


def step_time(env):
    """An episode's steps, all with the pole up. One action in four is random."""
    times = []
    for seed in range(40):
        (observation, _), rng, actions = env.reset(seed=seed % 4), np.random.default_rng(seed % 4), []
        for _ in range(400):
            balancing = int(observation @ [0.2, 0.5, 5, 1] > 0)
            actions.append(int(rng.integers(2)) if len(actions) % 4 == 0 else balancing)
            observation = env.step(actions[-1])[0]
        env.reset(seed=seed % 4)
        start = time.process_time()
        for action in actions:
            env.step(action)
        times.append((time.process_time() - start) / len(actions))
    return 1e6 * np.reshape(times, (-1, 4)).min(axis=0).mean()


def main():
    shield, rng = safeagent.gym.make("Pendulum-v1").shield, np.random.default_rng(0)
    states = rng.uniform([-0.3, -2], [0.3, 2], (10 * BATCH, 2))
    states = states[[shield.start(state).status.name == "HOLDING" for state in states]][:BATCH]
    everywhere = rng.uniform([-np.pi, -8], [np.pi, 8], (BATCH, 2))
    everywhere = everywhere[shield.certified(everywhere)]
    proposals = rng.uniform(-2, 2, (BATCH, 1))
    pairs = list(zip(states[:CALLS], proposals[:CALLS], strict=True))
    trained, observing, few = filter_times(shield, lambda theta, omega: -10 * theta - 2 * omega + rng.uniform(-1, 1))
    hostile, _, most = filter_times(shield, lambda theta, omega: 2.0)

    cbf = CBF.from_config(Upright())
    batched = jax.jit(jax.vmap(cbf.safety_filter))
    on_device = [tuple(map(jnp.asarray, pair)) for pair in pairs[:1000]]
    resident = microseconds(lambda x, u: cbf.safety_filter(x, u).block_until_ready(), on_device)
    barrier = microseconds(lambda x, u: np.asarray(cbf.safety_filter(x, u)), pairs[:1000])
    whole = [(jnp.asarray(states), jnp.asarray(proposals))]
    barriers = microseconds(lambda x, u: batched(x, u).block_until_ready(), whole) / BATCH
    quadratic = microseconds(daqp.solve, [program(*pair) for pair in pairs])
    mask = microseconds(shield.allowed, [(state,) for state in states[:CALLS]])
    rows = [
        ("allowed(state)", mask, "DAQP", quadratic),
        ("allowed(state)", mask, "cbfpy", barrier),
        ("allowed(states), per state", microseconds(shield.allowed, [(states,)] * 10) / BATCH, "cbfpy", barriers),
        (
            "  from all of the table",
            microseconds(shield.allowed, [(everywhere,)] * 10) / len(everywhere),
            "cbfpy",
            barriers,
        ),
        (f"filter, {few:.0%} replaced", trained, "cbfpy", barrier),
        (f"filter, {most:.0%} replaced", hostile, "cbfpy", barrier),
    ]
    for job, ours, peer, theirs in rows:
        print(f"{job:28}{ours:8.3f} µs   {peer:6}{theirs:8.3f} µs   {theirs / ours:6.1f} times as fast")
    print(f"observe, which runs the monitor, takes {observing:.2f} µs.")
    print(f"cbfpy takes {resident:.1f} µs when its arguments and its result stay JAX arrays.")
    bare, shielded = step_time(gymnasium.make("CartPole-v1")), step_time(safeagent.gym.make("CartPole-v1"))
    print(f"{'CartPole-v1 step':28}{shielded:8.3f} µs   {'bare':6}{bare:8.3f} µs   {shielded / bare - 1:6.0%} more")


if __name__ == "__main__":
    main()
