"""From a formulation to trained agents: prove it, shield it, and learn behind the shield."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from safeagent.agents import runs as engine
from safeagent.agents.neural import training as neural
from safeagent.agents.runs import Training
from safeagent.agents.settings import read_settings, require_count
from safeagent.agents.world import World, in_words
from safeagent.certificate import Certificate
from safeagent.certify import certify
from safeagent.floating import ieee
from safeagent.loading import load
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.shield import Shield
from safeagent.shield.freedom import Freedom

_SHIELD_SETTINGS = ("budget", "deadline", "probability", "fallback", "recovery")


class Stopped(RuntimeError):
    """Some runs could not go on. `training` holds all that was done."""

    def __init__(self, training: Training) -> None:
        number, reason = next(iter(training.stopped.items()))
        advice = " Correct the model, declare a fallback or, if it has a goal and no noise, go on under LL."
        where = f"{len(training.stopped)} of {training.runs} runs stopped, since {reason}."
        super().__init__(f"{where} {explain(training, number)}{advice if training.world.ll is None else ''}")
        self.training = training


def explain(training: Training, run: int) -> str:
    """What a run's monitor saw first, in words. Empty if it was silent."""
    if (event := training.incidents.get(run)) is None:
        return ""
    return f"In trial {event.step // 2 + 1}, {in_words(training.shield, event)}"


def make_shield(
    formulation: Formulation, shield: Shield | Certificate | bool, timeout: float | None = None, **freedom: Any
) -> Shield:
    freedom = {name: value for name, value in freedom.items() if value is not None}
    if freedom and (shield is False or isinstance(shield, Shield)):
        raise ModelError(f"{', '.join(freedom)}: this is a setting for making a shield, and here none is to be made.")
    if shield is False:
        return Shield.unrestricted(formulation)
    if formulation.core.risk is not None:
        raise ModelError(
            "task.risk: the built-in learners do not run behind a shield that spends a risk. Train without the shield, "
            "or put your own learner behind ShieldWrapper."
        )
    if isinstance(shield, Shield):
        if shield.certificate is not None:
            shield.certificate.require_about(_with_task_of(shield.formulation, formulation))
        return shield
    if shield is not True and not isinstance(shield, Certificate):
        raise ModelError(f"shield={shield!r:.100}: give True, False, a Certificate or a Shield. For LL, pass ll=True.")
    # Bad settings are refused before the proof, which may be long.
    Freedom(**{name: value for name, value in freedom.items() if name not in ("fallback", "recovery")})
    Shield.unrestricted(formulation).index(freedom.get("fallback", 0))
    return Shield(certify(formulation, timeout) if shield is True else shield, formulation=formulation, **freedom)


def _with_task_of(proved: Formulation, wanted: Formulation) -> Formulation:
    """`wanted`, with the task that was proved. A shield that only keeps its safe set may guard any goal."""
    only_remains = not (proved.core.promise.has_goal or proved.core.promise.decays)
    if not (wanted.core.tasks and only_remains and proved.core.tasks[0].safe is wanted.core.tasks[0].safe):
        return wanted
    theirs, ours = proved.tables(), wanted.tables()
    return Formulation(**ours | {"task": theirs["task"], "define": theirs.get("define", {}) | ours.get("define", {})})


@ieee()
def train(
    formulation: Formulation | str | Path,
    trials: int = 1_000,
    *,
    runs: int = 1,
    seed: int = 0,
    shield: Shield | Certificate | bool = True,
    free_steps: int | None = None,
    ll: bool = False,
    plant: Formulation | Mapping[Any, Any] | None = None,
    jobs: Executor | int | None = None,
    executor: Executor | None = None,
    progress: Callable[[float], None] | None = None,
    **settings: Any,
) -> Training:
    """Make `trials` learning trials, each followed by a test trial, in each of some independent runs.

    By default the formulation is proved first, and the learner chooses only among the actions that its shield allows.
    `shield` may also be a Shield, a Certificate or False. `plant` is what is really run, or the constants in which it
    differs from the model. With `ll`, LL-E takes over at a violation, or from the start if there is no shield.
    `settings` are the shield's budget, deadline, probability, fallback and recovery, and keys that override the
    [learning] table. `jobs` is a number of threads or an Executor, which may also be given as `executor`. The result
    does not depend on it. `progress` is told the share done.

    Raises NotProved if there is no proof, and Stopped if a run meets a violation with no way to go on, or if LL rules
    out every candidate.
    """
    model = formulation if isinstance(formulation, Formulation) else load(formulation)
    freedom = {name: settings.pop(name, None) for name in _SHIELD_SETTINGS}
    chosen = read_settings(model.learning, settings)
    require_count("trials", trials), require_count("runs", runs), require_count("seed", seed, 0)
    real = plant if isinstance(plant, Formulation) else model.define(plant or {})
    guard = make_shield(model, shield, free_steps=free_steps, **freedom)
    world = World(guard, real, seed, chosen.ll if ll else None)
    return require_finished(engine.run(world, chosen, runs, trials, jobs if executor is None else executor, progress))


@ieee()
def train_neural(
    formulation: Formulation | str | Path,
    *,
    seed: int = 0,
    shield: Shield | Certificate | bool = True,
    progress: Callable[[float], None] | None = None,
    **settings: Any,
) -> neural.NeuralTraining:
    """Learn Riedmiller's controller: a neural model of the plant, a neural evaluator, and one step of look-ahead.

    `shield` is as for `train`, and covers every trial, also those that gather the model's data and those that validate.
    `settings` override the formulation's [learning.neural] table.
    """
    model = formulation if isinstance(formulation, Formulation) else load(formulation)
    chosen = read_settings(model.learning, {"neural": settings}).neural
    return neural.train(World(make_shield(model, shield), model, require_count("seed", seed, 0)), chosen, progress)


def require_finished(training: Training) -> Training:
    if training.stopped:
        raise Stopped(training)
    if training.incidents:
        run = next(iter(training.incidents))
        warnings.warn(
            f"{explain(training, run)} Neither safety nor its bound is promised.", RuntimeWarning, stacklevel=4
        )
    return training
