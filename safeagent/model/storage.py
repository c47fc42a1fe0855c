"""Reading and writing whole files."""

import os
import tomllib
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Any

from safeagent.model.errors import ModelError

MAX_TEXT_BYTES = 20_000_000


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(min(limit, max(os.fstat(file.fileno()).st_size, 2**20)) + 1)
    except OSError as error:
        raise ModelError(f"cannot read it ({error.strerror}). Check the path.") from None
    if len(data) > limit:
        raise ModelError(f"the file is larger than the limit of {limit // 10**6} MB.")
    return data


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"the file is not UTF-8 (see byte {error.start}). Save it with the UTF-8 encoding.") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    """The tables of a TOML file, with decimals kept exact."""
    text = read_text(path)
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ModelError(f'not valid TOML: {error}. An expression needs straight quotes, as in x = "2 * y".') from None


def write_atomically(path: str | Path, data: bytes) -> None:
    """After this, `path` holds either all of `data` or whatever it held before."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"{path}: cannot write it ({error.strerror}). Choose another path.") from None
