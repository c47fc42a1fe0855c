"""Tiny jobs that call the checker's kernels, for another core to compile while this one compiles the prover's."""

from collections.abc import Callable

import numpy as np

from safeagent.check.rules.program import program
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.check.steps.flow import ValidatedFlow
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation


def pointwise() -> Core:
    core = Formulation(state={"x": [-1, 1]}, flow={"x": "-x"}, timing={"period": 1}, task={}).core
    enclose_ranges(core.dynamics, core.states)
    return core


def flows() -> None:
    core, point = pointwise(), np.zeros((1, 1))
    ValidatedFlow(program(core, core.tasks[0], core.actions[0], ()), 1).follow(point, point, np.zeros((0, 2)))


def rehearsal_for(core: Core) -> Callable[[], object]:
    return flows if core.tasks and core.time != "step" else pointwise
