"""The closed loops to try: each action that holds an equilibrium where the task wants one, or a law to design."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.prove.polynomials import monomials
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial
from safeagent.prove.synthesis.convex.loop import Law, Loop


def own_loops(core: Core, guess: np.ndarray) -> Iterator[Loop]:
    """Those whose linearisation is not unstable. Terms of higher order may do the rest."""
    task = core.tasks[0]
    wanted = loops.function([g.all_of(task.goal or task.safe, core.in_range)], core.symbols)
    for action in core.actions:
        with suppress(np.linalg.LinAlgError):
            centre = loops.equilibrium(core, core.closed(action, loops.onward(core)), core.states, guess)[0]
            if wanted(centre[None])[0, 0]:
                loop = Loop(core, action, centre)
                jacobian = loop.jacobians(Frame(centre, np.diag(loops.spans(core.states)))).mean(0)
                if loop.growth_rate(jacobian) <= 1e-7 * max(abs(jacobian).max(), 1e-2):
                    yield loop


def loop_to_design(core: Core, guess: np.ndarray) -> Loop | None:
    """Under the linear-quadratic regulator or, if none stabilises the linearisation, under constant inputs."""
    n, idle = len(core.states), sampling.corners(core.inputs, 1)[-1]
    free = (*core.states, *core.inputs)
    try:
        point, slopes = loops.equilibrium(core, loops.onward(core), free, np.append(guess, idle))
    except np.linalg.LinAlgError:
        return None
    spans = loops.spans(core.states)
    own, driven = slopes[:, :n] * spans / spans[:, None], slopes[:, n:] / spans[:, None]
    pace = max(abs(np.linalg.eigvals(own)).max(), 1.0 if core.time == "step" else 1 / float(core.duration))
    # Limits that are as good as none would give gains that no plant could use.
    strong = schedule.AUTHORITY * pace / (np.linalg.norm(driven, axis=0) + 1e-300)
    linear = loops.regulator(core, guess, np.minimum(loops.spans(core.inputs), strong))
    gain = np.zeros((len(core.inputs), n)) if linear is None else linear.gain
    feedback = Polynomial(Frame(point[:n], np.diag(spans)), monomials(n, 1, 1), -(gain * spans).T)
    return Loop(core, Law(point[n:], feedback), point[:n])


def as_action(formulation: Formulation, law: Law, names: tuple[str, ...]) -> dict[str, Any]:
    """The table that adds the law to the file, clipped to the limits of the inputs."""
    texts, name = {}, "regulate"
    for u, idle, weights in zip(formulation.core.inputs, law.idle, law.feedback.weights.T, strict=True):
        text = replace(law.feedback, weights=weights).written(names, idle)
        for bound, end in zip(("max", "min"), formulation.written.ranges[u.name], strict=True):
            text = text if end is None else f"{bound}({text}, {end})"
        texts[u.name] = text
    while name in formulation.actions:
        name += "_"
    return {"actions": {name: texts}}
