"""Formulation 3 of the noisy pendulum (Perkins 2002, chapter 8): every action descends with some probability."""

import safeagent as sa

formulation = sa.load("pendulum-noisy-descending")
