"""What a shielded step costs: through Python, each wrapper and C, at the usual size and at ten times that.

    python benchmarks/shield.py [wrappers] [sizes]

Times are CPU time, the best of several rounds, with the loop's own cost taken off.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space

import safeagent.gym
from safeagent.gym import ShieldWrapper, VectorShieldWrapper
from safeagent.numeric.simulator import Simulator
from safeagent.shield.continuous import with_held_inputs
from safeagent.shield.export import export_c

CALLS, BATCH, STEPS, ROUNDS = 5_000, 10_000, 400, 40
PLAIN = {"recovery": None}
TROLLEY = safeagent.Formulation(
    state={"x": [-2, 2], "v": [-1, 1]},
    input={"u": [-1000, 1000]},
    step={"x": "x + v / 5", "v": "0.9 * v + (u - sin(x)) / 10"},
    task={"start": {"x": 0, "v": 0}, "safe": "x**2 + v**2 <= 1"},
    actions={f"push {k}": {"u": k / 4} for k in range(-2, 4)},
)
C_LOOP = """
#include "shield.h"
int run(const double *states, int steps, int action)
{
    shield_episode episode;
    double inputs[SHIELD_INPUTS];
    shield_start(&episode, states);
    for (int k = 1; k <= steps; ++k) {
        shield_filter(&episode, action, inputs);
        shield_observe(&episode, states + k * SHIELD_STATES, 1);
    }
    return shield_violated(&episode);
}
"""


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


def per_step(*runs):
    """For each environment and its actions, the time of one step, less that of the reset."""

    def episode(env, actions):
        env.reset(seed=0)
        for action in actions:
            env.step(action)

    jobs = [(episode, [(env, taken)] * 2) for env, actions in runs for taken in (actions, [])]
    return -np.diff(np.reshape([*microseconds(dict(enumerate(jobs))).values()], (-1, 2)))[:, 0] / STEPS


def played(env, propose):
    """The proposals of an episode, and the actions that were executed."""
    (observation, _), proposed, executed = env.reset(seed=0), [], []
    for step in range(STEPS):
        proposed.append(propose(observation, step))
        observation, *_, info = env.step(proposed[-1])
        executed.append(info["executed_action"])
    return proposed, executed


def compare(label, bare, env, executed, proposed=None):
    without, shielded = per_step((bare, executed), (env, proposed or executed))
    replaced = env.record.interventions / env.record.steps
    print(f"{label:58}{replaced:9.0%}{without:9.1f}{shielded:9.1f}{shielded / without - 1:7.0%}")


def wrappers():
    """On the cart, one proposal in four is random, and the others keep the pole up."""
    rng, cart, make, make_vec = np.random.default_rng(0), "CartPole-v1", safeagent.gym.make, safeagent.gym.make_vec

    def balancing(seen, step):
        return (rng.normal(size=seen.shape[:-1]) > 0 if step % 4 == 0 else seen @ [0.2, 0.5, 5, 1] > 0).astype(int)

    print(f"{'a step of':58} replaced bare, µs shielded   more")
    proposed, executed = played(make(cart, PLAIN), balancing)
    compare(cart, gymnasium.make(cart), make(cart), executed)
    readers = {"slices it": lambda seen: seen[:4], "lists it": lambda seen: [seen[0], seen[1], seen[2], seen[3]]}
    for label, reader in readers.items():
        env = ShieldWrapper(gymnasium.make(cart), make(cart).shield, reader)
        compare(f"  with a state= that {label}", gymnasium.make(cart), env, executed)
    compare("  without recovery", gymnasium.make(cart), make(cart, PLAIN), executed, proposed)
    for count, mode in [(8, "sync"), (8, None), (80, None), (800, None)]:
        vector = partial(make_vec, cart, count, vectorization_mode=mode)
        bare, (proposed, executed) = vector().env, played(vector(PLAIN), balancing)
        compare(f"  {count} of them, {'one by one' if mode else 'in arrays'}", bare, vector(), executed)
        compare("    without recovery", bare, vector(PLAIN), executed, proposed)
    for name in ("MountainCarContinuous-v0", "Pendulum-v1"):
        _, executed = played(make(name, PLAIN), lambda *_: rng.uniform(-1, 1, 1).astype(np.float32))
        compare(f"{name}, with inputs", gymnasium.make(name), make(name), executed)
        compare("  without recovery", gymnasium.make(name), make(name, PLAIN), executed)


def chain(states, actions, kind):
    """Each state decays and is driven by the next, and the last by the input. The unit ball is to be kept."""
    names, own = [f"x{k}" for k in range(states)], -1 if kind == "flow" else 0.5
    return safeagent.Formulation(
        state={x: [-2, 2] for x in names},
        input={"u": [-1000, 1000]},
        task={"lyapunov": " + ".join(f"{x}**2" for x in names), "level": 1, "start": dict.fromkeys(names, 0)},
        actions={f"gain {k}": {"u": f"-{k / actions:.3f} * {names[-1]}"} for k in range(actions)},
        timing={"period": 0.01} if kind == "flow" else {},
        **{kind: {x: f"{own} * {x} + {y} / 10" for x, y in zip(names, [*names[1:], "u"], strict=True)}},
    )


class Tape(gymnasium.Env):
    """It shows recorded states, so a step costs next to nothing."""

    def __init__(self, states, actions):
        self.states, self.ended = states, False
        self.observation_space, self.action_space = Box(-np.inf, np.inf, states.shape[1:], float), Discrete(actions)

    def reset(self, *, seed=None, options=None):
        self.next = iter(self.states).__next__
        return self.next(), {}

    def step(self, action):
        return self.next(), 0.0, self.ended, self.ended, {}


class Tapes(gymnasium.vector.VectorEnv):
    reset, step, metadata = Tape.reset, Tape.step, {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, tape, count):
        self.states, self.ended, self.num_envs = tape.states[:, None].repeat(count, 1), np.zeros(count, bool), count
        self.single_observation_space, self.single_action_space = tape.observation_space, tape.action_space
        self.action_space = batch_space(tape.action_space, count)


def in_c(shield, states, action):
    """The time of `filter` and `observe` in the exported C, at -O2."""
    with tempfile.TemporaryDirectory() as folder:
        export_c(shield, folder)
        command = ["cc", "-O2", "-shared", "-fPIC", "shield.c", "-x", "c", "-", "-lm", "-o", "shield.so"]
        subprocess.run(command, input=C_LOOP, text=True, cwd=folder, check=True)
        run = partial(ctypes.CDLL(f"{folder}/shield.so").run, states.ctypes, STEPS, action)
    assert not run()
    return microseconds({"C": (run, [()] * 10)})["C"] / STEPS


def whole_steps(shield, first, plant):
    """The time of a step that passes: in an episode, a wrapper, a vector's wrapper for each of 8 and 80, and C."""
    episode, states, action = shield.start(first), [first], int(shield.allowed(first).argmax())
    for _ in range(STEPS):
        episode.filter(action)
        states.append(plant(states[-1], episode.inputs))
        episode.observe(states[-1])

    def loop():
        episode = shield.start(first)
        for state in states[1:]:
            episode.filter(action)
            episode.observe(state)

    tape, times = Tape(np.array(states), len(shield.actions)), [microseconds({0: (loop, [()])})[0] / STEPS]
    for count in (1, 8, 80):
        bare, wrap = (tape, ShieldWrapper) if count == 1 else (Tapes(tape, count), VectorShieldWrapper)
        actions = [action if count == 1 else np.full(count, action)] * STEPS
        times.append(np.diff(per_step((bare, actions), (wrap(bare, shield), actions)))[0] / count)
    return [*times, in_c(shield, tape.states, action)]


def chains():
    for states, actions, kind in [(3, 6, "step"), (3, 60, "step"), (30, 6, "step"), (3, 6, "flow"), (30, 6, "flow")]:
        yield safeagent.verify(chain(states, actions, kind)).certificate
    for refine in (0, 3):
        yield safeagent.synthesize(TROLLEY, method="table", refine=refine).certificate


def sizes():
    columns = "build, s", "allowed", "batch", "inputs", "replaced", "episode", "wrapper", "of 8", "of 80", "C"
    print(f"\n{'states':>6}{'actions':>8}{'cells':>8} {'model':8}" + "".join(f"{name:>9}" for name in columns))
    for certificate in chains():
        core, start = certificate.formulation.core, time.process_time()
        shield, first = safeagent.Shield(certificate), np.full(len(core.states), 0.01)
        shield.start(first)
        build, simulator = time.process_time() - start, Simulator(with_held_inputs(core))

        def plant(state, inputs, simulator=simulator):
            return simulator.run(np.append(state, inputs), 0).states[0, :-1]

        passing, observing, few = replays(shield, first, plant, lambda x: np.array([0.1]), 100)
        hostile, _, most = replays(shield, first, plant, lambda x: np.array([-1000.0]), 100)
        assert few < 0.05 < 0.95 < most, (few, most)
        masks = (shield.allowed, [(first,)] * 1000), (shield.allowed, [(np.tile(first, (BATCH, 1)),)])
        one, many, seen, passed, replaced = microseconds(
            dict(enumerate([*masks, observing, passing, hostile]))
        ).values()
        times = build, one, many / BATCH, (passed - seen) / 100, (replaced - seen) / 100
        size = f"{len(first):6}{len(core.actions):8}{(shield.cells[0].axes < 0).sum():8} {core.time:8}"
        print(size + "".join(f"{time:9.3g}" for time in [*times, *whole_steps(shield, first, plant)]), flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["wrappers", "sizes"]:
        {"wrappers": wrappers, "sizes": sizes}[part]()
