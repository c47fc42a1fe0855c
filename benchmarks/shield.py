"""The shield's speed, beside a quadratic program solved by DAQP and the safety filter of cbfpy.

    pip install daqp cbfpy && pip install --no-deps elastiqp
    python benchmarks/shield.py

All hold Pendulum-v1 within 0.3 rad of upright, on one core, and ours has no recovery. Times are CPU time, the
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
from safeagent.numeric.simulator import Simulator
from safeagent.shield.continuous import with_held_inputs

CALLS, BATCH, STEPS, ROUNDS = 5_000, 10_000, 400, 40
PLAIN = {"recovery": None}


def microseconds(jobs):
    """For each name, the time of one call of its function. The jobs take turns, so that noise hits them alike."""

    def once(function, arguments):
        start = time.process_time()
        for one in arguments:
            function(*one)
        return (time.process_time() - start) / len(arguments)

    rounds = [
        [(once(function, arguments), once(lambda *one: None, arguments)) for function, arguments in jobs.values()]
        for _ in range(ROUNDS)
    ]
    return {name: 1e6 * (whole - loop) for name, (whole, loop) in zip(jobs, np.min(rounds, axis=0), strict=True)}


def replays(shield, state, plant, propose, count=CALLS):
    """Jobs that replay one episode, with and without `filter`, and the share of its proposals that are replaced."""
    first, episode, steps, replaced = state, shield.start(state), [], 0
    for _ in range(count):
        episode.filter(proposal := propose(state))
        episode.observe(state := plant(state, episode.inputs))
        steps.append((proposal, state))
        replaced += episode.intervened

    def replay(filtering):
        episode = shield.start(first)
        for proposal, state in steps:
            if filtering:
                episode.filter(proposal)
            episode.observe(state)

    return (replay, [(True,)]), (replay, [(False,)]), replaced / count


def pendulum(state, inputs):
    omega = state[1] + 0.75 * np.sin(state[0]) + 0.15 * inputs[0]
    return np.array([state[0] + 0.05 * omega, omega])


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


def stepping(env, actions):
    """A job that resets an environment and takes these actions."""

    def episode():
        env.reset(seed=0)
        for action in actions:
            env.step(action)

    return episode, [()] * 4


def wrapper():
    """One action in four is random, and the others keep the pole up."""
    plain, rng, proposed, executed = safeagent.gym.make("CartPole-v1", PLAIN), np.random.default_rng(0), [], []
    observation, _ = plain.reset(seed=0)
    for step in range(STEPS):
        proposed.append(int(rng.integers(2)) if step % 4 == 0 else int(observation @ [0.2, 0.5, 5, 1] > 0))
        observation, *_, info = plain.step(proposed[-1])
        executed.append(info["executed_action"])
    stock = safeagent.gym.make("CartPole-v1")

    def reading(state):
        return safeagent.gym.ShieldWrapper(gymnasium.make("CartPole-v1"), stock.shield, state), executed

    cases = {
        "the certificate allows each": (stock, executed),
        "the same, and state= slices the observation": reading(lambda seen: seen[:4]),
        "the same, and state= lists its entries": reading(lambda seen: [seen[0], seen[1], seen[2], seen[3]]),
        f"no recovery, {plain.record.interventions / STEPS:.0%} replaced": (plain, proposed),
    }
    for label, (env, actions) in cases.items():
        bare = gymnasium.make("CartPole-v1")
        runs = [stepping(bare, executed), stepping(bare, []), stepping(env, actions), stepping(env, [])]
        without, shielded = -np.diff(np.reshape([*microseconds(dict(enumerate(runs))).values()], (2, 2)))[:, 0] / STEPS
        print(f"CartPole-v1 step, {label}: {shielded:.2f} µs, bare {without:.2f} µs, {shielded / without - 1:.0%} more")


def against_peers():
    shield, rng = safeagent.gym.make("Pendulum-v1", PLAIN).shield, np.random.default_rng(0)
    states = rng.uniform([-0.3, -2], [0.3, 2], (10 * BATCH, 2))
    states = states[[shield.start(state).status.name == "HOLDING" for state in states]][:BATCH]
    everywhere = rng.uniform([-np.pi, -8], [np.pi, 8], (2 * BATCH, 2))
    everywhere = everywhere[shield.certified(everywhere)][:BATCH]
    proposals = rng.uniform(-2, 2, (BATCH, 1))
    pairs = list(zip(states[:CALLS], proposals[:CALLS], strict=True))
    trained, observing, few = replays(shield, np.zeros(2), pendulum, lambda x: x @ [-10, -2] + rng.uniform(-1, 1, 1))
    hostile, watching, most = replays(shield, np.zeros(2), pendulum, lambda x: np.array([2.0]))
    cbf = CBF.from_config(Upright())
    batched, on_device = jax.jit(jax.vmap(cbf.safety_filter)), [tuple(map(jnp.asarray, pair)) for pair in pairs[:1000]]
    took = microseconds(
        {
            "allowed": (shield.allowed, [(state,) for state in states[:CALLS]]),
            "DAQP": (daqp.solve, [program(*pair) for pair in pairs]),
            "cbfpy": (lambda x, u: np.asarray(cbf.safety_filter(x, u)), pairs[:1000]),
            "resident": (lambda x, u: cbf.safety_filter(x, u).block_until_ready(), on_device),
            "batch": (shield.allowed, [(states,)] * 10),
            "everywhere": (shield.allowed, [(everywhere,)] * 10),
            "barriers": (lambda x, u: batched(x, u).block_until_ready(), [(jnp.array(states), jnp.array(proposals))]),
            "trained": trained,
            "observing": observing,
            "hostile": hostile,
            "watching": watching,
        }
    )
    rows = [
        ("allowed(state)", took["allowed"], "DAQP", took["DAQP"]),
        ("allowed(state)", took["allowed"], "cbfpy", took["cbfpy"]),
        ("allowed(states), per state", took["batch"] / BATCH, "cbfpy", took["barriers"] / BATCH),
        ("  from all of the table", took["everywhere"] / BATCH, "cbfpy", took["barriers"] / BATCH),
        (f"filter, {few:.0%} replaced", (took["trained"] - took["observing"]) / CALLS, "cbfpy", took["cbfpy"]),
        (f"filter, {most:.0%} replaced", (took["hostile"] - took["watching"]) / CALLS, "cbfpy", took["cbfpy"]),
    ]
    for job, ours, peer, theirs in rows:
        print(f"{job:28}{ours:8.3f} µs   {peer:6}{theirs:8.3f} µs   {theirs / ours:6.1f} times as fast")
    print(f"observe, which runs the monitor, takes {took['observing'] / CALLS:.2f} µs.")
    print(f"cbfpy takes {took['resident']:.1f} µs when its arguments and its result stay JAX arrays.")


def chain(states, actions, kind):
    """Each state decays and is driven by the next, and the last by the input. The unit ball is to be kept."""
    names, own = [f"x{k}" for k in range(states)], -1 if kind == "flow" else 0.5
    return safeagent.Formulation(
        state={x: [-2, 2] for x in names},
        input={"u": [-1000, 1000]},
        task={"lyapunov": " + ".join(f"{x}**2" for x in names), "level": 1, "start": dict.fromkeys(names, 0)},
        actions={f"gain {k}": {"u": f"-{k / actions:.3f} * {names[-1]}"} for k in range(actions)},
        **{kind: {x: f"{own} * {x} + {y} / 10" for x, y in zip(names, [*names[1:], "u"], strict=True)}},
    )


def by_size():
    print("\nstates actions model   build, s   µs: allowed  in a batch  observe  inputs that pass  that are replaced")
    for states, actions, kind in [(3, 6, "step"), (3, 60, "step"), (30, 6, "step"), (3, 6, "flow"), (30, 6, "flow")]:
        formulation, first = chain(states, actions, kind), np.full(states, 0.01)
        certificate, simulator = (
            safeagent.verify(formulation).certificate,
            Simulator(with_held_inputs(formulation.core)),
        )
        start = time.process_time()
        shield = safeagent.Shield(certificate)
        shield.start(first)
        build = time.process_time() - start

        def plant(state, inputs, simulator=simulator):
            return simulator.run(np.append(state, inputs), 0).states[0, :-1]

        passing, observing, few = replays(shield, first, plant, lambda x: np.array([0.1]), 100)
        hostile, _, most = replays(shield, first, plant, lambda x: np.array([-1000.0]), 100)
        assert few < 0.05 < 0.95 < most, (few, most)
        masks = (shield.allowed, [(first,)] * 1000), (shield.allowed, [(np.tile(first, (BATCH, 1)),)])
        one, many, seen, passed, replaced = microseconds(
            dict(enumerate([*masks, observing, passing, hostile]))
        ).values()
        times = one, many / BATCH, seen / 100, (passed - seen) / 100, (replaced - seen) / 100
        print(f"{states:6}{actions:8} {kind:6}{build:9.2f}" + "".join(f"{time:14.3g}" for time in times))


if __name__ == "__main__":
    wrapper()
    against_peers()
    by_size()
