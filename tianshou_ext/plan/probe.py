"""Finding out by trial what an env does not state."""

import warnings

import gymnasium as gym
import numpy as np

from tianshou_ext.envs.generators import Generators
from tianshou_ext.envs.results import checked_reset, unpack_steps
from tianshou_ext.spaces.joint import random_action
from tianshou_ext.spaces.observations import stacker

_EPISODES, _LEAST_STEPS, _MOST_STEPS = 5, 100, 2000


def longest_random_episode(env: gym.Env, seed: int) -> int | None:
    """None if that says little: random play often fails early, so unequal lengths are no limit."""
    rng, stack, lengths, cut = np.random.default_rng(seed), stacker(env.observation_space), list[int](), False
    while (len(lengths) < _EPISODES or sum(lengths) < _LEAST_STEPS) and sum(lengths) < _MOST_STEPS:
        (obs, info), steps, ended = checked_reset(env.reset(seed=None if lengths else seed)), 0, False
        while not ended and sum(lengths) + steps < _MOST_STEPS:
            result = env.step(random_action(env.action_space, stack([obs]), info, rng))
            _, _, terminated, truncated, (info,) = unpack_steps(stack, [result])
            obs, steps, ended, cut = result[0], steps + 1, terminated[0] or truncated[0], cut or truncated[0]
        if ended or not lengths:
            lengths.append(steps)
        if not ended:
            break
    return max(lengths) if cut or len(set(lengths)) == 1 else None


def warn_if_unrepeatable(env: gym.Env, seed: int) -> None:
    """`env` has just been reset with `seed`."""
    generators = Generators(env)
    seeded = generators.objects()
    env.reset()
    if all(any(rng is old for old in seeded) for rng in generators.objects()):
        return
    states = repr(generators.read())
    env.reset(seed=seed)
    env.reset()
    if repr(generators.read()) != states:
        warnings.warn(
            "The env makes a new random generator at every reset, so its episodes do not follow from the run's seed. "
            "Make one only when seed is not None, or set seed_episodes.",
            stacklevel=2,
        )
