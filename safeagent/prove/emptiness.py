"""Whether a question is empty, because nothing satisfies its givens. That is bad input, and no proof."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safeagent.certificate import Proof
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.steps.parts import generalised
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.parts import Splitter
from safeagent.prove.pointwise import Attempt


def is_empty(ob: Obligation, effort: Effort) -> bool:
    """Whether it can soon be shown that nothing satisfies the givens."""
    nothing = obligation(ob.variables, ob.given, g.FALSE)
    if not nothing.given:
        return False
    if any(v.parameter for v in nothing.variables):  # Each given, with those that read the same parameters.
        splitter = Splitter(nothing)
        parts = (generalised(nothing, g.FALSE, next(splitter.options(given))) for given in nothing.given)
        return any(is_empty(part, effort) for part in dict.fromkeys(parts))
    if nothing.variables and _is_met_near_the_middle(nothing):
        return False
    attempt = Attempt(nothing, replace(effort, method="auto"))
    if attempt.decide(schedule.GLANCE) is None and len(sampling.sample(nothing.variables, g.all_of(*nothing.given), 2)):
        return False
    return isinstance(attempt.decide(schedule.WORK_ON_A_GUESS), Proof)


def near_the_middle(variables: Sequence[Variable]) -> np.ndarray:
    """Points at all distances from the middle of the ranges. In many variables, uniform ones miss a set there."""
    whole, middle = np.array([v.integer for v in variables]), sampling.corners(variables, 1)[-1]
    low, high = np.array([[v.box for v in variables]]).repeat(schedule.PROBES_OF_A_SET, 0).transpose(2, 0, 1)
    points = sampling.toward(sampling.in_boxes(low, high, whole, np.random.default_rng(0)), middle, whole)
    return np.asarray(np.clip(points, low, high))


def _is_met_near_the_middle(ob: Obligation) -> bool:
    points = near_the_middle(ob.variables)
    return bool(enclose(record([g.all_of(*ob.given)], [v.symbol for v in ob.variables], 0), points, points).low.any())
