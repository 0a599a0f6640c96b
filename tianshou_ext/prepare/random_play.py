"""Random episodes within a bound on steps and time."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv

from tianshou_ext.algorithms.base.recipe import LONGEST_PROBE
from tianshou_ext.collect.episodes import Episode, Players, Watch, play_episodes
from tianshou_ext.collect.stepping import NativeStepper, PlainStepper, Starts
from tianshou_ext.envs.players.player import RandomPlayer
from tianshou_ext.envs.results import Steps
from tianshou_ext.envs.several.seats import SeatEnv
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.errors import RUN_STOPPED, UsageError
from tianshou_ext.plan.probe import is_cooperative
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import RANDOM

SIDE_BY_SIDE = 5
_GAMES = 30


class _Timed(PlainStepper):
    """Counts the time in the env alone, from its second step on, since an env may set itself up in the first."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__([env])
        self.seconds = 0.0
        self.steps = 0

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        with self._timing():
            return super().reset(ids, kwargs)

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        with self._timing():
            steps = super().step(ids, actions)
        self.steps += 1
        return steps

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self.steps:
            self.seconds += time.perf_counter() - started


class RandomPlay:
    """Random episodes, for at most so many steps in all, and until a time on the clock of `time.monotonic`."""

    def __init__(self, env: gym.Env | NativeEnvs, seed: int, most_steps: int, until: float = math.inf) -> None:
        self.env = env
        self.seed = seed
        self.most_steps = most_steps
        self.steps = 0
        self._until = until
        self.stepper = NativeStepper(env, plain=True) if isinstance(env, NativeEnvs) else _Timed(env)
        player = RandomPlayer(env.observation_space, env.action_space)
        self.players = Players([player] * self.stepper.count, np.random.default_rng(seed))

    @property
    def left(self) -> int:
        return self.most_steps - self.steps if time.monotonic() < self._until else 0

    @property
    def step_seconds(self) -> float:
        return self.stepper.seconds / max(self.stepper.steps - 1, 1) if isinstance(self.stepper, _Timed) else 0.0

    def episodes(self, seed: int | None, watch: Watch | None = None) -> list[Episode]:
        """One, or in a vector env a few side by side. Each takes at least a step."""
        most = self.left
        seeds = [seed] * min(self.stepper.count, SIDE_BY_SIDE)
        try:
            played = play_episodes(self.players, self.stepper, seeds, lambda n: n >= most or not self.left, watch=watch)
        except UsageError:
            raise
        except Exception as error:
            error.add_note(f"{RUN_STOPPED} before it began, in the random play by which it gets to know the env.")
            raise
        self.steps += max(episode.length for episode in played)
        return played


def seats_are_partners(game: AECEnv) -> bool:
    """For a game that no run has probed."""
    first, *others = game.possible_agents
    play = RandomPlay(SeatEnv(game, [first], dict.fromkeys(others, RANDOM), plays_out=True), 0, LONGEST_PROBE)
    games = play.episodes(0)
    while play.left > 0 and (verdict := is_cooperative(games)) is not False and not (verdict and len(games) >= _GAMES):
        games += play.episodes(None)
    return bool(is_cooperative(games))
