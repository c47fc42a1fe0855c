"""EA, the obvious pump, always pushes along the motion. It stalls where the torque balances gravity."""

import safeagent as sa

formulation = sa.load("pendulum-descending").replace(
    name="energy-ascent", actions={"full": {"u": "u_max if forward else -u_max"}, "half": None}
)
