"""A shield in a control loop of one's own: a careless operator, a tank that must not run dry or spill, a leak."""

import numpy as np

import safeagent as sa

tank = sa.Formulation(
    name="tank",
    state={"level": [0, 2]},
    input={"pump": [0, 1]},
    uncertain={"demand": [0.2, 0.4]},
    sensor={"level": 0.005},
    step={"level": "level + 0.1 * (pump - demand * sqrt(level))"},
    task={"safe": "0.5 <= level <= 1.5", "start": {"level": 1}},
    actions={"off": {"pump": 0}, "on": {"pump": 1}},
)
shield = sa.Shield(sa.verify(tank).certificate)
rng = np.random.default_rng(0)


def run(steps, leak=0.0):
    level, levels = 1.0, []
    episode = shield.start([level])
    for step in range(steps):
        wish = 1.5 * np.sin(step / 40)  # Often beyond what the pump can do.
        (pump,) = episode.filter([wish])
        level += 0.1 * (pump - (rng.uniform(0.2, 0.4) + leak) * np.sqrt(level))
        episode.observe([level + rng.uniform(-0.005, 0.005)])
        levels.append(level)
    return levels


levels = run(5000)
print(f"The level stayed within [{min(levels):.3f}, {max(levels):.3f}]. {shield.record}")
print(f"The last intervention: {shield.record.log[-1]}")
try:
    run(5000, leak=0.2)
except sa.Violation as violation:
    print(f"With a leak: {violation}")
