"""Independent parts of a check, run on all cores."""

from collections.abc import Callable, Sequence

import numpy as np

from safeagent.certificate import InvalidCertificate

Job = Callable[[], None]  # Raises InvalidCertificate, or returns.

_NUMBERS_PER_JOB = 10_000_000
_SERIAL_JOBS = 8  # Fewer are done before other processes could start.


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise InvalidCertificate(f"{otherwise}.")


def batches(count: int, numbers_each: int) -> list[slice]:
    size = max(64, min(8192, _NUMBERS_PER_JOB // numbers_each))
    return [slice(start, start + size) for start in range(0, count, size)]


@np.errstate(all="ignore")
def _labelled(label: str, job: Job) -> None:
    try:
        job()
    except InvalidCertificate as error:
        raise InvalidCertificate(f"{label}: {error}") from None


def run(jobs: Sequence[tuple[str, Job]], workers: int | None, progress: Callable[[float], None] | None) -> None:
    results = (_labelled(*job) for job in jobs)
    if workers != 1 and len(jobs) - len({label for label, _ in jobs}) > _SERIAL_JOBS:
        from joblib import Parallel, delayed

        results = Parallel(workers or -1, return_as="generator")(delayed(_labelled)(*job) for job in jobs)
    for done, _ in enumerate(results, 1):
        if progress is not None:
            progress(done / len(jobs))
