"""Every file in examples/ runs with no arguments, from a directory of its own."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from safeagent import cli

EXAMPLES = sorted(
    path for path in (Path(__file__).parents[1] / "examples").iterdir() if path.suffix in (".py", ".toml")
)
COMMANDS = {
    "proved": ("verify", 0),
    "refuted": ("verify", 1),
    "unknown": ("verify", 3),
    "synthesized": ("synthesize", 0),
}


def run_script(path):
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    return 0


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs(path, tmp_path, monkeypatch):
    text = path.read_text(encoding="utf-8")
    if needs := re.match(r"# needs: (\w+)", text):
        pytest.importorskip(needs[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    monkeypatch.syspath_prepend(path.parent)
    if path.name.startswith("test_"):
        options = ["-q", "-o", f"cache_dir={tmp_path}", "--hypothesis-seed=0"]
        assert subprocess.run([sys.executable, "-m", "pytest", *options, str(path)]).returncode == 0
    elif path.suffix == ".toml":
        expected = re.match(r"# expect: (\w+)", text)
        command, code = COMMANDS[expected[1] if expected else "proved"]
        assert cli.run([command, str(path)]) == code
    else:
        assert run_script(path) == 0
