"""How often default settings catch a planted fault, against Hypothesis's own floats; and the plugin's start-up time.

python benchmarks/testing.py [SEEDS]
"""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

import safeagent as sa
import safeagent.gym
from safeagent import testing

TESTS = Path(__file__).parents[1] / "tests"
MODEL = sa.load(TESTS / "cases/pendulum-mea.toml")
Forgetful = runpy.run_path(str(TESTS / "planted.py"))["Forgetful"]
W = 0.2222
BANDS = [(math.asin(W) - math.pi, 1), (-math.asin(W), 1), (math.pi - math.asin(W), -1), (math.asin(W), -1)]
UNSHRUNK = {"database": None, "deadline": None, "phases": [Phase.generate]}
STARTUP = (
    "import pytest, time; t = time.process_time(); import safeagent.pytest_plugin; print(time.process_time() - t, t)"
)


def catches(test):
    try:
        test()
    except AssertionError:
        return True
    return False


def visits_band(strategy, number):
    centre, sign = BANDS[number % 4]

    @seed(number)
    @settings(**UNSHRUNK)
    @given(strategy)
    def test(state):
        assert not (0 < sign * state[1] <= 0.1 and abs(state[0] - centre) <= (math.asin(W) - math.asin(W / 2)) / 2)

    return catches(test)


def finds_lapse(shield, number):
    def planted():
        return Forgetful(gymnasium.make("CartPole-v1", disable_env_checker=True), shield, 100)

    machine = seed(number)(testing.shield_machine(planted, shield))
    return catches(lambda: run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, **UNSHRUNK)))


def main(seeds=200):
    strategies = {
        "st.floats over the ranges": st.tuples(st.floats(-math.pi, math.pi), st.floats(-2.5, 2.5)),
        "states(model)": testing.states(MODEL),
        'states(model, action="full")': testing.states(MODEL, action="full"),
    }
    counts = {name: sum(visits_band(each, k) for k in range(seeds)) for name, each in strategies.items()}
    plain = max(next(iter(counts.values())), 1)
    for name, count in counts.items():
        print(f"one stall band, {name}: caught in {count} of {seeds} runs, {count / plain:.1f} times as often")
    shield = safeagent.gym.make("CartPole-v1", {"recovery": None}).shield
    print(f"every hundredth step: caught in {sum(finds_lapse(shield, k) for k in range(seeds))} of {seeds} runs")
    times = [subprocess.check_output([sys.executable, "-c", STARTUP]).split() for _ in range(9)]
    plugin, pytest = np.median(np.array(times, float), axis=0)
    print(f"importing the plugin: {1000 * plugin:.1f} ms, {plugin / pytest:.1%} of importing pytest")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
