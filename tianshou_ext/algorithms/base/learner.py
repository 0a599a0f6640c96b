"""The base class of the seven algorithms."""

import contextlib
import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, Unpack

import numpy as np
import torch
from gymnasium import Space
from tianshou.algorithm.algorithm_base import Algorithm, TrainingStats
from tianshou.data import ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from tianshou.utils.torch_utils import torch_train_mode
from torch import Tensor

from tianshou_ext.algorithms.base import settings as base
from tianshou_ext.algorithms.base.construction import Construction, under_recipe
from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.algorithms.base.rewards import make_reward_pipeline
from tianshou_ext.engine import seeding
from tianshou_ext.engine.device import resolve_device, reuse_large_blocks
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.engine.steps import StepRunner
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.popart import Rescaling
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import AlgorithmKeywords
from tianshou_ext.spaces.actions import ACTION_SPACES, check_action_space
from tianshou_ext.spaces.masks import network_space
from tianshou_ext.spaces.privileged import check_critic_only
from tianshou_ext.store.state_dicts import FORMAT_VERSION, upgrade_in_place
from tianshou_ext.tree import State


class Learner(Algorithm, ABC):
    Learning: ClassVar[type[base.Learning]]
    """The settings that the constructor takes."""
    Config: ClassVar[type[base.Learning]]
    """The settings that `from_spaces` takes."""
    Stats: ClassVar[type[TrainingStats]]
    multi_agent: ClassVar[bool] = False
    too_large: ClassVar[str] = ""
    """What else to try when a run cannot fit in memory."""
    one_choice: ClassVar[bool] = False
    """Whether the choices in a Tuple or Dict action must merge into one."""
    observation_fields: ClassVar[tuple[str, ...]] = ("obs", "obs_next")
    """The fields of its batches that hold observations. They stay in float64 where the policy's do."""
    constructor_options: ClassVar[tuple[str, ...]] = ()
    """Keywords of `from_spaces` that are no settings, and go to the constructor."""
    policy: BasePolicy

    @staticmethod
    def auto(task: Task) -> Values:
        """The settings that `recipe="auto"` chooses, the run's among them."""
        return {}

    def __init__(self, policy: BasePolicy, settings: Values, seed: int | None, compile: bool) -> None:
        super().__init__(policy=policy)
        if not policy.has_built_in_critics:
            if settings.get("field_decay"):
                raise UsageError(
                    f"field_decay changes the built-in layers, so it needs {type(self).__name__}.from_spaces."
                )
            settings = settings | {"field_decay": 0.0}
        settings = under_recipe(type(self), self.Learning, settings, policy.observation_space, policy.action_space)
        for name in settings:
            if name in self.Config.hints() and name not in self.Learning.hints():
                raise UsageError(
                    f"{name} belongs to the policy, networks or optimizers, which this constructor takes "
                    f"ready-made. Set it there, or use {type(self).__name__}.from_spaces."
                )
        self.settings = self.Learning.parse(settings)
        self.config = self.settings
        """The same, with those of the networks if `from_spaces` built them."""
        self.construction: Construction | None = None
        seed = seeding.resolve_seed(seed)
        policy.to(policy.runner.device).seed(seed)  # Its own buffers join the networks that it was given.
        policy.runner.compile = compile
        self.rng = seeding.generator(seed, seeding.LEARNING)
        self.runner = StepRunner(
            self, compile, ("draws", "terms", *(self.observation_fields if policy.runner.float64 else ()))
        )
        self.runner.precision = self.settings.precision
        self.progress: State = {"updates": 0}
        """Counters and other plain values that change while learning. They are saved with the weights."""
        self.gradient_steps = 1
        """How many gradient steps an off-policy `update` makes."""
        self.imitation = 0.0
        """The weight of the imitation loss in an off-policy `update`."""
        self.totals = (1, 1)
        """The steps of the run as first planned, and as planned now."""
        self.reward_pipeline = make_reward_pipeline(policy, self.settings)
        for name, stage in self.reward_pipeline.saved.items():
            self.add_module(name, stage)
        reuse_large_blocks()

    @abstractmethod
    def _value_heads(self) -> Sequence[Any]:
        """The built-in layers that give values, the targets' too."""

    def _follow_targets(self, mean: float, square: float, rate: float) -> Rescaling | None:
        """PopArt's step: move the shift and the scale towards the latest targets, and keep the critics' outputs."""
        if rescaling := self.reward_pipeline.popart.follow(mean, square, rate):
            for head in self._value_heads():
                head.rescale(*rescaling)
        return rescaling

    @classmethod
    def check_actions(cls, action_space: Space) -> None:
        """Refuse what it cannot drive, before any env is stepped. A team's actions are checked as it is built."""
        if not cls.multi_agent:
            check_action_space(action_space, cls.__name__, ACTION_SPACES)

    @classmethod
    def from_spaces(
        cls,
        observation_space: Space,
        action_space: Space,
        *,
        seed: int | None = None,
        device: str | torch.device = "auto",
        compile: bool | Literal["auto"] = "auto",
        **keywords: Unpack[AlgorithmKeywords],
    ) -> Self:
        """Build the policy, networks and optimizers for an env's spaces. `compile="auto"` is on for CUDA alone."""
        seed = seeding.resolve_seed(seed)
        return Construction(
            observation_space, action_space, seed, resolve_device(device), compile, dict(keywords)
        ).build(cls)

    def with_networks(self, saved: Values) -> Self:
        """A new algorithm, if the auto recipe chose other networks for this one than those settings. Else itself."""
        if self.construction is None:
            return self
        construction = self.construction.with_networks(self.config, saved)
        if construction is self.construction:
            return self
        return dataclasses.replace(construction, device=self.runner.device).build(type(self))

    def become(self, other: Self) -> None:
        """Take over all the parts of `other`. Collectors and trainers that hold this one or its policy go on."""
        policy = self.policy
        for own, new in ((policy, other.policy), (self, other)):
            own.__dict__ = dict(vars(new))
            own.runner.owner = own
        self.policy = policy

    @classmethod
    def build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> BasePolicy:
        """The policy alone, which is all that a saved agent needs."""
        if config.critic_only:
            tree: Any = network_space(observation_space, action_space)
            check_critic_only(list(tree["agents"].values()) if cls.multi_agent else [tree], config.critic_only)
        policy = cls._build_policy(observation_space, action_space, config)
        policy.standardize_only(config.standardizes)
        return policy

    @classmethod
    @abstractmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> BasePolicy: ...

    @classmethod
    @abstractmethod
    def build_parts(cls, policy: Any, config: Any) -> Values:
        """The constructor's other networks and optimizer factories, by keyword."""

    def _check_no_shared_weights(self, remedy: str) -> None:
        trained = [id(p) for optimizer in self.optimizers() for p in optimizer.params]
        if len(set(trained)) < len(trained):
            raise UsageError(f"Networks that {type(self).__name__} trains apart share weights. {remedy}")

    @abstractmethod
    def pretrain_critic(self, buffer: ReplayBuffer, batch_size: int, steps: int) -> None:
        """Learn the values of the policy as it is, in about so many gradient steps, and leave the actor alone."""

    def protect_clone(self, collections: float) -> None:
        """Call after fitting the policy to an expert, so that the collections to come do not undo that by accident."""

    def count_env_steps(self, steps: int) -> None:
        """Count the env steps that were taken before the first `update`."""

    def check_buffer(self, buffer: ReplayBuffer) -> None:
        """Refuse a buffer that this algorithm could never learn from."""

    def forget_buffer(self) -> None:
        """Call when the next update will get another buffer than the last."""
        self.reward_pipeline.forget_buffer()
        if self.runner.reads is not None:
            self.runner.forget()

    def optimizers(self) -> list[Optimizer]:
        return [module for module in self.modules() if isinstance(module, Optimizer)]

    def stat_names(self) -> list[str]:
        """The keys of an update's `get_loss_stats_dict()`."""
        return [name for name in self.Stats.__dataclass_fields__ if name not in TrainingStats.__dataclass_fields__]

    def _learning_mode(self) -> contextlib.AbstractContextManager[object]:
        if not self.policy.is_within_training_step:
            raise UsageError(
                "update() must run inside a training step. Without a trainer, wrap collecting and updating "
                "in `with tianshou.utils.torch_utils.policy_within_training_step(algorithm.policy):`."
            )
        return contextlib.nullcontext() if self.training and self.policy.training else torch_train_mode(self)

    @functools.cached_property
    def _scheduled(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers() if optimizer.scheduler]

    def _step_lr_schedulers(self) -> None:
        for optimizer in self._scheduled:
            optimizer.advance_schedule()

    def _means(self, outputs: dict[str, np.ndarray]) -> State:
        """Each statistic's average over the calls that gave it."""
        fetched = {
            name: sum(values.tolist()) / len(values) if values.ndim == 1 else values.mean(0).tolist()
            for name, values in outputs.items()
        }
        for name, value in fetched.items():
            if not math.isfinite(sum(value) if isinstance(value, list) else value):
                raise TrainingError(
                    f"{name} is {value} at gradient step {self.progress['updates']}. "
                    "Lower lr, set max_grad_norm, or scale the rewards and observations down."
                )
        return fetched

    # Tianshou's wrapper algorithms sample by themselves, call this, and then `_update_with_batch`.

    def _preprocess_batch(
        self, batch: RolloutBatchProtocol, buffer: ReplayBuffer, indices: np.ndarray
    ) -> RolloutBatchProtocol:
        self._sampled = (buffer, indices, np.array(batch.rew))
        return batch

    @contextlib.contextmanager
    def _as_sampled(self) -> Iterator[tuple[Rows, np.ndarray]]:
        """The buffer and the indices that a wrapper drew, with the rewards that it gave them."""
        buffer, indices, rewards = vars(self).pop("_sampled")
        with self.reward_pipeline.changed(rows := Rows(buffer), indices, rewards):
            yield rows, indices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.runner.forget()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        upgrade_in_place(state_dict, prefix, self)
        self.runner.forget()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> State:
        return {"rng": seeding.generator_state(self.rng), "progress": dict(self.progress), "format": FORMAT_VERSION}

    def set_extra_state(self, state: State) -> None:
        seeding.restore_generator(self.rng, state["rng"])
        self.progress = dict(state["progress"])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise UsageError("assign=True would detach the optimizers from their parameters.")
        return super().load_state_dict(dict(state_dict), strict)  # Tianshou's method pops a key.
