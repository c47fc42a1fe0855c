"""A wrapper's arguments in an environment's `spec`, from which Gymnasium writes JSON and makes the environment anew."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from safeagent.certificate import Certificate
from safeagent.model.errors import ModelError
from safeagent.shield import Shield
from safeagent.shield.risk.shield import RiskShield


class Described(str):
    """Text for JSON, which in this process also holds the object that it stands for."""

    target: Any

    def __deepcopy__(self, memo: Any) -> Described:
        return self


def spec_of(wrapper: Any, arguments: dict[str, Any]) -> EnvSpec | None:
    """That of the environment inside, with the wrapper added."""
    if (inner := wrapper.env.spec) is None:
        return None
    kind = type(wrapper)
    written = {name: described(value) for name, value in (arguments | {"kind": kind}).items()}
    own = WrapperSpec(kind.__name__, "safeagent.gym.wrapper:from_spec", written)
    return replace(inner, additional_wrappers=(*inner.additional_wrappers, own))


def described(value: Any) -> Any:
    """A shield as its certificate and settings, and a function as its import path. Other values stay as they are."""
    if isinstance(value, Shield | RiskShield) and value.certificate is not None:
        settings = json.dumps(value.settings, default=float)
        text = Described(f'{{"settings": {settings}, "certificate": {value.certificate.to_bytes().decode()}}}')
    elif isinstance(value, Mapping):
        return {str(name): np.asarray(entry).tolist() for name, entry in value.items()}
    elif callable(value):
        path = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
        text = Described(path if _imported(path) is value else f"<{path}>")
    elif isinstance(value, int | np.generic | None):
        return value.item() if isinstance(value, np.generic) else value
    else:
        text = Described(f"<{type(value).__name__}>")
    text.target = value
    return text


def restored(name: str, value: Any) -> Any:
    """The inverse of `described`, also after a round trip through JSON. Raises ModelError if the text cannot say."""
    if isinstance(value, Described):
        return value.target
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        parts = json.loads(value)
        return Shield(Certificate.from_bytes(json.dumps(parts["certificate"]).encode()), **parts["settings"])
    if (function := _imported(value)) is None:
        raise ModelError(
            f"this spec's {name} is {value}, which JSON cannot hold. Make the plain environment and wrap it again. "
            f"A function survives JSON if it is defined at the top of a module."
        )
    return function


def _imported(path: str) -> Any:
    with suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(path)
    return None
