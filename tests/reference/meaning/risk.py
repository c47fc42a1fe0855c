"""Risks and durations under finite noise, exactly: by trying every action against every disturbance and draw."""

import itertools
import math
from functools import cache

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.moment import law_of
from tests.reference.meaning.system import TIME, Draw
from tests.reference.meaning.task import Outcome

FAILED, ARRIVED = "failed", "arrived"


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


def extremes_of(system):
    """Each combination of the ends of what is uncertain."""
    ends = [[(w.name, w.low), (w.name, w.high)] for w in system.uncertain]
    return [dict(picked) for picked in itertools.product(*ends)]


class Chances:
    """A map that does not read the time. A state is a tuple of values, and sensors and actuators make no error.

    The agent chooses an action by the state. In each sample the worst extreme is then chosen, and then noise is drawn.
    """

    def __init__(self, task):
        self.task, self.system = task, task.system
        self.draws, self.extremes = draws_of(task.system), extremes_of(task.system)
        self.after, self.offered = cache(self._after), cache(self._offered)

    def named(self, state):
        return {x.name: value for x, value in zip(self.system.states, state, strict=True)} | {TIME: a.ZERO}

    def _offered(self, state):
        return [action for action in self.system.actions if self.system.offered(action, self.named(state))]

    def _after(self, state, action, extreme, draw, ends_action):
        """Where one sample leads, given the numbers of an extreme and a draw."""
        outcome, values = Outcome(self.named(state)), self.extremes[extreme] | self.draws[draw][0]
        self.task.sample(outcome, law_of(self.system, action), Draw(values))
        if outcome.faults or (ends_action and not (outcome.arrived or self.system.in_range(outcome.state))):
            return FAILED
        return ARRIVED if outcome.arrived else tuple(outcome.state[x.name] for x in self.system.states)

    def expected(self, start, samples, failure=0, time_out=0, each_action=0):
        """The expected sum of these costs over so many samples. The agent lowers it or, under "all", raises it."""
        choose, whole = max if self.task.keys.get("require") == "all" else min, self.system.samples

        @cache
        def value(state, action, done):
            if state in (FAILED, ARRIVED) or done == samples:
                return failure if state == FAILED else 0 if state == ARRIVED else time_out
            if done % whole:
                return onward(state, action, done + 1)
            return choose((each_action + onward(state, own, done + 1) for own in self.offered(state)), default=failure)

        def onward(state, action, done):
            ends = done % whole == 0 or (done == samples and self.task.within is not None)
            return max(
                sum(
                    p * value(self.after(state, action, extreme, draw, ends), None if ends else action, done)
                    for draw, (_, p) in enumerate(self.draws)
                )
                for extreme in range(len(self.extremes))
            )

        return a.ZERO + (0 if self.task.in_goal(self.named(start)) else value(start, None, 0))
