"""Finding out by trial what an env does not state."""

import contextlib
import copy
import random
import time
import warnings
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import AECEnv

from tianshou_ext.collect.episodes import Players, play_episodes
from tianshou_ext.collect.stepping import PlainStepper, Starts
from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.envs.generators import Generators
from tianshou_ext.envs.players import RandomPlayer
from tianshou_ext.envs.results import Steps, checked_reset
from tianshou_ext.envs.several.seats import RETURNS, SeatEnv
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.tree import Raw, Tree

_EPISODES, _LEAST_STEPS, MOST_STEPS = 5, 100, 2000
_RESETS, _GLANCE, _SOON, _GAMES = 4, 10, 100, 30
_TIMED_STEPS, _TIMED_SECONDS = 200, 0.3


def _random_play(env: gym.Env, seed: int) -> tuple[Players, PlainStepper]:
    player = RandomPlayer(env.observation_space, env.action_space)
    return Players([player], np.random.default_rng(seed)), PlainStepper([env])


def longest_random_episode(env: gym.Env, seed: int, most_steps: int) -> int | None:
    """None if that says little: random play often fails early, so unequal lengths are no limit."""
    playing, lengths, cuts = _random_play(env, seed), list[int](), list[int]()
    while (len(lengths) < _EPISODES or sum(lengths) < _LEAST_STEPS) and sum(lengths) < most_steps:
        (episode,) = play_episodes(*playing, [None if lengths else seed], most_steps - sum(lengths))
        if episode.cut and (lengths or most_steps < MOST_STEPS):
            break
        lengths.append(episode.length)
        cuts += [episode.length] if episode.truncated else []
    equal = len(set(lengths)) == 1 and (len(lengths) > 1 or cuts or most_steps == MOST_STEPS)
    return max(lengths) if equal or (len(cuts) > 1 and set(cuts) == {max(lengths)}) else None


def pays_alike(env: gym.Env, seed: int, most_steps: int) -> bool:
    """Whether random episodes all run to their limit with one reward for every step. Most envs say no at a glance."""
    playing, paid, left = _random_play(env, seed), set[float](), most_steps
    for attempt in range(_EPISODES):
        (episode,) = play_episodes(*playing, [seed + attempt], left if attempt else min(left, _GLANCE))
        paid, left = paid | set(episode.rewards), left - episode.length
        if len(paid) > 1 or episode.terminated or (attempt == 1 and episode.cut):
            return False
        if left <= 0:
            return attempt > 0
    return True


def pays_for_living(env: gym.Env, seed: int, most_steps: int) -> bool:
    """Whether random play soon ends an episode, and most of its steps until then are paid."""
    playing, paid, ended = _random_play(env, seed), list[float](), False
    while (left := min(most_steps, _EPISODES * _SOON) - len(paid)) > 0:
        (episode,) = play_episodes(*playing, [seed + len(paid)], min(left, _SOON))
        paid, ended = paid + episode.rewards, ended or episode.terminated
    return ended and bool(np.median(paid) > 0)


class _Timed(PlainStepper):
    """Counts the time in the env alone, and raises `_Enough` once it has seen enough."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__([env])
        self.took: list[float] = []
        self._resetting = 0.0

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        started, starts = time.perf_counter(), super().reset(ids, kwargs)
        self._resetting = (time.perf_counter() - started) * bool(self.took)
        return starts

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        if len(self.took) > _TIMED_STEPS or sum(self.took[1:]) > _TIMED_SECONDS:
            raise _Enough
        started, steps = time.perf_counter(), super().step(ids, actions)
        self.took.append(time.perf_counter() - started + self._resetting)
        self._resetting = 0.0
        return steps


class _Enough(Exception):
    pass


def step_seconds(env: gym.Env, seed: int) -> float:
    """The first step is left out, since an env may set itself up in it."""
    players, timed = _random_play(env, seed)[0], _Timed(env)
    with contextlib.suppress(_Enough):
        play_episodes(players, timed, [seed, *[None] * (_TIMED_STEPS + 1)], MOST_STEPS)
    return float(np.mean(timed.took[1:]))


def random_observations(env: gym.Env, seed: int, steps: int) -> Tree | None:
    playing, seen = _random_play(env, seed), list[Raw]()
    while len(seen) < steps:
        seeds = [None if seen else seed]
        play_episodes(*playing, seeds, steps - len(seen), watch=lambda _, obs, *__: seen.append(copy.deepcopy(obs)))
    return stacker(env.observation_space)(seen) if seen else None


def _first_seat(game: AECEnv) -> SeatEnv:
    return SeatEnv(game, game.possible_agents[:1], dict.fromkeys(game.possible_agents[1:], RANDOM), plays_out=True)


def game_moves(game: AECEnv, seed: int) -> float:
    """How many one seat makes in a random game, on average."""
    playing, lengths = _random_play(_first_seat(game), seed), list[int]()
    while len(lengths) < _GAMES and sum(lengths) < MOST_STEPS:
        lengths.append(play_episodes(*playing, [None if lengths else seed], MOST_STEPS)[0].length)
    return float(np.mean(lengths))


def is_cooperative(game: AECEnv, seed: int) -> bool:
    """Whether random games pay all the seats alike, and sometimes pay at all. One that does not settles it."""
    playing, steps, paid = _random_play(_first_seat(game), seed), 0, set[float]()
    while steps < MOST_STEPS and len(paid) < 3:
        (episode,) = play_episodes(*playing, [None if steps else seed], MOST_STEPS - steps)
        if len(returns := set(episode.info.get(RETURNS, ()))) > 1:
            return False
        steps, paid = steps + episode.length, paid | returns | set(episode.rewards)
    return len(paid) > 1 and paid != {0.0, 0.5}  # Half a point each is a draw.


def rewinds_when_seeded(env: gym.Env) -> bool:
    """Whether it walks through data from one episode to the next, and goes back to the start at every seed."""

    def after(seed: int | None) -> dict[object, object]:
        obs = copy.deepcopy(checked_reset(env.reset(seed=seed))[0])
        held = ((i, name, value) for i, layer in enumerate(layers(env)) for name, value in vars(layer).items())
        return {(i, name): value for i, name, value in held if isinstance(value, int | np.integer)} | {"obs": obs}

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
