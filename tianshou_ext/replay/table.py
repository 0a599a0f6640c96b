"""A buffer's rows as tensors. Reading them takes fixed shapes and no branch on a value, so a step can do it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tianshou_ext.replay.priorities import PriorityTree
from tianshou_ext.spaces.masks import flat_mask, split_mask
from tianshou_ext.tree import Fields, Tree, leaves, tree_map

# Values of `policy.start` in a row. Rows that bypassed the policy hold 0.
STARTS = 1
CONTINUES = -1
COSTS = "costs"
"""The key in a row's `info` of its step's costs, one for each limit."""
DEMONSTRATION_SHARE = 0.25
"""The least share of a batch that comes from demonstrations, however large the buffer grows."""
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""Torch cannot index the wide unsigned types."""


def gather(column: Tree, index: Tensor) -> Any:
    """column[index] for every leaf, in torch's fastest form."""
    if isinstance(column, dict):
        return {key: gather(part, index) for key, part in column.items()}
    assert isinstance(column, Tensor)
    if (signed := _SIGNED.get(column.dtype)) is not None:
        return gather(column.view(signed), index).view(column.dtype)
    if index.ndim == 1:
        return column.index_select(0, index)
    return column.index_select(0, index.flatten()).view(*index.shape, *column.shape[1:])


def leading_true(flags: Tensor) -> Tensor:
    """How many entries at the start of the last axis are true."""
    return flags.long().cumprod(-1).sum(-1)


@dataclass(eq=False)
class Table:
    """Indices are the buffer's own, in tensors of any shape."""

    columns: Fields
    offsets: Tensor
    lengths: Tensor
    newest: Tensor
    """By sub-buffer: its first index, how many rows it holds, and the index of the last that was written."""
    stack_num: int = 1
    frames: Tensor | None = None
    """If set, `obs` and `obs_next` hold places in it."""
    marks_starts: bool = False
    """Whether every row's `policy.start` is known to be set."""
    demonstration_rows: int = 0
    priorities: PriorityTree | None = None

    @property
    def size(self) -> int:
        return self.columns["done"].shape[0]

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def observation_bytes(self) -> int:
        """Of one observation, as `observations` gives it."""
        if self.frames is not None:
            return self.columns["obs"].shape[1] * self.frames[0].nbytes
        return self.stack_num * sum(x.nbytes for x in leaves(self.columns["obs"])) // self.size

    def read(self, index: Tensor, *keys: str) -> Any:
        """The column that the keys lead to, at `index`. None if there is none."""
        column: Any = self.columns
        for key in keys:
            if (column := column.get(key)) is None:
                return None
        return gather(column, index)

    def observations(self, key: str, index: Tensor) -> Tree:
        """`obs` or `obs_next`, stacked if the buffer stacks frames."""
        if key not in self.columns:
            key = "obs"
            index = self.walk(index, 1, 2)[..., 0]
        if self.stack_num > 1:  # Before an episode's start, its first row is repeated.
            window = self.walk(index, 1 - self.stack_num, 1)
            reach = leading_true(self.same_episode(window).flip(-1)).unsqueeze(-1)
            places = torch.arange(self.stack_num, device=index.device)
            index = window.gather(-1, places.maximum(self.stack_num - 1 - reach))
        obs = self.read(index, key)
        return obs if self.frames is None else gather(self.frames, obs)

    def inputs(self, key: str, index: Tensor, mask_size: int) -> tuple[Tree, Tensor | None]:
        """What the networks see of `obs` or `obs_next`, and the action mask that goes with it."""
        obs, mask = split_mask(self.observations(key, index), mask_size, index.ndim)
        if mask is not None or not mask_size:
            return obs, None if mask is None else flat_mask(mask)
        # The stored info belongs to obs_next. The mask of obs is what the policy recorded.
        paths = {"obs": ("policy", "mask"), "obs_next": ("info", "action_mask")}
        if not any(name in self.columns.get(group, ()) for group, name in paths.values()):
            return obs, None
        if (mask := self.read(index, *paths[key])) is None:
            return obs, index.new_ones(*index.shape, mask_size, dtype=torch.bool)
        return obs, flat_mask(mask.reshape(*index.shape, -1))

    def _of_sub_buffer(self, index: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        """For each index, its sub-buffer's entry in each of `values`."""
        if self.offsets.shape[0] == 1:
            return values
        sub_buffer = torch.bucketize(index.contiguous(), self.offsets, right=True) - 1
        return tuple(gather(own, sub_buffer) for own in values)

    def walk(self, index: Tensor, start: int, stop: int) -> Tensor:
        """The rows from `start` to before `stop` steps after each index in its circular sub-buffer, on a last axis."""
        index = index.unsqueeze(-1)
        offset, length = self._of_sub_buffer(index, self.offsets, self.lengths)
        return offset + (index - offset + torch.arange(start, stop, device=index.device)) % length

    def same_episode(self, window: Tensor) -> Tensor:
        """[..., N] -> [..., N - 1]: whether each next row goes on with the episode of the one before it.

        That one must be the row before it in its sub-buffer, or else the newest of its own.
        """
        index = window[..., :-1].contiguous()
        following = window[..., 1:].contiguous()
        (newest,) = self._of_sub_buffer(index, self.newest)
        same = ~self.read(index, "done") & (index != newest)
        start = self.read(following, "policy", "start")
        if self.marks_starts or "obs_next" not in self.columns:
            return same if start is None else same & (start != STARTS)
        # An episode may have been cut with no done flag, and a row that bypassed the policy does not say so.
        equal = tree_map(torch.eq, self.read(index, "obs_next"), self.read(following, "obs"))
        goes_on = torch.stack([x.unsqueeze(-1).flatten(index.ndim).all(-1) for x in leaves(equal)]).all(0)
        return same & (goes_on if start is None else (start == CONTINUES) | (goes_on & (start != STARTS)))

    def sample(self, draws: Tensor) -> Tensor:
        """[..., B]: a row for each uniform draw from [0, 1), in proportion to its priority if it has one."""
        tree = self.priorities
        total = self.lengths.sum() if tree is None else tree.total
        if self.demonstration_rows:
            last = slice(self.size - self.demonstration_rows, self.size)
            shown = self.lengths[-1].double() if tree is None else tree.leaves[last].sum()
            draws = _favouring_the_last(draws, shown / total)
        return (
            self.filled((draws * total).long())
            if tree is None
            else tree.find(draws.flatten() * total).view(draws.shape)
        )

    def filled(self, position: Tensor) -> Tensor:
        """The indices of the rows at these places among those that are filled."""
        if self.lengths.shape[0] == 1:
            return position
        ends = self.lengths.cumsum(0)
        return position + gather(self.offsets + self.lengths - ends, torch.bucketize(position, ends, right=True))

    def importance(self, index: Tensor, beta: Tensor, normalized: bool) -> Tensor:
        """[B]: (p / p_min)^-beta, with the least priority of the batch if `normalized`, and else of the buffer."""
        assert self.priorities is not None
        everywhere = self.priorities.leaves
        priority = gather(everywhere, index)
        least = priority.amin() if normalized else everywhere.where(everywhere > 0, torch.inf).amin()
        return (priority / least) ** -beta


def _favouring_the_last(draws: Tensor, part: Tensor) -> Tensor:
    """Uniform draws, moved so that at least `DEMONSTRATION_SHARE` of each batch lie in the last `part` of [0, 1)."""
    draws = (draws + torch.arange(draws.shape[-1], device=draws.device)) / draws.shape[-1]
    share = part.clamp(min=DEMONSTRATION_SHARE).where(part > 0, 0.0)
    rest = 1 - draws
    moved = torch.where((rest <= share) & (part > 0), 1 - rest * part / share, draws * (1 - part) / (1 - share))
    return moved.clamp(max=1 - 1e-12)
