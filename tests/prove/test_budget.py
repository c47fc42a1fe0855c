"""The budget stops whatever is running. Each job here would take minutes or gigabytes without it."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import safeagent as sa
from safeagent import budget
from safeagent.check.rules.program import program
from safeagent.cli import run
from safeagent.numeric.flow import Flow

LONG_ACTION = {
    "state": {"x": [-3, 3], "v": [-3, 3]},
    "flow": {"x": "v", "v": "-sin(x) - v"},
    "timing": {"period": 0.0001, "duration": 10},
    "task": {"lyapunov": "1.5 * x**2 + x * v + v**2", "goal": "x**2 + v**2 <= 0.001", "start": {"x": 1, "v": 0}},
}
ENDLESS_CELLS = """
[state]
a = [-1, 1]
b = [-1, 1]
c = [-1, 1]
d = [-1, 1]
[step]
a = "a * (0.99999 + exp(b + c + d) - exp(b)*exp(c)*exp(d))"
b = "b * (0.99999 + exp(a + c + d) - exp(a)*exp(c)*exp(d))"
c = "c * 0.99999"
d = "d * 0.99999"
[task]
lyapunov = "a**2 + b**2 + c**2 + d**2"
goal = "a**2 + b**2 + c**2 + d**2 <= 0.01"
start = { a = 0.9, b = 0, c = 0, d = 0 }
"""


def test_an_inner_budget_never_allows_more_than_the_outer_one():
    with budget.limited(100):
        with budget.limited(1e6):
            assert budget.seconds_left() <= 100
        with pytest.raises(budget.OutOfTime), budget.limited(0):
            budget.consult()
        budget.consult()
    assert budget.seconds_left() is None


def test_memory_is_refused_before_it_is_taken_and_noticed_after():
    with budget.limited(memory=5e7):
        budget.reserve(2e6)
        with pytest.raises(budget.OutOfMemory):
            budget.reserve(6e7)
        with pytest.raises(budget.OutOfMemory), budget.limited(60):
            held = [np.ones(10**7) for _ in range(4)]  # Some may fit in memory that earlier tests have freed.
            while held:
                budget.consult()


def test_the_budget_is_carried_to_threads_and_to_other_processes():
    with ThreadPoolExecutor(1) as pool, budget.limited(0):
        pool.submit(budget.consult).result()
        assert isinstance(pool.submit(budget.carried(budget.consult)).exception(), budget.OutOfTime)
        sent = pickle.dumps(budget.carried(budget.consult))
    with pytest.raises(budget.OutOfTime):
        pickle.loads(sent)()


def test_one_call_of_the_flow_kernel_is_stopped():
    core = sa.Formulation(**LONG_ACTION).core
    flow, points = Flow(program(core, core.tasks[0], core.actions[0], ()), 4096), np.ones((64, 2))
    with pytest.raises(budget.OutOfTime), budget.limited(0.2):
        flow.push(points, points)


@pytest.mark.parametrize("prove", [sa.verify, sa.synthesize, sa.largest_level])
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_very_long_action_is_stopped(prove, jobs):
    assert prove(sa.Formulation(**LONG_ACTION), 0.3, jobs=jobs).stopped == "time"


def test_z3_is_stopped_where_it_ignores_its_own_limit():
    claim = {"show": "x**997*y**2 + y**998 - 3*x*y**500 + 2 > x**3*y"}
    formulation = sa.Formulation(state=dict.fromkeys("xy", ("-inf", "inf")), claims=[claim])
    assert sa.verify(formulation, 1, method="z3").stopped == "time"
    busy = [
        child for child in psutil.Process().children() if "z3" in "".join(child.cmdline()) and child.cpu_percent(0.1)
    ]
    assert busy == []
    assert sa.verify(formulation.replace(claims=[{"show": "x**2 + 1 > x"}]), method="z3")


def test_the_command_reads_its_file_under_the_budget(tmp_path, capsys):
    (tmp_path / "slow.py").write_text("from safeagent import budget\nwhile True:\n    budget.consult()")
    arguments = [tmp_path / "slow.py", "--timeout", "0.1", "--out", tmp_path / "cert", "--json"]
    assert run(["verify", *map(str, arguments)]) == 3
    assert json.loads(capsys.readouterr().out)["stopped"] == "time"
    with pytest.raises(sa.InvalidCertificate, match="unknown"):
        sa.Certificate.load(tmp_path / "cert")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's units")
def test_the_process_stays_under_its_memory_cap(tmp_path):
    (tmp_path / "cells.toml").write_text(ENDLESS_CELLS)
    sa.verify(sa.load(tmp_path / "cells.toml"), memory=1e7)  # Compiling is no part of the measurement.
    script = (
        "import sys; from safeagent.cli import run; run(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, "verify", tmp_path / "cells.toml", "--memory", "0.45", "--jobs", "1"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert lines[0].startswith("unknown") and 1024 * int(lines[-1]) < 0.45e9
