"""Formulation files as tests. Pytest loads this for every project, so it imports nothing more until it has one."""

from __future__ import annotations

import argparse
import re
import shlex
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pytest

_NAME = re.compile(r"[^\W\d]\w*")
_KEY = re.compile(r"^[^\w\n#]*(\w+)[ \t\"']*[\]=.]", re.M)  # Of a table or an entry, also in broken TOML.
_FLOORS = {"min_delta": float, "min_level": float, "min_region": float, "max_steps": int}


class _Entry(NamedTuple):
    """One test of a file: the options after its name in `safeagent_files`."""

    label: str
    options: argparse.Namespace


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--set", action="append", default=[])
        for name, kind in ({"define": str, "certificate": str, "timeout": float, "jobs": int} | _FLOORS).items():
            self.add_argument(f"--{name.replace('_', '-')}", type=kind)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_LISTED = pytest.StashKey[dict[Path, list[_Entry]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "safeagent_files",
        "formulation files to prove, one pattern a line, each with any of --define FILE, --set NAME=VALUE, "
        "--min-delta, --min-level, --min-region, --max-steps, --timeout, --jobs and --certificate FILE",
        type="linelist",
    )
    parser.getgroup("safeagent").addoption(
        "--safeagent-reports", metavar="DIR", help="write an HTML report here for each formulation that fails"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "safeagent: the proof of a formulation file")
    listed = config.stash[_LISTED] = {}
    for line in config.getini("safeagent_files"):
        try:
            pattern, *words = shlex.split(line)
            entry = _Entry(" ".join(words), _Parser().parse_args(words))
            whole = config.rootpath / pattern
            paths = [whole] if whole.is_file() else sorted(filter(Path.is_file, config.rootpath.glob(pattern)))
        except (ValueError, NotImplementedError) as error:
            raise pytest.UsageError(f"safeagent_files: {line}: {error}") from None
        if not paths:
            raise pytest.UsageError(f"safeagent_files: no file matches {pattern} in {config.rootpath}.")
        for path in paths:
            listed.setdefault(path.resolve(), []).append(entry)
    # A run of everything includes the listed files, even those outside `testpaths`.
    if listed and config.args_source is not config.ArgsSource.ARGS and config.invocation_params.dir == config.rootpath:
        config.args = [*config.args, *map(str, listed)]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> FormulationFile | None:
    listed = parent.config.stash[_LISTED]
    entries = listed.get(file_path.resolve()) if listed else None
    if entries is None and file_path.suffix == ".toml":
        named = file_path.name.startswith("test_") or parent.session.isinitpath(file_path)
        if named and _is_formulation(file_path):
            entries = [_Entry("", _Parser().parse_args([]))]
    return FormulationFile.from_parent(parent, path=file_path, entries=entries) if entries else None


def _is_formulation(path: Path) -> bool:
    """Other projects keep data in files named test_*.toml, where `state`, `task` or `flow` mean something else.

    A formulation with a typing error must still fail, so any one of several signs is enough.
    """
    import tomli

    try:
        text = path.read_bytes().replace(b"\0", b"").decode("utf-8-sig", "ignore")  # Also if it was saved as UTF-16.
        tables = tomli.loads(text)
    except OSError:
        return False
    except (ValueError, RecursionError):
        keys = set(_KEY.findall(text))
        asks = "task" in keys and bool(keys & {"flow", "step"})
        return "state" in keys and (asks or "lyapunov" in keys or {"claims", "show"} <= keys)

    def table(name: str) -> dict[str, Any]:
        return found if isinstance(found := tables.get(name), dict) else {}

    def reads_a_state(entry: Any) -> bool:
        return isinstance(entry, str) and not ranged.isdisjoint(_NAME.findall(entry))

    ranged = {name for name, entry in table("state").items() if _is_range(entry)}
    task, dynamics, claims = table("task"), table("flow") | table("step"), tables.get("claims")
    conditions = [task.get("goal"), task.get("safe")]
    conditions += [claim.get("show") for claim in claims if isinstance(claim, dict)] if isinstance(claims, list) else []
    moved = [entry for name, entry in dynamics.items() if name in ranged]
    formulas = list(_texts(moved))
    compared = [entry for entry in conditions if isinstance(entry, str) and re.search("[<>≤≥]|==", entry)]
    signs = (
        isinstance(task.get("lyapunov"), str) and bool(ranged or dynamics),
        any(map(reads_a_state, formulas)) or (bool(moved) and "task" in tables and bool(formulas or not task)),
        any(map(reads_a_state, compared)) or (bool(ranged and compared) and bool(moved or "define" in tables)),
    )
    return any(signs)


def _texts(entry: Any) -> Iterator[str]:
    """Also those within lists, as the dynamics of an array may be."""
    if isinstance(entry, str):
        yield entry
    for element in entry if isinstance(entry, list) else ():
        yield from _texts(element)


def _is_range(entry: Any) -> bool:
    if isinstance(entry, dict):
        return "range" in entry or "low" in entry
    return isinstance(entry, list) and len(entry) == 2


class FormulationFile(pytest.File):
    def __init__(self, *, entries: list[_Entry], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.entries = entries

    def collect(self) -> Iterator[Proof]:
        for label, options in dict(self.entries).items():
            yield Proof.from_parent(self, name=f"proved[{label}]" if label else "proved", options=options)


class Proof(pytest.Item):
    def __init__(self, *, options: argparse.Namespace, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = options
        self.add_marker("safeagent")

    def runtest(self) -> None:
        from safeagent.cli.common import assignments
        from safeagent.loading import read_constants
        from safeagent.model.errors import ModelError
        from safeagent.testing.proofs import ProofFailure, assert_proved

        options, root, cache = self.options, self.config.rootpath, getattr(self.config, "cache", None)
        name = f"{self.path.stem}-{zlib.crc32(self.nodeid.encode()):08x}"
        try:
            constants = read_constants(root / options.define) if options.define else {}
            verdict = assert_proved(
                self.path,
                constants | assignments("--set", options.set),
                timeout=options.timeout,
                jobs=options.jobs,
                certificate=options.certificate and root / options.certificate,
                cache=cache and cache.mkdir("safeagent") / f"{name}.cert",
                **{floor: getattr(options, floor) for floor in _FLOORS},
            )
        except ModelError as error:
            raise pytest.fail.Exception(f"error: {error}", pytrace=False) from None
        except ProofFailure as failure:
            raise pytest.fail.Exception("\n".join([str(failure), *self._next(failure, name)]), pytrace=False) from None
        self.user_properties += [("delta", verdict.delta), ("step_bound", verdict.step_bound)]
        if verdict.certificate.deviations is not None:
            self.warn(pytest.PytestWarning("proved only with some probability: this is not a sure guarantee."))

    def _next(self, failure: Any, name: str) -> Iterator[str]:
        """Where to look next."""
        if failure.verdict is None:
            return
        if folder := self.config.getoption("safeagent_reports"):
            from safeagent.report import save_report

            save_report(failure.verdict, path := self.config.invocation_params.dir / folder / f"{name}.html")
            yield f"Report: {path}"
        else:
            yield "For maps and the trajectory, add --safeagent-reports=DIR."

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}::{self.name}"
