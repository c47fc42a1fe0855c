"""Is the code that runs the code that was proved? These tests compare a user's functions with the model.

Each first tries a few thousand states that cover every branch and boundary, then lets Hypothesis draw more, and
shrinks whatever fails. A pass is evidence, and no proof.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from hypothesis import given
from hypothesis.strategies import SearchStrategy

from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.numeric import sampling
from safeagent.numeric.simulator import UNDEFINED, Simulator
from safeagent.regions import Regions, Subject, regions_of
from safeagent.shield.continuous import with_held_inputs
from safeagent.testing import strategies
from safeagent.testing.pools import Pool, Pools, Test, of_states
from safeagent.testing.values import State, in_order, named

__all__ = ["assert_conforms", "assert_matches_law"]

Array = np.ndarray
Cases = SearchStrategy[Any] | Iterable[Any] | None
Check = Callable[[Any], bool]  # It raises at a mismatch, and gives False where there is nothing to compare.

_LEAST_TOLERANCE = 1e-6  # Leaves room for float32, and for an adaptive solver.
_ROUNDING = 1e-9
_NOISE = Fraction(7)  # Deviations. One draw in 10**11 is further out.


class Mismatch(AssertionError):
    """A difference of this `size`, told with its numbers."""

    def __init__(self, headline: str, rows: Sequence[tuple[str, str]] = (), place: str = "", size: float = 0) -> None:
        super().__init__("\n".join([headline, *(f"  {label:<11}{text}" for label, text in rows if text), place]))
        self.size = np.inf if np.isnan(size) else size


def assert_matches_law(
    subject: Subject,
    controller: Callable[[Array], Any],
    action: str | None = None,
    *,
    tolerance: float = 1e-9,
    states: Cases = None,
) -> None:
    """Assert that `controller(state)` gives the inputs of the action's law, at safe states where that is offered.

    The state is an array, which goes on with any parameters, setpoints and the time.
    The result is a number, a sequence or a mapping by name. `tolerance` is relative to 1 + |u|,
    and within that relative distance of a guard either side's value counts; float32 code needs about 1e-6.
    `states`, a strategy or a list, replaces the usual ones.
    """
    __tracebackhide__ = True
    regions = regions_of(subject)
    core, index = regions.core, regions.action_index(action)
    _require_tolerance(tolerance)
    if not core.inputs or not core.actions:
        raise ModelError(f"{core.name!r} has no law to compare with. Add [input] and [actions].")
    if index is None and len(core.actions) > 1:
        raise ModelError(f"say which action the controller stands for: {', '.join(regions.formulation.actions)}.")
    law, names = core.actions[index or 0], [u.name for u in core.inputs]
    applies = g.all_of(law.when, law.defined)

    def check(state: State) -> bool:
        __tracebackhide__ = True
        values = regions.values([applies, *law.law], _around(np.array(state), core.states, tolerance))
        if not values[0, 0]:
            return False
        expected, place = values[values[:, 0] > 0, 1:], f"Replay it with states=[{state!r}]."
        got = in_order(names, _called(place, controller, np.array(state)), "the controller's result")
        room = tolerance * (1 + np.abs(expected))
        # The law's own slope, over the rounding of the state, is allowed for. A jump is not.
        slope = np.abs(expected - expected[0])
        room[0] += np.where(slope < np.sqrt(tolerance) * (1 + np.abs(expected)), slope, 0).max(0)
        if not (np.abs(expected - got) <= room).all(1).any():
            rows = [("state", _spell(state)), ("proved law", _spell(named(names, expected[0])))]
            gap = np.abs(expected[0] - got).max()
            rows += [("controller", _spell(got)), ("difference", f"{gap:.3g}")]
            raise Mismatch(f"The controller is not the law of {law.name!r} in {core.name!r}.", rows, place, gap)
        return True

    if states is None:
        # Within a longer action, the law also runs at safe states outside the certified region.
        domain, accept = _where_promised(regions) if core.samples == 1 else (regions.task.safe, None)
        _falsify(of_states(regions, action=index or 0, domain=g.all_of(applies, domain), accept=accept), check)
    else:
        _require_compared(_try_each(states, lambda state: check(in_order(core.names, state, "a state"))))


def assert_conforms(
    subject: Subject,
    step: Callable[..., Any],
    *,
    tolerance: float | None = None,
    period: float | None = None,
    pass_uncertain: bool = False,
    cases: Cases = None,
) -> None:
    """Assert that `step(state, inputs)` gives the model's state one sample later, with the inputs held.

    Both are arrays, and the result is a sequence or a mapping by name. Under a delay they are the plant's own state
    and the input that reaches it. The state goes on with any parameters, setpoints and the time, which the result may
    leave out. A sample is one [step], or `timing.period`, or else `period`.

    The result must lie within `tolerance`, relative to 1 + |x|, of what the model can do under some disturbance. By
    default that is the simulator's tolerance, and at least 1e-6. With `pass_uncertain`, `step` gets a third argument,
    a dict of the uncertain values and noises, and must match the model under just those.
    With a certificate, only states of its region are tried, and otherwise any that are safe.
    `cases`, a strategy or a list of States that name the states, inputs and those values, replaces the usual ones.
    """
    __tracebackhide__ = True
    regions = regions_of(subject)
    plant = _Plant(regions, period)
    core = regions.core
    tolerance = max(plant.simulator.tolerance, _LEAST_TOLERANCE) if tolerance is None else tolerance
    _require_tolerance(tolerance)
    free = [*plant.states, *core.inputs, *(plant.uncertain if pass_uncertain else ())]
    names, d, m = [x.name for x in free], len(plant.states), len(core.inputs)
    own = plant.own

    def check(case: State) -> bool:
        __tracebackhide__ = True
        state, inputs, values = np.split(np.array(case), [d, d + m])
        ends = plant.ends(state, inputs, values if pass_uncertain else None)
        if not len(ends):
            return False
        extra = [named(names[d + m :], values)._asdict()] if pass_uncertain else []
        place = f"Replay it with cases=[{case!r}]."
        result = _called(place, step, state.copy(), inputs.copy(), *extra)
        result = result[:own] if isinstance(result, np.ndarray | list) and np.shape(result) == (d,) else result
        got = in_order(names[:own], result, "the simulator's result")
        if not (error := plant.error(ends, np.array(got))).max() <= tolerance:
            rows = [("state", _spell(named(names[:d], state))), ("inputs", _spell(named(names[d:], case[d:])))]
            spans = zip(names[:own], ends.min(0), ends.max(0), strict=True)
            exact = pass_uncertain or not plant.uncertain
            span = ", ".join(f"{name} in [{low:.12g}, {high:.12g}]" for name, low, high in spans)
            rows += [("model", _spell(named(names[:own], ends[0])) if exact else span), ("simulator", _spell(got))]
            rows += [("error", f"{error.max():.3g} in {names[error.argmax()]}, and the tolerance is {tolerance:.3g}")]
            raise Mismatch(f"The simulator is not the model of {core.name!r}.", rows, place, error.max())
        return True

    if cases is None:
        domain, accept = _where_promised(regions)
        domain, *guards = plant.in_terms_of(free, [domain, *core.dynamics, *core.reset])
        accept_case = accept and (lambda rows: accept(plant.whole_states(rows[:, :d], rows[:, d : d + m])))
        _falsify(Pools(free, domain, guards, accept=accept_case), check)
    else:
        _require_compared(_try_each(cases, lambda case: check(in_order(names, case, "a case"))))


def _where_promised(regions: Regions) -> tuple[g.Expr, Test | None]:
    """The certified region, as a condition and a further test of points. With no certificate, the safe set."""
    if regions.proof is None:
        return regions.task.safe, None
    return regions.predicate, regions.certified


class _Plant:
    """One sample of the model under held inputs, without its delay."""

    def __init__(self, regions: Regions, period: float | None) -> None:
        core = self.core = regions.core
        if not core.dynamics:
            raise ModelError(f"{core.name!r} has no dynamics to compare with. Add [flow] or [step].")
        if period is not None and (core.time == "step" or not 0 < period < np.inf):
            raise ModelError(f"period={period}: give a positive time, and only for a [flow].")
        if period is None and core.time == "continuous":
            raise ModelError("this model has no timing.period. Say how long a step of the simulator is, with period=.")
        held = with_held_inputs(replace(core, period=Fraction(str(period)) if period else core.period))
        self.regions, self.simulator = regions, Simulator(held)
        self.states = [x for x in core.states if not x.delayed]
        self.own = sum(not (x.parameter or x.clock) for x in self.states)  # How many of them the simulator moves.
        self._delayed = [x for x in core.states if x.delayed]
        self._queue = len(self._delayed) // max(len(core.inputs), 1)
        read = set(g.variables(*core.dynamics, *core.reset))  # Not the sensors' errors.
        everything = bounded_noise(core, _NOISE)
        self._columns = [k for k, w in enumerate(everything) if w.symbol in read]
        self.uncertain = [everything[k] for k in self._columns]
        self._tried = sampling.corners(self.uncertain, 64)[::-1]
        if self.uncertain:
            self._tried = np.vstack([self._tried, sampling.sample(self.uncertain, g.TRUE, 32)])
        self._turn = np.array([np.ptp(x.box) if x.periodic else 0.0 for x in self.states[: self.own]])

    def in_terms_of(self, free: Sequence[Variable], expressions: list[g.Expr]) -> list[g.Expr]:
        queue = zip(self._delayed, self.core.inputs * self._queue, strict=True)
        expressions = g.substitute(expressions, {old.symbol: u.symbol for old, u in queue})
        return self.regions.nominal(expressions, but=[x.name for x in free])

    def whole_states(self, states: Array, inputs: Array) -> Array:
        """Rows of the model's states, in which every delayed input is the one that reaches the plant."""
        return np.hstack([states[:, : self.own], np.tile(inputs, self._queue), states[:, self.own :]])

    def ends(self, state: Array, inputs: Array, values: Array | None) -> Array:
        """Where the model goes from within rounding of `state`, under `values` or a spread of them."""
        near, tried = _around(state, self.states, _ROUNDING), self._tried if values is None else values[None]
        held = np.tile(inputs, (len(near), 1))
        starts = np.hstack([self.whole_states(near, held), held]).repeat(len(tried), axis=0)
        uncertain = np.tile(self.simulator.nominal, (len(starts), 1))
        uncertain[:, self._columns] = np.tile(tried, (len(near), 1))
        ends, _, _, flags = self.simulator.run(starts, 0, uncertain)
        defined = flags & UNDEFINED == 0
        return ends[defined & defined[0], : self.own]

    def _shortest(self, gaps: Array) -> Array:
        return np.where(self._turn > 0, (gaps + self._turn / 2) % self._turn - self._turn / 2, gaps)

    @np.errstate(all="ignore")
    def error(self, ends: Array, got: Array) -> Array:
        """For each state, how far `got` is outside the range of `ends`, relative to 1 + |x|."""
        gaps = self._shortest(ends[0] - got) + self._shortest(ends - ends[0])
        outside = np.maximum(np.maximum(gaps.min(0), -gaps.max(0)), 0)
        return np.nan_to_num(outside / (1 + np.abs(ends[0])), nan=np.inf, posinf=np.inf)


def _around(state: Array, variables: Sequence[Variable], rounding: float) -> Array:
    """`state`, and then its neighbours along each axis. Zero and whole-numbered states are exact."""
    steps = np.diag(np.abs(state) * rounding * [not x.integer for x in variables])
    return np.vstack([state, state + steps, state - steps])


def _require_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < np.inf:
        raise ModelError(f"tolerance={tolerance}: give a finite number that is not negative.")


def _called(place: str, function: Callable[..., Any], *arguments: Any) -> Any:
    __tracebackhide__ = True
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(place)
        raise


def _spell(values: State) -> str:
    return ", ".join(f"{name} = {value:.12g}" for name, value in values._asdict().items())


def _try_each(cases: Cases, check: Check) -> bool:
    """Whether any case was compared."""
    __tracebackhide__ = True
    if not isinstance(cases, SearchStrategy):
        return sum(map(check, () if cases is None else cases)) > 0
    compared = set()

    @strategies.own_settings(database=None)
    @given(cases)
    def compare(case: Any) -> None:
        __tracebackhide__ = True
        compared.add(check(case))

    compare()
    return True in compared


def _require_compared(compared: bool) -> None:
    if not compared:
        raise ModelError(
            "nothing was tested: the cases are empty, or at each the action is not offered or the model is undefined."
        )


def _falsify(pools: Pools, check: Check) -> None:
    """Try every point of every pool. Hypothesis shrinks one of the worst, or else draws further ones."""
    __tracebackhide__ = True
    mixture, failures, compared = strategies.usual_mixture(pools), [], False
    for point in (point for _, kind in mixture for pool in kind for point in pool.points):
        try:
            compared |= check(named(pools.names, point))
        except ModelError:
            raise
        except Exception as error:
            failures.append((error.size if isinstance(error, Mismatch) else np.inf, point, error))
            if failures[-1][0] == np.inf:
                break
    if not failures:
        _require_compared(_try_each(strategies.drawn_from(pools, mixture), check) or compared)
        return
    # The simplest case that fails at all is just beyond the tolerance, and would pass for rounding.
    telling = max(size for size, _, _ in failures) / 4
    _, point, first = next(failure for failure in failures if failure[0] >= telling)

    def check_clearly(state: State) -> bool:
        __tracebackhide__ = True
        try:
            check(state)
        except Mismatch as error:
            if error.size >= telling:
                raise
        return True

    around = Pool(point[None], pools.belongs, np.zeros(len(point)))
    _try_each(strategies.drawn_from(pools, [(1, [around])]), check_clearly)
    raise first  # The function has a memory, and did not fail again.
