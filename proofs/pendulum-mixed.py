"""Formulation 2 of the pendulum (Perkins 2002, chapters 7 and 8): some action descends from every state."""

import safeagent as sa

formulation = sa.load("pendulum-mixed")
