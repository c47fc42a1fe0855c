"""The limits on one proof attempt, and the threads that share its work."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from safeagent.lanes import LANES

T = TypeVar("T")
Method = Literal["auto", "algebra", "z3", "boxes", "flow", "equilibrium"]

# Work is counted in nominal nanoseconds (numeric/tape.py), so that the result does not depend on the machine.
MILLISECOND = 10**6
PATIENCE = 120_000 * MILLISECOND  # With no timeout, an obligation is given up after this much.
_CHUNK = 2 * MILLISECOND  # Less is not worth a thread's while.
_LONGEST_CHUNK = 20 * MILLISECOND


class Stopped(Exception):
    """Time ran out."""


@dataclass
class Effort:
    deadline: float | None = None
    memory: int = 2 * 10**9
    method: Method = "auto"
    progress: Callable[[float], None] = lambda share: None
    executor: Executor | None = None
    workers: int = 1
    limit: float | None = None  # On the work for each obligation, if less than usual.
    stuck: list[Any] = field(default_factory=list)  # What is being worked on, to say where it stopped.

    @property
    def patience(self) -> float:
        return self.limit or (PATIENCE if self.deadline is None else float("inf"))

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def check_time(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise Stopped

    def map_boxes(
        self, judge: Callable[[np.ndarray, np.ndarray], T], low: np.ndarray, high: np.ndarray, cost: float
    ) -> list[T]:
        """`judge` on chunks of the boxes, in order. `cost` is the work for one box.

        Chunks start at multiples of LANES, so each box has the same neighbours however the work is shared.
        """
        self.check_time()
        total = len(low) * cost
        count = max(int(total / _LONGEST_CHUNK), min(6 * self.workers, int(total / _CHUNK)) if self.executor else 1, 1)
        if count == 1:
            return [judge(low, high)]
        size = -(-len(low) // (count * LANES)) * LANES
        chunks = [(low[k : k + size], high[k : k + size]) for k in range(0, len(low), size)]
        futures = [self.executor.submit(judge, *chunk) for chunk in chunks] if self.executor else []
        try:
            results = []
            for k, chunk in enumerate(chunks):
                self.check_time()
                results.append(futures[k].result() if futures else judge(*chunk))
            return results
        finally:
            for future in futures:
                future.cancel()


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
