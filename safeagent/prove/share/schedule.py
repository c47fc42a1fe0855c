"""Every tuning constant of the search for a share. No proof depends on them."""

SECONDS = 100  # With no timeout.
TURN_OF_ALL_STARTS = 0.15  # Of the time.
TURN_OF_A_METHOD = 0.85  # Of what is left, unless it is the last.
HARD_TO_BEAT = 0.95  # No other method is tried after such a share.
SEARCHING = 0.55  # Of a method's time. The rest is for the check.
CLOSE_ENOUGH = 1e-3  # A search ends once it can add no more than this part to its share,
LEAST_SHARE = 1e-4  # or no more than this share.

MOST_BOXES = 1000  # In a narrowed `start`.
CUTS_FOR_EACH_BOX = 8
NOT_WORTH_NAMING = 2e-4  # Of a share: the smallest boxes, which together hold no more, are left out.
TESTS_OF_A_CONDITION = 40_000
MARGIN = 1e-9  # Kept from the edge of a set, in parts of the size of the numbers.

DOUBT_OF_A_FAILING_MIDDLE = 1 / 3  # A box whose middle fails is worth this much of what it was.
FLATTEST_AT_A_WALL = 4  # The narrowest tube may come from cutting a state that the wall does not read.
MOST_CUTS_OF_CONSTANTS = 6
RETURNS_TO_LEAD_IN = 3  # A start has so many times as long to enter a set as that takes to return.

FLOW_STEPS, WEIGHT_OF_FLOW = 60, 0.5  # How far lost starts are followed through a table, and the power of their mass.
CELLS_FOR_ALL_PURPOSES = 20_000  # With more, a table that certifies something is cut for the starts alone.
LOST_TO_BOXES = 0.005  # A table aims so far above the share that is enough.

SAMPLED_STARTS = 512
SEEDS, NESTED_TRIES = 3, 7
SIZE_OF_A_SEED = 1e-6  # Of the volume of the starts.
