"""Cheaper matrix products inside an update. Weights, sums, losses and acting stay in float32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import torch

Precision = Literal["float32", "tf32", "bfloat16"]
HALVED = ContextVar("halved", default=False)
"""Whether products between hidden layers run in bfloat16 now."""


def products_in(precision: Precision) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if precision == "float32" else _lowered(precision)


@contextlib.contextmanager
def _lowered(precision: Precision) -> Iterator[None]:
    """Autocast would also round the inputs and the values, which must keep their digits."""
    matmul = torch.backends.cuda.matmul
    before, token = matmul.fp32_precision, HALVED.set(precision == "bfloat16")
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
        HALVED.reset(token)
