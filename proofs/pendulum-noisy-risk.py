"""The noisy pendulum (Perkins 2002, section 8.3): how long MEto2 takes, on average, to bring it to its goal."""

import safeagent as sa

formulation = sa.load("pendulum-noisy-descending").replace(
    name="pendulum-noisy-risk",
    define={
        "e": "energy + 0.02",
        "lack": "max(2 - energy, 0)",
        "excess": "max(energy - 2, 0)",
        # The energy alone does not rise where the pendulum turns. These weights are from a linear program.
        "pumping": "326 - 45.53 * lack - 23.86 * lack**2 - 219.84 * sqrt(2.1 - lack)",
        "timing": "7.89 - 3.37 * cos(theta) - 2.48 * cos(theta)**2 + 7.07 * lack - 16.98 / sqrt(e)",
        "starting": "-(0.372 * abs(omega) + 0.11) / e",
        "braking": "60 * excess + 100 * excess**9",
    },
    actions={"plus": None, "minus": None},  # They differ from `zero` only in the goal.
    task={
        "property": "reaches",
        "lyapunov": "pumping + omega * sin(theta) * timing + starting + braking",
        "level": None,
        "risk": 1e-6,
    },
)
