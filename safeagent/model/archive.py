"""What has been learned, on disk: a zip of numpy arrays and a JSON header. Reading one runs no code."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically

FORMAT = 1
MAX_BYTES = 4_000_000_000
MAX_HEADER_BYTES = 250_000_000  # It may hold a certificate.
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_BAD_CONTENT = (ValueError, LookupError, TypeError, OverflowError, MemoryError, SyntaxError, TokenError)


def write_archive(path: str | Path, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.json", json.dumps({"kind": kind, "format": FORMAT, **header}, indent=1))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    write_atomically(path, buffer.getvalue())


def read_archive(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file of this kind. Raises ModelError for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES // 10**9} GB")
            if archive.getinfo("header.json").file_size > MAX_HEADER_BYTES:
                raise ValueError(f"its header is beyond the limit of {MAX_HEADER_BYTES // 10**6} MB")
            header = json.loads(archive.read("header.json"))
            if not isinstance(header, dict) or header["kind"] != kind:
                raise ValueError("it is another kind of file")
            if header["format"] != FORMAT:
                raise ValueError(f"it has format {header['format']} and this release reads {FORMAT}; upgrade safeagent")
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return header, {n[:-4]: np.lib.format.read_array(archive.open(n), allow_pickle=False) for n in names}
    except (*_BAD_ZIP, *_BAD_CONTENT) as error:
        raise ModelError(f"cannot read it as a {kind} ({error}). Check the path, or save it again.") from None


def restore(fresh: Mapping[str, np.ndarray], saved: Mapping[str, np.ndarray]) -> None:
    """Copy saved arrays over fresh ones. Kernels check no bounds, so each must have the shape that they expect."""
    for name, array in fresh.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (array.shape, array.dtype):
            raise ModelError(f"its array {name} does not fit its settings, so the file is damaged. Save it again.")
        array[...] = saved[name]
