"""One copy's Gymnasium spaces, from a simulator's own space classes, or from its arrays where it states none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.envs.batched.arrays import copied_to_host
from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Raw


def converted(space: Any) -> Space | None:
    """From any class with the attributes of a Gymnasium space, such as the old Gym's or mjlab's."""
    if space is None or isinstance(space, Space):
        return space
    parts: Any = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return spaces.Dict([(key, converted(part)) for key, part in parts.items()])  # type: ignore[misc]
    if parts is not None:
        return spaces.Tuple(map(converted, parts))  # type: ignore[arg-type]
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(copied_to_host(space.nvec))
    if hasattr(space, "n"):
        return spaces.MultiBinary(space.n) if type(space).__name__ == "MultiBinary" else spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise UsageError(f"The simulator's space {space!r} is not understood. Give it as one of Gymnasium's.")
    dtype = np.dtype(str(getattr(space, "dtype", "float32")).removeprefix("torch."))
    low, high = (np.broadcast_to(copied_to_host(end), space.shape).astype(dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=dtype.type)


def of_one_copy(space: Space, count: int) -> Space:
    """Without the first axis, if that is the copies'. A flat Box is taken to be one copy's already."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, of_one_copy(part, count)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[0] == count:
        return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    if isinstance(space, spaces.MultiDiscrete) and space.shape[0] == count and (space.nvec == space.nvec[0]).all():
        return space[0]
    return space


def observation_space_of(batch: Raw, count: int, *stated: Space | None, name: str = "obs") -> Space:
    """What the arrays show, with the bounds of the first `stated` space that fits them.

    Isaac Lab states only some of its groups, and rsl_rl's interface none.
    """
    if isinstance(batch, dict | tuple):
        parts: dict[Any, Space] = {
            key: observation_space_of(batch[key], count, *(_part(own, key) for own in stated), name=f"{name}[{key!r}]")
            for key in (batch if isinstance(batch, dict) else range(len(batch)))
        }
        return spaces.Dict(list(parts.items())) if isinstance(batch, dict) else spaces.Tuple(parts.values())
    if not isinstance(batch, np.ndarray) or batch.shape[:1] != (count,):
        found = f"the shape {batch.shape}" if isinstance(batch, np.ndarray) else f"the type {type(batch).__name__}"
        raise UsageError(f"The simulator's {name} must have a row for each of its {count} copies, but has {found}.")
    shape = batch.shape[1:]
    for space in (own for given in stated if given is not None for own in (given, of_one_copy(given, count))):
        if space.shape == shape:
            return space
    if batch.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, np.float64 if batch.dtype == np.float64 else np.float32)
    if batch.dtype.kind == "b":
        return spaces.Box(0, 1, shape, np.int8)
    return spaces.Box(np.iinfo(batch.dtype).min, np.iinfo(batch.dtype).max, shape, batch.dtype.type)


def _part(space: Space | None, key: Any) -> Space | None:
    if isinstance(space, spaces.Tuple):
        return space[key] if isinstance(key, int) and key < len(space) else None
    return space.spaces.get(key) if isinstance(space, spaces.Dict) else None
