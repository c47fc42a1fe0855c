"""Theorem 6.1 for every motor at once: its torque limit is any constant in [0.2, 0.25], which the law does not know.

The law asks for all or half of what the motor has. Its bands are those for 0.2222, and hold every stall.
"""

from pathlib import Path

import safeagent as sa

formulation = sa.load(Path(__file__).with_name("theorem-6-1.toml")).replace(
    name="theorem-6-1-any-limit",
    uncertain={"limit": {"range": [0.2, 0.25], "constant": True}},
    flow={"omega": "sin(theta) + limit * u / u_max"},
)
