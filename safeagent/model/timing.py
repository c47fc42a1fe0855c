"""The [timing] table, and how long a promise lasts."""

from fractions import Fraction
from typing import Literal, NamedTuple

from safeagent.model.errors import ModelError
from safeagent.model.reader import Reader

MAX_SAMPLES = 100_000
MAX_TIME = 10**20  # With its inverse: no power of a step that a proof takes can overflow or underflow.
_USUAL_STEP = Fraction(1, 100)  # The simulator's, under continuous feedback,
_LEAST_STEPS = 10  # unless an action would then have fewer steps than this.


class Timing(NamedTuple):
    time: Literal["step", "sampled", "continuous"]
    period: Fraction
    samples: int
    within: Fraction | None


def lower_timing(read: Reader) -> Timing:
    doc = read.doc
    period = _span(read, "timing.period", doc.timing.period)
    duration = _span(read, "timing.duration", doc.timing.duration)
    within = _span(read, "task.within", None if doc.task is None else doc.task.within)
    time: Literal["step", "sampled", "continuous"]
    if doc.step is not None:
        if period is not None:
            raise ModelError("timing.period: a [step] map has no period. Remove it, or write the ODE under [flow].")
        time, period = "step", Fraction(1)
    elif period is not None:
        time = "sampled"
    else:
        if read.delay:
            raise ModelError("timing.delay counts samples, so it needs timing.period or [step].")
        time, duration = "continuous", duration or Fraction(1)
        step = read.optional_positive("simulation.step", doc.simulation.step)
        period = duration / min(-(-duration // (step or min(_USUAL_STEP, duration / _LEAST_STEPS))), MAX_SAMPLES)
    samples = _samples_in("timing.duration", duration or period, period, time)
    if samples > MAX_SAMPLES:
        raise ModelError(f"timing.duration: an action may last at most {MAX_SAMPLES} samples. Shorten it.")
    if within is not None and time != "continuous":
        _samples_in("task.within", within, period, time)
    return Timing(time, period, samples, within)


def _span(read: Reader, key: str, text: str | None) -> Fraction | None:
    span = read.optional_positive(key, text)
    if span is not None and max(span, 1 / span) > MAX_TIME:
        raise ModelError(f"{key}: it must be between {1 / MAX_TIME:g} and {MAX_TIME:g}. Rescale time.")
    return span


def _samples_in(key: str, span: Fraction, period: Fraction, time: str) -> int:
    if (samples := span / period).denominator != 1:
        unit = "a whole number of steps" if time == "step" else f"a multiple of the period {float(period):g}"
        raise ModelError(f"{key}: {float(span):g} is not {unit}. Try {float(max(1, round(samples)) * period):g}.")
    return int(samples)
