"""Which plans are put to the tube, and the nearest input that passes. Only `Verifier.verify` is believed."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.rules.recovery import CertifiedSet, Result, Verifier
from safeagent.check.rules.recovery_tube import HELD, Ending
from safeagent.model.core import Core
from safeagent.shield.continuous import limits
from safeagent.shield.recovery.clock import Clock
from safeagent.shield.recovery.nearest import shortest, solver
from safeagent.shield.recovery.search import NO_ACTION, Search
from safeagent.shield.recovery.setpoints import Setpoints

Array = np.ndarray

MOST_TAILS = 2  # Tubes for one action, or for one value of the inputs.
MOST_INPUTS = 8  # Values of the inputs that one decision tries.
_WORK = 1e7  # It tries no more of them once its tubes have done this much: see `Verifier.work`.
_PROJECTIONS, _BISECTIONS = 6, 3
_OVERSHOOT = 0.01  # A projection aims past each condition by this share of what it exceeded, doubling each time,
_LEAST_STEP = 2.0**-18  # and by this share of the inputs' ranges.
_LENIENT = 2.0**-40  # The kernel compares values in doubles, and the exact test follows.
_NONE = np.zeros(0, np.int64)


class Plan(NamedTuple):
    """It is verified. `inputs`, if there are any, come before the `actions`."""

    inputs: Array | None
    actions: Array
    end: float  # At least L at its end, or -inf if that is in the goal.
    row: Array  # The measurement that it starts from, with its setpoints.
    expected: Array  # See `Verifier.first`.


class Origin(NamedTuple):
    """Where plans set out from."""

    row: Array
    box: Array


class Planner:
    """It has its own room to work in, so each thread needs one. Call it under `ieee`."""

    def __init__(
        self, core: Core, target: CertifiedSet, clock: Clock, most: int, substeps: int, generators: int
    ) -> None:
        self.verifier, self.setpoints = Verifier(core, target, most, substeps, generators), Setpoints(core)
        self._search = Search(core, target, most, substeps) if len(core.actions) > 1 else None
        self._clock, self._limits = clock, limits(core.inputs)
        self._fall = float(clock.progress.delta / core.samples) if clock.progress else 0.0
        self._repeated = np.arange(len(core.actions)).repeat(most).reshape(-1, most)
        self.allowance = int(_WORK / self.verifier.work) + 1  # In samples.
        self._cuts: tuple[Array, Array] | None = None  # Of the last inputs that failed.
        solver()
        self.samples = 0  # How many its tubes have computed so far.

    def moved(self, origin: Origin) -> Origin:
        """With the setpoints where a plan is most likely to be found."""
        if (row := self.setpoints.moved(origin.row)) is origin.row:
            return origin
        box, columns = origin.box.copy(), self.setpoints.columns
        box[columns] = row[columns, None]
        return Origin(row, box)

    def _tails(self, row: Array, first: int, inputs: Array | None) -> Iterator[Array]:
        """What might follow the first action: the law that is certified soonest, a mixture, and the next law."""
        if self._search is None:
            yield self._repeated[0]
            return
        runs = [self._search.run(row, first, inputs, only) for only in range(len(self._repeated))]
        laws = [self._repeated[a] for _, a in sorted((run[1], a) for a, run in enumerate(runs) if run)]
        yield from laws[:1]
        if mixed := self._search.run(row, first, inputs):
            yield mixed[0]
        yield from laws[1:]

    def _verify(self, box: Array, actions: Array, inputs: Array | None, ceiling: Fraction | None = None) -> Result:
        hint = np.inf if ceiling is None else float(ceiling) + _LENIENT * abs(float(ceiling))
        result = self.verifier.verify(box, actions, inputs, hint, self._fall)
        self.samples += result.samples
        return result

    def assess(self, box: Array) -> Result:
        """The plan with no actions."""
        return self.verifier.verify(box)

    def expect(self, box: Array, action: int) -> Array:
        """See `Verifier.first`."""
        self._verify(box, self._repeated[action, :1], None)
        return self.verifier.first

    def plan(self, origin: Origin, ceiling: Fraction | None, first: int | Array = NO_ACTION) -> Plan | None:
        """One that begins with this action or these inputs, and whose value is at most `ceiling`."""
        inputs, action = (None, first) if isinstance(first, int) else (first, HELD)
        holds = inputs is not None
        self._cuts = None
        for _, tail in zip(range(MOST_TAILS), self._tails(origin.row, action, inputs), strict=False):
            actions = np.concatenate([[action], tail]) if action >= 0 else tail
            result = self._verify(origin.box, actions, inputs, ceiling)
            if result.verified:
                value = self._clock.value(result.value, result.actions - holds, holds)
                if ceiling is None or (value is not None and value <= ceiling):
                    return Plan(
                        inputs, actions[: result.actions - holds], result.value, origin.row, self.verifier.first
                    )
            elif holds and result.ending == Ending.FAULT and self._cuts is None:
                self._cuts = self.verifier.cuts
        return None

    def legal(self, inputs: Array, single: bool) -> Array:
        """As doubles within their limits, which float32 holds exactly if they are `single`."""
        if not single:
            return inputs.clip(*self._limits[:2])
        return inputs.clip(*self._limits[2:]).astype(np.float32).astype(float)

    @np.errstate(all="ignore")
    def nearest(
        self, origin: Origin, ceiling: Fraction | None, wanted: Array, safe: Array, single: bool
    ) -> Plan | None:
        """A plan that begins with the `legal` inputs `wanted`, or else with inputs near them.

        Each tube that fails says by how much it broke each condition, and how that changes with the inputs. The next
        try is the nearest point that satisfies all of those so far. If that leads nowhere, the line to the inputs
        `safe` is bisected.
        """
        scales, inputs, tries = self.verifier.scales, wanted, 0
        spent = self.samples + self.allowance
        normals = [np.eye(len(wanted)), -np.eye(len(wanted))]
        bounds = [(self._limits[1] - wanted) / scales, (wanted - self._limits[0]) / scales]
        while np.isfinite(inputs).all():
            if plan := self.plan(origin, ceiling, inputs):
                return plan
            tries += 1
            if self._cuts is None or tries == _PROJECTIONS or self.samples >= spent or not self._cuts[1].any():
                break
            excess, slopes = self._cuts
            margin = 2**tries * (_OVERSHOOT / 2 * excess + _LEAST_STEP * abs(slopes).sum(axis=1))
            normals.append(slopes)
            bounds.append(slopes @ ((inputs - wanted) / scales) - excess - margin)
            if (step := shortest(np.vstack(normals), np.concatenate(bounds))) is None:
                break
            inputs = self.legal(wanted + scales * step, single)
        best = None
        for _ in range(min(_BISECTIONS, MOST_INPUTS - tries) if np.isfinite(inputs + safe).all() else 0):
            if self.samples >= spent:
                break
            middle = self.legal(inputs / 2 + safe / 2, single)
            if plan := self.plan(origin, ceiling, middle):
                best, safe = plan, middle
            else:
                inputs = middle
        return best


def without_actions(origin: Origin, end: float) -> Plan:
    """The plan from a state where the certificate has taken over."""
    return Plan(None, _NONE, end, origin.row, np.empty(0))
