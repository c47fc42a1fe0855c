"""A bound on the expected rise of the task's own function, with its evidence."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from safeagent.certificate import Proof
from safeagent.certificate.risk import ExpectedDescent
from safeagent.check.risk.formula import Rise
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.numeric import sampling
from safeagent.numeric.enclose import Tape, enclose, record
from safeagent.numeric.frontier import Frontier
from safeagent.numeric.tape import cost
from safeagent.prove import schedule as main_schedule
from safeagent.prove.effort import Effort
from safeagent.prove.extremes import Incumbent, decimal_above
from safeagent.prove.pointwise import Attempt, Counterexample
from safeagent.prove.risk import schedule


def _must_fall(core: Core, proof: ExpectedDescent) -> bool:
    return core.promise.has_goal or (core.within is None and proof.ceiling is not None)


def _a_little_above(seen: Fraction | float, room: Fraction) -> Fraction:
    return decimal_above(Fraction(seen) + abs(Fraction(seen)) * room, schedule.DIGITS)


class _Guesses:
    """Drifts with some room above the highest rise that has been seen. Each counterexample raises that."""

    def __init__(self, core: Core, proof: ExpectedDescent, rises: dict[str, Rise], effort: Effort) -> None:
        self._proof, self._rises, self._effort, self._must_fall = proof, rises, effort, _must_fall(core, proof)
        self._highest = {name: Incumbent(*rise) for name, rise in rises.items()}

    def proved(self, room: Fraction) -> ExpectedDescent | None:
        for _ in range(schedule.DRIFT_TRIES):
            seen = max((each.value for each in self._highest.values() if each.value is not None), default=Fraction(0))
            if seen > 0 and self._must_fall:
                return None
            drift, lemmas = _a_little_above(seen, room), {}
            for name, rise in self._rises.items():
                found = Attempt(rise.at_most(drift), self._effort).decide(schedule.WORK_ON_A_LEMMA)
                if found is None:
                    return None
                if isinstance(found, Counterexample):
                    self._highest[name].learn(found)
                    break
                lemmas[name] = found
            else:
                return replace(self._proof, drift=drift, lemmas=lemmas)
        return None


def by_any_tactic(core: Core, proof: ExpectedDescent, rises: dict[str, Rise], effort: Effort) -> ExpectedDescent | None:
    """For exact moments. A guess that is left undecided is dear, so after the tightest they go from the loosest."""
    guesses = _Guesses(core, proof, rises, effort)
    if (best := guesses.proved(schedule.ROOM_ABOVE_A_DRIFT)) is None:
        for room in schedule.MORE_ROOM_ABOVE_A_DRIFT:
            if (found := guesses.proved(room)) is None:
                break
            best = found
    return best


def _highest(tape: Tape, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each box, a bound on the rise, and whether it lies wholly within the givens."""
    bounds = enclose(tape, low, high)
    return np.column_stack([np.where(bounds.high[0] == 0, -np.inf, bounds.high[1]), bounds.low[0]])


class _Cover:
    """Boxes over the states and disturbances. The bins' own variables are never cut: there are too many of them."""

    def __init__(self, core: Core, rise: Rise, effort: Effort) -> None:
        ob, self.effort = rise.at_most(Fraction(0)), effort
        gap = ob.show.args[0] if ob.show.args else g.const(-1 if ob.show is g.TRUE else 1)
        self._tape = record([g.all_of(*ob.given), gap], [v.symbol for v in ob.variables], given=ob.constraints)
        ranges = {v.symbol: v.box[1] - v.box[0] for v in (*core.states, *core.disturbances)}
        self._uncut = np.array([v.symbol not in ranges for v in ob.variables], bool)
        self._scale = np.array([ranges.get(v.symbol, np.inf) for v in ob.variables])
        self.frontier = Frontier(ob.variables, widest=main_schedule.WIDEST_LEVEL, last=self._uncut)
        self.samples = sampling.sample(ob.variables, g.all_of(*ob.given), schedule.DRIFT_SAMPLES)

    def _on(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.vstack(self.effort.map_boxes(partial(_highest, self._tape), low, high, cost(self._tape)))

    def seen_at(self, points: np.ndarray) -> float:
        """The highest bound at these states. No finer cut could prove less."""
        found = self._on(*(np.where(self._uncut, end, points) for end in self.frontier.root))
        return float(found[found[:, 1] > 0, 0].max(initial=-np.inf))

    def advance(self, drift: Fraction) -> float:
        """Cut the boxes that are not yet below `drift`. Returns the highest bound at some of their middles."""
        frontier = self.frontier
        above = ~(self._on(frontier.low, frontier.high)[:, 0] < float(drift))
        frontier.split(above, np.nan_to_num((frontier.high - frontier.low) / self._scale, nan=1.0).T)
        return self.seen_at(frontier.middles(*frontier.open_boxes(schedule.DRIFT_PROBES)))


def by_bins(core: Core, proof: ExpectedDescent, rises: dict[str, Rise], effort: Effort) -> ExpectedDescent | None:
    """Branch and bound. The drift only rises as more is seen, so a box that was once below it stays so."""
    covers = {name: _Cover(core, rise, effort) for name, rise in rises.items()}
    seen = max(cover.seen_at(cover.samples) for cover in covers.values())
    for cover in covers.values():
        while len(cover.frontier):
            if cover.frontier.jammed or not np.isfinite(seen) or (seen >= 0 and _must_fall(core, proof)):
                return None
            seen = max(seen, cover.advance(drift := _a_little_above(seen, schedule.ROOM_ABOVE_A_BINNED_DRIFT)))
    lemmas = {name: Proof("boxes", tree=cover.frontier.tree()) for name, cover in covers.items()}
    return replace(proof, drift=drift, lemmas=lemmas)
