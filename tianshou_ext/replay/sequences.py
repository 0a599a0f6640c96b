"""[batch, time] sequences from an ordinary buffer. All padding is on the right."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tianshou_ext.replay.returns import intermediate_discounts, n_step_return
from tianshou_ext.replay.table import Table, leading_true
from tianshou_ext.replay.transitions import Rewards
from tianshou_ext.tree import Tree, tree_map


@dataclass(frozen=True)
class Sequences:
    """Consecutive rows of one episode each. Padding repeats a sequence's last row."""

    index: Tensor
    lengths: Tensor

    @classmethod
    def cut(cls, start: Tensor, lengths: Tensor, width: int) -> "Sequences":
        """[B, width] positions from each `start` on."""
        steps = torch.arange(width, device=start.device).minimum(lengths.unsqueeze(1) - 1)
        return cls(start.unsqueeze(1) + steps, lengths)

    @property
    def valid(self) -> Tensor:
        return torch.arange(self.index.shape[1], device=self.index.device) < self.lengths.unsqueeze(1)


def sequence_inputs(table: Table, index: Tensor, mask_size: int) -> tuple[Tree, Tensor | None]:
    """[B, time] -> [B, time + 1] observations and masks: step t + 1 is row t's `obs_next`."""
    first, first_mask = table.inputs("obs", index[:, :1], mask_size)
    rest, masks = table.inputs("obs_next", index, mask_size)
    obs = tree_map(lambda *parts: torch.cat(parts, 1), first, rest)
    return obs, None if masks is None or first_mask is None else torch.cat([first_mask, masks], 1)


@dataclass(frozen=True)
class Replay:
    """Sequences to train on, with what comes before and after them."""

    sequences: Sequences
    """The rows that train, then the rows that their n-step returns reach."""
    valid: Tensor
    """[batch, time]: which of the first rows train."""
    burn_in: Tensor
    """[batch, burn_in] rows that come right before a sequence."""
    burns: Tensor
    """Whether a sequence has those rows. Otherwise it starts with its episode."""

    def returns(self, table: Table, gamma: float, rewards: Rewards, cuts: bool = False) -> dict[str, Tensor]:
        """[B, T]: `reward` = sum_{k<n} gamma^k r_{t+k}, `discount` = gamma^n (1 - terminated), `bootstrap` = t + n.

        With N > 1, also `discount_intermediate` [B, T, N - 1]. With `cuts` too, `reward` and `discount` are [B, T, N].
        """
        index = self.sequences.index
        time = torch.arange(self.valid.shape[1], device=index.device)
        n_step = index.shape[1] - len(time) + 1
        steps = (self.sequences.lengths.unsqueeze(1) - time).clamp(1, n_step)
        bootstrap = time + steps
        terminated = table.read(index.gather(1, bootstrap - 1), "terminated")
        reward, discount = n_step_return(rewards(index).unfold(1, n_step, 1), steps, terminated, gamma, cuts)
        intermediate = {"discount_intermediate": intermediate_discounts(steps, n_step, gamma)} if n_step > 1 else {}
        return {"reward": reward, "discount": discount, "bootstrap": bootstrap} | intermediate


def sequences_around(table: Table, anchors: Tensor, length: int, burn_in: int, n_step: int) -> Replay:
    """The sequence that belongs to each sampled row, and so to that row's priority.

    A sequence is centred on its anchor and slid to lie inside the episode, so even an episode's first
    and last steps train at least half as often as one in its middle. Burn-in is all or nothing: a
    sequence too close to the episode's start for it begins at the first row instead, and then trains
    on up to `max(length, burn_in)` rows, so that no row is out of every sequence's reach.
    """
    span = max(length, burn_in)
    back = span + burn_in
    window = table.walk(anchors, -back, span + n_step)
    same_episode = table.same_episode(window)
    first = back - leading_true(same_episode[:, :back].flip(1))
    stop = back + 1 + leading_true(same_episode[:, back:])

    start = (stop - length).clamp(max=back - length // 2).maximum(first)
    from_first = (start < first + burn_in) & (first > back - span)
    start = first.where(from_first, start.maximum(first + burn_in))
    trained = (stop - start).minimum(length + (span - length) * from_first)
    reached = (stop - start).minimum(trained + (n_step - 1))

    burns = ~from_first if burn_in else torch.zeros_like(from_first)
    before = start.unsqueeze(1) + burns.unsqueeze(1) * torch.arange(-burn_in, 0, device=anchors.device)
    return Replay(
        sequences=Sequences(window.gather(1, Sequences.cut(start, reached, span + n_step - 1).index), reached),
        valid=torch.arange(span, device=anchors.device) < trained.unsqueeze(1),
        burn_in=window.gather(1, before),
        burns=burns,
    )


def split_into_sequences(same_episode: Tensor, length: int) -> Sequences:
    """Cut rows in time order into sequences that hold each once. `index` holds their positions.

    How many there are depends on the episodes, so this runs on the host.
    """
    position = torch.arange(len(same_episode))
    episode_start = (position * ~same_episode.roll(1)).cummax(0).values
    start = position[(position - episode_start) % length == 0]
    return Sequences.cut(start, start.diff(append=torch.tensor([len(position)])), length)
