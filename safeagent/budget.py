"""The one budget of time and memory. Whoever starts a job sets it, and every long loop consults it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class OutOfBudget(Exception):
    """Time or memory ran out. The message says which."""


@contextmanager
def limited(seconds: float | None) -> Iterator[None]:
    """Within this block `consult` raises after `seconds`, or sooner if an outer block says so."""
    ends = [
        end for end in (_deadline.get(), None if seconds is None else time.monotonic() + seconds) if end is not None
    ]
    token = _deadline.set(min(ends, default=None))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float | None:
    return None if (deadline := _deadline.get()) is None else deadline - time.monotonic()


def consult() -> None:
    """Raise OutOfBudget if the job must stop. A loop calls this at least every few hundredths of a second."""
    if (left := seconds_left()) is not None and left < 0:
        raise OutOfBudget("Time ran out.")
