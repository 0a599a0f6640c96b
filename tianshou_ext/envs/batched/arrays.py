"""Between a simulator's arrays, which are torch's or come through DLPack, and NumPy's."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.tree import Raw


def _mapped(fn: Callable[[Raw], Raw], value: Raw) -> Raw:
    """A TensorDict is a mapping too, and becomes a dict."""
    if isinstance(value, Mapping):
        return {key: _mapped(fn, part) for key, part in value.items()}
    return type(value)(_mapped(fn, part) for part in value) if type(value) in (list, tuple) else fn(value)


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
    return _mapped(_as_tensor, value)


def copied_to_host(value: Raw) -> Raw:
    """As NumPy arrays of their own, since simulators write their next results into the same tensors."""

    def copied(part: Raw) -> Raw:
        if isinstance(part := _as_tensor(part), Tensor):
            dtype = torch.float32 if part.dtype == torch.bfloat16 else part.dtype
            return part.detach().to("cpu", dtype, copy=True).numpy()
        return part.copy() if isinstance(part, np.ndarray) else part

    return _mapped(copied, value)


def like(example: Raw, value: Raw) -> Raw:
    """NumPy's arrays as those of the example's library, on its device."""
    if isinstance(example, Tensor):
        return _mapped(lambda part: torch.tensor(part, device=example.device), value)
    return _mapped(example.__array_namespace__().asarray, value)


def rows_of(value: Raw, rows: np.ndarray, count: int) -> Raw:
    """Of each array that has an entry for each of `count` copies."""
    return _mapped(lambda part: part[rows] if getattr(part, "shape", ())[:1] == (count,) else part, value)


def replaced_rows(value: Raw, rows: np.ndarray, new: Raw) -> None:
    """Write `new`, which has the same structure, into these rows."""
    if isinstance(value, dict | tuple | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if not isinstance(new, dict) or key in new:
                replaced_rows(value[key], rows, new[key])
    else:
        value[rows] = new
