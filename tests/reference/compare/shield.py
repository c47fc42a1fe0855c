"""The shield: where it applies, what it allows, the inputs that it computes, and its monitor."""

from contextlib import suppress

import numpy as np

import safeagent as sa
from tests.reference.compare.plant import Plant
from tests.reference.compare.trial import expect
from tests.reference.generate.expressions import chance
from tests.reference.generate.probes import as_doubles
from tests.reference.meaning.arithmetic import Undecided
from tests.reference.meaning.moment import law_of
from tests.reference.meaning.system import System

HELD_FOR = 0.01  # The default of [simulation] step.
NO_FREEDOM_LEFT = {"step": 10**6, "spent": 10**6}


def random_shield(trial, certificate):
    """A shield with random settings, or None if the manual lets it refuse the certificate."""
    rng, settings = trial.rng, {}
    if certificate.delta is not None:
        settings = rng.choice([{}, {}, {"free_steps": 2}, {"budget": 0.3}, {"probability": 0.5}])
        if trial.task.property != "returns" and (certificate.step_bound or 10**6) < 10**6 and chance(rng, 25):
            settings = {"deadline": certificate.step_bound + rng.choice([0, 3])}
    try:
        return sa.Shield(certificate, **settings)
    except sa.ModelError as error:
        expect(trial.task.goes_on and trial.system.sensor, "a proved task gets no shield", error=error)
        return None


def states_to_try(promise, count, jumps=1):
    """Random states, and those on either side of a jump of a law, which is sought `jumps` times."""
    probes, system = promise.trial.probes, promise.system
    states = [as_doubles(probes.state()) for _ in range(count)]
    for action in list(system.actions) * jumps * (system.kind != "continuous"):
        states += probes.beside_a_jump(law_of(system, action)) * min(jumps, len(system.actions))
    return states


def compare_masks(promise, shield):
    trial, system = promise.trial, promise.system
    for state in states_to_try(promise, 10 if system.kind == "map" else 3):
        with trial.probe("a mask"):
            plant, blurred = Plant(promise), trial.blurred(state)
            if not promise.needs_action(state):
                if not system.sensor and not trial.rounded.certified(blurred, promise.level):
                    outside = not trial.rounded.in_goal(blurred)
                    expect(
                        not (outside and shield.certified(trial.vector(state))),
                        "an uncertified state passes",
                        state=state,
                    )
                continue
            measured = plant.reset(state)
            expect(shield.certified(measured), "nothing is allowed in a certified state", history=plant.history)
            masks = {False: shield.allowed(measured)}
            masks |= {} if shield.freedom.deadline else {True: shield.allowed(measured, **NO_FREEDOM_LEFT)}
            expect(np.all(shield.allowed(np.array([measured] * 3)) == masks[False]), "a batch differs", state=state)
            for index, action in enumerate(system.actions):
                if masks[False][index]:
                    failure = promise.failure(action, state, plant.draw, True in masks and masks[True][index])
                    expect(not failure, "an allowed action fails", action=action, state=state, failure=failure)


def compare_episodes(promise, start, step_bound, held_inputs):
    """`start(measurement)` gives an episode. Most begin anywhere in the region and are short, to meet many states."""
    trial, is_map = promise.trial, promise.system.kind == "map"
    beginnings = [(None, 10 if is_map else 4)] * 2 + [
        (x, 1) for x in states_to_try(promise, *((24, 4) if is_map else (2, 1)))
    ]
    for state, length in beginnings:
        plant = Plant(promise)
        with trial.probe("an episode"):
            try:
                episode = start(plant.reset(state))
            except sa.OutsideRegion as error:
                expect(state is not None and step_bound, "a start is refused", error=error, history=plant.history)
                continue
            try:
                for _ in range(length):
                    if not plant.over:
                        one_sample(plant, episode, held_inputs)
                        plant.require_in_time(None if state else step_bound)
            except (sa.Violation, sa.OutsideRegion) as error:
                expect(promise.calm, "the shield objects to the model itself", error=error, history=plant.history)
            if (is_map or length > 1) and not plant.over and not promise.calm and promise.system.kind != "continuous":
                compare_monitor(plant, episode)


def propose(plant, episode, held_inputs):
    """Filter a random proposal, and give the inputs that result."""
    rng, system = plant.trial.rng, plant.system
    if held_inputs and system.inputs and chance(rng, 30):
        return episode.filter(
            np.array([float(plant.trial.probes.value(u)) * rng.choice([1, 0.37]) for u in system.inputs])
        )
    action = list(system.actions)[episode.filter(rng.randrange(len(system.actions)))]
    plant.require_law(action, episode.inputs)
    return episode.inputs


def one_sample(plant, episode, held_inputs):
    system = plant.system
    if system.kind == "continuous":
        action = list(system.actions)[episode.filter(plant.trial.rng.randrange(len(system.actions)))]
        measured = plant.follow(action)
        if plant.entered:
            raise Undecided  # The interpreter stops a little way into the goal.
        episode.observe(measured)
    else:
        episode.observe(plant.hold(propose(plant, episode, held_inputs)), 1)
    if plant.on_the_edge:
        raise Undecided
    expect(plant.over or not episode.done, "an episode is done outside the goal", history=plant.history)
    expect(episode.done or not plant.over or system.sensor, "an episode goes on in the goal", history=plant.history)


def compare_monitor(plant, episode):
    elsewhere = plant.unreachable(inputs := propose(plant, episode, held_inputs=False))
    try:
        episode.observe(elsewhere, 1)
    except sa.Violation:
        plant.trial.counts["compared: a violation"] += 1
    else:
        expect(False, "the monitor is silent off the model", inputs=inputs, seen=elsewhere, history=plant.history)


def compare_holding(promise, shield):
    """A law that was proved as continuous feedback is held for a step only if that is safe."""
    trial = promise.trial
    sampled = System(trial.tables | {"timing": trial.tables["timing"] | {"period": HELD_FOR}})
    for state in states_to_try(promise, 4):
        with trial.probe("a continuous law, held"), suppress(sa.ModelError, sa.OutsideRegion):
            plant = Plant(promise, sampled)
            plant.hold(propose(plant, shield.start(plant.reset(state), rng=0), held_inputs=True))


def compare_shield(promise, shield):
    compare_masks(promise, shield)
    if promise.system.kind == "continuous" and promise.system.inputs:
        compare_holding(promise, shield)
    compare_episodes(promise, lambda measured: shield.start(measured, rng=0), shield.step_bound, held_inputs=True)
