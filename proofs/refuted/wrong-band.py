"""MEA at half the torque, with the band of the full torque. The band then holds both balance points."""

import safeagent as sa

formulation = sa.load("pendulum-descending", {"band(w)": "(asin(u_max) - asin(u_max / 2)) / 2"})
