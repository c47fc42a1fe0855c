"""The compiled simulator, against the interpreter wherever rounding cannot change the outcome."""

import numpy as np

import safeagent as sa
from safeagent.numeric import simulator as sim
from tests.reference.compare.lowering import point
from tests.reference.compare.trial import expect, near
from tests.reference.generate.probes import as_doubles
from tests.reference.meaning.system import Draw

FAULTS = {"unsafe": sim.UNSAFE, "input limit": sim.INPUT_LIMIT, "undefined": sim.UNDEFINED}
FAULTS |= {"out of range": sim.OUT_OF_RANGE, "not offered": sim.NOT_OFFERED}
ROUGHEST = 1e-3  # A simulator that admits to a larger error has met a pole, or chatters.


def compare_simulator(trial):
    system, task = trial.system, trial.rounded
    simulator = sim.Simulator(trial.formulation.core, rows=1)
    try:
        if simulator.tolerance > ROUGHEST:
            return
    except sa.ModelError:
        expect(system.kind != "map", "a map is refused")  # A flow may need too many steps.
        return
    for _ in range(16 if system.kind == "map" else 4):
        with trial.probe("a simulated action"):
            state, draw = as_doubles(trial.probes.state()), trial.probes.draw()
            index = trial.rng.randrange(len(system.actions))
            holding = task.goes_on and task.arrived(trial.blurred(state), task.level)
            blurred = Draw(draw.values | trial.blurred(_reals(system, draw)), draw.sensor, draw.actuator)
            draws, action = [blurred] * system.samples, list(system.actions)[index]
            right = task.act(action, trial.blurred(state), draws, task.level, holding)
            value_of = point(state, [draw])
            start = [float(value_of(x.name)) for x in trial.formulation.core.states]
            uncertain = [float(value_of(w.name)) for w in simulator.uncertain]
            found = simulator.run(np.array(start), index + sim.HOLDING * holding, uncertain)
            compare_outcome(trial, found, right, simulator.tolerance, action=action, state=state, draw=draw)


def _reals(system, draw):
    return {w.name: draw.values[w.name] for w in (*system.uncertain, *system.noises) if not w.integer}


def compare_outcome(trial, found, right, tolerance, **evidence):
    system, flags = trial.system, int(found.flags[0])
    faults = {fault for fault, flag in FAULTS.items() if flags & flag}
    evidence |= {"found": found, "faults": faults, "right": right}
    if "undefined" in right.faults:
        return expect("undefined" in faults, "the simulator misses what is undefined", **evidence)
    if not right.smooth or (system.kind == "continuous" and right.arrived):
        return None  # The simulator tests the goal only after each of its own steps.
    between_steps = set() if system.kind == "map" else {"unsafe", "input limit"}  # It may step over those.
    expect(right.faults - between_steps <= faults, "the simulator misses a fault", **evidence)
    expect(faults <= right.faults or not right.complete, "the simulator finds a fault", **evidence)
    expect(bool(flags & sim.GOAL) == right.arrived, "the simulator differs on the goal", **evidence)
    expect(system.kind == "continuous" or found.samples[0] == right.samples, "the samples differ", **evidence)
    tolerance = tolerance if system.kind == "map" else 10 * tolerance + ROUGHEST
    for x, value in zip(system.states, found.states[0], strict=False):
        expect(near(value, right.state[x.name], tolerance), "the simulator ends elsewhere", **evidence)
    return expect(near(found.costs[0], right.cost, tolerance), "the cost differs", **evidence)
