"""All that passes between a batch of learners and whatever runs their problem.

A learner never calls the problem. It is told one event for each run, and answers with an action. So the same
compiled learner is driven by the simulator, by Gymnasium, or by a user's own loop.
"""

from typing import NamedTuple

import numpy as np

# What has just happened to a run. After the last three its trial is over.
NOTHING, STARTED, MOVED, ARRIVED, FAILED, TIMED_OUT = range(6)
ENDINGS = {"goal": ARRIVED, "failure": FAILED, "time limit": TIMED_OUT}


class Exchange(NamedTuple):
    """Arrays with one row for each run."""

    event: np.ndarray
    state: np.ndarray
    cost: np.ndarray  # Of the action that led here.
    mask: np.ndarray  # The actions to choose from. Never empty after STARTED or MOVED.
    learning: np.ndarray  # False in a test trial, where the learner acts greedily and changes nothing.
    action: np.ndarray  # The learner's answer. A driver that executes another one writes that here.


def new_exchange(runs: int, states: int, actions: int) -> Exchange:
    return Exchange(
        event=np.zeros(runs, np.int64),
        state=np.zeros((runs, states)),
        cost=np.zeros(runs),
        mask=np.ones((runs, actions), bool),
        learning=np.zeros(runs, bool),
        action=np.zeros(runs, np.int64),
    )
