"""Finding out by trial what an env does not state."""

import contextlib
import copy
import math
import random
import time
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import AECEnv

from tianshou_ext.algorithms.base.recipe import LONGEST_PROBE
from tianshou_ext.collect.episodes import Episode, Players, Watch, play_episodes
from tianshou_ext.collect.stepping import NativeStepper, PlainStepper, Starts
from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.envs.generators import Generators
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.players import RandomPlayer
from tianshou_ext.envs.results import Steps, checked_reset
from tianshou_ext.envs.several.seats import RETURNS, SeatEnv
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import RUN_STOPPED, UsageError
from tianshou_ext.plan.deadline import Observed
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.observations import space_tree, stacker
from tianshou_ext.tree import Info, Raw, Tree, leaves, without_tensors

_EPISODES, _LEAST_STEPS, MOST_STEPS = 5, 100, LONGEST_PROBE
_RESETS, _GLANCE, _SOON, _GAMES = 4, 10, 100, 30
_TIMED_STEPS, _TIMED_SECONDS = 200, 0.3
_MOST_FIELDS = 1024
"""A larger array, such as an image, is not searched for a clock."""


class RandomPlay:
    """Random episodes, for at most so many steps in all, and until a time on the clock of `time.monotonic`."""

    def __init__(self, env: gym.Env | NativeEnvs, seed: int, most_steps: int, until: float = math.inf) -> None:
        self.env, self.seed, self.most_steps, self.steps, self._until = env, seed, most_steps, 0, until
        self.stepper = NativeStepper(env, plain=True) if isinstance(env, NativeEnvs) else PlainStepper([env])
        player = RandomPlayer(env.observation_space, env.action_space)
        self.players = Players([player] * self.stepper.count, np.random.default_rng(seed))

    @property
    def left(self) -> int:
        return self.most_steps - self.steps if time.monotonic() < self._until else 0

    def episodes(self, seed: int | None, most_steps: int = MOST_STEPS, watch: Watch | None = None) -> list[Episode]:
        """One, or in a vector env a few side by side. Each takes at least a step."""
        most, seeds = min(most_steps, self.left), [seed] * min(self.stepper.count, _EPISODES)
        try:
            played = play_episodes(self.players, self.stepper, seeds, lambda n: n >= most or not self.left, watch=watch)
        except UsageError:
            raise
        except Exception as error:
            error.add_note(f"{RUN_STOPPED} before it began, in the random play by which it gets to know the env.")
            raise
        self.steps += max(episode.length for episode in played)
        return played


def observed_episodes(play: RandomPlay) -> list[Observed]:
    """A few whole ones if the steps allow, and at least the start of a second."""
    stack, seen = stacker(play.env.observation_space), dict[Episode, list[np.ndarray]]()

    def watch(episode: Episode, obs: Raw, *_: Raw) -> None:
        parts = [part.ravel() for part in leaves(stack([obs])) if part.size <= _MOST_FIELDS]
        seen.setdefault(episode, []).append(np.concatenate([[], *parts]))

    while len(seen) < 2 or (play.left > 0 and (len(seen) < _EPISODES or play.steps < _LEAST_STEPS)):
        play.episodes(None if seen else play.seed, watch=watch)
    return [Observed(episode, np.array(rows)) for episode, rows in seen.items()]


def field_bounds(space: gym.Space) -> np.ndarray:
    """[2, field], for the fields of `observed_episodes`."""
    parts = [part for part in leaves(space_tree(space)) if math.prod(part.shape) <= _MOST_FIELDS]
    bounds = [_bounds(part).reshape(2, -1) for part in parts]
    return np.hstack([np.zeros((2, 0)), *bounds])


def _bounds(space: Any) -> np.ndarray:
    if isinstance(space, gym.spaces.Box):
        return np.array([space.low, space.high], np.float64)
    counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 2)
    first = np.zeros(space.shape) + getattr(space, "start", 0)
    return np.array([first, first + counts - 1])


def longest_episode(episodes: Sequence[Episode]) -> int | None:
    """Of random ones. None if that says little: random play often fails early, so unequal lengths are no limit."""
    if episodes[0].cut and episodes[0].length == MOST_STEPS:
        return MOST_STEPS
    lengths = [episode.length for episode in episodes if not episode.cut]
    cuts = [episode.length for episode in episodes if episode.truncated]
    equal = len(set(lengths)) == 1 and (len(lengths) > 1 or cuts)
    return max(lengths) if equal or (len(cuts) > 1 and set(cuts) == {max(lengths)}) else None


def pays_alike(play: RandomPlay) -> bool:
    """Whether random episodes all run to their limit with one reward for every step. Most envs say no at a glance."""
    paid = set[float]()
    for attempt in range(_EPISODES):
        (episode,) = play.episodes(play.seed + attempt, MOST_STEPS if attempt else _GLANCE)
        paid |= set(episode.rewards)
        if len(paid) > 1 or episode.terminated or (attempt == 1 and episode.cut):
            return False
        if play.left <= 0:
            return attempt > 0
    return True


def pays_for_living(play: RandomPlay) -> bool:
    """Whether random play soon ends an episode, and most of its steps until then are paid."""
    paid, ended = list[float](), False
    while (left := min(play.left, _EPISODES * _SOON - play.steps)) > 0:
        (episode,) = play.episodes(play.seed + play.steps, min(left, _SOON))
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
    players, timed = RandomPlay(env, seed, 0).players, _Timed(env)
    with contextlib.suppress(_Enough):
        play_episodes(players, timed, [seed, *[None] * (_TIMED_STEPS + 1)], MOST_STEPS)
    return float(np.mean(timed.took[1:]))


def random_observations(play: RandomPlay) -> Tree | None:
    seen = list[Raw]()

    def watch(episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
        if action is not None:
            seen.append(copy.deepcopy(obs))

    while play.left > 0:
        play.episodes(None if seen else play.seed, watch=watch)
    return stacker(play.env.observation_space)(seen) if seen else None


def _first_seat(game: AECEnv) -> SeatEnv:
    return SeatEnv(game, game.possible_agents[:1], dict.fromkeys(game.possible_agents[1:], RANDOM), plays_out=True)


def game_moves(game: AECEnv, seed: int, until: float) -> float:
    """How many one seat makes in a random game, on average."""
    play = RandomPlay(_first_seat(game), seed, MOST_STEPS, until)
    games = play.episodes(seed)
    while len(games) < _GAMES and play.left > 0:
        games += play.episodes(None)
    return float(np.mean([game.length for game in games]))


def is_cooperative(game: AECEnv, seed: int, until: float = math.inf) -> bool:
    """Whether random games pay all the seats alike, and sometimes pay at all. One that does not settles it."""
    play, paid = RandomPlay(_first_seat(game), seed, MOST_STEPS, until), set[float]()
    while play.left > 0 and len(paid) < 3:
        (episode,) = play.episodes(None if play.steps else seed)
        if len(returns := set(episode.info.get(RETURNS, ()))) > 1:
            return False
        paid |= returns | set(episode.rewards)
    return len(paid) > 1 and paid != {0.0, 0.5}  # Half a point each is a draw.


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
