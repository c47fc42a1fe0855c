"""Prove one task: its level and side conditions first, then its actions, by rules or by cells."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.certificate import Descent, DropCells, Tree
from safeagent.certificate.descent import single_above
from safeagent.check.refutation import satisfies
from safeagent.check.rules import obligations as o
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.program import can_integrate
from safeagent.model import graph as g
from safeagent.model.core import Core, Task, Variable
from safeagent.numeric import sampling
from safeagent.prove import diagnosis, schedule, survey
from safeagent.prove.cells import CellSearch, TooCoarse
from safeagent.prove.effort import Effort
from safeagent.prove.networks import has_a_layer
from safeagent.prove.outcomes import Undecided
from safeagent.prove.pointwise import Attempt, completed, exact_point
from safeagent.prove.rows import DescentImage, Rows, Setting, dimension
from safeagent.prove.rules import Rules
from safeagent.prove.sides import SideConditions
from safeagent.prove.verdict import Boxes


@dataclass
class Findings:
    """Estimates that are reported whatever the verdict."""

    shares: dict[str, float] = field(default_factory=dict)
    failures: dict[str, dict[str, float]] = field(default_factory=dict)
    largest_level: float | None = None


def _is_a_network_along_a_flow(core: Core, task: Task) -> bool:
    """Its rate is far cheaper to bound than its change over whole cells of paths."""
    return core.time == "continuous" and has_a_layer(o.obligation(core.states, [], g.le(task.lyapunov or g.ZERO)))


class TaskProver:
    def __init__(self, core: Core, task: Task, effort: Effort, findings: Findings) -> None:
        self.core, self.task, self.effort, self.findings = core, task, effort, findings
        self.sides = SideConditions(core, task, effort)
        self.side_lemmas = self.sides.lemmas
        self._attempts: dict[Obligation, Attempt] = {}
        self._search: CellSearch | None = None

    def refute_safety(self, disturbances: tuple[Variable, ...]) -> None:
        """Raise a Refutation if, from a sampled state, these disturbances can leave no action admissible."""
        setting = Setting(self.core, self.task, disturbances, self.sides.level)
        if len(points := survey.Survey(setting).points):
            image = DescentImage(survey.with_fine_steps(setting, points))
            survey.refute(image, points, self.sides.sure_level, 8, only_safety=True)

    def prove(self, disturbances: tuple[Variable, ...], patience: float) -> Descent:
        """Raises Refutation or Undecided."""
        try:
            self.sides.lemmas(None, None)
            proof = self._actions(Setting(self.core, self.task, disturbances, self.sides.level), patience)
        except Undecided:
            if (level := self.sides.tight_level()) is None:
                raise
            self.sides.level = level
            proof = self._actions(Setting(self.core, self.task, disturbances, self.sides.level), patience)
        floor, top = self.sides.floor_and_top()
        if self.task.goal is not None and floor is None:
            raise Undecided(
                "No floor under L was found, so it might fall for ever without reaching the goal.",
                "Bound the ranges, or use a function that is positive outside the goal.",
            )
        return replace(proof, floor=floor, top=top, lemmas=self.sides.lemmas(floor, top) | proof.lemmas)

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
            advice = "It is proved only for maps and continuous feedback." if core.time == "sampled" else ""
            raise Undecided("The rate of decay was not shown.", advice)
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
            survey.refute(image, tried[failing][::-1], self.sides.sure_level, 3)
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
            search = CellSearch(setting, self.sides.sure_level, self.effort)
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
                CellSearch(pinned, self.sides.sure_level, self.effort).advance(schedule.CELLS_BEFORE_RULES)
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
                spent, search = search.spent, CellSearch(coarse.setting, self.sides.sure_level, self.effort)
                if self.task.goal is None:  # No cell settles a tangency, so the rules must not wait for every restart.
                    search.spent = spent

    def _with_rules(self, rules: Rules, points: survey.Survey, by_cells: bool) -> Descent:
        """The rules suffice. Cells can still allow the other actions, where there are few enough dimensions."""
        setting, core = rules.setting, self.core
        few = dimension(core) <= schedule.MOST_STATES_FOR_CELLS
        if by_cells and len(setting.ruled) < len(core.actions) and few and self.effort.optional:
            setting = survey.with_fine_steps(setting, points.points)
            search = CellSearch(setting, self.sides.sure_level, self.effort)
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
            level=self.sides.level,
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
        if self.task.goal is not None and self.sides.level is not None and not self.effort.proposed:
            unlimited = replace(setting, task=replace(self.task, level=None), level=None)
            points = survey.Survey(unlimited).points
            rows = DescentImage(unlimited)(points, points)
            fails = rows.doomed | (rows.best < float(self.task.min_drop))
            failing = (fails | rows.withheld).all(1) | (fails.any(1) & (self.task.require == "all"))
            self.findings.largest_level = float(rows.value[failing].min()) if failing.any() else None
