"""A MuJoCo model as plain values. Whatever else in it would act on the motion is refused by name."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from safeagent.model.errors import ModelError

MAX_JOINTS = 16
WORLD = -1  # In place of a joint's number.
Range = tuple[float, float]

_INTEGRATORS = ("EULER", "RK4", "IMPLICIT", "IMPLICITFAST")
_HARMLESS_WHEN_ENABLED = {"ENERGY", "FWDINV", "INVDISCRETE"}
_CALLBACKS = ("control", "passive", "contactfilter")
# Each is refused unless its field is all zero, or is one that this release of MuJoCo does not have.
_UNSUPPORTED = {
    "ntendon": "tendons",
    "neq": "equality constraints",
    "nflex": "flexible bodies",
    "nplugin": "plugins",
    "dof_frictionloss": "dry friction in a joint",
    "dof_dampingpoly": "nonlinear damping",
    "jnt_stiffnesspoly": "a nonlinear spring",
    "jnt_springyield": "a spring that yields",
    "body_gravcomp": "gravity compensation",
    "actuator_delay": "a delayed actuator",
    "actuator_damping": "damping in an actuator",
    "actuator_dampingpoly": "damping in an actuator",
    "actuator_armature": "armature in an actuator",
}


@dataclass(frozen=True)
class Joint:
    """Vectors are in the world's frame, with every joint at its reference position."""

    name: str
    parent: int
    is_hinge: bool
    anchor: np.ndarray
    axis: np.ndarray
    reference: float
    armature: float
    damping: float
    stiffness: float
    spring_rest: float
    free_range: Range | None  # Where no limit acts.
    force_range: Range | None  # Of all its actuators together.
    fixed_inertia: float | None  # For a body that moves alone, MuJoCo takes the inertia that it last compiled.


@dataclass(frozen=True)
class Body:
    joint: int  # The last that moves it.
    mass: float
    centre: np.ndarray
    inertia: np.ndarray  # About its centre.


@dataclass(frozen=True)
class Actuator:
    """Its force is gain * control + bias, each a combination of 1, its length and its velocity."""

    name: str
    joint: int
    gear: float
    gain: np.ndarray
    bias: np.ndarray
    control_range: Range | None
    force_range: Range | None


@dataclass(frozen=True)
class Geom:
    """It lies within `radius` of a box with the half-sizes `box`. A plane fills all below its own z = 0."""

    name: str
    joint: int
    centre: np.ndarray
    axes: np.ndarray  # As columns.
    box: np.ndarray
    radius: float
    is_plane: bool


@dataclass(frozen=True)
class Pair:
    """Two geoms that MuJoCo tests for contact, once they are within `margin`."""

    first: Geom
    second: Geom
    margin: float


@dataclass(frozen=True)
class Mechanism:
    joints: tuple[Joint, ...]
    bodies: tuple[Body, ...]
    actuators: tuple[Actuator, ...]
    pairs: tuple[Pair, ...]
    gravity: np.ndarray
    timestep: float
    integrator: str
    implicit_damping: bool  # Under Euler's method.


def private_copy(model: Any, data: Any) -> Any:
    """The model as it is now, for us to run. `data` is that of its environment, if it has one."""
    for field in ("qfrc_applied", "xfrc_applied") if data is not None else ():
        if getattr(data, field).any():
            raise ModelError(f"an applied force (data.{field}) is not supported. Set it to zero.")
    for callback in _CALLBACKS:
        if getattr(mujoco, f"get_mjcb_{callback}")() is not None:
            raise ModelError(f"the callback mjcb_{callback} is not supported. Set it to None.")
    return copy.copy(model)


def steps(model: Any, points: np.ndarray, count: int) -> np.ndarray:
    """MuJoCo's own positions and velocities, `count` steps after each row of positions, velocities and controls."""
    data, results = mujoco.MjData(model), []
    for point in points:
        mujoco.mj_resetData(model, data)
        data.qpos[:], data.qvel[:], data.ctrl[:] = np.split(point, [model.nq, model.nq + model.nv])
        mujoco.mj_step(model, data, nstep=count)
        results.append(np.concatenate([data.qpos, data.qvel]))
    return np.reshape(results, (len(points), model.nq + model.nv))


def read(model: Any) -> Mechanism:
    _require_supported(model)
    off = _flags(mujoco.mjtDisableBit, model.opt.disableflags)
    off |= {"SPRING", "DAMPER"} if "PASSIVE" in off else set()
    off |= {"LIMIT", "CONTACT"} if "CONSTRAINT" in off else set()
    home = mujoco.MjData(model)
    mujoco.mj_kinematics(model, home)
    axes = home.ximat.reshape(-1, 3, 3)
    return Mechanism(
        joints=tuple(_joint(model, home, k, off) for k in range(model.njnt)),
        bodies=tuple(
            Body(_moved_by(model, k), model.body_mass[k], home.xipos[k], axes[k] * model.body_inertia[k] @ axes[k].T)
            for k in range(model.nbody)
            if _moved_by(model, k) != WORLD
        ),
        actuators=tuple(_actuator(model, k, off) for k in range(model.nu)),
        pairs=() if "CONTACT" in off else tuple(_pairs(model, home, "FILTERPARENT" not in off)),
        gravity=model.opt.gravity * ("GRAVITY" not in off),
        timestep=model.opt.timestep,
        integrator=_kind(mujoco.mjtIntegrator, model.opt.integrator),
        implicit_damping="EULERDAMP" not in off,
    )


def _kind(enumeration: Any, value: int) -> str:
    """HINGE for mjJNT_HINGE."""
    return str(enumeration(int(value)).name.partition("_")[2])


def _flags(enumeration: Any, bits: int) -> set[str]:
    return {name.partition("_")[2] for name, bit in enumeration.__members__.items() if "_" in name and bits & int(bit)}


def _name(model: Any, kind: str, index: int) -> str:
    return mujoco.mj_id2name(model, getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}"), index) or f"{kind}{index}"


def _require_supported(model: Any) -> None:
    found = [f"{words} ({field})" for field, words in _UNSUPPORTED.items() if np.any(getattr(model, field, 0))]
    found += [f"a fluid (opt.{field})" for field in ("density", "viscosity") if getattr(model.opt, field)]
    found += [
        f"the flag {flag.lower()}"
        for flag in sorted(_flags(mujoco.mjtEnableBit, model.opt.enableflags) - _HARMLESS_WHEN_ENABLED)
    ]
    if (integrator := _kind(mujoco.mjtIntegrator, model.opt.integrator)) not in _INTEGRATORS:
        found.append(f"the integrator {integrator.lower()}")
    for k, value in enumerate(model.jnt_type):
        if (kind := _kind(mujoco.mjtJoint, value)) not in ("HINGE", "SLIDE"):
            found.append(f"the {kind.lower()} joint {_name(model, 'joint', k)}")
    for field, enumeration, supported in [
        ("trntype", mujoco.mjtTrn, ("JOINT", "JOINTINPARENT")),
        ("dyntype", mujoco.mjtDyn, ("NONE",)),
        ("gaintype", mujoco.mjtGain, ("FIXED", "AFFINE")),
        ("biastype", mujoco.mjtBias, ("NONE", "AFFINE")),
    ]:
        for k, value in enumerate(getattr(model, f"actuator_{field}")):
            if (kind := _kind(enumeration, value)) not in supported:
                found.append(f"{field} = {kind.lower()} in the actuator {_name(model, 'actuator', k)}")
    if model.nu != len(model.actuator_trntype):
        found.append("an actuator that has several controls, or none")
    found += [
        f"the joint {_name(model, 'joint', k)} on a mocap body"
        for k, body in enumerate(model.jnt_bodyid)
        if _is_mocap(model, body)
    ]
    if found:
        raise ModelError(
            f"this model has {', '.join(found[:8])}, which from_mujoco does not support. "
            "Remove that from the model, or use fit_model."
        )
    if not 0 < model.njnt <= MAX_JOINTS:
        raise ModelError(f"this model has {model.njnt} joints, and may have from 1 to {MAX_JOINTS}.")


def _is_mocap(model: Any, body: int) -> bool:
    """Whether the user's program can put this body anywhere at any time."""
    return bool(body and (model.body_mocapid[body] >= 0 or _is_mocap(model, model.body_parentid[body])))


def _moved_by(model: Any, body: int) -> int:
    weld = model.body_weldid[body]
    return int(model.body_jntadr[weld] + model.body_jntnum[weld] - 1) if model.body_jntnum[weld] else WORLD


def _range(limited: Any, ends: np.ndarray) -> Range | None:
    return (float(ends[0]), float(ends[1])) if limited else None


def _joint(model: Any, home: Any, k: int, off: set[str]) -> Joint:
    """With only hinges and slides, a joint's number is also that of its position and its velocity."""
    return Joint(
        name=_name(model, "joint", k),
        parent=int(model.dof_parentid[k]),
        is_hinge=_kind(mujoco.mjtJoint, model.jnt_type[k]) == "HINGE",
        anchor=home.xanchor[k],
        axis=home.xaxis[k],
        reference=model.qpos0[k],
        armature=model.dof_armature[k],
        damping=model.dof_damping[k] * ("DAMPER" not in off),
        stiffness=model.jnt_stiffness[k] * ("SPRING" not in off),
        spring_rest=model.qpos_spring[k],
        free_range=_range(
            model.jnt_limited[k] and "LIMIT" not in off, model.jnt_range[k] + model.jnt_margin[k] * np.array([1, -1])
        ),
        force_range=_range(model.jnt_actfrclimited[k] and "ACTUATION" not in off, model.jnt_actfrcrange[k]),
        fixed_inertia=model.dof_M0[k] if model.dof_simplenum[k] else None,
    )


def _actuator(model: Any, k: int, off: set[str]) -> Actuator:
    group = int(model.actuator_group[k])
    acts = "ACTUATION" not in off and not (0 <= group <= 30 and model.opt.disableactuator >> group & 1)
    fixed_gain = _kind(mujoco.mjtGain, model.actuator_gaintype[k]) == "FIXED"
    biased = _kind(mujoco.mjtBias, model.actuator_biastype[k]) == "AFFINE"
    return Actuator(
        name=_name(model, "actuator", k),
        joint=int(model.actuator_trnid[k, 0]),
        gear=model.actuator_gear[k, 0],
        gain=model.actuator_gainprm[k, :3] * ([1, 0, 0] if fixed_gain else 1) * acts,
        bias=model.actuator_biasprm[k, :3] * biased * acts,
        control_range=_range(model.actuator_ctrllimited[k], model.actuator_ctrlrange[k]),
        force_range=_range(model.actuator_forcelimited[k] and acts, model.actuator_forcerange[k]),
    )


def _pairs(model: Any, home: Any, filters_parents: bool) -> list[Pair]:
    """MuJoCo's choice of pairs. Its releases combine margins and gaps differently, and their sum covers each way."""
    reach = model.geom_margin + np.abs(model.geom_gap)
    margins = {}
    for a, b in itertools.combinations(np.flatnonzero(model.geom_contype | model.geom_conaffinity).tolist(), 2):
        bodies = sorted(model.geom_bodyid[[a, b]].tolist())
        welds = model.body_weldid[bodies]
        is_child = welds.all() and (model.body_weldid[model.body_parentid[welds]] == welds[::-1]).any()
        if (
            (model.geom_contype[[a, b]] & model.geom_conaffinity[[b, a]]).any()
            and not (filters_parents and is_child)
            and (bodies[0] << 16) + bodies[1] not in model.exclude_signature
        ):
            margins[a, b] = reach[a] + reach[b]
    for k in range(model.npair):
        a, b = int(model.pair_geom1[k]), int(model.pair_geom2[k])
        margins[a, b] = max(margins.get((a, b), 0), model.pair_margin[k] + abs(model.pair_gap[k]))
    return [
        Pair(_geom(model, home, a), _geom(model, home, b), margin)
        for (a, b), margin in margins.items()
        if _moved_by(model, model.geom_bodyid[a]) != _moved_by(model, model.geom_bodyid[b])
    ]


def _geom(model: Any, home: Any, k: int) -> Geom:
    name, kind, size = _name(model, "geom", k), _kind(mujoco.mjtGeom, model.geom_type[k]), model.geom_size[k]
    centre, axes = home.geom_xpos[k], home.geom_xmat[k].reshape(3, 3)
    if _is_mocap(model, model.geom_bodyid[k]):
        raise ModelError(
            f"the geom {name} of a mocap body can make contact anywhere. Set its contype and conaffinity to 0."
        )
    match kind:
        case "PLANE":
            box, radius = np.zeros(3), 0.0
        case "SPHERE":
            box, radius = np.zeros(3), size[0]
        case "CAPSULE":
            box, radius = np.array([0, 0, size[1]]), size[0]
        case "CYLINDER":
            box, radius = size[[0, 0, 1]], 0.0
        case "BOX" | "ELLIPSOID":
            box, radius = size, 0.0
        case "MESH":
            centre, box, radius = centre + axes @ model.geom_aabb[k, :3], model.geom_aabb[k, 3:], 0.0
        case _:
            raise ModelError(f"contact with the {kind.lower()} geom {name} is not supported. Use simpler shapes.")
    return Geom(name, _moved_by(model, model.geom_bodyid[k]), centre, axes, box, radius, kind == "PLANE")
