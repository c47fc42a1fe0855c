"""Each verdict, and the estimates that come with it, against what docs/guarantees.md says that it promises."""

import numpy as np

import safeagent as sa
from safeagent import budget
from safeagent.prove.effort import MILLISECOND, Effort
from safeagent.prove.verification import decide
from tests.reference.compare.lowering import STEPS_AHEAD, place_of, unless_undefined
from tests.reference.compare.trial import expect
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.moment import judge
from tests.reference.meaning.system import TIME, Draw

WORK = 15 * MILLISECOND  # It is counted, not timed.
UNTOLD_DELTA = a.exact(10**9)  # Without a proof, the verdict does not say what drop its estimates ask for.


def verdict_on(formulation, timeout=None):
    with np.errstate(all="ignore"), budget.limited(timeout):
        return decide(formulation, Effort(check=True).limited_to(WORK))


def exact_or_none(value):
    return None if value is None else a.exact(value)


def compare_verdict(trial, verdict):
    if candidates := trial.task.keys.get("candidates"):
        statuses = [each.status for each in verdict.candidates.values()]
        best = min(statuses, key=["proved", "unknown", "refuted"].index)
        expect(verdict.status == best and len(statuses) == len(candidates), "the candidates' verdicts differ")
        for name, each in verdict.candidates.items():
            compare_verdict(trial.with_lyapunov(candidates[name]), each)
        return
    if verdict.status == "proved":
        compare_proved_claims(trial)
        if trial.task.within is not None:
            compare_proved_horizon(trial, verdict.certificate)
        elif verdict.certificate.tasks:
            compare_proved_task(trial, verdict.certificate)
    elif verdict.status == "refuted":
        with trial.probe("a counterexample"):
            compare_counterexample(trial, verdict)
    compare_estimates(trial, verdict)


def compare_proved_claims(trial):
    for claim in trial.tables.get("claims", ()):
        for _ in range(10):
            with trial.probe("a proved claim at a state"):
                state, draws = trial.probes.state(), trial.probes.draws(STEPS_AHEAD)
                right = judge(trial.system, claim, state, draws)
                expect(right in ("true", "excused"), f"a proved claim is {right}", state=state, draws=draws[:3])


class Promise:
    """What a certificate says of each state and action."""

    def __init__(self, trial, certificate):
        self.trial, self.task, self.system, proof = trial, trial.task, trial.system, certificate.tasks[0]
        self.level, self.delta, self.floor, self.top = map(
            exact_or_none, (proof.level, proof.delta, proof.floor, proof.top)
        )
        self.calm = certificate.deviations is not None  # Only small noise is covered.

    def holding(self, state):
        return self.task.goes_on and self.task.arrived(state, self.level)

    def needs_action(self, state):
        """Whether the state is certified, and the promise goes on."""
        task, holding = self.task, self.holding(state)
        return (holding or not task.arrived(state, self.level)) and task.certified(state, self.level, holding)

    def runs(self, first):
        """A few sequences of draws that share the measurement of `first`."""
        uncertain = self.system.uncertain or self.system.noises or self.system.sensor or self.system.actuator
        for _ in range(1 if not uncertain else 3 if self.system.kind == "map" else 2):
            head, *rest = self.trial.probes.draws(self.system.samples, self.calm)
            yield [Draw(head.values, first.sensor, head.actuator), *rest]

    def failure(self, action, state, first, must_descend=True):
        """Draws under which the action does not descend, or keep, and what comes of them. None if none is found."""
        task, holding = self.task, self.holding(state)
        for draws in self.runs(first):
            outcome = task.act(action, state, draws, self.level, holding)
            if not task.keeps(outcome, self.level, holding):
                return {"draws": draws, "outcome": outcome}
            if must_descend and not holding and not task.descends(state, outcome, self.level, self.delta):
                return {"draws": draws, "outcome": outcome}
        return None


def compare_proved_task(trial, certificate):
    promise, task, system = Promise(trial, certificate), trial.task, trial.system
    confined = all(x.periodic or x.saturate or x.low is x.high is None for x in system.own_states)
    arrives_in_the_end = confined and "goal" in task.keys
    expect(not promise.calm or task.by_chance or arrives_in_the_end, "a task is proved that holds only by chance")
    expect(task.level is None or promise.level >= task.level, "the level is not the stated one", level=promise.level)
    expect(promise.delta is None or promise.delta >= task.min_drop, "delta is below min_drop", delta=promise.delta)
    for _ in range(3):
        with trial.probe("a proved start"):
            state = trial.probes.start(task)
            arrived = task.arrived(state, promise.level)
            expect(task.safe(state) and system.in_range(state), "a start is unsafe or out of range", state=state)
            expect(arrived or task.certified(state, promise.level), "a start is not certified", state=state)
            expect(arrived or task.below(state, promise.top), "the step bound misses a start", state=state)
    for _ in range(12 if system.kind == "map" else 4):
        with trial.probe("a proved task at a state"):
            compare_state(promise, trial.probes.state(), trial.probes.draw())


def samples_within(trial):
    return int((trial.task.within / trial.system.period).ceil())


def compare_proved_horizon(trial, certificate):
    task, system, proof = trial.task, trial.system, certificate.tasks[0]
    actions = list(system.actions)[getattr(proof, "action", len(system.actions)) :][:1] or system.actions
    for _ in range(6 if system.kind == "map" else 2):
        with trial.probe("a run of a proved horizon"):
            state, draws = trial.probes.start(task), trial.probes.draws(samples_within(trial))
            expect(task.can_last(state, draws, actions), "a proved run fails", state=state, draws=draws)


def compare_failing_run(trial, verdict, state, evidence):
    steps = [verdict.counterexample | values for values in verdict.run]
    draws = [draws_in(trial, values, 1, held=True)[0] for values in steps] + trial.probes.draws(samples_within(trial))
    expect(trial.task.is_start(state), "a failing run does not begin at a start", **evidence)
    expect(
        not trial.task.can_last(state, draws, trial.system.actions), "a failing run lasts", run=verdict.run, **evidence
    )


def compare_state(promise, state, first):
    task, system = promise.task, promise.system
    if task.needs_lyapunov(state):
        expect(unless_undefined(task.lyapunov, state) is not None, "L is undefined at a safe state", state=state)
    if not promise.needs_action(state):
        return
    if promise.floor is not None and not promise.holding(state):
        expect(not task.below(state, promise.floor), "L is not above its floor", state=state, floor=promise.floor)
    expect(distance_is_bounded(task, state), "the distance is not between 0 and L", state=state)
    offered = [action for action in system.actions if system.offered(action, system.measure(state, first))]
    failures = {}
    for action in offered:
        if failure := promise.failure(action, state, first):
            failures[action] = failure
        elif task.keys.get("require") != "all":
            return
    expect(offered and not failures, "a certified state lacks its action", state=state, delta=promise.delta, **failures)


def distance_is_bounded(task, state):
    try:
        distance = task.system.scope(state).number(task.keys.get("distance", 0))
        return task.decay is None or (a.sign(distance) >= 0 and a.sign(task.lyapunov(state) - distance) >= 0)
    except Undefined:
        return False


def draws_in(trial, values, count, held):
    """The draws that a counterexample names. What it leaves out does not matter. If `held`, each value lasts."""
    draws = trial.probes.draws(count)
    for name, value in sorted(values.items(), key=lambda item: place_of(item[0])[2]):
        base, error, step = place_of(name)
        lasts = held or any(w.constant for w in trial.system.uncertain if w.name == base)
        for draw in draws if lasts else draws[step : step + 1]:
            for table in (draw.sensor, draw.actuator) if error else (draw.values,):
                table.update({base: a.exact(value)} if base in table else {})
    return draws


def compare_counterexample(trial, verdict):
    system, task, values = trial.system, trial.task, verdict.counterexample
    state = {name: a.exact(values.get(name, 0)) for name in (*(x.name for x in system.states), TIME)}
    draws = draws_in(trial, values, STEPS_AHEAD, held=False)
    evidence = {"counterexample": values, "reason": verdict.reason, "disturbances": verdict.disturbances}
    ranged = all(x.contains(state[x.name]) for x in system.states)
    if ranged and any(judge(system, c, state, draws) in ("false", "undefined") for c in trial.tables.get("claims", ())):
        return
    expect("task" in trial.tables, "a claim holds at its counterexample", **evidence)
    arrived = task.arrived(state, task.level)
    if task.is_start(state) and not (ranged and task.safe(state) and (arrived or task.below(state, task.level))):
        return
    if task.within is not None:
        return compare_failing_run(trial, verdict, state, evidence)
    expect(ranged and task.safe(state), "a counterexample is not a safe state in range", **evidence)
    if task.needs_lyapunov(state) and unless_undefined(task.lyapunov, state) is None:
        return
    holding = task.goes_on and arrived
    needed = (holding or not arrived) and task.certified(state, task.level, holding)
    expect(needed, "nothing is promised at a counterexample", **evidence)
    if not distance_is_bounded(task, state):
        return
    succeed = {}
    for action in system.actions:
        draws = draws_in(trial, values | verdict.disturbances.get(action, {}), system.samples, held=True)
        if outcome := task.succeeds(action, state, draws, holding):
            succeed[action] = outcome
        elif task.keys.get("require") == "all" and system.offered(action, system.measure(state, draws[0])):
            return
    if not all(outcome.complete for outcome in succeed.values()):
        raise Undecided
    expect(not succeed, "an action succeeds from a counterexample", **evidence, **succeed)


def compare_estimates(trial, verdict):
    """A state from which an action is said to fail, where nothing is uncertain, is one."""
    system, task = trial.system, trial.rounded
    if system.uncertain or system.noises or system.sensor or system.actuator:
        return
    if isinstance(verdict, sa.Proved) and verdict.largest_level is not None and verdict.certificate.level is not None:
        expect(verdict.largest_level >= float(verdict.certificate.level) - 1e-6, "a proved level cannot be passed")
    level = exact_or_none(verdict.certificate.level) if isinstance(verdict, sa.Proved) else task.level
    delta = exact_or_none(verdict.certificate.delta) if isinstance(verdict, sa.Proved) else UNTOLD_DELTA
    for action, values in verdict.failures.items():
        with trial.probe("an estimated failure"):
            state = trial.blurred({TIME: a.ZERO} | {name: a.exact(value) for name, value in values.items()})
            holding = task.goes_on and task.arrived(state, level)
            outcome = task.succeeds(action, state, [Draw()] * system.samples, holding, level, delta)
            evidence = {"action": action, "state": values, "outcome": outcome}
            expect(not (outcome and outcome.complete), "an estimated failure succeeds", **evidence)
