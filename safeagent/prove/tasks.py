"""Prove one task: its level and side conditions first, then its actions, by rules or by cells."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate import Descent, DropCells, Proof, Tree
from safeagent.certificate.descent import single_above
from safeagent.check.refutation import needs_action, satisfies
from safeagent.check.rules import obligations as o
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import can_integrate
from safeagent.check.steps.parts import generalised
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Task, Variable
from safeagent.model.errors import ModelError
from safeagent.numeric import sampling
from safeagent.prove import diagnosis, schedule, survey
from safeagent.prove.cells import CellSearch, TooCoarse
from safeagent.prove.effort import Effort
from safeagent.prove.extremes import decimal_above, upper_bound
from safeagent.prove.networks import has_a_layer
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.parts import Splitter
from safeagent.prove.pointwise import Attempt, Counterexample, exact_point
from safeagent.prove.rows import DescentImage, Rows, Setting, dimension
from safeagent.prove.rules import Rules
from safeagent.prove.verdict import Boxes

_SIDE_FAULTS = {
    "defined": "The Lyapunov function is undefined at this safe state. Leave such states out of `safe`.",
    "distance": "The distance is greater than L at this certified state.",
    "sign": "L, or the distance, is negative at this certified state.",
}


@dataclass
class Findings:
    """Estimates that are reported whatever the verdict."""

    shares: dict[str, float] = field(default_factory=dict)
    failures: dict[str, dict[str, float]] = field(default_factory=dict)
    largest_level: float | None = None


def completed(variables: tuple[Variable, ...], point: dict[g.Expr, Fraction]) -> dict[g.Expr, Fraction]:
    """`point`, with some value in range for each variable that it does not depend on."""
    return exact_point(variables, sampling.corners(variables, 1)[-1]) | point


def is_empty(ob: Obligation, effort: Effort) -> bool:
    """Whether it can soon be shown that nothing satisfies the givens."""
    nothing = o.obligation(ob.variables, ob.given, g.FALSE)
    if not nothing.given:
        return False
    if any(v.parameter for v in nothing.variables):  # Each given, with those that read the same parameters.
        splitter = Splitter(nothing)
        parts = (generalised(nothing, g.FALSE, next(splitter.options(given))) for given in nothing.given)
        return any(is_empty(part, effort) for part in dict.fromkeys(parts))
    attempt = Attempt(nothing, replace(effort, method="auto"))
    if attempt.decide(schedule.GLANCE) is None and len(sampling.sample(nothing.variables, g.all_of(*nothing.given), 2)):
        return False
    return isinstance(attempt.decide(schedule.WORK_ON_A_GUESS), Proof)


def _is_a_network_along_a_flow(core: Core, task: Task) -> bool:
    """Its rate is far cheaper to bound than its change over whole cells of paths."""
    return core.time == "continuous" and has_a_layer(o.obligation(core.states, [], g.le(task.lyapunov or g.ZERO)))


class TaskProver:
    def __init__(self, core: Core, task: Task, effort: Effort, findings: Findings) -> None:
        self.core, self.task, self.effort, self.findings = core, task, effort, findings
        self.starts = o.starts_of(core, task)
        self._aside = replace(effort, method="auto")
        self._sides: dict[Obligation, Proof] = {}
        self._attempts: dict[Obligation, Attempt] = {}
        self._search: CellSearch | None = None
        if self.starts and all(is_empty(Obligation(s.ranges, (s.condition,), g.FALSE), effort) for s in self.starts):
            what = "no state is safe" if task.starts is None else "no state in range satisfies it"
            raise ModelError(f"task.start: there is no start, since {what}. Check the conditions and the ranges.")
        self.level, self.sure_level = self._level()

    def _level(self) -> tuple[Fraction | None, Fraction | None]:
        """The level to prove, and one that is surely no higher than the task's own."""
        task = self.task
        if task.level is not None:
            return (task.level.data if task.level.op == "const" else Fraction(exact.bounds(task.level)[1])), None
        if task.lyapunov is None or not task.starts:
            return None, None
        bound = upper_bound([(s.ranges, [s.condition, task.defined]) for s in self.starts], task.lyapunov, self._aside)
        return bound.value, Fraction(-(10**300)) if bound.seen is None else bound.seen

    def _tight_level(self) -> Fraction | None:
        """A lower level that provably holds every start. A region that just fits has no room for the rounded one."""
        if self.sure_level is None or self.level is None or self.core.noises:
            return None
        for level in (self.sure_level, decimal_above(self.sure_level, 6)):
            sides = o.side_conditions(self.core, self.task, level, None, None)
            attempts = (Attempt(ob, self._aside) for name, ob in sides.items() if name.startswith("start"))
            short = level < self.level and level.denominator <= 10**15
            if short and all(isinstance(attempt.decide(schedule.WORK_ON_A_GUESS), Proof) for attempt in attempts):
                return level
        return None

    def _floor_and_top(self) -> tuple[Fraction | None, Fraction | None]:
        core, task, L = self.core, self.task, self.task.lyapunov
        if task.goal is None or L is None:
            return None, None
        need = [o.in_need(core, task, self.level)]
        floor: Fraction | None = Fraction(0)
        positive = o.obligation(core.states, need, g.lt(-L))
        if isinstance(proof := Attempt(positive, self._aside).decide(schedule.WORK_ON_A_ZERO_FLOOR), Proof):
            self._sides[positive] = proof
        else:
            depth = upper_bound([(core.states, need)], -L, self._aside, 4, g.lt).value
            floor = None if depth is None else -depth
        if task.level is None and task.starts:
            return floor, self.level
        sets = [(s.ranges, [s.condition, g.negate(task.goal)]) for s in self.starts]
        top, seen = upper_bound(sets, L, self._aside, 1 if self.effort.proposed else 4)
        if top is not None and seen is not None and not self.effort.proposed:  # A round number is often the exact one.
            obligations = [o.obligation(*pair, g.le(L, round_ := decimal_above(seen, 4))) for pair in sets]
            if all(
                isinstance(Attempt(ob, self._aside).decide(schedule.WORK_ON_A_ROUND_TOP), Proof) for ob in obligations
            ):
                top = round_
        return floor, top

    def side_lemmas(self, floor: Fraction | None, top: Fraction | None) -> dict[str, Proof]:
        lemmas = {}
        for name, ob in o.side_conditions(self.core, self.task, self.level, floor, top).items():
            attempt = Attempt(ob, self._aside)
            result = self._sides.get(ob) or attempt.decide()
            if isinstance(result, Counterexample):
                self._refute_side(name, result)
            if not isinstance(result, Proof):
                raise Undecided(f"The condition {name!r} was not decided.", region=attempt.undecided())
            if ob.show is not g.TRUE:
                lemmas[name] = self._sides[ob] = result
        return lemmas

    def _refute_side(self, name: str, found: Counterexample) -> None:
        """Raise a Refutation, unless the condition is only about a bound or a level that the prover chose."""
        core, task, (kind, _, number) = self.core, self.task, name.partition(" ")
        if kind == "start":
            point = completed(self.starts[int(number) - 1].ranges, found.point)
            undefined = exact.holds(task.defined, point) is False
            raise Refutation("start", point, diagnosis.bad_start(core, task, self.level, point), undefined=undefined)
        point = completed(core.states, found.point)
        if kind == "defined":
            raise Refutation("function", point, _SIDE_FAULTS[kind], undefined=True)
        if kind in _SIDE_FAULTS and needs_action(core, task, self.sure_level, point):
            raise Refutation("function", point, _SIDE_FAULTS[kind])

    def refute_safety(self, disturbances: tuple[Variable, ...]) -> None:
        """Raise a Refutation if, from a sampled state, these disturbances can leave no action admissible."""
        setting = Setting(self.core, self.task, disturbances, self.level)
        if len(points := survey.Survey(setting).points):
            survey.refute(
                DescentImage(survey.with_fine_steps(setting, points)), points, self.sure_level, 8, only_safety=True
            )

    def prove(self, disturbances: tuple[Variable, ...], patience: float) -> Descent:
        """Raises Refutation or Undecided."""
        try:
            self.side_lemmas(None, None)
            proof = self._actions(Setting(self.core, self.task, disturbances, self.level), patience)
        except Undecided:
            if (level := self._tight_level()) is None:
                raise
            self.level = level
            proof = self._actions(Setting(self.core, self.task, disturbances, self.level), patience)
        floor, top = self._floor_and_top()
        if self.task.goal is not None and floor is None:
            raise Undecided(
                "No floor under L was found, so it might fall for ever without reaching the goal.",
                "Bound the ranges, or use a function that is positive outside the goal.",
            )
        return replace(proof, floor=floor, top=top, lemmas=self.side_lemmas(floor, top) | proof.lemmas)

    def _actions(self, setting: Setting, patience: float) -> Descent:
        core, task, method = self.core, self.task, self.effort.method
        points = survey.Survey(setting)
        bounded = all(np.isfinite(s.box).all() for s in core.states)
        rules = Rules(setting, self.effort, points, self._attempts)
        by_cells = can_integrate(core) and method not in ("algebra", "z3") and (setting.one_step or task.decay is None)
        rules_first = (
            core.time == "continuous"
            or dimension(core) > schedule.MOST_STATES_FOR_CELLS
            or not bounded
            or task.decay is not None
        )
        if method != "flow" and (rules_first or not by_cells):
            briefly = by_cells and not _is_a_network_along_a_flow(core, task)
            if rules.attempt(
                range(len(core.actions)), schedule.RULES_BEFORE_CELLS if briefly else schedule.RULES_ALONE
            ):
                return self._with_rules(rules, points, by_cells)
            if rules.suspects and core.time == "continuous" and not self.effort.optional:
                point = completed(core.states, rules.suspects[-1])
                state = np.array([[float(point[x]) for x in core.symbols]])
                raise Undecided("The rule for L fails at one state.", region=Boxes(core.names, state, state))
            if core.noises and core.time == "continuous" and dimension(core) > schedule.MOST_STATES_FOR_CELLS:
                raise diagnosis.too_noisy()
            if (
                rules.stuck
                and self.effort.limit
                and core.time == "continuous"
                and dimension(core) >= schedule.MOST_STATES_FOR_CELLS
            ):
                raise Undecided("The rate of L was not decided, and cells would cost more than this try may.")
        if not can_integrate(core) or not (by_cells or task.decay):
            raise Undecided(
                "No pointwise rule proves it, and cells are not available for this model or this method.",
                "Under continuous feedback, leave out [reset]. Otherwise let the method be chosen for you.",
            )
        setting, rows, seen = self._from_single_states(setting, points, rules)
        if not by_cells:
            raise Undecided("The rate of decay was not shown.", "It is proved only for maps and continuous feedback.")
        return self._by_cells(setting, points, rows, seen, rules, patience)

    def _from_single_states(
        self, setting: Setting, points: survey.Survey, rules: Rules
    ) -> tuple[Setting, Rows, survey.Seen]:
        """The setting for the cells, and the rows of the sampled states. Raises if the task fails at one of those."""
        core, task, sampled = self.core, self.task, len(points.points)
        setting = survey.with_fine_steps(replace(setting, delta=task.min_drop if task.goal else None), points.points)
        setting = survey.with_best_shear(setting, points.points)
        suspects = [[completed(core.states, point)[x] for x in core.symbols] for point in rules.suspects]
        tried = np.vstack([points.points, np.array(suspects, float).reshape(-1, len(core.states))])
        rows = (image := DescentImage(setting))(tried, tried)
        seen = survey.Seen(*(bound[:sampled] for bound in survey.seen_from(image, tried, rows)))
        if task.goal is not None:
            setting = replace(setting, delta=survey.first_delta(setting, rows))
        self._estimate(points, setting, seen)
        self._estimate_level(setting)
        failing = survey.needed_drop(setting, rows) < float(task.min_drop)
        failing[sampled:] |= task.decay is not None and not setting.one_step
        if failing.any() and core.noises:
            raise diagnosis.too_noisy()
        if failing.any():
            survey.refute(image, tried[failing][::-1], self.sure_level, 3)
        return setting, rows, seen

    def _by_cells(
        self, setting: Setting, points: survey.Survey, rows: Rows, seen: survey.Seen, rules: Rules, patience: float
    ) -> Descent:
        """If the cells take long or get stuck, the rules have a turn, and then the search for a counterexample."""
        core = self.core
        fails = rows.offered & (rows.doomed | ((rows.best <= 0) & (self.task.goal is not None)))
        promising = np.flatnonzero(~fails.any(0)).tolist()
        setting = survey.with_best_axes(setting, points.uniform)
        if core.noises and self._search is not None and not self._search.frontier.jammed:
            search = self._search.under(setting.disturbances)
        else:
            search = CellSearch(setting, self.sure_level, self.effort)
        for work in sorted(
            {min(schedule.CELLS_BEFORE_RULES, patience), min(schedule.CELLS_BEFORE_FALSIFYING, patience), patience}
        ):
            trouble = None
            try:
                if not len((search := self._advanced(search, work)).frontier):
                    cells, delta = search.finish()
                    self._estimate(points, replace(setting, delta=delta), seen)
                    return self._proof(replace(search.setting, delta=delta), cells)
            except Undecided as error:
                trouble = error
            turn = self.effort.method != "flow" and (
                trouble or (work < patience and (self.task.goal is None or not search.converging))
            )
            try:
                briefly = work == schedule.CELLS_BEFORE_RULES and not (trouble or setting.one_step)
                ruled = turn and rules.attempt(
                    promising, schedule.RULES_ALONE if trouble else schedule.RULES_BESIDE_CELLS, briefly
                )
            except (budget.OutOfBudget, KeyboardInterrupt):
                self.effort.stuck.append(search)  # The open cells say better than a lemma where the trouble is.
                raise
            if ruled:
                return self._with_rules(rules, points, True)
            if trouble or (work == schedule.CELLS_BEFORE_FALSIFYING and not search.converging):
                self._refute_undisturbed(search.setting)
            if trouble:
                raise trouble
        raise Undecided("The cells did not settle it within the work allowed.", region=search.undecided())

    def _refute_undisturbed(self, setting: Setting) -> None:
        """Under all disturbances at once, blur hides the few states that truly fail. So try some, held constant."""
        core, depth = setting.core, len(self.effort.stuck)
        exactly = replace(core, states=tuple(replace(x, sensor=Fraction(0)) for x in core.states))
        for corner in sampling.corners(setting.disturbances, 4)[: 0 if core.noises else -1]:
            if not satisfies(setting.disturbances, at := exact_point(setting.disturbances, corner), g.TRUE):
                continue  # A range such as [pi, pi] holds no rational.
            held = tuple(
                replace(w, low=g.const(at[w.symbol]), high=g.const(at[w.symbol])) for w in setting.disturbances
            )
            pinned = replace(setting, core=exactly, disturbances=held, shards=1, parts=())
            with suppress(Undecided, TooCoarse):
                CellSearch(pinned, self.sure_level, self.effort).advance(schedule.CELLS_BEFORE_RULES)
            del self.effort.stuck[depth:]

    def _advanced(self, search: CellSearch, work: float) -> CellSearch:
        while True:
            try:
                self._search = search
                search.advance(work)
                return search
            except TooCoarse as coarse:
                if coarse.setting is None:
                    raise diagnosis.too_coarse(self.task, search.undecided()) from None
                spent, search = search.spent, CellSearch(coarse.setting, self.sure_level, self.effort)
                if self.task.goal is None:  # No cell settles a tangency, so the rules must not wait for every restart.
                    search.spent = spent

    def _with_rules(self, rules: Rules, points: survey.Survey, by_cells: bool) -> Descent:
        """The rules suffice. Cells can still allow the other actions, where there are few enough dimensions."""
        setting, core = rules.setting, self.core
        few = dimension(core) <= schedule.MOST_STATES_FOR_CELLS
        if by_cells and len(setting.ruled) < len(core.actions) and few and self.effort.optional:
            setting = survey.with_fine_steps(setting, points.points)
            search = CellSearch(setting, self.sure_level, self.effort)
            search.advance(np.inf)
            self._estimate_others(points, setting)
            return self._proof(setting, search.finish()[0], rules)
        self._estimate_others(points, setting)
        keeps = np.isin(np.arange(len(core.actions)), setting.ruled)[None]
        cells = DropCells(Tree.whole(*np.array([s.box for s in core.states]).T), setting.frame.slack, keeps)
        if setting.delta is not None:
            least = np.where(keeps, single_above(setting.delta), -np.inf).astype(np.float32)
            cells = replace(cells, least=least, most=np.full_like(least, np.inf))
        return self._proof(setting, cells, rules)

    def _proof(self, setting: Setting, cells: DropCells, rules: Rules | None = None) -> Descent:
        return Descent(
            method="map" if setting.one_step else "flow",
            cells=cells,
            level=self.level,
            delta=setting.delta,
            lemmas=rules.lemmas if rules else {},
            barriers=tuple(a for a in setting.ruled if rules and a in rules.barriers),
            images=tuple(image for image in rules.images.values() if image) if rules else (),
            ruled=setting.ruled,
            shards=setting.shards,
            substeps=setting.substeps,
            parts=setting.parts,
            shear=setting.shear,
        )

    def _estimate(self, points: survey.Survey, setting: Setting, seen: survey.Seen) -> None:
        if self.task is self.core.tasks[0]:
            self.findings.shares, self.findings.failures = points.estimates(setting, seen)

    def _estimate_others(self, points: survey.Survey, setting: Setting) -> None:
        """The estimates, once rules have proved some actions everywhere."""
        core = self.core
        if self.task is not core.tasks[0] or self.effort.proposed:
            return
        self.findings.shares, self.findings.failures = {core.actions[a].name: 1.0 for a in setting.ruled}, {}
        few = len(core.states) <= schedule.MOST_STATES_FOR_ESTIMATES
        if len(setting.ruled) < len(core.actions) and can_integrate(core) and few:
            with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(schedule.SHARE_FOR_ESTIMATES)):
                image, states = DescentImage(setting), points.points
                self._estimate(points, setting, survey.seen_from(image, states, image(states, states)))

    def _estimate_level(self, setting: Setting) -> None:
        """The lowest L at which a sampled safe state has no descending action."""
        if self.task.goal is not None and self.level is not None and not self.effort.proposed:
            unlimited = replace(setting, task=replace(self.task, level=None), level=None)
            points = survey.Survey(unlimited).points
            rows = DescentImage(unlimited)(points, points)
            fails = rows.doomed | (rows.best < float(self.task.min_drop))
            failing = (fails | rows.withheld).all(1) | (fails.any(1) & (self.task.require == "all"))
            self.findings.largest_level = float(rows.value[failing].min()) if failing.any() else None
