"""Recovery: a state need not be certified, if a plan is known that takes it back to the certified set.

A *plan* is a list of actions of the menu, of which the first may instead be inputs that are held for one sample. It has
one value for the setpoints. It is *verified* from a box of states if the tube from all of that box, for every value of
what is uncertain, is admissible throughout, and is in the goal or, at the end of an action, in the certified set.

Theorem. Let the true state be in the box, with its parameters in their ranges and its queued inputs within their
limits. If the plan is followed, and after it the certificate, then every action is admissible. If there is a goal, it
is entered within the plan's actions and `steps_from` the bound on L over the tube's last set.

Proof. The tube encloses the true path. So that is admissible, and enters the goal or reaches the certified set, from
where the certificate's own theorem applies. That needs only that the true state is certified, whatever is measured.

What is left of a verified plan is still one for the true state. So by induction a shield that changes its plan only for
one that is verified from the present measurement always has an action. Nothing rests on how a plan was found.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from safeagent.certificate import Certificate, Descent, Ranks, TaskProof
from safeagent.certificate.plans import Plans
from safeagent.certificate.tube import LedToTable, Returning
from safeagent.check.realtime.flow import new_flow
from safeagent.check.realtime.follow import CLEARING, HELD, Assignment, Menu, Model, Result, Sheet, follow_plan
from safeagent.check.realtime.forms import new_forms
from safeagent.check.realtime.sensing import sensors_of
from safeagent.check.realtime.target import MOST_AXES, MOST_NODES, Table, Target, new_ball
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import level_set
from safeagent.check.rules.invariance_ellipsoid import Ellipsoid
from safeagent.check.rules.obligations import region, starts_of
from safeagent.check.rules.program import within_limits
from safeagent.check.steps.tape import record
from safeagent.check.tube.forms import MOST_TERMS
from safeagent.check.tube.loop import Conditions, Unsupported, closed_loop
from safeagent.compiling.pinned import Pinned
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

Array = np.ndarray

LONGEST = 100_000  # Samples in a plan.
BLOCKS = 20  # Of generators, that a tube keeps.
_SMALLER = 1 + 2.0**-10  # The ball stands for a set this much smaller than the ellipsoid, which leaves room to round.


class CertifiedSet(NamedTuple):
    """Where a proof takes over: the safe states in range that satisfy all of these."""

    condition: Expr
    value: Expr = ZERO  # L. With a table, the least that a rank counts as.
    ball: tuple[Expr, ...] = ()  # A vector whose length is at most 1.
    table: Ranks | None = None  # Every measurement of the state is in a cell that has a rank,
    highest: float = np.inf  # of at most this.
    guide: Expr | None = None  # For a search to lower. Nothing rests on it.


def _ball_within(ellipsoid: Ellipsoid) -> tuple[Expr, ...]:
    """R (x - centre), where R' R - P is definite. Where that is in the unit ball, x is in the ellipsoid."""
    if len(ellipsoid.matrix) > MOST_AXES:
        raise Unsupported(f"The certified ellipsoid has more than {MOST_AXES} axes.")
    rows = ellipsoid.root(_SMALLER)
    return tuple(g.total(zip(map(Fraction, row), ellipsoid.from_centre, strict=True)) for row in rows)


def proof_of_region(proof: TaskProof) -> Descent | Ranks | Returning | Plans:
    """The proof in whose certified set plans end."""
    proof = proof.table if isinstance(proof, LedToTable) else proof
    if not isinstance(proof, Descent | Ranks | Returning | Plans):
        raise Unsupported("This kind of proof has no set that a plan could end in.")
    return proof


def certified_set(core: Core, proof: TaskProof) -> CertifiedSet:
    """The states from which a valid proof of the first task promises the rest.

    Descent     its region. Each row of its cells holds for every certified state that could give the measurement.
    Ranks       the cells that have a rank. Their rows hold for every safe state in range within their margin.
    Returning   its ellipsoid, with what the starts say of the states that never change. From there the proof's action
                is admissible for ever, and so it is at any phase of the ellipsoid's tube.
    Plans       none, so that a plan goes all the way to the goal. The proof's own plans serve its starts.
    """
    task = core.tasks[0]
    if type(proof) is Plans:
        return CertifiedSet(FALSE, guide=proof.guide[0])
    if type(proof) is Returning:
        setting = Setting(core, task, proof.centre)
        return CertifiedSet(g.all_of(*setting.facts), ball=_ball_within(Ellipsoid(setting, proof.matrix)))
    if type(proof) is Ranks:
        return CertifiedSet(core.in_range, g.const(int(core.promise.ends_at_goal)), table=proof)
    if type(proof) is not Descent:
        raise Unsupported("This kind of proof has no set that a plan could end in.")
    needed = g.all_of(task.defined if task.lyapunov else TRUE, task.where)
    if task.goal is None and (ellipsoid := level_set(core, task, proof.level)) is not None:
        return CertifiedSet(needed, ball=_ball_within(ellipsoid))
    value = task.lyapunov if task.goal is not None and task.lyapunov is not None else ZERO
    return CertifiedSet(g.all_of(needed, region(core, task, proof.level)), value)


def kept_set(core: Core, proofs: Sequence[TaskProof]) -> CertifiedSet:
    """The same for the second task, under a promise that goes on in the goal. In a table, that is the rank 0."""
    task, proof = core.tasks[1], proof_of_region(proofs[-1])
    if type(proof) is Ranks:
        return CertifiedSet(core.in_range, table=proof, highest=np.inf if core.promise.returns_to_goal else 0.0)
    if type(proof) is not Descent:
        raise Unsupported("This kind of proof keeps only its own tubes in the goal.")
    return CertifiedSet(g.all_of(task.defined if task.lyapunov else TRUE, region(core, task, proof.level)))


def lasting_action(certificate: Certificate) -> int | None:
    """An action that is proved admissible for ever from the starts, or until a table takes over, whatever is measured.

    The shield takes it where it cannot look up a cell: under a proof by tubes, and if a state is not measured.
    """
    core, proof = certificate.formulation.core, certificate.tasks[0]
    hidden = any(x.hidden for x in core.states)
    if isinstance(proof, LedToTable):
        return None if hidden else proof.action  # No table can take over from it by a state that is not measured.
    if isinstance(proof, Returning):
        return proof.action
    if core.promise.has_goal or not hidden:
        return None
    if len(core.actions) == 1:  # Each certified state has an action that keeps.
        return 0
    ruled = proof.ruled if isinstance(proof, Descent) else ()
    return next((a for a in ruled if core.actions[a].when is g.TRUE), None)


def may_hold_inputs(core: Core) -> bool:
    """Whether a plan may begin with any inputs within their limits. The tube takes integer states to stay whole."""
    counts = [k for k, x in enumerate(core.states) if x.integer]
    stay_whole = all(core.dynamics[k].integer if core.time == "step" else core.dynamics[k] is ZERO for k in counts)
    return stay_whole and all(core.reset[k].integer for k in counts) and not any(u.integer for u in core.inputs)


def minds_rounding(core: Core) -> bool:
    """Whether float32 may round a state across a jump of a law, which a plan verified for doubles does not cover."""
    read = g.order(part for action in core.actions for part in (*action.law, action.when))
    seams = {x.symbol for x in core.states if x.periodic}
    return any(g.is_atom(node) or node.op == "floor" or node in seams for node in read)


def gap_of(predicate: Expr) -> Expr:
    """About zero on the edge of the predicate, and below zero where it holds. Nothing rests on it."""
    if g.is_atom(predicate):
        return predicate.args[0]
    parts = [gap_of(part) for part in predicate.args] or [g.const(-1 if predicate is TRUE else 1)]
    return reduce(lambda a, b: g.extreme("max" if predicate.op == "and" else "min", a, b), parts)


def _table(core: Core, target: CertifiedSet) -> Table:
    if (proof := target.table) is None:
        whole, real = np.zeros(0, np.int64), np.zeros(0)
        return Table(whole, real, whole, real, real, np.zeros((0, 2)), whole)
    cells, tree = proof.cells, proof.cells.tree
    seams = [np.nextafter(x.box, x.box[::-1]) if x.periodic else (-np.inf, np.inf) for x in core.states]
    highest = tree.highest(np.where((cells.rank < 0) | (cells.rank > target.highest), np.inf, cells.rank))
    return Table(
        np.array(tree.axes, np.int64), np.array(tree.thresholds, float), np.array(tree.ranks, np.int64), highest,
        np.array(cells.slack, float), np.array(seams, float), np.zeros(MOST_NODES + 2, np.int64),
    )  # fmt: skip


def _split(core: Core, predicate: Expr) -> tuple[Expr, Expr]:
    """Its part that reads a state, and its part that reads only parameters, less what the theorem assumes."""
    chosen = {name for setpoint in core.setpoints for name in setpoint.states}
    assumed = [x for x in core.states if x.delayed or (x.parameter and x.name not in chosen)]
    known = {atom: TRUE for x in assumed for atom in g.atoms(x.contains())}
    parts, own = g.conjuncts(g.substitute([predicate], known)[0]), {x.symbol for x in core.states if not x.parameter}
    fixed = [part for part in parts if part is not FALSE and own.isdisjoint(g.variables(part))]
    return g.all_of(*(part for part in parts if part not in fixed)), g.all_of(*fixed)


def _plant(core: Core) -> Core:
    """The model with its parameters as loose variables, whose bounds are set from outside."""
    own = sum(not x.parameter for x in core.states)
    return replace(
        core, states=core.states[:own], dynamics=core.dynamics[:own], reset=core.reset[:own],
        disturbances=(*core.states[own:], *core.disturbances),
    )  # fmt: skip


def _jumps(core: Core) -> bool:
    """Whether the state at the end of a sample may be other than the last of a flow."""
    return core.time == "step" or core.reset != core.symbols or any(x.saturate or x.periodic for x in core.states)


def _new_sheet(core: Core, most: int, gaps: int) -> Sheet:
    return Sheet(
        box=np.zeros((len(core.states), 2)),
        rounding=np.zeros(1),
        inputs=np.zeros(len(core.inputs)),
        actions=np.zeros(most // core.samples + 1, np.int64),
        first=np.zeros((core.samples, sum(not x.parameter for x in core.states), 2)),
        cuts=np.zeros((gaps, 1 + len(core.inputs))),
    )


def model_of(core: Core, task: Task, target: CertifiedSet, most: int, substeps: int) -> Model:
    """What `follow_plan` needs for plans of at most `most` samples. Raises Unsupported if no tube can follow them."""
    if core.time == "continuous" or core.clock is not None or core.within is not None or core.promise.decays:
        raise Unsupported("A plan needs samples, and a promise that reads no clock and asks for no decay.")
    plant = _plant(core)
    (safe, in_range, inside), fixed = zip(
        *(_split(core, part) for part in (task.safe, core.in_range, target.condition)), strict=True
    )
    # Where the promise goes on in the goal, a plan stays out of it, and leaves the entering to the certificate.
    goal = task.goal or FALSE
    ends, avoids = (goal, TRUE) if core.promise.ends_at_goal else (FALSE, g.negate(goal))
    besides = g.all_of(g.any_of(ends, in_range), avoids)
    admissible = g.all_of(safe, besides)
    conditions = Conditions(TRUE, core.seen([safe])[0], admissible if _jumps(core) else besides, ends)
    loop = closed_loop(plant, core.actions[0], conditions, wrap_all=True)

    stages, variables = loop.stages, (*loop.given, *core.inputs, *loop.loose)
    limits = [u.contains(u.symbol) for u in core.inputs]
    starts = [g.all_of(start.condition, *(x.contains() for x in start.ranges)) for start in starts_of(core, task)]
    roots = (
        [admissible, ends, g.all_of(*fixed)],
        [g.any_of(*starts)],
        [gap_of(part) for part in g.conjuncts(g.all_of(admissible, *limits))],
        [target.value, inside, *target.ball, *(core.symbols if target.table else ())],
        *([*own.law, own.defined, g.all_of(own.when, within_limits(core, own))] for own in core.actions),
    )
    codes = (stages.field.code, stages.between, stages.jump.code, stages.after)
    tapes = [*(code.tape for code in codes), *(record(own, [v.symbol for v in variables]) for own in roots)]
    forms, parts = new_forms(tapes, loop.coordinates, BLOCKS)
    field, between, jump, after, entry, start, gaps, ending, *laws = parts
    columns, longest = forms.set.generators.shape[1], int((forms.nodes["last"] - forms.nodes["first"]).max())
    if max(longest + 2, columns + 2 * MOST_AXES) > MOST_TERMS:
        raise Unsupported("The model is too large for a tube.")

    inputs = np.arange(len(loop.given), loop.coordinates)
    widths = np.array([u.box[1] - u.box[0] for u in core.inputs])
    return Model(
        forms=forms,
        menu=Menu(np.array([law[:2] for law in laws]), np.array([law.roots for law in laws]), inputs),
        flow=new_flow(field, stages.field.moving, loop.coordinates, float(core.period / substeps)),
        between=between,
        jump=Assignment(jump, stages.jump.targets),
        after=after,
        entry=entry,
        start=start,
        gaps=gaps,
        target=Target(ending, new_ball(len(target.ball), columns), _table(core, target)),
        ranges=np.array([v.box for v in variables], float),
        scales=np.where((widths > 0) & (widths < np.inf), widths, 1.0),
        sensors=sensors_of(core, Fraction(0)),
        own=len(plant.states),
        substeps=substeps if loop.flows else 0,
        samples=core.samples,
        clear=np.zeros((2, loop.coordinates), CLEARING),
        sheet=_new_sheet(core, most, len(gaps.roots)),
    )


class Verifier:
    """Verifies plans of at most `most` samples. It has its own room to work in, so each thread needs one."""

    def __init__(self, core: Core, target: CertifiedSet, most: int, substeps: int, task: int = 0) -> None:
        self.core, self.most, self._may_hold = core, most, may_hold_inputs(core)
        self._model = Pinned(model_of(core, core.tasks[task], target, most, substeps))
        self.sheet: Sheet = self._model.fields.sheet
        self._lowest = np.array([-np.inf if u.low is None else exact.bounds(u.low)[1] for u in core.inputs])
        self._highest = np.array([np.inf if u.high is None else exact.bounds(u.high)[0] for u in core.inputs])

    def verify(
        self, box: Array, actions: Sequence[int] | Array = (), inputs: Array | None = None,
        rounding: float = 0.0, whole: bool = False,
    ) -> Result:  # fmt: skip
        """Follow `inputs`, if they are given, and then `actions`, as far as is needed and `most` allows.

        `box` is (states, 2), with the parameters and setpoints. Laws read states with this relative `rounding`. To be
        verified `whole`, the plan must reach the goal, or be in the certified set at its end. Call it under `ieee`.
        """
        sheet, held = self.sheet, inputs is not None
        planned = actions[: (self.most - held) // self.core.samples]
        if not all(0 <= action < len(self.core.actions) for action in planned):
            raise ValueError("an action of the plan is not in the menu")
        sheet.box[:], sheet.actions[held : held + len(planned)] = box, planned
        sheet.rounding[0] = rounding
        if inputs is not None:
            if not self._may_hold:
                raise ValueError("the inputs drive a whole number, and only actions of the menu may do that")
            if not ((self._lowest <= inputs) & (inputs <= self._highest)).all():
                raise ValueError("the inputs of the plan are not within their limits")
            sheet.actions[0], sheet.inputs[:] = HELD, inputs
        result: Result = follow_plan(self._model, held + len(planned), -np.inf if whole else np.inf, 0.0)
        return result
