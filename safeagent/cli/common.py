"""What the commands share: their common options, their output and their progress bars."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

if TYPE_CHECKING:
    from safeagent.model.formulation import Formulation

PROVED, REFUTED, BAD_INPUT, UNKNOWN, CRASHED = range(5)
INTERRUPTED = 130

# The options, of any command, that name a file to read or to write. `--save` may replace what `--resume` read.
_READ = ("file", "policy", "normalize", "define", "certificate", "start", "resume")
_WRITTEN = ("out", "report", "csv", "plot", "save")
_SOURCES = (".toml", ".py", ".onnx")

File = Annotated[str, Parameter(help="A .toml file, a .py file that defines `formulation`, or a built-in name.")]
Set = Annotated[
    list[str] | None, Parameter(name="--set", negative=(), help="Override a constant, as name=value. May be repeated.")
]
Define = Annotated[Path | None, Parameter(name="--define", help="A TOML file of constants to override.")]
Check = Annotated[bool, Parameter(help="Have the independent checker confirm a proof before it is reported.")]
Share = Annotated[
    float,
    Parameter(
        help="If not all the starts are proved, prove a share of them: this much, or with 1 as much as can be. "
        "--out then saves its certificate. The timeout is 100 s by default."
    ),
]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print one JSON object.")]
Flag = Annotated[bool, Parameter(negative=())]

Out = Annotated[
    Path | None,
    Parameter(help="Write the certificate here. Without a proof, an older one there is replaced by the verdict."),
]
Report = Annotated[Path | None, Parameter(help="Write a self-contained HTML report here.")]
Jobs = Annotated[int | None, Parameter(help="The number of threads. By default, one for each core.")]
Memory = Annotated[float, Parameter(help="The most memory that the process may hold, in GB.")]

Recovery = Annotated[
    int | None, Parameter(help="Also allow whatever a plan of at most this many samples can recover from.")
]
FreeSteps = Annotated[
    int | None, Parameter(help="For this many actions, allow any that stays in the certified region.")
]
Budget = Annotated[float | None, Parameter(help="Allow actions that do not descend, up to this total charge.")]
Deadline = Annotated[int | None, Parameter(help="Allow whatever can still reach the goal within this many actions.")]
Probability = Annotated[float | None, Parameter(help="Force descent only with this chance.")]


def require_usable(options: Mapping[str, Any]) -> None:
    """Before any work is done, refuse a NaN, and an output that cannot be written or would replace an input."""
    from safeagent.model.errors import ModelError
    from safeagent.model.storage import require_writable

    def paths(names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        for name in names:
            given = options.get(name)
            yield from ((name, str(path)) for path in (given if isinstance(given, list) else [given]) if path)

    for name, value in options.items():
        if isinstance(value, float) and math.isnan(value):
            raise ModelError(f"--{name.replace('_', '-')} nan: give a number.")
    taken = {os.path.realpath(path): name for name, path in paths(_READ)}
    for name, path in paths(_WRITTEN):
        place = os.path.realpath(path)
        if (place in taken and (taken[place], name) != ("resume", "save")) or place.lower().endswith(_SOURCES):
            raise ModelError(f"--{name} {path}: this would overwrite an input or another output. Choose another path.")
        require_writable(path)
        taken[place] = name


def assignments(option: str, items: list[str] | None) -> dict[str, str]:
    """The pairs in repeated `name=value` options."""
    from safeagent.model.errors import ModelError

    if bad := [item for item in items or () if "=" not in item[1:]]:
        raise ModelError(f"{option} {bad[0]}: write it as name=value, with no spaces.")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items or ())}


def overrides(set_: list[str] | None, define: Path | None) -> dict[str, Any]:
    """The constants of --define, and over them those of --set."""
    from safeagent.loading import read_constants

    return (read_constants(define) if define else {}) | assignments("--set", set_)


def open_formulation(file: str, set_: list[str] | None, define: Path | None) -> Formulation:
    from safeagent.loading import load

    return load(file, overrides(set_, define))


def emit(result: dict[str, Any]) -> None:
    """Print `result` as strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(strict(result)))


def fail(message: str, as_json: bool) -> None:
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        emit({"error": message})


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """A function that takes the share done, and draws it on standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from safeagent.compiling.first_run import watchers

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task(escape(label), total=1.0)
        kernel = bars.add_task("compiling, on the first run only", total=1.0, visible=False)
        watchers.append(lambda share: bars.update(kernel, completed=share, visible=share is not None))
        try:
            yield lambda share: bars.update(bar, completed=share)
        finally:
            watchers.pop()
