"""Logs as people save them give the same transitions, or a message that names the cause."""

import re

import numpy as np
import pytest

import safeagent as sa
from safeagent.importers.transitions import gather
from safeagent.model.core import Variable

CLEAN = "episode,time,x,u\n1,0.0,1.5,-0.25\n1,0.1,1.25,0.5\n1,0.2,1.75,0\n2,0.0,-3,1e-2\n2,0.1,-2.99,0\n"
EXPECTED = [[1.5, -0.25, 1.25, 0], [1.25, 0.5, 1.75, 0], [-3, 0.01, -2.99, 1]]


def transitions(source, state="x"):
    log = gather(source, [Variable(state, None, None)], [Variable("u", None, None)], 0, None, None)
    runs = np.cumsum([0, *(log.runs[1:] != log.runs[:-1])])
    return np.column_stack([log.states, log.inputs, log.next_states, runs]).tolist()


def saved(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "log.csv"


FORMS = {
    "clean": CLEAN,
    "from Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "from a German spreadsheet": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "from numpy.savetxt": "# " + CLEAN.replace(",", "  "),
    "quoted and padded": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "titles and gaps": "Rig 3, x axis\n\n" + CLEAN.replace("\n2,0.0", "\n,,,\n# again\n2,0.0") + "\n\n",
    "units": CLEAN.replace("time,x,u", "Time [s],X (m),u (N)"),
    "a row of units": CLEAN.replace("u\n", "u\n-,s,m,N\n"),
    "dates": re.sub(r",0\.(\d),", r",2024-05-01 12:00:0\1.250,", CLEAN),
    "times of day": re.sub(r",0\.(\d),", r",12:00:0\1.25,", CLEAN),
    "a row of totals": "note,u,x,next_x\n,-0.25,1.5,1.25\n,0.5,1.25,1.75\n,0.01,-3,-2.99\nTotal,0.26,-0.25,0.01\n",
    "a column that says mean": "mode,u,x,next_x\nsample,-0.25,1.5,1.25\nmean,0.5,1.25,1.75\nmean,0.01,-3,-2.99\n",
    "printed minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "two logs joined": CLEAN.replace("\n2,0.0", "\nepisode,time,x,u\n2,0.0"),
    "an index and trailing commas": "".join(f"{k or ''},{line},\n" for k, line in enumerate(CLEAN.splitlines())),
    "episodes named once": "run,x,u\na,1.5,-0.25\n,1.25,0.5\n,1.75\nb,-3,1e-2\n,-2.99,\n",
    "flags": "x,u,done\n1.5,-0.25,False\n1.25,0.5,FALSE\n1.75,0,True\n-3,1e-2,0\n-2.99,0,1\n",
    "a clock that restarts": "t,x,u\n0,1.5,-0.25\n1,1.25,0.5\n2,1.75,0\n0,-3,1e-2\n1,-2.99,0\n",
    "a gap in time": "t,x,u\n0,1.5,-0.25\n1,1.25,0.5\n2,1.75,0\n4,-3,1e-2\n5,-2.99,0\n",
    "next states": "u,x,next_x\n-0.25,1.5,1.25\n0.5,1.25,1.75\n0.01,-3,-2.99\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_alike_however_it_was_saved(tmp_path, form):
    assert transitions(saved(tmp_path, FORMS[form])) == EXPECTED


def test_a_heading_may_be_an_element_of_a_vector(tmp_path):
    assert transitions(saved(tmp_path, CLEAN.replace("x", "p[0] [m]")), "p[0]") == EXPECTED


def test_a_table_in_memory_reads_like_a_file():
    table = {"x": np.float32([1.5, 1.25, 1.75]), "u": [[-0.25], [0.5], [np.nan]], "done": [False, False, True]}
    assert transitions(table) == EXPECTED[:2]
    assert transitions(table | {"episode": [1, np.nan, np.nan]}) == EXPECTED[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row names the columns"),
        (CLEAN.partition("\n")[2], "no row names the columns"),
        (CLEAN.replace(",u", ",uu"), "no column u. Did you mean uu"),
        (CLEAN.replace("time", "x"), "two columns are called x"),
        (FORMS["dates"].replace("2024-05-01 12:00:01", "01/05/2024 12:00:01"), "line 3: time is '01/05.*alike"),
        (CLEAN.replace("1.25", ""), "line 3: x is ''"),
        (CLEAN.replace("1.25", "nan"), "line 3: x is 'nan'"),
        (CLEAN.replace("1.25", "1.25 m"), "line 3: x is '1.25 m'"),
        (CLEAN.replace("1.25", '"1,250"'), "line 3: x is '1,250'"),
        (CLEAN.replace("1.25", "1,25"), "line 3 has more cells"),
        (CLEAN.replace(",", ";").replace("1.25", "1,25"), "Other numbers have a decimal comma"),
        ("# t (s) x (m) u (N) reward cost\n0 1 0 7 8\n1 2 0 7 8\n", "line 2 has fewer cells"),
        ("x u reward\n1  7\n2 0 7\n", "line 2 has fewer cells"),
        ("Log of x and u\nx u a b c\n1 0 7 8 9\n2 0 7 8 9\n", "lines 1 and 2 name the columns differently"),
        ("run,x,u\n1,1,0\n1,2,0\nrun,u,x\n2,0,3\n2,0,4\n", "lines 1 and 4 name the columns differently"),
        ("# x (m),u\n1,0\n2,0\n# x (mm),u\n3,0\n", "lines 1 and 4 name the columns differently"),
        ("x,u\n1,0\n#N/A,0\n2,0\n", "line 3: x is '#N/A'"),
        ("t,x,u\n3,1,0\n2,2,0\n1,3,0\n", "does not rise by one period"),
        ("x,u,done\n1,0,maybe\n2,0,no\n", "line 2: done is 'maybe'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_log_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(sa.ModelError, match=message):
        transitions(saved(tmp_path, text))
