"""Many formulations, drawn by Hypothesis."""

import hashlib
import tomllib
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.reference.generate.arrays import vectorised
from tests.reference.generate.expressions import chance
from tests.reference.generate.formulations import formulation
from tests.reference.generate.routes import as_toml
from tests.reference.generate.spelling import respelled
from tests.reference.layers import Case, examine

ROUTES = ["directly"] * 3 + ["from_a_file"] * 3 + ["saved_and_loaded", "by_replacing", "by_replacing", "in_sympy"]
# Of the formulations that get so far, how many in a hundred go through a layer. The dearer ones see fewer.
SHARES = {"lowering": 100, "simulator": 12, "verdict": 25, "shield": 100, "wrapper": 60, "vector wrapper": 50, "C": 25}


@st.composite
def cases(draw, shares):
    rng = draw(st.randoms(use_true_random=False))
    layers = frozenset(layer for layer, share in shares.items() if chance(rng, share))
    tables = formulation(rng, plausible="verdict" in layers and chance(rng, 85))
    tables = vectorised(rng, tables) if chance(rng, 15) else tables
    tables = respelled(rng, tables) if chance(rng, 25) else tables
    digest = hashlib.sha256(repr(tables).encode()).hexdigest()
    return Case(tables, rng.choice(ROUTES), int(digest[:12], 16), layers)


def as_file(case, failure=""):
    """A formulation file, whose comments say how it was tried and what came of that."""
    comments = [f"{case.route} {case.seed}", *failure.splitlines()]
    return "".join(f"# {line}\n" for line in comments) + as_toml(case.tables)


def from_file(text):
    _, route, number = text.splitlines()[0].split()
    return Case(tomllib.loads(text), route, int(number))


class _Enough(BaseException):
    """It passes through Hypothesis."""


def run(count, shard, on_failure, timeout=None, shares=SHARES):
    """Compare `count` different formulations, and count what was done. `on_failure` gets (number, case, result)."""
    counts, seen = Counter(), set()

    @seed(shard)
    @settings(max_examples=10 * count, phases=[Phase.generate], database=None, deadline=None, derandomize=False,
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(cases(shares))
    def compare(case):
        if case.seed in seen:
            return
        seen.add(case.seed)
        result = examine(replace(case, timeout=timeout))
        counts.update(result.counts + Counter(formulations=1, failures=bool(result.failure)))
        if (result.failure and on_failure(len(seen), case, result)) or len(seen) == count:
            raise _Enough

    with suppress(_Enough):
        compare()
    return counts
