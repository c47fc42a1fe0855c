"""Time the prover on a folder of claims about networks, or one of them on a local Dask cluster.

    python benchmarks/networks.py FOLDER [--jobs N] [--only NAME ...]
    python benchmarks/networks.py FOLDER --dask NAME [--death]

Each file's first line is `# expect: proved` or `# expect: refuted`. Our time is that of `verify(load(file))`, which
includes the check, in a warm process: CPU time with one job, and otherwise by the wall. If the folder has a peers.csv
(problem, alpha_beta_crown_cpu_s), each ratio rests on the time that is recorded there.
"""

import argparse
import csv
import gc
import os
import signal
import statistics
import threading
import time
from functools import partial
from pathlib import Path

import psutil
from clock import timed

import safeagent as sa

TIMEOUT = 3600
WARM = sa.Formulation(state={"x": [-1, 1]}, claims=[{"name": "warm", "show": "sin(x) < 1"}])


def warm_up():
    """Load the kernels."""
    assert sa.verify(WARM, method="relaxation", jobs=1) and sa.verify(WARM, jobs=1)


class PeakMemory(threading.Thread):
    """The most bytes that this process holds while the block runs."""

    def __enter__(self):
        self.bytes, self._over = 0, threading.Event()
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()

    def run(self):
        while not self._over.wait(0.02 * (self.bytes > 0)):
            self.bytes = max(self.bytes, psutil.Process().memory_info().rss)


def by_the_wall(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def verified(path, jobs, progress=None):
    return sa.verify(sa.load(path), TIMEOUT, jobs=jobs, progress=progress)


def row(path, jobs, peer):
    def clock():
        gc.collect()  # The graph of the run before is gone, so nothing is reused.
        return (timed if jobs == 1 else by_the_wall)(partial(verified, path, jobs))

    with PeakMemory() as peak:
        verdict, seconds = clock()
    if seconds < 2:
        seconds = statistics.median(clock()[1] for _ in range(5))
    expected = path.read_text().splitlines()[0].split()[-1]
    cells = [
        path.stem,
        len(verdict.formulation.core.states),
        verdict.status + " (WRONG)" * (verdict.status != expected),
    ]
    cells += [f"{seconds:.2g}", peer, f"{float(peer) / seconds:.0f}" if peer else "", round(peak.bytes / 1e6)]
    if verdict:
        cells.append(round(len(verdict.certificate.to_bytes()) / 1000))
    elif verdict.status == "unknown" and verdict.undecided and verdict.undecided.share is not None:
        cells.append(f"about {1 - verdict.undecided.share:.2%} of the volume was decided")
    else:
        cells.append("")
    return "| " + " | ".join(map(str, cells)) + " |"


def table(paths, jobs, folder):
    recorded = folder / "peers.csv"
    rows = csv.DictReader(recorded.read_text().splitlines()) if recorded.exists() else ()
    peers = {each["problem"]: each["alpha_beta_crown_cpu_s"] for each in rows}
    warm_up()
    columns = "proved and checked, s | alpha,beta-CROWN as recorded, s | ratio | peak memory, MB | certificate, kB"
    print(f"| problem | states | verdict | {columns} |\n" + "|---" * 8 + "|")
    for path in paths:
        print(row(path, jobs, peers.get(path.stem, "")), flush=True)


def on_a_cluster(path, workers, kill):
    """The certificate's digest, and the seconds by the wall. With `kill`, a worker dies at the first report."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.run(warm_up)
        doomed = list(client.run(os.getpid).values())[:kill]

        def progress(share):
            while doomed:
                os.kill(doomed.pop(), signal.SIGKILL)

        verdict, seconds = by_the_wall(partial(verified, path, client.get_executor(pure=False), progress))
        assert verdict and not doomed, verdict
        return verdict.certificate.digest(), seconds


def cluster_runs(path, death):
    warm_up()
    first, one = on_a_cluster(path, 1, False)
    second, two = on_a_cluster(path, 2, False)
    print(f"One worker takes {one:.1f} s and two take {two:.1f} s, which is {one / two:.2f} times as fast.")
    print(f"The certificates are {'the same' if first == second else 'DIFFERENT'}.", flush=True)
    if death:
        third, seconds = on_a_cluster(path, 2, True)
        print(
            f"With one of two killed it takes {seconds:.1f} s, for {'the same' if third == first else 'ANOTHER'} one."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--dask", metavar="NAME", help="compare two workers with one")
    parser.add_argument("--death", action="store_true", help="with --dask: run once more, and kill a worker")
    options = parser.parse_args()
    if options.dask:
        cluster_runs(options.folder / f"{options.dask}.toml", options.death)
    else:
        paths = [path for path in sorted(options.folder.glob("*.toml")) if path.stem in (options.only or [path.stem])]
        table(paths, options.jobs, options.folder)


if __name__ == "__main__":
    main()
