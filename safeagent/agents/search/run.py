"""One search from start to finish: its settings, its heuristics, its algorithm and its result."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.agents.search.beam import Beams, coarse_search
from safeagent.agents.search.best_first import BestFirst, weighted_searches
from safeagent.agents.search.depth_first import branch_and_bound, iterative_deepening
from safeagent.agents.search.descent import quickest_descent
from safeagent.agents.search.guarantee import ALGORITHMS, Guarantee, guarantee
from safeagent.agents.search.hierarchy import HEURISTICS, Hierarchy
from safeagent.agents.search.incumbent import TIE, Incumbent, Stopped
from safeagent.agents.search.lookahead import Lookahead, step_limit
from safeagent.agents.search.plan import Plan
from safeagent.agents.search.space import Array, Estimate, ModelSpace, Space
from safeagent.certificate import CellProof
from safeagent.model.errors import ModelError, suggest

_CONFIRMATION = 1_000_000  # Expansions spent on confirming a plan that a heuristic without proof has found.


@dataclass(frozen=True)
class Settings:
    """See `safeagent.search`."""

    algorithm: str = "astar"
    heuristic: str = "auto"
    depth: int = 2
    guide: Any = None
    rollout: Any = None
    timeout: float = 60
    memory: float = 1e9
    gap: float = 0

    def __post_init__(self) -> None:
        for key, known in (("algorithm", ALGORITHMS), ("heuristic", HEURISTICS)):
            if not isinstance(name := getattr(self, key), str) or name not in known:
                raise ModelError(f"there is no {key} {name}. {suggest(str(name), known)}")
        ranges = {"timeout": (0, math.inf, "seconds"), "memory": (1e6, 1e11, "bytes"), "gap": (0, 1, "a share")}
        for key, (low, high, unit) in ranges.items():
            if not (isinstance(value := getattr(self, key), Real) and low <= float(value) <= high):
                raise ModelError(f"{key}={value!r}: give {unit}, from {low:g} to {high:g}.")
        if self.rollout is not None and self.algorithm != "rfds-rollout":
            raise ModelError(f"rollout belongs to the algorithm rfds-rollout, and this is {self.algorithm}.")


class Search:
    """A search that is ready to run. `guarantee` is what can be said of it beforehand."""

    def __init__(self, space: Space, root: Array, settings: Settings) -> None:
        self.space, self.settings, self.root = space, settings, root
        name = settings.algorithm
        own = None if settings.guide is None else space.estimate(settings.guide)
        self._guide = own or space.lyapunov or space.stated
        self._order = own or space.stated or space.lyapunov
        if self._guide is None and name in ("best-first", "quickest-descent"):
            raise ModelError(f"{name} needs a Lyapunov function or a heuristic. State one, or give a guide.")
        self._lookahead = None
        if name.startswith("rfds-"):
            self._lookahead = Lookahead(space, settings.depth, name[5:], settings.guide, settings.rollout)
        plain = name == "uniform-cost" or (not ALGORITHMS[name][1] and settings.heuristic == "auto")
        self._hierarchy = Hierarchy(space, "zero" if plain else settings.heuristic)
        self._used, self._assumed, self._trusted_cost = "zero", "", math.inf
        self._tree: BestFirst | None = None
        self.guarantee = self._guarantee()

    def _guarantee(self) -> Guarantee:
        space, settings = self.space, self.settings
        if not isinstance(space, ModelSpace):
            return Guarantee(False, (), "No theorem promises that it ends: nothing is proved about Python functions.")
        shield = space.shield if space.shield and space.certified_value(self.root)[0] < np.inf else None
        descends = settings.guide is None
        if settings.rollout is not None and shield and isinstance(space.proof, CellProof):
            table, menu = space.proof.descends, space.formulation.actions
            descends = settings.rollout in menu and bool(table[table.any(axis=1), menu.index(settings.rollout)].all())
        found = guarantee(settings.algorithm, shield, space.prunes, self._hierarchy.least_cost, descends)
        if space.core.cost.discount != 1:
            return found._replace(text=f"{found.text} Costs are added up without cost.discount.")
        return found

    def run(self, started: float, progress: Callable[[float, float], None] | None = None) -> Plan:
        """`progress` is told the lower bound and the best cost now and then. The time limit counts from `started`."""
        space, settings = self.space, self.settings
        incumbent = Incumbent(space, self.root, settings.memory, settings.gap, step_limit(space), progress)
        stopped = "finished"
        try:
            if space.in_goal(self.root)[0]:
                incumbent.cost, incumbent.path, incumbent.lower = 0.0, [], 0.0
            else:
                incumbent.bound(self._hierarchy.floor)
                with budget.limited(started + settings.timeout - time.monotonic()):
                    self._search(incumbent)
        except budget.OutOfBudget as limit:
            stopped = limit.resource
        except Stopped as stop:
            stopped = stop.reason
        except KeyboardInterrupt:
            stopped = "interrupt"
        return self._plan(incumbent, stopped, started)

    def _search(self, incumbent: Incumbent) -> None:
        name = self.settings.algorithm
        if ALGORITHMS[name][1]:
            self._optimise(incumbent)
            return
        *_, last = self._hierarchy.levels(incumbent)
        self._used = last.name
        incumbent.bound(last.estimate(self.root)[0])
        if self._lookahead is not None:
            self._lookahead.run(incumbent)
        elif name == "best-first":
            BestFirst(incumbent, last.estimate, self._order).run()
            followed = "the guide" if self.settings.guide is not None else "the stated heuristic"
            self._assumed = f"{'L' if self._order is self.space.lyapunov else followed} never overestimating"
            self._trusted_cost = incumbent.cost
        else:
            quickest_descent(incumbent, self._guide)
            if incumbent.path is None:
                raise Stopped("steps" if self.space.expansions >= incumbent.steps else "dead end")

    def _trust(self, incumbent: Incumbent, proved: Estimate) -> None:
        """Run the optimal algorithm with the stated heuristic as it stands. Its plan is kept, but not its bound."""
        stated, lower, self._tree = self.space.stated or proved, incumbent.lower, None
        try:
            self._attempt(incumbent, lambda rows: np.fmax(proved(rows), np.nan_to_num(stated(rows), posinf=1e300)))
        finally:
            incumbent.lower, self._tree = min(lower, incumbent.cost), None
        self._assumed, self._trusted_cost = "the stated heuristic never overestimating", incumbent.cost

    def _optimise(self, incumbent: Incumbent) -> None:
        """Run an optimal algorithm, and give it a dearer heuristic each time it has run for long."""
        name, allowance, beams = self.settings.algorithm, math.inf, Beams(incumbent, self._guide)
        # These first plans are also the leftmost branch that Theorem 7.7 asks for.
        if name in ("dfbnb", "anytime") or self.space.lyapunov is not None:
            incumbent.within(math.inf if name == "dfbnb" else 2000, partial(quickest_descent, incumbent, self._guide))
        for level in self._hierarchy.levels(incumbent):
            self._used, incumbent.aside = level.name, partial(beams, level.estimate)
            incumbent.bound(level.estimate(self.root)[0])
            if level.unproved and not self._assumed and not incumbent.settled:
                self._trust(incumbent, level.estimate)
                if incumbent.path is not None:
                    allowance = _CONFIRMATION if isinstance(self.space, ModelSpace) else 0
            if incumbent.settled or not allowance:
                return
            try:
                if level.grid is not None:
                    incumbent.within(2 * level.grid.size, partial(coarse_search, incumbent, level.estimate, level.grid))
                if incumbent.within(
                    min(level.expansions, allowance), partial(self._attempt, incumbent, level.estimate)
                ):
                    return
            except budget.OutOfMemory:
                if level.expansions == math.inf:
                    raise
                self._tree = None

    def _attempt(self, incumbent: Incumbent, heuristic: Estimate) -> None:
        name = self.settings.algorithm
        if name == "anytime" and self._guide is not None:
            weighted_searches(incumbent, heuristic, self._guide)
        if name == "dfbnb":
            branch_and_bound(incumbent, heuristic)
        elif name == "idastar":
            iterative_deepening(incumbent, heuristic)
        else:
            if self._tree is None:
                self._tree = BestFirst(incumbent, heuristic)
            else:
                self._tree.improve(heuristic)
            self._tree.run()

    def _retrace(self, path: list[int]) -> tuple[list[Any], list[Any], list[float]]:
        """A plan's actions and states in the user's terms, and the cost of reaching each state from the last."""
        space, row = self.space, self.root
        actions, states, steps = [], [space.state(row[0])], [0.0]
        for action in path:
            children = space.expand(row)
            child = children.only(np.flatnonzero(children.action == action))
            if not len(child.rows):
                raise ModelError("successors gave different answers for one state. Search needs them to repeat.")
            actions.append(space.label(row[0], action))
            states.append(space.state((row := child.rows)[0]))
            steps.append(float(child.cost[0]))
        return actions, states, steps

    def _plan(self, incumbent: Incumbent, stopped: str, started: float) -> Plan:
        space = self.space
        expansions, effort = space.expansions, space.effort
        if self._lookahead is not None and (rollouts := self._lookahead.rollouts) is not space:
            expansions, effort = expansions + rollouts.expansions, effort + rollouts.effort
        actions, states, steps = self._retrace(incumbent.path or [])
        cost = math.inf if incumbent.path is None else math.fsum(steps)
        closed = cost < math.inf and incumbent.lower >= cost - 4 * TIE * abs(cost)
        unsure = self._hierarchy.assumption if incumbent.path != [] else ""
        # A plan cheaper than the one that a trusted heuristic called best shows that the trust was misplaced.
        trusted = not closed and not self.settings.gap and incumbent.cost == self._trusted_cost < math.inf
        assumptions = [self._assumed, unsure] if trusted else [unsure] if closed else []
        names = space.core.names if isinstance(space, ModelSpace) else ()
        on_trust = trusted and ALGORITHMS[self.settings.algorithm][1]
        return Plan(
            actions=tuple(actions),
            cost=cost,
            lower_bound=-math.inf if unsure else cost if closed else min(incumbent.lower, cost),
            optimal=closed and not unsure,
            rests_on=" and ".join(filter(None, assumptions)) or None,
            stopped=stopped,
            algorithm=self.settings.algorithm,
            heuristic="the stated one, without proof" if on_trust else self._used,
            guarantee=self.guarantee,
            expansions=expansions,
            effort=effort,
            seconds=time.monotonic() - started,
            states=tuple(states),
            costs=tuple(np.cumsum(steps).tolist()),
            formulation=space.formulation if isinstance(space, ModelSpace) else None,
            start=dict(zip(names, self.root[0].tolist(), strict=False)),
        )
