"""Every tuning constant of the prover. None bears on soundness: they decide only what is found, and how soon.

Work is in nominal nanoseconds (numeric/tape.py), which are counted and never read from a clock.
"""

from fractions import Fraction

MILLISECOND = 10**6
SECOND = 1000 * MILLISECOND

# A whole attempt.
MEMORY = 2 * 10**9  # Bytes, unless the caller says otherwise.
PATIENCE = 120 * SECOND  # With no timeout, an obligation is given up after this much work.
REPORTED_BOXES = 2**16  # Of an undecided region that has more, about this many are reported.
FIRST_TURN_OF_A_CLAIM = 200 * MILLISECOND
WORK_ON_A_SET_FOR_EVER = 2 * SECOND  # When only a finite time is asked for.

# Sharing boxes among threads.
SHORTEST_CHUNK = 2 * MILLISECOND  # Less is not worth a thread's while.
LONGEST_CHUNK = 20 * MILLISECOND
CHUNKS_PER_JOB = 6

# A pointwise obligation: tactics take turns, and each round of turns is longer.
FIRST_TURN, FIRST_TURN_IN_THE_PLANE = MILLISECOND / 4, 4.0 * MILLISECOND
GROWTH_OF_A_TURN, MOST_ROUNDS = 4, 100
WORK_OF_A_TURN = MILLISECOND / 10  # Apart from its boxes.
SHARE_OF_A_TRAILING_FORM = 1 / 16
MOST_VARIABLES_TO_CUT = 6  # With more, the tactics that cut few of them go first.
FALSIFIER_SAMPLES = 256
FILLINGS = 16  # Values that are tried for the parameters that a part's counterexample leaves open.
FIRST_Z3_SHARE = 1e-4  # Of its full effort.
WORK_OF_Z3 = SECOND  # At its full effort.
WORK_BEFORE_Z3 = 0.02 * MILLISECOND  # Times the square of the formula's size, since z3 is slow on large ones.

# Branch and bound.
WORK_OF_A_LEVEL = 60_000  # Apart from its boxes.
WORK_OF_A_CUT = 300  # For one box. It counts once a level outgrows the cache.
BOX_PROBES = 64
WIDEST_LEVEL = 2**17
OFF_CENTRE = 0.09375  # As a share of a side: how far a cut stays from zero, where an equilibrium tends to be.

# Branch and bound by relaxation.
MOST_VARIABLES_TO_RELAX = 16
NARROWEST_LAYER = 4  # So many activations of the same terms make a network, on which relaxation leads.
LEAD_OF_RELAXATION, FIRST_TURN_OF_RELAXATION = 64, 500 * MILLISECOND  # The first is a multiple of the others' work.
SHARE_OF_THE_FALSIFIER = 1 / 32  # While relaxation leads, whose own search finds counterexamples too.
WORK_BEFORE_RELAXATION = SECOND  # Without a network. It then gets as much as the leading form.
TWIN_SAMPLES, NEARNESS_OF_TWINS = 64, 0.2  # The most by which their arguments differ, as a share of the range of one.
WORK_OF_A_BATCH, LARGEST_BATCH = 200 * MILLISECOND, 8192
FEWEST_BATCHES, MOST_BATCHES = 4, 16  # Under way at once.
WORK_BETWEEN_REPORTS = SECOND

# Rewriting, and completing squares.
MOST_REWRITTEN_TERMS = 600
SKEW_FOR_OWN_AXES = 0.3  # The least eigenvalue, with the diagonal scaled to 1, below which a quadratic gets its axes.
FEWEST_VARIABLES_FOR_SQUARES = 4
MOST_NODES_FOR_SQUARES = 3000
MOST_REMAINDERS = 60
WIDENINGS_OF_A_PART = 3  # Sets of givens that a part is tried with before it gets them all.
MOST_RELATIVE_VARIABLES = 40  # In a part that is searched for variables that only differences read.
SCALES_OF_A_HOLLOW = tuple(0.9**k for k in range(1, 129))  # Of an ellipsoid that is to fit inside a goal.
WEAK_NONLINEARITY = 0.05  # A variable with less than this share of the strongest one's is eliminated.

# Exact steps: factors, substitutions and sums of squares.
MOST_NODES_TO_REDUCE = 400
SMALL_GRAM_MATRIX, LARGEST_GRAM_MATRIX = 15, 45  # For a function that synthesis proposes, a small one is tried at once.
WORK_BEFORE_SUMS_OF_SQUARES = 300 * MILLISECOND  # The least, since the solver takes that long to load.
PRICE_OF_A_MULTIPLIER = 1e-8

# Proved bounds on a function, and a task's side conditions.
BOUND_TRIES, BOUND_CORNERS, BOUND_SAMPLES = 12, 1024, 128
WORK_PER_BOUND = 2 * SECOND
GLANCE = MILLISECOND / 5
PROBES_OF_A_SET = 128
WORK_ON_A_GUESS = 300 * MILLISECOND  # That a set is empty, or that a lower level holds the starts.
WORK_ON_A_ZERO_FLOOR = SECOND
WORK_ON_A_ROUND_TOP = 20 * MILLISECOND

# A task: rules for the whole region take turns with cells.
MOST_STATES_FOR_CELLS = 4  # With more, rules go first, and cells are not spent on optional actions.
RULES_BEFORE_CELLS, RULES_BESIDE_CELLS, RULES_ALONE = 500 * MILLISECOND, SECOND, 20 * SECOND  # For each lemma.
CELLS_BEFORE_RULES, CELLS_BEFORE_FALSIFYING = SECOND, 5 * SECOND
MOST_STATES_FOR_ESTIMATES = 32  # Once rules have proved the task.
SHARE_FOR_ESTIMATES = 0.2  # Of the time that is then left.
SAMPLES_OF_A_MAP, SAMPLES_OF_A_FLOW = 512, 96
DELTA_SHARE = 0.6  # Of the least drop that was seen.
DELTA_SHARES_OF_A_RULE = (DELTA_SHARE, 0.1, 1e-2, 1e-4, 0)
SHARE_FOR_AN_EXACT_DELTA = 0.02  # Of a lemma's work.

# Cells.
CELL_PROBES = 32
WORK_OF_A_CELL_LEVEL = MILLISECOND  # Apart from its cells.
WORK_BEFORE_DELTA_YIELDS = 1.5 * SECOND
WORK_ON_OPTIONAL_ACTIONS = 600 * MILLISECOND  # Those that the proof does not need.
MOST_OPTIONAL_CELLS, OPTIONAL_CUTS_PER_AXIS = 2**16, 12
FAILED_PROBES_TO_REFINE, FAILED_PROBES_TO_GIVE_UP = 4, 8  # In a row.
SHARP_DROP = 0.02  # From a single state, the relative width of a drop that needs no more steps.
MOST_FIRST_SUBSTEPS, MOST_SUBSTEPS, MOST_STEPS_IN_AN_ACTION = 256, 4096, 20_000
MOST_PARTS, MOST_SHARDS = 256, 64
CLEAR_GAIN = 1.25  # In the drop, for a change of coordinates.
ROOM_FOR_THE_CHECKER = 1 / 64  # Of the width of a flow's bound. The checker cuts and merges a little differently.

# Bounds on noise, in deviations or half-widths, that are tried in turn. A smaller one is easier, and less likely.
GAUSSIAN_BOUNDS = (Fraction(4), Fraction(1), *(Fraction(1, 8**k) for k in range(1, 8)))
UNIFORM_BOUNDS = (Fraction(1, 2), *GAUSSIAN_BOUNDS[2:])
TABLE_BOUNDS = (Fraction(4), Fraction(1, 2), Fraction(1, 16))
REFUTING_BOUNDS = (Fraction(4), Fraction(64), Fraction(4096))  # The likeliest harmful draw is reported.
WORK_PER_NOISE_BOUND = 20 * SECOND

# The largest level.
LEVEL_MARGIN = Fraction(3, 10_000)  # How far below the lowest failure the first level lies.
LEVEL_TRIES, LEVEL_SAMPLES = 24, 256
LEVEL_BISECTIONS = 4
WORK_PER_LEVEL = 1500 * MILLISECOND  # A level that takes more is given a wider margin.
SHARE_ABOVE_OWN_LEVEL = 0.7  # Of the time, before the formulation's own level has its turn.
SHARE_FOR_LOWEST_FAILURE = 0.6

# Synthesis: tables take turns with templates.
FIRST_TURN_OF_A_TABLE = 8 * SECOND  # Before a template, or less noise, is tried.
TURN_OF_A_TABLE_OF_PLANS = 40 * SECOND
MOST_TABLE_STATES = 4  # With fewer, a table may go first. With more, it is a last resort.
MOST_TEMPLATE_STATES = 8  # With more, a set that returns into itself is taken if there is one.

# A menu of held inputs.
LEVELS_OF_AN_INPUT, MOST_HELD_INPUTS = (3, 5), 27

# A table's cells.
FIRST_CELLS = 256
SMALLEST_CELL = 2.0**-24  # As a share of a range. The margin of a cell is wider than this.
MOST_QUEUES = 4096  # Sequences of delayed inputs that get cells of their own.
MOST_OBLONG, WORTH_A_SHAPE = 64, 4  # Ratios of a cell's sides.
STILL = 1e-6  # As a share of a range. A smaller move is the margin's doing.
SHARP_IMAGE = 3e-4  # As a share of the ranges: how wide the image of a single state may be.
WIDE_IMAGE = 0.25  # As a share of the cells.
MOST_STEPS_FOR_A_TABLE = 2048
PLATEAU = SECOND  # Coarse cells may gain nothing for this long, and then a great deal.
ROUND_PER_PARTITION = 3  # The memory that a round takes, in sizes of the partition that it cuts.
CUTTING_QUOTA = 0.1  # The share of all cells that each purpose may cut in a round.
BOUND_CLOSE_ENOUGH = 1.15  # A step bound within this factor of its estimate is left alone,
WORTH_DOUBLING = 1.01  # and so is a set that grew by less than this while the cells doubled,
WORTH_WINNING = 0.02  # or one that could grow by no more than this share.
PASSING_CELLS = 16  # Under a delay, cells that only the first few actions can be in may be this much larger.
NEAR_THE_TOP = 8.0  # In steps. A start this far below the highest has 1/e of its weight.
LONGEST_SEQUENCE, MOST_SEQUENCES = 50, 128  # For following every sequence of actions from one start.
# Once the starts are proved, unless `refine` says otherwise. A step bound is part of the promise, so it gets more.
WORK_ON_A_REGION, WORK_ON_A_STEP_BOUND = SECOND, 10 * SECOND

# A grid of voxels, from which a table's first cells are carved.
STATES_OF_A_GRID, WORK_OF_A_GRID = range(3, 6), 500 * MILLISECOND
ROWS_OF_A_GRID, BYTES_OF_A_GRID_ROW = 6 * 10**6, 20  # A row is one action from one voxel.
MOST_OBLONG_GRID, COUNTS_TRIED = 8, tuple(0.9 + k / 200 for k in range(41))  # Times the count that is wanted.
CLEAR_OF_A_VOXEL = 0.05  # A move that ends nearer than this to the edge of a voxel may touch the next.
MARGIN_OF_A_WAY = 0.25  # Of the move in one step.
SWEEPS_OF_A_GRID, MOST_NODES_OF_A_GRID, ROUNDS_OF_MENDING = 200, 400_000, 16

# A table of plans. A size is a radius, in units of how far random actions move each state.
EXCURSIONS, LENGTH_OF_AN_EXCURSION, LEAST_EXCURSION = 512, 12, 1e-3  # The last is a share of a range.
WORK_OF_A_SIMULATION, WORK_OF_A_SIMULATED_ACTION, WORK_OF_A_MEETING = 100_000, 100, 3000
WORK_OF_A_TUBE_STEP, WORK_OF_A_TUBE_NODE, GENERATORS_OF_A_PLAN = 30_000, 150, 8  # The last is for each state.
CORNERS_OF_A_CLOUD = 8  # They stand for a cell in a simulation.
WIDTH_OF_A_BEAM, CANDIDATES_FOR_A_PLACE, BOX_OF_A_BEAM = 192, 1.1, 0.25
LONGEST_PLAN, AFTER_THE_FIRST_PLAN = 400, 6  # A search goes on for so many actions after its first plan.
LONGEST_DETOUR, PLANS_OF_A_SEARCH = 1.5, 6  # The first is in lengths of the best plan so far.
# Each search's box, on a log scale from the largest that has a plan to the starts. They end once few cells will do.
FRESH_SEARCHES, SEARCHES_FOR_AN_ENDING, FEW_PLANS = (0, 0, 0, 0.8, 0.5, 0.3, 0), 4, 64
SHARES_OF_A_PREFIX = (0, 0.3, 0.5, 0.7)  # Of a good plan, that a search for another keeps.
PLANS_REMEMBERED, PLANS_TRIED = 32, 4  # For one cell: by simulation, and by a tube.
SMALLEST_CELL_OF_A_PLAN, STEP_IN_SIZE, WIDER_THAN_ASKED = 1e-4, 2**0.25, 0.01
LEAST_SLOPE = 0.3  # Of the end of a plan in its start. What the plan forgets may still matter on the way.
SUBSTEPS_OF_A_PLAN = (1, 2, 4, 8, 16)
CELLS_NOT_WORTH_GATHERING = 1000
ROOMY_TARGET = 2.5  # In resolutions of the way back. Larger cells can be steered into a box larger than this.
SMALL_CELL_OF_A_PLAN = 0.2  # As a share of the volume expected: from here on a cell gets searches of its own.
SMALLEST_PART_OF_A_CELL = 0.2  # As a share of the sides expected.
STEPS_OF_AN_INVERSE, ERROR_OF_AN_INVERSE, BOX_ON_THE_WAY_BACK = 4, 1e-3, 4e-3
LONGEST_WAY_BACK, WIDTH_OF_THE_WAY_BACK, STATES_ON_THE_WAY_BACK = 24, 40_000, 250_000
LONGEST_WAY_OUT, WIDTH_OF_THE_WAY_OUT, MEETINGS_TRIED = 9, 243, 12
CELLS_STEERED_AT_ONCE = 300
FILL_OF_A_TARGET = 0.9  # To first order. The rest is left for the tube's own error.

# Proving a template.
USUAL_TERMS = 70  # Unless asked, no polynomial has more.
TEMPLATE_LEVELS = (0.99, 0.9, 0.7, 0.45, 0.25, 0.1, 0.02)
WORTH_PROVING = 1.02  # The least gain in volume.
WORK_PER_TEMPLATE = 2 * SECOND
WORK_ON_THE_LOWEST_LEVEL = 15 * SECOND  # While there is no proof. Under a long timeout, it is instead
LOWEST_LEVEL_PER_SECOND = 300 * MILLISECOND  # this much for each second that is left.
SLOW_FAILURES = 4  # Attempts that may end undecided. With a proof in hand, half as many.

# Fitting a template V.
SCALING_ROUNDS, FIT_ROUNDS, FIT_STRIDE = 15, 50, 0.3
FIT_SETTLING_ROUNDS = 10  # At the end. They only mend failures.
FIT_SAMPLES, FIT_HARD_SAMPLES, FIT_OFFSPRING = 600, 150, 4  # New ones, hard ones, and those near each hard one.
FIT_DECAY = 0.1  # V must fall at this share of the linearisation's rate, which leaves the prover room.
FIT_ROOM = 0.01  # The same for walls, limits and starts.
FIT_SLOPE = 0.3  # V grows along each ray at least as the radius to this power.
FIT_FLOOR = 0.05  # V is at least this share of the quadratic whose set is most like its own.
FIT_SOFTNESS = 0.2  # Of the minimum over two actions.
FIT_REACH = 3.0  # The edge is sought no further out than this many times its usual distance.
FIT_GROWTH = 0.1  # A polynomial keeps at least this share of the growth of its degree, so that the set has no islands.
FIT_PENALTY = 1000.0  # On failing a condition.
FIT_NUDGE = 1e-3  # For finite differences.
INSTANT = 1e-6  # Under continuous feedback, the rate is the change over this share of the slowest time constant.

# Fitting a barrier L. Lengths are shares of the ranges, and L is about the distance from the edge of its set.
MOST_BARRIER_STATES = 4
BARRIER_DEGREES, WORTH_A_DEGREE = (2, 3, 4, 6), 1.06  # The least gain in volume.
BARRIER_MARGINS = (0.012, 0.04)  # The fall in L for each unit of length. The second is easier to prove.
BARRIER_SAMPLES, BARRIER_ROWS, BARRIER_NEW_ROWS = 2000, 300, 60  # Of states; of each soft condition; in each round.
BARRIER_EXTREMES = 4  # Corners of what is uncertain.
BARRIER_FACES = 0.5  # Half of some samples are drawn from ranges this much wider at each end, and clipped.
BARRIER_STEPS, BARRIER_STRIDE = 150, 0.025  # Of a simulated path.
BARRIER_DEPTH, BARRIER_NEAR, BARRIER_ROOM = 0.3, 0.05, 0.002  # From a wall: far, near, and the least that is kept.
BARRIER_INWARD = 0.05  # The least slope at which the field enters a wall that the region may touch.
BARRIER_NEWTON_STEPS = 5
BARRIER_FIRMNESS = tuple(100 * 1.5**k for k in range(16))  # The multiplier over the previous L, in each round.
BARRIER_FEWEST_ROUNDS = 4
BARRIER_PRICE = 3.0  # Of a rise in L away from the edge, beside the mean of L.
BARRIER_LARGEST_WEIGHT = 1000.0
WORK_PER_BARRIER = 6 * SECOND


def gram_matrix_for(work: float) -> int:
    """The size of the largest one that is solved in about that much."""
    return min(LARGEST_GRAM_MATRIX, int((work / 1000) ** 0.25))


def work_of_a_round(edges: int, rows: int) -> int:
    """For the graph of a table's cells and the game on it."""
    return MILLISECOND + 25 * edges + 200 * rows


def template_share(other_ways: bool) -> float:
    """Of the time, until a template is proved."""
    return 0.5 if other_ways else 0.9


def improving(check: bool) -> float:
    """The share of the time left for work that only improves a proof, which must still be handed over and checked."""
    return 0.45 if check else 0.85
