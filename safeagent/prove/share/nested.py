"""A share by any prover: the starts where some function is low, for as high a level as it proves."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from safeagent import budget
from safeagent.check.steps.volumes import Blocks
from safeagent.model import graph as g
from safeagent.model.formulation import Formulation
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.starts import start_states
from safeagent.prove.outcomes import Undecided
from safeagent.prove.share import schedule
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question
from safeagent.prove.verdict import Refuted, Unknown, Verdict


def _bisected(question: Question, family: Callable[[float], Formulation], first: float) -> Verdict:
    """The proof of the largest member found of a family that grows from 0 to 1. Or else the last failure."""
    best: Verdict | None = None
    low, high, size = 0.0, 1.0, first
    for tried in range(schedule.NESTED_TRIES):
        try:
            with budget.limited(budget.seconds_left(1 / min(3, schedule.NESTED_TRIES - tried))):
                verdict = question.prove(family(size))
        except (Undecided, budget.OutOfBudget):
            if best is None:
                raise
            break
        best = verdict if verdict or not best else best
        low, high = (size, high) if verdict else (low, size)
        if isinstance(verdict, Unknown) and verdict.interrupted:
            raise KeyboardInterrupt
        if low == 1 or low > question.enough or (isinstance(verdict, Refuted) and verdict.fault == "claim"):
            break
        size = (low + high) / 2
    assert best is not None
    return best


def _sampled_starts(narrowing: Narrowing) -> np.ndarray:
    return start_states(narrowing.core, np.random.default_rng(0), schedule.SAMPLED_STARTS)


def by_levels(question: Question) -> Verdict:
    """The safe starts below a level of the task's own function: the stated level, or else the highest that works."""
    narrowing, core = question.narrowing, question.narrowing.core
    task = core.tasks[0]
    allowed = g.all_of(task.safe, core.in_range)
    if task.lyapunov is None or task.level is not None:
        below = g.all_of(task.defined, g.le(task.lyapunov, task.level)) if task.lyapunov and task.level else g.TRUE
        return question.prove(narrowing.where(g.all_of(allowed, g.any_of(task.goal or g.FALSE, below))))
    L, points = task.lyapunov, _sampled_starts(narrowing)
    value, safe = enclose(record([L, allowed], core.symbols, 0), points, points).low
    if not len(values := value[(safe > 0) & np.isfinite(value)]):
        raise Undecided("No sampled start is safe.")

    def family(size: float) -> Formulation:
        level = g.const(Fraction(f"{np.quantile(values, size):.6g}"))
        return narrowing.where(g.all_of(allowed, task.defined, g.le(L, level)))

    return _bisected(question, family, 1)


def seeds(narrowing: Narrowing) -> Iterator[Callable[[float], Formulation]]:
    """Families of boxes that grow about a start until they hold all: first about the most central, then others."""
    space, points = narrowing.space, _sampled_starts(narrowing)
    hull = space.states(space.outer)
    least, most = hull.low.min(0), hull.high.max(0)
    varying = np.flatnonzero(~space.whole)
    central = points[np.argmin((((points - (least + most) / 2) / space.scale)[:, varying] ** 2).sum(1))]

    def about(seed: np.ndarray) -> Callable[[float], Formulation]:
        def family(size: float) -> Formulation:
            reach = size ** (1 / max(1, len(varying)))
            low, high = seed + reach * (least - seed), seed + reach * (most - seed)
            return narrowing.inside(Blocks(low[None], high[None]))

        return family

    return map(about, [central, *points[: schedule.SEEDS - 1]])


def by_boxes(question: Question) -> Verdict:
    """A box of starts, as large as is proved. This is slow and finds little, so it is only a last resort."""
    if question.to_beat:
        raise Undecided("A share is known.")
    for family in seeds(question.narrowing):
        if verdict := _bisected(question, family, 1 / 2):
            break
    return verdict
