"""metrics.csv and the TensorBoard events."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tianshou.utils import TensorboardLogger
from torch.utils.tensorboard import SummaryWriter

from tianshou_ext.store.folder import METRICS, TENSORBOARD
from tianshou_ext.tree import State


class MetricsLog:
    """Averages what it is given until a row is written. Resuming drops the rows after the checkpoint."""

    def __init__(self, folder: Path, columns: list[str], step: int, state: State | None) -> None:
        self.columns = ["step", *columns]
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0], state["sums"] if state else {})
        self._file = open(folder / METRICS, "ab", buffering=0)  # noqa: SIM115
        position = min(state["position"], self._file.tell()) if state else 0
        self._file.truncate(position)
        if position == 0:
            self._append(self.columns)
        writer = SummaryWriter(str(folder / TENSORBOARD), purge_step=step + 1)
        self._tensorboard = TensorboardLogger(writer, write_flush=False)

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums[name]
        entry[0] += total
        entry[1] += count

    def write_row(self, step: int, values: Mapping[str, float]) -> None:
        row = {name: total / count for name, (total, count) in self._sums.items()} | dict(values)
        self._sums.clear()
        self._append([step, *(f"{row[name]:.8g}" if name in row else "" for name in self.columns[1:])])
        for scope in ("train", "eval"):
            prefix = f"{scope}/"
            if data := {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}:
                self._tensorboard.write(f"{scope}/env_step", step, dict(data))

    def _append(self, cells: Sequence[object]) -> None:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        remaining = line.getvalue().encode()
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def state(self) -> State:
        os.fsync(self._file.fileno())
        self._tensorboard.writer.flush()
        return {"position": os.fstat(self._file.fileno()).st_size, "sums": dict(self._sums)}

    def close(self) -> None:
        self._file.close()
        self._tensorboard.finalize()
