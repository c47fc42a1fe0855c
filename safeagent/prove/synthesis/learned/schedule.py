"""The tuning constants of training. None bears on soundness.

V is about 0 at the centre and 1 on the edge of the region. Lengths are in units of the basin's radius.
"""

from safeagent.prove.schedule import SECOND

MOST_STATES = 4
EXTREMES = 4  # Corners of what is uncertain.

# The estimate of the basin.
SCOUTING_SAMPLES, MOST_ZOOMS, FEWEST_WINS = 1000, 10, 20
SAMPLES_PER_STATE = 2000
SURROUND = 0.15  # The box that is sampled is this much wider than the basin on each side.
HORIZONS = tuple(2**k for k in range(4, 13))  # In actions.
SETTLED = 0.003  # A horizon is long enough if half of it gives the same outcome on all but this share of the basin.
INSTANT = 1e-5  # The length over which a flow's rate is taken.
LOOK_AHEAD = 0.01  # A flow that passes a wall within this length is lost.
CORE_OF_A_KEPT_GOAL = 0.3  # As a share of the goal's radius: where V need not fall.

# The conditions on V.
BAND = 0.015  # They are asked this far above the level, and the starts lie this far below it.
LEEWAY = 1.0  # With no goal, the slope at which V may rise, for each unit that it lies below the level.
LEVELS = tuple(k / 200 for k in range(200, 0, -1))  # Those that may be proved, the highest first.
MARGIN = 0.06  # V must fall at this share of its typical slope, which leaves the prover room.
FLAT_RADIUS = 0.5  # Within it the margin shrinks towards the centre, as a quadratic's slope does.
SLOPE_PER_LEVEL = 3.0  # Weighs a shortfall in the value of V against one in its slope.
HOLD = 0.8  # The level that is kept, as a share of the way from the centre's value to the least outside the goal.

# Training.
WIDTHS = ((16, 12), (24, 20))  # Of the hidden layers, for each network in turn.
WORTH_A_WIDER_NETWORK = 0.92  # Below this share of the basin.
FIRST_ROWS, FIRST_STEPS, FIRST_WEIGHT = 3000, 25, 10.0  # Of the fit to the costs of paths.
LOST_VALUE = 1.2  # In that fit, the least value of a lost state.
MOST_ROUNDS, STEPS_IN_A_ROUND = 30, 6
WORTH_PROVING = 0.99  # A level is tried at once if its set has this share of the volume at the level 1.
FIRST_PENALTY, PENALTY_GROWTH, HIGHEST_PENALTY = 0.05, 1.25, 2.5  # On a shortfall, against the volume left out.
SOFTNESS = 0.01  # Of the hinge on a shortfall, so that a step sees the samples that are about to fail.
WEIGHT_DECAY = 1e-4  # Small weights make a smooth network, which is quick to prove.
FIRST_DAMPING, MOST_DAMPINGS = 1e-2, 10
NEGLIGIBLE = 1e-3  # A residual below this share of the typical one is left out of a step.

# The random search for failures.
FAMILIES, OFFSPRING, GENERATIONS = 300, 4, 4
CANDIDATES_PER_FAMILY = 10
SEARCHES_BEFORE_A_PROOF = 4
NEAREST, FURTHEST = -2.5, 0.3  # Powers of ten: how far from the centre states are scattered,
LONGEST_MUTATION = -0.7  # and how far a child may be from its parent.
BISECTIONS = 12
ONE_IN_SO_MANY_ON_AN_EDGE = 8  # Of the goal or of an obstacle.

WORK_PER_PROOF, MOST_UNDECIDED = 30 * SECOND, 2
LOWER_LEVELS = 3  # Tried if the level 1 is never proved.
