"""Small closed loops with networks, of each activation, as maps and as flows. Their weights are drawn from a seed."""

from itertools import pairwise

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

import safeagent as sa

ACTIVATIONS = {
    "relu": "relu({0})",
    "leaky": "max({0}, 0.1 * ({0}))",
    "tanh": "tanh({0})",
}


def _network(rng, activation, sizes, name):
    """Definitions of layers, of which the last is `name`. It is zero at the origin."""
    define, read, at_zero = {}, "x", "0 * x"
    for k, (before, after) in enumerate(pairwise(sizes)):
        define[f"{name}W{k}"] = (rng.normal(size=(after, before)) / before**0.5).round(3).tolist()
        define[f"{name}b{k}"] = (0.3 * rng.normal(size=after)).round(3).tolist()
        form = ACTIVATIONS[activation] if k < len(sizes) - 2 else "{0}"
        define[f"{name}h{k}"] = form.format(f"{name}W{k} @ {read} + {name}b{k}")
        define[f"{name}z{k}"] = form.format(f"{name}W{k} @ ({at_zero}) + {name}b{k}")
        read, at_zero = f"{name}h{k}", f"{name}z{k}"
    return define | {name: f"sum({read} - {at_zero})"}


def loop(activation, time, states=3, width=6, depth=1, seed=0, share=0.03, decay=0.05):
    """A damped chain under a network law. V, a quadratic and a `share` of a network, falls at the rate `decay`."""
    rng, sizes = np.random.default_rng(seed), [states, *[width] * depth, 1]
    chain = np.eye(states, k=1) - np.eye(states, k=-1) - 0.5 * np.eye(states)
    chain[0, 1] += 0.5
    define = {"A": chain.tolist(), "B": np.eye(states)[-1].tolist(), "decay": decay}
    define["P"] = solve_continuous_lyapunov(chain.T, -np.eye(states)).round(3).tolist()
    define |= _network(rng, activation, sizes, "K") | _network(rng, activation, sizes, "N")
    define |= {"V": f"x @ P @ x + {share} * N", "f": "A @ x + B * (0.2 * K + 0.1 * sin(x[0]))"}
    dynamics, fall = ("x + 0.02 * f", "(next(V) - V) / 0.02") if time == "step" else ("f", "rate(V)")
    claim = {"name": "V falls", "given": ["V <= 1", "x @ x >= 0.04"], "show": f"{fall} <= -decay * V"}
    state = {"x": {"shape": [states], "range": [-2, 2]}}
    return sa.Formulation(state=state, define=define, claims=[claim], **{time: {"x": dynamics}})
