"""`verify`, `check` and `demo`, as typed."""

import ast
import inspect
import io
import json
import sys
from fractions import Fraction
from importlib import import_module

import pytest

import safeagent as sa
from safeagent.cli import main, run
from tests.conftest import CASES


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (CASES / "pd-100-hz.toml").read_text().replace("15 * omega", "gain * omega")
    (tmp_path / "pd.toml").write_text(f"{text}\n[define]\ngain = 15\n")

    def call(*arguments):
        code = run([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize(
    ("name", "code", "verdict"), [("grid", 0, "proved"), ("trap-needle", 1, "refuted"), ("trap-no-floor", 3, "unknown")]
)
def test_the_exit_code_gives_the_verdict(call, name, code, verdict):
    found, result = call("verify", CASES / f"{name}.toml")
    assert (found, result["verdict"]) == (code, verdict)
    assert {"seconds", "delta", "step_bound", "counterexample"} <= set(result)


def test_a_counterexample_is_given_in_exact_numbers(call):
    x = Fraction(call("verify", CASES / "trap-underflow.toml")[1]["counterexample"]["x"])
    assert x**4 * (Fraction(1, 10**100) - x) > 0


def test_a_certificate_passes_only_for_the_constants_it_was_proved_with(call, tmp_path):
    assert call("verify", "pd.toml", "--set", "gain=12", "--out", "pd.cert")[0] == 0
    (tmp_path / "gains.toml").write_text("gain = 12.0")
    assert call("check", "pd.cert", "--against", "pd.toml", "--define", "gains.toml")[1]["valid"]
    code, result = call("check", "pd.cert", "--against", "pd.toml")
    assert code == 1 and not result["valid"] and "define.gain" in result["error"]


def test_a_refutation_leaves_no_older_certificate_passing(call):
    call("verify", "pd.toml", "--out", "pd.cert")
    assert call("verify", "pd.toml", "--set", "gain=80", "--out", "pd.cert")[0] == 1
    code, result = call("check", "pd.cert")
    assert code != 0 and "the verdict was refuted" in result["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "missing.toml"], "missing.toml: cannot read it"),
        (["verify", "pendulum-mixd"], "Did you mean pendulum-mixed"),
        (["verify", "pd.toml", "--set", "gain"], "name=value"),
        (["verify", "pd.toml", "--set", "gian=1"], "Did you mean gain"),
        (["verify", "pd.toml", "--timeout", "soon"], "timeout"),
        (["verify", "pd.toml", "--jobs", "0"], "must be positive"),
        (["verify", "pd.toml", "--out", "pd.toml"], "would overwrite"),
        (["verify", "pd.toml", "--out", "pd.toml/cert"], "cannot write"),
        (["verify", "pd.toml", "--report", "."], "it is a folder"),
        (["verify", "pd.toml", "--out", "a", "--report", "./a"], "would overwrite"),
        (["verify", "pd.toml", "--memory", "nan"], "--memory nan"),
        (["verify", "pd.toml", "--set", "gain=1,5"], "decimals with a point"),
        (["verify", "pd.toml", "--set", "gain=1", "other=2"], "repeat an option"),
        (["verify", "."], "cannot read it"),
        (["verify", "pd.cert"], "safeagent check"),
        (["train", "pd.toml", "--save", "pd.toml"], "would overwrite"),
        (["train", "pd.toml", "--certificate", "a", "--csv", "a"], "would overwrite"),
        (["policy", "ppo.zip", "pd.toml", "--out", "ppo.zip"], "would overwrite"),
        (["policy", "ppo.zip", "pd.toml", "--normalize", "a.pkl", "--report", "a.pkl"], "would overwrite"),
        (["search", "pd.toml", "--start", "plan.json", "--out", "plan.json"], "would overwrite"),
        (["simulate", "--action", "pd", "pd.toml"], "Put the file first"),
        (["check", "pd.toml"], "not a certificate"),
    ],
)
def test_bad_input_exits_2_with_its_cause(call, arguments, message):
    code, result = call(*arguments)
    assert code == 2 and message in result["error"]


def test_a_crash_does_not_exit_as_a_refutation_does(monkeypatch, capsys):
    monkeypatch.setattr("safeagent.loading.load", lambda *_: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["safeagent", "verify", "any.toml", "--json"])
    with pytest.raises(SystemExit, match="4"):
        main()
    assert "ZeroDivisionError" in json.loads(capsys.readouterr().out)["error"]


def test_a_name_that_the_console_cannot_show_is_escaped(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "argv", ["safeagent", "init", str(tmp_path / "θ.toml")])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"\u03b8.toml" in console.buffer.getvalue()


def test_type_checkers_see_every_name_that_python_does():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(sa))) if isinstance(node, ast.ImportFrom)]
    stated = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert sorted(stated) == sa.__all__
    assert all(getattr(import_module(module), name) is getattr(sa, name) for name, module in stated.items())


def test_the_demo_tells_its_story(capsys, tmp_path):
    assert run(["demo", "--out", str(tmp_path / "demo.png"), "--trials", "300"]) == 0
    story = capsys.readouterr().out
    unshielded, shielded = (int(line.split()[1]) for line in story.splitlines() if "time-outs" in line)
    assert story.index("Refuted") < story.index("Proved") and unshielded > 0 == shielded
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
