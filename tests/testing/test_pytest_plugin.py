"""The plugin, through real runs of pytest in a project of its own."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

CASES = Path(__file__).parents[1] / "cases"
PD = (CASES / "pd-100-hz.toml").read_text().replace("15 * omega", "gain * omega") + "\n[define]\ngain = 15\n"
HALVING = """
[state]
x = [-2, 2]
[step]
x = "x / 2"
[task]
lyapunov = "abs(x)"
goal = "abs(x) <= 0.1"
start = { x = [-1, 1] }
"""
IMPORTS = """
import sys

def pytest_terminal_summary(terminalreporter):
    ours = sorted(name for name in sys.modules if name.startswith("safeagent."))
    heavy = [name for name in ("numpy", "numba", "sympy", "pydantic") if name in sys.modules]
    terminalreporter.line(f"heavy: {heavy}; ours: {ours}")
"""


class Project:
    def __init__(self, root):
        self.root = root
        self.write("conftest.py", IMPORTS)

    def write(self, name, text):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(text)

    def list(self, *lines):
        self.write("pytest.ini", "\n    ".join(["[pytest]\ntestpaths = tests\nsafeagent_files =", *lines]))

    def run(self, *options):
        """For each test, None if it passed, and otherwise what it printed."""
        (results := self.root / "results.xml").unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", f"--junitxml={results}", *options]
        self.done = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
        found = {f"{case.get('classname')} {case.get('name')}": case.findtext("failure") for case in cases}
        assert len(found) == len(cases)
        return found


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_gain_raised_in_a_config_file_fails_a_test_that_passed(project):
    project.write("tests/test_pd.toml", PD)
    project.write("gains.toml", "gain = 15")
    project.list("tests/test_pd.toml --define gains.toml")
    name = "tests.test_pd.toml proved[--define gains.toml]"
    assert project.run() == {name: None}
    assert "safeagent.prove.verification" in project.done.stdout

    assert project.run() == {name: None}
    # The checker confirmed the kept proof, and the prover never loaded.
    assert "safeagent.prove.verification" not in project.done.stdout

    project.write("gains.toml", "gain = 80")  # Sampling at 100 Hz is unstable above 2 / (3 * 0.01).
    failure = project.run("--safeagent-reports=reports")[name]
    assert "refuted: pd-100-hz" in failure
    assert "At theta = " in failure
    assert "Refuted" in next((project.root / "reports").glob("test_pd-*.html")).read_text()


def test_each_outcome_of_a_file_is_a_result_of_its_own(project):
    project.write("tests/test_halving.toml", HALVING)
    project.write("tests/test_typo.toml", HALVING.replace("goal", "gaol"))
    project.write("tests/test_data.toml", '[server]\nstate = "running"\n')
    project.write("tests/gains.toml", HALVING)
    project.write("models/halving.toml", HALVING)
    project.write("models/car.toml", (CASES / "pendulum-mea.toml").read_text())
    project.list(
        "models/h*.toml --min-level 1 --min-region 0.45 --min-delta 0.04",
        "models/h*.toml --min-region 0.55",
        "models/car.toml --timeout 1e-6",
    )
    found = project.run("-p", "no:cacheprovider")
    assert found.pop("tests.test_halving.toml proved") is None
    assert "unknown key gaol. Did you mean goal?" in found.pop("tests.test_typo.toml proved")
    assert found.pop("models.halving.toml proved[--min-level 1 --min-region 0.45 --min-delta 0.04]") is None
    assert "below min_region = 0.55" in found.pop("models.halving.toml proved[--min-region 0.55]")
    assert "unknown: pendulum-mea" in found.pop("models.car.toml proved[--timeout 1e-6]")
    assert not found
    assert "Traceback" not in project.done.stdout


DATA = [
    '[state]\nname = "Ohio"\nposition = [40, -83]\n',
    'state = { open = true }\n[task]\ngoal = "ship it"\n[flow]\nnext = "review"\n',
    'state.position = [0, 0]\n[task]\ngoal = "reach the position"\n[step]\nposition = [0, 1]\n',
    '[[claims]]\nsub = "alice"\nshow = true\n',
    "[results]\nlyapunov = 0.9\n",
    "[state]\nbroken on purpose\n",
]
MISTYPED = [
    HALVING.replace("[state]", "[stat]"),
    HALVING.replace("[step]", "[stepp]").replace("lyapunov", "lyapunow"),
    HALVING.replace("[task]", "[tsak]"),
    HALVING.replace('"x / 2"', "x / 2"),
    '[state]\nx = [0, 1]\n[[claims]]\nshow = "x >= 0"\n',
    "state = { x = [0, 1] }\nstep = { x = 0 }\n[task]\n",
    'state.M = { shape = [1, 1], range = [0, 1] }\nstep.M = [["2 * M[0,0]"]]\ntask.start.M = 1\n',
]


def test_data_files_are_left_alone_and_mistyped_formulations_are_not(project):
    for kind, texts in (("data", DATA), ("model", MISTYPED)):
        for k, text in enumerate(texts):
            project.write(f"test_{kind}_{k}.toml", text)
    for encoding in ("utf-16", "utf-8-sig"):
        (project.root / f"test_model_{encoding}.toml").write_text(HALVING, encoding, newline="\r\n")
    project.run("--collect-only", "-q")
    assert "test_data" not in project.done.stdout
    assert project.done.stdout.count("::proved") == len(MISTYPED) + 2


def test_a_file_named_on_the_command_line_is_collected(project):
    project.write("pd-100-hz.toml", PD)
    project.run("pd-100-hz.toml", "--collect-only", "-q")
    assert "pd-100-hz.toml::proved" in project.done.stdout


def test_other_projects_load_nothing_but_the_plugin(project):
    project.write("test_plain.py", "def test_sum(): assert 1 + 1 == 2")
    assert project.run() == {"test_plain test_sum": None}
    ours = [f"safeagent.{name}" for name in ("floating", "notebook", "pytest_plugin")]
    assert f"heavy: []; ours: {ours}" in project.done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [("missing.toml", "no file matches missing.toml"), ("conftest.py --min-dleta 1", "--min-dleta")],
)
def test_a_wrong_line_stops_the_run(project, line, message):
    project.list(line)
    project.run()
    assert project.done.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in project.done.stderr
