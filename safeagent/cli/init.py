"""`safeagent init`."""

import os
import shlex
from pathlib import Path

from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically

STARTER = """\
# A cart that must park at x = 0 without hitting a wall. Replace it with your own system, a table at a time.
#
# Expressions are Python's: + - * / ** %, comparisons, and, or, not, `a if c else b`, pi, abs, min, max, clip,
# sqrt, exp, log, sin, cos, tan, tanh, ... Numbers are exact, so 0.1 is one tenth.

[state]                       # The range of each state.
x = [-2, 2]                   # An angle: { range = ["-pi", "pi"], periodic = true }
v = [-2, 2]                   # A count:  { range = [0, 9], integer = true }
                              # A vector: { shape = [3], range = [-1, 1] }, with numpy's @, norm, sum and all

[input]                       # The proof shows that no action asks for more than this.
force = ["-limit", "limit"]

[uncertain]                   # Any value in range, at any time. Leave this table out if the model is exact.
wind = [-0.01, 0.01]

[define]                      # Constants and shorthands. Override one with --set gain=3.
limit = 3
gain = 1
drag = 0.2
"pd(k)" = "clip(-k * x - 2 * k * v, -limit, limit)"

[flow]                        # The derivative of each state. For a map, write its next value under [step].
x = "v"
v = "force - drag * v + wind"

[timing]
period = 0.05                 # The controller reads the state this often, and holds its input in between.
duration = 0.5                # An action lasts this long.

[task]
goal = "x**2 + v**2 <= 0.04"  # Without a goal, the task is to stay safe for ever.
safe = "x <= 1.5"
start = { x = [-1, 1], v = 0 }
# Some action must always lower this. If you have none, remove it and run `safeagent synthesize`.
lyapunov = "1.5 * x**2 + x * v + v**2 / 2"

[actions]                     # What the agent chooses from. Each is a feedback law, and not all need to be safe.
gentle = { force = "pd(gain)" }
firm = { force = "pd(2 * gain)" }
coast = { force = 0 }

[cost]                        # What search and learning minimise. By default, the time taken.
rate = "1 + force**2"
"""


def init(file: Path = Path("model.toml")) -> int:
    """Write a commented starter file, which is proved as it stands.

    Args:
        file: The .toml file to write. It must not exist yet.
    """
    if file.suffix.lower() != ".toml":
        raise ModelError(f"{file}: a formulation file ends in .toml. Try {file}.toml.")
    if os.path.lexists(file):
        raise ModelError(f"{file} exists already, and was left as it is. Give another name.")
    write_atomically(file, STARTER.encode())
    print(f"Wrote {file}. Prove it with:\n  safeagent verify {shlex.quote(str(file))} --report report.html")
    return 0
