"""The range that each continuous observation field had in training."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from tianshou_ext.nets.encoders import image_axes
from tianshou_ext.plan.interface import Interface
from tianshou_ext.replay.rows import Rows
from tianshou_ext.spaces.joint import ABSENT
from tianshou_ext.spaces.masks import mask_size, split_mask
from tianshou_ext.spaces.observations import raw_paths, space_tree, zeros
from tianshou_ext.tree import Tree, leaves, named_leaves

Ranges = dict[str, np.ndarray]
"""By the path of a Box in the policy's observations, its least and its greatest values, stacked."""
_FAR = 10.0
"""So many times a range's width beyond it, a value is more likely a fault than bad luck."""
_ROWS_AT_ONCE = 4096


def measured_paths(interface: Interface) -> set[str]:
    added = {"obs.prev_action"} if interface.prev_action else set()
    added |= {"obs.prev_reward"} if interface.prev_reward else set()
    parts = named_leaves(space_tree(interface.policy_spaces()[0]), "obs")
    boxes = {path for path, part in parts if isinstance(part, spaces.Box) and not image_axes(part)}
    return {path for path in boxes - added if not interface.agents or path.startswith("obs.agents.")}


def _observed(obs: Tree, paths: "set[str] | Ranges", team: bool) -> Iterator[tuple[str, np.ndarray]]:
    """An absent agent's placeholder is no observation."""
    for path, values in named_leaves(obs, "obs"):
        if path in paths:
            if team:
                values = values[obs["status"][:, int(path.split(".")[2].removeprefix("agent_"))] != ABSENT]
            if values.size:
                yield path, values


def widen(ranges: Ranges, rows: Rows, index: np.ndarray, paths: set[str], team: bool) -> None:
    if not paths:
        return
    for first in range(0, len(index), _ROWS_AT_ONCE):
        for path, values in _observed(rows.observations("obs", index[first : first + _ROWS_AT_ONCE]), paths, team):
            values = np.concatenate([values, ranges.get(path, values[:1])], dtype=np.float64)
            ranges[path] = np.stack([values.min(0), values.max(0)])


def far_outside(obs: Tree, ranges: Ranges, interface: Interface) -> str:
    """What to warn of, or nothing."""
    for path, values in _observed(obs, ranges, bool(interface.agents)):
        low, high = ranges[path]
        reach = _FAR * np.where(high > low, high - low, np.where(high, np.abs(high), np.inf))
        if (far := (values < low - reach) | (values > high + reach)).any():
            row, *place = np.argwhere(far)[0].tolist()
            agent, name = next(key for key, own in policy_paths(interface).items() if own == path)
            field = f"{name}{place or ''}" + (f" of {agent}" if agent else "")
            return (
                f"{field} is {values[row][*place]:.6g}, but in training it lay between {low[*place]:.6g} and "
                f"{high[*place]:.6g}. The agent's actions mean little there. Check the sensor and its unit."
            )
    return ""


def policy_paths(interface: Interface) -> dict[tuple[str, str], str]:
    """From (an agent or nothing, a part's path under the env's own keys) to that part's path in the policy's tree."""
    found: dict[tuple[str, str], str] = {}
    for i, agent in enumerate(interface.agents or [""]):
        space = interface.observation_space[agent] if agent else interface.observation_space
        tree = zeros(space_tree(space))
        previous = interface.previous()
        names = {id(leaf): path for leaf, path in zip(leaves(tree), raw_paths(space, "obs"), strict=True)}
        root = f"obs.agents.agent_{i}" if agent else "obs.obs" if previous and previous.nests else "obs"
        seen = split_mask(tree, mask_size(interface.joint().action_space.agents[i].space), 0)[0] if agent else tree
        found |= {(agent, names[id(leaf)]): path for path, leaf in named_leaves(seen, root)}
    return found
