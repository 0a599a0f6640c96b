"""An ensemble's matrix product, by the faster of torch's two CPU libraries."""

from typing import Any

import torch
from torch import Tensor

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
ONEDNN_IS_FASTER = bool(
    "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
"""MKL, which `bmm` calls, reaches about half of oneDNN's speed on such a processor."""
_NARROWEST, _SMALLEST = 128, 2**23


class _OneDNNProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        linear = torch.ops.mkldnn._linear_pointwise
        return torch.stack([linear(x, w, None, "none", [], "") for x, w in zip(a, b.mT, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        return member_product(grad, b.mT) if for_a else None, member_product(a.mT, grad) if for_b else None


def member_product(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`. oneDNN costs more to call, so it gets only large products.

    It is switched off while a step is compiled, since Inductor takes this operator only with constant weights.
    """
    usable = ONEDNN_IS_FASTER and torch.backends.mkldnn.enabled and not torch.compiler.is_exporting()
    if usable and a.is_cpu and a.dtype == torch.float32:
        rows, (inner, columns) = a.shape[1], b.shape[1:]
        if min(rows, inner, columns) >= _NARROWEST and rows * inner * columns >= _SMALLEST:
            return _OneDNNProduct.apply(a, b)
    return torch.bmm(a, b)
