"""Faster forms of matrix products on the CPU, which a tape or a build takes in their place.

Each gives NotImplemented for a product that it would not speed up.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_THIN = 8
_SMALL_PRODUCT = 2**16
_LARGE_PRODUCT = 2**21
"""In multiplications. From here on, oneDNN's kernels repay the 10 microseconds of calling them."""
_NARROW = 32


@functools.cache
def prefers_onednn() -> bool:
    """Whether torch's BLAS is MKL on an AMD processor with AVX-512. MKL leaves that unused there, at half the speed."""
    cpu = Path("/proc/cpuinfo")
    libraries = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return (
        libraries
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpu.exists()
        and "AuthenticAMD" in cpu.read_text()
    )


def _is_large(a: Tensor, b: Tensor) -> bool:
    sides = (*a.shape[-2:], b.shape[-1])
    return a.dtype == torch.float32 and min(sides) >= _NARROW and sides[0] * sides[1] * sides[2] >= _LARGE_PRODUCT


def _large_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_large(a, b):
        return NotImplemented
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")


def _large_affine(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return NotImplemented if factors or bias.shape != b.shape[1:] else _large_product(a, b, bias)


def _large_products(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack(list(map(_large_product, a, b))) if _is_large(a, b) else NotImplemented


def _thin_product(a: Tensor, b: Tensor) -> Tensor:
    """A call to BLAS costs more than a small, thin product, which as a plain sum also fuses with its neighbours."""
    # Over a short inner axis the sum is not vectorised, and nor is the activation that is fused with it.
    if min(a.shape[0], b.shape[1]) > _THIN or a.numel() * b.shape[1] > _SMALL_PRODUCT:
        return NotImplemented
    return (a.unsqueeze(2) * b).sum(1)


def _thin_affine(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    product = NotImplemented if factors else _thin_product(a, b)
    return product if product is NotImplemented else product + bias


def faster_products(fuses: bool) -> dict[Any, Callable[..., Tensor]]:
    """By torch's operation. `fuses` says that a compiler will merge the plain operations that it is given."""
    aten = torch.ops.aten
    thin = {aten.mm.default: _thin_product, aten.addmm.default: _thin_affine} if fuses else {}
    large = {aten.mm.default: _large_product, aten.addmm.default: _large_affine, aten.bmm.default: _large_products}
    tables: list[dict] = [thin, large] if prefers_onednn() else [thin]

    def first_that_applies(operation: Any, *args: Any, **kwargs: Any) -> Tensor:
        results = (table[operation](*args, **kwargs) for table in tables if operation in table)
        return next((result for result in results if result is not NotImplemented), NotImplemented)

    return {operation: functools.partial(first_that_applies, operation) for table in tables for operation in table}


@contextlib.contextmanager
def changing_weights() -> Iterator[None]:
    """For a build. Inductor's own lowering of oneDNN's product takes only weights that are constants."""
    if not prefers_onednn():
        yield
        return
    from torch._inductor import ir, lowering, mkldnn_ir

    def lowered(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    with mock.patch.dict(lowering.lowerings, {torch.ops.mkldnn._linear_pointwise.default: lowered}):
        yield
