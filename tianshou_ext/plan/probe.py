"""Finding out by trial what an env does not state."""

import random
import warnings

import gymnasium as gym
import numpy as np

from tianshou_ext.collect.episodes import Players, play_episodes
from tianshou_ext.collect.stepping import PlainStepper
from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.envs.generators import Generators
from tianshou_ext.envs.players import RandomPlayer

_EPISODES, _LEAST_STEPS, _MOST_STEPS = 5, 100, 2000


def longest_random_episode(env: gym.Env, seed: int) -> int | None:
    """None if that says little: random play often fails early, so unequal lengths are no limit."""
    lineup = Players([RandomPlayer(env.observation_space, env.action_space)], np.random.default_rng(seed))
    envs, lengths, cuts = PlainStepper([env]), list[int](), list[int]()
    while (len(lengths) < _EPISODES or sum(lengths) < _LEAST_STEPS) and sum(lengths) < _MOST_STEPS:
        (episode,) = play_episodes(lineup, envs, [None if lengths else seed], _MOST_STEPS - sum(lengths))
        if episode.cut and lengths:
            break
        lengths.append(episode.length)
        cuts += [episode.length] if episode.truncated else []
    return max(lengths) if len(set(lengths)) == 1 or (len(cuts) > 1 and set(cuts) == {max(lengths)}) else None


def warn_if_unrepeatable(env: gym.Env, seed: int) -> None:
    """`env` has just been reset with `seed`."""

    def states() -> str:
        return repr((generators.read(), random.getstate(), np.random.get_state(legacy=False)))

    generators = Generators(env)
    seeded, before, global_before = generators.objects(), random.getstate(), np.random.get_state(legacy=False)
    env.reset()
    untouched = (random.getstate(), repr(np.random.get_state(legacy=False))) == (before, repr(global_before))
    if untouched and all(any(rng is old for old in seeded) for rng in generators.objects()):
        return
    start, outcomes = global_rng_state(), set()
    for _ in range(2):
        restore_global_rng(start)
        env.reset(seed=seed)
        env.reset()
        outcomes.add(states())
    if len(outcomes) > 1:
        warnings.warn(
            "The env seeds or makes a random generator at every reset, so its episodes do not follow from the run's "
            "seed. Do that only when seed is not None, or set seed_episodes.",
            stacklevel=2,
        )
