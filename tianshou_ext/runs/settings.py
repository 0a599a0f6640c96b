"""The settings of a run, apart from its algorithm's."""

from dataclasses import dataclass

from tianshou_ext.envs.vector import VectorKind
from tianshou_ext.settings import Settings, setting, with_default


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    steps: int = setting(100_000, "Env steps in all, summed over envs, warm-up included.", ge=1)
    seed: int = setting(0, "Decides the weights, the exploration, the batches and the envs.", ge=0, lt=2**32)
    out: str | None = setting(None, "The run folder, new or empty. none: a new one under runs/.")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    compile: bool = setting(False, "Compile the update and acting. Costs time at the start.")
    threads: int | None = setting(None, "Torch's CPU threads. none: 1, or up to 8 for large networks.", ge=1)
    progress: bool = setting(True, "Show a progress bar.")
    env_kwargs: dict = setting({}, "Arguments for the env, as NAME=VALUE.")
    num_envs: int = setting(1, "Envs that collect side by side.", ge=1)
    vector_env: VectorKind = setting("inline", "Where the envs step: this process, subprocesses or Ray.")
    collect_steps: int = setting(1, "Env steps between updates, rounded up to a multiple of num_envs.", ge=1)
    batch_size: int = setting(256, "Transitions per gradient step.", ge=1)
    anneal_lr: bool = setting(False, "Let every learning rate fall linearly to 0 at the last step.")
    eval_every: int = setting(10_000, "Env steps between evaluations. 0: never.", ge=0)
    eval_episodes: int = setting(10, "Episodes per evaluation.", ge=1)
    eval_max_steps: int = setting(30_000, "Cut an evaluation episode after this many steps.", ge=1)
    checkpoint_every: int = setting(50_000, "Env steps between checkpoints. 0: only when the run stops.", ge=0)
    log_every: int = setting(1000, "Env steps between rows of metrics.csv.", ge=1)


@dataclass(frozen=True, kw_only=True)
class OffPolicyRun(RunSettings):
    buffer_size: int = setting(1_000_000, "Transitions that the replay buffer holds.", ge=1)
    warmup_steps: int = setting(1000, "Steps with random actions before learning starts.", ge=0)
    updates_per_step: float = setting(1.0, "Gradient steps per env step.", gt=0)
    prioritized: bool = setting(False, "Sample in proportion to TD error.")
    priority_alpha: float = setting(0.6, "Exponent on the priorities.", gt=0)
    priority_beta: float = setting(0.4, "Exponent on the importance weights.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class RecurrentRun(Settings):
    prev_action: bool = setting(True, "Show the networks the previous action.")
    prev_reward: bool = setting(True, "Show the networks the previous reward. act() then needs it.")


@dataclass(frozen=True, kw_only=True)
class DQNRun(OffPolicyRun):
    collect_steps: int = with_default(RunSettings, "collect_steps", 4)
    batch_size: int = with_default(RunSettings, "batch_size", 64)
    buffer_size: int = with_default(OffPolicyRun, "buffer_size", 100_000)
    updates_per_step: float = with_default(OffPolicyRun, "updates_per_step", 0.25)


@dataclass(frozen=True, kw_only=True)
class REDQRun(OffPolicyRun):
    eval_every: int = with_default(RunSettings, "eval_every", 1000)
    checkpoint_every: int = with_default(RunSettings, "checkpoint_every", 2000)
    warmup_steps: int = with_default(OffPolicyRun, "warmup_steps", 5000)
    updates_per_step: float = with_default(OffPolicyRun, "updates_per_step", 20.0)


@dataclass(frozen=True, kw_only=True)
class RNNSACRun(RecurrentRun, OffPolicyRun):
    collect_steps: int = with_default(RunSettings, "collect_steps", 4)
    checkpoint_every: int = with_default(RunSettings, "checkpoint_every", 20_000)
    updates_per_step: float = with_default(OffPolicyRun, "updates_per_step", 0.25)


@dataclass(frozen=True, kw_only=True)
class MADDPGRun(OffPolicyRun):
    collect_steps: int = with_default(RunSettings, "collect_steps", 20)
    updates_per_step: float = with_default(OffPolicyRun, "updates_per_step", 0.05)
    buffer_size: int = with_default(OffPolicyRun, "buffer_size", 200_000)
    score: str = setting("mean", "Whose return picks the best policy: mean (all agents), an agent, or a name's prefix.")


@dataclass(frozen=True, kw_only=True)
class PPORun(RunSettings):
    num_envs: int = with_default(RunSettings, "num_envs", 8)
    collect_steps: int = with_default(RunSettings, "collect_steps", 1024)
    batch_size: int = with_default(RunSettings, "batch_size", 64)
    epochs: int = setting(10, "Passes over each collection.", ge=1)


@dataclass(frozen=True, kw_only=True)
class RecurrentPPORun(RecurrentRun, PPORun):
    batch_size: int = with_default(RunSettings, "batch_size", 256)
