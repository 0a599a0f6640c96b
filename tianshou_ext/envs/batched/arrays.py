"""Between a simulator's arrays, which are torch's or come through DLPack, and NumPy's."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.tree import Raw, map_nested


def _is_foreign(value: Raw) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def first_tensor(value: Raw) -> Raw:
    """Among all that it holds, the first array that is not NumPy's, or None."""
    if isinstance(value, Mapping) or type(value) in (list, tuple):
        found = map(first_tensor, value.values() if isinstance(value, Mapping) else value)
        return next((part for part in found if part is not None), None)
    return value if _is_foreign(value) else None


def _as_tensor(value: Raw) -> Raw:
    return torch.from_dlpack(value) if _is_foreign(value) and not isinstance(value, Tensor) else value


def as_tensors(value: Raw) -> Raw:
    """With no copy. NumPy's arrays and all else stay as they are."""
    return map_nested(_as_tensor, value)


def copied_to_host(value: Raw) -> Raw:
    """As NumPy arrays of their own, since simulators write their next results into the same tensors."""

    def copied(part: Raw) -> Raw:
        if isinstance(part := _as_tensor(part), Tensor):
            dtype = torch.float32 if part.dtype == torch.bfloat16 else part.dtype
            return part.detach().to("cpu", dtype, copy=True).numpy()
        return part.copy() if isinstance(part, np.ndarray) else part

    return map_nested(copied, value)


def cloned(value: Raw) -> Raw:
    """Where it lies."""
    return map_nested(lambda part: part.clone() if isinstance(part, Tensor) else copy.copy(part), value)


def to_host_together(value: Raw) -> Raw:
    """Its tensors as NumPy's arrays, in one transfer for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    found: list[Raw] = []
    map_nested(found.append, value)
    for part in found:
        if isinstance(part, Tensor):
            groups.setdefault((part.device, part.dtype), []).append(part)
    arrays: dict[int, np.ndarray] = {}
    for parts in groups.values():
        joined = copied_to_host(torch.cat([part.flatten() for part in parts]))
        pieces = np.split(joined, np.cumsum([part.numel() for part in parts])[:-1])
        arrays |= {id(part): piece.reshape(part.shape) for part, piece in zip(parts, pieces, strict=True)}
    return map_nested(lambda part: arrays[id(part)] if isinstance(part, Tensor) else part, value)


def like(example: Raw, value: Raw) -> Raw:
    """NumPy's arrays as those of the example's library, on its device."""
    if isinstance(example, Tensor):
        return map_nested(lambda part: torch.tensor(part, device=example.device), value)
    return map_nested(example.__array_namespace__().asarray, value)


def rows_of(value: Raw, rows: np.ndarray, count: int) -> Raw:
    """Of each array that has an entry for each of `count` copies."""
    return map_nested(lambda part: part[rows] if getattr(part, "shape", ())[:1] == (count,) else part, value)


def replaced_rows(value: Raw, rows: np.ndarray, new: Raw) -> None:
    """Write `new`, which has the same structure, into these rows."""
    if isinstance(value, dict | tuple | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if not isinstance(new, dict) or key in new:
                replaced_rows(value[key], rows, new[key])
    else:
        value[rows] = new
