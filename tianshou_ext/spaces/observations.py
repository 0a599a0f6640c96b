"""Observations as trees of arrays: any supported space in, one layout out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from tianshou.data import Batch

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Raw, Tree, tree_map

Stacker = Callable[[Sequence[Raw]], Tree]
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_BATCH_ATTRIBUTES = frozenset(dir(Batch)) | {"keys", "items", "values"}


def _children(space: spaces.Dict | spaces.Tuple) -> Iterator[tuple[str, str | int, Space]]:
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


def stacker(space: Space, name: str = "obs") -> Stacker:
    """A function that copies a list of env observations into one tree, in the space's dtypes."""
    if isinstance(space_tree(space), dict):
        assert isinstance(space, spaces.Dict | spaces.Tuple)
        parts = [(part, key, stacker(child, f"{name}[{key!r}]")) for part, key, child in _children(space)]

        def stack_parts(observations: Sequence[Raw]) -> Tree:
            try:
                return {part: stack([obs[key] for obs in observations]) for part, key, stack in parts}
            except (KeyError, IndexError, TypeError) as error:
                raise UsageError(f"{name} does not match its space {space}: {error!r}.") from error

        return stack_parts
    dtype, shape = space.dtype, space.shape
    assert shape is not None

    def stack_leaf(observations: Sequence[Raw]) -> np.ndarray:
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

    def stack_categories(observations: Sequence[Raw]) -> np.ndarray:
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
