"""The `safeagent` command. Each subcommand is the function of its name in the module of its name."""

import atexit
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence

from cyclopts import App, CycloptsError, MissingArgumentError, UnusedCliTokensError

from safeagent.cli.common import BAD_INPUT, CRASHED, INTERRUPTED, fail, require_usable
from safeagent.model.errors import ModelError

_HELP = """Prove that an agent stays safe and reaches its goal, then shield it.

A command exits with 0 for proved, 1 for refuted, 2 for bad input, 3 for unknown, and 4 for a fault of its own.
"""
# A module is imported only when its command runs, so that no command pays for another's libraries.
COMMANDS = {
    "demo": "Verify, shield and learn, on the pendulum.",
    "init": "Write a commented starter file.",
    "verify": "Prove a formulation, or refute it.",
    "synthesize": "Find a proof, and the control laws if the file has none.",
    "policy": "Prove that a trained policy keeps a promise, or refute it.",
    "check": "Confirm a certificate with the independent checker.",
    "simulate": "Run one action, or replay a counterexample.",
    "search": "Find the cheapest plan.",
    "train": "Learn behind the shield.",
    "export": "Write a certificate's shield as C, or its obligations as SMT-LIB.",
}
# Imports make some 300,000 objects that live to the end. At Python's own 700, to look through them takes 0.2 s.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_ADVICE: dict[type, str] = {
    MissingArgumentError: "Put the file first, and a value after each option.",
    UnusedCliTokensError: "Give one file, and repeat an option for each of its values.",
}


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    app = App(name="safeagent", help=_HELP)
    for place, (name, summary) in enumerate(COMMANDS.items()):
        app.command(f"safeagent.cli.{name}:{name}", name=name, help=summary, sort_key=place)
    try:
        command, given, _ = app.parse_args(list(arguments), exit_on_error=False, print_error=False)
        given.apply_defaults()
        require_usable(given.arguments)
        return int(command(*given.args, **given.kwargs) or 0)
    except ValueError as error:
        from safeagent.certificate.fields import InvalidCertificate  # Not sooner, since --help needs no numpy.

        if not isinstance(error, ModelError | InvalidCertificate):
            raise
        fail(str(error), "--json" in arguments)
    except CycloptsError as error:
        advice = _ADVICE.get(type(error), "See --help.")
        fail(f"{error} {advice}", "--json" in arguments)
    return BAD_INPUT


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would otherwise spend 0.3 s on taking numba apart.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot take δ or θ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:  # As in `safeagent ... | head`. Python would try to flush again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = INTERRUPTED
    except Exception as error:  # Python's own exit code would be 1, which means refuted.
        traceback.print_exc()
        fail(f"safeagent itself failed, so nothing is decided: {error!r}", "--json" in sys.argv)
        code = CRASHED
    sys.exit(code)
