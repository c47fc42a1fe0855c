"""z3 in a process of its own. On some formulas it ignores every limit that it is given, and a process can be killed.

A query and its reply are one line of JSON each. A process that has replied waits for the next query.
"""

import atexit
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from safeagent import budget

_LOOK_EVERY = 0.02  # Seconds between looks at the budget.
_BYTES_TO_START = 10**8


class Reply(NamedTuple):
    status: str  # "unsat", "sat" or "unknown".
    values: dict[str, str]  # If "sat": the numbers that z3 gave its unknowns, as fractions.


def _forward(lines: Iterable[str], to: "queue.SimpleQueue[str]") -> None:
    """An empty line marks the end."""
    for line in lines:
        to.put(line)
    to.put("")


class _Process:
    def __init__(self) -> None:
        budget.reserve(_BYTES_TO_START)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the caller, who then kills it.
        )
        budget.helpers.add(self._child.pid)
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reader = threading.Thread(target=_forward, args=(self._child.stdout, self._lines), daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, query: str, effort: int) -> Reply:
        print(json.dumps([query, effort]), file=self._child.stdin, flush=True)
        while True:
            with suppress(queue.Empty):
                line = self._lines.get(timeout=_LOOK_EVERY)
                return Reply(*json.loads(line)) if line else Reply("unknown", {})  # z3 can crash.
            budget.consult()

    def kill(self) -> None:
        budget.helpers.discard(self._child.pid)
        self._child.kill()
        self._reader.join()
        with suppress(BrokenPipeError), self._child:  # Leaving it closes the pipes, and waits.
            pass


_idle: dict[int, list[_Process]] = {}  # By the number of the process that started them, since a fork copies this.


def ask(query: str, effort: int) -> Reply:
    """z3's answer to an SMT-LIB query, within `effort` of its own units of work. Raises OutOfBudget."""
    budget.consult()
    idle = _idle.setdefault(os.getpid(), [])
    try:
        process = idle.pop()
    except IndexError:
        process = _Process()
    if not process.alive:
        process.kill()
        process = _Process()
    try:
        reply = process.ask(query, effort)
    except BaseException:
        process.kill()
        raise
    idle.append(process)
    return reply


@atexit.register
def _kill_idle() -> None:
    for process in _idle.pop(os.getpid(), []):
        process.kill()


def _solve(query: str, effort: int) -> Reply:
    import z3

    solver = z3.Solver(ctx=z3.Context())
    solver.from_string(query)
    solver.set(rlimit=effort)
    if (status := solver.check()) != z3.sat:
        return Reply(str(status), {})
    model = solver.model()
    values = {name.name(): model[name] for name in model.decls() if name.arity() == 0}
    near = {name: value.approx(40) if z3.is_algebraic_value(value) else value for name, value in values.items()}
    return Reply("sat", {name: value.as_string() for name, value in near.items()})


def _serve() -> None:
    """Answer queries until the caller is gone, and then stop at once, even in the middle of one."""
    queries: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            queries.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        print(json.dumps(_solve(*json.loads(queries.get()))), flush=True)


if __name__ == "__main__":
    _serve()
