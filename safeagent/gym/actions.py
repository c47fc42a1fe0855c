"""Whether an environment's actions can carry out the inputs that were proved."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import tomli_w
from gymnasium import spaces, wrappers

from safeagent.gym.layers import spaces_of, stacks
from safeagent.gym.reading import Reader, flat_floats
from safeagent.gym.rounding import declared_error, spacing
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.prove.synthesis.menus import evenly_spaced
from safeagent.shield.continuous import limits
from safeagent.shield.double_double import is_jump
from safeagent.shield.exact_values import switches_on_inputs

Array = np.ndarray

_CLIPS = (wrappers.ClipAction, wrappers.vector.ClipAction)


def require_menu(core: Core, actions: spaces.Discrete[Any]) -> None:
    """The k-th action of the environment is to be the k-th of the menu."""
    if actions.n != len(core.actions):
        raise ModelError(
            f"the environment's actions are {actions}, and the menu is {', '.join(a.name for a in core.actions)}. "
            f"If the menu's are among them, pass command=, a function from the inputs to the environment's action. "
            f"Otherwise {_list_them(core, actions)}"
        )


def require_inputs(core: Core, env: Any) -> None:
    """The environment takes each input over all of its range."""
    inputs, actions = core.inputs, spaces_of(env)[1]
    if not isinstance(actions, spaces.Box) or actions.shape != (len(inputs),) or actions.dtype.kind != "f":
        raise ModelError(
            f"the environment's actions are {actions}, and the inputs are {', '.join(u.name for u in inputs)}. "
            f"Pass command=, a function from the inputs to the environment's action."
        )
    clips = [layer for stack in stacks(env) for layer in stack if isinstance(layer, _CLIPS)]
    # ClipAction declares that it takes anything.
    for box in [actions, *(spaces_of(layer.env)[1] for layer in clips if spaces_of(layer)[1] == actions)]:
        for u, low, high, least, most in zip(inputs, *limits(inputs)[2:], box.low, box.high, strict=True):
            if low < least or high > most:
                raise ModelError(
                    f"input.{u.name} is proved on [{low:g}, {high:g}], and the environment takes [{least:g}, "
                    f"{most:g}]. Narrow the input's range, or put the shield inside any wrapper that rescales actions."
                )


def require_commandable(core: Core, actions: spaces.Space[Any], command: Reader, batch: tuple[int, ...]) -> None:
    """Where the environment has only so many actions, `command` must not have to round a law to one of them.

    It may if an [actuator] error can cover that, or if the model itself switches at values of the inputs.
    """
    if (count := _count(actions)) == math.inf:
        return
    reach = np.array([2 * declared_error(core, u) for u in core.inputs])  # The inputs that one action can stand for.
    too_few = count * reach < [np.ptp(u.box) for u in core.inputs]
    given: dict[tuple[Any, ...], list[tuple[str, Array, list[g.Expr]]]] = defaultdict(list)
    for action in core.actions:
        rounded = g.order(list(itertools.compress(action.law, too_few)), is_jump)
        if any(node.op == "var" and not node.integer for node in rounded) and not switches_on_inputs(core):
            raise ModelError(
                f"the law of {action.name} varies by degrees, and the environment's actions are {actions}, "
                f"so command= would run other inputs than were proved. Declare all of that rounding under [actuator]. "
                f"Or {_list_them(core, actions)}"
            )
        if all(u.constant for u in action.law):
            inputs = np.array([exact.nearest(u) for u in action.law])
            alike = given[tuple(np.ravel(command(np.tile(inputs, (*batch, 1)))).tolist())]
            plant = core.closed(action, [*core.dynamics, *core.reset])
            for other, its_inputs, its_plant in alike:
                if its_plant != plant and (np.abs(inputs - its_inputs) > reach).any():
                    raise ModelError(
                        f"command= gives the same action for {other} and {action.name}, which differ in the model. "
                        f"Correct it, or {_list_them(core, actions)}"
                    )
            alike.append((action.name, inputs, plant))


def _count(actions: spaces.Space[Any]) -> float:
    if isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
        return float(np.prod(actions.n if isinstance(actions, spaces.Discrete) else actions.nvec, dtype=float))
    if isinstance(actions, spaces.Box) and actions.dtype.kind in "iub":
        return float(np.prod(actions.high.astype(float) - actions.low + 1))
    return float(np.prod(np.full(actions.shape, 2.0))) if isinstance(actions, spaces.MultiBinary) else math.inf


def _list_them(core: Core, actions: spaces.Space[Any]) -> str:
    advice = "list the environment's own actions under [actions], in its order, and prove or synthesize it again."
    keys = evenly_spaced(core, int(actions.n)) if isinstance(actions, spaces.Discrete) else None
    return (
        f"{advice} If they are evenly spaced levels of the input, that is:\n{tomli_w.dumps(keys)}" if keys else advice
    )


def command_errors(command: Reader, ends: Array, batch: tuple[int, ...]) -> tuple[float, ...]:
    """How far the rounding of its orders moves each input, taking `command` to be affine between the input's `ends`."""
    low, high = np.where(np.isfinite(ends), ends, ends.clip(-1, 1))
    errors = []
    for moved in np.eye(len(low), dtype=bool):
        orders = [command(np.tile(np.where(moved, end, (low + high) / 2), (*batch, 1))) for end in (low, high)]
        before, after = map(flat_floats, orders)
        gaps = [spacing(max(abs(a), abs(b))) / abs(b - a) for a, b in zip(before, after, strict=True) if a != b]
        errors.append(max(gaps, default=0.0) / 2 * float((high - low)[moved][0]))
    return tuple(errors)
