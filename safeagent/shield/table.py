"""A task's cells, in the one form that the rule reads, with equal rows and equal neighbours merged."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate import CellProof
from safeagent.model.core import Core

UNBOUNDED = -(2.0**127)  # The drop of an action that keeps, when no bound on it was proved.


class Table(NamedTuple):
    """A tree whose leaves name rows. Node 0 is the root.

    A row is a rank, then each action's least drop, then each action's greatest. The least is -inf for an action that
    does not keep, and +inf where keeping is all that is asked. With a table for L a drop is counted in ranks.
    """

    axes: np.ndarray  # By node: the axis that is cut, or -1 for a leaf.
    cuts: np.ndarray  # By node: its first child holds the points up to this, and the next node the others.
    links: np.ndarray  # By node: its first child, or the row of a leaf.
    rows: np.ndarray


def tabulate(proof: CellProof, core: Core) -> Table:
    """The proof must have been checked, since kernels check no index."""
    cells = proof.cells
    axes, inner = cells.tree.axes, np.flatnonzero(cells.tree.axes >= 0)
    rows, row_of_leaf = _distinct(_rows(proof, core))
    cuts, links = np.zeros(len(axes)), np.empty(len(axes), np.int64)
    cuts[inner], links[inner], links[axes < 0] = cells.tree.thresholds, 2 * np.arange(len(inner)) + 1, row_of_leaf
    return _depth_first(_merged(Table(axes.astype(np.int64), cuts, links, rows)))


def _rows(proof: CellProof, core: Core) -> np.ndarray:
    values, drops = proof.cell_values, proof.drops(core)
    keeps = proof.cells.keeps & (values >= 0)[:, None]
    least, most = np.where(keeps, drops.least, -np.inf), np.where(keeps, np.fmin(drops.most, np.inf), np.inf)
    if proof.uses_lyapunov:
        least[keeps] = np.fmax(least[keeps], UNBOUNDED)
    return np.column_stack([values, least, most]).astype(np.float32)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole = np.ascontiguousarray(rows).view(np.dtype((np.void, rows.itemsize * rows.shape[1])))[:, 0]
    _, first, inverse = np.unique(whole, return_index=True, return_inverse=True)
    return rows[first], inverse


def levels(table: Table) -> list[np.ndarray]:
    """The nodes at each depth."""
    found = [np.zeros(1, np.int64)]
    while len(first := table.links[found[-1][table.axes[found[-1]] >= 0]]):
        found.append(np.column_stack([first, first + 1]).ravel())
    return found


def _merged(table: Table) -> Table:
    """Turn each node whose leaves all share a row into a leaf, and drop what was under it."""
    axes, cuts, links, rows = table
    kept = np.ones(len(axes), bool)
    for level in reversed(levels(table)):
        parents = level[axes[level] >= 0]
        first = links[parents]
        alike = (axes[first] < 0) & (axes[first + 1] < 0) & (links[first] == links[first + 1])
        parents, first = parents[alike], first[alike]
        axes[parents], links[parents] = -1, links[first]
        kept[first] = kept[first + 1] = False
    links[axes >= 0] = (np.cumsum(kept) - 1)[links[axes >= 0]]
    return Table(axes[kept], cuts[kept], links[kept], rows)


def _depth_first(table: Table) -> Table:
    """The same tree with all that is under a node in one run, so that a look-up touches few lines of the cache."""
    axes, cuts, links, rows = table
    parents = [level[axes[level] >= 0] for level in levels(table)]
    under, place, children = np.zeros((3, len(axes)), np.int64)
    for nodes in reversed(parents):
        under[nodes] = 2 + under[links[nodes]] + under[links[nodes] + 1]
    children[0] = 1
    for nodes in parents:
        first, start = links[nodes], children[nodes]
        place[first], place[first + 1] = start, start + 1
        children[first], children[first + 1] = start + 2, start + 2 + under[first]
    order = np.empty_like(place)
    order[place] = np.arange(len(place))
    return Table(axes[order], cuts[order], np.where(axes < 0, links, children)[order], rows)
