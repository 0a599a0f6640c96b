"""Arrays that the host writes, as tensors that a step reads on any device."""

from typing import Any

import numpy as np
import torch

from tianshou_ext.engine.device import CPU, prepare, send
from tianshou_ext.tree import leaves, take, tree_map

_BYTES_AT_ONCE = 2**26


class Mirror:
    """On the CPU the tensors are views of the arrays. Elsewhere they are a copy, which gets only the changed rows.

    So the host reads and saves its arrays without waiting for a device, and nothing is lost if the device fails.
    """

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays
        self._tensors: dict[torch.device, Any] = {}
        self._unsent: dict[torch.device, list[np.ndarray]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Mirror, (self.arrays,)

    def changed(self, index: np.ndarray | None = None) -> None:
        """Call after writing to these rows, or to all."""
        for unsent in self._unsent.values():
            unsent.append(np.arange(len(leaves(self.arrays)[0])) if index is None else index)

    def on(self, device: torch.device = CPU) -> Any:
        """The same tensors at every call, brought up to date."""
        if device not in self._tensors:
            self._tensors[device] = tree_map(lambda x: _first_copy(x, device), self.arrays)
            if device != CPU:
                self._unsent[device] = []
        if unsent := self._unsent.get(device):
            index = np.unique(np.concatenate(unsent, axis=None))
            size = sum(x[:1].nbytes for x in leaves(self.arrays))
            for part in np.array_split(index, len(index) * size // _BYTES_AT_ONCE + 1):
                values = tree_map(lambda x: prepare(x, wide=True), take(self.arrays, part))
                sent = send({"index": part.astype(np.int64), "values": values}, device)
                for tensor, rows in zip(leaves(self._tensors[device]), leaves(sent["values"]), strict=True):
                    tensor.index_copy_(0, sent["index"], rows)
            unsent.clear()
        return self._tensors[device]


def _first_copy(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else prepare(tensor, wide=True).to(device)
