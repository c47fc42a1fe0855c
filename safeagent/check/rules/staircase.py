"""A tube under a law that chatters across a nearly flat switch, as a relay or the argmax of a network does.

A plain tube merges both branches of the law at each sample, and loses what draws the state back to the switch. Here the
law is first shown to lie on a staircase along one linear function s of the state. The tube then follows

    u = slope s + offset,

where the offset may be anything that the steps allow. It never evaluates the law.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from safeagent.certificate.tube import Staircase
from safeagent.check.jobs import require
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.program import within_limits
from safeagent.check.tube.loop import Loop, closed_loop
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable
from safeagent.model.graph import Expr

MOST_STEPS, MOST_FACES = 64, 1000


def _require_well_formed(core: Core, action: int, stairs: Staircase) -> None:
    states, inputs, steps, faces = len(core.states), len(core.inputs), len(stairs.least), len(stairs.faces)
    require(0 <= action < len(core.actions), "a staircase is for one action of the menu")
    require(core.time != "continuous" and inputs, "a staircase is for inputs that are held")
    require(0 < steps <= MOST_STEPS and 0 < faces <= MOST_FACES, "a staircase has too many steps or faces, or none")
    shapes = [
        (stairs.faces, (faces, states)), (stairs.bounds, (faces, 2)), (stairs.edges, (steps - 1,)),
        (stairs.least, (steps, inputs)), (stairs.most, (steps, inputs)),
        (stairs.slope, (inputs,)), (stairs.gain, (states, inputs)), (np.array(stairs.growth), ()),
    ]  # fmt: skip
    require(all(part.shape == shape and np.isfinite(part).all() for part, shape in shapes), "a staircase is malformed")
    require((np.diff(stairs.edges) > 0).all() and (stairs.least <= stairs.most).all(), "its steps are out of order")
    require(stairs.faces[0].any(), "a staircase has no direction")


def _linear(weights: np.ndarray, symbols: list[Expr] | tuple[Expr, ...]) -> Expr:
    return g.total((Fraction(weight), x) for weight, x in zip(weights.tolist(), symbols, strict=True))


def _between(name: str, low: float, high: float) -> Variable:
    return Variable(name, g.const(Fraction(low)), g.const(Fraction(high)))


def staircase_lemmas(core: Core, number: int, stairs: Staircase) -> dict[str, Obligation]:
    """In the region, and while s is on a step, the action is offered, its law is admissible, and it is on that step.

    s takes the place of one state as a variable, so that boxes lie along the switch.
    """
    _require_well_formed(core, number, stairs)
    action = core.actions[number]
    normal, (least, most), found = stairs.faces[0], stairs.bounds[0].tolist(), {}
    s, pivot = g.var("along the staircase"), stairs.pivot
    require(0 <= pivot < len(normal) and normal[pivot] != 0, "s does not read the state that it replaces")
    x, others = core.symbols[pivot], [Variable(v.name, None, None, v.integer) for v in core.states]
    solved = {x: x + (s - _linear(normal, core.symbols)) / Fraction(normal[pivot])}
    del others[pivot]
    region = [
        _between("face", *bounds).contains(_linear(face, core.symbols))
        for face, bounds in zip(stairs.faces[1:], stairs.bounds[1:].tolist(), strict=True)
    ]
    edges = [least, *np.clip(stairs.edges, least, most).tolist(), most]
    for step, (low, high) in enumerate(zip(stairs.least.tolist(), stairs.most.tolist(), strict=True)):
        on_step = [_between("u", a, b).contains(law) for a, b, law in zip(low, high, action.law, strict=True)]
        show, *given = g.substitute([g.all_of(action.when, within_limits(core, action), *on_step), *region], solved)
        along = _between(s.data[0], edges[step], edges[step + 1])
        found[f"step {step + 1}"] = obligation((along, *others, *core.disturbances), given, show)
    return found


def _loop(setting: Setting, action: Action, stairs: Staircase) -> Loop:
    """Each input is there twice: as a loose value, and as its line plus a loose offset. On a true run both are equal.

    So `gain` times their difference may be added to the dynamics, which leaves only their bend to the loose value.
    """
    core, s = setting.core, _linear(stairs.faces[0], setting.core.symbols)
    applied, offsets, lines = (
        [Variable(f"{u.name} {role}", None, None) for u in core.inputs] for role in ("applied", "offset", "on its line")
    )
    differences = [line.symbol - u.symbol for line, u in zip(lines, core.inputs, strict=True)]
    dynamics = tuple(f + _linear(row, differences) for f, row in zip(core.dynamics, stairs.gain, strict=True))
    laws = [Fraction(slope) * s + offset.symbol for slope, offset in zip(stairs.slope.tolist(), offsets, strict=True)]
    doubled = replace(core, inputs=(*core.inputs, *lines), dynamics=dynamics, noises=(*core.noises, *applied, *offsets))
    stand_in = Action(action.name, (*(u.symbol for u in applied), *laws))
    return closed_loop(doubled, stand_in, setting.conditions(action)._replace(law=g.TRUE), wrap_all=True)


def _beside(states: Zonotope, bounds: np.ndarray) -> Zonotope:
    """With more coordinates, each anywhere within its row of `bounds`."""
    box = Zonotope.box(*bounds.T)
    (rows, columns), (more_rows, more_columns) = states.generators.shape, box.generators.shape
    generators = np.zeros((rows + more_rows, columns + more_columns))
    generators[:rows, :columns], generators[rows:, columns:] = states.generators, box.generators
    centre, slack, low, high = (np.append(states[part], box[part]) for part in (0, 2, 3, 4))
    return Zonotope(centre, generators, slack, low, high, states.round)


class StaircaseTube(Tube):
    """It encloses every path for as long as it is in the staircase's region, if `staircase_lemmas` hold.

    It has the fault LOST once it may not be. Under a map it also carries bounds on s, which it finds for each step by
    itself: a jump that takes s back across the switch shows in those, and not in the set.
    """

    def __init__(self, setting: Setting, action: int, stairs: Staircase, generators: int) -> None:
        core = setting.core
        _require_well_formed(core, action, stairs)
        super().__init__(_loop(setting, core.actions[action], stairs), generators)
        self.stairs, self._inputs, self._is_map = stairs, len(core.inputs), core.time == "step"
        self._faces = Function([_linear(face, core.symbols) for face in stairs.faces], [], setting.symbols)
        s, after = _linear(stairs.faces[0], core.symbols), core.at(core.at(core.dynamics, core.reset), core.settle)
        rows, variables = [], []
        for step in range(len(stairs.least)):
            along, inputs = g.var(f"s on step {step}"), [g.var(f"{u.name} on step {step}") for u in core.inputs]
            # `along` is s itself, so this is s after the step, for any `growth`.
            moved = _linear(stairs.faces[0], after) + Fraction(stairs.growth) * (along - s) if self._is_map else g.ZERO
            rows += g.substitute([moved], {u.symbol: value for u, value in zip(core.inputs, inputs, strict=True)})
            rows += [u - Fraction(slope) * along for u, slope in zip(inputs, stairs.slope.tolist(), strict=True)]
            variables += [along, *inputs]
        loose = [w.symbol for w in self.loop.loose[: -2 * self._inputs]]
        self._steps = Function(rows, [], [*setting.symbols, *loose, *variables])

    def begin(self, start: Zonotope, samples: int = 0) -> Outcome:
        self._along = (-np.inf, np.inf)
        self.seen = np.tile([np.inf, -np.inf], (len(self.stairs.faces), 1))  # The bounds that the faces have had.
        return super().begin(start, samples)

    def advance(self, samples: int, substeps: int, loose: np.ndarray | None = None) -> Outcome:
        own = (self.ranges if loose is None else loose)[: len(self.ranges) - 2 * self._inputs]
        for done in range(max(1, samples)):
            if (inputs := self._bounds_on_inputs(own)) is None:
                return Outcome(done, Fault.LOST.value, False, False, True)
            outcome = super().advance(min(1, samples), substeps, np.vstack([own, inputs]))
            if outcome.fault != Fault.NONE or outcome.arrived:
                break
        return outcome._replace(samples=done + outcome.samples)

    def _bounds_on_inputs(self, loose: np.ndarray) -> np.ndarray | None:
        """Those of the inputs and then of their offsets, for the next sample. None if the set may be outside."""
        stairs, now = self.stairs, self.now
        faces = self._faces.on(now)
        low, high = faces.low.copy(), faces.high.copy()
        low[0], high[0] = max(low[0], self._along[0]), min(high[0], self._along[1])
        self.seen = np.column_stack([np.minimum(self.seen[:, 0], low), np.maximum(self.seen[:, 1], high)])
        if not ((stairs.bounds[:, 0] <= low) & (low <= high) & (high <= stairs.bounds[:, 1])).all():
            return None
        met = (np.append(-np.inf, stairs.edges) <= high[0]) & (low[0] <= np.append(stairs.edges, np.inf))
        edges = np.concatenate([low[:1], np.clip(stairs.edges, low[0], high[0]), high[:1]])
        steps = [np.column_stack(ends).ravel() for ends in ((edges[:-1], stairs.least), (edges[1:], stairs.most))]
        found = self._steps.on(_beside(now, np.vstack([loose, np.column_stack(steps)])))
        least, most = found.low.reshape(len(met), -1)[met].min(0), found.high.reshape(len(met), -1)[met].max(0)
        if self._is_map:
            self._along = (least[0], most[0])
        return np.column_stack([[*stairs.least[met].min(0), *least[1:]], [*stairs.most[met].max(0), *most[1:]]])
