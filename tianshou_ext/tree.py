"""Trees: an array, or a dict of trees. Observations and training batches are trees."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from tianshou.data import Batch

Tree = Any
Raw = Any
"""An observation, action or reward in whatever form the user's env has it."""
Info = dict[str, Raw]
State = dict[str, Any]
"""What is saved: plain data, arrays and tensors, by name."""


def tree_map(fn: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to the leaves of `tree`, and to the matching leaves of `others`."""
    if not isinstance(tree, dict):
        return fn(tree, *others)
    if not others:
        return {key: tree_map(fn, value) for key, value in tree.items()}
    return {key: tree_map(fn, value, *(other[key] for other in others)) for key, value in tree.items()}


def leaves(tree: Tree) -> list[Tree]:
    if not isinstance(tree, dict):
        return [tree]
    return [leaf for value in tree.values() for leaf in leaves(value)]


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, Tree]]:
    """Each leaf with its dotted path, which starts with `name`."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from named_leaves(value, f"{name}.{key}")
    else:
        yield name, tree


def rebuild(tree: Tree, values: Iterable[Tree]) -> Tree:
    """A tree shaped like `tree` that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)


def take(tree: Tree | Batch, index: object) -> Tree:
    """Index every leaf. Reads a `Batch` too, without building another."""
    if isinstance(tree, np.ndarray):
        return tree[index]  # type: ignore[call-overload]
    items = tree if isinstance(tree, dict) else vars(tree)
    return {key: take(value, index) for key, value in items.items()}


def stack(trees: list[Tree]) -> Tree:
    return tree_map(lambda *arrays: np.array(arrays), *trees)


def from_batch(value: object) -> Tree:
    if isinstance(value, Batch | dict):
        items = value if isinstance(value, dict) else vars(value)
        return {key: from_batch(item) for key, item in items.items()}
    return np.asarray(value)
