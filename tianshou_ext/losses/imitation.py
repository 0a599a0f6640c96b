"""Behaviour-cloning losses: how far a policy is from an expert's actions."""

from torch import Tensor

_ILLEGAL = -1e9


def value_loss(values: Tensor, wanted: Tensor, weight: Tensor, huber_delta: Tensor | None = None) -> Tensor:
    """[..., column] -> [...]: sum(e), e = weight (values - wanted)^2, for Box actions. `weight` is 1 / scale^2, or 0.

    With `huber_delta` d, each e becomes sqrt(e + d^2) - d (pseudo-Huber), so the fit tends to the median action.
    """
    squares = weight * (values - wanted).square()
    return (squares if huber_delta is None else (squares + huber_delta**2).sqrt() - huber_delta).sum(-1)


def choice_loss(logits: Tensor, chosen: Tensor, legal: Tensor, label_smoothing: float) -> Tensor:
    """[..., choice, option] -> [...]: -sum(p log softmax(logits)) over legal options, for a one-hot `chosen`.

    p = (1 - label_smoothing) chosen + label_smoothing / (legal options), so the clone goes on trying them all.
    A choice with no legal option does not count.
    """
    labels = ((1 - label_smoothing) * chosen + label_smoothing / legal.sum(-1, keepdim=True).clamp(min=1)) * legal
    return -(labels * logits.where(legal, _ILLEGAL).log_softmax(-1)).sum((-1, -2))
