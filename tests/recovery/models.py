"""Small tasks for the tests of recovery. Each test simulates its plant by hand."""

import json
from functools import cache

import safeagent as sa
from safeagent.certificate import Certificate
from safeagent.certify import certify
from safeagent.check.rules.recovery_log import FORMAT, Replayed, replay
from safeagent.prove.tube.returning import find_returning

# A trolley between walls. `hold` brings it to the middle, where a small ellipse is certified.
TROLLEY = {
    "state": {"x": [-2, 2], "v": [-2, 2]},
    "input": {"u": [-1, 1]},
    "uncertain": {"slip": [-0.002, 0.002]},
    "define": {"w": "0.8 * v + 0.2 * u + slip"},
    "step": {"x": "x + 0.1 * w", "v": "w"},
    "task": {
        "safe": "abs(x) <= 1",
        "lyapunov": "x**2 / 0.03**2 + v**2 / 0.15**2",
        "level": 1,
        "start": {"x": 0, "v": 0},
    },
    "actions": {"hold": {"u": "clip(-10 * x - 4 * v, -1, 1)"}},
}

# A mass with a lagging command: its drive is only known to 10 %, and its sensors are off.
SLED = {
    "state": {"x": [-2, 2], "v": [-3, 3]},
    "input": {"u": [-2, 2]},
    "uncertain": {"gust": [-0.02, 0.02], "gain": {"range": [0.9, 1.1], "constant": True}},
    "sensor": {"x": 0.002, "v": 0.002},
    "flow": {"x": "v", "v": "gain * u + gust"},
    "timing": {"period": 0.1, "delay": 1},
    "task": {"safe": "abs(x) <= 1", "start": {"x": [-0.01, 0.01], "v": 0}},
    "actions": {"hold": {"u": "clip(-2 * x - 2.5 * v, -2, 2)"}},
}

# To be brought to x <= 0.5. Only x <= 4 is certified.
DOCK = {
    "state": {"x": [-1, 10]},
    "input": {"u": [-1, 1]},
    "uncertain": {"drift": [-0.1, 0.1]},
    "step": {"x": "x + u + drift"},
    "task": {"lyapunov": "x", "goal": "x <= 0.5", "start": {"x": 3}, "level": 4},
    "actions": {"back": {"u": -0.5}, "wait": {"u": 0}, "away": {"u": 0.5}},
}


def formulation(model: dict, **changes: dict) -> sa.Formulation:
    return sa.Formulation(**{name: model.get(name, {}) | changes.get(name, {}) for name in model | changes})


def proved(model: dict, **changes: dict) -> Certificate:
    return certify(formulation(model, **changes))


def returning(model: dict, **changes: dict) -> Certificate:
    task = formulation(model, **changes)
    return Certificate(task, tasks=(find_returning(task.core)[0],), claims=())


def replayed(certificate: Certificate, *decisions: dict) -> Replayed:
    header = {"format": FORMAT, "model": certificate.formulation.name, "recovery": 12, "tolerance": 1e-9}
    return replay(certificate, map(json.dumps, [header, *({"episode": 0} | line for line in decisions)]))


@cache
def trolley() -> Certificate:
    return proved(TROLLEY)


@cache
def sled() -> Certificate:
    return returning(SLED)


@cache
def dock() -> Certificate:
    return proved(DOCK)


@cache
def countdown() -> Certificate:
    model = {
        "state": {"n": {"range": [-9, 9], "integer": True}},
        "input": {"u": [-3, 3]},
        "uncertain": {"w": {"range": [0, 1], "integer": True}},
        "step": {"n": "n + u + w"},
        "task": {"goal": "n <= 0", "lyapunov": "n", "level": 2, "start": {"n": 2}},
        "actions": {"down": {"u": -2}},
    }
    return proved(model)


@cache
def discs() -> Certificate:
    return certify(
        sa.Formulation(
            state={"p": {"shape": [2], "range": [-2, 2]}, "v": {"shape": [2], "range": [-1.1, 1.1]}},
            input={"u": {"shape": [2], "range": [-1, 1]}},
            uncertain={"slip": {"shape": [2], "range": [-0.002, 0.002]}},
            parameter={"discs": {"shape": [2, 2], "range": [-1.5, 1.5]}},
            setpoint={
                "rest": {
                    "shape": [2],
                    "range": [-1.85, 1.85],
                    "guess": "p + 0.2 * v",
                    "when": "all(norm(rest - h) >= 0.36 for h in discs)",
                }
            },
            define={"w": "0.8 * v + 0.2 * u + slip", "L": "(p - rest) @ (p - rest) / 0.03**2 + v @ v / 0.15**2"},
            step={"p": "p + 0.1 * w", "v": "w"},
            task={"safe": "all(norm(p - h) >= 0.3 for h in discs)", "lyapunov": "L", "level": 1, "start": "L <= 1"},
            actions={"hold": {"u": "clip(-10 * (p - rest) - 4 * v, -1, 1)"}},
        )
    )
