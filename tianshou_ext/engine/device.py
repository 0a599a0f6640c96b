"""Choosing a device, and moving arrays to it in one transfer."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Array, Tree, leaves, rebuild, to_array, tree_map

CPU = torch.device("cpu")
_ALIGNMENT = 64
_WORKING_DTYPES = {
    kind: working
    for working, names in {"float32": ("float16", "float64"), "int64": ("uint16", "uint32", "uint64")}.items()
    for name in names
    for kind in (np.dtype(name), getattr(torch, name))
}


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


def free_memory(device: torch.device) -> int:
    """A GPU's, in bytes."""
    return torch.cuda.mem_get_info(device)[0]


def reuse_large_blocks() -> None:
    """Spare an update the page faults of taking its activations from the operating system each time.

    glibc keeps freed blocks for reuse up to the size of the largest one freed so far, at most 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def prepare(x: Array, wide: bool = False) -> Array:
    """In a dtype that networks compute with. Bytes stay bytes, and with `wide` float64 stays too."""
    name = _WORKING_DTYPES.get(x.dtype)
    if name is None or (wide and name == "float32" and x.itemsize == 8):
        return x
    return x.to(getattr(torch, name)) if isinstance(x, Tensor) else x.astype(name)


class Block:
    """Tensors that share one block of bytes, so that one transfer fills them all. Each has `count` slices."""

    def __init__(self, like: Sequence[np.ndarray], count: int, device: torch.device) -> None:
        """`like` has the shape and the dtype of a slice of each."""
        *starts, width = itertools.accumulate((-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in like), initial=0)
        formats = [(x.dtype, x.shape) for x in like]
        self._record = np.dtype(
            {"names": list(map(str, range(len(like)))), "formats": formats, "offsets": starts, "itemsize": width or 1}
        )
        self._bytes = torch.empty((count, width or 1), dtype=torch.uint8, device=device)
        self.tensors = [
            self._bytes[:, start : start + x.nbytes].view(getattr(torch, x.dtype.name)).view(count, *x.shape)
            for x, start in zip(like, starts, strict=True)
        ]
        self._views = self._views_of(self._bytes) if self._bytes.is_cpu else None

    def _views_of(self, block: Tensor) -> list[np.ndarray]:
        records = block.numpy().view(self._record)[:, 0]
        return [records[name] for name in self._record.names or ()]

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """An array without the axis of slices goes into every slice. The host does not wait for the device."""
        staged = None
        if (views := self._views) is None:  # Torch reuses a pinned block only once its copy is done.
            staged = torch.empty(self._bytes.shape, dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
            views = self._views_of(staged)
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        if staged is not None:
            self._bytes.copy_(staged, non_blocking=True)


def as_tensor(x: np.ndarray | Tensor) -> Tensor:
    """It shares the array's memory, where torch can."""
    if isinstance(x, Tensor):
        return x
    return torch.from_numpy(x if x.flags.c_contiguous and x.flags.writeable else x.copy())


def on_host(x: Tensor) -> np.ndarray:
    """`x` needs no gradient. On the CPU this takes a third of the time of `numpy(force=True)`."""
    return (x if x.is_cpu else x.cpu()).numpy()


def send(tree: Tree, device: torch.device) -> Any:
    """The tree as tensors on the device. All that lay on the host goes over in one transfer."""
    if device.type == "cpu":
        return tree_map(as_tensor, tree)
    parts = leaves(tree)
    local = {i: to_array(x) for i, x in enumerate(parts) if not isinstance(x, Tensor) or x.is_cpu}
    if local:
        block = Block(list(local.values()), 1, device)
        block.fill(list(local.values()))
        for i, tensor in zip(local, block.tensors, strict=True):
            parts[i] = tensor[0]
    return rebuild(tree, parts)
