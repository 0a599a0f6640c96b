"""From a CSV file of a tank's history to an ONNX model, with no simulator. It needs the onnx extra."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import tianshou_ext as tx


def write_history(file: Path) -> None:
    """Stands in for a plant's export: 60 days of a pump that keeps a tank half full, whatever power costs."""
    rng = np.random.default_rng(0)
    rows = []
    level = 50.0
    for time in pd.date_range("2026-03-01", periods=60 * 24, freq="h"):
        tariff = "peak" if 8 <= time.hour < 20 else "night"
        pump = np.clip(5 + 0.2 * (50 - level) + rng.normal(0, 2), 0, 12)  # The random part is what makes logs useful.
        bill = pump * (0.4 if tariff == "peak" else 0.1) + max(20 - level, 0)
        rows.append([time, time.hour, tariff, level, pump, -bill])
        level = np.clip(level + pump - rng.gamma(20, 0.25), 0, 100)
    pd.DataFrame(rows, columns=["time", "hour", "tariff", "level", "pump", "profit"]).to_csv(file, index=False)


with tempfile.TemporaryDirectory() as folder:
    write_history(file := Path(folder, "plant.csv"))
    seen = ["hour", "tariff", "level"]
    logs = tx.read_logs(file, observations=seen, actions=["pump"], reward="profit", time="time", episode_length=48)
print(logs)

run = tx.train("auto", logs)  # It ends with an estimate of the gain over the logged behaviour.
print(tx.load(run).act({"hour": 3, "tariff": "night", "level": 48.0}), tx.report(run))

model = onnxruntime.InferenceSession(tx.export(run)[0])
night = logs.observation_space["tariff"].labels.index("night")  # The model takes a category's index.
print(model.run(["action.pump"], {"obs.hour": [3.0], "obs.tariff": [night], "obs.level": [48.0]}))
