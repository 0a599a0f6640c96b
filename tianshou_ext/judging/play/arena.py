"""An env in which any players can play the same episodes."""

import contextlib
import copy
import dataclasses
import enum
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import gymnasium as gym
import numpy as np

from tianshou_ext.collect.episodes import Cut, Episode, Watch, play_episodes
from tianshou_ext.collect.stepping import NativeStepper, PlainStepper, Stepper
from tianshou_ext.engine.global_rng import OwnGenerators, global_rng_text, restore_global_rng, seeded_state
from tianshou_ext.engine.process import torch_threads
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SeatEnv, seat_partners
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.inference.agent import load_opponent
from tianshou_ext.inference.evaluation import Evaluation, episode_seeds, evaluation_of, walks_through_data
from tianshou_ext.inference.observed import BoxFields
from tianshou_ext.judging.play.players import Constant, Trained, batched_players, found_player
from tianshou_ext.judging.play.wrapping import check_same_wrappers, wrappers_for
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.adapting import adapted, interface_of, with_wrappers
from tianshou_ext.prepare.environment import (
    Envs,
    all_layers,
    as_made,
    batched_env,
    check_distinct,
    local_envs,
    open_evaluation_envs,
    stated_time_limit,
)
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.random_play import seats_are_partners
from tianshou_ext.prepare.resets import counters
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.joint import AgentActions
from tianshou_ext.spaces.masks import INFO_KEYS, mask_size, split_mask
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import Info, Raw, Tree, leaves, to_array

_ROUNDING = 1e-5
_TRIAL_STEPS = 200
_FEWEST_TRIAL_STEPS = 3
_TRIAL_SECONDS = 0.01
_AT_ONCE = 80


class Pairing(enum.Enum):
    """How players come to meet the same episodes."""

    BY_SEED = enum.auto()
    """A seed decides the episode."""
    BY_GLOBAL_SEED = enum.auto()
    """The same, if the global generators are seeded too, and episodes are played one at a time."""
    BY_COPY = enum.auto()
    """The env goes on from episode to episode, as through a record, in every copy alike. Each player has a copy."""
    NONE = enum.auto()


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
    fields: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """[step, field], of `BoxFields`."""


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

    @property
    def field_values(self) -> int:
        return sum(trace.fields.size for trace in self.traces)

    def add(self, more: "Played") -> None:
        self.episodes += more.episodes
        self.traces += more.traces


def _numbers(obs: Raw) -> bytes:
    if isinstance(obs, Mapping | tuple):
        return b"".join(map(_numbers, obs.values() if isinstance(obs, Mapping) else obs))
    return to_array(obs).tobytes()


def _flat(action: Raw) -> np.ndarray:
    if isinstance(action, Mapping | tuple):
        return np.concatenate([[], *map(_flat, action.values() if isinstance(action, Mapping) else action)])
    return np.ravel(action).astype(np.float64)


def _is_run(who: object) -> bool:
    return isinstance(who, str) and who != RANDOM and os.path.exists(who)


def _can_share(who: object) -> bool:
    return isinstance(who, Trained | Constant) or (isinstance(who, str) and who == RANDOM)


def _stepper(envs: Sequence[gym.Env | NativeEnvs]) -> Stepper:
    if isinstance(envs[0], NativeEnvs):
        return NativeStepper(envs[0], plain=True)
    return PlainStepper(cast(list[gym.Env], envs))


class Arena:
    def __init__(self, plan: Plan, envs: Envs, opponents: Opponents) -> None:
        self.plan = plan
        self.envs = local_envs(envs)
        self.native = isinstance(envs, NativeEnvs)
        self.batched = batched_env(envs)
        self.interface = interface_of(plan, self.envs[0])
        self.walks = walks_through_data(plan, envs, every_copy=True)
        self.stepper = _stepper(self.envs)
        self.fields = BoxFields(self.interface)
        self._opponents = opponents
        game = next((layer for layer in layers(self.envs[0]) if isinstance(layer, SeatEnv)), None)
        self.is_game = game is not None
        self.cooperative = plan.run.cooperative
        if game and game.partners and self.cooperative is None:
            self.cooperative = seats_are_partners(game.env)
        self.steps = 0
        """Taken so far, by all players."""
        self.clipped: set[str] = set()
        """The players whose actions are clipped with no further warning."""
        self.other_tasks: list[str] = []
        """The players who were trained behind wrappers that made another task."""
        self.is_out_of_step = False
        """Whether copies that go on from episode to episode have played unequally many."""
        self._pairing: Pairing | None = None

    @functools.cached_property
    def time_limit(self) -> int | None:
        return stated_time_limit(self.envs[0], all_layers(self.envs[0]))

    def seeds(self, stream: tuple[int, int], episodes: int) -> list[int | None]:
        return episode_seeds(stream, episodes, 1 if self.walks else None)

    def own_player(self, who: str | os.PathLike, name: str = "The agent", best: bool = False) -> object:
        """A policy that plays behind the arena's wrappers, whichever it was trained behind."""
        return found_player(os.path.abspath(who), name, self.interface, self.plan.values()["encoder"], best)

    def player(self, who: object, name: str, best: bool = False) -> object:
        """From the form that `read_players` gives. A run plays behind its own wrappers."""
        encoder = self.plan.values()["encoder"]
        runs = [x for x in leaves(cast(Tree, who)) if _is_run(x)]
        if isinstance(who, Mapping):
            for run in runs:
                check_same_wrappers(run, self.plan, name)
        if not (runs == [who] and (own := wrappers_for(runs[0], self.plan, name, as_made(self.envs[0])))):
            return found_player(who, name, self.interface, encoder, best)
        self.other_tasks += [name] if own[1] else []
        envs = [adapted(self.plan, self._opponents, with_wrappers(as_made(env), own[0]), True) for env in self.envs]
        player = found_player(who, name, interface_of(self.plan, envs[0]), encoder, best)
        return dataclasses.replace(cast(Trained, player), envs=envs)

    def take_pairing(self, players: int, spend: Callable[[int], None], steps_left: float) -> Pairing:
        """For a contest that is about to begin. `spend` gets the steps that finding out takes."""
        if self._pairing is None:
            affordable = max(1.0, steps_left / 20) if self.plan.run.is_live else _TRIAL_STEPS
            self._pairing = self._tried_pairing(spend, int(min(affordable, _TRIAL_STEPS)))
        if self._pairing is not Pairing.BY_COPY:
            return self._pairing
        usable = players <= len(self.envs) and not self.is_out_of_step
        self.is_out_of_step = not self.walks  # A seed takes such an env back to its start.
        return Pairing.BY_COPY if usable else Pairing.NONE

    def _tried_pairing(self, spend: Callable[[int], None], length: int) -> Pairing:
        """Every copy plays the start of one random episode twice."""
        began = time.monotonic()

        def cut(steps: int) -> bool:
            nonlocal length
            if not plays and steps >= _FEWEST_TRIAL_STEPS and time.monotonic() - began > _TRIAL_SECONDS:
                length = steps
            return steps >= length

        plays: list[object] = []
        left: list[object] = []
        for place in 2 * list(range(len(self.envs))):
            plays.append(self.play(RANDOM, "", [0], copy_id=place, max_steps=cut, on_step=spend).identities)
            left.append(counters(self.envs[place]))
        count = len(self.envs)
        after = global_rng_text()
        restore_global_rng(seeded_state(0))
        if self.batched:  # It seeds the global generators itself.
            return Pairing.BY_SEED if plays[0] == plays[1] else Pairing.NONE
        if plays[:count] == plays[count:] and (self.native or left[:count] == left[count:]) and not self.walks:
            return Pairing.BY_SEED if after == global_rng_text() else Pairing.BY_GLOBAL_SEED
        if not self.native and all(play == plays[place // count * count] for place, play in enumerate(plays)):
            return Pairing.BY_COPY if count > 1 or plays[0] != plays[1] or self.walks else Pairing.BY_GLOBAL_SEED
        return Pairing.BY_GLOBAL_SEED if plays[0] == plays[count] else Pairing.NONE

    def has_masks(self) -> bool:
        interface = self.interface
        info = self.stepper.reset([0], [{"seed": 0}])[1][0]
        spaces = [(interface.observation_space[a], interface.action_space[a]) for a in interface.agents]
        for seen, taken in spaces or [(interface.observation_space, interface.action_space)]:
            if split_mask(space_tree(seen), mask_size(AgentActions("", taken, 0).space), 0)[1] is not None:
                return True
        return any(not own.keys().isdisjoint(INFO_KEYS) for own in (info, *info.get(AGENT_INFOS, {}).values()))

    def play(
        self,
        who: object,
        name: str,
        seeds: Sequence[int | None],
        *,
        copy_id: int | None = None,
        whole: bool = False,
        fields: bool = False,
        max_steps: int | Cut | None = None,
        on_step: Callable[[int], None] = lambda steps: None,
        watch: Watch | None = None,
        rng: int | None = None,
    ) -> Played:
        """With `copy_id`, all in that copy of the env, and with the global generators seeded too.

        With `whole`, the traces keep the observations and the infos, and with `fields` the numbers in their Boxes.
        `on_step` gets the steps that are about to be taken, and `rng` seeds a player's own chance.
        """
        traces = dict[Episode, Trace]()
        rows = dict[Episode, list[np.ndarray]]()
        envs = (who.envs if isinstance(who, Trained) else None) or self.envs
        fields = fields and envs is self.envs and bool(self.fields.names)

        def note(episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
            if watch:
                watch(episode, obs, action, info)
            if action is None:
                return
            on_step(1)
            trace = traces.get(episode) or traces.setdefault(episode, Trace())
            trace.fingerprint = zlib.crc32(_numbers(obs), trace.fingerprint)
            trace.start = trace.start if trace.actions else trace.fingerprint
            trace.actions.append(copy.copy(action))
            if whole:
                trace.observations.append(copy.deepcopy(obs))
                trace.infos.append(dict(info))
            if fields:
                rows.setdefault(episode, []).append(self.fields.of_observation(obs))
            self.steps += 1

        if self.cooperative:
            seat_partners(envs, who.agent if isinstance(who, Trained) else who)
        episodes = list[Episode]()
        bare = None if self.plan.run.wrappers else self.batched
        limit = max_steps or self.plan.run.eval_max_steps
        for stepper, own in self._turns(who, envs, seeds, copy_id):
            if copy_id is not None and own[0] is not None:
                restore_global_rng(seeded_state(own[0]))
            batched = batched_players(
                who, name, self.interface, stepper.count, stepper.lockstep, rng, self.clipped, bare
            )
            episodes += play_episodes(batched, stepper, own, limit, watch=note)
        for episode, values in rows.items():
            traces[episode].fields = np.array(values)
        return Played(episodes, [traces[episode] for episode in episodes])

    def _turns(
        self, who: object, envs: Sequence[gym.Env | NativeEnvs], seeds: Sequence[int | None], copy_id: int | None
    ) -> list[tuple[Stepper, Sequence[int | None]]]:
        """A rule plays one episode at a time, as it would in use. It may keep state where no copying could find it."""
        if self.native or (copy_id is None and not self.walks and _can_share(who)):
            return [(self.stepper if envs is self.envs else _stepper(envs), seeds)]
        places = [i % len(envs) if copy_id is None and not self.walks else copy_id or 0 for i in range(len(seeds))]
        return [(_stepper([envs[place]]), [seed]) for place, seed in zip(places, seeds, strict=True)]

    def evaluation(self, played: Played) -> Evaluation:
        return evaluation_of(played.episodes, self.interface.agents, self.plan.run)


@contextlib.contextmanager
def open_arena(plan: Plan, copies: int, stream: tuple[int, int], at_once: int = _AT_ONCE) -> Iterator[Arena]:
    """`at_once` is for a batched simulator what `copies` is for other envs."""
    opponents = Opponents(functools.partial(load_opponent, encoder=plan.values()["encoder"]), evaluating=True)
    with (
        old_api_explained(),
        OwnGenerators(stream[0] % 2**32),
        torch_threads(1),
        contextlib.closing(
            open_evaluation_envs(plan, opponents, max(1, copies), stream, plain=True, at_once=at_once)
        ) as envs,
    ):
        check_distinct(envs)
        yield Arena(plan, envs, opponents)
