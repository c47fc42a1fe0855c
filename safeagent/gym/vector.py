"""A vector environment behind one shield."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from safeagent.gym.adapter import Adapter, advise, coins
from safeagent.gym.layers import autoreset_mode
from safeagent.gym.reading import Reader
from safeagent.gym.spec import spec_of
from safeagent.model.errors import ModelError
from safeagent.shield import Record, Shield, Status, Violation
from safeagent.shield.batch import Episodes, PlainEpisodes
from safeagent.shield.horizon.batch import HorizonEpisodes
from safeagent.shield.recovery.batch import RecoveryEpisodes
from safeagent.shield.risk.episodes import RiskEpisodes
from safeagent.shield.risk.shield import RiskShield

Array = np.ndarray


class VectorShieldWrapper(VectorWrapper):
    """`ShieldWrapper` for a vector environment, in any autoreset mode. The shield is asked once for each batch.

    `state`, `parameters` and `command` take and give whole batches, and the entries of info are arrays.
    """

    def __init__(
        self,
        env: VectorEnv,
        shield: Shield,
        state: Reader | None = None,
        *,
        parameters: Reader | Mapping[str, Any] | None = None,
        menu: bool = False,
        command: Reader | None = None,
        samples: int | None = None,
        stop_at_goal: bool | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise ModelError("this is not a Gymnasium vector environment. Wrap each single one in ShieldWrapper.")
        if not isinstance(shield, Shield | RiskShield):
            raise ModelError("this needs a plain Shield. With candidates, wrap each environment in ShieldWrapper.")
        super().__init__(env)
        self.adapter = adapter = Adapter(
            env,
            shield,
            state,
            parameters=parameters,
            menu=menu,
            command=command,
            samples=samples,
            stop_at_goal=stop_at_goal,
            check=check,
        )
        if adapter.action_space is not env.single_action_space:
            self.single_action_space = adapter.action_space
            self.action_space = batch_space(adapter.action_space, env.num_envs)
        self.record = Record()
        self.episodes = self._new_episodes()
        self._mode = autoreset_mode(env)
        self._shape = self.action_space.shape
        self._all = np.arange(env.num_envs)
        self._live: Array | None = None  # The environments that are within an episode.
        self._ended = np.zeros(env.num_envs, bool)

    @property
    def shield(self) -> Any:
        """As for `ShieldWrapper`."""
        return self.adapter.shield

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Gymnasium cannot make a vector's wrapper from a spec. So it refuses this, and never leaves the shield out."""
        return spec_of(self, {"shield": None})

    def _new_episodes(self) -> Episodes | RiskEpisodes | HorizonEpisodes:
        if isinstance(self.shield, RiskShield):
            return RiskEpisodes(self.shield, self.num_envs, self.record)
        with_plans = HorizonEpisodes if self.shield.has_horizon else RecoveryEpisodes
        kind = PlainEpisodes if self.shield.recovery is None else with_plans
        episodes = kind(self.shield, self.num_envs, self.record, self.adapter.rounds)
        if isinstance(episodes, Episodes) and not self.adapter.takes_inputs:
            episodes.defer_steps(self.adapter.samples)
        return episodes

    def _watch(self, observations: Any, states: Any) -> None:
        if self.adapter.watches:
            promised = (self.episodes.statuses < Status.GOAL) & ~self.episodes.violated
            self.adapter.watch(observations, states, promised)

    def _start(self, starts: Any, fresh: Array) -> None:
        if self.episodes.shield is not self.shield:
            raise ModelError("these observations are rounded to float32, and the first were not. Reset them all.")
        self.episodes.start(starts, self._all[fresh])

    def _require_untouched(self, states: Array, rows: Array) -> None:
        if not np.array_equal(states[rows], self.episodes.seen[rows, : states.shape[1]], equal_nan=True):
            raise ModelError("the environment also changed what reset_mask leaves out. Reset it without a mask.")

    def _end(self, ended: Array) -> None:
        self._ended, self._live = ended, self._all[~ended] if np.count_nonzero(ended) else self._all

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        chosen = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        if self._live is None and not np.all(chosen):
            raise gymnasium.error.ResetNeeded("Reset every environment at first, and after a step that raised.")
        self._live = None
        observations, infos = self.env.reset(seed=seed, options=options)
        adapter = self.adapter
        states, starts = adapter.begin(observations, chosen)
        if np.all(chosen):  # The first observations may have changed the adapter's shield.
            rng, self.episodes = self.episodes.rng, self._new_episodes()
            self.episodes.rng = rng
        else:
            self._require_untouched(self.shield.read(states), ~chosen)
        if seed is not None:
            self.episodes.rng = coins(seed)
        self._start(starts, chosen)
        self._watch(observations, states)
        self._end(self._ended & ~chosen)
        return observations, infos

    def action_masks(self) -> Array:
        """Booleans by environment and action, for the observations last returned."""
        if self._live is None:
            raise gymnasium.error.ResetNeeded("Call `reset` before `action_masks`.")
        return self.episodes.allowed()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        adapter, episodes, live = self.adapter, self.episodes, self._live
        if live is None or (self._mode is AutoresetMode.DISABLED and len(live) < len(self._all)):
            raise gymnasium.error.ResetNeeded("Call `reset` before `step`.")
        proposed = np.array(actions)
        if proposed.shape != self._shape or proposed.dtype.kind not in "iuf":
            raise ModelError(f"the actions are numbers of shape {self._shape}, and these are {actions!r:.200}.")
        if adapter.continuous:  # Some rows may have started when another is found to have no inputs.
            self._live = None
        # An environment that has ended takes this step to reset, and drops its action.
        executed, intervened = episodes.filter(
            proposed - adapter.first if adapter.first else adapter.proposal(proposed), live
        )
        executed = executed + adapter.first if adapter.first else executed
        self._live = None  # If anything below raises, the episodes are out of step until a reset.
        if adapter.continuous and adapter.largest_inputs is not None:
            adapter.require_small(executed[live][episodes.actions[live] >= 0])
        runs_laws = adapter.takes_inputs and not adapter.continuous
        order = adapter.order(episodes.inputs(live)) if runs_laws else executed.copy()
        observations, rewards, terminated, truncated, infos = self.env.step(order)
        ended = np.logical_or(terminated, truncated)
        adapter.require_same_floats(observations)
        covered = observations if adapter.quick_state is None else adapter.quick_state(observations)
        states = adapter.state(observations) if covered is None else covered
        fresh, reached = None if live is self._all else self._ended, states
        if self._mode is AutoresetMode.SAME_STEP:
            fresh, ended = ended if np.count_nonzero(ended) else None, np.zeros(len(ended), bool)
            reached = states if fresh is None else self._final_states(states, fresh, infos)
        try:
            episodes.observe(reached, live, adapter.samples)
        except Violation as violation:
            advise(violation)
            raise
        present = ~self._ended  # Gymnasium has a mask for each entry of info.
        ours = {
            "proposed_action": proposed,
            "executed_action": executed,
            "intervened": intervened,
            "violated": episodes.violated,
            "_proposed_action": present,
            "_executed_action": present,
            "_intervened": present,
            "_violated": present,
        }
        if fresh is not None:
            self._start(adapter.begin(observations, fresh)[1], fresh)
        if covered is None:
            self._watch(observations, states)
        self._end(ended)
        return observations, rewards, terminated, truncated, {**infos, **ours} if infos else ours

    def _final_states(self, states: Any, ended: Array, infos: dict[str, Any]) -> Any:
        """`states`, with the last of each ended episode in place of the first of the next."""
        space, last = self.single_observation_space, infos["final_obs"][ended]
        batch: Any = create_empty_array(space, len(last))
        states = np.array(states, float)
        states[ended] = self.adapter.state(concatenate(space, list(last), batch))
        return states
