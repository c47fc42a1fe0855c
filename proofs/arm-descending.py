"""Formulation 2 of the arm (Perkins 2002, chapters 7 and 8): all five actions descend, joint stops included."""

import safeagent as sa

formulation = sa.load("arm-descending")
