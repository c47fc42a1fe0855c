"""Files as people save and type them, files that are damaged, and files that ask for too much."""

import base64
import copy
import json
import os
import random
import threading
import zipfile
import zlib

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import file as certificate_file
from safeagent.cli.init import STARTER
from safeagent.ll.log import read_transitions
from safeagent.model import graph as g
from safeagent.model import storage, syntax
from safeagent.model.parse import Scope
from tests.conftest import CASES

GOAL = "x**2 + v**2 <= 0.04"
JUNK = [None, True, -1, 0, 2, 10**30, 1.5, float("nan"), "", "x", "1/0", "inf", [], [[]], [1, 2], {}, {"self": 1}]


@pytest.fixture
def load(tmp_path):
    def load(content, name="model.toml", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sa.load(tmp_path / name, **options)

    return load


def typed(old, new):
    assert old in STARTER
    return STARTER.replace(old, new, 1)


SAME = {
    "windows": STARTER.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": STARTER.replace(" = ", "\t=\t"),
    "printed": typed(GOAL, "x² + v·v ≤ 4×10⁻²"),
    "dashes": typed("force - drag * v + wind", "force − drag * v\N{NO-BREAK SPACE}– –wind"),
    "caret": typed(GOAL, "x^2 + v^2 <= 4e-2"),
    "lines": typed(f'"{GOAL}"', '"""\r\n x**2  # Position.\r\n + v**2\r\n <= .04"""'),
    "table over lines": typed("{ x = [-1, 1], v = 0 }", "{\n  x = [-1, 1],\n  v = 0,\n}"),
}


@pytest.mark.parametrize("form", SAME)
def test_another_way_to_save_or_type_it_gives_the_same_formulation(load, form):
    assert load(SAME[form], "MODEL.TOML").fingerprint == load(STARTER).fingerprint


@pytest.mark.parametrize(
    ("goal", "advice"),
    [
        ("x <= 0,04", "decimals with a point"),
        ("x <= 1,5", "decimals with a point"),
        ("max(x, 0,5) < 1", "0,5 is two arguments"),
        ("2x < 1", r"each product with \*"),
        ("2(x + v) < 1", r"each product with \*"),
        ("gain(x + v) < 1", r"write gain \* "),
        ("x(t) < 1", "`time`"),
        ("np.sin(x) < 1", "no prefix"),
        ("x < math.pi", "no prefix"),
        ("x < 1 && v < 1", "Write `and`"),
        ("(x < 1) | (v < 1)", "Write `or`"),
        ("|x| < 1", "Write abs"),
        ("x = 0", "Compare with =="),
        ("x =< 0", "Write <="),
        ("x in [0, 1]", "0 <= x <= 1"),
        ("ln(x) < 1", "Write log"),
        ("X < 1", "Did you mean x"),
        ("x < 30°", "radians"),
        ("x²^3 < 1", "invalid character"),
        ("", "It is empty"),
    ],
)
def test_an_expression_in_another_notation_gets_advice(load, goal, advice):
    with pytest.raises(sa.ModelError, match=rf"model\.toml: task\.goal: .*{advice}"):
        load(typed(GOAL, goal))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"{GOAL}"', f"“{GOAL}”", "line 32.*straight quotes"),
        (f'"{GOAL}"', GOAL, "line 32.*needs quotes"),
        (f'"{GOAL}"', '"x\n < 1"', "use three"),
        ("drag = 0.2", "drag = 0,2", "'drag = 0,2'. Write decimals with a point"),
        ("drag = 0.2", "drag = .2", "digit on both sides"),
        ("drag = 0.2", "drag =\N{NO-BREAK SPACE}0.2", "invisible"),
        ("drag = 0.2", "gain = 2", "each key and each table once"),
        ("drag = 0.2", "θ = 1", "key in quotes"),
        ("\n", "\r", "line endings"),
        ("x = [-2, 2]", "x = [-2,0, 2,0]", "state.x.range: .*a point for decimals"),
        ("x = [-2, 2]", "x = { range = 2 }", r"state.x.range: a range is \[low, high\]"),
        ("[cost]", "[noise]\nn = { uniform = 0.1 }\n[cost]", "noise.n.uniform: a range is"),
        ("{ x = [-1, 1], v = 0 }", "[0, 0]", "task.start.*name the states"),
        ("[state]", "self = 1\n[state]", "unknown key self"),
        ("[state]", 'format = "2"\n[state]', "format"),
        ("[cost]", '[claims]\nshow = "x < 9"\n[cost]', "double brackets"),
        ("[cost]", "[learning]\nlayers = 2020-01-01\n[cost]", "learning.layers: expected a number"),
        ("[cost]", '[networks]\nV = "nets\\new.onnx"\n[cost]', "networks.V: .*forward slashes"),
        ("drag = 0.2", 'drag = 0.2\n"unused(a)" = "2a"', "define.unused: cannot read"),
        (STARTER, "# Nothing yet.", "empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_slip_in_the_file_is_named(load, old, new, message):
    with pytest.raises(sa.ModelError, match=rf"model\.toml: .*{message}"):
        load(typed(old, new))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(load, encoding):
    with pytest.raises(sa.ModelError, match="UTF-8 encoding"):
        load(f"{STARTER}# Café\n".encode(encoding))


@pytest.mark.parametrize("text", ['gain = "1,5 x"', "gain = 1,5", "gain = 1\n[define]\ngain = 2", "[gains]\ngain = 2"])
def test_a_fault_among_the_overrides_names_their_file(load, tmp_path, text):
    (tmp_path / "gains.toml").write_text(text)
    with pytest.raises(sa.ModelError, match=r"gains\.toml: .*gain"):
        load(STARTER, define=tmp_path / "gains.toml")


def test_a_python_file_finds_its_neighbours_and_its_faults_have_a_line(load, tmp_path, capsys):
    (tmp_path / "my_own_limits.py").write_text("TOP = 3")
    text = "import my_own_limits, safeagent as sa\nprint('hello')\n"
    made = "formulation = sa.Formulation(state={'x': [0, my_own_limits.TOP]}, claims=[{'show': 'x < 9'}])"
    assert load(text + made, "model.py").core.states[0].box == (0, 3)
    assert capsys.readouterr().out == ""
    for fault, name in (("1 / 0", "ZeroDivisionError"), ("raise SystemExit(0)", "SystemExit")):
        with pytest.raises(sa.ModelError, match=f"line 3 raised {name}"):
            load(text + fault, "model.py")


def test_a_pipe_is_read_to_its_end_and_written_without_being_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    data = random.Random(0).randbytes(3_000_000)
    threading.Thread(target=storage.write_atomically, args=(pipe, data), daemon=True).start()
    assert storage.read_bytes(pipe, 10**7) == data and pipe.is_fifo()


def test_a_file_that_is_replaced_stays_private(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    storage.write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


LOG = "x,action,next_x,goal\n7.5,a,-3,0\n8,1,9,1\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "sep=;\n" + LOG.replace(",", ";"),
        LOG.replace(",", "\t"),
        "Run 4, Tuesday\n\n" + LOG,
        LOG.replace("x,action,next_x,goal", "X, Action, Next X, GOAL").replace("-", "−"),
    ],
)
def test_a_log_from_a_spreadsheet_reads_like_a_plain_one(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text.encode())
    found = read_transitions(tmp_path / "log.csv", ["x"], ["a", "b"], ",")
    assert found == [([7.5], 0, [-3], False), ([8], 1, [9], True)]


def test_a_log_keeps_apart_states_that_differ_in_case_and_guesses_no_decimal_comma(tmp_path):
    (log := tmp_path / "log.csv").write_text("V;v;next_v;next_V;action;goal\n1;2;3;4;a;0\n")
    assert read_transitions(log, ["v", "V"], ["a"], ",") == [([2, 1], 0, [3, 4], False)]
    log.write_text("x;action;next_x;goal\n1,200;a;3;0\n")
    with pytest.raises(sa.ModelError, match="line 2: x is '1,200'"):
        read_transitions(log, ["x"], ["a"], ",")


def doubling(first, body, last="f29(x)"):
    lines = [f'"f0(a)" = "{first}"', *(f'"f{k}(a)" = "{body.replace("f", f"f{k - 1}")}"' for k in range(1, 30))]
    head = '[state]\nx = [0, 1]\n[step]\nx = "sin(x)"\n[define]\n'
    return head + "\n".join(lines) + f'\n[[claims]]\nshow = "{last} > 0"'


ANGLES = [f"a{k}" for k in range(30)]
TOO_MUCH = {
    "long bodies": doubling(" + ".join(f"sin(a + {k})" for k in range(300)), "f(2 * a) * f(3 * a + 1)"),
    "nested next": doubling("next(a)", "f(f(a))"),
    "constants": doubling("1 / (2 + sin(a))", "f(f(a))", "f29(1)"),
    "dotted key": "a" + ".a" * 100_000 + " = 1",
    "brackets": "a = " + "[" * 100_000,
    "keys": "".join(f"k{k} = 1\n" for k in range(100_001)),
    "numeral": "a = 1." + "1" * 10**6,
    "bytes": "#" * 20_000_001,
    "seams": "\n".join(
        [f'state.{a} = {{ range = ["-pi", "pi"], periodic = true }}\nflow.{a} = 0' for a in ANGLES]
        + [f"task.start.{a} = [3, 4]" for a in ANGLES]
    ),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_that_asks_for_too_much_is_refused(load, kind):
    with pytest.raises(sa.ModelError, match=r"limit|too deeply"):
        load(TOO_MUCH[kind])


def test_a_chain_of_definitions_may_be_long_but_not_circular():
    chain = {f"d{k}": f"d{k + 1} + 1" for k in range(1_000)}
    assert Scope({}, chain | {"d1000": "0"}).number("d0").value is g.const(1_000)
    with pytest.raises(sa.ModelError, match="circular"):
        Scope({}, chain | {"d1000": "d0"}).number("d0")


def test_a_polynomial_in_horners_form_may_be_deeply_nested():
    text = "1 + x * (" * 150 + "1" + ")" * 150
    assert Scope({"x": g.ONE}, {}).number(text).value is g.const(151)


def test_a_chain_of_roots_is_read_in_linear_work(monkeypatch):
    visited, order = [], g.order
    monkeypatch.setattr(g, "order", lambda *args: visited.append(len(nodes := order(*args))) or nodes)
    chain = {f"d{k}": f"sqrt(1 + d{k + 1}**2) * 2 + 1" for k in range(500)}
    Scope({"x": g.var("x")}, chain | {"d500": "x"}).number("d0")
    assert 500 < sum(visited) < 20 * 500


def test_a_row_means_what_pythons_parser_would_make_of_it():
    rng, rows = random.Random(0), 0
    words = ["2", ".5", "1e-3", "3.", "*x", " * f(y)", "*f(x, y)", "*c", "*pi", "*True", "*not(c)", "**2", "e", " "]
    words += ["+2", "-1.5", " + -4", " - -1", "+", "-"] * 2

    def meaning(text):
        try:
            return Scope({"x": g.var("x"), "y": g.var("y")}, {"f(a)": "1 / a", "c": "x > y"}).term(text)
        except sa.ModelError:
            return None

    for _ in range(6_000):
        text = rng.choice(["{}", "sqrt({})", "f({})", "{})"]).format("".join(rng.choices(words, k=rng.randint(1, 6))))
        if (found := meaning(text)) is not None and isinstance(syntax.read(text), syntax.Row):
            rows += 1
            assert found == meaning(f"({text})"), text
    assert rows > 300


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data))
        data[place : place + rng.randrange(4)] = rng.choice([b"", rng.randbytes(1), *map(str.encode, '"[]{=,.-9\n')])
    return bytes(data)


def altered(tree, rng):
    """A copy with junk in one place."""
    tree = copy.deepcopy(tree)
    parent, key = tree, rng.choice(list(tree))
    while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.85:
        parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
    parent[key] = rng.choice(JUNK)
    return tree


def outcomes(attempt, times):
    """How often `attempt` was refused, and how often not. Any other exception fails the test."""
    rng, refused = random.Random(0), 0
    for _ in range(times):
        try:
            attempt(rng)
        except (sa.ModelError, sa.InvalidCertificate):
            refused += 1
    return refused, times - refused


def test_a_damaged_formulation_is_read_or_refused(load):
    tables = load(STARTER).tables() | {"learning": {"ll": {"delta": 1}}}
    assert all(outcomes(lambda rng: load(damaged(STARTER.encode(), rng)), 400))
    assert all(outcomes(lambda rng: sa.Formulation(**altered(tables, rng)).to_toml(), 600))


def sealed(body):
    head = {"kind": certificate_file.KIND, "format": 1, "sha256": certificate_file._checksum(body)}
    return json.dumps(head | body)


def body_of(certificate):
    return {k: v for k, v in json.loads(certificate.to_bytes()).items() if k not in ("kind", "format", "sha256")}


@pytest.mark.parametrize("name", ["grid", "tight-at-the-origin"])
def test_a_damaged_certificate_is_read_or_refused(verdict_of, name):
    certificate = verdict_of(name).certificate
    data, body = certificate.to_bytes(), body_of(certificate)
    assert outcomes(lambda rng: sa.Certificate.from_bytes(damaged(data, rng)), 200)[0] > 150
    assert all(outcomes(lambda rng: sa.Certificate.from_bytes(sealed(altered(body, rng))), 400))


def test_arrays_that_unpack_to_too_much_are_refused_before_they_are_unpacked(verdict_of):
    body = body_of(verdict_of("grid").certificate)
    zeros = base64.b64encode(zlib.compress(bytes(10**6))).decode()
    body["tasks"][0]["cells"]["keeps"] = {"shape": [10], "data": zeros}
    with pytest.raises(sa.InvalidCertificate, match="does not fit its shape"):
        sa.Certificate.from_bytes(sealed(body))
    body["tasks"][0]["cells"]["keeps"]["shape"] = [10**6]
    with pytest.raises(sa.InvalidCertificate, match="beyond the limit"):
        sa.Certificate.from_bytes(sealed(body | {"tasks": body["tasks"] * 101}))


@pytest.mark.parametrize("kind", ["Agent", "LLE", "Training"])
def test_a_damaged_file_of_what_was_learned_is_read_or_refused(tmp_path, kind):
    grid = sa.load(CASES / "grid.toml").replace(learning={"capacity": 256})
    training, path = sa.train(grid, 1, ll=True), tmp_path / "saved"
    {"Agent": training.agent(0), "LLE": training.ll(0), "Training": training}[kind].save(path)
    data, read = path.read_bytes(), getattr(sa, kind).load
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    def whole(rng):
        path.write_bytes(damaged(data, rng))
        read(path)

    def inside(rng):
        name = rng.choice(list(parts))
        changed = {name: damaged(parts[name][:80], rng) + parts[name][80:]}
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in (parts | changed).items():
                archive.writestr(name, part)
        read(path)

    assert outcomes(whole, 60)[0] > 30 and outcomes(inside, 150)[0] > 75


def test_weights_that_are_not_a_network_are_refused():
    for weights in ([], [np.ones((3, 2)), np.ones((1, 2))], [[["a"]]], [[[np.nan]]], [np.ones((1001, 1000))]):
        with pytest.raises(sa.ModelError):
            sa.Network(weights)
