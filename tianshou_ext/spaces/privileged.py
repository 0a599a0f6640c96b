"""Entries of a Dict observation that only the critics see, such as a simulator's true state (Pinto et al. 2018)."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.spaces.observations import children, raw_paths, space_tree, under_own_keys, zeros
from tianshou_ext.tree import Raw, SpaceTree

_USUAL_KEYS = ("critic", "privileged_state")
"""What Isaac Lab, mjlab, rsl_rl and MuJoCo Playground call them."""
_ADDED_KEYS = {"prev_action", "prev_reward"}


def usual_critic_only(space: object) -> tuple[str, ...]:
    """Of a simulator's observations."""
    keys = list(space) if isinstance(space, spaces.Dict) else []
    hidden = tuple(key for key in keys if key in _USUAL_KEYS)
    return hidden if len(hidden) < len(keys) else ()


def for_actor(tree: SpaceTree, critic_only: Sequence[str]) -> SpaceTree:
    """The part of a tree of spaces that an actor sees."""
    if not (critic_only and isinstance(tree, dict)):
        return tree
    hidden = {*critic_only, *(f"key_{key}" for key in critic_only)}
    return {name: part for name, part in tree.items() if name not in hidden}


def check_critic_only(trees: Sequence[SpaceTree], critic_only: Sequence[str]) -> None:
    """`trees` are what each agent's networks would see without it."""
    known = [name for tree in trees if isinstance(tree, dict) for name in tree if name not in _ADDED_KEYS]
    for key in critic_only:
        if key not in known and f"key_{key}" not in known:
            raise unknown("critic_only entry", key, known, "It must be a key of a Dict observation, beside another.")
    seen = [for_actor(tree, critic_only) for tree in trees]
    if critic_only and any(isinstance(tree, dict) and tree.keys() <= _ADDED_KEYS for tree in seen):
        raise UsageError("critic_only names every entry of the observation, so the actor would see nothing.")


def _hidden(space: Space, critic_only: Sequence[str]) -> dict[Any, Space]:
    parts = children(space) if isinstance(space, spaces.Dict) else ()
    return {key: part for _, key, part in parts if str(key) in critic_only}


def placeholders(space: Space, critic_only: Sequence[str]) -> dict[Any, Raw]:
    """What stands in for those entries outside training, under the env's own keys."""
    return {key: under_own_keys(part, zeros(space_tree(part))) for key, part in _hidden(space, critic_only).items()}


def hidden_paths(space: Space, critic_only: Sequence[str]) -> set[str]:
    """Their `raw_paths`."""
    if not isinstance(space, spaces.Dict):
        return set()
    owners = [key for _, key, part in children(space) for _ in raw_paths(part, "")]
    return {path for path, key in zip(raw_paths(space, "obs"), owners, strict=True) if str(key) in critic_only}
