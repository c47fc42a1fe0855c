"""Lead the starts that a table misses into its certified cells."""

from contextlib import suppress

from safeagent.certificate import InvalidCertificate, Ranks
from safeagent.certificate.tube import LedToTable, Pieces
from safeagent.check.rules.horizon import require_one_action_suffices
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance_table import Certified, knows_when_to_switch
from safeagent.check.tube.loop import Unsupported
from safeagent.check.tube.tube import Zonotope
from safeagent.model.core import Core, Start
from safeagent.prove.tube import schedule
from safeagent.prove.tube.splitting import Splitter, Stuck
from safeagent.prove.tube.trials import Runner, Trial


def _cover(setting: Setting, start: Start, runner: Runner, cells: Certified) -> Pieces:
    every = setting.core.samples

    def attempt(states: Zonotope, substeps: int) -> Trial:
        return runner.until(states, cells.hold, 0, schedule.LONGEST_LEAD * every, substeps, every)

    splitter = Splitter(setting, start, runner, attempt)
    while splitter.open:
        splitter.deepen()
    return splitter.pieces()


def lead_into(core: Core, table: Ranks) -> LedToTable | None:
    """For a task with no goal, whose table keeps its own cells. None if no one action leads every start there."""
    if core.promise.has_goal or core.clock or core.noises or table.cells.rank.max() < 0:
        return None
    setting, cells = Setting(core, core.tasks[0]), Certified(core, table)
    for action in range(len(core.actions)):
        with suppress(Stuck, Unsupported, InvalidCertificate):
            require_one_action_suffices(core)
            runner = Runner.of(setting.loop(action, wrap_all=True), schedule.LONGEST_LEAD, schedule.LEADING_WORK)
            starts = tuple(_cover(setting, start, runner, cells) for start in setting.starts)
            if knows_when_to_switch(core, starts):
                return LedToTable(action=action, generators=runner.tube.generators, starts=starts, table=table)
    return None
