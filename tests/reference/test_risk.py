"""Bounds on a risk, against the interpreter's exact value on random tasks with finite noise."""

import random
from fractions import Fraction

import pytest
from flint import fmpq

from safeagent import Formulation
from safeagent.check.risk.chain import Chain
from safeagent.check.risk.table import Bellman, bounds_within, least_risk_at, least_risks_within, starting
from tests.reference.meaning.arithmetic import ZERO, Undecided, precise
from tests.reference.meaning.risk import least_risk
from tests.reference.meaning.system import System
from tests.reference.meaning.task import Task


def random_task(rng):
    def tenths(low, high):
        return f"{rng.randint(low, high)}/10"

    whole = rng.random() < 0.3
    flags = rng.choice([{}, {}, {"saturate": True}] + [{"periodic": True}] * (not whole))
    drift = "x + u + z" if whole else rng.choice([f"{tenths(5, 12)} * x + u / 2 + z", "x + u / 3 + z * (1 + x / 4)"])
    tables = {
        "state": {"x": {"range": [-2, 2], "integer": whole} | flags},
        "input": {"u": [-1, 1]},
        "noise": {
            "z": {
                "finite": [-2, 0, 1] if whole else [tenths(-12, -5), tenths(-2, 2), tenths(5, 12)],
                "weights": [rng.randint(1, 5) for _ in range(3)],
            }
        },
        "step": {"x": drift},
        "actions": {"down": {"u": -1}, "up": {"u": 1} | rng.choice([{}, {"when": f"x <= {tenths(0, 10)}"}])},
        "task": {"start": {"x": 0}, "within": rng.randint(1, 4), "risk": "1/2", "require": rng.choice(["some", "all"])},
    }
    tables["task"] |= rng.choice([{}, {"goal": f"x >= {tenths(5, 22)}"}]) | rng.choice([{}, {"safe": "x > -1.5"}])
    if not whole and rng.random() < 0.3:
        tables["uncertain"], tables["step"] = {"w": ["-1/10", "1/10"]}, {"x": f"{drift} + w"}
    return tables


def test_the_exact_risk_lies_between_the_bounds_and_they_are_mostly_tight():
    tight = 0
    for seed in range(30):
        tables = random_task(random.Random(seed))
        chosen = [{"w": fmpq(k, 10)} for k in (-1, 1)] if "uncertain" in tables else [{}]
        try:
            with precise():
                exact = least_risk(Task(System(tables)), {"x": ZERO, "time": ZERO}, chosen)
        except Undecided:  # A run meets the seam of an angle.
            continue
        core = Formulation(**tables).core
        chain = Chain(core, (5 if core.states[0].integer else 400,), 1, Fraction(8), 1)
        upper = bounds_within(Bellman(chain), False)[0][starting(chain)].max()
        lower = least_risk_at(chain, least_risks_within(Bellman(chain)), {core.symbols[0]: Fraction(0)})
        assert lower <= Fraction(int(exact.p), int(exact.q)) <= upper, tables
        tight += upper == pytest.approx(lower, abs=1e-9)
    assert tight >= 10
