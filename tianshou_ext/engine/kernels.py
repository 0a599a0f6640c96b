"""Torch's private multi-tensor kernels, with a form of each in public operations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tianshou_ext.errors import warn_once


def _adam_formula(decoupled: bool) -> Callable[..., None]:
    """The fused kernel spelled out, so that the compiler can merge it with the backward pass."""

    def formula(params: Any, grads: Any, means: Any, squares: Any, _: Any, counts: Any, **given: Any) -> None:
        lr, beta1, beta2, decay = (given[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
        count = counts[0].double()
        # Stacked, these are worked out once. Apart, the compiler would repeat the powers for every weight.
        step_size, correction = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()]).float()
        for parameter, grad, mean, square in zip(params, grads, means, squares, strict=True):
            if decay and decoupled:
                parameter.mul_(1 - lr * decay)
            elif decay:
                grad = grad + decay * parameter
            mean.mul_(beta1).add_(grad, alpha=1 - beta1)
            square.mul_(beta2).add_(grad * grad, alpha=1 - beta2)
            parameter.sub_(step_size * mean / (square.sqrt() * correction + given["eps"]))

    return formula


SPELT_OUT: dict[str, Callable[..., Any]] = {
    "_foreach_norm": lambda tensors, *_: [x.square().sum().sqrt() for x in tensors],
    "_foreach_mul": lambda tensors, factor: [x * factor for x in tensors],
    "_foreach_lerp_": lambda tensors, ends, share: [x.lerp_(end, share) for x, end in zip(tensors, ends, strict=True)],
    "_fused_adam_": _adam_formula(decoupled=False),
    "_fused_adamw_": _adam_formula(decoupled=True),
}
"""Torch's private multi-tensor kernels, in public operations."""


def multi_tensor(name: str) -> Callable[..., Any]:
    kernel = getattr(torch, name, None)
    if kernel is None or not _works_as_spelt_out(name, kernel):
        warn_once(f"torch {torch.__version__} lacks a kernel that speeds up the optimizers", f" ({name}).")
        return SPELT_OUT[name]
    return kernel


@functools.cache
def _works_as_spelt_out(name: str, kernel: Callable[..., Any]) -> bool:
    """Whether the kernel matches its public form. A later torch may change a private name's arguments or meaning."""

    def outcome(function: Callable[..., Any]) -> Tensor:
        a, b, c, d = ([row] for row in torch.linspace(0.1, 0.8, 8, device="cpu").view(4, 2).clone())
        two = torch.tensor(2.0, device="cpu")
        if name.startswith("_fused"):
            options = {"beta1": 0.5, "beta2": 0.75, "weight_decay": 0.1, "eps": 0.01, "amsgrad": False}
            function(a, b, c, d, [], [two], lr=two / 4, maximize=False, **options)
            return torch.cat(a + c + d)
        arguments = {"_foreach_norm": (), "_foreach_mul": (two,), "_foreach_lerp_": (b, 0.25)}[name]
        return (function(a, *arguments) or a)[0]

    try:
        with torch.no_grad():
            return torch.allclose(outcome(kernel), outcome(SPELT_OUT[name]))
    except Exception:
        return False


def decompositions() -> dict[Any, Callable[..., Any]]:
    """What the compiler is given in place of the multi-tensor kernels, which it cannot fuse on CPU."""
    forms = {
        "_foreach_norm": "Scalar",
        "_foreach_mul": "Tensor",
        "_fused_adam_": "tensor_lr",
        "_fused_adamw_": "tensor_lr",
    }
    return {
        getattr(getattr(torch.ops.aten, name), form): SPELT_OUT[name]
        for name, form in forms.items()
        if hasattr(torch, name)
    }
