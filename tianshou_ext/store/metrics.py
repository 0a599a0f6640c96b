"""metrics.csv, the TensorBoard events, and the user's logger."""

import csv
import io
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tianshou.utils import BaseLogger, TensorboardLogger, WandbLogger
from torch.utils.tensorboard import SummaryWriter

from tianshou_ext.settings.declared import Values
from tianshou_ext.store.archive import FileInUse, atomic_write
from tianshou_ext.store.folder import METRICS, TENSORBOARD, read_metrics
from tianshou_ext.tree import State


class MetricsLog:
    """Averages what it is given until a row is written. Resuming drops the rows after the checkpoint."""

    def __init__(
        self, folder: Path, columns: list[str], step: int, state: State | None, logger: BaseLogger | None
    ) -> None:
        """`step` is that of the last row to keep."""
        self._path = folder / METRICS
        state = state or {"sums": {}}
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0], state["sums"])
        self._last: dict[str, str] = state.get("last", {})
        header, rows = read_metrics(self._path)
        kept = [dict(zip(header, row, strict=True)) for row in rows if float(row[0]) <= step]
        for row in filter(None, [*state.get("pending", ()), self._last]):  # The file was in use, or was cut short.
            if not kept or float(kept[-1]["step"]) < float(row["step"]):
                kept.append(row)
        self._pending: list[dict[str, str]] = []
        self._rewrite(["step", *columns, *header, *self._last], kept)
        writer = SummaryWriter(str(folder / TENSORBOARD), purge_step=step + 1)
        self._tensorboard = TensorboardLogger(writer, write_flush=False)
        self._logger = logger
        if isinstance(logger, WandbLogger) and logger.tensorboard_logger is None:  # It copies our TensorBoard events.
            logger.load(writer)
            self._logger = None

    def _rewrite(self, columns: list[str], rows: list[dict[str, str]]) -> None:
        columns = list(dict.fromkeys(columns))
        with atomic_write(self._path) as file:
            file.writelines(map(_line, [columns, *([row.get(name, "") for name in columns] for row in rows)]))
        self.columns = columns

    def _flush(self, sync: bool = False) -> None:
        """On Windows, a spreadsheet keeps others from writing to its file. The rows then wait."""
        try:
            if new := [name for row in self._pending for name in row if name not in self.columns]:
                header, rows = read_metrics(self._path)
                self._rewrite([*self.columns, *new], [dict(zip(header, cells, strict=True)) for cells in rows])
            with open(self._path, "ab") as file:
                file.writelines(_line([row.get(name, "") for name in self.columns]) for row in self._pending)
                file.flush()
                self._pending.clear()
                if sync:
                    os.fsync(file.fileno())
        except (PermissionError, FileInUse):
            warnings.warn(
                f"{self._path} cannot be written. Is it open in another program? Its new rows are kept, and go in once "
                "it is free or the run is resumed.",
                stacklevel=2,
            )

    def add(self, name: str, total: float, count: int = 1) -> None:
        entry = self._sums[name]
        entry[0] += total
        entry[1] += count

    def write_row(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        row = {name: total / count for name, (total, count) in self._sums.items()} | dict(values)
        self._sums.clear()
        self._last = {"step": str(step)} | {name: f"{value:.8g}" for name, value in row.items()}
        self._pending.append(self._last)
        self._flush()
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
        self._flush(sync=True)
        self._tensorboard.writer.flush()
        return {"last": self._last, "sums": dict(self._sums), "pending": self._pending}

    def close(self) -> None:
        self._tensorboard.finalize()


def _line(cells: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # With its own line end, it quotes both kinds of line break.
    return f"{line.getvalue()[:-2]}\n".encode()
