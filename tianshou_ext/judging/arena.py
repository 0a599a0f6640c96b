"""An env in which any players can play the same episodes."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import gymnasium as gym
import numpy as np

from tianshou_ext.collect.episodes import Episode, Lineup, play_episodes
from tianshou_ext.collect.stepping import NativeStepper, PlainStepper
from tianshou_ext.engine.global_rng import OwnGenerators
from tianshou_ext.engine.process import torch_threads
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SeatEnv, seat_partners
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.inference.agent import load_opponent
from tianshou_ext.inference.evaluation import Evaluation, episode_seeds, evaluation_of, walks_through_data
from tianshou_ext.judging.lineups import Trained, found_player, lineup_for
from tianshou_ext.plan.environment import Envs, check_distinct, interface_of, local_envs, open_evaluation_envs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.probe import is_cooperative
from tianshou_ext.plan.seating import Seating
from tianshou_ext.spaces.joint import AgentActions
from tianshou_ext.spaces.masks import INFO_KEYS, mask_size, split_mask
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import Info, Raw

_ROUNDING = 1e-5


@dataclass
class Trace:
    """What is kept of an episode beside its rewards."""

    fingerprint: int = 0
    """Of its observations."""
    start: int = 0
    """The fingerprint of the first alone."""
    actions: list[Raw] = field(default_factory=list)
    observations: list[Raw] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)


@dataclass
class Played:
    episodes: list[Episode] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)

    @property
    def identities(self) -> list[tuple[int, tuple[float, ...]]]:
        """Equal for episodes with the same observations and rewards."""
        return [(trace.fingerprint, tuple(e.rewards)) for trace, e in zip(self.traces, self.episodes, strict=True)]

    @property
    def repeats(self) -> bool:
        return len(self.episodes) > 1 and (len(set(self.identities)) == 1 or self._differ_by_rounding())

    def _differ_by_rounding(self) -> bool:
        """A network's output for one input can depend, in its last digits, on that row's place in the batch."""
        if len({(trace.start, len(trace.actions)) for trace in self.traces}) > 1:
            return False
        actions = [_flat(tuple(trace.actions)) for trace in self.traces]
        if len(set(map(len, actions))) > 1 or not np.ptp(actions, axis=0).any():
            return False
        both = np.array(actions), np.array([episode.rewards for episode in self.episodes])
        return all(np.ptp(values, axis=0).max() <= _ROUNDING * np.abs(values).max() for values in both)

    def add(self, more: "Played") -> None:
        self.episodes += more.episodes
        self.traces += more.traces


def _numbers(obs: Raw) -> bytes:
    if isinstance(obs, Mapping | tuple):
        return b"".join(map(_numbers, obs.values() if isinstance(obs, Mapping) else obs))
    return np.asarray(obs).tobytes()


def _flat(action: Raw) -> np.ndarray:
    if isinstance(action, Mapping | tuple):
        return np.concatenate([[], *map(_flat, action.values() if isinstance(action, Mapping) else action)])
    return np.ravel(action).astype(np.float64)


class Arena:
    def __init__(self, plan: Plan, envs: Envs) -> None:
        self.plan, self.envs, self.native = plan, local_envs(envs), isinstance(envs, NativeEnvs)
        self.interface, self.walks = interface_of(plan, self.envs[0]), walks_through_data(plan, envs)
        self.envs = self.envs[:1] if self.walks else self.envs
        self.stepper = (
            NativeStepper(envs, plain=True)
            if isinstance(envs, NativeEnvs)
            else PlainStepper(cast(list[gym.Env], self.envs))
        )
        game = next((layer for layer in layers(self.envs[0]) if isinstance(layer, SeatEnv)), None)
        self.is_game, self.cooperative = game is not None, plan.run.cooperative
        if game and game.partners and self.cooperative is None:
            self.cooperative = is_cooperative(game.env, 0)
        self.steps = 0
        """Taken so far, by all players."""
        self.clipped: set[str] = set()
        """The players whose actions are clipped with no further warning."""

    def seeds(self, stream: tuple[int, int], episodes: int) -> list[int | None]:
        return episode_seeds(stream, episodes, 1 if self.walks else None)

    def player(self, who: object, name: str, encoder: object = None, best: bool = False) -> object:
        return found_player(who, name, self.interface, encoder, best)

    def has_masks(self) -> bool:
        interface, info = self.interface, self.stepper.reset([0], [{"seed": 0}])[1][0]
        spaces = [(interface.observation_space[a], interface.action_space[a]) for a in interface.agents]
        for seen, taken in spaces or [(interface.observation_space, interface.action_space)]:
            if split_mask(space_tree(seen), mask_size(AgentActions("", taken, 0).space), 0)[1] is not None:
                return True
        return any(not own.keys().isdisjoint(INFO_KEYS) for own in (info, *info.get(AGENT_INFOS, {}).values()))

    def lineup(self, who: object, name: str, rng: int | None = None) -> Lineup:
        return lineup_for(who, name, self.interface, self.stepper.count, self.stepper.lockstep, rng, self.clipped)

    def play(
        self,
        who: object,
        name: str,
        seeds: Sequence[int | None],
        *,
        whole: bool = False,
        max_steps: int | None = None,
        on_step: Callable[[], None] = lambda: None,
        rng: int | None = None,
    ) -> Played:
        """With `whole`, the traces keep the observations and the infos too. `rng` seeds a player's own chance."""
        traces: dict[Episode, Trace] = {}

        def watch(episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
            trace = traces.get(episode) or traces.setdefault(episode, Trace())
            trace.fingerprint = zlib.crc32(_numbers(obs), trace.fingerprint)
            trace.start = trace.start if trace.actions else trace.fingerprint
            trace.actions.append(copy.copy(action))
            if whole:
                trace.observations.append(copy.deepcopy(obs))
                trace.infos.append(dict(info))
            self.steps += 1

        if self.cooperative:
            seat_partners(self.envs, who.agent if isinstance(who, Trained) else who)
        limit = max_steps or self.plan.run.eval_max_steps
        episodes = play_episodes(self.lineup(who, name, rng), self.stepper, seeds, limit, on_step, watch)
        return Played(episodes, [traces[episode] for episode in episodes])

    def evaluation(self, played: Played) -> Evaluation:
        return evaluation_of(played.episodes, self.interface.agents, self.plan.run)


@contextlib.contextmanager
def open_arena(plan: Plan, copies: int, stream: tuple[int, int]) -> Iterator[Arena]:
    seating = Seating(functools.partial(load_opponent, encoder=plan.values()["encoder"]), evaluating=True)
    with (
        OwnGenerators(stream[0] % 2**32),
        torch_threads(1),
        contextlib.closing(open_evaluation_envs(plan, seating, max(1, copies), stream, plain=True)) as envs,
    ):
        check_distinct(envs)
        yield Arena(plan, envs)
