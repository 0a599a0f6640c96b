"""Observations as trees of arrays: any supported space in, one layout out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces
from tianshou.data import Batch
from torch import Tensor

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.text import BAG_SPACE, bag, is_text
from tianshou_ext.tree import Raw, SpaceTree, Tree, to_array, tree_map

Stacker = Callable[[Sequence[Raw]], Tree]
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_BATCH_ATTRIBUTES = frozenset(dir(Batch)) | {"keys", "items", "values"}


class ExtendedSpace(spaces.Dict):
    """The env's `own` observations, with the previous action or reward."""

    def __init__(self, parts: Mapping[str, Space], own: Space) -> None:
        super().__init__(list(parts.items()))
        self.own = own


def children(space: spaces.Dict | spaces.Tuple) -> Iterator[tuple[str, str | int, Space]]:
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


def space_tree(space: Space) -> SpaceTree:
    """The tree of leaf spaces that observations of `space` are stored as."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        return {name: space_tree(child) for name, _, child in children(space)}
    if isinstance(space, _LEAF_SPACES):
        return space
    if is_text(space):
        return BAG_SPACE
    raise UsageError(
        f"Observations of {space} are not supported. Wrap the env so that it gives Box, Discrete, "
        "MultiDiscrete, MultiBinary or Text observations, or a Dict or Tuple of these."
    )


def under_own_keys(space: Space, tree: Any) -> Raw:
    """`tree` under the space's own keys, with tuples as tuples."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return tree
    parts = {key: under_own_keys(part, tree[name]) for name, key, part in children(space) if name in tree}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def raw_paths(space: Space, name: str) -> list[str]:
    """The dotted path of each leaf under the env's own keys. Those that would read the same use brackets."""

    def keys(space: Space) -> list[tuple[object, ...]]:
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return [()]
        return [(key, *rest) for _, key, child in children(space) for rest in keys(child)]

    dotted = [".".join(map(str, (name, *path))) for path in keys(space)]
    return [
        text if dotted.count(text) == 1 else name + "".join(f"[{key!r}]" for key in path)
        for text, path in zip(dotted, keys(space), strict=True)
    ]


def tree_space(tree: SpaceTree) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict([(key, tree_space(value)) for key, value in tree.items()])
    return tree


def stacker(space: Space, name: str = "obs") -> Stacker:
    """A function that copies a list of env observations into one tree, in the space's dtypes."""
    if isinstance(space_tree(space), dict):
        assert isinstance(space, spaces.Dict | spaces.Tuple)
        parts = [(part, key, stacker(child, f"{name}[{key!r}]")) for part, key, child in children(space)]

        def stack_parts(observations: Sequence[Raw]) -> Tree:
            try:
                return {part: stack([obs[key] for obs in observations]) for part, key, stack in parts}
            except (KeyError, IndexError, TypeError) as error:
                raise UsageError(f"{name} does not match its space {space}: {error!r}.") from error

        return stack_parts
    if is_text(space):

        def stack_texts(observations: Sequence[Raw]) -> np.ndarray:
            if others := [obs for obs in observations if not isinstance(obs, str)]:
                raise UsageError(f"{name} must be text, not {others[0]!r}.")
            return np.array([bag(text) for text in observations])

        return stack_texts
    dtype = space.dtype
    shape = space.shape
    assert shape is not None
    assert dtype is not None
    is_integer = dtype.kind != "f"

    def gathered(observations: Sequence[Raw]) -> np.ndarray:
        if len(observations) and isinstance(observations[0], Tensor):
            observations = list(map(to_array, observations))
        return np.array(observations, dtype=None if is_integer else dtype)

    def stack_leaf(observations: Sequence[Raw]) -> np.ndarray:
        try:
            array = gathered(observations)
            if array.dtype != dtype:
                array = _cast_exactly(array, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{name} does not match its space {space}: {error}.") from error
        if array.shape[1:] == shape:
            return array
        if array[0].size == np.prod(shape) == 1:
            return array.reshape(-1, *shape)
        raise UsageError(f"{name} has shape {array.shape[1:]}, but its space {space} has shape {shape}.")

    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return stack_leaf
    first = space.start
    end = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)

    def stack_categories(observations: Sequence[Raw]) -> np.ndarray:
        array = stack_leaf(observations)
        if (outside := (array < first) | (array >= end)).any():  # One-hot, all such values would look alike.
            raise UsageError(f"{name} holds {array[outside][0]}, which is outside its space {space}.")
        return array

    return stack_categories


def unbatched(batch: Raw, space: Space, name: str) -> list[Raw]:
    """The rows of a list, an array or a table, or of a dict or tuple that holds a batch for each part of `space`."""
    try:
        if names := getattr(getattr(batch, "dtype", None), "names", None) or list(getattr(batch, "columns", ())):
            by_name = {key: np.asarray(batch[key]) for key in names}
            batch = by_name if isinstance(space, spaces.Dict) else np.column_stack(list(by_name.values()))
        if not isinstance(space, spaces.Dict | spaces.Tuple) or not isinstance(batch, Mapping | tuple):
            return list(batch)
        if isinstance(space, spaces.Dict) and isinstance(batch, tuple):
            return list(batch)
        parts = {key: unbatched(cast(Any, batch)[key], part, f"{name}[{key!r}]") for _, key, part in children(space)}
        rows = zip(*parts.values(), strict=True)
        return [dict(zip(parts, row, strict=True)) for row in rows] if isinstance(space, spaces.Dict) else list(rows)
    except UsageError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"{name} is not a batch of {space}: {error!r}.") from error


def batch_stacker(space: Space, name: str = "obs") -> Callable[[Raw], Tree]:
    """`stacker` for a vector env's observations. Those that come as whole arrays are never taken apart."""
    stack = stacker(space, name)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return lambda batch: stack(_rows(batch, space, name))
    parts = [(part, key, batch_stacker(child, f"{name}[{key!r}]")) for part, key, child in children(space)]

    def stack_parts(batch: Raw) -> Tree:
        if not isinstance(batch, Mapping if isinstance(space, spaces.Dict) else tuple):
            return stack(unbatched(batch, space, name))
        try:
            return {part: stack_part(cast(Any, batch)[key]) for part, key, stack_part in parts}
        except (KeyError, IndexError) as error:
            raise UsageError(f"{name} is not a batch of {space}: {error!r}.") from error

    return stack_parts


def _rows(batch: Raw, space: Space, name: str) -> Raw:
    batch = to_array(batch) if isinstance(batch, Tensor) else batch
    return batch if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf" else unbatched(batch, space, name)


def _cast_exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if (lost := cast != array).any():
        raise ValueError(f"it holds {array[lost][0]}, which {dtype} cannot. Declare the dtype that the values need")
    return cast


def zeros(tree: SpaceTree) -> Any:
    """The observation nearest to zero, for a tree of spaces."""

    def nearest(space: Any) -> np.ndarray:
        zero = np.zeros(space.shape)
        value = zero.clip(space.low, space.high) if isinstance(space, spaces.Box) else zero
        return np.asarray(value + getattr(space, "start", 0), space.dtype)

    return tree_map(nearest, tree)
