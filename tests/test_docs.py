"""Every code block of the README and the manual is run, page by page, in a directory of its own.

python   is executed, in one namespace for the page. With `# needs: package` first, only if that is installed
sh       lines that start with `safeagent` or `pytest` are run, and exit 0 unless they end in `# exit N`
toml     must parse, and so must json
c        must compile, against the headers that the page has exported
text     is output

A block whose first line is a comment with a file name, such as `# model.toml`, is first written to that file. Any
file of the project that a block names must exist, and is copied in.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

import pytest

import safeagent
from safeagent import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(?P<language>\S*)\n(?P<code>.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#|//) ([\w./-]+\.(?:toml|py|ini|c))\n")
PROJECT_FILE = re.compile(r"(?<![\w./-])(?:benchmarks|docs|examples|proofs|safeagent|tests)/[\w./*-]*(?<!\.)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_command(line):
    """The exit code. A plain safeagent command runs in this process, which saves its imports."""
    words = shlex.split(line, comments=True)
    if words[0] == "safeagent" and not re.search(r"[|<>&;*$]", line.partition(" #")[0]):
        return cli.run(words[1:])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], env=os.environ | {"PATH": path}).returncode


def copy_project_files(code, place):
    for name in PROJECT_FILE.findall(code):
        found = list(ROOT.glob(name))
        assert found or Path(name).exists(), f"{place}: there is no {name}"
        for source in found:
            target = source.relative_to(ROOT)
            if not target.exists() and target.parts[0] != "safeagent":
                target.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def run_block(language, code, page, line, namespace):
    place = f"{page.name}:{line}"
    if named := FILE_NAME.match(code):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(code, encoding="utf-8")
    if language in ("python", "sh"):
        copy_project_files(code, place)
    match language:
        case "python":
            program = compile("\n" * line + code, str(page), "exec")  # Tracebacks then show the page's own lines.
            needs = re.match(r"# needs: (\w+)", code)
            if not needs or find_spec(needs[1]):
                exec(program, namespace)
        case "sh":
            for command in code.replace("\\\n", " ").splitlines():
                if re.match(r"(safeagent|pytest)(\s|$)", command):
                    stated = re.search(r"# exit (\d+)\s*$", command)
                    assert run_command(command) == (int(stated[1]) if stated else 0), f"{place}: {command}"
        case "toml":
            tomllib.loads(code)
        case "json":
            json.loads(code)
        case "c":
            folders = sorted({f"-I{header.parent}" for header in Path().rglob("*.h")})
            subprocess.run(["cc", "-fsyntax-only", *folders, "-xc", "-"], input=code.encode(), check=True)
        case _:
            assert language == "text", f"{place}: mark this block as python, sh, toml, json, c or text"


def run_page(page, monkeypatch):
    text, module = page.read_text(encoding="utf-8"), ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # For pickle and dataclasses.
    monkeypatch.syspath_prepend(Path.cwd())
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start()) + 1
        run_block(block["language"], textwrap.dedent(block["code"]), page, line, vars(module))
    assert "```" not in BLOCK.sub("", text), f"{page.name} has a block that was not run"


@each_page
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text(encoding="utf-8"))):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), f"{page.name} links to {target}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {target}"


def test_every_page_that_the_source_names_exists():
    for source in (
        path for folder in ("safeagent", "examples", "benchmarks") for path in (ROOT / folder).rglob("*.py")
    ):
        for name in re.findall(r"docs/[\w-]+\.\w+", source.read_text(encoding="utf-8")):
            assert (ROOT / name).exists(), f"{source.name} names {name}"


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\n1 / 0", ZeroDivisionError),
        ("sh\nsafeagent init a.txt", AssertionError),
        ("sh\nsafeagent init  # exit 2", AssertionError),
        ("sh\npython benchmarks/missing.py", AssertionError),
        ("toml\nx = ", tomllib.TOMLDecodeError),
        ("\nunmarked", AssertionError),
    ],
)
def test_a_wrong_block_fails_its_page(block, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(error):
        run_page(tmp_path / "page.md", monkeypatch)


def test_the_site_lists_every_page_and_every_public_name_has_a_docstring():
    assert set(re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())) == {page.name for page in PAGES[1:]}
    reference = (ROOT / "docs/reference.md").read_text()
    listed = re.findall(r"^::: safeagent\.(.*)", reference, re.MULTILINE)
    assert {*safeagent.__all__, "gym", "testing", "report"} <= set(listed)
    for name, members in re.findall(r"^::: (.*)\n.*\n +members: \[(.*)\]", reference, re.MULTILINE):
        for member in members.split(", "):
            assert hasattr(resolve_name(name), member), f"{name}.{member}"
    for module in map(import_module, ["safeagent", "safeagent.gym", "safeagent.testing", "safeagent.report"]):
        for public in module.__all__:
            assert not (getattr(module, public).__doc__ or f"{public}(").startswith(f"{public}("), public
