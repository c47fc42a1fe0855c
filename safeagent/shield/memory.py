"""An episode's memory: one array of doubles, which its caller owns. Zeros start an episode.

Only memory[:CARRIED] matters from one decision to the next if the monitor is not wanted, so that is all a search
node has to store. Each of those entries stays 0 unless the shield's settings or its task read it, but for STEP.
"""

from enum import IntEnum
from fractions import Fraction
from functools import cached_property

from safeagent.check.realtime.sensing import SINGLE as SINGLE
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import Expr

STEP = 0  # The actions started so far.
SPENT = 1  # The part of the budget used.
ARRIVED = 2  # 1 once the goal has been entered, and 1/2 if the sensor leaves that open.
CARRIED = 3

# The caller may set these.
COIN = 3  # With `probability`: a fresh uniform number in [0, 1) before each observation. 0 forces descent.
ROUNDING = 4  # The relative error of a state that passed through a shorter float.

# An observation writes these.
STATUS = 5
BREACH = 6  # What the monitor found in the last transition.
BROKEN = 7  # 1 from the first breach on.
VALUE = 8  # L, or the rank.
LOWEST, HIGHEST = 9, 10  # What the monitor takes to be bounds on it.
PHASE = 11  # The task that the next action must serve: 0, 1, or 1/2 for both.
REQUIRED = 12  # The least drop in L for which an input may be held for one sample.

# These describe the action under way.
PROPOSAL = 13  # An action, or HELD.
ACTION = 14
DROP = 15  # For a held input, its proved drop.
SAMPLES_HELD = 16
LEFT = 17  # The samples that the action has still to run.
ELAPSED = 18  # The samples between the last two observations.
PROMISED = 19  # 1 if the proof covers it.
CEILING, FLOOR = 20, 21  # Bounds on L at its end.
FORECAST = 22  # 1 if the box from `low` to `high` holds the next sample.

UNSETTLED = 23  # 1 if intervals left a test or a law open, so that it must be worked out thoroughly.
TOO_FAR = 24  # 1 if an episode that began here could miss the deadline.

ALLOWED = 25  # memory[ALLOWED + a] is 1 if the action a is allowed, and 0 if not. The state follows.

HELD = -1  # In place of an action: the inputs in the memory, for one sample.
WHOLE_ACTION = 1e18  # In place of a number of samples.


class Status(IntEnum):
    """Where a state is. From NOT_FINITE on it is outside the certified region, and nothing is promised."""

    CERTIFIED = 0
    HOLDING = 1  # In the goal, under a task that goes on there.
    RUNNING = 2  # Within an action, which is the only one allowed.
    GOAL = 3  # The promise has been kept and has ended. Every offered action is allowed.
    NOT_FINITE = 4
    OUT_OF_RANGE = 5
    UNSAFE = 6
    UNCERTIFIED = 7


class Breach(IntEnum):
    """How a transition contradicts the certificate."""

    NONE = 0
    LEFT = 1
    ROSE = 2
    FELL = 3
    STRAYED = 4
    ESCAPED = 5
    OVERRAN = 6


OUTSIDE = int(Status.NOT_FINITE)
BREACH_UNIT = 8  # A kernel that observes returns a Status plus this times a Breach.
WRONG_MODE = 1024  # From a kernel that did nothing, since the floating-point mode is not the default one.

REASONS: dict[str, str] = {
    Status.NOT_FINITE.name: "the state is not finite",
    Status.OUT_OF_RANGE.name: "the state is outside its ranges, or not whole where it must be",
    Status.UNSAFE.name: "the state is unsafe",
    Status.UNCERTIFIED.name: "the state is outside the certified region",
    Breach.ESCAPED.name: "the state left the goal, where it was to remain",
    Breach.ROSE.name: "the Lyapunov function ended higher than was proved",
    Breach.FELL.name: "the Lyapunov function ended lower than was proved",
    Breach.STRAYED.name: "the state is not one that the model can reach",
    Breach.OVERRAN.name: "the action or the inputs ran for more samples than was proved",
}


class Layout:
    """Where the vectors lie that follow the fixed entries, and a variable for each entry."""

    def __init__(self, states: int, inputs: int, actions: int, tables: int, tests: int) -> None:
        self.size = ALLOWED
        self.allowed = self._take(actions)
        self.state = self._take(states)
        self.inputs = self._take(inputs)
        self.low, self.high = self._take(states), self._take(states)  # The forecast.
        self.tests = self._take(tests)  # Comparisons and floors at the state, as exact arithmetic has them.
        self.points = [self._take(states) for _ in range(tables)]  # What is looked up in each table,
        self.rows = [self._take(1 + 2 * actions) for _ in range(tables)]  # and what is found: see Table.

    def _take(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    @cached_property
    def variables(self) -> list[Expr]:
        return [g.var(f"memory {index}") for index in range(self.size)]  # No user's name has a space.

    def read(self, entries: range) -> list[Expr]:
        return self.variables[entries.start : entries.stop]


def usual_tolerance(core: Core) -> Fraction:
    """How far a monitor lets a plant be from the model by default: a map's rounding, an integrator's error."""
    return core.tolerance or Fraction(1, 10**9 if core.time == "step" else 10**6)
