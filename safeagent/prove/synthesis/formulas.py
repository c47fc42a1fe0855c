"""What the methods of synthesis share: their options and answers, and writing a formula out for the prover."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import Certificate
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.verdict import Refuted, Unknown, Verdict
from safeagent.prove.verification import decide

Method = Literal["auto", "table", "template", "network"]


class Options(NamedTuple):
    """Those of `synthesize`."""

    method: Method = "auto"
    degree: int | None = None
    terms: Sequence[Any] = ()
    controller: bool = False
    refine: float | None = None
    or_own: bool = False  # Where no table is found, the task's own function will do.


class Answer(NamedTuple):
    certificate: Certificate  # For the formulation with the keys below. It may lack the claims.
    keys: dict[str, Any]
    volume: float | None


def written_sum(weights: Iterable[float], terms: Sequence[str], offset: float = 0.0, digits: int = 6) -> str:
    parts = [f"{w:+.{digits}g}*{term}" for w, term in zip(weights, terms, strict=True) if w]
    parts += [f"{offset:+.{digits}g}"] * bool(offset)
    return " ".join(f"{part[0]} {part[1:]}" for part in parts).removeprefix("+ ") or "0"


def written_offsets(names: Sequence[str], centre: np.ndarray) -> list[str]:
    return [f"({name} {'-+'[int(c < 0)]} {abs(c):.6g})" if c else name for name, c in zip(names, centre, strict=True)]


def written_product(factors: Iterable[str]) -> str:
    return "*".join(x if power == 1 else f"{x}**{power}" for x, power in Counter(factors).items())


def written_action(formulation: Formulation, laws: Sequence[str]) -> dict[str, Any]:
    """The table that adds a regulator to the file, with each law clipped to the limits of its input."""
    clipped, name = {}, "regulate"
    for u, law in zip(formulation.core.inputs, laws, strict=True):
        low, high = formulation.written.ranges[u.name]
        above = law if low is None else f"max({law}, {low})"
        clipped[u.name] = above if high is None else f"min({above}, {high})"
    while name in formulation.actions:
        name += "_"
    return {"actions": {name: clipped}}


def try_to_prove(formulation: Formulation, tables: dict[str, Any], effort: Effort, work: float) -> Verdict:
    """The verdict with `tables` added, unchecked, within `work`. The end of the whole budget is raised."""
    verdict = decide(formulation.replace(**tables), replace(effort.limited_to(work), check=False, proposed=True))
    if isinstance(verdict, Unknown) and verdict.interrupted:
        raise KeyboardInterrupt
    if not verdict:
        budget.consult()
    return verdict


def counterexample(verdict: Verdict) -> np.ndarray | None:
    """A state at which the task fails, or the one state at which its rule does."""
    if isinstance(verdict, Refuted):
        return np.array(verdict.state, float)
    left = verdict.undecided if isinstance(verdict, Unknown) else None
    return left.low[0] if left is not None and len(left) == 1 and (left.low == left.high).all() else None
