"""A policy on disk, with all that is needed to rebuild it and nothing else."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tianshou_ext.algorithms.base.device import resolve_device
from tianshou_ext.algorithms.base.seeding import seeded_init
from tianshou_ext.errors import UsageError
from tianshou_ext.runs.archive import read_archive, write_archive
from tianshou_ext.runs.checkpoint import check_weights
from tianshou_ext.runs.folder import BEST, FINAL, Run
from tianshou_ext.runs.interface import Interface
from tianshou_ext.runs.table import entry_for


@dataclass(frozen=True)
class SavedPolicy:
    algorithm: str
    config: Any
    interface: Interface
    policy: Any
    needs_info: bool
    """Whether the env gave action masks in `info`."""
    step: int
    score: float | None

    def write(self, path: Path) -> None:
        check_weights(self.policy)
        parts = {"config": self.config.to_dict(), "interface": self.interface.to_data()}
        write_archive(path, "policy", vars(self) | parts | {"policy": self.policy.state_dict()})

    @classmethod
    def read(cls, path: str | os.PathLike, best: bool = False, device: str = "cpu") -> "SavedPolicy":
        """From a run folder, or from one of its policy files."""
        path = Path(path)
        if not path.is_file():
            folder, path = path, path / (BEST if best else FINAL)
            if not path.exists():
                folder = Run(folder).path
                reason = "has not been evaluated" if best else "has not reached its first checkpoint"
                raise UsageError(f"There is no {path.name} in {folder}: the run {reason}.")
        with read_archive(path, "policy") as content:
            algorithm = entry_for(content["algorithm"]).algorithm
            config, interface = (
                algorithm.Config.parse(content["config"]),
                Interface.from_data(content["interface"]),
            )
            with seeded_init(0):
                policy = algorithm.build_policy(*interface.policy_spaces(), config)
            policy.load_state_dict(content["policy"])
            policy.to(resolve_device(device)).eval()
            return cls(**content | {"config": config, "interface": interface, "policy": policy})
