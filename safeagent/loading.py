"""From a path or a built-in name to a formulation."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safeagent import domains
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.formulation import Formulation, require_defined
from safeagent.model.storage import read_toml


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
        if not path.exists() and not path.suffix:
            raise ModelError(f"there is no such file or built-in formulation. {suggest(str(source), domains.NAMES)}")
        if path.suffix.lower() == ".py":
            return _run(path).define(constants)
        tables = {"name": path.stem} | read_toml(path)
        if constants and isinstance(own := tables.get("define", {}), dict):
            require_defined(constants, own)
            tables["define"] = own | constants
        if isinstance(files := tables.get("networks"), dict):
            from safeagent.model.networks import Network

            tables["networks"] = {name: Network.from_onnx(path.parent / str(file)) for name, file in files.items()}
        return Formulation(**tables)


def read_constants(path: str | Path) -> dict[str, Any]:
    """The constants of a config file: `name = value` lines, alone or under [define]."""
    with located(str(path)):
        tables = read_toml(path)
    nested = tables.pop("define") if isinstance(tables.get("define"), dict) else {}
    return tables | nested


def _run(path: Path) -> Formulation:
    try:
        formulation = runpy.run_path(str(path)).get("formulation")
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"running it raised {type(error).__name__}: {error}") from error
    if not isinstance(formulation, Formulation):
        raise ModelError("a Python file must define `formulation = safeagent.Formulation(...)`.")
    return formulation
