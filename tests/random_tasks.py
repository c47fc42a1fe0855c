"""Random tasks with every feature of the format, and a simulator for them that shares no code with the product."""

import random
from functools import cache

import numpy as np

import safeagent as sa

NAMES = {"sin": np.sin, "cos": np.cos, "tanh": np.tanh, "abs": np.abs, "sign": np.sign, "clip": np.clip}
NAMES |= {"min": np.minimum, "max": np.maximum, "switch": lambda c, a, b: np.where(c > 0, a, b)}
SUBSTEPS = 200  # In an action.


def random_task(seed, time):
    """`time` is "map", "steps", "sampled" or "continuous". x and y lie in [-1, 1]."""
    rng = random.Random(seed)

    def number(size):
        return round(rng.uniform(-size, size), 2)

    def shape():
        z = rng.choice(["x", "y", "(x + y)", f"(x - {number(1)})"])
        forms = ["{}", "sin(3 * {})", "abs({})", "sign({})", "clip(3 * {}, -1, 0.5)", "switch({}, x, 1)", "{} * y"]
        return rng.choice(forms).format(z)

    def some(size):
        return f"{number(size)} * {shape()}"

    flags = rng.choice([{}, {}, {"periodic": True}, {"saturate": True}, {"stops": "y"}])
    stepped, size = time in ("map", "steps"), rng.choice([0.05, 0.2, 0.6])
    drift = "y" if "stops" in flags else f"-x + {some(size)}"
    rates = {"x": drift, "y": f"-y + u + w + {some(size)}" + " - x" * ("stops" in flags)}
    L = rng.choice(["x**2 + y**2", "abs(x) + abs(y)", "max(abs(x), abs(y))", "x**2 + 0.5 * x * y + y**2"])
    tables = {
        "state": {"x": {"range": [-1, 1], **flags}, "y": [-1, 1]},
        "input": {"u": [-0.5, 0.5]},
        "uncertain": {"w": rng.choice([[0, 0], [-0.03, 0.05]])},
        "define": {"switch(c, a, b)": "a if c > 0 else b"},
        "step" if stepped else "flow": {k: f"{k} + 0.3 * ({v})" if stepped else v for k, v in rates.items()},
        "timing": {"duration": 1 if time == "map" else 3} if stepped else {"duration": 0.3},
        "actions": {name: {"u": some(size)} for name in "ab"},
        "task": {"lyapunov": L + rng.choice(["", "", f" + {some(0.1)}"]), "level": rng.choice([0.5, 0.9, 3])},
    }
    tables["task"] |= rng.choice([{}, {"goal": "x**2 + y**2 <= 0.1"}, {"goal": "max(abs(x), abs(y)) <= 0.3"}])
    tables["task"] |= {"start": {"x": 0.05, "y": 0}} | rng.choice([{}, {"safe": f"x + {some(0.5)} <= 0.8"}])
    if time == "sampled":
        tables["timing"]["period"] = rng.choice([0.1, 0.015])
    if time != "continuous" and rng.random() < 0.3:
        tables["reset"] = {"y": f"y + {some(0.1)}"}
    if rng.random() < 0.4:
        tables["sensor"] = {"x": 0.04}
    return tables


@cache
def _compiled(text):
    return compile(text, "a test's own formula", "eval")


def value(text, x, y, **more):
    return eval(_compiled(text), NAMES | more | {"x": x, "y": y}) + 0 * x


def excess(condition, x, y):
    """By how much a condition "left <= right" fails."""
    return value(condition.replace("<=", "-"), x, y)


class Plant:
    def __init__(self, tables):
        self.tables, self.task, self.flags = tables, tables["task"], tables["state"]["x"]
        self.formulation = sa.Formulation(**tables)
        self.error = tables.get("sensor", {}).get("x", 0)

    def wrapped(self, x):
        return (x + 1) % 2 - 1 if "periodic" in self.flags else x

    def seen(self, x):
        return np.clip(x, -1, 1) if self.flags.keys() & {"saturate", "stops"} else self.wrapped(x)

    def outside(self, x, y):
        return np.maximum(abs(x), abs(y)) - 1

    def danger(self, x, y):
        return excess(self.task["safe"], x, y) if "safe" in self.task else self.outside(x, y)

    def from_goal(self, x, y):
        return excess(self.task["goal"], x, y) if "goal" in self.task else 1 + 0 * x

    def lyapunov(self, x, y):
        return value(self.task["lyapunov"], x, y)

    def needs_action(self, x, y):
        worst = np.max([self.danger(x, y), self.outside(x, y), self.lyapunov(x, y) - self.task["level"]], 0)
        return (worst <= 0) & (self.from_goal(x, y) > 0)

    def act(self, action, x, y, rng, tolerance):
        """How far each path was from admissible, its last L, and whether it came within `tolerance` of the goal."""
        tables, law = self.tables, self.tables["actions"][action]["u"]
        timing = tables["timing"]
        samples = round(timing["duration"] / timing.get("period", 1 if "step" in tables else 0.3 / SUBSTEPS))
        fault, done = np.full(len(x), -np.inf), np.zeros(len(x), bool)
        error, w = rng.choice([-self.error, self.error], len(x)), rng.choice(tables["uncertain"]["w"], len(x))
        for _ in range(samples):
            u = value(law, self.wrapped(x + error), y)
            worst = abs(u) - 0.5
            if "step" in tables:
                x, y = (value(tables["step"][k], x, y, u=u, w=w) for k in "xy")
            for _ in range(0 if "step" in tables else SUBSTEPS // samples):
                dx, dy = (value(tables["flow"][k], self.seen(x), y, u=u, w=w) for k in "xy")
                x, y = (z + dz * 0.3 / samples / (SUBSTEPS // samples) for z, dz in ((x, dx), (y, dy)))
                worst = np.maximum(worst, self.danger(self.seen(x), y))
            y = value(tables.get("reset", {"y": "y"})["y"], x, y)
            x, y = self.seen(x), np.where((abs(x) > 1) & ("stops" in self.flags), 0, y)
            fault = np.where(done, fault, np.max([fault, worst, self.danger(x, y)], 0))
            done |= self.from_goal(x, y) <= tolerance
        return np.where(done, fault, np.maximum(fault, self.outside(x, y))), self.lyapunov(x, y), done


def broken_promises(plant, certificate, rng, count=4000):
    """The states from which an action that the certificate allows does not do as its row says."""
    proof, tolerance = certificate.tasks[0], 1e-9 if "step" in plant.tables else 3e-3
    x, y = np.clip(rng.uniform(-1.05, 1.05, (2, count)), -1, 1 - 1e-12)
    x, y = (z[plant.needs_action(x, y)] for z in (x, y))
    measured = np.column_stack([np.clip(plant.wrapped(x + rng.uniform(-1, 1, len(x)) * plant.error), -1, 1), y])
    cells, found = proof.cells, []
    tree, node = cells.tree, np.zeros(len(x), int)
    z = measured if cells.axes is None else measured @ cells.axes.T
    while (inner := np.flatnonzero(tree.axes[node] >= 0)).size:
        cut = tree.ranks[node[inner]]
        node[inner] = 2 * cut + 1 + (z[inner, tree.axes[node[inner]]] > tree.cuts[cut])
    row = tree.ranks[node]
    found += measured[~proof.descends[row].any(1)].tolist()
    for a, action in enumerate(plant.tables["actions"]):
        fault, after, done = plant.act(action, x, y, rng, tolerance)
        least = -np.inf if cells.least is None else cells.least[row, a]
        high = np.maximum(after - plant.task["level"], after - plant.lyapunov(x, y) + least) > tolerance
        found += np.column_stack([x, y])[cells.keeps[row, a] & ((fault > tolerance) | (high & ~done))].tolist()
    return found
