"""Proofs that hold only along runs: the shields that plan at run time, and tables of plans."""

import numpy as np

import safeagent as sa
from tests.reference.compare.plant import Plant
from tests.reference.compare.trial import expect
from tests.reference.generate.expressions import chance
from tests.reference.meaning.arithmetic import Undecided

ENDLESS = 12  # Samples of a run under a promise with no end, after its step bound.


def planning_shield(trial, certificate):
    """One with a random deadline, or None if the manual lets it refuse the certificate."""
    system, bound = trial.system, certificate.step_bound
    later = {"deadline": bound + trial.rng.choice([0, 3])} if bound and chance(trial.rng, 50) else {}
    try:
        return sa.Shield(certificate, **later)
    except sa.ModelError as error:
        excused = system.kind == "continuous" or not all(x.measured for x in system.states)
        expect(excused, "a proved task gets no shield", error=error)
        return None


def stubborn_proposals(trial):
    """Each is repeated for a while, which takes the state to the edge of what is allowed."""
    rng, system = trial.rng, trial.system
    while True:
        held = system.inputs and not any(x.integer for x in system.states) and chance(rng, 30)
        inputs = np.array([float(trial.probes.value(u, ends=70)) for u in system.inputs])
        yield from [inputs if held else rng.randrange(len(system.actions))] * rng.choice([1, 3, 50])


def compare_planning_shield(promise, shield):
    """From a start, whatever the agent proposes, the plant meets no fault and the goal is entered in time."""
    trial, system, task = promise.trial, promise.system, promise.task
    due = None if shield.step_bound is None else shield.step_bound * system.samples
    end = (due or 0) + ENDLESS if task.within is None else int((task.within / system.period).ceil())
    for _ in range(4 if system.kind == "map" else 1):
        with trial.probe("a run behind a shield that plans"):
            plant = Plant(promise)
            try:
                _run(plant, shield.start(plant.reset()), due if due is None else min(due, end), end)
            except sa.OutsideRegion as error:
                expect(False, "the shield objects to the model itself", error=error, history=plant.history)


def _run(plant, episode, due, end):
    system, proposals, last_in_goal = plant.system, stubborn_proposals(plant.trial), 0
    while not plant.over and plant.samples < end:
        if plant.on_the_edge:
            raise Undecided
        expect(not episode.done, "an episode is done too early", history=plant.history)
        if isinstance(executed := episode.filter(next(proposals)), int):
            action = list(system.actions)[executed]
            plant.require_law(action, episode.inputs)
        episode.observe(plant.hold(episode.inputs), 1)
        last_in_goal = plant.samples if plant.task.in_goal(plant.state) else last_in_goal
        late = due is not None and plant.samples - last_in_goal >= max(due, 1) and not plant.on_the_edge
        expect(not late, "the goal is not entered in time", due=due, history=plant.history)


def compare_table_of_plans(promise, proof):
    """To look up the measurement, follow its plan and repeat leads from a start to the goal within `top` actions."""
    trial, system = promise.trial, promise.system
    for _ in range(12 if system.kind == "map" else 2):
        with trial.probe("a run under a table of plans"):
            plant = Plant(promise)
            plant.reset()
            while not plant.over:
                plan = proof.plan_from(trial.vector(plant.measurement))
                expect(len(plan), "a cell on the way has no plan", history=plant.history)
                for action in (list(system.actions)[number] for number in plan if not plant.over):
                    expect(system.offered(action, plant.measurement), "a plan is not offered", history=plant.history)
                    for _ in range(system.samples):
                        if not plant.over:
                            plant.follow(action)
                late = plant.samples + (not plant.over) > proof.top * system.samples
                expect(plant.on_the_edge or not late, "the plans take too long", top=proof.top, history=plant.history)
