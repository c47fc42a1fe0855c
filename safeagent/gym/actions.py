"""Whether an environment's actions can carry out the inputs that were proved."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces, wrappers

from safeagent.gym.layers import spaces_of, stacks
from safeagent.gym.reading import Reader, flat_floats
from safeagent.gym.rounding import declared_error, spacing
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.shield.continuous import limits
from safeagent.shield.double_double import is_jump
from safeagent.shield.exact_values import switches_on_inputs

Array = np.ndarray

_CLIPS = (wrappers.ClipAction, wrappers.vector.ClipAction)
_FINITE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LIST_THEM = "List the environment's own actions under [actions], in its order, and prove or synthesize it again"


def require_menu(core: Core, actions: spaces.Discrete[Any]) -> None:
    """The k-th action of the environment is to be the k-th of the menu."""
    if actions.n != len(core.actions):
        raise ModelError(
            f"the environment's actions are {actions}, and the menu is {', '.join(a.name for a in core.actions)}. "
            f"{_LIST_THEM}. If it has the menu's actions, but not in the same order or not only those, pass command=, "
            f"a function from the inputs to the environment's action."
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

    It may if an [actuator] error covers that, or if the model itself switches at values of the inputs.
    """
    if not isinstance(actions, _FINITE) or any(declared_error(core, u) for u in core.inputs):
        return
    plants: dict[tuple[Any, ...], tuple[str, list[g.Expr]]] = {}
    for action in core.actions:
        gradual = any(node.op == "var" and not node.integer for node in g.order(action.law, is_jump))
        if gradual and not switches_on_inputs(core):
            raise ModelError(
                f"the law of {action.name} varies by degrees, and the environment's actions are {actions}, "
                f"so command= would run other inputs than were proved. {_LIST_THEM}. Or declare that rounding under "
                f"[actuator]."
            )
        if all(u.constant for u in action.law):
            order = command(np.tile([exact.nearest(u) for u in action.law], (*batch, 1)))
            plant = core.closed(action, [*core.dynamics, *core.reset])
            other, known = plants.setdefault(tuple(np.ravel(order).tolist()), (action.name, plant))
            if known != plant:
                raise ModelError(
                    f"command= gives the same action for {other} and {action.name}, which differ in the model. "
                    f"{_LIST_THEM}."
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
