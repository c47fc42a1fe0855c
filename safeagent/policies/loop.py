"""A plant under a policy, as a formulation with one action."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.floating import ieee
from safeagent.loading import load
from safeagent.model import graph as g
from safeagent.model.core import PROMISES, Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.model.functions import Term
from safeagent.model.networks import Network
from safeagent.policies.environments import ENVIRONMENTS, Environment
from safeagent.policies.reading import Policy, read_policy, require_spaces
from safeagent.policies.rounding import rounded

_NETWORK, _OUTPUT, _ERROR, _BOUNDED = "policy", "output", "policy_rounding", "policy_rounding_is_bounded"
_PROMISE = ("goal", "safe", "property", "within", "start", "risk")
_OF_A_FUNCTION = ("lyapunov", "candidates", "level", "hold", "require", "min_drop")
_ROUNDING = 1e-6
_MOST_VALUES = 1000
_FAR = 100.0  # How far along a range with no end the rounding is bounded.
_SPARE = Fraction(1, 1024)  # So much further it is bounded too, which makes it plain that a state in range is covered.


class _Output(NamedTuple):
    whole: bool
    low: float
    high: float
    is_tanh: bool

    def is_index_of(self, count: int) -> bool:
        return self.whole and self.low > -1 and self.high < count - 0.5


@ieee()
def close_loop(
    policy: Any,
    system: Formulation | str | Path,
    *,
    observation: str | Sequence[Any] | None = None,
    action: Any = None,
    normalize: Any = None,
    precision: str | None = None,
    define: Mapping[Any, Any] | None = None,
    **promise: Any,
) -> Formulation:
    """The formulation in which `policy` alone drives `system`, which is a formulation, its file or a name such as
    "Pendulum-v1".

    `policy` is a Stable-Baselines3 model or its .zip, an .onnx file or a Network. It reads `observation`, a list of
    expressions, by default the measured states. Its outputs are the inputs, or it picks one of the system's actions
    by an index or by the highest score. Otherwise `action` gives the inputs in terms of `output`.

    The loop covers the policy's rounding in `precision`: by default "float32", or "float16" or "bfloat16" if its file
    computes in that. With "exact" it is about the network's real-valued function, which is what a shield runs.

    `goal`, `safe`, `property`, `within`, `start` and `risk` replace those keys of the task, and None removes one.
    """
    if unknown := [key for key in promise if key not in _PROMISE]:
        known = [*_PROMISE, "observation", "action", "normalize", "precision", "define"]
        raise ModelError(f"there is no option {unknown[0]}. {suggest(unknown[0], known)}")
    environment = ENVIRONMENTS.get(system) if isinstance(system, str) else None
    plant = _plant(system, environment).define(define or {})
    read = read_policy(policy, normalize)
    if environment is not None:
        require_spaces(read, plant.name, observations=observation is None, actions=action is None)
    names = {name.partition("(")[0] for name in (*plant.written.definitions, *dict(plant.core.shapes))}
    if taken := [name for name in (_NETWORK, _OUTPUT, _ERROR, _BOUNDED) if name in names]:
        raise ModelError(f"the system already has the name {taken[0]}, which the policy needs. Rename it.")
    if observation is None:
        states = [x.name for x in plant.core.states if not (x.hidden or x.delayed or x.parameter or x.clock)]
        observation = (environment and environment.observation) or states
        if len(observation) != read.network.inputs:
            raise ModelError(
                f"the policy takes {read.network.inputs} numbers, and the observation is {', '.join(observation)}. "
                f"If this is the right system, say what the policy reads with `observation`."
            )
    seen = observation if isinstance(observation, str) else ", ".join(map(str, observation))
    outputs = _outputs(read.network)
    actions = _actions(plant, environment, read, outputs, action)
    tables: dict[str, Any] = plant.tables() | {"name": f"{read.name} on {plant.name}", "actions": actions}
    tables["task"] = _task(plant, promise) | ({"require": "all"} if len(actions) > 1 else {})
    tables["networks"] = tables.get("networks", {}) | {_NETWORK: read.network}
    tables["define"] = tables.get("define", {}) | {_OUTPUT: f"{_NETWORK}({seen})"}
    tables.pop("claims", None)  # They are about the actions that the policy replaces.
    closed = Formulation(**tables)
    if action is not None and environment is not None and environment.discrete:
        _require_choices(plant, closed)
    return closed if precision == "exact" else _with_rounding(closed, read.network, outputs, seen, precision)


def _with_rounding(
    closed: Formulation, network: Network, outputs: list[_Output], seen: str, precision: str | None
) -> Formulation:
    """`closed`, in which the network's output is anything that rounding can make of it."""
    observation = [term.value for term in closed.reader().scope.arguments(seen)]
    read = set(g.variables(*observation))
    states = [x for x in closed.core.states if x.symbol in read]
    if not read.issubset(x.symbol for x in states):
        raise ModelError("observation: this reads something that is not a state, a parameter or the time.")
    reach = [_measurements(x) for x in states]
    low, high = np.array(enclose_ranges(observation, reach), float).T
    limits = [(y.low, y.high) for y in outputs]
    whole = np.array([each.integer for each in observation])
    perturbed, errors = rounded(network, low, high, whole, precision or network.precision, limits)
    if not errors:
        return closed
    # Beyond these the output is undefined. A state gets there inside a long action, or once its range is widened.
    conditions = [
        f"{Fraction(bounds.box[0])} <= {x.name} <= {Fraction(bounds.box[1])}"
        for x, bounds in zip(states, reach, strict=True)
        if not x.periodic
    ]
    return closed.replace(
        networks={_NETWORK: perturbed},
        uncertain={_ERROR: {"low": [-error for error in errors], "high": errors, "rounding": True}},
        define={
            _BOUNDED: " and ".join(conditions) or "True",
            _OUTPUT: f"{_NETWORK}({seen}, {_ERROR}) + (0 if {_BOUNDED} else 0 / 0)",
        },
    )


def without_rounding(closed: Formulation) -> Formulation | None:
    """The loop that `close_loop` gave, in exact arithmetic. None if it is that already."""
    if (error := closed.tables().get("uncertain", {}).get(_ERROR)) is None:
        return None
    zeros = [0] * len(error["low"])
    return closed.replace(uncertain={_ERROR: error | {"low": zeros, "high": zeros}}, define={_BOUNDED: "True"})


def _measurements(x: Variable) -> Variable:
    """The values of a state, as the policy reads it, for which the rounding is bounded."""
    far = _FAR + max((abs(end) for end in x.box if math.isfinite(end)), default=0)
    low, high = Fraction(max(x.box[0], -far)), Fraction(min(x.box[1], far))
    room = x.sensor + _SPARE * max(-low, high)
    return Variable(x.name, g.const(low - room), g.const(high + room), x.integer)


def _plant(system: Any, environment: Environment | None) -> Formulation:
    if environment is not None:
        plant = load(environment.formulation)
        return plant.replace(name=system, task={"within": environment.steps}, **environment.tables or {})
    if isinstance(system, str) and system.rpartition("-v")[2].isdigit() and not Path(system).exists():
        raise ModelError(f"there is no model of {system}. {suggest(system, ENVIRONMENTS)} Or give a formulation.")
    plant = load(system) if isinstance(system, str | Path) else system
    if not isinstance(plant, Formulation):
        raise ModelError(
            f"expected a formulation, its path, or the name of an environment, and got {type(system).__name__}."
        )
    if not plant.core.inputs:
        raise ModelError(f"{plant.name} has no [input] for a policy to set.")
    return plant


def _task(plant: Formulation, promise: Mapping[str, Any]) -> dict[str, Any]:
    """The system's own task with the promise, and without its function, which was chosen for other actions."""
    if not (plant.core.tasks or promise):
        raise ModelError(f"{plant.name} has no [task]. State the promise with `goal` or `safe`.")
    task = {key: value for key, value in plant.tables().get("task", {}).items() if key not in _OF_A_FUNCTION}
    asked = PROMISES.get(str(promise.get("property")))
    if asked is not None and not asked.has_goal:
        task.pop("goal", None)
    if "goal" in promise and (promise["goal"] is not None) != plant.core.promise.has_goal:
        task.pop("property", None)
    if asked is not None or "goal" in promise:
        task.pop("decay", None), task.pop("distance", None)
    if "decay" in task or (asked is not None and asked.decays):
        raise ModelError('"approaches" is a statement about a Lyapunov function. State a `goal` for the policy.')
    return {key: value for key, value in (task | dict(promise)).items() if value is not None}


def _is_unit_range(low: float, high: float) -> bool:
    return abs(low + 1) < _ROUNDING and abs(high - 1) < _ROUNDING


def _outputs(network: Network) -> list[_Output]:
    """What is known of each output, whatever the network reads."""
    seen = [Variable(f"observation {k}", None, None) for k in range(network.inputs)]
    applied = network.at([Term(x.symbol) for x in seen])
    values = [applied.output(k).value for k in range(network.outputs)]
    bounds = enclose_ranges(values, seen)
    return [_Output(y.integer, low, high, y.op == "tanh") for y, (low, high) in zip(values, bounds, strict=True)]


def _actions(
    plant: Formulation, environment: Environment | None, policy: Policy, outputs: list[_Output], action: Any
) -> dict[str, Any]:
    inputs, count = plant.core.inputs, policy.network.outputs
    elements = [_OUTPUT] if count == 1 else [f"{_OUTPUT}[{k}]" for k in range(count)]
    if action is None:
        menu = len(plant.actions)
        may_choose = environment.discrete if environment else menu > 1
        if may_choose and count == 1 and outputs[0].is_index_of(menu):
            return _chosen(plant, [f"{k - 0.5} < {_OUTPUT} < {k + 0.5}" for k in range(menu)])
        if may_choose and count == menu != len(inputs):
            beats = [[f"{a} {'>' if j < k else '>='} {b}" for j, b in enumerate(elements) if j != k]
                     for k, a in enumerate(elements)]  # fmt: skip
            return _chosen(plant, list(map(" and ".join, beats)))
        _require_inputs(plant, environment, policy, outputs)
        action = elements
    if isinstance(action, Mapping):
        if environment is None:
            return {_NETWORK: dict(action)}
        if list(map(str, action)) != [u.name for u in inputs]:
            raise ModelError(f"action: expected an expression for each of {', '.join(u.name for u in inputs)}.")
        action = action.values()
    laws = [action] if isinstance(action, str) else list(action)
    if len(laws) == 1 < len(inputs):
        laws = [f"({laws[0]})[{k}]" for k in range(len(inputs))]
    if len(laws) != len(inputs):
        raise ModelError(f"action: expected an expression for each of {', '.join(u.name for u in inputs)}.")
    if environment is not None and not environment.discrete:  # It clips what it is given.
        ranges = plant.written.ranges
        laws = [f"clip({law}, {', '.join(map(str, ranges[u.name]))})" for u, law in zip(inputs, laws, strict=True)]
    return {_NETWORK: {u.name: law for u, law in zip(inputs, laws, strict=True)}}


def _require_inputs(
    plant: Formulation, environment: Environment | None, policy: Policy, outputs: list[_Output]
) -> None:
    """Refuse outputs that may well mean something other than the inputs."""
    inputs, advice = plant.core.inputs, "If this is the right system, give the inputs in terms of `output`"
    if (environment and environment.discrete) or len(outputs) != len(inputs) or all(each.whole for each in outputs):
        gives = "whole numbers" if all(each.whole for each in outputs) else "real numbers"
        takes = f"one of {len(plant.actions)} actions" if environment and environment.discrete else None
        raise ModelError(
            f"the policy gives {gives}, {len(outputs)} at a time, and {plant.name} takes "
            f"{takes or ', '.join(u.name for u in inputs)}. {advice}, with `action`."
        )
    for u, output in zip(inputs, outputs, strict=True):
        (low, high), squashed = u.box, output.is_tanh or _is_unit_range(output.low, output.high)
        if squashed and not policy.scaled and not _is_unit_range(low, high) and high - low < float("inf"):
            scaled = f"{(high - low) / 2:g} * {_OUTPUT}" + (f" + {(high + low) / 2:g}" if high + low else "")
            raise ModelError(
                f"the policy's output lies in [-1, 1], and {u.name} in [{low:g}, {high:g}]. An export of SAC or TD3 "
                f'leaves out the scaling. Say which is meant: action="{scaled}", or action="{_OUTPUT}".'
            )


def _values_of(law: g.Expr) -> set[Fraction] | None:
    """All that it can be, if it only chooses among a few numbers."""

    def visit(node: g.Expr, found: list[Any]) -> set[Fraction] | None:
        parts = found[1:] if node.op == "ite" else found
        if node.op not in ("const", "sum", "ite") or None in parts or math.prod(map(len, parts)) > _MOST_VALUES:
            return None
        if node.op == "ite":
            return set().union(*parts)
        offset, weights = g.terms(node)
        return {offset + sum(map(mul, weights.values(), each)) for each in itertools.product(*parts)}

    return g.fold([law], visit, lambda node: node.op not in ("sum", "ite"))[0]


def _require_choices(plant: Formulation, closed: Formulation) -> None:
    """A discrete environment can apply only the inputs of its own actions."""
    for k, (u, law) in enumerate(zip(plant.core.inputs, closed.core.actions[0].law, strict=True)):
        allowed, values = [action.law[k].data for action in plant.core.actions], _values_of(law)
        if values is None or not values.issubset(allowed):
            raise ModelError(
                f"action: in {plant.name}, {u.name} is one of {', '.join(map(str, allowed))}. Choose among those, as "
                f'in "{allowed[-1]} if {_OUTPUT} > 0 else {allowed[0]}".'
            )


def _chosen(plant: Formulation, conditions: list[str]) -> dict[str, Any]:
    """The system's k-th action where the k-th condition holds. Exactly one does."""
    core, menu, laws = plant.core, plant.tables()["actions"], plant.written.laws
    whens = [each.get("when", "True") for each in menu.values()]
    offered = [f"({condition}) and ({when})" for condition, when in zip(conditions, whens, strict=True)]
    if core.samples > 1 or core.time == "continuous" or len(laws) < len(menu):  # A choice outlasts one value of a law.
        return {name: each | {"when": when} for (name, each), when in zip(menu.items(), offered, strict=True)}
    *earlier, last = menu
    switching = {
        u.name: "".join(f"({laws[name][u.name]}) if {c} else " for name, c in zip(earlier, conditions, strict=False))
        + f"({laws[last][u.name]})"
        for u in core.inputs
    }
    restricted = any(action.when is not g.TRUE for action in core.actions)
    return {_NETWORK: switching | ({"when": " or ".join(f"({each})" for each in offered)} if restricted else {})}
