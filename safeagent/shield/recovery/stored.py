"""The plans that a certificate holds, in a table of plans. They were checked with it, and so need no tube now."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate import TaskProof
from safeagent.certificate.plans import Plans
from safeagent.compiling.procedure import procedure

Array = np.ndarray


class Stored(NamedTuple):
    """All are empty under any other proof."""

    axes: Array  # The tree.
    cuts: Array
    numbers: Array
    ranks: Array  # By cell,
    firsts: Array  # whose plan is the `actions` from its entry here to the next one.
    actions: Array


def new_stored(proof: TaskProof) -> Stored:
    parts: tuple[Array, ...] = (np.zeros(0),) * 6
    if isinstance(proof, Plans):
        tree, firsts = proof.tree, np.append(0, np.cumsum(proof.lengths))
        parts = (tree.axes, tree.thresholds, tree.ranks, proof.rank, firsts, proof.actions)
    axes, cuts, *whole = parts
    return Stored(np.array(axes, np.int64), np.array(cuts, float), *(np.array(part, np.int64) for part in whole))


@procedure
def fetch(stored: Stored, row: Array, actions: Array) -> tuple[int, int]:
    """Write the plan of a measurement's cell to `actions`. Returns its rank, which is -1 for none, and its length."""
    if not len(stored.axes):
        return -1, 0
    node = 0
    while stored.axes[node] >= 0:
        number = stored.numbers[node]
        node = 2 * number + (2 if row[stored.axes[node]] > stored.cuts[number] else 1)
    cell = stored.numbers[node]
    first, length = stored.firsts[cell], stored.firsts[cell + 1] - stored.firsts[cell]
    for k in range(length):
        actions[k] = stored.actions[first + k]
    return stored.ranks[cell], length
