"""The noisy arm (Perkins 2002, section 6.3.3): under FL1 it arrives from every state, so the risk is zero."""

import safeagent as sa

formulation = sa.load("arm-noisy-free").replace(
    name="arm-noisy-risk",
    actions=dict.fromkeys(["FL2", "FL3", "FL4", "FL5"]),
    task={"property": "reaches", "start": None, "risk": 1e-3},
)
