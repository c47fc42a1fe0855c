"""Pointwise conditions under which an action does its job on the whole certified region."""

from fractions import Fraction

from safeagent.check.rules import continuous
from safeagent.check.rules import obligations as o
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.sampled import as_map
from safeagent.model import graph as g
from safeagent.model.calculus import Derivative
from safeagent.model.core import Core
from safeagent.model.graph import TRUE, ZERO, Expr


def rule(duty: Duty, delta: Fraction | None, derivative: Derivative) -> dict[str, Obligation] | None:
    """Obligations that make the action descend, or keep if `delta` is None. None if no such rule applies."""
    core, task, action, level, disturbances = duty
    if core.time == "continuous":
        return continuous.rule(duty, delta, derivative)
    if core.samples > 1 and task.where is not TRUE:  # Its later samples would start outside `where`.
        return None
    # An action that is offered at its first sample goes on whether or not it is offered at the others.
    given = [o.in_need(core, task, level), action.when if core.samples == 1 else TRUE]
    if core.time == "step":
        return _each_step_does_its_share(duty, delta, given)
    if task.decay is not None or (sample := as_map(core, disturbances, derivative)) is None:
        return None
    of_the_map = duty._replace(core=sample.core, disturbances=(*disturbances, *sample.errors))
    of_the_path = duty._replace(disturbances=(*of_the_map.disturbances, sample.moment))
    return _each_step_does_its_share(of_the_map, delta, given) | _safe_between_samples(of_the_path, sample.path, given)


def _parts(core: Core, condition: Expr) -> list[tuple[int, Expr]]:
    """Its conjuncts, numbered. With parameters it stays whole, so that one proof can serve parts that are alike."""
    return list(enumerate([condition] if any(state.parameter for state in core.states) else g.conjuncts(condition)))


def _each_step_does_its_share(duty: Duty, delta: Fraction | None, given: list[Expr]) -> dict[str, Obligation]:
    """For a map, and an action of n steps.

    If from each state that needs an action one step is admissible, and enters the goal or lowers L by delta / n, then
    the next state is in the goal or needs an action too. By induction the action descends. With no delta, read "stays
    in the region" for "lowers L".
    """
    core, task, action, level, _ = duty
    share = None if delta is None else delta / core.samples
    step = o.step_conditions(core, task, action, level, share, task.lyapunov or ZERO, o.change_of(core, task, action))
    return {f"part {k}": obligation(duty.variables, given, part) for k, part in reversed(_parts(core, step.descends))}


def _safe_between_samples(duty: Duty, path: list[Expr], given: list[Expr]) -> dict[str, Obligation]:
    """`path` is the state at any moment of a sample, with its error. So this is safety at every instant."""
    core = duty.core
    (safe,) = core.closed(duty.action, core.at(path, core.seen([duty.task.safe])))
    return {f"between samples {k}": obligation(duty.variables, given, part) for k, part in _parts(core, safe)}
