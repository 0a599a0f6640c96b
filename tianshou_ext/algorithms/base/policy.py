"""What every policy shares: masks, normalisation, episode starts and Tianshou's interface."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
from gymnasium import Space, spaces
from tianshou.data import Batch, to_numpy
from torch import Tensor, nn

from tianshou_ext.collect.acting import ArrayPolicy, Decision
from tianshou_ext.collect.ez_greedy import hold
from tianshou_ext.engine import seeding
from tianshou_ext.engine.steps import StepRunner
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.normalizer import ObservationNormalizer
from tianshou_ext.replay.table import CONTINUES, STARTS
from tianshou_ext.spaces.actions import ActionMap, BoundMethod, random_actions
from tianshou_ext.spaces.joint import ACTING, AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import flat_mask, info_masks, mask_size, network_space, split_mask
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.spaces.team import Team
from tianshou_ext.spaces.warp import ActionWarp
from tianshou_ext.store.state_dicts import FORMAT_VERSION, upgrade_in_place
from tianshou_ext.tree import Fields, Info, Raw, State, Tree, from_batch, row_count, stack, take

SQUASHED_REACH = 0.99
"""Further out, tanh is so flat that a policy would not find its way back."""
_START_FLAGS = np.array([STARTS, CONTINUES], np.int8)
_MODELESS = (nn.Linear, nn.Conv2d, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Sequential, nn.ReLU, nn.Tanh)


@functools.lru_cache(8)
def _all_true(count: int) -> np.ndarray:
    return np.ones(count, bool)


class BasePolicy(ArrayPolicy, ABC):
    """Subclasses define `compute`, a tensor function from inputs to actions."""

    deterministic_eval = True
    distribution: Any = None
    """What actions are sampled from. None for a policy that explores around a deterministic action."""
    imitation_limit = math.inf
    """The expert's Box actions are clipped to plus or minus this before they are imitated."""
    label_smoothing = 0.1
    """The share of an expert's discrete choice that is spread over all legal options."""
    has_built_in_critics = False
    """Set while `from_spaces` constructs the algorithm around it."""
    learns_from_repeats = False
    """Whether its learner can learn from ez-greedy exploration, which repeats a random action."""
    hold_chance = 0.0
    """The chance per training step of starting such a repeat."""

    def __init__(
        self,
        action_space: Space,
        observation_space: Space | None,
        normalize_obs: bool,
        action_scaling: bool = True,
        action_bound_method: BoundMethod = "clip",
    ) -> None:
        action_scaling = action_scaling and isinstance(action_space, spaces.Box)
        super().__init__(action_space, observation_space, action_scaling, action_bound_method)
        self.actions = ActionMap(action_space, action_scaling, action_bound_method)
        self.mask_size = mask_size(action_space)
        self.normalizer: ObservationNormalizer | None = None
        if normalize_obs:
            if observation_space is None:
                raise UsageError("normalize_obs needs the policy's observation_space.")
            self.normalizer = ObservationNormalizer(network_space(observation_space, action_space))
        self.runner = StepRunner(self, float64=("obs",) if normalize_obs else ())
        self.seed(0)
        # A list, since setting a module's attribute is slow.
        self._last_decision: list[Decision] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "is_within_training_step":  # Set twice per collection, and a module's own method is slow.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @staticmethod
    def _compile() -> None:
        """Skips seconds of compiling Tianshou's return functions, which nothing here calls."""

    @property
    def mode_matters(self) -> bool:  # type: ignore[override]
        if "_mode_matters" not in vars(self):
            self._mode_matters = any(
                not (type(module).__module__.startswith("tianshou_ext.") or type(module) in _MODELESS)
                and not (isinstance(module, nn.RNNBase) and module.dropout == 0)
                for module in self.modules()
            )
        return self._mode_matters

    @property
    def is_sampling(self) -> bool:
        """Whether acting draws noise now."""
        return self.is_within_training_step or not self.deterministic_eval

    def seed(self, seed: int) -> None:
        self.rng = seeding.generator(seed, seeding.ACTING)
        self.eval_rng = seeding.generator(seed, seeding.EVALUATING)

    def standardize_only(self, wanted: Callable[[spaces.Box], bool]) -> None:
        """Limit `normalize_obs` to the parts of an observation whose space is `wanted`."""
        if self.normalizer is not None:
            self.normalizer.select(wanted)

    def normalized(self, obs: Tree) -> Tree:
        return obs if self.normalizer is None else self.normalizer.forward(obs)

    @abstractmethod
    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        """`act` and other outputs, from `obs` and perhaps `mask`, `noise` and memories."""

    @abstractmethod
    def output(self, inputs: Fields) -> Output:
        """The actor's output for a normalised `obs`. With memory, `obs` is a sequence and `actor` its first state."""

    def mean_or_logits(self, output: Output) -> Tensor:
        """The actor's output as `Columns`: its Box actions without noise, and a logit for each option."""
        return self.distribution.columns(output)

    def imitating(self) -> contextlib.AbstractContextManager[None]:
        """A context for behaviour cloning, which fits `mean_or_logits` to an expert's actions."""
        return contextlib.nullcontext()

    def set_exploration_std(self, std: np.ndarray) -> None:
        """Start a learnt standard deviation from `std`, which has an entry for each of the action's `Columns`."""

    def _observe(self, obs: Tree) -> None:
        """Called with each observation that the policy acts on in training."""
        self.update_normalizer(obs)

    def update_normalizer(self, obs: Tree) -> None:
        if self.normalizer is not None:
            self.normalizer.update(obs)

    def memory_sizes(self) -> dict[str, int]:
        """The inputs of `compute` that it returns, updated, for the next step."""
        return {}

    def recorded_floats(self) -> int:
        """How many floats of memory each buffer row holds."""
        return 0

    def decide(
        self,
        obs: Tree,
        mask: np.ndarray | None,
        state: Fields | None,
        rival: np.random.Generator | None = None,
        act: np.ndarray | None = None,
    ) -> Decision:
        obs, own_mask = split_mask(obs, self.mask_size)
        count = row_count(obs)
        training = self.is_within_training_step and rival is None
        inputs = {"obs": obs}
        record = {}
        # Collectors zero the state when an episode ends and drop it on a reset, which marks the starts.
        started = np.zeros(count, bool) if state is None else state["started"]
        record["start"] = _START_FLAGS.take(started)
        if own_mask is not None:
            inputs["mask"] = flat_mask(own_mask)
            if mask is not None and (inputs["mask"] & ~flat_mask(mask)).any():
                raise UsageError("The action mask in info forbids actions that the one in obs allows. Give one mask.")
        elif mask is not None:
            inputs["mask"] = record["mask"] = flat_mask(mask)
        memories = self.memory_sizes()
        for name, size in memories.items():
            inputs[name] = np.zeros((count, size), np.float32) if state is None else state[name]
        if training:
            self._observe(obs)
        if act is None and self.distribution is not None and (rival or self.is_sampling):
            inputs["noise"] = self.distribution.noise(rival or (self.rng if training else self.eval_rng), count)
        # Evaluation stays eager: its batches shrink as episodes end.
        outputs = self.runner.infer(self.compute, inputs, eager=not training) if act is None else {"act": act}
        new_state = {"started": _all_true(count).copy()}
        for name in memories:
            new_state[name] = outputs.pop(name)
        decision = Decision(outputs.pop("act"), inputs, outputs, new_state, record)
        self._finish(decision, state)
        if training and self.hold_chance and "mask" not in inputs:  # A repeated action might become illegal.
            hold(decision, state, self.hold_chance, self.rng, self.random_actions)
        return decision

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        """Add what a subclass keeps in the state or stores in the buffer."""

    def explore(self, decision: Decision) -> np.ndarray:
        return decision.act

    def random_actions(self, decision: Decision) -> np.ndarray:
        return random_actions(self.rng, self.actions, len(decision.act), decision.inputs.get("mask"))

    def forward(self, batch: Batch, state: Batch | None = None, **kwargs: object) -> Batch:
        """Tianshou's entry: `act`, the next `state`, and what the buffer keeps under `policy`."""
        info = batch.get("info")
        mask = info.get("action_mask") if self.mask_size and isinstance(info, Batch) else None
        decision = self.decide(
            from_batch(batch.obs),
            None if mask is None else np.asarray(mask).reshape(len(mask), -1),
            None if state is None else from_batch(state),
        )
        self._last_decision[:] = [decision]
        return Batch(act=decision.act, state=decision.state, policy=decision.record, **decision.outputs)

    def add_exploration_noise(self, act: Any, batch: Any) -> Any:
        """Explores around the actions that `forward` just gave, within a training step only."""
        if not self._last_decision:
            self.forward(batch)
        decision = self._last_decision.pop()
        decision.act = to_numpy(act)
        return self.explore(decision)

    def map_action(self, act: Tree) -> np.ndarray:
        return self.actions.to_env(act if isinstance(act, np.ndarray) else to_numpy(act))

    def map_action_inverse(self, act: Tree) -> np.ndarray:
        return self.actions.from_env(to_numpy(act))

    def compute_action(self, obs: Raw, info: Info | None = None, state: object = None) -> Raw:
        """The env's action for one observation."""
        if self.memory_sizes():
            raise UsageError(
                "compute_action returns no state, so a recurrent policy would forget. "
                "Call the policy itself and pass its state back in, or use tianshou_ext.load."
            )
        space = self.observation_space
        batch = stack([from_batch(obs)]) if space is None else stacker(space)([obs])
        return self.map_action(self.decide(batch, info_masks([info or {}], self.mask_size), None).act)[0]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.runner.forget()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        upgrade_in_place(state_dict, prefix, self)
        self.runner.forget()  # The state says which parts are standardised, and a recorded step would miss that.
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> State:
        generators = {name: seeding.generator_state(getattr(self, name)) for name in ("rng", "eval_rng")}
        warp = self.actions.warp and [values.tolist() for values in self.actions.warp]
        return generators | {"warp": warp, "format": FORMAT_VERSION}

    def restore_warp(self, state: State) -> None:
        self.actions.warp = state["warp"] and ActionWarp(*map(np.array, state["warp"]))

    def set_extra_state(self, state: State) -> None:
        self.restore_warp(state)
        for name in ("rng", "eval_rng"):
            seeding.restore_generator(getattr(self, name), state[name])


class TeamPolicy(BasePolicy, ABC):
    """The policy of several agents, each of which can also act alone."""

    team: Team
    info_keys = AGENT_INFO_KEYS

    def normalized(self, obs: Any) -> Fields:
        return (
            obs if self.normalizer is None else cast(Fields, self.normalizer.forward(obs)) | {"status": obs["status"]}
        )

    def update_normalizer(self, obs: Tree) -> None:
        if self.normalizer is not None:  # An absent agent's placeholder is no observation.
            acting = obs["status"] == ACTING
            seen = {f"agent_{i}": take(obs["agents"][f"agent_{i}"], acting[:, i]) for i in range(acting.shape[1])}
            self.normalizer.update(cast(Fields, obs) | {"agents": seen})

    def map_action(self, act: Tree) -> np.ndarray:
        """The adapter takes joint actions, with each Box between -1 and 1."""
        return np.asarray(act) if self.actions.warp is None else self.actions.warp.outward(np.asarray(act))

    @abstractmethod
    def raw_action(self, agent: int, obs: Tree) -> Tensor:
        """One agent's logits, or its Box action before `box_action`, from its own raw observation."""

    def box_action(self, raw: Tensor) -> Tensor:
        return raw.tanh()
