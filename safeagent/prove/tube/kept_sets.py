"""A polytope or an ellipsoid that one action keeps at every sample, written as a function for the prover to confirm."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import numpy as np

from safeagent.certificate import InvalidCertificate
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import Unsupported
from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.synthesis.formulas import Answer, try_to_prove, written_offsets, written_product, written_sum
from safeagent.prove.tube import linear, schedule
from safeagent.prove.tube.images import find_image
from safeagent.prove.tube.inequalities import kept_ellipsoids
from safeagent.prove.tube.polytopes import kept_polytope
from safeagent.prove.verdict import Proved

_DIGITS = 9

Candidates = Iterator[tuple[str, float]]  # A function whose level 1 is the set, and that set's volume.


def _applies(core: Core, most_states: int) -> bool:
    task = core.tasks[0]
    plain = task.goal is None and task.lyapunov is None and not core.noises and core.clock is None
    whole = len(Setting(core, task).changing) == len(core.states) <= most_states
    return plain and whole and bool(task.starts) and not any(x.integer for x in core.states)


def _first_proved(formulation: Formulation, effort: Effort, candidates: Candidates) -> Answer | None:
    with suppress(Unsupported, InvalidCertificate, np.linalg.LinAlgError):
        for function, volume in candidates:
            keys = {"task": {"lyapunov": function, "level": 1}}
            core = formulation.replace(**keys).core  # Were there no image, the prover would try much else in vain.
            if not any(find_image(core, core.tasks[0], Fraction(1), a) for a in range(len(core.actions))):
                continue
            if isinstance(verdict := try_to_prove(formulation, keys, effort, schedule.WORK_ON_A_KEPT_SET), Proved):
                return Answer(verdict.certificate, keys, volume)
    return None


def _polytopes(core: Core) -> Candidates:
    for polytope in filter(None, (kept_polytope(core, action) for action in core.actions)):
        offsets = written_offsets(core.names, polytope.centre.round(12))
        rows = np.where(abs(polytope.faces) > 1e-12 * abs(polytope.faces).max(0), polytope.faces, 0.0)
        yield f"max({', '.join(written_sum(row, offsets, digits=_DIGITS) for row in rows)})", polytope.volume


def _ellipsoids(core: Core) -> Candidates:
    setting, pairs = Setting(core, core.tasks[0]), np.triu_indices(len(core.states))
    for centre, P in itertools.chain.from_iterable(kept_ellipsoids(setting, a) for a in range(len(core.actions))):
        offsets = written_offsets(core.names, centre.round(9))
        terms = [written_product([offsets[i], offsets[j]]) for i, j in zip(*pairs, strict=True)]
        yield written_sum((P * (2 - np.eye(len(P))))[pairs], terms, digits=_DIGITS), linear.volume_of(P)


def find_polytope(formulation: Formulation, effort: Effort) -> Answer | None:
    """For a map. If that is affine, this is all but the largest set that the action keeps."""
    core = formulation.core
    applies = core.time == "step" and _applies(core, schedule.MOST_STATES_OF_A_POLYTOPE)
    return _first_proved(formulation, effort, _polytopes(core)) if applies else None


def find_ellipsoid(formulation: Formulation, effort: Effort) -> Answer | None:
    applies = _applies(formulation.core, schedule.MOST_STATES_OF_INEQUALITIES)
    return _first_proved(formulation, effort, _ellipsoids(formulation.core)) if applies else None
