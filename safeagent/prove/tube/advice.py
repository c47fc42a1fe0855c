"""Why no tube was found, by trying the one that failed again with one cause taken away at a time."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from safeagent.check.rules.horizon import FAULTS
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube
from safeagent.model import graph as g
from safeagent.prove.outcomes import Undecided
from safeagent.prove.tube.splitting import Splitter, Stuck
from safeagent.prove.verdict import Boxes

_MOST_NAMED = 3
_NEARLY_ALL = 0.9
SWITCHING = (
    "The few boxes left lie across a switch, or the seam of an angle, where both branches are merged. "
    "Smooth the switch, or give the promise more room."
)
GROWING = (
    "The error of linearising grows faster than the loop contracts, and cutting the start finer did not catch up. "
    "Allow more time with --timeout, or ask for smaller starts or a shorter time."
)


def _culprits(splitter: Splitter, stuck: Stuck) -> list[str] | None:
    """A few disturbances without each of which the tube succeeds. None if it fails even without all of them."""
    tube: Tube = splitter.runner.tube
    ranges, start = tube.ranges.copy(), splitter.states(stuck.box.low, stuck.box.high)
    middles = np.nan_to_num(ranges.mean(1, keepdims=True))

    def succeeds_without(rows: np.ndarray) -> bool:
        try:
            tube.ranges[rows] = middles[rows]
            return splitter.attempt(start, stuck.box.substeps).succeeded
        finally:
            tube.ranges[:] = ranges

    def among(rows: np.ndarray) -> Iterator[str]:
        if len(rows) == 1:
            yield tube.loop.loose[rows[0]].name
        else:
            for half in filter(succeeds_without, np.array_split(rows, 2)):
                yield from among(half)

    every = np.arange(len(ranges))
    return list(islice(among(every), _MOST_NAMED)) if len(every) and succeeds_without(every) else None


def _cause(splitter: Splitter, stuck: Stuck) -> str:
    core, outcome = splitter.setting.core, stuck.trial.outcome
    laws = [law for action in core.actions for law in action.law]
    switches = any(node.op in ("ite", "floor") for node in g.order([*laws, *core.dynamics, *core.reset, *core.settle]))
    switches |= len(core.actions) > 1 and any(action.when is not g.TRUE for action in core.actions)
    if any(noise.deviation for noise in core.noises):
        return "Gaussian noise can break any sure promise. State the `risk` that you accept."
    if not stuck.at_a_point:
        return SWITCHING if switches and splitter.share > _NEARLY_ALL else GROWING
    if (names := _culprits(splitter, stuck)) is not None:
        what = " or ".join(names) or "all the disturbances"
        return (
            f"From a single start the tube succeeds only without {what}, which may vary in time. Narrow that range or, "
            f"for a value that is unknown but fixed, give it `constant = true`."
        )
    if outcome.certain:
        return "That is certain for this action alone. Say with `when` where, or at what time, to take each."
    if outcome.fault == Fault.LOST:
        return (
            "The flow may escape, become undefined or, under continuous feedback, touch a limit. Simulate from there."
        )
    if switches:
        return "It fails even from a single start: a switch, or the seam of an angle, may blur it. Simulate from there."
    return "It fails even from a single start, so it may hold there with no margin. Simulate from there."


def undecided(splitter: Splitter, stuck: Stuck, missed: str) -> Undecided:
    """`missed` says what a tube that had no fault failed to do."""
    outcome, loop = stuck.trial.outcome, splitter.runner.tube.loop
    when = f"{'time' if loop.flows else 'step'} {float(outcome.samples * loop.period):g}"
    what = missed if outcome.fault == Fault.NONE else f"may be one that {FAULTS[Fault(outcome.fault)]}"
    reason = f"By {when}, a run {what}. Tubes cover {splitter.share:.1%} of the box of starts."
    names = tuple(v.name for v in splitter.setting.given)
    states = splitter.states(stuck.box.low, stuck.box.high)
    return Undecided(reason, _cause(splitter, stuck), Boxes(names, states.low[None] + 0.0, states.high[None] + 0.0))
