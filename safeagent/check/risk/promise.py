"""What every proof of a risk must show, whatever its kind."""

from dataclasses import replace

from safeagent.certificate.risk import RiskProof
from safeagent.check.jobs import require
from safeagent.check.risk.moves import split_noise
from safeagent.check.rules import obligations as o
from safeagent.model.core import Core, Task, Variable
from safeagent.model.graph import TRUE, Expr, all_of, le


def why_unsupported(core: Core) -> str | None:
    """What keeps any risk from being proved for this model, if anything does."""
    if core.time == "continuous":
        return "noise is drawn once in each sample, and continuous feedback has none: state timing.period"
    if core.promise.decays or (core.promise.has_goal and not core.promise.ends_at_goal):
        return f'a risk is proved for "reaches" and "remains", and not for "{core.promise.name}"'
    return None


def require_supported(core: Core) -> None:
    require((fault := why_unsupported(core)) is None, str(fault))


def starting_task(core: Core) -> Task:
    """The task as far as the starts are concerned: a Lyapunov function counts only if it has a stated level."""
    task = core.tasks[0]
    return task if task.level is not None else replace(task, lyapunov=None, defined=TRUE)


def start_lemmas(core: Core) -> dict[str, o.Obligation]:
    """Every start is safe and in range, and in the goal or below any stated level."""
    return o.side_conditions(core, starting_task(core), None, None, None)


def most_actions(core: Core) -> int | None:
    """How many actions begin before the time limit."""
    return None if core.within_samples is None else -(-core.within_samples // core.samples)


def below_level(core: Core) -> Expr:
    """A stated level is kept too, at the end of each sample. But a refutation never rests on it."""
    task = core.tasks[0]
    return TRUE if task.level is None or task.lyapunov is None else all_of(task.defined, le(task.lyapunov, task.level))


def require_bounds(core: Core, proof: RiskProof, risk: float, expected_steps: float | None) -> None:
    """The bounds that were worked out support those that the proof states, and those support the task."""
    require(proof.level is proof.delta is proof.floor is proof.top is None, "a risk gives no level or step bound")
    require(risk <= proof.risk, f"the risk may be {risk:.3g}, which is more than the proof states")
    require(core.risk is not None and proof.risk <= core.risk, "the risk is more than the task allows")
    if proof.expected_steps is not None:
        require(
            expected_steps is not None and expected_steps <= proof.expected_steps, "the expected steps are not proved"
        )


def sure_to_leave(core: Core) -> Variable | None:
    """A state that surely leaves its range in the end, under a promise that has no end.

    Theorem. If Gaussian noise is added to a state whose range is finite, and neither wraps nor saturates, then from
    anywhere each sample ends in that range with a probability of at most erf(length / (2 sqrt(2) deviation)) < 1. So
    it does so for ever with probability zero.
    """
    if core.within is not None or core.promise.has_goal or core.time == "continuous":
        return None
    for noise, axis, _ in split_noise(core)[1]:
        state = core.states[axis]
        if noise.deviation and state.low and state.high and not (state.periodic or state.saturate):
            return state
    return None
