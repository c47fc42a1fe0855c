"""Promises over a finite time: proved by tubes from the starts, and refuted by a tube around one run."""

import math
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent.certificate.tube import Horizon, LedToTable, TubeProof
from safeagent.check.jobs import Job, require
from safeagent.check.refutation import satisfies
from safeagent.check.rules.horizon_policy import numbers_of_policies
from safeagent.check.rules.horizon_setting import Leaf, Setting
from safeagent.check.rules.obligations import Obligation, starts_of
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.staircase import StaircaseTube, staircase_lemmas
from safeagent.check.tube.loop import Conditions, Loop, closed_loop, with_sloped_switches
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.trimming import TrimmedTube
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import FALSE, TRUE, Expr

_LEAVES_PER_JOB = 32
_GENERATORS_OF_A_RUN = 40
FAULTS = {
    Fault.LIMITS: "is not offered, is undefined, or asks for an input beyond its limits",
    Fault.BETWEEN: "leaves the safe set",
    Fault.AFTER: "leaves the safe set or the ranges",
    Fault.LOST: "has no solution, or one that is undefined",
}


def require_an_end(core: Core) -> None:
    require(len(core.tasks) == 1, "these tubes prove only `remains` and `reaches`")


def require_one_action_suffices(core: Core) -> None:
    require_an_end(core)
    require_policy(core, 0)


def require_policy(core: Core, action: int) -> None:
    """A safe run under this one proves what the task asks of its actions."""
    require(all(task.level is None for task in core.tasks), "a tube says nothing of a level of the Lyapunov function")
    require(not core.promise.decays, "a tube does not prove `approaches`")
    require(0 <= action <= len(core.actions), "the tube follows no action of the menu")
    require(action in numbers_of_policies(core), 'a tube that follows one action does not prove require = "all"')


def loop_of(setting: Setting, proof: TubeProof) -> Loop:
    """A table is looked up with angles wrapped. The other proofs may let them run on."""
    loop = setting.loop(proof.action, wrap_all=isinstance(proof, LedToTable))
    return with_sloped_switches(loop) if isinstance(proof, Horizon) and proof.sloped else loop


def tube_for(loop: Loop, proof: TubeProof) -> Tube:
    kind = TrimmedTube if isinstance(proof, Horizon) and proof.trimmed else Tube
    return kind(loop, proof.generators)


def tube_of(setting: Setting, proof: TubeProof) -> Tube:
    """The kind that sets out from the proof's starts."""
    if isinstance(proof, Horizon) and proof.staircase is not None:
        return StaircaseTube(setting, proof.action, proof.staircase, proof.generators)
    return tube_for(loop_of(setting, proof), proof)


def horizon_lemmas(core: Core, proof: Horizon) -> dict[str, Obligation]:
    return {} if proof.staircase is None else staircase_lemmas(core, proof.action, proof.staircase)


def carried(tube: Tube, start: Zonotope, samples: int, substeps: int) -> Outcome:
    """The tube from `start`, until so many samples are done, there is a fault, or it is in the goal."""
    outcome = tube.begin(start)
    return (
        tube.advance(samples, substeps) if samples and outcome.fault == Fault.NONE and not outcome.arrived else outcome
    )


def require_admissible(outcome: Outcome) -> None:
    if outcome.fault != Fault.NONE:
        require(False, f"after {outcome.samples} samples it may be that the action {FAULTS[Fault(outcome.fault)]}")


def in_batches(leaves: Sequence[Leaf]) -> Iterator[Sequence[Leaf]]:
    return (leaves[first : first + _LEAVES_PER_JOB] for first in range(0, len(leaves), _LEAVES_PER_JOB))


def actions_to_goal(core: Core, samples: int) -> int:
    """How many actions have begun within so many samples."""
    return math.ceil(Fraction(samples, core.samples))


def actions_within(core: Core) -> float:
    """How many whole actions end by the deadline for the goal. With no such deadline, any number does."""
    return core.within // core.duration if core.within is not None and core.promise.has_goal else math.inf


def require_bound(core: Core, proof: TubeProof, samples: int) -> None:
    require((proof.delta, proof.floor, proof.top) == (1, 0, actions_to_goal(core, samples)), "the bound is wrong")


def require_no_bound(proof: TubeProof) -> None:
    require(proof.delta is proof.floor is proof.top is None, "a task with no goal has no step bound")


def horizon_jobs(core: Core, proof: Horizon) -> Iterator[Job]:
    """If boxes cover the starts, and the tube from each is admissible to its end, then so is every run that far.

    With a goal, each tube must end in it, by `within` if that is stated. With none, each must last until `within`.
    """
    require_an_end(core)
    require_policy(core, proof.action)
    setting, has_goal, deadline = Setting(core, core.tasks[0]), core.promise.has_goal, core.within_samples
    leaves, tubes = setting.leaves(proof.starts), threading.local()
    longest = max((leaf.samples for leaf in leaves), default=0)
    require(proof.level is None, "a tube has no level")
    if has_goal:
        require(deadline is None or longest <= deadline, "a tube takes longer than `within` allows")
        require_bound(core, proof, longest)
    else:
        require(deadline is not None, "a finite tube does not prove a promise without end")
        require(all(leaf.samples == deadline for leaf in leaves), "a tube ends before `within` does")
        require_no_bound(proof)

    def confirm(batch: Sequence[Leaf]) -> None:
        tube = tubes.own = getattr(tubes, "own", None) or tube_of(setting, proof)  # One for each thread.
        for leaf in batch:
            outcome = carried(tube, setting.states_in(Zonotope.box(leaf.low, leaf.high)), leaf.samples, leaf.substeps)
            require_admissible(outcome)
            require(outcome.arrived or not has_goal, "a tube does not end in the goal")

    return (partial(confirm, batch) for batch in in_batches(leaves))


class Run(NamedTuple):
    """A start, with the unknown constants, and the value of every other disturbance during each sample in turn."""

    start: dict[Expr, Fraction]
    disturbances: Sequence[dict[Expr, Fraction]]


class Failure(NamedTuple):
    samples: int  # It has happened by the end of so many.
    fault: Fault  # NONE: the goal was not entered in time.
    tube: np.ndarray  # The tube's `spans`, which enclose the run.


def refuting_loop(core: Core) -> Loop:
    """Its conditions are necessary for the promise, where those of a Setting are sufficient."""
    (action,), task = core.actions, core.tasks[0]
    goal, continuous = task.goal or FALSE, core.time == "continuous"
    ends_an_action = core.samples == 1 and not continuous
    limits = [x.contains() for x in core.states if x.saturate]  # Only a start can be beyond one.
    conditions = Conditions(
        law=g.all_of(within_limits(core, action), action.when if ends_an_action else TRUE),
        between=core.seen([task.safe])[0],
        after=g.all_of(task.safe, *limits, g.any_of(goal, core.in_range) if ends_an_action else TRUE),
        goal=goal,
        assumed=core.seen([g.negate(goal)])[0] if continuous else TRUE,
    )
    return closed_loop(core, action, conditions)


def _enclosed(values: Sequence[Fraction]) -> np.ndarray:
    return np.array([(exact.float_below(value), -exact.float_below(-value)) for value in values]).reshape(-1, 2)


def must_end_in_goal(core: Core) -> bool:
    return core.promise.keeps_goal and core.tasks[-1].level is None


def failure_of(core: Core, loop: Loop, run: Run, substeps: int) -> Failure | None:
    """How the promise surely fails on `run`. None if it may not. `loop` is the `refuting_loop`.

    There is one action, so no choice to make. If the tube around the run surely breaks a condition while it is surely
    outside the goal, or is surely outside the goal until `within`, the promise is false. One that goes on in the goal
    is also broken there, and one that keeps the whole goal is false if the run ends outside it. Noise is never chosen.
    """
    constants = loop.given[len(core.states) :]
    starts = starts_of(core, core.tasks[0])
    if core.noises or not any(satisfies((*s.ranges, *constants), run.start, s.condition) for s in starts):
        return None
    tube = Tube(loop, _GENERATORS_OF_A_RUN)
    outcome, done = tube.begin(Zonotope.box(*_enclosed([run.start[v.symbol] for v in loop.given]).T)), 0
    entered, last = outcome.may_have_arrived, None
    for values in run.disturbances[: core.within_samples]:
        if outcome.certain or (entered and core.promise.ends_at_goal) or outcome.fault == Fault.LOST:
            break
        if values != last:
            if not satisfies(loop.loose, values, TRUE):
                return None
            last, bounds = values, _enclosed([values[w.symbol] for w in loop.loose])
        outcome, done = tube.advance(1, substeps, bounds), done + 1
        entered |= outcome.may_have_arrived
    if outcome.certain:
        return Failure(done, Fault(outcome.fault), tube.spans)
    late = core.promise.has_goal and done == core.within_samples
    missed = not (outcome.may_have_arrived if must_end_in_goal(core) else entered)
    return Failure(done, Fault.NONE, tube.spans) if late and missed else None
