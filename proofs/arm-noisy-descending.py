"""Formulation 2 of the noisy arm (Perkins 2002, chapter 8): all five actions descend with some probability."""

import safeagent as sa

formulation = sa.load("arm-noisy-descending")
