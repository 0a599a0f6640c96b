"""The networks that PPO builds from a config, and the parts that its variants share."""

from typing import Protocol, TypeVar, cast

from gymnasium import Space
from torch import nn

from tianshou_ext.algorithms.ppo.settings import PPOConfig
from tianshou_ext.nets.distributions import Gaussian, Mixed, distribution_for
from tianshou_ext.nets.heads import GaussianHead, Network, Trunk
from tianshou_ext.nets.layers import MLP, Activation, orthogonal_init
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.actions import ACTION_SPACES, check_action_space

Module = TypeVar("Module", bound=nn.Module)


class Layers(Protocol):
    """The settings that these functions read."""

    @property
    def activation(self) -> Activation: ...

    @property
    def orthogonal_init(self) -> bool: ...


def initialized(module: Module, config: Layers, last_gain: float | None = None) -> Module:
    if config.orthogonal_init:
        orthogonal_init(module, last_gain)
    return module


def actor_head(
    in_size: int, hidden: tuple[int, ...], action_space: Space, config: PPOConfig, layer_norm: bool = False
) -> nn.Module:
    check_action_space(action_space, "PPO", ACTION_SPACES)
    distribution = distribution_for(action_space)
    layers = (in_size, hidden, distribution.size, config.activation)
    if isinstance(distribution, Gaussian | Mixed):
        return initialized(GaussianHead(*layers, config.log_std_init, layer_norm), config, last_gain=0.01)
    return initialized(MLP(*layers, layer_norm=layer_norm), config, last_gain=0.01)


def value_head(in_size: int, hidden: tuple[int, ...], config: Layers, layer_norm: bool = False) -> nn.Module:
    return initialized(MLP(in_size, hidden, 1, config.activation, layer_norm=layer_norm), config, last_gain=1.0)


def _trunk(observation_space: Space, action_space: Space, config: PPOConfig, critic: bool = False) -> Trunk:
    encoder = config.make_encoder(observation_space, action_space, critic)
    return initialized(Trunk(encoder, config.hidden_sizes, config.activation), config)


def build_actor(observation_space: Space, action_space: Space, config: PPOConfig) -> Network:
    trunk = _trunk(observation_space, action_space, config)
    return Network(trunk, actor_head(trunk.out_size, (), action_space, config))


def build_critic(actor: Network, observation_space: Space, action_space: Space, config: PPOConfig) -> Network:
    trunk = (
        cast(Trunk, actor.trunk)
        if config.share_layers
        else _trunk(observation_space, action_space, config, critic=True)
    )
    return Network(trunk, value_head(trunk.out_size, (), config))


def policy_options(observation_space: Space, action_space: Space, config: PPOConfig) -> Values:
    names = ("deterministic_eval", "action_scaling", "action_bound_method")
    spaces = {"observation_space": observation_space, "action_space": action_space}
    return spaces | {"normalize_obs": config.normalize_obs} | {name: getattr(config, name) for name in names}
