"""Chapter 9's MEA is tuned for length 1. Past 1.796 the balance point leaves its band, and it stalls."""

import safeagent as sa

formulation = sa.load("pendulum-unknown-length", {"length": 1.8}).replace(actions={"plus": None, "minus": None})
