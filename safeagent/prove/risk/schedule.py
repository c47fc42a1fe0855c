"""How hard a risk is tried for. Work is counted in estimated nanoseconds, so that no result depends on a clock."""

import math
from fractions import Fraction

SECOND = 10**9

# The cost of one sample of value iteration: in all, and for each box, entry of a sum, and slot.
WORK_OF_A_SAMPLE, WORK_OF_A_BOX, WORK_OF_A_TERM, WORK_OF_A_SLOT = 40_000, 14, 0.3, 25
WORK_OF_A_STEP_IMAGE, WORK_OF_A_FLOW_IMAGE = 250, 700  # For each box, once; for a flow, times its states.
WORK_OF_A_BIN = 30_000

FIRST_CELLS, FIRST_BINS = 16, 8
WORK_ON_PROPORTIONS = SECOND // 16  # Grids up to this cost are compared, to see which state needs the cells most.
WORK_ON_A_TIGHT_BOUND = 6 * SECOND // 10  # The first grid that may be the answer.
GROWTH = 4  # In work, from then on.
# A proof is tightened on the next grid if its own lowered the bound by this factor, and left it above NEGLIGIBLE.
GAIN_WORTH_MORE, NEGLIGIBLE, MOST_WORK_TO_TIGHTEN = 2.5, 1e-9, 10 * SECOND
MOST_WORK = 70 * SECOND
MOST_BOXES = 30_000_000

# With no time limit, value iteration is priced at first as so many actions. It stops when a quarter more of them
# lowers the risk by less than SETTLED.
FIRST_SWEEPS, MOST_SWEEPS, SETTLED = 100, 200_000, 0.02
SPARE_STEPS = 0.05  # The expected steps are summed until a further action adds less than this.

LEAST_REACH, TAIL_SHARE = 8, 1e-6  # In deviations; and the share of the risk that one draw's tails may take.
SUBSTEPS = (1, 2, 4, 8, 16, 32)

# For a loop that is nearly linear: how far the box reaches, in units of the reach of the noise.
BOX_SCALES = (1.0, 1.6, 4.0, 0.75, math.inf)
SAMPLES_TO_FORECAST = 2_000
SAMPLES_TO_A_GOAL = (4, 16, 64, 256, 1024, 4096)

# For the task's own function.
WORK_ON_A_FORMULA, WORK_ON_A_LEMMA = 20 * SECOND, 3 * SECOND
ROOM_BELOW_A_WALL, ROOM_ABOVE_A_DRIFT, ROOM_ABOVE_A_BINNED_DRIFT = Fraction(1, 1000), Fraction(1, 50), Fraction(1, 5)
MORE_ROOM_ABOVE_A_DRIFT = (Fraction(19, 20), Fraction(3, 4), Fraction(1, 2), Fraction(1, 4))
DRIFT_TRIES, DRIFT_SAMPLES, DRIFT_PROBES = 6, 1024, 32
JOINT_BINS, BULK = 10, 3  # So many bins cover the noise, or if it is normal, this many deviations of it.
BONUSES = (Fraction(0), Fraction(1, 10), Fraction(1, 3), Fraction(1))  # As shares of L at the start.
SMALL_REMAINDER = 1e-5  # Of a flow's Taylor polynomial, as a share of how far a state may travel in a sample.

DIGITS = 3  # Bounds are stated to so many, rounded up.
