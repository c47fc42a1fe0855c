"""What kernels look up in a certificate: the rank of a state's cell, and in a table of plans that cell's plan."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate import TaskProof
from safeagent.certificate.plans import Plans
from safeagent.certificate.tree import Tree
from safeagent.compiling.jit import subroutine

Array = np.ndarray


class RankedCells(NamedTuple):
    """A Tree, and a rank for each of its leaves. All are empty where there is no table."""

    axes: Array
    cuts: Array  # Tree.thresholds
    numbers: Array  # Tree.ranks
    ranks: Array


class Stored(NamedTuple):
    """The plans were checked with the certificate, and so need no tube now."""

    cells: RankedCells
    firsts: Array  # By cell, whose plan is the `actions` from its entry here to the next one.
    actions: Array


NO_CELLS = RankedCells(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


def ranked_cells(tree: Tree, rank: Array) -> RankedCells:
    parts = (tree.axes, tree.thresholds, tree.ranks, rank)
    return RankedCells(*(np.array(part, empty.dtype) for part, empty in zip(parts, NO_CELLS, strict=True)))


def new_stored(proof: TaskProof) -> Stored:
    if not isinstance(proof, Plans):
        return Stored(NO_CELLS, np.zeros(0, np.int64), np.zeros(0, np.int64))
    firsts = np.append(0, np.cumsum(proof.lengths, dtype=np.int64))
    return Stored(ranked_cells(proof.tree, proof.rank), firsts, np.array(proof.actions, np.int64))


@subroutine
def cell_of(cells: RankedCells, state: Array) -> int:
    node = 0
    while cells.axes[node] >= 0:
        number = cells.numbers[node]
        node = 2 * number + (2 if state[cells.axes[node]] > cells.cuts[number] else 1)
    return cells.numbers[node]


@subroutine
def fetch(stored: Stored, row: Array, actions: Array) -> tuple[int, int]:
    """Write the plan of a measurement's cell to `actions`. Returns its rank, which is -1 for none, and its length."""
    if not len(stored.firsts):
        return -1, 0
    cell = cell_of(stored.cells, row)
    first, length = stored.firsts[cell], stored.firsts[cell + 1] - stored.firsts[cell]
    for k in range(length):
        actions[k] = stored.actions[first + k]
    return stored.cells.ranks[cell], length
