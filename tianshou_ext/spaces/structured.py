"""Tuple and Dict actions, as the one flat action that a policy gives."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Array, Info, Raw

MAX_COMBINATIONS = 4096


class MixedSpace(spaces.Box):
    """Continuous values, then the index of each choice. Those columns are unbounded, so that nothing scales them."""

    def __init__(self, low: np.ndarray, high: np.ndarray, counts: list[int]) -> None:
        free = np.full(len(counts), np.inf)
        super().__init__(np.r_[low, -free], np.r_[high, free], dtype=np.float64)
        self.box_size = len(low)
        self.counts = counts


def is_structured(space: Space) -> bool:
    return isinstance(space, spaces.Tuple | spaces.Dict)


def option_counts(space: Space) -> list[int]:
    """How many options each choice in this action has. A switch has two."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.reshape(-1).tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return space.counts if isinstance(space, MixedSpace) else []


def combinations(counts: list[int]) -> int:
    if (total := math.prod(counts)) > MAX_COMBINATIONS:
        raise UsageError(
            f"This algorithm values every combination of the action's parts. There are {total:,}, and the limit "
            f"is {MAX_COMBINATIONS:,}. Use ppo or recurrent-ppo."
        )
    return total


def parts_of(space: Space) -> dict[Raw, Space]:
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(cast(spaces.Tuple, space)))


def _leaves(space: Any, path: str) -> list[tuple[str, Any]]:
    if is_structured(space):
        return [leaf for key, part in parts_of(space).items() for leaf in _leaves(part, f"{path}.{key}")]
    if not (isinstance(space, spaces.Box) or option_counts(space)):
        raise UsageError(f"{path} is {space}, not Box, Discrete, MultiDiscrete or MultiBinary. Wrap the env.")
    return [(path, space)]


class ActionFormat:
    """Flattens a Tuple or Dict action. `space` is a Box, MultiDiscrete, `MixedSpace` or (`one_choice`) Discrete."""

    space: Any

    def __init__(self, structured: Space, one_choice: bool = False) -> None:
        self.structured = structured
        self.parts = _leaves(structured, "action")
        if not self.parts:
            raise UsageError(f"The action space {structured} is empty, so there is nothing to choose.")
        boxes = [part for _, part in self.parts if isinstance(part, spaces.Box)]
        self.counts = counts = [count for _, part in self.parts for count in option_counts(part)]
        self.box_size = sum(box.low.size for box in boxes)
        self.merged = one_choice and not boxes
        if boxes:
            low, high = (np.concatenate([getattr(box, end).ravel() for box in boxes]) for end in ("low", "high"))
            low = low.astype(np.float64)
            high = high.astype(np.float64)
            self.space = MixedSpace(low, high, counts) if counts else spaces.Box(low, high, dtype=np.float64)
        else:
            self.space = spaces.Discrete(combinations(counts)) if one_choice else spaces.MultiDiscrete(counts)

    def split(self, flat: Array, constant: Callable[[np.ndarray], Array]) -> list[Array]:
        """Each part of a batch of flat actions, which is an array or a tensor. They are yet to be cast."""
        if self.merged:
            strides = math.prod(self.counts) // np.cumprod(self.counts)
            flat = flat.reshape(-1, 1) // constant(strides) % constant(np.array(self.counts))
        values = []
        starts = {True: 0, False: self.box_size}
        for _, part in self.parts:
            is_box = isinstance(part, spaces.Box)
            size = math.prod(part.shape)
            value = flat[:, starts[is_box] : starts[is_box] + size].reshape(-1, *part.shape)
            starts[is_box] += size
            value = value + constant(np.asarray(getattr(part, "start", 0)))
            values.append(value.round() if is_box and part.dtype.kind != "f" else value)
        return values

    def restore(self, flat: Raw) -> Raw:
        """One action in the env's own structure."""

        def one(space: Space, values: np.ndarray) -> Raw:
            return int(values[0]) if isinstance(space, spaces.Discrete) else np.asarray(values[0], space.dtype)

        return self._structured(np.asarray(flat)[None], one)

    def restore_batch(self, flat: np.ndarray) -> Raw:
        """A batch of actions as a vector env takes them: the env's structure, with an array for each part."""
        return self._structured(flat, lambda space, values: values.astype(space.dtype))

    def _structured(self, flat: np.ndarray, leaf: Callable[[Space, np.ndarray], Raw]) -> Raw:
        values = iter(self.split(flat, np.asarray))

        def build(space: Space) -> Raw:
            if not is_structured(space):
                return leaf(space, next(values))
            parts = {key: build(part) for key, part in parts_of(space).items()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())

        return build(self.structured)

    def flatten(self, action: Raw) -> np.ndarray:
        """The inverse of `restore`."""
        values = list(zip(self._gather(self.structured, action), (part for _, part in self.parts), strict=True))
        boxes = [np.ravel(value) for value, part in values if isinstance(part, spaces.Box)]
        choices = [np.ravel(value - getattr(part, "start", 0)) for value, part in values if option_counts(part)]
        flat = np.concatenate(boxes + choices)
        return np.asarray(np.ravel_multi_index(tuple(flat), self.counts)) if self.merged else flat

    def _gather(self, space: Space, value: Raw) -> list[Raw]:
        if not is_structured(space):
            return [value]
        return [leaf for key, part in parts_of(space).items() for leaf in self._gather(part, value[key])]

    def flat_info(self, info: Info) -> Info:
        """`info`, with a mask that has the action's structure laid out flat. A part's mask may be None."""
        key = next((key for key in ("action_mask", "action_masks") if info.get(key) is not None), None)
        if key is None:
            return info
        if self.merged and len(self.counts) > 1:
            raise UsageError("dqn cannot honour a mask on an action of several parts. Use ppo.")
        structure = isinstance(info[key], Mapping) or (
            isinstance(info[key], tuple | list)
            and len(info[key]) == len(parts_of(self.structured))
            and not all(map(np.isscalar, info[key]))
        )
        if not structure:
            return info
        try:
            masks = zip(self._gather(self.structured, info[key]), self.parts, strict=True)
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(
                f"info[{key!r}] must have an entry, or None, for each part of {self.structured}."
            ) from error
        parts = [
            np.ones(sum(counts)) if mask is None else np.hstack(list(mask), dtype=float)
            for mask, (_, part) in masks
            if (counts := option_counts(part))
        ]
        return info | {key: np.concatenate(parts)} if parts else info
