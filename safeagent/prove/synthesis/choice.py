"""`synthesize`: its options, and its verdict."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, get_args

import tomli_w

from safeagent.certificate import CellProof, Certificate, Descent
from safeagent.certificate.plans import Plans
from safeagent.certificate.risk import RiskProof, RiskTable
from safeagent.model.core import Core
from safeagent.model.errors import ModelError, suggest
from safeagent.model.formulation import Formulation
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.share.narrowing import Narrowing
from safeagent.prove.share.search import Question, require_share, with_share
from safeagent.prove.synthesis.formulas import Answer, Method, Options
from safeagent.prove.synthesis.methods import Methods
from safeagent.prove.synthesis.order import find
from safeagent.prove.synthesis.shares import share_methods
from safeagent.prove.tasks import Findings
from safeagent.prove.verdict import Proved, Unknown, Verdict
from safeagent.prove.verification import attempting, decide


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Synthesized(Proved):
    """A proof with the function that was found. `formulation` has the `keys`: a formula, or designed laws."""

    keys: dict[str, Any] = field(default_factory=dict)
    volume: float | None = None  # An estimate, for the certified region. None if it is unbounded or unknown.

    @property
    def method(self) -> str:
        proof = self.certificate.tasks[0]
        if isinstance(proof, RiskProof):
            return "table" if isinstance(proof, RiskTable) else "formula"
        if "networks" in self.keys:
            return "network"
        if isinstance(proof, Descent) and "task" not in self.keys:
            return "safe set" if self.formulation.core.tasks[0].lyapunov is None else "own function"
        return "template" if "task" in self.keys else "table" if isinstance(proof, CellProof | Plans) else "tube"

    @property
    def toml(self) -> str:
        """The keys to paste into the file, after which `verify` proves a formula."""
        return tomli_w.dumps(self.keys)

    def explanation(self) -> list[str]:
        lines, proof = [], self.certificate.tasks[0]
        if self.keys:
            lines = ["Add these keys to the file:", *(f"    {line}" for line in self.toml.splitlines() if line)]
        if self.method == "own function":
            lines = ["No table was found, so this is the proof by the task's own function."]
        elif self.method == "table" and isinstance(proof, CellProof):
            lines += [f"L is a table of {len(proof.cells.tree):,} cells."]
        elif isinstance(proof, Plans):
            lines += [f"L is a table of {(proof.rank > 0).sum():,} cells, each with a plan."]
        if self.volume is not None:
            lines.append(f"Estimate: the certified region has a volume of {self.volume:.4g}.")
        return [*lines, *super().explanation()]


def synthesize(
    formulation: Formulation,
    timeout: float | None = None,
    *,
    jobs: int | Executor | None = None,
    method: Method = "auto",
    degree: int | None = None,
    terms: Sequence[Any] = (),
    controller: bool = False,
    refine: float | None = None,
    memory: float = schedule.MEMORY,
    check: bool = True,
    progress: Callable[[float], None] | None = None,
    share: float = 0,
) -> Verdict:
    """Find a Lyapunov function for the task of `formulation`, and prove the task and the claims with it.

    Returns Proved with a certificate whose region holds every start; Refuted with a start from which no sequence of
    the actions succeeds; or Unknown if `timeout` seconds, `memory` bytes or, with no timeout, a few minutes' work run
    out. It returns once the starts are proved with a useful region. `refine` is the seconds' worth of work to spend
    after that on a larger region and a lower step bound. Without it, a formula's region is grown only around a
    single start, or to the `degree` that is given.

    A "table" counts the actions left to the goal. A "template" is a formula: a polynomial up to `degree`, or a weighted
    sum of your own `terms`. Either of these chooses a template. With `controller`, a regulator is designed as a new
    action. A formulation that has its own function gets a table, and so a tighter step bound, or failing that the proof
    by that function. If it has inputs and no actions, the laws are designed too.

    A "network" is trained where those fail, in up to four states. It follows a region of almost any shape.

    `share` is as for `verify`.
    """
    with attempting(formulation, timeout, jobs, "auto", memory, check, progress) as effort:
        options = _checked(formulation.core, Options(method, degree, terms, controller, refine))
        prove = partial(_searched, effort, options)
        if not require_share(share):
            return prove(formulation)
        question = Question(Narrowing(formulation), float(share), effort, prove, partial(decide, effort=effort))
        return with_share(question, share_methods(formulation.core, options.method))


def _searched(effort: Effort, options: Options, formulation: Formulation) -> Verdict:
    answers: list[Answer] = []
    tried: list[str] = []

    def prove(formulation: Formulation, effort: Effort, findings: Findings) -> Certificate:
        answers.append(answer := find(Methods(formulation, options, effort, findings, tried)))
        if answer.keys and formulation.core.claims:
            return replace(answer.certificate, formulation=formulation.replace(**answer.keys))
        return answer.certificate

    verdict = decide(formulation, effort, prove)
    if isinstance(verdict, Unknown) and verdict.stopped and not answers:
        reason = f"{verdict.reason} No function was found, and no start was shown to be out of reach."
        reason += f" These had a turn: {', '.join(dict.fromkeys(tried))}." * bool(tried)
        return replace(verdict, reason=reason, advice="Allow more with --timeout or --memory, or ask for fewer starts.")
    if not isinstance(verdict, Proved):
        return verdict
    common: dict[str, Any] = {each.name: getattr(verdict, each.name) for each in fields(verdict)}
    common.update(formulation=verdict.certificate.formulation)
    return Synthesized(**common, keys=answers[0].keys, volume=answers[0].volume)


def _checked(core: Core, options: Options) -> Options:
    """With the method that they imply, once the question is seen to make sense."""
    method, degree, terms, controller, refine, _ = options
    if method not in get_args(Method):
        raise ModelError(f"there is no method {method}. {suggest(str(method), get_args(Method))}")
    if not core.tasks:
        raise ModelError("there is no [task] to find a function for. Add one, or prove the claims with `verify`.")
    if isinstance(terms, str) or not isinstance(terms, Sequence):
        raise ModelError('terms is a list of expressions, such as ["1 - cos(theta)", "omega**2"].')
    shaped, own = degree is not None or bool(terms) or controller, core.tasks[0].lyapunov is not None
    faults = {
        f"degree={degree!r} must be a whole number from 2 to 20.": (
            degree is not None and not (isinstance(degree, Integral) and degree in range(2, 21))
        ),
        f"refine={refine!r} must be a number of seconds, 0 or more.": not (
            refine is None or (isinstance(refine, Real) and 0 <= float(refine) < math.inf)
        ),
        "degree, terms and controller shape a template. Leave them out for a table.": shaped and method == "table",
        "task.risk: no template is fitted for a risk. Leave out method, degree, terms and controller.": (
            core.risk is not None and (shaped or method == "template")
        ),
        "a network needs [actions], and is not trained with risk, within, degree, terms or controller.": (
            method == "network" and (shaped or not core.actions or core.risk is not None or core.within is not None)
        ),
        "a controller sets inputs, and there is no [input].": controller and not core.inputs,
        'task: "approaches" is a statement about your own Lyapunov function. Use `verify`, or state a goal.': (
            core.promise.decays
        ),
        "task: that would replace the Lyapunov function. Remove lyapunov, candidates, level and hold first.": (
            own and (shaped or method in ("template", "network"))
        ),
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ModelError(found[0])
    if degree is not None or terms:
        return options._replace(method="template")
    return options._replace(method="table", or_own=method == "auto") if own and core.risk is None else options
