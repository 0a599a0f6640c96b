"""What a run's episodes and its curve say about why its agent is as it is. Each is silent unless the case is plain."""

from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium import spaces

from tianshou_ext.envs.logged import last_values
from tianshou_ext.judging.fields import columns
from tianshou_ext.judging.play.arena import Played
from tianshou_ext.judging.play.players import constant_action
from tianshou_ext.judging.play.words import number
from tianshou_ext.plan.interface import Interface
from tianshou_ext.store.verdict_file import Finding

_LONG = 32
_NEARLY_ALL = 0.95
_FEWEST = 3
_RESTLESS = 3.0
_LEAST_TRAVEL = 0.05
"""As a multiple of the baseline's travel, and as a share of the action's range for each step."""


def repeated_episodes(played: Played) -> Finding | None:
    if len(played.episodes) < _FEWEST or not played.repeats:
        return None
    return Finding(
        "repeated_episodes",
        f"{len(played.episodes)} different seeds gave the very same episode, so any score is a training score. If "
        "the agent is to meet other cases, let reset() draw them with self.np_random, and evaluate on held-out data.",
    )


def reward_never_varies(returns: np.ndarray) -> Finding | None:
    if len(returns) < 5 or np.ptp(returns) > 1e-7 * abs(returns[0]):
        return None
    return Finding(
        "reward_never_varies",
        f"Every episode returned {number(returns[0])}, so nothing tells a better action from a worse. If success is "
        "rare, give more steps, a rule or logs, or let the env state its goals: see docs/sparse-rewards.md.",
    )


def late_reward(played: Played) -> Finding | None:
    sizes = [np.abs(episode.rewards) for episode in played.episodes]
    if len(sizes) < _FEWEST or not all(len(own) >= _LONG and own[-1] > _NEARLY_ALL * own.sum() for own in sizes):
        return None
    return Finding(
        "late_reward",
        f"Nearly all the reward comes at the last of about {np.mean(list(map(len, sizes))):.0f} steps, which makes "
        "it hard to tell which action earned it. If you know each step's share, pay it at that step. If it is "
        "a prize for success, see docs/sparse-rewards.md.",
    )


def over_the_limit() -> Finding:
    return Finding(
        "over_the_limit",
        "The delivered policy breaks the limits, and no other of this run was seen to come closer. Train for more "
        "steps, or check that the bounds can be kept at all.",
    )


def cut_episodes(played: Played, limit: int) -> Finding | None:
    if not (cut := sum(episode.cut for episode in played.episodes)):
        return None
    return Finding(
        "cut_episodes",
        f"{cut} of {len(played.episodes)} episodes were cut after {limit:,} steps, so their scores are partial. "
        "Give the env a time limit, or raise eval_max_steps and set verdict_episodes.",
    )


def ends_early(agent: Played, random: Played | None, constants: Iterable[Played]) -> Finding | None:
    """A fixed cost per step is how a task says "hurry", so that counts only where a constant action ends it too."""
    if random is None or min(len(agent.episodes), len(random.episodes)) < _FEWEST:
        return None
    ours, theirs = (np.mean([episode.length for episode in own.episodes]) for own in (agent, random))
    ended = [episode for episode in agent.episodes if episode.terminated]
    costs = np.concatenate([episode.rewards[:-1] for episode in random.episodes])
    if ours > 0.7 * theirs or len(ended) < 0.8 * len(agent.episodes) or not len(costs) or costs.mean() >= 0:
        return None
    if np.mean([e.rewards[-1] for e in ended]) > 0 or any(any(last_values(e.info, ()).values()) for e in ended):
        return None
    paid = np.concatenate([episode.rewards[:-1] for episode in ended])
    easy = ours <= 2 or any(np.mean([e.length for e in own.episodes]) <= 1.5 * ours for own in constants)
    if not (easy or np.ptp(paid) > 0) or paid.sum() > 0:
        return None
    return Finding(
        "ends_early",
        f"The agent ends its episodes after {number(ours)} steps, and random play after {number(theirs)}, while a step "
        f"costs {number(-costs.mean())}. Either it reaches a goal, or it has learnt to fail at once to stop paying. "
        "If it is a goal, say so with info['success']. If not, charge more for failing than the steps left would cost.",
    )


def stuck_action(agent: Played, interface: Interface) -> Finding | None:
    """Only for an agent that is no better than a constant."""
    space = spaces.Dict(interface.action_space) if interface.agents else interface.action_space
    taken = columns([action for trace in agent.traces for action in trace.actions], "action")
    lows, highs = (columns([constant_action(space, end)], "action") for end in ("lowest", "highest"))
    for name, values in taken.items():
        values = values[~np.isnan(values)]
        if name not in lows or len(values) < 20 or (width := (highs[name] - lows[name]).item()) <= 0:
            continue
        least, most = np.quantile(values, [0.02, 0.98])
        if most - least < 0.05 * width:
            how = f"is {number(least)}" if least == most else f"stays between {number(least)} and {number(most)}"
            return Finding(
                "stuck_action",
                f"{name} {how} nearly all the time, in a range from {number(lows[name].item())} to "
                f"{number(highs[name].item())}. If useful values are that few, narrow the action space. If not, check "
                "that the observation holds what the choice depends on, or train for longer.",
            )
    return None


def restless_action(agent: Played, baseline: Played | None, interface: Interface) -> Finding | None:
    """Travel wears out an actuator, and few rewards charge for it."""
    if baseline is None or not (agent.traces and baseline.traces):
        return None
    space = spaces.Dict(interface.action_space) if interface.agents else interface.action_space
    lows, highs = (columns([constant_action(space, end)], "action") for end in ("lowest", "highest"))
    ours, theirs = _travel(agent), _travel(baseline)
    for name in sorted(
        ours.keys() & theirs.keys() & lows.keys(), key=lambda name: (theirs[name] / (ours[name] or 1), name)
    ):
        if ours[name] > max(_RESTLESS * theirs[name], _LEAST_TRAVEL * (highs[name] - lows[name]).item()):
            return Finding(
                "restless_action",
                f"{name} moves by {number(ours[name])} a step, and your baseline's by {number(theirs[name])}. If that "
                "wears something out, report each step's travel in info and bound it with limits: see docs/limits.md.",
            )
    return None


def _travel(played: Played) -> dict[str, float]:
    """By continuous part of the action, its mean change from one step to the next."""
    changes: dict[str, list[np.ndarray]] = {}
    for trace in played.traces:
        for name, values in columns(trace.actions, "action", kinds="f").items():
            changes.setdefault(name, []).append(np.abs(np.diff(values)))
    joined = {name: np.concatenate(own) for name, own in changes.items()}
    return {name: float(np.nanmean(own)) for name, own in joined.items() if np.isfinite(own).sum() >= _LONG}


def still_improving(metrics: Mapping[str, np.ndarray]) -> Finding | None:
    for name in ("eval/score", "train/return"):
        curve = metrics[name][~np.isnan(metrics[name])]
        if len(last := curve[-len(curve) // 3 :]) < (3 if name == "eval/score" else 6):
            continue
        time = np.linspace(0, 1, len(last))
        rise = np.polyfit(time, last, 1)[0]
        if rise > 0.1 * np.ptp(curve) > 0 and np.corrcoef(time, last)[0, 1] > 0.8:
            return Finding(
                "still_improving",
                f"{name} rose by {number(rise)} over the last third of the run. More steps should help: resume with "
                "a higher total, or train again with twice as many.",
            )
        break
    return None
