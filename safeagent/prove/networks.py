"""What the prover looks for in an obligation that reads networks: their layers, and kinks that are nearly alike."""

from collections import Counter

import numpy as np

from safeagent import budget
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.relaxation.circuit import as_kink, kinks_of
from safeagent.model import graph as g
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule

_ACTIVATIONS = ("max", "min", "abs", "tanh", "exp", "erf")


def has_a_layer(ob: Obligation) -> bool:
    """Whether several activations each read a sum of the same terms."""
    activations = [node for node in g.order([*ob.given, ob.show]) if node.op in _ACTIVATIONS and not node.constant]
    read = Counter(terms for node in activations for terms in {arg.args for arg in node.args if arg.op == "sum"})
    return any(len(terms) > 1 and count >= schedule.NARROWEST_LAYER for terms, count in read.items())


def twins_in(ob: Obligation) -> tuple[tuple[int, int], ...]:
    """For each kink, an earlier one whose argument is nearly the same on sampled points, as in V and next(V)."""
    kinks = [as_kink(node) for node in kinks_of(ob)]
    if len(kinks) < 2:
        return ()
    low, high = np.array([v.box for v in ob.variables]).T
    points = np.random.default_rng(0).uniform(low, high, (schedule.TWIN_SAMPLES, len(low)))
    values = enclose(record([kink.x for kink in kinks], [v.symbol for v in ob.variables], 0), points, points).low
    free = {(kink.left, kink.right): list[int]() for kink in kinks}
    twins = []
    for place, kink in enumerate(kinks):
        budget.consult()
        others = free[kink.left, kink.right]
        distances = np.nan_to_num(abs(values[others] - values[place]).max(axis=1), nan=np.inf)
        if others and distances.min() < schedule.NEARNESS_OF_TWINS * np.ptp(values[place]):
            twins.append((place, others[distances.argmin()]))
        else:
            others.append(place)
    return tuple(twins)
