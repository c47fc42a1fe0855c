"""The certificate file: JSON with a format number and a checksum. The same proof gives the same bytes."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from safeagent.certificate.fields import InvalidCertificate, entries
from safeagent.model import graph as g
from safeagent.model.document import explain
from safeagent.model.errors import located
from safeagent.model.formulation import Formulation
from safeagent.model.storage import read_text, write_atomically

T = TypeVar("T")

FORMAT = 2
KIND = "safeagent certificate"
MAX_BYTES = 200_000_000
MAX_ENTRIES = 100_000_000  # In all arrays together, counted before any is unpacked.
_HEAD = ("kind", "format", "sha256")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(body: Any) -> str:
    return hashlib.sha256(_compact(body).encode()).hexdigest()


def digest(value: Any) -> str:
    found = hashlib.sha256()

    def spelled(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            found.update(np.ascontiguousarray(part).data)
            return [part.dtype.str, part.shape]
        if dataclasses.is_dataclass(part):
            return [type(part).__name__, *(getattr(part, field.name) for field in dataclasses.fields(part))]
        if isinstance(part, g.Expr):
            return g.encode([part])
        if isinstance(part, Fraction):
            return f"{part.numerator:x}/{part.denominator:x}"
        return part.tables() if isinstance(part, Formulation) else part.item()

    found.update(json.dumps(value, default=spelled).encode())
    return found.hexdigest()


def dumps(certificate: Any) -> bytes:
    body = _adapter(type(certificate)).dump_python(certificate, mode="json")
    fields = {"kind": KIND, "format": FORMAT, "sha256": _checksum(body)} | body
    lines = [
        f'"{key}": {json.dumps(v, indent=1) if key == "formulation" else _compact(v)}' for key, v in fields.items()
    ]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def loads(text: str | bytes, kind: type[T]) -> T:
    counts: list[int] = []

    def counted(table: dict[str, Any]) -> dict[str, Any]:
        counts.append(entries(table) or 0)
        return table

    try:
        body = json.loads(text, object_hook=counted)
        checksum = _checksum({k: v for k, v in body.items() if k not in _HEAD}) if isinstance(body, dict) else None
    except (ValueError, RecursionError) as error:
        raise InvalidCertificate(f"this is not a certificate, or it is damaged or cut short ({error}).") from None
    if not isinstance(body, dict) or body.pop("kind", None) != KIND:
        raise InvalidCertificate("this is not a certificate. Write one with `safeagent verify FILE --out CERT`.")
    if "verdict" in body:
        raise InvalidCertificate(f"this file holds no proof: the verdict was {body['verdict']}.")
    if (version := body.pop("format", None)) not in range(1, FORMAT + 1):
        raise InvalidCertificate(f"it has format {version}, and this release reads up to {FORMAT}. Upgrade safeagent.")
    if body.pop("sha256", None) != checksum:
        raise InvalidCertificate("the certificate is damaged: its checksum does not match. Prove it again.")
    if sum(counts) > MAX_ENTRIES:
        raise InvalidCertificate(
            f"its arrays are beyond the limit of {MAX_ENTRIES:,} numbers. Prove it with fewer cells."
        )
    if version == 1:
        _name_the_chance(body)
    try:
        return _adapter(kind).validate_python(body)
    except ValidationError as error:
        raise InvalidCertificate(f"the certificate is malformed: {explain(error)}") from None


def _name_the_chance(body: dict[str, Any]) -> None:
    """In format 1, a proof for small noise stood under the plain name of its property. It is now asked for by name."""
    with suppress(LookupError, TypeError, AttributeError):  # Validation says what is malformed.
        if body["deviations"] is not None:
            task = body["formulation"]["task"]
            unnamed = "reaches" if "goal" in task else "approaches" if "decay" in task else "remains"
            task["property"] = task.get("property", unnamed) + "_by_chance"


def save_failure(verdict: str, path: str | Path, details: dict[str, Any]) -> None:
    """Put a record of a failed proof where a certificate was asked for, so that an older one cannot pass for it."""
    kept = {key: details.get(key) for key in ("reason", "counterexample", "action")}
    write_atomically(path, json.dumps({"kind": KIND, "format": FORMAT, "verdict": verdict} | kept, indent=1).encode())


def load(path: str | Path, kind: type[T]) -> T:
    with located(str(path)):
        text = read_text(path, MAX_BYTES)
    try:
        return loads(text, kind)
    except InvalidCertificate as error:
        raise InvalidCertificate(f"{path}: {error}") from None
