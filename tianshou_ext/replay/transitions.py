"""n-step transitions from a buffer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tianshou_ext.envs.goals import DESIRED
from tianshou_ext.replay.returns import intermediate_discounts, n_step_return, returns_by_cut
from tianshou_ext.replay.rows import Read, Rows, leading_true
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.tree import Fields, Tree, leaves

_RECENT_ROWS = 512


class Relabelled(NamedTuple):
    """HER's new goals for the samples at `chosen`, and the [chosen, N] rewards and terminations under them."""

    chosen: np.ndarray
    goal: Tree
    reward: np.ndarray
    terminated: np.ndarray


def windows(
    rows: Rows, index: np.ndarray, n_step: int, cut_after: Callable[[np.ndarray], np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The [B, N] rows from each index on, [B] how many of them are in its episode, and [B] the last of those."""
    if n_step == 1:
        return index[:, None], np.ones(len(index), int), index
    window = rows.walk(index, np.arange(n_step))
    same_episode = rows.same_episode(window[:, :-1], window[:, 1:])
    if cut_after is not None:
        same_episode &= ~cut_after(window[:, :-1])
    steps = 1 + leading_true(same_episode)
    return window, steps, window[np.arange(len(index)), steps - 1]


def transitions(
    rows: Rows,
    index: np.ndarray,
    *,
    n_step: int,
    gamma: float,
    read: Read,
    mask_size: int,
    soft: bool = False,
    cuts: bool = False,
    relabel: Callable[[np.ndarray], Relabelled | None] = lambda window: None,
) -> Fields:
    """[B]: `obs`, `act`, `reward` = sum_{k<n} gamma^k r_k, `discount` = gamma^n (1 - terminated), `obs_next` = s_n.

    n is `n_step` (N), or less where the episode ends. Also `valid`, and perhaps `mask_next`. `soft` adds the
    intermediate states: `discount_intermediate` [B, N - 1], and without `cuts` `obs_intermediate` [B (N - 1)].
    With `cuts`, the update chooses n: `reward`, `discount`, `obs_next` and `mask_next` are [B, N], and `act_next`
    [B, N - 1] holds the actions taken in the intermediate states. `relabel` may give some samples other goals (HER).
    """
    window, steps, last = windows(rows, index, n_step)
    rewards = read(rows, window)
    terminated = rows.columns["terminated"][last]
    cuts = cuts and n_step > 1
    if new := relabel(window):
        # The later actions served another goal. So unless the step can cut the sum, only the first reward counts.
        taken = np.minimum(steps[new.chosen], 1 + leading_true(~new.terminated)) if cuts else np.ones_like(new.chosen)
        steps[new.chosen] = taken
        rewards[new.chosen] = new.reward
        terminated[new.chosen] = new.terminated[np.arange(len(taken)), taken - 1]
        last = window[np.arange(len(index)), steps - 1]
    reward, discount = (returns_by_cut if cuts else n_step_return)(rewards, steps, terminated, gamma)
    valid = np.ones(len(index), bool)
    if not rows.has_obs_next:  # At a time limit or the write position the next observation is lost.
        valid = terminated | rows.same_episode(last, rows.walk(last, np.array([1]))[:, 0])
    obs_next, mask_next = rows.inputs("obs_next", _up_to(window, steps, last) if cuts else last, mask_size)
    batch = {
        "obs": rows.inputs("obs", index, mask_size)[0],
        "act": rows.columns["act"][index],
        "reward": reward,
        "discount": discount,
        "obs_next": obs_next,
        "valid": valid,
    }
    if mask_next is not None:
        batch["mask_next"] = mask_next
    if cuts:
        batch["act_next"] = rows.columns["act"][window[:, 1:]]
    if soft and n_step > 1:
        batch["discount_intermediate"] = intermediate_discounts(steps, n_step, gamma)
        if not cuts:
            batch["obs_intermediate"] = rows.inputs("obs", window[:, 1:].reshape(-1), mask_size)[0]
    if new:
        for name in batch.keys() & {"obs", "obs_next", "obs_intermediate"}:
            for desired, goal in zip(leaves(batch[name][DESIRED]), leaves(new.goal), strict=True):
                desired.reshape(len(index), -1, *goal.shape[1:])[new.chosen] = goal[:, None]
    return batch


def _up_to(window: np.ndarray, steps: np.ndarray, last: np.ndarray) -> np.ndarray:
    """[B, N]: the window, with `last` in place of the rows beyond `steps`."""
    return np.where(np.arange(window.shape[1]) < steps[:, None], window, last[:, None])


def joint_transitions(
    rows: Rows, index: np.ndarray, n_step: int, gamma: float, read: Read, cuts: bool = False
) -> Fields:
    """`transitions` of a `ParallelEnvAdapter`, per agent: `reward`, `discount` and `valid` are [A, B].

    With `cuts`, `reward` and `discount` are [A, B, N], `obs_next` is [B, N], and `act_next` is [B, N - 1].
    """
    rows.require_obs_next("MADDPG")
    before = rows.columns["obs"]["status"]
    after = rows.columns["obs_next"]["status"]

    def someone_left(step: np.ndarray) -> np.ndarray:
        return ((before[step] == ACTING) & (after[step] != ACTING)).any(-1)

    # Stopping everyone's window where one agent leaves gives all of them one observation to bootstrap from.
    window, steps, last = windows(rows, index, n_step, someone_left)
    per_agent = read(rows, window).transpose(2, 0, 1)
    cuts = cuts and n_step > 1
    reward, discount = (returns_by_cut if cuts else n_step_return)(per_agent, steps, after[last].T == ABSENT, gamma)
    return ({"act_next": rows.columns["act"][window[:, 1:]]} if cuts else {}) | {
        "obs": rows.observations("obs", index),
        "act": rows.columns["act"][index],
        "reward": reward,
        "discount": discount,
        "obs_next": rows.observations("obs_next", _up_to(window, steps, last) if cuts else last),
        "valid": before[index].T == ACTING,
    }


def latest_agent_returns(rows: Rows) -> np.ndarray | None:
    """Each agent's return in the episode that each env finished last, averaged over the envs."""
    recent = rows.walk(rows.newest[rows.lengths > 0], -np.arange(_RECENT_ROWS))
    done = rows.columns["done"][recent]
    ends = recent[np.arange(len(recent)), done.argmax(1)][done.any(1)]
    return rows.optional("info", "agent_returns")[ends].mean(0) if len(ends) else None
