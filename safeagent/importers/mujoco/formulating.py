"""The tables of a mechanism, and their comparison with MuJoCo."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from safeagent.importers.mujoco import reading
from safeagent.importers.mujoco.clearance import Clearance, clearances
from safeagent.importers.mujoco.integrators import define_substep
from safeagent.importers.mujoco.reading import Mechanism
from safeagent.importers.mujoco.series import Definitions
from safeagent.importers.mujoco.tree import TooLong, Tree
from safeagent.importers.points import enclosed, read_terms
from safeagent.model import graph as g
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.model.syntax import identifier, spelling
from safeagent.numeric.compile import Compiled
from safeagent.numeric.sampling import sample, toward

TOLERANCE = 1e-9  # What rounding, MuJoCo's and ours, may change a state x by in one step, relative to 1 + |x|.
_SEARCHED, _COMPARED = 4_000, 200  # States, for a limit or a contact, and against MuJoCo's steps.
_SAMPLED_REACH = 4.0  # How far samples go along a range that has no end.
_ROUNDING_OF_A_TURN = 1e-12
_ENDLESS = (-math.inf, math.inf)
_DECLARATIONS = ("state", "input", "parameter", "setpoint", "define", "networks")
_OURS = ("flow", "step", "reset")


class Equations(NamedTuple):
    definitions: dict[str, str]
    clearances: list[Clearance]
    coasting: list[bool]  # For each joint, whether no force ever acts on it.


def formulate(name: str, model: Any, frame_skip: int, home: np.ndarray, changes: dict[str, Any]) -> Formulation:
    if given := [table for table in _OURS if table in changes]:
        raise ModelError(f"{given[0]}: the dynamics are MuJoCo's. Edit its model, or call replace on the result.")
    mechanism = reading.read(model)
    try:
        equations = _equations(mechanism, multiplied_out=True)
    except TooLong:
        equations = _equations(mechanism, multiplied_out=False)
    tables = _tables(mechanism, equations, frame_skip, home)
    for section in ("state", "input"):
        for key in map(str, changes.get(section, ())):
            if key not in tables[section]:
                raise ModelError(f"{section}.{key}: the model has no such name. {suggest(key, tables[section])}")
    _require_new_names(tables, changes)
    if "actions" in changes:
        changes["actions"] = {"idle": None} | dict(changes["actions"])
    points = _safe_points(mechanism, equations, home, changes)
    try:
        plant = Formulation(name=name, **tables)
    except ModelError as error:
        contacts = "switch off the contacts that do not matter with contype and conaffinity, " * bool(mechanism.pairs)
        raise ModelError(
            f"{frame_skip} steps of {mechanism.integrator} for {len(mechanism.joints)} joints cannot be written out. "
            f"Lower frame_skip, {contacts}or use fit_model. ({error})"
        ) from None
    # Near rest, a limit is least likely to be in the way. MuJoCo would clamp a control that is out of its range.
    rest = np.array([*home, *np.zeros(model.nv), *(np.clip(0.0, *u.box) for u in plant.core.inputs)])
    nearby = toward(points[:_COMPARED], rest, np.array(False))
    _require_agreement(plant, model, frame_skip, np.vstack([points[:_COMPARED], nearby]))
    return plant.replace(**({"task": None} if "claims" in changes else {}) | changes)


def _require_new_names(tables: dict[str, Any], changes: dict[str, Any]) -> None:
    """A definition or a network would replace ours of that name, or a built-in function, and so change the step."""
    used = set(re.findall(r"\b[^\W\d]\w*", f"{tables['define']} {tables['step']}")) - {"x"}
    for section in ("define", "networks"):
        for key in map(str, changes.get(section) or ()):
            if (name := spelling(key).partition("(")[0]) in used:
                raise ModelError(f"{section}.{key}: MuJoCo's equations use the name {name}. Choose another.")


def _safe_points(mechanism: Mechanism, equations: Equations, home: np.ndarray, changes: dict[str, Any]) -> np.ndarray:
    """Rows of positions, velocities and controls that the user calls safe, none of them at a limit or in contact."""
    still = Formulation(**_tables(mechanism, equations, 0, home))  # With no step to write out, this is quick.
    task = changes.get("task")
    safe = {"safe": task.get("safe")} if isinstance(task, Mapping) else {}
    asked = still.replace(**{name: changes[name] for name in _DECLARATIONS if name in changes}, task=safe)
    _require_plain_ranges(mechanism, still.states, asked)
    own, columns = ([x.name for x in (*each.core.states, *each.core.inputs)] for each in (still, asked))
    points = _samples(asked)[:, [columns.index(name) for name in own]]
    _require_clear(still, equations.clearances, points)
    return points


def _require_plain_ranges(mechanism: Mechanism, names: Sequence[str], asked: Formulation) -> None:
    """MuJoCo neither stops nor wraps a state. Wrapping changes nothing only if no force tells two turns apart."""
    servoed = {actuator.joint for actuator in mechanism.actuators if actuator.gain[1] or actuator.bias[1]}
    turning = {
        names[k]
        for k, joint in enumerate(mechanism.joints)
        if joint.is_hinge and not (joint.stiffness or joint.free_range or k in servoed)
    }
    for x in asked.core.states:
        if x.saturate:
            raise ModelError(f"state.{x.name}: MuJoCo does not stop it at the ends of this range. Give a plain range.")
        if x.periodic and x.name in names:
            is_turn = math.isclose(x.box[1] - x.box[0], math.tau, rel_tol=_ROUNDING_OF_A_TURN)
            if not (is_turn and x.name in turning):
                raise ModelError(
                    f'state.{x.name}: only a hinge with no spring, servo or limit is periodic, over ["-pi", "pi"] '
                    "or another whole turn. Give a plain range."
                )


def _equations(mechanism: Mechanism, multiplied_out: bool) -> Equations:
    definitions = Definitions()
    tree = Tree(mechanism, definitions, multiplied_out)
    gaps = clearances(tree)
    for k, gap in enumerate(gaps):
        definitions.add(f"clearance_{k}", gap.text)
    # Zero, but defined only where every clearance is positive by more than rounding.
    roots = [f"sqrt(clearance_{k}(x) - {TOLERANCE})" for k in range(len(gaps))]
    definitions.add("free", f"0 * ({' + '.join(roots) or 0})")
    accelerations = define_substep(tree, definitions)
    return Equations(definitions.texts, gaps, [acceleration.constant == 0 for acceleration in accelerations])


def _tables(mechanism: Mechanism, equations: Equations, frame_skip: int, home: np.ndarray) -> dict[str, Any]:
    frames = [f"frame_{k}" for k in range(frame_skip + 1)]
    taken = {
        *(key.removesuffix("(x)") for key in equations.definitions),
        *frames,
        "timestep",
        "time",
        "when",
        "descend",
    }
    positions = [_fresh(joint.name, taken) for joint in mechanism.joints]
    velocities = [_fresh(f"{name}_dot", taken) for name in positions]
    controls = [_fresh(f"{a.name}_ctrl" if a.name in taken else a.name, taken) for a in mechanism.actuators]
    states = positions + velocities
    define = {"timestep": mechanism.timestep, **equations.definitions, frames[0]: f"[{', '.join(states + controls)}]"}
    define |= {later: f"substep({earlier})" for earlier, later in pairwise(frames)}

    step, uncertain = {}, {}
    for k, name in enumerate(states):
        step[name], coasts = f"{frames[-1]}[{k}]", equations.coasting[k % len(positions)]
        if not (coasts and name in velocities):  # A joint that coasts keeps its velocity, and at rest stays put.
            uncertain[error := _fresh(f"{name}_rounding", taken)] = [-TOLERANCE, TOLERANCE]
            step[name] += f" + {error} * (1 + abs({step[name]}))" + (f" * ({velocities[k]} != 0)" if coasts else "")

    ranges = [joint.free_range or _ENDLESS for joint in mechanism.joints] + [_ENDLESS] * len(velocities)
    limits = dict(zip(controls, (actuator.control_range or _ENDLESS for actuator in mechanism.actuators), strict=True))
    return {
        "state": dict(zip(states, ranges, strict=True)),
        "input": limits,
        "uncertain": uncertain,
        "define": define,
        "step": step,
        "task": {"start": dict(zip(positions, map(float, home), strict=True)) | dict.fromkeys(velocities, 0)},
        "actions": {"idle": {name: min(max(0, low), high) for name, (low, high) in limits.items()}},
        "simulation": {"tolerance": TOLERANCE},
    }


def _fresh(name: str, taken: set[str]) -> str:
    """MuJoCo's name, spelled so that an expression can use it."""
    name = re.sub(r"\W|^(?=\d)|^(?=(?:if|else|and|or|not|True|False)$)", "_", name, flags=re.ASCII)
    while name in taken:
        name += "_"
    taken.add(name)
    return identifier(name)


def _samples(formulation: Formulation) -> np.ndarray:
    """Safe states, and inputs. Many lie on the edge of the ranges, where limits and contacts are met first."""
    core, rng = formulation.core, np.random.default_rng(0)
    variables = [*core.states, *core.inputs]
    low, high = np.array([x.box for x in variables]).T
    low = np.where(np.isinf(low), np.minimum(high, 0) - _SAMPLED_REACH, low)
    high = np.where(np.isinf(high), np.maximum(low, 0) + _SAMPLED_REACH, high)
    points = low + (high - low) * rng.uniform(-0.1, 1.1, (_SEARCHED, len(variables))).clip(0, 1)
    safe = core.tasks[0].safe
    points = points[enclosed([safe], formulation, points)[0][:, 0] > 0]
    if len(points) < _COMPARED:  # The safe set fills little of the ranges.
        states = sample(core.states, safe, _COMPARED)
        held = rng.uniform(low, high, (len(states), len(variables)))[:, len(core.states) :]
        points = np.vstack([points, np.hstack([states, held])])
    return np.asarray(points)


def _require_clear(plant: Formulation, gaps: list[Clearance], points: np.ndarray) -> None:
    """This only explains early why a proof would fail. That no limit or contact is met is for the proof to show."""
    if not gaps or not len(points):
        return
    terms = read_terms(plant, "define", [f"clearance_{k}(frame_0)" for k in range(len(gaps))])
    _, high = enclosed([term.value for term in terms], plant, points)
    row, worst = np.unravel_index(np.argmin(high), high.shape)
    if high[row, worst] < -TOLERANCE:
        read = {variable.data[0] for variable in g.variables(terms[worst].value)}
        place = [f"{name} = {points[row, k]:.4g}" for k, name in enumerate(plant.states) if name in read]
        raise ModelError(
            f"{gaps[worst].event} at the safe state with {', '.join(place) or 'any position'}. Contacts and joint "
            "limits are not modelled, so they must lie outside safe. Narrow state={...} or task={'safe': ...}."
        )


def _require_agreement(plant: Formulation, model: Any, frame_skip: int, points: np.ndarray) -> None:
    """A net for whatever MuJoCo does that `reading` does not know of. It also tries the tolerance on these ranges."""
    core = plant.core
    exact = g.substitute([*core.dynamics, core.defined], {w.symbol: g.ZERO for w in core.uncertain})
    # In doubles, since through a long chain of joints even the enclosure of a point is far wider than the tolerance.
    step = Compiled(exact, [x.symbol for x in (*core.states, *core.inputs)])
    values = np.reshape([step(point) for point in points], (len(points), len(exact)))
    rows = np.flatnonzero(values[:, -1])
    ours = values[rows, :-1]
    errors = np.abs(reading.steps(model, points[rows], frame_skip) - ours) / (1 + np.abs(ours))
    if not (errors <= TOLERANCE).all():
        row, column = np.unravel_index(np.argmax(errors), errors.shape)
        raise ModelError(
            f"from {np.round(points[rows[row]], 4).tolist()}, MuJoCo's next {plant.states[column]} differs from that "
            f"of the equations by {errors[row, column]:.2g}. Either its integrator is unstable there, so narrow the "
            "ranges or shorten the timestep, or the model has something that from_mujoco does not support."
        )
