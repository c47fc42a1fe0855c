"""The closed loops to try: each action that holds an equilibrium where the task wants one, or a law to design."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.numeric import sampling
from safeagent.prove.polynomials import monomials
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.functions import Frame, Polynomial
from safeagent.prove.synthesis.convex.loop import Law, Loop
from safeagent.prove.synthesis.formulas import written_action


def own_loops(core: Core, guess: np.ndarray) -> Iterator[Loop]:
    """Those whose linearisation is stable. On the way to a goal, terms of higher order may decide a marginal one."""
    task = core.tasks[0]
    wanted = loops.function([g.all_of(task.goal or task.safe, core.in_range)], core.symbols)
    guesses = [guess] if task.goal else [guess, sampling.corners(core.states, 1)[-1]]
    for action in core.actions:
        for near in guesses:
            with suppress(np.linalg.LinAlgError):
                centre = loops.equilibrium(core, core.closed(action, loops.onward(core)), core.states, near)[0]
                if not wanted(centre[None])[0, 0]:
                    continue
                loop = Loop(core, action, centre)
                jacobian = loop.jacobians(loop.ranges).mean(0)
                if loop.is_stable(jacobian) or (task.goal and not loop.is_unstable(jacobian)):
                    yield loop
                    break


def _regulator(loop: Loop, reach: float) -> np.ndarray | None:
    """The gains of the linear-quadratic regulator, with states and inputs weighted by their ranges (Bryson's rule)."""
    core, frame, spans = loop.core, loop.ranges, loops.spans(loop.core.inputs)
    A, rest = loop.jacobians(frame, reach).mean(0), np.zeros((1, len(loop.centre)))

    def pushed(nudge: np.ndarray) -> np.ndarray:
        return np.array(loop.changes(lambda z: z, frame, rest, nudge).mean(0)[0])

    B = np.transpose([pushed(nudge) - pushed(-nudge) for nudge in 1e-6 * np.diag(spans)]) / 2e-6
    # Limits that are as good as none would give gains that no plant could use.
    slowest = {"continuous": 1 / core.duration, "sampled": core.period, "step": 1}[core.time]
    strong = schedule.AUTHORITY * max(abs(np.linalg.eigvals(A)).max(), float(slowest))
    unit, R = np.eye(len(A)), np.diag(np.maximum(np.linalg.norm(B, axis=0) / strong, 1) ** 2)
    try:
        if core.time == "continuous":
            gain = np.linalg.solve(R, B.T @ linalg.solve_continuous_are(A, B, unit, R))
        else:
            P = linalg.solve_discrete_are(unit + A, B, unit, R)
            gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ (unit + A))
    except (np.linalg.LinAlgError, ValueError):
        return None
    modes = abs(np.linalg.eigvals(closed := A - B @ gain))
    return spans[:, None] * gain if loop.is_stable(closed) and modes.min() > 1e-5 * modes.max() else None


def loops_to_design(core: Core, guess: np.ndarray) -> Iterator[Loop]:
    """Under a regulator for the tangent or else a secant. If neither can be stabilised, under constant inputs."""
    guess = np.append(guess, sampling.corners(core.inputs, 1)[-1])
    point = loops.equilibrium(core, loops.onward(core), (*core.states, *core.inputs), guess)[0]
    centre, idle = np.split(point, [n := len(core.states)])
    still = Polynomial(Frame(centre, np.diag(loops.spans(core.states))), monomials(n, 1, 1), np.zeros((n, len(idle))))
    loop = Loop(core, Law(idle, still), centre)
    gain = next((gain for reach in schedule.REACHES if (gain := _regulator(loop, reach)) is not None), None)
    yield loop if gain is None else loop.under(Law(idle, replace(still, weights=-gain.T)))


def as_action(formulation: Formulation, law: Law, names: tuple[str, ...]) -> dict[str, Any]:
    pairs = zip(law.idle, law.feedback.weights.T, strict=True)
    return written_action(formulation, [replace(law.feedback, weights=row).written(names, idle) for idle, row in pairs])
