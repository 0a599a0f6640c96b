"""[batch, time] sequences from an ordinary buffer. All padding is on the right."""

from dataclasses import dataclass

import numpy as np

from tianshou_ext.replay.returns import intermediate_discounts, n_step_return, returns_by_cut
from tianshou_ext.replay.rows import Read, Rows, leading_true
from tianshou_ext.tree import Tree, tree_map


@dataclass(frozen=True)
class Sequences:
    """Consecutive rows of one episode each. Padding repeats a sequence's last row."""

    index: np.ndarray
    lengths: np.ndarray

    @classmethod
    def cut(cls, source: np.ndarray, start: np.ndarray, lengths: np.ndarray, width: int) -> "Sequences":
        """[B, width] rows from position `start` in each row of `source`, or in `source` itself if it is flat."""
        position = start[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)
        return cls(source[position] if source.ndim == 1 else np.take_along_axis(source, position, 1), lengths)

    @property
    def valid(self) -> np.ndarray:
        return np.arange(self.index.shape[1]) < self.lengths[:, None]

    def inputs(self, rows: Rows, mask_size: int) -> tuple[Tree, np.ndarray | None]:
        """Observations and masks as [B, time + 1]: step t + 1 is row t's `obs_next`."""
        first, first_mask = rows.inputs("obs", self.index[:, :1], mask_size)
        rest, masks = rows.inputs("obs_next", self.index, mask_size)
        obs = tree_map(lambda *parts: np.concatenate(parts, 1), first, rest)
        return obs, None if masks is None or first_mask is None else np.concatenate([first_mask, masks], 1)


@dataclass(frozen=True)
class Replay:
    """Sequences to train on, with what comes before and after them."""

    sequences: Sequences
    """The rows that train, then the rows that their n-step returns reach."""
    valid: np.ndarray
    """[batch, time]: which of the first rows train."""
    burn_in: np.ndarray
    """[batch, burn_in] rows that come right before a sequence."""
    burns: np.ndarray
    """Whether a sequence has those rows. Otherwise it starts with its episode."""

    def returns(self, rows: Rows, gamma: float, read: Read, cuts: bool = False) -> dict[str, np.ndarray]:
        """[B, T]: `reward` = sum_{k<n} gamma^k r_{t+k}, `discount` = gamma^n (1 - terminated), `bootstrap` = t + n.

        With N > 1, also `discount_intermediate` [B, T, N - 1]. With `cuts` too, `reward` and `discount` are [B, T, N].
        """
        index = self.sequences.index
        time = np.arange(self.valid.shape[1])
        n_step = index.shape[1] - len(time) + 1
        steps = np.clip(self.sequences.lengths[:, None] - time, 1, n_step)
        rewards = read(rows, index)[:, time[:, None] + np.arange(n_step)]
        terminated = rows.columns["terminated"][np.take_along_axis(index, time + steps - 1, 1)]
        reward, discount = (returns_by_cut if cuts and n_step > 1 else n_step_return)(rewards, steps, terminated, gamma)
        intermediate = {"discount_intermediate": intermediate_discounts(steps, n_step, gamma)} if n_step > 1 else {}
        return {"reward": reward, "discount": discount, "bootstrap": time + steps} | intermediate


def sequences_around(rows: Rows, anchors: np.ndarray, length: int, burn_in: int, n_step: int) -> Replay:
    """The sequence that belongs to each sampled row, and so to that row's priority.

    A sequence is centred on its anchor and slid to lie inside the episode, so even an episode's first
    and last steps train at least half as often as one in its middle. Burn-in is all or nothing: a
    sequence too close to the episode's start for it begins at the first row instead, and then trains
    on up to `max(length, burn_in)` rows, so that no row is out of every sequence's reach.
    """
    span = max(length, burn_in)
    back = span + burn_in
    ahead = span + n_step - 1
    window = rows.walk(anchors, np.arange(-back, ahead + 1))
    same_episode = rows.same_episode(window[:, :-1], window[:, 1:])
    first = back - leading_true(same_episode[:, :back][:, ::-1])
    stop = back + 1 + leading_true(same_episode[:, back:])

    start = np.maximum(np.minimum(back - length // 2, stop - length), first)
    from_first = (start < first + burn_in) & (back < first + span)
    start = np.where(from_first, first, np.maximum(start, first + burn_in))
    trained = np.minimum(np.where(from_first, span, length), stop - start)
    reached = np.minimum(trained + n_step - 1, stop - start)

    burns = ~from_first & (burn_in > 0)
    before = start[:, None] + burns[:, None] * np.arange(-burn_in, 0)
    return Replay(
        sequences=Sequences.cut(window, start, reached, span + n_step - 1),
        valid=np.arange(span) < trained[:, None],
        burn_in=np.take_along_axis(window, before, 1),
        burns=burns,
    )


def split_into_sequences(same_episode: np.ndarray, length: int) -> Sequences:
    """Cut rows in time order into sequences that hold each once. `index` holds their positions."""
    position = np.arange(len(same_episode))
    episode_start = np.maximum.accumulate(np.where(np.r_[True, ~same_episode[:-1]], position, 0))
    start = position[(position - episode_start) % length == 0]
    return Sequences.cut(position, start, np.diff(start, append=len(same_episode)), length)
