"""Formulation 1 of the pendulum (Perkins 2002, chapters 7 and 8): both actions descend."""

import safeagent as sa

formulation = sa.load("pendulum-descending")
