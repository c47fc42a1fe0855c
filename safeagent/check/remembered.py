"""Which certificates have been checked, by the digest of their content, so that a shield need not check one again.

Digests are kept for the life of the process. Those that a shield asked about are also kept in the user's cache folder,
as empty files, apart for each version of the code that checked them.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from safeagent.certificate import Certificate

_BELIEVED = ("check", "certificate", "compiling", "model")

_checked: set[str] = set()


@cache
def _version() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.glob("*.py"), *(p for room in _BELIEVED for p in (package / room).rglob("*.py"))]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "safeagent"


def _entry(digest: str) -> Path:
    return cache_folder() / "checked" / _version() / digest


def note(certificate: Certificate) -> None:
    _checked.add(certificate.digest())


def store(certificate: Certificate) -> None:
    """If the folder cannot be written, the next process checks it again."""
    with suppress(OSError):
        entry = _entry(certificate.digest())
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()


def knows(certificate: Certificate) -> bool:
    digest = certificate.digest()
    return digest in _checked or os.path.exists(_entry(digest))
