"""The shield's speed, beside a quadratic program solved by DAQP and the safety filter of cbfpy.

    pip install daqp cbfpy && pip install --no-deps elastiqp
    python benchmarks/shield_peers.py

All hold Pendulum-v1 within 0.3 rad of upright, on one core, and ours has no recovery. Times are taken as in shield.py.
The peers get their quickest setting: cbfpy has its faster solver, and DAQP is handed its matrices ready made. Single
calls take and give numpy arrays, as a control loop would.
"""

import os

os.environ |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "OPENBLAS_NUM_THREADS": "1", "JAX_ENABLE_X64": "1"}
os.environ["JAX_PLATFORMS"] = "cpu"

import daqp
import jax
import jax.numpy as jnp
import numpy as np
from cbfpy import CBF, CBFConfig
from shield import BATCH, CALLS, PLAIN, microseconds, replays

import safeagent.gym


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


if __name__ == "__main__":
    against_peers()
