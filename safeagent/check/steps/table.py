"""A Lyapunov function that is a table: each cell's rank counts the actions left (Perkins 2002, Theorem 5.9).

A state may be measured in any cell within `slack` of it. So cells are widened by that, and so are their images.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy import ndarray

from safeagent.certificate import TaskProof, Tree
from safeagent.check.jobs import Job, batches, require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import can_integrate, program
from safeagent.check.steps.arithmetic import EPS, enclose
from safeagent.check.steps.cells import flow_pieces, joined, offered, pieces_of, with_margin
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.flow import Run
from safeagent.check.steps.pointwise import leaves
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.branches import branches
from safeagent.model.core import Action, Core, Task, Variable


def motion(core: Core, held: bool = False) -> Task:
    """What admits an action, from a cell that is `held` in the goal or from any other. Only "reaches" stops early."""
    task = core.tasks[-1 if held and core.property == "reaches_and_remains" else 0]
    return replace(task, goal=task.goal if core.property == "reaches" else None, lyapunov=None, defined=g.TRUE)


def start_conditions(core: Core) -> dict[str, o.Obligation]:
    return o.side_conditions(core, motion(core), None, None, None)


def cell_tests(core: Core) -> list[g.Expr]:
    """Whether a state needs an action, whether it may have rank 0, whether it is a start, and each `when`."""
    task, need = core.tasks[0], o.in_need(core, motion(core), None)
    target = task.goal or g.all_of(task.defined, o.region(core, replace(task, safe=g.TRUE), None))
    starts = [g.all_of(s.condition, *(v.contains() for v in s.ranges)) for s in o.starts_of(core, task)]
    final = g.any_of(g.negate(need), *o.assume(g.conjuncts(need), [target]))
    return [need, final, g.all_of(need, g.any_of(*starts)), *(action.when for action in core.actions)]


def step_tests(core: Core, action: Action) -> list[list[g.Expr]]:
    """For each branch of a one-step map: where it applies, is admissible and ends the task, and where it leads."""
    step = o.step_conditions(core, motion(core), action, None, None, g.ZERO, g.ZERO)
    unwrapped = o.successor(replace(core, states=tuple(replace(s, periodic=False) for s in core.states)), action)
    return [[g.all_of(*guards), *values] for guards, values in branches([step.keeps, step.enters, *unwrapped])]


def around(states: tuple[Variable, ...], slack: ndarray, low: ndarray, high: ndarray) -> tuple[ndarray, ...]:
    """Boxes that hold every state within `slack` of the given ones, with angles wrapped; and whose each box is."""
    (low, high), owner = with_margin(states, slack, low, high), np.arange(len(low))
    for k, state in enumerate(states):
        if state.periodic and state.low is not None and state.high is not None:
            (a, b), period, x, y = state.box, exact.nearest(state.high - state.low), low[:, k, None], high[:, k, None]
            pad = 4 * EPS * (abs(x) + abs(y) + abs(a) + abs(b))
            # The turn that brings the middle of a short arc into range, and those on either side, bring all of it.
            shift, short = period * (np.round((x + y - a - b) / (2 * period)) + np.arange(-1, 2)), y - x + pad < period
            x, y = np.where(short, (x - shift - pad).clip(min=a), a), np.where(short, (y - shift + pad).clip(max=b), b)
            owner, low, high = (array.repeat((x <= y).sum(1), axis=0) for array in (owner, low, high))
            low[:, k], high[:, k] = x[x <= y], y[x <= y]
    whole = np.array([state.integer for state in states])
    return np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high), owner


def _images(
    core: Core, action: Action, held: bool, rest: tuple[Variable, ...], substeps: int, low: ndarray, high: ndarray
) -> Iterator[tuple[ndarray, ...]]:
    """Show that the action is admissible. Yield boxes that hold its ends outside the goal, and whose each box is."""
    fault, inputs = f"{action.name} is not admissible where it is said to keep", [*core.states, *rest]
    if core.time == "step" and core.samples == 1:  # A held cell leads to held cells, and those are in the goal.
        low, high = joined(low, high, pieces_of(rest, ())[0])
        for roots in step_tests(core, action):
            applies, admissible, enters, *y = enclose(roots, [v.symbol for v in inputs], low.T, high.T, len(inputs))
            require(admissible.sure[applies.possible].all(), fault)
            rows = np.flatnonzero(applies.possible & ~enters.sure)
            yield np.transpose([form.low[rows] for form in y]), np.transpose([form.high[rows] for form in y]), rows
    else:
        plan = program(core, motion(core, held), action, rest, derivative)
        others = np.vstack([np.zeros((len(plan.law.targets), 2)), *flow_pieces(rest, ())])
        run = Run(plan, substeps, *joined(low, high, others))
        require(not run.broken.any(), fault)
        yield run.pieces.low[: plan.states].T, run.pieces.high[: plan.states].T, run.pieces.tags[0]


def _require_below(tree: Tree, worst: ndarray, bound: ndarray, low: ndarray, high: ndarray) -> None:
    """Each box meets only cells whose rank is at most its bound. It goes down the tree as a lookup does."""
    box, node = np.arange(len(low)), np.zeros(len(low), int)
    while (doubtful := worst[node] > bound[box]).any():
        box, axis, cut = box[doubtful], tree.axes[node[doubtful]], tree.ranks[node[doubtful]]
        require((axis >= 0).all(), "an action may end in a cell that is not certified, or is above the stated rank")
        first, second = ~(low[box, axis] > tree.cuts[cut]), ~(high[box, axis] <= tree.cuts[cut])
        box, node = np.append(box[first], box[second]), np.append(2 * cut[first] + 1, 2 * cut[second] + 2)


def _check_rows(core: Core, proof: TaskProof, rest: tuple[Variable, ...], worst: ndarray, *columns: ndarray) -> None:
    """`columns` are the corners of some cells, then their rows: `rank`, `keeps` and `after`."""
    cells, inputs = proof.cells, [v.symbol for v in (*core.states, *rest)]
    low, high, owner = around(core.states, cells.slack, *columns[:2])
    rank, keeps, after = (column[owner] for column in columns[2:])
    below, above = (ends.T for ends in joined(low, high, pieces_of(rest, ())[0]))
    need, final, start, *whens = enclose(cell_tests(core), inputs, below, above, len(inputs))
    require((rank[start.possible] >= 0).all(), "a start is not certified")
    require(int(rank[start.possible].max(initial=0)) <= (proof.top or 0), "a start has a rank above the stated top")
    require(final.sure[rank == 0].all(), "a cell of rank 0 is not inside the goal, or the set to be kept")
    needed, open_ = need.possible & (rank >= 0), np.transpose([when.possible for when in whens])
    free = (rank == 0) & (core.property == "returns")  # From this goal, any action that keeps will do.
    descends = keeps & (free[:, None] | (after < np.maximum(rank, 1)[:, None]))
    tests, index = offered(core, descends | ~open_)
    covered = np.array([truth.sure for truth in enclose(tests, inputs, below, above, len(inputs))])
    require(covered[index, np.arange(len(index))][needed].all(), "some certified states are left without an action")
    require(core.tasks[0].require == "some" or (descends | ~open_)[needed].all(), "not every action descends")
    for a, held in np.ndindex(len(core.actions), 2):
        if len(rows := np.flatnonzero(needed & keeps[:, a] & open_[:, a] & ((rank == 0) == held))):
            for *ends, source in _images(core, core.actions[a], held > 0, rest, proof.substeps, low[rows], high[rows]):
                *ends, part = around(core.states, cells.slack, *ends)
                _require_below(cells.tree, worst, after[rows[source[part]], a], *ends)


def jobs_for(core: Core, proof: TaskProof, disturbances: tuple[Variable, ...]) -> Iterator[Job]:
    cells, task, (low, high) = proof.cells, core.tasks[0], leaves(proof.cells.tree, core.states)
    rank, keeps, after = rows = [np.asarray(column) for column in (cells.rank, cells.keeps, cells.after)]
    shapes = [(len(low),), (len(low), len(core.actions)), (len(low), len(core.actions))]
    require([c.shape for c in rows] == shapes and (after[keeps] >= 0).all(), "the rows do not match the cells")
    require(all(x is None for x in (cells.axes, cells.least, cells.most, proof.level)), "the rows do not suit a table")
    require(task.decay is None and can_integrate(core) and 0 < proof.substeps <= 4096, "no table suits the model")
    require(all(m >= s.sensor for m, s in zip(cells.slack.tolist(), core.states, strict=True)), "too small a margin")
    counts = (proof.delta, proof.floor) == (1, 0) and proof.top is not None
    holds = proof.delta is proof.floor is proof.top is None and rank.max() <= 0
    require(holds if task.goal is None else counts, "delta, floor, top or the ranks do not suit the task")
    worst, inner = np.zeros(len(cells.tree.axes)), cells.tree.axes >= 0  # The highest rank under each node.
    worst[~inner] = np.where(rank < 0, np.inf, rank)
    while (worst[inner] != (children := np.maximum(worst[1::2], worst[2::2]))).any():
        worst[inner] = children
    for part in batches(len(low), 1000):
        yield partial(_check_rows, core, proof, disturbances, worst, *(c[part] for c in (low, high, *rows)))
