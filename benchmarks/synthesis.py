"""Synthesize Lyapunov functions with the default options. Finding each and checking it are timed apart.

    python benchmarks/synthesis.py [FOLDER] [--only NAME ...]

FOLDER holds problems of one claim, `given = ["V >= a", "V <= b"]`, that the rate of V is negative. Those named in
LEVEL_SETS are run with V removed, against the volume of V <= b. Times are CPU seconds on one thread.
"""

import argparse
import math
import tomllib
from pathlib import Path

import numpy as np
import sympy
from clock import timed

import safeagent as sa

ROOT = Path(__file__).parents[1]
CASES, TASKS = ROOT / "tests" / "cases", ROOT / "benchmarks" / "tasks"
LEVEL_SETS = ("cartpole-lqr", "gruene-10d")
SAMPLES = 400_000


def quadratic(formulation, text):
    """The P of a function x' P x."""
    states = sympy.symbols(formulation.states)
    function = formulation.replace(task={"lyapunov": text, "level": 1}).to_sympy()["lyapunov"]
    function = function.subs({old: sympy.Symbol(old.name) for old in function.free_symbols})
    return np.array(sympy.hessian(function, states), float) / 2


def ellipsoid_volume(P, level):
    return (math.pi * level) ** (len(P) / 2) / math.gamma(len(P) / 2 + 1) / math.sqrt(np.linalg.det(P))


def certified_volume(verdict):
    """By asking the shield about random states, which is independent of the verdict's own estimate."""
    low, high = np.array([state.box for state in verdict.formulation.core.states]).T
    states = np.random.default_rng(0).uniform(low, high, (SAMPLES, len(low)))
    return f"volume {np.prod(high - low) * sa.Shield(verdict.certificate).certified(states).mean():.4g}"


def step_bound(verdict):
    return f"step bound {verdict.step_bound}"


def random_drivers(verdict, episodes=10_000, deadline=200):
    """On a copy of Gymnasium's MountainCar-v0."""
    shield, rng = sa.Shield(verdict.certificate, deadline=deadline), np.random.default_rng(0)
    x, v = rng.uniform(-0.6, -0.4, episodes), np.zeros(episodes)
    for step in range(deadline):
        allowed = shield.allowed(np.column_stack([x, v]), step=step)
        push = (allowed * (1 + rng.random(allowed.shape))).argmax(1) - 1
        v = np.clip(v + 0.001 * push - 0.0025 * np.cos(3 * x), -0.07, 0.07)
        x = np.clip(x + v, -1.2, 0.6)
        v = np.where((x <= -1.2) & (v < 0), 0, v)
        x, v = (values[(x < 0.5) | (v < 0)] for values in (x, v))
    return f"{step_bound(verdict)}; {episodes - len(x):,} of {episodes:,} random episodes arrive by step {deadline}"


def without_its_function(path):
    """The task of reaching the inner level set, and the volume of the outer one."""
    formulation, tables = sa.load(path), tomllib.loads(path.read_text(encoding="utf-8"))
    inner, outer = (float(given.split()[-1]) for given in tables["claims"][0]["given"])
    P = quadratic(formulation, "V")
    # The goal is the largest ball in the inner level set, so that nothing of V's shape is left in the question.
    ball = " + ".join(f"{x}**2" for x in formulation.states) + f" <= {inner / np.linalg.eigvalsh(P).max():.3g}"
    task = {"goal": ball, "start": dict.fromkeys(formulation.states, 0)}
    return formulation.replace(claims=None, define={"V": None}, task=task), ellipsoid_volume(P, outer)


def problems(folder):
    """Each problem's name, formulation and measure, and what is known to compare it with."""
    yield "mountain-car", sa.load(CASES / "mountain-car.toml"), random_drivers, ""
    pendulum = sa.load("gym-pendulum")
    upright = {"goal": "abs(theta) <= 0.2 and abs(omega) <= 0.5"}
    yield "swing-up", pendulum.replace(task=upright), step_bound, ""
    hold = {"goal": None, "property": None, "safe": "abs(theta) <= 0.3", "start": {"theta": 0, "omega": 0}}
    yield "hold-upright", pendulum.replace(task=hold), certified_volume, "the true area is 1.97"
    cartpole = sa.load(CASES / "cartpole-v1.toml")
    known = f"its ellipsoid has {ellipsoid_volume(quadratic(cartpole, cartpole.written.lyapunov), 1):.2g}"
    yield "cartpole-v1", cartpole.replace(task={"lyapunov": None, "level": None}), certified_volume, known
    yield "pendulum-descending", sa.load("pendulum-descending"), step_bound, "16 actions suffice"
    oscillator = sa.Formulation(
        state={"x": [-3, 3], "y": [-3, 3]},
        flow={"x": "-y", "y": "x + (x**2 - 1) * y"},
        task={"goal": "x**2 + y**2 <= 0.01", "start": {"x": 0, "y": 0}},
    )
    yield "van-der-pol", oscillator, certified_volume, "the limit cycle holds 13.72"
    for path in (ROOT / "examples" / "thermostat.toml", TASKS / "robot.toml"):
        yield path.stem, sa.load(path), step_bound, ""
    yield "quadrotor", sa.load(TASKS / "quadrotor.toml"), certified_volume, ""
    for name in LEVEL_SETS if folder else ():
        formulation, volume = without_its_function(folder / f"{name}.toml")
        yield name, formulation, certified_volume, f"its level set has {volume:.4g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    print("| problem | method | result | to compare | find, s | check, s | certificate, kB |")
    print("|---" * 7 + "|")
    for name, formulation, measure, known in problems(options.folder):
        if options.only and name not in options.only:
            continue
        verdict, seconds = timed(sa.synthesize, formulation, jobs=1, check=False)
        if not verdict:
            print(f"| {name} | | {verdict.status}: {verdict.reason} | {known} | {seconds:.1f} | | |", flush=True)
            continue
        checking = timed(sa.check_certificate, verdict.certificate, formulation, jobs=1)[1]
        figures = f"{seconds:.1f} | {checking:.1f} | {len(verdict.certificate.to_bytes()) / 1000:.0f}"
        print(f"| {name} | {verdict.method} | {measure(verdict)} | {known} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
