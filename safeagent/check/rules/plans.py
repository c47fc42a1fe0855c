"""Replay of `Plans`: a table that is looked up only now and then, with tubes in between.

A table of single actions loses up to a cell in each of them. A tube loses next to nothing, so these cells can be few.

Theorem. Suppose that the cells cover the ranges, and that

  1. every measurement of a start outside the goal is in a cell whose rank is from 1 to `top`;
  2. from each cell with a rank, widened by `slack`, the tube of its plan is admissible, and it enters the goal or else
     every measurement of its end is in a cell with a rank of at most the first, less the length of the plan.

Then to look up the measurement, follow its plan and repeat leads from any start to the goal within `top` actions.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from safeagent.certificate.plans import Plans
from safeagent.check.jobs import Job, require
from safeagent.check.rules.horizon import require_admissible, require_one_action_suffices
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.program import within_limits
from safeagent.check.steps.covers import leaves
from safeagent.check.steps.table import around, cells_of_starts, require_margins
from safeagent.check.tube.loop import Loop, closed_loop
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import MOST_SUBSTEPS, Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable

_CELLS_PER_JOB = 64


def require_plannable(core: Core) -> None:
    require(core.promise.ends_at_goal and core.within is None, "a table of plans proves only `reaches`")
    require_one_action_suffices(core)
    require(core.time != "continuous" and not core.noises, "a table of plans needs samples, and no noise")
    require(not any(x.hidden or x.clock or x.parameter for x in core.states), "a plan is looked up by measured states")


def any_action(core: Core, choice: g.Expr) -> Action:
    """The action of the menu that `choice` numbers. If it numbers none, the inputs stay as they are."""
    law, lawful, defined = [u.symbol for u in core.inputs], [], []
    for number, action in enumerate(core.actions):
        chosen = g.equal(choice, g.const(number))
        law = [g.ite(chosen, own, other) for own, other in zip(action.law, law, strict=True)]
        lawful.append(g.implies(chosen, g.all_of(action.when, within_limits(core, action))))
        defined.append(g.implies(chosen, action.defined))
    return Action("planned", tuple(law), g.all_of(*lawful), g.all_of(*defined))


def planned_loop(core: Core) -> Loop:
    """Its last loose variable is the number of the action under way."""
    choice = Variable("the action", g.ZERO, g.const(len(core.actions) - 1), integer=True)
    action = any_action(core, choice.symbol)
    anywhere = Setting(core, replace(core.tasks[0], starts=()))  # A plan must hold on its cell, and not only on starts.
    return closed_loop(replace(core, noises=(choice,)), action, anywhere.conditions(action))


def along_plan(tube: Tube, low: np.ndarray, high: np.ndarray, plan: np.ndarray, samples: int, substeps: int) -> Outcome:
    """The tube of a `planned_loop` from a box of states, until the plan ends, there is a fault, or it is in the goal.

    An action lasts `samples` samples.
    """
    constants = np.reshape([w.box for w in tube.loop.given[len(low) :]], (-1, 2))
    outcome = tube.begin(Zonotope.box(np.append(low, constants[:, 0]), np.append(high, constants[:, 1])))
    loose = tube.ranges.copy()
    for action, repeats in groupby(plan.tolist()):
        if outcome.fault != Fault.NONE or outcome.arrived:
            break
        loose[-1] = action
        outcome = tube.advance(len(list(repeats)) * samples, substeps, loose)
    return outcome


def _require_well_formed(core: Core, proof: Plans, cells: int) -> None:
    rank, lengths, actions = proof.rank, proof.lengths, proof.actions
    require(rank.shape == lengths.shape == (cells,) and (lengths >= 0).all(), "the plans do not match the cells")
    require(actions.shape == (lengths.sum(dtype=np.int64),), "the plans do not match their lengths")
    require(((actions >= 0) & (actions < len(core.actions))).all(), "a plan has an action that is not in the menu")
    fits = np.where(rank < 0, lengths == 0, (lengths > 0) & (lengths <= rank))
    require(fits.all(), "a plan does not fit its rank")
    require((proof.delta, proof.floor, proof.level) == (1, 0, None) and proof.top is not None, "the bound is wrong")
    require(0 < proof.substeps <= MOST_SUBSTEPS, "a tube has no such number of steps")
    require(len(proof.guide) == 1 and set(g.variables(*proof.guide)) <= set(core.symbols), "the guide is malformed")


def plans_jobs(core: Core, proof: Plans) -> Iterator[Job]:
    require_plannable(core)
    tree, size = proof.tree, len(core.states)
    low, high = leaves(tree, core.states)
    _require_well_formed(core, proof, len(low))
    require_margins(core, tree, proof.slack)

    # Hypothesis 1.
    of_starts = proof.rank[cells_of_starts(core, tree, proof.slack, low, high)]
    require((of_starts > 0).all(), "a start is not certified")
    require(of_starts.max(initial=0) <= (proof.top or 0), "a start has a rank above the stated top")

    loop, highest = planned_loop(core), tree.highest(np.where(proof.rank < 0, np.inf, proof.rank))

    def confirm(cells: np.ndarray) -> None:
        """Hypothesis 2."""
        tube, ends = Tube(loop, proof.generators), []
        for least, most, owner in zip(*around(core.states, proof.slack, low[cells], high[cells]), strict=True):
            cell = cells[owner]
            outcome = along_plan(tube, least, most, proof.plan(cell), core.samples, proof.substeps)
            require_admissible(outcome)
            if not outcome.arrived:
                ends.append(((now := tube.now).low[:size], now.high[:size], proof.rank[cell] - proof.lengths[cell]))
        if ends:
            end_low, end_high, left = map(np.array, zip(*ends, strict=True))
            end_low, end_high, end = around(core.states, proof.slack, end_low, end_high)
            too_high, _ = tree.meeting(end_low, end_high, lambda box, node: highest[node] > left[end[box]])
            require(not len(too_high), "a plan may end in a cell that is not certified, or is above the stated rank")

    ranked = np.flatnonzero(proof.rank >= 0)
    return (partial(confirm, ranked[first : first + _CELLS_PER_JOB]) for first in range(0, len(ranked), _CELLS_PER_JOB))
