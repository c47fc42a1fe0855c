"""How much the shields of the stock environments allow, with and without recovery, and what a step then costs.

    pip install ".[mujoco]"
    python benchmarks/stock.py [NAME ...]

States are drawn evenly from the ranges of each formulation, or from the box given here. Times are CPU time.
"""

import argparse
import time

import gymnasium
import numpy as np

import safeagent.gym
from safeagent.gym.stock import STOCK

# Their ranges are far wider than what any controller recovers from. These are the largest sizes of the states.
BOXES = {"InvertedPendulum-v5": [0.99, 0.2, 1.5, 2], "InvertedDoublePendulum-v5": [0.98, 0.3, 0.3, 1, 1, 1]}
TRACKS = {"CartPole-v1": 2.4, "InvertedPendulum-v5": 1, "InvertedDoublePendulum-v5": 1}


def share(shield, states):
    return "no shield" if shield is None else f"{shield.certified(states).mean():.1%}"


def random_steps(env, steps):
    """The share of a random agent's proposals that are changed, and the microseconds of a step."""
    env.reset(seed=0)
    env.action_space.seed(0)
    actions, changed, began = [env.action_space.sample() for _ in range(steps)], 0, time.process_time()
    for action in actions:
        *_, terminated, truncated, info = env.step(action)
        changed += info.get("intervened", False)
        if terminated or truncated:
            env.reset()
    return changed / steps, 1e6 * (time.process_time() - began) / steps


def measure(name, count, steps):
    env = safeagent.gym.make(name)
    shield, size = env.shield, len(env.shield.states)
    low, high = np.array([x.box for x in shield.formulation.core.states[:size]]).T
    low, high = (np.negative(BOXES[name]), BOXES[name]) if name in BOXES else (low, high)
    states = np.random.default_rng(0).uniform(low, high, (count, size))
    print(f"{name}, recovery={shield.recovery}")
    print(f"  of the states: {share(shield, states)} are recoverable, {share(shield.plain, states)} certified")
    if name in TRACKS:
        at_rest = np.linspace(-TRACKS[name], TRACKS[name], 201)[:, None] * np.eye(size)[0]
        print(f"  of the track, at rest: {share(shield, at_rest)} and {share(shield.plain, at_rest)}")
    envs = {"shielded": env, "bare": gymnasium.make(name)}
    if shield.plain is not None:
        envs["without recovery"] = safeagent.gym.make(name, {"recovery": None})
    for label, each in envs.items():
        print("  a random agent, {}: {:.1%} changed, {:.3g} µs a step".format(label, *random_steps(each, steps)))


def parking():
    """A PD law that aims to park the cart of CartPole-v1 at 1 m."""
    for settings in (None, {"recovery": None}):
        env = safeagent.gym.make("CartPole-v1", settings)
        for seed in range(4):
            observation, _ = env.reset(seed=seed)
            for _ in range(500):
                observation, *_ = env.step(int((observation - [1, 0, 0, 0]) @ [0.1, 0.25, 3, 0.6] > 0))
        changed = env.record.interventions / env.record.steps
        print(f"CartPole-v1, recovery={env.shield.recovery}: parks at {observation[0]:.2f} m, {changed:.1%} changed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(STOCK))
    parser.add_argument("--states", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    for name in options.names:
        measure(name, options.states, options.steps)
    parking()
