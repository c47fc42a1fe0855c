"""One formulation under comparison."""

import random
from contextlib import contextmanager

import numpy as np
from flint import arb

from tests.reference.generate.probes import Probes
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided
from tests.reference.meaning.system import TIME, System
from tests.reference.meaning.task import Task

ROUNDING = 1e-12  # The share by which doubles may miss a number, with room to spare.


class Disagreement(AssertionError):
    """The product does not do what the interpreter says."""


def expect(truth, what, **evidence):
    if not truth:
        raise Disagreement("\n".join([what, *(f"  {name}: {shown(value)}" for name, value in evidence.items())]))


def shown(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {shown(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if hasattr(value, "__dataclass_fields__") and value.__module__.startswith("tests"):
        return shown({name: part for name, part in vars(value).items() if part != {}})
    if type(value) is a.fmpq and value.q > 10**6:
        return repr(float(value))
    return value.str(10) if type(value) is arb else str(value)


def near(computed, right, tolerance=1e-9):
    return abs(computed - float(right)) <= a.radius(right) + tolerance * (1 + abs(float(right)))


class Trial:
    """`task` is exact. `rounded` leaves undecided whatever a computation in doubles might decide otherwise."""

    def __init__(self, tables, formulation, seed, accuracy, counts):
        self.tables, self.formulation, self.rng = tables, formulation, random.Random(seed)
        self.system = System(tables)
        self.task, self.rounded = Task(self.system, accuracy), Task(System(tables, ROUNDING), accuracy)
        self.probes, self.counts = Probes(self.system, self.rng), counts

    def with_lyapunov(self, function):
        task = {key: entry for key, entry in self.task.keys.items() if key != "candidates"} | {"lyapunov": function}
        return Trial(self.tables | {"task": task}, None, self.rng.random(), self.task.accuracy, self.counts)

    @contextmanager
    def probe(self, name):
        """One comparison, which is counted, unless the interpreter cannot decide it."""
        try:
            yield
        except Undecided:
            self.counts[f"undecided: {name}"] += 1
        else:
            self.counts[f"compared: {name}"] += 1

    def vector(self, state):
        """A state as users give it, followed by its parameters."""
        return np.array([float(state[x.name]) for x in self.system.states])

    def blurred(self, state):
        exact = {x.name for x in self.system.states if x.integer} | {TIME}
        return {name: x if name in exact else a.ball(x, ROUNDING * (1 + abs(float(x)))) for name, x in state.items()}
