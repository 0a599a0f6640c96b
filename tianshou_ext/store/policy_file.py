"""A policy on disk, with all that is needed to rebuild it and nothing else."""

import os
from dataclasses import dataclass
from pathlib import Path

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.settings import Learning
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.seeding import seeded_init
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.table import entry_for
from tianshou_ext.store.archive import read_archive, write_archive
from tianshou_ext.store.checkpoint import check_weights
from tianshou_ext.store.folder import BEST, FINAL, Run
from tianshou_ext.store.migrations import upgraded_settings


@dataclass(frozen=True)
class SavedPolicy:
    algorithm: str
    config: Learning
    interface: Interface
    policy: BasePolicy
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
            settings = upgraded_settings(content["algorithm"], content["config"], content["version"])
            config = algorithm.Config.parse(algorithm.Config.pick(settings))
            interface = Interface.from_data(content["interface"])
            with seeded_init(0):
                policy = algorithm.build_policy(*interface.policy_spaces(), config)
            policy.load_state_dict(content["policy"])
            policy.to(resolve_device(device)).eval()
            return cls(
                content["algorithm"],
                config,
                interface,
                policy,
                content["needs_info"],
                content["step"],
                content["score"],
            )
