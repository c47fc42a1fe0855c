"""Prove or refute a promise that `within` limits in time. It needs no Lyapunov function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial

from safeagent import budget
from safeagent.certificate import InvalidCertificate
from safeagent.certificate.tube import NO_START, Horizon, Pieces
from safeagent.check.rules.horizon import actions_to_goal, carried, require_an_end, require_policy
from safeagent.check.rules.horizon_policy import numbers_of_policies
from safeagent.check.rules.horizon_setting import MOST_SAMPLES, Setting
from safeagent.check.steps.tape import Op
from safeagent.check.tube.loop import Unsupported, with_sloped_switches
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.trimming import TrimmedTube
from safeagent.check.tube.tube import Zonotope
from safeagent.model.core import Core, Start
from safeagent.model.errors import ModelError
from safeagent.prove.outcomes import Undecided
from safeagent.prove.tube import advice, schedule
from safeagent.prove.tube.falsifier import Falsifier
from safeagent.prove.tube.splitting import Box, Splitter, Stuck
from safeagent.prove.tube.staircase import find_staircase
from safeagent.prove.tube.trials import Runner, Trial

STEPS_OF_A_RUN = 8  # At least, in a sample of a run that may refute.


@contextmanager
def within_reach() -> Iterator[None]:
    """What the rules refuse to do with a tube is an answer, not an error."""
    try:
        yield
    except (Unsupported, InvalidCertificate) as refusal:
        reason = str(refusal)
        raise Undecided(reason[0].upper() + reason[1:], "docs/tube.md lists what a tube can prove.") from None


def attempt_by(setting: Setting, runner: Runner, samples: int) -> Callable[[Zonotope, int], Trial]:
    def attempt(states: Zonotope, substeps: int) -> Trial:
        outcome = runner.run(states, samples, substeps)
        return Trial(outcome.fault == Fault.NONE and (outcome.arrived or setting.task.goal is None), outcome)

    return attempt


def _cover(setting: Setting, start: Start, runner: Runner, falsifier: Falsifier) -> Pieces:
    """The whole start is tried first, since that costs less than simulating does."""
    splitter, simulated = Splitter(setting, start, runner, attempt_by(setting, runner, falsifier.samples)), False
    splitter.before_probing = partial(falsifier.from_corners, start, STEPS_OF_A_RUN)
    try:
        while splitter.open:
            splitter.deepen()
            if splitter.open and not simulated and runner.work > schedule.BEFORE_SIMULATING:
                falsifier.by_simulation(start, max(STEPS_OF_A_RUN, splitter.root.substeps))
                simulated = True
    except Stuck as stuck:
        substeps = max(STEPS_OF_A_RUN, stuck.box.substeps)
        falsifier.from_point(start, stuck.box.middle, substeps)
        falsifier.from_corners(start, max(STEPS_OF_A_RUN, splitter.root.substeps))
        if not simulated:
            falsifier.by_simulation(start, splitter.root.substeps)
        raise advice.undecided(splitter, stuck, "may not have entered the goal") from None
    except budget.OutOfTime:
        if splitter.last is None:
            raise
        with budget.lifted():
            found = advice.undecided(splitter, Stuck(*splitter.last, False), "may not have entered the goal")
        raise Undecided(f"Time ran out. {found.reason}", found.advice, found.region) from None
    return splitter.pieces()


def runner_for(setting: Setting, action: int, samples: int, limit: float | None) -> Runner:
    """Where there are switches, they are given a slope if the tube from the first start then gets further.

    The runs that have entered the goal are let go if that tube fails, and it or one from its middle has any.
    """
    runner, box = Runner.of(loop := setting.loop(action), samples, limit), Box(*setting.box_to_cut(setting.starts[0]))
    start, middle = (setting.states_in(Zonotope.box(*ends)) for ends in ((box.low, box.high), [box.middle] * 2))

    def progress(runner: Runner) -> tuple[bool, int]:
        outcome = runner.run(start, samples, STEPS_OF_A_RUN)
        return (True, 0) if outcome.fault == Fault.NONE else (False, outcome.samples)

    stages = (loop.stages.law, loop.stages.field, loop.stages.jump)
    if any(Op.ITE in stage.code.tape.nodes["op"] for stage in stages):
        runner = max(runner, Runner.of(with_sloped_switches(loop), samples, limit), key=progress)
    if setting.task.goal is None or runner.run(start, samples, 1).arrived:
        return runner
    tube = TrimmedTube(runner.tube.loop, runner.tube.generators)
    for states in (start, middle):
        carried(tube, states, samples, STEPS_OF_A_RUN)
    return Runner(tube, limit) if tube.cuts else runner


def samples_of(core: Core) -> int:
    """How long a tube may be. For a goal with no deadline it is a time that most loops settle in."""
    if core.within_samples is None:
        return min(schedule.LONGEST_LEAD * max(core.samples, schedule.SHORT_SAMPLES), MOST_SAMPLES)
    if core.within_samples > MOST_SAMPLES:
        raise Undecided(f"A tube is at most {MOST_SAMPLES:,} samples long.", "State a shorter `within`.")
    return core.within_samples


def proof_of(core: Core, action: int, runner: Runner, starts: tuple[Pieces, ...]) -> Horizon:
    sloped, trimmed = runner.tube.loop.stages.law.code.sloped, isinstance(runner.tube, TrimmedTube)
    proof = Horizon(action=action, generators=runner.tube.generators, starts=starts, sloped=sloped, trimmed=trimmed)
    return _bounded(core, proof)


def _bounded(core: Core, proof: Horizon) -> Horizon:
    longest = max(int(pieces.samples.max()) for pieces in proof.starts)
    if longest == NO_START:
        raise ModelError("task.start: there is no start, since no state in range satisfies it.")
    if not core.promise.has_goal:
        return proof
    return replace(proof, delta=Fraction(1), floor=Fraction(0), top=Fraction(actions_to_goal(core, longest)))


def prove_horizon(core: Core, work: float | None = None) -> Horizon:
    """Each policy is tried in turn, for all of the time. Raises Refutation or Undecided.

    `work` limits each try. A goal with no deadline always gets a short one.
    """
    samples, limit, failures = samples_of(core), schedule.LEADING_WORK if core.within is None else work, []
    with within_reach():
        setting = Setting(core, core.tasks[0])
        falsifier = Falsifier(setting, samples)
        try:
            require_an_end(core)
            setting.require_starts_within_limits()
            require_policy(core, next(iter(numbers_of_policies(core)), 0))
        except InvalidCertificate:
            for start in setting.starts:
                falsifier.from_corners(start, STEPS_OF_A_RUN)
            raise
        for action in numbers_of_policies(core):
            runner = runner_for(setting, action, samples, limit)
            if found := find_staircase(setting, action, samples, attempt_by(setting, runner, samples)):
                return _bounded(core, found)
            try:
                starts = tuple(_cover(setting, start, runner, falsifier) for start in setting.starts)
            except Undecided as failure:
                failures.append(failure)
                continue
            return proof_of(core, action, runner, starts)
    raise failures[0]
