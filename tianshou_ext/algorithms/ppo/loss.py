"""PPO's loss on one minibatch."""

from typing import Any, NotRequired, TypedDict

from torch import Tensor

from tianshou_ext.algorithms.ppo.settings import PPOLearning
from tianshou_ext.losses.reduce import weighted_mean
from tianshou_ext.losses.surrogate import probability_ratio, surrogate_loss, value_loss
from tianshou_ext.nets.distributions import Params
from tianshou_ext.tree import Tree


class Minibatch(TypedDict):
    """Each is [batch, ...]. With memory a time axis follows the first, and in a team an axis of agents."""

    obs: Tree
    """Normalised."""
    act: Tensor
    mask: NotRequired[Tensor]
    memory: NotRequired[dict[str, Tensor]]
    """By network, its state from before each sequence."""
    params: Params
    log_prob: Tensor
    """Of the policy that acted."""
    advantage: Tensor
    value: Tensor
    value_target: Tensor
    """Normalised, as the critic gives them."""
    weight: Tensor
    """Sums to 1 over the valid elements."""
    ent_coef: NotRequired[Tensor]
    kl_coef: NotRequired[Tensor]
    """Scalars that follow a schedule. Each is left out while it is 0, which spares the step its term."""


def ppo_loss(
    batch: Minibatch,
    params: Params,
    value: Tensor | None,
    beyond_bounds: Tensor | None,
    distribution: Any,
    settings: PPOLearning,
) -> tuple[Tensor, dict[str, Tensor]]:
    """L = surrogate + vf_coef value error + bound_coef bound loss - ent_coef H(pi) + kl_coef KL(pi_old || pi).

    Each term is a weighted mean over the minibatch. Returns the scalar loss and its detached parts.
    """
    weight = batch["weight"]
    ratio = probability_ratio(distribution.log_prob(params, batch["act"]), batch["log_prob"])
    loss = weighted_mean(surrogate_loss(ratio, batch["advantage"], settings.eps_clip), weight)
    stats = {"policy_loss": loss.detach()}
    if value is not None:
        error = weighted_mean(value_loss(value, batch["value"], batch["value_target"], settings.vf_clip), weight)
        loss = loss.add(error, alpha=settings.vf_coef)
        stats["value_loss"] = error.detach()
    if beyond_bounds is not None:
        loss = loss + settings.bound_coef * weighted_mean(beyond_bounds, weight)
    if "ent_coef" in batch:
        loss = loss - batch["ent_coef"] * weighted_mean(distribution.entropy(params), weight)
    if "kl_coef" in batch:
        loss = loss + batch["kl_coef"] * weighted_mean(distribution.kl(batch["params"], params), weight)
    return loss, stats | {"loss": loss.detach()}
