"""What is wrong with an env, before any training."""

import contextlib
import dataclasses
import io
import time
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.collect.episodes import Episode
from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.make import EnvSource, build_env
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import TrainingError, UsageError, last_line
from tianshou_ext.inference.evaluation import AFTER_TRAINING, check_episodes
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.inference.observed import MOST_VALUES
from tianshou_ext.judging import findings
from tianshou_ext.judging.play.arena import Arena, Played, open_arena
from tianshou_ext.judging.play.data import finite_record
from tianshou_ext.judging.play.players import agent_names
from tianshou_ext.judging.play.words import number, with_interval
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.deadline import Observed, shows_deadline
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.probe import Probe
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.adapting import with_wrappers
from tianshou_ext.prepare.choice import plan_for_env
from tianshou_ext.prepare.description import describe
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.observations import raw_paths, space_tree, stacker
from tianshou_ext.store.verdict_file import Finding
from tianshou_ext.tree import Info, Raw, leaves

_SECONDS = 3.0
_ONE_EPISODE_SECONDS = 10.0
_MOST_STEPS = 5000
_FEWEST = 3
_MOST = 30
_MOST_FOR_A_RECORD = 400


class _Trial:
    """Plays the same random actions under other seeds, again under the same seed, and other actions under it."""

    def __init__(self, arena: Arena, seed: int) -> None:
        self.arena = arena
        self.seeds = arena.seeds((seed, AFTER_TRAINING), _MOST)
        self.limit = _MOST_STEPS
        self.started = time.monotonic()
        self.observations = _Observations(arena.interface)
        self.same_actions = self._first_episode()
        self.again = self._play(0, 0)
        self.other_actions = self._play(0, 1)
        self.pairs = [(self.same_actions.identities[0], self.again.identities[0], self.other_actions.identities[0])]
        for i in range(1, _MOST):
            if i >= _FEWEST and self.seconds > _SECONDS:
                break
            self.same_actions.add(self._play(i, 0))
            if self.seconds < _SECONDS and not arena.walks:
                self.other_actions.add(self._play(i, i + 1))
                self.pairs.append(
                    (
                        self.same_actions.identities[-1],
                        self._play(i, 0).identities[0],
                        self.other_actions.identities[-1],
                    )
                )
        self.all = Played(
            self.same_actions.episodes + self.other_actions.episodes,
            self.same_actions.traces + self.other_actions.traces,
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def _first_episode(self) -> Played:
        """A slow env may never end. Then all its episodes are cut where the first one's time ran out."""

        def in_time(steps: int) -> None:
            if self.seconds > _ONE_EPISODE_SECONDS and self.arena.steps:
                raise TimeoutError

        with contextlib.suppress(TimeoutError):
            return self._play(0, 0, on_step=in_time)
        self.limit = max(1, self.arena.steps // 5)
        return self._play(0, 0)

    def _play(self, episode: int, actions: int, **options: Any) -> Played:
        options = {"fields": True, "max_steps": self.limit, "watch": self.observations, "rng": actions, **options}
        return self.arena.play(RANDOM, "", [self.seeds[episode]], **options)

    def _never_ends(self) -> Finding | None:
        """A long episode may still end, so one is played for as long as an evaluation would."""
        if self.arena.time_limit or not all(episode.cut for episode in self.all.episodes):
            return None
        until = time.monotonic() + _ONE_EPISODE_SECONDS
        most = self.arena.plan.run.eval_max_steps
        played = self._play(0, 0, fields=False, max_steps=lambda steps: steps >= most or time.monotonic() > until)
        return findings.cut_episodes(played, most) if played.episodes[0].length == most else None

    def _finite_record(self) -> Finding | None:
        """Short episodes from a long record seldom meet, so a fast env plays some more."""
        played = Played()
        until = time.monotonic() + _SECONDS / 3
        for i, seed in enumerate(self.arena.seeds((self.seeds[0] or 0, 0), _MOST_FOR_A_RECORD)):
            if time.monotonic() > until or played.field_values > MOST_VALUES or not self.arena.fields.names:
                break
            played.add(self.arena.play(RANDOM, "", [seed], fields=True, max_steps=self.limit, rng=i))
        most = max(played, self.other_actions, key=lambda own: own.field_values)
        return finite_record(most, self.arena.fields.names)

    def findings(self) -> list[Finding]:
        repeats = all(first == again for first, again, _ in self.pairs)
        found = [
            None if repeats else _IGNORES_SEED,
            None
            if self.arena.is_game
            else findings.repeated_episodes(self.same_actions)
            if self._seed_does_nothing()
            else None,
            self.observations.finding,
            _time_limit_as_terminal(self.all, self.observations),
            self._never_ends(),
            None if self.observations.finding else self._finite_record(),
            _ACTIONS_DO_NOTHING
            if repeats and self._actions_differ() and all(a == c for a, _, c in self.pairs)
            else None,
            findings.reward_never_varies(np.array([episode.total for episode in self.all.episodes])),
            findings.late_reward(self.all),
        ]
        return [finding for finding in found if finding]

    def _actions_differ(self) -> bool:
        return any(
            repr(a.actions) != repr(b.actions)
            for a, b in zip(self.same_actions.traces, self.other_actions.traces, strict=False)
        )

    def _seed_does_nothing(self) -> bool:
        """One series of actions may end every episode before chance shows, so others are tried too."""
        if not self.same_actions.repeats:
            return False
        others = range(1, len(self.other_actions.episodes))
        return all(self._play(0, i + 1).identities[0] == self.other_actions.identities[i] for i in others)

    def summary(self) -> str:
        interface = self.arena.interface
        episodes = self.other_actions.episodes + self.same_actions.episodes[:1]
        returns = np.array([e.total for e in episodes])
        lengths = [e.length for e in self.all.episodes]
        length = f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
        lines = [f"Observations: {interface.observation_space}", f"Actions: {interface.action_space}"]
        lines.append(f"Episode length: {length} steps" + (", and then cut" if any(e.cut for e in episodes) else ""))
        lines.append(f"Steps per second, with this check's own work: {number(self.arena.steps / self.seconds)}")
        return "\n".join([*lines, f"Return of random play: {with_interval(returns.mean(), *mean_interval(returns))}"])


_IGNORES_SEED = Finding(
    "ignores_seed",
    "The same seed and the same actions gave different episodes, so players cannot be compared on equal terms. Call "
    "super().reset(seed=seed), draw only from self.np_random, and carry nothing over from one episode to the next.",
)
_ACTIONS_DO_NOTHING = Finding(
    "actions_do_nothing",
    "Under the same seed, other actions changed neither an observation nor a reward. Check that step() uses its "
    "action, and in the unit that the action space declares.",
)


class _Observations:
    """Checks each observation as it comes, the last of an episode too, and keeps only the numbers of short episodes."""

    def __init__(self, interface: Interface) -> None:
        own = interface.observation_space if interface.agents else {"": interface.observation_space}
        self._team = bool(interface.agents)
        self._stack = {agent: stacker(space) for agent, space in own.items()}
        self._parts = {agent: leaves(space_tree(space)) for agent, space in own.items()}
        self._names = {agent: raw_paths(space, "obs") for agent, space in own.items()}
        self.has_images = any(len(part.shape) > 2 for parts in self._parts.values() for part in parts)
        self.finding: Finding | None = None
        self.rows: dict[Episode, list[np.ndarray]] = {}
        self._room = MOST_VALUES

    def __call__(self, episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
        seen = {name: obs[agent] for agent, name in agent_names(obs, self._stack).items()} if self._team else {"": obs}
        try:
            arrays = {agent: leaves(self._stack[agent]([own])) for agent, own in seen.items()}
        except UsageError as error:
            self._note(str(error).rstrip("."))
            return
        for agent, own in arrays.items():
            for name, part, values in zip(self._names[agent], self._parts[agent], own, strict=True):
                self._check(values[0], part, name, f" of {agent}" if agent else "", episode.length)
        if action is not None and not self.has_images and self._room > 0:
            row = np.concatenate([values.ravel() for own in arrays.values() for values in own])
            self.rows.setdefault(episode, []).append(row)
            self._room -= len(row)

    def _check(self, values: np.ndarray, space: gym.Space, name: str, whose: str, step: int) -> None:
        if not isinstance(space, gym.spaces.Box):
            return
        if not (finite := np.isfinite(values)).all():
            place = np.argwhere(~finite)[0].tolist()
            raise UsageError(f"{name}{place or ''}{whose} is {values[*place]} after {step} steps, which stops a run.")
        slack = 1e-6 * np.abs(values) if values.dtype.kind == "f" else 0  # For rounding.
        if (outside := (values + slack < space.low) | (values - slack > space.high)).any():
            place = np.argwhere(outside)[0].tolist()
            ends = f"from {space.low[*place]:.6g} to {space.high[*place]:.6g}"
            self._note(f"{name}{place or ''}{whose} was {values[*place]:.6g}, but its space goes {ends}")

    def _note(self, problem: str) -> None:
        if self.finding is None:
            self.finding = Finding("outside_space", f"{problem}. Declare the range that the values really have.")


def _time_limit_as_terminal(played: Played, observations: _Observations) -> Finding | None:
    """A clock in a picture cannot be told."""
    lengths = {episode.length for episode in played.episodes}
    if (
        len(lengths) > 1
        or (length := min(lengths)) < 5
        or not all(e.terminated and not e.truncated for e in played.episodes)
    ):
        return None
    kept = [(e, rows) for e in played.episodes if len(rows := observations.rows.get(e, [])) == length]
    if len(kept) < 2 or len({len(row) for _, rows in kept for row in rows}) > 1:
        return None
    # The last observation may lack the agents who have left, so the one before stands in for it.
    observed = [Observed(episode, np.array([*rows, rows[-1]])) for episode, rows in kept]
    if shows_deadline(observed, length, np.zeros((2, 0))):
        return None
    return Finding(
        "time_limit_as_terminal",
        f"Every episode is terminated at step {length}, and no field tells the time, so to the agent the end comes "
        "out of nowhere. If it is only a time limit, return truncated instead. If it is real, add the time left "
        "to the observation.",
    )


def _their_checkers_say(env: EnvSource, env_kwargs: Mapping[str, object] | None, wrappers: object) -> str:
    """They refuse some harmless habits too, so they are asked only about an env that has failed."""
    made = None
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            made = build_env(env, dict(env_kwargs or {}))
            made = with_wrappers(made, RunSettings.converted({"wrappers": wrappers})["wrappers"])
            if isinstance(made, AECEnv | ParallelEnv):
                from pettingzoo.test import api_test, parallel_api_test

                api_test(made, 20) if isinstance(made, AECEnv) else parallel_api_test(made, 20)
            elif isinstance(made, gym.Env):
                check_env(made, skip_render_check=True, skip_close_check=True)
    except AssertionError as error:
        library = "Gymnasium" if isinstance(made, gym.Env) else "PettingZoo"
        return f" {library}'s checker says: {last_line(error)}" if made is not None and str(error) else ""
    except Exception:  # It is the failure that is being reported.
        pass
    finally:
        with contextlib.suppress(Exception):
            made.close()  # type: ignore[union-attr]
    return ""


@shared_copies(only_simulators=True)
def check(
    env: EnvSource,
    *,
    env_kwargs: Mapping[str, object] | None = None,
    seed: int = 0,
    wrappers: Sequence[object] | None = None,
    opponents: object = None,
    quiet: bool = False,
) -> list[Finding]:
    """Play some random episodes, print what the env is like, and return what is wrong with it.

    An env that cannot be played at all raises a `UsageError` that says why.
    """
    check_episodes(1, seed)
    if isinstance(env, Logs):
        raise UsageError("check plays an env. To see how logs were understood, print them.")
    try:
        settings = {"env_kwargs": env_kwargs, "wrappers": wrappers, "opponents": opponents, "recipe": "classic"}
        with old_api_explained():
            plan = plan_for_env(env, settings)
        with open_arena(plan, 1, (seed, AFTER_TRAINING), at_once=1) as arena:
            trial = _Trial(arena, seed)
            summary = trial.summary()
            found = trial.findings()
        if not any(finding.name == "outside_space" for finding in found) and (
            problem := describe(dataclasses.replace(plan.with_run(seed_episodes=True), probe=Probe())).problem
        ):
            raise UsageError(problem)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = (
            f"The env raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno}, in {place.name})."
        )
        cause = str(error) if isinstance(error, UsageError | TrainingError) else cause
        raise UsageError(cause + _their_checkers_say(env, env_kwargs, wrappers)) from error
    if not quiet:
        lines = [f"- {finding}" for finding in found] or ["Nothing is wrong that random play shows."]
        print(summary, *lines, sep="\n")
    return found
