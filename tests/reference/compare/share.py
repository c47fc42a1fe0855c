"""A share of the starts: its starts are starts, they keep the promise, and they are no fewer than it says."""

import safeagent as sa
from tests.reference.compare.trial import Trial, expect
from tests.reference.compare.verdict import compare_verdict
from tests.reference.meaning import arithmetic as a

POINTS = 150
CHANCE = 0.2  # By Hoeffding's inequality, a mean of so many falls this far short once in 100,000 times.


def compare_share(trial, share):
    start = share.certificate.formulation.tables()["task"]["start"]
    tables = trial.tables | {"task": trial.tables["task"] | {"start": start}}
    narrowed = Trial(tables, share.certificate.formulation, trial.rng.random(), trial.task.accuracy, trial.counts)
    for _ in range(5):
        with trial.probe("a start of a share"):
            state = narrowed.probes.start(narrowed.task)
            expect(trial.task.is_start(state), "a share holds what is no start", state=state)
    compare_verdict(narrowed, sa.Proved(formulation=narrowed.formulation, certificate=share.certificate))
    with trial.probe("the volume of a share"):
        hits = [narrowed.task.is_start(state) for state in uniform_starts(trial)]
        expect(len(hits) < POINTS or sum(hits) / len(hits) > share.at_least - CHANCE, "a share is too large")


def uniform_starts(trial):
    """For a task with one box of starts, or one condition."""
    task, start = trial.task, trial.task.keys.get("start", {})
    if isinstance(start, list):
        return
    spans, found = task.spans(start) if isinstance(start, dict) else {}, 0
    ranges = {x: spans.get(x.name, (x.low, x.high)) for x in trial.system.states}
    for _ in range(4 * POINTS * all(None not in ends for ends in ranges.values())):
        state = trial.probes.state()
        for x, (low, high) in ranges.items():
            value = low + (high - low + x.integer) * a.exact(trial.rng.random())
            state[x.name] = a.floor(value) if x.integer else value
        if task.is_start(state) and (found := found + 1) <= POINTS:
            yield state
