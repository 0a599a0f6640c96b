"""The precision of an update's products between hidden layers. All else, and all acting, is plain float32."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor

Precision = Literal["float32", "tf32", "bfloat16"]
PRECISION = ContextVar[Precision]("precision", default="float32")
"""Of the products between hidden layers, in this thread and now."""
CUDA_TURN = threading.RLock()
"""Held while a step launches kernels, since torch's switches for TF32 hold for the whole process."""
_COUNTER_LOCK = threading.Lock()
_SWITCHES: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
_steps_under_way = 0
_users_switches = list[str]()


@contextlib.contextmanager
def products_in(precision: Precision, cuda: bool = False) -> Iterator[None]:
    """Turns off TF32, which cuDNN uses unasked. The last of several overlapping steps puts the switches back."""
    global _steps_under_way
    with CUDA_TURN if cuda else contextlib.nullcontext():
        with _COUNTER_LOCK:
            if not _steps_under_way:
                _users_switches[:] = [switch.fp32_precision for switch in _SWITCHES]
                for switch in _SWITCHES:
                    switch.fp32_precision = "ieee"
            _steps_under_way += 1
        token = PRECISION.set("float32" if precision == "tf32" and not cuda else precision)
        try:
            yield
        finally:
            PRECISION.reset(token)
            with _COUNTER_LOCK:
                _steps_under_way -= 1
                if not _steps_under_way:
                    for switch, value in zip(_SWITCHES, _users_switches, strict=True):
                        switch.fp32_precision = value


def _in_tf32(a: Tensor, b: Tensor) -> Tensor:
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        return a @ b
    finally:
        torch.backends.cuda.matmul.fp32_precision = "ieee"


class TF32Product(torch.autograd.Function):
    """`a @ b`, with TF32 on for this product and its gradients alone."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _in_tf32(a, b)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = context.saved_tensors
        for_a, for_b = context.needs_input_grad
        return _in_tf32(grads[0], b.mT) if for_a else None, _in_tf32(a.mT, grads[0]) if for_b else None
