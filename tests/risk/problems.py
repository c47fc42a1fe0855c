"""Small tasks with a risk, and their true risks by methods that share nothing with the product."""

from fractions import Fraction
from functools import cache

import numpy as np
from scipy.stats import norm

import safeagent as sa


def ruin(risk="1e-4", **task):
    """A walk from 10 that steps up three times in four, and must reach 20 before 0."""
    return sa.Formulation(
        state={"n": {"range": [0, 20], "integer": True}},
        noise={"z": {"finite": [-1, 1], "weights": [1, 3]}},
        step={"n": "n + z"},
        task={"goal": "n >= 20", "safe": "n >= 1", "start": {"n": 10}, "risk": risk} | task,
    )


RUIN = (Fraction(1, 3) ** 10 - Fraction(1, 3) ** 20) / (1 - Fraction(1, 3) ** 20)  # Feller, volume 1, XIV.2.
RUIN_STEPS = (20 * (1 - RUIN) - 10) * 2  # By Wald's identity.


def leaky(risk, deviation=0.2, within=20, **tables):
    return sa.Formulation(
        state={"x": [-1, 1]},
        noise={"z": {"normal": deviation}},
        step={"x": "0.8 * x + z"},
        task={"start": {"x": 0}, "within": within, "risk": risk},
    ).replace(**tables)


def by_quadrature(drifts, deviation, within, choose=np.min):
    """The chance of leaving [-1, 1] from 0 under x' = drift(x) + normal noise, by Gauss and Legendre's rule."""
    nodes, weights = np.polynomial.legendre.leggauss(401)
    means = np.array([drift(nodes) for drift in drifts])
    inside = norm.pdf(nodes, means[..., None], deviation) * weights
    leaves, risk = norm.cdf(-1, means, deviation) + norm.sf(1, means, deviation), np.zeros(len(nodes))
    for _ in range(within):
        risk = choose(leaves + inside @ risk, axis=0)
    return risk[len(nodes) // 2]


def ledge(risk="0.05", **tables):
    """An agent may walk off either edge. It is paid for being to the right."""
    return sa.Formulation(
        state={"x": [-1, 1]},
        input={"u": [-1, 1]},
        noise={"z": {"normal": 0.15}},
        step={"x": "x + 0.25 * u + z"},
        actions={"left": {"u": -1}, "stay": {"u": 0}, "right": {"u": 1}},
        task={"start": {"x": 0}, "within": 15, "risk": risk},
    ).replace(**tables)


def chain(count=3, deviation=0.02, risk="1e-6", law="-v[0]", **task):
    """Damped masses on springs, sampled, with a random force on each."""
    springs = -2 * np.eye(count, dtype=int) + np.eye(count, k=1, dtype=int) + np.eye(count, k=-1, dtype=int)
    return sa.Formulation(
        state={name: {"shape": [count], "range": [-1, 1]} for name in "xv"},
        input={"u": [-1, 1]},
        noise={"z": {"shape": [count], "normal": deviation}},
        define={"K": springs, "b": np.eye(count, dtype=int)[0]},
        flow={"x": "v", "v": "K @ x - 0.3 * v + b * u + z"},
        timing={"period": 0.5},
        actions={"damp": {"u": law}},
        task={"start": {"x": 0, "v": 0}, "within": 50, "risk": risk} | task,
    )


@cache
def proved(make, *arguments):
    verdict = sa.verify(make(*arguments), jobs=1)
    assert verdict, verdict
    return verdict


def homing(risk="0.03", **task):
    """Far from linear, with no ranges. From |x| > 1, x**2 falls on average by at least 1 - cos(1)**2 / 4 - 1 / 4."""
    return sa.Formulation(
        state={"x": ["-inf", "inf"]},
        noise={"z": {"normal": 0.5}},
        step={"x": "x * cos(x) / 2 + z"},
        task={"lyapunov": "x**2", "goal": "abs(x) <= 1", "start": {"x": 3}, "safe": "abs(x) <= 20", "risk": risk}
        | task,
    )
