"""How one proof attempt may go about its work, and the threads that share it.

Time and memory are in `safeagent.budget`. Work is counted here, in nominal nanoseconds (numeric/tape.py), so that
whatever depends on it is the same on every machine.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Protocol, TypeVar

import numpy as np

from safeagent import budget
from safeagent.check.pipeline import Pipeline
from safeagent.compiling.lanes import LANES
from safeagent.prove import schedule
from safeagent.prove.schedule import MILLISECOND as MILLISECOND
from safeagent.prove.verdict import Boxes

T = TypeVar("T")
Method = Literal["auto", "algebra", "z3", "boxes", "relaxation", "flow", "equilibrium"]


class OutOfWork(budget.OutOfBudget):
    resource = "work"


class Search(Protocol):
    def undecided(self) -> Boxes:
        """What is still open. This must be quick, since it is asked once the budget has run out."""


@dataclass
class Allowance:
    """The work that is left for the boxes of several obligations together."""

    left: float = np.inf
    spent: float = 0.0

    def spend(self, work: float) -> None:
        if work > self.left:
            raise OutOfWork
        self.left, self.spent = self.left - work, self.spent + work


@dataclass
class Effort:
    memory: int = schedule.MEMORY  # The bytes that a search plans for.
    method: Method = "auto"
    progress: Callable[[float], None] = lambda share: None
    executor: Executor | None = None
    jobs: int = 1
    check: bool = False  # Whether a proof counts only once the checker has confirmed it.
    limit: float | None = None  # On the work for each obligation, if less than usual.
    proposed: bool = False  # The function is synthesis's own, so no estimate and no round bound is wanted.
    optional: float = schedule.WORK_ON_OPTIONAL_ACTIONS  # The work for actions that the proof does not need.
    allowance: Allowance = field(default_factory=Allowance)
    stuck: list[Search] = field(default_factory=list)  # What is being worked on, to say where it stopped.

    @property
    def patience(self) -> float:
        """The work after which an obligation is given up."""
        return self.limit or (schedule.PATIENCE if budget.seconds_left() is None else np.inf)

    def limited_to(self, work: float) -> "Effort":
        """For a speculative attempt: OutOfWork is raised once all its boxes together have taken `work`."""
        return replace(self, limit=work, allowance=Allowance(work), stuck=[])

    def map_boxes(
        self, function: Callable[[np.ndarray, np.ndarray], T], low: np.ndarray, high: np.ndarray, cost: float
    ) -> list[T]:
        """`function` on chunks of the boxes, in order. `cost` is the work for one box.

        Chunks start at multiples of LANES, so each box has the same neighbours however the work is shared.
        """
        budget.consult()
        self.allowance.spend(total := len(low) * cost)
        shared = min(schedule.CHUNKS_PER_JOB * self.jobs, int(total / schedule.SHORTEST_CHUNK)) if self.executor else 1
        if (count := max(int(total / schedule.LONGEST_CHUNK), shared, 1)) == 1:
            return [function(low, high)]
        size = -(-len(low) // (count * LANES)) * LANES
        chunks = [(low[k : k + size], high[k : k + size]) for k in range(0, len(low), size)]
        with Pipeline[T](self.executor) as pipeline:
            for chunk in chunks:
                pipeline.add(partial(function, *chunk))
            return [pipeline.take() for _ in chunks]


@contextmanager
def sharing(jobs: int | Executor | None) -> Iterator[tuple[Executor | None, int]]:
    """The executor to use and its width: the caller's own, or that many threads, by default one for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if jobs is not None and not isinstance(jobs, int):
        yield jobs, cores
    elif (jobs or cores) == 1:
        yield None, 1
    else:
        with ThreadPoolExecutor(jobs or cores) as pool:
            yield pool, jobs or cores
