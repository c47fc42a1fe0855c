"""The two networks and the look-ahead through them, written as definitions of a formulation.

The learner, the controller and the prover all read this one text. For the learner the evaluator's weights are names,
and for the other two they are numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from safeagent.agents.neural.plant import PlantModel, turn_of
from safeagent.model.core import Variable

PREFIX = "net_"
VALUE = f"{PREFIX}value"  # Of a state: its estimated cost to go, from 0 at the goal to 1 at a failure.


class Design(NamedTuple):
    """All of a controller but the weights of its evaluator."""

    model: PlantModel
    centre: np.ndarray  # The evaluator reads (features - centre) / scale.
    scale: np.ndarray
    unit: float  # A cost of 1, on the evaluator's scale.
    hidden: int

    @property
    def weights(self) -> int:
        return (len(self.scale) + 2) * self.hidden + 1


def score(action: int) -> str:
    """The name of an action's predicted cost plus the value of its predicted successor."""
    return f"{PREFIX}score{action}"


def number(value: float) -> str:
    return f"{value:.7g}"


def _affine(weights: Iterable[str], terms: Iterable[str], bias: str) -> str:
    parts = [f"{weight} * {term}" for weight, term in zip(weights, terms, strict=True) if weight not in ("0", "-0")]
    return " + ".join([*parts, bias]).replace("+ -", "- ")


def plain_names(states: Sequence[Variable]) -> list[str]:
    """Names that can be arguments, or the ends of other names, as p[0] cannot."""
    return [x.name if x.name.isidentifier() else f"{PREFIX}x{k}" for k, x in enumerate(states)]


def _features(states: Sequence[Variable], names: Sequence[str]) -> list[str]:
    texts = []
    for state, name in zip(states, names, strict=True):
        angle = name if np.isclose(turn_of(state), 2 * np.pi) else f"2 * pi * {name} / {turn_of(state)!r}"
        texts += [f"cos({angle})", f"sin({angle})"] if state.periodic else [name]
    return texts


def definitions(states: Sequence[Variable], design: Design, weights: Sequence[str]) -> dict[str, str]:
    model, plain = design.model, plain_names(states)
    seen, names = _features(states, [state.name for state in states]), ", ".join(plain)
    scaled = [
        f"({_affine([number(1 / scale)], [text], number(-centre / scale))})" if (centre, scale) != (0, 1) else text
        for text, centre, scale in zip(_features(states, plain), design.centre, design.scale, strict=True)
    ]
    rows = np.reshape(weights[:-1], (design.hidden, -1)).tolist()
    texts = {f"{PREFIX}unit{j}({names})": f"tanh({_affine(row[:-2], scaled, row[-2])})" for j, row in enumerate(rows)}
    total = _affine([row[-1] for row in rows], texts, weights[-1])
    texts[f"{VALUE}({names})"] = f"(1 + tanh(({total}) / 2)) / 2"  # The logistic function.
    for action, biases in enumerate(model.biases):
        units = {
            f"{PREFIX}model{action}_{j}": f"tanh({_affine(map(number, column), seen, number(bias))})"
            for j, (column, bias) in enumerate(zip(model.inner.T, biases, strict=True))
        }
        *changes, cost = (
            _affine(map(number, column), units, number(offset))
            for column, offset in zip(model.outer.T, model.offset, strict=True)
        )
        after = {
            f"{PREFIX}next{action}_{name}": f"{state.name} + {change}".replace("+ -", "- ")
            for state, name, change in zip(states, plain, changes, strict=True)
        }
        texts |= units | after | {score(action): f"{number(design.unit)} * ({cost}) + {VALUE}({', '.join(after)})"}
    return texts
