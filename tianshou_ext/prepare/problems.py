"""What would be misread in an env, and so keeps a new run from starting."""

import math
from typing import cast

import gymnasium as gym

from tianshou_ext.plan.interface import Interface
from tianshou_ext.spaces.masks import INFO_KEYS, mask_problem
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import Fields, Info, leaves


def _emptiness(space: gym.Space) -> str:
    empty = not any(math.prod(part.shape) for part in leaves(space_tree(space)))
    return f"The observation space {space} is empty. For nothing, use Discrete(1)." if empty else ""


def space_problem(interface: Interface, info: Info) -> str:
    if interface.agents:
        for agent, space in interface.observation_space.items():
            if problem := _emptiness(space):
                return f"For {agent}: {problem}"
        agents = interface.joint().action_space.agents
        problems = [mask_problem(space_tree(interface.observation_space[a.name]), a.space, {}) for a in agents]
        return next((f"For {a.name}, {problem}" for a, problem in zip(agents, problems, strict=True) if problem), "")
    tree = space_tree(interface.observation_space)
    format = interface.action_format()
    if problem := _emptiness(interface.observation_space):
        return problem
    if format and isinstance(tree, dict) and (masks := [tree[key] for key in INFO_KEYS if key in tree]):
        if format.merged and len(format.counts) > 1:
            return "dqn cannot honour a mask on an action of several parts. Use ppo."
        parts = list(cast(Fields, space_tree(format.structured)))
        if (
            isinstance(masks[0], dict)
            and set(masks[0]) <= set(parts)
            and list(masks[0]) != [p for p in parts if p in masks[0]]
        ):
            return f"The parts of the action mask must come in the order of the action's: {', '.join(parts)}."
    return mask_problem(tree, interface.flat_actions(), info)


def wrapper_problem(inner: list[object]) -> str:
    for layer in inner:
        if getattr(layer, "_update_running_mean", False) is not True:
            continue
        if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.vector.NormalizeObservation):
            return (
                "The env is wrapped in NormalizeObservation, whose running statistics would not be saved with the "
                "agent. Remove the wrapper and set normalize_obs, which the auto recipe does."
            )
        if isinstance(layer, gym.wrappers.NormalizeReward | gym.wrappers.vector.NormalizeReward):
            return (
                "The env is wrapped in NormalizeReward, so its scores would drift with the wrapper's statistics and "
                "could not be compared. Remove the wrapper and set return_scaling, which the auto recipe does."
            )
    return ""
