"""Synthesize Lyapunov functions as formulas. Finding each and checking it are timed apart.

    python benchmarks/synthesis.py [FOLDER] [--only NAME ...] [--refine S]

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


def without_its_function(path):
    """The task of reaching the inner level set, and the volume of the outer one."""
    formulation, tables = sa.load(path), tomllib.loads(path.read_text(encoding="utf-8"))
    inner, outer = (float(given.split()[-1]) for given in tables["claims"][0]["given"])
    P = quadratic(formulation, "V")
    # The goal is the largest ball in the inner level set, so that nothing of V's shape is left in the question.
    ball = " + ".join(f"{x}**2" for x in formulation.states) + f" <= {inner / np.linalg.eigvalsh(P).max():.3g}"
    task = {"goal": ball, "start": dict.fromkeys(formulation.states, 0)}
    return formulation.replace(claims=None, define={"V": None}, task=task), ellipsoid_volume(P, outer)


def beside(known):
    """A measure of a verdict's volume, with what it is to be compared with."""
    return lambda verdict: f"{certified_volume(verdict)}; {known}"


def problems(folder):
    """Each problem's name, formulation and measure."""
    cartpole = sa.load(CASES / "cartpole-v1.toml")
    known = f"its ellipsoid has {ellipsoid_volume(quadratic(cartpole, cartpole.written.lyapunov), 1):.2g}"
    yield "cartpole-v1", cartpole.replace(task={"lyapunov": None, "level": None}), beside(known)
    oscillator = sa.Formulation(
        state={"x": [-3, 3], "y": [-3, 3]},
        flow={"x": "-y", "y": "x + (x**2 - 1) * y"},
        task={"goal": "x**2 + y**2 <= 0.01", "start": {"x": 0, "y": 0}},
    )
    yield "van-der-pol", oscillator, beside("the limit cycle holds 13.72")
    yield "quadrotor", sa.load(TASKS / "quadrotor.toml"), certified_volume
    for name in LEVEL_SETS if folder else ():
        formulation, volume = without_its_function(folder / f"{name}.toml")
        yield name, formulation, beside(f"its level set has {volume:.4g}")


def command_line(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--refine", type=float)
    return parser


def print_table(problems, options):
    print("| problem | result | find, s | check, s | certificate, kB |")
    print("|---" * 5 + "|")
    for name, formulation, measure in problems(options.folder):
        if options.only and name not in options.only:
            continue
        verdict, seconds = timed(sa.synthesize, formulation, jobs=1, check=False, refine=options.refine)
        if not verdict:
            print(f"| {name} | {verdict.status}: {verdict.reason} | {seconds:.1f} | | |", flush=True)
            continue
        checking = timed(sa.check_certificate, verdict.certificate, formulation, jobs=1)[1]
        figures = f"{seconds:.2f} | {checking:.2f} | {len(verdict.certificate.to_bytes()) / 1000:.0f}"
        print(f"| {name} | {measure(verdict)} | {figures} |", flush=True)


if __name__ == "__main__":
    print_table(problems, command_line(__doc__).parse_args())
