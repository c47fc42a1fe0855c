"""Prove actions on the whole region at once, by the pointwise rules of check/rules/actions.py."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from safeagent.certificate import Proof
from safeagent.certificate.tube import Image
from safeagent.check.blas import one_blas_thread
from safeagent.check.rules import obligations as o
from safeagent.check.rules.actions import rule
from safeagent.check.rules.barrier import barrier_rule
from safeagent.check.rules.descent import offered_by
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import Obligation
from safeagent.model import graph as g
from safeagent.model.calculus import derivative
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.extremes import Incumbent
from safeagent.prove.pointwise import Attempt, Counterexample
from safeagent.prove.rows import Setting
from safeagent.prove.survey import Survey, short_delta

_SHARE_FOR_A_PROPOSAL = 0.15  # Of the least drop. Synthesis has one try at each function, so it asks for little.


def change_under(setting: Setting, a: int) -> g.Expr:
    """The change in L over one action, if its present rate were kept up."""
    core, task = setting.core, setting.task
    if core.time == "step":
        return core.samples * o.change_of(core, task, core.actions[a])
    loop = core.closed(core.actions[a], core.dynamics)
    return core.duration * derivative(task.lyapunov or g.ZERO, dict(zip(core.symbols, loop, strict=True)))


def present_drops(setting: Setting, points: np.ndarray) -> np.ndarray:
    """(points, actions): minus `change_under`, with undisturbed dynamics. With no goal, 1 where L does not rise."""
    still = sampling.corners(setting.disturbances, 1)[-1]
    inputs = [v.symbol for v in (*setting.core.states, *setting.disturbances)]
    tape = record([change_under(setting, a) for a in range(len(setting.core.actions))], inputs, 0)
    full = np.hstack([points, np.broadcast_to(still, (len(points), len(still)))])
    falls = -enclose(tape, full, full).low.T
    return falls if setting.task.goal is not None else np.where(falls >= 0, 1.0, falls)


@dataclass(frozen=True)
class Failure:
    """Of a rule for one action."""

    false: bool  # The action does fail somewhere, so no other rule will do.
    reads_delta: bool  # A smaller delta may help.


class Rules:
    """The actions proved so far, their lemmas, and the states at which a rule failed."""

    def __init__(self, setting: Setting, effort: Effort, survey: Survey, attempts: dict[Obligation, Attempt]) -> None:
        self.setting, self.effort, self._survey, self._attempts = setting, effort, survey, attempts
        self.lemmas: dict[str, Proof] = {}
        self.images: dict[int, Image | None] = {}  # By action, for those that were tried that way.
        self.barriers: set[int] = set()  # The actions whose last lemmas were those of a barrier.
        self.suspects: list[dict[g.Expr, Fraction]] = []
        self.stuck = 0  # Lemmas that were left undecided in this attempt.

    def _decide(self, ob: Obligation, work: float) -> Proof | Counterexample | None:
        if ob not in self._attempts:
            self._attempts[ob] = Attempt(ob, self.effort)
        return self._attempts[ob].decide(min(work, self.effort.patience))

    def _least_drop(self, a: int) -> float:
        setting = self.setting
        core, task = setting.core, setting.task
        few = len(core.states) <= schedule.MOST_STATES_FOR_CELLS  # In more, samples miss the least by far.
        if self.effort.proposed and core.time == "continuous" and few and len(self._survey.points):
            return float(present_drops(setting, self._survey.points)[:, a].min())
        given = [o.in_need(core, task, setting.level)]
        if setting.one_step:
            given += [
                core.actions[a].when,
                g.negate(core.at(o.successor(core, core.actions[a]), [task.goal or g.FALSE])[0]),
            ]
        variables = (*core.states, *setting.disturbances)
        incumbent = Incumbent(variables, given, change_under(setting, a))
        if len(points := self._survey.points):
            lowest = points[np.argmin(present_drops(setting, points)[:, a])]
            values = np.concatenate([lowest, sampling.corners(setting.disturbances, 1)[-1]])
            incumbent.offer(
                [x for v, x in zip(variables, values, strict=True) if v in incumbent.set.variables], locally=True
            )
        return 1.0 if incumbent.value is None else -float(incumbent.value)

    def _by_image(self, a: int) -> bool:
        """Whether one sample is seen to take an ellipsoid or a polytope into itself, which needs no lemmas."""
        core, task = self.setting.core, self.setting.task
        if task.goal is not None or core.noises or self.effort.method != "auto":
            return False
        from safeagent.prove.tube.images import find_image  # scipy takes a while to import.

        if a not in self.images:
            with one_blas_thread():
                self.images[a] = find_image(core, task, self.setting.level, a)
        return self.images[a] is not None

    def _prove(self, a: int, delta: Fraction | None, work: float) -> dict[str, Proof] | Failure:
        """The action's lemmas, or why there are none."""
        setting, core = self.setting, self.setting.core
        many = sum(not state.parameter for state in core.states) > schedule.MOST_STATES_FOR_CELLS
        by_rate = self.effort.proposed and core.time == "continuous"  # A proposed function is made to pass the rule.
        if many and not by_rate and self._by_image(a):
            return {}
        duty = Duty(core, task := setting.task, core.actions[a], setting.level, setting.disturbances)
        result = self._lemmas(a, rule(duty, delta, derivative), work)
        if not isinstance(result, Failure) or result.false or task.goal is not None:
            self.barriers.discard(a)
            return result
        if self._by_image(a):
            self.barriers.discard(a)
            return {}
        self.barriers.add(a)
        return self._lemmas(a, barrier_rule(duty, derivative), work)

    def _rises_at(self, a: int, point: dict[g.Expr, Fraction]) -> bool:
        """Whether a proposed function seems to, so that no smaller delta would help."""
        if not self.effort.proposed or self.setting.core.time != "continuous":
            return False
        state = [float(point.get(x.symbol, sampling.nominal(x))) for x in self.setting.core.states]
        return bool(present_drops(self.setting, np.array([state]))[0, a] < 0)

    def _lemmas(self, a: int, parts: dict[str, Obligation] | None, work: float) -> dict[str, Proof] | Failure:
        if parts is None:
            return Failure(false=False, reads_delta=False)
        found = {}
        for name, ob in parts.items():
            result = self._decide(ob, work)
            if not isinstance(result, Proof):
                self.suspects += [result.point] if result else []
                self.stuck += result is None
                reads_delta = name.startswith(("rate", "part")) and not (result and self._rises_at(a, result.point))
                return Failure(false=bool(result) and self.setting.one_step, reads_delta=reads_delta)
            if ob.show is not g.TRUE:
                found[f"action {a}: {name}"] = result
        return found

    def attempt(self, actions: Sequence[int], work: float, briefly: bool = False) -> bool:
        """Try these actions, with `work` for each lemma. True if those proved are enough for the task.

        `briefly` gives up at the first lemma that is left undecided.
        """
        setting, task = self.setting, self.setting.task
        deltas: list[Fraction | None] = [None]
        self.stuck = 0
        if task.goal is not None:
            least = {a: self._least_drop(a) for a in actions}
            actions = [a for a in actions if least[a] >= float(task.min_drop) * (1 - 1e-9)]
            if task.require == "all" and len(actions) < len(least):
                return False
            first = min((least[a] for a in actions), default=0.0)
            first *= _SHARE_FOR_A_PROPOSAL if self.effort.proposed and not setting.one_step else 1
            # A map often drops by exactly its least; a rate is bounded more cheaply with room to spare.
            shares = [1.0] * setting.one_step + [*schedule.DELTA_SHARES_OF_A_RULE]
            shares = shares[:2] if setting.core.noises else shares  # Less noise is the better cure.
            deltas = list(dict.fromkeys(short_delta(share * first, setting) for share in shares))
        for delta in deltas if actions else ():
            share = (
                schedule.SHARE_FOR_AN_EXACT_DELTA if setting.one_step and delta is deltas[0] and len(deltas) > 1 else 1
            )
            results: dict[int, dict[str, Proof] | Failure] = {}
            for a in actions:
                results[a] = self._prove(a, delta, work * share)
                if briefly and self.stuck:
                    return False
                if task.require == "all" and isinstance(results[a], Failure):
                    break
            ruled = tuple(a for a, result in results.items() if not isinstance(result, Failure))
            offered = offered_by(setting.core, task, setting.level, ruled)
            cover = self._decide(offered, work) if ruled else None
            if isinstance(cover, Proof) and (task.require == "some" or len(ruled) == len(setting.core.actions)):
                self.lemmas = {
                    name: proof
                    for result in results.values()
                    if isinstance(result, dict)
                    for name, proof in result.items()
                }
                self.lemmas["offered"] = cover
                self.setting = replace(setting, ruled=ruled, delta=delta)
                return True
            curable = any(isinstance(result, Failure) and result.reads_delta for result in results.values())
            if not curable or self.stuck > (1 + setting.one_step - self.effort.proposed) * len(actions):
                break
        return False
