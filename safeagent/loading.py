"""From a path or a built-in name to a formulation."""

import os
import runpy
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from safeagent import domains
from safeagent.budget import OutOfBudget
from safeagent.floating import ieee
from safeagent.model import syntax
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.formulation import Formulation, merged, require_defined
from safeagent.model.networks import Network
from safeagent.model.storage import MAX_TEXT_BYTES, read_bytes, read_toml

_OTHER_FILES = {
    ".cert": "this is a certificate, not a formulation. Use `safeagent check`, or give it as --certificate.",
    ".onnx": 'this is a network, not a formulation. Name it in one, under [networks]: V = "file.onnx".',
}


@ieee()
def load(source: str | Path, define: Mapping[Any, Any] | str | Path | None = None) -> Formulation:
    """Read a `.toml` file, run a `.py` file that defines `formulation`, or build a built-in formulation.

    `define` overrides definitions: a mapping, or the path of a TOML file of `name = value` lines.
    A TOML file never runs code. Raises ModelError with the file, the key and the cause.
    """
    constants = (
        read_constants(define) if isinstance(define, str | Path) else {str(k): v for k, v in (define or {}).items()}
    )
    path = Path(source)
    with located(str(source)):
        if str(source) in domains.NAMES:
            return domains.build(str(source)).define(constants)
        if not path.suffix and not os.path.exists(path):
            known = [*domains.NAMES, *([f"{source}.toml"] if os.path.exists(f"{source}.toml") else [])]
            raise ModelError(f"there is no such file or built-in formulation. {suggest(str(source), known)}")
        if path.suffix.lower() in _OTHER_FILES:
            raise ModelError(_OTHER_FILES[path.suffix.lower()])
        if path.suffix.lower() == ".py":
            return _run(path).define(constants)
        if not (tables := read_toml(path)):
            raise ModelError("the file is empty. `safeagent init` writes one to start from.")
        tables = {"name": path.stem} | tables
        if constants and isinstance(own := tables.get("define", {}), dict):
            require_defined(constants, own)
            tables["define"] = merged("define", own, constants)
        if isinstance(files := tables.get("networks"), dict):
            tables["networks"] = {name: _network(name, file, path.parent) for name, file in files.items()}
        return Formulation(**tables)


def read_constants(path: str | Path) -> dict[str, Any]:
    """The constants of a config file: `name = value` lines, alone or under [define]."""
    with located(str(path)):
        tables = read_toml(path)
        nested = tables.pop("define") if isinstance(tables.get("define"), dict) else {}
        for name, value in (tables | nested).items():
            if isinstance(value, dict) or (name in tables and name in nested):
                raise ModelError(f"{name}: give each constant once, as name = value, alone or under [define].")
            with located(name):
                syntax.read(value if isinstance(value, str) else "0")
    return tables | nested


def _network(name: str, entry: Any, folder: Path) -> Any:
    """The network in the file that `entry` names. One that `save` wrote out in full stays as it is."""
    if isinstance(entry, dict) and "layers" in entry:
        return entry
    options = entry if isinstance(entry, dict) else {"file": entry}
    file = options.get("file")
    with located(f"networks.{name}"):
        if unknown := [key for key in options if key not in ("file", "outputs")]:
            raise ModelError(f"unknown key {unknown[0]:.80}. {suggest(unknown[0], ['file', 'outputs'])}")
        if not isinstance(file, str) or not file.isprintable():
            raise ModelError('expected a path in quotes, with forward slashes: "nets/V.onnx".')
        return Network.from_onnx(folder / file, options.get("outputs"))


def _run(path: Path) -> Formulation:
    """Run a file as Python would, so that it can import its neighbours. What it prints is not our output."""
    read_bytes(path, MAX_TEXT_BYTES)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            formulation = runpy.run_path(str(path)).get("formulation")
    except (ModelError, OutOfBudget):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"line {lines[-1]}" if lines else "running it"
        raise ModelError(f"{place} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(formulation, Formulation):
        raise ModelError("a Python file must define `formulation = safeagent.Formulation(...)`.")
    return formulation
