"""A Lyapunov function that is a table: each cell's rank counts the actions left (Perkins 2002, Theorem 5.9).

A row speaks for the states within `slack` of its cell, since any of them may be measured in it. For the same reason
a successor counts as being in every cell within `slack` of it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from safeagent.certificate import TaskProof, Tree
from safeagent.check import obligations as o
from safeagent.check import pointwise
from safeagent.check.arithmetic import EPS, enclose
from safeagent.check.cells import flow_pieces, joined, offered, pieces_of, with_margin
from safeagent.check.derivative import derivative
from safeagent.check.flow import Run
from safeagent.check.jobs import Job, batches, require
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.model.program import can_integrate, program

Array = np.ndarray


def one_step(core: Core) -> bool:
    return core.time == "step" and core.samples == 1


def motion(core: Core, held: bool = False) -> Task:
    """What admits an action, from a cell that is `held` in the goal or from any other. Only "reaches" stops early."""
    task = core.tasks[-1 if held and core.property == "reaches_and_remains" and not one_step(core) else 0]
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


def step_tests(core: Core, action: Action) -> list[g.Expr]:
    """For a one-step map: whether the action is admissible, whether it ends the task, and the unwrapped successor."""
    step = o.step_conditions(core, motion(core), action, None, None, g.ZERO, g.ZERO)
    unrolled = replace(core, states=tuple(replace(state, periodic=False) for state in core.states))
    return [step.keeps, step.enters, *o.successor(unrolled, action)]


def around(states: tuple[Variable, ...], slack: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Boxes that hold every state within `slack` of the given ones, with angles wrapped; and whose each box is."""
    (low, high), owner = with_margin(states, slack, low, high), np.arange(len(low))
    for k, state in enumerate(states):
        if state.periodic and state.low is not None and state.high is not None:
            (a, b), period = state.box, exact.nearest(state.high - state.low)
            pad = 4 * EPS * (abs(low[:, k]) + abs(high[:, k]) + abs(a) + abs(b))
            # The turn that brings the middle of an arc into range, and the turns on either side, bring all of it.
            turns = np.round((low[:, k] + high[:, k] - a - b) / (2 * period)) + np.array([[-1], [0], [1]])
            short = high[:, k] - low[:, k] + 2 * pad < period
            first = np.where(short, np.maximum(low[:, k] - turns * period - pad, a), a)
            last = np.where(short, np.minimum(high[:, k] - turns * period + pad, b), b)
            turn, box = np.nonzero(first <= last)
            owner, low, high = owner[box], low[box], high[box]
            low[:, k], high[:, k] = first[turn, box], last[turn, box]
    whole = np.array([state.integer for state in states])
    return owner, np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high)


def _worst(tree: Tree, rank: Array) -> Array:
    """For each node, the highest rank under it. That is infinite above a cell that is not certified."""
    worst, inner = np.zeros(len(tree.axes)), tree.axes >= 0
    worst[~inner] = np.where(rank < 0, np.inf, rank)
    while (worst[inner] != (children := np.maximum(worst[1::2], worst[2::2]))).any():
        worst[inner] = children
    return worst


def _stay_below(tree: Tree, worst: Array, bound: Array, low: Array, high: Array) -> bool:
    """Whether each box meets only cells whose rank is at most its bound. It goes down the tree as a lookup does."""
    box, node = np.arange(len(low)), np.zeros(len(low), int)
    while (doubtful := worst[node] > bound[box]).any():
        box, node = box[doubtful], node[doubtful]
        if ((axis := tree.axes[node]) < 0).any():
            return False
        cut = tree.ranks[node]
        first, second = ~(low[box, axis] > tree.cuts[cut]), ~(high[box, axis] <= tree.cuts[cut])
        box, node = np.concatenate([box[first], box[second]]), np.concatenate([2 * cut[first] + 1, 2 * cut[second] + 2])
    return True


def _check_rows(
    core: Core, proof: TaskProof, disturbances: tuple[Variable, ...], worst: list[Array], part: slice, *boxes: Array
) -> None:
    cells, n, inputs = proof.cells, len(core.states), [v.symbol for v in (*core.states, *disturbances)]
    owner, *ends = around(core.states, cells.slack, *boxes)
    low, high = joined(*ends, pieces_of(disturbances, ())[0])
    rank, keeps, after = (np.asarray(column)[part][owner] for column in (cells.rank, cells.keeps, cells.after))
    need, final, start, *whens = enclose(cell_tests(core), inputs, low.T, high.T, len(inputs))
    require((rank[start.possible] >= 0).all(), "a start is not certified")
    require(int(rank[start.possible].max(initial=0)) <= (proof.top or 0), "a start has a rank above the stated top")
    require(final.sure[rank == 0].all(), "a cell of rank 0 is not inside the goal, or the set to be kept")
    needed, withheld = need.possible & (rank >= 0), ~np.array([when.possible for when in whens]).T
    free = (rank == 0) & (core.property == "returns")
    tests, index = offered(core, withheld | keeps & (free[:, None] | (after < np.maximum(rank, 1)[:, None])))
    covered = np.array([truth.sure for truth in enclose(tests, inputs, low.T, high.T, len(inputs))])
    require(covered[index, np.arange(len(index))][needed].all(), "some certified states are left without an action")
    bounds = [after]
    if core.tasks[0].require == "all":
        longest = np.asarray(cells.rank if cells.longest is None else cells.longest)[part][owner]
        require((keeps | withheld)[needed].all() and ((longest == 0) == (rank == 0)).all(), "not every action descends")
        bounds.append(np.where(free, 2**31, np.maximum(longest, 1).astype(int) - 1)[:, None].repeat(len(whens), 1))
    for (a, action), held in ((pair, held) for pair in enumerate(core.actions) for held in (False, True)):
        if not len(rows := np.flatnonzero(needed & keeps[:, a] & ~withheld[:, a] & ((rank == 0) == held))):
            continue
        if one_step(core):
            admissible, enters, *y = enclose(step_tests(core, action), inputs, low[rows].T, high[rows].T, len(inputs))
            fine, source = admissible.sure.all(), np.flatnonzero(~enters.sure)
            image = [np.array([form[side][source] for form in y]).T for side in (0, 1)]
        else:
            plan = program(core, motion(core, held), action, disturbances, derivative)
            rest = np.vstack([np.zeros((len(plan.law.targets), 2)), *flow_pieces(disturbances, ())])
            run = Run(plan, proof.substeps, *joined(low[rows, :n], high[rows, :n], rest))
            fine, source, image = not run.broken.any(), run.pieces.tags[0], [side[:n].T for side in run.pieces[1:3]]
        require(fine, f"{action.name} is not admissible on a cell where it is said to keep")
        piece, *image = around(core.states, cells.slack, *image)
        for ranks, bound in zip(worst, bounds, strict=False):
            below = _stay_below(cells.tree, ranks, bound[rows[source[piece]], a], *image)
            require(below, f"{action.name} may end in a cell that is not certified, or is above the stated rank")


def jobs_for(core: Core, proof: TaskProof, disturbances: tuple[Variable, ...]) -> Iterator[Job]:
    cells, task = proof.cells, core.tasks[0]
    low, high = pointwise.leaves(cells.tree, core.states)
    ranks = [
        np.asarray(cells.rank),
        np.asarray(cells.rank if cells.longest is None else cells.longest),
    ]
    shapes = [np.shape(column) for column in (cells.keeps, cells.after, *ranks, cells.slack)]
    wanted = [(len(low), len(core.actions))] * 2 + [(len(low),)] * 2 + [(len(core.states),)]
    require(shapes == wanted and (np.asarray(cells.after)[cells.keeps] >= 0).all(), "the rows do not match the cells")
    require(all(x is None for x in (cells.axes, cells.least, cells.most, proof.level)), "the rows do not suit a table")
    require(task.decay is None and can_integrate(core) and 0 < proof.substeps <= 4096, "no table suits the model")
    require(all(m >= s.sensor for m, s in zip(cells.slack.tolist(), core.states, strict=True)), "too small a margin")
    counts = (proof.delta, proof.floor) == (1, 0) and proof.top is not None
    holds = proof.delta is proof.floor is proof.top is None and ranks[0].max() <= 0
    require(holds if task.goal is None else counts, "delta, floor, top or the ranks do not suit the task")
    worst = [_worst(cells.tree, rank) for rank in ranks[: 1 + (task.require == "all")]]
    for part in batches(len(low), 1000):
        yield partial(_check_rows, core, proof, disturbances, worst, part, low[part], high[part])
