"""Whether a step of an environment is what the proof is about: as long, with the same action, ending at the goal."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from gymnasium import wrappers

from safeagent.gym.layers import declared, stacks
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError

_SAME_TIME = 1e-6  # Relative. A time step may have passed through float32.
_REPEAT: Any = getattr(wrappers, "RepeatAction", ())  # Older releases of Gymnasium have none.
_COME_BETWEEN = {
    wrappers.Autoreset: "would not see this environment's resets",
    wrappers.StickyAction: "would not decide which action runs",
    wrappers.DelayObservation: "would not see the present state",
    wrappers.MaxAndSkipObservation: "would see a blend of two states",
}


class Step(NamedTuple):
    """What an environment declares about its step. None: it does not say."""

    samples: int | None
    stop_at_goal: bool | None  # The step is cut short on entering the goal.
    time: float | None
    repeats: int  # How many times wrappers repeat the action.


def declared_step(env: Any) -> Step:
    """Raises ModelError if a wrapper in `env` would come between the shield and the plant."""
    step, *others = dict.fromkeys(map(_step_of, stacks(env)))
    if others:
        raise ModelError(f"the members of this vector have different steps, {step} and {others[0]}. Make them alike.")
    return step


def _step_of(stack: list[Any]) -> Step:
    step = Step(None, None, None, 1)
    for layer in reversed(stack):
        for kind, harm in _COME_BETWEEN.items():
            if isinstance(layer, kind):
                raise ModelError(f"the shield {harm}. Put {kind.__name__} outside the shield.")
        if isinstance(layer, _REPEAT) and (n := layer.num_repeats) > 1:
            step = Step(step.samples and step.samples * n, None, step.time and step.time * n, step.repeats * n)
        if (samples := declared(layer, "samples_per_step")) is not None:
            step = step._replace(samples=samples, stop_at_goal=None)
        if (stop_at_goal := declared(layer, "stop_at_goal")) is not None:
            step = step._replace(stop_at_goal=bool(stop_at_goal))
        if isinstance(time := declared(layer, "dt"), Real) and 0 < float(time) < math.inf:
            step = step._replace(time=float(time))
    return step


def samples_in(step: Step, samples: int | None, core: Core) -> int:
    """How many samples of the model one step is, given the user's `samples`."""
    if samples is None and step.samples is None and step.repeats > 1:
        raise ModelError(
            f"this environment repeats each action {step.repeats} times. Put RepeatAction outside the shield, or say "
            f"how many of the model's samples that is, with samples=."
        )
    if samples is None:
        samples = 1 if step.samples is None else step.samples
    if not isinstance(samples, Integral) or samples < 1 or core.samples % samples:
        raise ModelError(f"samples={samples!r}: a step must be a whole part of an action's {core.samples} samples.")
    if step.samples and samples % step.samples:  # A wrapper of the user's may join steps, but none can divide one.
        raise ModelError(f"samples={samples}, and the environment says that its step is {step.samples}. Leave it out.")
    return int(samples)


def require_same_time(step: Step, samples: int, core: Core) -> None:
    """A step lasts as long as its samples. `dt` may also be a whole part of that, as an integrator's own step is."""
    if step.time is None or core.time == "step":
        return
    proved = float(core.period * samples)
    if not math.isclose(proved, round(proved / step.time) * step.time, rel_tol=_SAME_TIME):
        key = "[simulation] step" if core.time == "continuous" else "[timing] period"
        raise ModelError(
            f"by its dt, a step of this environment lasts {step.time:g}, and the proof is for {proved:g}. Correct "
            f"{key} and prove it again, or pass samples=. If dt is something else here, pass check=False."
        )


def require_same_feedback(step: Step, samples: int, core: Core, takes_inputs: bool) -> None:
    """A law is held for no longer than was proved. Within a step the monitor is blind, so the environment must say so.

    A law that does not read the state may be held for any time.
    """
    reads = not set(core.symbols).isdisjoint(g.variables(*(u for action in core.actions for u in action.law)))
    if core.time == "continuous" and (takes_inputs or (reads and not step.samples)):
        raise ModelError(
            "the certificate is about continuous feedback, and this environment holds each input for a step. Add that "
            "step as [timing] period, and prove it again."
            + " If it does apply the law at every instant, give it `samples_per_step`."
            * (not takes_inputs)
        )
    if reads and samples > step.repeats and not step.samples:
        raise ModelError(
            f"the proof is for laws that read the state anew at each sample, and this environment may hold an input "
            f"for {samples}. Wrap it where a step is one sample. If it does apply the law anew each time, say so with "
            f"the attribute samples_per_step = {samples}."
        )


def require_same_stop(stops: bool | None, proof_stops: bool, samples: int, core: Core) -> None:
    """Where the goal can be entered within a step, the environment must do there what the proof's actions do."""
    if not core.promise.has_goal or (samples == 1 and core.time != "continuous"):
        return
    if stops and not proof_stops:
        raise ModelError("this certificate's actions run through the goal. Give the environment stop_at_goal=False.")
    if proof_stops and not stops:
        if core.time == "continuous":
            advice = "Add its step as [timing] period, and prove it again"
        else:
            advice = "Wrap it where a step is one sample, since the shield itself runs an action to its end"
        if not core.promise.ends_at_goal and core.time != "continuous":
            advice += ", or take a table from `synthesize`, whose actions run through the goal"
        raise ModelError(
            f"the proof is for actions that end on entering the goal, and a step of this environment may run past it. "
            f"{advice}. If a step does end as soon as the goal is entered, pass stop_at_goal=True."
        )
