"""How far a policy is from the actions that it is to copy."""

from torch import Tensor

_ILLEGAL = -1e9


def value_loss(values: Tensor, wanted: Tensor, weight: Tensor, slip: Tensor | None = None) -> Tensor:
    """The squared error of Box actions, over the last axis. `weight` holds the unit of each, or 0 to leave it out.

    Beyond `slip` an error counts only by its size. The fit then finds the usual action, not the mean.
    """
    squares = weight * (values - wanted).square()
    return (squares if slip is None else (squares + slip**2).sqrt() - slip).sum(-1)


def choice_loss(logits: Tensor, chosen: Tensor, legal: Tensor, doubt: float) -> Tensor:
    """Cross-entropy, for [..., choice, option]. `chosen` is one-hot, and a choice with no legal option does not count.

    The share `doubt` of each label is spread over the legal options, so that the copy goes on trying them all.
    """
    wanted = ((1 - doubt) * chosen + doubt / legal.sum(-1, keepdim=True).clamp(min=1)) * legal
    return -(wanted * logits.where(legal, _ILLEGAL).log_softmax(-1)).sum((-1, -2))
