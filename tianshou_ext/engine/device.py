"""Choosing a device, and moving a tree of arrays to it in one transfer."""

import itertools
import re

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.errors import UsageError

_ALIGNMENT = 64


def resolve_device(device: str | torch.device) -> torch.device:
    name = str(device)
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|meta|cuda(:\d+)?", name):
        raise UsageError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    resolved = torch.device(name)
    if resolved.type == "cuda" and (resolved.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"device is {name}, but torch {torch.__version__} finds {count or 'no'} CUDA GPU(s). "
            "Use device cpu or auto, or check the driver and that torch is a CUDA build."
        )
    return resolved


def reuse_large_blocks() -> None:
    """Spare an update the page faults of taking its activations from the operating system each time.

    glibc keeps freed blocks for reuse up to the size of the largest one freed so far, at most 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def prepare(array: np.ndarray, wide: bool = False) -> np.ndarray:
    """Contiguous, in a dtype that networks compute with. Bytes stay bytes, and with `wide` float64 stays too."""
    dtype = array.dtype
    if dtype.kind == "f" and dtype.itemsize != 4 and not (wide and dtype.itemsize == 8):
        return np.asarray(array, np.float32, order="C")
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.asarray(array, np.int64, order="C")
    return np.asarray(array, order="C")


def _slots(arrays: list[np.ndarray]) -> list[int]:
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
    return np.cumsum([0, *sizes]).tolist()


def pack(arrays: list[np.ndarray], pin: bool) -> Tensor:
    """All arrays in one block of bytes. Torch reuses a pinned block only once its copy is done."""
    slots = _slots(arrays)
    block = torch.empty(slots[-1], dtype=torch.uint8, pin_memory=pin)
    memory = block.numpy()
    for array, start in zip(arrays, slots, strict=False):
        memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return block


def unpack(block: Tensor, like: list[np.ndarray]) -> list[Tensor]:
    """Views of a packed block, shaped like the arrays that went in."""
    return [
        block[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(like, _slots(like), strict=False)
    ]


def send(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    return unpack(pack(arrays, pin=device.type == "cuda").to(device, non_blocking=True), arrays)


class Staging:
    """A few pinned blocks for batches of one layout, used in turn so that the host can run ahead of the device."""

    def __init__(self, like: list[np.ndarray], depth: int = 4, pin: bool = True) -> None:
        blocks = [pack(like, pin) for _ in range(depth)]
        self.size = len(blocks[0])
        self._slots = itertools.cycle(
            [(block, [x.numpy() for x in unpack(block, like)], torch.cuda.Event() if pin else None) for block in blocks]
        )

    def send(self, arrays: list[np.ndarray], target: Tensor) -> None:
        block, views, copied = next(self._slots)
        if copied is not None and not copied.query():
            copied.synchronize()
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        target.copy_(block, non_blocking=True)
        if copied is not None:
            copied.record(torch.cuda.current_stream(target.device))
