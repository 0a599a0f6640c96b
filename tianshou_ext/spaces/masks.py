"""Action masks, from an observation or from `info`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.infos import InfoColumns, Infos, holds_any
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.spaces.structured import option_counts
from tianshou_ext.tree import Info, SpaceTree, Tree, leaves, tree_map

INFO_KEYS = ("action_mask", "action_masks")
MASK_KEYS = ("action_mask", "mask")


class _Switches(int):
    """The size of a MultiBinary mask: for each switch, whether it may be off and whether it may be on."""


def mask_size(action_space: Space) -> int:
    """The length of an action mask, or 0 if these actions cannot be masked."""
    size = sum(option_counts(action_space))
    return _Switches(size) if isinstance(action_space, spaces.MultiBinary) else size


def split_mask(obs: Tree | SpaceTree, size: int, batch_dims: int = 1) -> tuple[Any, Any]:
    """Separate what the networks see from the action mask, in a tree of arrays or of spaces.

    An entry counts as the mask only if it has one element per action. A flat one at the top is taken out,
    and if a single entry remains the networks get it bare, as Tianshou's nets expect of
    `{"obs": ..., "mask": ...}`. Any other mask, such as one shaped like the board, they see as well.
    """
    if not (size and isinstance(obs, dict)):
        return obs, None
    for key in MASK_KEYS:
        if key in obs and _count(obs[key], batch_dims) == size:
            if isinstance(size, _Switches) or any(len(x.shape) != batch_dims + 1 for x in leaves(obs[key])):
                return obs, _flattened(obs[key], batch_dims)
            rest = {name: value for name, value in obs.items() if name != key} or obs
            return (next(iter(rest.values())) if len(rest) == 1 else rest), obs[key]
    mask = next((mask for _, mask in _named_masks(obs, "obs") if _count(mask, batch_dims) == size), None)
    return obs, None if mask is None else _flattened(mask, batch_dims)


def _count(mask: Tree, batch_dims: int) -> int:
    return sum(math.prod(leaf.shape[batch_dims:]) for leaf in leaves(mask))


def _flattened(mask: Tree, batch_dims: int) -> Tree:
    return tree_map(lambda x: x if isinstance(x, Space) else x.reshape(*x.shape[:batch_dims], -1), mask)


def _named_masks(obs: Tree | SpaceTree, path: str) -> Iterator[tuple[str, Tree]]:
    if not isinstance(obs, dict):
        return
    for key, part in obs.items():
        if key in INFO_KEYS:
            yield f"{path}[{key!r}]", part
        else:
            yield from _named_masks(part, f"{path}[{key!r}]")


def _misfit(name: str, count: int, size: int) -> str:
    if not size:
        return f"{name} cannot be honoured, since continuous actions have no mask. Remove or rename it."
    if isinstance(size, _Switches):
        return (
            f"{name} is unclear for MultiBinary actions. Give it the shape ({size // 2}, 2): for each switch, "
            "whether it may be off and whether it may be on."
        )
    return f"{name} has {count} elements, but there are {size} actions. It needs one for each, true where legal."


def mask_problem(tree: SpaceTree, action_space: Space, info: Info) -> str:
    """Why a mask in these observation spaces or in this `info` could not be honoured, or nothing."""
    size = mask_size(action_space)
    for name, mask in _named_masks(tree, "obs"):
        if (count := _count(mask, 0)) != size:
            return _misfit(name, count, size)
    if isinstance(size, _Switches) and isinstance(tree, dict) and 2 * _count(tree.get("mask", {}), 0) == size:
        return _misfit("obs['mask']", 0, size)
    given = [key for key in INFO_KEYS if info.get(key) is not None]
    return _misfit(f"info[{given[0]!r}]", 0, size) if given and not size else ""


def flat_mask(mask: Tree) -> Any:
    """One boolean array or tensor from a mask, which for MultiDiscrete may come in one part per choice.

    A row that allows nothing, as at an episode's end or where no mask was stored, allows everything.
    """
    parts = leaves(mask)
    legal = (torch if isinstance(parts[0], Tensor) else np).concatenate([part != 0 for part in parts], axis=-1)
    return legal | ~legal.any(-1, keepdims=True)


def info_mask(info: Info, size: int) -> np.ndarray | None:
    """The action mask in one env's `info`, if it has one."""
    mask = info.get("action_mask", info.get("action_masks")) if size else None
    if mask is None:
        return None
    try:
        in_parts = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
        flat = np.concatenate([np.ravel(part) for part in mask]) if in_parts else np.ravel(mask)
        negative = flat.dtype.kind != "b" and flat.min() < 0
    except (TypeError, ValueError, IndexError):
        flat = np.zeros(size)
        negative = True
    if flat.size != size or (isinstance(size, _Switches) and not in_parts and np.shape(mask)[-1] not in (2, size)):
        raise UsageError(_misfit("info['action_mask']", flat.size, size))
    if negative or flat.dtype.kind not in "biuf":
        raise UsageError(f"info['action_mask'] must hold 1 for each legal action and 0 for the others, not {mask}.")
    return flat != 0


def info_masks(infos: Infos, size: int) -> np.ndarray | None:
    """The masks of several envs. An env that gives none allows every action."""
    if not (size and holds_any(infos, INFO_KEYS)):
        return None
    if isinstance(infos, InfoColumns) and len(keys := infos.columns.keys() & INFO_KEYS) == 1:
        values, given = infos.columns[keys.pop()]
        if values.dtype.kind in "biuf" and values[given].min() >= 0:
            info_mask(infos[int(given.argmax())], size)  # All have its shape.
            return (values.reshape(len(values), size) != 0) | ~given[:, None]
    masks = [info_mask(info, size) for info in infos]
    return np.array([np.ones(size, bool) if mask is None else mask for mask in masks])


def network_space(observation_space: Space, action_space: Space) -> SpaceTree:
    """The tree of spaces that the networks see: the observation without its action mask."""
    return split_mask(space_tree(observation_space), mask_size(action_space), batch_dims=0)[0]
