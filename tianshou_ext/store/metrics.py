"""metrics.csv, the TensorBoard events, and the user's logger."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tianshou.utils import BaseLogger, TensorboardLogger, WandbLogger
from torch.utils.tensorboard import SummaryWriter

from tianshou_ext.settings.declared import Values
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.store.folder import METRICS, TENSORBOARD, read_metrics
from tianshou_ext.tree import State


class MetricsLog:
    """Averages what it is given until a row is written. Resuming drops the rows after the checkpoint."""

    def __init__(
        self, folder: Path, columns: list[str], step: int, state: State | None, logger: BaseLogger | None
    ) -> None:
        """`step` is that of the last row to keep."""
        self._path, state = folder / METRICS, state or {"sums": {}}
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0], state["sums"])
        self._last: dict[str, str] = state.get("last", {})
        header, rows = read_metrics(self._path)
        kept = [dict(zip(header, row, strict=True)) for row in rows if float(row[0]) <= step]
        if self._last and (not kept or float(kept[-1]["step"]) < step):  # The file was cut short.
            kept.append(self._last)
        self._rewrite(["step", *columns, *header, *self._last], kept)
        writer = SummaryWriter(str(folder / TENSORBOARD), purge_step=step + 1)
        self._tensorboard, self._logger = TensorboardLogger(writer, write_flush=False), logger
        if isinstance(logger, WandbLogger) and logger.tensorboard_logger is None:  # It copies our TensorBoard events.
            logger.load(writer)
            self._logger = None

    def _rewrite(self, columns: list[str], rows: list[dict[str, str]]) -> None:
        self.columns = list(dict.fromkeys(columns))
        with atomic_write(self._path) as file:
            file.writelines(map(_line, [self.columns, *([row.get(name, "") for name in self.columns] for row in rows)]))

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums[name]
        entry[0] += total
        entry[1] += count

    def write_row(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        row = {name: total / count for name, (total, count) in self._sums.items()} | dict(values)
        self._sums.clear()
        if row.keys() - set(self.columns):
            header, rows = read_metrics(self._path)
            self._rewrite([*self.columns, *row], [dict(zip(header, cells, strict=True)) for cells in rows])
        self._last = {"step": str(step)} | {name: f"{value:.8g}" for name, value in row.items()}
        with open(self._path, "ab") as file:
            file.write(_line([self._last.get(name, "") for name in self.columns]))
        for scope in ("train", "eval"):
            prefix = f"{scope}/"
            data: Values = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
            if data:
                self._tensorboard.write(f"{scope}/env_step", step, data)
            if self._logger is not None and (data or scope == "train"):
                self._logger.write(
                    f"{scope}/env_step", step, data | ({"seconds": row["seconds"]} if scope == "train" else {})
                )
        return {"step": step} | row

    def state(self) -> State:
        with open(self._path, "ab") as file:
            os.fsync(file.fileno())
        self._tensorboard.writer.flush()
        return {"last": self._last, "sums": dict(self._sums)}

    def close(self) -> None:
        self._tensorboard.finalize()


def _line(cells: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # With its own line end, it quotes both kinds of line break.
    return f"{line.getvalue()[:-2]}\n".encode()
