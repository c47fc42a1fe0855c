"""Images for tables in which a state may stand still. check/rules/resting.py says why they need care."""

import numpy as np

from safeagent.check.rules.resting import Limit, Rest, keep_in_place, rests_of, unmoved
from safeagent.model.core import Core, Variable
from safeagent.prove.synthesis.table_image import Ends, Flags, TableImage

_OF_AN_ACTION = ("keeps", "holds", "doomed", "escapes")


def may_stand_still(core: Core) -> bool:
    """Whether a set is to be kept, the state is measured exactly, and it can rest or one action can leave it alone."""
    if core.promise.ends_at_goal or any(state.sensor for state in core.states):
        return False
    return bool(rests_of(core)) or len({tuple(unmoved(core, action)) for action in core.actions}) > 1


class StandingImage(TableImage):
    """With no margin for rounding, since a margin makes each cell overlap its neighbours."""

    def __init__(self, core: Core, disturbances: tuple[Variable, ...], substeps: int) -> None:
        super().__init__(core, disturbances, substeps)
        self.slack = np.zeros_like(self.slack)
        self._ways = [
            (rest, TableImage(rest.core, disturbances, substeps)) for rest in (Rest((), core), *rests_of(core))
        ]
        for _, image in self._ways:
            image.slack = self.slack

    @property
    def faces(self) -> list[Limit]:
        return [rest.limits[0] for rest, _ in self._ways if len(rest.limits) == 1]

    def __call__(self, low: np.ndarray, high: np.ndarray) -> tuple[Flags, Ends]:
        """Where an action is admissible at rest, that image replaces the general one."""
        actions = len(self.core.actions)
        flags, ends = self._in_place(*self._ways[0], low, high)
        for rest, image in self._ways[1:]:
            if len(cells := np.flatnonzero(rest.holds(low, high))):
                at_rest, exact = self._in_place(rest, image, low[cells], high[cells])
                better = np.zeros_like(flags.keeps)
                better[cells] = at_rest.keeps
                for name in _OF_AN_ACTION:
                    getattr(flags, name)[better] = getattr(at_rest, name)[at_rest.keeps]
                exact = exact._replace(rows=cells[exact.rows // actions] * actions + exact.rows % actions)
                replaced = better.reshape(-1)
                kept, added = np.flatnonzero(~replaced[ends.rows]), np.flatnonzero(replaced[exact.rows])
                ends = Ends.joined([ends.take(kept), exact.take(added)])
        return flags, ends

    def _in_place(self, rest: Rest, image: TableImage, low: np.ndarray, high: np.ndarray) -> tuple[Flags, Ends]:
        flags, ends = image(low, high)
        cell, action = np.divmod(ends.rows, len(self.core.actions))
        for a, each in enumerate(self.core.actions):
            if (axes := unmoved(rest.core, each)) and (rows := action == a).any():
                end_low, end_high = ends.low[rows], ends.high[rows]
                keep_in_place(self.core, axes, low[cell[rows]], high[cell[rows]], end_low, end_high)
                ends.low[rows], ends.high[rows] = end_low, end_high
        return flags, ends
