"""A choice among actions must not need a state that is not measured.

A proof by cells shows that each certified state has an action that does its part. If which one that is depends on a
state with `measured = false`, no controller can make the choice, and the proof promises nothing.
"""

from collections.abc import Sequence

import numpy as np

from safeagent import budget
from safeagent.certificate import CellProof, Certificate
from safeagent.certificate.tube import LedToTable
from safeagent.check.steps.cells import offered
from safeagent.model import graph as g
from safeagent.model.core import Core

_AT_ONCE = 1_024  # Cells.


def chooses_by_measurement(certificate: Certificate) -> bool:
    """Whether a controller that is told only what is measured can follow this certificate, if that is valid.

    Any one of these is enough. None of them reads a hidden state, since no `when` may.

    1. Every action that is offered does its part. With two tasks an action must then last one sample, or the controller
       would have to see the goal being entered, to know when the next choice is due.
    2. There is one table, and among the rows that a measurement may stand for, an offered action does its part in all.
    3. One action is always offered, and does its part in every row that has any action.
    """
    core = certificate.formulation.core
    proofs = [proof.table if isinstance(proof, LedToTable) else proof for proof in certificate.tasks]
    tables = [proof for proof in proofs if isinstance(proof, CellProof)]
    if not tables or len(core.actions) == 1 or not any(x.hidden for x in core.states):
        return True
    # Beside a proof of the formulation's own function, a table counts only the best actions.
    any_will_do = all(task.require == "all" for task in core.tasks) and not certificate.own
    return (
        (any_will_do and (len(tables) == 1 or core.samples == 1))
        or (len(tables) == 1 and _rows_agree(core, tables[0]))
        or _one_serves(core, tables)
    )


def _rows_agree(core: Core, table: CellProof) -> bool:
    """Each cell that has an action is stretched along the hidden axes, and held against all that it then meets."""
    cells, tree, hidden = table.cells, table.cells.tree, np.array([x.hidden for x in core.states])
    unknown = hidden if cells.axes is None else np.asarray(cells.axes[:, hidden].any(1))
    if not unknown[tree.axes[tree.axes >= 0]].any():
        return True
    used = np.asarray(cells.keeps.any(1))
    low, high = (corner[used] for corner in tree.leaves())
    low = np.where((tree.low < low) & (low < high), np.nextafter(low, np.inf), low)  # A cut belongs to the cell below.
    low[:, unknown], high[:, unknown] = -np.inf, np.inf
    low, high = np.hsplit(np.unique(np.hstack([low, high]), axis=0), 2)
    for start in range(0, len(low), _AT_ONCE):
        budget.consult()
        part = slice(start, start + _AT_ONCE)
        box, leaf = tree.meeting(low[part], high[part])
        common = np.ones((len(low[part]), len(core.actions)), bool)
        np.logical_and.at(common, box[used[leaf]], table.descends[leaf[used[leaf]]])
        if not all(test is g.TRUE for test in offered(core, common)[0]):
            return False
    return True


def _one_serves(core: Core, tables: Sequence[CellProof]) -> bool:
    return any(
        action.when is g.TRUE and all(table.descends[table.cells.keeps.any(1), a].all() for table in tables)
        for a, action in enumerate(core.actions)
    )
