"""Where a sensor leaves open which of two tasks applies, an action must serve both. This shows that one does.

Each task is proved by itself, so the certificate does not. A table from `synthesize` is a single proof.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Tree
from safeagent.check.steps.cells import offered
from safeagent.check.steps.matrices import rotated
from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.numeric.bisect import bisect
from safeagent.numeric.enclose import enclose, record
from safeagent.shield.judge import undecided
from safeagent.shield.rule import Rule

Array = np.ndarray
_MOST_BOXES = 3_000_000
_ADVICE = "`safeagent synthesize` gives a certificate that covers this."


class _Boxes(NamedTuple):
    low: Array
    high: Array
    nodes: Array  # (boxes, 2): where each box has got to in each task's tree.

    def only(self, rows: Array) -> "_Boxes":
        return _Boxes(*(column[rows] for column in self))


def require_handover(rule: Rule) -> None:
    """Raise ModelError unless a measurement near the goal always leaves an action, which is proved to its end."""
    if (doubtful := undecided(rule)) is g.FALSE:
        return
    opening = f'"{rule.core.property}" goes on in the goal, and the sensor can leave open whether that was entered.'
    if rule.core.samples > 1:
        raise ModelError(
            f"{opening} An action of {rule.core.samples} samples would then run on past where its proof stops. Make "
            f"timing.duration one sample, and prove it again. Or {_ADVICE}"
        )
    for point in _torn(rule, doubtful):
        where = ", ".join(f"{x.name} = {value:.6g}" for x, value in zip(rule.core.states, point, strict=True))
        raise ModelError(
            f"{opening} Near {where} no action is proved both to descend from outside it and to keep from inside. Add "
            f"one that does both, and prove it again. Or {_ADVICE}"
        )


def _torn(rule: Rule, doubtful: g.Expr) -> Iterator[Array]:
    """A measurement at which each task may have an action and they may share none, unless there is no such point."""
    core, cells = rule.core, [proof.cells for proof in rule.proofs]
    variables, back = (core.states, {}) if cells[0].axes is None else rotated(core.states, cells[0].axes)
    own = dict(zip(rule.state, g.substitute(core.symbols, back), strict=True))
    tests = g.substitute([*(rule.here(action.when) for action in core.actions), doubtful], own)
    tape, whole = record(tests, [z.symbol for z in variables]), np.array([z.integer for z in variables])
    frames = [np.eye(len(whole)) if part.axes is None else part.axes for part in cells]
    turn = None if np.array_equal(frames[0], frames[1]) else frames[1] @ np.linalg.inv(frames[0])
    root, reach = cells[0].tree, 2 * cells[0].slack * ~np.array([z.periodic for z in variables])
    boxes = _Boxes((root.low - reach)[None], (root.high + reach)[None], np.zeros((1, 2), int))
    scale, work = np.nan_to_num(root.high - root.low, posinf=1).clip(min=1e-300), 0
    while len(boxes.low):
        found = enclose(tape, boxes.low, boxes.high, blame=True)
        inner = [part.tree.axes[boxes.nodes[:, k]] >= 0 for k, part in enumerate(cells)]
        open_ = found.high[-1] > 0
        leaves = open_ & ~inner[0] & ~inner[1]
        leaves[leaves] = ~_served(
            rule, boxes.nodes[leaves], found.low[:-1].T[leaves] > 0, found.high[:-1].T[leaves] > 0
        )
        axes, _, low, high = bisect(boxes.low, boxes.high, leaves, np.ascontiguousarray(found.blame), scale, whole, 0.0)
        work += len(open_)
        certain = leaves & (found.low == found.high).all(axis=0) & (turn is None)
        if (lost := np.flatnonzero(certain | (axes == -2) | (open_ & (work > _MOST_BOXES)))).size:
            yield np.linalg.solve(frames[0], np.nan_to_num(boxes.low[lost[0]] / 2 + boxes.high[lost[0]] / 2))
        parts = [
            # A tree that cut no box is gone down again, since a half may miss the leaf that the whole met.
            _Boxes(low, high, boxes.nodes[leaves].repeat(2, axis=0) * [1, turn is None]),
            *_children(boxes.only(open_ & inner[0]), 0, cells[0].tree, None, whole),
            *_children(boxes.only(open_ & ~inner[0] & inner[1]), 1, cells[1].tree, turn, whole),
        ]
        boxes = _Boxes(*map(np.concatenate, zip(*parts, strict=True)))


def _served(rule: Rule, nodes: Array, sure: Array, possible: Array) -> Array:
    """For pairs of leaves: wherever each task has an action, they share one. The masks say what is offered."""
    seeks, holds = (p.descends[p.cells.tree.ranks[nodes[:, k]]] & possible for k, p in enumerate(rule.proofs))
    tests, index = offered(rule.core, seeks & holds)
    always = np.array([test is g.TRUE for test in tests], bool)[index]
    served: Array = always | (seeks & holds & sure).any(1) | (seeks <= holds).all(1) | (holds <= seeks).all(1)
    return served


def _children(boxes: _Boxes, task: int, tree: Tree, turn: Array | None, whole: Array) -> Iterator[_Boxes]:
    """The part of each box that a lookup sends to each child. A tree with axes of its own, `turn`, cuts no box."""
    nodes, rows = boxes.nodes[:, task], np.arange(len(boxes.nodes))
    axes, cuts = tree.axes[nodes], tree.cuts[tree.ranks[nodes]]
    for side in (0, 1):
        low, high, below = (column.copy() for column in boxes)
        below[:, task] = 2 * tree.ranks[nodes] + 1 + side
        if turn is None:
            end, edge = (
                (low, np.where(whole[axes], np.floor(cuts) + 1, np.nextafter(cuts, np.inf))) if side else (high, cuts)
            )
            end[rows, axes] = (np.maximum if side else np.minimum)(end[rows, axes], edge)
            met = low[rows, axes] <= high[rows, axes]
        else:
            ends = np.sort([turn[axes] * low, turn[axes] * high], axis=0)
            pad = 1e-9 * np.abs(ends).sum(axis=(0, 2))
            met = ends[1].sum(1) + pad > cuts if side else ends[0].sum(1) - pad <= cuts
        yield _Boxes(low, high, below).only(met)
