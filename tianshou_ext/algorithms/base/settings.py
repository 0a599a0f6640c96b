"""Settings that several algorithms share.

Each algorithm has a `Learning` subclass, which its constructor takes as keywords, and a `Config`
subclass of that, which adds what `from_spaces` needs to build the networks and optimizers.
"""

from dataclasses import dataclass
from typing import Literal

from gymnasium import Space, spaces
from tianshou.algorithm.optim import AdamOptimizerFactory

from tianshou_ext.engine.precision import Precision
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.encoders import Encoder, is_byte_grid
from tianshou_ext.nets.normalizer import helps_built_in_encoder
from tianshou_ext.nets.own_encoder import OwnEncoder
from tianshou_ext.nets.recurrent import RNNKind
from tianshou_ext.settings.declared import Settings, Shapes, setting
from tianshou_ext.settings.own import Code, code_setting, names_setting
from tianshou_ext.settings.references import find
from tianshou_ext.spaces.masks import network_space
from tianshou_ext.spaces.privileged import for_actor


@dataclass(frozen=True, kw_only=True)
class Learning(Settings):
    gamma: float = setting(0.99, "Discount per step.", ge=0, le=1)
    max_grad_norm: float | None = setting(None, "Clip the gradient's norm to this.", gt=0)
    reward_clip: float | None = setting(
        None, "Learn from rewards clipped to plus or minus this. Logged returns are not clipped.", gt=0
    )
    return_scaling: bool = setting(
        False,
        "Normalise the values that critics learn, so that the rewards' unit does not matter (PopArt).",
        Shapes.NETWORKS,
    )
    share_late_pay: bool = setting(
        False,
        "Where long episodes get their reward only at the end, learn each step's share of it (return decomposition).",
        Shapes.START,
    )
    remove_outside_noise: bool = setting(
        False,
        "Take out of the rewards what is predicted by the observation fields that no action moves.",
        Shapes.START,
    )
    novelty: float | Literal["auto"] = setting(
        0.0,
        "Weight of a fading bonus for rarely seen observations. auto: only while rewards give nothing to follow.",
        Shapes.START,
        ge=0,
    )
    field_decay: float = setting(
        0.0,
        "How fast the networks drop observation fields that do not help, relative to lr.",
        ge=0,
        le=1,
    )
    precision: Precision = setting(
        "float32",
        "Of an update's products between hidden layers. tf32 needs CUDA, and bfloat16 hardware that has it.",
    )

    @property
    def reads_state(self) -> bool:
        """Whether the observations must hold a multi-agent env's `state()`."""
        return False

    def rows_per_update(self, batch_size: int) -> int:
        """How many rows the networks see at once, at the least."""
        return batch_size


@dataclass(frozen=True, kw_only=True)
class OffPolicyLearning(Learning):
    n_step: int = setting(1, "Steps of real reward in a target before it bootstraps.", ge=1, le=100_000)
    cut_n_step: bool = setting(
        False,
        "End an n-step return at the first action that the current policy would not take.",
    )
    huber_loss_delta: float | None = setting(
        None, "Threshold of the Huber loss on TD errors. none: squared error.", gt=0
    )


@dataclass(frozen=True, kw_only=True)
class GoalLearning(OffPolicyLearning):
    hindsight: float = setting(
        0.0,
        "On an env with goals, the share of a batch whose goal is replaced by one that its episode reached.",
        Shapes.START,
        ge=0,
        le=1,
    )

    def check(self) -> None:
        super().check()
        if self.hindsight and self.share_late_pay:
            raise UsageError("hindsight and share_late_pay would both replace the rewards. Choose one.")
        if self.hindsight and self.remove_outside_noise:
            raise UsageError("hindsight replaces the goals that remove_outside_noise would predict from. Choose one.")


@dataclass(frozen=True, kw_only=True)
class Networks(Settings):
    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", Shapes.NETWORKS, ge=1)
    lr: float = setting(3e-4, "Adam's learning rate.", gt=0)
    normalize_obs: bool = setting(
        False, "Standardise Box observations by their running mean and standard deviation.", Shapes.NETWORKS
    )
    encoder: Code | None = code_setting(
        "A function from the observation space to your own first layers.", Shapes.LEARNING
    )
    critic_only: tuple[str, ...] = names_setting(
        "Keys of a Dict observation that the critics see, and the actor and the trained agent do not.", Shapes.NETWORKS
    )

    def standardizes(self, space: spaces.Box) -> bool:
        """Whether `normalize_obs` covers such a part of an observation. A user's encoder gets integers as they are."""
        return helps_built_in_encoder(space) and (self.encoder is None or space.dtype.kind == "f")


@dataclass(frozen=True, kw_only=True)
class SoloNetworks(Networks):
    """The network settings of the single-agent algorithms."""

    waves: int = setting(
        0,
        "Show the networks so many sines and cosines of the vector fields too, to tell nearby places apart.",
        Shapes.NETWORKS,
        ge=0,
        le=1024,
    )
    board_channels: int = setting(
        0,
        "For a grid of 5 to 15 cells a side, so many 4 x 4 filters that see its edges. 0: 16 of 3 x 3 that do not.",
        Shapes.NETWORKS,
        ge=0,
        le=1024,
    )
    cell_bits: bool = setting(
        False,
        "Read a grid of bytes, of 5 to 15 cells a side, bit by bit, so that codes such as 5 and 6 look unlike.",
        Shapes.NETWORKS,
    )

    def standardizes(self, space: spaces.Box) -> bool:
        return super().standardizes(space) and not (self.cell_bits and is_byte_grid(space))

    def make_encoder(
        self, observation_space: Space, action_space: Space, critic: bool = False
    ) -> "Encoder | OwnEncoder":
        """A new encoder for an actor or a `critic`: the built-in one, or the user's."""
        tree = for_actor(network_space(observation_space, action_space), () if critic else self.critic_only)
        if self.encoder is None:
            return Encoder(tree, waves=self.waves, board=self.board_channels, bits=self.cell_bits)
        if part := next((name for name in ("waves", "board_channels", "cell_bits") if getattr(self, name)), ""):
            raise UsageError(f"{part} is a part of the built-in encoder, which your encoder replaces. Choose one.")
        return OwnEncoder(find(self.encoder, "encoder"), observation_space, tree)


@dataclass(frozen=True, kw_only=True)
class Shared(Settings):
    """A catalogue, never a base class. An algorithm takes what it needs with `like(Shared, name)`."""

    tau: float = setting(0.005, "How far the target networks move per update.", gt=0, le=1)
    alpha: float | Literal["auto"] = setting(
        "auto", "Temperature: a fixed value, or auto to tune it to the target entropy.", ge=0
    )
    initial_alpha: float | None = setting(
        1.0, "Where a tuned temperature starts. none: at 0.01 of PopArt's scale.", Shapes.START, gt=0
    )
    alpha_lr: float | None = setting(None, "Learning rate of the temperature. none: the actor's.", gt=0)
    target_entropy: float | None = setting(
        None, "Entropy that the temperature aims for. none: chosen from the action space."
    )
    centered_entropy: bool = setting(
        False,
        "Values count only the entropy above its target, so that it is no reward or cost for staying alive.",
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the critics' hidden layers. none: hidden_sizes.", Shapes.NETWORKS, ge=1
    )
    actor_lr: float | None = setting(None, "The actor's learning rate. none: lr.", gt=0)
    critic_lr: float | None = setting(None, "The critics' learning rate. none: lr.", gt=0)
    deterministic_eval: bool = setting(True, "Outside training, take the likeliest action, not a sample.")
    action_scaling: bool = setting(True, "Stretch Box actions from [-1, 1] to the space's bounds.", Shapes.NETWORKS)
    layer_norm: bool = setting(
        False, "LayerNorm in the hidden layers of the networks that give Q-values.", Shapes.NETWORKS
    )
    unit_weights: bool = setting(
        False, "Keep the weights into each unit before a LayerNorm at length 1.", Shapes.NETWORKS
    )
    action_copies: int = setting(
        1,
        "How often a critic gets a Box action, to weigh against its other inputs.",
        Shapes.NETWORKS,
        ge=1,
        le=1000,
    )
    sequence_length: int = setting(16, "Steps in a training sequence: how far back gradients reach.", ge=1, le=100_000)
    encoder_sizes: tuple[int, ...] = setting((64,), "Widths of the layers before the memory.", Shapes.NETWORKS, ge=1)
    rnn: RNNKind = setting("lstm", "Kind of memory. On CPU, torch has a fused kernel for lstm only.", Shapes.NETWORKS)
    rnn_size: int = setting(64, "Width of the memory.", Shapes.NETWORKS, ge=1)
    rnn_layers: int = setting(1, "Depth of the memory.", Shapes.NETWORKS, ge=1, le=1000)
    memory_norm: bool = setting(False, "LayerNorm on the memory's output.", Shapes.NETWORKS)
    skip_memory: bool = setting(
        False,
        "The heads also see the observation itself, round the encoder and the memory.",
        Shapes.NETWORKS,
    )
    share_parameters: bool = setting(
        False, "Agents with equal spaces whose names differ only in a final number share networks.", Shapes.NETWORKS
    )
    use_state: bool = setting(False, "The critics see the env's state() in place of all observations.", Shapes.NETWORKS)
    prev_action: bool = setting(True, "Show the networks the previous action.", Shapes.NETWORKS)
    prev_reward: bool = setting(True, "Show the networks the previous reward. act() then needs it.", Shapes.NETWORKS)


def own_or(own: tuple[int, ...] | None, otherwise: tuple[int, ...]) -> tuple[int, ...]:
    """`own` unless it is None. An empty tuple counts as given: it means no layers."""
    return otherwise if own is None else own


def adam_pair(lr: float, actor_lr: float | None, critic_lr: float | None) -> dict[str, AdamOptimizerFactory]:
    """Adam for the actor and for the critic, under the constructors' keywords."""
    rates = {"policy_optim": actor_lr, "critic_optim": critic_lr}
    return {name: AdamOptimizerFactory(lr=rate or lr) for name, rate in rates.items()}
