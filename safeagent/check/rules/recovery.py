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

import numba
import numpy as np

from safeagent.certificate import Descent, Ranks, TaskProof
from safeagent.certificate.tube import Returning
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.invariance import Ellipsoid, level_set
from safeagent.check.rules.obligations import region
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.recovery_sets import MOST_AXES, MOST_NODES, Table, Target, new_ball
from safeagent.check.rules.recovery_tube import HELD, Ending, Model, Sheet, follow_plan
from safeagent.check.tube.evaluate import Operands, formulas
from safeagent.check.tube.forms import BLUR, MOST_TERMS, new_forms
from safeagent.check.tube.loop import Conditions, Unsupported, closed_loop
from safeagent.check.tube.quadratic import congruent, is_definite
from safeagent.check.tube.sample import SPAN
from safeagent.check.tube.tube import Tube
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

Array = np.ndarray

_SMALLER = 1 + 2.0**-10  # The ball stands for a set this much smaller than the ellipsoid, which leaves room to round.
_OVERHEAD = 200  # A node costs about as much as so many generators do.
_PROBE = 2.0**-24  # A held input is verified with this share of its range around it, which gives the sensitivities.


class CertifiedSet(NamedTuple):
    """Where a proof takes over: the safe states in range that satisfy all of these."""

    condition: Expr
    value: Expr = ZERO  # L. With a table, the least that a rank counts as.
    ball: tuple[Expr, ...] = ()  # A vector whose length is at most 1.
    table: Ranks | None = None  # Every measurement of the state is in a cell that has a rank.


class Result(NamedTuple):
    ending: Ending
    actions: int  # How many the plan needs.
    value: float  # At least L at its end. -inf in the goal, and inf unless the plan is verified.
    samples: int  # The work done.
    near_goal: bool  # The start may be in the goal.

    @property
    def verified(self) -> bool:
        return self.ending <= Ending.ARRIVED


def _ball_within(ellipsoid: Ellipsoid) -> tuple[Expr, ...]:
    """R (x - centre), where R' R - P is definite. Where that is in the unit ball, x is in the ellipsoid."""
    setting, matrix = ellipsoid.setting, ellipsoid.matrix
    root = _SMALLER * np.linalg.cholesky(matrix).T
    form, error = congruent(np.eye(len(matrix)), root)
    if len(matrix) > MOST_AXES or not is_definite(form - matrix, 2 * error + BLUR * abs(matrix)):
        raise Unsupported(f"The certified ellipsoid is too flat for doubles, or has more than {MOST_AXES} axes.")
    offsets = [setting.symbols[row] - at for row, at in zip(setting.changing, setting.centre, strict=True)]
    return tuple(g.total(zip(map(Fraction, row), offsets, strict=True)) for row in root)


def certified_set(core: Core, proof: TaskProof) -> CertifiedSet:
    """The states from which a valid proof of the first task promises the rest.

    Descent     its region. Each row of its cells holds for every certified state that could give the measurement.
    Ranks       the cells that have a rank. Their rows hold for every safe state in range within their margin.
    Returning   its ellipsoid, with what the starts say of the states that never change. From there the proof's action
                is admissible for ever, and so it is at any phase of the ellipsoid's tube.
    """
    task = core.tasks[0]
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


def gap_of(predicate: Expr) -> Expr:
    """About zero on the edge of the predicate, and below zero where it holds. Nothing rests on it."""
    if g.is_atom(predicate):
        return predicate.args[0]
    parts = [gap_of(part) for part in predicate.args] or [g.const(-1 if predicate is TRUE else 1)]
    return reduce(lambda a, b: g.extreme("max" if predicate.op == "and" else "min", a, b), parts)


def _table(core: Core, proof: Ranks | None) -> Table:
    if proof is None:
        whole, real = np.zeros(0, np.int64), np.zeros(0)
        return Table(whole, real, whole, real, real, np.zeros((0, 2)), whole)
    cells, tree = proof.cells, proof.cells.tree
    seams = [np.nextafter(x.box, x.box[::-1]) if x.periodic else (-np.inf, np.inf) for x in core.states]
    highest = tree.highest(np.where(cells.rank < 0, np.inf, cells.rank))
    return Table(
        np.array(tree.axes, np.int64), np.array(tree.thresholds, float), np.array(tree.ranks, np.int64), highest,
        np.array(cells.slack, float), np.array(seams, float), np.zeros(MOST_NODES + 2, np.int64),
    )  # fmt: skip


def _any_action(core: Core, choice: Expr) -> Action:
    """The action of the menu that `choice` numbers. If that is HELD, the inputs stay as they are."""
    law, lawful, defined = [u.symbol for u in core.inputs], [], []
    for number, action in enumerate(core.actions):
        chosen = g.equal(choice, g.const(number))
        law = [g.ite(chosen, own, other) for own, other in zip(action.law, law, strict=True)]
        lawful.append(g.implies(chosen, g.all_of(action.when, within_limits(core, action))))
        defined.append(g.implies(chosen, action.defined))
    return Action("planned", tuple(law), g.all_of(*lawful), g.all_of(*defined))


class Verifier:
    """Verifies plans of at most `most` samples. It has its own room to work in, so each thread needs one.

    Raises Unsupported for a model that no tube can follow.
    """

    def __init__(self, core: Core, target: CertifiedSet, most: int, substeps: int, generators: int) -> None:
        if core.time == "continuous" or core.clock is not None or core.within is not None or core.promise.decays:
            raise Unsupported("A plan needs samples, and a promise that reads no clock and asks for no decay.")
        self.core, self.most = core, most
        self._own = own = sum(not x.parameter for x in core.states)
        chosen = {name for setpoint in core.setpoints for name in setpoint.states}
        self._assumed = [x for x in core.states if x.delayed or (x.parameter and x.name not in chosen)]

        # The parameters and the choice of action are loose variables of the tube, whose bounds are set from outside.
        choice = Variable("the action", g.const(HELD), g.const(len(core.actions)), integer=True)
        parameters = core.states[own:]
        plant = replace(
            core, states=core.states[:own], dynamics=core.dynamics[:own], reset=core.reset[:own],
            disturbances=(*parameters, *core.disturbances), noises=(*core.noises, choice),
        )  # fmt: skip
        action, task = _any_action(core, choice.symbol), core.tasks[0]
        safe, fixed_safe = self._split(task.safe)
        in_range, fixed_range = self._split(core.in_range)
        inside, fixed_inside = self._split(target.condition)
        # Where the promise goes on in the goal, a plan stays out of it, and leaves the entering to the certificate.
        goal = task.goal or FALSE
        ends, avoids = (goal, TRUE) if core.promise.ends_at_goal else (FALSE, g.negate(goal))
        after = g.all_of(safe, g.any_of(ends, in_range), avoids)
        loop = closed_loop(plant, action, Conditions(action.when, core.seen([safe])[0], after, ends), wrap_all=True)

        inputs = [v.symbol for v in (*loop.given, *core.inputs, *loop.loose)]
        limits = [u.contains(law) for u, law in zip(core.inputs, action.law, strict=True)]
        gaps = formulas([gap_of(part) for part in g.conjuncts(g.all_of(after, *limits))], [], inputs)
        code = formulas([target.value, *target.ball, *(core.symbols if target.table else ())], [inside], inputs)
        fixed = formulas([], [g.all_of(fixed_safe, fixed_range, fixed_inside)], inputs)

        work, tapes = Tube(loop, generators).work, [own.tape for own in (gaps, code, fixed)]
        columns, rows = work.nodes.terms.shape[1], max(len(work.nodes.about), *(len(tape.nodes) for tape in tapes))
        longest = max(len(work.operands.rows), *(int((t.nodes["last"] - t.nodes["first"]).max()) for t in tapes))
        if max(longest + 2, columns + len(target.ball) + 1) > MOST_TERMS:
            raise Unsupported("The model is too large for a tube.")
        self._work = work._replace(
            nodes=new_forms(rows, columns, work.now.symbols),
            operands=Operands(np.zeros(longest, np.int64), np.zeros(longest)),
        )
        self._model = Model(
            loop.stages, Target(code, new_ball(len(target.ball), columns), _table(core, target.table)), fixed, gaps,
            float(core.period / substeps), substeps if loop.flows else 0, generators, core.samples,
        )  # fmt: skip
        stages = loop.stages
        flowing = self._model.substeps * (len(stages.field.code.tape.nodes) + len(stages.between.tape.nodes))
        nodes = flowing + sum(len(own.tape.nodes) for own in (stages.law.code, stages.jump.code, stages.after))
        self.work = nodes * (_OVERHEAD + generators)  # Of a sample, roughly, in multiplications.
        widths = np.array([u.box[1] - u.box[0] for u in core.inputs])
        self.scales = np.where((widths > 0) & (widths < np.inf), widths, 1.0)  # By input.
        self._limits = (
            np.array([-np.inf if u.low is None else exact.bounds(u.low)[1] for u in core.inputs]),
            np.array([np.inf if u.high is None else exact.bounds(u.high)[0] for u in core.inputs]),
        )
        self._sheet = Sheet(
            start=np.array([v.box for v in loop.given], float),
            inputs=np.column_stack([np.zeros(len(widths)), _PROBE * self.scales]),
            actions=np.zeros(most + 1, np.int64),
            first=np.zeros((core.samples, own, 2)),
            cuts=np.zeros((len(gaps.tape.roots), 1 + len(widths))),
            spans=np.zeros((1, loop.coordinates), SPAN),
        )
        # Compiled now, for exactly these types. Working them out at each call would cost more than a short tube.
        examples = (self._model, self._work, self._sheet, 0, 0.0, 0.0)
        self._follow = follow_plan.compile(tuple(map(numba.typeof, examples)))

    def _split(self, predicate: Expr) -> tuple[Expr, Expr]:
        """Its part that reads a state, and its part that reads only parameters, less what the theorem assumes."""
        known = {atom: TRUE for x in self._assumed for atom in g.atoms(x.contains())}
        parts, own = g.conjuncts(g.substitute([predicate], known)[0]), set(self.core.symbols[: self._own])
        fixed = [part for part in parts if own.isdisjoint(g.variables(part))]
        return g.all_of(*(part for part in parts if part not in fixed)), g.all_of(*fixed)

    def verify(
        self, box: Array, actions: Sequence[int] | Array = (), inputs: Array | None = None,
        ceiling: float = np.inf, fall: float = 0.0,
    ) -> Result:  # fmt: skip
        """Follow `inputs`, if they are given, and then `actions`, as far as is needed and `most` allows.

        `box` is (states, 2), with the parameters and setpoints. Call this under `ieee`. For `ceiling` and `fall`, see
        `follow_plan`.
        """
        sheet, own, held = self._sheet, self._own, inputs is not None
        sheet.start[:own], self._work.loose[: len(box) - own] = box[:own], box[own:]
        count = min(len(actions), (self.most - held) // self.core.samples)
        planned = sheet.actions[held : held + count]
        planned[:] = actions[:count]
        if count and planned.view(np.uint64).max() >= len(self.core.actions):
            raise ValueError("an action of the plan is not in the menu")
        if inputs is not None:
            if not ((self._limits[0] <= inputs) & (inputs <= self._limits[1])).all():
                raise ValueError("the inputs of the plan are not within their limits")
            sheet.actions[0], sheet.inputs[:, 0] = HELD, inputs
        ending, *rest = self._follow(self._model, self._work, sheet, held + count, ceiling, fall)
        return Result(Ending(ending), *rest)

    @property
    def first(self) -> Array:
        """(samples, states, 2): boxes that hold every path after each sample of the last plan's first action."""
        return self._sheet.first.copy()

    @property
    def cuts(self) -> tuple[Array, Array]:
        """For the last held inputs: by how much conditions were exceeded, and their slopes in units of `scales`."""
        cuts = self._sheet.cuts
        exceeded = cuts[(cuts[:, 0] >= 0) & np.isfinite(cuts).all(axis=1)]
        return exceeded[:, 0], exceeded[:, 1:] / _PROBE
