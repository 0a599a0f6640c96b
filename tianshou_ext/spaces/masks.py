"""Action masks, from an observation or from `info`."""

from collections.abc import Sequence

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Info, Tree, leaves

MASK_KEYS = ("action_mask", "mask")


def mask_size(action_space: Space) -> int:
    """The length of an action mask, or 0 if these actions cannot be masked."""
    if isinstance(action_space, spaces.Discrete):
        return int(action_space.n)
    return int(action_space.nvec.sum()) if isinstance(action_space, spaces.MultiDiscrete) else 0


def split_mask(obs: Tree, size: int, batch_dims: int = 1) -> tuple[Tree, Tree | None]:
    """Separate what the networks see from the action mask, in a tree of arrays or of spaces.

    An entry counts as the mask only if it has one element per action. If a single entry remains,
    the networks get it bare, as Tianshou's nets expect of `{"obs": ..., "mask": ...}`.
    """
    if size and isinstance(obs, dict):
        for key in MASK_KEYS:
            if key in obs and sum(_width(leaf, batch_dims) for leaf in leaves(obs[key])) == size:
                rest = {name: value for name, value in obs.items() if name != key} or obs
                return (next(iter(rest.values())) if len(rest) == 1 else rest), obs[key]
    return obs, None


def _width(leaf: Tree, batch_dims: int) -> int:
    shape = leaf.shape[batch_dims:]
    return shape[0] if len(shape) == 1 else -1


def flat_mask(mask: Tree) -> np.ndarray:
    """One boolean array from a mask, which for MultiDiscrete may come in one part per choice.

    A row that allows nothing, as at an episode's end or where no mask was stored, allows everything.
    """
    legal = (np.concatenate(leaves(mask), axis=-1) if isinstance(mask, dict) else mask) != 0
    return legal | ~legal.any(-1, keepdims=True)


def info_mask(info: Info, size: int) -> np.ndarray | None:
    """The action mask in one env's `info`, if it has one."""
    mask = info.get("action_mask") if size else None
    if mask is None:
        return None
    mask = (np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)) != 0
    if mask.shape != (size,):
        raise UsageError(f"info['action_mask'] has shape {mask.shape}, but there are {size} actions.")
    return mask


def info_masks(infos: Sequence[Info], size: int) -> np.ndarray | None:
    """The masks of several envs. An env that gives none allows every action."""
    if not size or all("action_mask" not in info for info in infos):
        return None
    masks = [info_mask(info, size) for info in infos]
    return np.array([np.ones(size, bool) if mask is None else mask for mask in masks])
