"""The settings that a user may want, by purpose. All others are advanced."""

from collections.abc import Iterable

ADVANCED = "advanced"
PURPOSES = {
    "budget": "How long to train.",
    "env": "What to train on.",
    "goal": "What counts as good, and on which data.",
    "start": "What to start from.",
    "machine": "Where to run.",
    "run": "The run itself.",
    ADVANCED: "The recipe chooses these, or their defaults suit most envs.",
}
_COMMON = {
    "budget": ("steps", "max_seconds", "stop_at", "patience", "candidates"),
    "env": ("env_kwargs", "wrappers", "opponents", "finite_horizon", "critic_only"),
    "goal": ("baseline", "limits", "score", "gamma", "eval_env_kwargs", "eval_env"),
    "start": ("start_from", "demonstrations"),
    "machine": ("device", "num_envs", "eval_envs", "vector_env"),
    "run": ("out", "seed", "recipe", "log_info", "callbacks"),
}


def grouped(names: Iterable[str]) -> dict[str, list[str]]:
    """By key of `PURPOSES`."""
    names = list(names)
    groups = {purpose: [name for name in common if name in names] for purpose, common in _COMMON.items()}
    return groups | {ADVANCED: [name for name in names if not any(name in common for common in _COMMON.values())]}
