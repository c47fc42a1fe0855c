"""A box in which the loop is nearly linear, and that it hardly ever leaves."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.certificate import InvalidCertificate
from safeagent.certificate.risk import NearlyLinear
from safeagent.check.risk.linear import risk_of, start_box
from safeagent.check.risk.linearised import Loop, substeps_for
from safeagent.check.risk.promise import most_actions
from safeagent.model import exact
from safeagent.model.core import Core
from safeagent.numeric.sampling import nominal
from safeagent.prove.risk import schedule

_NEAR = 1e-3  # The first box, about the middle of the ranges or of the starts, only gives the slopes.


def _forecast(core: Core, loop: Loop, samples: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimates for the states and inputs over a run: their lowest and highest means, and their largest deviations."""
    n, held, start = len(core.states), len(core.states) + len(core.inputs), start_box(core)
    (A, B), (C, D) = (np.hsplit(each.matrix[:held], [n]) for each in (loop.successor, loop.with_inputs))
    mean, covariance, power = start.low / 2 + start.high / 2, np.zeros((n, n)), np.eye(n)
    low, high, variance, drift = np.inf, -np.inf, np.zeros(held), loop.with_inputs.radius[:held]
    for _ in range(min(samples, schedule.SAMPLES_TO_FORECAST) + 1):
        centre, radius = (
            C @ mean + loop.with_inputs.centre[:held],
            abs(C @ power) @ (start.high - start.low) / 2 + drift,
        )
        low, high = np.minimum(low, centre - radius), np.maximum(high, centre + radius)
        variance = np.maximum(variance, ((C @ covariance) * C).sum(1) + D**2 @ loop.variances)
        drift = drift + abs(C @ power) @ loop.successor.radius
        mean, power = A @ mean + loop.successor.centre, A @ power
        covariance = A @ covariance @ A.T + B * loop.variances @ B.T
    return np.asarray(low), np.asarray(high), np.sqrt(variance)


def _proposals(core: Core, action: int, reach: Fraction, samples: int, middle: np.ndarray) -> Iterator[NearlyLinear]:
    variables = (*core.states, *core.inputs)
    least = [-np.inf if v.low is None else exact.bounds(v.low)[1] for v in variables]
    most = [np.inf if v.high is None else exact.bounds(v.high)[0] for v in variables]
    near = _NEAR * np.minimum(1, np.subtract(most, least))
    loop = Loop(core, core.actions[action], middle - near, middle + near, reach, 1)
    low, high, deviation = _forecast(core, loop, samples)
    margin = float(reach) * deviation + (high - low) / 10 + near * _NEAR
    substeps, steps = substeps_for(core, loop), most_actions(core)
    for scale in schedule.BOX_SCALES:
        yield NearlyLinear(
            risk=1.0,
            expected_steps=None if steps is None else float(steps),
            reach=reach,
            substeps=substeps,
            action=action,
            samples=samples,
            low=np.maximum(low - scale * margin, least),
            high=np.minimum(high + scale * margin, most),
        )


def best_linear(core: Core, reach: Fraction) -> NearlyLinear | None:
    """The proof with the least risk that was found, whether or not the task allows that much."""
    limit = core.within_samples
    lengths = [count for count in schedule.SAMPLES_TO_A_GOAL if core.promise.has_goal and count < (limit or np.inf)]
    start, usual = start_box(core), [nominal(v) for v in (*core.states, *core.inputs)]
    middles = np.unique([usual, [*(start.low / 2 + start.high / 2), *usual[len(core.states) :]]], axis=0)
    best = None
    for action in range(len(core.actions) if core.tasks[0].require == "some" else len(core.actions) == 1):
        for samples, middle in itertools.product(lengths + [limit or 0] * bool(limit), middles):
            with suppress(InvalidCertificate):
                for proof in _proposals(core, action, reach, samples, middle):
                    with suppress(InvalidCertificate):
                        proof = replace(proof, risk=risk_of(core, proof))
                        best = proof if best is None or proof.risk < best.risk else best
    return best
