"""The kernel cache never runs stale or damaged code, and never stops a job."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from safeagent import budget
from safeagent.compiling import first_run

SOURCES = {
    "numbers": "GAIN = 2.0\nOFFSET = 1.0\nUNUSED = 0\n",
    "helpers": """
from typing import NamedTuple
from safeagent.compiling.jit import inline
from plant import numbers

class Pair(NamedTuple):
    first: float
    second: float

@inline
def same(x):
    return x

@inline
def shifted(x):
    x = same(same(x))
    return x + numbers.OFFSET
""",
    "stage": "from pathlib import Path\ndef mark(): Path(__file__).with_name('done').touch()\n",
    "main": """
from safeagent.compiling.jit import kernel
from plant.helpers import shifted
from plant.numbers import GAIN

@kernel
def law(pair):
    return GAIN * shifted(pair.first)
""",
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """The folder of a small package, with a kernel that draws on two other modules."""
    (folder := tmp_path / "plant").mkdir()
    for name, text in {"__init__": "", **SOURCES}.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return folder


def fresh(module):
    importlib.import_module("safeagent.compiling.fingerprint")._source.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "plant"]:
        del sys.modules[name]
    return importlib.import_module(module)


def run():
    """The kernel's result after a fresh import, and whether it came from the cache."""
    law = fresh("plant.main").law
    return law(sys.modules["plant.helpers"].Pair(3.0, 5.0)), bool(law.stats.cache_hits)


def entries():
    return list(Path(sys.modules["plant.main"].law.stats.cache_path).glob("*.nbc"))


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("numbers", "GAIN = 2.0", "GAIN = 3.0", (12, False)),
        ("numbers", "OFFSET = 1.0", "OFFSET = 2.0", (10, False)),
        ("helpers", "x + numbers", "x - numbers", (4, False)),
        ("helpers", "first: float\n    second", "second: float\n    first", (12, False)),
        ("numbers", "UNUSED = 0", "UNUSED = 1", (8, True)),
    ],
)
def test_a_kernel_is_compiled_again_exactly_when_something_in_it_changes(plant, module, old, new, expected):
    assert run() == (8, False)
    (plant / f"{module}.py").write_text(SOURCES[module].replace(old, new))
    assert run() == expected


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:999] + bytes(100) + data[1099:]]
)
def test_a_damaged_entry_is_replaced(plant, damage):
    run()
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [(8, False), (8, True)]


def test_a_cache_that_cannot_be_read_or_written_is_done_without(plant):
    run()
    (entry,) = entries()
    entry.unlink()
    entry.mkdir()
    assert run() == (8, False) and set(entry.parent.iterdir()) == {entry, entry.with_suffix(".lock")}
    shutil.rmtree(entry.parent)
    entry.parent.touch()
    law = sys.modules["plant.main"].law
    assert law(sys.modules["plant.helpers"].Pair(3, 5)) == 8


def test_kernels_are_compiled_although_the_user_turned_numba_off(plant):
    program = """
import numba, numpy as np
from safeagent.compiling.jit import kernel
from safeagent.compiling.lanes import LANES, load, store

def double(x):
    store(x, 0, load(x, 0) * 2)
    return np.zeros(1) + x[0]

assert kernel(double)(np.ones(LANES)) == 2
assert numba.njit(double) is double
"""
    (plant / "script.py").write_text(program)
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "plant.script"], env=environment, check=True)


def test_compiling_is_charged_to_no_budget_and_is_reported(plant, monkeypatch):
    readings = []
    monkeypatch.setattr(first_run, "watchers", [lambda share: readings.append((share, budget.now()))])
    assert run() == (8.0, False)
    shares, times = zip(*readings, strict=True)
    assert shares[0] == 0 and shares[-1] is None
    assert len(times) > 3 and len(set(times[1:-1])) == 1 and budget.now() > times[1]


def test_an_interrupt_stops_compiling_and_leaves_the_cache_sound(plant, monkeypatch):
    pending = [signal.SIGINT]
    monkeypatch.setattr(first_run, "watchers", [lambda share: share and pending and signal.raise_signal(pending.pop())])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    with pytest.raises(KeyboardInterrupt):
        run()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert run()[0] == 8.0


def test_another_process_rehearses_only_if_something_must_be_compiled(plant):
    for cached in (False, True):
        with first_run.ahead(fresh("plant.stage").mark):
            assert run() == (8.0, cached)
            while not cached and not (plant / "done").exists():
                time.sleep(0.05)
        assert (plant / "done").exists() != cached
        (plant / "done").unlink(missing_ok=True)
