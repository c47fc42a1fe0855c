"""Candidate Lyapunov functions, from sympy expressions, text or plain callables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safeagent.model import graph as g
from safeagent.model.errors import ModelError, located
from safeagent.model.parse import Scope
from safeagent.model.syntax import spelling
from safeagent.numeric.compile import Compiled


class Candidates:
    """Named functions of the state. A formula may use `states` and `define`; a callable gets the state as it is."""

    def __init__(
        self, given: Mapping[str, Any] | Sequence[Any], states: Sequence[str], define: Mapping[str, str]
    ) -> None:
        if not (given := self.named(given)):
            raise ModelError("LL needs at least one candidate. In a formulation, they go in [learning.ll.candidates].")
        self.names, self.define = tuple(given), dict(define)
        self.callables = {name: item for name, item in given.items() if _is_callable(item)}
        self.texts = {name: self._text(item, states) for name, item in given.items() if not _is_callable(item)}
        if self.texts and not states:
            raise ModelError("a candidate given as a formula needs the names of the states. Pass states=[...].")
        symbols = {spelling(name): g.var(spelling(name)) for name in states} if self.texts else {}
        scope, formulas = Scope(symbols, self.define), []
        for name in self.names:
            with located(f"candidates.{name}"):
                value, defined = scope.number(self.texts.get(name, "0"))
                formulas.append(value / g.ite(defined, g.ONE, g.ZERO))  # Not finite where it is undefined.
        self.compiled = Compiled(formulas, list(symbols.values()), fast=True)

    @staticmethod
    def named(given: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
        if isinstance(given, Mapping):
            return {str(name): item for name, item in given.items()}
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise ModelError("candidates: give a list of functions of the state, or a mapping from their names.")
        return {f"L{k}" if _is_callable(item) else str(item): item for k, item in enumerate(given, 1)}

    def _text(self, formula: Any, states: Sequence[str]) -> str:
        if not hasattr(formula, "free_symbols"):
            return str(formula)
        from safeagent.model.symbolic import Writer

        writer = Writer({*states, *self.define})
        text = writer.text(formula)
        self.define |= writer.definitions
        return text

    def __call__(self, state: Any, vector: np.ndarray) -> np.ndarray:
        values = self.compiled(vector) if self.texts else np.zeros(len(self.names))
        for index, name in enumerate(self.names) if self.callables else ():
            if name in self.callables:
                values[index] = self.callables[name](state)
        return values


def _is_callable(item: Any) -> bool:
    return callable(item) and not hasattr(item, "free_symbols")
