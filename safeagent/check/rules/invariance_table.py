"""Starts outside a table's certified cells, led into them by tubes.

A table forgets at each action what it knew of the state, and takes the sensor's error in full again. A tube that
follows one action reads no sensor to choose it, so it gets through where a table cannot.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from safeagent.certificate import Ranks
from safeagent.certificate.tube import NO_START, LedToTable, Pieces
from safeagent.check.jobs import Job, require
from safeagent.check.rules import horizon
from safeagent.check.rules.horizon_setting import Leaf, Setting
from safeagent.check.rules.program import bounded_noise
from safeagent.check.steps.ranks import RanksReplay
from safeagent.check.steps.table import around
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model.core import Core


class Certified:
    """The cells of a table that have a rank."""

    def __init__(self, core: Core, table: Ranks) -> None:
        self._states, self._cells = core.states, table.cells
        self._has_gap = table.cells.tree.highest(np.where(table.cells.rank < 0, 1.0, 0.0)) > 0  # Under each node.

    def hold(self, points: Zonotope) -> bool:
        """Whether every measurement of these states is in one."""
        low, high = points.low[None, : len(self._states)], points.high[None, : len(self._states)]
        low, high, _ = around(self._states, self._cells.slack, low, high)
        return not len(self._cells.tree.meeting(low, high, lambda _, node: self._has_gap[node])[0])


def knows_when_to_switch(core: Core, starts: Sequence[Pieces]) -> bool:
    """No cell can be looked up by a state that is not measured. The time tells as much if all tubes are as long."""
    lengths = {samples for pieces in starts for samples in pieces.samples.tolist()} - {NO_START}
    return len(core.actions) == 1 or not any(x.hidden for x in core.states) or len(lengths) <= 1


def led_jobs(core: Core, proof: LedToTable) -> Iterator[Job]:
    """Take the tubes' action until the measurement is in a certified cell, and the table's actions from then on.

    If the table keeps its cells, and an admissible tube of whole actions leads each start into them, that is admissible
    for ever. The table may take over early, since its rows hold for every state that could give the measurement.
    """
    horizon.require_one_action_suffices(core)
    require(proof.action < len(core.actions), "the tube follows no action of the menu")
    horizon.require_no_bound(proof)
    require(not core.promise.has_goal and core.clock is None and proof.level is None, "this proves only `remains`")
    require(knows_when_to_switch(core, proof.starts), "the switch to the table needs a state that is not measured")
    task = replace(core.tasks[0], starts=())
    yield from RanksReplay(replace(core, tasks=(task,)), task, proof.table, bounded_noise(core, None), True).jobs()
    setting, cells = Setting(core, core.tasks[0]), Certified(core, proof.table)
    loop = horizon.loop_of(setting, proof)

    def confirm(batch: Sequence[Leaf]) -> None:
        tube = Tube(loop, proof.generators)
        for leaf in batch:
            require(leaf.samples % core.samples == 0, "a tube ends in the middle of an action")
            start = setting.states_in(Zonotope.box(leaf.low, leaf.high))
            horizon.require_admissible(horizon.carried(tube, start, leaf.samples, leaf.substeps))
            require(cells.hold(tube.now), "a tube does not end in the table's cells")

    yield from (partial(confirm, batch) for batch in horizon.in_batches(setting.leaves(proof.starts)))
