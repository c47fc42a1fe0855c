"""Every tuning constant of the search for tubes. No proof depends on them."""

# Work is counted in multiplications, of which a core does about two billion a second.
PATIENCE = 3e11  # With no time limit.
BEFORE_SIMULATING = 2e9
FIRST_TURN = 2e9  # Of tubes through switches, before a table has one.
PROBING_SHARE = 0.3  # Of the work so far, that may go to finding the best cut.

GENERATORS_PER_STATE, FEWEST_GENERATORS, MOST_GENERATORS = 16, 60, 400
SHORT_TUBE = 400  # Samples. A longer one has more generators, by the root of its length.
MOST_SUBSTEPS = 512
SETTLED = 0.97  # Twice the steps, or half a box, must bring the widths below this share to be worth it.
DEEPEST = 48
FEW_AXES = 16  # With more, the tubes from a start's middle cost less than one search for the best cut,
SHORTLIST = 4  # and that search tries only so many, judged by as many coordinates.
HOPELESS_AFTER = 6  # If so many boxes of one depth fail and none succeeds, the others are cut without a try.

CORNERS = 8  # Runs from corners of the start, under constant extreme disturbances.
POPULATION, ELITE, GENERATIONS = 256, 24, 12  # Of the cross-entropy search for a run that fails.
FIRST_GENERATIONS, SIMULATED_STARTS = 2, 8  # Before any proof of a policy is tried.
SIMULATED_ACTIONS, MOST_SIMULATED_SAMPLES = 400, 5000  # For a promise with no end.
SEGMENTS = 48  # In it a disturbance takes at most so many values in turn.

TIME_CONSTANTS = 14  # A set has so many of the loop's slowest time constant to return in,
LONGEST_RETURN = 20_000  # and at most so many samples.
# Under continuous feedback, a sample changes the fastest mode by the first share, or the slowest by the second.
TURN_IN_A_STRIDE, LEAST_TURN_IN_A_STRIDE = 0.05, 0.002
RETURNING_WORK = 3e10  # For one action's set, and again for its starts.
CUTS_OF_CONSTANTS = (0, 2, 4, 6)  # How often the ranges of what never changes are halved.
AROUND_DISTURBANCES = (1.2, 1.7)  # How much larger it is than what the disturbances alone fill.
SHRINKING, SIZES, BISECTIONS = 0.5, 10, 3

MOST_IMAGE_PIECES = 6000
SHARE_OF_AN_EULER_STEP = 1 / 8
POINT_EVERY = 5  # Of so many pieces, one that fails is also tried at a single point.
FEW_STATES = 4  # With more, an ellipsoid is not cut if the error of linearising on it
BEND_BEYOND_CUTTING = 30  # is so many times its contraction.
ROUNDS_FOR_SQUARES = 1500
CLEARLY_SHORT = 5  # That search ends once it lacks so many times its error.

MOST_STATES_OF_A_POLYTOPE, MOST_FACES = 12, 500
SPARE = 0.02  # Of the slowest mode's contraction: a polytope is taken this far inside itself.
MOST_STATES_OF_INEQUALITIES = 14
SIZES_OF_INEQUALITIES = (1.3, 0.8, 0.5, 0.25, 0.1)  # Beside the largest admissible ellipsoid of the linearised loop.
SHARES_OF_CONTRACTION = (0.8, 0.2)  # That go to the disturbances, and to spare.
WORK_ON_A_KEPT_SET = 3e9  # For each lemma, in the prover's nominal nanoseconds.

LONGEST_LEAD = 500  # Actions, from a start into a table or to a goal with no deadline,
SHORT_SAMPLES = 4  # counting each as at least so many samples on the way to a goal,
LEADING_WORK = 1e10  # and the work that one action may spend on that.
