"""Observations as trees of arrays: any supported space in, one layout out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from tianshou.data import Batch

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Tree, leaves, tree_map

MASK_KEYS = ("action_mask", "mask")
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_BATCH_ATTRIBUTES = frozenset(dir(Batch)) | {"keys", "items", "values"}


def _children(space: spaces.Dict | spaces.Tuple) -> Iterator[tuple[str, Any, Space]]:
    """(name in the tree, key in the env's observation, space) of each part.

    Names are strings that cannot shadow an attribute of `Batch`.
    """
    if isinstance(space, spaces.Tuple):
        yield from ((f"item_{i}", i, child) for i, child in enumerate(space.spaces))
        return
    for key, child in space.spaces.items():
        name = key if isinstance(key, str) and key not in _BATCH_ATTRIBUTES else f"key_{key}"
        if name != key and name in space.spaces:
            raise UsageError(f"Observation keys {key!r} and {name!r} collide. Rename one of them.")
        yield name, key, child


def space_tree(space: Space) -> Tree:
    """The tree of leaf spaces that observations of `space` are stored as."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        return {name: space_tree(child) for name, _, child in _children(space)}
    if isinstance(space, _LEAF_SPACES):
        return space
    raise UsageError(
        f"Observations of {space} are not supported. Wrap the env so that it gives Box, Discrete, "
        "MultiDiscrete or MultiBinary observations, or a Dict or Tuple of these."
    )


def raw_paths(space: Space, name: str) -> list[str]:
    """The dotted path of each leaf under the env's own keys, in the tree's order."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [name]
    return [path for _, key, child in _children(space) for path in raw_paths(child, f"{name}.{key}")]


def tree_space(tree: Tree) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict([(key, tree_space(value)) for key, value in tree.items()])
    return tree


def stacker(space: Space, name: str = "obs") -> Callable[[Sequence[Any]], Tree]:
    """A function that copies a list of env observations into one tree, in the space's dtypes."""
    if isinstance(space_tree(space), dict):
        assert isinstance(space, spaces.Dict | spaces.Tuple)
        parts = [(part, key, stacker(child, f"{name}[{key!r}]")) for part, key, child in _children(space)]

        def stack_parts(observations: Sequence[Any]) -> Tree:
            try:
                return {part: stack([obs[key] for obs in observations]) for part, key, stack in parts}
            except (KeyError, IndexError, TypeError) as error:
                raise UsageError(f"{name} does not match its space {space}: {error!r}.") from error

        return stack_parts
    dtype, shape = space.dtype, space.shape
    assert shape is not None

    def stack_leaf(observations: Sequence[Any]) -> np.ndarray:
        try:
            array = np.array(observations, dtype=dtype)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} does not match its space {space}: {error}.") from error
        if array.shape[1:] == shape:
            return array
        if array[0].size == np.prod(shape) == 1:
            return array.reshape(-1, *shape)
        raise UsageError(f"{name} has shape {array.shape[1:]}, but its space {space} has shape {shape}.")

    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return stack_leaf
    first, end = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)

    def stack_categories(observations: Sequence[Any]) -> np.ndarray:
        array = stack_leaf(observations)
        if (outside := (array < first) | (array >= end)).any():  # One-hot, all such values would look alike.
            raise UsageError(f"{name} holds {array[outside][0]}, which is outside its space {space}.")
        return array

    return stack_categories


def zeros(tree: Tree) -> Tree:
    """The observation nearest to zero, for a tree of spaces."""

    def nearest(space: Any) -> np.ndarray:
        zero = np.zeros(space.shape)
        value = zero.clip(space.low, space.high) if isinstance(space, spaces.Box) else zero
        return np.asarray(value + getattr(space, "start", 0), space.dtype)

    return tree_map(nearest, tree)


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


def _width(leaf: Any, batch_dims: int) -> int:
    shape = leaf.shape[batch_dims:]
    return shape[0] if len(shape) == 1 else -1


def flat_mask(mask: Tree) -> np.ndarray:
    """One boolean array from a mask, which for MultiDiscrete may come in one part per choice.

    A row that allows nothing, as at an episode's end or where no mask was stored, allows everything.
    """
    legal = (np.concatenate(leaves(mask), axis=-1) if isinstance(mask, dict) else mask) != 0
    return legal | ~legal.any(-1, keepdims=True)


def info_mask(info: dict[str, Any], size: int) -> np.ndarray | None:
    """The action mask in one env's `info`, if it has one."""
    mask = info.get("action_mask") if size else None
    if mask is None:
        return None
    mask = (np.hstack(mask) if isinstance(mask, tuple) else np.asarray(mask)) != 0
    if mask.shape != (size,):
        raise UsageError(f"info['action_mask'] has shape {mask.shape}, but there are {size} actions.")
    return mask


def info_masks(infos: Sequence[dict[str, Any]], size: int) -> np.ndarray | None:
    """The masks of several envs. An env that gives none allows every action."""
    if not size or all("action_mask" not in info for info in infos):
        return None
    masks = [info_mask(info, size) for info in infos]
    return np.array([np.ones(size, bool) if mask is None else mask for mask in masks])
