"""Train wider and wider networks, mend each after the prover's counterexamples, and keep the largest set it accepts."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from safeagent import budget
from safeagent.model.core import Action, Core
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.model.graph import FALSE
from safeagent.prove import wording
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Undecided
from safeagent.prove.schedule import improving
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.formulas import Answer, counterexample, try_to_prove
from safeagent.prove.synthesis.learned import schedule
from safeagent.prove.synthesis.learned.basin import Basin, Loop, estimate_basin
from safeagent.prove.synthesis.learned.conditions import Space
from safeagent.prove.synthesis.learned.training import Training
from safeagent.prove.verdict import Proved, Refuted


def _require_suitable(core: Core) -> None:
    bounded = all(np.isfinite(s.box).all() and s.box[0] < s.box[1] and not s.integer for s in core.states)
    needs = {
        f"at most {schedule.MOST_STATES} states": len(core.states) <= schedule.MOST_STATES,
        "real states with finite ranges": bounded,
        "no [noise]": not core.noises,
        'one action, or require = "some"': len(core.actions) == 1 or core.tasks[0].require == "some",
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise Undecided(f"Training a network needs {missing[0]}.", "Let the method be chosen for you.")


def _basin(core: Core, action: Action, starts: np.ndarray) -> Basin | None:
    """The action's basin, if it seems to hold the starts."""
    if (centre := loops.middle_of_target(core)) is None:
        return None
    if core.promise.has_goal and (linear := loops.stabilised(replace(core, actions=(action,)), centre)):
        centre = linear.centre
    loop = Loop(core, action, centre)
    try:
        return estimate_basin(loop) if np.isfinite(loop.costs(starts, schedule.HORIZONS[-1])).all() else None
    except ModelError as error:  # The simulator finds the model too stiff. Other methods may not mind.
        raise Undecided(f"Training a network needs simulation. {error}") from None


def _unused_name(formulation: Formulation) -> str:
    keys = (key for table in formulation.tables().values() if isinstance(table, dict) for key in table)
    taken, name = {key.partition("(")[0].strip() for key in keys}, "V"
    while name in taken:
        name += "_"
    return name


def _is_near_the_top(training: Training, level: float) -> bool:
    return training.volume(level) >= schedule.WORTH_PROVING * training.volume(1)


def _tested_level(training: Training) -> float | None:
    """One that is worth proving must first survive more searches, which cost far less than the prover's."""
    for _ in range(schedule.SEARCHES_BEFORE_A_PROOF):
        if (level := training.level()) is None or not _is_near_the_top(training, level):
            return level
        training.falsify()
    return training.level()


class NetworkSearch:
    def __init__(self, formulation: Formulation, effort: Effort) -> None:
        self.formulation = formulation.replace(claims=None)
        self.effort = replace(effort, optional=0) if len(formulation.core.actions) == 1 else effort
        self.best: Answer | None = None
        self._undecided, self._obstacle = 0, "None of those that were trained holds every start and passes its samples."

    def run(self) -> Answer:
        """Raises Undecided. If the budget runs out, the best so far is returned."""
        _require_suitable(core := loops.for_fitting(self.formulation.core))
        starts = loops.start_points(core)
        starts = starts[loops.function([core.tasks[0].goal or FALSE], core.symbols)(starts)[:, 0] == 0]
        if not (basins := [basin for action in core.actions if (basin := _basin(core, action, starts))]):
            raise Undecided(
                "In simulation no one action does the task from the starts and around them, so no network was trained.",
                "Try fewer starts, or a table.",
            )
        self._train_each(Space(max(basins, key=lambda basin: basin.volume)), starts)
        if self.best is None:
            raise Undecided(f"No network was proved. {self._obstacle}", "Try fewer starts, or a wider goal.")
        return self.best

    def _train_each(self, space: Space, starts: np.ndarray) -> None:
        for hidden in schedule.WIDTHS:
            if self.best is None:
                self._train(Training(space, starts, hidden))
            elif (self.best.volume or 0) < schedule.WORTH_A_WIDER_NETWORK * space.basin.volume:
                with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(improving(self.effort.check))):
                    self._train(Training(space, starts, hidden))

    def _train(self, training: Training) -> None:
        """Until a level near 1 is proved. If none is, the rounds with the largest sets at lower levels have a turn."""
        lower: list[tuple[float, dict[str, Any]]] = []
        for _ in range(schedule.MOST_ROUNDS):
            if self._undecided >= schedule.MOST_UNDECIDED:
                return
            training.improve()
            if (level := _tested_level(training)) is None:
                continue
            volume, keys = training.volume(level), self._keys(training, level)
            if not _is_near_the_top(training, level):
                lower.append((volume, keys))
            elif self._attempt(training, volume, keys):
                return
        for volume, keys in sorted(lower, key=lambda each: -each[0])[: schedule.LOWER_LEVELS]:
            if self._undecided >= schedule.MOST_UNDECIDED or self._attempt(training, volume, keys):
                return

    def _keys(self, training: Training, level: float) -> dict[str, Any]:
        space, name = training.space, _unused_name(self.formulation)
        task = {"lyapunov": f"{name}({', '.join(space.loop.coordinates.texts)})", "level": level}
        if self.formulation.core.promise.keeps_goal:
            task["hold"] = float(f"{training.hold():.6g}")
        return {"networks": {name: training.V.as_network(space.origin, space.axes).table()}, "task": task}

    def _attempt(self, training: Training, volume: float, keys: dict[str, Any]) -> bool:
        """Whether a set at least this large is proved."""
        if self.best is not None and volume <= (self.best.volume or 0):
            return True
        verdict = try_to_prove(self.formulation, keys, self.effort, schedule.WORK_PER_PROOF)
        if isinstance(verdict, Proved):
            self.best = Answer(verdict.certificate, keys, volume)
        elif (state := counterexample(verdict)) is not None:
            names = training.space.loop.core.names
            training.learn(state[: len(names)], is_start=isinstance(verdict, Refuted) and verdict.fault == "start")
            self._obstacle = f"The last one fails at {wording.point(dict(zip(names, state, strict=False)))}."
        else:
            self._undecided += 1
            self._obstacle = "The prover could not decide the last one."
        return isinstance(verdict, Proved)
