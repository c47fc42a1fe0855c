"""Hold the product to the reference interpreter on random formulations, or on a file that an earlier run wrote.

python -m tests.reference 5000 --seed 1 --out found    # Each seed is a shard of its own.
python -m tests.reference found/1-234.toml
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from tests.reference import campaign
from tests.reference.layers import examine
from tests.reference.shrink import shrunk


def replay(path, attempts):
    case = campaign.from_file(path.read_text())
    if (result := examine(case)).failure:
        case, result = shrunk(case, result, attempts)
    print(campaign.as_file(case, result.failure) if result.failure else f"{path}: they agree")
    return bool(result.failure)


def explore(count, options):
    kinds, shares = Counter(), campaign.SHARES | {"verdict": options.verdicts, "simulator": options.verdicts // 2}

    def report(number, case, result):
        kinds[kind := f"{result.layer}: {result.failure.splitlines()[0]}"] += 1
        print(f"formulation {number}, {kind}", flush=True)
        if options.out:
            case, result = shrunk(case, result, options.shrink * (kinds[kind] == 1))
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / f"{options.seed}-{number}.toml").write_text(campaign.as_file(case, result.failure))
        return options.first

    for name, number in sorted(campaign.run(count, options.seed, report, options.timeout, shares).items()):
        print(f"{number:9} {name}")
    print(f"{time.process_time():9.0f} CPU seconds")
    return bool(kinds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", help="a number of formulations, or files to try again")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder for each formulation on which they disagree")
    parser.add_argument("--shrink", type=int, default=200, help="attempts to shrink the first of each kind")
    parser.add_argument(
        "--verdicts", type=int, default=campaign.SHARES["verdict"], help="how many in a hundred get one"
    )
    parser.add_argument("--timeout", type=float, help="seconds after which a verdict is given up")
    parser.add_argument("--first", action="store_true", help="stop at the first disagreement")
    options = parser.parse_args()
    failed = [
        explore(int(what), options) if what.isdigit() else replay(Path(what), options.shrink) for what in options.what
    ]
    sys.exit(any(failed))
