"""A stream of random numbers for each run, so that a run does not depend on which others share its batch."""

from collections.abc import Sequence

import numpy as np

from safeagent.compiling.jit import inline

# Each use of random numbers has its own stream.
LEARNER, WEIGHTS, WORLD, NOISE, STARTS, TESTS, RELAY = range(7)


def generator(seed: int, use: int, run: int = 0, *further: int) -> np.random.Generator:
    return np.random.default_rng([seed, use, run, *further])


def new(seed: int, use: int, runs: Sequence[int]) -> np.ndarray:
    return np.array([generator(seed, use, run).integers(2**64, dtype=np.uint64) for run in runs], np.uint64)


@inline
def scramble(word: np.uint64) -> np.uint64:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inline
def uniform(stream: np.ndarray, run: int) -> float:
    """The run's next number in [0, 1)."""
    stream[run] += np.uint64(0x9E3779B97F4A7C15)
    return float(np.int64(scramble(stream[run]) >> np.uint64(11)) * 2.0**-53)


@inline
def choose(values: np.ndarray, mask: np.ndarray, exploration: float, stream: np.ndarray, run: int) -> int:
    """An allowed action of least value, with ties broken at random. With probability `exploration`, any allowed."""
    exploring = exploration > 0 and uniform(stream, run) < exploration
    chosen, ties = 0, 0
    for action in range(mask.shape[1]):
        if mask[run, action]:
            if ties == 0 or (not exploring and values[run, action] < values[run, chosen]):
                chosen, ties = action, 1
            elif exploring or values[run, action] == values[run, chosen]:
                ties += 1
                if uniform(stream, run) * ties < 1:
                    chosen = action
    return chosen
