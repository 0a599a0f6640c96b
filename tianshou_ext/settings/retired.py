"""Settings that no longer exist, and what to do in their place."""

from tianshou_ext.errors import UsageError

_ALWAYS_ON = "It is always on now, so leave it out."
RETIRED = {
    "agent_index": _ALWAYS_ON,
    "centered_values": "It is a part of return_scaling now, so set only that.",
    "compile_after": 'Leave it out. compile="auto" decides when to build, and compile=True builds at the start.',
    "plain_prev_action": _ALWAYS_ON,
    "prime_normalizer": _ALWAYS_ON,
    "replanned": "A run keeps that by itself, so leave it out.",
    "reward_scaling": "Set return_scaling=True in its place. alpha and huber_loss_delta are then in the env's units.",
    "separate_grad_clip": _ALWAYS_ON,
    "unit_free_obs": "It is a part of normalize_obs now, so set only that.",
}


def refuse_retired(name: str) -> None:
    if name in RETIRED:
        raise UsageError(f"The setting {name} is retired. {RETIRED[name]}")
