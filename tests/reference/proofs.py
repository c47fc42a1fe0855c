"""Prove random tasks and perturbed files of tests/cases/, check each proof, and count what ends unknown.

python -m tests.reference.proofs 3000 --out proofs --baseline OLDER_CHECKOUT

It fails if the checker rejects a proof, or if more end unknown than under the baseline. What is already in the
folder is not done again: delete here.jsonl after a change.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

from tests.reference.generate.formulations import plausible_task
from tests.reference.generate.routes import as_toml

ROOT = Path(__file__).parents[2]
RANDOM_WORK, CASE_WORK = 20, 300  # Nominal milliseconds for each obligation.
CASE_EVERY = 12


def perturbed(rng, entry):
    """With some of its decimals changed by up to three in a hundred."""
    if isinstance(entry, dict):
        return {key: value if key in ("timing", "name") else perturbed(rng, value) for key, value in entry.items()}
    if isinstance(entry, list):
        return [perturbed(rng, part) for part in entry]
    if isinstance(entry, str):
        return re.sub(r"\b\d+\.\d+\b(?!e)", lambda found: str(perturbed(rng, float(found[0]))), entry)
    return float(f"{entry * rng.uniform(0.97, 1.03):.4g}") if isinstance(entry, float) and rng.random() < 0.5 else entry


def questions(count, seed, skip):
    texts = [path.read_text() for path in sorted((ROOT / "tests" / "cases").glob("*.toml"))]
    cases = [tomllib.loads(text) for text in texts if text.startswith("# expect: proved")]
    seen = set()
    for number in range(count):
        rng = random.Random(f"{seed} {number}")
        tables = perturbed(rng, rng.choice(cases))
        if is_a_new_case := number % CASE_EVERY == 0 and repr(tables) not in seen:
            seen.add(repr(tables))
        if number < skip:
            continue
        if is_a_new_case:
            yield {"kind": "perturbed cases", "tables": tables, "milliseconds": CASE_WORK}
        else:
            yield {"kind": "random tasks", "tables": plausible_task(rng), "milliseconds": RANDOM_WORK}


def lines_of(path):
    return path.read_text().splitlines(keepends=True) if path.exists() else []


def answers(asked, checkout, path):
    """Those in `path`, once the safeagent in `checkout` has added what is missing."""
    if missing := asked[len(lines_of(path)) :]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])}
        command = [sys.executable, "-P", str(Path(__file__).with_name("prove_each.py"))]
        with path.open("a") as output:
            subprocess.run(command, input="".join(missing), text=True, stdout=output, env=environment, check=True)
    return [json.loads(line) for line in lines_of(path)[: len(asked)]]


def main(count, seed, out, baseline):
    out.mkdir(parents=True, exist_ok=True)
    with (path := out / "questions.jsonl").open("a") as file:
        file.writelines(json.dumps(question) + "\n" for question in questions(count, seed, skip=len(lines_of(path))))
    asked = lines_of(path)[:count]
    before = baseline and answers(asked, baseline.resolve(), out / "baseline.jsonl")
    here = answers(asked, ROOT, out / "here.jsonl")
    before = before or here
    tally = Counter()
    for number, (question, now, then) in enumerate(zip(map(json.loads, asked), here, before, strict=True)):
        tally[question["kind"], then["status"], now["status"]] += 1
        if now["status"] == "rejected" or (now["status"] != then["status"] and then["status"] in ("proved", "refuted")):
            reason = " ".join(now["reason"].split())
            (out / f"{then['status']}-{now['status']}-{number}.toml").write_text(
                f"# {reason}\n{as_toml(question['tables'])}"
            )
    for (kind, then, now), number in sorted(tally.items()):
        print(f"{number:6} {kind}: {now}" + f", and {then} under the baseline" * (now != then))
    both = [
        (now, then) for now, then in zip(here, before, strict=True) if "refused" not in (now["status"], then["status"])
    ]
    unknown, unknown_before = (sum(pair[k]["status"] == "unknown" for pair in both) for k in (0, 1))
    statuses = Counter(answer["status"] for answer in here)
    print(f"{statuses['proved']} proofs are valid, and {statuses['rejected']} rejected.")
    print(
        f"Of {len(both)} that are read, {unknown} end unknown"
        + f", and {unknown_before} under the baseline" * bool(baseline)
    )
    return bool(statuses["rejected"]) or unknown > unknown_before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, help="how many formulations to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the answers, and for those that changed")
    parser.add_argument("--baseline", type=Path, help="a checkout of another release")
    sys.exit(main(**vars(parser.parse_args())))
