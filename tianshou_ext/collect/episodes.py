"""The one loop that plays whole episodes, for evaluations, comparisons and probes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

from tianshou_ext.collect.acting import ArrayPolicy
from tianshou_ext.collect.stepping import Stepper, forget, restart_rows
from tianshou_ext.envs.copies import count_extra_steps
from tianshou_ext.envs.players.player import Player
from tianshou_ext.replay.buffers import check_finite
from tianshou_ext.spaces.infos import Infos, boxed, take_infos
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.tree import Fields, Info, Raw, take


@dataclass(eq=False)
class Episode:
    seed: int | None
    """None if the env went on from the episode before."""
    total: float = 0.0
    length: int = 0
    info: Info = field(default_factory=dict)
    """Of its last step."""
    terminated: bool = False
    truncated: bool = False
    rewards: list[float] = field(default_factory=list)

    @property
    def cut(self) -> bool:
        """Whether it was stopped before the env ended it."""
        return not (self.terminated or self.truncated)


Watch = Callable[[Episode, Raw, Raw, Info], object]
"""Gets the observation, the action and the info that came with the observation, before each step of an episode.

After the last step it gets the last observation and its info, with None as the action.
"""
Cut = Callable[[int], bool]
"""Whether to cut the episodes that have taken so many steps."""


class BatchedPlayers(Protocol):
    """A player for each of several envs, which are known by their ids."""

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None: ...

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray: ...


class Players:
    """One player for each env of a `PlainStepper`. Their own chance follows from the episode's seed."""

    def __init__(self, players: Sequence[Player], rng: np.random.Generator | None = None) -> None:
        """With `rng`, they all draw from that instead."""
        self.players = players
        self._shared = rng
        self._rngs = [rng or np.random.default_rng([i, 2]) for i in range(len(players))]

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        for env, seed in zip(ids, seeds, strict=True):
            if seed is not None and self._shared is None:
                self._rngs[env] = np.random.default_rng([seed, 2])
            self.players[env].reset(self._rngs[env])

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        return boxed([self.players[env].act(*seen) for env, *seen in zip(ids, obs, rewards, infos, strict=True)])


class BatchedPolicy:
    """One policy acts for all the envs at once, in the form that it is trained in. It learns nothing from them."""

    def __init__(self, policy: ArrayPolicy, explores: bool = False) -> None:
        self.policy = policy
        self.explores = explores
        self._ids = np.zeros(0, int)
        self._state: Fields | None = None

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        if len(ids) >= len(self._ids) or not np.isin(ids, self._ids).all():
            self._ids = np.array(ids)
            self._state = None
        forget(self._state, self._ids.searchsorted(ids))

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        policy = self.policy
        if self._state is not None and len(ids) < len(self._ids):
            self._state = take(self._state, self._ids.searchsorted(ids))
        with (
            policy_within_training_step(policy, False),
            torch_train_mode(policy, False) if policy.mode_matters else contextlib.nullcontext(),
        ):
            decision = policy.decide(obs, info_masks(infos, policy.mask_size), self._state)
            self._ids = ids
            self._state = decision.state
            with policy_within_training_step(policy, self.explores):
                return policy.map_action(policy.explore(decision) if self.explores else decision.act)


def play_episodes(
    batched: BatchedPlayers,
    envs: Stepper,
    seeds: Sequence[int | None],
    max_steps: int | Cut,
    on_step: Callable[[], None] = lambda: None,
    watch: Watch | None = None,
) -> list[Episode]:
    """An episode for each seed, side by side in as many envs as there are."""
    episodes = [Episode(seed) for seed in seeds]
    cut = max_steps if callable(max_steps) else lambda steps: steps >= max_steps
    for first in range(0, len(episodes), envs.count):
        _play_round(batched, envs, episodes[first : first + envs.count], cut, on_step, watch)
    return episodes


def _play_round(
    batched: BatchedPlayers,
    envs: Stepper,
    episodes: list[Episode],
    cut: Cut,
    on_step: Callable[[], None],
    watch: Watch | None,
) -> None:
    """Envs in lockstep play on, uncounted, until the last episode ends."""
    ids = np.arange(envs.count if envs.lockstep else len(episodes))
    steps = 0
    seeds = [episodes[env].seed if env < len(episodes) else None for env in ids]
    obs, infos = envs.reset(ids.tolist(), [{} if seed is None else {"seed": seed} for seed in seeds])
    batched.reset(ids.tolist(), seeds)
    for env, episode in enumerate(episodes if envs.lockstep and seeds[0] is not None else ()):
        episode.seed = cast(int, seeds[0]) + env  # As Gymnasium seeds the envs of a vector.
    live = ids < len(episodes)
    rewards = np.zeros(len(ids))
    while live.any():
        on_step()
        check_finite(obs, "In evaluation, the observation obs", ids, steps)
        actions = batched.act(ids, obs, rewards, infos)
        if watch:
            for row in np.flatnonzero(live):
                watch(episodes[ids[row]], take(obs, row), actions[row], infos[row])
        count_extra_steps(len(ids))
        obs, rewards, terminated, truncated, infos = envs.step(ids.tolist(), actions)
        check_finite(rewards, "In evaluation, the reward", ids, steps := steps + 1)
        for row in np.flatnonzero(live if envs.idle is None else live & ~envs.idle):
            episodes[ids[row]].total += rewards[row]
            episodes[ids[row]].length += 1
            episodes[ids[row]].rewards.append(rewards[row])
        done = terminated | truncated
        for row in np.flatnonzero(live & (done | cut(steps))):
            episode = episodes[ids[row]]
            live[row] = False
            episode.info = dict(infos[row])
            episode.terminated = terminated[row]
            episode.truncated = truncated[row]
            if watch:
                watch(episode, take(obs, row), None, infos[row])
        if not envs.lockstep and not live.all():
            rows = np.flatnonzero(live)
            ids = ids[rows]
            live = live[rows]
            obs = take(obs, rows)
            rewards = rewards[rows]
            infos = take_infos(infos, rows)
        elif envs.lockstep and live.any():
            if ended := np.flatnonzero(done).tolist():
                restart_rows(obs, infos, None, ended, envs.reset(ended, [{}] * len(ended)))
            if fresh := np.flatnonzero(done if envs.idle is None else done | envs.idle).tolist():
                batched.reset(fresh, [None] * len(fresh))
