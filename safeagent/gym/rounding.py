"""Observations in float32 are rounded states. The proof behind a wrapper has to cover that."""

import warnings
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

import safeagent
from safeagent.certificate import Certificate
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.shield import Shield

_TIMEOUT = 60


def covering(shield: Any, observations: spaces.Space[Any], as_it_is: bool) -> Any:
    """`shield`, or if its proof leaves out the rounding, one with the same settings and bound whose proof does not.

    `as_it_is` says that an observation is the state. Where there is no such shield, this warns.
    """
    if observations.dtype != np.float32 or not isinstance(shield, Shield) or shield.certificate is None:
        return shield
    errors = _errors(shield.formulation.core)
    if _covers(shield.certificate, errors, as_it_is):
        return shield
    certificate = _with_sensor(shield.certificate) if as_it_is and np.isfinite(errors).all() else None
    try:
        wider = None if certificate is None else shield.with_certificate(certificate)
    except ModelError:
        wider = None
    if wider is not None and (shield.step_bound is None or (wider.step_bound or 0) <= shield.step_bound):
        return wider
    warnings.warn(
        "The observations are float32, and no proof was found that covers their rounding. Declare it under [sensor], "
        "as 6e-8 times the largest size of each state, and see what `verify` says.",
        stacklevel=3,
    )
    return shield


@np.errstate(over="ignore", invalid="ignore")
def _errors(core: Core) -> np.ndarray:
    """The most that each state is rounded. It is not finite for an endless range."""
    sizes = np.array([0 if x.integer else np.abs(x.box).max() for x in core.states])
    return np.spacing((sizes * (1 - 2.0**-23)).astype(np.float32)).astype(float) / 2 * (sizes > 0)


@np.errstate(invalid="ignore")
def _covers(certificate: Certificate, errors: np.ndarray, as_it_is: bool) -> bool:
    """Whether sensor errors cover the rounding, or else no law reads the state and each cell's margin does."""
    core = certificate.formulation.core
    read = g.variables(*(part for action in core.actions for part in (*action.law, action.when)))
    # How much a state is rounded is not known if its range is infinite, or if it is worked out from observations.
    known = np.where(np.isfinite(errors) & as_it_is, errors, 0).tolist()
    if all(x.integer or (x.sensor and x.sensor >= error) for x, error in zip(core.states, known, strict=True)):
        return True
    return all(x.integer for x in read) and all(
        len(cells.tree) == 1 or np.all((errors if cells.axes is None else np.abs(cells.axes) @ errors) <= cells.slack)
        for cells in (proof.cells for proof in certificate.tasks)
    )


@lru_cache(8)
def _with_sensor(certificate: Certificate) -> Certificate | None:
    """The same task, with at least the same δ, proved with the rounding as sensor error."""
    formulation, proof = certificate.formulation, certificate.tasks[0]
    pairs = zip(formulation.core.states, _errors(formulation.core).tolist(), strict=True)
    sensor = {x.name: x.sensor + Fraction(error) for x, error in pairs if error and not x.delayed}
    if proof.method == "table":
        verdict = safeagent.synthesize(formulation.replace(sensor=sensor), timeout=_TIMEOUT)
    else:
        task = {"min_drop": proof.delta} if proof.delta else {}
        verdict = safeagent.verify(formulation.replace(sensor=sensor, task=task), timeout=_TIMEOUT)
    return verdict.certificate if isinstance(verdict, safeagent.Proved) else None
