"""What an env's resets show: whether it walks through data, and whether its seed decides its episodes."""

import copy
import random
import warnings

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.envs.generators import Generators
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.tree import without_tensors

_RESETS = 4


def counters(env: object) -> dict[object, object]:
    """The whole numbers that the env and its wrappers hold. One of them may be its place in a record."""
    held = ((i, name, value) for i, layer in enumerate(layers(env)) for name, value in vars(layer).items())
    return {(i, name): value for i, name, value in held if isinstance(value, int | np.integer)}


def rewinds_when_seeded(env: gym.Env) -> bool:
    """Whether it walks through data from one episode to the next, and goes back to the start at every seed."""

    def after(seed: int | None) -> dict[object, object]:
        obs = copy.deepcopy(without_tensors(checked_reset(env.reset(seed=seed))[0]))
        return counters(env) | {"obs": obs}

    seen = [after(0)]
    places = set(seen[0])
    for seed in [*range(1, _RESETS), *[None] * _RESETS]:  # Seeded, the place is always the same. Else it never is.
        now = after(seed)
        same = {key for key in places if any(data_equivalence(now.get(key), old.get(key)) for old in seen)}
        places, seen = (places - same, [*seen, now]) if seed is None else (same, seen)
        if not places:
            return False
    return True


def warn_if_unrepeatable(env: gym.Env, seed: int) -> None:
    """`env` has just been reset with `seed`."""

    def states() -> str:
        return repr((generators.read(), random.getstate(), np.random.get_state(legacy=False)))

    generators = Generators(env)
    seeded = generators.objects()
    before = random.getstate()
    global_before = np.random.get_state(legacy=False)
    env.reset()
    untouched = (random.getstate(), repr(np.random.get_state(legacy=False))) == (before, repr(global_before))
    if untouched and all(any(rng is old for old in seeded) for rng in generators.objects()):
        return
    start = global_rng_state()
    outcomes = set()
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
