"""The logs of a run that has no env, and the models that were fitted to them."""

import dataclasses
from pathlib import Path

from tianshou_ext.logs.learnt import LearntEnv
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.interface import Interface
from tianshou_ext.store.archive import read_archive, write_archive

SIMULATOR = "simulator.npz"
_KIND = "simulator"
_SPACES = ("observation_space", "action_space")


def keep_simulator(folder: Path, env: object) -> None:
    """If `env` is one, and the folder lacks it."""
    if isinstance(env, LearntEnv) and not (folder / SIMULATOR).exists():
        logs = {field.name: getattr(env.logs, field.name) for field in dataclasses.fields(Logs)}
        interface = Interface(*(logs.pop(name) for name in _SPACES))
        content = {"logs": logs, "interface": interface.to_data(), "weights": dict(env.models.state_dict())}
        write_archive(folder / SIMULATOR, _KIND, content)


def read_simulator(folder: Path) -> LearntEnv:
    with read_archive(folder / SIMULATOR, _KIND) as content:
        interface = Interface.from_data(content["interface"])
        return LearntEnv(Logs(*(getattr(interface, name) for name in _SPACES), **content["logs"]), content["weights"])
