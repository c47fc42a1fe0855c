"""A policy, in any of the forms that people keep one in, as a network."""

import json
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeagent.model.errors import ModelError, located
from safeagent.model.networks import Network
from safeagent.model.storage import read_bytes

_MOST_BYTES_OF_A_ZIP = 500_000_000
# The module of a saved model's policy, and an algorithm that loads it. A2C shares PPO's, and DDPG shares TD3's.
_LOADERS = {"common": "PPO", "sac": "SAC", "td3": "TD3", "dqn": "DQN"}
_UNBOUNDED = 1e30  # Some releases of Gymnasium write the largest float32 for infinity.


class Policy(NamedTuple):
    network: Network
    name: str
    model: Any = None  # Of Stable-Baselines3, if it came from one.

    @property
    def scaled(self) -> bool:
        """Whether its outputs are known to be in the units of the action."""
        return self.model is not None


def read_policy(policy: Any, normalize: Any = None) -> Policy:
    """`normalize` is as for `from_sb3`, or the path of a saved VecNormalize."""
    path = Path(policy) if isinstance(policy, str | Path) else None
    if isinstance(policy, Network) or (path and path.suffix.lower() == ".onnx"):
        if normalize not in (None, False):
            raise ModelError("normalize is for a Stable-Baselines3 model. For a network, write it into `observation`.")
        return Policy(_action_in(path), path.stem) if path else Policy(policy, "policy")
    from safeagent.importers.sb3 import from_sb3, shows_its_normalizer  # Gymnasium takes a while to import.

    model = _saved_model(path) if path else policy
    normalize = _saved_normalizer(Path(normalize)) if isinstance(normalize, str | Path) else normalize
    network = from_sb3(model, normalize)
    if normalize is None and not shows_its_normalizer(model):  # The loop would feed it raw observations, on a guess.
        raise ModelError(
            f"this {type(model).__name__} does not show whether it was trained behind VecNormalize. If it was, give "
            "that or its file as `normalize`. If not, pass normalize=False, or --normalize none."
        )
    return Policy(network, path.stem if path else "policy", model)


def require_spaces(policy: Policy, name: str, *, observations: bool, actions: bool) -> None:
    """Refuse a model that was trained on other spaces than this environment's, as behind a wrapper that rescales."""
    if policy.model is None:
        return
    import gymnasium

    environment = gymnasium.make(name)
    for option, wanted in (("observation", observations), ("action", actions)):
        own, theirs = (getattr(each, f"{option}_space") for each in (policy.model, environment))
        if wanted and not _same_space(own, theirs):
            raise ModelError(
                f"the model's {option} space is {own}, and that of {name} is {theirs}. "
                f"If it was trained behind a wrapper, say what that does with `{option}`."
            )


def _same_space(a: Any, b: Any) -> bool:
    if not (hasattr(a, "low") and hasattr(b, "low") and a.shape == b.shape):
        return bool(a == b)
    return np.allclose(*(np.clip([space.low, space.high], -_UNBOUNDED, _UNBOUNDED) for space in (a, b)))


def _action_in(path: Path) -> Network:
    """The file's output that is named as the action, or else its first: an export may add values and probabilities."""
    Network.from_onnx(path)  # This says what is wrong with a file.
    import onnx

    names = [output.name for output in onnx.load(path, load_external_data=False).graph.output]
    return Network.from_onnx(path, min(names, key=lambda name: name.lower() not in ("action", "actions")))


def _saved_model(path: Path) -> Any:
    path = path if path.suffix or path.exists() else path.with_suffix(".zip")  # As `model.save` names it.
    with located(str(path)):
        read_bytes(path, _MOST_BYTES_OF_A_ZIP)
        try:
            with zipfile.ZipFile(path) as archive:
                library, family, *_ = json.loads(archive.read("data"))["policy_class"]["__module__"].split(".")
        except (zipfile.BadZipFile, LookupError, ValueError, TypeError):
            raise ModelError("expected a .onnx file, or the .zip that a Stable-Baselines3 model saves.") from None
        if library != "stable_baselines3" or family not in _LOADERS:
            raise ModelError("its policy is not one of Stable-Baselines3's own. Load it, and pass the model.")
        if find_spec("stable_baselines3") is None:
            raise ModelError("reading this needs Stable-Baselines3: pip install stable-baselines3")
        import stable_baselines3

        # Only the policy is needed, and a replay buffer of the saved size may not fit.
        return getattr(stable_baselines3, _LOADERS[family]).load(path, device="cpu", custom_objects={"buffer_size": 1})


def _saved_normalizer(path: Path) -> Any:
    import pickle

    with located(str(path)):
        try:
            return pickle.loads(read_bytes(path, _MOST_BYTES_OF_A_ZIP))
        except (pickle.UnpicklingError, EOFError, ImportError) as error:
            raise ModelError(f"expected the file that VecNormalize.save writes ({error}).") from None
