"""The share of a region of attraction that a trained network certifies, against the best polynomial.

    python benchmarks/learned.py [--only NAME ...] [--refine S]

The true region is the states in range whose paths reach the goal without leaving the ranges. It is estimated here by
Runge and Kutta's method on random states, apart from safeagent's simulator, and the shield is asked about the same
states. Each polynomial degree may take S seconds' worth of work to grow.
Times are CPU seconds on one thread, with the check.
"""

import argparse

import numpy as np
import sympy
from clock import timed

import safeagent as sa

SAMPLES, STEP, HORIZON = 20_000, 0.04, 80
DEGREES = {2: (8, 12), 3: (6, 8), 4: (4, 6)}  # By the number of states. Each run tries the lower ones too.


def attraction(state, flow, centre, radius=0.1):
    goal = " + ".join(f"({x} - {c})**2" for x, c in zip(state, centre, strict=True)) + f" <= {radius}**2"
    task = {"goal": goal, "start": dict(zip(state, centre, strict=True))}
    return sa.Formulation(state=state, flow=dict(zip(state, flow, strict=True)), task=task)


SYSTEMS = {
    # Duffing's oscillator with two wells, whose regions wind around each other.
    "duffing": attraction({"x": [-2.5, 2.5], "v": [-2.5, 2.5]}, ["v", "x - x**3 - 0.5*v"], [1, 0]),
    # The swing equation of two machines.
    "two-machines": attraction(
        {"delta": [-8, 3], "omega": [-4, 8]}, ["omega", "-0.5*omega - sin(delta + pi/3) + sin(pi/3)"], [0, 0]
    ),
    # Van der Pol's oscillator with mu = 3, in reversed time.
    "van-der-pol": attraction({"x": [-3, 3], "y": [-6, 6]}, ["-y", "x + 3*(x**2 - 1)*y"], [0, 0]),
    # A generator on an infinite bus, with the decay of its field's flux.
    "generator": attraction(
        {"delta": [-6, 3], "omega": [-3, 5], "emf": [0, 2]},
        ["omega", "0.5 - 0.6*omega - emf*sin(delta)", "0.5*(0.567 - emf + 0.5*cos(delta))"],
        [0.5236, 0, 1],
    ),
    # Lorenz's equations below the onset of chaos, where two equilibria attract.
    "lorenz": attraction(
        {"x": [-10, 10], "y": [-10, 10], "z": [-2, 12]},
        ["10*(y - x)", "4*x - y - x*z", "x*y - 8/3*z"],
        [2.828, 2.828, 3],
        0.3,
    ),
    # The swing equations of three machines, with angles taken from the third.
    "three-machines": attraction(
        {"a": [-3, 3], "b": [-3, 3], "u": [-2, 2], "w": [-2, 2]},
        ["u", "w", "-sin(a) - 0.5*sin(a - b) - 0.4*u", "-0.5*sin(b) - 0.5*sin(b - a) - 0.5*w"],
        [0, 0, 0, 0],
        0.2,
    ),
}


def true_region(formulation):
    """Random states in range, and which of them reach the goal."""
    tables, symbols = formulation.tables(), sympy.symbols(formulation.states)
    field = sympy.lambdify([symbols], [sympy.sympify(text) for text in tables["flow"].values()])
    in_goal = sympy.lambdify([symbols], sympy.sympify(tables["task"]["goal"]))
    low, high = np.array([state.box for state in formulation.core.states]).T[:, :, None]
    x = states = np.random.default_rng(7).uniform(low, high, (len(low), SAMPLES))
    arrived, rows = np.zeros(SAMPLES, bool), np.arange(SAMPLES)
    for _ in range(round(HORIZON / STEP)):
        arrived[rows] = in_goal(x)
        going = ~arrived[rows] & ((low <= x) & (x <= high)).all(0)
        x, rows = x[:, going], rows[going]
        k = [np.array(field(x))]
        for step in (STEP / 2, STEP / 2, STEP):
            k.append(np.array(field(x + step * k[-1])))
        x = x + STEP / 6 * (k[0] + 2 * k[1] + 2 * k[2] + k[3])
    return states.T, arrived


def measured(formulation, states, arrived, **options):
    """The share of the true region that is certified, and the seconds that it took."""
    verdict, seconds = timed(sa.synthesize, formulation, jobs=1, **options)
    certified = sa.Shield(verdict.certificate).certified(states) if verdict else np.zeros_like(arrived)
    assert not (certified & ~arrived).any(), "a certified state does not reach the goal"
    return certified.sum() / arrived.sum(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--refine", type=float, default=60)
    options = parser.parse_args()
    print("| system | states | network | its time, s | best polynomial | up to degree | its time, s |")
    print("|---" * 7 + "|")
    for name in options.only:
        formulation = SYSTEMS[name]
        n, region = len(formulation.states), true_region(formulation)
        share, seconds = measured(formulation, *region, method="network")
        print(f"| {name} | {n} | {share:.1%} | {seconds:.0f} |", end=" ", flush=True)
        polynomials = {d: measured(formulation, *region, degree=d, refine=options.refine) for d in DEGREES[n]}
        degree, (share, seconds) = max(polynomials.items(), key=lambda item: item[1][0])
        print(f"{share:.1%} | {degree} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
