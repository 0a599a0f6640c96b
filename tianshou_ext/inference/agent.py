"""A trained policy that takes raw observations and gives env actions."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.collect.stepping import forget
from tianshou_ext.engine import seeding
from tianshou_ext.envs.batched.arrays import as_tensors, copied_to_host, first_tensor, like
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.ranges import far_outside, policy_paths
from tianshou_ext.settings.own import Code
from tianshou_ext.settings.references import find, is_unnamed
from tianshou_ext.spaces.by_column import is_by_column, with_indices, with_labels
from tianshou_ext.spaces.infos import InfoColumns
from tianshou_ext.spaces.joint import ACTING, JointFormat
from tianshou_ext.spaces.masks import INFO_KEYS, info_masks
from tianshou_ext.spaces.observations import batch_stacker, stacker, unbatched
from tianshou_ext.spaces.privileged import hidden_paths, placeholders
from tianshou_ext.store.policy_file import SavedPolicy, policy_file, read_policy, warn_if_over_limits
from tianshou_ext.tree import Fields, Info, Raw, Tree, map_nested, named_leaves, row_count


class Agent:
    """Plays one episode at a time, or a batch of them side by side. Made by `load`."""

    def __init__(self, saved: SavedPolicy) -> None:
        self.policy = saved.policy
        self.interface = interface = saved.interface
        seen = interface.observation_space if interface.agents else {"": interface.observation_space}
        critic_only = saved.config.to_dict()["critic_only"]
        self._placeholders = {agent: placeholders(space, critic_only) for agent, space in seen.items()}
        paths = policy_paths(interface) if critic_only else {}
        hidden = {paths[agent, path] for agent, space in seen.items() for path in hidden_paths(space, critic_only)}
        self.ranges = {path: own for path, own in saved.ranges.items() if path not in hidden}
        self._needs_info = saved.needs_info
        self._needs_mask = saved.needs_mask
        self._previous = saved.interface.previous()
        self._format = saved.interface.action_format()
        self._joint = saved.interface.joint() if saved.interface.agents else None
        self._stack = stacker(saved.interface.policy_spaces()[0])
        self._by_column = is_by_column(interface.observation_space)
        self.reset()

    def reset(self, seed: int | None = None, *, rows: ArrayLike | None = None) -> None:
        """Forget the episode so far. `seed` makes sampled actions repeatable.

        `rows`, as indices or as flags, forgets only those episodes of a batch.
        """
        if rows is None:
            self._state: Fields | None = None
            self._actions: Raw = None
        elif np.size(rows := np.asarray(copied_to_host(rows))):
            if rows.dtype.kind not in "biu":
                raise UsageError(f"rows must be indices, or flags of type bool, not {rows.dtype} values.")
            forget(self._state, rows)
        if seed is not None:
            self.policy.seed(seeding.resolve_seed(seed))

    def act(
        self,
        obs: Raw,
        reward: Raw = None,
        info: Mapping[Raw, Raw] | None = None,
        *,
        deterministic: bool = True,
    ) -> Raw:
        """The action for `obs`. `reward` and `info` are what the env returned with it.

        For several agents, `obs`, `info` and the result are dicts keyed by any subset of them. An agent that
        learnt from a table takes and gives a dict by column.
        """
        actions = self._act_on_own_rows(
            [obs], None if reward is None else [reward], None if info is None else [info], deterministic
        )
        return int(actions[0]) if isinstance(self.interface.action_space, spaces.Discrete) else actions[0]

    def act_for(self, agent: Hashable, obs: Raw, reward: Raw, info: Info) -> Raw:
        """As the opponent in this agent's seat."""
        return self.act({agent: obs}, info={agent: info})[agent] if self._joint else self.act(obs, reward, info)

    def act_batch(self, obs: Raw, reward: Raw = None, info: Raw = None, *, deterministic: bool = True) -> Raw:
        """An action per row, as an array, or as a list where an action is a tuple or a dict.

        `obs` and `info` are lists, or batched as a Gymnasium vector env gives them. Each row has its own memory.
        Under Gymnasium's default autoreset mode, next-step, an ended row gets its new episode a step later. Call
        `reset(rows=...)` only then. For tensors it gives tensors on their device, in the form that a simulator takes.
        """
        if (example := first_tensor(obs)) is not None and self._is_whole_batch(obs):
            return like(example, self._act_on_arrays(copied_to_host(obs), copied_to_host(reward), info, deterministic))
        rows = (
            list(obs)
            if self._joint
            else unbatched(self._completed(obs, whole=True), self.interface.observation_space, "obs")
        )
        if isinstance(info, Mapping):
            info = list(InfoColumns.of(info, INFO_KEYS, len(rows)))
        if not rows or any(part is not None and np.shape(part)[:1] != (len(rows),) for part in (reward, info)):
            raise UsageError("act_batch needs at least one observation, and a reward and an info for each or for none.")
        return self._act_on_own_rows(rows, reward, info, deterministic)

    def _act_on_own_rows(self, rows: Sequence[Raw], rewards: Raw, infos: Raw, deterministic: bool) -> Raw:
        """`act_rows`, with a table's labels where the agent learnt from one."""
        if not self._by_column:
            return self.act_rows(rows, rewards, infos, deterministic)
        rows = [with_indices(self.interface.observation_space, row, self._placeholders[""]) for row in rows]
        actions = self.act_rows(rows, rewards, infos, deterministic)
        return [with_labels(self.interface.action_space, action) for action in actions]

    def _is_whole_batch(self, obs: Raw) -> bool:
        """A list is one of rows, unless it has a team's batches by agent, as VMAS gives them."""
        if not isinstance(obs, list):
            return True
        return self._joint is not None and not (isinstance(obs[0], Mapping) and self.interface.agents[0] in obs[0])

    def _completed(self, obs: Raw, agent: str = "", whole: bool = False) -> Raw:
        """With stand-ins for what only the critics saw. `whole` marks a batch."""
        if not (self._placeholders[agent] and isinstance(obs, Mapping)):
            return obs
        own = {key: value for key, value in obs.items() if key not in self._placeholders[agent]}
        if not (whole and own):
            return own | self._placeholders[agent]
        count = row_count(own)
        return own | map_nested(lambda blank: blank[None].repeat(count, 0), self._placeholders[agent])

    def _act_on_arrays(self, obs: Raw, rewards: Raw, info: Raw, deterministic: bool) -> Raw:
        """`act_batch`, with no loop over the rows."""
        if self._joint is not None:
            names = self.interface.agents
            by_agent = obs if isinstance(obs, dict) else dict(zip(names, obs, strict=False))
            if self._needs_info:
                raise UsageError("This team takes its action masks from info. Give act_batch a list of each, by row.")
            if by_agent.keys() != set(names):
                raise UsageError(f"act_batch needs a batch of observations for each agent: {', '.join(names)}.")
            by_agent = {name: self._completed(own, name, whole=True) for name, own in by_agent.items()}
            self._begin(count := row_count(by_agent))
            seen: Tree = self._joint.observe_batch(by_agent, np.full(count, ACTING))
            joint = self.policy.map_action(self._decide(seen, None, deterministic))
            actions = {agent.name: agent.to_env_batch(joint) for agent in self._joint.action_space.agents}
            return actions if isinstance(obs, dict) else list(actions.values())
        seen = batch_stacker(self.interface.observation_space)(self._completed(obs, whole=True))
        started = self._begin(count := row_count(seen), rewards)
        if self._previous is not None:
            seen = self._previous.extend_batch(seen, self._actions, rewards, started)
        infos = info
        if isinstance(info, Mapping):
            columns = InfoColumns.of(as_tensors(info), INFO_KEYS, count)
            infos = list(columns) if columns.columns else None
        self._actions = self.policy.map_action(self._decide(seen, self._masks(infos), deterministic))
        return self._format.restore_batch(self._actions) if self._format else self._actions

    def _begin(self, count: int, rewards: Raw = None) -> np.ndarray:
        """Checks a step of so many episodes against the last, and says which are under way."""
        if self._state is not None and len(self._state["started"]) != count:
            if self.policy.memory_sizes():
                raise UsageError(
                    f"This agent remembers {len(self._state['started'])} episodes, but got {count} observations. "
                    "Call reset() to start anew."
                )
            self.reset()
        started = np.zeros(count, bool) if self._state is None else self._state["started"]
        if self._previous is not None and self._previous.reward and rewards is None and started.any():
            raise UsageError(
                "This policy sees the previous reward. Pass reward= to act(), or call reset() if a "
                "new episode has begun."
            )
        return started

    def act_rows(self, rows: Sequence[Raw], rewards: Raw, infos: Raw, deterministic: bool) -> Raw:
        """`act_batch` for a list of each, with no checks of their form."""
        started = self._begin(len(rows), rewards)
        if self._joint is not None:
            return self._act_jointly(self._joint, rows, infos or [{}] * len(rows), deterministic)
        rows = list(map(self._completed, rows))
        if self._previous is not None:
            before = [
                (self._actions[i], 0.0 if rewards is None else rewards[i]) if on else () for i, on in enumerate(started)
            ]
            rows = [self._previous.extend(row, *past) for row, past in zip(rows, before, strict=True)]
        self._actions = self.policy.map_action(self._decide(self._stack(rows), self._masks(infos), deterministic))
        return list(map(self._format.restore, self._actions)) if self._format else self._actions.copy()

    def _masks(self, infos: Sequence[Info] | None) -> np.ndarray | None:
        if self._needs_mask and (infos is None or any(info.keys().isdisjoint(INFO_KEYS) for info in infos)):
            raise UsageError(
                "This policy was trained with action masks. Pass info={'action_mask': env.action_masks()}."
            )
        if self._needs_info and infos is None:
            raise UsageError("This policy was trained with action masks from info. Pass info= to act().")
        flat = [self._format.flat_info(dict(info)) if self._format else info for info in infos or ()]
        return info_masks(flat, self.policy.mask_size)

    def _decide(self, batch: Tree, mask: np.ndarray | None, deterministic: bool) -> np.ndarray:
        for name, array in named_leaves(batch, "obs"):
            if not np.isfinite(array).all():
                raise UsageError(f"{name} is not finite: {array[np.argwhere(~np.isfinite(array))[0, 0]]}.")
        if self.ranges and (strange := far_outside(batch, self.ranges, self.interface)):
            self.ranges = {}
            warnings.warn(strange, stacklevel=5)
        self.policy.deterministic_eval = deterministic
        decision = self.policy.decide(batch, mask, self._state)
        self._state = decision.state
        if deterministic:
            return decision.act
        with policy_within_training_step(self.policy):
            return self.policy.explore(decision)

    def _act_jointly(self, joint: JointFormat, rows: Sequence[Raw], infos: Sequence[Raw], deterministic: bool) -> Raw:
        positions = [self._positions(obs, info) for obs, info in zip(rows, infos, strict=True)]
        seen = []
        for obs, info, position in zip(rows, infos, positions, strict=True):
            status = np.zeros(len(self.interface.agents), np.int8)
            status[list(position.values())] = ACTING
            own = {i: self._completed(obs[agent], self.interface.agents[i]) for agent, i in position.items()}
            seen.append(joint.observe(own, {i: info.get(agent) for agent, i in position.items()}, status))
        actions = self.policy.map_action(self._decide(self._stack(seen), None, deterministic))
        agents = joint.action_space.agents
        return [
            {agent: agents[i].to_env(action) for agent, i in position.items()}
            for action, position in zip(actions, positions, strict=True)
        ]

    def _positions(self, obs: Raw, infos: Mapping[Raw, Raw]) -> dict[Hashable, int]:
        names = self.interface.agents
        position = {}
        if not isinstance(obs, Mapping):
            raise UsageError(f"act() takes a dict of observations keyed by agent: {', '.join(names)}.")
        for agent in obs:
            name = repr(agent) if repr(agent) in names else str(agent)
            if name not in names:
                raise unknown("agent", name, names)
            position[agent] = names.index(name)
            if self._needs_info and agent not in infos:
                raise UsageError(f"This policy was trained with action masks from info. Pass info for {name}.")
        return position


def load(path: str | os.PathLike, *, best: bool = False, device: str = "cpu", encoder: Code | None = None) -> Agent:
    """The policy that a run delivers, its best evaluated one, or a policy file. Needs no env and no checkpoint."""
    saved = SavedPolicy.read(file := policy_file(path, best), device=device, encoder=encoder)
    warn_if_over_limits(file, saved.excess)
    return Agent(saved)


def load_opponent(path: str, encoder: Code | None = None, best: bool = False) -> Agent:
    """A run that the user has named as a player. As in `evaluate`, its encoder is imported, or else is `encoder`."""
    named = read_policy(path, best)["config"]["encoder"]
    if is_unnamed(named) and (encoder is None or is_unnamed(encoder)):
        raise UsageError(
            f"{path} was trained with an encoder that cannot be imported. In place of the folder, give "
            "tianshou_ext.load(folder, encoder=...)."
        )
    encoder = named and find(encoder if is_unnamed(named) else named, "encoder")
    agent = Agent(SavedPolicy.read(path, best, encoder=encoder))
    agent.ranges = {}
    return agent
