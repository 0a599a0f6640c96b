"""Run folders of every released format still open whole.

The folders in formats/ are never rewritten. Running this file adds those of a new FORMAT_VERSION.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_identical
from test_survival import RUNS, train

import tianshou_ext as tx
from tianshou_ext.runs.archive import FORMAT_VERSION, read_archive
from tianshou_ext.runs.plan import read_config

FORMATS = Path(__file__).with_name("formats")
STEPS = 64


def first_actions(folder):
    config = read_config(folder / "config.toml")
    obs, info = tx.make_env(config["env"], **config["env_kwargs"]).reset(seed=0)
    action = tx.load(folder).act(obs, info=info)
    return np.ravel(list(action.values()) if isinstance(action, dict) else action).tolist()


def saved_state(folder):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        if isinstance(value, Iterator | list | tuple):
            return dict(enumerate(map(whole, value)))
        return value

    with read_archive(folder / "checkpoint.npz", "checkpoint") as content:
        return whole({key: content[key] for key in ("algorithm", "buffer", "counters")})


@pytest.mark.parametrize("algorithm", RUNS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_old_run_acts_as_it_did_and_resumes(version, algorithm):
    old, folder = FORMATS / str(version) / algorithm, Path("run")
    shutil.copytree(old, folder)
    assert first_actions(folder) == pytest.approx(json.loads((old / "actions.json").read_text()), abs=1e-5)
    tx.resume(folder)  # It is at its end, so this only loads and saves.
    assert_identical(saved_state(old), saved_state(folder))
    before, after = tx.Run(old).metrics()["step"], tx.resume(folder, steps=2 * STEPS).metrics()["step"]
    assert after[: len(before)].tolist() == before.tolist()
    assert after[-1] == 2 * STEPS


if __name__ == "__main__":
    for algorithm in RUNS:
        folder = train(algorithm, FORMATS / str(FORMAT_VERSION) / algorithm, steps=STEPS, checkpoint_every=0).path
        (folder / "actions.json").write_text(json.dumps(first_actions(folder)))
        shutil.rmtree(folder / "tensorboard")
        (folder / ".lock").unlink(missing_ok=True)
