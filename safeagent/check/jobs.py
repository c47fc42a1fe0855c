"""Independent parts of a check, run on all cores."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from safeagent.certificate import InvalidCertificate

Job = Callable[[], None]  # Raises InvalidCertificate, or returns.

_NUMBERS_PER_JOB = 10_000_000
_WORTH_SHARING = 3.0  # Seconds.


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise InvalidCertificate(f"{otherwise}.")


def batches(count: int, numbers_each: int) -> list[slice]:
    size = max(64, min(8192, _NUMBERS_PER_JOB // numbers_each))
    return [slice(start, start + size) for start in range(0, count, size)]


@np.errstate(all="ignore")
def _labelled(label: str, job: Job) -> Any:
    try:
        job()
    except InvalidCertificate as error:
        raise InvalidCertificate(f"{label}: {error}") from None


def run(jobs: Sequence[tuple[str, Job]], workers: int | None, progress: Callable[[float], None] | None) -> None:
    for done, _ in enumerate(_results(jobs, workers), 1):
        if progress is not None:
            progress(done / len(jobs))


def _results(jobs: Sequence[tuple[str, Job]], workers: int | None) -> Iterator[None]:
    """Other processes are started only once the jobs left seem to be worth it."""
    began = time.perf_counter()
    for done, job in enumerate(jobs):
        left = (time.perf_counter() - began) / max(done, 1) * (len(jobs) - done)
        if workers != 1 and left > _WORTH_SHARING and done + 1 < len(jobs):
            from joblib import Parallel, delayed

            yield from Parallel(workers or -1, return_as="generator")(delayed(_labelled)(*job) for job in jobs[done:])
            return
        yield _labelled(*job)
