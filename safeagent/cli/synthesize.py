"""`safeagent synthesize`."""

from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter

from safeagent.cli import common
from safeagent.cli.verdicts import conclude, within_limits
from safeagent.model.formulation import Formulation
from safeagent.prove import synthesis
from safeagent.prove.verdict import Verdict


def synthesize(
    file: common.File,
    *,
    out: common.Out = None,
    timeout: float | None = None,
    jobs: common.Jobs = None,
    report: common.Report = None,
    method: synthesis.Method = "auto",
    degree: int | None = None,
    term: Annotated[list[str] | None, Parameter(negative=())] = None,
    controller: common.Flag = False,
    refine: float | None = None,
    share: common.Share = 0,
    memory: common.Memory = 2.0,
    check: common.Check = True,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Find a Lyapunov function and prove it (exit 0), show that a start is lost (1), or run out of budget (3).

    Args:
        timeout: Give up after this many seconds, or stop improving.
        method: A table that counts the actions left, a formula from a template, or a network that is trained.
        degree: The highest degree of a polynomial template.
        term: One term of your own template, such as "1 - cos(theta)". May be repeated.
        controller: Also design a regulator, as a new action. With no [actions], laws are always designed.
        refine: Seconds' worth of work for a lower step bound and a larger region, once the starts are proved.
    """

    def attempt(formulation: Formulation, progress: Callable[[float], None]) -> Verdict:
        return synthesis.synthesize(
            formulation, jobs=jobs, method=method, degree=degree, terms=term or (), controller=controller,
            refine=refine, memory=memory * 1e9, check=check, progress=progress, share=share,
        )  # fmt: skip

    outcome = within_limits(
        attempt, "synthesized", lambda: common.open_formulation(file, set_, define), timeout, jobs, memory
    )
    found = {key: getattr(outcome.verdict, key, None) for key in ("method", "volume", "keys")}
    return conclude(outcome, out, report, json, **found)
