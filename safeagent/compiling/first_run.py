"""What happens while a kernel that is not in the cache is compiled: other cores help, and the user is kept informed."""

import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safeagent import budget

Watcher = Callable[[float | None], None]  # It is told the share of a kernel that is done, and None at the end.

watchers: list[Watcher] = []
_waiting: list[Callable[[], None]] = []  # Each starts a rehearsal.
_reached: dict[object, bool] = {}  # By function, for the kernel that is being compiled.
_interrupted = threading.Event()
_POLL = 0.05  # Seconds.


@contextmanager
def ahead(rehearsal: Callable[[], object]) -> Iterator[None]:
    """If this block has to compile anything, another process calls `rehearsal`, a top-level function, beside it.

    That should call the kernels that the block will need later, which then come from the cache.
    """
    with ExitStack() as stack:

        def start() -> None:
            code = f"from {rehearsal.__module__} import {rehearsal.__name__} as rehearsal; rehearsal()"
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                child = subprocess.Popen([sys.executable, "-c", code], -1, None, quiet, quiet, quiet, env=environment)
                stack.enter_context(child)
                stack.callback(child.kill)

        _waiting.append(start)
        try:
            yield
        finally:
            with suppress(ValueError):
                _waiting.remove(start)


def _pause_point() -> None:
    """Between two functions of a kernel, where compiling can stop cleanly."""
    if _interrupted.is_set():
        raise KeyboardInterrupt
    budget.consult()


def is_under_way() -> bool:
    return bool(_reached)


def reached(function: object) -> None:
    """The compiler has come to this function."""
    if function in _reached:
        _pause_point()
        _reached[function] = True
        _tell(sum(_reached.values()) / (len(_reached) + 1))


def _tell(share: float | None) -> None:
    for watcher in watchers:
        watcher(share)


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """LLVM calls back into Python, and an exception that is raised there is lost. So Ctrl-C waits for a pause point."""
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: _interrupted.set())
    try:
        yield
        if _interrupted.is_set():
            raise KeyboardInterrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _interrupted.clear()


@contextmanager
def _alone(entry: Path) -> Iterator[None]:
    """Wait for any other process that is compiling this entry."""
    from filelock import FileLock

    lock = FileLock(entry.with_suffix(".lock"))
    with suppress(OSError, NotImplementedError):  # Without a lock, both processes compile.
        while not lock.is_locked:
            _pause_point()
            with suppress(TimeoutError):
                lock.acquire(timeout=_POLL)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def compiling(entry: Path, functions: list[object]) -> Iterator[None]:
    """Around the compiling of one entry of the cache, which has these functions. Its time is charged to no budget."""
    while _waiting:
        _waiting.pop()()
    with ExitStack() as stack:
        if gc.isenabled():  # numba makes millions of objects, and to collect them as it goes costs 6 % of its time.
            gc.disable()
            stack.callback(gc.enable)
        _reached.update(dict.fromkeys(functions, False))
        stack.callback(_reached.clear)
        stack.callback(_tell, None)
        _tell(0.0)
        for context in (budget.clock_stopped(), _deferring_interrupts(), _alone(entry)):
            stack.enter_context(context)
        yield
