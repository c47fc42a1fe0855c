"""Which theorem of Perkins (2002, chapter 7) covers a search, as far as can be told before it starts."""

from typing import NamedTuple

from safeagent.shield.freedom import MAX_SETTING
from safeagent.shield.shield import Shield

# For each algorithm: the theorem that makes it end without a finite tree, and whether its plan is then optimal.
ALGORITHMS = {
    "astar": ("7.5", True),
    "uniform-cost": ("7.6", True),
    "dfbnb": ("7.7", True),
    "idastar": ("7.5", True),
    "anytime": ("7.5", True),
    "best-first": ("7.5", False),
    "quickest-descent": ("7.1", False),
    "rfds-zero": (None, False),
    "rfds-scaled": ("7.9", False),
    "rfds-rollout": ("7.9", False),
}


class Guarantee(NamedTuple):
    """`terminates`: given time and memory enough, the search is proved to end with a plan. It does so by `theorems`."""

    terminates: bool
    theorems: tuple[str, ...]
    text: str


def guarantee(algorithm: str, shield: Shield | None, prunes: bool, least_cost: float, descends: bool) -> Guarantee:
    """`shield` has a certificate that covers the start. `descends`: the search is guided by that certificate's L."""
    theorem, optimal = ALGORITHMS[algorithm]
    best = "an optimal plan" if optimal else "a plan"
    endless = f"each sample costs at least {least_cost:.3g}, so endless plans cost without bound"
    if shield is None:
        text = "No theorem promises that it ends, since no certificate shows that there is a plan (Theorem 7.1)."
        if optimal and least_cost > 0:
            text += f" If there is one, it returns an optimal plan by Theorem {theorem}: {endless}."
        return Guarantee(False, (), text)
    if prunes and shield.freedom.free_steps < MAX_SETTING:
        bound = "" if shield.step_bound is None else f", from the task's starts within {shield.step_bound} actions"
        text = f"Every branch that the shield allows reaches the goal{bound}. The tree is finite (Theorem 7.4), so it"
        if optimal:
            return Guarantee(True, ("7.2", "7.4"), f"{text} ends with the best plan that is allowed (Theorem 7.2).")
        return Guarantee(True, ("7.4",), f"{text} ends with a plan.")
    exists = "The certificate shows that there is a plan (Theorem 7.1)"
    if theorem is None:
        return Guarantee(False, ("7.1",), f"{exists}, but no theorem says that this search finds one. Use a shield.")
    if theorem in ("7.1", "7.7", "7.9") and not descends:
        return Guarantee(False, ("7.1",), f"{exists}, but this search does not follow its L, so no theorem applies.")
    if theorem == "7.1":
        return Guarantee(True, ("7.1",), f"{exists}, and quickest descent finds one.")
    if not least_cost > 0:
        text = f"{exists}. Theorem {theorem} also needs endless plans to cost without bound, which was not shown."
        return Guarantee(False, ("7.1",), text)
    theorems = ("7.1", "7.3", theorem) if optimal else ("7.1", theorem)
    return Guarantee(True, theorems, f"{exists}, and {endless}. By Theorem {theorem} the search ends with {best}.")
