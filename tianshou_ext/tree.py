"""Trees: an array, or a dict of trees. Observations and training batches are trees."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from gymnasium import Space
from tianshou.data import Batch
from torch import Tensor


class Tree(Protocol):
    """An array or a tensor, which is indexed by row, or a dict of trees, which is indexed by name."""

    def __getitem__(self, key: Any, /) -> Any: ...


SpaceTree = Space | dict[str, Any]
"""The spaces of a tree's leaves, in the same shape."""
Array = TypeVar("Array", Tensor, np.ndarray)
Fields = dict[str, Any]
"""Trees by name, where the name tells what each holds: a training batch, a row, a team's observation."""
Raw = Any
"""An observation, action or reward in whatever form the user's env has it."""
Info = dict[str, Raw]
State = dict[str, Any]
"""What is saved: plain data, arrays and tensors, by name."""


def tree_map(fn: Callable[..., object], tree: Any, *others: Any) -> Any:
    """Apply `fn` to the leaves of `tree`, and to the matching leaves of `others`. These may be of any type."""
    if not isinstance(tree, dict):
        return fn(tree, *others)
    if not others:
        return {key: tree_map(fn, value) for key, value in tree.items()}
    return {key: tree_map(fn, value, *(other[key] for other in others)) for key, value in tree.items()}


def leaves(tree: Tree | SpaceTree) -> list[Any]:
    if not isinstance(tree, dict):
        return [tree]
    return [leaf for value in tree.values() for leaf in leaves(value)]


def row_count(tree: Tree) -> int:
    return row_count(next(iter(tree.values()))) if isinstance(tree, dict) else len(cast(Sized, tree))


def named_leaves(tree: Tree | SpaceTree, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path, which starts with `name`."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from named_leaves(value, f"{name}.{key}")
    else:
        yield name, tree


def rebuild(tree: Tree | SpaceTree, values: Iterable[object]) -> Any:
    """A tree shaped like `tree` that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)


def take(tree: Tree, index: Any) -> Any:
    """Index every leaf. Reads a `Batch` too, without building another."""
    if not isinstance(tree, dict | Batch):
        return tree[index]
    items = tree if isinstance(tree, dict) else vars(tree)
    return {key: take(value, index) for key, value in items.items()}


def to_array(value: object) -> np.ndarray:
    """As a NumPy array, also from a tensor that is on any device or requires a gradient."""
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def map_nested(fn: Callable[[Raw], Raw], value: Raw) -> Raw:
    """Apply `fn` to all that the mappings, lists and tuples of an observation or `info` hold. Mappings become dicts."""
    if isinstance(value, dict) or (isinstance(value, Mapping) and not isinstance(value, Space)):
        return {key: map_nested(fn, part) for key, part in value.items()}
    return type(value)(map_nested(fn, part) for part in value) if type(value) in (list, tuple) else fn(value)


def without_tensors(value: Raw) -> Raw:
    return map_nested(lambda part: to_array(part) if isinstance(part, Tensor) else part, value)


def stack(trees: Sequence[Tree]) -> Any:
    return tree_map(lambda *arrays: np.array(arrays), *trees)


def from_batch(value: object) -> Any:
    if isinstance(value, Batch | dict):
        items = value if isinstance(value, dict) else vars(value)
        return {key: from_batch(item) for key, item in items.items()}
    return np.asarray(value)


def is_data(value: object, exact: bool = True) -> bool:
    """Whether it is plain data that a file or a pipe can carry. Unless `exact`, a subclass may lose its type."""

    def among(*kinds: type) -> bool:
        return type(value) in kinds if exact else isinstance(value, kinds)

    if among(dict, list, tuple, set):
        with contextlib.suppress(RecursionError):
            return all(
                is_data(item, exact) for item in (value.items() if isinstance(value, dict) else cast(Iterable, value))
            )
        return False
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or among(bool, int, float, str) or (not exact and isinstance(value, Tensor))
