"""The tubes of a proof, which its certificate does not hold, carried again to be drawn."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Certificate, Tree
from safeagent.certificate.tube import Returning, TubeProof
from safeagent.check.rules.horizon import carried, loop_of, tube_for
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import settings_for
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.tube.loop import period_of
from safeagent.check.tube.tube import Zonotope
from safeagent.model.errors import ModelError

Array = np.ndarray

_MOST_TUBES = 256


class Bounds(NamedTuple):
    """(samples, states): bounds that hold throughout each sample of one tube, or for a map after each step."""

    low: Array
    high: Array


class Tubes(NamedTuple):
    period: float
    from_starts: list[Bounds]
    total: int  # How many set out from the starts. If there are very many, `from_starts` has an even share of them.
    returning: Bounds | None  # The tube of the ellipsoid that returns into itself.

    def hull(self) -> Bounds:
        """Around all of `from_starts` that last as far as each sample."""
        longest = max(self.from_starts, key=lambda tube: len(tube.low))
        low, high = longest.low.copy(), longest.high.copy()
        for tube in self.from_starts:
            end = len(tube.low)
            low[:end], high[:end] = np.minimum(low[:end], tube.low), np.maximum(high[:end], tube.high)
        return Bounds(low, high)

    def boxes(self) -> Bounds:
        """Those of every sample of every tube."""
        every = [*self.from_starts, *([self.returning] if self.returning else [])]
        return Bounds(*map(np.vstack, zip(*every, strict=True)))


@lru_cache(maxsize=2)
def tubes_of(certificate: Certificate) -> Tubes:
    core, proof = certificate.formulation.core, next(iter(certificate.tasks), None)
    if not isinstance(proof, TubeProof):
        raise ModelError("this is not a proof by tubes. Use plot_region.")
    setting = Setting(core, core.tasks[0])
    if isinstance(proof, Returning):
        setting = settings_for(core, proof.centre, proof.stride).leading
    tube, leaves = tube_for(loop_of(setting, proof), proof), setting.leaves(proof.starts)

    def bounds(start: Zonotope, samples: int, substeps: int) -> Bounds:
        carried(tube, start, samples, substeps)
        spans = tube.spans[:, : len(core.states)]
        return Bounds(spans["low"].copy(), spans["high"].copy())

    from_starts = [
        bounds(setting.states_in(Zonotope.box(leaf.low, leaf.high)), leaf.samples, leaf.substeps)
        for leaf in leaves[:: max(1, -(-len(leaves) // _MOST_TUBES))]
    ]
    returning = None
    if isinstance(proof, Returning):
        ellipsoid = Ellipsoid(setting, proof.matrix)
        boxes = (proof.constants or Tree.whole(*ellipsoid.ranges)).leaves()
        lows, highs = zip(
            *(bounds(ellipsoid.states_for(*box), proof.samples, proof.substeps) for box in zip(*boxes, strict=True)),
            strict=True,
        )
        returning = Bounds(np.min(lows, axis=0), np.max(highs, axis=0))
    return Tubes(float(period_of(setting.core)), from_starts, len(leaves), returning)
