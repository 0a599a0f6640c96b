"""n-step transitions from a buffer's table. Every field has the sample on its first axis."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tianshou_ext.engine.device import prepare
from tianshou_ext.envs.goals import DESIRED
from tianshou_ext.replay.returns import intermediate_discounts, n_step_return
from tianshou_ext.replay.table import Table, leading_true
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.tree import Fields, Tree, leaves, tree_map

Rewards = Callable[[Tensor], Tensor]
"""Gives the rewards to learn from, of the rows at an index, in float64."""


class Relabelled(NamedTuple):
    """HER's new goals for the samples at `chosen`, and the [chosen, N] rewards and terminations under them."""

    chosen: Tensor
    goal: Tree
    reward: Tensor
    terminated: Tensor


def windows(
    table: Table, index: Tensor, n_step: int, cut_after: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The [B, N] rows from each index on, [B] how many of them are in its episode, and [B] the last of those."""
    if n_step == 1:
        return index.unsqueeze(1), torch.ones_like(index), index
    window = table.walk(index, 0, n_step)
    same_episode = table.same_episode(window)
    if cut_after is not None:
        same_episode = same_episode & ~cut_after(window[:, :-1])
    further = leading_true(same_episode)
    return window, further + 1, _at(window, further)


def _at(window: Tensor, place: Tensor) -> Tensor:
    return window.gather(1, place.unsqueeze(1)).squeeze(1)


def _up_to(window: Tensor, steps: Tensor, last: Tensor) -> Tensor:
    """[B, N]: the window, with `last` in place of the rows beyond `steps`."""
    return window.where(torch.arange(window.shape[1], device=window.device) < steps.unsqueeze(1), last.unsqueeze(1))


def transitions(
    table: Table,
    index: Tensor,
    *,
    n_step: int,
    gamma: float,
    rewards: Rewards,
    mask_size: int,
    soft: bool = False,
    cuts: bool = False,
    relabel: Callable[[Tensor], Relabelled | None] | None = None,
) -> Fields:
    """[B]: `obs`, `act`, `reward` = sum_{k<n} gamma^k r_k, `discount` = gamma^n (1 - terminated), `obs_next` = s_n.

    n is `n_step` (N), or less where the episode ends. Perhaps also `valid` and `mask_next`. `soft` adds the
    intermediate states: `discount_intermediate` [B, N - 1], and without `cuts` `obs_intermediate` [B, N - 1].
    With `cuts`, the update chooses n: `reward`, `discount`, `obs_next` and `mask_next` are [B, N], and `act_next`
    [B, N - 1] holds the actions taken in the intermediate states. `relabel` may give some samples other goals (HER).
    It calls the env, so a step cannot.
    """
    window, steps, last = windows(table, index, n_step)
    earned = rewards(window)
    terminated = table.read(last, "terminated")
    cuts = cuts and n_step > 1
    if new := relabel and relabel(window):
        # The later actions served another goal. So unless the step can cut the sum, only the first reward counts.
        taken = steps[new.chosen].minimum(1 + leading_true(~new.terminated)) if cuts else torch.ones_like(new.chosen)
        steps[new.chosen] = taken
        earned[new.chosen] = new.reward
        terminated[new.chosen] = _at(new.terminated, taken - 1)
        last = _at(window, steps - 1)
    reward, discount = n_step_return(earned, steps, terminated, gamma, cuts)
    obs_next, mask_next = table.inputs("obs_next", _up_to(window, steps, last) if cuts else last, mask_size)
    batch = {
        "obs": table.inputs("obs", index, mask_size)[0],
        "act": table.read(index, "act"),
        "reward": reward,
        "discount": discount,
        "obs_next": obs_next,
    }
    if "obs_next" not in table.columns:  # At a time limit or the write position the next observation is lost.
        batch["valid"] = terminated | table.same_episode(table.walk(last, 0, 2))[:, 0]
    if mask_next is not None:
        batch["mask_next"] = mask_next
    if cuts:
        batch["act_next"] = table.read(window[:, 1:], "act")
    if soft and n_step > 1:
        batch["discount_intermediate"] = intermediate_discounts(steps, n_step, gamma)
        if not cuts:
            batch["obs_intermediate"] = table.inputs("obs", window[:, 1:], mask_size)[0]
    if new:
        for name in batch.keys() & {"obs", "obs_next", "obs_intermediate"}:
            batch[name][DESIRED] = tree_map(lambda x: prepare(x, wide=True), batch[name][DESIRED])
            for desired, goal in zip(leaves(batch[name][DESIRED]), leaves(new.goal), strict=True):
                desired.view(len(index), -1, *goal.shape[1:])[new.chosen] = goal.unsqueeze(1).to(desired.dtype)
    return batch


def joint_transitions(table: Table, index: Tensor, n_step: int, gamma: float, rewards: Rewards, cuts: bool) -> Fields:
    """`transitions` of a `ParallelEnvAdapter`, per agent: `reward`, `discount` and `valid` are [B, A].

    With `cuts`, `reward` and `discount` are [B, A, N], `obs_next` is [B, N], and `act_next` is [B, N - 1].
    """

    def someone_left(step: Tensor) -> Tensor:
        before, after = (table.read(step, key, "status") == ACTING for key in ("obs", "obs_next"))
        return (before & ~after).any(-1)

    # Stopping everyone's window where one agent leaves gives all of them one observation to bootstrap from.
    window, steps, last = windows(table, index, n_step, someone_left)
    cuts = cuts and n_step > 1
    gone = table.read(last, "obs_next", "status") == ABSENT
    reward, discount = n_step_return(rewards(window).mT, steps.unsqueeze(1), gone, gamma, cuts)
    obs = table.observations("obs", index)
    return ({"act_next": table.read(window[:, 1:], "act")} if cuts else {}) | {
        "obs": obs,
        "act": table.read(index, "act"),
        "reward": reward,
        "discount": discount,
        "obs_next": table.observations("obs_next", _up_to(window, steps, last) if cuts else last),
        "valid": obs["status"] == ACTING,
    }
