"""A model fitted to transitions, with a range for its error that rests on held-out runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from numbers import Integral, Real
from typing import Any

import numpy as np

from safeagent.floating import ieee
from safeagent.importers.points import enclosed, read_terms
from safeagent.importers.regression import Regression, regress
from safeagent.importers.transitions import MAX_TRANSITIONS, Transitions, gather
from safeagent.model import exact
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

MAX_HIDDEN = 64
NETWORK = "fitted"
_FEWEST_RUNS = 10
_ROWS_FOR_EACH_WEIGHT = 2
_UNVISITED = 0.2  # The share of a range, at either end, that the data may leave empty.
_INDEPENDENT = 0.01  # The share of its deviation by which a quantity must vary apart from all the others.
_ROUNDING = 1e-12  # The least error, relative to a state's size, that a fit in doubles can be held to.
_DYNAMICS = ("flow", "step", "reset", "noise")


@ieee()
def fit_model(
    data: Any,
    state: Mapping[Any, Any],
    input: Mapping[Any, Any] | None = None,
    *,
    terms: Sequence[str] = (),
    hidden: int = 0,
    confidence: float = 0.95,
    margin: float = 1.25,
    samples: int = 4_000,
    observe: Callable[[Any], Any] | None = None,
    seed: int = 0,
    **tables: Any,
) -> Formulation:
    """A formulation whose [step] is fitted to `data`, with each state's error under [uncertain].

    `data` is (states, inputs, next_states), a CSV file, a table of columns, a function next_state(state, input), or a
    Gymnasium environment, whose observations `observe` turns into states. The last two are run for `samples` steps.
    `state` and `input` are the formulation's tables, and only transitions from within their ranges are used. Further
    tables, such as `task` and `actions`, are added to the result.

    The model is linear in the states (an angle's sine and cosine), the inputs and the expressions `terms`, plus a layer
    of `hidden` tanh units. It is fitted to half of the runs. The errors' ranges are `margin` times as wide as those
    that hold every transition of all the runs.

    That is statistical, and the verdict says so. If the n held-out runs are independent draws of one kind then, with
    the `confidence` given, a share (1 - confidence)^(1/n) of all such runs stays within the ranges throughout.
    Nothing is promised for a plant that is driven elsewhere, and the shield's monitor reports any step outside them.
    """
    _require_settings(hidden, confidence, margin, samples, terms, tables)
    declared = {"state": state, "input": input or {}} | {key: tables.pop(key, {}) for key in ("define", "networks")}
    frame = Formulation(**declared, claims=[{"show": "true"}])
    states, inputs, rng = frame.core.states, frame.core.inputs, np.random.default_rng(seed)
    if special := [x.name for x in states if x.integer or x.hidden]:
        raise ModelError(f"state.{special[0]}: only real states that are measured can be fitted.")
    log = _within_ranges(gather(data, states, inputs, samples, observe, rng), states, inputs)
    texts = [*(text for x in states for text in _as_features(x)), *(u.name for u in inputs), *(f"({t})" for t in terms)]
    runs = _independent_runs(log)
    held_out = rng.permutation(runs.max(initial=0) + 1)[runs] % 2 == 1
    features = _values(frame, texts, log)
    stopped = _stopped(log, states)
    fitted = ~held_out & ~stopped.any(1)
    _require_informative(log, features[fitted], texts, [*states, *inputs], hidden)

    changes = _differences(log.next_states, log.states, states)
    fit = regress(features[fitted], changes[fitted], hidden, rng)
    if fit.network:
        declared["networks"] = {**declared["networks"], NETWORK: fit.network}
    steps = {x.name: _prediction(x.name, k, fit, texts) for k, x in enumerate(states)}
    predicted = _values(frame.replace(networks=declared["networks"]), list(steps.values()), log)
    errors = _differences(log.next_states, predicted, states)
    errors = np.where(stopped * errors < 0, 0, np.abs(errors))  # A prediction beyond a limit is stopped there too.

    _require_no_jump(log, errors, states)

    held_out_runs = len(np.unique(runs[held_out]))
    evidence = {"coverage": coverage(held_out_runs, confidence), "confidence": confidence, "samples": held_out_runs}
    bounds = margin * tolerance_bounds(errors, held_out, _ROUNDING * (1 + np.abs(log.states).max(0)))
    names = [f"{_plain(x.name)}_error" for x in states]
    model = Formulation(
        name="fitted",
        **declared,
        uncertain={
            name: {"range": [-b, b]} | evidence for name, b in zip(names, map(_rounded_up, bounds), strict=True)
        },
        step={x: f"{prediction} + {name}" for (x, prediction), name in zip(steps.items(), names, strict=True)},
        actions=tables.pop("actions", None) or _menu(frame, log),
        task={},
    )
    return model.replace(**({"task": None} if "claims" in tables else {}) | tables)


def tolerance_bounds(errors: np.ndarray, held_out: np.ndarray, least: np.ndarray) -> np.ndarray:
    """A bound for each column of `errors`, which together hold every row.

    The proportions between the bounds come from the rows that were fitted, so the held-out rows decide only one number:
    their largest error in those proportions. That makes one order statistic cover all the states at once.
    """
    proportions = np.maximum(errors[~held_out].max(0), least)
    return np.asarray(proportions * max(1.0, (errors[held_out] / proportions).max()))


def coverage(count: int, confidence: float) -> float:
    """The share of a distribution that lies at or below the largest of `count` independent draws, rounded down.

    If that share were less than p, every draw would have fallen in a part of probability at most p, which has a chance
    of at most p^count. Setting that to 1 - confidence gives p. This is Wilks's tolerance bound.
    """
    missed = -math.expm1(math.log1p(-confidence) / count)
    return float(1 - Context(2, ROUND_CEILING).create_decimal_from_float(missed * (1 + 1e-12)))


def _rounded_up(bound: float) -> float:
    return -float(Context(3, ROUND_FLOOR).create_decimal_from_float(-float(bound)))


def _require_settings(hidden: Any, confidence: Any, margin: Any, samples: Any, terms: Any, tables: Any) -> None:
    for name, value, kind, fits, expected in [
        ("hidden", hidden, Integral, lambda: 0 <= hidden <= MAX_HIDDEN, f"a number of units from 0 to {MAX_HIDDEN}"),
        ("confidence", confidence, Real, lambda: 0 < confidence < 1, "a probability between 0 and 1, such as 0.95"),
        ("margin", margin, Real, lambda: 1 <= margin < math.inf, "a factor of at least 1"),
        ("samples", samples, Integral, lambda: 0 < samples <= MAX_TRANSITIONS, f"a count up to {MAX_TRANSITIONS}"),
        ("terms", terms, list | tuple, lambda: True, 'a list of expressions, such as ["v * abs(v)"]'),
    ]:
        if not (isinstance(value, kind) and fits()):
            raise ModelError(f"{name}: got {value!r:.40}, and expected {expected}.")
    if given := [name for name in _DYNAMICS if name in tables]:
        raise ModelError(f"{given[0]}: the dynamics come from the data. Give what you know of them as terms.")


def _within_ranges(log: Transitions, states: Sequence[Variable], inputs: Sequence[Variable]) -> Transitions:
    """The transitions that start within the ranges, once angles are wrapped."""
    wrapped = log.states.copy()
    for k, x in enumerate(states):
        if x.periodic:
            wrapped[:, k] = x.box[0] + (wrapped[:, k] - x.box[0]) % _period(x)
    low, high = np.array([x.box for x in (*states, *inputs)]).T
    points = np.hstack([wrapped, log.inputs])
    slack = np.abs(points) * np.finfo(np.float32).eps  # A logged limit may have been rounded outward.
    inside = ((low <= points + slack) & (points - slack <= high)).all(1)
    return Transitions(wrapped, log.inputs, log.next_states, log.runs)[inside]


def _period(x: Variable) -> float:
    assert x.low is not None and x.high is not None
    return exact.nearest(x.high - x.low)


def _differences(after: np.ndarray, before: np.ndarray, states: Sequence[Variable]) -> np.ndarray:
    """For an angle, the shorter way round."""
    differences = after - before
    for k, x in enumerate(states):
        if x.periodic:
            differences[:, k] -= _period(x) * np.round(differences[:, k] / _period(x))
    return np.asarray(differences)


def _stopped(log: Transitions, states: Sequence[Variable]) -> np.ndarray:
    """1 where a saturating state ends at its upper limit, -1 at its lower one, and otherwise 0."""
    low, high = np.array([x.box for x in states]).T
    side = (log.next_states >= high).astype(int) - (log.next_states <= low)
    return np.asarray(side * [x.saturate for x in states])


def _as_features(x: Variable) -> list[str]:
    if not x.periodic:
        return [x.name]
    angle = x.name if _period(x) == math.tau else f"{math.tau / _period(x)!r} * {x.name}"
    return [f"sin({angle})", f"cos({angle})"]


def _independent_runs(log: Transitions) -> np.ndarray:
    """A number from 0 for each transition's run. A few long runs are cut into stretches of about √n steps."""
    names, runs = np.unique(log.runs, return_inverse=True)
    if len(names) >= _FEWEST_RUNS or not len(log):
        return runs
    stretches = np.empty(len(log), int)
    stretches[np.argsort(runs, kind="stable")] = np.arange(len(log)) // math.isqrt(len(log))
    return stretches


def _values(frame: Formulation, texts: Sequence[str], log: Transitions) -> np.ndarray:
    """A column for each expression, at the start of each transition."""
    terms = read_terms(frame, "terms", texts)
    roots = [*(term.value for term in terms), *(term.defined for term in terms)]
    low, high = enclosed(roots, frame, np.hstack([log.states, log.inputs]))
    values, defined = np.hsplit((low + high) / 2, 2)
    if not (usable := ((defined == 1) & np.isfinite(values)).all(0)).all():
        raise ModelError(f"terms: {texts[int(np.argmin(usable))]:.80} is undefined at some logged state.")
    return np.asarray(values)


def _require_informative(
    log: Transitions, features: np.ndarray, texts: Sequence[str], variables: Sequence[Variable], hidden: int
) -> None:
    """Refuse data that a model would fit well while it is wrong for the ranges, or for other actions."""
    needed = 2 * _FEWEST_RUNS + _ROWS_FOR_EACH_WEIGHT * (len(texts) + 1) * (hidden + 1)
    if len(features) < needed:
        raise ModelError(
            f"only {len(log)} transitions start within the ranges, and this model needs about {2 * needed}. "
            "Log more, or check the ranges and their units."
        )
    for x, values in zip(variables, np.hstack([log.states, log.inputs]).T, strict=True):
        low, high = x.box
        if x.periodic:
            ordered = np.sort(values)
            unvisited = np.diff(ordered, append=ordered[0] + high - low).max() / 2
        else:
            unvisited = max(values.min() - low, high - values.max())
        if math.isinf(unvisited) or unvisited > _UNVISITED * (high - low):
            raise ModelError(
                f"the data show nothing about much of the range of {x.name}, as they run from {values.min():.4g} to "
                f"{values.max():.4g}. Narrow the range, or log more."
            )
    centred = features - features.mean(0)
    for k in reversed(range(len(texts))):
        others = np.delete(centred, k, axis=1)
        own = centred[:, k] - others @ np.linalg.lstsq(others, centred[:, k])[0]
        if texts[k] in (x.name for x in variables) and not own.std() > _INDEPENDENT * centred[:, k].std():
            raise ModelError(
                f"in the data, {texts[k]} follows from the rest, as under a fixed controller, so its own effect cannot "
                "be told. Log runs in which it varies freely, such as with noise added to the inputs."
            )


def _require_no_jump(log: Transitions, errors: np.ndarray, states: Sequence[Variable]) -> None:
    """An error of half the range would still be sound, and nothing could be proved with it."""
    for k, x in enumerate(states):
        row = np.argmax(errors[:, k])
        if errors[row, k] > (x.box[1] - x.box[0]) / 2:
            raise ModelError(
                f"the model misses by over half the range where {x.name} goes from {log.states[row, k]:.6g} to "
                f"{log.next_states[row, k]:.6g}. If that is an angle wrapping, declare it with periodic = true. "
                "If it is a reset, mark the episodes."
            )


def _prediction(name: str, row: int, fit: Regression, texts: Sequence[str]) -> str:
    parts = [name, *(f"{slope:.12g} * {factor}" for slope, factor in zip(fit.slopes[row], texts, strict=True))]
    parts.append(f"{fit.offset[row]:.12g}")
    if fit.network:
        parts.append(f"{NETWORK}{f'_{row + 1}' if fit.network.outputs > 1 else ''}({', '.join(texts)})")
    return " + ".join(parts).replace("+ -", "- ")


def _plain(name: str) -> str:
    """p_0 for the element p[0]."""
    return name.replace("[", "_").replace(",", "_").removesuffix("]")


def _menu(frame: Formulation, log: Transitions) -> dict[str, dict[str, str]]:
    """Every input in the middle of its range, and then each at either end. A switch has no middle."""
    inputs = frame.core.inputs
    ranges = {u.name: frame.written.ranges[u.name] for u in inputs}
    middle = {
        u.name: str(ranges[u.name][0]) if len(np.unique(values)) == 2 else f"{np.mean(u.box):.12g}"
        for u, values in zip(inputs, log.inputs.T, strict=True)
    }
    ends = {
        f"{_plain(name)}_{side}": middle | {name: str(end)}
        for name, both in ranges.items()
        for side, end in zip(("low", "high"), both, strict=True)
    }
    return ends if not middle or middle in ends.values() else {"middle": middle} | ends
