"""Work in slices, on any `concurrent.futures.Executor`."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import Protocol, Self, TypeVar

from joblib import cpu_count

from safeagent import budget
from safeagent.agents.settings import require_count
from safeagent.floating import ieee

# Threads share their work, so they can report often. Other workers send all of it back after each slice, which took
# Dask's client 0.3 s for 35 MB. So their slices grow, to a share of the time so far.
_NEAR_SECONDS, _FAR_SECONDS, _FAR_SHARE = 0.1, 2.0, 0.1


class Work(Protocol):
    """Something that can be paused anywhere, and whose result does not depend on where."""

    @property
    def share(self) -> float:
        """How much is done. Exactly 1 when all is."""

    def advance(self, seconds: float) -> Self: ...


W = TypeVar("W", bound=Work)


@ieee()
def _advance(work: W, seconds: float) -> W:
    return work.advance(seconds)


def threads(asked: int | None) -> int:
    return cpu_count() if asked is None else require_count("jobs", asked)


def finish_all(
    works: Sequence[W], jobs: Executor | int | None, progress: Callable[[float], None] | None = None
) -> list[W]:
    """Finish each of `works`, on the executor `jobs`, or on that many threads, or else on a thread for each core.

    A worker that dies loses only its present slice, if the executor runs that again as Dask does.
    """
    works = list(works)
    with nullcontext(jobs) if isinstance(jobs, Executor) else ThreadPoolExecutor(threads(jobs)) as pool:
        near, began = isinstance(pool, ThreadPoolExecutor), time.monotonic()

        def submit(work: W) -> Future[W]:
            far = max(_FAR_SECONDS, _FAR_SHARE * (time.monotonic() - began))
            return pool.submit(_advance, work, _NEAR_SECONDS if near else far)

        pending = {submit(work): index for index, work in enumerate(works)}
        try:
            while pending:
                budget.consult()
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    index = pending.pop(future)
                    works[index] = future.result()
                    if works[index].share < 1:
                        pending[submit(works[index])] = index
                if progress is not None:
                    progress(sum(work.share for work in works) / len(works))
        finally:
            for future in pending:
                future.cancel()
    return works
