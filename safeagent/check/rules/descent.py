"""What a `Descent` must show pointwise. steps/descent.py has what it must show of its cells."""

from fractions import Fraction

from safeagent.certificate import Descent, InvalidCertificate
from safeagent.check.jobs import require
from safeagent.check.rules import obligations as o
from safeagent.check.rules.actions import rule
from safeagent.check.rules.barrier import barrier_rule
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.derivative import derivative
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task, Variable


def offered_by(core: Core, task: Task, level: Fraction | None, actions: tuple[int, ...]) -> Obligation:
    """Each state that needs an action is offered one of these."""
    some = g.any_of(*(core.actions[a].when for a in actions))
    return o.obligation((*core.states, *core.disturbances), [o.in_need(core, task, level)], some)


def _require_its_numbers(task: Task, proof: Descent) -> None:
    """The level, delta, floor and top are there exactly if the task has a use for them, and are as it states."""
    if task.goal is None:
        require(proof.delta is proof.floor is proof.top is None, "a task with no goal has no step bound")
    else:
        require(task.lyapunov and proof.floor is not None, "a task with a goal needs a Lyapunov function with a floor")
        require(proof.delta is not None and proof.delta >= task.min_drop, "delta is less than min_drop")
    if task.level is not None:
        stated = task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[1])
        require(proof.level == stated, "the level is not the stated one")
    elif task.lyapunov is None or not task.starts:
        require(proof.level is None, "this task has no level")


def descent_lemmas(core: Core, task: Task, proof: Descent, disturbances: tuple[Variable, ...]) -> dict[str, Obligation]:
    """Lyapunov's argument: every start is certified, with L <= top, and L > floor outside the goal.

    If a descending action is always to be had, each lowers L by delta, so at most (top - floor) / delta of them can
    end outside the goal. The lemmas of the `ruled` actions show that those descend; the cells speak for the others.
    """
    _require_its_numbers(task, proof)
    found = o.side_conditions(core, task, proof.level, proof.floor, proof.top)
    by_image = {image.action for image in proof.images}
    for a in proof.ruled:
        require(0 <= a < len(core.actions), "a rule is about no action")
        if a in by_image:
            continue
        duty = Duty(core, task, core.actions[a], proof.level, disturbances)
        parts = barrier_rule(duty, derivative) if a in proof.barriers else rule(duty, proof.delta, derivative)
        if parts is None:
            raise InvalidCertificate(f"no pointwise rule applies to {core.actions[a].name}.")
        found |= {f"action {a}: {name}": part for name, part in parts.items()}
    if "offered" in proof.lemmas:
        found["offered"] = offered_by(core, task, proof.level, proof.ruled)
    return found
