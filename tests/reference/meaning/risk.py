"""The least risk, exactly: under finite noise and a time limit, by trying every action against every draw."""

import itertools
import math
from functools import cache

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.system import TIME, Draw


def draws_of(system):
    """Each combination of the values of the noises, with its probability."""
    choices = []
    for name, entry in system.tables["noise"].items():
        values = [system.constants.number(value) for value in entry["finite"]]
        weights = [system.constants.number(weight) for weight in entry.get("weights", [1] * len(values))]
        choices.append([(name, z, weight / sum(weights)) for z, weight in zip(values, weights, strict=True)])
    return [
        ({name: z for name, z, _ in picked}, math.prod(p for *_, p in picked)) for picked in itertools.product(*choices)
    ]


def least_risk(task, start, disturbances=({},)):
    """The agent chooses an action by the state. Then the worst of `disturbances` is chosen, and then noise is drawn.

    Under require = "all" the agent chooses the worst action that is offered. Each action is one sample.
    """
    system, draws = task.system, draws_of(task.system)
    choose = max if task.keys.get("require") == "all" else min

    @cache
    def risk(values):
        state = dict(values)
        if task.in_goal(state):
            return a.ZERO
        if a.sign(task.within - state[TIME]) <= 0:
            return a.ONE if "goal" in task.keys else a.ZERO
        offered = [action for action in system.actions if system.offered(action, state)]
        worst = [max(expected(state, action, chosen) for chosen in disturbances) for action in offered]
        return choose(worst, default=a.ONE)

    def expected(state, action, chosen):
        outcomes = [(task.act(action, state, [Draw(chosen | noise)]), p) for noise, p in draws]
        return sum(p * (a.ONE if after.faults else risk(tuple(after.state.items()))) for after, p in outcomes)

    return risk(tuple(start.items()))
