"""Random small tasks of every kind, with an agent, a sensor and a disturbance that all do their worst.

The plant is worked out here in closed form. SAFEAGENT_TASKS=400 runs more of them.
"""

import math
import os

import numpy as np
import pytest

import safeagent as sa

TASKS = int(os.environ.get("SAFEAGENT_TASKS", 20))
PROPERTIES = ["reaches", "reaches_and_remains", "returns", "remains", "approaches"]
PERIOD, GOAL, SAFE, DECAY = 0.5, 0.5, 2.5, 0.05


class Task:
    """x' = u + w, or that as a map, on a line or a circle. Under "approaches" nothing is uncertain."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.property, exact = PROPERTIES[seed % 5], seed % 5 == 4
        self.table, self.flow, self.circle, self.delay = rng.random(4) < np.array([0.5, 0.4, 0.3, 0.3]) * (not exact)
        self.delay &= self.table
        self.sensor, self.wind = rng.choice([0, 0.02], 2).tolist() if not exact else (0, 0)
        self.goes_on = self.property in ("reaches_and_remains", "returns")
        self.samples = 1 if exact or (self.goes_on and self.sensor and not self.table) else int(rng.choice([1, 3]))
        self.safe = math.pi if self.circle and self.property != "remains" else SAFE
        task = {"property": self.property, "start": {"x": [-1.5, 1.5]}}
        task |= {} if self.safe > SAFE else {"safe": f"abs(x) <= {SAFE}"}
        task |= {} if self.table else {"lyapunov": "x**2", "level": 5}
        task |= {"decay": DECAY} if exact else {} if self.property == "remains" else {"goal": f"abs(x) <= {GOAL}"}
        self.formulation = sa.Formulation(
            state={"x": {"range": ["-pi", "pi"], "periodic": True} if self.circle else [-3, 3]},
            input={"u": [-1, 1]},
            uncertain={"w": [-self.wind, self.wind]},
            sensor={"x": self.sensor},
            timing={"duration": self.samples * (PERIOD if self.flow else 1), "delay": int(self.delay)}
            | ({"period": PERIOD} if self.flow else {}),
            task=task,
            actions={"home": {"u": "-x / 4"}, "left": {"u": -0.3}, "right": {"u": 0.3, "when": "x < 2"}},
            **({"flow": {"x": "u + w"}} if self.flow else {"step": {"x": f"x + {PERIOD} * (u + w)"}}),
        )

    def freedoms(self, strict):
        if strict is None:
            return [{}]
        late = {"deadline": strict + 4}
        some = {"free_steps": 3, "budget": 0.7}
        return [{}, {"free_steps": 3}, {"budget": 0.7}, late, some, some | late, {"probability": 0.3} | late]

    def measure(self, x, queue):
        return [x + self.sensor * (1 - 1e-9) * self.rng.choice([-1, 1]), *queue]

    def play(self, shield, holding, steps):
        """The true path, a state for each sample. `holding` is the share of proposals that are inputs."""
        rng, queue = self.rng, [0.0] * int(self.delay)
        path = [rng.choice([-1.5, 1.5, GOAL, rng.uniform(-1.5, 1.5)])]
        episode = shield.start(self.measure(path[0], queue), rng)
        while len(path) <= steps and not (self.property == "reaches" and abs(path[-1]) <= GOAL):
            x, outward = path[-1], math.copysign(1, path[-1])
            assert not episode.done
            wish = rng.choice([outward, 0, rng.uniform(-1, 1)])
            episode.filter([wish] if rng.random() < holding else int(rng.choice([1 + (x > 0), 1 + (x > 0), 1, 2])))
            queue.append(episode.inputs[0])
            assert abs(queue[-1]) <= 1
            x += PERIOD * (queue.pop(0) + self.wind * rng.choice([outward, outward, -outward]))
            path.append((x + math.pi) % math.tau - math.pi if self.circle else x)
            episode.observe(self.measure(path[-1], queue), samples=1)
        return np.abs(path)


@pytest.mark.parametrize("seed", range(TASKS))
def test_no_agent_breaks_the_promise_and_the_monitor_is_silent(seed):
    task = Task(seed)
    certificate = (sa.synthesize if task.table else sa.verify)(task.formulation, timeout=60).certificate
    for freedom in task.freedoms(sa.Shield(certificate).step_bound):
        shield = sa.Shield(certificate, **freedom)
        for holding in (0, 0.5, 1):
            spare = holding > 0 and task.samples > 1 and shield.step_bound != freedom.get("deadline")
            limit = ((shield.step_bound or 0) + spare) * task.samples
            path = task.play(shield, holding, min(limit + 40, 400))
            assert path.max() <= task.safe + 1e-12
            inside = np.flatnonzero(path <= GOAL + 1e-12)
            if task.property == "approaches":
                assert (path[1:] ** 2 <= (1 - DECAY) * path[:-1] ** 2 + 1e-15).all()
            elif task.property == "reaches_and_remains":
                assert (path[limit:] <= GOAL + 1e-12).all()
            elif task.property != "remains":
                assert np.append(inside, len(path) - 1)[0] <= limit
            if task.property == "returns":
                assert np.diff([*inside, len(path)]).max(initial=0) <= limit + task.samples
