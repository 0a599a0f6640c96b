"""What every algorithm shares: construction from spaces, seeding, statistics and saved state."""

import contextlib
import dataclasses
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, Unpack, cast

import numpy as np
import torch
from gymnasium import Space
from tianshou.algorithm.algorithm_base import Algorithm, TrainingStats
from tianshou.data import ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from tianshou.utils.torch_utils import torch_train_mode
from torch import Tensor

from tianshou_ext.algorithms.base import settings as base
from tianshou_ext.algorithms.base.policy import BasePolicy, TeamPolicy
from tianshou_ext.algorithms.base.recipe import Recipe, Task
from tianshou_ext.engine import seeding
from tianshou_ext.engine.device import resolve_device, reuse_large_blocks
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.engine.steps import StepRunner
from tianshou_ext.envs.goals import ACHIEVED, DESIRED, INTERFACE, has_goals
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.centred import Centred
from tianshou_ext.rewards.hindsight import Hindsight
from tianshou_ext.rewards.late_pay import LatePay
from tianshou_ext.rewards.novelty import Novelty
from tianshou_ext.rewards.scales import Move, Scale
from tianshou_ext.rewards.way import RewardWay
from tianshou_ext.settings.declared import Settings, Values
from tianshou_ext.settings.keywords import AlgorithmKeywords
from tianshou_ext.spaces.actions import ACTION_SPACES, check_action_space
from tianshou_ext.spaces.masks import mask_problem
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import State

_NEED_OUR_LAYERS: Values = {"centered_values": False, "field_decay": 0.0}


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
    policy: BasePolicy

    @staticmethod
    def auto(task: Task) -> Values:
        """The settings that `recipe="auto"` chooses, the run's among them."""
        return {}

    @classmethod
    def _under_recipe(cls, part: type[Settings], settings: Values, *spaces: Space | None) -> Values:
        """`settings` over those of `part` that their `recipe` chooses. With no recipe they stay as they are."""
        settings = dict(settings)
        if Recipe(recipe=settings.pop("recipe", "classic")).recipe == "classic":
            return settings
        return part.pick(cls.auto(Task(spaces[0], spaces[1], given=part.converted(settings)))) | settings

    def __init__(self, policy: BasePolicy, settings: Values, seed: int | None, compile: bool) -> None:
        super().__init__(policy=policy)
        if not (own := getattr(policy, "built_from_spaces", False)):
            for name in _NEED_OUR_LAYERS.keys() & {name for name, value in settings.items() if value}:
                raise UsageError(f"{name} changes the built-in layers, so it needs {type(self).__name__}.from_spaces.")
        settings = ({} if own else _NEED_OUR_LAYERS) | settings
        given = settings
        settings = self._under_recipe(self.Learning, given, policy.observation_space, policy.action_space)
        self._by_recipe = settings.keys() - given.keys()
        self.kept_from_earlier: Values = {}
        """What replaces the recipe's choices, since the weights were learnt under an earlier release's."""
        for name in settings:
            if name in self.Config.hints() and name not in self.Learning.hints():
                raise UsageError(
                    f"{name} belongs to the policy, networks or optimizers, which this constructor takes "
                    f"ready-made. Set it there, or use {type(self).__name__}.from_spaces."
                )
        self.settings = self.Learning.parse(settings)
        seed = seeding.resolve_seed(seed)
        policy.to(policy.runner.device).seed(seed)  # Its own buffers join the networks that it was given.
        policy.runner.compile = compile
        self.rng = seeding.generator(seed, seeding.LEARNING)
        self.runner = StepRunner(self, compile, self.observation_fields if policy.runner.float64 else ())
        self.runner.precision = self.settings.precision
        self.progress: State = {"updates": 0}
        """Counters and other plain values that change while learning. They are saved with the weights."""
        self.gradient_steps = 1
        """How many an off-policy `update` makes."""
        self.imitation = 0.0
        """How much an off-policy `update` imitates the advice in its rows."""
        self.totals = (1, 1)
        """The steps of the run as first planned, and as planned now."""
        self._scheduled: list[Optimizer] | None = None
        self._take_way(self._make_way())
        reuse_large_blocks()

    def _take_way(self, way: RewardWay) -> None:
        self.way = way
        for name, statistics in way.saved.items():
            self.add_module(name, statistics)

    def _make_way(self) -> RewardWay:
        policy, settings = self.policy, self.settings
        agents, seen = (len(policy.team.agents),) if isinstance(policy, TeamPolicy) else (), policy.observation_space
        scale = Centred(settings.gamma, agents) if settings.centered_values else self._make_scale(agents)
        for name in ("share_late_pay", "novelty"):
            if getattr(settings, name) and seen is None:
                raise UsageError(f"{name} needs the policy's observation_space.")
        both, share = (cast(Space, seen), policy.action_space), getattr(settings, "hindsight", 0.0)
        return RewardWay(
            scale,
            settings.reward_clip,
            LatePay(*both) if settings.share_late_pay else None,
            Novelty(settings.novelty, settings.gamma, *both) if settings.novelty else None,
            self._make_hindsight(share) if share else None,
        )

    def _make_hindsight(self, share: float) -> Hindsight:
        space, normalizer = self.policy.observation_space, self.policy.normalizer
        if space is not None and not has_goals(space):
            raise UsageError(f"hindsight needs an env with goals: {INTERFACE}.")
        if normalizer is not None:  # A goal that never varies would read as 0, whatever replaced it.
            normalizer.pooled = (ACHIEVED, DESIRED)
        return Hindsight(share, self.settings.gamma)

    def _apply_settings(self) -> None:
        """Pass on those that its parts carry out."""
        for optimizer in self.optimizers():
            optimizer.field_decay = self.settings.field_decay

    @contextlib.contextmanager
    def as_earlier(self, earlier: Values) -> Iterator[None]:
        """Take these values where the recipe chose, to load an earlier release's checkpoint. An error undoes that."""

        def use(settings: base.Learning, kept: Values, way: RewardWay | None = None) -> None:
            for name in self.way.saved:
                delattr(self, name)
            self.settings, self.kept_from_earlier = settings, kept
            self._take_way(way or self._make_way())
            self._apply_settings()

        before = self.settings, self.kept_from_earlier, self.way
        if kept := self.Learning.pick({name: earlier[name] for name in self._by_recipe & earlier.keys()}):
            use(dataclasses.replace(self.settings, **kept), kept)
        try:
            yield
        except BaseException:
            use(*before)
            raise

    @abstractmethod
    def _make_scale(self, agents: tuple[int, ...]) -> Scale: ...

    @abstractmethod
    def _value_heads(self) -> Sequence[Any]:
        """The built-in layers that give values, the targets' too."""

    def _follow_targets(self, mean: float, square: float, share: float) -> Move | None:
        """Move the centre and the unit towards the latest targets. The critics go on meaning what they meant."""
        if move := self.way.scale.follow(mean, square, share):
            for head in self._value_heads():
                head.rescale(*move)
        return move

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
        settings = cls._under_recipe(cls.Config, dict(keywords), observation_space, action_space)
        options = {name: settings.pop(name) for name in cls._constructor_options if name in settings}
        config, seed, device = cls.Config.parse(settings), seeding.resolve_seed(seed), resolve_device(device)
        if not cls.multi_agent and (problem := mask_problem(space_tree(observation_space), action_space, {})):
            warnings.warn(f"{problem} It is taken as an ordinary observation.", stacklevel=2)
        with seeding.seeded_init(seed):
            policy = cls.build_policy(observation_space, action_space, config)
            parts = cls._build_parts(policy, config)
        for part in (policy, *parts.values()):
            if isinstance(part, torch.nn.Module):
                part.to(device)
        vars(policy)["built_from_spaces"] = True
        compile = device.type == "cuda" if compile == "auto" else compile
        build: Callable[..., Self] = cls
        learning = cls.Learning.pick(config.to_dict())
        algorithm = build(policy=policy, seed=seed, compile=compile, **parts, **options, **learning)
        del vars(policy)["built_from_spaces"]  # It may yet be given to a constructor, beside other networks.
        algorithm._by_recipe = settings.keys() - keywords.keys()
        algorithm._apply_settings()
        return algorithm

    _constructor_options: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> BasePolicy:
        """The policy alone, which is all that a saved agent needs."""

    @classmethod
    @abstractmethod
    def _build_parts(cls, policy: Any, config: Any) -> Values:
        """The constructor's other networks and optimizer factories, by keyword."""

    def _check_no_shared_weights(self, advice: str) -> None:
        trained = [id(p) for optimizer in self.optimizers() for p in optimizer.params]
        if len(set(trained)) < len(trained):
            raise UsageError(f"Networks that {type(self).__name__} trains apart share weights. {advice}")

    @abstractmethod
    def catch_up_critic(self, buffer: ReplayBuffer, batch_size: int, steps: int) -> None:
        """Learn the values of the policy as it is, in about so many gradient steps, and leave the actor alone."""

    def rehearse(self, buffer: ReplayBuffer, batch_size: int) -> None:
        """Start compiling its steps on other cores, if they are not needed at once. Changes nothing."""

    def count_env_steps(self, steps: int) -> None:
        """So many were taken before its first `update`."""

    def check_buffer(self, buffer: ReplayBuffer) -> None:
        """Refuse a buffer that this algorithm could never learn from."""

    def forget_buffer(self) -> None:
        """Call when the next update will get another buffer than the last."""
        self.way.forget_buffer()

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

    def _step_lr_schedulers(self) -> None:
        if self._scheduled is None:
            self._scheduled = [optimizer for optimizer in self.optimizers() if optimizer.scheduler]
        for optimizer in self._scheduled:
            optimizer.advance_schedule()

    def _fetch_means(self, collected: dict[str, list[Tensor]]) -> State:
        """Average each statistic over a burst of steps, with one transfer from the device."""
        if not collected:
            return {}
        means = [values[0] if len(values) == 1 else torch.stack(values).mean(0) for values in collected.values()]
        numbers = [mean.tolist() for mean in means] if means[0].is_cpu else torch.stack(means).tolist()
        fetched = dict(zip(collected, numbers, strict=True))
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
        with self.way.changed(indices, rewards):
            yield Rows(buffer), indices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.runner.forget()
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> State:
        return {"rng": seeding.generator_state(self.rng), "progress": dict(self.progress)}

    def set_extra_state(self, state: State) -> None:
        seeding.restore_generator(self.rng, state["rng"])
        self.progress = dict(state["progress"])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise UsageError("assign=True would detach the optimizers from their parameters.")
        return super().load_state_dict(dict(state_dict), strict)  # Tianshou's method pops a key.
