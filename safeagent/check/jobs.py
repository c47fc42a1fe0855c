"""Independent parts of a check, and the threads that run them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from safeagent import budget
from safeagent.certificate import CellProof, InvalidCertificate, TaskProof
from safeagent.check.pipeline import Pipeline
from safeagent.model.core import Core

Job = Callable[[], None]  # Raises InvalidCertificate, or returns.

_WORK_PER_JOB = 500_000_000  # In the steps of arithmetic that `enclosure.work_of` counts.
_FEWEST_BOXES, _MOST_BOXES = 64, 16_384
_WORTH_SHARING = 0.05  # Seconds.
_JOBS_UNDER_WAY = 32  # With an executor.


@dataclass(frozen=True)
class Portable:
    """A job that another process can do. `pack` makes it, with all that it reads, only when its turn comes."""

    pack: Callable[[], Job]

    def __call__(self) -> None:
        self.pack()()


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise InvalidCertificate(f"{otherwise}.")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Say which part of a certificate is invalid. Evidence that makes no sense is invalid too."""
    try:
        yield
    except InvalidCertificate as error:
        raise InvalidCertificate(f"{label}: {error}") from None
    except (ValueError, LookupError, ArithmeticError) as error:
        raise InvalidCertificate(f"{label}: its evidence is malformed ({error}).") from None


def batches(count: int, work_each: int) -> list[slice]:
    size = max(_FEWEST_BOXES, min(_MOST_BOXES, _WORK_PER_JOB // work_each // _FEWEST_BOXES * _FEWEST_BOXES))
    return [slice(start, start + size) for start in range(0, count, size)]


class Replay:
    """The check of one task's proof, as jobs that must all be run."""

    def __init__(self, proof: TaskProof, jobs: Callable[[], Iterator[Job]]) -> None:
        self._proof, self.jobs = proof, jobs

    def confirmed(self) -> TaskProof:
        """Once every job has returned: the proof, as far as it was confirmed."""
        return self._proof


class RowReplay(Replay):
    """The check of a proof whose rows say, for each cell, which actions keep.

    A row that cannot be confirmed makes the proof invalid if this is `strict`. Otherwise it is struck out, and the
    proof must hold without it.
    """

    _proof: CellProof

    def __init__(self, core: Core, proof: CellProof, jobs: Callable[[], Iterator[Job]], strict: bool) -> None:
        super().__init__(proof, jobs)
        self.struck, self._actions, self._strict = np.zeros(proof.cells.keeps.shape, bool), core.actions, strict

    def strike(self, cell: int, action: int, fault: str, low: np.ndarray, high: np.ndarray) -> None:
        name = self._actions[action].name
        require(not self._strict, f"{name} {fault} on the cell from {low.tolist()} to {high.tolist()}")
        self.struck[cell, action] = True

    def confirmed(self) -> TaskProof:
        if not self.struck.any():
            return self._proof
        cells = self._proof.cells
        return replace(self._proof, cells=replace(cells, keeps=cells.keeps & ~self.struck))


def run(
    jobs: Sequence[tuple[str, Job]],
    threads: int | None,
    progress: Callable[[float], None] | None,
    executor: Executor | None = None,
) -> None:
    """Run labelled jobs, on one thread for each core unless `threads` says otherwise. `executor` gets the portable."""
    sent = [(label, job) for label, job in jobs if executor and isinstance(job, Portable)]
    kept = [(label, job) for label, job in jobs if not (executor and isinstance(job, Portable))]
    results = chain(_results(kept, threads or os.cpu_count() or 1), _results_elsewhere(sent, executor))
    for done, _ in enumerate(results, 1):
        if progress is not None:
            progress(done / len(jobs))


@np.errstate(all="ignore")
def _run_one(task: tuple[str, Job]) -> None:
    label, job = task
    budget.consult()
    with labelled(label):
        job()


def _results_elsewhere(jobs: Sequence[tuple[str, Portable]], executor: Executor | None) -> Iterator[None]:
    with Pipeline[None](executor) as pipeline:
        for label, job in jobs:
            with labelled(label):
                packed = job.pack()
            pipeline.add(partial(_run_one, (label, packed)))
            if len(pipeline) == _JOBS_UNDER_WAY:
                yield pipeline.take()
        while pipeline:
            yield pipeline.take()


def _results(jobs: Sequence[tuple[str, Job]], threads: int) -> Iterator[None]:
    """Other threads are started only once the jobs left seem to be worth it."""
    began = time.perf_counter()
    for done, job in enumerate(jobs):
        left = (time.perf_counter() - began) / max(done, 1) * (len(jobs) - done)
        if threads > 1 and left > _WORTH_SHARING and done + 1 < len(jobs):
            with ThreadPoolExecutor(threads) as pool, budget.limited():  # Leaving the budget stops what still runs.
                yield from pool.map(budget.carried(_run_one), jobs[done:])
            return
        _run_one(job)
        yield None
