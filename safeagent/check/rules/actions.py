"""Pointwise conditions under which an action does its job on the whole certified region."""

from fractions import Fraction

from safeagent.check.rules import continuous
from safeagent.check.rules import obligations as o
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.sampled import as_map
from safeagent.model import graph as g
from safeagent.model.calculus import Derivative
from safeagent.model.core import Action, Core, Task, Variable
from safeagent.model.graph import TRUE, ZERO, Expr


def rule(
    core: Core,
    task: Task,
    action: Action,
    level: Fraction | None,
    delta: Fraction | None,
    disturbances: tuple[Variable, ...],
    derivative: Derivative,
) -> dict[str, Obligation] | None:
    """Obligations that make `action` descend, or keep if `delta` is None. None if no such rule applies."""
    variables = (*core.states, *disturbances)
    if core.time == "continuous":
        return continuous.rule(core, task, action, level, delta, variables, derivative)
    if core.samples > 1 and task.where is not TRUE:  # Its later samples would start outside `where`.
        return None
    # An action that is offered at its first sample goes on whether or not it is offered at the others.
    given = [o.in_need(core, task, level), action.when if core.samples == 1 else TRUE]
    if core.time == "step":
        return _each_step_does_its_share(core, task, action, level, delta, variables, given)
    if task.decay is not None or (sample := as_map(core, disturbances, derivative)) is None:
        return None
    variables = (*variables, *sample.errors)
    at_samples = _each_step_does_its_share(sample.core, task, action, level, delta, variables, given)
    return at_samples | _safe_between_samples(core, task, action, sample.path, (*variables, sample.moment), given)


def _parts(core: Core, condition: Expr) -> list[tuple[int, Expr]]:
    """Its conjuncts, numbered. With parameters it stays whole, so that one proof can serve parts that are alike."""
    return list(enumerate([condition] if any(state.parameter for state in core.states) else g.conjuncts(condition)))


def _each_step_does_its_share(
    core: Core,
    task: Task,
    action: Action,
    level: Fraction | None,
    delta: Fraction | None,
    variables: tuple[Variable, ...],
    given: list[Expr],
) -> dict[str, Obligation]:
    """For a map, and an action of n steps.

    If from each state that needs an action one step is admissible, and enters the goal or lowers L by delta / n, then
    the next state is in the goal or needs an action too. By induction the action descends. With no delta, read "stays
    in the region" for "lowers L".
    """
    share = None if delta is None else delta / core.samples
    step = o.step_conditions(core, task, action, level, share, task.lyapunov or ZERO, o.change_of(core, task, action))
    return {f"part {k}": obligation(variables, given, part) for k, part in reversed(_parts(core, step.descends))}


def _safe_between_samples(
    core: Core, task: Task, action: Action, path: list[Expr], variables: tuple[Variable, ...], given: list[Expr]
) -> dict[str, Obligation]:
    """`path` is the state at any moment of a sample, with its error. So this is safety at every instant."""
    (safe,) = core.closed(action, core.at(path, core.seen([task.safe])))
    return {f"between samples {k}": obligation(variables, given, part) for k, part in _parts(core, safe)}
