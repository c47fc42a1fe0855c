"""A command imports only what its job needs. Imports are most of the time of a small job."""

import subprocess
import sys

PROGRAM = """
import sys
from safeagent.cli import run
for command in sys.argv[1:]:
    assert run(command.split()) == 0
    print("loaded:", *sys.modules)
"""
HALVING = """
state = { x = [-1, 1] }
step = { x = "x / 2" }
task = { lyapunov = "x**2", goal = "abs(x) <= 0.1", start = { x = [-0.5, 0.5] } }
"""


def test_a_command_loads_no_room_that_it_does_not_use(tmp_path):
    (tmp_path / "halving.toml").write_text(HALVING)
    commands = ["--help", f"verify {tmp_path}/halving.toml --out {tmp_path}/proof", f"check {tmp_path}/proof"]
    printed = subprocess.run([sys.executable, "-c", PROGRAM, *commands], capture_output=True, text=True, check=True)
    after_help, _, at_last = (set(line.split()) for line in printed.stdout.splitlines() if line.startswith("loaded:"))
    assert "numpy" not in after_help and "safeagent.check.checker" in at_last
    assert not at_last & {"scipy.optimize", "sympy", "z3", "safeagent.check.tube", "safeagent.check.risk"}
