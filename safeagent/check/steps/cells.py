"""Cells, and what each action does from them. These are the rows that a shield will act on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safeagent.certificate import InvalidCertificate, TaskProof, Tree
from safeagent.check.jobs import Job, batches, require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import Program, can_integrate, near_seams, program
from safeagent.check.rules.shear import along_axes, sheared
from safeagent.check.rules.switches import lifted, sharp
from safeagent.check.steps.arithmetic import down, enclose, up
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.flow import Run
from safeagent.check.steps.matrices import rotated
from safeagent.check.steps.pointwise import leaves
from safeagent.model import algebra, exact
from safeagent.model import graph as g
from safeagent.model.branches import is_tautology
from safeagent.model.calculus import Derivative, difference
from safeagent.model.core import Core, Task, Variable
from safeagent.model.graph import ZERO, Expr

MAX_PARTS = 4096


class Frame(NamedTuple):
    """A task in the coordinates of its cells."""

    variables: tuple[Variable, ...]
    slack: np.ndarray  # The margin a cell needs, for sensor error and, with axes, for a state in single precision.
    need: Expr  # The states that need an action.
    back: dict[Expr, Expr]  # Each state in these coordinates.
    lyapunov: Expr

    @property
    def constraints(self) -> list[Expr]:
        return [part for part in g.conjuncts(self.need) if g.is_atom(part) and not g.is_affine(part.args[0])]


def frame(core: Core, task: Task, level: Fraction | None, axes: np.ndarray | None) -> Frame:
    slack = np.array([-exact.float_below(-state.sensor) for state in core.states])
    need, L = near_seams(core, [o.in_need(core, task, level), task.lyapunov or ZERO])
    if axes is None:
        return Frame(core.states, slack, g.with_gaps(need, sharp), {}, sharp(L))
    require(not any(s.periodic or s.saturate for s in core.states), "these states allow no change of axes")
    variables, back = rotated(core.states, axes)
    size = np.abs([state.box for state in core.states]).max(1) + slack
    tidy = algebra.expanded(g.substitute([L], back)[0])
    c, others = o.level_of(task, level), g.substitute([o.in_need(core, replace(task, lyapunov=None), None)], back)[0]
    need = g.all_of(g.TRUE if c is None else g.le(tidy, c), others)
    return Frame(variables, up(abs(axes) @ (slack + 2.0**-23 * size)) * (1 + 2.0**-40), need, back, tidy)


def step_roots(
    core: Core, task: Task, view: Frame, axes: np.ndarray | None, level: Fraction | None, delta: Fraction | None
) -> list[Expr]:
    """For each action of a one-step map, four roots: keeps, descends, enters the goal, and the change in L."""
    L, change, roots = g.var("value of L"), g.var("change in L"), []
    for action in core.actions:
        steps = [y - x for x, y in zip(core.symbols, near_seams(core, o.successor(core, action)), strict=True)]
        if axes is not None:
            steps = g.substitute(
                [g.total(zip(map(Fraction, row), steps, strict=True)) for row in axes.tolist()], view.back
            )
        moved = difference(view.lyapunov, {z.symbol: dz for z, dz in zip(view.variables, steps, strict=True)})
        conditions = near_seams(core, [*o.step_conditions(core, task, action, level, delta, L, change)])
        found = g.substitute([*conditions, change], view.back | {L: view.lyapunov, change: moved})
        roots += lifted(o.assume(g.conjuncts(view.need), found), 3)
    return roots


def flow_of(
    core: Core, plan: Program, view: Frame, axes: np.ndarray | None, shear: bool, derivative: Derivative
) -> Program:
    """`plan` as it is run from the cells of `view`, whose coordinates it calls by the names of the states."""
    if axes is None:
        return sheared(core, plan, derivative) if shear else plan
    names = {z.symbol: x for z, x in zip(view.variables, core.symbols, strict=True)}
    back = dict(zip(view.back, g.substitute(list(view.back.values()), names), strict=True))
    return along_axes(core, plan, axes.tolist(), back, derivative)


def never_above(core: Core, L: Expr, c: float) -> bool:
    """Whether one enclosure shows that L <= c throughout the ranges."""
    box = np.array([state.box for state in core.states]).T[:, :, None]
    return bool(enclose([L], core.symbols, box[0], box[1], len(core.states))[0].high[0] <= c)


def with_margin(
    variables: Sequence[Variable], slack: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cells widened by `slack`, but not past the end of a range unless it is the seam of an angle."""
    if not slack.any():
        return low, high
    least, most = np.array([(-np.inf, np.inf) if v.periodic else v.box for v in variables]).T
    low, high = np.where(slack > 0, down(low - slack), low), np.where(slack > 0, up(high + slack), high)
    return np.clip(low, least, most), np.clip(high, least, most)


def shards_of(
    slack: np.ndarray, count: int, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pieces that cover each box. However small a cell is, its margin is not, so this is the way to tighten it."""
    require(
        count > 0 and count ** max(1, int((slack > 0).sum())) <= MAX_PARTS, "the cells are cut into too many shards"
    )
    with np.errstate(invalid="ignore"):
        cuts = [
            low,
            *(np.clip(np.nan_to_num(low + (high - low) * k / count), low, high) for k in range(1, count)),
            high,
        ]
    for picks in itertools.product(*(range(count if margin > 0 else 1) for margin in slack)):
        ends = [(cuts[k][:, i], cuts[k + 1 if slack[i] > 0 else -1][:, i]) for i, k in enumerate(picks)]
        yield np.column_stack([end[0] for end in ends]), np.column_stack([end[1] for end in ends])


def pieces_of(disturbances: Sequence[Variable], parts: Sequence[int]) -> list[np.ndarray]:
    """Boxes, each (disturbances, 2), that cover the ranges of the disturbances."""
    parts = parts or [1] * len(disturbances)
    require(len(parts) == len(disturbances) and min(parts, default=1) > 0, "the disturbances are cut wrongly")
    require(math.prod(parts) <= MAX_PARTS, "the disturbances are cut into too many parts")
    choices = []
    for w, count in zip(disturbances, parts, strict=True):
        low, high = w.box
        require(count == 1 or abs(low) + abs(high) < 2**50, "an unbounded disturbance cannot be cut")
        cuts = np.clip(np.linspace(low, high + w.integer, count + 1)[1:-1], low, high) if count > 1 else np.empty(0)
        ends, starts = (np.floor(cuts) - 1, np.floor(cuts)) if w.integer else (cuts, cuts)
        choices.append([pair for pair in zip([low, *starts], [*ends, high], strict=True) if pair[0] <= pair[1]])
    return [np.reshape(box, (-1, 2)) for box in itertools.product(*choices)]


def joined(low: np.ndarray, high: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each box of states, times the one box `rest`."""
    more = np.broadcast_to(rest, (len(low), *rest.shape))
    return np.hstack([low, more[..., 0]]), np.hstack([high, more[..., 1]])


def flow_pieces(disturbances: Sequence[Variable], parts: Sequence[int]) -> list[np.ndarray]:
    """As `pieces_of`, in a program's order. Only constants are cut: anything else may pass from part to part."""
    require(
        all(n == 1 or w.constant for w, n in zip(disturbances, parts, strict=False)), "a varying disturbance is cut"
    )
    order = sorted(range(len(disturbances)), key=lambda k: not disturbances[k].constant)
    return [box[order] for box in pieces_of(disturbances, parts)]


def offered(core: Core, masks: np.ndarray) -> tuple[list[Expr], np.ndarray]:
    """For each distinct row of `masks`, the predicate that one of its actions is offered; and which row each has."""
    rows, index = np.unique(masks, axis=0, return_inverse=True)
    anys = [g.any_of(*(action.when for action, used in zip(core.actions, row, strict=True) if used)) for row in rows]
    return [g.TRUE if is_tautology(test) else test for test in anys], index.reshape(-1)


class _Batch(NamedTuple):
    """Some cells with their margins. `proof.cells` holds just their rows."""

    core: Core
    task: Task
    proof: TaskProof
    disturbances: tuple[Variable, ...]
    low: np.ndarray
    high: np.ndarray

    def enclose(self, view: Frame, roots: list[Expr], rest: np.ndarray, given: Sequence[Expr] = ()) -> list[Any]:
        inputs = [v.symbol for v in (*view.variables, *self.disturbances)]
        low, high = joined(self.low, self.high, rest)
        return enclose(roots, inputs, low.T, high.T, len(inputs), given)


Found = tuple[Any, Any, Any]  # For one action and one part of the disturbances: keeps, least and most, by cell.


def _by_map(batch: _Batch, view: Frame, actions: list[int]) -> Iterator[tuple[int, Found]]:
    core, task, proof, disturbances, _, _ = batch
    roots = step_roots(core, task, view, proof.cells.axes, proof.level, proof.delta)
    for rest in pieces_of(disturbances, proof.parts):
        found = batch.enclose(
            view, [root for a in actions for root in roots[4 * a : 4 * a + 4]], rest, view.constraints
        )
        for a, keeps, descends, enters, change in zip(actions, *(found[k::4] for k in range(4)), strict=True):
            drop = np.maximum(-change.high, np.where(descends.sure, proof.least_delta, -np.inf))
            yield a, (keeps.sure | descends.sure, np.where(enters.sure, np.inf, drop), -change.low)


def _by_flow(batch: _Batch, view: Frame, a: int, L: Any) -> Found:
    core, task, proof, disturbances, low, high = batch
    plan = program(core, task, core.actions[a], disturbances, derivative)
    moved = flow_of(core, plan, view, proof.cells.axes, proof.shear, derivative)
    c = np.inf if (level := o.level_of(task, proof.level)) is None else exact.bounds(level)[0]
    unset, parts = np.zeros((len(plan.law.targets), 2)), flow_pieces(disturbances, proof.parts)
    boxes = [joined(low, high, np.vstack([unset, rest])) for rest in parts]
    run = Run(moved, proof.substeps, np.vstack([box[0] for box in boxes]), np.vstack([box[1] for box in boxes]))
    columns = run.broken, run.by_cell(*run.change)[1], run.by_cell(*run.after)[1], -run.deepest
    broken, change, after, most = (column.reshape(len(parts), -1).max(0) for column in columns)
    change = np.fmin(change, up(after - L.low))
    below = (change <= 0) | (after <= c) | (up(L.high + change) <= c) | never_above(core, plan.lyapunov, c)
    return ~broken & below, -change, most


def _check_rows(batch: _Batch) -> None:
    core, task, proof, disturbances, low, high = batch
    cells, view = proof.cells, frame(core, task, proof.level, proof.cells.axes)
    tests, index = offered(core, proof.descends)
    tests = g.substitute(near_seams(core, [*tests, *(action.when for action in core.actions)]), view.back)
    need, *truths = batch.enclose(view, [view.need, *tests], pieces_of(disturbances, ())[0])
    covered = np.array([truth.sure for truth in truths])[index, np.arange(len(index))]
    if "offered" in proof.lemmas:  # That lemma says that one of the ruled actions is offered.
        covered = proof.descends[:, list(proof.ruled)].all(1)
    require((covered | ~need.possible).all(), "some certified states are left without an action")
    for a, when in enumerate(truths[-len(core.actions) :] if task.require == "all" else ()):
        fine = proof.descends[:, a] | ~when.possible | ~need.possible
        require(fine.all(), f"{core.actions[a].name} does not descend everywhere")

    claimed = cells.keeps & need.possible[:, None]
    others = [a for a in range(len(core.actions)) if a not in proof.ruled and claimed[:, a].any()]
    for a in proof.ruled:
        require(
            _as_stated(proof, a, claimed[:, a], (np.True_, proof.least_delta, np.inf)).all(), "a rule is overstated"
        )
    for a, found in _by_map(batch, view, others) if proof.method == "map" and others else ():
        _require_rows(batch, a, claimed[:, a] & ~_as_stated(proof, a, slice(None), found))
    for a in others if proof.method != "map" else ():
        _confirm_flow(batch, view, a, np.flatnonzero(claimed[:, a]), low[claimed[:, a]], high[claimed[:, a]])


def _as_stated(proof: TaskProof, a: int, rows: Any, found: Found) -> np.ndarray:
    (sound, least, most), cells = found, proof.cells
    if cells.least is None or cells.most is None:
        return sound
    return sound & (cells.least[rows, a] <= least) & (cells.most[rows, a] >= most)


def _require_rows(batch: _Batch, a: int, faulty: np.ndarray) -> None:
    for low, high in zip(batch.low[faulty].tolist(), batch.high[faulty].tolist(), strict=True):
        raise InvalidCertificate(
            f"{batch.core.actions[a].name} does not do as stated on the cell from {low} to {high}."
        )


def _confirm_flow(batch: _Batch, view: Frame, a: int, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """The prover merges pieces in its own way. So a few cells that fail as a whole are halved, and that twice."""
    real = np.array([not state.integer for state in batch.core.states])
    for halvings in range(3):
        part = batch._replace(low=low, high=high)
        (L,) = part.enclose(view, [view.lyapunov], pieces_of(batch.disturbances, ())[0])
        if not (left := ~_as_stated(batch.proof, a, rows, _by_flow(part, view, a, L))).any():
            return
        if halvings == 2 or left.sum() * 2 ** int(real.sum()) > MAX_PARTS / 8:
            _require_rows(batch, a, rows[left])
        halves = list(shards_of(real, 2, low[left], high[left]))
        rows, (low, high) = np.tile(rows[left], len(halves)), map(np.vstack, zip(*halves, strict=True))


def jobs_for(core: Core, task: Task, proof: TaskProof, disturbances: tuple[Variable, ...]) -> Iterator[Job]:
    cells, view = proof.cells, frame(core, task, proof.level, proof.cells.axes)
    low, high = leaves(cells.tree, view.variables)
    names = ["keeps"] if task.goal is None else ["keeps", "least", "most"]
    columns = {name: getattr(cells, name) for name in ("keeps", "least", "most", "rank", "after")}
    shapes = {name: column.shape for name, column in columns.items() if column is not None}
    require(shapes == dict.fromkeys(names, (len(low), len(core.actions))), "the rows do not match the cells")
    require(cells.slack.shape == view.slack.shape and (cells.slack >= view.slack).all(), "the margin is too small")
    if np.delete(cells.keeps, list(proof.ruled), axis=1).any():
        one_step = core.time == "step" and core.samples == 1
        integrable = can_integrate(core) and task.decay is None and 0 < proof.substeps <= 4096
        require(one_step if proof.method == "map" else integrable, "the method does not suit the model")
    low, high = with_margin(view.variables, cells.slack, low, high)
    for part in batches(len(low), 2000 * len(core.actions) if proof.method == "map" else 2500 * math.prod(proof.parts)):
        rows = replace(cells, tree=Tree.whole(low[0], high[0]), **{name: columns[name][part] for name in names})
        piece = replace(proof, cells=rows, lemmas={k: v for k, v in proof.lemmas.items() if k == "offered"})
        for shard in shards_of(cells.slack, proof.shards, low[part], high[part]):
            yield partial(_check_rows, _Batch(core, task, piece, disturbances, *shard))
