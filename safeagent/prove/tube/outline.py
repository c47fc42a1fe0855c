"""The tubes of a proof as bounds on each state over time, for drawing."""

from typing import NamedTuple

import numpy as np

from safeagent.certificate.tube import Returning, TubeProof
from safeagent.check.rules.horizon import carried
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import Ellipsoid
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model.core import Core


class Outline(NamedTuple):
    """From times[k] to times[k + 1], the states of every run are from low[k] to high[k]."""

    times: np.ndarray
    low: np.ndarray  # (samples, states), in the order of `core.names`.
    high: np.ndarray


def outline(core: Core, proof: TubeProof) -> Outline:
    """Of the tubes from the starts or, for a set that returns, of that set's own tube."""
    setting = Setting(core, core.tasks[0], proof.centre if isinstance(proof, Returning) else None)
    tube, size = Tube(setting.loop(proof.action), proof.generators), len(core.states)
    if isinstance(proof, Returning):
        runs = [(Ellipsoid(setting, proof.matrix).states, proof.samples, proof.substeps)]
    else:
        runs = [
            (Zonotope.box(leaf.low, leaf.high), leaf.samples, leaf.substeps) for leaf in setting.leaves(proof.starts)
        ]
    longest = max((samples for _, samples, _ in runs), default=0)
    low, high = np.full((longest, size), np.inf), np.full((longest, size), -np.inf)
    for start, samples, substeps in runs:
        done = carried(tube, start, samples, substeps).samples
        low[:done] = np.minimum(low[:done], tube.spans["low"][:, :size])
        high[:done] = np.maximum(high[:done], tube.spans["high"][:, :size])
    return Outline(np.arange(longest + 1) * float(tube.loop.period), low, high)
