"""What the steps of the off-policy algorithms take.

Shapes: B samples, T steps of a sequence, A agents, and N for `n_step`. With `cut_n_step`, the fields that depend on
where a sum ends have an axis of N, and the step chooses along it.
"""

from typing import NotRequired, TypedDict

from torch import Tensor

from tianshou_ext.tree import Tree


class ExpertBatch(TypedDict, total=False):
    """The expert's actions, as `Columns`. The first two are there for Box parts, and the rest for choices."""

    values: Tensor
    per_value: Tensor
    """The weight of each squared error. 0 where there is no expert action."""
    chosen: Tensor
    legal: Tensor
    """[B, choice, option]"""


class Batch(TypedDict):
    obs: Tree
    act: Tensor
    reward: Tensor
    """The discounted n-step sum, normalised by PopArt: [B], or [B, T] for sequences, or [A, B] for a team."""
    discount: Tensor
    """gamma^n, or 0 after termination. Like `reward`."""
    weight: Tensor
    """Sums to 1 over the valid elements."""
    loss_weight: Tensor
    """The same, times the importance weights of a prioritized buffer."""
    inverse_scale: NotRequired[Tensor]
    """With `return_scaling`: converts a setting that is in the env's units."""
    act_next: NotRequired[Tensor]
    """With `cut_n_step`: the actions that were taken in the intermediate states."""
    expert: NotRequired[ExpertBatch]
    expert_layout: NotRequired[dict[str, Tensor]]
    imitation: NotRequired[Tensor]
    """The weight of imitating `expert`. All three are left out while it is 0, which spares the step its term."""


class TransitionBatch(Batch):
    obs_next: Tree
    """The state that the target bootstraps from."""
    mask_next: NotRequired[Tensor]


class REDQBatch(TransitionBatch):
    members: Tensor
    """[subset_size]: the critics that the target uses."""
    noise: Tensor
    keep: dict[str, Tensor]
    target_keep: dict[str, Tensor]
    """Dropout masks, by layer."""
    optimistic: NotRequired[Tensor]
    """With `optimism`: 1 until an episode terminates, and then 0."""
    discount_intermediate: NotRequired[Tensor]
    noise_intermediate: NotRequired[Tensor]
    obs_intermediate: NotRequired[Tree]
    """With N > 1: for the entropy bonus of the N - 1 intermediate states."""


class TeamBatch(TransitionBatch):
    gumbel_next: NotRequired[Tensor]
    target_noise: NotRequired[Tensor]
    gumbel: NotRequired[Tensor]
    """Like `act`: noise for the target's choices, for its Box actions, and for the actors' own choices."""


class SequenceBatch(Batch):
    """`obs` and `mask` have the T steps, and then those that only bootstrap."""

    memory: dict[str, Tensor]
    """By network, its state from before the burn-in."""
    bootstrap: Tensor
    """[B, T]: the step that each target bootstraps from."""
    mask: NotRequired[Tensor]
    noise: NotRequired[Tensor]
    burn_obs: NotRequired[Tree]
    burns: NotRequired[Tensor]
    """With `burn_in`: the burn-in's observations, and [B, 1] whether the sequence has a burn-in."""
    discount_intermediate: NotRequired[Tensor]
