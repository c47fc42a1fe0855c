"""[noise]: the distributions. A plain Variable is normal if it has a deviation, and otherwise uniform on its range."""

from dataclasses import dataclass
from fractions import Fraction

from safeagent.model import document
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.model.reader import Reader
from safeagent.model.syntax import identifier

MAX_VALUES = 1_000


@dataclass(frozen=True, kw_only=True)
class TruncatedNormal(Variable):
    """Normal about zero, given that the draw is within the range, which holds zero."""

    scale: Fraction  # The deviation before truncation.


@dataclass(frozen=True, kw_only=True)
class Triangular(Variable):
    """Its density rises in a straight line from one end of the range to `mode`, and falls to the other."""

    mode: Fraction


@dataclass(frozen=True, kw_only=True)
class Finite(Variable):
    values: tuple[Fraction, ...]  # In increasing order.
    probabilities: tuple[Fraction, ...]  # Each is positive, and their sum is 1.


def noises(read: Reader, name: str, entry: document.Noise) -> list[Variable]:
    """One variable for each element. They are independent."""
    key, names, shape = f"noise.{name}", read.elements(name), read.shapes[identifier(name)]
    kinds = sum(kind is not None for kind in (entry.normal, entry.uniform, entry.triangular, entry.finite))
    if kinds != 1:
        raise ModelError(
            f"{key}: give either normal = deviation, uniform = [low, high], triangular = [low, mode, high] or "
            f"finite = [values]."
        )
    if entry.truncate is not None and entry.normal is None:
        raise ModelError(f"{key}: truncate belongs with normal.")
    if entry.weights is not None and entry.finite is None:
        raise ModelError(f"{key}: weights belong with finite.")
    if entry.uniform is not None:
        uniform = read.ranges(key, names, shape, entry.uniform)
        if any(noise.low is None or noise.high is None for noise in uniform):
            raise ModelError(f"{key}: give uniform = [low, high] with finite bounds.")
        return uniform
    only_with_risk = entry.normal is None or entry.truncate is not None
    if only_with_risk and (read.doc.task is None or read.doc.task.risk is None):
        raise ModelError(
            f"{key}: only a proof of task.risk uses this distribution. State the risk, or for a sure promise declare "
            f"the range under [uncertain]."
        )
    if entry.triangular is not None:
        return [_triangular(read, key, each, entry.triangular) for each in names]
    if entry.finite is not None:
        values, probabilities = _finite(read, key, entry.finite, entry.weights)
        low, high = g.const(values[0]), g.const(values[-1])
        whole = read.is_whole(entry)
        return [Finite(each, low, high, whole, values=values, probabilities=probabilities) for each in names]
    if (least := min(deviations := read.rationals(key, entry.normal, shape))) <= 0:
        raise ModelError(f"{key}: got {float(least):g}. It must be positive.")
    if entry.truncate is None:
        return [Variable(each, None, None, deviation=sigma) for each, sigma in zip(names, deviations, strict=True)]
    a, b = (read.rational(f"{key}.truncate", end) for end in entry.truncate)
    if not (a <= 0 <= b and a < b):
        raise ModelError(f"{key}.truncate: give [low, high] around zero, which is the mean before truncation.")
    return [TruncatedNormal(z, g.const(a), g.const(b), scale=sigma) for z, sigma in zip(names, deviations, strict=True)]


def _triangular(read: Reader, key: str, name: str, corners: list[str]) -> Triangular:
    numbers = [read.rational(f"{key}.triangular", text) for text in corners]
    if len(numbers) != 3 or sorted(numbers) != numbers or numbers[0] == numbers[2]:
        raise ModelError(f"{key}.triangular: give [low, mode, high], in increasing order.")
    return Triangular(name, g.const(numbers[0]), g.const(numbers[2]), mode=numbers[1])


def _finite(
    read: Reader, key: str, listed: list[str], weights: list[str] | None
) -> tuple[tuple[Fraction, ...], tuple[Fraction, ...]]:
    if not 0 < len(listed) <= MAX_VALUES:
        raise ModelError(f"{key}.finite: list from 1 to {MAX_VALUES} values.")
    values = [read.rational(f"{key}.finite", text) for text in listed]
    shares = [read.rational(f"{key}.weights", text) for text in (["1"] * len(values) if weights is None else weights)]
    if len(shares) != len(values) or min(shares) <= 0:
        raise ModelError(f"{key}.weights: give a positive weight for each of the {len(values)} values.")
    if len(set(values)) < len(values):
        raise ModelError(f"{key}.finite: a value is listed twice. List it once, with the sum of its weights.")
    ordered, total = sorted(zip(values, shares, strict=True)), sum(shares)
    return tuple(value for value, _ in ordered), tuple(share / total for _, share in ordered)
