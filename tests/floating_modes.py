"""Puts a test's thread in the floating-point modes that other libraries leave behind, on Linux."""

import ctypes
import platform
import struct
import sys
from contextlib import contextmanager

# Where fenv_t keeps the control register (MXCSR, FPCR), and the bits of each mode in it.
_OFFSET, _BITS = {
    ("linux", "x86_64"): (
        28,
        {
            "flush results": 0x8000,
            "flush operands": 0x40,
            "flush": 0x8040,
            "down": 0x2000,
            "up": 0x4000,
            "chop": 0x6000,
        },
    ),
    ("linux", "aarch64"): (0, {"flush": 1 << 24, "down": 2 << 22, "up": 1 << 22, "chop": 3 << 22}),
}.get((sys.platform, platform.machine()), (0, {}))
MODES = list(_BITS)


def _environment():
    buffer = ctypes.create_string_buffer(128)
    assert ctypes.CDLL(None).fegetenv(buffer) == 0
    return buffer


def current_mode():
    """The bits of the control register that any of the modes sets."""
    (control,) = struct.unpack_from("I", _environment(), _OFFSET)
    return [control & bits for bits in _BITS.values()]


@contextmanager
def in_mode(mode):
    found, changed = _environment(), _environment()
    struct.pack_into("I", changed, _OFFSET, struct.unpack_from("I", changed, _OFFSET)[0] | _BITS[mode])
    assert ctypes.CDLL(None).fesetenv(changed) == 0
    try:
        yield
    finally:
        ctypes.CDLL(None).fesetenv(found)
