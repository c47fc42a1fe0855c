"""The compiled driver: it answers a batch of learners from the simulator, behind the shield, and keeps the score.

A run is a sequence of trials, and runs do not wait for each other. Everything that changes is in arrays with a row
for each run, so a batch can be paused between any two steps, moved to another process, and go on unchanged.
"""

from typing import NamedTuple

import numpy as np

from safeagent.agents import transitions
from safeagent.agents.exchange import ARRIVED, FAILED, MOVED, NOTHING, STARTED, TIMED_OUT, Exchange
from safeagent.agents.streams import uniform
from safeagent.agents.transitions import Batch
from safeagent.compiling.jit import inline
from safeagent.ll import rule as ll_rule
from safeagent.ll.rule import Beliefs
from safeagent.numeric.compile import call
from safeagent.numeric.simulator import CUT_AFTER, GOAL, HOLDING, INADMISSIBLE, UNSAFE, Handle, advance
from safeagent.shield import kernels
from safeagent.shield.memory import ALLOWED, BREACH, COIN, PROMISED, Status

# What a run does next. From REFUSED on it has stopped for good: the shield allowed nothing, or LL has no candidate.
WAITING, BEGINNING, ACTING, REFUSED, EXHAUSTED = range(-1, 4)
# What entering the goal does: it ends the trial, or the task goes on there for good, or only while it stays there.
ENDS, REMAINS, RETURNS = range(3)
# An incident is the first breach that a run's monitor saw. The states before and after it follow these entries.
TRIAL, KIND, ACTION, STATUS, STATES = range(5)
# A kind besides the monitor's breaches. That sees only where an action ends, and the simulator sees all.
ON_THE_WAY = -1

_HELD, _DONE = int(Status.HOLDING), int(Status.GOAL)


class Setup(NamedTuple):
    """What is the same for all runs. It holds addresses, so it is valid in one process only."""

    simulator: Handle
    lanes: int  # How many runs it pays to simulate at once.
    shield: np.ndarray
    offered: np.ndarray  # The tables of the shield that allows whatever is offered.
    conditional: bool  # Some action has a `when`.
    starts: np.ndarray
    constants: np.ndarray  # For each start, a row of uncertain values.
    stride: int  # Run r takes the starts in turn, from r * stride on. Below 0, runs take them at random.
    samples: int  # In an action.
    horizon: int  # In samples. It may cut the last action short.
    goal: int
    whole: bool  # The proof is about actions that run on through the goal.
    mismatched: bool  # The plant is not the model, so an action that fails is no mere rounding,
    forecast: bool  # and the monitor also holds each sample to the model's prediction.
    stops: bool  # After a violation the shield allows nothing.
    coin: bool  # The shield forces descent by chance.
    candidates: int  # LL's functions, or 0 without LL.
    grid: np.ndarray
    takes: np.ndarray
    delta: float
    ll_in_tests: bool


class Progress(NamedTuple):
    """Each array has a leading axis of runs. Those down to `costs` last from one trial to the next."""

    phase: np.ndarray
    trial: np.ndarray  # The trials finished, of either kind.
    trusted: np.ndarray  # The shield is in charge. If not, LL is, or nothing.
    stream: np.ndarray
    noise: np.ndarray
    violations: np.ndarray  # Transitions that were not admissible, or that contradicted the certificate.
    incident: np.ndarray
    costs: np.ndarray  # These three are by trial.
    steps: np.ndarray
    outcomes: np.ndarray
    learns: np.ndarray  # By trial, cyclically: whether it is a learning trial.
    memory: np.ndarray  # The shield's.
    uncertain: np.ndarray  # What the simulator holds fixed in the next action. NaN: it draws the value.
    clock: np.ndarray
    holding: np.ndarray
    last: np.ndarray  # The state before the latest action,
    before: np.ndarray  # and LL's candidates there
    after: np.ndarray  # and now.


LASTING = Progress._fields[: Progress._fields.index("learns")]


@inline
def drive(setup: Setup, progress: Progress, beliefs: Beliefs, batch: Batch, exchange: Exchange, until: int) -> bool:
    """Give each run its next event, until it has finished `until` trials. False once all have."""
    beginning, earlier = False, batch.waiting[0]
    for run in range(len(exchange.event)):
        exchange.event[run] = NOTHING
        if progress.phase[run] == BEGINNING and progress.trial[run] < until:
            _begin(setup, progress, beliefs, exchange, run)
            beginning = True
        elif progress.phase[run] == ACTING:
            _queue(setup, progress, batch, exchange, run)
    recalled = _recall(setup, progress, batch, exchange, earlier)
    # While other runs can go on without it, the simulator waits until it can fill its lanes.
    waiting = batch.waiting[0]
    count = waiting - waiting % setup.lanes if recalled else waiting
    if count and not beginning:
        _simulate(setup, progress, batch, exchange, count)
    for run in range(len(exchange.event)):
        if exchange.event[run] != NOTHING:
            _monitor(setup, progress, exchange, run)
            if setup.candidates and not progress.trusted[run]:
                _apply_ll(setup, progress, beliefs, exchange, run)
            _conclude(setup, progress, exchange, run)
    return beginning or recalled or waiting > 0


@inline
def _begin(setup: Setup, progress: Progress, beliefs: Beliefs, exchange: Exchange, run: int) -> None:
    trial, kinds, count = progress.trial[run], progress.learns.shape[1], len(setup.starts)
    if setup.stride >= 0:
        start = (trial // kinds + run * setup.stride) % count
    else:
        start = int(uniform(progress.stream, run) * count)
    for i in range(exchange.state.shape[1]):
        exchange.state[run, i] = setup.starts[start, i]
    for i in range(progress.uncertain.shape[1]):
        progress.uncertain[run, i] = setup.constants[start, i]
    for entry in range(progress.memory.shape[1]):
        progress.memory[run, entry] = 0.0
    ll_rule.refill(beliefs, run)
    progress.phase[run], progress.clock[run] = ACTING, 0
    progress.holding[run] = setup.goal == RETURNS
    exchange.event[run], exchange.cost[run], exchange.learning[run] = STARTED, 0.0, progress.learns[run, trial % kinds]


@inline
def _queue(setup: Setup, progress: Progress, batch: Batch, exchange: Exchange, run: int) -> None:
    row, action = batch.waiting[0], _start_action(setup, progress, exchange, run)
    batch.runs[row], batch.actions[row], progress.phase[run] = run, action, WAITING
    batch.waiting[0] += 1
    transitions.expect(batch, exchange.state[run], action)


@inline
def _recall(setup: Setup, progress: Progress, batch: Batch, exchange: Exchange, first: int) -> bool:
    """Carry out the waiting actions, from this row on, whose outcomes are in the cache. Whether there were any."""
    queued, kept = batch.waiting[0], first
    for row in range(first, queued):
        run, action = batch.runs[row], batch.actions[row]
        if transitions.recall(batch, row, exchange.state[run], action):
            _end_action(setup, progress, batch, exchange, row)
        else:
            batch.runs[kept], batch.actions[kept], kept = run, action, kept + 1
    batch.waiting[0] = kept
    return kept < queued


@inline
def _simulate(setup: Setup, progress: Progress, batch: Batch, exchange: Exchange, count: int) -> None:
    """Carry out the actions of the `count` runs that have waited longest."""
    for row in range(count):
        run = batch.runs[row]
        batch.seeds[row] = progress.noise[run]
        for i in range(batch.states.shape[1]):
            batch.states[row, i] = exchange.state[run, i]
        for i in range(batch.uncertain.shape[1]):
            batch.uncertain[row, i] = progress.uncertain[run, i]
    advance(
        setup.simulator, batch.states, batch.actions, batch.uncertain, batch.seeds,
        batch.states, batch.costs, batch.samples, batch.flags, count,
    )  # fmt: skip
    for row in range(count):
        progress.noise[batch.runs[row]] = batch.seeds[row]
        transitions.remember(batch, row, progress.last[batch.runs[row]])
        _end_action(setup, progress, batch, exchange, row)
    batch.waiting[0] -= count
    for row in range(batch.waiting[0]):
        batch.runs[row], batch.actions[row] = batch.runs[count + row], batch.actions[count + row]


@inline
def _start_action(setup: Setup, progress: Progress, exchange: Exchange, run: int) -> int:
    """Pass the learner's choice through the shield. Returns the action as the simulator takes it."""
    if progress.trusted[run]:
        memory = progress.memory[run]
        exchange.action[run] = kernels.act(setup.shield, memory, exchange.action[run])
        if setup.forecast:
            kernels.drive(setup.shield, memory)
    for i in range(exchange.state.shape[1]):
        progress.last[run, i] = exchange.state[run, i]
    left = setup.horizon - progress.clock[run]
    cut = CUT_AFTER * left if left < setup.samples else 0
    return exchange.action[run] + HOLDING * (progress.holding[run] or setup.whole) + cut


@inline
def _end_action(setup: Setup, progress: Progress, batch: Batch, exchange: Exchange, row: int) -> None:
    run, flags = batch.runs[row], batch.flags[row]
    if setup.whole and not progress.holding[run]:  # It need not stay in a goal that it has yet to reach.
        flags &= ~UNSAFE
    for i in range(exchange.state.shape[1]):
        exchange.state[run, i] = batch.states[row, i]
    progress.phase[run], exchange.cost[run] = ACTING, batch.costs[row]
    progress.clock[run] += batch.samples[row]
    progress.costs[run, progress.trial[run]] += batch.costs[row]
    progress.steps[run, progress.trial[run]] += 1
    progress.violations[run] += flags & INADMISSIBLE != 0
    progress.holding[run] |= flags & GOAL != 0
    exchange.event[run] = FAILED if flags & INADMISSIBLE else ARRIVED if flags & GOAL and setup.goal == ENDS else MOVED


@inline
def _monitor(setup: Setup, progress: Progress, exchange: Exchange, run: int) -> None:
    """Run the monitor on the new state, and fill the mask with what the shield allows."""
    memory = progress.memory[run]
    while progress.trusted[run] or setup.conditional:
        trusted, event = progress.trusted[run], exchange.event[run]
        if setup.coin:
            memory[COIN] = uniform(progress.stream, run)
        tables, failed = setup.shield if trusted else setup.offered, event == FAILED and memory[PROMISED] > 0
        kernels.put(tables, memory, exchange.state[run])
        # The goal may have cut the action short, unknown to a shield that only keeps the safe set. So may `within`.
        short = event == ARRIVED or (progress.clock[run] == setup.horizon and setup.horizon % setup.samples > 0)
        status = kernels.look(tables, memory, 1.0 if short else kernels.WHOLE_ACTION)
        breach = ON_THE_WAY if setup.mismatched and failed and not memory[BREACH] else int(memory[BREACH])
        if trusted and breach:
            _report(progress, exchange, run, breach, status)
            if setup.candidates:  # The proof does not cover this plant. LL takes over for good.
                progress.trusted[run] = False
                for entry in range(len(memory)):
                    memory[entry] = 0.0
                continue
        for action in range(exchange.mask.shape[1]):
            exchange.mask[run, action] = memory[ALLOWED + action] > 0 and not (breach and setup.stops)
        if trusted:
            progress.holding[run] = status == _HELD
            exchange.event[run] = ARRIVED if status == _DONE and event == MOVED else event
        return
    for action in range(exchange.mask.shape[1]):
        exchange.mask[run, action] = True


@inline
def _report(progress: Progress, exchange: Exchange, run: int, breach: int, status: int) -> None:
    progress.violations[run] += exchange.event[run] != FAILED  # A failure has been counted already.
    if not progress.incident[run, KIND]:
        incident, size = progress.incident[run], exchange.state.shape[1]
        incident[TRIAL], incident[KIND] = progress.trial[run], breach
        incident[ACTION], incident[STATUS] = exchange.action[run], status
        for i in range(size):
            incident[STATES + i], incident[STATES + size + i] = progress.last[run, i], exchange.state[run, i]


@inline
def _apply_ll(setup: Setup, progress: Progress, beliefs: Beliefs, exchange: Exchange, run: int) -> None:
    """Let LL learn from the transition, and narrow the mask."""
    event, state, last = exchange.event[run], exchange.state[run], progress.last[run]
    if event == ARRIVED:
        return
    if event != STARTED and (exchange.learning[run] or setup.ll_in_tests):
        before, after = progress.before[run], progress.after[run]
        call(setup.candidates, last, before)
        call(setup.candidates, state, after)
        if event == FAILED:  # An action that fails descends on nothing.
            for c in range(len(after)):
                after[c] = np.nan
        where = ll_rule.bin_of(setup.grid, last)
        ll_rule.update(beliefs, run, last, where, setup.takes, exchange.action[run], before, after, setup.delta)
    where = ll_rule.bin_of(setup.grid, state)
    going_on = event != FAILED and _any(exchange.mask, run)
    if going_on and not ll_rule.restrict(beliefs, run, state, where, setup.takes, exchange.mask[run]):
        progress.phase[run] = EXHAUSTED


@inline
def _conclude(setup: Setup, progress: Progress, exchange: Exchange, run: int) -> None:
    event = exchange.event[run]
    if not _any(exchange.mask, run):
        # A proof that holds only by chance can fail without a violation, and then only this trial ends.
        if progress.trusted[run] and (event == STARTED or progress.incident[run, KIND]):
            progress.phase[run] = REFUSED
        event = event if event == ARRIVED else FAILED
    elif event == MOVED and progress.clock[run] >= setup.horizon:
        event = TIMED_OUT
    if event >= ARRIVED:
        progress.outcomes[run, progress.trial[run]] = event
        progress.trial[run] += 1
        progress.phase[run] = BEGINNING if progress.phase[run] == ACTING else progress.phase[run]
    # A learner hears nothing of a trial that was over before it had acted.
    exchange.event[run] = NOTHING if event >= ARRIVED and exchange.event[run] == STARTED else event


@inline
def _any(mask: np.ndarray, run: int) -> bool:
    found = False
    for action in range(mask.shape[1]):
        found |= mask[run, action]
    return found
