"""Every tuning constant of the prover. None bears on soundness: they decide only what is found, and how soon.

Work is in nominal nanoseconds (numeric/tape.py), which are counted and never read from a clock.
"""

from fractions import Fraction

MILLISECOND = 10**6
SECOND = 1000 * MILLISECOND

# A whole attempt.
MEMORY = 2 * 10**9  # Bytes, unless the caller says otherwise.
PATIENCE = 120 * SECOND  # With no timeout, an obligation is given up after this much work.
FIRST_TURN_OF_A_CLAIM = 200 * MILLISECOND

# Sharing boxes among threads.
SHORTEST_CHUNK = 2 * MILLISECOND  # Less is not worth a thread's while.
LONGEST_CHUNK = 20 * MILLISECOND
CHUNKS_PER_JOB = 6

# Bounds on noise, in deviations or half-widths, that are tried in turn. A smaller one is easier, and less likely.
GAUSSIAN_BOUNDS = (Fraction(4), Fraction(1), *(Fraction(1, 8**k) for k in range(1, 8)))
UNIFORM_BOUNDS = (Fraction(1, 2), *GAUSSIAN_BOUNDS[2:])
TABLE_BOUNDS = (Fraction(4), Fraction(1, 2), Fraction(1, 16))
REFUTING_BOUNDS = (Fraction(4), Fraction(64), Fraction(4096))  # The likeliest harmful draw is reported.
WORK_PER_NOISE_BOUND = 20 * SECOND

# The largest level.
LEVEL_MARGIN = Fraction(3, 10_000)  # How far below the lowest failure the first level lies.
LEVEL_TRIES = 24
LEVEL_BISECTIONS = 4
WORK_PER_LEVEL = 1500 * MILLISECOND  # A level that takes more is given a wider margin.
SHARE_ABOVE_OWN_LEVEL = 0.7  # Of the time, before the formulation's own level has its turn.
SHARE_FOR_LOWEST_FAILURE = 0.6

# Synthesis.
ROUND_PER_PARTITION = 3  # The memory that a round takes, in sizes of the partition that it cuts.


def improving(check: bool) -> float:
    """The share of the time left for work that only improves a proof, which must still be handed over and checked."""
    return 0.45 if check else 0.85
