"""What the kernels of one shield share, and how it is built."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Certificate, Descent, Ranks
from safeagent.certificate.plans import Plans
from safeagent.check.rules.measurement import Sensing
from safeagent.check.rules.recovery import (
    certified_set,
    kept_set,
    lasting_action,
    may_hold_inputs,
    model_of,
    proof_of_region,
)
from safeagent.check.tube.loop import Unsupported
from safeagent.model.errors import ModelError
from safeagent.shield.compiled import CompiledRule
from safeagent.shield.continuous import limits
from safeagent.shield.freedom import Freedom, progress_of
from safeagent.shield.recovery.clock import new_clock
from safeagent.shield.recovery.planner import Planner, new_planner
from safeagent.shield.recovery.search import NO_ACTION, new_search
from safeagent.shield.recovery.setpoints import Setpoints, new_setpoints
from safeagent.shield.recovery.state import Link, Places, places_of
from safeagent.shield.recovery.stored import Stored, new_stored

Array = np.ndarray


class Recovery(NamedTuple):
    """An array that starts as zeros is room to work in. The others never change."""

    planner: Planner
    keeper: Planner  # For held inputs in the goal, under a promise that goes on there.
    setpoints: Setpoints
    stored: Stored
    sensors: Array
    first_estimate: Array
    certificate: Array  # The tables of its plain shield, or empty if it has no cells to look up.
    laws: Array  # Those of one that allows everything, and works out the inputs of a law.
    scratch: Array  # A memory for either.
    origin: Array  # The row that plans set out from.
    places: Places
    fallback: int  # NO_ACTION for none, as for the next.
    lasting: int
    persists: bool  # Go on after a violation.
    ends_at_goal: bool
    measures_all: bool  # No state is hidden.


class Settings(NamedTuple):
    certificate: Certificate
    most: int
    freedom: Freedom
    fallback: int | None
    persists: bool
    tolerance: Fraction
    plain: CompiledRule | None
    laws: CompiledRule

    @property
    def takes_inputs(self) -> bool:
        return may_hold_inputs(self.certificate.formulation.core)


def _planners(settings: Settings, link: Link) -> tuple[Planner, Planner]:
    core, proofs, most = settings.certificate.formulation.core, settings.certificate.tasks, settings.most
    proof, bounds = proof_of_region(proofs[0]), np.array(limits(core.inputs), order="C")
    target = certified_set(core, proof)
    progress = progress_of(core, proof) if isinstance(proof, Descent | Ranks | Plans) else None
    model = model_of(core, core.tasks[0], target, most, proof.substeps)
    search = new_search(core, target, most, proof.substeps, link)
    planner = new_planner(model, new_clock(settings.freedom, progress, core.samples), search, most, bounds)
    if len(core.tasks) == 1:
        return planner, planner
    model = model_of(core, core.tasks[1], kept_set(core, proofs), 1, proof_of_region(proofs[-1]).substeps)
    return planner, new_planner(model, new_clock(Freedom(), None, core.samples), search, 1, bounds)


def new_recovery(settings: Settings, link: Link, tables_of: Callable[[CompiledRule], Array]) -> Recovery:
    core, plain = settings.certificate.formulation.core, settings.plain
    try:
        planner, keeper = _planners(settings, link)
    except Unsupported as error:
        raise ModelError(f"there is no recovery for {core.name!r}. {error}") from None
    layout, lasting = (plain or settings.laws).rule.layout, lasting_action(settings.certificate)
    sensing = Sensing(core, settings.tolerance)
    return Recovery(
        planner=planner,
        keeper=keeper,
        setpoints=new_setpoints(core, link),
        stored=new_stored(settings.certificate.tasks[0]),
        sensors=sensing.sensors,
        first_estimate=sensing.first_estimate,
        certificate=np.zeros(0, np.int64) if plain is None else tables_of(plain),
        laws=tables_of(settings.laws),
        scratch=np.zeros(max(layout.size, settings.laws.rule.layout.size)),
        origin=np.zeros(len(core.states)),
        places=places_of(core, layout, settings.most),
        fallback=NO_ACTION if settings.fallback is None else settings.fallback,
        lasting=NO_ACTION if lasting is None else lasting,
        persists=settings.persists,
        ends_at_goal=bool(core.promise.ends_at_goal),
        measures_all=not any(x.hidden for x in core.states),
    )
