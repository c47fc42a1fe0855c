"""Formulation 1 of the arm (Perkins 2002, chapters 7 and 8): FL1 descends, joint stops included."""

import safeagent as sa

formulation = sa.load("arm-free")
