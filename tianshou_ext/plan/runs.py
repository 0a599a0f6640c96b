"""Each algorithm's own defaults for the settings of a run."""

from dataclasses import dataclass

from tianshou_ext.algorithms.base.settings import Shared
from tianshou_ext.plan.run import OffPolicyRun, RunSettings
from tianshou_ext.settings.declared import Settings, like, setting


@dataclass(frozen=True, kw_only=True)
class DQNRun(OffPolicyRun):
    collect_steps: int = like(RunSettings, "collect_steps", 4)
    batch_size: int = like(RunSettings, "batch_size", 64)
    buffer_size: int = like(OffPolicyRun, "buffer_size", 100_000)
    updates_per_step: float = like(OffPolicyRun, "updates_per_step", 0.25)


@dataclass(frozen=True, kw_only=True)
class PPORun(RunSettings):
    num_envs: int = like(RunSettings, "num_envs", 8)
    collect_steps: int = like(RunSettings, "collect_steps", 1024)
    batch_size: int = like(RunSettings, "batch_size", 64)
    epochs: int = setting(10, "Passes over each collection.", ge=1)

    @property
    def passes(self) -> int:
        return self.epochs


@dataclass(frozen=True, kw_only=True)
class REDQRun(OffPolicyRun):
    eval_every: int = like(RunSettings, "eval_every", 1000)
    checkpoint_every: int = like(RunSettings, "checkpoint_every", 2000)
    warmup_steps: int = like(OffPolicyRun, "warmup_steps", 5000)
    updates_per_step: float = like(OffPolicyRun, "updates_per_step", 20.0)


@dataclass(frozen=True, kw_only=True)
class _WithMemory(Settings):
    prev_action: bool = like(Shared, "prev_action")
    prev_reward: bool = like(Shared, "prev_reward")

    @property
    def previous(self) -> tuple[bool, bool]:
        return self.prev_action, self.prev_reward


@dataclass(frozen=True, kw_only=True)
class RNNSACRun(_WithMemory, OffPolicyRun):
    collect_steps: int = like(RunSettings, "collect_steps", 4)
    checkpoint_every: int = like(RunSettings, "checkpoint_every", 20_000)
    updates_per_step: float = like(OffPolicyRun, "updates_per_step", 0.25)


@dataclass(frozen=True, kw_only=True)
class RecurrentPPORun(_WithMemory, PPORun):
    batch_size: int = like(RunSettings, "batch_size", 256)


@dataclass(frozen=True, kw_only=True)
class MADDPGRun(OffPolicyRun):
    collect_steps: int = like(RunSettings, "collect_steps", 20)
    updates_per_step: float = like(OffPolicyRun, "updates_per_step", 0.05)
    buffer_size: int = like(OffPolicyRun, "buffer_size", 200_000)


@dataclass(frozen=True, kw_only=True)
class MAPPORun(PPORun):
    collect_steps: int = like(RunSettings, "collect_steps", 3200)
    batch_size: int = like(RunSettings, "batch_size", 1600)
