"""Recorded episodes, checked and written into a replay buffer."""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.algorithms.base.expert_actions import expert_record
from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.collect.endings import ended_for_good
from tianshou_ext.errors import TrainingError, UsageError, require
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.run import OffPolicyRun, RunSettings
from tianshou_ext.prepare.description import Description
from tianshou_ext.replay.buffers import RowWriter, check_finite
from tianshou_ext.replay.table import CONTINUES, COSTS, STARTS
from tianshou_ext.settings.references import find, is_unnamed
from tianshou_ext.spaces.joint import ABSENT, ACTING, TRUNCATED, AgentActions
from tianshou_ext.spaces.masks import INFO_KEYS, flat_mask, info_masks, split_mask
from tianshou_ext.spaces.observations import space_tree, stacker, unbatched
from tianshou_ext.spaces.structured import is_structured
from tianshou_ext.training.imitation.logged_costs import is_table, logged_costs
from tianshou_ext.tree import Fields, Info, Raw, Tree, leaves, named_leaves, stack, take

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def read_episodes(run: RunSettings, env: Description, policy: BasePolicy) -> list[Fields]:
    """Each as the rows that a collector would have written."""
    episodes = []
    given = set()
    limits = run.limits
    for number, episode in enumerate(_episodes(run.demonstrations, env)):
        try:
            episodes.append(rows := _rows(episode, env.interface, policy))
            if limits:
                costs = logged_costs(_field(episode, "infos"), list(limits), len(rows["rew"]), env.interface.agents)
                rows["info"][COSTS] = np.nan_to_num(costs)
                given |= {key for key, own in zip(limits, costs.T, strict=True) if not np.isnan(own).all()}
        except (UsageError, TrainingError) as error:
            raise UsageError(f"In episode {number} of demonstrations, {error}") from None
        # A log that stops before the time limit says nothing of what would have followed.
        at_limit = (
            len(rows["rew"]) >= env.task.time_limit if env.task.time_limit else list(_field(episode, "truncations"))[-1]
        )
        if run.finite_horizon and at_limit:
            rows |= ended_for_good(rows, rows["truncated"], bool(env.interface.agents))
    if not episodes:
        raise UsageError("demonstrations holds no episode.")
    if missing := sorted(limits.keys() - given):
        raise UsageError(f"limits needs the demonstrations' costs, but their infos never hold {missing[0]!r}.")
    has_masks = [rows.pop("has_masks") for rows in episodes]
    if env.masks_in_info and not all(has_masks) and isinstance(run, OffPolicyRun):
        raise UsageError(
            f"The env has action masks, but episode {has_masks.index(False)} of demonstrations has no "
            "infos['action_mask'], so its values would be learnt from illegal actions. Log the masks, or use ppo, "
            "which only copies the logged actions."
        )
    return episodes


def _check_declared_spaces(dataset: Raw, interface: Interface) -> None:
    """Values in other units may well fit the env's spaces. A dataset's own show the difference."""
    for name in () if interface.agents else ("observation_space", "action_space"):
        if not isinstance(theirs := getattr(dataset, name, None), Space):
            continue
        logged, own = (dict(named_leaves(space_tree(space), name)) for space in (theirs, getattr(interface, name)))
        for path, part in own.items():
            if path not in logged or not _alike(logged[path], part):
                raise UsageError(
                    f"demonstrations were logged with another {path}: {logged.get(path, 'none')} there, and {part} "
                    "here. Convert them to the env's, and give them as a list of episodes."
                )


def _alike(logged: Raw, own: Raw) -> bool:
    """A type may differ, and an infinite bound says nothing of the unit."""
    if not (isinstance(logged, spaces.Box) and isinstance(own, spaces.Box) and logged.shape == own.shape):
        return logged == own
    ends = np.array([[logged.low, logged.high], [own.low, own.high]], np.float64)
    return bool((np.isclose(ends[0], ends[1], rtol=1e-4, atol=0) | (np.abs(ends) > 1e30).any(0)).all())


def add_episodes(episodes: list[Fields], policy: BasePolicy, buffer: RowWriter) -> None:
    """They get a sub-buffer of their own, which is never overwritten."""
    buffer.keep(sum(len(rows["rew"]) for rows in episodes))
    for rows in episodes:
        rows["policy"] |= expert_record(rows["act"])
        policy.update_normalizer(split_mask(rows["obs"], policy.mask_size)[0])
        for step in range(len(rows["rew"])):
            buffer.write(take(rows, slice(step, step + 1)), [buffer.buffer_num - 1])


def _episodes(source: object, env: Description) -> Iterable[Raw]:
    interface = env.interface
    if isinstance(source, str) and ":" not in source and not is_unnamed(source):
        try:
            source = require("minari", "minari").load_dataset(source)
        except (FileNotFoundError, ValueError) as error:
            raise UsageError(f"demonstrations names no Minari dataset on this machine: {error}") from error
    source = find(source, "demonstrations")
    source = source() if callable(source) else source
    if isinstance(source, Logs):
        if interface.agents:
            raise UsageError("Logs from a table are of one agent. Give a team's as a list of episodes.")
        return source.demonstrations(interface.observation_space, interface.action_space, env.task.deadline)
    _check_declared_spaces(source, interface)
    if hasattr(source, "iterate_episodes"):
        return source.iterate_episodes()
    if hasattr(source, "columns") or not isinstance(source, Iterable):
        raise UsageError(
            f"demonstrations must be Logs, a Minari dataset or a list of episodes, not {type(source).__name__}."
        )
    return [source] if isinstance(source, Mapping) else source


def _field(episode: Raw, name: str) -> Raw:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _rows(episode: Raw, interface: Interface, policy: BasePolicy) -> Fields:
    if missing := [name for name in _FIELDS if _field(episode, name) is None]:
        raise UsageError(f"{missing[0]} is missing. An episode has {', '.join(_FIELDS)}.")
    terminated, truncated = (_numbers(_field(episode, name), name) for name in _FIELDS[3:])
    count = len(terminated)
    for name, flags in zip(_FIELDS[3:], (terminated, truncated), strict=True):
        _check_length(flags, max(count, 1), name)
        if flags[:-1].any() or not np.isin(flags, (0, 1)).all():
            raise UsageError(f"{name} must be false at every step but the last. Give each episode on its own.")
    read = _team_columns if interface.agents else _columns
    obs, rows = read(episode, interface, policy, count)
    check_finite(obs, "observations", range(count + 1), what="step")
    done = np.arange(count) == count - 1
    rows["policy"]["start"] = np.where(np.arange(count), np.int8(CONTINUES), np.int8(STARTS))
    if interface.agents and terminated[-1]:
        obs["status"][-1] = ABSENT
    rows |= {"terminated": terminated != 0, "truncated": done & (terminated == 0), "done": done}
    return rows | {"obs": take(obs, slice(-1)), "obs_next": take(obs, slice(1, None))}


def _columns(episode: Raw, interface: Interface, policy: BasePolicy, count: int) -> tuple[Tree, Fields]:
    """The observations, one more than the steps, and the other columns."""
    obs = _series(_field(episode, "observations"), interface.observation_space, count + 1, "observations")
    actions = _actions(_field(episode, "actions"), interface.action_space, count, "actions")
    rewards = _check_length(_numbers(_field(episode, "rewards"), "rewards"), count, "rewards")
    if format := interface.action_format():
        actions = list(map(format.flatten, actions))
    if previous := interface.previous():
        obs = list(map(previous.extend, obs, [None, *actions], [0.0, *rewards]))
    rows: Fields = {
        "act": policy.actions.from_env(np.array(actions)),
        "rew": rewards,
        "policy": {},
        "info": {},
    }
    given = _masks(_field(episode, "infos"), count, "infos") if policy.mask_size else None
    stacked = stacker(interface.policy_spaces()[0], "observations")(obs)
    legal = None
    if given is not None:
        infos = [format.flat_info(info) if format else info for info in given]
        legal = cast(np.ndarray, info_masks(infos, policy.mask_size))
        rows["policy"]["mask"] = legal[:-1]
        rows["info"]["action_mask"] = legal[1:]
    legal = legal if (own := split_mask(stacked, policy.mask_size)[1]) is None else own
    if legal is not None:
        options = AgentActions("", policy.action_space, 0)
        _check_legal(np.array([options.from_env(action)[options.box_size :] for action in actions]), flat_mask(legal))
    return stacked, rows | {"has_masks": given is not None}


def _masks(infos: Raw, count: int, name: str) -> list[Info] | None:
    """An info for each observation, with its action mask alone. `infos` is a list of dicts, or a dict of lists."""
    if infos is None:
        return None
    if is_table(infos):
        masks: Raw = next((infos[key] for key in INFO_KEYS if key in infos), [])
        masks = (
            [dict(zip(masks, row, strict=True)) for row in zip(*masks.values(), strict=True)]
            if isinstance(masks, Mapping)
            else list(masks)
        )
    else:
        masks = [next((info[key] for key in INFO_KEYS if key in (info or ())), None) for info in infos]
    if all(mask is None for mask in masks):
        return None
    return [{"action_mask": mask} for mask in _check_length(masks, count + 1, f"{name}['action_mask']")]


def _check_legal(chosen: np.ndarray, legal: np.ndarray) -> None:
    """`chosen` has a 1 for each option that was taken."""
    if (forbidden := ((chosen != 0) & ~legal[:-1]).any(1)).any():
        raise UsageError(
            f"the action at step {forbidden.argmax()} is one that its own mask forbids. A mask belongs to the "
            "observation at the same place, so the first comes from reset()."
        )


def _team_columns(episode: Raw, interface: Interface, policy: BasePolicy, count: int) -> tuple[Tree, Fields]:
    """Observations, actions and rewards are dicts by agent, and every agent is there throughout."""
    joint = interface.joint()
    names = interface.agents
    if interface.state_space is not None:
        raise UsageError("there is no state(), which use_state needs.")
    parts = {}
    for name in _FIELDS[:3]:
        given = _field(episode, name)
        parts[name] = {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else {}
        if set(parts[name]) != set(names):
            raise UsageError(f"{name} must be a dict with an entry for each of {', '.join(names)}.")
    obs = []
    act = []
    rewards = []
    for name, agent in zip(names, joint.action_space.agents, strict=True):
        seen, taken, earned = (parts[field][name] for field in _FIELDS[:3])
        obs.append(_series(seen, interface.observation_space[name], count + 1, f"observations[{name!r}]"))
        act.append(list(map(agent.from_env, _actions(taken, agent.env_space, count, f"actions[{name!r}]"))))
        rewards.append(_check_length(_numbers(earned, "rewards"), count, f"rewards[{name!r}]"))
    status = [np.full(len(names), ACTING if step < count else TRUNCATED, np.int8) for step in range(count + 1)]
    infos = _field(episode, "infos")
    if infos is not None and not isinstance(infos, Mapping):  # As the env gives them: for each step, a dict by agent.
        infos = {name: [{str(key): own for key, own in step.items()}.get(name) for step in infos] for name in names}
    infos = {str(key): value for key, value in (infos or {}).items()}
    if isinstance(by_agent := infos.get("action_mask"), Mapping):
        infos = {str(key): {"action_mask": value} for key, value in by_agent.items()}
    masks = {i: own for i, name in enumerate(names) if (own := _masks(infos.get(name), count, f"infos[{name!r}]"))}
    rows = [
        joint.observe(dict(enumerate(row)), {i: own[step] for i, own in masks.items()}, now)
        for step, (*row, now) in enumerate(zip(*obs, status, strict=True))
    ]
    if "legal" in rows[0]:
        _check_legal(np.hstack(act), np.array([row["legal"] for row in rows]) != 0)
    reward = np.array(rewards).T
    info = {"agent_rewards": reward, "agent_returns": reward.cumsum(0)}
    return stack(rows), {
        "act": policy.actions.from_env(np.hstack(act)),
        "rew": reward.mean(1),
        "policy": {},
        "info": info,
        "has_masks": bool(masks),
    }


def _check_length(values: Raw, count: int, name: str) -> Raw:
    if len(values) != count:
        rule = "There is one more observation than there are steps, and one of all else for each step."
        raise UsageError(f"{name} has {len(values)} entries, where terminations calls for {count}. {rule}")
    return values


def _series(values: Raw, space: Space, count: int, name: str) -> list[Raw]:
    return _check_length(unbatched(values, space, name), count, name)


def _numbers(values: Raw, name: str) -> np.ndarray:
    try:
        numbers = np.array(values, np.float64).reshape(len(values))
    except (TypeError, ValueError):
        raise UsageError(f"{name} must hold one number for each step.") from None
    check_finite(numbers, name, range(len(numbers)), what="step")
    return numbers


def _actions(values: Raw, space: Space, count: int, name: str) -> list[Raw]:
    actions = _series(values, space, count, name)
    stacked = stacker(space, name)(actions)
    for part, column in zip(leaves(space_tree(space)), leaves(stacked), strict=True):
        if isinstance(part, spaces.Box) and not (inside := (part.low <= column) & (column <= part.high)).all():
            raise UsageError(f"{name} holds {column[~inside][0]}, which is outside its space {part}.")
    return actions if is_structured(space) else list(np.asarray(stacked))
