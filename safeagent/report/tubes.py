"""The tubes of a proof, which its certificate does not hold, carried again to be drawn."""

from contextlib import suppress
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
from safeagent.numeric.starts import start_states

Array = np.ndarray

_MOST_TUBES = 1024  # As many as a share has.


class Bounds(NamedTuple):
    """(samples, states): bounds that hold throughout each sample of one tube, or for a map after each step."""

    low: Array
    high: Array


class Tubes(NamedTuple):
    period: float
    origins: Bounds  # A row for the set from which each tube sets out.
    from_starts: list[Bounds]
    total: int  # How many set out from the starts. If there are very many, `from_starts` has an even share of them.
    returning: Bounds | None  # The tube of the ellipsoid that returns into itself.
    start: dict[str, float]  # If there is a setpoint, the one start whose setpoint and parameters the tubes are for.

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
        every = [self.origins, *self.from_starts, *([self.returning] if self.returning else [])]
        return Bounds(*map(np.vstack, zip(*every, strict=True)))


@lru_cache(maxsize=2)
def tubes_of(certificate: Certificate) -> Tubes:
    """Over all setpoints an ellipsoid's tubes would fill the ranges, obstacles and all, so one start's is taken."""
    core, proof = certificate.formulation.core, next(iter(certificate.tasks), None)
    if not isinstance(proof, TubeProof):
        raise ModelError("this is not a proof by tubes. Use plot_region.")
    setting = Setting(core, core.tasks[0])
    start: dict[str, float] = {}
    if isinstance(proof, Returning):
        setting = settings_for(core, proof.centre, proof.stride).leading
    if isinstance(proof, Returning) and core.setpoints:
        with suppress(ModelError):  # No draw hits starts that lie on a surface. All setpoints are then drawn.
            start = dict(zip(core.names, start_states(core, np.random.default_rng(0), 1)[0].tolist(), strict=True))
    fixed = {x.name: start[x.name] for x in core.states if x.parameter and start}
    values = np.array([fixed.get(x.name, np.nan) for x in setting.given])

    def narrowed(low: Array, high: Array) -> tuple[Array, Array]:
        return np.fmax(low, values), np.fmin(high, values)

    def applies(low: Array, high: Array) -> bool:
        return bool(np.less_equal(*narrowed(low, high)).all())

    tube = tube_for(loop_of(setting, proof), proof)
    leaves = [leaf for leaf in setting.leaves(proof.starts) if applies(leaf.low, leaf.high)]

    origins: list[Bounds] = []

    def bounds(states: Zonotope, samples: int, substeps: int) -> Bounds:
        origins.append(Bounds(states.low[: len(core.states)], states.high[: len(core.states)]))
        carried(tube, states, samples, substeps)
        spans = tube.spans[:, : len(core.states)]
        return Bounds(spans["low"].copy(), spans["high"].copy())

    from_starts = [
        bounds(setting.states_in(Zonotope.box(*narrowed(leaf.low, leaf.high))), leaf.samples, leaf.substeps)
        for leaf in leaves[:: max(1, -(-len(leaves) // _MOST_TUBES))]
    ]
    returning = None
    if isinstance(proof, Returning):
        ellipsoid = Ellipsoid(setting, proof.matrix)
        boxes = zip(*(proof.constants or Tree.whole(*ellipsoid.ranges)).leaves(), strict=True)
        sets = [ellipsoid.states_for(*narrowed(*box)) for box in boxes if applies(*box)]
        lows, highs = zip(*(bounds(states, proof.samples, proof.substeps) for states in sets), strict=True)
        returning = Bounds(np.min(lows, axis=0), np.max(highs, axis=0))
    first = Bounds(*map(np.vstack, zip(*origins, strict=True)))
    return Tubes(float(period_of(setting.core)), first, from_starts, len(leaves), returning, start)
