"""Time the prover beside its peers on a folder of single-claim problems.

    python benchmarks/prover.py FOLDER [--no-peers] [--threads]

Each file's first line is `# expect: proved` or `# expect: refuted`. z3 and cvc5 run live, for 3 s each. If the folder
has a peers.csv with recorded times (problem, dreal_s, z3_s), dReal's are scaled by how z3's live times compare with
its recorded ones. Our time is the median CPU time of `verify(load(file))`, which includes the check, on one thread in a
warm process.
"""

import argparse
import csv
import gc
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from clock import timed

import safeagent as sa
from safeagent.certificate import Proof
from safeagent.check.smtlib import export

LIMIT = 3.0
# Problems on which the best peer takes this long enter the headline ratio. It is in seconds of the machine that made
# the record, so that a quicker machine does not leave out the problems on which we gain least.
SLOW = 0.25


def solve(solver, path, pipe):
    if solver == "z3":
        import z3

        instance = z3.Solver()
        instance.from_file(str(path))
        began = time.process_time()
        answer = str(instance.check())
    else:
        import cvc5

        instance = cvc5.Solver(cvc5.TermManager())
        parser = cvc5.InputParser(instance)
        parser.setFileInput(cvc5.InputLanguage.SMT_LIB_2_6, str(path))
        began, answer = time.process_time(), ""
        while not (command := parser.nextCommand()).isNull():
            answer = command.invoke(instance, parser.getSymbolManager()).strip()
    pipe.send((answer, time.process_time() - began))


def peer(solver, path, expected):
    """The CPU seconds that a solver takes to give the right answer, or None."""
    if solver == "z3" and any(f"({name} " in path.read_text() for name in ("sin", "cos", "exp")):
        return None  # z3 cannot decide these.
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=solve, args=(solver, path, theirs))
    process.start()
    answer, seconds = ours.recv() if ours.poll(LIMIT + 1.5) else (None, None)
    process.kill()
    process.join()
    return seconds if answer == {"proved": "unsat", "refuted": "sat"}[expected] and seconds <= LIMIT else None


def verified(path, jobs=1):
    return sa.verify(sa.load(path), timeout=60, jobs=jobs)


def afresh(function, *arguments, **options):
    gc.collect()  # The graph of the run before is gone, so nothing is reused.
    return timed(function, *arguments, **options)[1]


def by_the_wall(path, jobs):
    began = time.perf_counter()
    verified(path, jobs)
    return time.perf_counter() - began


def measure(path, peers):
    row = {"name": path.stem, "expected": path.read_text().splitlines()[0].split()[-1]}
    repeats = 5 if afresh(verified, path) < 1 else 1
    row["ours"] = statistics.median(afresh(verified, path) for _ in range(repeats))
    verdict = verified(path)
    row["verdict"] = verdict.status
    if verdict:
        row["check"] = afresh(sa.check_certificate, verdict.certificate, jobs=1)
        row["kB"] = len(verdict.certificate.to_bytes()) / 1000
    with tempfile.TemporaryDirectory() as folder:
        for query in export(sa.Certificate(verdict.formulation, (Proof("z3"),)), folder) if peers else ():
            row |= {solver: peer(solver, query, row["expected"]) for solver in ("z3", "cvc5")}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--threads", action="store_true", help="compare two threads with one, on the slow problems")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.toml"))
    rows = [measure(path, not options.no_peers) for path in paths]
    table = options.folder / "peers.csv"
    recorded = {row["problem"]: row for row in csv.DictReader(table.read_text().splitlines())} if table.exists() else {}
    both = [(row["z3"], recorded.get(row["name"], {}).get("z3_s")) for row in rows if row.get("z3")]
    ratios = [live / float(then) for live, then in both if then]
    scale = statistics.median(ratios) if ratios else 1.0
    columns = "proved and checked, s | dReal, s | z3, s | cvc5, s | best peer / ours | certificate, kB | check alone, s"
    print(f"| problem | verdict | {columns} |")
    print("|---" * 9 + "|")
    gains, lags = [], []
    for row in rows:
        then = recorded.get(row["name"], {}).get("dreal_s")
        times = [float(then) * scale if then else None, row.get("z3"), row.get("cvc5")]
        best = min(filter(None, times), default=None)
        gains += [best / row["ours"]] if best and best >= SLOW * scale else []
        lags += [row["ours"] - best] if best else []
        cells = [row["ours"], *times, best and best / row["ours"], row.get("kB"), row.get("check")]
        verdict = row["verdict"] + " (WRONG)" * (row["verdict"] != row["expected"])
        print(
            f"| {row['name']} | {verdict} | " + " | ".join(f"{float(f'{x:.2g}'):g}" if x else "" for x in cells) + " |"
        )
    if gains:
        print(f"\nRecorded times were scaled by {scale:.2f}.")
        print(f"On the {len(gains)} problems where the best peer takes {SLOW * scale:.2f} s or more, the geometric")
        print(f"mean of its time over ours is {statistics.geometric_mean(gains):.0f}.")
        print(f"We are never slower than the best peer by more than {max(0, *lags):.3f} s.")
    for path, row in zip(paths, rows, strict=True):
        if options.threads and row["ours"] > 1:
            one, two = (min(by_the_wall(path, jobs) for _ in range(2)) for jobs in (1, 2))
            print(f"{row['name']}: two threads are {one / two:.2f} times as fast as one.")


if __name__ == "__main__":
    main()
