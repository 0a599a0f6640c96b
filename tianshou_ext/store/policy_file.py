"""A policy on disk, with all that is needed to rebuild it and nothing else."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.settings import Learning
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.seeding import seeded_init
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.own_encoder import loose_tensors, restore_loose_tensors
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.public import public_settings
from tianshou_ext.store.archive import read_archive, write_archive
from tianshou_ext.store.checkpoint import check_weights
from tianshou_ext.store.config_file import CONFIG
from tianshou_ext.store.folder import BEST, COPY, FINAL, Run
from tianshou_ext.tree import State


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
    needs_mask: bool = False
    """Whether the env gave them through `action_masks()`, so that its own `info` has none."""
    settings: Values = field(default_factory=dict)
    """Those of the run at the time. The file gets only those that hold no text of the user's."""
    ranges: dict[str, np.ndarray] = field(default_factory=dict)
    """The least and the greatest value of each continuous observation field in training."""
    excess: float = 0.0
    """How far it was beyond the run's limits when it got its score."""

    def write(self, path: Path) -> None:
        check_weights(self.policy)
        parts = {"config": self.config.stored(), "interface": self.interface.to_data()}
        parts["settings"] = public_settings(self.settings)
        write_archive(
            path,
            "policy",
            vars(self) | parts | {"policy": self.policy.state_dict(), "loose": loose_tensors(self.policy)},
        )

    @classmethod
    def read(
        cls, path: str | os.PathLike, best: bool = False, device: str = "cpu", encoder: object = None
    ) -> "SavedPolicy":
        """From a run folder, or from one of its policy files. It imports nothing that they name."""
        content = read_policy(path, best)
        algorithm = entry_for(content["algorithm"]).algorithm
        needed = content["config"]["encoder"]
        if (needed is None) != (encoder is None):
            raise UsageError(
                f"{path} was trained with the encoder {needed}. Pass that as encoder=, or as --encoder."
                if needed
                else f"{path} was trained without an encoder of your own, so give none."
            )
        config = algorithm.Config.parse(content["config"] | {"encoder": encoder})
        interface: Interface = content["interface"]
        with seeded_init(0):
            policy = algorithm.build_policy(*interface.policy_spaces(), config)
        try:
            policy.load_state_dict(content["policy"])
        except RuntimeError as error:
            raise UsageError(f"The weights in {path} do not fit this encoder. They need {needed}. {error}") from error
        restore_loose_tensors(policy, content["loose"])
        policy.to(resolve_device(device)).eval()
        content.update(config=config, policy=policy)
        return cls(**{name: content[name] for name in cls.__dataclass_fields__})


def policy_file(path: str | os.PathLike, best: bool = False) -> Path:
    """`path` if that is a file. In a run folder, the best policy, the one that it delivers, or the final one."""
    if Path(path).is_file():
        return Path(path)
    verdict = None if best or not Path(path, CONFIG).exists() else Run(path).verdict
    name = BEST if best else verdict.policy if verdict and verdict.policy in (BEST, COPY) else FINAL
    if not Path(path, name).exists():
        reasons = {BEST: "has not been evaluated", FINAL: "has not reached its first checkpoint"}
        reason = reasons[name] if best or name == FINAL else f"delivers it. Name another file, such as {FINAL}"
        raise UsageError(f"There is no {name} in {Run(path).path}: the run {reason}.")
    return Path(path, name)


def warn_if_over_limits(file: Path, excess: float) -> None:
    """`excess` is what the file says, from its last evaluation in training. A verdict on it knows better."""
    verdict = Run(file.parent).verdict if (file.parent / CONFIG).exists() else None
    judged = verdict if verdict and (verdict.policy or FINAL) == file.name else None
    within = judged.within_limits if judged else None
    if within is False or (within is None and excess):
        verb = "may break" if judged and within is None else "breaks"
        warnings.warn(f"{file} {verb} the limits that it was trained for.", stacklevel=3)


def read_policy(path: str | os.PathLike, best: bool = False) -> State:
    """A policy file's content in today's format, with no network built."""
    path = policy_file(path, best)
    with read_archive(path, "policy") as content:
        return content | {"interface": Interface.from_data(content["interface"])}
