"""The simulator: one action from each of many states, side by side in the processor's vector lanes.

    simulator = Simulator(formulation.core)
    outcome = simulator.run(states, actions)         # Arrays: states, costs, samples and flags.

    @kernel
    def use(handle, ...):                            # Pass simulator.handle, and keep the simulator alive.
        advance(handle, states, actions, uncertain, seeds, ends, costs, samples, flags, n)

A row's result depends on that row alone: not on its position, its neighbours or the size of the batch. A batch
costs about the same for 1 row as for `simulator.lanes` rows.

The flags of a row are a sum of:

    GOAL           it ended in the goal
    UNSAFE         it was outside the safe set at the start, or after some integration step
    INPUT_LIMIT    a law asked for an input outside its range; the input is applied all the same
    UNDEFINED      an expression had no value, or the state is not finite
    OUT_OF_RANGE   it ended outside both the goal and the declared ranges
    NOT_OFFERED    the action's `when` was false at the start

INADMISSIBLE is all but the first. A fault does not stop the action. With HOLDING added to an action's index, it
runs under the task that applies once the goal has been entered: it lasts in full, and has no terminal cost.
With k * CUT_AFTER added, it lasts at most k samples.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.compiling.jit import inline, kernel
from safeagent.floating import ieee
from safeagent.model.core import Core
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import call
from safeagent.numeric.sampling import nominal as nominal
from safeagent.numeric.sampling import scatter as scatter
from safeagent.numeric.stepping import CUT_AFTER as CUT_AFTER
from safeagent.numeric.stepping import GOAL as GOAL
from safeagent.numeric.stepping import HOLDING as HOLDING
from safeagent.numeric.stepping import INADMISSIBLE as INADMISSIBLE
from safeagent.numeric.stepping import INPUT_LIMIT as INPUT_LIMIT
from safeagent.numeric.stepping import NOT_OFFERED as NOT_OFFERED
from safeagent.numeric.stepping import OUT_OF_RANGE as OUT_OF_RANGE
from safeagent.numeric.stepping import UNDEFINED as UNDEFINED
from safeagent.numeric.stepping import UNSAFE as UNSAFE
from safeagent.numeric.stepping import write_simulator

MAX_SUBSTEPS = 1 << 15
_MAX_STATED_SUBSTEPS = 10**9
_ENDLESS = 2**62
_ACCURACY = 1e-6  # Sought over one action, relative to 1 + |x|.
_PROBES = 256
_KINKS = 0.05  # The share of probes that may straddle a switch, where no step is short enough.
_AT_KINKS = 1e-2  # The error allowed to those in one sample. More is taken for instability.

_SILENT = np.zeros(1, np.int64)  # An alarm that never rings.

Array = np.ndarray
Handle = tuple[int, int, int, int]  # The code's address, the samples in an action, substeps, and an alarm's address.


@inline
def advance(
    handle: Handle, states: Array, actions: Array, uncertain: Array, seeds: Array,
    ends: Array, costs: Array, samples: Array, flags: Array, n: int,
) -> None:  # fmt: skip
    """In a kernel, run the first n rows. All arrays are C-contiguous, and nothing checks their types or shapes.

    states     float64 (n, states)
    actions    int64 (n), indices
    uncertain  float64 (n, len(simulator.uncertain)). A number is held for the action; NaN is drawn for each sample
    seeds      uint64 (n), a random stream for each row, advanced in place. Not read if nothing is uncertain
    ends       float64 (n, states), written. It may be `states` itself
    costs      float64 (n), written: running and terminal cost, not discounted
    samples    int64 (n), written: the time taken is this times core.period
    flags      int64 (n), written
    """
    call(handle[0], states, actions, uncertain, seeds, ends, costs, samples, flags, n, handle[1], handle[2], handle[3])


@kernel
def _run(handle: Handle, states: Array, actions: Array, uncertain: Array, seeds: Array) -> Any:
    n = len(states)
    ends, costs, samples, flags = np.empty_like(states), np.empty(n), np.empty(n, np.int64), np.empty(n, np.int64)
    advance(handle, states, actions, uncertain, seeds, ends, costs, samples, flags, n)
    return ends, costs, samples, flags


class Outcome(NamedTuple):
    states: Array
    costs: Array
    samples: Array
    flags: Array


def samples_within(core: Core) -> int:
    """The most samples that end by `task.within`. Without that key it is beyond any run."""
    return _ENDLESS if core.within is None else min(max(1, math.floor(core.within / core.period)), _ENDLESS)


def samples_elapsed(core: Core, row: Array) -> int:
    """How many samples have passed, by the clock of a state. A model that does not read `time` has none."""
    return min(round(Fraction(row[len(core.states) - 1]) / core.period), samples_within(core)) if core.clock else 0


def stated_actions(core: Core) -> int | None:
    """How many actions a run may begin before `[simulation] horizon` or `task.within` ends it. None with neither."""
    limits = [] if core.horizon is None else [math.ceil(core.horizon / core.duration)]
    limits += [] if core.within is None else [-(-samples_within(core) // core.samples)]
    return min(limits, default=None)


class Simulator:
    """Compiled simulation of a core model. Flows use classical Runge-Kutta, `substeps` times in each sample.

    `rows`, the usual size of a batch, chooses how many lanes run at once. It changes no result.
    """

    @ieee()
    def __init__(self, core: Core, rows: int | None = None) -> None:
        if not core.dynamics or not core.actions:
            raise ModelError("there is nothing to simulate. Add [flow] or [step], and [actions] to set the inputs.")
        self.core, self._rows = core, rows
        self.uncertain = (*core.disturbances, *core.noises)
        self._code, self.lanes = write_simulator(core, rows)
        self._probed: dict[int, Array] = {}

    @cached_property
    def handle(self) -> Handle:
        """For `advance`, whose caller then answers for the budget. Never store or pickle it."""
        return self._code.address, self.core.samples, self.substeps, _SILENT.ctypes.data

    def within_budget(self, kernel: Any, samples: int, substeps: int, *arguments: Any) -> Any:
        """`kernel(handle, *arguments)`. If time runs out, its calls of `advance` return at once, and this raises."""
        alarm = budget.alarm()
        result = kernel((self._code.address, samples, substeps, alarm.ctypes.data), *arguments)
        budget.consult()
        return result

    @cached_property
    def nominal(self) -> Array:
        """A row of `uncertain` with no noise, and every disturbance in the middle of its range."""
        return np.array([nominal(variable) for variable in self.uncertain], np.float64)

    def draw(self, rng: np.random.Generator, n: int) -> Array:
        """Rows of `uncertain` for n random episodes: unknown constants are drawn now, and the rest are NaN."""
        return np.where([w.constant for w in self.uncertain], scatter(self.uncertain, rng, n), np.nan)

    @ieee()
    def run(
        self, states: Any, actions: Any, uncertain: Any = None, seeds: Array | None = None, samples: int | None = None
    ) -> Outcome:
        """Run an action from each row of `states`, for `samples` samples if that is given.

        `actions` and `uncertain` are broadcast over the rows. With no `uncertain`, everything uncertain is drawn for
        each sample if there are `seeds` (see `advance`), and is nominal if there are none.
        """
        states = np.ascontiguousarray(np.atleast_2d(states), np.float64)
        n, menu = len(states), len(self.core.actions)
        if states.shape != (n, len(self.core.states)):
            raise ModelError(f"a state has {len(self.core.states)} numbers, and these have the shape {states.shape}.")
        chosen, values = np.empty(n, np.int64), np.empty((n, len(self.uncertain)))
        chosen[:] = actions
        values[:] = uncertain if uncertain is not None else self.nominal if seeds is None else np.nan
        if n and (chosen.min() < 0 or (chosen % HOLDING).max() >= menu):
            raise ModelError(f"an action is an index from 0 to {menu - 1}.")
        seeds = np.arange(n, dtype=np.uint64) if seeds is None else seeds
        if seeds.dtype != np.uint64 or seeds.shape != (n,) or not seeds.flags.c_contiguous:
            raise ModelError("seeds must be a contiguous uint64 array, with one for each state.")
        samples = self.core.samples if samples is None else samples
        return Outcome(*self.within_budget(_run, samples, self.substeps, states, chosen, values, seeds))

    @cached_property
    def substeps(self) -> int:
        """From `[simulation] step`, or else the least power of two at which halving the step changes little."""
        core = self.core
        if core.time == "step" or core.step is not None:
            return 1 if core.time == "step" or core.step is None else _stated_substeps(core.period, core.step)
        errors = [self._errors(1)]
        for power in range(MAX_SUBSTEPS.bit_length() - 1):
            errors.append(self._errors(2 << power))
            if _resolved(errors[-2], errors[-1], core.samples):
                return 1 << power
        solvable = np.isfinite(errors[-1])  # From the other probes the solution is undefined, or escapes.
        for power in range(len(errors) - 1):
            if solvable.any() and _resolved(errors[power][solvable], errors[power + 1][solvable], core.samples):
                return 1 << power
        raise ModelError(
            f"flow: {MAX_SUBSTEPS} integration steps in a sample do not give a settled result. The model is very "
            f"stiff, or has no solution over most of its ranges. Shorten the period, or state [simulation] step."
        )

    @cached_property
    def tolerance(self) -> float:
        """How far a state may be from the exact one after an action, relative to 1 + |x|.

        This is `[simulation] tolerance`, or else an estimate, not a bound: ten times what halving the step changes.
        """
        core = self.core
        if core.tolerance is not None or core.time == "step":
            return float(core.tolerance or 1e-9)
        errors = self._errors(self.substeps)
        errors = errors[np.isfinite(errors)]
        # A switch is met a few times in an action, but the ordinary error is made in every sample.
        worst = max(np.quantile(errors, 1 - _KINKS) * core.samples, errors.max()) if len(errors) else 0.0
        return max(10 * float(worst), 1e-9)

    def _errors(self, substeps: int) -> Array:
        """For each probe, what halving the step changes in one sample."""
        coarse, fine = self._probe(substeps), self._probe(2 * substeps)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = (np.abs(coarse - fine) / (1 + np.abs(fine))).max(axis=1)
        return np.where(np.isfinite(errors), errors, np.inf)

    def _probe(self, substeps: int) -> Array:
        """Where one sample takes some random states, which are the same every time."""
        if substeps not in self._probed:
            core, rng = self.core, np.random.default_rng(0)
            states, values = scatter(core.states, rng, _PROBES), scatter(self.uncertain, rng, _PROBES)
            actions, seeds = np.arange(_PROBES) % len(core.actions) + HOLDING, np.arange(_PROBES, dtype=np.uint64)
            self._probed[substeps] = self.within_budget(_run, 1, substeps, states, actions, values, seeds)[0]
        return self._probed[substeps]

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulator, (self.core, self._rows)


def _stated_substeps(period: Fraction, step: Fraction) -> int:
    if (count := math.ceil(period / step)) > _MAX_STATED_SUBSTEPS:
        raise ModelError(
            f"simulation.step: it cuts a sample into over {_MAX_STATED_SUBSTEPS} steps. Give a longer one."
        )
    return count


def _resolved(errors: Array, finer: Array, samples: int) -> bool:
    """Whether every probe is accurate, but for a few whose error does not fall at a high order with the step."""
    rough = errors * samples > _ACCURACY
    if errors.max() > _AT_KINKS or rough.mean() > _KINKS:
        return False
    return not rough.any() or finer.max() > errors.max() / 8
