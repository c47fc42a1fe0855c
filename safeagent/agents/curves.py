"""What happened in each trial of some runs: summaries, learning curves and files. These are estimates, not proofs."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeagent.agents.exchange import ARRIVED, ENDINGS, FAILED, TIMED_OUT
from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically

FINAL = 100
PICTURES = (".png", ".svg", ".pdf")
_OUTCOMES = {event: name for name, event in ENDINGS.items()}


class Band(NamedTuple):
    """The mean over runs, with its 95 % confidence interval by Student's t. One run gives an interval of NaN."""

    trials: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Trials:
    """Trials of one kind, as (runs, trials) arrays. A trial that a stopped run never made has the cost NaN."""

    costs: np.ndarray  # Not discounted.
    steps: np.ndarray
    outcomes: np.ndarray

    @property
    def timed_out(self) -> np.ndarray:
        return self.outcomes == TIMED_OUT

    @property
    def failed(self) -> np.ndarray:
        return self.outcomes == FAILED

    @property
    def arrived(self) -> np.ndarray:
        return self.outcomes == ARRIVED

    def final_cost(self, count: int = FINAL) -> float:
        """The mean over all runs of the last `count` trials."""
        return float(self.costs[:, -count:].mean())

    def curve(self, points: int = 200) -> Band:
        """The learning curve, with neighbouring trials averaged so that it has at most this many points."""
        from scipy.special import stdtrit

        runs, count = self.costs.shape
        firsts = np.arange(0, count, -(-count // max(points, 1)))
        sizes = np.diff([*firsts, count])
        means = np.add.reduceat(self.costs, firsts, axis=1) / sizes
        mean = means.mean(axis=0)
        half = stdtrit(runs - 1, 0.975) * means.std(axis=0, ddof=1) / np.sqrt(runs) if runs > 1 else np.nan
        return Band(firsts + (sizes + 1) / 2, mean, mean - half, mean + half)


class Curves:
    """Learning trials, each followed by a test trial, in which the agent is greedy and learns nothing."""

    def __init__(self, costs: np.ndarray, steps: np.ndarray, outcomes: np.ndarray, has_goal: bool = True) -> None:
        costs = np.where(outcomes == 0, np.nan, costs)
        self.learning, self.test = (Trials(costs[:, k::2], steps[:, k::2], outcomes[:, k::2]) for k in (0, 1))
        self.runs, self.trials = self.learning.costs.shape
        self.steps = int(steps.sum())
        self.failures = int((outcomes == FAILED).sum())
        self.timeouts = int((outcomes == TIMED_OUT).sum()) if has_goal else 0  # Other tasks are meant to last.

    @property
    def final_test_cost(self) -> float:
        """The mean over all runs of the last 100 test trials."""
        return self.test.final_cost()

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(["run", "trial", "kind", "cost", "steps", "outcome"])
        for run in range(self.runs):
            columns = [
                zip(part.costs[run].tolist(), part.steps[run].tolist(), part.outcomes[run].tolist(), strict=True)
                for part in (self.learning, self.test)
            ]
            writer.writerows(
                (run, trial, kind, cost, steps, _OUTCOMES[outcome])
                for trial, pair in enumerate(zip(*columns, strict=True), 1)
                for kind, (cost, steps, outcome) in zip(("learning", "test"), pair, strict=True)
                if outcome
            )
        return text.getvalue()

    def save_csv(self, path: str | Path) -> None:
        write_atomically(path, self.to_csv().encode())

    def plot(self, axes: Any = None, label: str = "", kinds: tuple[str, ...] = ("learning", "test")) -> Any:
        """Draw the curves with their confidence bands, on new matplotlib axes unless some are given. Returns them.

        `label` is the whole legend of a single curve, and otherwise comes before each kind.
        """
        from matplotlib.figure import Figure

        axes = axes or Figure(figsize=(7, 4), layout="constrained").subplots()
        for kind in kinds:
            band = getattr(self, kind).curve()
            words = label if label and len(kinds) == 1 else f"{label}: {kind} trials" if label else f"{kind} trials"
            (line,) = axes.plot(band.trials, band.mean, label=words.replace("$", r"\$"))
            axes.fill_between(band.trials, band.low, band.high, color=line.get_color(), alpha=0.25, linewidth=0)
        axes.set(xlabel="trial", ylabel=f"cost, mean of {self.runs} run{'s' * (self.runs > 1)}")
        axes.legend()
        return axes

    def save_plot(self, path: str | Path) -> None:
        self.plot().figure.savefig(picture := io.BytesIO(), format=picture_format(path))
        write_atomically(path, picture.getvalue())


def picture_format(path: str | Path) -> str:
    if (suffix := Path(path).suffix.lower()) not in PICTURES:
        raise ModelError(f"{path}: the ending chooses the format. Use {', '.join(PICTURES)}.")
    return suffix[1:]
