"""A collector that moves plain arrays."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from tianshou.algorithm import Algorithm
from tianshou.data import Batch, Collector, CollectStats, ReplayBuffer, SequenceSummaryStats
from tianshou.env import BaseVectorEnv
from tianshou.utils.torch_utils import torch_train_mode

from tianshou_ext.collect.acting import ArrayPolicy, Decision
from tianshou_ext.collect.ahead import play_ahead, simulator_at_hand
from tianshou_ext.collect.endings import ended_for_good, spends_a_budget
from tianshou_ext.collect.journal import Journals, replay_episode
from tianshou_ext.collect.stepping import forget, restart_rows, stepper_for
from tianshou_ext.envs.batched.env import BatchedEnv, simulator_of
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.vector.run_envs import RunEnvs
from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import FastReplayBuffer, RowWriter, check_finite
from tianshou_ext.replay.table import COSTS
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.infos import Infos, info_column, take_infos
from tianshou_ext.spaces.joint import JointActionSpace
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.tree import Fields, Info, Raw, State, Tree, is_data, leaves, take, tree_map

_NO_RETURNS = np.zeros(0)
_NO_LENGTHS = np.zeros(0, int)


def _summary(values: Sequence[float]) -> SequenceSummaryStats:
    """Tianshou's own takes as long as several env steps."""
    mean = math.fsum(values) / len(values)
    std = math.dist(values, [mean] * len(values)) / len(values) ** 0.5
    return SequenceSummaryStats(mean=mean, std=std, max=float(max(values)), min=float(min(values)))


class FastCollector(Collector):
    """A `Collector` for this package's policies, with no `Batch` built per step.

    It stores what the stock collector stores, except for `policy.hidden_state` and the entries of
    `info` that nothing reads: name those you want in `info_keys`. Observations are copied in their
    space's dtype, NaN and infinity are refused, and `collect(random=True)` honours action masks.

    With `seed`, each env is seeded at its first reset, or with `seed_episodes` at every one. Each episode's
    actions and the state of the env's generators are then kept, so `save_checkpoint` can restore it midway.
    """

    policy: ArrayPolicy

    def __init__(
        self,
        policy: Algorithm | ArrayPolicy,
        env: gym.Env | BaseVectorEnv | VectorEnv | NativeEnvs,
        buffer: ReplayBuffer | None = None,
        exploration_noise: bool = False,
        *,
        seed: int | None = None,
        info_keys: Sequence[str] = (),
        seed_episodes: bool = False,
    ) -> None:
        if not isinstance(env, BaseVectorEnv | NativeEnvs) and (simulator := simulator_of(env)):
            env = BatchedEnv(simulator)
        env = NativeEnvs(env, info_keys) if isinstance(env, VectorEnv) else env
        self._stores = buffer is not None
        if buffer is None:
            count = len(env) if isinstance(env, BaseVectorEnv | NativeEnvs) else 1
            buffer = FastReplayBuffer(count, count)
        super().__init__(policy, cast(BaseVectorEnv, env), buffer, exploration_noise, raise_on_nan_in_buffer=False)
        if not isinstance(self.policy, ArrayPolicy):
            raise UsageError("FastCollector drives tianshou_ext's policies. Use Tianshou's Collector here.")
        self.stepper = stepper_for(self.env)
        self._seed_episodes = seed_episodes
        self.on_end: Callable[[Infos], None] | None = None
        """Gets the last `info` of the episodes that end at a step."""
        self.steer: Callable[[Decision, np.ndarray], np.ndarray] | None = None
        """Gets each decision and the actions about to be taken. It may add to the record, and gives those to take."""
        self.totals: Sequence[str] = ()
        """Keys of `info` that hold an episode's sum so far. What each step adds to them is stored."""
        self.budgets: np.ndarray | None = None
        """One for each of `totals`. A row that spends one is stored as terminated, though its episode goes on."""
        self.finite_horizon = False
        """Whether a time limit ends the task. Its rows are then stored as terminated too."""
        self.replays = True
        """If not, a restored collector begins new episodes, and sends no old action to an env."""
        self.staggers = False
        """Whether a batched simulator's first episodes are cut short at random. They then count in no statistic."""
        self._shortened = np.zeros(self.env_num, bool)
        self.env_seconds = 0.0
        self._seeded: set[int] = set()
        self.env_changes: dict[tuple[int, str], Raw] = {}
        """By env and attribute, the latest value that `set_env_attr` gave it, which a resumed run sets again."""
        if isinstance(env, RunEnvs | NativeEnvs):
            env.on_change = self._note_change
        self._seed = seed
        self._info_keys = (*self.policy.info_keys, *info_keys)
        self._episodes = Journals(self.env_num)
        self._all = list(range(self.env_num))
        self._everyone = np.arange(self.env_num)
        self._obs: Any = None
        self._infos: Infos = []
        self._state: Fields | None = None

    def set_on_step_hook(self, hook: object) -> None:
        raise UsageError("FastCollector runs no hooks. Use Tianshou's Collector for them.")

    set_on_episode_done_hook = set_on_step_hook

    def reset_env(self, gym_reset_kwargs: Values | None = None) -> tuple[Any, np.ndarray]:
        self._obs, self._infos = self._start_episodes(self._all, gym_reset_kwargs or {})
        self._state = None
        return self._obs, np.array(list(self._infos))

    def _start_episodes(self, ids: list[int], kwargs: Values) -> tuple[Tree, Infos]:
        self._episodes.begin(ids)
        arguments = []
        for env in ids[:1] if self.stepper.lockstep else ids:
            if self._seed is None or (self.stepper.lockstep and self._seeded):
                arguments.append(kwargs)
            elif env in self._seeded and not self._seed_episodes:
                self._episodes.generators[env] = self.stepper.generators(env)
                arguments.append(kwargs)
            else:
                arguments.append(self._seed_for(env) | kwargs)
        self._seeded.update(ids)
        obs, infos = self.stepper.reset(ids, arguments)
        self._shortened[ids] = False
        if self.staggers and "seed" in arguments[0]:
            self._shortened = cast(Any, self.env).batched.simulator.stagger(np.random.default_rng(arguments[0]["seed"]))
        check_finite(obs, "The reset observation obs", ids, self.collect_step)
        return obs, infos

    def _seed_for(self, env: int) -> Values:
        entropy = np.random.SeedSequence([self._seed or 0, env, int(self._episodes.numbers[env])])
        return {"seed": int(entropy.generate_state(1)[0] >> 1)}

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        reset_before_collect: bool = False,
        gym_reset_kwargs: Values | None = None,
    ) -> CollectStats:
        self._validate_n_step_n_episode(n_episode, n_step)
        if n_episode and self.stepper.lockstep:
            raise UsageError("A native vector env steps all its envs together, so collect it with n_step.")
        if self.stepper.was_borrowed:
            self._seeded.clear()  # So that what it was used for leaves no trace.
        if reset_before_collect or self._obs is None or self.stepper.was_borrowed:
            self.reset_env(gym_reset_kwargs)
        started = time.monotonic()
        with torch_train_mode(self.policy, False) if self.policy.mode_matters else contextlib.nullcontext():
            stats = self._collect(n_step, n_episode, random, render, gym_reset_kwargs)
        stats.set_collect_time(max(time.monotonic() - started, 1e-9))
        self.collect_time += stats.collect_time
        return stats

    def _collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        gym_reset_kwargs: Values | None = None,
    ) -> CollectStats:
        ids = self._all
        first_step = self.collect_step
        returns: list[float] = []
        lengths: list[int] = []
        if n_episode and n_episode < len(ids):
            ids = self._keep(ids, ids[:n_episode])
        simulator = simulator_at_hand(self.env, self.policy) if not (random or render or self.steer) else None
        chosen: list[np.ndarray] = []
        while True:
            if simulator and n_step and not chosen:
                started = time.perf_counter()
                chosen = play_ahead(simulator, self.policy, -((self.collect_step - first_step - n_step) // len(ids)))
                self.env_seconds += time.perf_counter() - started
            ended = self._step(ids, random, chosen.pop(0) if chosen else None)
            if render:
                self.env.render()
                time.sleep(render)
            if ended:
                envs = ended if len(ids) == len(self._all) else [ids[row] for row in ended]
                whole = self._whole(envs)
                returns += self._episodes.totals[whole].tolist()
                lengths += (self._episodes.steps - self._episodes.began[whole]).tolist()
                self._restart(envs, ended, gym_reset_kwargs or {})
            if n_episode and len(returns) >= n_episode:
                self.reset_env(gym_reset_kwargs)
                break
            if n_step and self.collect_step - first_step >= n_step:
                break
            if n_episode and (surplus := len(ids) - (n_episode - len(returns))) > 0:
                # Episodes under way must finish, or the sample would favour short ones.
                ids = self._keep(ids, [row for row in range(len(ids)) if row not in ended[:surplus]])
        self.collect_episode += len(returns)
        if not returns:
            return CollectStats(n_collected_steps=self.collect_step - first_step, returns=_NO_RETURNS, lens=_NO_LENGTHS)
        return CollectStats(
            returns=np.array(returns),
            returns_stat=_summary(returns),
            lens=np.array(lengths),
            lens_stat=_summary(lengths),
            n_collected_episodes=len(returns),
            n_collected_steps=self.collect_step - first_step,
        )

    def _keep(self, ids: list[int], rows: list[int]) -> list[int]:
        self._obs = take(self._obs, rows)
        self._infos = take_infos(self._infos, rows)
        self._state = self._state and take(self._state, rows)
        return [ids[row] for row in rows]

    def _step(self, ids: list[int], random: bool, chosen: np.ndarray | None = None) -> list[int]:
        """Step the envs once, store the rows, and return the positions of those that ended."""
        policy = self.policy
        decision = policy.decide(self._obs, info_masks(self._infos, policy.mask_size), self._state, act=chosen)
        if random:
            act = policy.random_actions(decision)
        else:
            act = policy.explore(decision) if self.exploration_noise else decision.act
        act = act if self.steer is None else self.steer(decision, act)
        self.collect_step += len(ids)
        check_finite(act, "The policy's action act", ids, self.collect_step)
        started = time.perf_counter()
        obs_next, rew, terminated, truncated, infos = self.stepper.step(ids, policy.map_action(act))
        self.env_seconds += time.perf_counter() - started
        check_finite(obs_next, "The observation obs", ids, self.collect_step)
        check_finite(rew, "The reward", ids, self.collect_step)
        done = terminated | truncated
        rows = {"obs": self._obs, "act": act, "rew": rew, "obs_next": obs_next, "policy": decision.record}
        rows.update(terminated=terminated, truncated=truncated, done=done, info=self._kept(infos))
        ended = done.nonzero()[0].tolist()
        if ended and self.finite_horizon:
            rows |= ended_for_good(rows, truncated, isinstance(policy.action_space, JointActionSpace))
        if self.budgets is not None:
            spent = spends_a_budget(self._sums(self._infos), self._sums(infos), self.budgets)
            rows |= ended_for_good(rows, spent, isinstance(policy.action_space, JointActionSpace))
        if (idle := self.stepper.idle) is None:
            self._record(rows, ids)
        else:
            self.collect_step -= int(idle.sum())
            self._record(take(rows, ~idle), (~idle).nonzero()[0])
            forget(decision.state, idle)
        self._obs = obs_next
        self._infos = infos
        self._state = decision.state
        if ended and self.on_end and (whole := self._whole(ended)):
            self.on_end(take_infos(infos, whole))
        return ended

    def _whole(self, envs: list[int]) -> list[int]:
        return np.compress(~self._shortened[envs], envs).tolist() if self.staggers else envs

    def _record(self, rows: Fields, ids: list[int] | np.ndarray) -> None:
        everyone = len(ids) == len(self._all)
        if self._stores and len(ids):
            if isinstance(self.buffer, RowWriter):
                self.buffer.write(rows, self._everyone if everyone else ids)
            else:
                self.buffer.add(Batch(rows), np.array(ids))
        episodes = self._episodes
        if everyone:
            episodes.totals += rows["rew"]
            episodes.steps += 1
            if self._seed is not None and not self.stepper.lockstep:
                episodes.actions.append(rows["act"])
        else:
            episodes.totals[ids] += rows["rew"]
            episodes.began[ids] -= 1
            episodes.actions.clear()

    def store_aside(self, rows: Fields, sub_buffers: list[int]) -> None:
        """Rows of other seats. While a rule steers, the policy's moves are not worth keeping."""
        if self.steer is None:
            for name in ("obs", "obs_next", "rew"):
                check_finite(rows[name], f"Another seat's {name}", np.mod(sub_buffers, self.env_num), self.collect_step)
            cast(RowWriter, self.buffer).write(rows, sub_buffers)

    def _kept(self, infos: Infos) -> dict[str, np.ndarray]:
        try:
            kept = {key: info_column(infos, key) for key in self._info_keys}
        except KeyError as error:
            raise UsageError(f"info[{error}] is to be stored, so every step must give it.") from error
        if (mask := info_masks(infos, self.policy.mask_size)) is not None:
            kept["action_mask"] = mask
        if self.totals:
            kept[COSTS] = self._sums(infos) - self._sums(self._infos)
        return kept

    def _sums(self, infos: Infos) -> np.ndarray:
        return np.array([info_column(infos, key, 0.0) for key in self.totals], np.float64).T

    def _restart(self, envs: list[int], rows: list[int], kwargs: Values) -> None:
        starts = self._start_episodes(envs, kwargs)
        if len(rows) == len(self._infos):
            self._infos = starts[1]
        restart_rows(self._obs, self._infos, self._state, rows, starts)

    def _note_change(self, env: int, key: str, old: Raw, new: Raw) -> None:
        self.env_changes[env, key] = new
        if is_data(old) and is_data(new) and not self.stepper.lockstep:
            change = self._episodes.length(env), key, *copy.deepcopy((old, new))
            self._episodes.changes.setdefault(env, []).append(change)

    def state_dict(self) -> State:
        own = {"seed": self._seed, "episodes": self._episodes.saved(), "obs": self._obs, "state": self._state}
        return own | {"stepper": self.stepper.state_dict()}

    def load_state_dict(self, state: State) -> list[int]:
        """Replay each env's episode so far. Returns the envs where that failed, which start anew."""
        if len(state["episodes"]) != self.env_num:
            raise UsageError(f"The checkpoint has {len(state['episodes'])} envs, not {self.env_num}.")
        self._seed = state["seed"]
        self._obs = state["obs"]
        self._state = state["state"]
        self._episodes = Journals.loaded(state["episodes"])
        if state["stepper"]:
            self.stepper.load_state_dict(state["stepper"])
        return self.replay()

    def replay(self, before_step: Callable[[int, int], None] = lambda env, step: None) -> list[int]:
        """Bring the envs back to where this collector left them, after a restart or after another's use.

        Gives the envs where that failed, which start new episodes. `before_step` gets the env and the step.
        """
        self._seeded.clear()
        if self._obs is None:
            return []
        self._infos = infos = [Info() for _ in self._all]
        for env in self._all if self.replays and self._seed is not None else ():
            before = functools.partial(before_step, env)
            end = replay_episode(
                self._episodes[env], self.stepper, self.env, env, self._seed_for(env), self.policy.map_action, before
            )
            if end is not None and all(leaves(tree_map(np.array_equal, end[0], take(self._obs, [env])))):
                infos[env] = end[1][0]
                self._seeded.add(env)
        cut = [env for env in range(self.env_num) if env not in self._seeded]
        if cut:
            self._restart(cut, cut, {})
        return cut if self.replays else []
