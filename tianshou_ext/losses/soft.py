"""Maximum-entropy values and the temperature."""

from torch import Tensor


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The critics' target value for one sampled action. Its negative is the actor's loss."""
    return q - alpha * log_prob


def expected_soft_value(q: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """`soft_value`, averaged exactly over discrete actions."""
    return (log_probs.exp() * soft_value(q, log_probs, alpha)).sum(-1)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above its target."""
    return log_alpha * (entropy.detach() - target_entropy)
