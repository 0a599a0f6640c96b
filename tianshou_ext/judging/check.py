"""What is wrong with an env, before any training."""

import contextlib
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

from tianshou_ext.envs.make import EnvSource, build_env
from tianshou_ext.errors import TrainingError, UsageError, last_line
from tianshou_ext.inference.evaluation import AFTER_TRAINING, check_episodes
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.judging import findings
from tianshou_ext.judging.arena import Arena, Played, open_arena
from tianshou_ext.judging.fields import arrays, columns
from tianshou_ext.judging.words import number, with_interval
from tianshou_ext.plan.choice import plan_for_env
from tianshou_ext.plan.environment import describe
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.spaces.structured import is_structured, parts_of
from tianshou_ext.store.verdict_file import Finding
from tianshou_ext.tree import Raw

_SECONDS, _ONE_EPISODE_SECONDS, _MOST_STEPS, _FEWEST, _MOST = 3.0, 10.0, 5000, 3, 30


class _Trial:
    """Plays the same random actions under other seeds, again under the same seed, and other actions under it."""

    def __init__(self, arena: Arena, seed: int) -> None:
        self.arena, self.seeds, self.limit = arena, arena.seeds((seed, AFTER_TRAINING), _MOST), _MOST_STEPS
        self.started = time.monotonic()
        self.same_actions = self._first_episode()
        self.again, self.other_actions = self._play(0, 0), self._play(0, 1)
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

        def in_time() -> None:
            if self.seconds > _ONE_EPISODE_SECONDS and self.arena.steps:
                raise TimeoutError

        with contextlib.suppress(TimeoutError):
            return self.arena.play(RANDOM, "", self.seeds[:1], whole=True, max_steps=self.limit, on_step=in_time, rng=0)
        self.limit = max(1, self.arena.steps // 5)
        return self._play(0, 0)

    def _play(self, episode: int, actions: int) -> Played:
        return self.arena.play(RANDOM, "", [self.seeds[episode]], whole=True, max_steps=self.limit, rng=actions)

    def findings(self) -> list[Finding]:
        repeats = all(first == again for first, again, _ in self.pairs)
        found = [
            None if repeats else _IGNORES_SEED,
            None
            if self.arena.is_game
            else findings.repeated_episodes(self.same_actions)
            if self._seed_does_nothing()
            else None,
            _outside_space(self.all, self.arena),
            _time_limit_as_terminal(self.all),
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
        interface, episodes = self.arena.interface, self.other_actions.episodes + self.same_actions.episodes[:1]
        returns, lengths = np.array([e.total for e in episodes]), [e.length for e in self.all.episodes]
        length = f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
        lines = [f"Observations: {interface.observation_space}", f"Actions: {interface.action_space}"]
        lines.append(f"Episode length: {length} steps" + ", and then cut" * any(e.cut for e in episodes))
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


def _outside_space(played: Played, arena: Arena) -> Finding | None:
    def stray(space: Any, values: Sequence[Raw], name: str) -> str:
        if isinstance(space, dict):
            rows = ({str(agent): own for agent, own in obs.items()} for obs in values)
            by_agent = [(agent, own) for row in rows for agent, own in row.items()]
            return next(
                filter(
                    None,
                    (
                        stray(part, [own for who, own in by_agent if who == agent], f"{name} of {agent}")
                        for agent, part in space.items()
                    ),
                ),
                "",
            )
        if is_structured(space):
            return next(
                filter(
                    None,
                    (
                        stray(part, [obs[key] for obs in values], f"{name}[{key!r}]")
                        for key, part in parts_of(space).items()
                    ),
                ),
                "",
            )
        if not isinstance(space, gym.spaces.Box) or not values:
            return ""
        array = np.asarray(stacker(space, name)(values), np.float64)
        slack = 1e-6 * np.abs(array)  # For rounding.
        if not (out := (array + slack < space.low) | (array - slack > space.high)).any():
            return ""
        row, *place = np.argwhere(out)[0].tolist()
        low, high = space.low[*place], space.high[*place]
        return f"{name}{place or ''} was {array[row][*place]:.6g}, but its space goes from {low:.6g} to {high:.6g}"

    seen, space = [obs for trace in played.traces for obs in trace.observations], arena.interface.observation_space
    try:
        if not arena.interface.agents:
            stacker(space)(seen)
        problem = stray(space, seen, "obs")
    except UsageError as error:
        problem = str(error).rstrip(".")
    return Finding("outside_space", f"{problem}. Declare the range that the values really have.") if problem else None


def _time_limit_as_terminal(played: Played) -> Finding | None:
    lengths = {episode.length for episode in played.episodes}
    if (
        len(lengths) > 1
        or (length := min(lengths)) < 5
        or not all(e.terminated and not e.truncated for e in played.episodes)
    ):
        return None
    seen = [obs for trace in played.traces for obs in trace.observations]
    if len(seen) != length * len(played.episodes) or any(a.ndim > 2 for _, _, a in arrays(seen[0], "obs")):
        return None  # A clock in a picture cannot be told.
    fields = [values.reshape(-1, length) for values in columns(seen, "obs").values()]
    clock = np.array([values[0] for values in fields if (values == values[0]).all()]).reshape(-1, length)
    if (clock[:, :-1] != clock[:, -1:]).any(0).all():
        return None
    return Finding(
        "time_limit_as_terminal",
        f"Every episode is terminated at step {length}, and no field tells the time, so to the agent the end comes "
        "out of nowhere. If it is only a time limit, return truncated instead. If it is real, add the time left "
        "to the observation.",
    )


def _their_checkers_say(env: EnvSource, env_kwargs: Mapping[str, object] | None) -> str:
    """They refuse some harmless habits too, so they are asked only about an env that has failed."""
    made = None
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            made = build_env(env, dict(env_kwargs or {}))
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
    try:
        plan = plan_for_env(
            env, {"env_kwargs": env_kwargs, "wrappers": wrappers, "opponents": opponents, "recipe": "classic"}
        )
        with open_arena(plan, 1, (seed, AFTER_TRAINING)) as arena:
            trial = _Trial(arena, seed)
            summary, found = trial.summary(), trial.findings()
        if not any(finding.name == "outside_space" for finding in found) and (
            problem := describe(plan.with_run(seed_episodes=True)).problem
        ):
            raise UsageError(problem)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = (
            f"The env raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno}, in {place.name})."
        )
        cause = str(error) if isinstance(error, UsageError | TrainingError) else cause
        raise UsageError(cause + _their_checkers_say(env, env_kwargs)) from error
    if not quiet:
        print(
            summary,
            *(f"- {finding}" for finding in found or ()),
            *["Nothing is wrong that random play shows."] * (not found),
            sep="\n",
        )
    return found
