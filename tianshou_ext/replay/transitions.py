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
    """For the drawn steps at `chosen`: their new goals, and what each row of their windows then gives."""

    chosen: np.ndarray
    goal: Tree
    reward: np.ndarray
    terminated: np.ndarray


def windows(
    rows: Rows, index: np.ndarray, n_step: int, cut_after: Callable[[np.ndarray], np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `n_step` rows from each index on, how many are in its episode, and the last of those."""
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
    """`obs`, `act`, the n-step `reward` and `discount`, `obs_next`, `valid` and perhaps `mask_next`.

    With `soft`, also `discount_intermediate` and the flat `obs_intermediate`: the states on the way. With
    `cuts`, the step may cut each sum short: `reward`, `discount`, `obs_next` and `mask_next` then have an
    axis for how many steps are taken, and `act_next` holds the actions that were taken in all those states but
    the last. `relabel` may give some of the steps other goals.
    """
    window, steps, last = windows(rows, index, n_step)
    rewards = read(rows, window)
    terminated = rows.columns["terminated"][last]
    cuts = cuts and n_step > 1
    if new := relabel(window):
        # The later actions served another goal. So unless the step can cut the sum, only the first reward counts.
        own = np.minimum(steps[new.chosen], 1 + leading_true(~new.terminated)) if cuts else np.ones_like(new.chosen)
        steps[new.chosen] = own
        rewards[new.chosen] = new.reward
        terminated[new.chosen] = new.terminated[np.arange(len(own)), own - 1]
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
    return np.where(np.arange(window.shape[1]) < steps[:, None], window, last[:, None])


def joint_transitions(
    rows: Rows, index: np.ndarray, n_step: int, gamma: float, read: Read, cuts: bool = False
) -> Fields:
    """`transitions` of a `ParallelEnvAdapter`, with `reward`, `discount` and `valid` as [agent, batch]."""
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
