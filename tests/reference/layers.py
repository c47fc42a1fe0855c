"""One formulation, taken through the layers of the product."""

import random
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

import safeagent as sa
from tests.reference.compare.exported_c import compare_c
from tests.reference.compare.lowering import compare_lowering
from tests.reference.compare.planned import compare_planning_shield, planning_shield
from tests.reference.compare.shield import compare_shield, random_shield
from tests.reference.compare.simulator import compare_simulator
from tests.reference.compare.trial import Disagreement, Trial, expect
from tests.reference.compare.verdict import Promise, compare_verdict, verdict_on
from tests.reference.compare.wrappers import compare_wrappers
from tests.reference.generate.routes import ROUTES
from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import precise

LAYERS = frozenset(["lowering", "simulator", "verdict", "shield", "wrapper", "vector wrapper", "C"])


@dataclass(frozen=True)
class Case:
    """`seed` decides all that is random from here on: the details of the route, and the probes."""

    tables: dict
    route: str = "directly"
    seed: int = 0
    layers: frozenset = LAYERS
    timeout: float | None = None  # For the verdict, whose sampling is not counted as work.


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    layer: str = "loading"  # The last that was entered.
    failure: str | None = None  # Its first line says what kind it is.


def examine(case):
    """Compare a case in its layers. What fails on a flow is first tried again, more accurately."""
    result = _attempt(case, flow.COARSE)
    return _attempt(case, flow.FINE) if result.failure and "flow" in case.tables else result


def _attempt(case, accuracy):
    result = Result()
    try:
        with precise(), warnings.catch_warnings(action="ignore"):
            _compare(case, accuracy, result)
    except Disagreement as disagreement:
        result.failure = str(disagreement)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        result.failure = f"{type(error).__name__} in {place}\n{traceback.format_exc(limit=-6)}"
    return result


def _compare(case, accuracy, result):
    try:
        formulation = ROUTES[case.route](random.Random(case.seed), case.tables)
    except sa.ModelError as error:
        result.counts["refused"] += 1
        return expect(case.route == "in_sympy" or _is_refused(case.tables), "only this route is refused", error=error)
    assumed = {"assume": formulation.tables().get("assume", {})} if case.route == "in_sympy" else {}
    trial = Trial(case.tables | assumed, formulation, case.seed, accuracy, result.counts)
    result.counts[f"route: {case.route}"] += 1

    def enters(layer):
        if layer in case.layers:
            result.layer = layer
            result.counts[f"layer: {layer}"] += 1
            trial.rng.seed(f"{case.seed} {layer}")
        return layer in case.layers

    if enters("lowering"):
        compare_lowering(trial)
    if "task" in case.tables and enters("simulator"):
        compare_simulator(trial)
    if not enters("verdict"):
        return None
    try:
        verdict = verdict_on(formulation, case.timeout)
    except sa.ModelError:
        result.counts["verdict: an empty question"] += 1
        return None
    result.counts[f"verdict: {'a task' if 'task' in case.tables else 'a claim'} {verdict.status}"] += 1
    compare_verdict(trial, verdict)
    if verdict and trial.task.within is not None and enters("shield"):
        if (shield := planning_shield(trial, verdict.certificate)) is not None:
            compare_planning_shield(Promise(trial, verdict.certificate), shield)
    elif verdict and _takes_a_plain_shield(trial) and enters("shield"):
        for name, function in trial.task.keys.get("candidates", {}).items():
            if verdict.candidates[name].formulation is verdict.formulation:
                trial = trial.with_lyapunov(function)
        promise = Promise(trial, verdict.certificate)
        if (shield := random_shield(trial, verdict.certificate)) is not None:
            compare_shield(promise, shield)
            for layer in ("wrapper", "vector wrapper"):
                if trial.system.kind != "continuous" and enters(layer):
                    compare_wrappers(promise, shield, vector=layer != "wrapper")
            if enters("C"):
                compare_c(promise, shield)
    return None


def _takes_a_plain_shield(trial):
    keys, system = trial.task.keys, trial.system
    told = all(x.measured for x in system.states) and not any(x.name in system.sensor for x in system.parameters)
    return keys and told


def _is_refused(tables):
    try:
        ROUTES["directly"](None, tables)
    except sa.ModelError:
        return True
    return False
