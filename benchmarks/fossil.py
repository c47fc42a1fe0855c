"""Problems with no function given, beside the times that Fossil 2.0 published for those that come from its table.

    python benchmarks/fossil.py FOLDER [--only NAME ...] [--timeout S]

The first line of each file in FOLDER gives its verdict, and a comment may give Fossil's mean time. Those times were
measured on another machine. Ours are CPU seconds on one thread, with the check, in a warm process.
"""

import argparse
import re
from pathlib import Path
from statistics import geometric_mean

from clock import timed

import safeagent as sa

WARM_UP = sa.Formulation(
    state={"x": [-2, 2], "y": [-2, 2]},
    input={"u": [-9, 9]},
    flow={"x": "y", "y": "sin(x) + u"},
    task={"goal": "x**2 + y**2 <= 0.01", "start": "x**2 + y**2 <= 0.25"},
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--timeout", type=float, default=60)
    options, ratios = parser.parse_args(), []
    sa.synthesize(WARM_UP, jobs=1)
    print("| problem | verdict | seconds | Fossil's | ratio |\n" + "|---" * 5 + "|")
    for path in sorted(options.folder.glob("*.toml")):
        text = path.read_text(encoding="utf-8")
        expected, published = text.splitlines()[0], re.search(r"mean time and success: ([\d.]+) s", text)
        if "open" in expected or (options.only and not any(name in path.stem for name in options.only)):
            continue
        search, how = (sa.verify, {}) if "proved" in expected else (sa.synthesize, {"controller": "--" in expected})
        verdict, seconds = timed(search, sa.load(path), options.timeout, jobs=1, **how)
        theirs = "| "
        if published and verdict:
            ratios.append(float(published[1]) / seconds)
            theirs = f"{published[1]} | {ratios[-1]:.1f} "
        print(f"| {path.stem} | {verdict.status} | {seconds:.2f} | {theirs}|", flush=True)
    if ratios:
        print(f"\nThe geometric mean of those {len(ratios)} ratios is {geometric_mean(ratios):.1f}.")


if __name__ == "__main__":
    main()
