"""Check a tree of cases: that no leaf holds a counterexample, and nor does what is clipped off the other nodes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import InvalidCertificate
from safeagent.certificate.cases import LEAF, Cases, CaseTree
from safeagent.check.jobs import Job, Portable, batches, require
from safeagent.check.steps.covers import unconfirmed
from safeagent.check.steps.enclosure import WORK_PER_CALL
from safeagent.check.steps.relaxation.backward import Multipliers, find_rows, multipliers_for
from safeagent.check.steps.relaxation.circuit import Circuit, Kind
from safeagent.check.steps.relaxation.forward import Forms, evaluate, forms_for
from safeagent.check.steps.relaxation.multipliers import Patience, Search, find_multipliers, search_for
from safeagent.check.steps.relaxation.refute import is_refuted, narrow
from safeagent.check.steps.relaxation.rows import Rows, count_of, rows_for, spread_sides
from safeagent.compiling.jit import lean_kernel
from safeagent.compiling.lane_arrays import allocate, in_blocks, in_lanes
from safeagent.compiling.lanes import LANES, some
from safeagent.model.core import Variable

_PATIENCE = Patience(margin=2.0**-34, steps=80, gives_up=False)  # The prover asks for more room, in fewer steps.
_LONGER_JOBS = 3  # Than those of other steps, since these may be sent to other machines.


class _Room(NamedTuple):
    sides: Any
    forms: Forms
    multipliers: Multipliers
    rows: Rows
    search: Search
    matrix: Any


class _Blocks(NamedTuple):
    """The boxes, which are narrowed in place, and where each is shown to hold no counterexample."""

    low: Any
    high: Any
    empty: Any


@lean_kernel
def _examine(
    circuit: Circuit, blocks: _Blocks, splits: np.ndarray, first: int, last: int, whole: bool, arrays: _Room
) -> None:
    room, (low, high, empty) = in_lanes(arrays), in_lanes(blocks)
    for block in range(first, last):
        spread_sides(arrays.sides, splits, block)
        evaluate(circuit, low[block], high[block], room.sides, room.forms)
        find_rows(circuit, room.forms, room.sides, room.multipliers, room.rows)
        count = count_of(room.rows)
        empty[block] = narrow(room.rows, count, room.forms, low[block], high[block])
        if whole and some(~empty[block]):
            find_multipliers(room.rows, count, room.search, ~empty[block], _PATIENCE)
            empty[block] = empty[block] | is_refuted(room.rows, count, room.search.weights, room.matrix)


def _work_of(circuit: Circuit) -> int:
    """Roughly how many steps of arithmetic one case takes."""
    n = circuit.inputs
    return (8 * len(circuit.gates) + 2 * len(circuit.operands)) * (n + 6) + 20 * (n + 4) ** 3


def examined(circuit: Circuit, cases: Cases, whole: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The corners of a box that holds the counterexamples in each case, and whether there are surely none.

    Unless the `whole` work is asked for, each row is read only by itself.
    """
    count, n, rows = len(cases.low), circuit.inputs, rows_for(circuit)
    sides, matrix = allocate(len(circuit.gates)), allocate(n + 1, n + 1)
    room = _Room(sides, forms_for(circuit), multipliers_for(circuit), rows, search_for(rows), matrix)
    blocks = _Blocks(in_blocks(cases.low), in_blocks(cases.high), allocate(-(-count // LANES), dtype=bool))
    stride, splits = 1 + WORK_PER_CALL // (LANES * _work_of(circuit)), np.ascontiguousarray(cases.splits)
    for first in range(0, len(blocks.empty), stride):
        budget.consult()
        _examine(circuit, blocks, splits, first, min(first + stride, len(blocks.empty)), whole, room)
    low, high = (ends.swapaxes(1, 2).reshape(-1, n)[:count] for ends in (blocks.low, blocks.high))
    return low, high, blocks.empty.reshape(-1)[:count]


def _doubtful_slabs(circuit: Circuit, cases: Cases, clips: np.ndarray) -> Iterator[Cases]:
    """What was clipped off these cases, where their own rows do not show that it holds no counterexample."""
    kept, (low, high, empty) = cases.clipped(clips), examined(circuit, cases, whole=False)
    rows, axes = np.nonzero((kept.low > low) & ~empty[:, None])
    slabs = cases.at(rows)
    slabs.high[np.arange(len(rows)), axes] = kept.low[rows, axes]
    yield slabs
    rows, axes = np.nonzero((kept.high < high) & ~empty[:, None])
    slabs = cases.at(rows)
    slabs.low[np.arange(len(rows)), axes] = kept.high[rows, axes]
    yield slabs


def _check_nodes(circuit: Circuit, cases: Cases, is_leaf: np.ndarray, clips: np.ndarray) -> None:
    clipped = clips.any(axis=(1, 2))
    slabs = _doubtful_slabs(circuit, cases.at(np.flatnonzero(~is_leaf)[clipped]), clips[clipped])
    low, high, splits = Cases.joined([cases.at(is_leaf), *slabs])

    def holds(which: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return examined(circuit, Cases(low, high, splits[which]))[2]

    for case in unconfirmed(holds, low, high, [Variable("real", None, None)] * circuit.inputs):
        raise InvalidCertificate(f"it does not hold on the box from {low[case].tolist()} to {high[case].tolist()}.")


def _packed(circuit: Circuit, tree: CaseTree, root: Cases, nodes: range) -> Job:
    first, last = np.searchsorted(tree.inner, [nodes.start, nodes.stop])
    is_leaf = tree.moves[nodes.start : nodes.stop] == LEAF
    return partial(
        _check_nodes, circuit, tree.cases(np.arange(nodes.start, nodes.stop), root), is_leaf, tree.clips[first:last]
    )


def by_relaxation(circuit: Circuit, variables: Sequence[Variable], tree: CaseTree) -> Iterator[Job]:
    """The circuit has no counterexample within the ranges. A whole variable is taken as real, which asks no less."""
    low, high = np.array([v.box for v in variables], float).reshape(-1, 2).T
    require(len(low) and np.isfinite(high - low).all(), "a tree of cases needs variables with finite ranges")
    tree.require_whole(circuit.inputs)
    kinds = circuit.gates["kind"][tree.moves[tree.inner]]
    require(((kinds == Kind.INPUT) | (kinds >= Kind.KINK)).all(), "a case is split on a gate that has no sides")
    for part in batches(len(tree), _work_of(circuit) // _LONGER_JOBS):
        yield Portable(partial(_packed, circuit, tree, Cases.whole(low, high), range(len(tree))[part]))
