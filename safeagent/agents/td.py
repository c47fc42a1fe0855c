"""Sarsa(λ) and Watkins's Q(λ) over tiles, as one state machine for a batch of runs. Costs are minimised.

The value of an action is the sum of one weight from each layer. Traces accumulate, and are kept as a ring of the
trial's latest steps: a step of age n has the trace (discount * λ)^n, and is forgotten once that is below 1/1000.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeagent.agents import streams
from safeagent.agents.exchange import ARRIVED, FAILED, MOVED, NOTHING, STARTED, Exchange
from safeagent.agents.settings import Settings
from safeagent.agents.tiles import Axis, Tiling, draw_offsets, locate, make_tiling
from safeagent.compiling.jit import inline, lean_kernel
from safeagent.compiling.lanes import prefetch

_FAINTEST_TRACE = 1e-3
_LONGEST_TRACE = 1_000


class Rule(NamedTuple):
    tiling: Tiling
    actions: int
    off_policy: bool
    discount: float
    fade: float
    exploration: float
    step_size: float
    # The k-th update of a weight has the step step_size / sqrt(k). These are what k gains at each update of the
    # tile, and at each visit to it.
    per_update: float
    per_visit: float
    most_visits: float  # Where k stops growing.
    failure_cost: float  # NaN: `lifetime` times the dearest action so far.
    lifetime: float


class Memory(NamedTuple):
    """Each array has a leading axis of runs."""

    weights: np.ndarray  # (tiles * actions, 2): a weight and its k.
    offsets: np.ndarray
    stream: np.ndarray
    dearest: np.ndarray
    # The rest lasts for one trial only.
    ring: np.ndarray  # (steps, layers): rows of `weights`.
    taken: np.ndarray  # Steps since the traces were last cleared.
    tiles: np.ndarray  # Of the latest state,
    values: np.ndarray  # and its actions' values.


LASTING = ("weights", "offsets", "stream", "dearest")


def make_rule(axes: Sequence[Axis], actions: int, settings: Settings, discount: float, horizon: int) -> Rule:
    discount = discount if settings.discount is None else settings.discount
    tiling = make_tiling(axes, settings)
    # On a table, one-step Q-learning converges. Traces would spread the cost of each blunder over what came before.
    usual = 0.0 if settings.algorithm == "q" and tiling.layers == 1 else 0.9
    return Rule(
        tiling=tiling,
        actions=actions,
        off_policy=settings.algorithm == "q",
        discount=float(discount),
        fade=float(discount * (usual if settings.trace_decay is None else settings.trace_decay)),
        exploration=float(settings.exploration),
        step_size=float(settings.step_size),
        per_update=float(settings.step_decay == "updates"),
        per_visit=float(settings.step_decay == "visits"),
        most_visits=(settings.step_size / settings.least_step) ** 2 if settings.least_step else math.inf,
        failure_cost=math.nan if settings.failure_cost is None else float(settings.failure_cost),
        lifetime=2.0 * (horizon if discount == 1 else 1 / (1 - discount)),  # So that to fail is never a bargain.
    )


def bytes_per_run(rule: Rule) -> int:
    return 8 * rule.tiling.size * rule.actions


def new_memory(rule: Rule, seed: int, runs: Sequence[int]) -> Memory:
    count, tiling = len(runs), rule.tiling
    steps = int((rule.fade ** np.arange(_LONGEST_TRACE) >= _FAINTEST_TRACE).sum())
    return Memory(
        weights=np.zeros((count, tiling.size * rule.actions, 2), np.float32),
        offsets=np.array([draw_offsets(tiling, streams.generator(seed, streams.WEIGHTS, run)) for run in runs]),
        stream=streams.new(seed, streams.LEARNER, runs),
        dearest=np.zeros(count),
        ring=np.zeros((count, steps, tiling.layers), np.uint32),
        taken=np.zeros(count, np.int64),
        tiles=np.zeros((count, tiling.layers), np.uint64),
        values=np.zeros((count, rule.actions)),
    )


@lean_kernel
def respond(rule: Rule, memory: Memory, exchange: Exchange) -> None:
    """Learn from each run's event, and choose its next action."""
    for run in range(len(exchange.event)):
        if exchange.event[run] != NOTHING:
            _move(rule, memory, exchange, run)
    for run in range(len(exchange.event)):
        if exchange.event[run] != NOTHING:
            _choose_and_learn(rule, memory, exchange, run)


@inline
def _move(rule: Rule, memory: Memory, exchange: Exchange, run: int) -> None:
    """Go on to the new state's tiles. Those of all runs are fetched together: each alone is a wait for memory."""
    if exchange.event[run] == STARTED:
        memory.taken[run] = 0
    elif exchange.learning[run]:
        _remember(rule, memory, run, exchange.action[run])
        memory.dearest[run] = max(memory.dearest[run], abs(exchange.cost[run]))
    if exchange.event[run] != ARRIVED and exchange.event[run] != FAILED:
        locate(rule.tiling, memory.offsets, exchange.state, memory.tiles, run)
        for layer in range(rule.tiling.layers):
            prefetch(memory.weights[run], np.int64(memory.tiles[run, layer]) * rule.actions * 2, rule.actions * 2)


@inline
def _choose_and_learn(rule: Rule, memory: Memory, exchange: Exchange, run: int) -> None:
    event, learning, values, ahead = exchange.event[run], exchange.learning[run], memory.values, 0.0
    if event == FAILED:
        ahead = rule.lifetime * memory.dearest[run] if math.isnan(rule.failure_cost) else rule.failure_cost
    elif event != ARRIVED:
        _evaluate_actions(rule, memory, run)
        action = streams.choose(values, exchange.mask, rule.exploration if learning else 0.0, memory.stream, run)
        exchange.action[run] = action
        ahead = values[run, action]
        if rule.off_policy:
            for other in range(rule.actions):
                ahead = min(ahead, values[run, other]) if exchange.mask[run, other] else ahead
    if learning and event != STARTED:
        # To Q(λ) a failure is the last action's fault alone, until it finds that there was no better one.
        reach = 1 if event == FAILED and rule.off_policy else memory.taken[run]
        _update(rule, memory, run, exchange.cost[run] + rule.discount * ahead, reach)
        if event == MOVED and values[run, exchange.action[run]] > ahead:  # Q(λ) has left the greedy path.
            memory.taken[run] = 0


@inline
def _evaluate_actions(rule: Rule, memory: Memory, run: int) -> None:
    for action in range(rule.actions):
        total = 0.0
        for layer in range(rule.tiling.layers):
            total += memory.weights[run, np.uint64(np.int64(memory.tiles[run, layer]) * rule.actions + action), 0]
        memory.values[run, action] = total


@inline
def _remember(rule: Rule, memory: Memory, run: int, action: int) -> None:
    """Give a trace to the action that was executed, which need not be the one that was chosen."""
    slot = memory.taken[run] % memory.ring.shape[1]
    memory.taken[run] += 1
    for layer in range(rule.tiling.layers):
        row = np.uint32(np.int64(memory.tiles[run, layer]) * rule.actions + action)
        memory.ring[run, slot, layer] = row
        k = memory.weights[run, row, 1]
        memory.weights[run, row, 1] = max(min(k + rule.per_visit, rule.most_visits), 1 - rule.per_update)


@inline
def _update(rule: Rule, memory: Memory, run: int, target: float, reach: int) -> None:
    """Move the last action's value towards `target`, and with it those of the latest `reach` steps."""
    weights, ring = memory.weights, memory.ring
    slot = (memory.taken[run] - 1) % ring.shape[1]
    error = target
    for layer in range(rule.tiling.layers):
        error -= weights[run, ring[run, slot, layer], 0]
    if not math.isfinite(error):
        return
    change, gain = np.float32(error * rule.step_size / rule.tiling.layers), np.float32(rule.per_update)
    for _ in range(min(reach, ring.shape[1])):
        for layer in range(rule.tiling.layers):
            row = ring[run, slot, layer]
            k = weights[run, row, 1] + gain
            weights[run, row, 1] = k
            weights[run, row, 0] += change / np.sqrt(k)
        change *= np.float32(rule.fade)
        slot = slot - 1 if slot else ring.shape[1] - 1
