"""The clocks and the budgets of episodes that spend a risk, and the kernels that keep them.

Each kernel acts on the episodes whose indices are in `rows`. Any other array that it takes is by place in `rows`,
unless its docstring says otherwise.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import EPS
from safeagent.compiling.jit import inline, lean_kernel
from safeagent.shield.memory import OUTSIDE, Status

Array = np.ndarray

NONE = -1  # In place of a fallback, a number of samples, or a limit on them.


class Ledger(NamedTuple):
    """Each has an entry for each episode."""

    statuses: Array
    violated: Array
    under_way: Array  # Between `decide` and `advance`.
    spare: Array
    spent: Array
    prices: Array  # (episodes, actions)
    actions: Array  # The latest.
    steps: Array  # How many actions have begun,
    decisions: Array  # how many proposals were decided on,
    samples: Array  # and how many samples have passed.


def new_ledger(episodes: int, actions: int) -> Ledger:
    return Ledger(
        statuses=np.full(episodes, int(Status.NOT_FINITE)),
        violated=np.zeros(episodes, bool),
        under_way=np.zeros(episodes, bool),
        spare=np.zeros(episodes),
        spent=np.zeros(episodes),
        prices=np.zeros((episodes, actions)),
        actions=np.zeros(episodes, np.int64),
        steps=np.zeros(episodes, np.int64),
        decisions=np.zeros(episodes, np.int64),
        samples=np.zeros(episodes, np.int64),
    )


class Fault(IntEnum):
    """Why a kernel changed nothing."""

    NO_SUCH_ACTION = -1
    OUT_OF_TURN = -2
    NO_PROMISE = -3


class Decision(IntEnum):
    PASSED = 0
    FALLBACK = 1
    RUNS_ON = 2
    TOO_RISKY = 3


class Transition(IntEnum):
    """What the monitor is to make of one."""

    UNWATCHED = 0
    TESTED = 1
    OVERRAN = 2
    NOT_FINITE = 3


@lean_kernel
def classify(states: Array, tests: Array, whole: Array, saturation: Array, statuses: Array) -> None:
    """The Status that is sure of each state. A test that is NaN is open, and the run is then taken to go on.

    The tests are whether the state is safe, in the goal, in range, and has an L that is low enough.
    """
    for row in range(len(states)):
        finite, in_range = True, tests[row, 2] != 0
        for k in range(states.shape[1]):
            x = states[row, k]
            finite = finite and math.isfinite(x)
            in_range = in_range and saturation[0, k] <= x <= saturation[1, k] and (x == np.floor(x) or not whole[k])
        if not finite:
            statuses[row] = Status.NOT_FINITE
        elif tests[row, 0] == 0:
            statuses[row] = Status.UNSAFE
        elif tests[row, 1] == 1:
            statuses[row] = Status.GOAL
        elif not in_range:
            statuses[row] = Status.OUT_OF_RANGE
        else:
            statuses[row] = Status.UNCERTIFIED if tests[row, 3] == 0 else Status.CERTIFIED


@lean_kernel
def set_prices(ledger: Ledger, rows: Array, prices: Array, offered: Array) -> None:
    """A price is infinite if the action is not offered, and else 0 once the promise has ended. An episode that can
    afford no action has failed."""
    for at in range(len(rows)):
        row = rows[at]
        choosing, affords = ledger.statuses[row] == Status.CERTIFIED, False
        for action in range(prices.shape[1]):
            price = prices[at, action] if choosing else 0.0
            ledger.prices[row, action] = price if offered[at, action] == 1 else math.inf
            affords = affords or ledger.prices[row, action] <= ledger.spare[row]
        if choosing and not affords:
            ledger.statuses[row] = Status.UNCERTIFIED


@inline
def _is_refused(ledger: Ledger, row: int, stops: bool) -> bool:
    return bool(ledger.statuses[row] >= OUTSIDE or (stops and ledger.violated[row]))


@inline
def _allows(ledger: Ledger, row: int, action: int, stops: bool, fallback: int) -> bool:
    if _is_refused(ledger, row, stops):
        return action == fallback
    if ledger.statuses[row] == Status.RUNNING:
        return bool(action == ledger.actions[row])
    return bool(ledger.prices[row, action] <= ledger.spare[row])


@lean_kernel
def first_refused(ledger: Ledger, rows: Array, stops: bool) -> int:
    """An episode to which the guarantee does not apply, or NONE. With `stops`, a violation ends the guarantee."""
    for at in range(len(rows)):
        if _is_refused(ledger, rows[at], stops):
            return int(rows[at])
    return NONE


@lean_kernel
def fill_masks(ledger: Ledger, rows: Array, stops: bool, fallback: int, masks: Array) -> None:
    for at in range(len(rows)):
        for action in range(masks.shape[1]):
            masks[at, action] = _allows(ledger, rows[at], action, stops, fallback)


@inline
def _in_place_of(ledger: Ledger, row: int, proposal: int, stops: bool, fallback: int) -> int:
    """The proposal if it is allowed or nothing is, and otherwise the cheapest action that is allowed."""
    if _allows(ledger, row, proposal, stops, fallback):
        return proposal
    chosen = proposal
    for action in range(ledger.prices.shape[1]):
        cheaper = chosen == proposal or ledger.prices[row, action] < ledger.prices[row, chosen]
        if cheaper and _allows(ledger, row, action, stops, fallback):
            chosen = action
    return chosen


@lean_kernel
def decide(ledger: Ledger, rows: Array, stops: bool, fallback: int, actions: Array, decisions: Array) -> int:
    """Replace each proposal in `actions`, which is by episode, with what is executed, and pay for that.

    Returns a Fault, or else the number of decisions that are not PASSED.
    """
    for at in range(len(rows)):
        if not 0 <= actions[rows[at]] < ledger.prices.shape[1]:
            return Fault.NO_SUCH_ACTION.value
        if ledger.under_way[rows[at]]:
            return Fault.OUT_OF_TURN.value
        if fallback == NONE and _is_refused(ledger, rows[at], stops):
            return Fault.NO_PROMISE.value
    noted = 0
    for at in range(len(rows)):
        row = rows[at]
        if ledger.under_way[row]:  # It is listed twice.
            continue
        action, running = (
            _in_place_of(ledger, row, actions[row], stops, fallback),
            ledger.statuses[row] == Status.RUNNING,
        )
        if _is_refused(ledger, row, stops):
            decisions[at] = Decision.FALLBACK
        else:
            if action != actions[row]:
                decisions[at] = Decision.RUNS_ON if running else Decision.TOO_RISKY
            if ledger.statuses[row] == Status.CERTIFIED:
                left = ledger.spare[row] - ledger.prices[row, action]
                ledger.spare[row] = left - EPS * left
                ledger.spent[row] += ledger.prices[row, action]
        noted += decisions[at] != Decision.PASSED
        actions[row] = ledger.actions[row] = action
        ledger.under_way[row] = True
        ledger.steps[row] += not running
        ledger.decisions[row] += 1
    return noted


@lean_kernel
def advance(
    ledger: Ledger, rows: Array, found: Array, samples: int, each: int, limit: int, at_the_limit: int, seen: Array
) -> int:
    """So many `samples` have passed, or NONE for the rest of the action, and led to states with the Status `found`.

    An action has `each` samples. A run that is still going after `limit` of them gets the Status `at_the_limit`.
    Writes a Transition in `seen`. Returns a Fault, or else the number of those that are not TESTED.
    """
    for at in range(len(rows)):
        if not ledger.under_way[rows[at]]:
            return Fault.OUT_OF_TURN.value
    for at in range(len(rows)):
        row = rows[at]
        if not ledger.under_way[row]:  # It is listed twice.
            continue
        left = each - ledger.samples[row] % each
        passed = left if samples == NONE else samples
        ledger.samples[row] += passed
        ledger.under_way[row] = False
        if ledger.statuses[row] >= Status.GOAL:
            continue
        ledger.statuses[row] = found[at]
        if found[at] == Status.CERTIFIED and limit != NONE and ledger.samples[row] >= limit:
            ledger.statuses[row] = at_the_limit
        elif found[at] == Status.CERTIFIED and passed < left:
            ledger.statuses[row] = Status.RUNNING
        if ledger.violated[row]:
            continue
        if passed > left:
            seen[at] = Transition.OVERRAN
        elif found[at] == Status.NOT_FINITE:
            seen[at] = Transition.NOT_FINITE
        elif passed == 1:
            seen[at] = Transition.TESTED
    others = 0
    for at in range(len(rows)):
        others += seen[at] != Transition.TESTED
    return others
