"""Reading and writing whole files."""

import os
import re
import shutil
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Any

import tomli

from safeagent.model.errors import ModelError

MAX_TEXT_BYTES = 20_000_000
MAX_KEYS = 100_000
_CHUNK = 2**16
_LONG_WORD = re.compile(r"(?<![\d_])[\d_]{100000}|\b0x\w{100000}")  # TOML's pattern takes 130 bytes for each digit.
_TOML_ADVICE = {
    r"\x00": "Save the file with the UTF-8 encoding.",
    r"\r": "Save the file with LF or CRLF line endings.",
    r"[\xa0\u2000-\u200f\u202f\ufeff]": "Retype this line: it has an invisible character that is not a plain space.",
    r"^```": "Remove this line.",
    r"[“”„‘’]": 'Use straight quotes ("), not curly ones.',
    r"\\": "Write a path with forward slashes.",
    r"^\s*(?://|;|%)|\s//\s*[A-Za-z]": "Begin a comment with #.",
    r"=\s*\(": "Write a range or an array in square brackets, and an expression in quotes.",
    r"^[^\"']*[\u2212\u2013]": "Write a minus sign as the plain hyphen, -.",
    r"^[^=\"']*(?:[^\x00-\x7f]|\(|\w\[)[^=]*=": 'Put a key in quotes unless it is a plain name: "θ", "f(x)", "p[0]".',
    r"\[[^\]\"']*(?:;|\d\.? +-?\d)": "Write an array with commas, and a matrix as a list of rows: [[1, 2], [3, 4]].",
    r"=\s*-?\d+,\d+$": "Write decimals with a point: 0.5.",
    r"[=\[,]\s*-?\.\d|\d\.\s*(?:[,\]}]|$)": "Write a digit on both sides of the point: 0.5, 1.0.",
    r"=\s*(?:True|False)\b": "Write true and false in lower case.",
    r"^[^\"']*\"[^\"]*$": 'Close the quotes, or use three (""") around an expression of several lines.',
    r"^\w+'": "Under [flow], the key is the state itself, with no prime.",
    r"^[^=\"']*:|\{[^=]*:": "Write key = value.",
    r"^[^=,]*$": "Each line is a [table], a key = value, or a # comment.",
    r"": 'Anything but a plain number needs quotes, as in x = "2 * y" or ["-pi", "pi"].',
}


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            size, chunks = os.fstat(file.fileno()).st_size, []
            left = limit if size <= limit else -1
            while left >= 0 and (chunk := file.read(max(size, _CHUNK))):  # A pipe does not know its size.
                chunks.append(chunk)
                left, size = left - len(chunk), 0
    except OSError as error:
        raise ModelError(f"cannot read it ({error.strerror}). Check the path.") from None
    if left < 0:
        raise ModelError(f"the file is larger than the limit of {limit // 10**6} MB.")
    return b"".join(chunks)


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"the file is not UTF-8 (see line {line}). Save it with the UTF-8 encoding.") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    """The tables of a TOML file, with decimals kept exact."""
    text = read_text(path)
    if len(text) > MAX_KEYS and (text.count("=") > MAX_KEYS or _LONG_WORD.search(text)):
        raise ModelError(f"the file is beyond the limit of {MAX_KEYS} keys, or has a number that is far too long.")
    try:
        return tomli.loads(text, parse_float=Decimal)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n", error.lineno)[error.lineno - 1].removesuffix("\r")
        line = (line[: error.colno] + line[error.colno :].partition("#")[0]).strip(" \t")
        advice = next(sentence for pattern, sentence in _TOML_ADVICE.items() if re.search(pattern, line[:200]))
        if error.msg.startswith("Cannot"):
            advice = "Give each key and each table once, and head each claim with [[claims]]."
        elif error.msg.startswith("Unclosed") and not re.search(r"\d\.(?!\d)|;|\d +-?\d", line):
            advice = "Close each bracket, put commas between the entries, and put expressions in quotes."
        raise ModelError(f"not valid TOML: {error}, in {line[:100]!r}. {advice}") from None
    except (ValueError, ArithmeticError, RecursionError):
        raise ModelError("not valid TOML: a number is too long, or tables or lists are nested too deeply.") from None


def require_writable(path: str | Path) -> None:
    """Find out before a long job, and not after it, that its result could not be saved."""
    target = Path(os.path.realpath(path))
    nearest = next(place for place in (target, *target.parents) if os.path.exists(place))
    if os.path.isdir(target):
        raise ModelError(f"{path}: cannot write it (it is a folder). Name a file.")
    if nearest != target and not os.path.isdir(nearest):
        raise ModelError(f"{path}: cannot write it ({nearest.name} is not a folder). Choose another path.")
    if not os.access(nearest, os.W_OK):
        raise ModelError(f"{path}: cannot write it (permission denied). Choose another path.")


def write_atomically(path: str | Path, data: bytes) -> None:
    """After this, `path` holds either all of `data` or whatever it held before, and has the permissions it had."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe is written to, never replaced.
            Path(path).write_bytes(data)
            return
        require_writable(path)
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"{path}: cannot write it ({error.strerror}). Choose another path.") from None
