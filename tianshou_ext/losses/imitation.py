"""How far a policy is from the actions that it is to copy."""

from torch import Tensor

_ILLEGAL = -1e9


def value_loss(values: Tensor, wanted: Tensor, weight: Tensor, huber_delta: Tensor | None = None) -> Tensor:
    """The squared error of Box actions, over the last axis. `weight` holds the unit of each, or 0 to leave it out.

    Beyond `huber_delta` an error counts only by its size. The fit then finds the usual action, not the mean.
    """
    squares = weight * (values - wanted).square()
    return (squares if huber_delta is None else (squares + huber_delta**2).sqrt() - huber_delta).sum(-1)


def choice_loss(logits: Tensor, chosen: Tensor, legal: Tensor, label_smoothing: float) -> Tensor:
    """Cross-entropy, for [..., choice, option]. `chosen` is one-hot, and a choice with no legal option does not count.

    The share `label_smoothing` of each label is spread over the legal options, so the copy goes on trying them all.
    """
    wanted = ((1 - label_smoothing) * chosen + label_smoothing / legal.sum(-1, keepdim=True).clamp(min=1)) * legal
    return -(wanted * logits.where(legal, _ILLEGAL).log_softmax(-1)).sum((-1, -2))
