"""Shares of random formulations agree with the interpreter."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

import safeagent as sa
from tests.reference.compare.share import compare_share
from tests.reference.compare.trial import Disagreement, Trial
from tests.reference.generate.formulations import formulation
from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import precise

SEEDS = [27, 47, 52, 122, 149, 150, 172]  # Of formulations that have a share. Try `compared` on more by hand.
HALF = {"state": {"x": [0, 5]}, "step": {"x": "x**2"}, "task": {"within": 4, "start": {"x": [0, 2]}}}


def compared(seeds, timeout):
    counts = Counter()
    for seed in seeds:
        tables = formulation(random.Random(seed), plausible=True)
        if "task" not in tables or "candidates" in tables["task"]:
            continue
        with suppress(sa.ModelError), precise():
            verdict = sa.verify(sa.Formulation(**tables), timeout, share=0.2, jobs=1)
            if verdict.share and not verdict:
                counts[f"seed {seed}"] += 1
                compare_share(Trial(tables, verdict.formulation, seed, flow.FINE, counts), verdict.share)
    return counts


def test_random_shares_hold_only_starts_that_keep_the_promise():
    assert compared(SEEDS, 60)["compared: a start of a share"]


def test_a_share_that_is_too_large_is_noticed():
    share = sa.verify(question := sa.Formulation(**HALF), share=0.5).share
    with precise():
        compare_share(trial := Trial(HALF, question, 0, flow.COARSE, Counter()), share)
        with pytest.raises(Disagreement, match="too large"):
            compare_share(trial, replace(share, at_least=0.9))
