"""The admissible heuristics for a problem, cheapest first, so that an easy search never pays for a dear one."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from safeagent.agents.search.cells import MAX_STATES, Grid, cell_heuristic, has_cells
from safeagent.agents.search.heuristics import derive
from safeagent.agents.search.incumbent import Incumbent
from safeagent.agents.search.space import Estimate, ModelSpace, Space
from safeagent.model import graph as g
from safeagent.model.errors import ModelError

HEURISTICS = ("auto", "zero", "lyapunov", "stated", "cells")

# In about nanoseconds: the search tried before any formula is proved, and the work on each graph of cells.
# The search before a graph gets as much work as that graph.
_FIRST_TRY = 2e7
_CELL_WORK = (1e9, 8e9)
_MAX_COARSE = 1e6


class Level(NamedTuple):
    name: str
    estimate: Estimate
    expansions: float  # How long to try it before the next.
    unproved: bool = False  # The problem states a heuristic, and little of it could be proved.
    grid: Grid | None = None  # Where to look for a good plan first.


class Hierarchy:
    def __init__(self, space: Space, choice: str) -> None:
        self.space, self.choice = space, choice
        self.least_cost, self.floor, self.assumption = 0.0, 0.0, ""
        if choice in ("stated", "lyapunov") and getattr(space, choice) is None:
            missing = "[search] heuristic" if choice == "stated" else "Lyapunov function"
            raise ModelError(f"heuristic={choice}: this problem has no {missing}.")
        if not isinstance(space, ModelSpace):
            if choice in ("lyapunov", "cells"):
                raise ModelError(f"heuristic={choice} is derived from a model, so it needs a Formulation.")
            return
        if choice == "cells" and not has_cells(space.core):
            raise ModelError(
                f"heuristic=cells needs at most {MAX_STATES} states, all bounded, and no limits or resets under "
                f"continuous feedback."
            )
        derivation = derive(space.formulation)
        self.least_cost, self.floor = derivation.least_cost, derivation.least_terminal
        if self.least_cost < 0 or self.floor == -math.inf:
            self.assumption = "no cost being negative"
            self.floor = 0.0 if self.floor == -math.inf else self.floor

    def levels(self, incumbent: Incumbent) -> Iterator[Level]:
        """Each is worked out only when it is asked for. The last has no limit on its expansions."""
        space, choice = self.space, self.choice
        names, parts = list[str](), [lambda rows: np.full(len(rows), self.floor)]

        def level(work: float, unproved: bool = False) -> Level:
            chosen = tuple(parts)
            expansions = work / space.work_per_expansion if isinstance(space, ModelSpace) else math.inf
            name = "; ".join(names) or "zero"
            return Level(name, lambda rows: reduce(np.fmax, [part(rows) for part in chosen]), expansions, unproved)

        wants_stated = space.stated is not None and choice in ("auto", "stated")
        if choice == "zero" or self.assumption or not isinstance(space, ModelSpace):
            yield level(math.inf, wants_stated)
            return
        derivation = derive(space.formulation)
        graphs = list(_CELL_WORK) if choice in ("auto", "cells") and has_cells(space.core) else []

        def grid(work: float) -> Grid:
            return Grid(space.core.states, min(work / space.work_per_expansion / 32, _MAX_COARSE))

        if choice == "auto":
            yield level(_FIRST_TRY)
        proved = []
        if wants_stated and (found := derivation.stated):
            names.append(f"the stated one, proved as {found.describe('h')}")
            proved.append(found.expression)
        incumbent.poll()
        if choice in ("auto", "lyapunov") and (found := derivation.lyapunov):
            names.append(f"{found.describe('L')} by Theorem 7.8")
            proved.append(found.expression)
        parts += [space.compiled(reduce(lambda a, b: g.extreme("max", a, b), proved))] if proved else []
        weak = (
            wants_stated and space.stated and level(0).estimate(incumbent.root)[0] < space.stated(incumbent.root)[0] / 2
        )
        if choice != "cells":
            yield level([*graphs, math.inf][0], bool(weak))._replace(grid=grid(_CELL_WORK[0]) if graphs else None)
        names.append("the graph of cells")
        for index, work in enumerate(graphs):
            parts.append(cell_heuristic(derivation, space.simulator, work, incumbent.poll))
            yield level([*graphs, math.inf][index + 1])._replace(grid=grid(4 * work))
