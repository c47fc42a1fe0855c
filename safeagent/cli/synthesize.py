"""`safeagent synthesize`."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from safeagent.cli import common
from safeagent.cli.verify import conclude
from safeagent.prove import synthesis


def synthesize(
    file: common.File,
    *,
    out: Path | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    report: Path | None = None,
    method: synthesis.Method = "auto",
    degree: int | None = None,
    term: Annotated[list[str] | None, Parameter(negative=())] = None,
    controller: Annotated[bool, Parameter(negative=())] = False,
    refine: float = 10,
    memory: float = 2.0,
    check: common.Check = False,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Find a Lyapunov function and prove it (exit 0), show that a start is lost (1), or run out of budget (3).

    Parameters
    ----------
    out
        Write the certificate here. Without a proof, an older certificate there is replaced by the verdict.
    timeout
        Give up after this many seconds, or stop improving.
    jobs
        The number of threads. By default, one for each core.
    report
        Write a self-contained HTML report here.
    method
        A table that counts the actions left, or a formula from a template.
    degree
        The highest degree of a polynomial template.
    term
        One term of your own template, such as "1 - cos(theta)". May be repeated.
    controller
        Also design a linear regulator, as a new action.
    refine
        Seconds' worth of work for a lower step bound and a larger region, once a table holds the starts.
    memory
        The most memory to use, in GB.
    """
    began = time.perf_counter()
    formulation = common.open_formulation(file, set_, define)
    with common.progress_bar("synthesized") as progress:
        verdict = synthesis.synthesize(
            formulation, timeout, jobs=jobs, method=method, degree=degree, terms=term or (), controller=controller,
            refine=refine, memory=memory * 1e9, check=check, progress=progress,
        )  # fmt: skip
    found = {key: getattr(verdict, key, None) for key in ("method", "volume", "keys")}
    return conclude(verdict, time.perf_counter() - began, out, report, json, **found)
