"""The tuning constants of the convex programs. None bears on soundness."""

import numpy as np

from safeagent.prove.schedule import MILLISECOND, SECOND

MOST_STATES = 12  # Clarabel's work grows as the sixth power of the size of a matrix.
LARGEST_GRAM_MATRIX, GRAM_MATRIX_OF_A_QUADRATIC = 28, 15  # Past these, V is asked to fall along rays alone.
DEGREES, LAW_DEGREES = (4, 6, 8), (1, 3)
MOST_DEGREES_OF_A_FIELD = 4  # Even ones, that are tried for the rate of a function.
EXTREMES = 8  # Corners of what is uncertain.
MOST_SUBSTEPS = 8  # Of Runge and Kutta, in a sample.
START_POINTS = 256
REACHES = (1e-6, 0.2)  # As shares of the ranges: of the tangent, and of a secant where that is not stable.
AUTHORITY = 3.0  # A regulator's first gains are those of inputs this many times as strong as the plant's own motion.

# Rays.
RAYS_PER_STATE = 80
MOST_TURNS_OF_RAYS, TURNED_RAYS, TURNS_OF_A_RAY = 5, 12, (0.04, 0.15, 0.4)  # Times; rays; tangents of the angles.
CORE_OF_A_KEPT_SET = 0.7  # As a share of its radius: where V need not fall, if there is a disturbance and no goal.
MOST_SUSPECTS = 24  # The worst states of one survey, toward which the next one looks.

# Rounds.
FEW_STATES = 3  # With more and no small sum of squares, or with a period, the prover needs much room.
# V must fall at this share of its first rate near the goal, which leaves the prover room.
DECAY, DECAY_WITH_ROOM = 0.02, 0.3
SLOPE, LEAST_GROWTH = 0.3, 1e-3  # V grows along each ray as the radius to this power, and by this share of its degree.
NEAR_THE_EDGE = 1.5  # States that fail at a level within this factor of the trust region are heeded.
FEWEST_ROWS, ROWS_PER_WEIGHT = 30, 6
SHELLS = (0.15, 0.35, 0.55, 0.72, 0.85, 0.94)  # Levels of V, for those rows.
WELL_INSIDE_AN_ELLIPSOID, WELL_INSIDE = 0.9, 0.3  # Levels of V, up to which its fall is a sum of squares.
LEVEL_OF_THE_STARTS, HIGHEST_LEVEL = 0.85, 0.99  # Where the first failure is at 1.
FIRST_TRUST, TRUST_FOR_A_QUADRATIC, LEAST_TRUST = 1.0, 0.35, 0.02  # The second, while the starts have room.
SHIFT = 0.05  # Of Lyapunov's equation for the first V, as a share of the slowest rate.
# A region is useful once it has gained this factor on the first V's, or once a round gains less than that.
USEFUL_GAIN = 1.04
FIRST_MOVE_OF_A_LAW = 10.0  # In place of the trust, until V falls all round the goal.
SETBACK = 0.3  # Until the starts are held, the rounds go on from a step that keeps this share of the merit.
PATIENCE = 3
FEW_ROUNDS, MOST_ROUNDS = 12, 40  # Until there is an answer, and when a region is being grown.
WORTH_A_ROUND, WORTH_A_ROUND_OF_GROWTH = 1.1, 1.004  # The least gain.
STALLED = 0.02  # While the starts are far out, a change of less than this share ends the rounds.
# For each unit of excess: near the centre, on rays, over the trust region, in the law's change, and over the starts.
PRICES = np.array([300.0, 300.0, 30.0, 0.01, 10.0])
LENIENCE = 1000.0  # The first price is divided by this if the sum of squares needs a multiplier.
WORK_OF_A_SURVEY = 4 * MILLISECOND  # For each state and extreme.

# Barriers around obstacles.
BARRIER_DEGREES, BARRIER_RATES = (2, 4), (1.0, 0.3, 2.0)  # Those are multiples of the slowest rate.
BARRIER_MARGIN, LEAST_BARRIER_MARGIN = 0.1, 2e-3  # Where the barrier is -1 at the centre.
ROOM_ABOVE_THE_STARTS = 1.5  # The factor in the level of V, on whose set the barrier must hold.

# Proving.
LEVELS = (0.99, 0.85, 0.6, 0.35, 0.15)
WORK_PER_GLANCE, WORK_PER_PROOF = 150 * MILLISECOND, 2 * SECOND  # For a level while a lower one would do, and else.
WORTH_PROVING = 1.005  # The least gain in volume.
MOST_MENDS = 4  # Counterexamples that are learned from, for each function.
WORK_BEFORE_AN_ANSWER, WORK_BESIDE_A_TUBE = 4 * SECOND, 2 * SECOND  # The second, if a tube already proves the task.
GROWTH = 10 * SECOND  # With no `refine`, if a larger region is the point.
LEAST_DROP = 1e-6  # V is scaled to fall by about this much in an action, far above the default `min_drop`.
